// Kernels that take one token's row of the residual stream in each block.
#include "formats.cuh"
#include "norm.cuh"

constexpr int THREADS = 256;

// Decodes a row of the table, `p.copies` times. Shared memory: the code books, then the row as stored.
template <class A> DEVICE void decode_row(const Embed& p, int id) {
    const Weights& m = p.table;
    u32 bytes = m.row_bytes;
    u64 source = m.address + (u64)id * bytes, skew = source % 16;
    for (u32 at = 16 * threadIdx.x; at < skew + bytes; at += 16 * THREADS)
        copy_async(BOOK_BYTES + at, (const u8*)(source - skew + at));
    stage_book(0, BOOK_BYTES);
    await_copies<0>();
    __syncthreads();
    float scale = p.scale * (m.scales ? *m.scales : 1);
    for (int group = threadIdx.x; group < m.cols / 32; group += THREADS) {
        float w[32];
        A* to = (A*)p.output + (u64)blockIdx.x * p.copies * m.cols + 32 * group;
        decode_floats(m.kind, BOOK_BYTES + skew, group, w);
        ROLLED for (int copy = 0; copy < p.copies; copy++, to += m.cols) {
            UNROLL for (int i = 0; i < 32; i += 4)
                store(to + i, make_float4(w[i], w[i + 1], w[i + 2], w[i + 3]) * scale);
        }
    }
}

KERNEL(THREADS) embed(ARGUMENTS(Embed)) {
    start_and_await(chain);
    int id = p.batch.tokens[blockIdx.x].id;
    if (id >= 0) decode_row<float>(p, id);
}

// The same into activations, for a table that has a row for each of the step's tokens.
template <class A> DEVICE void unpack_body(const Embed& p, const Chain& chain) {
    start_and_await(chain);
    decode_row<A>(p, blockIdx.x);
}

KERNEL_PAIR(unpack, Embed, THREADS)

template <class A, class Read> DEVICE void norm_row(const Norm& p, const Chain& chain, A* output, Read read) {
    norm_row(p, chain, p.source + (u64)(p.rows ? p.rows[blockIdx.x] : blockIdx.x) * p.width, output, read);
}

template <class A> DEVICE void norm_row(const Norm& p, const Chain& chain, A* output) {
    norm_row(p, chain, output, [](float* x, int col) { return as<float4>(x + col); });
}

template <class A> DEVICE void rms_norm_body(const Norm& p, const Chain& chain) {
    norm_row(p, chain, (A*)p.output + (u64)blockIdx.x * p.width);
}

KERNEL_PAIR(rms_norm, Norm, COMBINE_THREADS)

template <class A> DEVICE void join_body(const Join& p, const Chain& chain) {
    u64 width = p.norm.width;
    A* output = (A*)p.norm.output + 2 * blockIdx.x * width;
    norm_row(p.norm, chain, output);
    for (int col = 4 * threadIdx.x; col < width; col += 4 * THREADS)
        store(output + width + col, as<float4>(p.previous + blockIdx.x * width + col));
}

KERNEL_PAIR(join, Join, THREADS)

KERNEL(THREADS) steer(ARGUMENTS(Steer)) {
    start(chain);
    for (int col = 8 * threadIdx.x; col < p.width; col += 8 * THREADS) prefetch(p.direction + col);
    await_inputs(chain);
    float* x = p.residual + (u64)blockIdx.x * p.width;
    for (int col = 4 * threadIdx.x; col < p.width; col += 4 * THREADS)
        store(x + col, as<float4>(x + col) + as<float4>(p.direction + col) * p.scale);
}

// Writes the block's row of inner activations times `factor`, and gives the largest magnitude of the thread's.
template <class A> DEVICE float activate_row(const Activate& p, float factor) {
    constexpr int AT_ONCE = 3;
    const float* row = p.projected + (u64)blockIdx.x * 2 * p.width;
    A* output = (A*)p.output + (u64)blockIdx.x * p.width;
    int step = 4 * blockDim.x;
    float largest = 0;
    ROLLED for (int first = 4 * threadIdx.x; first < p.width; first += AT_ONCE * step) {
        float4 gates[AT_ONCE], ups[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int col = min(first + i * step, p.width - 4);
            gates[i] = as<float4>(row + col), ups[i] = as<float4>(row + p.width + col);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            auto joined = [&](float gate, float up) {
                float value = activated(p.activation, gate, up);
                largest = fmaxf(largest, fabsf(value));
                return value;
            };
            float4 gate = gates[i], up = ups[i];
            float4 x = {joined(gate.x, up.x), joined(gate.y, up.y), joined(gate.z, up.z), joined(gate.w, up.w)};
            if (first + i * step < p.width) store(output + first + i * step, x * factor);
        }
    }
    return largest;
}

// In dense models a few tokens have inner activations far larger than the rest. A row that does not suit halves is
// written again, divided by a power of two.
template <class A> DEVICE void activate_body(const Activate& p, const Chain& chain) {
    __shared__ float room[COMBINE_THREADS / 32];
    start_and_await(chain);
    float largest = block_max(activate_row<A>(p, 1), room), scale = 1;
    if (sizeof(A) == 2 && (largest >= 0x1p15f || largest < 0x1p-8f)) {
        scale = __uint_as_float(__float_as_uint(fmaxf(largest, 1e-30f)) & 0x7f800000) * 0x1p-14f;
        activate_row<A>(p, 1 / scale);
    }
    if (threadIdx.x == 0) p.scales[blockIdx.x] = scale;
}

KERNEL_PAIR(activate, Activate, COMBINE_THREADS)

template <class A> DEVICE void accumulate_body(const Accumulate& p, const Chain& chain) {
    u64 first = (u64)blockIdx.x * p.norm.width;
    norm_row(p.norm, chain, (A*)p.norm.output + first, [&](float* x, int col) {
        float4 sum = as<float4>(x + col) + as<float4>(p.outputs + first + col) * (p.scale * p.scales[blockIdx.x]);
        store(x + col, sum);
        return sum;
    });
}

KERNEL_PAIR(accumulate, Accumulate, COMBINE_THREADS)

// A thread takes four columns, and asks for several pairs' outputs at a time. Grid: runs of columns, tokens.
// It can norm a row only if one block has all of it.
KERNEL(COMBINE_THREADS) combine(ARGUMENTS(Combine)) {
    constexpr int AT_ONCE = 12;
    __shared__ float room[COMBINE_THREADS / 32];
    start(chain);
    int width = p.norm.width, own = 4 * (blockIdx.x * blockDim.x + threadIdx.x), col = min(own, width - 4);
    u64 first_pair = blockIdx.y * (p.routes.top_k + 1), at = (u64)blockIdx.y * width + col;
    float4 norm = p.norm.weights ? as<float4>(p.norm.weights + col) : zero4();
    await_inputs(chain);
    float4 old = as<float4>(p.norm.source + at), sum = zero4();
    ROLLED for (int first = 0; first < p.routes.places; first += AT_ONCE) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int place = min(first + i, p.routes.places - 1);
            uint2 h = as<uint2>((const Half*)p.pairs + first_pair * width + (place * width + col));
            sum = sum + four_halves(h.x, h.y) * (p.routes.weights[first_pair + place] * (place == first + i));
        }
    }
    float4 x = own < width ? old + sum * (p.scale * PAIR_HEADROOM) : zero4();
    if (own < width) store(p.norm.source + at, x);
    if (!p.norm.weights) return;
    float factor = rms_factor(block_sum(dot(x, x), room), width, p.norm.epsilon);
    if (own < width) store((Half*)p.norm.output + at, x * factor * norm);
}
