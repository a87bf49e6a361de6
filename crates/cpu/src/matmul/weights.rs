//! A matrix as the kernels see it.

use redlite_gguf::BlockType;

use crate::formats::{Format, Packed, STRIP, with_format, with_packable};
use crate::simd::{F, MAX_LANES, Simd, U};

/// Kernels take rows in multiples of this, so matrices are padded to it.
pub(crate) const ROW_STEP: usize = 2 * MAX_LANES;

/// A matrix with a multiple of [`ROW_STEP`] rows.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub kind: BlockType,
    pub cols: usize,
    pub data: &'a [u8],
    /// Whether the data is [`Packed`] rather than as stored.
    pub packed: bool,
}

impl Weights<'_> {
    pub fn row_bytes(&self) -> usize {
        let packed = if self.packed { packed_row_bytes(self.kind, self.cols) } else { None };
        packed.unwrap_or(self.kind.bytes_for(self.cols))
    }
}

/// Bytes in a packed row, if matrices of this type can be packed.
pub(crate) fn packed_row_bytes(kind: BlockType, cols: usize) -> Option<usize> {
    with_packable!(kind, Q => Some(cols / STRIP * Packed::<Q>::BYTES), else None)
}

/// A vector of weights of a float type.
#[inline(always)]
pub(super) fn load_weights<S: Simd>(kind: BlockType, bytes: &[u8]) -> F<S> {
    match kind {
        BlockType::F32 => U(S::load_words(bytes)).cast(),
        BlockType::BF16 => U(S::load_high_shorts(bytes)).cast(),
        _ => F(S::load_half(bytes)),
    }
}
