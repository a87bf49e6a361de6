// Finds a card's missing experts in the host's memory during a short step, and lists them for `fetch` to copy into
// spare slots. The host adopts those slots once the GPU is idle. If an expert or a slot is lacking, the step halts.
//
// `at.x` to `at.y` are the pool's entries in SPARES, their addresses, and in ARRIVALS, the experts that they have got.
// Unless `at.z` is 0 it posts the routing, with `at.w` words that the next router has ranked from `more.x` on, and
// looks `at.z` times at most for the places of experts that the host is then to read.
//
// `more.y` and `more.z` are the slope and offset of the CPU's share. That is the last of the misses, which it hands over.

var<workgroup> taken: atomic<u32>;
var<workgroup> misses: atomic<u32>;
var<workgroup> lacking: atomic<u32>;
var<workgroup> handed: atomic<u32>;
// For each pair of a token and one of its experts, that expert if it is missing, and the first pair that has it.
var<workgroup> missing: array<u32, SHORT_STEP * TOP_K>;
var<workgroup> firsts: array<u32, SHORT_STEP * TOP_K>;

// The place of a pair's expert among the distinct misses, or ABSENT.
fn rank_of(pair: u32) -> u32 {
    if missing[pair] == ABSENT {
        return ABSENT;
    }
    var rank = 0u;
    for (var before = 0u; before < firsts[pair]; before++) {
        rank += u32(firsts[before] == before);
    }
    return rank;
}

// Writes the experts whose rank is `fetched` or more, all weights, and the block's input.
fn hand_over(thread: u32, fetched: u32) {
    let pairs = args.count * TOP_K;
    var sum = 0u;
    for (var i = thread; i < 2u * pairs + args.count * HIDDEN; i += THREADS) {
        var word: u32;
        if i < pairs {
            word = select(ABSENT, missing[i], rank_of(i) >= fetched);
        } else {
            word = bitcast<u32>(floats[select(INPUT + i - 2u * pairs, ROUTE_WEIGHTS + i - pairs, i < 2u * pairs)]);
        }
        mail[HANDOVER + 2u + i] = word;
        sum += mixed(word, i);
    }
    atomicAdd(&handed, sum);
}

// One workgroup.
@compute @workgroup_size(THREADS)
fn claim(@builtin(local_invocation_index) thread: u32) {
    if halted() {
        return;
    }
    let pairs = args.count * TOP_K;
    for (var i = thread; i < pairs + args.at.w && args.at.z != 0u; i += THREADS) {
        mail[own(i)] = ints[select(args.more.x + i - pairs, CHOSEN + i, i < pairs)];
    }
    for (var pair = thread; pair < pairs; pair += THREADS) {
        let chosen = ints[CHOSEN + pair];
        missing[pair] = select(ABSENT, chosen, slot_of(chosen, 0u) == ABSENT);
    }
    if thread == 0u {
        atomicStore(&taken, args.at.x);
        atomicStore(&misses, 0u);
        atomicStore(&lacking, 0u);
        atomicStore(&handed, args.place);
    }
    workgroupBarrier();
    for (var i = args.at.x + thread; i < args.at.y; i += THREADS) {
        if ints[ARRIVALS + i] != ABSENT {
            atomicAdd(&taken, 1u);
        }
    }
    for (var pair = thread; pair < pairs; pair += THREADS) {
        var first = 0u;
        while missing[first] != missing[pair] {
            first += 1u;
        }
        firsts[pair] = select(first, ABSENT, missing[pair] == ABSENT);
        atomicAdd(&misses, u32(firsts[pair] == pair));
    }
    workgroupBarrier();

    let count = atomicLoad(&misses);
    let share = bitcast<vec2<f32>>(args.more.yz);
    let room = args.at.y - atomicLoad(&taken);
    var fetched = count - min(count, u32(max(share.x * f32(count + 1u) - share.y, 0.0)));
    if share.x > 0.0 {
        fetched = min(fetched, room);
    }
    if fetched < count {
        hand_over(thread, fetched);
    }
    for (var pair = thread; pair < pairs; pair += THREADS) {
        if firsts[pair] == pair && rank_of(pair) < fetched {
            let at = (args.place * EXPERTS + missing[pair]) * 3u;
            let found = vec3(mail[at], mail[at + 1u], mail[at + 2u]);
            @each 3 ints[MOVES + pair * 4u + $] = found[$];
            atomicAdd(&lacking, u32(any(found == vec3(ABSENT))));
        }
    }
    workgroupBarrier();
    if thread == 0u && fetched < count {
        mail[HANDOVER + 1u] = atomicLoad(&handed) + mail[SERIAL];
        mail[HANDOVER] = args.place;
    }

    var lands = fetched <= room;
    let asks = atomicLoad(&lacking) != 0u;
    if asks && lands && args.at.z != 0u {
        lands = receive(thread, own(PLACES), 3u * pairs, args.at.z) == ANSWERED;
    } else {
        lands = lands && !asks;
    }
    if thread == 0u {
        ints[HALT] = select(args.ticket, 0u, lands);
        ints[OFFLOADED] = count - fetched;
    }
    for (var pair = thread; pair < pairs && lands; pair += THREADS) {
        let rank = rank_of(pair);
        var slot = ABSENT;
        if rank < fetched {
            let spare = atomicLoad(&taken) + rank;
            slot = ints[SPARES + spare];
            ints[ARRIVALS + spare] = args.place * EXPERTS + missing[pair];
        }
        ints[LANDED + pair] = slot;
        ints[MOVES + pair * 4u + 3u] = select(ABSENT, slot, firsts[pair] == pair);
        if asks {
            @each 3 ints[MOVES + pair * 4u + $] = ints[COLLECTED + pair * 3u + $];
        }
    }
}
