//! The working space of a step.

use redlite_backend::Result;
use redlite_experts::Buffer;
use redlite_gguf::BlockType;
use redlite_model::{AttentionShape, Model, Op, Rope};

use crate::buffer::zeroed;
use crate::matmul::{Input, ROW_STEP, TOKENS_AT_ONCE};
use crate::weights::SLICE_WIDTH;
use crate::workspace::{Needs, Workspace, room_for};

/// Tokens that go through a block together. Experts take the whole step at once, so that each is read only once.
pub(crate) const CHUNK: usize = TOKENS_AT_ONCE;

/// Floats in attention's result for one row over some pages: its weighted sum of values, its largest score, the sum of
/// its weights, and padding to a cache line.
pub(crate) fn partial_len(shape: &AttentionShape) -> usize {
    shape.head_dim + 16
}

/// Buffers for a step of up to `tokens` tokens.
pub(crate) struct Scratch {
    pub tokens: usize,
    /// The residual stream, `[token][hidden]`.
    pub hidden: Buffer<f32>,
    /// `[token][pair][cosine, sine]`.
    pub turns: Buffer<f32>,
    /// Whose turns those are, if they are of the step's present rows.
    pub rope: Option<Rope>,
    /// `[output row][vocabulary, padded]`.
    pub logits: Buffer<f32>,
    pub work: Workspace,
}

/// Floats in each buffer of a [`Scratch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    tokens: usize,
    hidden: usize,
    turns: usize,
    logits: usize,
    work: Needs,
}

impl Sizes {
    /// For steps of at least `tokens` tokens and `outputs` rows of logits, through any of the model's blocks.
    pub fn new(model: &Model, tokens: usize, outputs: usize) -> Self {
        let (shape, tokens, outputs) = (model.shape, room_for(tokens), outputs.next_power_of_two());
        let ends = Needs {
            normed: outputs * shape.hidden,
            encodings: Input::room([model.head.kind]),
            inner: model.mtp.as_ref().map_or(0, |mtp| tokens.min(CHUNK) * mtp.join.cols),
            counting: tokens,
            ..Needs::default()
        };
        let turned = model.blocks.iter().map(|block| match &block.op {
            Op::Attention(attention) => attention.shape.rope.dims,
            _ => 0,
        });
        Self {
            tokens,
            hidden: tokens * shape.hidden,
            turns: tokens * turned.max().unwrap_or(0),
            logits: outputs * padded(shape.vocab),
            work: model.blocks.iter().map(|block| needs(&block.op, shape.hidden, tokens)).fold(ends, Needs::max),
        }
    }

    /// Whether a scratch of these sizes serves where `needed` would, without holding far more.
    pub fn suits(&self, needed: &Self) -> bool {
        self.tokens >= needed.tokens && self.logits >= needed.logits && self.tokens <= needed.tokens.max(CHUNK) * 2
    }

    pub fn bytes(&self) -> u64 {
        // A token's routing and its place in the experts' lists take about this much on the heap.
        const ROUTING_BYTES: usize = 1024;
        let floats = self.hidden + self.turns + self.logits;
        (floats * size_of::<f32>() + self.work.bytes() + self.tokens * ROUTING_BYTES) as u64
    }
}

fn padded(rows: usize) -> usize {
    rows.next_multiple_of(ROW_STEP)
}

/// What one operation needs in a step of `tokens` tokens.
fn needs(op: &Op, hidden: usize, tokens: usize) -> Needs {
    let chunk = tokens.min(CHUNK);
    let mut kinds: Vec<_> = op.dense_matrices().iter().map(|matrix| matrix.kind).collect();
    let by_chunk = |projected: usize, results: usize, inner: usize| Needs {
        normed: chunk * hidden,
        projected: chunk * projected,
        results: chunk * results,
        inner: chunk * inner,
        ..Needs::default()
    };
    let needs = match op {
        Op::Attention(attention) => {
            let (shape, queries) = (&attention.shape, attention.shape.query_width());
            by_chunk(2 * (queries + shape.kv_width()), shape.heads * partial_len(shape), queries)
        }
        Op::DeltaNet(net) => {
            let (channels, values) = (net.shape.channels(), net.shape.value_width());
            by_chunk(channels + values + 2 * padded(net.shape.value_heads), channels, values)
        }
        Op::Ffn(ffn) => Needs::of_waves(chunk, hidden, ffn.width().min(SLICE_WIDTH)),
        Op::Moe(moe) => {
            kinds.extend(moe.routed.tensors().map(|tensor| tensor.kind));
            // A router may be kept as BF16, whatever the file has.
            let router = Needs { encodings: Input::room([BlockType::BF16]), ..by_chunk(padded(moe.experts()), 0, 0) };
            Needs::of_waves(tokens, hidden, moe.expert_width().max(moe.shared_width())).max(router)
        }
        Op::Steer(_) => Needs::default(),
    };
    Needs { encodings: needs.encodings.max(Input::room(kinds)), ..needs }
}

impl Scratch {
    pub fn new(sizes: Sizes) -> Result<Self> {
        Ok(Self {
            tokens: sizes.tokens,
            hidden: zeroed(sizes.hidden)?,
            turns: zeroed(sizes.turns)?,
            rope: None,
            logits: zeroed(sizes.logits)?,
            work: Workspace::new(sizes.work)?,
        })
    }
}
