//! Gated DeltaNet (Yang, Kautz and Hatamizadeh, "Gated Delta Networks").

use redlite_model::{DeltaNet, DeltaNetShape, OutputGate};

use crate::math::{add_scaled, dot, gated, l2_norm, scale, sigmoid, silu, softplus};
use crate::{Oracle, Recurrent, Result};

impl Oracle<'_> {
    pub(crate) fn delta_net(&self, weights: &DeltaNet, y: &[f64], state: &mut Recurrent) -> Result<Vec<f64>> {
        let (shape, dim) = (weights.shape, weights.shape.dim);
        let epsilon = if weights.kda.is_some() { 1e-6 } else { self.model.shape.epsilon.into() };
        let taps = weights.conv.iter().map(|conv| self.floats(conv)).collect::<Result<Vec<_>>>()?;
        let projected = weights.qkv.iter().map(|matrix| self.multiply(matrix, y)).collect::<Result<Vec<_>>>()?;
        let qkv = convolve(&taps.concat(), &mut state.history, projected.concat());
        let (queries, rest) = qkv.split_at(shape.key_width());
        let (keys, values) = rest.split_at(shape.key_width());
        let (alphas, b) = (self.decays(weights, y)?, self.multiply(&weights.beta, y)?);

        let mut o = Vec::new();
        for (head, (s, v)) in state.matrices.chunks_mut(dim * dim).zip(values.chunks(dim)).enumerate() {
            let [q, k] = [queries, keys].map(|all| l2_norm(&all[shape.key_head(head) * dim..][..dim], epsilon));
            let beta = sigmoid(b[head]);

            // S ← diag(α) S;  S ← S + β k (v − Sᵀk)ᵀ;  o = Sᵀq / √d
            s.iter_mut().enumerate().for_each(|(cell, s)| *s *= alphas[head * dim + cell / dim]);
            let error: Vec<_> = v.iter().zip(recall(s, &k)).map(|(v, recalled)| v - recalled).collect();
            s.chunks_mut(dim).zip(&k).for_each(|(row, k)| add_scaled(row, beta * k, &error));
            o.extend(scale(&recall(s, &q), 1.0 / (dim as f64).sqrt()));
        }
        let mut z = self.multiply(&weights.gate, y)?;
        if let Some(kda) = &weights.kda {
            z = self.multiply(&kda.gate_up, &z)?;
        }
        let gate = match shape.output_gate {
            OutputGate::Silu => silu,
            OutputGate::Sigmoid => sigmoid,
        };
        self.multiply(&weights.output, &gated(&self.norm(&o, &weights.norm)?, &z, gate))
    }

    /// `α`, as `[value head][key dimension]`.
    fn decays(&self, weights: &DeltaNet, y: &[f64]) -> Result<Vec<f64>> {
        let (a, dim) = (self.multiply(&weights.alpha, y)?, weights.shape.dim);
        let (bias, rate) = (self.floats(&weights.decay_bias)?, self.floats(&weights.decay_rate)?);
        let Some(kda) = &weights.kda else {
            return Ok((0..a.len())
                .flat_map(|head| vec![(softplus(a[head] + bias[head]) * rate[head]).exp(); dim])
                .collect());
        };
        let decay = |(channel, a): (usize, f64)| {
            let speed = if kda.has_log_rate { rate[channel / dim].exp() } else { -rate[channel / dim] };
            (f64::from(kda.lower_bound) * sigmoid(speed * (a + bias[channel]))).exp()
        };
        Ok(self.multiply(&kda.alpha_up, &a)?.into_iter().enumerate().map(decay).collect())
    }
}

/// SiLU of each channel's causal convolution. The newest input joins `history`, and the oldest leaves.
fn convolve(taps: &[f64], history: &mut Vec<f64>, newest: Vec<f64>) -> Vec<f64> {
    let channels = newest.len();
    history.extend(newest);
    let inputs =
        |channel: usize| -> [f64; DeltaNetShape::TAPS] { std::array::from_fn(|t| history[t * channels + channel]) };
    let outputs = taps.chunks(DeltaNetShape::TAPS).enumerate().map(|(channel, taps)| silu(dot(taps, &inputs(channel))));
    let outputs = outputs.collect();
    history.drain(..channels);
    outputs
}

/// `Sᵀ · key`.
fn recall(s: &[f64], key: &[f64]) -> Vec<f64> {
    let mut value = vec![0.0; key.len()];
    s.chunks(key.len()).zip(key).for_each(|(row, &key)| add_scaled(&mut value, key, row));
    value
}
