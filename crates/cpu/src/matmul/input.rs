//! The inputs of products: floats, and the same rounded in the way that each weight format wants.

use bytemuck::{Pod, Zeroable};
use redlite_backend::Result;
use redlite_experts::Buffer;
use redlite_gguf::BlockType;

use super::pairs::round_row;
use crate::formats::{Class, Format, Order, STRIP, with_format};
use crate::machine::Machine;
use crate::scratch::zeroed;
use crate::simd::{F, SHORT_SUM_CODE, Simd, U, with_simd};

/// Inputs that share a unit when they are paired.
pub(super) const RUN: usize = 256;
/// Paired inputs take the room of this many encodings.
const PAIRED_ROOM: usize = 2;
const _: () = assert!((STRIP / 2 + 1) * size_of::<f32>() <= PAIRED_ROOM * size_of::<Group>());

/// The code of a group's largest input.
const TOP: u16 = 127;

/// 32 inputs as signed bytes with one scale. A scale for so few keeps an outlier from costing the rest their precision.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Group {
    /// Two halves of 16, each in the format's order.
    pub codes: [[u32; 4]; 2],
    /// The sum of the codes under each of the format's scales: as a float for a format with offsets, and otherwise
    /// times minus the bias, to start an integer sum from.
    pub sums: [u32; 2],
    pub scale: f32,
}

/// How a format wants its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    pub bias: u8,
    pub order: Order,
    pub halves: bool,
    pub offsets: bool,
    /// The most that inputs of one sign may add up to in a [sum in 16 bits](Simd::SUMS_IN_SHORTS), if they could
    /// exceed it.
    room: Option<u16>,
}

impl Encoding {
    pub const fn of<Q: Format>() -> Self {
        let room = i16::MAX as u16 / Q::Class::MAX as u16;
        let room = if Q::Class::MAX <= SHORT_SUM_CODE && room < 8 * TOP { Some(room) } else { None };
        Self { bias: Q::BIAS, order: Q::ORDER, halves: Q::Class::HALVES, offsets: Q::Class::OFFSETS, room }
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

/// A group's inputs as multiples of a scale, and the sum of each half.
#[derive(Clone, Copy)]
struct Rounded {
    codes: [[i8; 16]; 2],
    sums: [i32; 2],
    scale: f32,
}

impl Rounded {
    #[inline(always)]
    fn new<S: Simd>(floats: &[f32; STRIP], scale: f32) -> Self {
        let (mut codes, mut sums) = ([[0; 16]; 2], [0; 2]);
        for half in 0..2 {
            let mut sum = U::<S>::splat(0);
            for first in (0..16).step_by(S::LANES) {
                let rounded = (F::<S>::load(&floats[16 * half + first..]) * scale.recip()).round();
                S::store_bytes(rounded.0, &mut codes[half][first..]);
                sum = sum + rounded;
            }
            sums[half] = sum.to_float().sum() as i32;
        }
        Self { codes, sums, scale }
    }

    #[inline(always)]
    fn encode(self, encoding: &Encoding) -> Group {
        let sums = if encoding.halves { self.sums } else { [self.sums[0].wrapping_add(self.sums[1]), 0] };
        let mut group = Group { scale: self.scale, ..Group::zeroed() };
        for half in 0..2 {
            // Each arm has its order as a constant, and so becomes one shuffle.
            group.codes[half] = bytemuck::cast(match encoding.order {
                Order::Natural => self.codes[half],
                Order::EveryFourth => reorder(self.codes[half], Order::EveryFourth),
                Order::EverySecond => reorder(self.codes[half], Order::EverySecond),
            });
            group.sums[half] = match encoding.offsets {
                true => (sums[half] as f32).to_bits(),
                false => sums[half].wrapping_mul(-i32::from(encoding.bias)) as u32,
            };
        }
        group
    }
}

impl Group {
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
fn quantize<S: Simd>(floats: &[f32], encodings: &[Encoding], groups: &mut [Group]) {
    /// The most that rounding can add to a sum of eight.
    const SLACK: u16 = 4;
    let strips = floats.as_chunks::<STRIP>().0;
    for (g, floats) in strips.iter().enumerate() {
        let mut largest = F::<S>::splat(f32::MIN_POSITIVE * 256.0);
        for floats in floats.chunks_exact(S::LANES) {
            largest = largest.max(F::load(floats).abs());
        }
        let largest = largest.max_lane();
        let rounded = Rounded::new::<S>(floats, largest / f32::from(TOP));
        for (e, encoding) in encodings.iter().enumerate() {
            let mut group = rounded.encode(encoding);
            if S::SUMS_IN_SHORTS
                && let Some(room) = encoding.room
                && let sum = group.largest_sum()
                && sum > room
            {
                let top = u32::from(TOP) * u32::from(room - SLACK) / u32::from(sum + SLACK);
                group = Rounded::new::<S>(floats, largest / top as f32).encode(encoding);
            }
            groups[e * strips.len() + g] = group;
        }
    }
}

/// Rows of inputs, one for each token.
pub(crate) struct Input {
    /// `[row][cols]`.
    floats: Buffer<f32>,
    /// `[row][encoding][cols / 32]`. In each row the paired inputs follow, if there are any.
    groups: Buffer<Group>,
    cols: usize,
    encodings: Vec<Encoding>,
    paired: bool,
    exact: bool,
}

fn takes_pairs(kind: BlockType) -> bool {
    matches!(kind, BlockType::F16 | BlockType::BF16)
}

impl Input {
    /// The room, in encodings, that inputs for matrices of these types need.
    pub fn room(kinds: impl IntoIterator<Item = BlockType>) -> usize {
        let kinds: Vec<_> = kinds.into_iter().collect();
        (PAIRED_ROOM * usize::from(kinds.iter().copied().any(takes_pairs)) + Encoding::distinct(kinds).len()).max(1)
    }

    /// Room for `values` inputs in all, each in up to `encodings` encodings.
    pub fn new(values: usize, encodings: usize) -> Result<Self> {
        Ok(Self {
            floats: zeroed(values)?,
            groups: zeroed(values / STRIP * encodings)?,
            cols: 0,
            encodings: Vec::new(),
            paired: false,
            exact: false,
        })
    }

    /// The memory that [`Input::new`] takes.
    pub fn bytes(values: usize, encodings: usize) -> usize {
        values * size_of::<f32>() + values / STRIP * encodings * size_of::<Group>()
    }

    /// Has `compute` write each of `rows` rows of `cols` floats, and prepares them for matrices of some types.
    pub fn fill(
        &mut self,
        machine: &Machine,
        (rows, cols): (usize, usize),
        kinds: impl IntoIterator<Item = BlockType>,
        compute: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let kinds: Vec<_> = kinds.into_iter().filter(|_| !machine.exact).collect();
        (self.cols, self.exact) = (cols, machine.exact);
        self.paired = rows >= super::MANY_TOKENS
            && kinds.iter().copied().any(takes_pairs)
            && with_simd!(machine.isa, S => S::DOTS_SHORTS);
        self.encodings = Encoding::distinct(kinds);
        let (stride, encodings, mut groups) = (self.stride(), &self.encodings, &mut self.groups[..]);
        let rows = self.floats[..rows * cols].chunks_mut(cols).enumerate();
        let rows = rows.map(|row| (row, groups.split_off_mut(..stride).expect("the scratch is planned for it")));
        machine.pool.for_each(rows, |((row, floats), groups)| {
            compute(*row, floats);
            let (groups, paired) = groups.split_at_mut(cols / STRIP * encodings.len());
            with_simd!(machine.isa, S => {
                if !groups.is_empty() {
                    quantize::<S>(floats, encodings, groups);
                }
                for (floats, run) in floats.chunks(RUN).zip(bytemuck::cast_slice_mut(paired).chunks_mut(RUN / 2 + 1)) {
                    run[floats.len() / 2] = round_row::<S>(floats, run);
                }
            });
        });
    }

    /// Groups in a row.
    fn stride(&self) -> usize {
        self.cols / STRIP * (self.encodings.len() + PAIRED_ROOM * usize::from(self.paired))
    }

    pub fn is_exact(&self) -> bool {
        self.exact
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub fn floats(&self, row: usize) -> &[f32] {
        &self.floats[row * self.cols..][..self.cols]
    }

    /// The rows in one encoding, if they were prepared in it.
    pub(super) fn quantized(&self, encoding: Encoding) -> Option<Quantized<'_>> {
        let (index, len) = (self.encodings.iter().position(|&e| e == encoding)?, self.cols / STRIP);
        Some(Quantized { groups: &self.groups[index * len..], stride: self.stride() })
    }

    /// The paired rows, if a type takes them and they were prepared.
    pub(super) fn paired(&self, kind: BlockType) -> Option<Paired<'_>> {
        (self.paired && takes_pairs(kind)).then(|| Paired {
            words: bytemuck::cast_slice(&self.groups[self.cols / STRIP * self.encodings.len()..]),
            stride: self.stride() * size_of::<Group>() / size_of::<f32>(),
        })
    }
}

/// Rows of inputs as [`pairs`](super::pairs): for each run, its pairs and then its unit.
#[derive(Clone, Copy)]
pub(super) struct Paired<'a> {
    words: &'a [f32],
    stride: usize,
}

impl<'a> Paired<'a> {
    /// The pairs and the unit of the run of `len` inputs from input `first`.
    #[inline(always)]
    pub fn run(self, row: u32, first: usize, len: usize) -> (&'a [f32], f32) {
        let run = &self.words[row as usize * self.stride + first / RUN * (RUN / 2 + 1)..][..=len / 2];
        (&run[..len / 2], run[len / 2])
    }
}

/// Rows of inputs in one encoding.
#[derive(Clone, Copy)]
pub(super) struct Quantized<'a> {
    groups: &'a [Group],
    stride: usize,
}

impl<'a> Quantized<'a> {
    /// `count` groups of a row, from group `first`.
    #[inline(always)]
    pub fn groups(self, row: u32, first: usize, count: usize) -> &'a [Group] {
        &self.groups[row as usize * self.stride + first..][..count]
    }

    /// Where those would start, for a prefetch.
    #[inline(always)]
    pub fn address(self, row: u32, first: usize) -> *const Group {
        self.groups.as_ptr().wrapping_add(row as usize * self.stride + first)
    }
}
