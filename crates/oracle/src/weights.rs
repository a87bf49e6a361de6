//! Reads weights from the file and applies them.

use rayon::prelude::*;
use redlite_gguf::Extent;
use redlite_model::{BlockDiagonal, Floats, Linear, Matrix};

use crate::math::{add, dot, rms_norm};
use crate::{Oracle, Result, decode, decode_into};

/// A thread reads this many rows at a time: enough to pay for the read, and few enough to stay in its cache.
const ROWS_PER_READ: usize = 64;

impl Oracle<'_> {
    /// `matrix · x`.
    pub fn multiply(&self, matrix: &Matrix, x: &[f64]) -> Result<Vec<f64>> {
        assert_eq!(x.len(), matrix.cols);
        let step = ROWS_PER_READ * matrix.row_bytes();
        let split = |run: Extent| (0..run.len).step_by(step).map(move |at| run.slice(at, step.min(run.len - at)));
        let runs: Vec<_> = matrix.extents.iter().copied().flat_map(split).collect();
        let runs_per_piece = if runs[0].len < matrix.row_bytes() { 2 * ROWS_PER_READ } else { 1 };
        let scale = f64::from(matrix.read_scale(&self.model.file)?);
        let products = runs.par_chunks(runs_per_piece).map(|piece| {
            let mut row = vec![0.0; matrix.cols];
            let product = |stored| {
                decode_into(matrix.kind, stored, &mut row);
                scale * dot(&row, x)
            };
            let stored = match piece {
                &[run] => self.read(run)?,
                halves => halves.iter().map(|&half| self.read(half)).collect::<Result<Vec<_>>>()?.concat(),
            };
            Ok(stored.chunks(matrix.row_bytes()).map(product).collect())
        });
        Ok(products.collect::<Result<Vec<Vec<f64>>>>()?.concat())
    }

    /// Each block times its own part of `x`.
    pub(crate) fn by_blocks(&self, diagonal: &BlockDiagonal, x: &[f64]) -> Result<Vec<f64>> {
        let parts =
            x.chunks(diagonal.matrix.cols).enumerate().map(|(block, x)| self.multiply(&diagonal.block(block), x));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    /// `matrix · x + bias`.
    pub(crate) fn linear(&self, Linear { matrix, bias }: &Linear, x: &[f64]) -> Result<Vec<f64>> {
        let product = self.multiply(matrix, x)?;
        Ok(if let Some(bias) = bias { add(&product, &self.floats(bias)?) } else { product })
    }

    /// One row of a matrix that is stored whole.
    pub(crate) fn row(&self, matrix: &Matrix, row: usize) -> Result<Vec<f64>> {
        let stored = self.read(matrix.extents[0].slice(row * matrix.row_bytes(), matrix.row_bytes()))?;
        let scale = f64::from(matrix.read_scale(&self.model.file)?);
        Ok(decode(matrix.kind, &stored).into_iter().map(|weight| scale * weight).collect())
    }

    pub(crate) fn floats(&self, floats: &Floats) -> Result<Vec<f64>> {
        Ok(decode(floats.kind, &self.read(floats.extent)?))
    }

    /// The RMS norm of each piece of `x` that is as long as `weights`: of the whole, or of each head.
    pub(crate) fn norm(&self, x: &[f64], weights: &Floats) -> Result<Vec<f64>> {
        let (weights, epsilon) = (self.floats(weights)?, self.model.shape.epsilon.into());
        Ok(x.chunks(weights.len()).flat_map(|piece| rms_norm(piece, &weights, epsilon)).collect())
    }

    /// The same without weights, for pieces of a length.
    pub(crate) fn plain_norm(&self, x: &[f64], len: usize) -> Vec<f64> {
        x.chunks(len).flat_map(|piece| rms_norm(piece, &vec![1.0; len], self.model.shape.epsilon.into())).collect()
    }

    fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = vec![0; extent.len];
        self.model.file.read(extent, &mut bytes).map(|()| bytes)
    }
}
