// A warp's tile of 16 rows of weights, on its way from global memory through shared memory to the tensor cores.
//
// The four lanes of quad g copy and decode rows 2g and 2g + 1, each lane a group of its own in every step. The
// tensor cores add over columns in any order, so a lane simply meets its 32 weights with the same 32 inputs.
#pragma once
#include "formats.cuh"

DEVICE int quad_id() { return lane_id() / 4; }
DEVICE int quad_lane() { return threadIdx.x % 4; }

// A value that is the same in all lanes. The compiler then knows so, and keeps what follows from it in fewer registers.
DEVICE u32 uniform(u32 value) { return __reduce_max_sync(ALL_LANES, value); }

DEVICE u32 bytes_for(const Weights& m, int cols) { return (u32)cols * m.span / SPAN_COLS; }

struct Tile {
    const u8* source[2];  // the quad's rows
    u32 buffer;           // where its first row goes in shared memory; its second goes eight rows on
    u32 row[2];           // where the staged columns begin, since a copy starts at a multiple of 16 bytes

    // Rows past the matrix's end repeat its last one. `base` is a routed expert's address, or 0.
    DEVICE void open(const Weights& m, u64 base, int tile, u32 at) {
        UNROLL for (int h = 0; h < 2; h++) {
            int number = min(tile * TILE_ROWS + 2 * quad_id() + h, m.rows - 1);
            source[h] = (const u8*)(base + m.address + (u64)number * bytes_for(m, m.cols));
        }
        buffer = at + quad_id() * m.row_stride;
    }

    // Starts to copy the columns from `begin` to `end`.
    DEVICE void stage(const Weights& m, int begin, int end) {
        u32 offset = bytes_for(m, begin), bytes = bytes_for(m, end - begin);
        UNROLL for (int h = 0; h < 2; h++) {
            u32 skew = (u32)(u64)(source[h] + offset) % 16, to = buffer + h * 8 * m.row_stride;
            const u8* from = source[h] + offset - skew;
            ROLLED for (u32 at = 16 * quad_lane(); at < skew + bytes; at += 320) {
                UNROLL for (u32 more = 0; more < 320; more += 64) if (at + more < skew + bytes)
                    copy_async(to + at + more, from + at + more);
            }
            row[h] = to + skew;
        }
    }

    // Asks for columns that will be staged later.
    DEVICE void request(const Weights& m, int begin, int end) {
        u32 last = bytes_for(m, end);
        ROLLED for (u32 at = bytes_for(m, begin) + 64 * quad_lane(); at < last; at += 256) {
            prefetch(source[0] + at), prefetch(source[1] + at);
        }
    }

    // The lane's group in the step that starts `done` columns into a slab of `cols`. Past the slab's end it is the
    // last group, which then meets inputs of zero.
    static DEVICE u32 group_in(int done, int cols) { return min((u32)done / 32 + quad_lane(), (u32)cols / 32 - 1); }

    template <int KIND> DEVICE void decode(u32 group, u32 (&pairs)[2][16]) const {
        UNROLL for (int h = 0; h < 2; h++) decode_halves<KIND>(row[h], group, pairs[h]);
    }
};

// Where a token's 16-byte piece of inputs lies in its row of shared memory, so that a warp's reads share no bank.
DEVICE u32 piece_at(u32 piece, u32 token) { return 16 * (piece ^ (piece >> 2 & 2) ^ (token & 1)); }

// Adds a quarter of a step: piece `part` of each lane's four. sum[2h + i] is row 2g + h for token 2t + i.
DEVICE void multiply_piece(float (&sum)[4], const u32 (&w)[2][16], int part, uint4 x, int half) {
    int at = 4 * part + 2 * half;
    mma(sum, w[0][at], w[1][at], w[0][at + 1], w[1][at + 1], half ? x.z : x.x, half ? x.w : x.y);
}

DEVICE u64 expert_address(const Experts& experts, int expert) {
    return experts.addresses ? experts.addresses[expert] : experts.first + expert * experts.stride;
}
