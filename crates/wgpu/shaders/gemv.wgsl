// GEMV: products for a few tokens, with the norm or activation of the input fused in.
//
// A workgroup stages CHUNK groups of the inputs of TOKENS_TOGETHER tokens. LANES threads share a row, and each takes
// ROWS rows through its groups. Only LANES bears on the order of a sum, so a token's result is the same beside others.
// For integer dot products, 16 inputs become 16-bit multiples of a scale, held as their high and their low bytes.
//
// With DIRECT, for small matrices of plain floats, nothing is staged: a thread loads its own inputs beside its weights.
//
// With SLICES, each stream of the input is multiplied alone by its columns. With OUTPUT_MIXED, a thread's rows are those
// of one column of four streams. Both are for `hyper.wgsl`.

const BLOCK_ROWS = THREADS / LANES * ROWS;
// Vectors for a group. The number is odd, so that neighbouring lanes read different banks.
const STRIDE = select(5u, 9u, HAS_FLOATS || !INTEGER);
// The largest number whose high and low bytes are both signed.
const LARGEST = 32639.0;

var<workgroup> staged: array<vec4<u32>, TOKENS_TOGETHER * CHUNK * STRIDE>;
// For each 16 inputs their scale and their sum, and the sum of their squares before the norm's weights.
var<workgroup> summaries: array<vec2<f32>, TOKENS_TOGETHER * CHUNK * 2u>;
var<workgroup> squared: array<f32, TOKENS_TOGETHER * CHUNK * 2u>;

// A thread's share of a token's products with its rows, and of the squares of its inputs.
struct Sums {
    rows: vec4<f32>,
    squares: f32,
}

var<private> sums: array<Sums, TOKENS_TOGETHER>;

fn takes_integers() -> bool {
    return INTEGER && !(HAS_FLOATS && part.is_float);
}

// Stages 16 inputs.
fn stage(row: u32, col: u32, slice: u32, place: u32) {
    var x: mat4x4<f32>;
    @each 4 x[$] = input4(row, col + 4u * $);
    if INPUT_NORMED {
        squared[place] = dot16(x, x);
    }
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
}

fn staged16(at: u32) -> mat4x4<f32> {
    return floats16(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
}

fn long_dot(codes: vec4<u32>, high: vec4<u32>, low: vec4<u32>) -> f32 {
    return f32(byte_dot(codes, high) * 256 + byte_dot(codes, low));
}

// Adds group `g` of the rows at these addresses, times the staged group `place` of each token.
fn multiply(rows: vec4<u32>, g: u32, place: u32, tokens: u32) {
    var codes: array<Codes, ROWS>;
    var groups: array<Group, ROWS>;
    if takes_integers() {
        @each ROWS codes[$] = codes_at(rows[$], g);
    } else {
        @each ROWS groups[$] = group_at(rows[$], g);
    }
    @each TOKENS_TOGETHER as t {
        if t == 0u || t < tokens {
            let own = t * CHUNK + place;
            let at = own * STRIDE;
            let summary = vec4(summaries[2u * own], summaries[2u * own + 1u]);
            if INPUT_NORMED {
                sums[t].squares += squared[2u * own] + squared[2u * own + 1u];
            }
            if takes_integers() {
                let x = array(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
                @each ROWS as r {
                    let w = codes[r];
                    let halves = vec2(long_dot(w.low, x[0], x[1]), long_dot(w.high, x[2], x[3]));
                    sums[t].rows[r] = plus_dots(sums[t].rows[r], w.scale * summary.xz, halves, w.offset, summary.yw);
                }
            } else {
                let low = staged16(at);
                let high = staged16(at + 4u);
                @each ROWS as r {
                    let w = groups[r];
                    let halves = vec2(dot16(w.low, low), dot16(w.high, high));
                    sums[t].rows[r] = plus_dots(sums[t].rows[r], w.scale, halves, w.offset, summary.yw);
                }
            }
        }
    }
}

// Adds a lane's share of the rows at these addresses, eight columns at a time.
fn multiply_directly(rows: vec4<u32>, row: u32, slice: u32, lane: u32) {
    let eights = part.cols / 8u;
    for (var first = lane; first < eights; first += LANES * AHEAD) {
        @each AHEAD as n {
            let eight = min(first + n * LANES, eights - 1u);
            var x = mat2x4(input4(row, 8u * eight), input4(row, 8u * eight + 4u)) * f32(first + n * LANES < eights);
            sums[0].squares += sum4(fma(x[0], x[0], x[1] * x[1]));
            @each 2 x[$] *= norm_weights(slice * part.cols + 8u * eight + 4u * $);
            @each ROWS as r {
                let w = eight_at(rows[r], slice * eights + eight);
                sums[0].rows[r] += sum4(fma(w[0], x[0], w[1] * x[1]));
            }
        }
    }
}

// Written out, so that a driver has no choice of what to fuse.
fn plus_dots(sum: f32, a: vec2<f32>, b: vec2<f32>, c: vec2<f32>, d: vec2<f32>) -> f32 {
    return sum + fma(a.x, b.x, fma(a.y, b.y, fma(c.x, d.x, c.y * d.y)));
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

fn work(workgroup: u32, batch: u32, thread: u32, subgroup: u32) {
    let token = batch * TOKENS_TOGETHER;
    let tokens = select(min(TOKENS_TOGETHER, args.count - token), 1u, TOKENS_TOGETHER == 1u);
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
    var terms: array<Terms, TOKENS_TOGETHER>;
    @each TOKENS_TOGETHER terms[$] = terms_of(output_row + min($, tokens - 1u), min(row + lane, part.rows - 1u));
    var streams = vec4(0.0);
    if OUTPUT_MIXED && lane == 0u {
        @each 4 as s {
            let weight = dense_float(args.more.w, own[s]) * floats[STREAM_FACTORS + token * STREAMS + s];
            streams[s] = floats[part.output + token * WIDTH + own[s]] * weight;
        }
    }
    let groups = part.cols / 32u;
    if DIRECT {
        multiply_directly(rows, output_row, slice, lane);
    }
    for (var first = 0u; first < groups && !DIRECT; first += CHUNK) {
        let count = min(CHUNK, groups - first);
        @each 2*CHUNK*TOKENS_TOGETHER/THREADS as round {
            let i = thread + round * THREADS;
            let half = i % (2u * CHUNK);
            if i / (2u * CHUNK) < tokens && half < 2u * count {
                stage(input_row(output_row + i / (2u * CHUNK)), first * 32u + half * 16u, slice, i);
            }
        }
        workgroupBarrier();
        for (var g = lane; g < count; g += LANES * AHEAD) {
            @each AHEAD multiply(rows, slice * groups + first + g + $ * LANES, g + $ * LANES, tokens);
        }
        if first + CHUNK < groups {
            workgroupBarrier();
        }
    }

    @each TOKENS_TOGETHER as t {
        if t == 0u || t < tokens {
            let all = over_lanes(sums[t], thread);
            if OUTPUT_MIXED {
                if lane == 0u && row < part.rows {
                    set_input(token, col, dot(streams, sigmoid4(all.rows * terms[t].scale)));
                }
            } else if lane < ROWS && row + lane < part.rows {
                var total = all.rows.x;
                @each ROWS total = select(total, all.rows[$], lane == $);
                if INPUT_NORMED {
                    let factor = rms_factor(all.squares, part.cols);
                    total *= factor;
                    if SLICES > 1u && row + lane == 0u && part.output == LOWERED {
                        floats[STREAM_FACTORS + output_row] = factor;
                    }
                }
                store_with(terms[t], output_row + t, row + lane, total);
            }
        }
    }
}
