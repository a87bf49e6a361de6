// Grouped-query attention, in F32.

// A workgroup for each head of queries, keys or values, and each token. It norms and turns queries where they are,
// and stores keys and values, unless they are a window's. `at.x` and `at.y` are the weights of the two norms.
@compute @workgroup_size(HEAD_DIM)
fn prepare(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = id.y;
    let at = PROJECTED + token * STRIDE + id.x * HEAD_DIM + thread;
    let side = select(KEYS, VALUES, id.x >= HEADS + KV_HEADS);
    let position = position_of(token);
    let sheet = head_sheet(place_of_page(token, position), side, id.x % KV_HEADS);
    var value = floats[at];
    if side == KEYS {
        let norm = select(args.at.y, args.at.x, id.x < HEADS);
        value = norm_and_turn(thread, HEAD_DIM, value, norm, TURNS + token * ROPE_DIMS);
    }
    if id.x < HEADS || WINDOW != 0u {
        floats[at] = value * select(1.0, SCORE_SCALE, id.x < HEADS);
    } else {
        store_head(thread, sheet, position % 64u, value);
    }
}

// In these, two vectors hold a number for each of up to eight query heads.
var<workgroup> queries: array<vec4<f32>, HEAD_DIM * 2u>;
var<workgroup> shares: array<vec4<f32>, 512>;
var<workgroup> scores: array<vec4<f32>, 128>;
var<workgroup> maxima: array<vec4<f32>, 2>;

fn query_four(at: u32, first: u32) -> vec4<f32> {
    let heads = min(vec4(first) + vec4(0u, 1u, 2u, 3u), vec4(TOGETHER - 1u)) * HEAD_DIM + at;
    return vec4(floats[heads.x], floats[heads.y], floats[heads.z], floats[heads.w]);
}

// A thread's quarter of the products of one key with the queries.
fn score_share(page: Page, thread: u32) {
    var sums = mat2x4<f32>();
    @each HEAD_DIM/32 as i {
        let unit = thread / 64u * (UNITS / 4u) + i;
        let k = load_unit(page, KEYS, thread % 64u, unit);
        @each 8 sums += mat2x4(queries[unit * 16u + 2u * $], queries[unit * 16u + 2u * $ + 1u]) * k[$ / 4u][$ % 4u];
    }
    shares[thread] = sums[0];
    shares[256u + thread] = sums[1];
}

// A workgroup for each TOGETHER query heads of one KV head, each token, and each of `at.x` splits of its pages. A
// thread sums one unit of the values for one head.
@compute @workgroup_size(256)
fn attend(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let token = args.first + id.y;
    let len = seen_by(token);
    if halted() || !has_work(id.z, len) {
        return;
    }
    let first_head = id.x * TOGETHER;
    for (var i = thread; i < HEAD_DIM * 2u; i += 256u) {
        queries[i] = query_four(PROJECTED + token * STRIDE + first_head * HEAD_DIM + i / 2u, i % 2u * 4u);
    }
    let head = thread / UNITS;
    var top = LOWEST;
    var total = 0.0;
    var sum = mat2x4<f32>();
    for (var number = first_page(token) + id.z; number * 64u < len; number += args.at.x) {
        let page = page_of(token, number, first_head / (HEADS / KV_HEADS));
        let count = min(64u, len - number * 64u);
        workgroupBarrier();
        score_share(page, thread);
        workgroupBarrier();
        let side = thread / 64u % 2u;
        var score = vec4(LOWEST);
        if thread < 128u {
            let at = side * 256u + thread % 64u;
            if is_seen(number * 64u + thread % 64u, len - 1u) {
                score = (shares[at] + shares[at + 64u]) + (shares[at + 128u] + shares[at + 192u]);
            }
            scores[thread] = score;
        }
        workgroupBarrier();
        if thread < 128u {
            var highest = vec4(LOWEST);
            @each 64 highest = max(highest, scores[side * 64u + $]);
            shares[thread] = weights_of(score - highest);
            if thread % 64u == 0u {
                maxima[side] = highest;
            }
        }
        workgroupBarrier();
        if head < TOGETHER {
            var page_total = 0.0;
            var page_sum = mat2x4<f32>();
            for (var first = 0u; first < count; first += 8u) {
                @each 8 as i {
                    let weight = shares[head / 4u * 64u + first + i][head % 4u];
                    page_total += weight;
                    page_sum += load_unit(page, VALUES, min(first + i, count - 1u), thread % UNITS) * weight;
                }
            }
            let page_top = maxima[head / 4u][head % 4u];
            let fades = exp(max(vec2(top, page_top) - max(top, page_top), vec2(-100.0)));
            top = max(top, page_top);
            total = total * fades.x + page_total * fades.y;
            sum = sum * fades.x + page_sum * fades.y;
        }
    }
    if head < TOGETHER {
        let at = partial_of(token, id.z, first_head + head);
        @each 8 floats[at + thread % UNITS * 8u + $] = sum[$ / 4u][$ % 4u];
        if thread % UNITS == 0u {
            floats[at + HEAD_DIM] = top;
            floats[at + HEAD_DIM + 1u] = total;
        }
    }
}

fn put_in_ring(token: u32, col: u32) {
    @each 2 memory[ring_side(position_of(token), $) + col] = bitcast<u32>(floats[projected_side(token, $) + col]);
}

// Each split's maximum and total weight.
var<workgroup> ends: array<vec2<f32>, MOST_SPLITS>;

// A workgroup for each query head and token. It joins the splits, with the sinks at `at.y` unless that is 0, and applies
// the gate. With a window the token then enters the ring, in the place of one that no later token sees.
@compute @workgroup_size(HEAD_DIM)
fn join(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = args.first + id.y;
    let d = id.x * HEAD_DIM + thread;
    var gate = 1.0;
    if IS_GATED {
        gate = sigmoid(floats[PROJECTED + token * STRIDE + QUERY_WIDTH + 2u * KV_WIDTH + d]);
    }
    let sink = sink_of(args.at.y, id.x);
    if WINDOW != 0u && id.x < KV_HEADS && rest_of_span(token) <= RING {
        put_in_ring(token, d);
    }
    let splits = select(min(args.at.x, (seen_by(token) + 63u) / 64u), args.at.x, WINDOW != 0u);
    for (var split = thread; split < splits; split += HEAD_DIM) {
        let at = partial_of(token, split, id.x) + HEAD_DIM;
        ends[split] = vec2(floats[at], floats[at + 1u]);
    }
    workgroupBarrier();
    var top = sink;
    for (var split = 0u; split < splits; split++) {
        top = max(top, ends[split].x);
    }
    var total = exp(max(sink - top, -100.0));
    var sum = 0.0;
    for (var first = 0u; first < splits; first += 8u) {
        @each 8 as i {
            let split = min(first + i, splits - 1u);
            let weight = select(0.0, exp(ends[split].x - top), first + i < splits);
            total += weight * ends[split].y;
            sum += weight * floats[partial_of(token, split, id.x) + thread];
        }
    }
    floats[MIXED + token * QUERY_WIDTH + d] = sum / total * gate;
}

// A thread for each dimension of the keys and values, and each token from `first` on, of which there are no more than
// a ring has places. It puts them in a snapshot's.
@compute @workgroup_size(64)
fn enter(@builtin(global_invocation_id) id: vec3<u32>) {
    if !halted() && id.x < KV_WIDTH {
        put_in_ring(args.first + id.y, id.x);
    }
}
