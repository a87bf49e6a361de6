//! Attention's two products on one page, in single precision.

use redlite_backend::PAGE_TOKENS;

use crate::matmul::multiply_floats;
use crate::pages::{BLOCK, Half, PageRow, scaled_together};
use crate::simd::{Element, F, Simd};

/// Multiplies each query by at least the first `used` keys of a page.
#[inline(always)]
pub(super) fn score<S: Simd, E: Element>(queries: &[&[f32]], keys: Half<E>, used: usize, scores: &mut [PageRow]) {
    let dim = keys.elements.len() / PAGE_TOKENS;
    let run = scaled_together::<E>(dim);
    for first in (0..used).step_by(2 * S::LANES) {
        for from in (0..dim).step_by(run) {
            multiply_floats::<S, E>(
                queries.len(),
                #[inline(always)]
                |r| &queries[r][from..from + run],
                (&keys.elements[(first / BLOCK * dim + from) * BLOCK + first % BLOCK..], BLOCK),
                #[inline(always)]
                |r, sums| {
                    for (v, mut sum) in sums.into_iter().enumerate() {
                        let token = first + v * S::LANES;
                        if E::IS_INTEGER {
                            let before = if from == 0 { F::splat(0.0) } else { F::load(&scores[r][token..]) };
                            sum = sum.mul_add(F::load(&keys.scales[from / BLOCK * PAGE_TOKENS + token..]), before);
                        }
                        sum.store(&mut scores[r][token..]);
                    }
                },
            );
        }
    }
}

/// Adds the first `used` values of a page, by each row's weights, to the start of that row of `totals`.
#[inline(always)]
pub(super) fn blend<S: Simd, E: Element>(
    weights: &[PageRow],
    values: Half<E>,
    used: usize,
    scaled: &mut [PageRow],
    totals: &mut [f32],
) {
    let (count, len) = (weights.len(), totals.len() / weights.len());
    for first in (0..values.elements.len() / PAGE_TOKENS).step_by(2 * S::LANES) {
        if E::IS_INTEGER && first % BLOCK == 0 {
            values.scale_weights::<S>(first / BLOCK, weights, scaled);
        }
        let weights = if E::IS_INTEGER { &*scaled } else { weights };
        multiply_floats::<S, E>(
            count,
            #[inline(always)]
            |r| &weights[r][..used],
            (&values.elements[first / BLOCK * BLOCK * PAGE_TOKENS + first % BLOCK..], BLOCK),
            #[inline(always)]
            |r, sums| {
                for (v, sum) in sums.into_iter().enumerate() {
                    let total = &mut totals[r * len + first + v * S::LANES..];
                    (F::load(total) + sum).store(total);
                }
            },
        );
    }
}
