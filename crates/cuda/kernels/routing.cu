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
        if (p.counters) atomicAdd(&p.counters->wanted, (u64)wanted);
    }
}

// Gives every expert that the step wants an address, and lists those that must be fetched. The latest wanted of
// them replace the least recently used slots; no slot that the step uses is replaced, so a prompt that wants most
// experts leaves the cache much as it was. Given the scores of a single token, it first makes the router's choice.
// One block. Shared memory: four words for each expert, then a Choice.
KERNEL(THREADS) place(ARGUMENTS(Place)) {
    __shared__ int hits, misses, evictions;
    start(chain);
    u32* last_use = &in_arena<u32>(0);  // by expert: the last token that wants it, plus 1; 0 again once it is found
    u32 *age = last_use + p.experts, *missed = age + p.experts, *victims = missed + p.experts;
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) last_use[expert] = 0;
    Choice& choice = in_arena<Choice>(16 * p.experts);
    choice.clear();
    if (threadIdx.x == 0) hits = misses = evictions = 0;
    if (threadIdx.x < p.usable) prefetch(p.slots + threadIdx.x);
    prefetch(p.clock);
    __syncthreads();
    await_inputs(chain);
    u32 clock = *p.clock;
    Slot own = threadIdx.x < p.usable ? p.slots[threadIdx.x] : Slot{};
    if (p.choose.scores) {
        choice.make(p.choose.scores, p.experts, p.routes.top_k);
        if (threadIdx.x < p.routes.top_k) last_use[choice.experts[threadIdx.x]] = 1;
    } else {
        for_routed_pairs(p.routes, [&](int, int token, int expert) { atomicMax(&last_use[expert], token + 1); });
    }
    __syncthreads();

    auto address = [&](int slot) {
        return slot < p.kept ? p.kept_at + slot * p.stride : p.lent_at + (slot - p.kept) * p.stride;
    };
    for (int slot = threadIdx.x; slot < p.usable; slot += THREADS) {
        Slot held = slot < THREADS ? own : p.slots[slot];
        u32 use = held.tenant ? last_use[held.tenant - 1] : 0;
        age[slot] = use ? 0 : held.tenant ? min(clock - held.used, 1u << 30) + 1 : ~0u;
        if (use) {
            p.slots[slot].used = clock + use;
            p.addresses[held.tenant - 1] = address(slot);
            last_use[held.tenant - 1] = 0;
            atomicAdd(&hits, 1);
        }
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) {
        if (last_use[expert]) missed[atomicAdd(&misses, 1)] = last_use[expert] << 12 | expert;
    }
    __syncthreads();

    if (misses > 0) {
        // Eight lanes rank each slot by age.
        for (int first = 0; first < p.usable; first += THREADS / 8) {
            int slot = first + threadIdx.x / 8;
            u32 mine = slot < p.usable ? age[slot] : 0;
            float older = 0;
            for (int other = threadIdx.x % 8; other < p.usable; other += 8)
                older += age[other] > mine || (age[other] == mine && other < slot);
            older = warp_sum<8>(older);
            if (slot < p.usable && threadIdx.x % 8 == 0) victims[(int)older] = slot << 1 | (mine != ~0u);
        }
        __syncthreads();
        int replaceable = p.usable - hits;
        for (int i = threadIdx.x; i < misses; i += THREADS) {
            u32 key = missed[i], expert = key % 4096;
            int rank = 0;
            for (int other = 0; other < misses; other++) rank += missed[other] > key;
            u64 to = p.overflow_at + (rank - replaceable) * p.stride;
            if (rank < replaceable) {
                int slot = victims[rank] >> 1;
                p.slots[slot] = {expert + 1, clock + (key >> 12)};
                atomicAdd(&evictions, victims[rank] & 1);
                to = address(slot);
            }
            p.addresses[expert] = to;
            p.misses[1 + rank] = {to, expert};
        }
        __syncthreads();
    }
    if (p.choose.scores && warp_id() == 1) choice.save(p.choose, p.routes, 0);
    if (threadIdx.x == 0) {
        *p.clock = clock + p.routes.tokens;
        p.misses[0].expert = misses;
        atomicAdd(&p.counters->wanted, (u64)(hits + misses));
        atomicAdd(&p.counters->misses, (u64)misses);
        atomicAdd(&p.counters->evictions, (u64)evictions);
        atomicAdd(&p.counters->bytes, misses * p.stride);
    }
}

// A block for each mixture of experts.
KERNEL(THREADS) evict(ARGUMENTS(Evict)) {
    start_and_await(chain);
    for (int slot = p.kept + threadIdx.x; slot < p.count; slot += blockDim.x) {
        Slot& held = p.slots[blockIdx.x * p.count + slot];
        if (held.tenant) atomicAdd(&p.counters->evictions, 1ull);
        held = {};
    }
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
