// Flash attention for long spans with heads of 64, on the instructions of compute capability 9.0 alone.
#include "flash.cuh"
#include "warpgroup.cuh"

// As `Stages`, with a page of keys and values in each of two stages. The block is two warpgroups.
struct PageStages {
    static constexpr int COUNT = PAGE_TOKENS, DIM = SWIZZLE_BYTES / 2, PART_BYTES = COUNT * SWIZZLE_BYTES;
    static constexpr bool NEEDS_EVERY_WARP = true;

    static DEVICE u32 stage_at(int from) { return swizzle_start(0) + from / COUNT % 2 * 2 * PART_BYTES; }

    static DEVICE void request(const Attend& p, u64 page, int from, int keys, int kv_head) {
        UNROLL for (int i = 0; i < 4; i++) {
            u32 key = threadIdx.x / 8 + i % 2 * COUNT / 2, piece = threadIdx.x % 8;
            copy_async_or_zero(stage_at(from) + i / 2 * PART_BYTES + swizzled(key, piece),
                               Held<Half>(p, page, i / 2, key, kv_head).numbers + 8 * piece, from + (int)key < keys);
        }
        commit_copies();
    }

    static DEVICE void await() { await_copies<0>(), show_to_products(); }
    static DEVICE u32 open(int from, int) { return stage_at(from); }

    static DEVICE void score(float (&scores)[COUNT / 8][4], const u32 (&q)[DIM / 16][4], u32 at) {
        u64 keys = swizzled_matrix(at);
        begin_products();
        multiply_64<false, false>(scores, q[0][0], q[0][1], q[0][2], q[0][3], keys);
        UNROLL for (int i = 1; i < DIM / 16; i++)
            multiply_64<true, false>(scores, q[i][0], q[i][1], q[i][2], q[i][3], keys + 2 * i);
        await_products((float (&)[COUNT / 2])scores);
    }

    static DEVICE void add_values(float (&sum)[DIM / 8][4], const u32 (&w)[COUNT / 8][2], u32 at) {
        u64 values = swizzled_matrix(at + PART_BYTES);
        begin_products();
        UNROLL for (int n = 0; n < COUNT / 8; n += 2)
            multiply_64<true, true>(sum, w[n][0], w[n][1], w[n + 1][0], w[n + 1][1], values + n * SWIZZLE_BYTES / 2);
        await_products((float (&)[DIM / 2])sum);
    }
};

KERNEL(256, 2) warpgroup_flash(ARGUMENTS(Attend)) { flash<64, Half, SEES_ALL, PageStages>(p, chain); }
