// Matrix products for a few tokens, where the time goes to latency and to decoding weights.
//
// A warp takes one tile and a share of its columns. Whatever is known early is copied before the inputs are ready.
// The exact kernels take one token at a time.
#include "choice.cuh"
#include "tile.cuh"

template <class A> DEVICE u32 input_bytes(u32 cols) {
    return (cols + STEP_COLS - 1) / STEP_COLS * STEP_COLS * sizeof(A);
}

template <class A> DEVICE u32 input_at(u32 piece, int token) {
    return sizeof(A) == 2 ? piece_at(piece, token) : 16 * piece;
}

// Starts to copy rows of activations to shared memory, with zeros to the end of the last step.
template <class A>
DEVICE void stage_inputs(u32 at, const A* rows, int stride, u32 cols, int tokens, u32 thread, u32 threads) {
    u32 bytes = input_bytes<A>(cols), filled = cols * sizeof(A) / 16;
    ROLLED for (u32 piece = thread; piece < bytes / 16; piece += threads) {
        const u8* from = (const u8*)rows + 16 * min(piece, filled - 1);
        ROLLED for (int token = 0; token < tokens; token++) {
            copy_async_or_zero(at + token * bytes + input_at<A>(piece, token), from + (u32)(token * stride * sizeof(A)),
                               piece < filled);
        }
    }
    commit_copies();
}

// One warp's work.
struct Job {
    Tile tile;
    const Weights* m;
    int kind, begin, end;  // no columns for an idle warp
    u32 room;              // the warp's shared memory, which holds its weights and then its sums

    DEVICE Job(const Product& p, int warp) : kind(F16), begin(0), end(0), room(p.weights_at + warp * p.warp_bytes) {}

    // Starts to copy the first slab of share `split` of a tile.
    DEVICE void open(const Product& p, const Weights& matrix, u64 base, int number, int split) {
        m = &matrix, kind = matrix.kind, begin = split * matrix.share, end = min(begin + matrix.share, matrix.cols);
        tile.open(matrix, base, number, room);
        if (begin >= end) return;
        tile.stage(matrix, begin, min(begin + matrix.slab, end));
        commit_copies();
        tile.request(matrix, min(begin + matrix.slab, end), end);
    }

    // Multiplies by the tokens' inputs at `inputs`. The code books and the inputs must have arrived.
    // Unless it is `real` it takes one step and awaits nothing.
    template <class A, bool LONE> DEVICE void multiply(u32 inputs, int tokens, bool real, float (&sum)[4]) {
        float parts[4][4] = {};
        int stop = real ? end : min(end, begin + STEP_COLS);
        ROLLED for (int from = begin; from < stop; from += m->slab) {
            int cols = min(m->slab, stop - from);
            if (from > begin) {
                __syncwarp();
                tile.stage(*m, from, from + cols);
                commit_copies();
            }
            if (real) await_copies<0>();
            __syncwarp();
            if constexpr (sizeof(A) == 2) {
                // A lone token needs one column of the eight, so each of a step's pieces gets its own, and its own
                // sums.
                int token = LONE ? 0 : min(quad_id(), tokens - 1);
                u32 row = inputs + token * input_bytes<A>(m->cols) + 2 * from;
                with_type(kind, [&](auto type) {
                    ROLLED for (int done = 0; done < cols; done += STEP_COLS) {
                        u32 w[2][16];
                        tile.decode<type.value>(Tile::group_in(done, cols), w);
                        UNROLL for (int i = 0; i < 8; i++) {
                            int piece = 4 * quad_lane() + (LONE ? quad_id() % 4 : i / 2);
                            uint4 x = in_arena<uint4>(row + 2 * done + piece_at(piece, token));
                            multiply_piece(parts[LONE ? i / 2 : i % 2], w, i / 2, x, i % 2);
                        }
                    }
                });
            } else {
                ROLLED for (int i = 0; i < 2 * round_up(cols, STEP_COLS) / STEP_COLS; i++) {
                    int done = i / 2 * STEP_COLS;
                    float w[32], part = 0;
                    decode_floats(kind, i % 2 ? tile.row[1] : tile.row[0], Tile::group_in(done, cols), w);
                    UNROLL for (int j = 0; j < 32; j++) part +=
                        w[j] * in_arena<float>(inputs + 4 * (from + done + 32 * quad_lane() + j));
                    parts[0][0] += i % 2 ? 0 : part, parts[0][2] += i % 2 ? part : 0;
                }
            }
        }
        __syncwarp();
        UNROLL for (int i = 0; i < 4; i++) {
            if constexpr (sizeof(A) == 4) sum[i] = i % 2 ? 0 : warp_sum<4>(parts[0][i]);
            else if constexpr (!LONE) sum[i] = (parts[0][i] + parts[1][i]) * gain_of(kind);
            else if (i % 2) sum[i] = 0;
            else
                sum[i] = gain_of(kind) *
                         warp_sum<2>(quad_lane() ? parts[2][i] + parts[3][i + 1] : parts[0][i] + parts[1][i + 1]);
        }
    }

    // Leaves the warp's sums where `total` finds them, and waits for the block's other warps.
    DEVICE void publish(const float (&sum)[4], bool real) const {
        UNROLL for (int i = 0; i < 2; i++) {
            if (real)
                in_arena<float2>(room + 4 * ((2 * quad_lane() + i) * TILE_ROWS + 2 * quad_id())) =
                    make_float2(sum[i], sum[2 + i]);
        }
        __syncthreads();
    }
};

// An idle block stays until the next kernel's blocks have been placed, or two of them would take its multiprocessor.
DEVICE void hold_multiprocessor() {
#if __CUDA_ARCH__ >= 900
    constexpr int NANOSECONDS = 3000;
    for (u64 start = nanoseconds(); nanoseconds() - start < NANOSECONDS;) continue;
#endif
}

// The sum over some warps for one row and token, `index` being token × TILE_ROWS + row.
DEVICE float total(const Product& p, int first_warp, int warps, int index) {
    float sum = 0;
    u32 at = p.weights_at + first_warp * p.warp_bytes + 4 * index;
    ROLLED for (int warp = 0; warp < warps; warp += 2, at += 2 * p.warp_bytes) {
        sum += in_arena<float>(at) + (warp + 1 < warps ? in_arena<float>(at + p.warp_bytes) : 0);
    }
    return sum;
}

// Awaits one token's residual stream and norms it into shared memory. Each thread takes eight columns.
template <class A> DEVICE void norm_input(const Product& p, const Chain& chain) {
    const Norm& norm = p.norm;
    int col = 8 * threadIdx.x;
    bool inside = col < norm.width;
    float4 x[2] = {zero4(), zero4()}, weights[2] = {zero4(), zero4()};
    UNROLL for (int i = 0; i < 2; i++) if (inside) weights[i] = as<float4>(norm.weights + col + 4 * i);
    const float* source = norm.source + (u64)(norm.rows ? norm.rows[0] : 0) * norm.width;
    float inverse_width = __fdividef(1, norm.width);
    await_inputs(chain);
    UNROLL for (int i = 0; i < 2; i++) if (inside) x[i] = as<float4>(source + col + 4 * i);
    float squares = block_sum(dot(x[0], x[0]) + dot(x[1], x[1]), &in_arena<float>(p.weights_at - 128));
    float factor = rsqrtf(squares * inverse_width + norm.epsilon);
    UNROLL for (int i = 0; i < 2; i++) {
        float4 y = x[i] * factor * weights[i];
        u32 offset = (col + 4 * i) * sizeof(A);
        if (offset < input_bytes<A>(norm.width))
            store(&in_arena<A>(p.book_end + input_at<A>(offset / 16, 0) + offset % 16), y);
        if (inside && blockIdx.x == 0) store((A*)norm.output + col + 4 * i, y);
    }
}

// A block takes tiles of one matrix. Grid: tiles, tokens.
template <class A, bool LONE = true> DEVICE void project_body(const Product& p, const Chain& chain) {
    start(chain);
    int warp = uniform(warp_id());
    int block = blockIdx.x;
    const Weights& m = p.matrices[(block >= p.matrices[1].first_block) + (block >= p.matrices[2].first_block) +
                                  (block >= p.matrices[3].first_block)];
    stage_book(m.book_start, m.book_end);
    int first_tile = (block - m.first_block) * (warp_count() / m.splits), split = warp % m.splits;
    int tiles = min(warp_count() / m.splits, (m.rows + TILE_ROWS - 1) / TILE_ROWS - first_tile), tile = warp / m.splits;
    int first_token = blockIdx.y * p.block_tokens, tokens = min(p.block_tokens, p.tokens - first_token);
    Job job(p, warp);
    if (tile < tiles) job.open(p, m, 0, first_tile + tile, split);
    if (p.norm.source && 8 * threadIdx.x < m.cols) prefetch(p.norm.weights + 8 * threadIdx.x);
    // A tile's first warp adds up its sums, two tokens at a time.
    int first_sum = tile < tiles && split == 0 ? lane_id() : TILE_ROWS * NARROW_TOKENS;
    float* to = (float*)p.output + (u64)(first_token + lane_id() / TILE_ROWS) * p.output_stride +
                (m.first_tile + first_tile + tile) * TILE_ROWS + lane_id() % TILE_ROWS;
    // Fetching the instructions would take a good part of the kernel's few microseconds. So a block that starts early
    // first rehearses on whatever is in shared memory, writing nothing.
    ROLLED for (int real = !p.one_wave; real < 2; real++) {
        if (real) {
            if (LONE && p.norm.source) {
                norm_input<A>(p, chain);
            } else {
                const A* rows = (const A*)p.input + (u64)first_token * p.input_stride;
                await_inputs(chain);
                stage_inputs(p.book_end, rows, p.input_stride, m.cols, tokens, threadIdx.x, blockDim.x);
            }
            await_copies<0>();
        }
        __syncthreads();
        float sum[4] = {};
        job.multiply<A, LONE>(p.book_end, tokens, real, sum);
        job.publish(sum, real);
        ROLLED for (int i = first_sum; i < tokens * TILE_ROWS; i += 32) {
            float value = p.scale * total(p, warp, m.splits, i), *at = to + i / 32 * 2 * p.output_stride;
            // Nothing else adds here: the atomic only saves waiting for the old value.
            if (real && p.add) atomicAdd(at, value);
            if (real && !p.add) *at = value;
        }
    }
}

// SiLU(gate · y) × up · y for one pair. The router's launch has already done the shared expert's two products.
// Given scores, every block makes the router's choice for itself, and one saves it. Grid: tiles, places, tokens.
template <class A> DEVICE void expert_up_body(const Product& p, const Chain& chain) {
    start(chain);
    int warp = uniform(warp_id());
    int place = p.routes.first_place + blockIdx.y, token = blockIdx.z, pair = token * (p.routes.top_k + 1) + place;
    bool shared = place == p.routes.top_k;
    A* output = (A*)p.output + (u64)pair * p.output_stride;
    const Weights& m = p.matrices[warp / p.matrices[0].splits % 2];
    int first_tile = blockIdx.x * (warp_count() / (2 * m.splits));
    int split = warp % (2 * m.splits), tile = first_tile + warp / (2 * m.splits);
    Choice& choice = in_arena<Choice>(p.book_end + input_bytes<A>(m.cols));
    bool busy = !shared && tile * TILE_ROWS < m.rows;
    bool idle = shared || first_tile * TILE_ROWS >= m.rows;
    if (!idle) stage_book(p.book_start, p.book_end);
    if (p.choose.scores) choice.clear();
    __syncthreads();
    await_previous_kernel();
    stamp(chain, 1);
    const A* input = (const A*)p.input + (u64)token * p.input_stride;
    if (!idle) stage_inputs(p.book_end, input, 0, m.cols, 1, threadIdx.x, blockDim.x);
    int expert;
    if (p.choose.scores) {
        choice.make(p.choose.scores, p.choose.experts, p.routes.top_k);
        expert = choice.experts[shared ? 0 : place];
        if (blockIdx.x == 0 && blockIdx.y == gridDim.y - 1) {
            if (warp == 0) choice.save(p.choose, p.routes, token), __threadfence();
            __syncthreads();
        }
    } else {
        expert = p.routes.experts[pair];
    }
    release_next_kernel();

    if (shared) {
        const float* row = p.shared_sums + (u64)token * p.choose.stride;
        ROLLED for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.shared_width; i += gridDim.x * blockDim.x) {
            store(output + i, silu(row[i]) * row[p.shared_width + i]);
        }
    }
    if (idle) {
        if (p.one_wave) hold_multiprocessor();
        return;
    }

    Job job(p, warp);
    if (busy) job.open(p, m, expert_address(p.experts, expert), tile, split - (split >= m.splits) * m.splits);
    // A warp need not wait here for the weights that it has just asked for.
    if (job.begin < job.end) await_copies<1>();
    else await_copies<0>();
    __syncthreads();
    float sum[4] = {};
    job.multiply<A, true>(p.book_end, 1, true, sum);
    job.publish(sum, true);
    if (busy && split == 0) {
        float gate_or_up = total(p, warp + lane_id() / TILE_ROWS * m.splits, m.splits, lane_id() % TILE_ROWS);
        float value = silu(gate_or_up) * __shfl_xor_sync(ALL_LANES, gate_or_up, TILE_ROWS);
        if (lane_id() < TILE_ROWS) store(output + tile * TILE_ROWS + lane_id(), value);
    }
}

// Adds all of a token's experts to one tile of its residual stream, each warp taking a place. Grid: tiles, tokens.
// The routes and the experts are read early: `expert_up` lets this kernel start only once they are in memory.
template <class A> DEVICE void expert_down_body(const Product& p, const Chain& chain) {
    start(chain);
    int warp = uniform(warp_id());
    stage_book(p.book_start, p.book_end);
    int token = blockIdx.y, first_place = p.routes.first_place + warp;
    u32 inputs = p.book_end + warp * input_bytes<A>(p.input_stride);
    Job job(p, warp);
    float sum[4] = {};
    ROLLED for (int place = first_place; place < p.routes.end_place; place += warp_count()) {
        int pair = token * (p.routes.top_k + 1) + place;
        bool shared = place == p.routes.top_k;
        const Weights& m = p.matrices[shared];
        float weight = ((volatile float*)p.routes.weights)[pair], part[4] = {};
        job.open(p, m, shared ? 0 : expert_address(p.experts, ((volatile int*)p.routes.experts)[pair]), blockIdx.x, 0);
        if (place == first_place) {
            await_copies<1>();
            __syncthreads();
            await_inputs(chain);
        }
        const A* input = (const A*)p.input + (u64)pair * p.input_stride;
        stage_inputs(inputs, input, 0, m.cols, 1, lane_id(), 32);
        job.multiply<A, true>(inputs, 1, true, part);
        UNROLL for (int i = 0; i < 4; i++) sum[i] += weight * part[i];
    }
    job.publish(sum, true);
    if (threadIdx.x < TILE_ROWS) {
        float* to = (float*)p.output + (u64)token * p.output_stride + blockIdx.x * TILE_ROWS + threadIdx.x;
        atomicAdd(to, p.scale * total(p, 0, warp_count(), threadIdx.x));
    }
}

// Two blocks' worth of registers, so that a kernel can start beside the one before it.
KERNEL_PAIR(project, Product, 32 * NARROW_WARPS, 2)
KERNEL(32 * NARROW_WARPS, 2) project_few(ARGUMENTS(Product)) { project_body<Half, false>(p, chain); }
KERNEL_PAIR(expert_up, Product, 32 * NARROW_WARPS, 2)
KERNEL_PAIR(expert_down, Product, 32 * NARROW_WARPS, 2)
