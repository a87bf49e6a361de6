// Attention with cooperative matrices: F16 operands and F32 sums.
//
// A workgroup's rows are TOGETHER query heads of a few tokens of one conversation. It stages a page 64 dimensions at a
// time. Each of four subgroups scores 16 of the page's keys, and sums 16 of those dimensions of the values.
//
// The rows of a cooperative matrix can be scaled only by way of memory. So weights are relative to a score that is near
// the row's highest, and moves only when another is far above it.

const ROWS = 2u * SIDE;
const QUERY_PITCH = HEAD_DIM + 8u;
const SCORE_PITCH = 68u;
// Matrices across a subgroup's 16 columns.
const ACROSS = 16u / SIDE;
// A weight is at most e^(LIFT + LEEWAY), which F16 holds. The lift keeps small weights from becoming subnormal.
const LIFT = 4.0;
const LEEWAY = 6.0;

var<workgroup> queries: array<Cell, ROWS * QUERY_PITCH / CELL>;
var<workgroup> staged: array<Cell, 64u * PITCH>;
var<workgroup> weights: array<Cell, ROWS * PITCH>;
var<workgroup> scores: array<f32, ROWS * SCORE_PITCH>;
// Four threads share a row. Here they leave their highest scores, and at the end their total weights.
var<workgroup> quarters: array<f32, ROWS * 4u>;
var<workgroup> fades: array<f32, ROWS>;
// The last page at which the score of some row moved.
var<workgroup> moved_at: array<atomic<u32>, 4>;

@cells queries
@cells staged
@cells weights

// Stages 64 dimensions of a page as [key][dimension], with zeros past its `count` keys.
fn stage(page: Page, side: u32, chunk: u32, count: u32, thread: u32) {
    var units: array<vec4<u32>, 512u / THREADS>;
    var places: array<u32, 512u / THREADS>;
    @each 512/THREADS as round {
        let i = thread + round * THREADS;
        let key = select(i / 8u, i % 64u, side == KEYS);
        let unit = select(i % 8u, i / 64u, side == KEYS);
        units[round] = select(vec4(0u), load_halves(page, side, key, chunk * 8u + unit), key < count);
        places[round] = key * 72u + unit * 8u;
    }
    workgroupBarrier();
    @each 512/THREADS put_staged(places[$], units[$]);
    workgroupBarrier();
}

// Where one of a subgroup's `2 × ACROSS` matrices lies in `scores`.
fn place_of(matrix: u32, subgroup: u32) -> u32 {
    return matrix / ACROSS * SIDE * SCORE_PITCH + subgroup * 16u + matrix % ACROSS * SIDE;
}

fn row_of_quarters(row: u32) -> vec4<f32> {
    return vec4(quarters[row * 4u], quarters[row * 4u + 1u], quarters[row * 4u + 2u], quarters[row * 4u + 3u]);
}

// The length of the run that a token leads, or 0. Runs start with a span, and at every multiple of RUN.
fn run_of(token: u32) -> u32 {
    return select(0u, min(RUN - token % RUN, rest_of_span(token)), starts_span(token) || token % RUN == 0u);
}

// A workgroup for each TOGETHER query heads of one KV head, each token, and each of `at.x` splits of its pages. Only
// those of the tokens that lead a run have work.
@compute @workgroup_size(THREADS)
fn flash(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32,
         @builtin(subgroup_id) subgroup: u32) {
    let token = args.first + id.y;
    let run = run_of(token);
    let position = seen_by(token) - 1u;
    let len = position + run;
    if halted() || run == 0u || !has_work(id.z, len) {
        return;
    }
    let start = first_page(token) + id.z;
    let first_head = id.x * TOGETHER;
    let rows = run * TOGETHER;
    @each SIDE*2*HEAD_DIM/8/THREADS as round {
        let i = thread + round * THREADS;
        let row = min(i / UNITS, rows - 1u);
        let at =
            PROJECTED + (token + row / TOGETHER) * STRIDE + (first_head + row % TOGETHER) * HEAD_DIM + i % UNITS * 8u;
        if i < ROWS * UNITS {
            put_queries(i / UNITS * QUERY_PITCH + i % UNITS * 8u, halves8(floats4(at), floats4(at + 4u)));
        }
    }
    for (var i = thread; i < SIDE * SIDE; i += THREADS) {
        scores[i] = 0.0;
    }
    atomicStore(&moved_at[0], start);
    workgroupBarrier();
    let zeros = coopLoadT<Sum>(&scores[0], SIDE);
    var sums: array<Sum, HEAD_DIM / 64u * 2u * ACROSS>;
    @each HEAD_DIM/64*32/SIDE sums[$] = zeros;

    let multiplies = subgroup < 4u;
    let row = thread / 4u;
    var top = LOWEST;
    var total = 0.0;
    for (var number = start; number * 64u < len; number += args.at.x) {
        let page = page_of(token, number, first_head / (HEADS / KV_HEADS));
        let count = len - number * 64u;
        var products: array<Sum, 2u * ACROSS>;
        @each 32/SIDE products[$] = zeros;
        for (var chunk = 0u; chunk < HEAD_DIM / 64u; chunk++) {
            stage(page, KEYS, chunk, count, thread);
            @each 32/SIDE as m {
                if multiplies && m / ACROSS * SIDE < rows {
                    @each 64/SIDE as k {
                        let query = m / ACROSS * SIDE * QUERY_PITCH + chunk * 64u + k * SIDE;
                        let left = coopLoadT<Left>(&queries[query / CELL], QUERY_PITCH / CELL);
                        let key = subgroup * 16u + m % ACROSS * SIDE;
                        let right = coopLoad<Right>(&staged[key * PITCH + k * SIDE / CELL], PITCH);
                        products[m] = coopMultiplyAdd(left, right, products[m]);
                    }
                }
            }
        }
        if multiplies {
            @each 32/SIDE coopStoreT(products[$], &scores[place_of($, subgroup)], SCORE_PITCH);
        }
        workgroupBarrier();

        var own: mat4x4<f32>;
        if row < ROWS {
            let first_key = number * 64u + thread % 4u * 16u;
            let last_seen = position + min(row, rows - 1u) / TOGETHER;
            @each 16 as n {
                let score = scores[row * SCORE_PITCH + thread % 4u * 16u + n];
                own[n / 4u][n % 4u] = select(LOWEST, score, is_seen(first_key + n, last_seen));
            }
            let highest = max(max(own[0], own[1]), max(own[2], own[3]));
            quarters[thread] = max(max(highest.x, highest.y), max(highest.z, highest.w));
        }
        workgroupBarrier();
        if row < ROWS {
            let peaks = row_of_quarters(row);
            let highest = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
            var fade = 1.0;
            if highest > top + LEEWAY {
                fade = exp(max(top - highest, -100.0));
                top = highest;
                atomicStore(&moved_at[0], number);
            }
            if thread % 4u == 0u {
                fades[row] = fade;
            }
            @each 4 own[$] = select(weights_of(own[$] - top + LIFT), vec4(0.0), own[$] == vec4(LOWEST));
            total = total * fade + sum4(own[0] + own[1] + own[2] + own[3]);
            @each 2 put_weights(row * 72u + thread % 4u * 16u + 8u * $, halves8(own[2u * $], own[2u * $ + 1u]));
        }

        @each HEAD_DIM/64 as chunk {
            stage(page, VALUES, chunk, count, thread);
            if number != start && atomicLoad(&moved_at[0]) == number {
                if multiplies {
                    @each 32/SIDE as n {
                        coopStoreT(sums[chunk * 2u * ACROSS + n], &scores[place_of(n, subgroup)], SCORE_PITCH);
                    }
                }
                fade_sums(thread);
                if multiplies {
                    @each 32/SIDE as n {
                        sums[chunk * 2u * ACROSS + n] = coopLoadT<Sum>(&scores[place_of(n, subgroup)], SCORE_PITCH);
                    }
                }
            }
            @each 32/SIDE as m {
                if multiplies && m / ACROSS * SIDE < rows {
                    @each 64/SIDE as k {
                        let left = coopLoadT<Left>(&weights[m / ACROSS * SIDE * PITCH + k * SIDE / CELL], PITCH);
                        let dimension = subgroup * 16u + m % ACROSS * SIDE;
                        let right = coopLoadT<Right>(&staged[k * SIDE * PITCH + dimension / CELL], PITCH);
                        sums[chunk * 2u * ACROSS + m] = coopMultiplyAdd(left, right, sums[chunk * 2u * ACROSS + m]);
                    }
                }
            }
        }
    }

    if row < ROWS {
        quarters[thread] = total;
    }
    @each HEAD_DIM/64 as chunk {
        workgroupBarrier();
        if multiplies {
            @each 32/SIDE coopStoreT(sums[chunk * 2u * ACROSS + $], &scores[place_of($, subgroup)], SCORE_PITCH);
        }
        workgroupBarrier();
        for (var i = thread; i < rows * 64u; i += THREADS) {
            let at = partial_of(token + i / 64u / TOGETHER, id.z, first_head + i / 64u % TOGETHER);
            floats[at + chunk * 64u + i % 64u] = scores[i / 64u * SCORE_PITCH + i % 64u];
        }
    }
    if row < rows && thread % 4u == 0u {
        let at = partial_of(token + row / TOGETHER, id.z, first_head + row % TOGETHER) + HEAD_DIM;
        floats[at] = top - LIFT;
        floats[at + 1u] = sum4(row_of_quarters(row));
    }
}

fn fade_sums(thread: u32) {
    workgroupBarrier();
    for (var i = thread; i < ROWS * 64u; i += THREADS) {
        scores[i / 64u * SCORE_PITCH + i % 64u] *= fades[i / 64u];
    }
    workgroupBarrier();
}
