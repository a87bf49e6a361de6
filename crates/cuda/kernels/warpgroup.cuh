// The products of a warpgroup, which is four neighbouring warps. Only sm_90a has these instructions.
#pragma once
#include "common.cuh"

// A matrix in shared memory has rows of so many bytes, in which pieces of 16 change places from row to row.
constexpr int SWIZZLE_BYTES = 128;

DEVICE u32 swizzled(u32 row, u32 piece) { return row * SWIZZLE_BYTES + 16 * (piece ^ row % 8); }

// The first offset from `at` on at which such a matrix may start.
DEVICE u32 swizzle_start(u32 at) { return at + -arena_address(at) % (8 * SWIZZLE_BYTES); }

// Describes it to the tensor cores. Adding 1 moves it on by 16 bytes.
DEVICE u64 swizzled_matrix(u32 at) {
    return (arena_address(at) & 0x3ffff) / 16 | 1 << 16 | u64(8 * SWIZZLE_BYTES / 16) << 32 | 1ull << 62;
}

// Lets products read what this thread has written to shared memory. A barrier must follow.
DEVICE void show_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int COUNT> DEVICE void await_products(float (&sum)[COUNT]) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sum[i])::"memory");
}

#define SUMS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_64 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_96 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_128 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FOUR_SUMS(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define SIXTEEN_SUMS(i) FOUR_SUMS(i), FOUR_SUMS(i + 4), FOUR_SUMS(i + 8), FOUR_SUMS(i + 12)
#define PRODUCT(cols)                                                                         \
    if constexpr (COLS == cols)                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32.f16.f16 {" SUMS_##cols    \
                 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"                                     \
                 : SIXTEEN_SUMS(0), SIXTEEN_SUMS(16), SIXTEEN_SUMS(32), SIXTEEN_SUMS(48)      \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "l"(b))

// Starts sum (64 × COLS) += a (64 × 16) · b (16 × COLS), where a row of the matrix `b` is one of its columns. A warp has
// 16 rows of `a` and of `sum`, as for `mma`, with four numbers for every eight columns.
//
// In a loop, `a` must be made anew in every turn: ptxas 12.9 can give its registers to other values while it is live.
template <int COLS> DEVICE void multiply_async(float (&sum)[64], u32 a0, u32 a1, u32 a2, u32 a3, u64 b) {
    PRODUCT(32);
    PRODUCT(64);
    PRODUCT(96);
    PRODUCT(128);
}
