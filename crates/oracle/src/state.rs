//! What a conversation remembers.

use redlite_model::{DeltaNetShape, Model, Op};

/// The memory of one conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// One for each block.
    pub blocks: Vec<BlockState>,
}

/// The memory of one block.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum BlockState {
    None,
    Recurrent(Recurrent),
    Attention(Cache),
}

/// The memory of a DeltaNet block.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    /// The convolution's last inputs as `[3][channel]`, oldest first.
    pub history: Vec<f64>,
    /// `[value head][key dimension][value dimension]`.
    pub matrices: Vec<f64>,
}

/// The memory of an attention block. Its length gives the position of the next token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cache {
    /// `[token][KV head][dimension]`, normed and rotated.
    pub keys: Vec<f64>,
    /// `[token][KV head][dimension]`.
    pub values: Vec<f64>,
}

impl State {
    /// The state before the first token.
    pub fn new(model: &Model) -> Self {
        Self { blocks: model.blocks.iter().map(|block| BlockState::new(&block.op)).collect() }
    }
}

impl BlockState {
    /// That of an operation before the first token.
    pub fn new(op: &Op) -> Self {
        match op {
            Op::DeltaNet(net) => Self::Recurrent(Recurrent {
                history: vec![0.0; (DeltaNetShape::TAPS - 1) * net.shape.channels()],
                matrices: vec![0.0; net.shape.value_heads * net.shape.dim * net.shape.dim],
            }),
            Op::Attention(_) => Self::Attention(Cache::default()),
            Op::Ffn(_) | Op::Moe(_) | Op::Steer(_) => Self::None,
        }
    }
}
