// Choosing experts, and sorting tokens by expert.
#include "choice.cuh"

constexpr int THREADS = 1024;

// A block for each token. Shared memory: a Choice.
KERNEL(THREADS) choose(ARGUMENTS(Route)) {
    start(chain);
    Choice& choice = in_arena<Choice>(0);
    choice.clear();
    __syncthreads();
    await_inputs(chain);
    choice.make(p.choose, blockIdx.x, p.routes.top_k);
    if (warp_id() == 0) choice.save(p.choose, p.routes, blockIdx.x);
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

// Counts the distinct experts of a few tokens, whose pairs have not been sorted. Grid: mixtures.
KERNEL(FEW_TOKENS * MOST_TOP_K) count_wanted(ARGUMENTS(Count)) {
    __shared__ int experts[FEW_TOKENS * MOST_TOP_K];
    start_and_await(chain);
    Routes routes = p.routes;
    routes.experts += blockIdx.x * p.stride;
    for_routed_pairs(routes, [&](int pair, int token, int expert) { experts[pair - token] = expert; });
    __syncthreads();
    bool is_new = threadIdx.x < routes.tokens * routes.top_k;
    for (int i = 0; is_new && i < threadIdx.x; i++) is_new = experts[i] != experts[threadIdx.x];
    int count = __syncthreads_count(is_new);
    if (threadIdx.x == 0) atomicAdd(p.wanted, (u64)count);
}
