//! Inputs rounded to signed bytes, in the way that each weight format wants.

use bytemuck::{Pod, Zeroable};
use redlite_gguf::BlockType;

use crate::formats::{Class, FOLDED_BIAS, Format, LONG_BLOCK, Order, STRIP, Scaling, with_format};
use crate::simd::{F, SHORT_SUM_CODE, Simd, sum_bytes};

/// The code of the largest input under a scale.
const TOP: u16 = 127;

/// The 32 inputs that meet a strip.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Group {
    /// Two halves of 16, each in the format's order.
    pub codes: [[u32; 4]; 2],
    /// The sum of the codes under each of the format's scales: as a float for a format with offsets, and otherwise
    /// times minus the bias, to start an integer sum from.
    pub sums: [u32; 2],
    /// Where the groups of a long block share it, only the first has it. The second has [`folded_sum`] here.
    pub scale: f32,
}

/// The sum of a long block's codes, times minus [`FOLDED_BIAS`].
#[inline(always)]
pub(super) fn folded_sum(block: &[Group]) -> f32 {
    block[1].scale
}

/// How a format wants its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    pub bias: u8,
    pub order: Order,
    halves: bool,
    offsets: bool,
    scaling: Scaling,
    /// The most that inputs of one sign may add up to in a [sum in 16 bits](Simd::SUMS_IN_SHORTS), if they could
    /// exceed it.
    room: Option<u16>,
}

impl Encoding {
    pub const fn of<Q: Format>() -> Self {
        let room = i16::MAX as u16 / Q::Class::MAX as u16;
        let room = if Q::Class::MAX <= SHORT_SUM_CODE && room < 8 * TOP { Some(room) } else { None };
        assert!(room.is_none() || !matches!(Q::Class::SCALING, Scaling::Whole));
        Self {
            bias: Q::BIAS,
            order: Q::ORDER,
            halves: Q::Class::HALVES,
            offsets: Q::Class::OFFSETS,
            scaling: Q::Class::SCALING,
            room,
        }
    }

    /// `None` for a float type, which takes floats.
    pub fn for_kind(kind: BlockType) -> Option<Self> {
        with_format!(kind, Q => Some(Self::of::<Q>()), else None)
    }

    /// The distinct encodings that some types want.
    pub fn distinct(kinds: impl IntoIterator<Item = BlockType>) -> Vec<Self> {
        let mut found = Vec::new();
        for encoding in kinds.into_iter().filter_map(Self::for_kind) {
            if !found.contains(&encoding) {
                found.push(encoding);
            }
        }
        found
    }
}

#[inline(always)]
fn reorder(codes: [i8; 16], order: Order) -> [i8; 16] {
    let mut ordered = codes;
    for (place, code) in ordered.iter_mut().enumerate() {
        *code = codes[order.weight_at(place)];
    }
    ordered
}

impl Group {
    /// Rounds 32 inputs that are multiplied by `factor`. Gives the sum of the codes too.
    #[inline(always)]
    fn new<S: Simd>(floats: &[f32; STRIP], factor: f32, encoding: &Encoding) -> (Self, i32) {
        let (mut group, mut sums) = (Self::zeroed(), [0; 2]);
        for half in 0..2 {
            let mut codes = [0; 16];
            for first in (0..16).step_by(S::LANES) {
                S::store_bytes((F::<S>::load(&floats[16 * half + first..]) * factor).round().0, &mut codes[first..]);
            }
            sums[half] = sum_bytes(codes);
            // Each arm has its order as a constant, and so becomes one shuffle.
            group.codes[half] = bytemuck::cast(match encoding.order {
                Order::Natural => codes,
                Order::EveryFourth => reorder(codes, Order::EveryFourth),
                Order::EverySecond => reorder(codes, Order::EverySecond),
            });
        }
        let sum = sums[0] + sums[1];
        for (out, sum) in group.sums.iter_mut().zip(if encoding.halves { sums } else { [sum, 0] }) {
            *out = if encoding.offsets { (sum as f32).to_bits() } else { (sum * -i32::from(encoding.bias)) as u32 };
        }
        (group, sum)
    }

    /// The most that codes of one sign add up to, among the eight of any sum in 16 bits.
    #[inline(always)]
    fn largest_sum(&self) -> u16 {
        let mut largest = 0;
        for half in self.codes {
            let (mut positive, mut negative) = ([0; 4], [0; 4]);
            for word in half {
                for (i, byte) in word.to_le_bytes().into_iter().enumerate() {
                    let code = i16::from(byte as i8);
                    (positive[i], negative[i]) = (positive[i] + code.max(0), negative[i] - code.min(0));
                }
            }
            for [a, b, c, d] in [positive, negative] {
                largest = largest.max(a + b).max(c + d);
            }
        }
        largest as u16
    }
}

/// Fills `groups`, which is `[encoding][group]`.
#[inline(always)]
pub(super) fn quantize<S: Simd>(floats: &[f32], encodings: &[Encoding], groups: &mut [Group]) {
    // Rounding would hide an input that is not a number, so it goes into every scale, and surfaces in the logits.
    let mut taint = F::<S>::splat(0.0);
    for floats in floats.chunks_exact(S::LANES) {
        taint = taint + F::load(floats) * 0.0;
    }
    let (strips, taint) = (floats.as_chunks::<STRIP>().0, taint.sum());
    for (encoding, groups) in encodings.iter().zip(groups.chunks_exact_mut(strips.len())) {
        match encoding.scaling.on::<S>() {
            Scaling::Short => quantize_runs::<S, 1>(strips, taint, encoding, groups),
            _ => quantize_runs::<S, LONG_BLOCK>(strips, taint, encoding, groups),
        }
    }
}

/// Gives each `N` groups a scale.
#[inline(always)]
fn quantize_runs<S: Simd, const N: usize>(
    strips: &[[f32; STRIP]],
    taint: f32,
    encoding: &Encoding,
    groups: &mut [Group],
) {
    /// The most that rounding can add to a sum of eight.
    const SLACK: u16 = 4;
    for (strips, groups) in strips.as_chunks::<N>().0.iter().zip(groups.as_chunks_mut::<N>().0) {
        let mut largest = F::<S>::splat(f32::MIN_POSITIVE * 256.0);
        for floats in strips.as_flattened().chunks_exact(S::LANES) {
            largest = largest.max(F::load(floats).abs());
        }
        let largest = largest.max_lane() + taint;
        round::<S, N>(strips, largest, TOP.into(), encoding, groups);
        if S::SUMS_IN_SHORTS
            && let Some(room) = encoding.room
            && let [group] = &groups[..]
            && let sum = group.largest_sum()
            && sum > room
        {
            let top = u32::from(TOP) * u32::from(room - SLACK) / u32::from(sum + SLACK);
            round::<S, N>(strips, largest, top as f32, encoding, groups);
        }
    }
}

/// Rounds so that the largest input gets the code `top`.
#[inline(always)]
fn round<S: Simd, const N: usize>(
    strips: &[[f32; STRIP]; N],
    largest: f32,
    top: f32,
    encoding: &Encoding,
    groups: &mut [Group; N],
) {
    let mut total = 0;
    for (floats, group) in strips.iter().zip(&mut *groups) {
        let (rounded, sum) = Group::new::<S>(floats, top / largest, encoding);
        (*group, total) = (rounded, total + sum);
    }
    for (group, value) in groups.iter_mut().zip([largest * top.recip(), total as f32 * -FOLDED_BIAS]) {
        group.scale = value;
    }
}
