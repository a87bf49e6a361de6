//! The working space of a step.

use bytemuck::Pod;
use redlite_backend::{Error, Result};
use redlite_experts::Buffer;
use redlite_gguf::BlockType;
use redlite_model::Model;

use crate::matmul::{Input, ROW_STEP, TOKENS_AT_ONCE};
use crate::ops::attention::partial_len;

/// Tokens that go through a mixer together. Experts take the whole step at once, so that each is read only once.
pub(crate) const CHUNK: usize = TOKENS_AT_ONCE;
/// The least room, which also lets a decoded token's experts and a split of its attention run in one phase.
const LEAST_TOKENS: usize = 64;

pub(crate) fn zeroed<T: Pod>(len: usize) -> Result<Buffer<T>> {
    let bytes = (len * size_of::<T>()) as u64;
    Buffer::zeroed(len).map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() })
}

/// Buffers for a step of up to `tokens` tokens.
pub(crate) struct Scratch {
    pub tokens: usize,
    /// The residual stream, `[token][hidden]`.
    pub hidden: Buffer<f32>,
    /// `[token][pair][cosine, sine]`.
    pub turns: Buffer<f32>,
    /// The normed residual stream.
    pub normed: Input,
    /// What the first matrices of a mixer, the router or a wave of experts give.
    pub projected: Buffer<f32>,
    /// The heads' results, or the results of a wave of experts.
    pub results: Buffer<f32>,
    /// The input of a mixer's last matrix, or of experts' down matrices.
    pub inner: Input,
    /// `[output row][vocabulary, padded]`.
    pub logits: Buffer<f32>,
    /// 0, 1, 2 and so on, for products that take consecutive rows.
    pub counting: Vec<u32>,
}

/// Floats in each buffer of a [`Scratch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    tokens: usize,
    hidden: usize,
    turns: usize,
    projected: usize,
    results: usize,
    inner: usize,
    logits: usize,
    encodings: usize,
}

impl Sizes {
    /// For steps of at least `tokens` tokens and `outputs` rows of logits. Sizes go in powers of two, so that
    /// similar steps share a scratch.
    pub fn new(model: &Model, tokens: usize, outputs: usize) -> Self {
        let (shape, tokens) = (model.shape, tokens.next_power_of_two().max(LEAST_TOKENS));
        let (attention, net, chunk) = (shape.attention, shape.delta_net, tokens.min(CHUNK));
        let padded = |rows: usize| rows.next_multiple_of(ROW_STEP);
        let width = shape.expert_width.max(shape.shared_width);
        let attention_inputs = 2 * (attention.query_width() + attention.kv_width());
        let net_inputs = net.channels() + net.value_width() + 2 * padded(net.value_heads);
        let joined = model.mtp.as_ref().map_or(0, |mtp| mtp.join.cols);
        let encodings = model.layers.iter().map(|layer| {
            let routed = layer.moe.routed.tensors().map(|tensor| tensor.kind);
            Input::room(layer.dense_matrices().iter().map(|matrix| matrix.kind).chain(routed))
        });
        Self {
            tokens,
            hidden: tokens * shape.hidden,
            turns: tokens * attention.rope.dims,
            projected: (chunk * attention_inputs.max(net_inputs).max(padded(shape.experts))).max(tokens * 2 * width),
            results: (chunk * net.channels().max(attention.heads * partial_len(&attention))).max(tokens * shape.hidden),
            inner: (chunk * attention.query_width().max(net.value_width()).max(joined)).max(tokens * width),
            logits: outputs.next_power_of_two() * padded(shape.vocab),
            // A router may be kept as BF16, whatever the file has.
            encodings: encodings
                .chain([model.head.kind, BlockType::BF16].map(|kind| Input::room([kind])))
                .max()
                .unwrap_or(0),
        }
    }

    /// Whether a scratch of these sizes serves where `needed` would, without holding far more.
    pub fn suits(&self, needed: &Self) -> bool {
        self.tokens >= needed.tokens && self.logits >= needed.logits && self.tokens <= needed.tokens.max(CHUNK) * 2
    }

    pub fn bytes(&self) -> u64 {
        // A token's routing and its place in the experts' lists take about this much on the heap.
        const ROUTING_BYTES: usize = 1024;
        let floats = self.hidden + self.turns + self.projected + self.results + self.logits;
        let inputs = Input::bytes(self.hidden, self.encodings) + Input::bytes(self.inner, INNER_ENCODINGS);
        (floats * size_of::<f32>() + inputs + self.tokens * ROUTING_BYTES) as u64
    }
}

/// The most [room](Input::room) for the routed experts and the shared expert: one quantized, and one F16 or BF16.
const INNER_ENCODINGS: usize = 3;

impl Scratch {
    pub fn new(sizes: Sizes) -> Result<Self> {
        Ok(Self {
            tokens: sizes.tokens,
            hidden: zeroed(sizes.hidden)?,
            turns: zeroed(sizes.turns)?,
            normed: Input::new(sizes.hidden, sizes.encodings)?,
            projected: zeroed(sizes.projected)?,
            results: zeroed(sizes.results)?,
            inner: Input::new(sizes.inner, INNER_ENCODINGS)?,
            logits: zeroed(sizes.logits)?,
            counting: (0..sizes.tokens as u32).collect(),
        })
    }
}
