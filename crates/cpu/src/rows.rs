//! Kernels on single rows of floats, whose lengths are multiples of 32.

use crate::simd::{F, Simd};

#[inline(always)]
pub(crate) fn dot<S: Simd>(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [F::<S>::splat(0.0); 2];
    for (a, b) in a.chunks_exact(2 * S::LANES).zip(b.chunks_exact(2 * S::LANES)) {
        for (v, sum) in sums.iter_mut().enumerate() {
            *sum = F::load(&a[v * S::LANES..]).mul_add(F::load(&b[v * S::LANES..]), *sum);
        }
    }
    (sums[0] + sums[1]).sum()
}

/// Replaces each value of `row` by `combine` of it and the same value of `other`.
#[inline(always)]
pub(crate) fn update<S: Simd>(row: &mut [f32], other: &[f32], combine: impl Fn(F<S>, F<S>) -> F<S>) {
    let other = &other[..row.len()];
    for (row, other) in row.chunks_exact_mut(S::LANES).zip(other.chunks_exact(S::LANES)) {
        combine(F::load(row), F::load(other)).store(row);
    }
}

#[inline(always)]
pub(crate) fn scale<S: Simd>(row: &mut [f32], factor: f32) {
    for row in row.chunks_exact_mut(S::LANES) {
        (F::<S>::load(row) * factor).store(row);
    }
}

/// `row += factor × other`.
#[inline(always)]
pub(crate) fn add_scaled<S: Simd>(row: &mut [f32], factor: f32, other: &[f32]) {
    update::<S>(
        row,
        other,
        #[inline(always)]
        |x, other| other.mul_add(F::splat(factor), x),
    );
}

/// `row ×= SiLU(gate)`.
#[inline(always)]
pub(crate) fn gate_by_silu<S: Simd>(row: &mut [f32], gate: &[f32]) {
    update::<S>(
        row,
        gate,
        #[inline(always)]
        |x, gate| x * gate.silu(),
    );
}

#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(row: &mut [f32], weights: &[f32], epsilon: f32) {
    let factor = (dot::<S>(row, row) / row.len() as f32 + epsilon).sqrt().recip();
    update::<S>(
        row,
        weights,
        #[inline(always)]
        |x, weight| x * factor * weight,
    );
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}
