// Flash attention, and what it shares with the other kernels of attention.
#pragma once
#include "pages.cuh"

// The highest score before any key is seen. It is finite, so that subtracting it gives no NaN.
constexpr float NO_SCORE = -1e30f;

// The keys that a token sees, of those up to its own.
enum Sight { SEES_ALL, SEES_WINDOW, SEES_CHOSEN };

DEVICE float gate_of(const Attend& p, u64 token, int col) {
    return p.gate_at < 0 ? 1 : sigmoid(p.projected[token * p.stride + p.gate_at + col]);
}

DEVICE float* partial_of(const Attend& p, u64 token, int head, int split) {
    return p.partial + ((token * p.heads + head) * p.splits + split) * (p.dim + 4);
}

// Brings FLASH_KEYS keys and values at a time to shared memory, as rows of halves that are padded by 16 bytes.
// There are two stages of them; or, for pages of bytes, one, and then two stages of bytes and scales as stored.
template <int DIM, class Number> struct Stages {
    static constexpr bool BYTES = sizeof(Number) == 1;
    static constexpr int ROW_BYTES = 2 * DIM + 16, VALUES_AT = FLASH_KEYS * ROW_BYTES, HALVES = 2 * VALUES_AT;
    static constexpr int PIECES = DIM * sizeof(Number) / 16;  // in a row
    static constexpr int SCALES_AT = FLASH_KEYS * DIM, STORED = SCALES_AT + 2 * SCALES_AT / KV_BLOCK;

    static DEVICE u32 stored_at(int from, int part) { return HALVES + (from / FLASH_KEYS % 2 * 2 + part) * STORED; }

    // Starts to copy the keys from `from` on. What lies past the last of all `keys` is masked, but might not be finite.
    static DEVICE void request(const Attend& p, u64 page, int from, int keys, int kv_head) {
        const Held<Number> held[2] = {{p, page, 0, (u32)from, kv_head}, {p, page, 1, (u32)from, kv_head}};
        UNROLL_BY(4) for (int i = threadIdx.x; i < FLASH_KEYS * PIECES; i += blockDim.x) {
            u32 source = i / PIECES * p.kv_heads * DIM + i % PIECES * (DIM / PIECES);
            u32 at = from / FLASH_KEYS % 2 * HALVES + i / PIECES * ROW_BYTES + i % PIECES * 16;
            UNROLL for (int part = 0; part < 2; part++) {
                if (BYTES) copy_async(stored_at(from, part) + 16 * i, held[part].numbers + source);
                else copy_async_or_zero(at + part * VALUES_AT, held[part].numbers + source, from + i / PIECES < keys);
            }
        }
        constexpr int RUN = FLASH_KEYS / 8;  // pieces of one block's scales
        UNROLL for (int part = 0; part < 2; part++) {
            u32 i = threadIdx.x, source = i / RUN * PAGE_TOKENS + i % RUN * 8;
            if (BYTES && i < RUN * DIM / KV_BLOCK)
                copy_async(stored_at(from, part) + SCALES_AT + 16 * i, held[part].scales + source);
        }
        commit_copies();
    }

    // The same for keys that lie anywhere. Each lane has the `chosen_key` of one.
    static DEVICE void gather(const Attend& p, u64 own, int from, int kv_head) {
        static_assert(FLASH_KEYS == 32);
        const Held<Number> held[2] = {{p, own / PAGE_TOKENS, 0, (u32)own, kv_head},
                                      {p, own / PAGE_TOKENS, 1, (u32)own, kv_head}};
        u32 apart = held[1].numbers - held[0].numbers;
        UNROLL_BY(4) for (int i = threadIdx.x; i < FLASH_KEYS * PIECES; i += blockDim.x) {
            Number* source =
                (Number*)__shfl_sync(ALL_LANES, (u64)held[0].numbers, i / PIECES) + i % PIECES * (DIM / PIECES);
            u32 at = from / FLASH_KEYS % 2 * HALVES + i / PIECES * ROW_BYTES + i % PIECES * 16;
            UNROLL for (int part = 0; part < 2; part++)
                copy_async(BYTES ? stored_at(from, part) + 16 * i : at + part * VALUES_AT, source + part * apart);
        }
        commit_copies();
        UNROLL_BY(2) for (int block = warp_id(); BYTES && block < DIM / KV_BLOCK; block += warp_count()) {
            UNROLL for (int part = 0; part < 2; part++)
                in_arena<Half>(stored_at(from, part) + SCALES_AT + 2 * (block * FLASH_KEYS + lane_id())) =
                    held[part].scales[block * PAGE_TOKENS];
        }
    }

    // Gives the place of the halves. The whole block calls it, once the keys have arrived.
    static DEVICE u32 open(int from, int keys) {
        if (BYTES) widen(from, keys);
        return BYTES ? 0 : from / FLASH_KEYS % 2 * HALVES;
    }

    static DEVICE void widen(int from, int keys) {
        UNROLL_BY(2) for (u32 i = threadIdx.x; i < FLASH_KEYS * DIM / 8; i += blockDim.x) {
            u32 key = i / (DIM / 8), col = i % (DIM / 8) * 8;
            UNROLL for (int part = 0; part < 2; part++) {
                u32 at = stored_at(from, part);
                u32 scale = in_arena<u16>(at + SCALES_AT + 2 * (col / KV_BLOCK * FLASH_KEYS + key));
                in_arena<uint4>(part * VALUES_AT + key * ROW_BYTES + 2 * col) =
                    widen_bytes(in_arena<uint2>(at + 8 * i), from + key < keys ? scale : 0);
            }
        }
        __syncthreads();
    }

    static DEVICE void score(float (&scores)[FLASH_KEYS / 8][4], const u32 (&q)[DIM / 16][4], u32 at) {
        int lane = lane_id();
        UNROLL for (int i = 0; i < FLASH_KEYS / 2; i++) scores[i / 4][i % 4] = 0;
        UNROLL for (int i = 0; i < DIM / 16; i++) {
            UNROLL for (int n = 0; n < FLASH_KEYS / 8; n += 2) {
                uint4 k =
                    load_matrices(at + (8 * n + lane % 8 + lane / 16 * 8) * ROW_BYTES + 32 * i + lane / 8 % 2 * 16);
                mma(scores[n], q[i][0], q[i][1], q[i][2], q[i][3], k.x, k.y);
                mma(scores[n + 1], q[i][0], q[i][1], q[i][2], q[i][3], k.z, k.w);
            }
        }
    }

    static DEVICE void add_values(float (&sum)[DIM / 8][4], const u32 (&weights)[FLASH_KEYS / 8][2], u32 at) {
        int lane = lane_id();
        UNROLL for (int n = 0; n < FLASH_KEYS / 8; n += 2) {
            UNROLL for (int i = 0; i < DIM / 8; i += 2) {
                uint4 v = load_matrices_transposed(at + VALUES_AT + (8 * n + lane % 16) * ROW_BYTES + 16 * i +
                                                   lane / 16 * 16);
                mma(sum[i], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v.x, v.y);
                mma(sum[i + 1], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v.z, v.w);
            }
        }
    }
};

// Asks for a block's first keys and values, which may be long in coming once the next kernel copies its weights.
template <int DIM, class Number>
DEVICE void request_keys(const Attend& p, const Sequence& sequence, int begin, int end, bool in_window) {
    constexpr int LINE = 128 / sizeof(Number), LINES = (DIM + LINE - 1) / LINE;
    ROLLED for (int i = threadIdx.x; i < min(end - begin, p.early_keys) * LINES; i += blockDim.x) {
        int position = begin + i / LINES;
        u64 page = page_of(p, sequence, position, in_window);
        UNROLL for (int part = 0; part < 2; part++)
            prefetch(Held<Number>(p, page, part, position, blockIdx.y).numbers + i % LINES * LINE);
    }
}

// Flash attention on the tensor cores. A warp takes 16 rows of queries; the heads that share a KV head are rows of
// one tile, so keys are read once for all of them. Grid: query tiles, KV heads, splits of the keys.
//
// Where an indexer chooses, a tile is one token, taken for the end of a conversation of the keys that it sees.
template <int DIM, class Number, Sight SIGHT = SEES_ALL>
DEVICE void flash(const Attend& p, const Chain& chain) {
    using Keys = Stages<DIM, Number>;
    constexpr int KEYS = FLASH_KEYS;
    start(chain);
    constexpr bool WINDOW = SIGHT == SEES_WINDOW, CHOSEN = SIGHT == SEES_CHOSEN;
    QueryTile tile = CHOSEN ? QueryTile{p.batch.tokens[blockIdx.x].sequence, 0, p.heads / p.kv_heads}
                            : p.batch.query_tiles[blockIdx.x];
    Sequence sequence = p.batch.sequences[tile.sequence];
    if (CHOSEN) sequence = {(int)blockIdx.x, 1, count_chosen(p, sequence.position + blockIdx.x - sequence.first) - 1};
    int kv_head = blockIdx.y, group = p.heads / p.kv_heads, rows = tile.end_row, lane = lane_id();
    int keys = sequence.position + (rows - 1) / group + 1;
    int oldest = WINDOW ? max(sequence.position + tile.first_row / group + 1 - p.window.tokens, 0) & -KEYS : 0;
    int share = round_up((keys - oldest + p.splits - 1) / p.splits, KEYS), begin = oldest + blockIdx.z * share,
        end = min(begin + share, keys);
    auto locate = [&](int from) {
        return CHOSEN ? chosen_key(p, blockIdx.x, min(from + lane, keys - 1))
                      : page_of(p, sequence, min(from, keys - 1), WINDOW);
    };
    u64 source = CHOSEN ? 0 : locate(begin);

    auto stage = [&](int from) {
        if constexpr (CHOSEN) Keys::gather(p, source, from, kv_head);
        else Keys::request(p, source, from, keys, kv_head);
        source = locate(from + KEYS);
    };
    if (!CHOSEN) request_keys<DIM, Number>(p, sequence, begin, end, WINDOW);
    await_inputs(chain);
    if (CHOSEN) source = locate(begin);
    if (begin < end) stage(begin);

    int first_row = tile.first_row + 16 * warp_id(), token[2], head[2];
    bool busy = first_row < rows;
    int seen_by_all = sequence.position + first_row / group + 1;  // of the warp's rows
    u32 q[DIM / 16][4];
    UNROLL for (int h = 0; h < 2; h++) {
        int row = min(first_row + lane / 4 + 8 * h, rows - 1);
        token[h] = row / group, head[h] = kv_head * group + row % group;
        const u32* from =
            (const u32*)((const Half*)p.queries + ((u64)(sequence.first + token[h]) * p.heads + head[h]) * DIM) +
            lane % 4;
        if (busy && begin < end)
            UNROLL for (int i = 0; i < DIM / 16; i++) q[i][h] = from[8 * i], q[i][2 + h] = from[8 * i + 4];
    }

    float sum[DIM / 8][4] = {}, top[2] = {NO_SCORE, NO_SCORE}, total[2] = {0, 0}, scale = p.score_scale * LOG2_E;
    // A sink is a score with no value. One lane of the first split counts it.
    if (p.sinks && blockIdx.z == 0)
        UNROLL for (int h = 0; h < 2; h++) top[h] = p.sinks[head[h]] * LOG2_E, total[h] = lane % 4 == 0;
    ROLLED for (int from = begin; from < end; from += KEYS) {
        await_copies<0>();
        __syncthreads();
        if (from + KEYS < end) stage(from + KEYS);
        u32 at = Keys::open(from, keys);
        if (!busy) continue;
        float scores[KEYS / 8][4];
        Keys::score(scores, q, at);
        u32 weights[KEYS / 8][2];
        float fade[2];
        if (WINDOW || from + KEYS > seen_by_all) {
            UNROLL for (int i = 0; i < KEYS / 2; i++) {
                int key = i / 4 * 8 + i % 2, visible = sequence.position + token[i / 2 % 2] - from - lane % 4 * 2;
                if (key > visible || (WINDOW && key <= visible - p.window.tokens)) scores[i / 4][i % 4] = MINUS_INFINITY;
            }
        }
        UNROLL for (int h = 0; h < 2; h++) {
            float best = scores[0][2 * h];
            UNROLL for (int i = 1; i < KEYS / 4; i++) best = fmaxf(best, scores[i / 2][2 * h + i % 2]);
            float new_top = fmaxf(top[h], warp_max<4>(best) * scale);
            auto weight = [&](float score) { return fast_exp2(fmaf(score, scale, -new_top)); };
            fade[h] = fast_exp2(top[h] - new_top), top[h] = new_top, total[h] *= fade[h];
            UNROLL for (int n = 0; n < KEYS / 8; n++) {
                float a = weight(scores[n][2 * h]), b = weight(scores[n][2 * h + 1]);
                weights[n][h] = round_halves(a, b), total[h] += a + b;
            }
        }
        if (__ballot_sync(ALL_LANES, fade[0] != 1 || fade[1] != 1)) {
            UNROLL for (int i = 0; i < DIM / 2; i++) sum[i / 4][i % 4] *= fade[i % 4 / 2];
        }
        Keys::add_values(sum, weights, at);
    }

    UNROLL for (int h = 0; h < 2; h++) {
        total[h] = warp_sum<4>(total[h]);
        if (first_row + lane / 4 + 8 * h >= rows) continue;
        u64 number = sequence.first + token[h];
        if (p.splits > 1) {
            float* to = partial_of(p, number, head[h], blockIdx.z);
            if (lane % 4 == 0) as<float2>(to + DIM) = make_float2(top[h], total[h]);
            if (begin < end)
                UNROLL for (int i = 0; i < DIM / 8; i++) as<float2>(to + 8 * i + lane % 4 * 2) =
                    make_float2(sum[i][2 * h], sum[i][2 * h + 1]);
            continue;
        }
        int col = head[h] * DIM + lane % 4 * 2;
        UNROLL for (int i = 0; i < DIM / 2; i++) if (i % 4 / 2 == h) sum[i / 4][i % 4] *=
            __fdividef(gate_of(p, number, col + i / 4 * 8 + i % 2), total[h]);
        Half* to = (Half*)p.output + number * p.heads * DIM + col;
        UNROLL for (int i = 0; i < DIM / 8; i++) as<u32>(to + 8 * i) = pack_halves(sum[i][2 * h], sum[i][2 * h + 1]);
    }
}
