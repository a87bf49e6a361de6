//! What a model is a list of.

use crate::{Attention, DeltaNet, Ffn, Floats, HyperConnection, IndexerShape, LatentAttention, Matrix, Moe, NGrams};

/// `x += scale × op(rms(x, norm))`, or the like through a hyper-connection.
#[derive(Clone, Debug)]
pub struct Block {
    /// The layer of the file that it belongs to.
    pub layer: usize,
    /// Weights of the RMS norm through which it reads the residual streams. Only [`Op::Steer`] reads nothing.
    pub norm: Option<Floats>,
    /// Where there are several streams, all but [`Op::Steer`] and [`Op::NGrams`] have one.
    pub hyper: Option<HyperConnection>,
    /// What it computes.
    pub op: Op,
    /// Multiplies that before it is added to the residual stream.
    pub scale: f32,
}

impl Block {
    /// Every matrix but the routed experts and a table of n-grams.
    pub fn dense_matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.op.dense_matrices().into_iter().chain(self.hyper.iter().flat_map(HyperConnection::matrices))
    }
}

/// An operation, with its weights and its shape.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Op {
    Attention(Box<Attention>),
    Latent(Box<LatentAttention>),
    DeltaNet(Box<DeltaNet>),
    Ffn(Box<Ffn>),
    Moe(Box<Moe>),
    NGrams(Box<NGrams>),
    /// The same vector for every token and stream: the sum of the control vectors' directions, already scaled.
    Steer(Vec<f32>),
}

impl Op {
    /// A word for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Attention(_) => "attention",
            Self::Latent(_) => "latent attention",
            Self::DeltaNet(_) => "DeltaNet",
            Self::Ffn(_) => "FFN",
            Self::Moe(_) => "MoE",
            Self::NGrams(_) => "n-grams",
            Self::Steer(_) => "steering",
        }
    }

    /// Whether it mixes tokens, and so has a state or keys and values.
    pub fn is_mixer(&self) -> bool {
        self.attends() || matches!(self, Self::DeltaNet(_) | Self::NGrams(_))
    }

    /// Whether it is attention of either kind.
    pub fn attends(&self) -> bool {
        matches!(self, Self::Attention(_) | Self::Latent(_))
    }

    /// The tokens in its window, if it is attention with one.
    pub fn window(&self) -> Option<usize> {
        match self {
            Self::Attention(attention) => attention.shape.window,
            Self::Latent(latent) => latent.shape.window,
            _ => None,
        }
    }

    /// The sizes of its indexer, if it is attention with one.
    pub fn indexer(&self) -> Option<IndexerShape> {
        match self {
            Self::Attention(attention) => attention.indexer.as_ref().map(|indexer| indexer.shape),
            Self::Latent(latent) => latent.indexer.as_ref().map(|indexer| indexer.shape),
            _ => None,
        }
    }

    /// Whether it reads the tokens' ids.
    pub fn reads_ids(&self) -> bool {
        matches!(self, Self::NGrams(_)) || matches!(self, Self::Moe(moe) if moe.router.table().is_some())
    }

    /// Its matrices, but for routed experts and a table of n-grams.
    pub fn dense_matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Attention(a) => {
                let indexer = a.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
                a.linears().into_iter().map(|linear| &linear.matrix).chain(&a.gate).chain(indexer).collect()
            }
            Self::NGrams(ngrams) => vec![&ngrams.key, &ngrams.value],
            Self::Latent(latent) => latent.matrices().collect(),
            Self::DeltaNet(net) => {
                let raising = net.kda.iter().flat_map(|kda| [&kda.gate_up, &kda.alpha_up]);
                net.inputs().chain(raising).chain([&net.output]).collect()
            }
            Self::Ffn(ffn) => ffn.matrices().into(),
            Self::Moe(moe) => {
                [&moe.router.matrix].into_iter().chain(moe.shared.iter().flat_map(|s| s.ffn.matrices())).collect()
            }
            Self::Steer(_) => Vec::new(),
        }
    }
}

/// What a multi-token-prediction head has besides its blocks. It guesses the token after next: at each position it takes
/// that position's token and the hidden state `h` of the position before, which is zeros at the first.
///
/// `x = join · [rms(embedding, embedding_norm), rms(h, hidden_norm)]` goes through its blocks, and the model's head
/// makes logits of `rms(x, output_norm)`. `h` is the model's residual stream after its last norm or, to guess further
/// ahead, this head's after `output_norm`.
///
/// With several residual streams, each is joined alone, `h` is the streams as the last block left them, and the logits
/// are made through `output_hyper`. Where that is [`HyperConnection::Mean`], every stream of `h` is their normed mean.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Mtp {
    /// How many of the model's last blocks are the head's. Only the first is a mixer, and it is attention.
    pub blocks: usize,
    pub embedding_norm: Floats,
    /// For all streams, or for each alike.
    pub hidden_norm: Floats,
    /// `hidden` rows of `2 × hidden` inputs.
    pub join: Matrix,
    pub output_norm: Floats,
    pub output_hyper: Option<HyperConnection>,
}
