// Grouped-query attention over pages of keys and values.
#include "common.cuh"

constexpr int MAX_DIM = 256;
// The highest score before any key is seen. It is finite, so that subtracting it gives no NaN.
constexpr float NO_SCORE = -1e30f;

DEVICE u64 page_of(const Attend& p, const Sequence& sequence, int position) {
    return p.batch.chunks[sequence.pages + position / PAGE_TOKENS];
}

// One KV head's key (part 0) or value (1) at a position. From `page_offset` on, a page has each part's numbers as
// [token][KV head][dimension]. If they are bytes, their scales follow as [KV head][block][token].
template <class Number> struct Held {
    Number* numbers;
    Half* scales;  // the first block's

    DEVICE Held(const Attend& p, u64 page, int part, int position, int kv_head) {
        u32 count = PAGE_TOKENS * p.kv_heads * p.dim, token = position % PAGE_TOKENS;
        u32 bytes = sizeof(Number) == 1 ? count + count / KV_BLOCK * sizeof(Half) : count * sizeof(Number);
        Number* first = (Number*)(page + p.page_offset + part * bytes);
        numbers = first + (token * p.kv_heads + kv_head) * p.dim;
        scales = (Half*)(first + count) + kv_head * p.dim / KV_BLOCK * PAGE_TOKENS + token;
    }

    // A warp reads or writes a block, each lane one number.
    DEVICE float read(int block) const {
        const Number* from = numbers + KV_BLOCK * block + lane_id();
        if constexpr (sizeof(Number) == 1) return *from * load(scales + block * PAGE_TOKENS);
        else return load(from);
    }

    DEVICE void write(int block, float value) const {
        Number* to = numbers + KV_BLOCK * block + lane_id();
        if constexpr (sizeof(Number) == 1) {
            // As `Q8Block` rounds. By its bits, whatever is not finite is the largest, and so spoils the scale.
            float largest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(fabsf(value))));
            Half scale;
            store(&scale, largest / 127 + (largest - largest));
            *to = load(&scale) > 0 ? (int)rintf(fminf(fmaxf(value / load(&scale), -127), 127)) : 0;
            if (lane_id() == 0) scales[block * PAGE_TOKENS] = scale;
        } else {
            store(to, value);
        }
    }
};

using Byte = signed char;
static_assert(KV_BLOCK == 32, "a block is a warp's");

// Declares a kernel for each type of page.
#define KERNEL_TRIO(name, ...)                                                              \
    KERNEL(__VA_ARGS__) name(ARGUMENTS(Attend)) { name##_body<Half, Half>(p, chain); }      \
    KERNEL(__VA_ARGS__) name##_q8(ARGUMENTS(Attend)) { name##_body<Half, Byte>(p, chain); } \
    KERNEL(__VA_ARGS__) name##_exact(ARGUMENTS(Attend)) { name##_body<float, float>(p, chain); }

DEVICE float gate_of(const Attend& p, u64 token, int col) {
    return p.gate_at < 0 ? 1 : sigmoid(p.projected[token * p.stride + p.gate_at + col]);
}

// Norms and rotates queries and keys, and stores keys and values. A warp for each head of any of the three.
// Grid: heads, tokens.
template <class A, class Number> DEVICE void attention_prepare_body(const Attend& p, const Chain& chain) {
    constexpr int WARPS = 4, EACH = MAX_DIM / 32;
    __shared__ float normed[WARPS][MAX_DIM];
    __shared__ float2 turns[MAX_DIM / 2];
    start(chain);
    int number = blockIdx.x * WARPS + warp_id(), token = blockIdx.y, pairs = p.rope_dims / 2;
    Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
    int position = sequence.position + token - sequence.first;
    if (threadIdx.x < pairs) {
        double angle = position * p.frequencies[threadIdx.x];
        float sine, cosine;
        sincospif(2 * (float)(angle - rint(angle)), &sine, &cosine);
        turns[threadIdx.x] = make_float2(cosine * p.rope_magnitude, sine * p.rope_magnitude);
    }
    int part = number < p.heads ? 0 : 1 + (number - p.heads) / p.kv_heads,
        head = part ? (number - p.heads) % p.kv_heads : number;
    const float* norm = part == 0 ? p.query_norm : part == 1 ? p.key_norm : nullptr;
    A* query = (A*)p.queries + ((u64)token * p.heads + head) * p.dim;
    Held<Number> held(p, page_of(p, sequence, position), part == 2, position, head);
    float x[EACH], weights[EACH], squares = 0;
    UNROLL for (int i = 0; i < EACH; i++) weights[i] = norm && 32 * i < p.dim ? norm[32 * i + lane_id()] : 1;
    __syncthreads();
    await_inputs(chain);
    if (part > 2) return;

    const float* from = p.projected + (u64)token * p.stride +
                        (part == 0   ? 0
                         : part == 1 ? p.key_at
                                     : p.value_at) +
                        head * p.dim;
    UNROLL for (int i = 0; i < EACH; i++) x[i] = 32 * i < p.dim ? from[32 * i + lane_id()] : 0, squares += x[i] * x[i];
    float factor = norm ? rms_factor(warp_sum(squares), p.dim, p.epsilon) : 1;
    UNROLL for (int i = 0; i < EACH; i++) normed[warp_id()][32 * i + lane_id()] = x[i] *= factor * weights[i];
    __syncwarp();
    UNROLL for (int i = 0; i < EACH; i++) {
        int col = 32 * i + lane_id();
        if (part < 2 && col < p.rope_dims) {
            bool second = p.rope_adjacent ? col % 2 : col >= pairs;
            float2 turn = turns[p.rope_adjacent ? col / 2 : col - second * pairs];
            float other = normed[warp_id()][p.rope_adjacent ? col ^ 1 : second ? col - pairs : col + pairs];
            x[i] = x[i] * turn.x + (second ? other : -other) * turn.y;
        }
        if (col >= p.dim) break;
        if (part == 0) store(query + col, x[i]);
        else held.write(i, x[i]);
    }
}

KERNEL_TRIO(attention_prepare, 128)

// Attention in single precision, for exact runs and unusual widths. The warps share the keys. Grid: heads, tokens.
template <class A, class Number> DEVICE void attention_plain_body(const Attend& p, const Chain& chain) {
    constexpr int WARPS = 8, EACH = MAX_DIM / 32;
    __shared__ float sums[WARPS][MAX_DIM], tops[WARPS], totals[WARPS];
    start_and_await(chain);
    int head = blockIdx.x, token = blockIdx.y, kv_head = head / (p.heads / p.kv_heads);
    Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
    u64 start = ((u64)token * p.heads + head) * p.dim;
    float q[EACH], sum[EACH] = {}, top = NO_SCORE, total = 0;
    UNROLL for (int i = 0; i < EACH; i++) q[i] =
        32 * i < p.dim ? load((const A*)p.queries + start + 32 * i + lane_id()) : 0;
    for (int position = warp_id(); position <= sequence.position + token - sequence.first; position += WARPS) {
        u64 page = page_of(p, sequence, position);
        Held<Number> key(p, page, 0, position, kv_head), value(p, page, 1, position, kv_head);
        float score = 0;
        UNROLL for (int i = 0; i < EACH; i++) if (32 * i < p.dim) score += q[i] * key.read(i);
        score = warp_sum(score) * p.score_scale;
        float new_top = fmaxf(top, score), fade = expf(top - new_top), weight = expf(score - new_top);
        top = new_top, total = total * fade + weight;
        UNROLL for (int i = 0; i < EACH; i++) if (32 * i < p.dim) sum[i] = sum[i] * fade + weight * value.read(i);
    }
    UNROLL for (int i = 0; i < EACH; i++) sums[warp_id()][32 * i + lane_id()] = sum[i];
    if (lane_id() == 0) tops[warp_id()] = top, totals[warp_id()] = total;
    __syncthreads();
    if (threadIdx.x >= p.dim) return;
    float value = total = 0;
    for (int warp = 0; warp < WARPS; warp++) top = fmaxf(top, tops[warp]);
    for (int warp = 0; warp < WARPS; warp++) {
        float fade = expf(tops[warp] - top);
        value += fade * sums[warp][threadIdx.x], total += fade * totals[warp];
    }
    store((A*)p.output + start + threadIdx.x, value / total * gate_of(p, token, head * p.dim + threadIdx.x));
}

KERNEL_TRIO(attention_plain, MAX_DIM)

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
        const Held<Number> held[2] = {{p, page, 0, from, kv_head}, {p, page, 1, from, kv_head}};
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

    // Gives the place of the halves. The whole block calls it, once the keys have arrived.
    static DEVICE u32 open(int from, int keys) {
        if (BYTES) widen(from, keys);
        return BYTES ? 0 : from / FLASH_KEYS % 2 * HALVES;
    }

    static DEVICE void widen(int from, int keys) {
        UNROLL_BY(2) for (u32 i = threadIdx.x; i < FLASH_KEYS * DIM / 8; i += blockDim.x) {
            u32 key = i / (DIM / 8), col = i % (DIM / 8) * 8;
            UNROLL for (int part = 0; part < 2; part++) {
                u32 at = stored_at(from, part), halves[4];
                u32 scale = in_arena<u16>(at + SCALES_AT + 2 * (col / KV_BLOCK * FLASH_KEYS + key));
                uint2 bytes = in_arena<uint2>(at + 8 * i);
                UNROLL for (int j = 0; j < 4; j++) {
                    // Under 0x64 a byte with 128 added is the half 1152 + byte.
                    u32 pair = pick_bytes((j < 2 ? bytes.x : bytes.y) ^ 0x80808080, 0x64, j % 2 ? 0x4342 : 0x4140);
                    halves[j] =
                        multiply_halves(subtract_halves(pair, 0x64806480), twice(from + key < keys ? scale : 0, 0));
                }
                in_arena<uint4>(part * VALUES_AT + key * ROW_BYTES + 2 * col) = {halves[0], halves[1], halves[2],
                                                                                 halves[3]};
            }
        }
        __syncthreads();
    }
};

// Flash attention on the tensor cores. A warp takes 16 rows of queries; the heads that share a KV head are rows of
// one tile, so keys are read once for all of them. Grid: query tiles, KV heads, splits of the keys.
template <int DIM, class Number> DEVICE void flash(const Attend& p, const Chain& chain) {
    using Keys = Stages<DIM, Number>;
    constexpr int ROW_BYTES = Keys::ROW_BYTES;
    start(chain);
    QueryTile tile = p.batch.query_tiles[blockIdx.x];
    Sequence sequence = p.batch.sequences[tile.sequence];
    int kv_head = blockIdx.y, group = p.heads / p.kv_heads, rows = sequence.tokens * group, lane = lane_id();
    int keys = sequence.position + (min(tile.first_row + 16 * warp_count(), rows) - 1) / group + 1;
    int share = round_up((keys + p.splits - 1) / p.splits, FLASH_KEYS), begin = blockIdx.z * share,
        end = min(begin + share, keys);
    u64 page = page_of(p, sequence, min(begin, keys - 1));

    auto stage = [&](int from) {
        Keys::request(p, page, from, keys, kv_head);
        page = page_of(p, sequence, min(from + FLASH_KEYS, keys - 1));
    };
    await_inputs(chain);
    if (begin < end) stage(begin);

    int first_row = tile.first_row + 16 * warp_id(), token[2], head[2];
    bool busy = first_row < rows;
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
    ROLLED for (int from = begin; from < end; from += FLASH_KEYS) {
        await_copies<0>();
        __syncthreads();
        if (from + FLASH_KEYS < end) stage(from + FLASH_KEYS);
        u32 at = Keys::open(from, keys);
        if (!busy) continue;
        float scores[FLASH_KEYS / 8][4] = {};
        UNROLL for (int i = 0; i < DIM / 16; i++) {
            UNROLL for (int n = 0; n < FLASH_KEYS / 8; n += 2) {
                uint4 k =
                    load_matrices(at + (8 * n + lane % 8 + lane / 16 * 8) * ROW_BYTES + 32 * i + lane / 8 % 2 * 16);
                mma(scores[n], q[i][0], q[i][1], q[i][2], q[i][3], k.x, k.y);
                mma(scores[n + 1], q[i][0], q[i][1], q[i][2], q[i][3], k.z, k.w);
            }
        }
        u32 weights[FLASH_KEYS / 8][2];
        float fade[2];
        UNROLL for (int h = 0; h < 2; h++) {
            int visible = sequence.position + token[h] - from - lane % 4 * 2;
            float new_top = top[h];
            UNROLL for (int i = 0; i < FLASH_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * h + i % 2];
                score = i / 2 * 8 + i % 2 <= visible ? score * scale : MINUS_INFINITY;
                new_top = fmaxf(new_top, score);
            }
            new_top = warp_max<4>(new_top);
            fade[h] = fast_exp2(top[h] - new_top), top[h] = new_top, total[h] *= fade[h];
            UNROLL for (int n = 0; n < FLASH_KEYS / 8; n++) {
                float a = fast_exp2(scores[n][2 * h] - new_top), b = fast_exp2(scores[n][2 * h + 1] - new_top);
                weights[n][h] = round_halves(a, b), total[h] += a + b;
            }
        }
        if (__ballot_sync(ALL_LANES, fade[0] != 1 || fade[1] != 1)) {
            UNROLL for (int i = 0; i < DIM / 2; i++) sum[i / 4][i % 4] *= fade[i % 4 / 2];
        }
        UNROLL for (int n = 0; n < FLASH_KEYS / 8; n += 2) {
            UNROLL for (int i = 0; i < DIM / 8; i += 2) {
                uint4 v = load_matrices_transposed(at + Keys::VALUES_AT + (8 * n + lane % 16) * ROW_BYTES + 16 * i +
                                                   lane / 16 * 16);
                mma(sum[i], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v.x, v.y);
                mma(sum[i + 1], weights[n][0], weights[n][1], weights[n + 1][0], weights[n + 1][1], v.z, v.w);
            }
        }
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

KERNEL(256, 1) flash_64(ARGUMENTS(Attend)) { flash<64, Half>(p, chain); }
KERNEL(256, 1) flash_128(ARGUMENTS(Attend)) { flash<128, Half>(p, chain); }
KERNEL(256, 1) flash_256(ARGUMENTS(Attend)) { flash<256, Half>(p, chain); }
KERNEL(256, 1) flash_64_q8(ARGUMENTS(Attend)) { flash<64, Byte>(p, chain); }
KERNEL(256, 1) flash_128_q8(ARGUMENTS(Attend)) { flash<128, Byte>(p, chain); }
KERNEL(256, 1) flash_256_q8(ARGUMENTS(Attend)) { flash<256, Byte>(p, chain); }

// Four columns of a head's weighted sums over some of the splits of flash attention.
struct Merged {
    float4 sum = zero4();
    float top = NO_SCORE, total = 0;

    DEVICE Merged(const Attend& p, u64 token, int head, int col, int first, int step) {
        UNROLL_BY(4) for (int split = first; split < p.splits; split += step) {
            const float* partial = partial_of(p, token, head, split);
            float2 stats = as<float2>(partial + p.dim);
            float4 part = as<float4>(partial + col);
            float new_top = fmaxf(top, stats.x), fade = fast_exp2(top - new_top), weight = fast_exp2(stats.x - new_top);
            // A split with no keys wrote no sums.
            sum = sum * fade + (stats.y == 0 ? zero4() : part) * weight;
            total = total * fade + stats.y * weight, top = new_top;
        }
    }
};

// Joins many splits. Eight lanes take 32 columns of a split. Grid: runs of columns, heads, tokens.
KERNEL(256) merge_many(ARGUMENTS(Attend)) {
    constexpr int TEAMS = 32;
    __shared__ __align__(16) float sums[TEAMS][32];
    __shared__ float tops[TEAMS], totals[TEAMS];
    start_and_await(chain);
    int team = threadIdx.x / 8, quad = threadIdx.x % 8 * 4, head = blockIdx.y,
        col = head * p.dim + 32 * blockIdx.x + lane_id();
    u64 token = blockIdx.z;
    float gate = warp_id() == 0 ? gate_of(p, token, col) : 0;
    Merged own(p, token, head, 32 * blockIdx.x + quad, team, TEAMS);
    store(&sums[team][quad], own.sum);
    if (quad == 0) tops[team] = own.top, totals[team] = own.total;
    __syncthreads();
    if (warp_id() > 0) return;
    float weight = fast_exp2(tops[lane_id()] - warp_max(tops[lane_id()])), value = 0;
    UNROLL for (int i = 0; i < TEAMS; i++) value += __shfl_sync(ALL_LANES, weight, i) * sums[i][lane_id()];
    store((Half*)p.output + token * p.heads * p.dim + col, value * gate / warp_sum(weight * totals[lane_id()]));
}

// Joins a few splits. A thread takes four columns. Grid: heads, tokens.
KERNEL(MAX_DIM / 4) merge_few(ARGUMENTS(Attend)) {
    start_and_await(chain);
    int col = blockIdx.x * p.dim + 4 * threadIdx.x;
    u64 token = blockIdx.y;
    if (4 * threadIdx.x >= p.dim) return;
    float4 gate = make_float4(gate_of(p, token, col), gate_of(p, token, col + 1), gate_of(p, token, col + 2),
                              gate_of(p, token, col + 3));
    Merged all(p, token, blockIdx.x, 4 * threadIdx.x, 0, 1);
    store((Half*)p.output + token * p.heads * p.dim + col, all.sum * gate * (1 / all.total));
}
