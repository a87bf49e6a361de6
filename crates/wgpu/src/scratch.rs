//! Where everything lies in the working buffers. Offsets are in words.

use redlite_backend::PAGE_TOKENS;
use redlite_model::Model;

use crate::books::BOOKS;
use crate::shader::Numbers;

/// A step of up to this many tokens takes the narrow kernels, and runs ahead of the expert cache.
pub const SHORT_STEP: usize = 8;
/// Attention splits the pages of few tokens until it has this many pieces of work for each KV head.
pub const ATTENTION_PIECES: usize = 256;
/// The most pieces for one token.
pub const MOST_SPLITS: usize = 128;
/// The most slots, over all pools, into which kernels may fetch experts during a step.
pub const MOST_SPARES: usize = 256;
/// The word of `ints` that counts the passes that have run.
pub const TICKS: usize = 1;
/// The host searches this many peaks of a row of logits, and then only under the highest.
const MOST_COLUMNS: usize = 4096;

/// The most that a step may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub tokens: usize,
    pub output_rows: usize,
    pub context: usize,
}

#[derive(Clone, Copy, Default)]
struct Bump(usize);

impl Bump {
    fn take(&mut self, words: usize) -> usize {
        let at = self.0;
        self.0 += words.next_multiple_of(4);
        at
    }
}

/// The layout of the `floats`, `ints`, `packed` and `tables` buffers.
#[derive(Clone, Debug)]
pub struct Scratch {
    /// `[token][hidden]`.
    pub residual: usize,
    /// `[token][pair][cosine, sine]` of the rotary encoding.
    pub turns: usize,
    /// `[token][experts + 1]`; the last is the shared expert's.
    pub scores: usize,
    /// `[token][top_k]`.
    pub route_weights: usize,
    /// `[token]`.
    pub shared_gates: usize,
    /// By row of `packed`: what its F16 numbers have been divided by.
    pub factors: usize,
    /// The start of the area that an MTP head's join, a mixer, the experts and the logits use in turn.
    pub work: usize,
    /// `[token][hidden]` that an MTP head takes, and `[token][2 × hidden]` that it joins.
    pub previous: usize,
    pub paired: usize,
    /// `[token]` of all that a mixer projects.
    pub projected: usize,
    /// `[token][channels]` in DeltaNet; `[token][split][head][head_dim + 2]` in attention.
    pub between: usize,
    /// `[token]` of the input of a mixer's output matrix.
    pub mixed: usize,
    /// `[token][top_k][gate, up][width]`.
    pub routed_inner: usize,
    /// `[token][top_k][hidden]`.
    pub routed_outer: usize,
    pub shared_inner: usize,
    pub shared_outer: usize,
    pub floats: usize,

    /// `[layer][SHORT_STEP][top_k]`: the experts of the last tokens. The word at 0 says which gate has halted the step.
    pub history: usize,
    /// For each spare slot, `layer × experts + expert` of what a kernel has fetched into it, and then its address.
    pub arrivals: usize,
    pub spares: usize,
    /// `[token][top_k]`.
    pub chosen: usize,
    /// Indexes into `chosen`, by expert.
    pub sorted: usize,
    /// `[token][top_k]` of a short step: the spare slot that has a missing expert.
    pub landed: usize,
    pub tile_count: usize,
    /// `[tile][expert, first of sorted, count]`.
    pub tiles: usize,
    /// `[output row]`: its token. The host writes from here on.
    pub outputs: usize,
    /// `[token][position, offset of its span's pages, length of the run that it leads]`, and then those lists of pages.
    pub tokens: usize,
    pub ints: usize,

    pub packed: usize,

    /// `[layer][expert][gate, up, down]`: byte addresses.
    pub slots: usize,
    pub tables: usize,

    /// Bytes of a step's embedding rows.
    pub embedded: u64,
    /// Peaks in a row of logits.
    pub columns: usize,
    /// Words of all rows of logits and their peaks.
    pub logits: usize,
    /// Words of the residual stream that a short step shows the host.
    pub shown_hidden: usize,
}

impl Scratch {
    pub fn new(model: &Model, limits: Limits) -> Self {
        let (shape, n, layers) = (model.shape, limits.tokens, model.layers.len());
        let (attention, net, pairs) = (shape.attention, shape.delta_net, n * shape.top_k);
        let mut floats = Bump::default();
        let [residual, turns, scores, route_weights, shared_gates, factors] =
            [shape.hidden, attention.rope.dims, shape.experts + 1, shape.top_k, 1, shape.top_k]
                .map(|each| floats.take(n * each));

        let (mut join, mut mixer, mut moe) = (floats, floats, floats);
        let joined = if model.mtp.is_some() { shape.hidden } else { 0 };
        let [previous, paired] = [joined, 2 * joined].map(|each| join.take(n * each));
        let mixed_width = attention.query_width().max(net.value_width());
        let partials = n.max(ATTENTION_PIECES) * attention.heads * (attention.head_dim + 2);
        let projected = mixer.take(n * Self::attention_stride(model).max(Self::delta_net_stride(model)));
        let [between, mixed] = [partials.max(n * net.channels()), n * mixed_width].map(|words| mixer.take(words));
        let [routed_inner, routed_outer, shared_inner, shared_outer] =
            [pairs * 2 * shape.expert_width, pairs * shape.hidden, n * 2 * shape.shared_width, n * shape.hidden]
                .map(|words| moe.take(words));
        let columns = MOST_COLUMNS.min(shape.vocab.div_ceil(4));
        let logits = limits.output_rows * (shape.vocab + columns);

        let mut ints = Bump(4);
        let page_lists = limits.output_rows * limits.context.div_ceil(PAGE_TOKENS);
        let [history, arrivals, spares, chosen, sorted, landed, tile_count, tiles, outputs, tokens] = [
            layers * SHORT_STEP * shape.top_k,
            MOST_SPARES,
            MOST_SPARES,
            pairs,
            pairs,
            SHORT_STEP * shape.top_k,
            1,
            3 * (pairs / Numbers::Floats.tile_tokens() + shape.experts),
            limits.output_rows,
            3 * n + page_lists,
        ]
        .map(|words| ints.take(words));

        let widest = [shape.hidden + joined, mixed_width, shape.top_k * shape.expert_width, shape.shared_width];
        Self {
            residual,
            turns,
            scores,
            route_weights,
            shared_gates,
            factors,
            work: floats.0,
            previous,
            paired,
            arrivals,
            spares,
            landed,
            columns,
            shown_hidden: SHORT_STEP * joined,
            projected,
            between,
            mixed,
            routed_inner,
            routed_outer,
            shared_inner,
            shared_outer,
            floats: join.0.max(mixer.0).max(moe.0).max(floats.0 + logits),
            history,
            chosen,
            sorted,
            tile_count,
            tiles,
            outputs,
            tokens,
            ints: ints.0,
            packed: n * widest.into_iter().fold(0, usize::max),
            slots: BOOKS.words.len(),
            tables: BOOKS.words.len() + layers * shape.experts * 3,
            embedded: (n * model.embedding.row_bytes()) as u64,
            logits,
        }
    }

    /// A token's queries, keys, values and gates.
    pub fn attention_stride(model: &Model) -> usize {
        2 * (model.shape.attention.query_width() + model.shape.attention.kv_width())
    }

    /// A token's channels, z, beta and alpha.
    pub fn delta_net_stride(model: &Model) -> usize {
        let net = model.shape.delta_net;
        net.channels() + net.value_width() + 2 * net.value_heads
    }

    /// Bytes of the largest buffer.
    pub fn largest(&self) -> u64 {
        4 * self.floats.max(self.ints).max(self.packed) as u64
    }

    /// Bytes on the device.
    pub fn bytes(&self) -> u64 {
        4 * (self.floats + self.ints + self.packed + self.tables) as u64 + self.embedded
    }

    /// Bytes in which the host sees results: two reports of routing, the residual stream, and the logits.
    pub fn readback_bytes(&self) -> u64 {
        4 * (2 * self.sorted + self.shown_hidden + self.logits) as u64
    }
}
