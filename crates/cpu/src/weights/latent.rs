//! The weights of latent attention, and where its products lie in a token's row of the workspace.

use redlite_backend::{CompressorTapes, Result, Tapes};
use redlite_model::{self as model, BlockDiagonal, CompressorNorm, CompressorShape, IndexerShape, LatentShape, Matrix};

use super::arena::slices;
use super::{Dense, Loader};
use crate::matmul::ROW_STEP;

pub(crate) struct Latent {
    pub shape: LatentShape,
    pub tapes: Tapes,
    pub columns: Columns,
    /// As in [`model::LatentAttention::inputs`].
    pub inputs: Vec<Dense>,
    /// As in [`model::LatentAttention::queries`].
    pub queries: Vec<Dense>,
    /// One for each head, or none.
    pub absorb: Vec<Dense>,
    /// One for each block.
    pub values: Vec<Dense>,
    pub output: Dense,
    pub query_norm: Vec<f32>,
    pub latent_norm: Vec<f32>,
    /// Empty if there are none.
    pub sinks: Vec<f32>,
    /// Its own, and its indexer's.
    pub compressors: [Option<Compressor>; 2],
    pub indexer: Option<IndexerShape>,
}

pub(crate) struct Compressor {
    pub shape: CompressorShape,
    pub tapes: CompressorTapes,
    /// Of its values, which its gates follow.
    pub column: usize,
    /// `[place in a group][width]`.
    pub position_bias: Vec<f32>,
    pub norm: Norm,
}

/// A [`CompressorNorm`], loaded.
pub(crate) enum Norm {
    Rows(Vec<f32>),
    Values { weights: Vec<f32>, bias: Vec<f32>, epsilon: f32 },
}

/// Where each part of a token's row starts. It begins with the queries' low rank.
#[derive(Clone, Copy)]
pub(crate) struct Columns {
    pub latent: usize,
    compressors: [usize; 2],
    pub index_weights: usize,
    /// The query heads as `query_up` gives them. What is made of their results replaces them.
    pub raised: usize,
    pub index_queries: usize,
    /// The query heads as wide as a latent.
    pub queries: usize,
    /// The whole row.
    pub stride: usize,
}

impl Columns {
    pub fn new(attention: &model::LatentAttention) -> Self {
        let width = |matrix: &Matrix| matrix.rows.next_multiple_of(ROW_STEP);
        let [own, keys] = attention.compressors().map(|found| found.map_or(0, |found| 2 * found.shape.width()));
        let (latent, raised) = (attention.query_down.rows, attention.inputs().map(width).sum());
        let (pooled, end) = (latent + attention.shape.dim, raised + attention.queries().map(width).sum::<usize>());
        let absorbed = attention.absorb.as_ref().map(|absorb| absorb.matrix.rows);
        Self {
            latent,
            compressors: [pooled, pooled + own],
            index_weights: pooled + own + keys,
            raised,
            index_queries: raised + attention.query_up.rows,
            queries: if absorbed.is_some() { end } else { raised },
            stride: (end + absorbed.unwrap_or(0)).max(raised + attention.values.matrix.rows),
        }
    }
}

impl<'a> Loader<'a> {
    pub(super) fn latent(&mut self, attention: &'a model::LatentAttention) -> Result<Latent> {
        let (tapes, columns) = (Tapes::new(attention), Columns::new(attention));
        let [own, keys] = [0, 1].map(|which| {
            let found = attention.compressors()[which].zip(tapes.compressors[which]);
            found.map(|(compressor, tapes)| self.compressor(compressor, tapes, columns.compressors[which])).transpose()
        });
        Ok(Latent {
            shape: attention.shape,
            tapes,
            columns,
            inputs: attention.inputs().map(|matrix| self.place(matrix)).collect(),
            queries: attention.queries().map(|matrix| self.place(matrix)).collect(),
            absorb: attention.absorb.as_ref().map_or(Vec::new(), |absorb| self.blocks(absorb)),
            values: self.blocks(&attention.values),
            output: self.place(&attention.output),
            query_norm: self.floats(&attention.query_norm)?,
            latent_norm: self.floats(&attention.latent_norm)?,
            sinks: self.or_empty(&attention.sinks)?,
            compressors: [own?, keys?],
            indexer: attention.indexer.as_ref().map(|indexer| indexer.shape),
        })
    }

    fn blocks(&mut self, BlockDiagonal { matrix, blocks }: &'a BlockDiagonal) -> Vec<Dense> {
        let whole = self.place(matrix);
        slices(matrix.rows, matrix.rows / blocks).map(|rows| whole.row_slice(&rows)).collect()
    }

    fn compressor(&self, compressor: &model::Compressor, tapes: CompressorTapes, column: usize) -> Result<Compressor> {
        let norm = match compressor.norm {
            CompressorNorm::Rows(ref weights) => Norm::Rows(self.floats(weights)?),
            CompressorNorm::Values(ref norm, epsilon) => {
                Norm::Values { weights: self.floats(&norm.weights)?, bias: self.floats(&norm.bias)?, epsilon }
            }
        };
        let position_bias = self.decoded(&compressor.position_bias)?;
        Ok(Compressor { shape: compressor.shape, tapes, column, position_bias, norm })
    }
}
