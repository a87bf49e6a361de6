// What `lanes.wgsl` does, for lanes that are neighbours in one subgroup.

fn over_lanes(own: Sums, thread: u32) -> Sums {
    var all = own;
    @each LANE_BITS as bit {
        @each ROWS all.rows[$] += subgroupShuffleXor(all.rows[$], 1u << bit);
        if INPUT_NORMED {
            all.squares += subgroupShuffleXor(all.squares, 1u << bit);
        }
    }
    return all;
}
