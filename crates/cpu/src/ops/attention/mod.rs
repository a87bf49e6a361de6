//! The attention mixer: a running softmax over pages, so that no row of scores is ever held whole.
//!
//! The query heads that share a KV head are the rows of one product, so each page is read once for all of them.
//! A span of few tokens has too few rows to keep the threads busy, so its pages are split among tasks instead.
//! How they are split follows from a token's position alone, so checking a draft gives the bits that decoding would.

mod floats;
mod shorts;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use redlite_backend::{MOST_CHECKED_TOKENS, PAGE_TOKENS};
use redlite_model::{AttentionShape, RopePairs};

use super::pages::PageLayout;
use super::{Ops, rows};

use crate::simd::{Element, F, Simd, with_simd};
use crate::slab::Slab;
use crate::step::{Chunk, Piece, Span};
use crate::weights::{Attention, Mixer};
use shorts::Shorts;

/// Rows of queries in a task, where a piece has that many. The more there are, the more share each page's rounding.
const LEAST_ROWS: usize = 64;
const ROWS: usize = 256;
/// Tasks have more than the least rows only while each thread still gets this many.
const TASKS_PER_THREAD: usize = 8;
/// A split has at least this many pages, and there are at most this many splits.
const SPLIT_PAGES: usize = 2;
const MOST_SPLITS: usize = 16;

/// Floats in the result of one row over some pages: its weighted sum of values, its largest score, the sum of its
/// weights, and padding to a cache line.
pub(crate) fn partial_len(shape: &AttentionShape) -> usize {
    shape.head_dim + 16
}

/// Whether a span is treated as decoding, rather than as a prompt.
fn is_short(span: &Span) -> bool {
    span.rows.len() <= MOST_CHECKED_TOKENS
}

/// Among how many tasks the pages are split for the last of a span's first `tokens` tokens.
fn splits(span: &Span, tokens: usize) -> usize {
    let pages = (span.position + tokens).div_ceil(PAGE_TOKENS);
    if is_short(span) { (pages / SPLIT_PAGES).clamp(1, MOST_SPLITS) } else { 1 }
}

/// Some rows of one KV head over some pages. Row `r` of a piece is its token `r / group` and query head `r % group`.
struct Task<'a> {
    piece: &'a Piece<'a>,
    kv_head: usize,
    first_row: usize,
    pages: Range<usize>,
    /// `[row][partial_len]`.
    partials: &'a mut [f32],
}

/// What the tasks of a layer share.
struct Kernel<'a> {
    shape: AttentionShape,
    /// The layer's place in a page.
    index: usize,
    pages: &'a Slab,
    /// `[token][queries, keys, values, gate]`.
    projected: &'a [f32],
    stride: usize,
}

impl Ops<'_> {
    pub fn attention<E: Element>(&mut self, number: usize, pages: &mut Slab) {
        let (layer, shape, isa) = (&self.weights.layers[number], self.model.shape.attention, self.machine.isa);
        let Mixer::Attention(weights) = &layer.mixer else { panic!("layer {number} has no attention") };
        for chunk in self.step.chunks(self.chunk_room(), |span| splits(span, span.rows.len())) {
            let (inputs, queries) = match self.step.wants(&chunk) {
                true => (&weights.inputs[..], shape.query_width()),
                false => (&weights.inputs[1..3], 0),
            };
            let stride = self.enter_mixer(&chunk.rows, &layer.mixer_norm, inputs);
            self.rotate(&chunk, weights, stride, queries);
            let projected = &self.scratch.projected;
            for piece in &chunk.pieces {
                for (row, position) in (piece.row..).zip(piece.position()..).take(piece.tokens.len()) {
                    let page = pages.get_mut(piece.span.pages[position / PAGE_TOKENS].0);
                    let keys = &projected[row * stride + queries..];
                    let (token, row) = (position % PAGE_TOKENS, [keys, &keys[shape.kv_width()..]]);
                    with_simd!(isa, S => PageLayout(shape).store::<S, E>(page, layer.mixer_index, token, row));
                }
            }

            if queries == 0 {
                continue;
            }

            let kernel = Kernel { shape, index: layer.mixer_index, pages, projected, stride };
            let tasks = kernel.tasks(&chunk, self.machine.pool.threads(), &mut self.scratch.results);
            self.machine.pool.for_each(tasks, |task| with_simd!(isa, S => kernel.attend::<S, E>(task)));

            let (mut tokens, mut partials) = (Vec::new(), &self.scratch.results[..]);
            for piece in &chunk.pieces {
                let (count, splits) = (piece.tokens.len(), splits(piece.span, piece.tokens.end));
                let own =
                    partials.split_off(..splits * count * shape.heads * partial_len(&shape)).expect("it was written");
                tokens.extend((0..count).map(|token| (own, token, count)));
            }
            let (gated, output) = (weights.inputs.len() > 3, weights.output);
            self.scratch.inner.fill(self.machine, (tokens.len(), output.cols), [output.kind], |row, out| {
                let gate = &projected[row * stride + shape.query_width() + 2 * shape.kv_width()..];
                with_simd!(isa, S => kernel.finish::<S>(tokens[row], gated.then_some(gate), out));
            });
            self.leave_mixer(&chunk.rows, output);
        }
    }

    /// Norms and rotates the queries and keys in place, and scales the queries, of which a token has `queries` floats.
    fn rotate(&mut self, chunk: &Chunk, weights: &Attention, stride: usize, queries: usize) {
        let (shape, epsilon, isa) = (self.model.shape.attention, self.model.shape.epsilon, self.machine.isa);
        let turns = self.scratch.turns.chunks(shape.rope.dims).skip(chunk.rows.start).take(chunk.rows.len());
        self.machine.pool.for_each(turns.zip(self.scratch.projected.chunks_mut(stride)), |(turns, token)| {
            let heads = token[..queries + shape.kv_width()].chunks_exact_mut(shape.head_dim);
            for (number, head) in heads.enumerate() {
                let is_query = number * shape.head_dim < queries;
                if let Some(norm) = if is_query { &weights.query_norm } else { &weights.key_norm } {
                    with_simd!(isa, S => rows::rms_norm::<S>(head, norm, epsilon));
                }
                for (i, [cosine, sine]) in turns.as_chunks().0.iter().enumerate() {
                    let (a, b) = match shape.rope.pairs {
                        RopePairs::Halves => (i, i + shape.rope.dims / 2),
                        RopePairs::Adjacent => (2 * i, 2 * i + 1),
                    };
                    (head[a], head[b]) = (head[a] * cosine - head[b] * sine, head[a] * sine + head[b] * cosine);
                }
                if is_query {
                    with_simd!(isa, S => rows::scale::<S>(head, shape.score_scale));
                }
            }
        });
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct AlignedRow(PageRow);

/// A number for each token of a page.
type PageRow = [f32; PAGE_TOKENS];

impl Kernel<'_> {
    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// Lays the results out as `[piece][split][KV head][row]`.
    fn tasks<'a>(&self, chunk: &'a Chunk, threads: usize, mut results: &'a mut [f32]) -> Vec<Task<'a>> {
        let share = (chunk.rows.len() * self.shape.heads / (TASKS_PER_THREAD * threads) / LEAST_ROWS * LEAST_ROWS)
            .clamp(LEAST_ROWS, ROWS);
        let mut tasks = Vec::new();
        for piece in &chunk.pieces {
            let pages = (piece.position() + piece.tokens.len()).div_ceil(PAGE_TOKENS);
            let (splits, rows) = (splits(piece.span, piece.tokens.end), piece.tokens.len() * self.group());
            for split in 0..splits {
                for kv_head in 0..self.shape.kv_heads {
                    tasks.extend((0..rows).step_by(share).map(|first_row| {
                        let len = share.min(rows - first_row) * partial_len(&self.shape);
                        let partials = results.split_off_mut(..len).expect("the chunk was cut to fit");
                        Task {
                            piece,
                            kv_head,
                            first_row,
                            pages: pages * split / splits..pages * (split + 1) / splits,
                            partials,
                        }
                    }));
                }
            }
        }
        tasks
    }

    #[inline(always)]
    fn attend<S: Simd, E: Element>(&self, task: &mut Task) {
        let (dim, len, group) = (self.shape.head_dim, partial_len(&self.shape), self.group());
        let count = task.partials.len() / len;
        let (mut queries, mut positions) = ([&[][..]; ROWS], [0; ROWS]);
        for (r, partial) in task.partials.chunks_exact_mut(len).enumerate() {
            let (token, head) = ((task.first_row + r) / group, task.kv_head * group + (task.first_row + r) % group);
            queries[r] = &self.projected[(task.piece.row + token) * self.stride + head * dim..][..dim];
            positions[r] = task.piece.position() + token;
            partial.fill(0.0);
            partial[dim] = f32::MIN;
        }
        // Rounding a page to 16 bits pays only if many rows use it. Whether a row does is a matter of its position
        // alone, so that its bits do not depend on where a prompt was cut.
        let rounds = S::DOTS_SHORTS && size_of::<E>() < size_of::<f32>() && !is_short(task.piece.span);
        let mut shorts = if rounds { Some(Shorts::<S>::new(&queries[..count])) } else { None };
        let mut room = vec![AlignedRow::zeroed(); 2 * count];
        let (scores, spare) = bytemuck::cast_slice_mut::<_, PageRow>(&mut room).split_at_mut(count);
        for page in task.pages.start..task.pages.end.min(positions[count - 1] / PAGE_TOKENS + 1) {
            let stored = self.pages.get(task.piece.span.pages[page].0);
            let [keys, values] = PageLayout(self.shape).head::<E>(stored, self.index, task.kv_head);
            let used = PAGE_TOKENS.min(positions[count - 1] + 1 - page * PAGE_TOKENS);
            // The rows from here on lie past the page, and take it in 16 bits.
            let past = if rounds { positions[..count].partition_point(|at| at / PAGE_TOKENS <= page) } else { count };
            let mut shorts = shorts.as_mut().filter(|_| past < count);
            if past > 0 {
                floats::score::<S, E>(&queries[..past], keys, used, scores);
            }
            if let Some(shorts) = &mut shorts {
                shorts.score(past, keys, &mut scores[past..]);
            }
            for (r, partial) in task.partials.chunks_exact_mut(len).enumerate() {
                let visible = (positions[r] + 1).saturating_sub(page * PAGE_TOKENS);
                weigh::<S>(&mut scores[r], visible, partial, dim);
            }
            let (near, far) = task.partials.split_at_mut(past * len);
            if past > 0 {
                floats::blend::<S, E>(&scores[..past], values, used, spare, near);
            }
            if let Some(shorts) = shorts {
                shorts.blend(&scores[past..], values, spare, far);
            }
        }
    }

    /// Joins the splits of one token of a piece of `count` tokens, and gates the result.
    #[inline(always)]
    fn finish<S: Simd>(&self, (partials, token, count): (&[f32], usize, usize), gate: Option<&[f32]>, out: &mut [f32]) {
        let (dim, len, group) = (self.shape.head_dim, partial_len(&self.shape), self.group());
        out.fill(0.0);
        for (head, out) in out.chunks_exact_mut(dim).enumerate() {
            let row = (head / group * count + token) * group + head % group;
            let splits = partials[row * len..].chunks(count * self.shape.heads * len);
            let top = splits.clone().map(|partial| partial[dim]).fold(f32::MIN, f32::max);
            let total: f32 = splits.clone().map(|partial| (partial[dim] - top).exp() * partial[dim + 1]).sum();
            for partial in splits {
                rows::add_scaled::<S>(out, (partial[dim] - top).exp() / total, partial);
            }
        }
        if let Some(gate) = gate {
            rows::update::<S>(
                out,
                gate,
                #[inline(always)]
                |x, gate| x * gate.sigmoid(),
            );
        }
    }
}

/// Turns one row's scores on a page, of which the first `visible` count, into weights relative to the row's
/// largest score so far, and brings its partial result onto that footing.
#[inline(always)]
fn weigh<S: Simd>(scores: &mut PageRow, visible: usize, partial: &mut [f32], dim: usize) {
    if visible < PAGE_TOKENS {
        scores[visible..].fill(f32::NEG_INFINITY);
    }
    let mut top = F::<S>::splat(partial[dim]);
    for scores in scores.chunks_exact(S::LANES) {
        top = top.max(F::load(scores));
    }
    let top = top.max_lane();
    if top > partial[dim] {
        let shrink = (partial[dim] - top).exp();
        rows::scale::<S>(&mut partial[..dim], shrink);
        (partial[dim], partial[dim + 1]) = (top, partial[dim + 1] * shrink);
    }
    let mut total = F::<S>::splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = (F::<S>::load(scores) - top).exp();
        weights.store(scores);
        total = total + weights;
    }
    partial[dim + 1] += total.sum();
}
