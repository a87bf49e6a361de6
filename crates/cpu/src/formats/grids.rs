//! The IQ2 and IQ3 formats, whose weights come from a grid, eight or four at a time. Blocks hold 256 weights.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

use redlite_gguf::BlockType;
use redlite_gguf::codebook::{self, Grid};

use super::{Block, Codes, Format, LongCodes, Order, Packable, Strip, biased, field};
use crate::simd::{Book, F, Simd, U};

static IQ2_XXS_BOOK: Book<256> = Book::new(&codebook::IQ2_XXS);
static IQ2_XS_BOOK: Book<512> = Book::new(&codebook::IQ2_XS);
static IQ2_S_BOOK: Book<1024> = Book::new(&codebook::IQ2_S);
static IQ3_XXS_BOOK: Book<256> = Book::new(&codebook::IQ3_XXS);
static IQ3_S_BOOK: Book<512> = Book::new(&codebook::IQ3_S);

/// Looks up eight vectors of indexes. `index(i)` gives the low bytes and the high bytes of vector `i`.
#[inline(always)]
pub(super) fn look_up<S: Simd, const N: usize>(
    book: &Book<N>,
    index: impl Fn(usize) -> (U<S>, U<S>),
    found: impl FnMut(usize, [S::Words; 2]),
) {
    let (mut low, mut high) = ([S::splat_word(0); 8], [S::splat_word(0); 8]);
    for i in 0..8 {
        (U(low[i]), U(high[i])) = index(i);
    }
    S::look_up(book, &low, &high, found);
}

/// [`look_up`] for grids of four weights, where a strip takes two vectors of indexes.
#[inline(always)]
fn look_up_pairs<S: Simd, const N: usize>(
    book: &Book<N>,
    index: impl Fn(usize) -> (U<S>, U<S>),
    mut found: impl FnMut(usize, [[S::Words; 2]; 2]),
) {
    let mut first = [S::splat_word(0); 2];
    look_up(
        book,
        index,
        #[inline(always)]
        |i, entries| if i % 2 == 0 { first = entries } else { found(i / 2, [first, entries]) },
    );
}

/// The codes of a grid's levels, and from 8 on those of their negatives.
const fn signed_codes(grid: &Grid, bias: u8) -> [u8; 16] {
    let mut levels = [0; 16];
    let mut i = 0;
    while i < 8 {
        levels[i] = grid.levels[i % grid.levels.len()];
        levels[8 + i] = -levels[i];
        i += 1;
    }
    biased(levels, bias)
}

/// Completes bytes of seven signs with the eighth, which makes the number of negative weights even.
#[inline(always)]
fn with_parity<S: Simd>(seven: U<S>) -> U<S> {
    U(S::with_parity(seven.0))
}

/// `scale × (2 × factor + 1)`, as every format here has it.
#[inline(always)]
fn odd<S: Simd>(scale: F<S>, factor: U<S>) -> F<S> {
    factor.to_float().mul_add(scale + scale, scale)
}

const IQ2_BIAS: u8 = 43;

/// A strip of an IQ2 format, with a byte of signs for each of its four entries.
#[inline(always)]
fn iq2<S: Simd>(scales: [F<S>; 2], entries: [S::Words; 2], signs: U<S>) -> Strip<S> {
    let codes = &const { signed_codes(&codebook::IQ2_XXS, IQ2_BIAS) };
    let halves = [S::signed_levels(entries[0], signs.0, 0, codes), S::signed_levels(entries[1], signs.0, 1, codes)];
    Strip::new(
        scales,
        #[inline(always)]
        |i| U(halves[i / 4][i % 4]),
    )
}

/// A strip of an IQ3 format, with a byte of signs for each two of its eight entries.
#[inline(always)]
fn iq3<S: Simd>(scale: F<S>, entries: [[S::Words; 2]; 2], signs: U<S>, codes: [u8; 16]) -> Strip<S> {
    Strip::new(
        [scale; 2],
        #[inline(always)]
        |i| {
            let levels = U(entries[i / 4][i / 2 % 2]).byte_fields(i % 2 * 4, 4);
            levels.add_where(signs.pick([i as u8 / 2; 4]), 0x4010_0401 << (i % 2), 8).translate(codes)
        },
    )
}

/// Scale, and for each strip four indexes, then four times seven signs and a factor.
pub(crate) struct IQ2_XXS;

impl Format for IQ2_XXS {
    const KIND: BlockType = BlockType::IQ2_XXS;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: Order = Order::EveryFourth;
    type Class = LongCodes<86, 32>;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        let (scale, words) = (block.scale() * 0.125, block.words::<16>(2));
        look_up(
            &IQ2_XXS_BOOK,
            #[inline(always)]
            |i| (words[2 * i], U::splat(0)),
            #[inline(always)]
            |s, entries| {
                let rest = words[2 * s + 1];
                emit(iq2([odd(scale, rest >> 28); 2], entries, with_parity(rest.spread(7))));
            },
        );
    }
}

/// Scale, 16 bits for each entry (an index of 9, then seven signs), 16 factors.
pub(crate) struct IQ2_XS;

impl Format for IQ2_XS {
    const KIND: BlockType = BlockType::IQ2_XS;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: Order = Order::EveryFourth;
    type Class = LongCodes<86, 16>;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        let (scale, mut words, factors) = (block.scale() * 0.125, block.words::<16>(2), block.tail());
        // Each strip's two words become the four low bytes and the four high bytes.
        for [a, b] in words.as_chunks_mut().0 {
            (*a, *b) = (
                a.pick([0, 2, 0, 2]).blend(b.pick([0, 2, 0, 2]), 0xffff),
                a.pick([1, 3, 1, 3]).blend(b.pick([1, 3, 1, 3]), 0xffff),
            );
        }
        look_up(
            &IQ2_XS_BOOK,
            #[inline(always)]
            |i| (words[2 * i], words[2 * i + 1].byte_fields(0, 1)),
            #[inline(always)]
            |s, entries| {
                let factors = field(&factors[2..], 8, s);
                emit(iq2(
                    [odd(scale, factors & 15), odd(scale, factors >> 4)],
                    entries,
                    with_parity(words[2 * s + 1].byte_fields(1, 7)),
                ));
            },
        );
    }
}

/// Scale, the indexes' low bytes, signs, the indexes' high 2 bits, 16 factors.
pub(crate) struct IQ2_S;

impl Format for IQ2_S {
    const KIND: BlockType = BlockType::IQ2_S;
    const BIAS: u8 = IQ2_BIAS;
    const ORDER: Order = Order::EveryFourth;
    type Class = LongCodes<86, 16>;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        let (scale, words, rest) = (block.scale() * 0.125, block.words::<16>(2), block.tail());
        look_up(
            &IQ2_S_BOOK,
            #[inline(always)]
            |i| (words[i], field(&rest, 8, i).spread(2)),
            #[inline(always)]
            |s, entries| {
                let factors = field(&rest[2..], 8, s);
                emit(iq2([odd(scale, factors & 15), odd(scale, factors >> 4)], entries, words[8 + s]));
            },
        );
    }
}

/// Scale, indexes, and for each strip four times seven signs and a factor.
pub(crate) struct IQ3_XXS;

impl Format for IQ3_XXS {
    const KIND: BlockType = BlockType::IQ3_XXS;
    const BIAS: u8 = 62;
    const ORDER: Order = Order::EverySecond;
    type Class = Codes<127, 32>;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        let (scale, codes) = (block.scale() * 0.25, const { signed_codes(&codebook::IQ3_XXS, Self::BIAS) });
        for part in 0..2 {
            let (low, rest) = (block.words::<8>(2 + 32 * part), block.words::<4>(66 + 16 * part));
            look_up_pairs(
                &IQ3_XXS_BOOK,
                #[inline(always)]
                |i| (low[i], U::splat(0)),
                #[inline(always)]
                |j, entries| {
                    let rest = rest[j];
                    emit(iq3(odd(scale, rest >> 28), entries, with_parity(rest.spread(7)), codes));
                },
            );
        }
    }
}

/// Scale, the indexes' low bytes, their high bits, signs, eight factors.
pub(crate) struct IQ3_S;

impl Format for IQ3_S {
    const KIND: BlockType = BlockType::IQ3_S;
    const BIAS: u8 = 15;
    const ORDER: Order = Order::EverySecond;
    type Class = Codes<32, 32>;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        let (scale, codes) = (block.scale(), const { signed_codes(&codebook::IQ3_S, Self::BIAS) });
        let (high, factors) = (block.words::<4>(66), block.tail()[3]);
        for (part, high) in high[..2].iter().enumerate() {
            let (low, signs) = (block.words::<8>(2 + 32 * part), block.words::<4>(74 + 16 * part));
            look_up_pairs(
                &IQ3_S_BOOK,
                #[inline(always)]
                |i| (low[i], U::splat(0).add_where(high.pick([i as u8 / 2; 4]), 0x0804_0201 << (i % 2 * 4), 1)),
                #[inline(always)]
                |j, entries| {
                    let signs = signs[j];
                    emit(iq3(odd(scale, factors.field(16 * part + 4 * j, 4)), entries, signs, codes));
                },
            );
        }
    }
}

macro_rules! packable {
    ($($($format:ident)+: $codes:expr;)*) => {$($(
        impl Packable for $format {
            const CODES: [u8; 16] = $codes;
        }
    )+)*};
}

packable! {

    IQ2_XXS IQ2_XS IQ2_S: signed_codes(&codebook::IQ2_XXS, IQ2_BIAS);
    IQ3_XXS: signed_codes(&codebook::IQ3_XXS, Self::BIAS);
    IQ3_S: signed_codes(&codebook::IQ3_S, Self::BIAS);
}
