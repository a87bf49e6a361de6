// Choosing experts, sorting tokens by expert, and the device's side of the expert cache.
#include "choice.cuh"

constexpr int THREADS = 1024;

// A block for each token. Shared memory: a Choice.
KERNEL(THREADS) choose(ARGUMENTS(Route)) {
    start(chain);
    Choice& choice = in_arena<Choice>(0);
    choice.clear();
    __syncthreads();
    await_inputs(chain);
    choice.make(p.choose.scores + (u64)blockIdx.x * p.choose.stride, p.choose.experts, p.routes.top_k);
    if (warp_id() == 0) choice.save(p.choose, p.routes, blockIdx.x);
}

// Calls `body(pair, token, expert)` for each routed pair, spread over the block.
template <class Body> DEVICE void for_routed_pairs(const Routes& routes, Body body) {
    UNROLL_BY(4) for (int i = threadIdx.x; i < routes.tokens * routes.top_k; i += blockDim.x) {
        int token = i / routes.top_k;
        body(i + token, token, routes.experts[i + token]);
    }
}

DEVICE int bundles_for(const Sort& p, int pairs) { return (pairs + p.bundle_pairs - 1) / p.bundle_pairs; }

DEVICE void list_bundles(const Sort& p, int at, int expert, int first, int count) {
    for (int done = 0; done < count; done += p.bundle_pairs)
        p.bundles.list[at++] = {expert, first + done, min(p.bundle_pairs, count - done)};
}

// One block. The order of bundles, and within them, varies from run to run; no result depends on it.
// Shared memory: an int for each expert.
KERNEL(THREADS) sort_pairs(ARGUMENTS(Sort)) {
    __shared__ int pairs, bundles, wanted;
    start(chain);
    int* counts = &in_arena<int>(0);
    const Routes& routes = p.routes;
    int shared_pairs = routes.places > routes.top_k ? routes.tokens : 0;
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) counts[expert] = 0;
    if (threadIdx.x == 0) pairs = shared_pairs, bundles = bundles_for(p, shared_pairs), wanted = 0;
    __syncthreads();
    await_inputs(chain);
    for_routed_pairs(routes, [&](int, int, int expert) { atomicAdd(&counts[expert], 1); });
    for (int token = threadIdx.x; token < shared_pairs; token += THREADS)
        p.bundles.pairs[token] = token * (routes.top_k + 1) + routes.top_k;
    if (threadIdx.x == THREADS - 1) list_bundles(p, 0, -1, 0, shared_pairs);
    __syncthreads();
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) {
        int count = counts[expert];
        if (count == 0) continue;
        counts[expert] = atomicAdd(&pairs, count);
        list_bundles(p, atomicAdd(&bundles, bundles_for(p, count)), expert, counts[expert], count);
        atomicAdd(&wanted, 1);
    }
    __syncthreads();
    for_routed_pairs(routes, [&](int pair, int, int expert) { p.bundles.pairs[atomicAdd(&counts[expert], 1)] = pair; });
    if (threadIdx.x == 0) {
        *p.bundles.count = bundles;
        if (p.wanted) atomicAdd(p.wanted, (u64)wanted);
    }
}

// Gives every expert that the step wants an address, and lists those that must be fetched. These take the slots that
// the host offers, in its order; if there are too few, the latest wanted get them and the rest overflow. A slot is
// passed over if this mixture wants its expert, and comes last if it has been used since the host made the offer.
// Given the scores of a single token, it first makes the router's choice.
// One block. Shared memory: four words for each expert, then a Choice.
KERNEL(THREADS) place(ARGUMENTS(Place)) {
    __shared__ int hits, misses, free_in_warp[THREADS / 32];
    start(chain);
    const Routes& routes = p.routes;
    u32* last_use = &in_arena<u32>(0);  // by expert: the last token that wants it, plus 1
    u32 *missed = last_use + p.experts, *taken = missed + p.experts, *victims = taken + p.experts;
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) last_use[expert] = 0;
    Choice& choice = in_arena<Choice>(16 * p.experts);
    choice.clear();
    if (threadIdx.x == 0) hits = misses = 0;
    // The offers are part of the step's description.
    Round round = as<Round>(p.offers);
    const u32* offers = p.offers + p.offers[ROUND_WORDS + 2 * p.mixture];
    int offered = p.offers[ROUND_WORDS + 2 * p.mixture + 1], first_key = p.mixture * p.experts;
    u32 first_offer = threadIdx.x < offered ? offers[threadIdx.x] : 0;
    __syncthreads();
    await_inputs(chain);
    u32 logged = *p.log, first_entry = threadIdx.x < p.experts ? p.table[first_key + threadIdx.x] : 0;
    Slot first_held = threadIdx.x < offered ? p.slots[first_offer] : Slot{};
    if (p.choose.scores) {
        choice.make(p.choose.scores, p.experts, routes.top_k);
        if (threadIdx.x < routes.top_k) last_use[choice.experts[threadIdx.x]] = 1;
    } else {
        for_routed_pairs(routes, [&](int, int token, int expert) { atomicMax(&last_use[expert], token + 1); });
    }
    __syncthreads();

    auto address = [&](int slot) {
        return slot < p.kept ? p.kept_at + slot * p.stride : p.lent_at + (slot - p.kept) * p.stride;
    };
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) {
        if (!last_use[expert]) continue;
        u32 entry = expert < THREADS ? first_entry : p.table[first_key + expert];
        if (entry) {
            p.slots[entry - 1].used = round.number;
            p.addresses[expert] = address(entry - 1);
            atomicAdd(&hits, 1);
        } else {
            missed[atomicAdd(&misses, 1)] = last_use[expert] << 12 | expert;
        }
    }
    __syncthreads();

    int found = 0;
    ROLLED for (int were_used = 0; were_used < 2; were_used++) {
        ROLLED for (int first = 0; first < offered && found < misses; first += THREADS) {
            bool exists = first + threadIdx.x < offered;
            u32 slot = first && exists ? offers[first + threadIdx.x] : first_offer;
            Slot held = first && exists ? p.slots[slot] : first_held;
            u64 expert = held.tenant - 1 - first_key;  // past the last, unless the tenant is this mixture's
            bool is_wanted = expert < p.experts && last_use[expert];
            bool is_free = exists && !is_wanted && (held.used >= round.since) == (were_used == 1);
            u32 lanes = __ballot_sync(ALL_LANES, is_free);
            if (lane_id() == 0) free_in_warp[warp_id()] = __popc(lanes);
            __syncthreads();
            int count = free_in_warp[lane_id()];
            int rank = found + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? count : 0) +
                       __popc(lanes & ((1u << lane_id()) - 1));
            if (is_free && rank < misses) taken[rank] = slot, victims[rank] = held.tenant;
            found += __reduce_add_sync(ALL_LANES, count);
            __syncthreads();
        }
    }
    found = min(found, misses);

    int skipped = max(routes.tokens - LOGGED_TOKENS, 0), choices = (routes.tokens - skipped) * routes.top_k;
    u32 *entry = p.log + 1 + logged, *arrivals = entry + ENTRY_WORDS + choices;
    for (int i = threadIdx.x; i < misses; i += THREADS) {
        u32 order = missed[i], expert = order % 4096;
        int rank = 0;
        for (int other = 0; other < misses; other++) rank += missed[other] > order;
        u64 to = p.overflow_at + (rank - found) * p.stride;
        if (rank < found) {
            u32 slot = taken[rank];
            if (victims[rank]) p.table[victims[rank] - 1] = 0;
            p.table[first_key + expert] = slot + 1;
            p.slots[slot] = {first_key + expert + 1, round.number};
            arrivals[2 * rank] = expert, arrivals[2 * rank + 1] = slot;
            to = address(slot);
        }
        p.addresses[expert] = to;
        p.misses[1 + rank] = {to, expert};
    }
    if (p.choose.scores && warp_id() == 1) choice.save(p.choose, routes, 0);
    // The last warps have no other work.
    for (int i = THREADS - 1 - threadIdx.x; i < choices; i += THREADS) {
        int pair = skipped * (routes.top_k + 1) + i + i / routes.top_k;
        entry[ENTRY_WORDS + i] = p.choose.scores ? choice.experts[i] : routes.experts[pair];
    }
    if (threadIdx.x == THREADS / 2) {
        p.misses[0].expert = misses;
        entry[0] = p.mixture, entry[1] = routes.tokens, entry[2] = hits, entry[3] = misses;
        entry[4] = choices, entry[5] = found;
        *p.log = logged + ENTRY_WORDS + choices + 2 * found;
    }
}

// One block.
KERNEL(THREADS) exchange(ARGUMENTS(Exchange)) {
    start_and_await(chain);
    if (!p.log) return;
    int words = 1 + *p.log;
    for (int i = threadIdx.x; i < words; i += blockDim.x) p.host_log[i] = p.log[i];
    UNROLL_BY(4) for (int i = threadIdx.x; i < p.offer_words; i += blockDim.x) p.offers[i] = p.host_offers[i];
    __syncthreads();
    if (threadIdx.x == 0) *p.log = 0;
}

KERNEL(256) fetch(ARGUMENTS(Fetch)) {
    constexpr int DEPTH = 4;  // reads over the link that a thread has in flight
    start_and_await(chain);
    int count = p.misses[0].expert, pieces = p.stride / 16,
        runs = (pieces + DEPTH * blockDim.x - 1) / (DEPTH * blockDim.x);
    for (int job = blockIdx.x; job < count * runs; job += gridDim.x) {
        Miss miss = p.misses[1 + job / runs];
        const uint4* from = (const uint4*)(p.source + miss.expert * p.stride);
        int first = job % runs * DEPTH * blockDim.x + threadIdx.x;
        uint4 held[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++) if (first + i * blockDim.x < pieces) held[i] =
            from[first + i * blockDim.x];
        UNROLL for (int i = 0; i < DEPTH;
                    i++) if (first + i * blockDim.x < pieces)((uint4*)miss.address)[first + i * blockDim.x] = held[i];
    }
}
