// A warp's tile of 16 rows of weights, on its way from global memory through shared memory to the tensor cores.
//
// The four lanes of quad g decode rows 2g and 2g + 1, each lane a group of its own in every step. The
// tensor cores add over columns in any order, so a lane simply meets its 32 weights with the same 32 inputs.
#pragma once
#include "formats.cuh"

DEVICE int quad_id() { return lane_id() / 4; }
DEVICE int quad_lane() { return threadIdx.x % 4; }

// A value that is the same in all lanes. The compiler then knows so, and keeps what follows from it in fewer registers.
DEVICE u32 uniform(u32 value) { return __reduce_max_sync(ALL_LANES, value); }

// A lane's part in copying some columns of a tile. Eight lanes take a row, since they then write all banks at once.
struct Copy {
    u32 from[4], ends[4];  // in each of its rows: the multiple of 16 bytes at which it starts, and the bytes from there
    u32 to, stride, bytes;

    DEVICE void begin(u64 tile) const {
        ROLLED for (u32 at = lane_id() % 8 * 16; at < bytes + 15; at += 128) {
            UNROLL for (int i = 0; i < 4; i++) {
                if (at < ends[i]) copy_weights(to + i * stride + at, (const u8*)tile + (from[i] + at));
            }
        }
    }
};

struct Tile {
    u64 source;  // for a routed expert, until `move_to`, the offset within it
    u32 last;    // rows past the matrix's end repeat this one
    u32 buffer;  // in shared memory, which has the even rows and then the odd ones
    u32 row[2];  // where the quad's staged columns begin, since a copy starts at a multiple of 16 bytes

    // Sixteen rows are a multiple of 16 bytes.
    DEVICE void open(const Weights& m, int tile, u32 at) {
        int first = min(tile * TILE_ROWS, (m.rows - 1) & -TILE_ROWS);
        buffer = at;
        source = m.address + (u64)first * m.row_bytes, last = m.rows - 1 - first;
    }

    DEVICE void move_to(u64 expert) { source += expert; }

    // Moves on by some tiles, in a matrix that has so many more whole ones.
    DEVICE void skip(const Weights& m, int tiles) {
        source += tiles * TILE_ROWS * m.row_bytes, last -= tiles * TILE_ROWS;
    }

    DEVICE u32 offset_of(const Weights& m, u32 number, int col) const {
        return min(number, last) * m.row_bytes + bytes_for(m, col);
    }

    // The copy that brings the columns from `begin` to `end` into shared memory at `at`.
    DEVICE Copy plan(const Weights& m, int begin, int end, u32 at) const {
        u32 own = lane_id() / 8;
        Copy copy;
        copy.to = at + (own / 2 + own % 2 * 8) * m.row_stride, copy.stride = 2 * m.row_stride;
        copy.bytes = bytes_for(m, end - begin);
        UNROLL for (int i = 0; i < 4; i++) {
            u32 offset = offset_of(m, 4 * i + own, begin);
            copy.from[i] = offset & ~15u, copy.ends[i] = offset % 16 + copy.bytes;
        }
        return copy;
    }

    // Makes those the staged columns.
    DEVICE void turn_to(const Weights& m, int begin, u32 at) {
        UNROLL for (int h = 0; h < 2; h++)
            row[h] = at + (8 * h + quad_id()) * m.row_stride + offset_of(m, 2 * quad_id() + h, begin) % 16;
    }

    DEVICE void stage(const Weights& m, int begin, int end) {
        plan(m, begin, end, buffer).begin(source);
        turn_to(m, begin, buffer);
    }

    // Asks for columns that will be staged later.
    DEVICE void request(const Weights& m, int begin, int end) {
        ROLLED for (u32 at = lane_id() % 2 * 64; at < bytes_for(m, end - begin); at += 128) {
            prefetch((const u8*)source + offset_of(m, lane_id() / 2, begin) + at);
        }
    }

    // The lane's group in the step that starts `done` columns into a panel of `cols`. Past the panel's end it is the
    // last group, which then meets inputs of zero.
    static DEVICE u32 group_in(int done, int cols, u32 lane) { return min((u32)done / 32 + lane, (u32)cols / 32 - 1); }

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

// What a matrix's products are multiplied by. `expert` is negative unless it is a routed expert's.
DEVICE float scale_of(const float* scales, int expert) { return scales ? scales[max(expert, 0)] : 1; }

// Those of the quad's two rows, in a tile of a routed expert's matrix of `rows` rows.
DEVICE float2 bias_of(const Experts& experts, int matrix, int expert, int rows, int tile) {
    return as<float2>(experts.biases[matrix] + expert * rows + min(tile * TILE_ROWS + 2 * quad_id(), rows - 2));
}
