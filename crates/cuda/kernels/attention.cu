// Grouped-query attention over pages of keys and values.
#include "flash.cuh"
#include "rotary.cuh"

// Norms and rotates queries and keys, and stores keys and values. A warp for each head of any of the three. Further
// warps add the output matrix's bias to the residual stream, BIAS_COLS columns each. Grid: heads, tokens.
template <class A, class Number> DEVICE void attention_prepare_body(const Attend& p, const Chain& chain) {
    constexpr int WARPS = 4;
    __shared__ float normed[WARPS][MAX_DIM];
    __shared__ float2 turns[MAX_DIM / 2];
    start(chain);
    int number = blockIdx.x * WARPS + warp_id(), token = blockIdx.y;
    Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
    int position = sequence.position + token - sequence.first;
    if (threadIdx.x < p.rope_dims / 2) turns[threadIdx.x] = turn_of(p, token, 0, threadIdx.x);
    int part = number < p.heads ? 0 : 1 + (number - p.heads) / p.kv_heads,
        head = part ? (number - p.heads) % p.kv_heads : number;
    const float* norm = part == 0 ? p.query_norm : part == 1 ? p.key_norm : nullptr;
    A* query = (A*)p.queries + ((u64)token * p.heads + head) * p.dim;
    Held<Number> held(p, page_of(p, sequence, position, p.window.tokens), part == 2, position, head);
    float x[EACH], weights[EACH], bias[EACH];
    read_head(weights, norm, p.dim, 1);
    read_head(bias, part < 3 && p.biases[part] ? p.biases[part] + head * p.dim : nullptr, p.dim, 0);
    __syncthreads();
    await_inputs(chain);
    if (part > 2) {
        int col = (number - p.heads - 2 * p.kv_heads) * BIAS_COLS + 4 * lane_id();
        float* to = p.residual + (u64)token * p.hidden + col;
        if (p.biases[3] && col < p.hidden) store(to, as<float4>(to) + as<float4>(p.biases[3] + col) * p.scale);
        return;
    }

    const float* from = p.projected + (u64)token * p.stride +
                        (part == 0   ? 0
                         : part == 1 ? p.key_at
                                     : p.value_at) +
                        head * p.dim;
    read_head(x, from, p.dim, 0);
    UNROLL for (int i = 0; i < EACH; i++) x[i] += bias[i];
    if (norm) norm_head(p, x, weights, p.dim);
    if (part < 2) rotate_head(p, x, turns, normed[warp_id()]);
    UNROLL for (int i = 0; i < EACH; i++) {
        if (32 * i >= p.dim) break;
        if (part == 0) store(query + 32 * i + lane_id(), x[i]);
        else held.write(i, x[i]);
    }
}

KERNEL_TRIO(attention_prepare, 128)

// Attention in single precision, for exact runs and unusual widths. The warps share the keys. Grid: heads, tokens.
template <class A, class Number> DEVICE void attention_plain_body(const Attend& p, const Chain& chain) {
    constexpr int WARPS = 8;
    __shared__ float sums[WARPS][MAX_DIM], tops[WARPS], totals[WARPS];
    start_and_await(chain);
    int head = blockIdx.x, token = blockIdx.y, kv_head = head / (p.heads / p.kv_heads);
    Sequence sequence = p.batch.sequences[p.batch.tokens[token].sequence];
    u64 start = ((u64)token * p.heads + head) * p.dim;
    float q[EACH], sum[EACH] = {}, top = NO_SCORE, total = 0;
    UNROLL for (int i = 0; i < EACH; i++) q[i] =
        32 * i < p.dim ? load((const A*)p.queries + start + 32 * i + lane_id()) : 0;
    if (p.sinks && warp_id() == 0) top = p.sinks[head], total = 1;
    int own = sequence.position + token - sequence.first,
        oldest = p.window.tokens ? max(own + 1 - p.window.tokens, 0) : 0;
    int end = p.index.chosen ? count_chosen(p, own) : own + 1;
    for (int number = oldest + warp_id(); number < end; number += WARPS) {
        u64 position = p.index.chosen ? chosen_key(p, token, number) : number;
        u64 page = p.index.chosen ? position / PAGE_TOKENS : page_of(p, sequence, number, p.window.tokens);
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
