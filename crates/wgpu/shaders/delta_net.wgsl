// Gated DeltaNet, for consecutive tokens of one conversation.
//
// A token's projections are its channels, z, and then beta and alpha for each value head. `at` holds the weights of
// the convolution, the decay's bias and rate, and the norm.

const KEY_WIDTH = KEY_HEADS * DIM;
const VALUE_WIDTH = VALUE_HEADS * DIM;
const CHANNELS = 2u * KEY_WIDTH + VALUE_WIDTH;
const STRIDE = CHANNELS + VALUE_WIDTH + 2u * VALUE_HEADS;

// Input `index` of a channel, where 0 to 2 are the history and 3 is the first token.
fn channel_input(index: u32, channel: u32) -> f32 {
    if index < 3u {
        return bitcast<f32>(memory[args.place + index * CHANNELS + channel]);
    }
    return floats[PROJECTED + (args.first + index - 3u) * STRIDE + channel];
}

// A workgroup for each head of queries, keys or values, and each token.
@compute @workgroup_size(DIM)
fn convolve(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let channel = id.x * DIM + thread;
    var sum = 0.0;
    let taps = bitcast<vec4<f32>>(dense_quads[args.at.x / 16u + channel]);
    @each 4 sum += taps[$] * channel_input(id.y + $, channel);
    var value = silu(sum);
    if id.x < 2u * KEY_HEADS {
        value *= inverseSqrt(workgroup_sum(thread, DIM, value * value) + EPSILON);
    }
    floats[CONVOLVED + (args.first + id.y) * CHANNELS + channel] = value;
}

// A GPU's logarithm is too coarse near 1, so small values take a series.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * (0.25 - e * (0.2 - e / 6.0)))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.08);
}

// These hold BATCH tokens.
var<workgroup> queries: array<vec4<f32>, BATCH * DIM / 4u>;
var<workgroup> keys: array<vec4<f32>, BATCH * DIM / 4u>;
var<workgroup> values: array<vec4<f32>, BATCH * 8u>;
// Decay and beta.
var<workgroup> gates: array<vec2<f32>, DIM>;
// Each thread's share of Sᵀk, Sᵀq and k·q, for even and for odd tokens.
var<workgroup> shares: array<vec4<f32>, 2u * DIM>;

fn stage(head: u32, columns: u32, thread: u32, first: u32, count: u32) {
    let key_head = select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, HEADS_TILED);
    // All is loaded before anything is stored, so that the thread waits once.
    var loaded: array<mat2x4<f32>, BATCH / 4u>;
    @each BATCH/4 as round {
        let i = thread + round * DIM;
        let at = CONVOLVED + (first + min(i * 4u / DIM, count - 1u)) * CHANNELS + key_head * DIM + i * 4u % DIM;
        loaded[round] = mat2x4(floats4(at), floats4(at + KEY_WIDTH));
    }
    var inputs: array<vec4<f32>, (BATCH * 8u + DIM - 1u) / DIM>;
    @each BATCH*8/DIM as round {
        let i = thread + round * DIM;
        inputs[round] = floats4(CONVOLVED + (first + min(i / 8u, count - 1u)) * CHANNELS + 2u * KEY_WIDTH
            + head * DIM + columns + i % 8u * 4u);
    }
    let at = PROJECTED + (first + min(thread, count - 1u)) * STRIDE + CHANNELS + VALUE_WIDTH + head;
    let rate = softplus(floats[at + VALUE_HEADS] + dense_float(args.at.y, head)) * dense_float(args.at.z, head);
    gates[thread] = vec2(exp(rate), sigmoid(floats[at]));
    @each BATCH/4 { queries[thread + $ * DIM] = loaded[$][0]; keys[thread + $ * DIM] = loaded[$][1]; }
    @each BATCH*8/DIM if thread + $ * DIM < BATCH * 8u { values[thread + $ * DIM] = inputs[$]; }
}

fn load_rows(at: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(memory[at], memory[at + DIM], memory[at + 2u * DIM], memory[at + 3u * DIM]));
}

fn store_rows(at: u32, rows: vec4<f32>) {
    @each 4 memory[at + $ * DIM] = bitcast<u32>(rows[$]);
}

// A workgroup for 32 columns of each value head's matrix. A thread keeps 32 rows of one column in registers for all
// the tokens. The output comes from the old state, so that a token needs one barrier: o = αSᵀq + (k·q)δ.
@compute @workgroup_size(DIM)
fn recur(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let head = id.y;
    let column = id.x * 32u + thread % 32u;
    let band = thread / 32u;
    let matrix = args.place + 3u * CHANNELS + (head * DIM + band * 32u) * DIM + column;
    var s: array<vec4<f32>, 8>;
    @each 8 s[$] = load_rows(matrix + $ * 4u * DIM);

    for (var done = 0u; done < args.count; done += BATCH) {
        let count = min(BATCH, args.count - done);
        workgroupBarrier();
        stage(head, id.x * 32u, thread, args.first + done, count);
        workgroupBarrier();
        for (var t = 0u; t < count; t++) {
            let at = t * DIM / 4u + band * 8u;
            var recalled = vec4(0.0);
            var answered = vec4(0.0);
            var overlap = vec4(0.0);
            @each 8 as n {
                let k = keys[at + n];
                let q = queries[at + n];
                recalled += s[n] * k;
                answered += s[n] * q;
                overlap += k * q;
            }
            let side = t % 2u * DIM;
            shares[side + thread] = vec4(sum4(recalled), sum4(answered), sum4(overlap), 0.0);
            workgroupBarrier();
            var sums = vec4(0.0);
            @each DIM/32 sums += shares[side + 32u * $ + thread % 32u];
            let decay = gates[t].x;
            let delta = gates[t].y * (values[t * 8u + thread % 32u / 4u][thread % 4u] - decay * sums.x);
            @each 8 s[$] = s[$] * decay + keys[at + $] * delta;
            if band == 0u {
                let output = (decay * sums.y + sums.z * delta) * inverseSqrt(f32(DIM));
                floats[MIXED + (args.first + done + t) * VALUE_WIDTH + head * DIM + column] = output;
            }
        }
    }
    @each 8 store_rows(matrix + $ * 4u * DIM, s[$]);

    // The convolution is over, so its history can move on.
    for (var channel = (head * DIM / 32u + id.x) * DIM + thread; channel < CHANNELS;
         channel += VALUE_WIDTH * DIM / 32u) {
        var last: vec3<f32>;
        @each 3 last[$] = channel_input(args.count + $, channel);
        @each 3 memory[args.place + $ * CHANNELS + channel] = bitcast<u32>(last[$]);
    }
}

// A workgroup for each value head and token: the output's norm and gate.
@compute @workgroup_size(DIM)
fn gate(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let at = MIXED + id.y * VALUE_WIDTH + id.x * DIM + thread;
    let value = floats[at];
    let z = floats[PROJECTED + id.y * STRIDE + CHANNELS + id.x * DIM + thread];
    let weight = dense_float(args.at.w, thread);
    floats[at] = value * rms_factor(workgroup_sum(thread, DIM, value * value), DIM) * weight * OUTPUT_GATE(z);
}
