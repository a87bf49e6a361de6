//! The working space of a step.

use redlite_backend::{Result, TableReader};
use redlite_experts::Buffer;
use redlite_gguf::BlockType;
use redlite_model::{GatedStreams, HyperConnection, Model, Op, Rope, Sinkhorn};

use crate::buffer::zeroed;
use crate::matmul::{Input, ROW_STEP, TOKENS_AT_ONCE};
use crate::weights::{Columns, SLICE_WIDTH};
use crate::workspace::{Needs, Workspace, room_for};

/// Tokens that go through a block together. Experts take the whole step at once, so that each is read only once.
pub(crate) const CHUNK: usize = TOKENS_AT_ONCE;
/// Tokens for which an indexer chooses together.
pub(crate) const INDEXED_TOGETHER: usize = 16;
/// Of the tokens that it chooses, those that one task attends to. It does not follow the batch, and so nor do the bits.
pub(crate) const SEEN_PER_TASK: usize = 256;

/// Floats in attention's result for one row over some pages: its weighted sum of values, its largest score, the sum of
/// its weights, and padding to a cache line.
pub(crate) fn partial_len(dim: usize) -> usize {
    dim + 16
}

/// Buffers for a step of up to `tokens` tokens.
pub(crate) struct Scratch {
    pub tokens: usize,
    /// What operations add to, `[token][hidden]`: the residual stream or, where there are several, a block's branch.
    pub hidden: Buffer<f32>,
    /// Where there are several.
    pub streams: Option<Streams>,
    /// `[token][pair][cosine, sine]`.
    pub turns: Buffer<f32>,
    /// Whose turns those are, if they are of the step's present rows.
    pub rope: Option<Rope>,
    /// `[output row][vocabulary, padded]`.
    pub logits: Buffer<f32>,
    pub work: Workspace,
}

/// Several residual streams, and what a hyper-connection has made of them.
pub(crate) struct Streams {
    /// `[token][stream][hidden]`.
    pub all: Buffer<f32>,
    /// The block's input, `[token][hidden]`.
    pub input: Buffer<f32>,
    /// `[token][gains_len]`.
    pub gains: Buffer<f32>,
}

/// Floats in each buffer of a [`Scratch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    tokens: usize,
    hidden: usize,
    /// How many residual streams there are.
    streams: usize,
    /// Bytes that an indexer and a table take on the heap.
    heap: usize,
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
            Op::Latent(attention) => attention.shape.rope.map_or(0, |rope| rope.dims),
            _ => 0,
        });
        let indexed = model.blocks.iter().map(|block| selection_bytes(&block.op, shape.context));
        let hypers = model.blocks.iter().flat_map(|block| &block.hyper).chain(model.output_hypers());
        let ends = hypers.map(|hyper| hyper_needs(hyper, tokens.min(CHUNK))).fold(ends, Needs::max);
        Self {
            tokens,
            hidden: tokens * shape.hidden,
            streams: shape.residual_streams,
            heap: indexed.max().unwrap_or(0) + TableReader::bytes(model, tokens) as usize,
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
        let streams =
            if self.streams > 1 { (self.streams + 1) * self.hidden + gains_len(self.streams) * self.tokens } else { 0 };
        let floats = self.hidden + streams + self.turns + self.logits;
        (floats * size_of::<f32>() + self.heap + self.work.bytes() + self.tokens * ROUTING_BYTES) as u64
    }
}

fn padded(rows: usize) -> usize {
    rows.next_multiple_of(ROW_STEP)
}

/// What attention takes on the heap for the scores, the choices and the results of the tokens that it indexes together.
fn selection_bytes(op: &Op, context: usize) -> usize {
    /// Numbers that note where a row lies.
    const PLACE: usize = 8;
    let (scores, chosen) =
        op.indexer().map_or((0, 0), |index| (2 * context / index.group, index.most_seen().min(context)));
    let of_token = match op {
        Op::Attention(attention) => {
            chosen + chosen.div_ceil(SEEN_PER_TASK) * attention.shape.heads * partial_len(attention.shape.head_dim)
        }
        Op::Latent(attention) => {
            let rows =
                attention.compressor.as_ref().filter(|_| chosen == 0).map_or(chosen, |all| context / all.shape.group);
            PLACE * (rows + attention.shape.window.unwrap_or(0))
        }
        _ => 0,
    };
    INDEXED_TOGETHER * (scores + of_token) * size_of::<f32>()
}

/// Floats that a hyper-connection keeps of a token until its block has run: a gain for each stream, and then any
/// matrix by which the streams are mixed.
pub(crate) fn gains_len(streams: usize) -> usize {
    streams * (1 + streams)
}

fn hyper_needs(hyper: &HyperConnection, chunk: usize) -> Needs {
    let Some(GatedStreams { down, up, .. }) = hyper.gated() else {
        return Needs { projected: chunk * (Sinkhorn::MIXES + 1), ..Needs::default() };
    };
    let (all, low) = (chunk * down.cols, chunk * up.cols);
    Needs {
        normed: all,
        encodings: Input::room([down.kind]),
        projected: low,
        results: all,
        inner: low,
        counting: chunk,
    }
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
            let index = attention.indexer.as_ref().map_or(0, |indexer| indexer.query.rows + indexer.key.rows);
            by_chunk(2 * (queries + shape.kv_width()) + index, shape.heads * partial_len(shape.head_dim), queries)
        }
        Op::DeltaNet(net) => {
            let (channels, values) = (net.shape.channels(), net.shape.value_width());
            let raised = if net.kda.is_some() { 2 * values } else { 0 };
            by_chunk(net.inputs().map(|matrix| padded(matrix.rows)).sum::<usize>() + raised, channels, values)
        }
        Op::Latent(attention) => {
            let (heads, dim) = (attention.shape.heads, attention.shape.dim);
            let inputs = [heads * dim, attention.query_up.cols, attention.query_up.rows, attention.output.cols];
            let inner = inputs.into_iter().fold(0, usize::max);
            Needs {
                counting: chunk * heads,
                ..by_chunk(Columns::new(attention).stride, heads * partial_len(dim), inner)
            }
        }
        Op::Ffn(ffn) => Needs::of_waves(chunk, hidden, ffn.width().min(SLICE_WIDTH)),
        Op::Moe(moe) => {
            kinds.extend(moe.routed.tensors().map(|tensor| tensor.kind));
            // A router may be kept as BF16, whatever the file has.
            let router = Needs { encodings: Input::room([BlockType::BF16]), ..by_chunk(padded(moe.experts()), 0, 0) };
            Needs::of_waves(tokens, hidden, moe.expert_width().max(moe.shared_width())).max(router)
        }
        Op::NGrams(ngrams) => {
            Needs { normed: chunk * ngrams.key.cols, ..by_chunk(ngrams.key.rows + hidden, ngrams.key.rows, 0) }
        }
        Op::Steer(_) => Needs::default(),
    };
    Needs { encodings: needs.encodings.max(Input::room(kinds)), ..needs }
}

impl Scratch {
    /// All residual streams, `[token][stream][hidden]`.
    pub fn residual(&mut self) -> &mut [f32] {
        self.residual_and_work().0
    }

    pub fn residual_and_work(&mut self) -> (&mut [f32], &mut Workspace) {
        (self.streams.as_mut().map_or(&mut self.hidden, |streams| &mut streams.all), &mut self.work)
    }

    pub fn new(sizes: Sizes) -> Result<Self> {
        Ok(Self {
            tokens: sizes.tokens,
            hidden: zeroed(sizes.hidden)?,
            streams: match sizes.streams {
                1 => None,
                streams => Some(Streams {
                    all: zeroed(streams * sizes.hidden)?,
                    input: zeroed(sizes.hidden)?,
                    gains: zeroed(gains_len(streams) * sizes.tokens)?,
                }),
            },
            turns: zeroed(sizes.turns)?,
            rope: None,
            logits: zeroed(sizes.logits)?,
            work: Workspace::new(sizes.work)?,
        })
    }
}
