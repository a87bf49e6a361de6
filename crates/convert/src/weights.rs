//! Turns rows of a checkpoint's tensors into rows of a GGUF file's.

use std::ops::Range;

use half::{bf16, f16};
use redlite_gguf::BlockType;

use crate::Error;
use crate::checkpoint::StoredTensor;

/// A piece then stays in a core's cache while it is converted.
const WEIGHTS_PER_PIECE: usize = 1 << 17;

/// A tensor to write.
pub(crate) struct Planned<'a> {
    pub name: String,
    pub kind: BlockType,
    /// Row length first.
    pub shape: Vec<usize>,
    pub source: &'a StoredTensor,
    /// The rows of the source that it holds, in order.
    pub rows: Vec<Range<usize>>,
}

impl Planned<'_> {
    /// Its rows, in runs that are small enough to convert at once.
    pub fn pieces(&self) -> Vec<Range<usize>> {
        let step = WEIGHTS_PER_PIECE.div_ceil(self.shape[0]);
        self.rows
            .iter()
            .flat_map(|run| run.clone().step_by(step).map(move |row| row..run.end.min(row + step)))
            .collect()
    }

    /// The stored bytes of some rows of the source.
    pub fn convert(&self, rows: &Range<usize>) -> Result<Vec<u8>, Error> {
        let weights = self.source.read(rows.start * self.shape[0]..rows.end * self.shape[0])?;
        Ok(match self.kind {
            BlockType::Q8_0 => weights.as_chunks().0.iter().map(q8_0).collect::<Vec<_>>().into_flattened(),
            BlockType::BF16 => weights.iter().flat_map(|&weight| bf16::from_f32(weight).to_le_bytes()).collect(),
            _ => weights.iter().flat_map(|weight| weight.to_le_bytes()).collect(),
        })
    }
}

/// The largest weight becomes ±127, and halves round away from zero, as in ggml.
fn q8_0(weights: &[f32; 32]) -> [u8; 34] {
    // Finite magnitudes order as their bits do, and integers vectorise where `f32::max` does not.
    let scale = f32::from_bits(weights.iter().fold(0, |top, weight| top.max(weight.abs().to_bits()))) / 127.0;
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let mut block = [0; 34];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (byte, weight) in block[2..].iter_mut().zip(weights) {
        // Baseline x86-64 has no instruction for `round`.
        *byte = (weight * inverse + 0.5f32.next_down().copysign(*weight)) as i8 as u8;
    }
    block
}
