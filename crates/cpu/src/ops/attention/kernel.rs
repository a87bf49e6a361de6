//! Attention's tasks. The query heads that share a KV head are the rows of one product, so each page is read once for
//! all of them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use redlite_backend::{MOST_CHECKED_TOKENS, PAGE_TOKENS, SpanLayout};
use redlite_model::AttentionShape;

use super::floats;
use super::past::Past;
use super::shorts::{self, Rounded};
use super::softmax;
use crate::batch::Piece;
use crate::pages::{PageRow, is_paired};
use crate::rows;
use crate::scratch::partial_len;
use crate::simd::{Element, Simd};
use crate::weights::Attention;

/// Rows of queries in a task, where a piece has that many. The more there are, the more share each page's reading.
const LEAST_ROWS: usize = 64;
const ROWS: usize = 128;
/// Tasks have more than the least rows only while each thread still gets this many.
const TASKS_PER_THREAD: usize = 8;

/// Partial results for each row of a span's first `tokens` tokens. A span of few tokens has too few rows to keep the
/// threads busy, so each split of its pages has a task of its own.
pub(super) fn parts(shape: &AttentionShape, span: &SpanLayout, tokens: usize) -> usize {
    if span.rows.len() <= MOST_CHECKED_TOKENS { splits(shape, span.position + tokens) } else { 1 }
}

/// A window has too few pages to split.
fn splits(shape: &AttentionShape, tokens: usize) -> usize {
    if shape.window.is_some() { 1 } else { softmax::splits(tokens) }
}

/// Some rows of one KV head over some splits. Row `r` of a piece is its token `r / group` and query head `r % group`.
pub(super) struct Task<'a> {
    piece: &'a Piece<'a>,
    kv_head: usize,
    first_row: usize,
    splits: Range<usize>,
    /// `[row][partial_len]`.
    partials: &'a mut [f32],
}

/// What the tasks of a block share.
pub(super) struct Kernel<'a> {
    pub shape: AttentionShape,
    pub past: &'a Past<'a>,
    /// `[token][queries, keys, values, gate]`.
    pub projected: &'a [f32],
    pub stride: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct AlignedRow(PageRow);

impl Kernel<'_> {
    /// Query heads for each KV head.
    fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// Lays the results out as `[piece][part][KV head][row]`.
    pub fn tasks<'a>(&self, pieces: &'a [Piece], threads: usize, mut results: &'a mut [f32]) -> Vec<Task<'a>> {
        let tokens: usize = pieces.iter().map(|piece| piece.tokens.len()).sum();
        let share = (tokens * self.shape.heads / (TASKS_PER_THREAD * threads) / LEAST_ROWS * LEAST_ROWS)
            .clamp(LEAST_ROWS, ROWS);
        let mut tasks = Vec::new();
        for piece in pieces {
            let (parts, rows) = (parts(&self.shape, piece.span, piece.tokens.end), piece.tokens.len() * self.group());
            let each = splits(&self.shape, piece.position() + piece.tokens.len()) / parts;
            for part in 0..parts {
                for kv_head in 0..self.shape.kv_heads {
                    tasks.extend((0..rows).step_by(share).map(|first_row| {
                        let len = share.min(rows - first_row) * partial_len(self.shape.head_dim);
                        let partials = results.split_off_mut(..len).expect("the chunk was cut to fit");
                        Task { piece, kv_head, first_row, splits: part * each..(part + 1) * each, partials }
                    }));
                }
            }
        }
        tasks
    }

    #[inline(always)]
    pub fn attend<S: Simd, E: Element>(&self, task: &mut Task) {
        let (dim, len, group) = (self.shape.head_dim, partial_len(self.shape.head_dim), self.group());
        let (count, paired) = (task.partials.len() / len, is_paired::<S, E>());
        let (mut queries, mut positions) = ([&[][..]; ROWS], [0; ROWS]);
        let [mut rounded_queries, mut rounded_weights] =
            [dim, PAGE_TOKENS].map(|len| Rounded::new(if paired { count } else { 0 }, len));
        for r in 0..count {
            let (token, head) = ((task.first_row + r) / group, task.kv_head * group + (task.first_row + r) % group);
            queries[r] = &self.projected[(task.piece.row + token) * self.stride + head * dim..][..dim];
            positions[r] = task.piece.position() + token;
            if paired {
                rounded_queries.set::<S>(r, queries[r]);
            }
        }
        let later_len = if task.splits.len() > 1 { count * len } else { 0 };
        let mut room = vec![AlignedRow::zeroed(); 2 * count + later_len.div_ceil(PAGE_TOKENS)];
        let (room, later) = bytemuck::cast_slice_mut::<_, PageRow>(&mut room).split_at_mut(2 * count);
        let ((scores, spare), later) = (room.split_at_mut(count), &mut later.as_flattened_mut()[..later_len]);
        let (tokens, window) = (positions[count - 1] + 1, self.shape.window.unwrap_or(usize::MAX));
        let pages = (positions[0] + 1).saturating_sub(window) / PAGE_TOKENS..tokens.div_ceil(PAGE_TOKENS);
        for split in task.splits.clone() {
            let partials = if split == task.splits.start { &mut *task.partials } else { &mut *later };
            for partial in partials.chunks_exact_mut(len) {
                softmax::clear(partial, dim);
            }
            let (in_window, dealt) = if self.shape.window.is_some() { (pages.clone(), 0) } else { (0..0, pages.end) };
            for page in in_window.chain(softmax::pages_of(split, dealt)) {
                let [keys, values] = self.past.part().head::<E>(self.past.page(task.piece.span, page), task.kv_head);
                keys.prefetch_scales();
                values.prefetch_scales();
                let (start, used) = (page * PAGE_TOKENS, PAGE_TOKENS.min(tokens - page * PAGE_TOKENS));
                let first = positions[..count].partition_point(|&position| position < start);
                let (scores, partials) = (&mut scores[first..], &mut partials[first * len..]);
                if paired {
                    shorts::score::<S, E>((&rounded_queries, first), keys, used, scores);
                } else {
                    floats::score::<S, E>(&queries[first..count], keys, used, scores);
                }
                for (r, partial) in partials.chunks_exact_mut(len).enumerate() {
                    let end = positions[first + r] + 1 - start;
                    softmax::weigh::<S>(&mut scores[r], end.saturating_sub(window)..end, partial, dim);
                }
                if paired {
                    shorts::blend::<S, E>(scores, values, used, (spare, &mut rounded_weights), partials);
                } else {
                    floats::blend::<S, E>(scores, values, used, spare, partials);
                }
            }
            if split > task.splits.start {
                softmax::merge_rows::<S>(task.partials, later, dim, len);
            }
        }
    }
}

/// Merges the parts of one token of a piece of `count` tokens, and gates the result.
#[inline(always)]
pub(super) fn finish<S: Simd>(
    Attention { shape, sinks, .. }: &Attention,
    (partials, token, count): (&[f32], usize, usize),
    gate: Option<&[f32]>,
    out: &mut [f32],
) {
    let (dim, len, group) = (shape.head_dim, partial_len(shape.head_dim), shape.heads / shape.kv_heads);
    for (head, out) in out.chunks_exact_mut(dim).enumerate() {
        let partials = &partials[((head / group * count + token) * group + head % group) * len..];
        out.copy_from_slice(&partials[..dim]);
        let mut so_far = [partials[dim], partials[dim + 1]];
        for other in partials.chunks(count * shape.heads * len).skip(1) {
            so_far = softmax::merge::<S>(out, so_far, other);
        }
        softmax::normalize::<S>(out, so_far, sinks.get(head));
    }
    if let Some(gate) = gate {
        rows::gate_by_sigmoid::<S>(out, gate);
    }
}
