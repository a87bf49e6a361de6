// Grouped-query attention, in F32.

var<workgroup> head_values: array<f32, HEAD_DIM>;

fn rotated(token: u32, d: u32) -> f32 {
    if d >= ROPE_DIMS {
        return head_values[d];
    }
    let pairs = ROPE_DIMS / 2u;
    let pair = select(d % pairs, d / 2u, ROPE_ADJACENT);
    let is_second = select(d >= pairs, d % 2u == 1u, ROPE_ADJACENT);
    let apart = select(pairs, 1u, ROPE_ADJACENT);
    let turn = TURNS + token * ROPE_DIMS + pair * 2u;
    let other = head_values[select(d + apart, d - apart, is_second)];
    return head_values[d] * floats[turn] + select(-other, other, is_second) * floats[turn + 1u];
}

fn head4(d: u32) -> vec4<f32> {
    return vec4(head_values[d], head_values[d + 1u], head_values[d + 2u], head_values[d + 3u]);
}

// The F16 bits of the scale of 32 dimensions.
fn block_scale(block: u32) -> u32 {
    var top = vec4(0u);
    @each 8 top = max(top, magnitudes(head4(min(block * 32u, HEAD_DIM - 32u) + 4u * $)));
    let is_finite = all(top < vec4(INFINITY_BITS));
    return select(0x7e00u, pack2x16float(vec2(min(largest(top) / 127.0, MOST_HALF), 0.0)), is_finite);
}

fn store_unit(page: u32, side: u32, key: u32, unit: u32) {
    let at = unit_word(page, side, key, unit);
    let x = mat2x4(head4(unit * 8u), head4(unit * 8u + 4u));
    if UNIT_WORDS == 2u {
        let bits = block_scale(unit / 4u);
        let scale = max(unpack2x16float(bits).x, 1e-30);
        @each 2 memory[at + $] = pack4xI8(vec4<i32>(round(clamp(x[$] / scale, vec4(-127.0), vec4(127.0)))));
        if unit % 8u == 0u {
            memory[scale_word(page, side, key, unit)] = bits | (block_scale(unit / 4u + 1u) << 16u);
        }
    } else if UNIT_WORDS == 4u {
        memory_quads[at / 4u] = halves8(within_half(x[0]), within_half(x[1]));
    } else {
        @each 2 memory_quads[at / 4u + $] = bitcast<vec4<u32>>(x[$]);
    }
}

// A workgroup for each head of queries, keys or values, and each token. It norms and turns queries where they are,
// and stores keys and values. `at.x` and `at.y` are the weights of the two norms, or 0 without them.
@compute @workgroup_size(HEAD_DIM)
fn prepare(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = id.y;
    let at = PROJECTED + token * STRIDE + id.x * HEAD_DIM + thread;
    let side = select(KEYS, VALUES, id.x >= HEADS + KV_HEADS);
    let norm = select(args.at.y, args.at.x, id.x < HEADS);
    let position = position_of(token);
    let page = page_of(token, position / 64u, id.x % KV_HEADS);
    var value = floats[at];
    if side == KEYS {
        if norm != 0u {
            let weight = dense_float(norm, thread);
            value *= rms_factor(workgroup_sum(thread, HEAD_DIM, value * value), HEAD_DIM) * weight;
        }
        head_values[thread] = value;
        workgroupBarrier();
        value = rotated(token, thread);
        workgroupBarrier();
    }
    if id.x < HEADS {
        floats[at] = value * SCORE_SCALE;
        return;
    }
    head_values[thread] = value;
    workgroupBarrier();
    if thread < UNITS {
        store_unit(page, side, position % 64u, thread);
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
fn score_share(page: u32, thread: u32) {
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
    let len = position_of(token) + 1u;
    if halted() || id.z * 64u >= len {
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
    for (var number = id.z; number * 64u < len; number += args.at.x) {
        let page = page_of(token, number, first_head / (HEADS / KV_HEADS));
        let count = min(64u, len - number * 64u);
        workgroupBarrier();
        score_share(page, thread);
        workgroupBarrier();
        let side = thread / 64u % 2u;
        var score = vec4(LOWEST);
        if thread < 128u {
            let at = side * 256u + thread % 64u;
            if thread % 64u < count {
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

// Each split's maximum and total weight.
var<workgroup> ends: array<vec2<f32>, MOST_SPLITS>;

// A workgroup for each query head and token. It joins the splits, and applies the gate if `at.y` says so.
@compute @workgroup_size(HEAD_DIM)
fn join(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = args.first + id.y;
    let d = id.x * HEAD_DIM + thread;
    let gate = floats[PROJECTED + token * STRIDE + QUERY_WIDTH + 2u * KV_WIDTH + d];
    let splits = min(args.at.x, position_of(token) / 64u + 1u);
    for (var split = thread; split < splits; split += HEAD_DIM) {
        let at = partial_of(token, split, id.x) + HEAD_DIM;
        ends[split] = vec2(floats[at], floats[at + 1u]);
    }
    workgroupBarrier();
    var top = LOWEST;
    for (var split = 0u; split < splits; split++) {
        top = max(top, ends[split].x);
    }
    var total = 0.0;
    var sum = 0.0;
    for (var first = 0u; first < splits; first += 8u) {
        @each 8 as i {
            let split = min(first + i, splits - 1u);
            let weight = select(0.0, exp(ends[split].x - top), first + i < splits);
            total += weight * ends[split].y;
            sum += weight * floats[partial_of(token, split, id.x) + thread];
        }
    }
    floats[MIXED + token * QUERY_WIDTH + d] = sum / total * select(1.0, sigmoid(gate), args.at.y != 0u);
}
