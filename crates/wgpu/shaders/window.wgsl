// All of attention with a short window for one token, which takes no longer than its first loads do.
//
// A thread has four dimensions of ROUNDS keys and of their values. A key's age is how many tokens ago it came.

const QUADS = HEAD_DIM / 4u;
const ACROSS = 256u / QUADS;

// The token's query, key and value.
var<workgroup> newest: array<vec4<f32>, 3u * QUADS>;
var<workgroup> products: array<f32, ROUNDS * ACROSS * (QUADS + 1u)>;
var<workgroup> scores: array<f32, ROUNDS * ACROSS>;
// The highest score, as `sortable` gives it.
var<workgroup> highest: atomic<u32>;
var<workgroup> sums: array<vec4<f32>, 256>;
var<workgroup> totals: array<f32, ACROSS>;

fn turned4(at: u32, turns: u32, quad: u32) -> vec4<f32> {
    var four: vec4<f32>;
    @each 4 as i {
        let d = 4u * quad + i;
        four[i] = turned(turns, d, floats[at + d], floats[at + partner_of(d)]);
    }
    return four;
}

// A workgroup for each query head of token `first`. The sinks are at `at.z`, unless that is 0.
@compute @workgroup_size(256)
fn slide(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = args.first;
    let position = position_of(token);
    let seen = min(WINDOW, position + 1u);
    let quad = thread % QUADS;
    let head = id.x / (HEADS / KV_HEADS) * HEAD_DIM;
    var keys: array<vec4<f32>, ROUNDS>;
    var values: array<vec4<f32>, ROUNDS>;
    @each ROUNDS as i {
        let age = clamp(i * ACROSS + thread / QUADS, 1u, WINDOW);
        keys[i] = bitcast<vec4<f32>>(memory_quads[(ring_side(position + RING - age, KEYS) + head) / 4u + quad]);
        values[i] = bitcast<vec4<f32>>(memory_quads[(ring_side(position + RING - age, VALUES) + head) / 4u + quad]);
    }
    let sink = sink_of(args.at.z, id.x);
    if thread == 0u {
        atomicStore(&highest, sortable(sink));
    }
    if thread < 2u * QUADS {
        let at = select(projected_side(token, KEYS) + head, PROJECTED + token * STRIDE + id.x * HEAD_DIM, thread < QUADS);
        newest[thread] = turned4(at, TURNS + token * ROPE_DIMS, quad);
    } else if thread < 3u * QUADS {
        newest[thread] = floats4(projected_side(token, VALUES) + head + 4u * quad);
    }
    workgroupBarrier();
    if thread < QUADS {
        keys[0] = newest[QUADS + quad];
        values[0] = newest[2u * QUADS + quad];
        if id.x % (HEADS / KV_HEADS) == 0u {
            memory_quads[(ring_side(position, KEYS) + head) / 4u + quad] = bitcast<vec4<u32>>(keys[0]);
            memory_quads[(ring_side(position, VALUES) + head) / 4u + quad] = bitcast<vec4<u32>>(values[0]);
        }
    }
    let query = newest[quad] * SCORE_SCALE;
    @each ROUNDS products[($ * ACROSS + thread / QUADS) * (QUADS + 1u) + quad] = dot(query, keys[$]);
    workgroupBarrier();
    if thread < seen {
        var score = 0.0;
        @each HEAD_DIM/4 score += products[thread * (QUADS + 1u) + $];
        scores[thread] = score;
        atomicMax(&highest, sortable(score));
    }
    workgroupBarrier();

    let key = atomicLoad(&highest);
    let top = bitcast<f32>(select(0u - key, key & 0x7fffffffu, key >= 0x80000000u));
    var sum = vec4(0.0);
    var total = 0.0;
    @each ROUNDS as i {
        let age = i * ACROSS + thread / QUADS;
        if age < seen {
            let weight = weights_of(vec4(scores[age] - top)).x;
            sum += weight * values[i];
            total += weight;
        }
    }
    sums[thread] = sum;
    if quad == 0u {
        totals[thread / QUADS] = total;
    }
    workgroupBarrier();
    if thread < QUADS {
        sum = vec4(0.0);
        total = exp(max(sink - top, -100.0));
        @each 1024/HEAD_DIM { sum += sums[$ * QUADS + quad]; total += totals[$]; }
        float_quads[(MIXED + token * QUERY_WIDTH + id.x * HEAD_DIM) / 4u + quad] = sum / total;
    }
}
