// Keys and values in pages of 64 tokens, and what the kernels of attention share.
//
// A token's projections are its queries, keys, values and gates. A page holds the keys of each KV head, then the values
// of each, in units of eight dimensions: keys as [unit][token] and values as [token][unit], so that threads read
// neighbouring units. In 8 bits, a head's units are followed by its F16 scales, as [token][32 dimensions].

const QUERY_WIDTH = HEADS * HEAD_DIM;
const KV_WIDTH = KV_HEADS * HEAD_DIM;
const STRIDE = 2u * QUERY_WIDTH + 2u * KV_WIDTH;
const UNITS = HEAD_DIM / 8u;
const HEAD_WORDS = 64u * (UNITS * UNIT_WORDS + SCALE_WORDS);
const KEYS = 0u;
const VALUES = 1u;
const LOWEST = -1e30;

// e^x, with no very low number reaching `exp`. What is not a number stays so.
fn weights_of(x: vec4<f32>) -> vec4<f32> {
    return exp(select(x, vec4(-100.0), x < vec4(-100.0)));
}

fn position_of(token: u32) -> u32 {
    return ints[TOKENS + token * 3u];
}

// The first word of a head's keys in one of a token's pages.
fn page_of(token: u32, page: u32, kv_head: u32) -> u32 {
    return (ints[ints[TOKENS + token * 3u + 1u] + page] * 2u * KV_HEADS + kv_head) * HEAD_WORDS;
}

fn unit_word(page: u32, side: u32, key: u32, unit: u32) -> u32 {
    let place = select(key * UNITS + unit, unit * 64u + key, side == KEYS);
    return page + side * KV_HEADS * HEAD_WORDS + place * UNIT_WORDS;
}

fn scale_word(page: u32, side: u32, key: u32, unit: u32) -> u32 {
    return page + side * KV_HEADS * HEAD_WORDS + 64u * UNITS * UNIT_WORDS + key * SCALE_WORDS + unit / 8u;
}

fn load_unit(page: u32, side: u32, key: u32, unit: u32) -> mat2x4<f32> {
    let at = unit_word(page, side, key, unit);
    if UNIT_WORDS == 2u {
        let scale = unpack2x16float(memory[scale_word(page, side, key, unit)] >> (unit / 4u % 2u * 16u)).x;
        return mat2x4(vec4<f32>(unpack4xI8(memory[at])), vec4<f32>(unpack4xI8(memory[at + 1u]))) * scale;
    }
    let q = memory_quads[at / 4u];
    if UNIT_WORDS == 4u {
        return mat2x4(
            vec4(unpack2x16float(q.x), unpack2x16float(q.y)), vec4(unpack2x16float(q.z), unpack2x16float(q.w)));
    }
    return mat2x4(bitcast<vec4<f32>>(q), bitcast<vec4<f32>>(memory_quads[at / 4u + 1u]));
}

// Where one of `at.x` splits of a token's pages leaves its sums of values, its maximum and its total weight.
fn partial_of(token: u32, split: u32, head: u32) -> u32 {
    return PARTIALS + (((token - args.first) * args.at.x + split) * HEADS + head) * (HEAD_DIM + 2u);
}
