//! Latent attention, with its compressors.

use redlite_model::{Compressor, CompressorNorm, CompressorShape, LatentAttention, Rope};

use crate::attention::{attend, best_groups, rotate, tokens_seen};
use crate::math::{add, dot, layer_norm, softmax};
use crate::{Latents, Oracle, Pooled, Result};

impl Oracle<'_> {
    pub(crate) fn latent(&self, weights: &LatentAttention, y: &[f64], kept: &mut Latents) -> Result<Vec<f64>> {
        let shape = weights.shape;
        let (dim, rope, position) = (shape.dim, shape.rope, kept.latents.len() / shape.dim);
        let latent = self.norm(&self.multiply(&weights.latent, y)?, &weights.latent_norm)?;
        kept.latents.extend(turned(latent, dim, rope, position));
        for (compressor, pooled) in weights.compressors().into_iter().zip(&mut kept.pooled) {
            compressor.map_or(Ok(()), |compressor| self.compress(compressor, rope, y, pooled))?;
        }

        let r = self.norm(&self.multiply(&weights.query_down, y)?, &weights.query_norm)?;
        let heads = self.multiply(&weights.query_up, &r)?;
        let heads = match &weights.absorb {
            Some(absorb) => self.by_blocks(absorb, &heads)?,
            None => self.plain_norm(&heads, dim),
        };
        let seen = self.seen(weights, [y, &r], kept)?;
        let sinks = weights.sinks.as_ref().map(|sinks| self.floats(sinks)).transpose()?;
        let mut o = Vec::new();
        for (head, q) in turned(heads, dim, rope, position).chunks(dim).enumerate() {
            o.extend(attend(q, [&seen; 2], shape.score_scale, sinks.as_ref().map(|sinks| sinks[head])));
        }
        // Between two reflections, a rotation goes the other way.
        let o = reflected(turned(reflected(o), dim, rope, position));
        self.multiply(&weights.output, &self.by_blocks(&weights.values, &o)?)
    }

    /// The rows that the newest token sees.
    fn seen<'k>(&self, weights: &LatentAttention, [y, r]: [&[f64]; 2], kept: &'k Latents) -> Result<Vec<&'k [f64]>> {
        let (shape, [compressed, keys]) = (weights.shape, &kept.pooled);
        let (dim, tokens) = (shape.dim, kept.latents.len() / shape.dim);
        let (groups, group) = match &weights.indexer {
            Some(indexer) => {
                let queries = turned(self.multiply(&indexer.query, r)?, indexer.shape.dim, shape.rope, tokens - 1);
                let groups = best_groups(indexer.shape, &queries, &self.multiply(&indexer.weights, y)?, &keys.rows);
                (groups, indexer.shape.group)
            }
            None => ((0..compressed.rows.len() / dim).collect(), 1),
        };
        let rows = |all: &'k [f64], numbers: Vec<usize>| numbers.into_iter().map(move |row| &all[row * dim..][..dim]);
        Ok(match shape.window {
            Some(window) => {
                let recent = (tokens.saturating_sub(window)..tokens).collect();
                rows(&kept.latents, recent).chain(rows(&compressed.rows, groups)).collect()
            }
            None => rows(&kept.latents, tokens_seen(groups, group, tokens)).collect(),
        })
    }

    /// Takes in a token, and makes a row if it finishes a group.
    fn compress(&self, compressor: &Compressor, rope: Option<Rope>, y: &[f64], pooled: &mut Pooled) -> Result<()> {
        let shape @ CompressorShape { dim, group, .. } = compressor.shape;
        pooled.inputs.extend([self.multiply(&compressor.value, y)?, self.multiply(&compressor.gate, y)?].concat());
        let (width, tokens) = (shape.width(), pooled.inputs.len() / (2 * shape.width()));
        if !tokens.is_multiple_of(group) {
            return Ok(());
        }
        let mut members = Vec::new();
        for token in tokens.saturating_sub(shape.pooled())..tokens {
            let (values, gates) = pooled.inputs[token * 2 * width..][..2 * width].split_at(width);
            let values = match &compressor.norm {
                CompressorNorm::Values(norm, epsilon) => {
                    layer_norm(values, &self.floats(&norm.weights)?, &self.floats(&norm.bias)?, f64::from(*epsilon))
                }
                CompressorNorm::Rows(_) => values.to_vec(),
            };
            let gates = add(gates, &self.row(&compressor.position_bias, token % group)?);
            let half = if token + group < tokens { 0..dim } else { width - dim..width };
            members.push([values[half.clone()].to_vec(), gates[half].to_vec()]);
        }
        let pool = |channel: usize| {
            let [values, gates] = [0, 1].map(|part| Vec::from_iter(members.iter().map(|member| member[part][channel])));
            dot(&softmax(&gates), &values)
        };
        let mut row: Vec<_> = (0..dim).map(pool).collect();
        if let CompressorNorm::Rows(norm) = &compressor.norm {
            row = self.norm(&row, norm)?;
        }
        pooled.rows.extend(turned(row, dim, rope, tokens - group));
        Ok(())
    }
}

/// Heads of `dim` numbers, with their last ones turned to a position.
fn turned(mut heads: Vec<f64>, dim: usize, rope: Option<Rope>, position: usize) -> Vec<f64> {
    if let Some(rope) = rope {
        heads.chunks_mut(dim).for_each(|head| rotate(&mut head[dim - rope.dims..], [position; 3], rope));
    }
    heads
}

/// With the second of each adjacent pair negated.
fn reflected(mut x: Vec<f64>) -> Vec<f64> {
    x.iter_mut().skip(1).step_by(2).for_each(|x| *x = -*x);
    x
}
