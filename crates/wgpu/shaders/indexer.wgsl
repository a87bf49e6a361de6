// The indexer, which scores a conversation's groups of tokens for each token, and lists the best of them.

const INDEX_UNITS = INDEX_DIM / 8u;

fn raw_sheet(place: u32) -> Sheet {
    return Sheet(place * PAGE_WORDS + RAW_KEYS, 64u, INDEX_UNITS, false);
}

fn group_sheet(place: u32) -> Sheet {
    return Sheet(place * PAGE_WORDS + GROUP_KEYS, 64u / GROUP, INDEX_UNITS, true);
}

// A head of a token's projections. The one after the queries is the raw key.
fn index_head(token: u32, head: u32) -> u32 {
    return PROJECTED + (token + 1u) * STRIDE - (INDEX_HEADS + 1u - head) * INDEX_DIM;
}

// A workgroup for each head and token. It norms and turns queries where they are. That of a span's last token in a group
// stores all of the span's raw keys there, so that it can pool them as the page holds them. `at.w` and `more.x` are the
// weights of the two norms.
@compute @workgroup_size(INDEX_DIM)
fn index(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = id.y;
    if id.x < INDEX_HEADS {
        let at = index_head(token, id.x) + thread;
        floats[at] = norm_and_turn(thread, INDEX_DIM, floats[at], args.at.w, TURNS + token * ROPE_DIMS);
        return;
    }
    let position = position_of(token);
    let finishes = position % GROUP == GROUP - 1u;
    if !finishes && rest_of_span(token) > 1u {
        return;
    }
    let place = place_of_page(token, position);
    for (var back = 0u; back <= position % GROUP; back++) {
        store_head(thread, raw_sheet(place), (position - back) % 64u, floats[index_head(token - back, id.x) + thread]);
        if starts_span(token - back) {
            break;
        }
    }
    if !finishes {
        return;
    }
    storageBarrier();
    workgroupBarrier();
    var sum = 0.0;
    @each GROUP as i {
        var unit = read_unit(raw_sheet(place), position % 64u + 1u - GROUP + i, thread / 8u);
        sum += unit[thread / 4u % 2u][thread % 4u];
    }
    let key = norm_and_turn(thread, INDEX_DIM, sum / f32(GROUP), args.more.x, GROUP_TURNS + token * ROPE_DIMS);
    store_head(thread, group_sheet(place), position % 64u / GROUP, key);
}

// A row of scores has `at.x` floats, a multiple of 4.
fn scores_of(token: u32) -> u32 {
    return GROUP_SCORES + (token - args.first) * args.at.x;
}

fn finished_groups(token: u32) -> u32 {
    return (position_of(token) + 1u) / GROUP;
}

fn score_of(token: u32, group: u32) -> f32 {
    let sheet = group_sheet(place_of_page(token, group * GROUP));
    var score = 0.0;
    for (var first = 0u; first < INDEX_HEADS; first += 4u) {
        var sums: mat4x4<f32>;
        @each 4 sums[$] = vec4(0.0);
        @each INDEX_DIM/8 as unit {
            let key = read_unit(sheet, group % (64u / GROUP), unit);
            @each 4 as head {
                let at = index_head(token, min(first + head, INDEX_HEADS - 1u)) + unit * 8u;
                sums[head] = fma(floats4(at + 4u), key[1], fma(floats4(at), key[0], sums[head]));
            }
        }
        @each 4 score += select(0.0, max(sum4(sums[$]), 0.0), first + $ < INDEX_HEADS);
    }
    return score;
}

// A thread for each group, and each `at.y` tokens of those before `count`, which find its key in the cache.
@compute @workgroup_size(64)
fn score(@builtin(global_invocation_id) id: vec3<u32>) {
    let first = args.first + id.y * args.at.y;
    for (var token = first; token < min(first + args.at.y, args.count) && !halted(); token++) {
        let groups = finished_groups(token);
        if id.x < groups && groups > TOP_GROUPS {
            floats[scores_of(token) + id.x] = score_of(token, id.x);
        }
    }
}

// The scores of four groups. None is negative, so they order as their bits do.
fn score_bits(token: u32, group: u32) -> vec4<u32> {
    return magnitudes(floats4(scores_of(token) + group));
}

// The least score that is chosen, and how many groups with just that score are.
struct Cutoff {
    score: u32,
    ties: u32,
}

const BINS = 2048u;

var<workgroup> bins: array<atomic<u32>, BINS>;
var<workgroup> narrowed: Cutoff;

// Finds eleven of its bits, and then twice ten. A thread looks through eight bins, from the highest down.
fn find_cutoff(token: u32, groups: u32, thread: u32) -> Cutoff {
    var cutoff = Cutoff(0u, TOP_GROUPS);
    let highest = BINS - 1u - 8u * thread;
    for (var round = 0u; round < 3u; round++) {
        let shift = 20u - 10u * round;
        @each 8 atomicStore(&bins[highest - $], 0u);
        workgroupBarrier();
        for (var first = 4u * thread; first < groups; first += 4096u) {
            var some: array<vec4<u32>, 4>;
            @each 4 some[$] = score_bits(token, min(first + 1024u * $, args.at.x - 4u));
            @each 16 as i {
                let bin = (some[i / 4u][i % 4u] ^ cutoff.score) >> shift;
                if first + i / 4u * 1024u + i % 4u < groups && bin < select(BINS / 2u, BINS, round == 0u) {
                    atomicAdd(&bins[bin], 1u);
                }
            }
        }
        workgroupBarrier();
        var own = 0u;
        @each 8 own += atomicLoad(&bins[highest - $]);
        var above = sum_before(thread, vec2(own)).x;
        @each 8 as i {
            let count = atomicLoad(&bins[highest - i]);
            if above < cutoff.ties && cutoff.ties <= above + count {
                narrowed = Cutoff(cutoff.score | ((highest - i) << shift), cutoff.ties - above);
            }
            above += count;
        }
        workgroupBarrier();
        cutoff = narrowed;
    }
    return cutoff;
}

// A workgroup for each token. It lists the best groups in their order, and then the unfinished one.
@compute @workgroup_size(256)
fn list(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let token = args.first + id.x;
    let groups = finished_groups(token);
    let entries = groups_of(token);
    if groups > TOP_GROUPS {
        let cutoff = find_cutoff(token, groups, thread);
        // Each thread takes a run of groups, and counts those above the cutoff and those at it.
        let share = (groups + 1023u) / 1024u * 4u;
        let end = min(groups, (thread + 1u) * share);
        var counts = vec2(0u);
        for (var first = thread * share; first < end; first += 4u) {
            let bits = score_bits(token, first);
            @each 4 counts += vec2<u32>(vec2(bits[$] > cutoff.score, bits[$] == cutoff.score)) * u32(first + $ < end);
        }
        counts = sum_before(thread, counts);
        for (var first = thread * share; first < end; first += 4u) {
            let bits = score_bits(token, first);
            @each 4 as i {
                let standing = vec2(bits[i] > cutoff.score, bits[i] == cutoff.score);
                if first + i < end && (standing.x || (standing.y && counts.y < cutoff.ties)) {
                    ints[entries + counts.x + min(counts.y, cutoff.ties)] = first + i;
                }
                counts += vec2<u32>(standing);
            }
        }
        storageBarrier();
        workgroupBarrier();
    }
    for (var entry = thread; entry * GROUP < seen_by(token); entry += 256u) {
        var group = min(entry, groups);
        if groups > TOP_GROUPS {
            group = select(groups, ints[entries + entry], entry < TOP_GROUPS);
        }
        ints[entries + entry] = place_of_page(token, group * GROUP) * 64u + group * GROUP % 64u;
    }
}
