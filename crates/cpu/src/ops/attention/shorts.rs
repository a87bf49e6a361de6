//! Attention's two products on one whole page, in 16-bit integers, which multiply at twice the rate of floats.

use redlite_backend::PAGE_TOKENS;

use super::{PageRow, ROWS};
use crate::matmul::multiply_columns;
use crate::matmul::pairs::{pair, round_row, unit};
use crate::ops::pages::{BLOCK, Half, is_scaled};

use crate::simd::{Element, F, Simd, U, prefetch};

/// A task's queries in 16 bits, and room for part of a page.
pub(super) struct Shorts<S: Simd> {
    /// `[row][dimension / 2]`, with a pair in the bits of each float.
    queries: Vec<f32>,
    units: [f32; ROWS],
    columns: Vec<[U<S>; 2]>,
}

impl<S: Simd> Shorts<S> {
    #[inline(always)]
    pub fn new(queries: &[&[f32]]) -> Self {
        let dim = queries[0].len();
        let (mut pairs, mut units) = (vec![0.0; queries.len() * dim / 2], [0.0; ROWS]);
        for (r, pairs) in pairs.chunks_exact_mut(dim / 2).enumerate() {
            units[r] = round_row::<S>(queries[r], pairs);
        }
        Self { queries: pairs, units, columns: vec![[U::splat(0); 2]; dim.max(PAGE_TOKENS) / 2] }
    }

    /// Multiplies the queries from `first_row` on by a page's keys.
    #[inline(always)]
    pub fn score<E: Element>(&mut self, first_row: usize, keys: Half<E>, scores: &mut [PageRow]) {
        let depth = keys.elements.len() / PAGE_TOKENS / 2;
        let columns = &mut self.columns[..depth];
        for first in (0..PAGE_TOKENS).step_by(2 * S::LANES) {
            let units = round_columns::<S, E>(
                (&keys.elements[first / BLOCK * BLOCK * 2 * depth..], first % BLOCK),
                #[inline(always)]
                |dimension, v| F::load(&keys.scales[dimension / BLOCK * PAGE_TOKENS + first + v * S::LANES..]),
                columns,
            );
            multiply_columns(
                (scores.len(), depth),
                #[inline(always)]
                |r| &self.queries[(first_row + r) * depth..],
                #[inline(always)]
                |k| columns[k],
                #[inline(always)]
                |r, sums| {
                    for v in 0..2 {
                        let score = sums[v].to_float() * units[v] * self.units[first_row + r];
                        score.store(&mut scores[r][first + v * S::LANES..]);
                    }
                },
            );
        }
    }

    /// Adds a page's values, by each row's weights, to the start of that row of `totals`.
    #[inline(always)]
    pub fn blend<E: Element>(
        &mut self,
        weights: &[PageRow],
        values: Half<E>,
        pairs: &mut [PageRow],
        totals: &mut [f32],
    ) {
        const DEPTH: usize = PAGE_TOKENS / 2;
        let (len, columns) = (totals.len() / weights.len(), &mut self.columns[..DEPTH]);
        let mut row_units = [0.0; ROWS];
        for (r, weights) in weights.iter().enumerate() {
            row_units[r] = round_row::<S>(weights, &mut pairs[r]);
        }
        for first in (0..values.elements.len() / PAGE_TOKENS).step_by(2 * S::LANES) {
            let units = round_columns::<S, E>(
                (&values.elements[first / BLOCK * BLOCK * PAGE_TOKENS..], first % BLOCK),
                #[inline(always)]
                |token, _| F::splat(values.scales[first / BLOCK * PAGE_TOKENS + token].into()),
                columns,
            );
            multiply_columns(
                (weights.len(), DEPTH),
                #[inline(always)]
                |r| &pairs[r],
                #[inline(always)]
                |k| columns[k],
                #[inline(always)]
                |r, sums| {
                    let totals = &mut totals[r * len + first..][..2 * S::LANES];
                    for (v, total) in totals.chunks_exact_mut(S::LANES).enumerate() {
                        (sums[v].to_float() * units[v]).mul_add(F::splat(row_units[r]), F::load(total)).store(total);
                    }
                },
            );
        }
    }
}

/// Pairs the rows of a block as [`round_row`] pairs elements, for two vectors' worth of its columns from `first`.
/// `scale(row, vector)` applies to elements that have one. Gives the columns' units.
#[inline(always)]
fn round_columns<S: Simd, E: Element>(
    (block, first): (&[E], usize),
    scale: impl Fn(usize, usize) -> F<S>,
    pairs: &mut [[U<S>; 2]],
) -> [F<S>; 2] {
    let block = &block.as_chunks::<BLOCK>().0[..2 * pairs.len()];
    let mut squares = [[F::<S>::splat(0.0); 2]; 4];
    for (i, four) in block.as_chunks::<4>().0.iter().enumerate() {
        for (j, row) in four.iter().enumerate() {
            prefetch(row.as_ptr().wrapping_add(block.len() * BLOCK).cast());
            for v in 0..2 {
                let cell = widen(&row[first + v * S::LANES..], (4 * i + j, v), &scale);
                squares[j][v] = cell.mul_add(cell, squares[j][v]);
            }
        }
    }
    let (mut units, mut factors) = (squares[0], squares[0]);
    for v in 0..2 {
        let mut lanes = [0.0; crate::simd::MAX_LANES];
        (squares[0][v] + squares[1][v] + squares[2][v] + squares[3][v]).store(&mut lanes);
        for lane in &mut lanes[..S::LANES] {
            *lane = unit(*lane);
        }
        units[v] = F::load(&lanes);
        factors[v] = F::splat(1.0) / units[v];
    }
    for (i, (rows, pairs)) in block.chunks_exact(2 * S::LANES).zip(pairs.chunks_exact_mut(S::LANES)).enumerate() {
        for (j, pairs) in pairs.iter_mut().enumerate() {
            for v in 0..2 {
                let (row, from) = (i * 2 * S::LANES + j, first + v * S::LANES);
                let low = widen(&rows[j][from..], (row, v), &scale);
                let high = widen(&rows[j + S::LANES][from..], (row + S::LANES, v), &scale);
                pairs[v] = pair(low * factors[v], high * factors[v]);
            }
        }
    }
    units
}

#[inline(always)]
fn widen<S: Simd, E: Element>(from: &[E], (row, v): (usize, usize), scale: &impl Fn(usize, usize) -> F<S>) -> F<S> {
    if is_scaled::<E>() { F::load(from) * scale(row, v) } else { F::load(from) }
}
