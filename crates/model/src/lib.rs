//! Turns a GGUF tensor directory into a checked, typed description of a model.
//!
//! Every stored layout of an architecture (fused or separate tensors, a tied head) becomes one description,
//! so backends never see the difference. Only the header is read until weights are asked for.

mod arch;
mod block;
mod directory;
mod ops;
mod picture;
mod shape;
mod steering;
mod tower;
mod weights;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redlite_gguf::Gguf;

pub use block::{Block, Mtp, Op};
pub use ops::{
    Activation, Attention, AttentionShape, Choice, Compressor, CompressorNorm, CompressorShape, DeltaNet,
    DeltaNetShape, ExpertTable, Ffn, GatedStreams, HeadOrder, HyperConnection, Indexer, IndexerShape, Kda,
    LatentAttention, LatentIndexer, LatentShape, Moe, NGramHash, NGrams, OutputGate, Preceding, Rope, RopePairs,
    Router, SharedExpert, Sinkhorn, Weighting, Yarn,
};
pub use picture::{Grid, Picture};
pub use shape::{Scales, Shape};
pub use steering::ControlVector;
pub use tower::{LayerNorm, Tower, TowerBlock, TowerShape};
pub use weights::{BlockDiagonal, ExpertTensor, Floats, Linear, Matrix, RoutedExperts};

/// Why a file cannot be used as a model.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    File(#[from] redlite_gguf::Error),
    #[error("{}: the architecture {found:?} is not supported; use a model of one of these: {}", path.display(), arch::names())]
    Architecture { path: PathBuf, found: String },
    /// `problems` holds everything that was found wrong, and is never empty.
    #[error("{}: {}; `redlite audit` lists every problem ({} found)", path.display(), problems[0], problems.len())]
    Structure { path: PathBuf, problems: Vec<String> },
    #[error("{}: has no MTP head; give a file that has one with --mtp", path.display())]
    NoMtp { path: PathBuf },
    #[error("{}: is not an MTP head for this model: {reason}; give the one that was published with it", path.display())]
    Mtp { path: PathBuf, reason: String },
    #[error("{}: is not a control vector for this model: {reason}; give one that was made for it", path.display())]
    ControlVector { path: PathBuf, reason: String },
    #[error("{}: is not a vision tower for this model: {reason}; give the mmproj file that was published with it", path.display())]
    Tower { path: PathBuf, reason: String },
}

/// Sampling settings that the file, or failing that the model's publisher, recommends.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Recommended {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is no limit.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
}

impl Recommended {
    /// The model's own probabilities.
    pub const PLAIN: Self =
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, repeat_penalty: 1.0, presence_penalty: 0.0 };
}

/// A model whose every tensor is present, has the right shape and lies inside its file.
#[derive(Clone, Debug)]
pub struct Model {
    /// The open file.
    pub file: Arc<Gguf>,
    /// The value of `general.architecture`.
    pub architecture: &'static str,
    /// Sizes and constants, common to all blocks.
    pub shape: Shape,
    /// One row for each token.
    pub embedding: Matrix,
    /// The blocks, in order. Those of an MTP head follow the model's own, its [`trunk`](Self::trunk).
    pub blocks: Vec<Block>,
    /// The rest of the multi-token-prediction head, once [`Model::with_mtp`] has added it.
    pub mtp: Option<Mtp>,
    /// What reads pictures, once [`Model::with_tower`] has added it.
    pub tower: Option<Tower>,
    /// Weights of the RMS norm before the head.
    pub output_norm: Floats,
    /// Makes the head's input of several residual streams, with that norm.
    pub output_hyper: Option<HyperConnection>,
    /// One row for each token. It equals `embedding` when they are tied.
    pub head: Matrix,
    /// Default sampling settings.
    pub recommended: Recommended,
    /// Those for an answer without reasoning, if the publisher has others for that.
    pub recommended_without_reasoning: Option<Recommended>,
}

impl Model {
    /// Opens a GGUF file, or any shard of a split one, and describes it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::describe(Arc::new(Gguf::open(path)?))
    }

    /// Describes an open file.
    pub fn describe(file: Arc<Gguf>) -> Result<Self, Error> {
        arch::describe(file)
    }

    /// Whether the model's own file holds a multi-token-prediction head.
    pub fn stores_mtp(&self) -> bool {
        arch::holds_mtp(&self.file, self.layers())
    }

    /// Adds the multi-token-prediction head of the model's own file, or that of another. The head uses the model's
    /// embedding and output matrix; a copy of them beside it is not read.
    pub fn with_mtp(self, file: Option<&Path>) -> Result<Self, Error> {
        arch::with_mtp(self, file.map(Gguf::open).transpose()?)
    }

    /// Whether it has positions for the rows and columns of a picture, and so takes a vision tower.
    pub fn can_see(&self) -> bool {
        self.blocks.iter().any(|block| matches!(&block.op, Op::Attention(found) if found.shape.rope.sections != [0; 2]))
    }

    /// Adds the vision tower of an `mmproj` file.
    pub fn with_tower(self, file: &Path) -> Result<Self, Error> {
        arch::with_tower(self, Gguf::open(file)?)
    }

    /// The blocks that lie between the embedding and the logits.
    pub fn trunk(&self) -> Range<usize> {
        0..self.blocks.len() - self.mtp.as_ref().map_or(0, |mtp| mtp.blocks)
    }

    /// The blocks of the MTP head; none without one.
    pub fn mtp_blocks(&self) -> Range<usize> {
        self.trunk().end..self.blocks.len()
    }

    /// How many of the file's layers the trunk has.
    pub fn layers(&self) -> usize {
        self.blocks[self.trunk()].last().map_or(0, |block| block.layer + 1)
    }

    /// The blocks of one layer. The MTP head's layer is the one after the trunk's.
    pub fn blocks_of(&self, layer: usize) -> Range<usize> {
        let first_from = |layer| self.blocks.partition_point(|block| block.layer < layer);
        first_from(layer)..first_from(layer + 1)
    }

    /// Whether any of the file's matrices has a [scale](Matrix::scale).
    pub fn has_scales(&self) -> bool {
        self.dense_matrices().chain(self.ngrams().map(|ngrams| &ngrams.table)).any(|matrix| matrix.scale.is_some())
            || self.moes().flat_map(|moe| moe.routed.tensors()).any(|tensor| tensor.scales.is_some())
    }

    /// Its table of n-grams, of which it has one at most.
    pub fn ngrams(&self) -> Option<&NGrams> {
        self.blocks.iter().find_map(|block| if let Op::NGrams(ngrams) = &block.op { Some(&**ngrams) } else { None })
    }

    /// The first block from which on the residual stream is all that a step needs of its tokens. Those before it may
    /// read their ids, so a step cannot be set aside there.
    pub fn first_without_ids(&self) -> usize {
        self.blocks.iter().rposition(|block| block.op.reads_ids()).map_or(0, |last| last + 1)
    }

    /// The hyper-connections before the head: the model's, and its MTP head's.
    pub fn output_hypers(&self) -> impl Iterator<Item = &HyperConnection> {
        self.output_hyper.iter().chain(self.mtp.iter().flat_map(|mtp| &mtp.output_hyper))
    }

    /// Whether an MTP head takes the hidden state after the last norm, rather than the streams as they are.
    pub fn hands_on_normed(&self) -> bool {
        matches!(self.output_hyper, None | Some(HyperConnection::Mean))
    }

    /// Every mixture of experts, in order. Expert caches and their counters number them so.
    pub fn moes(&self) -> impl Iterator<Item = &Moe> + Clone {
        self.blocks.iter().filter_map(|block| if let Op::Moe(moe) = &block.op { Some(&**moe) } else { None })
    }

    /// How many mixtures of experts come before a block.
    pub fn moe_index(&self, block: usize) -> usize {
        self.blocks[..block].iter().filter(|block| matches!(block.op, Op::Moe(_))).count()
    }

    /// How many routed experts each mixture has, which is the same for all; 0 in a dense model.
    pub fn experts_per_moe(&self) -> usize {
        self.moes().next().map_or(0, Moe::experts)
    }

    /// How many it has in all.
    pub fn routed_experts(&self) -> usize {
        self.moes().map(Moe::experts).sum()
    }

    /// Their bytes, as stored.
    pub fn routed_expert_bytes(&self) -> u64 {
        self.moes().map(|moe| (moe.routed.expert_bytes() * moe.experts()) as u64).sum()
    }

    /// Whether a matrix of the model's file belongs to a routed expert.
    pub fn is_routed(&self, matrix: &Matrix) -> bool {
        let first = matrix.extents[0];
        let mut tensors = self.moes().flat_map(|moe| moe.routed.tensors()).map(|found| found.tensor);
        tensors.any(|all| all.shard == first.shard && (all.offset..all.offset + all.len as u64).contains(&first.offset))
    }

    /// Every matrix but the routed experts and a table of n-grams. A tied head is listed once.
    pub fn dense_matrices(&self) -> impl Iterator<Item = &Matrix> {
        let head = (self.head != self.embedding).then_some(&self.head);
        let join = self.mtp.as_ref().map(|mtp| &mtp.join);
        [&self.embedding]
            .into_iter()
            .chain(head)
            .chain(self.blocks.iter().flat_map(Block::dense_matrices))
            .chain(self.output_hypers().flat_map(HyperConnection::matrices))
            .chain(join)
    }
}
