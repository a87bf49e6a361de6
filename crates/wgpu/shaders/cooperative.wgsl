// GEMM with cooperative matrices. A workgroup takes ROWS rows and a tile of tokens, in a grouped GEMM of one expert.
// It stages 64 columns of both in F16 at each step, and meanwhile loads the next. The sums are F32.
//
// Its subgroups form BANDS bands of tokens, and those of a band share out the rows. Each has DOWN × ACROSS matrices of
// sums, and skips those in the strips of STRIP matrices that have no token.

const RESULT_PITCH = ROWS + 4u;

var<workgroup> decoded_rows: array<Cell, ROWS * PITCH>;
var<workgroup> inputs: array<Cell, TILE_TOKENS * PITCH>;
var<workgroup> results: array<f32, SIDE * RESULT_PITCH>;

@cells decoded_rows
@cells inputs

// What a thread has loaded for a step: the same eighth of some tokens' inputs, and groups or eighths of some rows.
var<private> next_inputs: array<vec4<u32>, TILE_TOKENS * 8u / THREADS>;
var<private> next_groups: array<Fetched, (ROWS * 2u + THREADS - 1u) / THREADS>;
var<private> next_eighths: array<vec4<u32>, ROWS * 8u / THREADS>;
// Where those tokens' inputs start.
var<private> sources: array<u32, TILE_TOKENS * 8u / THREADS>;
// Among those of the dispatch.
var<private> own_block: u32;

// If they are UNPACKED, the dispatch has the blocks of rows from `more.z` on.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32,
        @builtin(subgroup_id) subgroup: u32) {
    // Unpacked rows outgrow a GPU's cache, so workgroups that read the same ones run together.
    let own = select(id.xy, id.yx, UNPACKED);
    own_block = own.x;
    run_part(select(0u, args.more.z, UNPACKED) + own.x, own.y, thread, subgroup);
}

fn load_step(weights: u32, first_row: u32, step: u32, thread: u32) {
    let vector = step * 8u + thread % 8u;
    let is_inside = part.cols % 64u == 0u || vector < part.cols / 8u;
    @each TILE_TOKENS*8/THREADS next_inputs[$] = select(vec4(0u), packed[sources[$] + vector], is_inside);
    if UNPACKED {
        @each ROWS*8/THREADS next_eighths[$] = packed[unpacked_at(own_block, step) + thread + $ * THREADS];
    } else {
        @each ROWS*2/THREADS as n {
            let row = min(first_row + (thread + n * THREADS) / 2u % ROWS, part.rows - 1u);
            next_groups[n] = fetch_group(weights + row * part.row_bytes, step * 2u + thread % 2u);
        }
    }
}

fn stage_step(thread: u32) {
    let at = thread / 8u * 72u + thread % 8u * 8u;
    @each TILE_TOKENS*8/THREADS put_inputs(at + $ * (THREADS / 8u * 72u), next_inputs[$]);
    if UNPACKED {
        @each ROWS*8/THREADS put_decoded_rows(at + $ * (THREADS / 8u * 72u), next_eighths[$]);
    } else if THREADS <= 2u * ROWS || thread < 2u * ROWS {
        @each ROWS*2/THREADS as n {
            var halves = halves_of(next_groups[n]);
            @each 4 put_decoded_rows((thread + n * THREADS) / 2u * 72u + thread % 2u * 32u + 8u * $, halves[$]);
        }
    }
}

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
    var sums: array<Sum, DOWN * ACROSS>;
    @each DOWN*ACROSS sums[$] = zeros;
    @each TILE_TOKENS*8/THREADS as n {
        sources[n] = input_row(output_rows[min((thread + n * THREADS) / 8u, tile.count - 1u)]) * (part.cols / 8u);
    }

    // The subgroup's first token and row.
    let band = subgroup / (SUBGROUPS / BANDS) * DOWN * SIDE;
    let rows = subgroup % (SUBGROUPS / BANDS) * ACROSS * SIDE;
    let may_idle = MORE_SUBGROUPS || (BANDS > 1u && part.is_routed);
    load_step(tile.weights, first_row, 0u, thread);
    for (var step = 0u; step < steps(); step++) {
        workgroupBarrier();
        stage_step(thread);
        workgroupBarrier();
        load_step(tile.weights, first_row, min(step + 1u, steps() - 1u), thread);
        var right: array<Right, 64u / SIDE * ACROSS>;
        @each DOWN/STRIP as strip {
            if (strip == 0u && !may_idle) || band + strip * STRIP * SIDE < tile.count {
                @each 64/SIDE as k {
                    if strip == 0u {
                        @each ACROSS as n {
                            let at = (rows + n * SIDE) * PITCH + k * SIDE / CELL;
                            right[k * ACROSS + n] = coopLoad<Right>(&decoded_rows[at], PITCH);
                        }
                    }
                    @each STRIP as m {
                        let t = strip * STRIP + m;
                        let left = coopLoadT<Left>(&inputs[(band + t * SIDE) * PITCH + k * SIDE / CELL], PITCH);
                        @each ACROSS as n {
                            sums[t * ACROSS + n] = coopMultiplyAdd(left, right[k * ACROSS + n], sums[t * ACROSS + n]);
                        }
                    }
                }
            }
        }
    }

    // Results leave through the workgroup's memory, SIDE tokens at a time. A thread has one row of several.
    let index = first_row + thread % ROWS;
    for (var own_band = 0u; own_band < tile.count; own_band += DOWN * SIDE) {
        @each DOWN as t {
            let first = own_band + t * SIDE;
            if first < tile.count {
                var terms: array<Terms, SIDE * ROWS / THREADS>;
                @each SIDE*ROWS/THREADS as n {
                    let token = min(first + thread / ROWS + n * (THREADS / ROWS), tile.count - 1u);
                    terms[n] = terms_of(output_rows[token], min(index, part.rows - 1u));
                }
                workgroupBarrier();
                if band == own_band {
                    @each ACROSS coopStoreT(sums[t * ACROSS + $], &results[rows + $ * SIDE], RESULT_PITCH);
                }
                workgroupBarrier();
                @each SIDE*ROWS/THREADS as n {
                    let line = thread / ROWS + n * (THREADS / ROWS);
                    if first + line < tile.count && index < part.rows {
                        let product = results[line * RESULT_PITCH + thread % ROWS] * factors[first + line];
                        store_with(terms[n], output_rows[first + line], index, product);
                    }
                }
            }
        }
    }
}
