// DeltaNet's scan for long spans, on the tensor cores: 16 tokens, called a chunk, at a time.
//
// With g the decays since the chunk's start, S the state there, and D[i][j] = g[i] / g[j] on and below the diagonal:
//
//   U = T (V − g K S), where T = (1 + β D ⊙ K Kᵀ)⁻¹ β, without that product's diagonal
//   O = g Q S + (D ⊙ Q Kᵀ) U
//   S ← g[last] S + Kᵀ (D[last] U)
//
// Four warps keep 16 columns each of the state, transposed and in single precision. Four more work out all that does
// not depend on it, each for one of the next four chunks.
#include "delta.cuh"

constexpr int DIM = CHUNKS_DIM, TOKENS = 16, TEAM = CHUNKS_COLS / 16;

// In shared memory. The 16-byte pieces of its rows of halves change places, so that no eight rows share a bank.
struct Chunk {
    uint4 keys[TOKENS][DIM / 8], queries[TOKENS][DIM / 8], values[TOKENS][CHUNKS_COLS / 8];
    Half solved[TOKENS][TOKENS];  // T
    uint4 matches[32];            // D ⊙ Q Kᵀ, by lane
    float decayed[TOKENS];        // g
    float fading[TOKENS];         // D[last]
};

// Two rounds of chunks, and then each preparing warp's β D ⊙ K Kᵀ.
constexpr int SYSTEMS_AT = 2 * TEAM * sizeof(Chunk), SYSTEM_BYTES = 4 * TOKENS * TOKENS;
static_assert(SYSTEMS_AT + TEAM * SYSTEM_BYTES == CHUNKS_BYTES);

DEVICE u32 offset_of(const void* shared) { return (const u8*)shared - arena; }

// Sixteen columns of all keys or queries. x and y are the first eight tokens', and z and w the others'.
DEVICE uint4 columns_of(const uint4 (&rows)[TOKENS][DIM / 8], int sixteen) {
    int row = lane_id() % 8 + lane_id() / 16 * 8;
    return load_matrices(offset_of(&rows[row][(2 * sixteen + lane_id() / 8 % 2) ^ row % 8]));
}

// Two 16 × 8 sums side by side, as the left side of another product.
DEVICE uint4 as_left(const float* sums) {
    return {pack_halves(sums[0], sums[1]), pack_halves(sums[2], sums[3]), pack_halves(sums[4], sums[5]),
            pack_halves(sums[6], sums[7])};
}

// sums (16 × 16) += left · rightᵀ, with `right` as `columns_of` gives it.
DEVICE void multiply(float (&sums)[2][4], uint4 left, uint4 right) {
    mma(sums[0], left.x, left.y, left.z, left.w, right.x, right.y);
    mma(sums[1], left.x, left.y, left.z, left.w, right.z, right.w);
}

// Turns either form into the other.
DEVICE uint4 other_side(uint4 m) { return {m.x, m.z, m.y, m.w}; }

// Copies `count` rows of floats as halves, and zeros after them.
template <int PIECES> DEVICE void narrow(uint4 (&to)[TOKENS][PIECES], const float* from, int stride, int count) {
    constexpr int LANES = 2 * PIECES, ROWS = 32 / LANES;
    int four = lane_id() % LANES;
    float4 read[TOKENS / ROWS];
    UNROLL for (int i = 0; i < TOKENS / ROWS; i++) {
        int row = i * ROWS + lane_id() / LANES;
        read[i] = row < count ? load4(from + row * stride + 4 * four) : zero4();
    }
    UNROLL for (int i = 0; i < TOKENS / ROWS; i++) {
        int row = i * ROWS + lane_id() / LANES;
        store((Half*)&to[row][four / 2 ^ row % 8] + four % 2 * 4, read[i]);
    }
}

// By one warp, for `count` tokens from `row` on. Tokens past those change nothing.
DEVICE void prepare(const Delta& p, Chunk& chunk, const float* row, int head, int first_col, int count) {
    int stride = prepared_stride(p), own = lane_id() % TOKENS;
    float2 gates = own < count ? as<float2>(row + own * stride + channel_count(p) + 4 * head) : make_float2(1, 0);
    narrow(chunk.keys, row + channel_of(p, head, 1), stride, count);
    narrow(chunk.queries, row + channel_of(p, head, 0), stride, count);
    narrow(chunk.values, row + channel_of(p, head, 2) + first_col, stride, count);
    float level = log2f(max_or_nan(gates.x, 1e-12f));  // of g
    UNROLL for (int step = 1; step < TOKENS; step *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, level, step);
        if (own >= step) level += earlier;
    }
    chunk.decayed[own] = fast_exp2(level);
    chunk.fading[own] = fast_exp2(__shfl_sync(ALL_LANES, level, TOKENS - 1) - level);
    __syncwarp();

    float system[2][4] = {}, matches[2][4] = {};
    UNROLL for (int i = 0; i < DIM / 16; i++) {
        uint4 keys = columns_of(chunk.keys, i);
        multiply(system, other_side(keys), keys), multiply(matches, other_side(columns_of(chunk.queries, i)), keys);
    }
    auto& rows = in_arena<float[TOKENS][TOKENS]>(SYSTEMS_AT + warp_id() % TEAM * SYSTEM_BYTES);
    UNROLL for (int n = 0; n < 8; n++) {
        int i = lane_id() / 4 + n / 2 % 2 * 8, j = n / 4 * 8 + lane_id() % 4 * 2 + n % 2;
        float apart = __shfl_sync(ALL_LANES, level, i) - __shfl_sync(ALL_LANES, level, j), fade = fast_exp2(apart);
        rows[i][j] = system[n / 4][n % 4] * fade * __shfl_sync(ALL_LANES, gates.y, i);
        matches[n / 4][n % 4] = j <= i ? matches[n / 4][n % 4] * fade : 0;
    }
    chunk.matches[lane_id()] = other_side(as_left(matches[0]));
    __syncwarp();
    // A lane solves for a column.
    float column[TOKENS];
    UNROLL for (int i = 0; i < TOKENS; i++) {
        column[i] = i == own ? gates.y : 0;
        UNROLL for (int j = 0; j < i; j++) column[i] -= rows[i][j] * column[j];
        store(&chunk.solved[i][own], column[i]);
    }
}

// A lane has columns 2g and 2g + 1 of the warp's, as rows g and g + 8 of every sum. `output` is that of the first.
DEVICE void advance(float (&state)[DIM / 8][4], const Chunk& chunk, float* output, int stride, int count) {
    int g = lane_id() / 4, t = lane_id() % 4;
    auto token_of = [&](int n) { return n / 4 * 8 + 2 * t + n % 2; };
    float recalled[2][4] = {}, read[2][4] = {}, change[2][4] = {};
    UNROLL for (int i = 0; i < DIM / 16; i++) {
        uint4 left = as_left(state[2 * i]);
        multiply(recalled, left, columns_of(chunk.keys, i)), multiply(read, left, columns_of(chunk.queries, i));
    }
    UNROLL for (int n = 0; n < 8; n++) {
        int token = token_of(n);
        u32 values = ((const u32*)&chunk.values[token][(2 * warp_id() + g / 4) ^ token % 8])[g % 4];
        float& sum = recalled[n / 4][n % 4];
        sum = half_value(values >> n / 2 % 2 * 16) - chunk.decayed[token] * sum;
        read[n / 4][n % 4] *= chunk.decayed[token];
    }
    auto solved = [&](int row, int col) { return as<u32>(&chunk.solved[row + g][col + 2 * t]); };
    multiply(change, as_left(recalled[0]), {solved(0, 0), solved(0, 8), solved(8, 0), solved(8, 8)});
    multiply(read, as_left(change[0]), chunk.matches[lane_id()]);
    UNROLL for (int n = 0; n < 8; n++) change[n / 4][n % 4] *= chunk.fading[token_of(n)];
    uint4 left = as_left(change[0]);
    float decay = chunk.decayed[TOKENS - 1];
    UNROLL for (int i = 0; i < DIM / 8; i += 2) {
        int row = lane_id() % TOKENS;
        UNROLL for (int n = 0; n < 8; n++) state[i + n / 4][n % 4] *= decay;
        uint4 keys = load_matrices_transposed(offset_of(&chunk.keys[row][(i + lane_id() / TOKENS) ^ row % 8]));
        multiply((float (&)[2][4])state[i], left, keys);
    }
    UNROLL for (int n = 0; n < 8; n += 1 + n % 2 * 2) {
        if (token_of(n) < count)
            as<float2>(output + token_of(n) * stride) = make_float2(read[n / 4][n % 2], read[n / 4][2 + n % 2]);
    }
}

// Outputs replace the values. Grid: value heads × runs of columns, spans.
KERNEL(2 * 32 * TEAM, 1) delta_chunks(ARGUMENTS(Delta)) {
    constexpr int RUNS = DIM / CHUNKS_COLS, ROUND = TEAM * TOKENS;
    start_and_await(chain);
    int head = blockIdx.x / RUNS, first_col = blockIdx.x % RUNS * CHUNKS_COLS, stride = prepared_stride(p);
    int col = first_col + warp_id() % TEAM * 16 + lane_id() / 4 * 2;
    bool prepares = warp_id() >= TEAM;
    Sequence sequence = p.batch.sequences[blockIdx.y];
    float *prepared = p.prepared + (u64)sequence.first * stride, *history = history_of(p, sequence.state, head);
    Chunk* chunks = &in_arena<Chunk>(0);

    float state[DIM / 8][4];
    auto for_cells = [&](auto body) {
        UNROLL for (int i = 0; i < DIM / 4; i++)
            body(i / 2 * 8 + lane_id() % 4 * 2 + i % 2, state[i / 2][i % 2], state[i / 2][2 + i % 2]);
    };
    for_cells([&](int row, float& first, float& second) {
        float2 two = as<float2>(matrix_after(p, history) + row * DIM + col);
        first = two.x, second = two.y;
    });
    const Pending* pending = pending_after(p, history);
    ROLLED for (int i = 0; i < pending->counts[first_col / SCAN_COLS]; i++) {
        const float *key = (const float*)(pending + 1) + 2 * i * DIM, *change = key + DIM + col;
        for_cells([&](int row, float& first, float& second) {
            first = first * pending->decays[i] + key[row] * change[0];
            second = second * pending->decays[i] + key[row] * change[1];
        });
    }

    ROLLED for (int stop = 0, done = 0; stop <= sequence.snapshots; stop++) {
        Checkpoint until = checkpoint_of(p.batch, sequence, stop);
        ROLLED for (int from = done - ROUND, round = 0; from < until.after; from += ROUND, round ^= TEAM) {
            if (prepares) {
                int own = warp_id() - TEAM, first = from + ROUND + own * TOKENS;
                const float* row = prepared + (u64)first * stride;
                ROLLED for (int i = lane_id(); i < 12 * TOKENS && first + ROUND + i / 12 < sequence.tokens; i += 32)
                    prefetch(row + (ROUND + i / 12) * stride + channel_of(p, head, i % 12 / 4) + i % 4 * 32);
                if (first < until.after) prepare(p, chunks[round + own], row, head, first_col, until.after - first);
            } else if (from >= done) {
                ROLLED for (int own = 0, first = from; own < TEAM && first < until.after; own++, first += TOKENS) {
                    float* output = prepared + (u64)first * stride + channel_of(p, head, 2) + col;
                    advance(state, chunks[(round ^ TEAM) + own], output, stride, until.after - first);
                }
            }
            __syncthreads();
        }
        done = until.after;

        float* saved = history_of(p, until.state, head);
        if (threadIdx.x < CHUNKS_COLS / SCAN_COLS)
            pending_after(p, saved)->counts[first_col / SCAN_COLS + threadIdx.x] = 0;
        if (!prepares) for_cells([&](int row, float first, float second) {
            as<float2>(matrix_after(p, saved) + row * DIM + col) = make_float2(first, second);
        });
        if (threadIdx.x < 3 * CHUNKS_COLS)
            save_history(p, sequence, head, done, threadIdx.x / CHUNKS_COLS, first_col + threadIdx.x % CHUNKS_COLS, saved);
    }
}
