// What is done to a head of queries or keys before it is used or stored. A workgroup has a thread for each dimension.

var<workgroup> head_values: array<f32, 256>;

fn is_second(d: u32) -> bool {
    return select(d >= ROPE_DIMS / 2u, d % 2u == 1u, ROPE_ADJACENT);
}

// The dimension that turns with this one, or the same if it does not turn.
fn partner_of(d: u32) -> u32 {
    let apart = select(ROPE_DIMS / 2u, 1u, ROPE_ADJACENT);
    return select(d, select(d + apart, d - apart, is_second(d)), d < ROPE_DIMS);
}

fn turned(turns: u32, d: u32, own: f32, other: f32) -> f32 {
    if d >= ROPE_DIMS {
        return own;
    }
    let turn = turns + select(min(d, partner_of(d)), d / 2u, ROPE_ADJACENT) * 2u;
    return own * floats[turn] + select(-other, other, is_second(d)) * floats[turn + 1u];
}

// `norm` is the address of the weights, or 0 without them.
fn norm_and_turn(thread: u32, dim: u32, value: f32, norm: u32, turns: u32) -> f32 {
    var normed = value;
    if norm != 0u {
        let weight = dense_float(norm, thread);
        normed *= rms_factor(workgroup_sum(thread, dim, value * value), dim) * weight;
    }
    head_values[thread] = normed;
    workgroupBarrier();
    return turned(turns, thread, normed, head_values[partner_of(thread)]);
}

fn head4(d: u32) -> vec4<f32> {
    return vec4(head_values[d], head_values[d + 1u], head_values[d + 2u], head_values[d + 3u]);
}

// The F16 bits of the scale of the 32 dimensions from a unit on.
fn block_scale(unit: u32) -> u32 {
    var top = vec4(0u);
    @each 8 top = max(top, magnitudes(head4(unit * 8u + 4u * $)));
    let is_finite = all(top < vec4(INFINITY_BITS));
    return select(0x7e00u, pack2x16float(vec2(min(largest(top) / 127.0, MOST_HALF), 0.0)), is_finite);
}

fn store_unit(sheet: Sheet, row: u32, unit: u32) {
    let at = unit_word(sheet, row, unit);
    let x = mat2x4(head4(unit * 8u), head4(unit * 8u + 4u));
    if UNIT_WORDS == 2u {
        let bits = block_scale(unit / 4u * 4u);
        let scale = max(unpack2x16float(bits).x, 1e-30);
        @each 2 memory[at + $] = pack4xI8(vec4<i32>(round(clamp(x[$] / scale, vec4(-127.0), vec4(127.0)))));
        if unit % 8u == 0u {
            memory[scale_word(sheet, row, unit)] = bits | (block_scale(min(unit + 4u, sheet.units - 4u)) << 16u);
        }
    } else if UNIT_WORDS == 4u {
        memory_quads[at / 4u] = halves8(within_half(x[0]), within_half(x[1]));
    } else {
        @each 2 memory_quads[at / 4u + $] = bitcast<vec4<u32>>(x[$]);
    }
}

fn store_head(thread: u32, sheet: Sheet, row: u32, value: f32) {
    workgroupBarrier();
    head_values[thread] = value;
    workgroupBarrier();
    if thread < sheet.units {
        store_unit(sheet, row, thread);
    }
}
