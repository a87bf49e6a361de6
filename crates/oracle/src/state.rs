//! What a conversation remembers.

use redlite_model::{DeltaNetShape, Model};

/// The memory of one conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// One for each layer.
    pub layers: Vec<MixerState>,
}

/// The memory of one layer.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum MixerState {
    Recurrent(Recurrent),
    Attention(Cache),
}

/// The memory of a DeltaNet layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    /// The convolution's last inputs as `[3][channel]`, oldest first.
    pub history: Vec<f64>,
    /// `[value head][key dimension][value dimension]`.
    pub matrices: Vec<f64>,
}

/// The memory of an attention layer. Its length gives the position of the next token.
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
        Self { layers: (0..model.layers.len()).map(|layer| Self::of_layer(model, layer)).collect() }
    }

    /// One layer's part of it.
    pub fn of_layer(model: &Model, layer: usize) -> MixerState {
        let shape = model.shape.delta_net;
        match model.layers[layer].is_recurrent() {
            true => MixerState::Recurrent(Recurrent {
                history: vec![0.0; (DeltaNetShape::TAPS - 1) * shape.channels()],
                matrices: vec![0.0; shape.value_heads * shape.dim * shape.dim],
            }),
            false => MixerState::Attention(Cache::default()),
        }
    }
}
