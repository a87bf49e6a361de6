//! The working memory of a step, sized once.

use redlite_model::{IndexerShape, Model, Shape};

use crate::abi::{
    Bundles, CpuShare, ENTRY_WORDS, GEMM_TOKENS, GEMM_WARPS, LOGGED_TOKENS, MMA_TOKENS, Ptr, ROUND_WORDS,
    SCORED_GROUPS, STEP_COLS, Slot, TILE_ROWS, Traffic, Transfer,
};
use crate::experts::ExpertSizes;
use crate::geometry::MOST_SPLIT_BLOCKS;
use crate::stored::{Stored, columns};
use crate::weights::{
    AttentionWeights, DeltaNetWeights, DenseWeights, HyperWeights, MoeWeights, MtpWeights, OpWeights,
};

/// Tokens times splits that flash attention may leave to be merged: a few blocks for every multiprocessor.
pub const PARTIAL_ROWS: usize = 1024;

/// Tokens whose groups an indexer can score at once at the end of the longest conversation.
const SCORED_TOKENS: usize = 64;

/// Floats from one token's scores to the next, in conversations of up to `depth` tokens.
pub fn score_stride(indexer: IndexerShape, depth: usize) -> usize {
    (depth.next_power_of_two() / indexer.group).max(SCORED_GROUPS)
}

/// Hands out consecutive parts of some memory.
#[derive(Debug)]
pub struct Bump(pub u64);

impl Bump {
    pub fn take<T>(&mut self, count: usize) -> Ptr<T> {
        let start = self.0;
        self.0 += (count * size_of::<T>()).next_multiple_of(256) as u64;
        Ptr::new(start)
    }
}

/// What the scratch must have room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub tokens: usize,
    pub output_rows: usize,
    /// The longest conversation.
    pub context: usize,
    pub activation_bytes: usize,
    /// Whether products may want their inputs arranged.
    pub arranges: bool,
    /// Bytes of a step's description, or of requests to the sampler.
    pub message_bytes: usize,
    /// What the vision tower borrows of the longest step's scratch, from its residual stream on.
    pub picture_bytes: u64,
}

/// The most bundles of `size` that a step's pairs can make.
pub fn most_bundles(moe: &MoeWeights, tokens: usize, size: usize) -> usize {
    let routed = tokens * moe.top_k;
    routed.min(moe.experts() + routed / size) + tokens.div_ceil(size)
}

/// The longest log of the expert cache: an entry for each mixture.
pub fn log_words(model: &Model) -> usize {
    let top_k = model.moes().map(|moe| moe.router.top_k).max().unwrap_or(0);
    1 + model.moes().count() * (ENTRY_WORDS + LOGGED_TOKENS * top_k + 2 * model.experts_per_moe())
}

/// The longest offers to the expert cache: each slot once.
pub fn offer_words(model: &Model) -> usize {
    ROUND_WORDS + 2 * model.moes().count() + model.routed_experts()
}

/// What a block keeps for each token, in the parts of [`Scratch`] of the same names.
#[derive(Clone, Copy, Default)]
struct Needs {
    projected: usize,
    inner_bytes: usize,
    mixed: usize,
    /// For each split of the keys.
    partial: usize,
    pairs: usize,
    scores: usize,
    chosen_groups: usize,
    table_bytes: usize,
}

impl Needs {
    fn of_hyper(HyperWeights { down, up }: &HyperWeights, activation_bytes: usize) -> Self {
        let projected = up.rows.max(columns(down)[down.len()]);
        Self { projected, inner_bytes: up.rows * activation_bytes, mixed: up.cols, ..Self::default() }
    }

    fn of(op: &OpWeights, hidden: usize, Limits { activation_bytes, context, .. }: Limits) -> Self {
        let (none, outputs) = (Self::default(), |matrices: &[Stored]| columns(matrices)[matrices.len()]);
        match op {
            OpWeights::Attention(AttentionWeights { shape, projections, indexer, .. }) => {
                // After the queries come an indexer's, or the two pages for each page of tokens that a window may spill.
                let spill = shape.window.map_or(0, |_| 4 * shape.kv_width());
                let further = indexer.map_or(spill, |indexer| indexer.query_and_key[0].rows);
                Self {
                    projected: outputs(&projections.inputs)
                        + indexer.map_or(0, |indexer| outputs(&indexer.query_and_key)),
                    inner_bytes: (shape.query_width() + further) * activation_bytes,
                    mixed: shape.query_width(),
                    partial: shape.heads * (shape.head_dim + 4),
                    scores: indexer.map_or(0, |indexer| score_stride(indexer.shape, context)),
                    chosen_groups: indexer.map_or(0, |indexer| indexer.shape.top_k + 1),
                    ..none
                }
            }
            OpWeights::NGrams(ngrams) => Self {
                projected: outputs(&ngrams.key_and_value),
                inner_bytes: ngrams.key_and_value[0].cols * activation_bytes,
                table_bytes: ngrams.rows(0, 1).row_bytes(),
                ..none
            },
            OpWeights::DeltaNet(DeltaNetWeights { shape, projections, .. }) => Self {
                projected: outputs(&projections.inputs),
                inner_bytes: 4 * (shape.channels() + 4 * shape.value_heads),
                mixed: shape.value_width(),
                ..none
            },
            OpWeights::Ffn(ffn) => Self {
                projected: outputs(&ffn.gate_and_up).max(hidden),
                inner_bytes: ffn.down.cols * activation_bytes,
                ..none
            },
            OpWeights::Moe(moe) => Self {
                projected: outputs(&moe.router).max((moe.top_k + 1) * hidden / 2),
                inner_bytes: (moe.top_k + 1) * moe.width().next_multiple_of(STEP_COLS) * activation_bytes,
                pairs: moe.top_k + 1,
                ..none
            },
            OpWeights::Steer(_) => none,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    /// `[token][stream][hidden]`.
    pub residual: Ptr<f32>,
    /// `[token][hidden]`: what an operation adds its result to. With one stream, it is the residual stream.
    pub branch: Ptr<f32>,
    /// `[token][stream]`: how much of that each of several streams takes.
    pub gates: Ptr<f32>,
    /// An indexer's, and how many there is room for.
    pub scores: Ptr<f32>,
    pub most_scores: usize,
    pub chosen_groups: Ptr<u64>,
    /// The step's rows of a table of n-grams, as stored.
    pub table_rows: Ptr<u8>,
    /// `[token][hidden]` activations.
    pub normed: Ptr<u8>,
    /// In turn: the hidden states that an MTP head takes; the products of a block's normed input; the outputs of each
    /// pair, or of a dense FFN; the sampler's scores.
    pub projected: Ptr<f32>,
    /// In turn: an MTP head's joined inputs; a mixer's prepared inputs; the inner activations of each pair, or of a
    /// dense FFN.
    pub inner: Ptr<u8>,
    /// `[token]`: what a dense FFN's inner activations have been divided by.
    pub inner_scales: Ptr<f32>,
    /// Activations: what a mixer's output matrix reads.
    pub mixed: Ptr<u8>,
    /// A product's input, as the warpgroups' GEMM takes it.
    pub arranged: Ptr<u8>,
    /// Sums over some keys, or over some columns, that are still to be added up.
    pub partial: Ptr<f32>,
    /// Zeros, between launches of the GEMM.
    pub arrivals: Ptr<u32>,
    /// `[mixture][pair]`.
    pub chosen: Ptr<i32>,
    pub most_pairs: usize,
    /// `[pair]`.
    pub route_weights: Ptr<f32>,
    pub bundles: Bundles,
    /// `[row][vocab]`, in whole tiles.
    pub logits: Ptr<f32>,
    pub message: Ptr<u8>,
    /// How many experts have been wanted while all were on the device.
    pub wanted: Ptr<u64>,
    /// `[expert]`.
    pub addresses: Ptr<u64>,
    pub transfers: Ptr<Transfer>,
    pub traffic: Ptr<Traffic>,
    /// `[mixture]`.
    pub shares: Ptr<CpuShare>,
    /// As many as the largest expert has bytes.
    pub zeros: Ptr<u8>,
    /// `[mixture][expert]`.
    pub table: Ptr<u32>,
    /// Those of each pool, from its `first_slot` on.
    pub slots: Ptr<Slot>,
    pub offers: Ptr<u32>,
    pub log: Ptr<u32>,
}

impl Scratch {
    /// The bytes that it takes from each of the memories of [`Scratch::new`].
    pub fn bytes(model: &Model, dense: &DenseWeights, limits: Limits, tokens: usize) -> [u64; 2] {
        let mut memories = [Bump(0), Bump(0)];
        Self::new(&mut memories, model, dense, limits, tokens);
        memories.map(|memory| memory.0)
    }

    /// For steps of up to so many `tokens`. What grows with them and is forgotten after a step comes from the second
    /// memory. The first is laid out by the limits alone, so that scratches for short and long steps can share it.
    pub fn new(
        [memory, passing]: &mut [Bump; 2],
        model: &Model,
        dense: &DenseWeights,
        limits: Limits,
        tokens: usize,
    ) -> Self {
        let Limits { output_rows, activation_bytes, message_bytes, .. } = limits;
        let Shape { hidden, residual_streams: streams, .. } = model.shape;
        let (experts, moes) = (model.experts_per_moe(), dense.moes().count());
        let blocks = dense.blocks.iter().map(|block| Needs::of(&block.op, hidden, limits));
        let joining = |mtp: &MtpWeights| Needs {
            projected: streams * hidden,
            inner_bytes: streams * mtp.join.cols * activation_bytes,
            ..Needs::default()
        };
        // A head's is as large as a block's.
        let hypers =
            dense.blocks.iter().flat_map(|block| &block.hyper).map(|hyper| Needs::of_hyper(hyper, activation_bytes));
        let needs: Vec<_> = blocks.chain(dense.mtp.iter().map(joining)).chain(hypers).collect();
        let most = |part: fn(&Needs) -> usize| needs.iter().map(part).max().unwrap_or(0);
        let (most_pairs, logits) = (limits.tokens * most(|needs| needs.pairs), output_rows * columns(&[dense.head])[1]);
        // An MTP head joins each stream.
        let widths = model.dense_matrices().map(|matrix| matrix.cols);
        let joined = dense.mtp.iter().map(|mtp| streams * mtp.join.cols.next_multiple_of(STEP_COLS));
        let widest = widths.chain(joined).max().unwrap_or(0);
        let split_sums = MOST_SPLIT_BLOCKS * 2 * GEMM_WARPS * TILE_ROWS * GEMM_TOKENS;
        let (residual, most_scores) =
            (passing.take(tokens * streams * hidden), limits.tokens.min(SCORED_TOKENS) * most(|needs| needs.scores));
        let scratch = Self {
            residual,
            branch: if streams > 1 { passing.take(tokens * hidden) } else { residual },
            gates: passing.take(tokens * streams),
            scores: memory.take(most_scores),
            most_scores,
            chosen_groups: passing.take(tokens * most(|needs| needs.chosen_groups)),
            table_rows: passing.take(tokens * most(|needs| needs.table_bytes)),
            normed: passing.take(tokens * hidden * activation_bytes),
            projected: passing.take(logits.max(tokens * most(|needs| needs.projected))),
            inner: passing.take(tokens * most(|needs| needs.inner_bytes)),
            inner_scales: passing.take(tokens),
            mixed: passing.take(tokens * most(|needs| needs.mixed) * activation_bytes),
            arranged: passing.take(usize::from(limits.arranges) * tokens * widest.next_multiple_of(STEP_COLS) * 2),
            partial: memory.take(split_sums.max(PARTIAL_ROWS * most(|needs| needs.partial))),
            arrivals: memory.take(MOST_SPLIT_BLOCKS * GEMM_WARPS),
            chosen: memory.take(moes * most_pairs),
            most_pairs,
            route_weights: memory.take(most_pairs),
            bundles: Bundles {
                count: memory.take(1),
                list: memory
                    .take(dense.moes().map(|moe| most_bundles(moe, limits.tokens, MMA_TOKENS)).max().unwrap_or(0)),
                pairs: memory.take(most_pairs),
            },
            logits: memory.take(logits),
            message: memory.take(message_bytes),
            wanted: memory.take(1),
            addresses: memory.take(experts),
            transfers: memory.take(experts),
            traffic: memory.take(1),
            shares: memory.take(moes),
            zeros: memory.take(ExpertSizes::new(model).largest as usize),
            table: memory.take(moes * experts),
            slots: memory.take(moes * experts),
            offers: memory.take(offer_words(model)),
            log: memory.take(log_words(model)),
        };
        if tokens >= limits.tokens {
            passing.0 = passing.0.max(residual.0 + limits.picture_bytes);
        }
        scratch
    }
}
