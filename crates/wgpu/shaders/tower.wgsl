// The vision tower, but for its matrix products. Those read a chunk's rows at TOWER_INPUTS, and write at TOWER_PRODUCTS.
// `args.count` is the chunk's patches, and `args.place` is where its residual stream starts.

const PATCH_DIM = TOWER_WIDTH / TOWER_HEADS;
const PATCH_QUADS = PATCH_DIM / 4u;
// Attention takes so many keys at a time.
const PATCH_KEYS = 16u;
const NO_SCORE = -3e38;

// Starts the residual stream as the bias at `at.y` plus the table at `at.x`, whose side is `at.z`. At `at.w` each patch
// has the first of its four entries, and the shares of the next row and of the next column. A workgroup for each patch.
@compute @workgroup_size(64)
fn locate(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let place = floats4(args.at.w + 4u * id.x);
    let entries = (u32(place.x) + vec4(0u, 1u, args.at.z, args.at.z + 1u)) * TOWER_WIDTH;
    let shares = vec2(1.0 - place.y, place.y).xxyy * vec2(1.0 - place.z, place.z).xyxy;
    for (var col = thread; col < TOWER_WIDTH; col += 64u) {
        var sum = dense_float(args.at.y, col);
        @each 4 sum += shares[$] * dense_float(args.at.x, entries[$] + col);
        floats[args.place + id.x * TOWER_WIDTH + col] = sum;
    }
}

// Adds the products to the residual stream. A workgroup for each patch.
@compute @workgroup_size(64)
fn accumulate(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    for (var at = id.x * TOWER_WIDTH + thread; at < (id.x + 1u) * TOWER_WIDTH; at += 64u) {
        floats[args.place + at] += floats[TOWER_PRODUCTS + at];
    }
}

// A layer norm, with its weights at `at.x` and its bias at `at.y`. A workgroup for each patch.
@compute @workgroup_size(64)
fn standardize(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = args.place + id.x * TOWER_WIDTH;
    var sum = 0.0;
    for (var col = thread; col < TOWER_WIDTH; col += 64u) {
        sum += floats[row + col];
    }
    let mean = workgroup_sum(thread, 64u, sum) / f32(TOWER_WIDTH);
    var squares = 0.0;
    for (var col = thread; col < TOWER_WIDTH; col += 64u) {
        squares += (floats[row + col] - mean) * (floats[row + col] - mean);
    }
    workgroupBarrier();
    let factor = inverseSqrt(workgroup_sum(thread, 64u, squares) / f32(TOWER_WIDTH) + TOWER_EPSILON);
    for (var col = thread; col < TOWER_WIDTH; col += 64u) {
        floats[TOWER_INPUTS + id.x * TOWER_WIDTH + col] =
            (floats[row + col] - mean) * factor * dense_float(args.at.x, col) + dense_float(args.at.y, col);
    }
}

// Copies rows of `at.z` products to `at.x`, and rotates their first TOWER_WIDTH by the turns at `at.y`. A workgroup for
// each patch.
@compute @workgroup_size(64)
fn rotate(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    const HALF = PATCH_DIM / 2u;
    for (var pair = thread; pair < args.at.z / 2u; pair += 64u) {
        let at = id.x * args.at.z + pair / HALF * PATCH_DIM + pair % HALF;
        let turn = args.at.y + id.x * PATCH_DIM + pair % HALF * 2u;
        let by = select(vec2(1.0, 0.0), vec2(floats[turn], floats[turn + 1u]), pair < TOWER_WIDTH / 2u);
        let x = vec2(floats[TOWER_PRODUCTS + at], floats[TOWER_PRODUCTS + at + HALF]);
        floats[args.at.x + at] = x.x * by.x - x.y * by.y;
        floats[args.at.x + at + HALF] = x.x * by.y + x.y * by.x;
    }
}

// Abramowitz and Stegun's 7.1.26, which is within 2e-7.
fn below_normal(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.23164189 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(max(-0.5 * x * x, -80.0));
    return select(1.0 - tail, tail, x < 0.0);
}

// Makes inputs of rows of `at.x` products, with zeros up to `at.y`. It has the exact form if `at.z` is not 0. A
// workgroup for each row.
@compute @workgroup_size(64)
fn gelu(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    for (var col = thread; col < args.at.y; col += 64u) {
        let x = select(0.0, floats[TOWER_PRODUCTS + id.x * args.at.x + col], col < args.at.x);
        var share = sigmoid(1.59576912 * x * (1.0 + 0.044715 * x * x));
        if args.at.z != 0u {
            share = below_normal(x);
        }
        floats[TOWER_INPUTS + id.x * args.at.y + col] = x * share;
    }
}

// `[keys, values][key][quad]`, and `[four keys][query]`.
var<workgroup> patches: array<vec4<f32>, 2u * PATCH_KEYS * PATCH_QUADS>;
var<workgroup> patch_scores: array<vec4<f32>, PATCH_KEYS / 4u * 64u>;

// Replaces the queries, which are the inputs, by their attention to the `at.y` patches whose keys and values are at
// `at.x`. A workgroup has 64 queries of one head. Each has two threads, which score half of the keys each, and then
// sum half of the dimensions.
@compute @workgroup_size(128)
fn survey(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let side = thread / 64u;
    let row = id.x * 64u + thread % 64u;
    let own = TOWER_INPUTS + min(row, args.count - 1u) * TOWER_WIDTH + id.y * PATCH_DIM;
    var query: array<vec4<f32>, PATCH_QUADS>;
    var sums: array<vec4<f32>, PATCH_QUADS / 2u>;
    @each TOWER_WIDTH/TOWER_HEADS/4 query[$] = floats4(own + 4u * $) * TOWER_SCORE_SCALE;
    var top = NO_SCORE;
    var total = vec4(0.0);
    for (var first = 0u; first < args.at.y; first += PATCH_KEYS) {
        workgroupBarrier();
        for (var i = thread; i < 2u * PATCH_KEYS * PATCH_QUADS; i += 128u) {
            let key = min(first + i / PATCH_QUADS % PATCH_KEYS, args.at.y - 1u);
            let start = (2u * key + i / (PATCH_KEYS * PATCH_QUADS)) * TOWER_WIDTH + id.y * PATCH_DIM;
            patches[i] = floats4(args.at.x + start + i % PATCH_QUADS * 4u);
        }
        workgroupBarrier();
        for (var four = 2u * side; four < 2u * side + 2u; four++) {
            var dots = mat4x4<f32>();
            @each TOWER_WIDTH/TOWER_HEADS/4 as quad {
                @each 4 dots[$] = fma(query[quad], patches[(4u * four + $) * PATCH_QUADS + quad], dots[$]);
            }
            // A picture has whole fours of patches.
            let scores = select(vec4(NO_SCORE), vec4(1.0) * dots, first + 4u * four < args.at.y);
            patch_scores[four * 64u + thread % 64u] = scores;
        }
        workgroupBarrier();
        var highest = vec4(top);
        @each 4 highest = max(highest, patch_scores[$ * 64u + thread % 64u]);
        let higher = max(max(highest.x, highest.y), max(highest.z, highest.w));
        let kept = exp(max(top - higher, -80.0));
        top = higher;
        total *= kept;
        @each TOWER_WIDTH/TOWER_HEADS/8 sums[$] *= kept;
        for (var four = 0u; four < min(4u, (args.at.y - first) / 4u); four++) {
            let weights = exp(patch_scores[four * 64u + thread % 64u] - top);
            let at = (PATCH_KEYS + 4u * four) * PATCH_QUADS + side * PATCH_QUADS / 2u;
            total += weights;
            @each 4 as key {
                @each TOWER_WIDTH/TOWER_HEADS/8 sums[$] += weights[key] * patches[at + key * PATCH_QUADS + $];
            }
        }
    }
    if row < args.count {
        @each TOWER_WIDTH/TOWER_HEADS/8 float_quads[own / 4u + side * PATCH_QUADS / 2u + $] = sums[$] / sum4(total);
    }
}
