//! Attention's two products for one token, over rows that lie here and there. A few at a time are widened to floats,
//! and serve all the heads that share them.

use std::ops::Range;

use crate::matmul::multiply_floats;
use crate::pages::PageRow;
use crate::simd::{F, Simd};

/// Rows that are widened together. They stay in the first-level cache beside the queries.
const ROWS: usize = 16;
/// Keys whose products are summed side by side.
const KEYS: usize = 4;
const WIDEST_HEAD: usize = redlite_model::LatentShape::MAX_DIM;

#[repr(align(64))]
pub(super) struct Tile([f32; ROWS * WIDEST_HEAD]);

impl Tile {
    #[inline(always)]
    pub fn new() -> Self {
        Self([0.0; _])
    }

    #[inline(always)]
    fn fill(&mut self, rows: Range<usize>, dim: usize, load: &impl Fn(usize, &mut [f32])) {
        for (row, into) in rows.zip(self.0.chunks_exact_mut(dim)) {
            load(row, into);
        }
    }

    /// Multiplies each query by at least `count` keys, at most a page's worth, which `load` gives by their numbers.
    #[inline(always)]
    pub fn score<S: Simd>(
        &mut self,
        queries: &[f32],
        count: usize,
        load: impl Fn(usize, &mut [f32]),
        scores: &mut [PageRow],
    ) {
        let dim = queries.len() / scores.len();
        for first in (0..count).step_by(ROWS) {
            self.fill(first..count.min(first + ROWS), dim, &load);
            for key in (0..ROWS.min(count - first)).step_by(KEYS) {
                let (keys, mut head) = (&self.0[key * dim..][..KEYS * dim], 0);
                while head < scores.len() {
                    let (queries, scores) = (&queries[head * dim..], &mut scores[head..]);
                    head += match scores.len() {
                        4.. if S::REGISTERS >= 32 => dots::<S, 4>(queries, keys, scores, first + key),
                        2.. => dots::<S, 2>(queries, keys, scores, first + key),
                        _ => dots::<S, 1>(queries, keys, scores, first + key),
                    };
                }
            }
        }
    }

    /// Adds `count` values of `dim` numbers, by each head's weights, to the start of that head's row of `totals`.
    #[inline(always)]
    pub fn blend<S: Simd>(
        &mut self,
        weights: &[PageRow],
        (count, dim): (usize, usize),
        load: impl Fn(usize, &mut [f32]),
        totals: &mut [f32],
    ) {
        let len = totals.len() / weights.len();
        for first in (0..count).step_by(ROWS) {
            let rows = first..count.min(first + ROWS);
            self.fill(rows.clone(), dim, &load);
            for col in (0..dim).step_by(2 * S::LANES) {
                multiply_floats::<S, f32>(
                    weights.len(),
                    #[inline(always)]
                    |head| &weights[head][rows.clone()],
                    (&self.0[col..], dim),
                    #[inline(always)]
                    |head, sums| {
                        for (v, sum) in sums.into_iter().enumerate() {
                            let total = &mut totals[head * len + col + v * S::LANES..];
                            (F::load(total) + sum).store(total);
                        }
                    },
                );
            }
        }
    }
}

/// The products of `HEADS` queries with [`KEYS`] keys, into the scores from `at`. Gives `HEADS`.
#[inline(always)]
fn dots<S: Simd, const HEADS: usize>(queries: &[f32], keys: &[f32], scores: &mut [PageRow], at: usize) -> usize {
    let (dim, mut sums) = (keys.len() / KEYS, [[F::<S>::splat(0.0); KEYS]; HEADS]);
    assert!(HEADS * dim <= queries.len());
    for i in 0..dim / S::LANES {
        let vector = |row: usize| row * dim + i * S::LANES..row * dim + (i + 1) * S::LANES;
        for head in 0..HEADS {
            // SAFETY: the vector lies within its row, and the assertion covers the queries' rows.
            let query = F::load(unsafe { queries.get_unchecked(vector(head)) });
            for key in 0..KEYS {
                // SAFETY: likewise, since `dim` comes from the keys' length.
                sums[head][key] = query.mul_add(F::load(unsafe { keys.get_unchecked(vector(key)) }), sums[head][key]);
            }
        }
    }
    for head in 0..HEADS {
        for key in 0..KEYS {
            scores[head][at + key] = sums[head][key].sum();
        }
    }
    HEADS
}
