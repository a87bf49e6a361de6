// A warp's part in a GEMV for a few tokens, where the time goes to latency and to decoding weights.
//
// It takes one tile and a share of its columns. Whatever is known early is copied before the inputs are ready.
#pragma once
#include "tile.cuh"

// A warp's place in a product.
struct Share {
    int matrix, tile, split;
    bool busy;
};

// Splits are powers of two.
DEVICE int over_splits(int number, const Weights& m) { return number >> (__ffs(m.splits) - 1); }

// A block takes tiles of one dense matrix.
DEVICE Share dense_share(const Product& p, int warp) {
    int block = blockIdx.x, matrix = 0;
    UNROLL for (int i = 1; i < 4; i++) matrix += block >= p.matrices[i].first_block;
    const Weights& m = p.matrices[matrix];
    int own = over_splits(warp, m), tiles = over_splits(warp_count(), m), tile = (block - m.first_block) * tiles + own;
    return {matrix, tile, warp & (m.splits - 1), own < tiles && tile * TILE_ROWS < m.rows};
}

// The warp's shared memory, which holds its weights and then its sums.
DEVICE u32 room_of(const Weights& m, int warp) { return m.weights_at + warp * m.tile_bytes; }

struct Job {
    const Weights& m;
    Tile tile;
    int begin, end;  // no columns for an idle warp
    Copy first_panel;

    DEVICE Job(const Product& p, Share share, int warp) : m(p.matrices[share.matrix]) {
        begin = share.split * m.share, end = share.busy ? min(begin + m.share, m.cols) : 0;
        tile.open(m, share.tile, room_of(m, warp));
        first_panel = tile.plan(m, begin, min(begin + m.panel, end), tile.buffer);
        tile.turn_to(m, begin, tile.buffer);
    }

    // Where the panel after the one at `at` goes.
    DEVICE u32 after(u32 at) const {
        return at == tile.buffer && m.buffers == 2 ? at + TILE_ROWS * m.row_stride : tile.buffer;
    }

    // Starts to copy a panel, if there is one from that column on, as a group of copies.
    DEVICE void copy(int from, u32 at) const {
        if (from < end) tile.plan(m, from, min(from + m.panel, end), at).begin(tile.source);
        commit_copies();
    }

    // Starts to fill the buffers, as two groups of copies. `expert` is a routed expert's address, or 0.
    DEVICE void start_copying(const Product& p, u64 expert) {
        tile.move_to(expert);
        if (begin < end) first_panel.begin(tile.source);
        commit_copies();
        copy(m.buffers == 2 ? begin + m.panel : end, after(tile.buffer));
        if (p.prefetches && begin + m.buffers * m.panel < end) tile.request(m, begin + m.buffers * m.panel, end);
    }

    // Calls `body(first column, columns)` once each panel has arrived.
    template <class Body> DEVICE void for_panels(Body body) {
        u32 at = tile.buffer;
        ROLLED for (int from = begin; from < end; from += m.panel) {
            if (from > begin) {
                copy(from + (m.buffers - 1) * m.panel, at);
                tile.turn_to(m, from, at = after(at));
            }
            if (m.buffers == 2) await_copies<1>();
            else await_copies<0>();
            __syncwarp();
            body(from, min(m.panel, end - from));
            __syncwarp();
        }
    }
};

// Leaves the sums of a quad's rows for a token where `total` finds them.
DEVICE void publish(const Weights& m, int warp, int token, float first, float second) {
    in_arena<float2>(room_of(m, warp) + 4 * (token * TILE_ROWS + 2 * quad_id())) = make_float2(first, second);
}

// The sum over some warps for one row and token, `index` being token × TILE_ROWS + row.
DEVICE float total(const Weights& m, int first_warp, int warps, int index) {
    float sum = 0;
    u32 at = room_of(m, first_warp) + 4 * index;
    ROLLED for (int warp = 0; warp < warps; warp += 2, at += 2 * m.tile_bytes) {
        sum += in_arena<float>(at) + (warp + 1 < warps ? in_arena<float>(at + m.tile_bytes) : 0);
    }
    return sum;
}

DEVICE void write_sum(const Product& p, int token, int row, float sum) {
    float* to = (float*)p.output + (u64)token * p.output_stride + row;
    // Nothing else adds here: the atomic only saves waiting for the old value.
    if (p.add) atomicAdd(to, p.scale * sum);
    else *to = p.scale * sum;
}
