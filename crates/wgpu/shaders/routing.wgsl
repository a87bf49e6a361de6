// Choosing experts, grouping tokens by expert, and adding up the experts' outputs.

var<workgroup> keys: array<u32, EXPERTS>;
var<workgroup> lane_best: array<u32, 64>;
var<workgroup> threshold: atomic<u32>;
var<workgroup> candidate_count: atomic<u32>;
var<workgroup> candidates: array<u32, EXPERTS>;
var<workgroup> best: array<u32, 64>;

// A weighting takes the offset of a token's scores, and the rank of one of its best experts.
fn softmax(scores: u32, rank: u32) -> f32 {
    let top = floats[scores + best[0]];
    var total = 0.0;
    @each TOP_K total += exp(floats[scores + best[$]] - top);
    return exp(floats[scores + best[rank]] - top) / total;
}

// A workgroup for each token. The TOP_K-th best of the threads' own best scores rules out most experts, and the
// rest are ranked against each other. A second row of workgroups ranks `at.y` experts by the early scores, into `at.x`.
@compute @workgroup_size(64)
fn choose(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = id.x;
    let is_early = id.y == 1u;
    let wanted = select(TOP_K, args.at.y, is_early);
    let scores = select(SCORES, EARLY_SCORES, is_early) + token * (EXPERTS + 1u);
    var own = 0u;
    let shared_score = floats[scores + EXPERTS];
    @each EXPERTS/64 as i {
        let e = min(thread + 64u * i, EXPERTS - 1u);
        let key = sortable(floats[scores + e]);
        keys[e] = key;
        own = max(own, select(0u, key, e == thread + 64u * i));
    }
    lane_best[thread] = own;
    if thread == 0u {
        atomicStore(&threshold, 0u);
        atomicStore(&candidate_count, 0u);
    }
    workgroupBarrier();
    var at_least = 0u;
    @each 64 at_least += u32(lane_best[$] >= own);
    if at_least >= wanted {
        atomicMax(&threshold, own);
    }
    workgroupBarrier();
    let least = atomicLoad(&threshold);
    for (var e = thread; e < EXPERTS; e += 64u) {
        if keys[e] >= least {
            candidates[atomicAdd(&candidate_count, 1u)] = e;
        }
    }
    workgroupBarrier();
    let count = atomicLoad(&candidate_count);
    for (var c = thread; c < count; c += 64u) {
        let e = candidates[c];
        var rank = 0u;
        for (var i = 0u; i < count; i++) {
            let other = candidates[i];
            rank += u32(keys[other] > keys[e] || (keys[other] == keys[e] && other < e));
        }
        if rank < wanted {
            best[rank] = e;
        }
    }
    workgroupBarrier();
    if is_early {
        if thread < wanted {
            ints[args.at.x + token * wanted + thread] = best[thread];
        }
        return;
    }
    if thread < TOP_K {
        ints[CHOSEN + token * TOP_K + thread] = best[thread];
        floats[ROUTE_WEIGHTS + token * TOP_K + thread] = WEIGHTING(scores, thread);
        let skipped = args.count - min(args.count, SHORT_STEP);
        if token >= skipped {
            ints[HISTORY + args.place * SHORT_STEP * MOST_TOP_K + (token - skipped) * TOP_K + thread] = best[thread];
        }
    }
    if HAS_SHARED && thread == 0u {
        floats[SHARED_GATES + token] = sigmoid(shared_score);
    }
}

var<workgroup> cursors: array<atomic<u32>, EXPERTS>;

// The experts of every 256th pair, loaded together so that a thread waits once.
fn eight_chosen(first: u32) -> array<u32, 8> {
    var chosen: array<u32, 8>;
    @each 8 chosen[$] = ints[CHOSEN + min(first + $ * 256u, args.count * TOP_K - 1u)];
    return chosen;
}

// One workgroup. It lists the pairs of token and expert by expert, and cuts each expert's into tiles of `at.x`.
@compute @workgroup_size(256)
fn sort(@builtin(local_invocation_index) thread: u32) {
    for (var e = thread; e < EXPERTS; e += 256u) {
        atomicStore(&cursors[e], 0u);
    }
    workgroupBarrier();
    let pairs = args.count * TOP_K;
    for (var first = thread; first < pairs; first += 8u * 256u) {
        var chosen = eight_chosen(first);
        @each 8 if first + $ * 256u < pairs { atomicAdd(&cursors[chosen[$]], 1u); }
    }
    workgroupBarrier();

    // Each thread takes a run of experts, and counts their pairs and their tiles.
    let share = (EXPERTS + 255u) / 256u;
    let end = min((thread + 1u) * share, EXPERTS);
    var counts = vec2(0u);
    for (var e = thread * share; e < end; e++) {
        let count = atomicLoad(&cursors[e]);
        counts += vec2(count, (count + args.at.x - 1u) / args.at.x);
    }
    var before = sum_before(thread, counts);
    for (var e = thread * share; e < end; e++) {
        let count = atomicExchange(&cursors[e], before.x);
        for (var done = 0u; done < count; done += args.at.x) {
            ints[TILES + before.y * 3u] = e;
            ints[TILES + before.y * 3u + 1u] = before.x + done;
            ints[TILES + before.y * 3u + 2u] = min(args.at.x, count - done);
            before.y += 1u;
        }
        before.x += count;
    }
    if thread == 255u {
        ints[TILE_COUNT] = before.y;
    }
    workgroupBarrier();
    for (var first = thread; first < pairs; first += 8u * 256u) {
        var chosen = eight_chosen(first);
        @each 8 as i {
            if first + i * 256u < pairs {
                let place = atomicAdd(&cursors[chosen[i]], 1u);
                ints[SORTED + place] = first + i * 256u;
            }
        }
    }
}

// A thread for each float of a residual stream. Unless `at.x` is 0, the dense weights are a direction to steer by.
@compute @workgroup_size(64)
fn combine(@builtin(global_invocation_id) id: vec3<u32>) {
    if halted() || id.x >= HIDDEN {
        return;
    }
    let token = id.y;
    var steering = 0.0;
    if args.at.x != 0u {
        steering = dense_float(0u, id.x);
    }
    var sum = 0.0;
    if HAS_SHARED {
        sum = floats[SHARED_GATES + token] * floats[SHARED_OUTER + token * HIDDEN + id.x];
    }
    @each TOP_K as i {
        let pair = token * TOP_K + i;
        // An expert that the CPU has computed has no weight, and anything may lie in its place.
        let weight = floats[ROUTE_WEIGHTS + pair];
        sum += weight * select(floats[ROUTED_OUTER + pair * HIDDEN + id.x], 0.0, LANDING && weight == 0.0);
    }
    sum *= BLOCK_SCALE;
    if LANDING && STREAMS > 1u {
        sum += floats[BRANCH + token * HIDDEN + id.x];
    }
    inject(token, id.x, sum, steering);
}
