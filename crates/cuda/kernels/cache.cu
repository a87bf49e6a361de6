// The device's side of the expert cache: finding slots for misses, and getting them, or their results, from the host.
#include "choice.cuh"

constexpr int THREADS = 1024;

// Makes the block wait until a word of the answer has the last call's number. False if it never will.
// No other block may do the same, since reads of one word cross the link one at a time.
DEVICE bool await_host(Traffic* traffic, const Mailbox& mailbox, const u64* word) {
    bool is_answered = false;
    if (threadIdx.x == 0 && !traffic->has_stopped) {
        u64 number = traffic->calls, deadline = nanoseconds() + PATIENCE_SECONDS * 1000000000ull, seen;
        while ((seen = load_from_host(word)) < number && nanoseconds() < deadline) continue;
        is_answered = seen == number;
        if (!is_answered) traffic->has_stopped = 1;
        if (seen < number) store_for_host(mailbox.has_timed_out, 1);
    }
    return __syncthreads_or(is_answered);
}

// Tells the host of the misses that the block has listed, and hands it the pairs that the CPU is to compute.
DEVICE void call_host(const Place& p, Call call) {
    __shared__ u32 pairs;
    if (threadIdx.x == 0) pairs = 0;
    __syncthreads();
    if (call.computed) {
        for_routed_pairs(p.routes, [&](int pair, int token, int expert) {
            if (p.addresses[expert] != p.zeros_at) return;
            p.mailbox.pairs[atomicAdd(&pairs, 1)] = {(u32)expert, (u32)token, p.routes.weights[pair] * p.scale};
            p.routes.weights[pair] = 0;
        });
        for (int at = 16 * threadIdx.x; at < p.input_bytes; at += 16 * THREADS)
            as<uint4>(p.mailbox.inputs + at) = as<uint4>(p.inputs + at);
        __syncthreads();
    }
    if (threadIdx.x != 0) return;
    call.pairs = pairs;
    *p.mailbox.call = call;
    store_for_host(&p.mailbox.call->number, p.traffic->calls = call.number + 1);
}

// Gives every expert that the step wants an address, and lists the misses, the latest wanted first.
//
// In a step that is split the CPU computes the last of them, and any whose upload is still under way. The others cross
// the link at once. They take the slots that the host offers, in its order, and overflow if there are too few. A few of
// the CPU's get slots as well, to be uploaded. A slot is passed over if this mixture wants its expert or an upload is
// filling it, and comes last if it has been used since the host made the offer.
//
// Given the scores of a single token, it first makes the router's choice.
// One block. Shared memory: four words for each expert, then a Choice.
KERNEL(THREADS) place(ARGUMENTS(Place)) {
    __shared__ int hits, misses, arriving, lacks, free_in_warp[THREADS / 32];
    __shared__ Traffic traffic;
    start(chain);
    const Routes& routes = p.routes;
    u32* last_use = &in_arena<u32>(0);  // by expert: the last token that wants it, plus 1
    u32 *missed = last_use + p.experts, *taken = missed + p.experts, *victims = taken + p.experts;
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) last_use[expert] = 0;
    Choice& choice = in_arena<Choice>(16 * p.experts);
    choice.clear();
    if (threadIdx.x == 0) hits = misses = arriving = lacks = 0;
    // The offers and the share are part of the step's description.
    Round round = as<Round>(p.offers);
    CpuShare share = p.share ? *p.share : CpuShare{};
    const u32* offers = p.offers + p.offers[ROUND_WORDS + 2 * p.mixture];
    int offered = p.offers[ROUND_WORDS + 2 * p.mixture + 1], first_key = p.mixture * p.experts;
    u32 first_offer = threadIdx.x < offered ? offers[threadIdx.x] : 0;
    __syncthreads();
    await_inputs(chain);
    u32 logged = *p.log, first_entry = threadIdx.x < p.experts ? p.table[first_key + threadIdx.x] : 0;
    Slot first_held = threadIdx.x < offered ? p.slots[first_offer] : Slot{};
    // Uploads end at any time, so the block reads their count once.
    u32 traffic_word = threadIdx.x < sizeof(Traffic) / 4 ? __ldcg((const u32*)p.traffic + threadIdx.x) : 0;
    if (p.choose.scores) {
        choice.make(p.choose, 0, routes.top_k);
        if (threadIdx.x < routes.top_k) last_use[choice.experts[threadIdx.x]] = 1;
    } else {
        for_routed_pairs(routes, [&](int, int token, int expert) { atomicMax(&last_use[expert], token + 1); });
    }
    if (threadIdx.x < sizeof(Traffic) / 4) ((u32*)&traffic)[threadIdx.x] = traffic_word;
    __syncthreads();

    int queued = traffic.uploads_begun - traffic.uploads_done;
    auto is_filling = [&](const Slot& slot) { return queued && slot.upload - traffic.uploads_done - 1 < (u32)queued; };
    auto address = [&](u32 slot) { return p.pool_at + slot / p.across * p.row_bytes + slot % p.across * p.stride; };
    for (int expert = threadIdx.x; expert < p.experts; expert += THREADS) {
        if (!last_use[expert]) continue;
        u32 entry = expert < THREADS ? first_entry : p.table[first_key + expert];
        if (entry) p.slots[entry - 1].used = round.number;
        if (entry && !is_filling(p.slots[entry - 1])) {
            p.addresses[expert] = address(entry - 1);
            atomicAdd(&hits, 1);
        } else {
            missed[atomicAdd(&misses, 1)] = (entry ? 0 : last_use[expert] << 12) | expert;
            if (entry) atomicAdd(&arriving, 1);
        }
    }
    __syncthreads();

    int computed = max(arriving, min(misses, (int)(share.slope * (misses + queued + 1) - share.offset)));
    int linked = misses - computed, found = 0;
    int needed = linked + min(computed - arriving, max((int)round.most_uploads - queued, 0));
    ROLLED for (int were_used = 0; were_used < 2; were_used++) {
        ROLLED for (int first = 0; first < offered && found < needed; first += THREADS) {
            bool exists = first + threadIdx.x < offered;
            u32 slot = first && exists ? offers[first + threadIdx.x] : first_offer;
            Slot held = first && exists ? p.slots[slot] : first_held;
            u32 expert = held.tenant - 1 - first_key;  // past the last, unless the tenant is this mixture's
            bool is_wanted = expert < (u32)p.experts && last_use[expert];
            bool is_free = exists && !is_wanted && !is_filling(held) && (held.used >= round.since) == (were_used == 1);
            u32 lanes = __ballot_sync(ALL_LANES, is_free);
            if (lane_id() == 0) free_in_warp[warp_id()] = __popc(lanes);
            __syncthreads();
            int count = free_in_warp[lane_id()];
            int rank = found + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? count : 0) +
                       __popc(lanes & ((1u << lane_id()) - 1));
            if (is_free && rank < needed) taken[rank] = slot, victims[rank] = held.tenant;
            found += __reduce_add_sync(ALL_LANES, count);
            __syncthreads();
        }
    }
    found = min(found, needed);
    // There are uploads only in steps without an overflow area, and they may have left too few slots.
    if (queued) linked = min(linked, found), computed = misses - linked;
    int uploaded = max(found - linked, 0);
    bool may_ask = linked && !p.sources[0], may_call = (computed || may_ask) && !traffic.has_stopped;

    int skipped = max(routes.tokens - LOGGED_TOKENS, 0), choices = (routes.tokens - skipped) * routes.top_k;
    u32 *entry = p.log + 1 + logged, *arrivals = entry + ENTRY_WORDS + choices;
    for (int i = threadIdx.x; i < misses; i += THREADS) {
        u32 order = missed[i], expert = order % 4096;
        int rank = 0;
        for (int other = 0; other < misses; other++) rank += missed[other] > order;
        u64 to = round.overflow_at + (rank - found) * p.stride;
        if (rank < found) {
            u32 slot = taken[rank], upload = traffic.uploads_begun + max(rank - linked + 1, 0);
            if (victims[rank]) p.table[victims[rank] - 1] = 0;
            p.table[first_key + expert] = slot + 1;
            p.slots[slot] = {first_key + expert + 1, rank < linked ? traffic.uploads_done : upload, round.number};
            arrivals[2 * rank] = expert, arrivals[2 * rank + 1] = slot;
            to = address(slot);
        }
        p.addresses[expert] = rank < linked ? to : p.zeros_at;
        if (rank < linked) {
            Transfer transfer = {to};
            const volatile u64* listed = p.mailbox.directory + 3 * (first_key + expert);
            UNROLL for (int part = 0; part < 3; part++) {
                transfer.from[part] = !may_ask ? p.sources[part] + expert * p.stride : p.waits ? listed[part] : 0;
            }
            p.transfers[rank] = transfer;
            if (!transfer.from[0]) lacks = 1;
        }
        if (may_call) p.mailbox.misses[rank] = {to, expert};
    }
    if (may_ask) __syncthreads();
    bool asks = may_ask && (lacks || traffic.has_stopped);
    if (p.choose.scores && warp_id() == 1) choice.save(p.choose, routes, 0);
    // The last warps have no other work.
    for (int i = THREADS - 1 - threadIdx.x; i < choices; i += THREADS) {
        int pair = skipped * (routes.top_k + 1) + i + i / routes.top_k;
        entry[ENTRY_WORDS + i] = p.choose.scores ? choice.experts[i] : routes.experts[pair];
    }
    if (threadIdx.x == THREADS / 2) {
        p.traffic->linked = asks ? 0 : linked, p.traffic->computed = computed;
        p.traffic->uploads_begun = traffic.uploads_begun + uploaded;
        entry[0] = p.mixture, entry[1] = routes.tokens, entry[2] = hits, entry[3] = misses;
        entry[4] = choices, entry[5] = found;
        *p.log = logged + ENTRY_WORDS + choices + 2 * found;
    }
    if (!may_call || !(computed || asks)) return;
    call_host(p, {traffic.calls, (u32)p.mixture, (u32)routes.tokens, (u32)linked, (u32)computed, (u32)uploaded, 0,
                  traffic.uploads_begun, traffic.uploads_done});
    if (!asks || !p.waits || !await_host(p.traffic, p.mailbox, &p.mailbox.answer->transfers)) return;
    for (int i = threadIdx.x; i < linked * (int)sizeof(Transfer) / 16; i += THREADS)
        ((uint4*)p.transfers)[i] = ((const uint4*)p.mailbox.transfers)[i];
    if (threadIdx.x == 0) p.traffic->linked = linked;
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
    constexpr u32 DEPTH = 4, STEP = 16 * 256;  // reads over the link that a thread has in flight, and their distance
    start_and_await(chain);
    u32 count = p.count ? p.count : p.traffic->linked, runs = (p.stride + DEPTH * STEP - 1) / (DEPTH * STEP);
    for (u32 job = blockIdx.x; job < count * runs; job += gridDim.x) {
        Transfer transfer = p.transfers[job / runs];
        u64 gate = transfer.from[0], up = transfer.from[1] - p.up_at, down = transfer.from[2] - p.down_at;
        u32 first = job % runs * DEPTH * STEP + 16 * threadIdx.x;
        uint4 held[DEPTH];
        UNROLL for (u32 i = 0, at = first; i < DEPTH; i++, at += STEP) {
            if (at < p.stride) held[i] = *(const uint4*)((at < p.up_at ? gate : at < p.down_at ? up : down) + at);
        }
        UNROLL for (u32 i = 0, at = first; i < DEPTH; i++, at += STEP) {
            if (at < p.stride) *(uint4*)(transfer.to + at) = held[i];
        }
    }
}

// One thread. Copies on any stream take their turns on the narrow link.
KERNEL(32) narrow(ARGUMENTS(Narrow)) {
    start_and_await(chain);
    u64 count = p.count ? p.count : p.traffic->linked, began = nanoseconds() - count * p.took;
    if (!count) return;
    atomicMax(&p.traffic->link_free_at, began);
    u64 end = atomicAdd(&p.traffic->link_free_at, count * p.takes) + count * p.takes;
    while (nanoseconds() < end) continue;
}

// One block, if it waits.
KERNEL(THREADS) merge(ARGUMENTS(Merge)) {
    start_and_await(chain);
    if (!p.traffic->computed || (p.waits && !await_host(p.traffic, p.mailbox, &p.mailbox.answer->results))) return;
    constexpr int DEPTH = 4;
    int step = 4 * gridDim.x * THREADS;
    for (int first = 4 * (blockIdx.x * THREADS + threadIdx.x); first < p.len; first += DEPTH * step) {
        float4 held[DEPTH];
        UNROLL for (int i = 0, at = first; i < DEPTH; i++, at += step) {
            if (at < p.len) held[i] = as<float4>(p.mailbox.results + at);
        }
        UNROLL for (int i = 0, at = first; i < DEPTH; i++, at += step) {
            if (at < p.len) store(p.residual + at, as<float4>(p.residual + at) + held[i]);
        }
    }
}
