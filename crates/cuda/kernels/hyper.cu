// Hyper-connections: how a block reads several residual streams, and writes to them.
//
// A block's operation adds its result to the branch, which starts as zeros. The streams take it in, each times its
// gate, when they are next read. A few tokens need only `hyper_down` and `hyper_up`, which have their weights in
// registers before their inputs are ready. More go through three small kernels, with dense products between them.
#include "fixed.cuh"
#include "gemv.cuh"
#include "norm.cuh"

DEVICE float* stream_of(const Hyper& p, int token, int stream) {
    return p.residual + ((u64)(p.rows ? p.rows[token] : token) * p.streams + stream) * p.hidden;
}

// What follows from a row of down, or of inject, which comes after it. Only the first has a result.
DEVICE float use_product(const Hyper& p, u64 token, int row, float product, bool writes_gates) {
    float x = __fdividef(product, p.streams);
    if (row < p.rank) return silu(x);
    if (writes_gates && p.gates && row < p.rank + p.streams) p.gates[token * p.streams + row - p.rank] = 2 * sigmoid(x);
    return 0;
}

// Adds what a stream is owed and, if there are weights, norms it. Grid: tokens, streams.
template <class A> DEVICE void hyper_norm_body(const Hyper& p, const Chain& chain) {
    u64 token = blockIdx.x, row = token * p.streams + blockIdx.y;
    Norm norm = {nullptr, nullptr, p.norm ? p.norm + blockIdx.y * p.hidden : nullptr, nullptr, p.hidden, p.epsilon};
    norm_row(norm, chain, stream_of(p, token, blockIdx.y), (A*)p.normed + row * p.hidden, [&](float* x, int col) {
        float4 four = as<float4>(x + col);
        if (p.owed) store(x + col, four = multiply_add(load4(p.branch + token * p.hidden + col), p.owed[row], four));
        return four;
    });
}

KERNEL_PAIR(hyper_norm, Hyper, COMBINE_THREADS)

// Between the two products. Grid: tokens.
template <class A> DEVICE void hyper_activate_body(const Hyper& p, const Chain& chain) {
    start_and_await(chain);
    u64 token = blockIdx.x;
    int rows = p.rank + (p.gates ? TILE_ROWS : 0);
    for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        float low = use_product(p, token, row, p.products[token * rows + row], true);
        if (row < p.rank) store((A*)p.low + token * p.rank + row, low);
    }
}

KERNEL_PAIR(hyper_activate, Hyper, COMBINE_THREADS)

// After them. Grid: tokens.
template <class A> DEVICE void hyper_mix_body(const Hyper& p, const Chain& chain) {
    start_and_await(chain);
    u64 first = (u64)blockIdx.x * p.hidden;
    for (int col = 4 * threadIdx.x; col < p.hidden; col += 4 * blockDim.x) {
        float4 sum = zero4();
        UNROLL_BY(4) for (int stream = 0; stream < p.streams; stream++) {
            u64 at = first * p.streams + stream * p.hidden + col;
            float4 up = as<float4>(p.products + at);
            sum = sum + load4((const A*)p.normed + at) *
                            make_float4(sigmoid(up.x), sigmoid(up.y), sigmoid(up.z), sigmoid(up.w));
        }
        store((A*)p.output + first + col, sum * (1.0f / p.streams));
        store(p.branch + first + col, zero4());
    }
}

KERNEL_PAIR(hyper_mix, Hyper, COMBINE_THREADS)

// A span of a tile's columns, in a warp's registers.
struct Span {
    static constexpr int STEPS = SPAN_COLS / STEP_COLS, INPUT_BYTES = 2 * SPAN_COLS;
    u32 w[STEPS][2][16];

    // The whole block calls it. The warp's shared memory is then free.
    DEVICE Span(const Weights& m, int number, int span) {
        int begin = span * SPAN_COLS, cols = min(SPAN_COLS, m.cols - begin);
        stage_book(m.book_start, m.book_end);
        Tile tile;
        tile.open(m, number, room_of(m, warp_id()));
        tile.stage(m, begin, begin + cols), commit_copies();
        await_copies<0>();
        __syncthreads();
        UNROLL for (int step = 0; step < STEPS; step++) {
            u32 group = Tile::group_in(step * STEP_COLS, cols, from_here(quad_lane()));
            with_type(m.kind, [&](auto type) { tile.decode<type.value>(group, w[step]); });
        }
        __syncwarp();
    }

    // Multiplies by the tokens' halves at `inputs`, and publishes each one's sums times `factor(token)`.
    template <class Factor> DEVICE void multiply(const Weights& m, u32 inputs, int tokens, Factor factor) const {
        float sums[2][4] = {};
        u32 own = min(quad_id(), tokens - 1);
        UNROLL for (int i = 0; i < 4 * STEPS; i++) {
            uint4 x = in_arena<uint4>(inputs + own * INPUT_BYTES + piece_at(i / 4 * 16 + 4 * quad_lane() + i % 4, own));
            UNROLL for (int half = 0; half < 2; half++) multiply_piece(sums[half], w[i / 4], i % 4, x, half);
        }
        __syncwarp();
        UNROLL for (int i = 0; i < 2; i++) {
            int token = 2 * quad_lane() + i;
            if (token >= tokens) continue;
            float scale = gain_of(m.kind) * scale_of(m.scales, -1) * factor(token);
            publish(m, warp_id(), token, (sums[0][i] + sums[1][i]) * scale, (sums[0][2 + i] + sums[1][2 + i]) * scale);
        }
    }
};

// What one stream gives to each row of down and of inject, and after those the factor of its norm.
DEVICE float* partial_of(const Hyper& p, int token, int stream) {
    return p.partial + (token * p.streams + stream) * (p.rank + 2 * TILE_ROWS);
}

// A warp for each span of a stream. Others are still reading the streams, so it leaves them, with what they were owed,
// in `products`. Grid: tiles of down and then of inject, streams.
KERNEL(32 * HYPER_WARPS, 2) hyper_down(ARGUMENTS(Hyper)) {
    __shared__ float squares[MMA_TOKENS][HYPER_WARPS];
    start(chain);
    int warp = warp_id(), stream = blockIdx.y, injects = blockIdx.x * TILE_ROWS >= p.rank;
    const Weights& m = p.down[injects];
    const float* norm = p.norm + stream * p.hidden + 8 * threadIdx.x;
    prefetch(norm);
    Span span(m, injects ? 0 : blockIdx.x, stream * warp_count() + warp);
    u32 thread = (stream * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x,
        threads = gridDim.x * gridDim.y * blockDim.x;
    ROLLED for (u32 at = 128 * thread; at < p.up.rows * p.up.row_bytes; at += 128 * threads)
        prefetch((const u8*)p.up.address + at);
    await_inputs(chain);

    ROLLED for (int token = 0; token < p.tokens; token++) {
        float4 x[2], branch[2];
        int row = token * p.streams + stream;
        read_span(x, stream_of(p, token, stream), warp, p.hidden);
        if (p.owed) {
            read_span(branch, p.branch + token * p.hidden, warp, p.hidden);
            UNROLL for (int i = 0; i < 2; i++) x[i] = multiply_add(branch[i], p.owed[row], x[i]);
        }
        // The span is normed alone, to suit halves, and its sums make up for that.
        float sum = warp_sum(dot(x[0], x[0]) + dot(x[1], x[1])), factor = rms_factor(sum, SPAN_COLS, p.epsilon);
        if (lane_id() == 0) squares[token][warp] = sum;
        Half* input = &in_arena<Half>(room_of(m, warp) + token * Span::INPUT_BYTES + piece_at(lane_id(), token));
        UNROLL for (int i = 0; i < 2; i++) {
            if (blockIdx.x == 0) store(p.products + row * p.hidden + 8 * threadIdx.x + 4 * i, x[i]);
            store(input + 4 * i, x[i] * factor * as<float4>(norm + 4 * i));
        }
    }
    __syncwarp();
    span.multiply(m, room_of(m, warp), p.tokens,
                  [&](int token) { return fast_reciprocal(rms_factor(squares[token][warp], SPAN_COLS, p.epsilon)); });
    __syncthreads();
    ROLLED for (int i = threadIdx.x; i < p.tokens * TILE_ROWS; i += blockDim.x) {
        float sum = 0, *to = partial_of(p, i / TILE_ROWS, stream);
        ROLLED for (int other = 0; other < warp_count(); other++) sum += squares[i / TILE_ROWS][other];
        float factor = rms_factor(sum, p.hidden, p.epsilon);
        to[blockIdx.x * TILE_ROWS + i % TILE_ROWS] = total(m, 0, warp_count(), i) * factor;
        if (blockIdx.x == 0 && i % TILE_ROWS == 0) to[p.rank + TILE_ROWS] = factor;
    }
}

// A block takes the same TILE_ROWS columns of all streams, with a warp for each stream and each span of the rank.
// Shared memory: the code books, the inputs as [span][token], then the warps' own.
KERNEL(32 * HYPER_WARPS, 2) hyper_up(ARGUMENTS(Hyper)) {
    __shared__ float normed[MMA_TOKENS * HYPER_WARPS * TILE_ROWS];
    start(chain);
    const Weights& m = p.up;
    int spans = m.splits, first_col = blockIdx.x * TILE_ROWS;
    Span span(m, warp_id() / spans * gridDim.x + blockIdx.x, warp_id() % spans);
    auto inputs = [&](int number) { return m.book_end + number * p.tokens * Span::INPUT_BYTES; };
    await_inputs(chain);

    // The last warps have the least to do below.
    ROLLED for (int i = blockDim.x - 1 - threadIdx.x; i < p.tokens * p.streams * TILE_ROWS; i += blockDim.x) {
        int row = i / TILE_ROWS, stream = row % p.streams, col = first_col + i % TILE_ROWS;
        float x = p.products[row * p.hidden + col];
        normed[i] = x * partial_of(p, row / p.streams, stream)[p.rank + TILE_ROWS] * p.norm[stream * p.hidden + col];
        if (p.owed) p.residual[row * p.hidden + col] = x;
    }
    ROLLED for (int token = 0; token < p.tokens; token++) {
        ROLLED for (int row = 2 * threadIdx.x; row < spans * SPAN_COLS + TILE_ROWS; row += 2 * blockDim.x) {
            float2 sum = {0, 0};
            UNROLL_BY(4) for (int stream = 0; row < p.rank + TILE_ROWS && stream < p.streams; stream++) {
                float2 part = as<float2>(partial_of(p, token, stream) + row);
                sum.x += part.x, sum.y += part.y;
            }
            bool writes = blockIdx.x == 0;
            u32 low =
                pack_halves(use_product(p, token, row, sum.x, writes), use_product(p, token, row + 1, sum.y, writes));
            u32 at = inputs(row / SPAN_COLS) + token * Span::INPUT_BYTES + piece_at(row % SPAN_COLS / 8, token);
            if (row < spans * SPAN_COLS) in_arena<u32>(at + row % 8 * 2) = low;
        }
    }
    __syncthreads();
    span.multiply(m, inputs(warp_id() % spans), p.tokens, [](int) { return 1.0f; });
    __syncthreads();
    ROLLED for (int i = threadIdx.x; i < p.tokens * TILE_ROWS; i += blockDim.x) {
        int token = i / TILE_ROWS, at = token * p.hidden + first_col + i % TILE_ROWS;
        float sum = 0;
        UNROLL_BY(4) for (int stream = 0; stream < p.streams; stream++) {
            float gate = sigmoid(total(m, stream * spans, spans, i));
            sum += normed[(token * p.streams + stream) * TILE_ROWS + i % TILE_ROWS] * gate;
        }
        store((Half*)p.output + at, __fdividef(sum, p.streams));
        p.branch[at] = 0;
    }
}
