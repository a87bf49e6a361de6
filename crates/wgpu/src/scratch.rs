//! Where everything lies in the working buffers. Offsets are in words, and each area suits the largest block.

use redlite_backend::PAGE_TOKENS;
use redlite_model::{Attention, DeltaNetShape, IndexerShape, Model, Op, Rope};

use crate::books::BOOKS;
use crate::kernel::LEAST_TILE;

/// A step of up to this many tokens takes GEMVs, and runs ahead of the expert cache.
pub const SHORT_STEP: usize = 8;
/// The most pieces into which attention splits one token's pages.
pub const MOST_SPLITS: usize = 128;
/// The most slots, over all pools, into which kernels may fetch experts during a step.
pub const MOST_SPARES: usize = 256;
/// The word of `ints` that has the ticket of the dispatch that has halted the step, or 0.
pub const HALT: usize = 0;
/// The word that counts the passes that have run.
pub const TICKS: usize = 1;
/// The two that count a card's waits for the host: the answered ones, and the others.
pub const WAITS: usize = 2;
/// The one that has how many of the present block's experts the CPU computes.
pub const OFFLOADED: usize = 4;
/// For an expert that has no slot, and for a word that has not been written.
pub const ABSENT: u32 = u32::MAX;
/// The threads of the router's kernel, each of which writes one of the experts that it ranks.
const MOST_RANKED: usize = 64;
/// The host searches this many peaks of a row of logits, and then only under the highest.
const MOST_COLUMNS: usize = 4096;
/// An indexer takes as many tokens at a time as have this many scores, and list this many groups.
const MOST_GROUP_SCORES: usize = 8 << 20;
const MOST_CHOSEN_GROUPS: usize = 1 << 20;

/// A conversation's length, rounded up so that one token's dispatches are nearly always those of the last.
pub fn rounded_length(tokens: usize) -> usize {
    tokens.max(1024).next_power_of_two()
}

/// A rotary encoding of the first position of each group of tokens, which is given to the group's last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Turns {
    pub rope: Rope,
    pub group: usize,
}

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

/// The layout of a card's mailbox, which starts with the table of the host's cache.
#[derive(Clone, Copy, Debug)]
pub struct Mail {
    pub serial: usize,
    pub handover: usize,
    /// Each MoE block's part starts with its post: its history, and what the next router has ranked.
    pub blocks: usize,
    pub block_words: usize,
    /// Its two answers within that. Each is its bells, its words and a checksum.
    pub places: usize,
    pub result: usize,
    pub words: usize,
}

impl Mail {
    /// Words in a line of any GPU's cache.
    pub const LINE: usize = 32;
    pub const BELLS: usize = 256;

    fn new(model: &Model, top_k: usize, most_ranked: usize) -> Self {
        let [pairs, ranked, rows] = [top_k, most_ranked, model.shape.hidden].map(|each| SHORT_STEP * each);
        let lines = |words: usize| words.next_multiple_of(Self::LINE);
        let answer = |words: usize| Self::BELLS * Self::LINE + lines(words + 1);
        let serial = lines(3 * model.routed_experts());
        let (handover, places) = (serial + Self::LINE, lines(pairs + ranked));
        let (blocks, result) = (handover + lines(2 + 2 * pairs + rows), places + answer(3 * pairs));
        let block_words = result + answer(rows);
        Self {
            serial,
            handover,
            blocks,
            block_words,
            places,
            result,
            words: blocks + model.moes().count() * block_words,
        }
    }
}

/// The layout of the `floats`, `ints`, `packed` and `tables` buffers.
#[derive(Clone, Debug)]
pub struct Scratch {
    /// `[token][stream][hidden]`.
    pub residual: usize,
    /// `[token][hidden]`: a block's input, and where the CPU's part of its result is added. With one stream both are
    /// the residual stream, and the input is yet to be normed.
    pub input: usize,
    pub branch: usize,
    /// `[token][stream]`: the factor of its norm, and that of the block's result.
    pub stream_factors: usize,
    pub stream_gates: usize,
    /// `[token][pair][cosine, sine]` of each distinct rotary encoding.
    pub turns: Vec<(Turns, usize)>,
    /// `[token][experts + 1]`; the last is the shared expert's.
    pub scores: usize,
    /// The same of the next block's router, run early.
    pub early_scores: usize,
    /// `[token][top_k]`.
    pub route_weights: usize,
    /// `[token]`.
    pub shared_gates: usize,
    /// By row of `packed`: what its F16 numbers have been divided by.
    pub factors: usize,
    /// The start of the area that an MTP head's join, a hyper-connection, each operation and the logits use in turn.
    pub work: usize,
    /// `[output row][stream][hidden]`.
    pub picked: usize,
    /// A hyper-connection's products: those of down and inject, in a short step for each stream, and those of up.
    pub lowered: usize,
    pub lowered_stride: usize,
    pub rank: usize,
    pub raised: usize,
    /// `[token][stream][hidden]` that an MTP head takes, and `[token][stream][2 × hidden]` that it joins.
    pub previous: usize,
    pub paired: usize,
    /// `[token]` of all that a mixer projects.
    pub projected: usize,
    /// `[token][channels]` in DeltaNet; `[token][split][head][head_dim + 2]` in attention.
    pub between: usize,
    /// The splits that attention's tokens may have together. A short step's never lack any, and so add up as one alone.
    pub attention_pieces: usize,
    /// `[token]` of the input of a mixer's output matrix, or of a table's rows.
    pub mixed: usize,
    /// `[token]` of the sums of the squares of each 32 outputs of DeltaNet.
    pub head_squares: usize,
    /// `[token][group]` of an indexer.
    pub group_scores: usize,
    /// `[token][gate, up][width]`, and `[token][width]` of a short step.
    pub ffn_inner: usize,
    pub ffn_activated: usize,
    /// `[token][top_k][gate, up][width]`.
    pub routed_inner: usize,
    /// `[token][top_k][hidden]`.
    pub routed_outer: usize,
    pub shared_inner: usize,
    pub shared_outer: usize,
    pub floats: usize,

    /// The most experts that a token uses in a block.
    pub top_k: usize,
    /// For each MoE block, [`Scratch::history_of`], and [`Scratch::ranked_of`].
    pub history: usize,
    ranked: usize,
    /// How many experts an early router ranks for each token of a short step. Those after its choice are often near
    /// misses, which an idle disk has the time to read.
    pub most_ranked: usize,
    /// For each spare slot, `moe × experts + expert` of what a kernel has fetched into it, and then its address.
    pub arrivals: usize,
    pub spares: usize,
    /// `[token][top_k]`, and in a long step the same of an early router.
    pub chosen: usize,
    /// Indexes into `chosen`, by expert.
    pub sorted: usize,
    /// `[token][top_k]` of a short step: the spare slot that has a missing expert.
    pub landed: usize,
    /// `[move][gate, up, down, slot]`: addresses, for `fetch.wgsl`.
    pub moves: usize,
    /// An answer of the host, until it is known to be whole.
    pub collected: usize,
    pub tile_count: usize,
    /// `[tile][expert, first of sorted, count]`.
    pub tiles: usize,
    /// `[output row]`: its token. The host writes from here on.
    pub outputs: usize,
    /// `[token][position, offset of its span's pages, extent]`, and then those lists of pages. The extent is twice the
    /// tokens from this one to its span's end, plus 1 for a span's first.
    pub tokens: usize,
    /// `[token][top_k + 1]` of an indexer.
    pub chosen_groups: usize,
    /// `[state][key head]` of a dispatch of DeltaNet, which leaves them 0.
    pub read_counts: usize,
    pub ints: usize,

    pub packed: usize,

    /// `[moe][expert][gate, up, down]`: byte addresses.
    pub slots: usize,
    pub tables: usize,
    pub mail: Mail,

    /// Bytes of a step's embedding rows, after which come those of a table of n-grams, and of both.
    pub table_rows: usize,
    pub gathered: u64,
    /// Peaks in a row of logits.
    pub columns: usize,
    /// Words of all rows of logits and their peaks.
    pub logits: usize,
    /// Words of the residual stream that a short step shows the host.
    pub shown_hidden: usize,
}

fn most<T>(items: &[T], size: impl Fn(&T) -> usize) -> usize {
    items.iter().map(size).max().unwrap_or(0)
}

impl Scratch {
    pub fn new(model: &Model, limits: Limits) -> Self {
        let (mut attentions, mut nets, mut ffn_width, mut moes) = (Vec::new(), Vec::new(), 0, Vec::new());
        for block in &model.blocks {
            match &block.op {
                Op::Attention(attention) => attentions.push(&**attention),
                Op::DeltaNet(net) => nets.push(net.shape),
                Op::Ffn(ffn) => ffn_width = ffn.width().max(ffn_width),
                Op::Moe(moe) => moes.push(&**moe),
                Op::Latent(_) | Op::NGrams(_) | Op::Steer(_) => {}
            }
        }
        let (shape, n, experts) = (model.shape, limits.tokens, model.experts_per_moe());
        let top_k = most(&moes, |moe| moe.router.top_k);
        let (pairs, mut floats, mut turns) = (n * top_k, Bump::default(), Vec::<(Turns, usize)>::new());
        let (streams, width, ngrams) = (shape.residual_streams, shape.residual_width(), model.ngrams());
        let indexers = Vec::from_iter(attentions.iter().flat_map(|own| &own.indexer).map(|indexer| indexer.shape));
        let residual = floats.take(n * width);
        let [input, branch] = [(); 2].map(|()| if streams > 1 { floats.take(n * shape.hidden) } else { residual });
        for attention in &attentions {
            for group in attention.indexer.iter().map(|indexer| indexer.shape.group).chain([1]) {
                let own = Turns { rope: attention.shape.rope, group };
                if turns.iter().all(|known| known.0 != own) {
                    turns.push((own, floats.take(n * own.rope.dims)));
                }
            }
        }
        let [scores, early_scores, route_weights, shared_gates, factors, stream_factors, stream_gates] =
            [experts + 1, experts + 1, top_k, 1, top_k.max(streams), streams, streams]
                .map(|each| floats.take(n * each));

        let (mut join, mut hyper, mut mixer, mut ffn, mut moe) = (floats, floats, floats, floats, floats);
        let joined = if model.mtp.is_some() { width } else { 0 };
        let [previous, paired] = [joined, 2 * joined].map(|each| join.take(n * each));
        let (rank, gated) = model
            .output_hyper
            .as_ref()
            .and_then(|hyper| hyper.gated())
            .map_or((0, 0), |hyper| (hyper.down.rows, width));
        let lowered_stride = rank + streams.next_multiple_of(4);
        let [picked, lowered, raised] =
            [limits.output_rows * gated, n.max(SHORT_STEP * streams) * lowered_stride, n * gated]
                .map(|words| hyper.take(words));
        let (table_width, table_stride) = ngrams.map_or((0, 0), |ngrams| (ngrams.key.cols, width + shape.hidden));
        let mixed_width = most(&attentions, |own| own.shape.query_width())
            .max(most(&nets, DeltaNetShape::value_width))
            .max(table_width);
        let attention_pieces = SHORT_STEP * MOST_SPLITS.min(rounded_length(limits.context) / PAGE_TOKENS);
        let partials = n.max(attention_pieces) * most(&attentions, |own| own.shape.heads * (own.shape.head_dim + 2));
        let stride = most(&attentions, |own| Self::attention_stride(own)).max(most(&nets, Self::delta_net_stride));
        // For one token at least.
        let within = |limit: usize, row: usize| (n * row).min(limit.max(row));
        let [projected, between, mixed, head_squares, group_scores] = [
            n * stride.max(table_stride),
            partials.max(n * most(&nets, DeltaNetShape::channels)),
            n * mixed_width,
            n * most(&nets, DeltaNetShape::value_width) / 32,
            within(MOST_GROUP_SCORES, most(&indexers, |indexer| rounded_length(limits.context) / indexer.group)),
        ]
        .map(|words| mixer.take(words));
        let [ffn_inner, ffn_activated] = [2 * n, SHORT_STEP].map(|rows| ffn.take(rows * ffn_width));
        let routed_width = most(&moes, |moe| moe.router.top_k * moe.expert_width());
        let shared_width = most(&moes, |moe| moe.shared_width());
        let [routed_inner, routed_outer, shared_inner, shared_outer] =
            [2 * routed_width, top_k * shape.hidden, 2 * shared_width, shape.hidden].map(|each| moe.take(n * each));
        let columns = MOST_COLUMNS.min(shape.vocab.div_ceil(4));
        let logits = limits.output_rows * (shape.vocab + columns);

        let mut ints = Bump(8);
        let page_lists = limits.output_rows * limits.context.div_ceil(PAGE_TOKENS);
        let most_ranked = (top_k + top_k / 2).min(experts).min(MOST_RANKED);
        let [history, ranked, arrivals, spares, chosen, sorted, landed, moves, tile_count, tiles, outputs, tokens] = [
            moes.len() * SHORT_STEP * top_k,
            moes.len() * SHORT_STEP * most_ranked,
            MOST_SPARES,
            MOST_SPARES,
            2 * pairs,
            pairs,
            SHORT_STEP * top_k,
            4 * experts.max(SHORT_STEP * top_k),
            1,
            3 * (pairs / LEAST_TILE + experts),
            limits.output_rows,
            3 * n + page_lists,
        ]
        .map(|words| ints.take(words));

        let collected = ints.take(SHORT_STEP * shape.hidden.max(3 * top_k));
        let read_counts = ints.take(SHORT_STEP * most(&nets, |net| net.key_heads));
        let chosen_groups = ints.take(within(MOST_CHOSEN_GROUPS, most(&indexers, |indexer| indexer.top_k + 1)));
        let table_rows = (n * model.embedding.row_bytes()).next_multiple_of(16);
        let table_bytes = ngrams.map_or(0, |ngrams| ngrams.table.kind.bytes_for(table_width));

        let widest = [width + joined, rank, mixed_width, ffn_width, routed_width, shared_width];
        Self {
            residual,
            input,
            branch,
            stream_factors,
            stream_gates,
            picked,
            lowered,
            lowered_stride,
            rank,
            raised,
            head_squares,
            attention_pieces,
            read_counts,
            group_scores,
            chosen_groups,
            table_rows,
            turns,
            scores,
            early_scores,
            ranked,
            most_ranked,
            moves,
            mail: Mail::new(model, top_k, most_ranked),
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
            ffn_inner,
            ffn_activated,
            routed_inner,
            routed_outer,
            shared_inner,
            shared_outer,
            collected,
            floats: join.0.max(hyper.0).max(mixer.0).max(ffn.0).max(moe.0).max(floats.0 + logits),
            top_k,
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
            tables: BOOKS.words.len() + model.routed_experts() * 3,
            gathered: (table_rows + n * table_bytes) as u64,
            logits,
        }
    }

    /// Where one of the model's rotary encodings has its turns.
    pub fn turns_of(&self, turns: Turns) -> usize {
        self.turns.iter().find(|known| known.0 == turns).expect("a block has it").1
    }

    /// The most tokens that an indexer has room for, in conversations of up to `longest`.
    pub fn indexed_at_once(indexer: IndexerShape, longest: usize) -> usize {
        (MOST_GROUP_SCORES / (longest / indexer.group)).min(MOST_CHOSEN_GROUPS / (indexer.top_k + 1)).max(1)
    }

    /// Where a MoE block leaves the experts of up to [`SHORT_STEP`] last tokens, as `[token][its own top_k]`.
    pub fn history_of(&self, moe: usize) -> usize {
        self.history + moe * SHORT_STEP * self.top_k
    }

    /// Where it leaves what the next block's router, run early in a short step, has ranked for each token.
    pub fn ranked_of(&self, moe: usize) -> usize {
        self.ranked + moe * SHORT_STEP * self.most_ranked
    }

    /// A token's queries, keys and values, then any gates, then an indexer's queries and key.
    pub fn attention_stride(Attention { shape, gate, indexer, .. }: &Attention) -> usize {
        let indexed = indexer.as_ref().map_or(0, |indexer| indexer.query.rows + indexer.key.rows);
        shape.query_width() + 2 * shape.kv_width() + gate.as_ref().map_or(0, |gate| gate.rows) + indexed
    }

    /// A token's channels, z, beta and alpha.
    pub fn delta_net_stride(net: &DeltaNetShape) -> usize {
        (net.channels() + net.value_width() + 2 * net.value_heads).next_multiple_of(4)
    }

    /// Bytes of the largest buffer.
    pub fn largest(&self) -> u64 {
        4 * self.floats.max(self.ints).max(self.packed) as u64
    }

    /// Bytes on the device.
    pub fn bytes(&self) -> u64 {
        4 * (self.floats + self.ints + self.packed + self.tables) as u64 + self.gathered
    }

    /// Bytes in which the host sees results: two reports of routing, the residual stream, and the logits.
    pub fn readback_bytes(&self) -> u64 {
        4 * (2 * self.sorted + self.shown_hidden + self.logits) as u64
    }
}
