// GEMV: products for one token at a time, with the norm or activation of the input fused in.
//
// A workgroup stages CHUNK groups of the input. LANES threads share a row, and each takes ROWS rows through its groups.
// For integer dot products, 16 inputs become 16-bit multiples of a scale, held as their high and their low bytes.
//
// With SLICES, each stream of the input is multiplied alone by its columns. With OUTPUT_MIXED, a thread's rows are those
// of one column of four streams. Both are for `hyper.wgsl`.

const BLOCK_ROWS = THREADS / LANES * ROWS;
// Vectors for a group. The number is odd, so that neighbouring lanes read different banks.
const STRIDE = select(5u, 9u, HAS_FLOATS || !INTEGER);
// The largest number whose high and low bytes are both signed.
const LARGEST = 32639.0;

var<workgroup> staged: array<vec4<u32>, CHUNK * STRIDE>;
// The scale and the sum of each 16 inputs.
var<workgroup> summaries: array<vec2<f32>, CHUNK * 2u>;
var<workgroup> partial: array<vec4<f32>, THREADS>;

fn takes_integers() -> bool {
    return INTEGER && !(HAS_FLOATS && part.is_float);
}

// Stages 16 inputs, and gives the sum of their squares before the norm's weights.
fn stage(row: u32, col: u32, slice: u32, place: u32) -> f32 {
    var x: mat4x4<f32>;
    @each 4 x[$] = input4(row, col + 4u * $);
    let squares = dot16(x, x);
    @each 4 x[$] *= norm_weights(slice * part.cols + col + 4u * $);
    var scale = 1.0;
    let at = place / 2u * STRIDE;
    if takes_integers() {
        var top = vec4(LEAST_TOP);
        @each 4 top = max(top, magnitudes(x[$]));
        scale = largest(top) / LARGEST;
        var high: vec4<u32>;
        var low: vec4<u32>;
        @each 4 as i {
            let whole = vec4<i32>(round(x[i] * (1.0 / scale)));
            high[i] = pack4xI8((whole + 128) >> vec4(8u));
            low[i] = pack4xI8(whole);
        }
        staged[at + place % 2u * 2u] = high;
        staged[at + place % 2u * 2u + 1u] = low;
    } else {
        @each 4 staged[at + place % 2u * 4u + $] = bitcast<vec4<u32>>(x[$]);
    }
    summaries[place] = vec2(scale, sum16(x));
    return squares;
}

fn staged16(at: u32) -> mat4x4<f32> {
    return floats16(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
}

fn long_dot(codes: vec4<u32>, high: vec4<u32>, low: vec4<u32>) -> f32 {
    return f32(byte_dot(codes, high) * 256 + byte_dot(codes, low));
}

// Group `g` of the rows at these addresses, times the staged group `place`.
fn multiply(rows: vec4<u32>, g: u32, place: u32) -> vec4<f32> {
    let at = place * STRIDE;
    let summary = vec4(summaries[2u * place], summaries[2u * place + 1u]);
    var dots = vec4(0.0);
    if takes_integers() {
        let x = array(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
        @each ROWS as r {
            let w = codes_at(rows[r], g);
            let halves = vec2(long_dot(w.low, x[0], x[1]), long_dot(w.high, x[2], x[3]));
            dots[r] = dot(w.scale * summary.xz, halves) + dot(w.offset, summary.yw);
        }
    } else {
        let low = staged16(at);
        let high = staged16(at + 4u);
        @each ROWS as r {
            let w = group_at(rows[r], g);
            dots[r] = dot(w.scale, vec2(dot16(w.low, low), dot16(w.high, high))) + dot(w.offset, summary.yw);
        }
    }
    return dots;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
    var own = id.xy;
    if IS_DENSE {
        // A dense model's matrices outgrow a GPU's cache, so workgroups that read the same rows run together.
        let number = id.y * grid.x + id.x;
        own = vec2(number / grid.y, number % grid.y);
    }
    if !halted() {
        run_part(own.x, own.y, thread, 0u);
    }
}

fn work(workgroup: u32, token: u32, thread: u32, subgroup: u32) {
    var block = workgroup;
    var weights = part.weights;
    var output_row = token;
    var slice = 0u;
    let blocks = (part.rows + BLOCK_ROWS - 1u) / BLOCK_ROWS;
    if SLICES > 1u {
        slice = block / blocks;
        output_row = token * SLICES + slice;
        block %= blocks;
    }
    if part.is_routed {
        output_row = token * TOP_K + block / blocks;
        block %= blocks;
        weights = expert_weights(ints[CHOSEN + output_row]);
        if LANDING && weights == ABSENT && args.ticket != 0u && ints[LANDED + output_row] != ABSENT {
            weights = ints[LANDED + output_row] + part.weights;
        }
        if STREAMING && weights == ABSENT {
            if !LANDING && args.ticket != 0u && thread == 0u {
                ints[HALT] = args.ticket;
            }
            return;
        }
    }
    load_book(thread);

    let lane = thread % LANES;
    let row = block * BLOCK_ROWS + thread / LANES * ROWS;
    let col = min(row / 4u, HIDDEN - 1u);
    let own = select(row + vec4(0u, 1u, 2u, 3u), col + vec4(0u, 1u, 2u, 3u) * HIDDEN, OUTPUT_MIXED);
    let rows = weights + min(own, vec4(part.rows - 1u)) * part.row_bytes;
    // These are loaded first, so that nothing is left to wait for at the end.
    let terms = terms_of(output_row, min(row + lane, part.rows - 1u));
    var streams = vec4(0.0);
    if OUTPUT_MIXED && lane == 0u {
        @each 4 streams[$] = normed4(part.output, token, own[$] / 4u * 4u)[col % 4u];
    }
    let groups = part.cols / 32u;
    var sums = vec4(0.0);
    var squares = 0.0;
    for (var first = 0u; first < groups; first += CHUNK) {
        let count = min(CHUNK, groups - first);
        if thread < 2u * count {
            squares += stage(input_row(output_row), first * 32u + thread * 16u, slice, thread);
        }
        workgroupBarrier();
        for (var g = lane; g < count; g += LANES) {
            sums += multiply(rows, slice * groups + first + g, g);
        }
        if first + CHUNK < groups {
            workgroupBarrier();
        }
    }

    partial[thread] = sums;
    addends[thread] = squares;
    workgroupBarrier();
    if lane < 8u {
        @each LANES/8 if $ > 0u { sums += partial[thread + 8u * $]; }
        partial[thread] = sums;
    }
    if INPUT_NORMED && thread < 16u {
        @each THREADS/16 if $ > 0u { squares += addends[thread + 16u * $]; }
        addends[thread] = squares;
    }
    workgroupBarrier();
    if OUTPUT_MIXED {
        if lane == 0u && row < part.rows {
            @each 7 sums += partial[thread + 1u + $];
            set_input(token, col, dot(streams, sigmoid4(sums * terms.x)));
        }
    } else if lane < ROWS && row + lane < part.rows {
        var total = 0.0;
        @each 8 total += partial[thread - lane + $][lane];
        if INPUT_NORMED {
            squares = 0.0;
            @each 16 squares += addends[$];
            let factor = rms_factor(squares, part.cols);
            total *= factor;
            if SLICES > 1u && row + lane == 0u && part.output == LOWERED {
                floats[STREAM_FACTORS + output_row] = factor;
            }
        }
        store_with(terms, output_row, row + lane, total);
    }
}
