// Decodes the rows of a table that the host has gathered, one for each token, into `part.rows` copies.

fn store16(token: u32, col: u32, values: mat4x4<f32>) {
    for (var i = 0u; i < 16u; i++) {
        store(token, col + i, values[i / 4u][i % 4u]);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if !halted() {
        run_part(0u, id.x, thread, 0u);
    }
}

fn work(block: u32, token: u32, thread: u32, subgroup: u32) {
    load_book(thread);
    workgroupBarrier();
    for (var g = thread; g < part.cols / 32u; g += THREADS) {
        let w = group_at(part.weights + token * part.row_bytes, g);
        for (var copy = 0u; copy < part.rows; copy++) {
            store16(args.first + token, copy * part.cols + g * 32u, decoded(w.low, w.scale.x, w.offset.x));
            store16(args.first + token, copy * part.cols + g * 32u + 16u, decoded(w.high, w.scale.y, w.offset.y));
        }
    }
}
