// Weights as F16 numbers.

// A group as it has been read: its codes, or for a format of floats the F16 numbers themselves.
struct Fetched {
    codes: Codes,
    halves: array<vec4<u32>, 4>,
}

// Past the row's end it gives zeros.
fn fetch_group(row: u32, g: u32) -> Fetched {
    var fetched: Fetched;
    if part.cols % 64u != 0u && g >= part.cols / 32u {
        return fetched;
    }
    if HAS_FLOATS && part.is_float {
        let w = group_at(row, g);
        fetched.halves = array(
            halves8(w.low[0], w.low[1]), halves8(w.low[2], w.low[3]),
            halves8(w.high[0], w.high[1]), halves8(w.high[2], w.high[3]));
    } else {
        fetched.codes = codes_at(row, g);
    }
    return fetched;
}

// Four codes, with no conversion of integers: a byte in the low bits of 1024 adds itself to it.
fn four_halves(codes: u32, scale: f16, offset: f16) -> vec2<u32> {
    let pairs = (vec2(codes, codes >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x64806480u);
    let values = fma(bitcast<vec4<f16>>(pairs) - 1152.0h, vec4(scale), vec4(offset));
    return bitcast<vec2<u32>>(values.xzyw);
}

fn eight_halves(codes: vec2<u32>, scale: f32, offset: f32) -> vec4<u32> {
    return vec4(four_halves(codes.x, f16(scale), f16(offset)), four_halves(codes.y, f16(scale), f16(offset)));
}

fn halves_of(fetched: Fetched) -> array<vec4<u32>, 4> {
    if HAS_FLOATS && part.is_float {
        return fetched.halves;
    }
    let w = fetched.codes;
    return array(
        eight_halves(w.low.xy, w.scale.x, w.offset.x), eight_halves(w.low.zw, w.scale.x, w.offset.x),
        eight_halves(w.high.xy, w.scale.y, w.offset.y), eight_halves(w.high.zw, w.scale.y, w.offset.y));
}

// Steps of 64 columns in a row.
fn steps() -> u32 {
    return (part.cols + 63u) / 64u;
}

// Where `unpack` leaves a step of one of its blocks of ROWS rows, as [row][64]: in `packed`, behind the inputs.
fn unpacked_at(block: u32, step: u32) -> u32 {
    return args.count * (part.cols / 8u) + (block * steps() + step) * ROWS * 8u;
}
