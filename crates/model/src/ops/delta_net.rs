//! Gated DeltaNet.

use crate::weights::{Floats, Matrix};

/// A gated DeltaNet mixer.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Its sizes.
    pub shape: DeltaNetShape,
    /// All query heads, then all key heads, then all value heads: in one matrix, or with [`Kda`] in three.
    pub qkv: Vec<Matrix>,
    /// `z`, by value head. The normed output is multiplied by its [`OutputGate`].
    pub gate: Matrix,
    /// One row for each value head: `β = sigmoid(row · y)`.
    pub beta: Matrix,
    /// One row for each value head: `decay = exp(softplus(row · y + decay_bias) × decay_rate)`.
    pub alpha: Matrix,
    /// `[channel][tap]`, for each of `qkv`.
    pub conv: Vec<Floats>,
    /// By value head.
    pub decay_bias: Floats,
    /// By value head; negative.
    pub decay_rate: Floats,
    /// Weights of the RMS norm on each head's output.
    pub norm: Floats,
    /// Back to the residual stream.
    pub output: Matrix,
    /// Changes what `gate`, `alpha` and `decay_bias` mean.
    pub kda: Option<Kda>,
}

impl DeltaNet {
    /// The matrices that read the block's input.
    pub fn inputs(&self) -> impl Iterator<Item = &Matrix> {
        self.qkv.iter().chain([&self.gate, &self.beta, &self.alpha])
    }
}

/// Kimi Delta Attention: each row of a head's matrix has a decay of its own, and there is a key head for each value
/// head. [`DeltaNet::gate`] and [`DeltaNet::alpha`] only lead to a low rank, and `decay_bias` is by channel:
///
/// ```text
/// decay = exp(lower_bound × sigmoid(−decay_rate × (alpha_up · alpha · y + decay_bias)))
/// ```
#[derive(Clone, Debug)]
pub struct Kda {
    /// From the low rank to `z`.
    pub gate_up: Matrix,
    /// From the low rank to every key channel.
    pub alpha_up: Matrix,
    /// Of the decay's logarithm; negative.
    pub lower_bound: f32,
    /// Whether the file has `ln(−decay_rate)` in place of that.
    pub has_log_rate: bool,
}

impl Kda {
    /// Of its L2 norms, whatever the model's is.
    pub const EPSILON: f32 = 1e-6;
}

/// Gated DeltaNet. Each value head keeps a `dim × dim` state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeltaNetShape {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads, a multiple of `key_heads`.
    pub value_heads: usize,
    /// Width of every head: a multiple of 32, at most 256.
    pub dim: usize,
    /// Which value heads share a key head.
    pub order: HeadOrder,
    /// What is made of `z`.
    pub output_gate: OutputGate,
}

/// The function of `z` that multiplies DeltaNet's normed output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum OutputGate {
    #[default]
    Silu,
    Sigmoid,
}

/// The order in which a file stores DeltaNet's value heads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeadOrder {
    /// Those of a key head are neighbours: with two each, the key heads are 0, 0, 1, 1, …
    #[default]
    Grouped,
    /// The key heads take turns: 0, 1, …, 0, 1, …
    Tiled,
}

impl DeltaNetShape {
    /// Taps of the causal convolution. The last one is the newest token.
    pub const TAPS: usize = 4;

    /// The key head that a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        match self.order {
            HeadOrder::Grouped => value_head / (self.value_heads / self.key_heads),
            HeadOrder::Tiled => value_head % self.key_heads,
        }
    }

    /// Width of all key heads together, and of all query heads.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.dim
    }

    /// Width of all value heads together.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.dim
    }

    /// Channels of the convolution: queries, then keys, then values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Floats in its state: the convolution's history, then the heads' matrices.
    pub fn state_len(&self) -> usize {
        (Self::TAPS - 1) * self.channels() + self.value_width() * self.dim
    }
}
