// What every kernel shares. The host puts the sizes of model and block, and the scratch's offsets, in front.
//
// `@each COUNT STATEMENT` repeats a statement with `$` from 0 to below the count, and `@each COUNT as NAME {` a block.
// Kernels are right at any subgroup size: the host knows its bounds, and chooses `shuffles.wgsl` only within them.

struct Args {
    // Byte offsets into the dense weights. What each one is depends on the kernel.
    at: vec4<u32>,
    more: vec4<u32>,
    // The tokens of the step that this dispatch covers.
    first: u32,
    count: u32,
    // If not 0: what to write at HALT on meeting an expert that is not in the cache.
    ticket: u32,
    // A MoE block's number among those, or the word at which a block's part of a state starts.
    place: u32,
}

var<immediate> args: Args;

@group(0) @binding(0) var<storage, read_write> floats: array<f32>;
@group(0) @binding(1) var<storage, read_write> ints: array<u32>;
// The inputs of a GEMM.
@group(0) @binding(2) var<storage, read_write> packed: array<vec4<u32>>;
// Code books, then where each expert's matrices are.
@group(0) @binding(3) var<storage, read> tables: array<u32>;
@group(0) @binding(4) var<storage, read_write> float_quads: array<vec4<f32>>;
@group(1) @binding(0) var<storage, read> dense: array<u32>;
@group(1) @binding(1) var<storage, read> dense_quads: array<vec4<u32>>;
@group(1) @binding(2) var<storage, read> experts: array<u32>;
@group(1) @binding(3) var<storage, read> expert_quads: array<vec4<u32>>;
// One conversation's state, or one block's pages.
@group(2) @binding(0) var<storage, read_write> memory: array<u32>;
@group(2) @binding(1) var<storage, read_write> memory_quads: array<vec4<u32>>;

const ABSENT = 0xffffffffu;
const INFINITY_BITS = 0x7f800000u;
const MOST_HALF = 65504.0;
// Of all of a token's residual streams.
const WIDTH = STREAMS * HIDDEN;

// Whether an earlier dispatch has missed an expert. Nothing may change from then until the host has fetched it.
fn halted() -> bool {
    if !STREAMING {
        return false;
    }
    let halt = ints[HALT];
    return halt != 0u && halt != args.ticket;
}

fn dense_float(at: u32, index: u32) -> f32 {
    return bitcast<f32>(dense[at / 4u + index]);
}

// `index` is a multiple of 4.
fn dense_floats4(at: u32, index: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(dense_quads[at / 16u + index / 4u]);
}

// Adds a number of a block's result to each of a token's residual streams, through its gate, and then `more`.
fn inject(token: u32, col: u32, value: f32, more: f32) {
    var sums: array<f32, STREAMS>;
    @each STREAMS as stream {
        var gate = 1.0;
        if STREAMS > 1u {
            gate = floats[STREAM_GATES + token * STREAMS + stream];
        }
        sums[stream] = floats[RESIDUAL + token * WIDTH + stream * HIDDEN + col] + value * gate;
    }
    @each STREAMS floats[RESIDUAL + token * WIDTH + $ * HIDDEN + col] = sums[$] + more;
}

// The byte address of an expert's gate, up or down matrix, or ABSENT.
fn slot_of(expert: u32, matrix: u32) -> u32 {
    return tables[SLOTS + (args.place * EXPERTS + expert) * 3u + matrix];
}

// `at` is a multiple of 4.
fn floats4(at: u32) -> vec4<f32> {
    return float_quads[at / 4u];
}

// Sizes are compared as bits, so that what is not a number is the largest.
fn magnitudes(v: vec4<f32>) -> vec4<u32> {
    return bitcast<vec4<u32>>(v) & vec4(0x7fffffffu);
}

fn largest(bits: vec4<u32>) -> f32 {
    return bitcast<f32>(max(max(bits.x, bits.y), max(bits.z, bits.w)));
}

// An integer in the order of the numbers, in which even those that are none have a place.
fn sortable(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits | 0x80000000u, 0u - bits, bits > 0x80000000u);
}

fn within_half(v: vec4<f32>) -> vec4<f32> {
    return select(clamp(v, vec4(-MOST_HALF), vec4(MOST_HALF)), v, magnitudes(v) > vec4(INFINITY_BITS));
}

fn halves8(low: vec4<f32>, high: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(low.xy), pack2x16float(low.zw), pack2x16float(high.xy), pack2x16float(high.zw));
}

fn sum4(v: vec4<f32>) -> f32 {
    return (v.x + v.y) + (v.z + v.w);
}

// Metal's arithmetic assumes that there are no infinities. What is not a number stays so.
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(select(-x, 80.0, x < -80.0)));
}

fn sigmoid4(x: vec4<f32>) -> vec4<f32> {
    return vec4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w));
}

fn silu4(x: vec4<f32>) -> vec4<f32> {
    return x * sigmoid4(x);
}

fn silu(x: f32) -> f32 {
    return x * sigmoid(x);
}

var<workgroup> addends: array<f32, 256>;

// The sum over a workgroup of `size` threads, a multiple of 16. Every thread calls it, once.
fn workgroup_sum(thread: u32, size: u32, value: f32) -> f32 {
    addends[thread] = value;
    workgroupBarrier();
    if thread < 16u {
        var part = 0.0;
        for (var i = thread; i < size; i += 16u) {
            part += addends[i];
        }
        addends[thread] = part;
    }
    workgroupBarrier();
    var sum = 0.0;
    @each 16 sum += addends[$];
    return sum;
}

// What an RMS norm multiplies by.
fn rms_factor(squares: f32, len: u32) -> f32 {
    return inverseSqrt(squares / f32(len) + EPSILON);
}
