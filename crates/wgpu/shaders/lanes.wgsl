// How the threads that share a GEMV's rows add up, by way of the workgroup's memory.

var<workgroup> partial: array<vec4<f32>, THREADS>;

// Gives the first four lanes the sums over all.
fn over_lanes(own: Sums, thread: u32) -> Sums {
    let lane = thread % LANES;
    var all = own;
    if TOKENS_TOGETHER > 1u {
        workgroupBarrier();
    }
    partial[thread] = all.rows;
    addends[thread] = all.squares;
    workgroupBarrier();
    if LANES > 64u {
        if lane < 64u {
            @each LANES/64 if $ > 0u { all = plus_share(all, thread + 64u * $); }
            partial[thread] = all.rows;
            addends[thread] = all.squares;
        }
        workgroupBarrier();
    }
    if LANES > 8u {
        if lane < 8u {
            @each 8 if $ > 0u && 8u * $ < LANES { all = plus_share(all, thread + 8u * $); }
            partial[thread] = all.rows;
            addends[thread] = all.squares;
        }
        workgroupBarrier();
    }
    all = Sums();
    if lane < 4u {
        @each 8 all = plus_share(all, thread - lane + $);
    }
    return all;
}

fn plus_share(all: Sums, thread: u32) -> Sums {
    return Sums(all.rows + partial[thread], all.squares + addends[thread]);
}
