//! Makes the [`Packed`] form of a dense matrix.

use std::mem::MaybeUninit;

use redlite_gguf::BlockType;

use super::panel::{Ahead, Panel, unpack};
use super::weights::Weights;
use crate::formats::{Format, Packable, Packed, STRIP, with_format, with_packable};
use crate::simd::{Isa, Simd, with_simd};

/// Packs a stored matrix for one instruction set. `into` is aligned for floats.
pub(crate) fn pack(isa: Isa, stored: Weights, into: &mut [u8]) {
    let into = bytemuck::cast_slice_mut(into);
    with_simd!(isa, S => with_packable!(stored.kind, Q => pack_as::<S, Q>(stored, into), else unreachable!()));
}

#[inline(always)]
fn pack_as<S: Simd, Q: Packable>(stored: Weights, into: &mut [f32]) {
    const BLOCK: usize = 256;
    let (stride, mut blocks) =
        (stored.row_bytes(), into.chunks_exact_mut(S::LANES * Packed::<Q>::BYTES / size_of::<f32>()));
    let (room, mut ahead) = (
        &mut [const { MaybeUninit::uninit() }; BLOCK / STRIP],
        Ahead::new(stored.data, S::LANES * stride, stored.data),
    );
    for rows in stored.data.chunks(S::LANES * stride) {
        for first in (0..stored.cols).step_by(BLOCK) {
            for (strip, block) in
                unpack::<S, Q>(Panel { rows, stride }, first..first + BLOCK, &mut ahead, room).iter().zip(&mut blocks)
            {
                Packed::<Q>::pack(strip, block);
            }
        }
    }
}
