// What a table of n-grams adds to the residual streams. A token's projections are a key for each stream, and one value.
//
// The block's buffer starts with the norm of the streams. `at` holds the norms of the keys and of the convolution's
// input, and the convolution's weights.

const STRIDE = WIDTH + HIDDEN;

var<workgroup> partial: array<vec4<f32>, 64>;

// A workgroup for each stream and token. It adds the gated value, and replaces the key with the convolution's input.
@compute @workgroup_size(64)
fn recall(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let first = id.x * HIDDEN;
    let stream = RESIDUAL + id.y * WIDTH + first;
    let key = PROJECTED + id.y * STRIDE + first;
    let value = PROJECTED + id.y * STRIDE + WIDTH;
    // The squares of the stream, of the key and of the value; then the match.
    var sums = vec4(0.0);
    for (var col = 4u * thread; col < HIDDEN; col += 256u) {
        let q = floats4(stream + col);
        let k = floats4(key + col);
        let v = floats4(value + col);
        let both = dot(q * dense_floats4(0u, first + col), k * dense_floats4(args.at.x, first + col));
        sums += vec4(dot(q, q), dot(k, k), dot(v, v), both);
    }
    partial[thread] = sums;
    workgroupBarrier();
    sums = vec4(0.0);
    @each 64 sums += partial[$];
    let d = sums.w * rms_factor(sums.x, HIDDEN) * rms_factor(sums.y, HIDDEN) * inverseSqrt(f32(HIDDEN));
    let root = sqrt(select(abs(d), LEAST_MATCH, abs(d) < LEAST_MATCH));
    let strength = sigmoid(sign(d) * root);
    let factor = rms_factor(strength * strength * sums.z, HIDDEN);
    for (var col = 4u * thread; col < HIDDEN; col += 256u) {
        let gated = floats4(value + col) * strength;
        float_quads[(stream + col) / 4u] += gated;
        float_quads[(key + col) / 4u] = gated * factor * dense_floats4(args.at.y, first + col);
    }
}

// Input `index` of a channel, where the first KEPT are the history, and the span's tokens follow.
fn channel_input(index: u32, channel: u32) -> f32 {
    if index < KEPT {
        return bitcast<f32>(memory[args.place + index * WIDTH + channel]);
    }
    return floats[PROJECTED + (args.first + index - KEPT) * STRIDE + channel];
}

// A thread for each channel and each token of a span.
@compute @workgroup_size(64)
fn smear(@builtin(global_invocation_id) id: vec3<u32>) {
    if halted() || id.x >= WIDTH {
        return;
    }
    var sum = 0.0;
    @each TAPS sum += dense_float(args.at.z, id.x * TAPS + $) * channel_input(id.y + $ * DILATION, id.x);
    floats[RESIDUAL + (args.first + id.y) * WIDTH + id.x] += silu(sum);
}

// A thread for each channel. It moves the history on by a span's first `count` tokens.
@compute @workgroup_size(64)
fn remember(@builtin(global_invocation_id) id: vec3<u32>) {
    for (var age = 0u; age < KEPT && id.x < WIDTH && !halted(); age++) {
        memory[args.place + age * WIDTH + id.x] = bitcast<u32>(channel_input(args.count + age, id.x));
    }
}
