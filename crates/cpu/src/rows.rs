//! Kernels on single rows of floats, whose lengths are multiples of 32.

use redlite_model::Activation;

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

/// Adds a bias of any length to the start of a row.
#[inline(always)]
pub(crate) fn add_bias(row: &mut [f32], bias: &[f32]) {
    for (value, bias) in row.iter_mut().zip(bias) {
        *value += bias;
    }
}

/// Makes a row of up values, and one of gates, into the inner values of a feed-forward network.
#[inline(always)]
pub(crate) fn activate<S: Simd>(activation: Activation, row: &mut [f32], gate: &[f32], biases: Option<[&[f32]; 3]>) {
    const LIMIT: f32 = Activation::LIMIT;
    for (i, row) in row.chunks_exact_mut(S::LANES).enumerate() {
        let (mut gate, mut up) = (F::<S>::load(&gate[i * S::LANES..]), F::<S>::load(row));
        if let Some([gate_bias, up_bias, _]) = biases {
            (gate, up) = (gate + F::load(&gate_bias[i * S::LANES..]), up + F::load(&up_bias[i * S::LANES..]));
        }
        let inner = match activation {
            Activation::SwiGlu => up * gate.silu(),
            Activation::ClampedSwiGlu => {
                let gate = gate.clamp(f32::MIN, LIMIT);
                (up.clamp(-LIMIT, LIMIT) + 1.0) * gate * (gate * Activation::SLOPE).sigmoid()
            }
            Activation::LimitedSwiGlu(limit) => up.clamp(-limit, limit) * gate.clamp(f32::MIN, limit).silu(),
        };
        inner.store(row);
    }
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

/// `row ×= sigmoid(gate)`.
#[inline(always)]
pub(crate) fn gate_by_sigmoid<S: Simd>(row: &mut [f32], gate: &[f32]) {
    update::<S>(
        row,
        gate,
        #[inline(always)]
        |x, gate| x * gate.sigmoid(),
    );
}

/// What an RMS norm multiplies a row by, before its weights.
#[inline(always)]
pub(crate) fn rms_factor<S: Simd>(row: &[f32], epsilon: f32) -> f32 {
    (dot::<S>(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(row: &mut [f32], weights: &[f32], epsilon: f32) {
    let factor = rms_factor::<S>(row, epsilon);
    update::<S>(
        row,
        weights,
        #[inline(always)]
        |x, weight| x * factor * weight,
    );
}

/// The same for each run of `len` values, with its own part of the weights.
#[inline(always)]
pub(crate) fn rms_norm_each<S: Simd>(row: &mut [f32], len: usize, weights: &[f32], epsilon: f32) {
    for (run, weights) in row.chunks_exact_mut(len).zip(weights.chunks_exact(len)) {
        rms_norm::<S>(run, weights, epsilon);
    }
}

#[inline(always)]
pub(crate) fn layer_norm<S: Simd>(row: &mut [f32], [weights, bias]: [&[f32]; 2], epsilon: f32) {
    let mut sum = F::<S>::splat(0.0);
    for x in row.chunks_exact(S::LANES) {
        sum = sum + F::load(x);
    }
    let mean = sum.sum() / row.len() as f32;
    for x in row.chunks_exact_mut(S::LANES) {
        (F::<S>::load(x) - mean).store(x);
    }
    rms_norm::<S>(row, weights, epsilon);
    add_bias(row, bias);
}

pub(crate) fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}
