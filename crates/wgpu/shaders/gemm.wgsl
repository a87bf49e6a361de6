// GEMM. A workgroup takes 128 rows and a tile of up to 32 tokens, all of one expert in a grouped GEMM.
// Each thread decodes its row once for the whole tile.

// Vectors that `pack` makes of a group, and of the four groups that are staged together.
const GROUP_VECTORS = select(8u, 3u, INTEGER);
const SPAN = 4u * GROUP_VECTORS;

var<workgroup> tile: array<vec4<u32>, 32u * SPAN>;

fn tile16(at: u32) -> mat4x4<f32> {
    return floats16(tile[at], tile[at + 1u], tile[at + 2u], tile[at + 3u]);
}

fn float_dot(low: mat4x4<f32>, high: mat4x4<f32>, at: u32) -> f32 {
    return dot16(low, tile16(at)) + dot16(high, tile16(at + 4u));
}

fn integer_dot(w: Codes, at: u32) -> f32 {
    let x = bitcast<vec4<f32>>(tile[at + 2u]);
    let halves = vec2<f32>(vec2(byte_dot(w.low, tile[at]), byte_dot(w.high, tile[at + 1u])));
    return x.z * dot(w.scale, halves) + dot(w.offset, x.xy);
}

fn float_dots(low: mat4x4<f32>, high: mat4x4<f32>, at: u32) -> vec4<f32> {
    var dots: vec4<f32>;
    @each 4 dots[$] = float_dot(low, high, at + $ * SPAN);
    return dots;
}

fn integer_dots(w: Codes, at: u32) -> vec4<f32> {
    var dots: vec4<f32>;
    @each 4 dots[$] = integer_dot(w, at + $ * SPAN);
    return dots;
}

fn store_four(first: u32, count: u32, row: u32, values: vec4<f32>) {
    @each 4 if first + $ < count { store(output_rows[first + $], row, values[$]); }
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    run_part(id.x, id.y, thread, 0u);
}

fn work(block: u32, number: u32, thread: u32, subgroup: u32) {
    let row = block * 128u + thread;
    let tokens = open_tile(number, thread);
    let count = tokens.count;
    if count == 0u {
        return;
    }
    let weights = tokens.weights + min(row, part.rows - 1u) * part.row_bytes;
    let groups = part.cols / 32u;
    var sums: array<vec4<f32>, 8>;
    for (var start = 0u; start < groups; start += 4u) {
        workgroupBarrier();
        for (var i = thread; i < count * SPAN; i += 128u) {
            tile[i] = packed[(input_row(output_rows[i / SPAN]) * groups + start) * GROUP_VECTORS + i % SPAN];
        }
        workgroupBarrier();
        for (var g = start; g < min(start + 4u, groups); g++) {
            let at = (g - start) * GROUP_VECTORS;
            if INTEGER {
                let w = codes_at(weights, g);
                @each 8 if 4u * $ < count { sums[$] += integer_dots(w, at + 4u * $ * SPAN); }
            } else {
                let w = group_at(weights, g);
                let low = decoded(w.low, w.scale.x, w.offset.x);
                let high = decoded(w.high, w.scale.y, w.offset.y);
                @each 8 if 4u * $ < count { sums[$] += float_dots(low, high, at + 4u * $ * SPAN); }
            }
        }
    }
    if row < part.rows {
        @each 8 store_four(4u * $, count, row, sums[$]);
    }
}
