// What the kernels of matrix products share. One dispatch multiplies several matrices, its parts, which may differ
// in format. The host writes `run_part`, and `group_at` and `codes_at` for the formats that occur.

struct Part {
    is_float: bool,
    is_routed: bool,
    kind: u32,
    rows: u32,
    cols: u32,
    row_bytes: u32,
    // 0, or for a matrix of the routed experts 1 (gate), 2 (up) or 3 (down).
    routed: u32,
    // Offsets into `floats`.
    input: u32,
    output: u32,
    output_stride: u32,
    book: u32,
    book_words: u32,
    // The byte address of a dense matrix, or of an expert's within its slot.
    weights: u32,
    // Those of its scale and its biases among the dense weights, or ABSENT. Experts' are [expert] and [expert][row].
    scale: u32,
    bias: u32,
}

var<private> part: Part;

// The bits of 2^-100, which keeps the scale of inputs that are all zero above zero.
const LEAST_TOP = 27u << 23u;

// The byte address of an expert's matrix, or ABSENT.
fn expert_weights(expert: u32) -> u32 {
    return slot_of(expert, part.routed - 1u);
}

// A routed product has an output row for each pair of a token and one of its experts.
fn input_row(output_row: u32) -> u32 {
    return select(output_row, output_row / TOP_K, part.is_routed && part.routed != 3u);
}

// The activations, of which the host names one.
fn swiglu(gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    return up * (gate * sigmoid4(gate));
}

// What is not a number stays so.
fn clamped_swiglu(gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    let g = select(gate, vec4(LIMIT), gate > vec4(LIMIT));
    return g * sigmoid4(SLOPE * g) * (select(up, sign(up) * LIMIT, abs(up) > vec4(LIMIT)) + 1.0);
}

fn no_activation(gate: vec4<f32>, up: vec4<f32>) -> vec4<f32> {
    return up;
}

// Four inputs, before any norm.
fn input4(row: u32, col: u32) -> vec4<f32> {
    if INPUT_GATED {
        let at = part.input + row * 2u * part.cols + col;
        return ACTIVATION(floats4(at), floats4(at + part.cols));
    }
    if INPUT_STREAMS {
        return normed4(part.input, row, col);
    }
    if INPUT_LOWERED {
        let low = lowered4(row, col);
        return low * sigmoid4(low);
    }
    if NORMED_HEAD != 0u {
        let at = HEAD_SQUARES + (row * part.cols + col) / max(NORMED_HEAD, 1u) * (NORMED_HEAD / 32u);
        var squares = 0.0;
        @each NORMED_HEAD/32 squares += floats[at + $];
        return floats4(part.input + row * part.cols + col) * rms_factor(squares, NORMED_HEAD);
    }
    if INPUT_PICKED {
        return floats4(part.input + ints[OUTPUTS + row] * part.cols + col);
    }
    return floats4(part.input + row * part.cols + col);
}

fn norm_weights(col: u32) -> vec4<f32> {
    if INPUT_NORMED {
        return dense_floats4(args.more.w, col);
    }
    return vec4(1.0);
}

// What a result is multiplied by, what is then added to it, and a lone residual stream that takes the sum.
struct Terms {
    scale: f32,
    bias: f32,
    residual: f32,
}

fn terms_of(row: u32, index: u32) -> Terms {
    var terms = Terms(OUTPUT_SCALE, 0.0, 0.0);
    var expert = 0u;
    if (HAS_SCALES || HAS_BIASES) && part.is_routed {
        expert = ints[CHOSEN + row];
    }
    if HAS_SCALES && part.scale != ABSENT {
        terms.scale *= dense_float(part.scale, expert);
    }
    if HAS_BIASES && part.bias != ABSENT {
        terms.bias = dense_float(part.bias, expert * part.rows + index) * OUTPUT_SCALE;
    }
    if OUTPUT_ADDED && STREAMS == 1u {
        terms.residual = floats[part.output + row * part.output_stride + index];
    }
    return terms;
}

fn store_with(terms: Terms, row: u32, index: u32, product: f32) {
    let value = select(product * terms.scale, product * terms.scale + terms.bias, HAS_BIASES);
    if OUTPUT_ADDED && STREAMS > 1u {
        inject(row, part.output - RESIDUAL + index, value, 0.0);
    } else {
        floats[part.output + row * part.output_stride + index] = select(value, terms.residual + value, OUTPUT_ADDED);
    }
}

fn store(row: u32, index: u32, product: f32) {
    store_with(terms_of(row, index), row, index, product);
}

fn floats16(a: vec4<u32>, b: vec4<u32>, c: vec4<u32>, d: vec4<u32>) -> mat4x4<f32> {
    return mat4x4(bitcast<vec4<f32>>(a), bitcast<vec4<f32>>(b), bitcast<vec4<f32>>(c), bitcast<vec4<f32>>(d));
}

fn byte_dot(a: vec4<u32>, b: vec4<u32>) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn dot16(a: mat4x4<f32>, b: mat4x4<f32>) -> f32 {
    return sum4(fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], a[0] * b[0]))));
}

fn sum16(a: mat4x4<f32>) -> f32 {
    return sum4((a[0] + a[1]) + (a[2] + a[3]));
}

fn decoded(codes: mat4x4<f32>, scale: f32, offset: f32) -> mat4x4<f32> {
    return mat4x4(
        codes[0] * scale + offset, codes[1] * scale + offset, codes[2] * scale + offset, codes[3] * scale + offset);
}
