//! How a block reads the residual streams, and what it adds to them.

use redlite_model::{Block, Floats, GatedStreams, HyperConnection, Sinkhorn};

use crate::math::{add_scaled, gated, scale, sigmoid, silu, softmax};
use crate::{Oracle, Result};

const STREAMS: usize = Sinkhorn::STREAMS;

impl Oracle<'_> {
    /// What a block's operation takes.
    pub(crate) fn input(&self, block: &Block, x: &[f64]) -> Result<Vec<f64>> {
        block.norm.as_ref().map_or_else(|| Ok(x.to_vec()), |norm| self.read_streams(x, norm, &block.hyper))
    }

    /// The streams through a norm, and made into one if there is a hyper-connection.
    pub(crate) fn read_streams(&self, x: &[f64], norm: &Floats, hyper: &Option<HyperConnection>) -> Result<Vec<f64>> {
        let streams = self.model.shape.residual_streams;
        let even = vec![1.0 / streams as f64; streams];
        match hyper {
            None => self.norm_streams(x, norm),
            Some(HyperConnection::Gated(GatedStreams { down, up, .. })) => {
                let n = self.norm_streams(x, norm)?;
                let low: Vec<_> = self.multiply(down, &n)?.into_iter().map(|low| silu(low * even[0])).collect();
                Ok(weighted_sum(&gated(&n, &self.multiply(up, &low)?, sigmoid), &even))
            }
            Some(HyperConnection::Sinkhorn(sinkhorn)) => {
                let pre = |&mix: &f64| sigmoid(mix) + f64::from(sinkhorn.epsilon);
                self.norm(&weighted_sum(x, &Vec::from_iter(self.mixes(sinkhorn, x)?[..STREAMS].iter().map(pre))), norm)
            }
            Some(HyperConnection::Mean) => self.norm(&weighted_sum(x, &even), norm),
        }
    }

    /// What is added to the streams `x` for the result of a block's operation.
    pub(crate) fn output(&self, block: &Block, x: &[f64], result: &[f64]) -> Result<Vec<f64>> {
        let result = scale(result, block.scale.into());
        Ok(match (&block.norm, &block.hyper) {
            (Some(norm), Some(HyperConnection::Gated(GatedStreams { inject: Some(inject), .. }))) => {
                let scores = self.multiply(inject, &self.norm_streams(x, norm)?)?;
                scores.iter().flat_map(|score| scale(&result, 2.0 * sigmoid(score / scores.len() as f64))).collect()
            }
            (_, Some(HyperConnection::Sinkhorn(sinkhorn))) => {
                let mixes = self.mixes(sinkhorn, x)?;
                let c = doubly_stochastic(sinkhorn, &mixes[2 * STREAMS..]);
                let change = |to: usize| {
                    let mut change =
                        weighted_sum(x, &Vec::from_iter((0..STREAMS).map(|from| c[from][to] - f64::from(from == to))));
                    add_scaled(&mut change, 2.0 * sigmoid(mixes[STREAMS + to]), &result);
                    change
                };
                (0..STREAMS).flat_map(change).collect()
            }
            (_, Some(HyperConnection::Mean)) => result.repeat(self.model.shape.residual_streams),
            _ => result,
        })
    }

    /// `pre`, `post` and the start of `C`, as far as it has them.
    fn mixes(&self, sinkhorn: &Sinkhorn, x: &[f64]) -> Result<Vec<f64>> {
        let products = self.multiply(&sinkhorn.mix, &self.plain_norm(x, x.len()))?;
        let (scales, base) = (self.floats(&sinkhorn.scale)?, self.floats(&sinkhorn.base)?);
        Ok((0..base.len()).map(|row| products[row] * scales[(row / STREAMS).min(2)] + base[row]).collect())
    }

    /// The RMS norm of each stream alone, with its own part of the weights. `x` may be of several tokens.
    pub(crate) fn norm_streams(&self, x: &[f64], weights: &Floats) -> Result<Vec<f64>> {
        let hidden = self.model.shape.hidden;
        let parts = (0..weights.count()).step_by(hidden).map(|first| weights.slice(first, hidden)).cycle();
        let streams = x.chunks(hidden).zip(parts).map(|(stream, part)| self.norm(stream, &part));
        Ok(streams.collect::<Result<Vec<_>>>()?.concat())
    }
}

fn weighted_sum(streams: &[f64], weights: &[f64]) -> Vec<f64> {
    let mut sum = vec![0.0; streams.len() / weights.len()];
    streams.chunks(sum.len()).zip(weights).for_each(|(stream, &weight)| add_scaled(&mut sum, weight, stream));
    sum
}

/// Sinkhorn and Knopp's iteration.
fn doubly_stochastic(sinkhorn: &Sinkhorn, scores: &[f64]) -> Vec<Vec<f64>> {
    let epsilon = f64::from(sinkhorn.epsilon);
    let mut c: Vec<Vec<f64>> =
        scores.chunks(STREAMS).map(|row| softmax(row).iter().map(|p| p + epsilon).collect()).collect();
    for iteration in 0..sinkhorn.iterations {
        if iteration > 0 {
            c = c.iter().map(|row| scale(row, 1.0 / (row.iter().sum::<f64>() + epsilon))).collect();
        }
        for column in 0..STREAMS {
            let sum = c.iter().map(|row| row[column]).sum::<f64>() + epsilon;
            c.iter_mut().for_each(|row| row[column] /= sum);
        }
    }
    c
}
