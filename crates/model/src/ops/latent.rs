//! Attention in which all heads read one row for each token, its latent, as both key and value.

use super::indexer::IndexerShape;
use super::rope::Rope;
use crate::LayerNorm;
use crate::weights::{BlockDiagonal, Floats, Matrix};

/// With `r = rms(query_down · y, query_norm)`, the query heads are `query_up · r`, and a token's latent is
/// `rms(latent · y, latent_norm)`. One softmax for each head covers all that the token sees:
///
/// | It has | It sees |
/// |---|---|
/// | A window | Those latents, and the rows of any compressor: all, or those that an indexer chooses |
/// | None | The latents of the groups that an indexer chooses, and those after the last finished group |
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct LatentAttention {
    pub shape: LatentShape,
    pub query_down: Matrix,
    pub query_norm: Floats,
    pub query_up: Matrix,
    /// Takes each query head to the latent's width. Without it a head has that, and gets an RMS norm without weights.
    pub absorb: Option<BlockDiagonal>,
    pub latent: Matrix,
    pub latent_norm: Floats,
    /// As in [`Attention`](crate::Attention).
    pub sinks: Option<Floats>,
    pub compressor: Option<Compressor>,
    pub indexer: Option<LatentIndexer>,
    /// Takes the heads' results, one or several heads to a block.
    pub values: BlockDiagonal,
    /// From those back to the residual stream.
    pub output: Matrix,
}

/// The sizes and constants of a [`LatentAttention`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentShape {
    /// Query heads.
    pub heads: usize,
    /// Width of a latent: a multiple of 32, at most [`LatentShape::MAX_DIM`].
    pub dim: usize,
    /// Multiplies each product of a query and a row.
    pub score_scale: f32,
    /// It turns the *last* dimensions of queries, latents and pooled rows, the indexer's too. Each head's result is
    /// turned back by the query's position.
    pub rope: Option<Rope>,
    /// A token sees only this many latents, its own included.
    pub window: Option<usize>,
    /// Whether it must keep everything in pages, as an MTP head does, which takes no snapshots.
    pub is_stateless: bool,
}

impl LatentShape {
    /// Kernels keep a few rows in the first-level cache.
    pub const MAX_DIM: usize = 512;
}

impl LatentAttention {
    /// Its own compressor, and its indexer's.
    pub fn compressors(&self) -> [Option<&Compressor>; 2] {
        [self.compressor.as_ref(), self.indexer.as_ref().map(|indexer| &indexer.keys)]
    }

    /// Those that read the block's input: `query_down`, `latent`, each compressor's two, and the indexer's weights.
    pub fn inputs(&self) -> impl Iterator<Item = &Matrix> {
        let pooled = self.compressors().into_iter().flatten().flat_map(|found| [&found.value, &found.gate]);
        [&self.query_down, &self.latent]
            .into_iter()
            .chain(pooled)
            .chain(self.indexer.iter().map(|found| &found.weights))
    }

    /// Those that read `r`: `query_up`, and the indexer's queries.
    pub fn queries(&self) -> impl Iterator<Item = &Matrix> {
        [&self.query_up].into_iter().chain(self.indexer.iter().map(|indexer| &indexer.query))
    }

    /// All that it multiplies by.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let diagonals = self.absorb.iter().chain([&self.values]).map(|diagonal| &diagonal.matrix);
        self.inputs().chain(self.queries()).chain(diagonals).chain([&self.output])
    }
}

/// Pools each finished group of tokens into one row: the sum of their `value · y`, weighted by a softmax for each
/// channel of `gate · y + position_bias[position mod group]`. The row is turned to the group's first position.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Compressor {
    pub shape: CompressorShape,
    pub value: Matrix,
    pub gate: Matrix,
    /// A row for each place in a group. It is never multiplied, but may be quantized.
    pub position_bias: Matrix,
    pub norm: CompressorNorm,
}

/// The sizes of a [`Compressor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompressorShape {
    /// Width of a row.
    pub dim: usize,
    /// Tokens in a group: a power of two.
    pub group: usize,
    /// Whether values and gates are two rows wide. A row then pools the second halves of its own group, and the first
    /// halves of the one before.
    pub overlaps: bool,
}

impl CompressorShape {
    /// Of a token's values, and of its gates.
    pub fn width(&self) -> usize {
        self.dim << usize::from(self.overlaps)
    }

    /// How many tokens a row pools.
    pub fn pooled(&self) -> usize {
        self.group << usize::from(self.overlaps)
    }
}

/// Where a [`Compressor`] has its norm.
#[derive(Clone, Debug)]
pub enum CompressorNorm {
    /// The weights of an RMS norm on each row.
    Rows(Floats),
    /// A layer norm on each token's values, with its epsilon.
    Values(LayerNorm, f32),
}

/// Chooses groups as an [`Indexer`](crate::Indexer) does, but by `Σ weight × max(0, query head · key)`.
#[derive(Clone, Debug)]
pub struct LatentIndexer {
    /// Its sizes.
    pub shape: IndexerShape,
    /// From `r` to all query heads.
    pub query: Matrix,
    /// From the block's input to a weight for each head.
    pub weights: Matrix,
    /// Makes each group's key.
    pub keys: Compressor,
}
