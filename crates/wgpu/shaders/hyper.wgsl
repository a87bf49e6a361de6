// Hyper-connections: how a block reads several residual streams. They lie at some offset `streams` of the floats, and
// their norm's weights at `more.w`.
//
// A short step needs two GEMVs. The first multiplies each stream alone by its columns of down and inject, and leaves the
// factor of its norm. The second adds those products up as its input, and mixes the streams with its output. A long
// step has GEMMs, with `measure` before them and `blend` after.

// Four of the products with down, and after RANK those with inject, over the number of streams.
fn lowered4(token: u32, row: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    if args.count <= SHORT_STEP {
        @each STREAMS sum += floats4(LOWERED + (token * STREAMS + $) * LOWERED_STRIDE + row);
    } else {
        sum = floats4(LOWERED + token * LOWERED_STRIDE + row);
    }
    return sum / f32(STREAMS);
}

// Four numbers of a token's streams, through their norms.
fn normed4(streams: u32, token: u32, col: u32) -> vec4<f32> {
    let factor = floats[STREAM_FACTORS + token * STREAMS + col / HIDDEN];
    return floats4(streams + token * WIDTH + col) * factor * dense_floats4(args.more.w, col);
}

// Takes the sum of a column over the gated streams. The first columns also set the gates of the block's result.
fn set_input(token: u32, col: u32, sum: f32) {
    floats[INPUT + token * HIDDEN + col] = sum / f32(STREAMS);
    if LANDING {
        floats[BRANCH + token * HIDDEN + col] = 0.0;
    }
    if col < STREAMS {
        floats[STREAM_GATES + token * STREAMS + col] = 2.0 * sigmoid(lowered4(token, RANK + col / 4u * 4u)[col % 4u]);
    }
}

// A workgroup for each stream at `at.x`, and each token: the factor of its norm.
@compute @workgroup_size(64)
fn measure(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let stream = id.y * STREAMS + id.x;
    var squares = vec4(0.0);
    for (var col = 4u * thread; col < HIDDEN; col += 256u) {
        let x = floats4(args.at.x + stream * HIDDEN + col);
        squares += x * x;
    }
    let factor = rms_factor(workgroup_sum(thread, 64u, sum4(squares)), HIDDEN);
    if thread == 0u {
        floats[STREAM_FACTORS + stream] = factor;
    }
}

// A thread for each four columns of the streams at `at.x`, and each token.
@compute @workgroup_size(64)
fn blend(@builtin(global_invocation_id) id: vec3<u32>) {
    let col = 4u * id.x;
    if halted() || col >= HIDDEN {
        return;
    }
    var sum = vec4(0.0);
    @each STREAMS as stream {
        let at = stream * HIDDEN + col;
        sum += normed4(args.at.x, id.y, at) * sigmoid4(floats4(RAISED + id.y * WIDTH + at));
    }
    @each 4 set_input(id.y, col + $, sum[$]);
}

// Copies the streams of the tokens that get logits. A thread for each four floats, and each such token.
@compute @workgroup_size(64)
fn pick(@builtin(global_invocation_id) id: vec3<u32>) {
    if !halted() && 4u * id.x < WIDTH {
        float_quads[(PICKED + id.y * WIDTH) / 4u + id.x] = floats4(RESIDUAL + ints[OUTPUTS + id.y] * WIDTH + 4u * id.x);
    }
}
