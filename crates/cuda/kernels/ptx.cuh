// The instructions that C++ has no name for. All but those of dependent launch and bulk copies exist from sm_80 on.
#pragma once
#include "abi.h"

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void

// Dynamic shared memory, which the kernels address by byte offset.
extern __shared__ __align__(128) u8 arena[];

DEVICE u32 arena_address(u32 at) { return (u32)__cvta_generic_to_shared(arena) + at; }

// The word at such an address, in a table that was complete before the address was worked out.
DEVICE u32 shared_word(u32 address) {
    u32 word;
    asm("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
    return word;
}

// Two halves are kept in a word, the first in the low bits. Numbers beyond their range become the largest half.
DEVICE u32 pack_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// The same, for numbers that are in range unless the file is damaged.
DEVICE u32 round_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float half_value(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u32 subtract_halves(u32 a, u32 b) {
    u32 result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
    u32 result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

// One half of a pair, twice. Arithmetic on halves does this to its operands for nothing.
DEVICE u32 twice(u32 pair, int which) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[which]));
    return pair;
}

// `bits & mask | set`. Given two constants, the compiler would make two instructions of it.
DEVICE u32 mask_and_set(u32 bits, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
    return bits;
}

// Each of the four low nibbles of `choice` picks a byte of `low` and `high`, or with 8 added, that byte's sign.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 choice) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(choice));
    return bytes;
}

// The same value, but nothing that follows from it is worked out before this point. Otherwise the compiler lifts the
// offsets of every format out of the loops around `with_type`, and runs out of registers.
DEVICE u32 from_here(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Unlike `fmaxf`, it keeps a NaN.
DEVICE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// sum (16 × 8) += a (16 × 16) · b (16 × 8). With g = lane / 4 and t = lane % 4, a lane holds rows g and g + 8 of
// `a` and `sum`, columns 2t and 2t + 1 of `sum`, column g of `b`, and inner indexes 2t, 2t + 1, 2t + 8 and 2t + 9.
DEVICE void mma(float (&sum)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The same for 32 inner indexes, with unsigned bytes in `a` and signed ones in `b`.
DEVICE void mma(int (&sum)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Four 8 × 8 matrices of halves. Each lane names one row, and gets two halves of each matrix.
DEVICE uint4 load_matrices(u32 at) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(arena_address(at)));
    return m;
}

DEVICE uint4 load_matrices_transposed(u32 at) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(arena_address(at)));
    return m;
}

// Starts to copy 16 bytes into shared memory.
DEVICE void copy_async(u32 at, const void* source) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(arena_address(at)), "l"(source) : "memory");
}

// Weights are read once in a step. Unless they leave the L2 cache first, they push out the kernels' instructions.
DEVICE u64 passing_through() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

DEVICE void copy_weights(u32 at, const void* source) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(arena_address(at)),
                 "l"(source), "l"(passing_through())
                 : "memory");
}

// The same as `copy_async`, but writes zeros unless `wanted`.
DEVICE void copy_async_or_zero(u32 at, const void* source, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(arena_address(at)), "l"(source),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest PENDING groups of this thread's copies.
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Adds to two neighbouring floats without waiting for them.
DEVICE void add_two(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second) : "memory");
#else
    atomicAdd(to, first), atomicAdd(to + 1, second);
#endif
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A bulk copy to `shared::cta` takes nvcc 12.8. On sm_120, which also runs this PTX, the older form calls into the
// driver, which then reserves gigabytes for the threads' stacks.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define BULK_COPIES
// A gate is eight bytes of shared memory. It opens, for the next time, once the bytes that it expects have come.
DEVICE void make_gate(u32 gate) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(arena_address(gate))
                 : "memory");
}

DEVICE void expect_bytes(u32 gate, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arena_address(gate)), "r"(bytes)
                 : "memory");
}

// Has the copy engine bring a multiple of 16 bytes of weights into shared memory, through a gate.
DEVICE void copy_bulk(u32 at, const void* source, u32 bytes, u32 gate) {
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(arena_address(at)),
        "l"(source), "r"(bytes), "r"(arena_address(gate)), "l"(passing_through())
        : "memory");
}

// `parity` is that of the times that it has opened before.
DEVICE void await_gate(u32 gate, u32 parity) {
    for (u32 open = 0; !open;) {
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(open)
                     : "r"(arena_address(gate)), "r"(parity)
                     : "memory");
    }
}
#endif

DEVICE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// What the host wrote before this word is seen after it, and likewise the other way.
DEVICE u64 load_from_host(const u64* word) {
    u64 value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

DEVICE void store_for_host(u64* word, u64 value) {
    asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
