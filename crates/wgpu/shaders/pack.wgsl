// Prepares one row of input for a GEMM. A group of 32 inputs becomes eight vectors of floats; for
// integer products, two of bytes and one with their scale and the sums of their halves; or four of F16 numbers, for
// which a row that has no norm is divided by its own size, so that none overflows.

fn prepared(row: u32, col: u32, factor: f32) -> vec4<f32> {
    return input4(row, col) * norm_weights(col) * factor;
}

fn pack_bytes(row: u32, g: u32, factor: f32, at: u32) {
    var x: array<vec4<f32>, 8>;
    var top = vec4(LEAST_TOP);
    for (var i = 0u; i < 8u; i++) {
        x[i] = prepared(row, g * 32u + i * 4u, factor);
        top = max(top, magnitudes(x[i]));
    }
    let scale = largest(top) / 127.0;
    var totals = vec2(0.0);
    for (var side = 0u; side < 2u; side++) {
        var bytes = vec4(0u);
        for (var i = 0u; i < 4u; i++) {
            let rounded = round(x[side * 4u + i] / scale);
            bytes[i] = pack4xI8(vec4<i32>(rounded));
            totals[side] += sum4(rounded);
        }
        packed[at + side] = bytes;
    }
    packed[at + 2u] = bitcast<vec4<u32>>(vec4(totals * scale, scale, 0.0));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
    if !halted() {
        run_part(0u, id.y * grid.x + id.x, thread, 0u);
    }
}

// The row waits in registers for its size, since many long ones would not stay in the cache.
fn pack_halves(row: u32, thread: u32) {
    var x: array<mat2x4<f32>, (GROUPS * 4u + THREADS - 1u) / THREADS>;
    var squares = vec4(0.0);
    @each GROUPS*4/THREADS as n {
        let col = min(thread + n * THREADS, GROUPS * 4u - 1u) * 8u;
        x[n] = mat2x4(input4(row, col), input4(row, col + 4u));
        squares += select(vec4(0.0), x[n][0] * x[n][0] + x[n][1] * x[n][1], thread + n * THREADS < GROUPS * 4u);
    }
    let factor = rms_factor(workgroup_sum(thread, THREADS, sum4(squares)), part.cols);
    @each GROUPS*4/THREADS as n {
        let i = thread + n * THREADS;
        if i < GROUPS * 4u {
            let low = within_half(x[n][0] * norm_weights(i * 8u) * factor);
            packed[row * GROUPS * 4u + i] = halves8(low, within_half(x[n][1] * norm_weights(i * 8u + 4u) * factor));
        }
    }
    if thread == 0u {
        floats[FACTORS + row] = select(1.0 / factor, 1.0, INPUT_NORMED);
    }
}

fn work(block: u32, row: u32, thread: u32, subgroup: u32) {
    if HALVES {
        pack_halves(row, thread);
        return;
    }
    var factor = 1.0;
    if INPUT_NORMED {
        var squares = vec4(0.0);
        for (var col = thread * 4u; col < part.cols; col += 4u * THREADS) {
            let x = input4(row, col);
            squares += x * x;
        }
        factor = rms_factor(workgroup_sum(thread, THREADS, sum4(squares)), part.cols);
    }
    if INTEGER {
        for (var g = thread; g < GROUPS; g += THREADS) {
            pack_bytes(row, g, factor, (row * GROUPS + g) * 3u);
        }
    } else {
        for (var i = thread; i < GROUPS * 8u; i += THREADS) {
            packed[row * GROUPS * 8u + i] = bitcast<vec4<u32>>(prepared(row, i * 4u, factor));
        }
    }
}
