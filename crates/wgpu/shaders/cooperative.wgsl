// GEMM with cooperative matrices. A workgroup takes ROWS rows and a tile of up to 64 tokens, all
// of one expert in a grouped GEMM. It decodes 64 columns to F16 at each step; the sums are F32.

// Matrices across a subgroup's rows.
const ACROSS = ROWS / SUBGROUPS / SIDE;
const RESULT_PITCH = ROWS + 4u;

var<workgroup> decoded_rows: array<Cell, ROWS * PITCH>;
var<workgroup> inputs: array<Cell, TILE_TOKENS * PITCH>;
var<workgroup> results: array<f32, SIDE * RESULT_PITCH>;

@cells decoded_rows
@cells inputs

// Four codes, with no conversion of integers: a byte in the low bits of 1024 adds itself to it.
fn four_halves(codes: u32, scale: f16, offset: f16) -> vec2<u32> {
    let pairs = (vec2(codes, codes >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x64806480u);
    let values = fma(bitcast<vec4<f16>>(pairs) - 1152.0h, vec4(scale), vec4(offset));
    return bitcast<vec2<u32>>(values.xzyw);
}

fn eight_halves(codes: vec2<u32>, scale: f32, offset: f32) -> vec4<u32> {
    return vec4(four_halves(codes.x, f16(scale), f16(offset)), four_halves(codes.y, f16(scale), f16(offset)));
}

// A group as F16 numbers, which are zeros past the row's end.
fn decode(row: u32, g: u32) -> array<vec4<u32>, 4> {
    if part.cols % (64u * AHEAD) != 0u && g >= part.cols / 32u {
        return array<vec4<u32>, 4>();
    }
    if HAS_FLOATS && part.is_float {
        let w = group_at(row, g);
        return array(
            halves8(w.low[0], w.low[1]), halves8(w.low[2], w.low[3]),
            halves8(w.high[0], w.high[1]), halves8(w.high[2], w.high[3]));
    }
    let w = codes_at(row, g);
    return array(
        eight_halves(w.low.xy, w.scale.x, w.offset.x), eight_halves(w.low.zw, w.scale.x, w.offset.x),
        eight_halves(w.high.xy, w.scale.y, w.offset.y), eight_halves(w.high.zw, w.scale.y, w.offset.y));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32,
        @builtin(subgroup_id) subgroup: u32) {
    run_part(id.x, id.y, thread, subgroup);
}

// A thread stages one group of one row, and the same eighth of some tokens' inputs, at every step.
fn work(block: u32, number: u32, thread: u32, subgroup: u32) {
    let first_row = block * ROWS;
    let tile = open_tile(number, thread);
    if tile.count == 0u {
        return;
    }
    for (var i = thread; i < SIDE * SIDE; i += THREADS) {
        results[i] = 0.0;
    }
    workgroupBarrier();
    let zeros = coopLoadT<Sum>(&results[0], SIDE);
    var sums: array<Sum, TILE_TOKENS / SIDE * ACROSS>;
    @each TILE_TOKENS/SIDE*ROWS/SUBGROUPS/SIDE sums[$] = zeros;

    let weights = tile.weights + min(first_row + thread / 2u, part.rows - 1u) * part.row_bytes;
    let vectors = part.cols / 8u;
    var sources: array<u32, TILE_TOKENS * 8u / THREADS>;
    @each TILE_TOKENS*8/THREADS as n {
        sources[n] = input_row(output_rows[min((thread + n * THREADS) / 8u, tile.count - 1u)]) * vectors;
    }

    for (var first = 0u; first * 64u < part.cols; first += AHEAD) {
        // Several steps' loads go together, since a barrier waits for all of them.
        var fetched: array<vec4<u32>, AHEAD * TILE_TOKENS * 8u / THREADS>;
        @each AHEAD*TILE_TOKENS*8/THREADS as i {
            let vector = (first + i % AHEAD) * 8u + thread % 8u;
            fetched[i] = select(vec4(0u), packed[sources[i / AHEAD] + vector], vector < vectors);
        }
        var groups: array<array<vec4<u32>, 4>, AHEAD>;
        @each AHEAD groups[$] = decode(weights, (first + $) * 2u + thread % 2u);
        @each AHEAD as step {
            workgroupBarrier();
            @each 4 put_decoded_rows(thread / 2u * 72u + thread % 2u * 32u + 8u * $, groups[step][$]);
            @each TILE_TOKENS*8/THREADS as n {
                put_inputs((thread + n * THREADS) / 8u * 72u + thread % 8u * 8u, fetched[n * AHEAD + step]);
            }
            workgroupBarrier();
            if subgroup < SUBGROUPS {
                var right: array<Right, 64u / SIDE * ACROSS>;
                @each 64/SIDE*ROWS/SUBGROUPS/SIDE as i {
                    let at = (subgroup * ACROSS + i % ACROSS) * SIDE * PITCH + i / ACROSS * SIDE / CELL;
                    right[i] = coopLoad<Right>(&decoded_rows[at], PITCH);
                }
                @each TILE_TOKENS/SIDE as t {
                    if t * SIDE < tile.count {
                        @each 64/SIDE as k {
                            let left = coopLoadT<Left>(&inputs[t * SIDE * PITCH + k * SIDE / CELL], PITCH);
                            @each ROWS/SUBGROUPS/SIDE as n {
                                sums[t * ACROSS + n] =
                                    coopMultiplyAdd(left, right[k * ACROSS + n], sums[t * ACROSS + n]);
                            }
                        }
                    }
                }
            }
        }
    }

    @each TILE_TOKENS/SIDE as t {
        if t * SIDE < tile.count {
            workgroupBarrier();
            if subgroup < SUBGROUPS {
                @each ROWS/SUBGROUPS/SIDE as n {
                    coopStoreT(sums[t * ACROSS + n], &results[(subgroup * ACROSS + n) * SIDE], RESULT_PITCH);
                }
            }
            workgroupBarrier();
            store_results(t * SIDE, min(SIDE, tile.count - t * SIDE), first_row, thread);
        }
    }
}

fn store_results(first: u32, count: u32, first_row: u32, thread: u32) {
    for (var i = thread; i < count * ROWS; i += THREADS) {
        let token = first + i / ROWS;
        if first_row + i % ROWS < part.rows {
            store(output_rows[token], first_row + i % ROWS,
                results[i / ROWS * RESULT_PITCH + i % ROWS] * factors[token]);
        }
    }
}
