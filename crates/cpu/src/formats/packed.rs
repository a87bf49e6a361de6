//! Grid formats with their look-ups already done.
//!
//! Without byte permutations across registers, looking up the grid is most of a product's time. A dense matrix can
//! instead be kept as its strips, with a nibble for each code: the same weights in about 2.4 times the bytes, for a
//! third of the work.

use std::marker::PhantomData;

use redlite_gguf::BlockType;

use super::{Block, Class, Format, Order, Scaling, Strip};
use crate::simd::{Simd, U};

/// A format with at most 16 codes, which differ in their highest four bits.
pub(crate) trait Packable: Format {
    /// Every code, in any order, and any of them more than once.
    const CODES: [u8; 16];
}

/// One strip of a panel to a block: four vectors of nibbles, then a vector for each scale, the common one last.
pub(crate) struct Packed<Q>(PhantomData<Q>);

impl<Q: Packable> Packed<Q> {
    const SCALES: usize = if Q::Class::HALVES { 2 } else { 1 };
    const HAS_COMMON: bool = matches!(Q::Class::SCALING, Scaling::Whole);

    /// The low bits that a code can do without, and the code that each nibble stands for.
    const NIBBLES: (usize, [u8; 16]) = {
        let (mut all, mut i) = (0, 0);
        while i < 16 {
            (all, i) = (all | Q::CODES[i], i + 1);
        }
        let (dropped, mut table) = (all.ilog2() as usize - 3, [0; 16]);
        while i > 0 {
            i -= 1;
            let code = &mut table[Q::CODES[i] as usize >> dropped];
            assert!(*code == 0 || *code == Q::CODES[i]);
            *code = Q::CODES[i];
        }
        (dropped, table)
    };

    /// Writes a strip as one block.
    #[inline(always)]
    pub fn pack<S: Simd>(strip: &Strip<S>, block: &mut [f32]) {
        for (i, out) in block.chunks_exact_mut(S::LANES).enumerate() {
            if i < 4 {
                let (first, second) = (U::<S>(strip.codes[0][i]), U::<S>(strip.codes[1][i]));
                (first.byte_fields(Self::NIBBLES.0, 4) | second.byte_fields(Self::NIBBLES.0, 4) << 4).cast().store(out);
            } else if i < 4 + Self::SCALES {
                strip.scales[i - 4].store(out);
            } else {
                strip.common.store(out);
            }
        }
    }
}

impl<Q: Packable> Format for Packed<Q> {
    const KIND: BlockType = Q::KIND;
    const STRIPS: usize = 1;
    const BYTES: usize = 4 * (4 + Self::SCALES + Self::HAS_COMMON as usize);
    const INTERLEAVED: bool = true;
    const BIAS: u8 = Q::BIAS;
    const ORDER: Order = Q::ORDER;
    type Class = Q::Class;

    #[inline(always)]
    fn decode<S: Simd>(block: Block<S, Self>, mut emit: impl FnMut(Strip<S>)) {
        let scales = [block.vector(4).cast(), block.vector(3 + Self::SCALES).cast()];
        let strip = Strip::new(
            scales,
            #[inline(always)]
            |i| block.vector(i % 4).byte_fields(i / 4 * 4, 4).translate(Self::NIBBLES.1),
        );
        emit(if Self::HAS_COMMON { Strip { common: block.vector(4 + Self::SCALES).cast(), ..strip } } else { strip });
    }
}

/// Evaluates `$packable` with `$Q` naming the format of a block type that can be packed, or else `$other`.
macro_rules! with_packable {
    ($kind:expr, $Q:ident => $packable:expr, else $other:expr) => {
        with_format!(@ $kind, $Q, $packable, $other, IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S)
    };
}
pub(crate) use with_packable;
