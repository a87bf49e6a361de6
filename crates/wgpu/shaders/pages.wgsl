// Keys and values in pages of 64 tokens, and what the kernels of attention share.
//
// A token's projections are its queries, keys and values, then any gates, then an indexer's queries and key. A page is
// a list of sheets: the keys of each KV head, the values of each, then an indexer's raw keys and its groups' keys.
//
// A kernel that attends numbers the keys that a token may see from 0, and takes them 64 at a time, as a `Page`. They are
// the conversation's own, or with SEES_CHOSEN those of the groups that the indexer has listed. With a WINDOW they lie in
// the state's ring at `args.place`, or among the projections of the span that starts with token `more.x`.

const QUERY_WIDTH = HEADS * HEAD_DIM;
const KV_WIDTH = KV_HEADS * HEAD_DIM;
const UNITS = HEAD_DIM / 8u;
const KEYS = 0u;
const VALUES = 1u;
const LOWEST = -1e30;

// Rows in units of eight dimensions, from word `at` on. Keys are [unit][row] and values [row][unit], so that threads
// read neighbouring units. In 8 bits they are followed by their F16 scales, as [row][32 dimensions].
struct Sheet {
    at: u32,
    rows: u32,
    units: u32,
    by_unit: bool,
}

struct Page {
    // Its place among all pages, its first entry in the list of groups, or the position of its first key.
    at: u32,
    kv_head: u32,
    // That list's last entry, or the position of the span's first token.
    edge: u32,
}

// e^x, with no very low number reaching `exp`. What is not a number stays so.
fn weights_of(x: vec4<f32>) -> vec4<f32> {
    return exp(select(x, vec4(-100.0), x < vec4(-100.0)));
}

// The score that a head's softmax has beside those of the keys. `sinks` is 0 without any.
fn sink_of(sinks: u32, head: u32) -> f32 {
    return select(LOWEST, dense_float(sinks, head * u32(sinks != 0u)), sinks != 0u);
}

fn position_of(token: u32) -> u32 {
    return ints[TOKENS + token * 3u];
}

fn starts_span(token: u32) -> bool {
    return ints[TOKENS + token * 3u + 2u] % 2u == 1u;
}

// The tokens from this one to the end of its span.
fn rest_of_span(token: u32) -> u32 {
    return ints[TOKENS + token * 3u + 2u] / 2u;
}

// The place among all pages of the one that has a position of a token's conversation.
fn place_of_page(token: u32, position: u32) -> u32 {
    return ints[ints[TOKENS + token * 3u + 1u] + position / 64u];
}

fn head_sheet(place: u32, side: u32, kv_head: u32) -> Sheet {
    return Sheet(place * PAGE_WORDS + (side * KV_HEADS + kv_head) * HEAD_WORDS, 64u, UNITS, side == KEYS);
}

fn unit_word(sheet: Sheet, row: u32, unit: u32) -> u32 {
    return sheet.at + select(row * sheet.units + unit, unit * sheet.rows + row, sheet.by_unit) * UNIT_WORDS;
}

fn scale_word(sheet: Sheet, row: u32, unit: u32) -> u32 {
    return sheet.at + sheet.rows * sheet.units * UNIT_WORDS + row * ((sheet.units + 7u) / 8u) + unit / 8u;
}

fn stored_floats(at: u32) -> mat2x4<f32> {
    return mat2x4(bitcast<vec4<f32>>(memory_quads[at / 4u]), bitcast<vec4<f32>>(memory_quads[at / 4u + 1u]));
}

fn read_unit(sheet: Sheet, row: u32, unit: u32) -> mat2x4<f32> {
    let at = unit_word(sheet, row, unit);
    if UNIT_WORDS == 2u {
        let scale = unpack2x16float(memory[scale_word(sheet, row, unit)] >> (unit / 4u % 2u * 16u)).x;
        return mat2x4(vec4<f32>(unpack4xI8(memory[at])), vec4<f32>(unpack4xI8(memory[at + 1u]))) * scale;
    }
    if UNIT_WORDS == 4u {
        let q = memory_quads[at / 4u];
        return mat2x4(
            vec4(unpack2x16float(q.x), unpack2x16float(q.y)), vec4(unpack2x16float(q.z), unpack2x16float(q.w)));
    }
    return stored_floats(at);
}

// Where a token's keys or values are among the projections.
fn projected_side(token: u32, side: u32) -> u32 {
    return PROJECTED + token * STRIDE + QUERY_WIDTH + side * KV_WIDTH;
}

// Where those of a position are in the ring.
fn ring_side(position: u32, side: u32) -> u32 {
    return args.place + ((position % RING / 64u * 2u + side) * 64u + position % 64u) * KV_WIDTH;
}

// The list of a token's groups, each as `64 × place of its page + its first row`.
fn groups_of(token: u32) -> u32 {
    return CHOSEN_GROUPS + (token - args.first) * (TOP_GROUPS + 1u);
}

// The number of the key after the last that a token sees.
fn seen_by(token: u32) -> u32 {
    let tokens = position_of(token) + 1u;
    return select(tokens, min(tokens / GROUP, TOP_GROUPS) * GROUP + tokens % GROUP, SEES_CHOSEN);
}

// The number of the first page of which it sees a key.
fn first_page(token: u32) -> u32 {
    return select(0u, (max(seen_by(token), WINDOW) - WINDOW) / 64u, WINDOW != 0u);
}

fn is_seen(key: u32, last_seen: u32) -> bool {
    return key <= last_seen && (WINDOW == 0u || key + WINDOW > last_seen);
}

fn page_of(token: u32, number: u32, kv_head: u32) -> Page {
    if WINDOW != 0u {
        return Page(number * 64u, kv_head, position_of(args.more.x));
    }
    if SEES_CHOSEN {
        return Page(groups_of(token) + number * 64u / GROUP, kv_head, groups_of(token) + (seen_by(token) - 1u) / GROUP);
    }
    return Page(place_of_page(token, number * 64u), kv_head, 0u);
}

// The place of the page that holds a key, and its row there.
fn locate(page: Page, key: u32) -> vec2<u32> {
    if SEES_CHOSEN {
        let group = ints[min(page.at + key / GROUP, page.edge)];
        return vec2(group / 64u, group % 64u + key % GROUP);
    }
    return vec2(page.at, key);
}

// Past the last key that is seen it may give anything.
fn load_unit(page: Page, side: u32, key: u32, unit: u32) -> mat2x4<f32> {
    if WINDOW != 0u {
        let position = page.at + key;
        let col = page.kv_head * HEAD_DIM + unit * 8u;
        if position < page.edge {
            return stored_floats(ring_side(position, side) + col);
        }
        let at = projected_side(min(args.more.x + position - page.edge, args.count - 1u), side) + col;
        return mat2x4(floats4(at), floats4(at + 4u));
    }
    let found = locate(page, key);
    return read_unit(head_sheet(found.x, side, page.kv_head), found.y, unit);
}

// The same as F16 numbers.
fn load_halves(page: Page, side: u32, key: u32, unit: u32) -> vec4<u32> {
    if UNIT_WORDS == 4u && WINDOW == 0u {
        let found = locate(page, key);
        return memory_quads[unit_word(head_sheet(found.x, side, page.kv_head), found.y, unit) / 4u];
    }
    let x = load_unit(page, side, key, unit);
    if WINDOW != 0u {
        return halves8(within_half(x[0]), within_half(x[1]));
    }
    return halves8(x[0], x[1]);
}

// Whether one of `at.x` splits has work among so many keys. With a window all have, even if it is only to say "none".
fn has_work(split: u32, keys: u32) -> bool {
    return WINDOW != 0u || split * 64u < keys;
}

// Where a split of a token's pages leaves its sums of values, the score whose weight is 1, and its total weight.
fn partial_of(token: u32, split: u32, head: u32) -> u32 {
    return PARTIALS + (((token - args.first) * args.at.x + split) * HEADS + head) * (HEAD_DIM + 2u);
}
