//! Floats as pairs of 16-bit integers, which multiply at twice the rate. A pair is kept in the bits of a float.
//!
//! Each factor of a dot product is scaled to a Euclidean length of [`LENGTH`]. Then every element fits in 16 bits and
//! every sum in 32. Rounding moves a vector of 256 by 1.4e-4 of its length, which is less than storing it as F16 does.

use redlite_gguf::BlockType;

use super::float::load_weights;
use crate::simd::{F, Simd, U};

const LENGTH: f32 = 32_000.0;

/// What 1 stands for in a vector whose squares have this sum. What is not a number stays so.
#[inline(always)]
pub(crate) fn unit(squares: f32) -> f32 {
    // Squares below the normal range may have been lost, and this outweighs them all.
    const FLOOR: f32 = f32::MIN_POSITIVE * 65_536.0;
    (squares + FLOOR).sqrt() * LENGTH.recip()
}

#[inline(always)]
pub(crate) fn pair<S: Simd>(low: F<S>, high: F<S>) -> U<S> {
    low.round().blend(high.round() << 16, 0xffff)
}

/// Pairs each element of an even vector of a row with the same of the next. Gives the row's unit.
#[inline(always)]
pub(crate) fn round_row<S: Simd>(row: &[f32], pairs: &mut [f32]) -> f32 {
    let unit = unit_of::<S>(BlockType::F32, bytemuck::cast_slice(row));
    round::<S>(BlockType::F32, bytemuck::cast_slice(row), unit, pairs);
    unit
}

/// The first half of [`round_row`], for a row of any float type.
#[inline(always)]
pub(super) fn unit_of<S: Simd>(kind: BlockType, row: &[u8]) -> f32 {
    let (mut squares, step) = ([F::<S>::splat(0.0); 2], kind.bytes_for(S::LANES));
    for two in row.chunks_exact(2 * step) {
        for (v, squares) in squares.iter_mut().enumerate() {
            let vector = load_weights::<S>(kind, &two[v * step..]);
            *squares = vector.mul_add(vector, *squares);
        }
    }
    unit((squares[0] + squares[1]).sum())
}

/// The second half.
#[inline(always)]
pub(super) fn round<S: Simd>(kind: BlockType, row: &[u8], unit: f32, pairs: &mut [f32]) {
    let step = kind.bytes_for(S::LANES);
    for (two, pairs) in row.chunks_exact(2 * step).zip(pairs.chunks_exact_mut(S::LANES)) {
        let (low, high) = (load_weights::<S>(kind, two), load_weights::<S>(kind, &two[step..]));
        pair(low * unit.recip(), high * unit.recip()).cast().store(pairs);
    }
}
