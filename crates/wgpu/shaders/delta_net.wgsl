// Gated DeltaNet. One dispatch takes consecutive tokens of one conversation, or a few tokens of each of several.
//
// A token's projections are its channels, z, and then beta and alpha for each value head. `at` holds the weights of
// the convolution, the decay's bias and rate, and the norm.
//
// The host declares the states that are bound, and `@states STATEMENT` runs with STATE as the one numbered `state`.

const KEY_WIDTH = KEY_HEADS * DIM;
const VALUE_WIDTH = VALUE_HEADS * DIM;
const CHANNELS = 2u * KEY_WIDTH + VALUE_WIDTH;
// Workgroups that read one head of queries and keys.
const READERS = VALUE_HEADS / KEY_HEADS * DIM / 32u;

// The ints. READ_COUNTS has, for each state and key head, how many of those have read the convolution's history.
@group(2) @binding(0) var<storage, read_write> counts: array<atomic<u32>>;

// Tokens of the step, and the state that they continue.
struct Run {
    state: u32,
    first: u32,
    count: u32,
}

// The last three inputs of four channels, oldest first.
fn load_history(state: u32, channel: u32) -> mat3x4<f32> {
    var history: mat3x4<f32>;
    @states @each 12 history[$ / 4u][$ % 4u] = STATE[args.place + $ / 4u * CHANNELS + channel + $ % 4u];
    return history;
}

fn store_history(state: u32, channel: u32, history: mat3x4<f32>) {
    var rows = history;
    @states @each 12 STATE[args.place + $ / 4u * CHANNELS + channel + $ % 4u] = rows[$ / 4u][$ % 4u];
}

fn channel_inputs(token: u32, channel: u32) -> vec4<f32> {
    return floats4(PROJECTED + token * STRIDE + channel);
}

// What the history is after so many tokens of a run.
fn history_after(run: Run, tokens: u32, channel: u32) -> mat3x4<f32> {
    var history: mat3x4<f32>;
    if tokens < 3u {
        history = load_history(run.state, channel);
    }
    @each 3 as i {
        let inputs = channel_inputs(run.first + max(tokens + i, 3u) - 3u, channel);
        if tokens + i >= 3u {
            history = mat3x4(history[1], history[2], inputs);
        }
    }
    return history;
}

fn convolved(run: Run, token: u32, channel: u32) -> vec4<f32> {
    let history = history_after(run, token, channel);
    let inputs = channel_inputs(run.first + token, channel);
    var sums: vec4<f32>;
    @each 4 as i {
        let taps = dense_floats4(args.at.x, (channel + i) * 4u);
        let older = fma(taps.y, history[1][i], taps.x * history[0][i]);
        sums[i] = fma(taps.w, inputs[i], fma(taps.z, history[2][i], older));
    }
    return silu4(sums);
}

// A thread for four channels of each token.
@compute @workgroup_size(64)
fn convolve(@builtin(global_invocation_id) id: vec3<u32>) {
    if !halted() && id.x < CHANNELS / 4u {
        let at = CONVOLVED + (args.first + id.y) * CHANNELS;
        float_quads[at / 4u + id.x] = convolved(Run(0u, args.first, args.count), id.y, id.x * 4u);
    }
}

// A GPU's logarithm is too coarse near 1, so small values take a series.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * (0.25 - e * (0.2 - e / 6.0)))));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.08);
}

// These hold BATCH tokens. Queries and keys are yet to be normed.
var<workgroup> queries: array<vec4<f32>, BATCH * DIM / 4u>;
var<workgroup> keys: array<vec4<f32>, BATCH * DIM / 4u>;
var<workgroup> values: array<vec4<f32>, BATCH * 8u>;
var<workgroup> outputs: array<f32, BATCH * 32u>;
// Decay, beta, and the factors of the key's and the query's norms.
var<workgroup> gates: array<vec4<f32>, BATCH>;
// k·q, once both are normed.
var<workgroup> overlaps: array<f32, BATCH>;
// Each thread's share of k·k, q·q and k·q.
var<workgroup> squares: array<vec3<f32>, DIM>;
// Each thread's share of Sᵀk and Sᵀq, for even and for odd tokens.
var<workgroup> shares: array<vec2<f32>, 2u * DIM>;
var<workgroup> earlier_readers: u32;

// What a thread has loaded of a batch.
var<private> loaded: array<mat2x4<f32>, BATCH / 4u>;
var<private> loaded_values: array<vec4<f32>, (BATCH * 8u + DIM - 1u) / DIM>;
var<private> loaded_z: array<vec4<f32>, (BATCH * 8u + DIM - 1u) / DIM>;
var<private> loaded_gates: vec2<f32>;
// 32 rows of one column of a value head's matrix.
var<private> s: array<vec4<f32>, 8>;

fn key_head_of(head: u32) -> u32 {
    return select(head / (VALUE_HEADS / KEY_HEADS), head % KEY_HEADS, HEADS_TILED);
}

fn channels_of(run: Run, token: u32, channel: u32) -> vec4<f32> {
    if IS_BRIEF {
        return convolved(run, token, channel);
    }
    return floats4(CONVOLVED + (run.first + token) * CHANNELS + channel);
}

// `columns` is the first of the workgroup's, among those of all heads.
fn load_batch(run: Run, done: u32, columns: u32, thread: u32) {
    let head = columns / DIM;
    @each BATCH/4 as round {
        let i = (thread + round * DIM) * 4u;
        let channel = key_head_of(head) * DIM + i % DIM;
        if done + i / DIM < run.count {
            let token = done + i / DIM;
            loaded[round] = mat2x4(channels_of(run, token, channel), channels_of(run, token, KEY_WIDTH + channel));
        }
    }
    @each BATCH*8/DIM as round {
        // From the last thread down, since the first are the busiest in a short run.
        let i = (round + 1u) * DIM - 1u - thread;
        if i < BATCH * 8u && done + i / 8u < run.count {
            let column = columns + i % 8u * 4u;
            loaded_values[round] = channels_of(run, done + i / 8u, 2u * KEY_WIDTH + column);
            loaded_z[round] = channel_inputs(run.first + done + i / 8u, CHANNELS + column);
        }
    }
    let token = run.first + min(done + thread % BATCH, run.count - 1u);
    let at = PROJECTED + token * STRIDE + CHANNELS + VALUE_WIDTH + head;
    loaded_gates = vec2(floats[at], floats[at + VALUE_HEADS]);
}

// `decay` has the head's bias and rate.
fn stage_batch(decay: vec2<f32>, thread: u32) {
    @each BATCH/4 { queries[thread + $ * DIM] = loaded[$][0]; keys[thread + $ * DIM] = loaded[$][1]; }
    @each BATCH*8/DIM as round {
        let i = (round + 1u) * DIM - 1u - thread;
        if i < BATCH * 8u {
            values[i] = loaded_values[round];
        }
    }
    workgroupBarrier();
    const SHARERS = DIM / BATCH;
    var sums = vec3(0.0);
    @each BATCH/4 as n {
        let at = thread / SHARERS * (DIM / 4u) + n * SHARERS + thread % SHARERS;
        sums += vec3(dot(keys[at], keys[at]), dot(queries[at], queries[at]), dot(keys[at], queries[at]));
    }
    squares[thread] = sums;
    workgroupBarrier();
    if thread < BATCH {
        sums = vec3(0.0);
        @each DIM/BATCH sums += squares[thread * SHARERS + $];
        let factors = inverseSqrt(sums.xy + EPSILON);
        gates[thread] = vec4(exp(softplus(loaded_gates.y + decay.x) * decay.y), sigmoid(loaded_gates.x), factors);
        overlaps[thread] = sums.z * factors.x * factors.y;
    }
    workgroupBarrier();
}

// The output comes from the old state, so that a token needs one barrier: o = αSᵀq + (k·q)δ.
fn advance(token: u32, thread: u32) {
    let at = token * DIM / 4u + thread / 32u * 8u;
    var k: array<vec4<f32>, 8>;
    var recalled = vec4(0.0);
    var answered = vec4(0.0);
    @each 8 as n {
        k[n] = keys[at + n];
        recalled = fma(s[n], k[n], recalled);
        answered = fma(s[n], queries[at + n], answered);
    }
    let side = token % 2u * DIM;
    let gate = gates[token];
    let value = values[token * 8u + thread % 32u / 4u][thread % 4u];
    shares[side + thread] = vec2(sum4(recalled), sum4(answered));
    @each 8 s[$] *= gate.x;
    workgroupBarrier();
    var sums = vec2(0.0);
    @each DIM/32 sums += shares[side + 32u * $ + thread % 32u];
    sums *= gate.x * gate.zw;
    let delta = gate.y * (value - sums.x);
    @each 8 s[$] = fma(k[$], vec4(delta * gate.z), s[$]);
    if thread < 32u {
        outputs[token * 32u + thread] = (sums.y + overlaps[token] * delta) * inverseSqrt(f32(DIM));
    }
}

fn outputs4(i: u32) -> vec4<f32> {
    return vec4(outputs[i * 4u], outputs[i * 4u + 1u], outputs[i * 4u + 2u], outputs[i * 4u + 3u]);
}

fn store_matrix(state: u32, at: u32) {
    @states @each 32 STATE[at + $ * DIM] = s[$ / 4u][$ % 4u];
}

// Leaves in a state the history that so many tokens of a run make. A head's keys and queries are left by the last of
// its readers.
fn leave_history(state: u32, run: Run, tokens: u32, columns: u32, thread: u32) {
    let count = 8u + select(0u, DIM / 2u, earlier_readers == READERS - 1u);
    if thread < count {
        let i = (thread - 8u) * 4u;
        let of_keys = i / DIM * KEY_WIDTH + key_head_of(columns / DIM) * DIM + i % DIM;
        let channel = select(of_keys, 2u * KEY_WIDTH + columns + thread * 4u, thread < 8u);
        store_history(state, channel, history_after(run, tokens, channel));
    }
}

// Field `i` of those of four bits in a word.
fn nibble(word: u32, i: u32) -> u32 {
    return (word >> (4u * i)) & 15u;
}

// A workgroup for each 32 columns of the value heads' matrices, and each run. It leaves the outputs gated and times
// the norm's weights, and the sum of their squares before that. The product that follows ends the norm.
//
// Runs that are brief have BATCH tokens in all at most, and convolve for themselves. Then `more.x` has the length of
// each, and `more.y` for each token the state that is to be a snapshot after it, or 0.
@compute @workgroup_size(DIM)
fn recur(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    var run = Run(0u, args.first, args.count);
    if IS_BRIEF {
        run = Run(id.y, args.first, nibble(args.more.x, id.y));
        @each 7 run.first += select(0u, nibble(args.more.x, $), $ < id.y);
    }
    let state = run.state;
    let columns = id.x * 32u;
    let head = columns / DIM;
    let matrix = args.place + 3u * CHANNELS + (head * DIM + thread / 32u * 32u) * DIM + columns % DIM + thread % 32u;
    @states @each 32 s[$ / 4u][$ % 4u] = STATE[matrix + $ * DIM];
    let read_count = READ_COUNTS + state * KEY_HEADS + key_head_of(head);
    let decay = vec2(dense_float(args.at.y, head), dense_float(args.at.z, head));
    let weights = dense_floats4(args.at.w, columns % DIM + (7u - thread % 8u) * 4u);
    load_batch(run, 0u, columns, thread);

    for (var done = 0u; done < run.count; done += BATCH) {
        let count = min(BATCH, run.count - done);
        stage_batch(decay, thread);
        var z = loaded_z;
        var earlier = 0u;
        if done == 0u && thread == 0u {
            earlier = atomicAdd(&counts[read_count], 1u);
        }
        if !IS_BRIEF {
            load_batch(run, done + BATCH, columns, thread);
        }
        for (var token = 0u; token < count; token++) {
            advance(token, thread);
            if IS_BRIEF && nibble(args.more.y, run.first - args.first + token) != 0u {
                store_matrix(nibble(args.more.y, run.first - args.first + token), matrix);
            }
        }
        if done + BATCH >= run.count {
            store_matrix(state, matrix);
        }
        if done == 0u && thread == 0u {
            earlier_readers = earlier;
            if earlier == READERS - 1u {
                atomicStore(&counts[read_count], 0u);
            }
        }
        workgroupBarrier();
        @each BATCH*8/DIM as round {
            let i = (round + 1u) * DIM - 1u - thread;
            if i < count * 8u {
                let at = MIXED + (run.first + done + i / 8u) * VALUE_WIDTH + columns;
                float_quads[at / 4u + i % 8u] = outputs4(i) * weights * OUTPUT_GATE(z[round]);
            }
        }
        if thread < count {
            var sums = vec4(0.0);
            @each 8 sums += outputs4(thread * 8u + $) * outputs4(thread * 8u + $);
            floats[HEAD_SQUARES + (run.first + done + thread) * (VALUE_WIDTH / 32u) + id.x] = sum4(sums);
        }
    }

    // The run's own state is the last, since snapshots take from its old history.
    for (var tokens = select(run.count, 1u, IS_BRIEF); tokens <= run.count + 1u; tokens++) {
        var into = state;
        if tokens <= run.count {
            into = select(0u, nibble(args.more.y, run.first - args.first + tokens - 1u), IS_BRIEF);
        }
        if into != 0u || tokens > run.count {
            leave_history(into, run, min(tokens, run.count), columns, thread);
        }
    }
}
