// The indexer, which scores a conversation's groups of tokens for each token, and attention over the best of them.
#include "flash.cuh"
#include "rotary.cuh"

// A token's raw key or, with `pooled`, the key of its group.
template <class Number>
DEVICE Held<Number> index_key(const Attend& p, const Sequence& sequence, int position, bool pooled) {
    int tokens = pooled ? p.index.group : 1;
    u32 before = PAGE_TOKENS * (2 * p.kv_heads * p.dim + pooled * p.index.dim);
    u64 part = page_of(p, sequence, position, false) + p.page_offset + Held<Number>::bytes_for(before);
    return Held<Number>(part, PAGE_TOKENS / tokens, p.index.dim, position % PAGE_TOKENS / tokens, 0);
}

// A warp for each query head, and one for the key. That of the span's last token in a group stores all of the span's
// raw keys there, so that it can pool them as the page holds them. Grid: heads, tokens.
template <class A, class Number> DEVICE void index_prepare_body(const Attend& p, const Chain& chain) {
    constexpr int WARPS = 4;
    __shared__ float rooms[WARPS][MAX_DIM];
    __shared__ float2 turns[WARPS][MAX_DIM / 2];
    start(chain);
    const Index& index = p.index;
    int head = blockIdx.x * WARPS + warp_id(), token = blockIdx.y, dim = index.dim;
    Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
    int position = sequence.position + token - sequence.first, first = position - position % index.group;
    bool is_key = head >= index.heads, finishes = position + 1 == first + index.group;
    for (int pair = lane_id(); pair < p.rope_dims / 2; pair += 32)
        turns[warp_id()][pair] = turn_of(p, token, is_key ? position - first : 0, pair);
    float x[EACH] = {}, weights[EACH];
    read_head(weights, is_key ? index.key_norm : index.query_norm, dim, 1);
    await_inputs(chain);
    if (head > index.heads || (is_key && !finishes && token + 1 < sequence.first + sequence.tokens)) return;

    if (is_key) {
        ROLLED for (int at = max(first, sequence.position); at <= position; at++) {
            float raw[EACH];
            read_head(raw, index.projected + (u64)(token + at - position) * index.stride + index.heads * dim, dim, 0);
            Held<Number> held = index_key<Number>(p, sequence, at, false);
            UNROLL for (int i = 0; i < EACH; i++) if (32 * i < dim) held.write(i, raw[i]);
        }
        if (!finishes) return;
        __syncwarp();
        UNROLL_BY(4) for (int at = first; at <= position; at++) {
            Held<Number> held = index_key<Number>(p, sequence, at, false);
            UNROLL for (int i = 0; i < EACH; i++) if (32 * i < dim) x[i] += __fdividef(held.read(i), index.group);
        }
    } else {
        read_head(x, index.projected + (u64)token * index.stride + head * dim, dim, 0);
    }
    norm_head(p, x, weights, dim);
    rotate_head(p, x, turns[warp_id()], rooms[warp_id()]);
    Held<Number> pooled = index_key<Number>(p, sequence, position, true);
    UNROLL for (int i = 0; i < EACH; i++) {
        if (32 * i >= dim) break;
        if (is_key) pooled.write(i, x[i]);
        else store((A*)index.queries + ((u64)token * index.heads + head) * dim + 32 * i + lane_id(), x[i]);
    }
}

KERNEL_TRIO(index_prepare, 128)

DEVICE float* scores_of(const Attend& p, int token) {
    return p.index.scores + (u64)(token - p.index.first_token) * p.index.score_stride;
}

// As halves, the eight numbers of a block that go to a lane of a quad.
template <class Number> DEVICE uint4 read_eight(const Held<Number>& key, int block) {
    const Number* from = key.numbers + KV_BLOCK * block + threadIdx.x % 4 * 8;
    if constexpr (sizeof(Number) == 2) return as<uint4>(from);
    else return widen_bytes(as<uint2>(from), key.scales[block * key.rows].bits);
}

// Scores TILE_ROWS groups from `first` on, of the `groups` that exist, for some tokens of a span. The groups' keys stay
// in registers, and the tensor cores take one head of eight tokens at a time.
template <class Number>
DEVICE void score_groups(const Attend& p, const Sequence& sequence, int first, int groups, int token, int end) {
    const Index& index = p.index;
    int quad = lane_id() / 4;
    uint4 keys[2][EACH];
    UNROLL for (int h = 0; h < 2; h++) {
        Held<Number> key = index_key<Number>(p, sequence, min(first + quad + 8 * h, groups - 1) * index.group, true);
        UNROLL for (int i = 0; i < EACH; i++) if (32 * i < index.dim) keys[h][i] = read_eight(key, i);
    }
    ROLLED for (; token < end; token += MMA_TOKENS) {
        const Half* query =
            (const Half*)index.queries + (u64)min(token + quad, end - 1) * index.heads * index.dim + lane_id() % 4 * 8;
        float scores[4] = {};
        ROLLED for (int head = 0; head < index.heads; head++, query += index.dim) {
            float sum[4] = {};
            uint4 q[EACH];
            UNROLL for (int i = 0; i < EACH; i++) if (32 * i < index.dim) q[i] = as<uint4>(query + 32 * i);
            UNROLL for (int i = 0; i < EACH; i++) {
                if (32 * i >= index.dim) break;
                mma(sum, keys[0][i].x, keys[1][i].x, keys[0][i].y, keys[1][i].y, q[i].x, q[i].y);
                mma(sum, keys[0][i].z, keys[1][i].z, keys[0][i].w, keys[1][i].w, q[i].z, q[i].w);
            }
            UNROLL for (int i = 0; i < 4; i++) scores[i] += fmaxf(sum[i], 0);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            int own = token + lane_id() % 4 * 2 + i % 2;
            if (own < end) scores_of(p, own)[first + quad + i / 2 * 8] = scores[i];
        }
    }
}

// The same in single precision.
template <>
DEVICE void score_groups<float>(const Attend& p, const Sequence& sequence, int first, int groups, int token, int end) {
    const Index& index = p.index;
    for (int i = lane_id(); i < (end - token) * TILE_ROWS; i += 32) {
        int group = first + i % TILE_ROWS, own = token + i / TILE_ROWS;
        const float* key = index_key<float>(p, sequence, min(group, groups - 1) * index.group, true).numbers;
        const float* query = (const float*)index.queries + (u64)own * index.heads * index.dim;
        float score = 0;
        for (int head = 0; head < index.heads; head++, query += index.dim) {
            float sum = 0;
            for (int col = 0; col < index.dim; col += 4) sum += dot(load4(query + col), load4(key + col));
            score += fmaxf(sum, 0);
        }
        scores_of(p, own)[group] = score;
    }
}

// A warp for each TILE_ROWS groups. Grid: groups, runs of tokens.
template <class A, class Number> DEVICE void index_score_body(const Attend& p, const Chain& chain) {
    start_and_await(chain);
    const Index& index = p.index;
    int first = blockIdx.x * SCORED_GROUPS + warp_id() * TILE_ROWS,
        token = index.first_token + blockIdx.y * index.block_tokens;
    int last = min(token + index.block_tokens, index.end_token);
    ROLLED while (token < last) {
        Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
        int end = min(last, sequence.first + sequence.tokens),
            groups = (sequence.position + end - sequence.first) / index.group;
        if (first < groups && groups > index.top_k) score_groups<Number>(p, sequence, first, groups, token, end);
        token = end;
    }
}

KERNEL_TRIO(index_score, 32 * SCORED_GROUPS / TILE_ROWS, 2)

// The sum of `value` over the threads before this one. The block must synchronize before it uses `room` again.
DEVICE int sum_before(int value, int (&room)[32]) {
    int sum = value;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        int other = __shfl_up_sync(ALL_LANES, sum, step);
        if (lane_id() >= step) sum += other;
    }
    if (lane_id() == 31) room[warp_id()] = sum;
    __syncthreads();
    return sum - value + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? room[lane_id()] : 0);
}

// The least score that is chosen, and how many groups with just that score are.
struct Cutoff {
    u32 score;
    int ties;
};

// Finds it eleven bits at a time. Scores are not negative, so they order as their bits do.
DEVICE Cutoff find_cutoff(const u32* scores, int groups, int top_k) {
    constexpr int BINS = 2 * CHOOSING_THREADS, BITS = 11;
    static_assert(BINS == 1 << BITS);
    __shared__ int counts[BINS], room[32];
    __shared__ Cutoff found;
    Cutoff cutoff = {0, top_k};
    ROLLED for (int shift = 2 * BITS; shift >= 0; shift -= BITS) {
        int bin = BINS - 1 - 2 * threadIdx.x;
        counts[bin] = counts[bin - 1] = 0;
        __syncthreads();
        UNROLL_BY(8) for (int group = threadIdx.x; group < groups; group += CHOOSING_THREADS) {
            u32 own = (scores[group] ^ cutoff.score) >> shift;
            if (own < BINS) atomicAdd(&counts[own], 1);
        }
        __syncthreads();
        int wanted = cutoff.ties - sum_before(counts[bin] + counts[bin - 1], room);
        if (wanted > counts[bin]) wanted -= counts[bin--];
        if (wanted > 0 && wanted <= counts[bin]) found = {cutoff.score | bin << shift, wanted};
        __syncthreads();
        cutoff = found;
    }
    return cutoff;
}

// Lists a token's best groups in their order, and then the unfinished one. Grid: tokens.
KERNEL(CHOOSING_THREADS) index_choose(ARGUMENTS(Attend)) {
    __shared__ int rooms[2][32];
    start(chain);
    const Index& index = p.index;
    int token = index.first_token + blockIdx.x;
    Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
    int tokens = sequence.position + token - sequence.first + 1, groups = tokens / index.group;
    auto list = [&](int place, int group) {
        int position = group * index.group;
        index.chosen[(u64)token * (index.top_k + 1) + place] =
            page_of(p, sequence, position, false) * PAGE_TOKENS + position % PAGE_TOKENS;
    };
    await_inputs(chain);
    if (threadIdx.x == 0 && tokens % index.group) list(min(groups, index.top_k), groups);
    if (groups <= index.top_k) {
        for (int group = threadIdx.x; group < groups; group += CHOOSING_THREADS) list(group, group);
        return;
    }
    const u32* scores = (const u32*)scores_of(p, token);
    Cutoff cutoff = find_cutoff(scores, groups, index.top_k);
    // Each thread takes a run of groups, four at a time. The row is padded.
    int share = round_up(groups, 4 * CHOOSING_THREADS) / CHOOSING_THREADS, begin = threadIdx.x * share,
        end = min(begin + share, groups);
    auto for_groups = [&](auto body) {
        ROLLED for (int group = begin; group < end; group += 4) {
            uint4 four = as<uint4>(scores + group);
            u32 each[4] = {four.x, four.y, four.z, four.w};
            UNROLL for (int i = 0; i < 4; i++) if (group + i < end) body(group + i, each[i]);
        }
    };
    int better = 0, equal = 0;
    for_groups([&](int, u32 score) { better += score > cutoff.score, equal += score == cutoff.score; });
    better = sum_before(better, rooms[0]), equal = sum_before(equal, rooms[1]);
    for_groups([&](int group, u32 score) {
        if (score > cutoff.score || (score == cutoff.score && equal < cutoff.ties))
            list(better + min(equal, cutoff.ties), group);
        better += score > cutoff.score, equal += score == cutoff.score;
    });
}

KERNEL(256, 1) flash_64_chosen(ARGUMENTS(Attend)) { flash<64, Half, SEES_CHOSEN>(p, chain); }
KERNEL(256, 1) flash_256_chosen(ARGUMENTS(Attend)) { flash<256, Half, SEES_CHOSEN>(p, chain); }
KERNEL(256, 1) flash_64_chosen_q8(ARGUMENTS(Attend)) { flash<64, Byte, SEES_CHOSEN>(p, chain); }
KERNEL(256, 1) flash_256_chosen_q8(ARGUMENTS(Attend)) { flash<256, Byte, SEES_CHOSEN>(p, chain); }
