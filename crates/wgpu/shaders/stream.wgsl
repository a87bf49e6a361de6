// Kernels that depend on no block's shape: the start of a step of the MTP head, steering, snapshots, and the end of
// any step.

// A workgroup for each residual stream. It puts the embedding, normed by the weights at `at.x`, beside the last hidden state.
@compute @workgroup_size(256)
fn pair(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = id.x * HIDDEN;
    var squares = 0.0;
    for (var i = thread; i < HIDDEN; i += 256u) {
        squares += floats[RESIDUAL + row + i] * floats[RESIDUAL + row + i];
    }
    let factor = rms_factor(workgroup_sum(thread, 256u, squares), HIDDEN);
    for (var i = thread; i < HIDDEN; i += 256u) {
        floats[PAIRED + 2u * row + i] = floats[RESIDUAL + row + i] * factor * dense_float(args.at.x, i);
        floats[PAIRED + 2u * row + HIDDEN + i] = floats[PREVIOUS + row + i];
    }
}

// A thread for each float of a token's residual streams, and each token. The dense weights are the direction.
@compute @workgroup_size(64)
fn steer(@builtin(global_invocation_id) id: vec3<u32>) {
    if !halted() && id.x < WIDTH {
        floats[RESIDUAL + id.y * WIDTH + id.x] += dense_float(0u, id.x % HIDDEN);
    }
}

// With a row of logits laid out in COLUMNS columns, a thread finds the highest of one. It gives any that is not a
// finite number instead. The peaks of all `count` rows follow their logits.
@compute @workgroup_size(64)
fn peaks(@builtin(global_invocation_id) id: vec3<u32>) {
    if halted() || id.x >= COLUMNS {
        return;
    }
    var peak = floats[LOGITS + id.y * VOCAB + id.x];
    var bits = 0u;
    for (var first = id.x; first < VOCAB; first += 16u * COLUMNS) {
        @each 16 as i {
            let token = first + i * COLUMNS;
            let logit = floats[LOGITS + id.y * VOCAB + select(first, token, token < VOCAB)];
            peak = max(peak, logit);
            bits = max(bits, bitcast<u32>(logit) & 0x7fffffffu);
        }
    }
    let at = LOGITS + args.count * VOCAB + id.y * COLUMNS + id.x;
    floats[at] = bitcast<f32>(select(bitcast<u32>(peak), bits, bits >= INFINITY_BITS));
}

// Copies `count` words of the state that is bound in place of the dense weights.
@compute @workgroup_size(256)
fn snapshot(@builtin(global_invocation_id) id: vec3<u32>) {
    if !halted() && id.x < args.count {
        memory[args.place + id.x] = dense[args.place + id.x];
    }
}

// Ends every pass, so that the host can tell whether all have run.
@compute @workgroup_size(1)
fn tick() {
    ints[TICKS] += 1u;
}
