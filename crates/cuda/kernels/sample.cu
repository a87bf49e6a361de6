// The part of sampling that reads a whole row of logits. It picks a token, or lists the few that the host picks from.
#include "common.cuh"

constexpr int THREADS = CANDIDATES;

// The first of `count` weights at which their running sum passes `rest`, or else the last that is not zero.
// It takes the weights before that one from `rest`. One warp calls it.
template <class Weight> DEVICE int find_by_weight(int count, float& rest, Weight weight_of) {
    int last = 0;
    for (int first = 0; first < count; first += 32) {
        float weight = first + lane_id() < count ? weight_of(first + lane_id()) : 0, running = weight;
        UNROLL for (int reach = 1; reach < 32; reach *= 2) {
            float earlier = __shfl_sync(ALL_LANES, running, max(lane_id() - reach, 0));
            if (lane_id() >= reach) running += earlier;
        }
        u32 present = __ballot_sync(ALL_LANES, weight > 0), passed = present & __ballot_sync(ALL_LANES, running > rest);
        if (passed) {
            rest -= __shfl_sync(ALL_LANES, running - weight, __ffs(passed) - 1);
            return first + __ffs(passed) - 1;
        }
        if (present) last = first + 31 - __clz(present);
        rest -= __shfl_sync(ALL_LANES, running, 31);
    }
    rest = -MINUS_INFINITY;
    return last;
}

// A block for each ticket.
KERNEL(THREADS) sample(ARGUMENTS(Sample)) {
    __shared__ float room[THREADS / 32], segments[THREADS];
    __shared__ int found;
    start_and_await(chain);
    Ticket ticket = p.tickets[blockIdx.x];
    float* scores = p.scores + (u64)blockIdx.x * p.stride;
    Candidate* candidates = p.candidates + blockIdx.x * CANDIDATES;
    auto for_quads = [&](const float* row, auto body) {
        UNROLL_BY(8) for (int id = 4 * threadIdx.x; id < p.vocab; id += 4 * THREADS) {
            float4 v = as<float4>(row + id);
            float four[4] = {v.x, v.y, v.z, v.w};
            body(id, four);
        }
    };

    bool finite = true;
    float best = MINUS_INFINITY;
    for_quads(ticket.logits, [&](int id, float (&four)[4]) {
        u32 allowed = ticket.allowed ? ticket.allowed[id / 32] >> id % 32 : 15;
        UNROLL for (int i = 0; i < 4; i++) {
            finite &= id + i >= p.vocab || four[i] - four[i] == 0;
            if (id + i >= p.vocab || !(allowed >> i & 1)) four[i] = MINUS_INFINITY;
            best = fmaxf(best, four[i]);
        }
        store(scores + id, make_float4(four[0], four[1], four[2], four[3]));
    });
    if (threadIdx.x == 0) found = 0;
    finite = __syncthreads_count(finite) == THREADS;
    if (ticket.penalty_count > 0) {
        for (int i = threadIdx.x; i < ticket.penalty_count; i += THREADS) {
            Penalty penalty = ticket.penalties[i];
            float& score = scores[penalty.token];
            if (score > MINUS_INFINITY)
                score = __fadd_rn(score > 0 ? score / penalty.repeat : score * penalty.repeat, penalty.bias);
        }
        __syncthreads();
        best = MINUS_INFINITY;
        for_quads(scores, [&](int, float (&four)[4]) {
            best = fmaxf(fmaxf(best, fmaxf(four[0], four[1])), fmaxf(four[2], four[3]));
        });
    }
    float top = warp_max(best);
    if (lane_id() == 0) room[warp_id()] = top;
    __syncthreads();
    top = warp_max(room[lane_id()]);
    __syncthreads();

    float total = 0;
    if (ticket.temperature > 0) {
        float inverse = 1 / ticket.temperature;
        auto weight_of = [&](float score) {
            float weight = score == top ? 1 : expf((score - top) * inverse);
            return weight >= ticket.min_p ? weight : 0;
        };
        int length = round_up((p.vocab + THREADS - 1) / THREADS, 4), first = threadIdx.x * length;
        float sum = 0;
        UNROLL_BY(8) for (int id = first; id < min(first + length, p.vocab); id += 4) {
            float4 v = as<float4>(scores + id);
            sum += (weight_of(v.x) + weight_of(v.y)) + (weight_of(v.z) + weight_of(v.w));
        }
        segments[threadIdx.x] = sum;
        total = block_sum(sum, room);
        if (ticket.best == 0 && warp_id() == 0 && top > MINUS_INFINITY) {
            float rest = ticket.uniform * total;
            first = length * find_by_weight(THREADS, rest, [&](int i) { return segments[i]; });
            u32 token = first + find_by_weight(min(length, p.vocab - first), rest,
                                               [&](int i) { return weight_of(scores[first + i]); });
            if (threadIdx.x == 0) candidates[0] = {token, scores[token]}, found = 1;
        }
    }
    if (ticket.best > 0) {
        // At least `best` threads hold a token that reaches the floor, so the row's best tokens all do.
        u32 floor = ticket.best == 1 ? order_of(top) : 0;
        for (u32 bit = 1u << 31; bit && ticket.best > 1; bit /= 2) {
            if (__syncthreads_count(order_of(best) >= (floor | bit)) >= ticket.best) floor |= bit;
        }
        if (order_of(best) >= floor) {
            for_quads(scores, [&](int id, float (&four)[4]) {
                UNROLL for (int i = 0; i < 4; i++) {
                    if (order_of(four[i]) < floor || four[i] == MINUS_INFINITY) continue;
                    int place = atomicAdd(&found, 1);
                    if (place < CANDIDATES) candidates[place] = {(u32)(id + i), four[i]};
                }
            });
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) p.outcomes[blockIdx.x] = {finite, found, total};
}

// Of equal scores the lower token wins. Grid: parts, rows.
KERNEL(THREADS) search(ARGUMENTS(Search)) {
    __shared__ u32 orders[THREADS / 32], tokens[THREADS / 32];
    start_and_await(chain);
    u32 order = 0, token = 0;
    bool finite = true;
    UNROLL_BY(4) for (int id = 4 * (blockIdx.x * THREADS + threadIdx.x); id < p.vocab; id += 4 * THREADS * SEARCHERS) {
        float4 v = as<float4>(p.logits + (u64)blockIdx.y * p.stride + id);
        float four[4] = {v.x, v.y, v.z, v.w};
        UNROLL for (int i = 0; i < 4; i++) {
            finite &= id + i >= p.vocab || four[i] - four[i] == 0;
            if (id + i < p.vocab && order_of(four[i]) > order) order = order_of(four[i]), token = id + i;
        }
    }
    auto keep_best = [&] {
        u32 best = __reduce_max_sync(ALL_LANES, order);
        token = __reduce_min_sync(ALL_LANES, order == best ? token : ~0u), order = best;
    };
    keep_best();
    if (lane_id() == 0) orders[warp_id()] = order, tokens[warp_id()] = token;
    finite = __syncthreads_count(finite) == THREADS;
    if (warp_id() > 0) return;
    order = orders[lane_id()], token = tokens[lane_id()];
    keep_best();
    float score = !finite ? from_order(~0u) : order ? from_order(order) : MINUS_INFINITY;
    if (lane_id() == 0) p.leaders[blockIdx.y * SEARCHERS + blockIdx.x] = {token, score};
}
