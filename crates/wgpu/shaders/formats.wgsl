// Every block format, decoded once. A function named after a format takes the byte address of a block and the number
// of a group of 32 weights in it.

// 32 weights, each `scale × signed byte + offset`. Either half has its own scale and offset.
struct Codes {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: vec2<f32>,
    offset: vec2<f32>,
}

// The same with floats for bytes.
struct Group {
    low: mat4x4<f32>,
    high: mat4x4<f32>,
    scale: vec2<f32>,
    offset: vec2<f32>,
}

fn widen_half(q: vec4<u32>) -> mat4x4<f32> {
    return mat4x4(
        vec4<f32>(unpack4xI8(q.x)), vec4<f32>(unpack4xI8(q.y)), vec4<f32>(unpack4xI8(q.z)), vec4<f32>(unpack4xI8(q.w)));
}

fn widen(codes: Codes) -> Group {
    return Group(widen_half(codes.low), widen_half(codes.high), codes.scale, codes.offset);
}

// The code book of the format in use.
var<workgroup> book: array<u32, BOOK_WORDS>;

// A barrier must follow.
fn load_book(thread: u32) {
    if part.book_words != 0u {
        @each BOOK_WORDS/THREADS book[thread + $ * THREADS] = tables[part.book + thread + $ * THREADS];
    }
}

fn word(index: u32) -> u32 {
    if part.is_routed {
        return experts[index];
    }
    return dense[index];
}

fn aligned_quad(at: u32) -> vec4<u32> {
    if part.is_routed {
        return expert_quads[at / 16u];
    }
    return dense_quads[at / 16u];
}

fn u8_at(at: u32) -> u32 {
    return (word(at / 4u) >> (at % 4u * 8u)) & 0xffu;
}

// `at` is even.
fn u16_at(at: u32) -> u32 {
    return (word(at / 4u) >> (at % 4u * 8u)) & 0xffffu;
}

fn f16_at(at: u32) -> f32 {
    return unpack2x16float(u16_at(at)).x;
}

// The shift is in two steps since one of 32 bits would wrap to none.
fn u32_at(at: u32) -> u32 {
    let shift = at % 4u * 8u;
    return (word(at / 4u) >> shift) | ((word(at / 4u + 1u) << 1u) << (31u - shift));
}

fn quad_at(at: u32) -> vec4<u32> {
    let i = at / 4u;
    let shift = at % 4u * 8u;
    let first = vec4(word(i), word(i + 1u), word(i + 2u), word(i + 3u));
    return (first >> vec4(shift)) | ((vec4(first.yzw, word(i + 4u)) << vec4(1u)) << vec4(31u - shift));
}

// The four words from the one that has byte `at` on, out of the aligned quad that has it and the next. Threads whose
// blocks are far apart load whole quads several times faster than their words.
fn words_from(at: u32, own: vec4<u32>, next: vec4<u32>) -> vec4<u32> {
    let is_late = (at & 8u) != 0u;
    let even = select(own, vec4(own.zw, next.xy), is_late);
    return select(even, vec4(even.yzw, select(next.x, next.z, is_late)), (at & 4u) != 0u);
}

// The 16 bytes after the two at `at`, which lie in the first of these five words.
fn after_two(at: u32, words: vec4<u32>, fifth: u32) -> vec4<u32> {
    let later = vec4(words.yzw, fifth);
    return select((words >> vec4(16u)) | (later << vec4(16u)), later, (at & 2u) != 0u);
}

// Four fields of `width` bits, `step` bits apart.
fn fields(value: u32, step: u32, width: u32) -> vec4<u32> {
    return (vec4(value) >> (vec4(0u, 1u, 2u, 3u) * step)) & vec4((1u << width) - 1u);
}

// `width` bits of each of 16 bytes.
fn plane(bytes: vec4<u32>, shift: u32, width: u32) -> vec4<u32> {
    return (bytes >> vec4(shift)) & vec4(((1u << width) - 1u) * 0x01010101u);
}

// 16 bits, each in a byte of its own.
fn spread(bits: u32) -> vec4<u32> {
    return (fields(bits, 4u, 4u) * 0x00204081u) & vec4(0x01010101u);
}

fn scaled(low: vec4<u32>, high: vec4<u32>, scale: vec2<f32>) -> Codes {
    return Codes(low, high, scale, vec2(0.0));
}

fn centred(low: vec4<u32>, high: vec4<u32>, middle: f32, scale: vec2<f32>) -> Codes {
    return Codes(low, high, scale, -middle * scale);
}

// Plain floats.

fn unscaled(low: mat4x4<f32>, high: mat4x4<f32>) -> Group {
    return Group(low, high, vec2(1.0), vec2(0.0));
}

fn singles(b: u32) -> mat4x4<f32> {
    return floats16(aligned_quad(b), aligned_quad(b + 16u), aligned_quad(b + 32u), aligned_quad(b + 48u));
}

fn half_four(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn halves(b: u32) -> mat4x4<f32> {
    let p = aligned_quad(b);
    let q = aligned_quad(b + 16u);
    return mat4x4(half_four(p.xy), half_four(p.zw), half_four(q.xy), half_four(q.zw));
}

fn brain_four(words: vec2<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

fn brains(b: u32) -> mat4x4<f32> {
    let p = aligned_quad(b);
    let q = aligned_quad(b + 16u);
    return mat4x4(brain_four(p.xy), brain_four(p.zw), brain_four(q.xy), brain_four(q.zw));
}

// Four E4M3 numbers. The largest magnitude is a NaN, and those below 8 count 512ths.
fn e4m3_four(bytes: u32) -> vec4<f32> {
    let size = fields(bytes, 8u, 7u);
    let normal = select((size << vec4(20u)) + (120u << 23u), (size << vec4(24u)) | vec4(0xffffffu), size == vec4(127u));
    let magnitude = select(normal, bitcast<vec4<u32>>(vec4<f32>(size) / 512.0), size < vec4(8u));
    return bitcast<vec4<f32>>(magnitude | (fields(bytes >> 7u, 8u, 1u) << vec4(31u)));
}

fn e4m3s(b: u32) -> mat4x4<f32> {
    let p = aligned_quad(b);
    return mat4x4(e4m3_four(p.x), e4m3_four(p.y), e4m3_four(p.z), e4m3_four(p.w));
}

// Eight weights of a row of F32, F16 or BF16 numbers.
fn eight_at(row: u32, number: u32) -> mat2x4<f32> {
    if part.kind == F32_KIND {
        let at = row + 32u * number;
        return mat2x4(bitcast<vec4<f32>>(aligned_quad(at)), bitcast<vec4<f32>>(aligned_quad(at + 16u)));
    }
    let p = aligned_quad(row + 16u * number);
    if part.kind == F16_KIND {
        return mat2x4(half_four(p.xy), half_four(p.zw));
    }
    return mat2x4(brain_four(p.xy), brain_four(p.zw));
}

fn F32(b: u32, g: u32) -> Group {
    return unscaled(singles(b), singles(b + 64u));
}

fn F16(b: u32, g: u32) -> Group {
    return unscaled(halves(b), halves(b + 32u));
}

fn BF16(b: u32, g: u32) -> Group {
    return unscaled(brains(b), brains(b + 32u));
}

fn F8_E4M3(b: u32, g: u32) -> Group {
    return unscaled(e4m3s(b), e4m3s(b + 16u));
}

// Blocks of 32. The low nibbles of 16 bytes come first, then the high ones.

fn Q4_0(b: u32, g: u32) -> Codes {
    let q = quad_at(b + 2u);
    return centred(plane(q, 0u, 4u), plane(q, 4u, 4u), 8.0, vec2(f16_at(b)));
}

fn Q4_1(b: u32, g: u32) -> Codes {
    let q = quad_at(b + 4u);
    let d = unpack2x16float(word(b / 4u));
    return Codes(plane(q, 0u, 4u), plane(q, 4u, 4u), d.xx, d.yy);
}

fn five_bits(nibbles: vec4<u32>, fifths: u32, side: u32) -> vec4<u32> {
    return plane(nibbles, 4u * side, 4u) | (spread(fifths >> (16u * side)) << vec4(4u));
}

fn Q5_0(b: u32, g: u32) -> Codes {
    let h = u32_at(b + 2u);
    let q = quad_at(b + 6u);
    return centred(five_bits(q, h, 0u), five_bits(q, h, 1u), 16.0, vec2(f16_at(b)));
}

fn Q5_1(b: u32, g: u32) -> Codes {
    let h = word(b / 4u + 1u);
    let q = quad_at(b + 8u);
    let d = unpack2x16float(word(b / 4u));
    return Codes(five_bits(q, h, 0u), five_bits(q, h, 1u), d.xx, d.yy);
}

fn Q8_0(b: u32, g: u32) -> Codes {
    let quads = array(aligned_quad(b), aligned_quad(b + 16u), aligned_quad(b + 32u));
    let low = words_from(b, quads[0], quads[1]);
    let high = words_from(b, quads[1], quads[2]);
    let scale = unpack2x16float(low.x >> (b % 4u * 8u)).x;
    return scaled(after_two(b, low, high.x), after_two(b, high, words_from(b, quads[2], quads[2]).x), vec2(scale));
}

fn look_up(index: vec4<u32>) -> vec4<u32> {
    return vec4(book[index.x], book[index.y], book[index.z], book[index.w]);
}

// For each byte the book has the level of its low nibble, and 16 bits higher that of its high one.
fn levels(q: vec4<u32>, scale: f32) -> Codes {
    let byte = vec4(0xffu);
    let early = look_up(q & byte) | (look_up((q >> vec4(8u)) & byte) << vec4(8u));
    let late = look_up((q >> vec4(16u)) & byte) | (look_up(q >> vec4(24u)) << vec4(8u));
    let low = (early & vec4(0xffffu)) | (late << vec4(16u));
    return scaled(low, (early >> vec4(16u)) | (late & vec4(0xffff0000u)), vec2(scale));
}

fn IQ4_NL(b: u32, g: u32) -> Codes {
    return levels(quad_at(b + 2u), f16_at(b));
}

// Twice the E2M1 numbers in 16 bytes: 0, 1, 2, 3, 4, 6, 8 and 12, and their negatives. A word's eight nibbles are worked
// on at once.
fn doubled_e2m1(q: vec4<u32>, scale: f32) -> Codes {
    let large = (q >> vec4(2u)) & vec4(0x11111111u);
    let sizes = (q & vec4(0x77777777u)) + (q & (large * 3u)) + (q & (q >> vec4(1u)) & large) * 2u;
    let minus = ((q >> vec4(3u)) & vec4(0x11111111u)) * 15u;
    return scaled(with_signs(sizes, minus), with_signs(sizes >> vec4(4u), minus >> vec4(4u)), vec2(scale));
}

// The low nibbles of `sizes` as bytes, negated where those of `minus` are full.
fn with_signs(sizes: vec4<u32>, minus: vec4<u32>) -> vec4<u32> {
    let low = vec4(0x0f0f0f0fu);
    return (0x80808080u + (sizes & ~minus & low) - (sizes & minus & low)) ^ vec4(0x80808080u);
}

// The scale is 2^(e − 128), as the levels are doubled.
fn MXFP4(b: u32, g: u32) -> Codes {
    let next = aligned_quad(b + 16u);
    let words = words_from(b, aligned_quad(b), next);
    let shift = b % 4u * 8u;
    let e = (words.x >> shift) & 0xffu;
    let later = vec4(words.yzw, words_from(b, next, next).x);
    let q = ((words >> vec4(8u)) >> vec4(shift)) + later * (0x1000000u >> shift);
    return doubled_e2m1(q, bitcast<f32>(select((e - 1u) << 23u, 0x00200000u << (e & 1u), e < 2u)));
}

// Blocks of 64.

// 16 fields of 2 bits, each in a byte of its own.
fn spread_pairs(bits: u32) -> vec4<u32> {
    let bytes = unpack4xU8(bits);
    return (((bytes | (bytes << vec4(12u))) & vec4(0x000f000fu)) * 0x41u) & vec4(0x03030303u);
}

fn Q2_0(b: u32, g: u32) -> Codes {
    let at = b + 8u * g;
    let q = after_two(at, vec4(word(at / 4u), word(at / 4u + 1u), word(at / 4u + 2u), 0u), 0u);
    return centred(spread_pairs(q.x), spread_pairs(q.y), 1.0, vec2(f16_at(b)));
}

// Each half has the nibbles of two words, the low ones first. A scale has no sign, and its NaN is 0.
fn NVFP4(b: u32, g: u32) -> Codes {
    let q = doubled_e2m1(quad_at(b + 4u + 16u * g), 1.0);
    let s = u16_at(b + 2u * g) & 0x7f7fu;
    let scale = select(e4m3_four(s).xy * 0.5, vec2(0.0), fields(s, 8u, 7u).xy == vec2(127u));
    return scaled(vec4(q.low.xy, q.high.xy), vec4(q.low.zw, q.high.zw), scale);
}

// Blocks of 256, whose groups have small integer scales.

fn Q2_K(b: u32, g: u32) -> Codes {
    let d = unpack2x16float(word(b / 4u + 20u));
    let s = vec4<f32>(fields(u16_at(b + 2u * g), 4u, 4u));
    let at = b + 16u + g / 4u * 32u;
    let shift = g % 4u * 2u;
    return Codes(plane(quad_at(at), shift, 2u), plane(quad_at(at + 16u), shift, 2u), d.x * s.xz, -d.y * s.yw);
}

fn q3_k_half(b: u32, g: u32) -> vec4<u32> {
    return plane(quad_at(b + 32u + g / 4u * 32u), g % 4u * 2u, 2u) | (plane(quad_at(b), g, 1u) << vec4(2u));
}

fn Q3_K(b: u32, g: u32) -> Codes {
    let low = fields(u16_at(b + 96u + g % 4u * 2u) >> (g / 4u * 4u), 8u, 4u).xy;
    let top = fields(u16_at(b + 104u + g % 2u * 2u) >> (g / 2u * 2u), 8u, 2u).xy;
    let scale = f16_at(b + 108u) * (vec2<f32>(low | (top << vec2(4u))) - 32.0);
    return centred(q3_k_half(b, g), q3_k_half(b + 16u, g), 4.0, scale);
}

// Q4_K and Q5_K start with two floats and sixteen 6-bit numbers. Those of the last four groups keep their top bits
// above those of the first four.
fn with_six_bit_scales(b: u32, g: u32, low: vec4<u32>, high: vec4<u32>) -> Codes {
    let head = aligned_quad(b);
    let bytes = (head.yzw >> vec3(g % 4u * 8u)) & vec3(0xffu);
    let late = ((bytes.xy >> vec2(6u)) << vec2(4u)) | vec2(bytes.z & 15u, bytes.z >> 4u);
    let s = unpack2x16float(head.x) * vec2<f32>(select(late, bytes.xy & vec2(63u), g < 4u));
    return Codes(low, high, s.xx, -s.yy);
}

fn k_nibbles(b: u32, g: u32) -> vec4<u32> {
    return plane(aligned_quad(b + g / 2u * 32u), g % 2u * 4u, 4u);
}

fn Q4_K(b: u32, g: u32) -> Codes {
    return with_six_bit_scales(b, g, k_nibbles(b + 16u, g), k_nibbles(b + 32u, g));
}

fn q5_k_half(b: u32, g: u32) -> vec4<u32> {
    return k_nibbles(b + 48u, g) | (plane(aligned_quad(b + 16u), g, 1u) << vec4(4u));
}

fn Q5_K(b: u32, g: u32) -> Codes {
    return with_six_bit_scales(b, g, q5_k_half(b, g), q5_k_half(b + 16u, g));
}

fn q6_k_half(b: u32, g: u32) -> vec4<u32> {
    let low = plane(quad_at(b + g / 4u * 64u + g % 2u * 32u), g % 4u / 2u * 4u, 4u);
    return low | (plane(quad_at(b + 128u + g / 4u * 32u), g % 4u * 2u, 2u) << vec4(4u));
}

fn Q6_K(b: u32, g: u32) -> Codes {
    let scale = f16_at(b + 208u) * vec2<f32>(unpack4xI8(u16_at(b + 192u + 2u * g)).xy);
    return centred(q6_k_half(b, g), q6_k_half(b + 16u, g), 32.0, scale);
}

fn IQ4_XS(b: u32, g: u32) -> Codes {
    let s = (((u16_at(b + 2u) >> (2u * g)) & 3u) << 4u) | ((word(b / 4u + 1u) >> (4u * g)) & 15u);
    return levels(quad_at(b + 8u + 16u * g), f16_at(b) * (f32(s) - 32.0));
}

// Blocks of 256 in which each run of 8 weights comes from a grid. A stored scale `n` means `2n + 1`.

fn odd(n: vec2<u32>) -> vec2<f32> {
    return vec2<f32>(2u * n + 1u);
}

// An entry holds eight of 0, 4 and 8 for −1, 0 and 1. A run moves by an eighth, down if its bit is set.
fn shifted(index: vec4<u32>, down: vec4<u32>, scale: vec2<f32>) -> Codes {
    let entries = look_up(index) + (1u - down) * 0x11111111u;
    let early = plane(entries, 0u, 4u);
    let late = plane(entries, 4u, 4u);
    return centred(vec4(early.x, late.x, early.y, late.y), vec4(early.z, late.z, early.w, late.w), 4.5, scale * 0.25);
}

fn IQ1_S(b: u32, g: u32) -> Codes {
    let h = u16_at(b + 34u + 2u * g);
    let index = unpack4xU8(u32_at(b + 2u + 4u * g)) | (fields(h, 3u, 3u) << vec4(8u));
    return shifted(index, vec4(h >> 15u), f16_at(b) * odd(vec2((h >> 12u) & 7u)));
}

fn IQ1_M(b: u32, g: u32) -> Codes {
    let p = word(b / 4u + 12u);
    let q = word(b / 4u + 13u);
    let d = ((p >> 12u) & 0xfu) | ((p >> 24u) & 0xf0u) | ((q >> 4u) & 0xf00u) | ((q >> 16u) & 0xf000u);
    let s = fields(select(q, p, g < 4u) >> (g / 2u % 2u * 16u + g % 2u * 6u), 3u, 3u).xy;
    let h = fields(u16_at(b + 32u + 2u * g), 4u, 4u);
    let index = unpack4xU8(word(b / 4u + g)) | ((h & vec4(7u)) << vec4(8u));
    return shifted(index, h >> vec4(3u), unpack2x16float(d).x * odd(s));
}

// Negates those of 16 nonzero bytes whose bits are set.
fn negated(bytes: vec4<u32>, bits: u32) -> vec4<u32> {
    let ones = spread(bits);
    return (bytes ^ (ones * 0xffu)) + ones;
}

// Gives each run the eighth sign, which makes its minuses even.
fn even_signs(sevens: vec4<u32>) -> u32 {
    return pack4xU8(sevens | ((countOneBits(sevens) & vec4(1u)) << vec4(7u)));
}

fn from_fours(low: vec4<u32>, high: vec4<u32>, signs: u32, scale: vec2<f32>) -> Codes {
    return scaled(negated(look_up(low), signs), negated(look_up(high), signs >> 16u), scale);
}

fn from_eights(index: vec4<u32>, signs: u32, scale: vec2<f32>) -> Codes {
    let second = vec4(0u, 1u, 0u, 1u);
    return from_fours(2u * index.xxyy + second, 2u * index.zzww + second, signs, scale * 0.125);
}

fn IQ2_XXS(b: u32, g: u32) -> Codes {
    let h = u32_at(b + 6u + 8u * g);
    let index = unpack4xU8(u32_at(b + 2u + 8u * g));
    return from_eights(index, even_signs(fields(h, 7u, 7u)), f16_at(b) * odd(vec2(h >> 28u)));
}

fn IQ2_XS(b: u32, g: u32) -> Codes {
    let words = vec2(u32_at(b + 2u + 8u * g), u32_at(b + 6u + 8u * g));
    let runs = (words.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu);
    let scale = f16_at(b) * odd(fields(u8_at(b + 66u + g), 4u, 4u).xy);
    return from_eights(runs & vec4(511u), even_signs(runs >> vec4(9u)), scale);
}

fn IQ2_S(b: u32, g: u32) -> Codes {
    let index = unpack4xU8(u32_at(b + 2u + 4u * g)) | (fields(u8_at(b + 66u + g), 2u, 2u) << vec4(8u));
    return from_eights(index, u32_at(b + 34u + 4u * g), f16_at(b) * odd(fields(u8_at(b + 74u + g), 4u, 4u).xy));
}

fn IQ3_XXS(b: u32, g: u32) -> Codes {
    let h = u32_at(b + 66u + 4u * g);
    let low = unpack4xU8(u32_at(b + 2u + 8u * g));
    let high = unpack4xU8(u32_at(b + 6u + 8u * g));
    return from_fours(low, high, even_signs(fields(h, 7u, 7u)), f16_at(b) * 0.25 * odd(vec2(h >> 28u)));
}

fn IQ3_S(b: u32, g: u32) -> Codes {
    let h = u8_at(b + 66u + g);
    let low = unpack4xU8(u32_at(b + 2u + 8u * g)) | (fields(h, 1u, 1u) << vec4(8u));
    let high = unpack4xU8(u32_at(b + 6u + 8u * g)) | (fields(h >> 4u, 1u, 1u) << vec4(8u));
    let s = (u8_at(b + 106u + g / 2u) >> (g % 2u * 4u)) & 15u;
    return from_fours(low, high, u32_at(b + 74u + 4u * g), f16_at(b) * odd(vec2(s)));
}
