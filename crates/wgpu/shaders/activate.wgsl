// The activation of a dense FFN, for the GEMV that follows. A thread makes four inputs of one token.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if !halted() {
        run_part(id.x, id.y, thread, 0u);
    }
}

fn work(block: u32, token: u32, thread: u32, subgroup: u32) {
    let col = (block * THREADS + thread) * 4u;
    if col < part.cols {
        float_quads[(part.output + token * part.cols + col) / 4u] = input4(token, col);
    }
}
