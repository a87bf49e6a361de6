//! Attention's two products on one page of integers, as [`pairs`](crate::matmul::pairs).

use redlite_backend::PAGE_TOKENS;

use crate::matmul::multiply_pairs;
use crate::matmul::pairs::round_inputs;
use crate::pages::{BLOCK, Half, PageRow, scaled_together};
use crate::simd::{Element, F, Simd};

/// Rows of inputs in 16 bits.
pub(super) struct Rounded {
    /// `[row][len / 2]`.
    pairs: Vec<f32>,
    units: Vec<f32>,
    len: usize,
}

impl Rounded {
    pub fn new(rows: usize, len: usize) -> Self {
        Self { pairs: vec![0.0; rows * len / 2], units: vec![0.0; rows], len }
    }

    #[inline(always)]
    pub fn set<S: Simd>(&mut self, row: usize, floats: &[f32]) {
        self.units[row] = round_inputs::<S>(floats, &mut self.pairs[row * self.len / 2..]);
    }

    /// The pairs of a row's inputs from `first`.
    #[inline(always)]
    fn pairs(&self, row: usize, first: usize) -> &[f32] {
        &self.pairs[(row * self.len + first) / 2..]
    }
}

/// Multiplies the queries from `first_row` on by at least the first `used` keys of a page.
#[inline(always)]
pub(super) fn score<S: Simd, E: Element>(
    (queries, first_row): (&Rounded, usize),
    keys: Half<E>,
    used: usize,
    scores: &mut [PageRow],
) {
    let (dim, run) = (queries.len, scaled_together::<E>(queries.len));
    for first in (0..used).step_by(2 * S::LANES) {
        for from in (0..dim).step_by(run) {
            let scales = &keys.scales[from / run * PAGE_TOKENS + first..][..2 * S::LANES];
            multiply_pairs::<S, E>(
                (scores.len(), run / 2),
                #[inline(always)]
                |r| queries.pairs(first_row + r, from),
                (&keys.elements[(first / BLOCK * dim + from) * BLOCK + 2 * (first % BLOCK)..], 2 * BLOCK),
                #[inline(always)]
                |r, sums| {
                    let (unit, scores) = (queries.units[first_row + r], &mut scores[r][first..][..2 * S::LANES]);
                    for (v, scores) in scores.chunks_exact_mut(S::LANES).enumerate() {
                        let before = if from == 0 { F::splat(0.0) } else { F::load(scores) };
                        let sum = sums[v].to_float() * F::load(&scales[v * S::LANES..]);
                        sum.mul_add(F::splat(unit), before).store(scores);
                    }
                },
            );
        }
    }
}

/// Adds at least the first `used` values of a page, by each row's weights, to the start of that row of `totals`.
#[inline(always)]
pub(super) fn blend<S: Simd, E: Element>(
    weights: &[PageRow],
    values: Half<E>,
    used: usize,
    (scaled, rounded): (&mut [PageRow], &mut Rounded),
    totals: &mut [f32],
) {
    let (dim, len) = (values.elements.len() / PAGE_TOKENS, totals.len() / weights.len());
    let run = scaled_together::<E>(dim);
    for from in (0..dim).step_by(run) {
        values.scale_weights::<S>(from / run, weights, scaled);
        for r in 0..weights.len() {
            rounded.set::<S>(r, &scaled[r]);
        }
        for first in (from..from + run).step_by(2 * S::LANES) {
            multiply_pairs::<S, E>(
                (weights.len(), used.next_multiple_of(BLOCK) / 2),
                #[inline(always)]
                |r| rounded.pairs(r, 0),
                (&values.elements[first / BLOCK * BLOCK * PAGE_TOKENS + 2 * (first % BLOCK)..], 2 * BLOCK),
                #[inline(always)]
                |r, sums| {
                    let (unit, totals) = (rounded.units[r], &mut totals[r * len + first..][..2 * S::LANES]);
                    for (v, total) in totals.chunks_exact_mut(S::LANES).enumerate() {
                        sums[v].to_float().mul_add(F::splat(unit), F::load(total)).store(total);
                    }
                },
            );
        }
    }
}
