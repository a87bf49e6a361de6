// Attention with cooperative matrices: F16 operands and F32 sums.
//
// A workgroup's rows are TOGETHER query heads of up to RUN tokens of one conversation. It stages a page CHUNK
// dimensions at a time, and meanwhile loads the next. Its subgroups form BANDS bands of rows, which keep their queries
// in registers. Those of a band share out the page's keys, and then each 64 dimensions of the values.
//
// The rows of a cooperative matrix can be scaled only by way of memory. So weights are relative to a score that is near
// the row's highest, and moves only when another is far above it.

const ROWS = BANDS * DOWN * SIDE;
const RUN = select(ROWS / TOGETHER, 1u, SEES_CHOSEN);
const LINE_HALVES = CHUNK + 8u;
const SCORE_PITCH = 68u;
// A subgroup's matrices in 64 columns.
const OWN = DOWN * ACROSS;
// Threads that share a row's scores, and the keys of each.
const SHARERS = 64u / SHARE;
// A weight is at most e^(LIFT + LEEWAY), which F16 holds. The lift keeps small weights from becoming subnormal.
const LIFT = 4.0;
const LEEWAY = 6.0;

var<workgroup> staged: array<Cell, 64u * LINE_HALVES / CELL>;
var<workgroup> weights: array<Cell, ROWS * PITCH>;
var<workgroup> scores: array<f32, ROWS * SCORE_PITCH>;
// Here a row's threads leave their highest scores, and at the end their total weights.
var<workgroup> shares: array<f32, ROWS * SHARERS>;
// The last page at which the score of some row moved.
var<workgroup> moved_at: array<atomic<u32>, 4>;

@cells staged
@cells weights

var<private> units: array<vec4<u32>, 8u * CHUNK / THREADS>;

// A key and a unit of a chunk. Neighbouring threads take those that are neighbours in a page.
fn key_and_unit(side: u32, i: u32) -> vec2<u32> {
    return select(vec2(i / (CHUNK / 8u), i % (CHUNK / 8u)), vec2(i % 64u, i / 64u), side == KEYS);
}

fn load_chunk(page: Page, side: u32, chunk: u32, thread: u32) {
    @each 8*CHUNK/THREADS as round {
        let own = key_and_unit(side, thread + round * THREADS);
        units[round] = load_halves(page, side, own.x, chunk * (CHUNK / 8u) + own.y);
    }
}

// As [key][dimension]. Values past `count` keys become zeros; the scores of such keys are never used.
fn stage_chunk(side: u32, count: u32, thread: u32) {
    @each 8*CHUNK/THREADS as round {
        let own = key_and_unit(side, thread + round * THREADS);
        put_staged(own.x * LINE_HALVES + own.y * 8u, select(vec4(0u), units[round], side == KEYS || own.x < count));
    }
}

// The first token of a workgroup's run, and its length, which may be 0. Among the tokens up to `at.z`, runs start at
// every RUN-th, with the longest past first, and then with each span.
fn run_of(number: u32) -> vec2<u32> {
    let regular = (args.at.z - args.first + RUN - 1u) / RUN;
    var token = args.first + (regular - 1u - min(number, regular - 1u)) * RUN;
    for (var passed = regular; passed <= number; passed++) {
        token += rest_of_span(token);
    }
    let past = (token - args.first) % RUN;
    let len = min(min(RUN - past, args.at.z - token), rest_of_span(token));
    return vec2(token, select(len, 0u, number >= regular && past == 0u));
}

// A workgroup for each TOGETHER query heads of one KV head, each run, and each of `at.x` splits of its pages.
@compute @workgroup_size(THREADS)
fn flash(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32,
         @builtin(subgroup_id) subgroup: u32) {
    let run = run_of(id.y);
    let token = run.x;
    let position = seen_by(token) - 1u;
    let len = position + run.y;
    if halted() || run.y == 0u || !has_work(id.z, len) {
        return;
    }
    let start = first_page(token) + id.z;
    let first_head = id.x * TOGETHER;
    let kv_head = first_head / (HEADS / KV_HEADS);
    let rows = run.y * TOGETHER;
    var page = page_of(token, start, kv_head);
    load_chunk(page, KEYS, 0u, thread);

    // The subgroup's first row and column.
    let band = subgroup / (SUBGROUPS / BANDS) * DOWN * SIDE;
    let columns = subgroup % (SUBGROUPS / BANDS) * ACROSS * SIDE;
    let multiplies = !(MORE_SUBGROUPS || IS_BRIEF) || band < rows;
    var places: array<u32, OWN>;
    @each DOWN*ACROSS places[$] = (band + $ % DOWN * SIDE) * SCORE_PITCH + columns + $ / DOWN * SIDE;
    for (var i = thread; i < SIDE * SIDE; i += THREADS) {
        scores[i] = 0.0;
    }
    atomicStore(&moved_at[0], start);
    var given: array<vec4<u32>, HEAD_DIM / CHUNK * ((ROWS * CHUNK / 8u + THREADS - 1u) / THREADS)>;
    @each BANDS*DOWN*SIDE*CHUNK/8/THREADS as round {
        let i = thread + round * THREADS;
        let row = min(i / (CHUNK / 8u), rows - 1u);
        let head = PROJECTED + (token + row / TOGETHER) * STRIDE + (first_head + row % TOGETHER) * HEAD_DIM;
        @each HEAD_DIM/CHUNK as chunk {
            let at = head + chunk * CHUNK + i % (CHUNK / 8u) * 8u;
            given[round * (HEAD_DIM / CHUNK) + chunk] = halves8(floats4(at), floats4(at + 4u));
        }
    }
    var queries: array<Left, HEAD_DIM / SIDE * DOWN>;
    @each HEAD_DIM/CHUNK as chunk {
        @each BANDS*DOWN*SIDE*CHUNK/8/THREADS as round {
            let i = thread + round * THREADS;
            let at = i / (CHUNK / 8u) * LINE_HALVES + i % (CHUNK / 8u) * 8u;
            put_staged(at, given[round * (HEAD_DIM / CHUNK) + chunk]);
        }
        workgroupBarrier();
        if multiplies {
            @each CHUNK/SIDE*DOWN as i {
                let at = (band + i % DOWN * SIDE) * LINE_HALVES + i / DOWN * SIDE;
                queries[chunk * (CHUNK / SIDE * DOWN) + i] = coopLoadT<Left>(&staged[at / CELL], LINE_HALVES / CELL);
            }
        }
        workgroupBarrier();
    }
    let zeros = coopLoadT<Sum>(&scores[0], SIDE);
    var sums: array<Sum, HEAD_DIM / 64u * OWN>;
    @each HEAD_DIM/64*DOWN*ACROSS sums[$] = zeros;

    let row = thread % ROWS;
    let first_key = thread / ROWS * SHARE;
    let weighs = THREADS == ROWS * SHARERS || first_key < 64u;
    let last_seen = position + min(row, rows - 1u) / TOGETHER;
    var top = LOWEST;
    var total = 0.0;
    for (var number = start; number * 64u < len; number += args.at.x) {
        let next = page_of(token, min(number + args.at.x, (len - 1u) / 64u), kv_head);
        let count = len - number * 64u;
        var products: array<Sum, OWN>;
        @each DOWN*ACROSS products[$] = zeros;
        @each HEAD_DIM/CHUNK as chunk {
            workgroupBarrier();
            stage_chunk(KEYS, count, thread);
            workgroupBarrier();
            load_chunk(page, (chunk + 1u) / (HEAD_DIM / CHUNK), (chunk + 1u) % (HEAD_DIM / CHUNK), thread);
            if multiplies {
                @each CHUNK/SIDE as k {
                    @each ACROSS as n {
                        let at = (columns + n * SIDE) * LINE_HALVES + k * SIDE;
                        let right = coopLoad<Right>(&staged[at / CELL], LINE_HALVES / CELL);
                        @each DOWN as m {
                            let left = queries[(chunk * (CHUNK / SIDE) + k) * DOWN + m];
                            products[n * DOWN + m] = coopMultiplyAdd(left, right, products[n * DOWN + m]);
                        }
                    }
                }
            }
        }
        if multiplies {
            @each DOWN*ACROSS coopStoreT(products[$], &scores[places[$]], SCORE_PITCH);
        }
        workgroupBarrier();
        stage_chunk(VALUES, count, thread);
        load_after_values(page, next, 0u, thread);

        var own: array<vec4<f32>, SHARE / 4u>;
        var highest = LOWEST;
        if weighs {
            @each SHARE own[$ / 4u][$ % 4u] = scores[row * SCORE_PITCH + first_key + $];
            if WINDOW != 0u || number * 64u + 63u > position {
                @each SHARE if !is_seen(number * 64u + first_key + $, last_seen) { own[$ / 4u][$ % 4u] = LOWEST; }
            }
            var peaks = own[0];
            @each SHARE/4 peaks = max(peaks, own[$]);
            shares[thread] = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
        }
        workgroupBarrier();
        @each 64/SHARE highest = max(highest, shares[row + $ * ROWS]);
        var fade = 1.0;
        if highest > top + LEEWAY {
            fade = exp(max(top - highest, -100.0));
            top = highest;
            // The rows of a band that does not multiply have no scores.
            if row < rows {
                atomicStore(&moved_at[0], number);
            }
        }
        if weighs {
            var added = vec4(0.0);
            @each SHARE/4 own[$] = weights_of(own[$] + select(LIFT - top, 0.0, top == LOWEST));
            @each SHARE/4 added += own[$];
            total = total * fade + sum4(added);
            @each SHARE/8 put_weights(row * 72u + first_key + 8u * $, halves8(own[2u * $], own[2u * $ + 1u]));
        }
        workgroupBarrier();

        if number != start && atomicLoad(&moved_at[0]) == number {
            @each HEAD_DIM/64 as slab {
                if multiplies {
                    @each DOWN*ACROSS coopStoreT(sums[slab * OWN + $], &scores[places[$]], SCORE_PITCH);
                }
                workgroupBarrier();
                for (var i = first_key; weighs && i < first_key + SHARE; i++) {
                    scores[row * SCORE_PITCH + i] *= fade;
                }
                workgroupBarrier();
                if multiplies {
                    @each DOWN*ACROSS sums[slab * OWN + $] = coopLoadT<Sum>(&scores[places[$]], SCORE_PITCH);
                }
                workgroupBarrier();
            }
        }
        @each HEAD_DIM/CHUNK as chunk {
            if chunk > 0u {
                workgroupBarrier();
                stage_chunk(VALUES, count, thread);
                workgroupBarrier();
                load_after_values(page, next, chunk, thread);
            }
            if multiplies {
                @each 64/SIDE as k {
                    var left: array<Left, DOWN>;
                    @each DOWN left[$] = coopLoadT<Left>(&weights[(band + $ * SIDE) * PITCH + k * SIDE / CELL], PITCH);
                    @each CHUNK/64*ACROSS as n {
                        let at = k * SIDE * LINE_HALVES + n / ACROSS * 64u + columns + n % ACROSS * SIDE;
                        let right = coopLoadT<Right>(&staged[at / CELL], LINE_HALVES / CELL);
                        let first = chunk * (CHUNK / 64u) * OWN + n * DOWN;
                        @each DOWN sums[first + $] = coopMultiplyAdd(left[$], right, sums[first + $]);
                    }
                }
            }
        }
        page = next;
    }

    if weighs {
        shares[thread] = total;
    }
    @each HEAD_DIM/64 as slab {
        workgroupBarrier();
        if multiplies {
            @each DOWN*ACROSS coopStoreT(sums[slab * OWN + $], &scores[places[$]], SCORE_PITCH);
        }
        workgroupBarrier();
        for (var i = thread; i < rows * 64u; i += THREADS) {
            let at = partial_of(token + i / 64u / TOGETHER, id.z, first_head + i / 64u % TOGETHER);
            floats[at + slab * 64u + i % 64u] = scores[i / 64u * SCORE_PITCH + i % 64u];
        }
    }
    if thread < rows {
        let at = partial_of(token + row / TOGETHER, id.z, first_head + row % TOGETHER) + HEAD_DIM;
        total = 0.0;
        @each 64/SHARE total += shares[row + $ * ROWS];
        floats[at] = top - LIFT;
        floats[at + 1u] = total;
    }
}

// Loads what follows a chunk of the values.
fn load_after_values(page: Page, next: Page, chunk: u32, thread: u32) {
    if chunk + 1u < HEAD_DIM / CHUNK {
        load_chunk(page, VALUES, chunk + 1u, thread);
    } else {
        load_chunk(next, KEYS, 0u, thread);
    }
}
