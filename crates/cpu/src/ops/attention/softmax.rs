//! A running softmax over a row's pages, in an order that follows from the pages' numbers alone.
//!
//! The pages are dealt out to a few splits. Each split is summed from nothing, and the splits are then merged in
//! order. One task may do that for all of them, or each may have a task of its own: the bits are the same.

use std::ops::Range;

use redlite_backend::PAGE_TOKENS;

use crate::pages::PageRow;
use crate::rows;
use crate::simd::{F, Simd};

/// Pages are dealt this many at a time, to at most this many splits.
const DEALT_PAGES: usize = 4;
const MOST_SPLITS: usize = 16;

/// How many splits the first `tokens` tokens of a conversation reach.
pub(super) fn splits(tokens: usize) -> usize {
    tokens.div_ceil(DEALT_PAGES * PAGE_TOKENS).min(MOST_SPLITS)
}

/// A split's share of the first `pages` pages.
pub(super) fn pages_of(split: usize, pages: usize) -> impl Iterator<Item = usize> {
    let firsts = (split * DEALT_PAGES..pages).step_by(MOST_SPLITS * DEALT_PAGES);
    firsts.flat_map(move |first| first..pages.min(first + DEALT_PAGES))
}

/// Makes it the result of no pages.
#[inline(always)]
pub(super) fn clear(partial: &mut [f32], dim: usize) {
    partial.fill(0.0);
    partial[dim] = f32::MIN;
}

/// Adds a partial result to the sums of another, whose largest score and sum of weights are given. Gives the new two.
#[inline(always)]
pub(super) fn merge<S: Simd>(sums: &mut [f32], [top, total]: [f32; 2], other: &[f32]) -> [f32; 2] {
    let (other_top, other_total) = (other[sums.len()], other[sums.len() + 1]);
    // The row lies before all of that split's pages.
    if other_total == 0.0 {
        return [top, total];
    }
    let shrink = (-(top - other_top).abs()).exp();
    let (own, others) = if other_top > top { (shrink, 1.0) } else { (1.0, shrink) };
    rows::update::<S>(
        sums,
        other,
        #[inline(always)]
        |sum, other| other.mul_add(F::splat(others), sum * own),
    );
    [top.max(other_top), total * own + other_total * others]
}

/// Adds rows of partial results, each `len` long, to as many others.
#[inline(always)]
pub(super) fn merge_rows<S: Simd>(partials: &mut [f32], others: &[f32], dim: usize, len: usize) {
    for (partial, other) in partials.chunks_exact_mut(len).zip(others.chunks_exact(len)) {
        let (sums, rest) = partial.split_at_mut(dim);
        [rest[0], rest[1]] = merge::<S>(sums, [rest[0], rest[1]], other);
    }
}

/// Turns one row's scores on a page, of which the `visible` ones count, into weights relative to the row's
/// largest score so far, and brings its partial result onto that footing.
#[inline(always)]
pub(super) fn weigh<S: Simd>(scores: &mut PageRow, visible: Range<usize>, partial: &mut [f32], dim: usize) {
    if visible.start > 0 {
        scores[..visible.start.min(PAGE_TOKENS)].fill(f32::NEG_INFINITY);
    }
    if visible.end < PAGE_TOKENS {
        scores[visible.end..].fill(f32::NEG_INFINITY);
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

/// Makes a head's result of its sums, whose largest score and sum of weights are given.
#[inline(always)]
pub(super) fn normalize<S: Simd>(sums: &mut [f32], [top, total]: [f32; 2], sink: Option<&f32>) {
    rows::scale::<S>(sums, (total + sink.map_or(0.0, |sink| (sink - top).exp())).recip());
}
