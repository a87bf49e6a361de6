//! The weights of one layer.

use crate::{Floats, Matrix, RoutedExperts};

/// `x += mixer(rms(x, mixer_norm))`, then `x += moe(rms(x, moe_norm))`.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Weights of the RMS norm before the mixer.
    pub mixer_norm: Floats,
    /// What mixes tokens.
    pub mixer: Mixer,
    /// Weights of the RMS norm before the experts.
    pub moe_norm: Floats,
    /// The feed-forward part.
    pub moe: Moe,
    /// Added to the residual stream after the layer: the sum of the control vectors' directions, already scaled.
    pub steering: Option<Vec<f32>>,
}

/// What a multi-token-prediction head has besides its layer. It guesses the token after next: at each position it takes
/// that position's token and the hidden state `h` of the position before, which is zeros at the first.
///
/// `x = join · [rms(embedding, embedding_norm), rms(h, hidden_norm)]` goes through the layer, and the model's head
/// makes logits of `rms(x, output_norm)`. `h` is the model's residual stream after its last norm or, to guess further
/// ahead, this head's after `output_norm`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Mtp {
    pub embedding_norm: Floats,
    pub hidden_norm: Floats,
    /// `hidden` rows of `2 × hidden` inputs.
    pub join: Matrix,
    pub output_norm: Floats,
}

/// The part of a layer that mixes tokens.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Mixer {
    DeltaNet(Box<DeltaNet>),
    Attention(Box<Attention>),
}

/// A gated DeltaNet mixer.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// All query heads, then all key heads, then all value heads.
    pub qkv: Matrix,
    /// `z`, by value head. The normed output is multiplied by `SiLU(z)`.
    pub gate: Matrix,
    /// One row for each value head: `β = sigmoid(row · y)`.
    pub beta: Matrix,
    /// One row for each value head: `decay = exp(softplus(row · y + decay_bias) × decay_rate)`.
    pub alpha: Matrix,
    /// `[channel][tap]`.
    pub conv: Floats,
    /// By value head.
    pub decay_bias: Floats,
    /// By value head; negative.
    pub decay_rate: Floats,
    /// Weights of the RMS norm on each head's output.
    pub norm: Floats,
    /// Back to the residual stream.
    pub output: Matrix,
}

/// A grouped-query attention mixer.
#[derive(Clone, Debug)]
pub struct Attention {
    /// All query heads.
    pub query: Matrix,
    /// By query head. The heads' output is multiplied by its sigmoid.
    pub gate: Option<Matrix>,
    /// All key heads.
    pub key: Matrix,
    /// All value heads.
    pub value: Matrix,
    /// Weights of an RMS norm on each query head, before the rotation.
    pub query_norm: Option<Floats>,
    /// The same for each key head.
    pub key_norm: Option<Floats>,
    /// Back to the residual stream.
    pub output: Matrix,
}

/// The router and the experts of a layer.
#[derive(Clone, Debug)]
pub struct Moe {
    /// One score for each expert. The best `top_k` are weighted by the softmax of their scores.
    pub router: Matrix,
    /// The experts that the router chooses among.
    pub routed: RoutedExperts,
    /// The expert that every token uses.
    pub shared: Option<SharedExpert>,
}

/// `sigmoid(scalar_gate · y) × down · (SiLU(gate · y) × up · y)`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct SharedExpert {
    pub scalar_gate: Floats,
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl Layer {
    /// Whether its mixer keeps a fixed-size state rather than keys and values.
    pub fn is_recurrent(&self) -> bool {
        matches!(self.mixer, Mixer::DeltaNet(_))
    }

    /// Every matrix but the routed experts.
    pub fn dense_matrices(&self) -> Vec<&Matrix> {
        let mut found = match &self.mixer {
            Mixer::DeltaNet(net) => vec![&net.qkv, &net.gate, &net.beta, &net.alpha, &net.output],
            Mixer::Attention(a) => [&a.query, &a.key, &a.value, &a.output].into_iter().chain(&a.gate).collect(),
        };
        found.push(&self.moe.router);
        found.extend(self.moe.shared.iter().flat_map(|shared| [&shared.gate, &shared.up, &shared.down]));
        found
    }
}
