// Waits for the CPU's part of a block's experts, `at.x` looks at most, and adds it at BRANCH. Without it
// the step halts, and the host then brings those experts to the card.

// One workgroup.
@compute @workgroup_size(THREADS)
fn collect(@builtin(local_invocation_index) thread: u32) {
    if halted() || args.ticket == 0u || ints[OFFLOADED] == 0u {
        return;
    }
    let len = args.count * HIDDEN;
    if receive(thread, own(RESULT), len, args.at.x) != ANSWERED {
        ints[HALT] = args.ticket;
        return;
    }
    for (var i = thread; i < len; i += THREADS) {
        floats[BRANCH + i] += bitcast<f32>(ints[COLLECTED + i]);
    }
    for (var pair = thread; pair < args.count * TOP_K; pair += THREADS) {
        if slot_of(ints[CHOSEN + pair], 0u) == ABSENT && ints[LANDED + pair] == ABSENT {
            floats[ROUTE_WEIGHTS + pair] = 0.0;
        }
    }
}
