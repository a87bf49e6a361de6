//! Arithmetic on vectors.

/// `a + b`.
pub fn add(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

/// The same numbers as f64.
pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// The nearest f32 numbers.
pub fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

/// What 8-bit keys or values read back as: each 32 are whole multiples, from −127 to 127, of one F16 number.
pub fn round_to_8_bits(values: &[f64]) -> Vec<f64> {
    let round = |block: &[f64]| -> Vec<f64> {
        let step = half::f16::from_f64(block.iter().fold(0.0, |top, x| x.abs().max(top)) / 127.0).to_f64();
        block.iter().map(|x| if step == 0.0 { 0.0 } else { (x / step).round().clamp(-127.0, 127.0) * step }).collect()
    };
    values.chunks(32).flat_map(round).collect()
}

pub(crate) fn scale(x: &[f64], factor: f64) -> Vec<f64> {
    x.iter().map(|x| x * factor).collect()
}

/// `sum += factor × x`.
pub(crate) fn add_scaled(sum: &mut [f64], factor: f64, x: &[f64]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}

/// `x ⊙ activation(gate)`.
pub(crate) fn gated(x: &[f64], gate: &[f64], activation: fn(f64) -> f64) -> Vec<f64> {
    x.iter().zip(gate).map(|(x, &gate)| x * activation(gate)).collect()
}

/// `a · b`, in several partial sums, since one would make each addition wait for the last.
pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    const SUMS: usize = 16;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<SUMS>(), b.as_chunks::<SUMS>());
    let mut sums = [0.0; SUMS];
    for (a, b) in a.iter().zip(b) {
        (0..SUMS).for_each(|i| sums[i] += a[i] * b[i]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

pub(crate) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
pub(crate) fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub(crate) fn softmax(scores: &[f64]) -> Vec<f64> {
    let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights: Vec<_> = scores.iter().map(|score| (score - top).exp()).collect();
    scale(&weights, 1.0 / weights.iter().sum::<f64>())
}

pub(crate) fn rms_norm(x: &[f64], weights: &[f64], epsilon: f64) -> Vec<f64> {
    let rms = (dot(x, x) / x.len() as f64 + epsilon).sqrt();
    x.iter().zip(weights).map(|(x, weight)| x / rms * weight).collect()
}

pub(crate) fn layer_norm(x: &[f64], weights: &[f64], bias: &[f64], epsilon: f64) -> Vec<f64> {
    let mean = x.iter().sum::<f64>() / x.len() as f64;
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64;
    let deviation = (variance + epsilon).sqrt();
    (0..x.len()).map(|i| (x[i] - mean) / deviation * weights[i] + bias[i]).collect()
}

/// The places of the highest scores, the best first. Of equal ones, the earlier wins.
pub(crate) fn best(scores: &[f64], count: usize) -> Vec<usize> {
    let mut places: Vec<_> = (0..scores.len()).collect();
    places.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    places.truncate(count);
    places
}

pub(crate) fn l2_norm(x: &[f64], epsilon: f64) -> Vec<f64> {
    scale(x, 1.0 / (dot(x, x) + epsilon).sqrt())
}
