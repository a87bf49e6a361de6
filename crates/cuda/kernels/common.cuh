// What every kernel uses: its place in the chain of launches, activations, and sums over warps.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define ARGUMENTS(Type) const __grid_constant__ Type p, const Chain chain

// Declares `name` for halves and `name_exact` for floats, both running `name_body`.
#define KERNEL_PAIR(name, Type, ...)                                           \
    KERNEL(__VA_ARGS__) name(ARGUMENTS(Type)) { name##_body<Half>(p, chain); } \
    KERNEL(__VA_ARGS__) name##_exact(ARGUMENTS(Type)) { name##_body<float>(p, chain); }

constexpr float LOG2_E = 1.4426950408889634f;
constexpr u32 ALL_LANES = 0xffffffffu;
#define MINUS_INFINITY __uint_as_float(0xff800000u)

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE int warp_count() { return blockDim.x / 32; }
DEVICE int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

template <class T> DEVICE T& in_arena(u32 at) { return *reinterpret_cast<T*>(arena + at); }
template <class T> DEVICE T& as(void* address) { return *reinterpret_cast<T*>(address); }
template <class T> DEVICE const T& as(const void* address) { return *reinterpret_cast<const T*>(address); }

template <int VALUE> struct Constant {
    static constexpr int value = VALUE;
};

DEVICE void stamp(const Chain& chain, int which) {
    if (chain.trace && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) chain.trace[which] = nanoseconds();
}

// With dependent launch a kernel starts while those before it still run. Until `await_inputs`, which every block
// must call, it writes no global memory and reads only weights and the step's description. If the kernel before it
// is not early, it may also read what the kernels before that one wrote.
DEVICE void start(const Chain& chain) {
    if (chain.early) release_next_kernel();
    stamp(chain, 0);
}

DEVICE void await_inputs(const Chain& chain) {
    await_previous_kernel();
    if (!chain.early) release_next_kernel();
    stamp(chain, 1);
}

DEVICE void start_and_await(const Chain& chain) {
    start(chain);
    await_inputs(chain);
}

// A span's snapshots, and after the last of them its own state at its end.
DEVICE Checkpoint checkpoint_of(const Batch& batch, const Sequence& sequence, int number) {
    if (number < sequence.snapshots) return batch.checkpoints[sequence.first_snapshot + number];
    return {sequence.tokens, sequence.state};
}

struct Half {
    u16 bits;
};

DEVICE float load(const float* from) { return *from; }
DEVICE float load(const Half* from) { return half_value(from->bits); }
DEVICE float4 four_halves(u32 first, u32 second) {
    return make_float4(half_value(first), half_value(first >> 16), half_value(second), half_value(second >> 16));
}
DEVICE float4 load4(const float* from) { return as<float4>(from); }
DEVICE float4 load4(const Half* from) { return four_halves(as<uint2>(from).x, as<uint2>(from).y); }
DEVICE void store(float* to, float value) { *to = value; }
DEVICE void store(Half* to, float value) { to->bits = (u16)pack_halves(value, 0); }
DEVICE void store(float* to, float4 v) { as<float4>(to) = v; }
DEVICE void store(Half* to, float4 v) { as<uint2>(to) = make_uint2(pack_halves(v.x, v.y), pack_halves(v.z, v.w)); }

DEVICE float4 operator*(float4 a, float4 b) { return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w); }
DEVICE float4 operator*(float4 a, float b) { return make_float4(a.x * b, a.y * b, a.z * b, a.w * b); }
DEVICE float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
// These two leave the compiler no choice of roundings, so that kernels which must agree do.
DEVICE float squares_in(float4 a) { return fmaf(a.x, a.x, fmaf(a.y, a.y, fmaf(a.z, a.z, a.w * a.w))); }
DEVICE float4 multiply_add(float4 a, float b, float4 c) {
    return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}
DEVICE float4 zero4() { return make_float4(0, 0, 0, 0); }

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

DEVICE float activated(const Activation& f, float gate, float up) {
    float g = -max_or_nan(-gate, -f.limit), u = max_or_nan(-max_or_nan(-up, -f.limit), -f.limit);
    return g * sigmoid(f.slope * g) * (u + f.offset);
}

// Over each aligned run of LANES lanes.
template <int LANES = 32> DEVICE float warp_sum(float value) {
    UNROLL for (int other = LANES / 2; other > 0; other /= 2) value += __shfl_xor_sync(ALL_LANES, value, other);
    return value;
}

template <int LANES = 32> DEVICE float warp_max(float value) {
    UNROLL for (int other = LANES / 2; other > 0; other /= 2) value =
        fmaxf(value, __shfl_xor_sync(ALL_LANES, value, other));
    return value;
}

// `room` is a float for each warp, in shared memory.
DEVICE float block_sum(float value, float* room) {
    value = warp_sum(value);
    if (lane_id() == 0) room[warp_id()] = value;
    __syncthreads();
    return warp_sum(lane_id() < warp_count() ? room[lane_id()] : 0);
}

// The same for the largest of numbers that are not negative.
DEVICE float block_max(float value, float* room) {
    value = warp_max(value);
    if (lane_id() == 0) room[warp_id()] = value;
    __syncthreads();
    return warp_max(lane_id() < warp_count() ? room[lane_id()] : 0);
}

DEVICE float rms_factor(float squares, int width, float epsilon) {
    return rsqrtf(__fdividef(squares, width) + epsilon);
}

// An integer that orders as the float does, with both zeros equal. Even a NaN has its place.
DEVICE u32 order_of(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float from_order(u32 order) { return __uint_as_float(order >> 31 ? order & 0x7fffffffu : ~order); }
