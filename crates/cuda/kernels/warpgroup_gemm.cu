// GEMM for the most tokens, on the instructions of compute capability 9.0 alone.
//
// A warp decodes one tile into registers. Four warps then have the tensor cores multiply theirs by up to 128 tokens,
// which those read from shared memory for themselves. Meanwhile the multiprocessor's other block decodes.
//
// A lane decodes 32 neighbouring columns, where the tensor cores give it two of every eight. So the inputs are
// "arranged": piece j of a step has word j of each of its four groups, and rows are padded with zeros to whole steps.
#include "gemm.cuh"
#include "warpgroup.cuh"

constexpr int THREADS = 32 * WARPGROUP_GEMM_WARPS, OCTETS = WARPGROUP_TOKENS / 8;
// A stage has two parts, each with 128 bytes of every token.
constexpr int PART_BYTES = WARPGROUP_TOKENS * SWIZZLE_BYTES, STAGE_BYTES = 2 * PART_BYTES;

// A thread for each piece. Grid: pieces, tokens.
KERNEL(THREADS) arrange(ARGUMENTS(Arrange)) {
    start_and_await(chain);
    int piece = blockIdx.x * blockDim.x + threadIdx.x, first = piece / 16 * STEP_COLS;
    if (first >= p.cols) return;
    const u32* from = (const u32*)((const Half*)p.input + (u64)blockIdx.y * p.input_stride + first) + piece % 16;
    u32 words[4];
    UNROLL for (int t = 0; t < 4; t++) words[t] = first + 32 * t < p.cols ? from[16 * t] : 0;
    ((uint4*)p.output)[(u64)blockIdx.y * (round_up(p.cols, STEP_COLS) / 8) + piece] = {words[0], words[1], words[2],
                                                                                       words[3]};
}

template <int TOKENS> DEVICE void multiply_step(float (&sum)[4 * OCTETS], const u32 (&w)[2][16], u32 inputs) {
    u64 matrix = swizzled_matrix(inputs);
    begin_products();
    UNROLL for (int i = 0; i < 8; i++) {
        multiply_async<TOKENS>(sum, w[0][2 * i], w[1][2 * i], w[0][2 * i + 1], w[1][2 * i + 1],
                               matrix + (i / 4 * PART_BYTES + i % 4 * 32) / 16);
    }
    await_products(sum);
}

// The first warpgroup has tiles of gate and the second those of up: half of each group of one of down's steps, which
// is a run of its arranged pieces. Their sums meet in the inputs' shared memory.
DEVICE void finish_up(const Product& p, const float (&sum)[4 * OCTETS], Affine affine, int count, int rows, u32 room,
                      u32 output_rows) {
    auto place = [&](int warp, int n) { return room + 16 * ((warp * OCTETS + n) * 32 + lane_id()); };
    __syncthreads();
    UNROLL for (int n = 0; n < OCTETS; n++) {
        if (8 * n < count) in_arena<float4>(place(warp_id(), n)) = affine(sum + 4 * n);
    }
    __syncthreads();
    ROLLED for (int n = warp_id(); 8 * n < count; n += WARPGROUP_GEMM_WARPS) {
        u32 words[2][4];
        UNROLL for (int t = 0; t < 4; t++) {
            float4 gate = in_arena<float4>(place(t, n)), up = in_arena<float4>(place(4 + t, n));
            auto joined = [&](float gate, float up) { return activated(p.activation, gate, up); };
            bool inside = blockIdx.x / 2 * STEP_COLS + 32 * t < rows;
            words[0][t] = inside ? pack_halves(joined(gate.x, up.x), joined(gate.z, up.z)) : 0;
            words[1][t] = inside ? pack_halves(joined(gate.y, up.y), joined(gate.w, up.w)) : 0;
        }
        UNROLL for (int i = 0; i < 2; i++) {
            int token = 8 * n + 2 * quad_lane() + i;
            if (token >= count) continue;
            Half* row = (Half*)p.output + (u64)in_arena<int>(output_rows + 4 * token) * p.output_stride;
            ((uint4*)row)[8 * blockIdx.x + quad_id()] = {words[i][0], words[i][1], words[i][2], words[i][3]};
        }
    }
}

// A block takes `p.rounds` runs of tiles, one after another, all of one matrix. Grid: rows; runs of tokens, or bundles.
KERNEL(THREADS, 2) warpgroup_gemm(ARGUMENTS(Product)) {
    start(chain);
    bool dense = p.mode == PRODUCT_DENSE, up = p.mode == PRODUCT_UP;
    Bundle bundle = bundle_of(p, chain, p.block_tokens);
    if (bundle.count == 0) return;
    int warp = uniform(warp_id()), count = uniform(bundle.count), expert = (int)uniform(bundle.expert);
    int number = up ? blockIdx.x / 2 * 8 + warp % 4 * 2 + blockIdx.x % 2
                    : blockIdx.x * p.rounds * WARPGROUP_GEMM_WARPS + warp;
    int matrix = matrix_of(p, number, expert < 0, warp / 4);
    const Weights &m = p.matrices[matrix], &layout = p.matrices[0];
    stage_book(layout.book_start, layout.book_end);
    u32 output_rows = layout.book_end, input_rows = output_rows + 4 * WARPGROUP_TOKENS;
    u32 inputs = swizzle_start(input_rows + 4 * WARPGROUP_TOKENS);
    list_rows<WARPGROUP_TOKENS>(p, bundle, output_rows);

    Tile tile;
    tile.open(m, number - m.first_tile, layout.weights_at + warp * layout.tile_bytes);
    tile.move_to(expert < 0 ? 0 : expert_address(p.experts, expert));
    auto stage_weights = [&](int from) { tile.stage(m, from, min(from + m.panel, m.cols)); };
    auto stage_inputs = [&](u32 from, u32 stage) {
        u32 piece = from_here(threadIdx.x) % 16, token = from_here(threadIdx.x) / 16;
        const uint4* source = (const uint4*)p.input + from / 8 + piece;
        u32 to = stage + piece / 8 * PART_BYTES + swizzled(token, piece % 8);
        UNROLL for (int n = 0; n < 8; n += 2) {
            if (16 * n >= count) break;
            uint2 rows = in_arena<uint2>(input_rows + 32 * token + 4 * n);
            copy_async(to + 16 * n * SWIZZLE_BYTES, source + rows.x);
            copy_async(to + 16 * (n + 1) * SWIZZLE_BYTES, source + rows.y);
        }
    };
    stage_weights(0), commit_copies();
    if (dense) await_inputs(chain);
    await_copies<1>();
    __syncthreads();
    stage_inputs(0, inputs), commit_copies();

    // The groups of copies are those of weights and of inputs by turns.
    u32 stage = inputs;
    ROLLED for (int rounds = p.rounds; rounds > 0; rounds--, number += WARPGROUP_GEMM_WARPS) {
        float sum[4 * OCTETS] = {};
        ROLLED for (int from = 0, staged = 0; from < m.cols; from += STEP_COLS) {
            await_copies<1>();
            __syncwarp();
            u32 w[2][16], group = Tile::group_in(from - staged, m.cols - staged, from_here(quad_lane()));
            with_type(m.kind, [&](auto type) { tile.decode<type.value>(group, w); });
            await_copies<0>();
            show_to_products();
            __syncthreads();
            int next = from + STEP_COLS < m.cols ? from + STEP_COLS : 0;
            bool goes_on = next > 0 || rounds > 1;
            if (goes_on && (next == 0 || next == staged + m.panel)) {
                if (next == 0) tile.skip(m, WARPGROUP_GEMM_WARPS);
                stage_weights(staged = next);
            }
            commit_copies();
            u32 other = 2 * inputs + STAGE_BYTES - stage;
            if (goes_on) stage_inputs(next, other);
            commit_copies();
            if (count > 96) multiply_step<128>(sum, w, stage);
            else if (count > 64) multiply_step<96>(sum, w, stage);
            else if (count > 32) multiply_step<64>(sum, w, stage);
            else multiply_step<32>(sum, w, stage);
            stage = other;
        }

        Affine affine(p, matrix, expert, number);
        if (up) return finish_up(p, sum, affine, count, m.rows, inputs, output_rows);
        int row = number * TILE_ROWS + 2 * quad_id();
        if (row >= (dense ? p.tiles * TILE_ROWS : m.rows)) continue;
        UNROLL for (int n = 0; n < OCTETS; n++) {
            int token = 8 * n + 2 * quad_lane();
            if (token >= count) break;
            uint2 rows = in_arena<uint2>(output_rows + 4 * token);
            float4 four = affine(sum + 4 * n);
            write_two(p, (u64)rows.x * p.output_stride + row, four.x, four.z);
            if (token + 1 < count) write_two(p, (u64)rows.y * p.output_stride + row, four.y, four.w);
        }
    }
}
