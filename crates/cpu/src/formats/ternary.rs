//! The IQ1 formats, in blocks of 256. A weight is a level of -1, 0 or 1 from a grid, moved up or down by an eighth, times
//! an odd factor up to 15 and the block's scale.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

use std::marker::PhantomData;

use redlite_gguf::{BlockType, codebook};

use super::grids::look_up;
use super::{Block, Class, Codes, Format, Order, Packable, Scaling, Strip, field};
use crate::simd::{Book, F, Simd, U};

static BOOK: Book<2048> = Book::new(&codebook::IQ1);

/// What makes up a strip.
pub(crate) struct Parts<S: Simd> {
    /// An eighth of the block's scale.
    eighth: F<S>,
    /// For each half, in bits 1 to 3: its factor, less 1.
    factors: [U<S>; 2],
    /// For each half: two entries of the grid, whose fields of 2 bits are the levels plus 1.
    entries: [S::Words; 2],
    /// A byte for each entry, which has the bit `down_bit` if its weights are moved down.
    down: U<S>,
    down_bit: usize,
}

impl<S: Simd> Parts<S> {
    #[inline(always)]
    fn factor(&self, half: usize) -> U<S> {
        self.factors[half] & 14 | 1
    }

    /// For each half, bytes that are `1 << bit` for the weights that are moved up.
    #[inline(always)]
    fn moves(&self, bit: usize) -> [U<S>; 2] {
        let up = (self.down >> (self.down_bit - bit) ^ u32::MAX) & 0x0101_0101 << bit;
        [up.pick([0, 0, 1, 1]), up.pick([2, 2, 3, 3])]
    }
}

pub(crate) trait Ternary: 'static {
    const KIND: BlockType;
    type Class: Class;

    /// Gives the parts of all the block's strips, in order. `Q` is this format or its [`Folded`] form.
    fn parts<S: Simd, Q: Format>(block: Block<S, Q>, emit: impl FnMut(Parts<S>));
}

/// A code counts eighths.
impl<T: Ternary> Format for T {
    const KIND: BlockType = <T as Ternary>::KIND;
    const BIAS: u8 = 9;
    const ORDER: Order = Order::EveryFourth;
    type Class = <T as Ternary>::Class;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        T::parts(
            block,
            #[inline(always)]
            |parts| {
                let moves = parts.moves(1);
                let strip = Strip::new(
                    [parts.factor(0).to_float(), parts.factor(1).to_float()],
                    #[inline(always)]
                    |i| U(parts.entries[i / 4]).byte_fields(i % 4 * 2, 2) << 3 | moves[i / 4],
                );
                emit(Strip { common: parts.eighth, ..strip });
            },
        );
    }
}

impl<T: Ternary> Packable for T {
    const CODES: [u8; 16] = [0, 2, 8, 10, 16, 18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
}

/// A format with its factors multiplied into the codes, for products with many tokens.
///
/// A weight is an odd number of eighths up to 135. Half of that number, moved up by [`FOLDED_BIAS`], is a byte. So the
/// weights stay exactly what they were, and a block's products need no scale until its end.
pub(crate) struct Folded<T>(PhantomData<T>);

pub(crate) const FOLDED_BIAS: f32 = 67.5;
pub(crate) type FoldedCodes = Codes<135, 32, false, { Scaling::Folded as u8 }>;

impl<T: Ternary> Format for Folded<T> {
    const KIND: BlockType = <T as Ternary>::KIND;
    const BIAS: u8 = 0;
    const ORDER: Order = Order::EveryFourth;
    type Class = FoldedCodes;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        /// For each factor, the code of level -1 moved down.
        const LEAST: [u8; 16] = [0, 63, 0, 54, 0, 45, 0, 36, 0, 27, 0, 18, 0, 9, 0, 0];
        T::parts(
            block,
            #[inline(always)]
            |parts| {
                let moves = parts.moves(0);
                let strip = Strip::new(
                    [F::splat(1.0); 2],
                    #[inline(always)]
                    |i| {
                        // A level is worth four times the factor, and a move once. No byte carries into the next.
                        let (factor, levels) = (parts.factor(i / 4), U(parts.entries[i / 4]) >> (i / 2 % 2 * 4));
                        let once = factor.pick([0, 1, 0, 1]);
                        let least = factor.pick([0; 4]).translate(LEAST) + moves[i / 4].multiply_shorts(once);
                        match i % 2 {
                            0 => (levels & 0x0303_0303).multiply_shorts(once << 2) + least,
                            _ => (levels & 0x0c0c_0c0c).multiply_shorts(once) + least,
                        }
                    },
                );
                emit(Strip { common: parts.eighth + parts.eighth, ..strip });
            },
        );
    }
}

/// Scale, the indexes' low bytes, and for each strip 16 bits: the indexes' high 3 bits, a factor, the move.
pub(crate) struct IQ1_S;

impl Ternary for IQ1_S {
    const KIND: BlockType = BlockType::IQ1_S;
    type Class = Codes<32, 32, false, { Scaling::Whole as u8 }>;

    #[inline(always)]
    fn parts<S: Simd, Q: Format>(block: Block<S, Q>, mut emit: impl FnMut(Parts<S>)) {
        let (eighth, low, rest) = (block.scale() * 0.125, block.words::<8>(2), block.tail());
        look_up(
            &BOOK,
            #[inline(always)]
            |i| (low[i], field(&rest, 16, i).spread(3)),
            #[inline(always)]
            |s, entries| {
                let rest = field(&rest, 16, s);
                emit(Parts { eighth, factors: [rest >> 11; 2], entries, down: rest.pick([1; 4]), down_bit: 7 });
            },
        );
    }
}

/// The indexes' low bytes, a nibble for each with its high 3 bits and its move, then four times 16 bits that
/// hold four factors and a quarter of the scale.
pub(crate) struct IQ1_M;

impl Ternary for IQ1_M {
    const KIND: BlockType = BlockType::IQ1_M;
    type Class = Codes<32, 16, false, { Scaling::Whole as u8 }>;

    #[inline(always)]
    fn parts<S: Simd, Q: Format>(block: Block<S, Q>, mut emit: impl FnMut(Parts<S>)) {
        let (low, [_, _, nibbles @ .., a, b]) = (block.words::<8>(0), block.words::<8>(24));
        let eighth = (a >> 12 & 0x000f | a >> 24 & 0x00f0 | b >> 4 & 0x0f00 | b >> 16 & 0xf000).half(0) * 0.125;
        let mut high = low;
        for (s, high) in high.iter_mut().enumerate() {
            let first = s as u8 % 2 * 2;
            let doubled = nibbles[s / 2].pick([first, first, first + 1, first + 1]);
            *high = doubled.blend(doubled >> 4, 0x00ff_00ff);
        }
        look_up(
            &BOOK,
            #[inline(always)]
            |i| (low[i], high[i].byte_fields(0, 3)),
            #[inline(always)]
            |s, entries| {
                let (word, first) = ([a, b][s / 4], s / 2 % 2 * 16 + s % 2 * 6);
                let factors = [if first == 0 { word << 1 } else { word >> (first - 1) }, word >> (first + 2)];
                emit(Parts { eighth, factors, entries, down: high[s], down_bit: 3 });
            },
        );
    }
}
