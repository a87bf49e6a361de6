// GEMV of dense matrices for up to 32 tokens in a block, whose inputs stay in shared memory as halves.
#include "gemv.cuh"

// Starts to copy them, with zeros to the end of the last step.
DEVICE void stage_inputs(const Product& p, const Weights& m, const Half* rows, int tokens) {
    u32 cols = m.cols;
    ROLLED for (u32 piece = threadIdx.x; piece < p.input_bytes / 16; piece += blockDim.x) {
        const Half* from = rows + min(8 * piece, cols - 8);
        ROLLED for (int token = 0; token < tokens; token++, from += p.input_stride) {
            copy_async_or_zero(m.book_end + token * p.input_bytes + piece_at(piece, token), from, 8 * piece < cols);
        }
    }
    commit_copies();
}

// Grid: tiles, runs of tokens.
template <int OCTETS> DEVICE void gemv_batch(const Product& p, const Chain& chain) {
    constexpr int CHAINS = OCTETS > 1 ? 1 : 2;  // of sums, so that no product waits for the one before
    start(chain);
    int warp = uniform(warp_id());
    int first_token = blockIdx.y * p.block_tokens, tokens = min(p.block_tokens, p.tokens - first_token);
    Share share = dense_share(p, warp);
    const Weights& m = p.matrices[share.matrix];
    stage_book(m.book_start, m.book_end);
    Job job(p, share, warp);
    job.start_copying(p, 0);
    await_inputs(chain);
    stage_inputs(p, m, (const Half*)p.input + (u64)first_token * p.input_stride, tokens);
    await_copies<0>();
    __syncthreads();

    float sums[OCTETS][CHAINS][4] = {};
    job.for_panels([&](int from, int cols) {
        with_type(m.kind, [&](auto type) {
            u32 lane = from_here(quad_lane()), rows[OCTETS];
            UNROLL for (int n = 0; n < OCTETS; n++) rows[n] =
                m.book_end + min(8 * n + quad_id(), tokens - 1) * p.input_bytes;
            ROLLED for (int done = 0; done < cols; done += STEP_COLS) {
                u32 w[2][16];
                job.tile.decode<type.value>(Tile::group_in(done, cols, lane), w);
                UNROLL for (int i = 0; i < 4 * OCTETS; i++) {
                    int part = i / OCTETS, n = i % OCTETS;
                    uint4 x = in_arena<uint4>(rows[n] + 2 * (from + done) + piece_at(4 * lane + part, quad_id()));
                    UNROLL for (int half = 0; half < 2; half++)
                        multiply_piece(sums[n][half % CHAINS], w, part, x, half);
                }
            }
        });
    });
    float factor = gain_of(m.kind) * scale_of(m.scales, -1);
    UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        float first = 0, second = 0;
        UNROLL for (int c = 0; c < CHAINS; c++) first += sums[i / 2][c][i % 2], second += sums[i / 2][c][2 + i % 2];
        int token = i / 2 * 8 + 2 * quad_lane() + i % 2;
        if (token < tokens) publish(m, warp, token, first * factor, second * factor);
    }
    __syncthreads();
    // A tile's warps add up its sums, each two tokens at a time.
    UNROLL_BY(2) for (int i = 32 * share.split + lane_id(); share.busy && i < tokens * TILE_ROWS; i += 32 * m.splits) {
        int row = (m.first_tile + share.tile) * TILE_ROWS + i % TILE_ROWS;
        write_sum(p, first_token + i / TILE_ROWS, row, total(m, warp - share.split, m.splits, i));
    }
}

// Two blocks' worth of registers, so that a kernel can start beside the one before it.
KERNEL(32 * GEMV_WARPS, 2) gemv_8(ARGUMENTS(Product)) { gemv_batch<1>(p, chain); }
KERNEL(32 * GEMV_WARPS, 2) gemv_16(ARGUMENTS(Product)) { gemv_batch<2>(p, chain); }
KERNEL(32 * GEMV_WARPS, 2) gemv_32(ARGUMENTS(Product)) { gemv_batch<4>(p, chain); }
