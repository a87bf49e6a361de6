// Copies a short step's missing experts from the host's memory, which is bound as the dense weights, into spare slots
// of the pool that is bound as `memory`. The host adopts those slots once the GPU is idle.
//
// `at.x` to `at.y` are the pool's entries in SPARES, their addresses, and in ARRIVALS, the experts that they have got.
// `at.z` is the vectors in an expert. Every workgroup works out the same choice of slots.

var<workgroup> taken: atomic<u32>;
// For each pair of a token and one of its experts, that expert if it is missing.
var<workgroup> missing: array<u32, SHORT_STEP * TOP_K>;
var<workgroup> firsts: array<u32, SHORT_STEP * TOP_K>;

// A workgroup for each FETCH_VECTORS of an expert, and each pair.
@compute @workgroup_size(256)
fn fetch(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let expert = ints[CHOSEN + id.y];
    if halted() || slot_of(expert, 0u) != ABSENT {
        return;
    }
    let pairs = args.count * TOP_K;
    for (var pair = thread; pair < pairs; pair += 256u) {
        let chosen = ints[CHOSEN + pair];
        missing[pair] = select(ABSENT, chosen, slot_of(chosen, 0u) == ABSENT);
    }
    atomicStore(&taken, args.at.x);
    workgroupBarrier();
    // This block's own arrivals are being written meanwhile.
    for (var i = args.at.x + thread; i < args.at.y; i += 256u) {
        let arrival = ints[ARRIVALS + i];
        if arrival != ABSENT && arrival / EXPERTS != args.place {
            atomicAdd(&taken, 1u);
        }
    }
    for (var pair = thread; pair < pairs; pair += 256u) {
        var first = 0u;
        while missing[first] != missing[pair] {
            first += 1u;
        }
        firsts[pair] = select(first, ABSENT, missing[pair] == ABSENT);
    }
    workgroupBarrier();

    var spare = atomicLoad(&taken);
    var end = spare;
    for (var pair = 0u; pair < pairs; pair++) {
        end += u32(firsts[pair] == pair);
        spare += u32(firsts[pair] == pair && pair < firsts[id.y]);
    }
    // Without a ticket the host has been here, and has left out these experts on purpose.
    let lands = args.ticket != 0u && end <= args.at.y;
    let slot = select(ABSENT, ints[SPARES + spare], lands);
    if id.x == 0u && thread == 0u {
        ints[LANDED + id.y] = slot;
        if lands {
            ints[ARRIVALS + spare] = args.place * EXPERTS + expert;
        } else {
            ints[HALT] = args.ticket;
        }
    }
    if lands && firsts[id.y] == id.y {
        var vectors: array<vec4<u32>, FETCH_VECTORS / 256u>;
        let first = id.x * FETCH_VECTORS + thread;
        @each FETCH_VECTORS/256 vectors[$] = dense_quads[expert * args.at.z + min(first + $ * 256u, args.at.z - 1u)];
        @each FETCH_VECTORS/256 as n {
            if first + n * 256u < args.at.z {
                memory_quads[slot / 16u + first + n * 256u] = vectors[n];
            }
        }
    }
}
