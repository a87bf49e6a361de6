// GEMM, for many tokens: dense products, and those of experts on pairs that are sorted by expert.
//
// A warp decodes two tiles into registers and multiplies them by up to 64 tokens, which the block's warps share.
#include "gemm.cuh"

constexpr int THREADS = 32 * GEMM_WARPS;
constexpr int OCTETS = GEMM_TOKENS / 8;
constexpr int STEP_BYTES = 2 * STEP_COLS, STAGE_BYTES = GEMM_TOKENS * STEP_BYTES;

template <int COUNT> DEVICE void multiply_step(float (&sum)[2][OCTETS][4], const u32 (&w)[2][2][16], u32 inputs) {
    UNROLL for (int part = 0; part < 4; part++) {
        u32 at = inputs + quad_id() * STEP_BYTES + piece_at(4 * quad_lane() + part, quad_id());
        UNROLL for (int first = 0; first < COUNT; first += 2) {
            uint4 x[2];
            UNROLL for (int n = first; n < first + 2 && n < COUNT; n++) x[n % 2] =
                in_arena<uint4>(at + n * 8 * STEP_BYTES);
            UNROLL for (int half = 0; half < 2; half++) {
                UNROLL for (int n = first; n < first + 2 && n < COUNT; n++) {
                    UNROLL for (int t = 0; t < 2; t++) multiply_piece(sum[t][n], w[t], part, x[n % 2], half);
                }
            }
        }
    }
}

// Leaves a warp's sums for those that take the tiles' other columns. The last of them to come adds all, in order.
DEVICE bool is_last_to_add(const Product& p, float (&sum)[2][OCTETS][4], int octets) {
    constexpr int FOURS = 2 * OCTETS * 32;  // in a warp's sums
    u32 team = (blockIdx.y * gridDim.x + blockIdx.x) * GEMM_WARPS + warp_id(), earlier = 0;
    float4* all = (float4*)p.partial + team * gridDim.z * FOURS + lane_id();
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        float (&four)[4] = sum[i % 2][i / 2];
        if (i / 2 < octets) all[blockIdx.z * FOURS + 32 * i] = make_float4(four[0], four[1], four[2], four[3]);
        four[0] = four[1] = four[2] = four[3] = 0;
    }
    __threadfence();
    __syncwarp();
    if (lane_id() == 0) earlier = atomicInc(p.arrivals + team, gridDim.z - 1);
    if (__shfl_sync(ALL_LANES, earlier, 0) < gridDim.z - 1) return false;
    __threadfence();
    ROLLED for (u32 split = 0; split < gridDim.z; split++, all += FOURS) {
        float4 parts[2 * OCTETS];
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) parts[i] = i / 2 < octets ? __ldcg(all + 32 * i) : zero4();
        UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
            float (&four)[4] = sum[i % 2][i / 2];
            four[0] += parts[i].x, four[1] += parts[i].y, four[2] += parts[i].z, four[3] += parts[i].w;
        }
    }
    return true;
}

// Grid: rows; runs of tokens, or bundles; shares of the columns.
KERNEL(THREADS, 3) gemm(ARGUMENTS(Product)) {
    start(chain);
    bool dense = p.mode == PRODUCT_DENSE;
    Bundle bundle = bundle_of(p, chain, GEMM_TOKENS);
    if (bundle.count == 0) return;
    const Weights& layout = p.matrices[0];
    stage_book(layout.book_start, layout.book_end);
    u32 inputs = layout.book_end, output_rows = inputs + 2 * STAGE_BYTES, input_rows = output_rows + 4 * GEMM_TOKENS;
    list_rows<GEMM_TOKENS>(p, bundle, output_rows);

    // A warp's tiles are neighbours, or the same rows of gate and up.
    int warp = blockIdx.x * GEMM_WARPS + warp_id(), matrix[2];
    bool shared = bundle.expert < 0;
    u64 base = shared ? 0 : expert_address(p.experts, bundle.expert);
    Tile tiles[2];
    auto number_of = [&](int t) { return p.mode == PRODUCT_UP ? warp : 2 * warp + t; };
    int begin = blockIdx.z * p.matrices[0].share, staged[2] = {begin, begin};  // the first column in shared memory
    UNROLL for (int t = 0; t < 2; t++) {
        matrix[t] = matrix_of(p, number_of(t), shared, t);
        const Weights& m = p.matrices[matrix[t]];
        tiles[t].open(m, number_of(t) - m.first_tile, layout.weights_at + (2 * warp_id() + t) * layout.tile_bytes);
        tiles[t].move_to(base);
        tiles[t].stage(m, begin, min(begin + min(m.panel, m.share), m.cols));
    }
    if (dense) await_inputs(chain);
    __syncthreads();

    int end = min(begin + p.matrices[matrix[0]].share, p.matrices[matrix[0]].cols);
    int octets = bundle.count <= 8 ? 1 : round_up(bundle.count, 16) / 8;
    auto stage_inputs = [&](u32 from) {
        u32 piece = threadIdx.x % 16, token = threadIdx.x / 16;
        bool inside = from + 8 * piece < end;
        const uint4* source = (const uint4*)p.input + (inside ? from / 8 + piece : 0);
        u32 to = inputs + from / STEP_COLS % 2 * STAGE_BYTES + token * STEP_BYTES + piece_at(piece, token);
        auto copy = [&](int n, u32 row) { copy_async_or_zero(to + n * 8 * STEP_BYTES, source + row, inside); };
        uint4 rows = in_arena<uint4>(input_rows + 4 * OCTETS * token);
        copy(0, rows.x);
        if (octets == 1) return;
        copy(1, rows.y), copy(2, rows.z), copy(3, rows.w);
        if (octets <= 4) return;
        rows = in_arena<uint4>(input_rows + 4 * OCTETS * token + 16);
        copy(4, rows.x), copy(5, rows.y), copy(6, rows.z), copy(7, rows.w);
    };
    stage_inputs(begin);

    float sum[2][OCTETS][4] = {};
    int kinds[2] = {p.matrices[matrix[0]].kind, p.matrices[matrix[1]].kind};
    ROLLED for (u32 from = begin; from < end; from += STEP_COLS) {
        commit_copies();
        await_copies<0>();
        __syncthreads();
        int next = from + STEP_COLS;
        if (next < end) stage_inputs(next);
        u32 w[2][2][16];
        UNROLL for (int t = 0; t < 2; t++) {
            u32 group = Tile::group_in(from - staged[t], end - staged[t], quad_lane());
            with_type(kinds[t], [&](auto type) { tiles[t].decode<type.value>(group, w[t]); });
        }
        UNROLL for (int t = 0; t < 2; t++) {
            // The panel is in registers now, so the next can arrive while the tensor cores work.
            const Weights& m = p.matrices[matrix[t]];
            if (next == staged[t] + m.panel && next < end) {
                __syncwarp();
                tiles[t].stage(m, next, min(next + m.panel, end));
                staged[t] = next;
            }
        }
        u32 at = inputs + from / STEP_COLS % 2 * STAGE_BYTES;
        if (octets == 8) multiply_step<8>(sum, w, at);
        else if (octets == 6) multiply_step<6>(sum, w, at);
        else if (octets == 4) multiply_step<4>(sum, w, at);
        else if (octets == 2) multiply_step<2>(sum, w, at);
        else multiply_step<1>(sum, w, at);
    }

    if (gridDim.z > 1 && !is_last_to_add(p, sum, octets)) return;
    int rows = dense ? p.tiles * TILE_ROWS : p.matrices[matrix[0]].rows;
    Affine affines[2] = {{p, matrix[0], bundle.expert, number_of(0)}, {p, matrix[1], bundle.expert, number_of(1)}};
    UNROLL for (int n = 0; n < OCTETS; n++) {
        if (n >= octets) break;
        float4 fours[2] = {affines[0](sum[0][n]), affines[1](sum[1][n])};
        UNROLL for (int i = 0; i < 2; i++) {
            int token = 8 * n + 2 * quad_lane() + i;
            if (token >= bundle.count) continue;
            u64 start = (u64)in_arena<int>(output_rows + 4 * token) * p.output_stride;
            float2 twos[2];
            UNROLL for (int t = 0; t < 2; t++) {
                int row = number_of(t) * TILE_ROWS + 2 * quad_id();
                twos[t] = i ? make_float2(fours[t].y, fours[t].w) : make_float2(fours[t].x, fours[t].z);
                if (row >= rows) continue;
                if (p.mode != PRODUCT_UP) write_two(p, start + row, twos[t].x, twos[t].y);
                else if (t == 1)
                    as<u32>((Half*)p.output + start + row) = pack_halves(activated(p.activation, twos[0].x, twos[1].x),
                                                                         activated(p.activation, twos[0].y, twos[1].y));
            }
        }
    }
}
