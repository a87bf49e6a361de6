//! Grouped-query attention with rotary positions.

use std::f64::consts::PI;

use redlite_model::{Attention, Floats, Indexer, IndexerShape, Linear, Rope, RopePairs};

use crate::math::{add_scaled, best, dot, gated, sigmoid, softmax};
use crate::{Cache, Oracle, Result};

impl Oracle<'_> {
    pub(crate) fn attention(&self, weights: &Attention, y: &[f64], cache: &mut Cache) -> Result<Vec<f64>> {
        let shape = weights.shape;
        let (dim, width) = (shape.head_dim, shape.kv_width());
        let position = cache.keys.len() / width;
        let place = cache.place(position);
        let project = |linear: &Linear, norm: &Option<Floats>| -> Result<Vec<f64>> {
            let mut heads = self.linear(linear, y)?;
            if let Some(norm) = norm {
                heads = self.norm(&heads, norm)?;
            }
            heads.chunks_mut(dim).for_each(|head| rotate(head, place, shape.rope));
            Ok(heads)
        };
        let queries = project(&weights.query, &weights.query_norm)?;
        cache.keys.extend(project(&weights.key, &weights.key_norm)?);
        cache.values.extend(self.linear(&weights.value, y)?);

        let seen = match &weights.indexer {
            Some(indexer) => self.select(indexer, shape.rope, y, cache)?,
            None => {
                (0..=position).filter(|token| shape.window.is_none_or(|window| position - token < window)).collect()
            }
        };
        let sinks = weights.sinks.as_ref().map(|sinks| self.floats(sinks)).transpose()?;

        let mut o = Vec::new();
        for (head, q) in queries.chunks(dim).enumerate() {
            let kv_head = head / (shape.heads / shape.kv_heads);
            let [keys, values] = [&cache.keys, &cache.values]
                .map(|all| Vec::from_iter(seen.iter().map(|token| &all[token * width + kv_head * dim..][..dim])));
            o.extend(attend(q, [&keys, &values], shape.score_scale, sinks.as_ref().map(|sinks| sinks[head])));
        }
        if let Some(gate) = &weights.gate {
            o = gated(&o, &self.multiply(gate, y)?, sigmoid);
        }
        self.linear(&weights.output, &o)
    }

    /// The tokens that the newest sees: those of the best finished groups, and those after the last.
    fn select(&self, indexer: &Indexer, rope: Rope, y: &[f64], cache: &mut Cache) -> Result<Vec<usize>> {
        let IndexerShape { heads, dim, group, .. } = indexer.shape;
        cache.raw_keys.extend(self.multiply(&indexer.key, y)?);
        let tokens = cache.raw_keys.len() / dim;
        if tokens.is_multiple_of(group) {
            let mut mean = vec![0.0; dim];
            cache
                .raw_keys
                .chunks(dim)
                .skip(tokens - group)
                .for_each(|key| add_scaled(&mut mean, 1.0 / group as f64, key));
            let mut key = self.norm(&mean, &indexer.key_norm)?;
            rotate(&mut key, cache.place(tokens - group), rope);
            cache.group_keys.extend(key);
        }
        let mut queries = self.norm(&self.multiply(&indexer.query, y)?, &indexer.query_norm)?;
        queries.chunks_mut(dim).for_each(|query| rotate(query, cache.place(tokens - 1), rope));
        Ok(tokens_seen(best_groups(indexer.shape, &queries, &vec![1.0; heads], &cache.group_keys), group, tokens))
    }
}

/// `softmax(scale × K q) V`, where a sink is one more score.
pub(crate) fn attend(q: &[f64], [keys, values]: [&[&[f64]]; 2], scale: f32, sink: Option<f64>) -> Vec<f64> {
    let scores: Vec<_> = keys.iter().map(|k| f64::from(scale) * dot(k, q)).chain(sink).collect();
    let mut o = vec![0.0; q.len()];
    softmax(&scores).into_iter().zip(values).for_each(|(weight, v)| add_scaled(&mut o, weight, v));
    o
}

/// Those with the highest `Σ weight × max(0, query head · key)`.
pub(crate) fn best_groups(shape: IndexerShape, queries: &[f64], weights: &[f64], keys: &[f64]) -> Vec<usize> {
    let heads = || queries.chunks(shape.dim).zip(weights);
    let score = |key| heads().fold(0.0, |sum, (query, weight)| sum + weight * dot(query, key).max(0.0));
    best(&Vec::from_iter(keys.chunks(shape.dim).map(score)), shape.top_k)
}

/// Of so many tokens, those of some groups, and those after the last finished one.
pub(crate) fn tokens_seen(groups: Vec<usize>, group: usize, tokens: usize) -> Vec<usize> {
    let chosen = groups.into_iter().flat_map(|number| number * group..(number + 1) * group);
    chosen.chain(tokens / group * group..tokens).collect()
}

pub(crate) fn rotate(head: &mut [f64], [time, row, column]: [usize; 3], rope: Rope) {
    for pair in 0..rope.dims / 2 {
        let (i, j) = match rope.pairs {
            RopePairs::Halves => (pair, pair + rope.dims / 2),
            RopePairs::Adjacent => (2 * pair, 2 * pair + 1),
        };
        let position = match pair % 3 {
            1 if pair < 3 * rope.sections[0] => row,
            2 if pair < 3 * rope.sections[1] => column,
            _ => time,
        };
        let (sin, cos) = (position as f64 * frequency(pair, rope)).sin_cos();
        let length = rope.yarn.map_or(1.0, |yarn| yarn.magnitude.into());
        (head[i], head[j]) = (length * (head[i] * cos - head[j] * sin), length * (head[i] * sin + head[j] * cos));
    }
}

/// θ = base^(−2i / d). YaRN makes it γ θ / s + (1 − γ) θ, where γ rises from the fast pairs to the slow ones.
fn frequency(pair: usize, Rope { dims, base, yarn, .. }: Rope) -> f64 {
    let (i, d, base) = (pair as f64, dims as f64, f64::from(base));
    let theta = base.powf(-2.0 * i / d);
    let Some(yarn) = yarn else { return theta };
    let [fast, slow] = [yarn.beta_fast, yarn.beta_slow]
        .map(|turns| d * (yarn.original_context as f64 / (2.0 * PI * f64::from(turns))).ln() / (2.0 * base.ln()));
    let [fast, slow] = if yarn.truncate { [fast.floor(), slow.ceil()] } else { [fast, slow] };
    let [fast, slow] = [fast.max(0.0), slow.min(d - 1.0)];
    let gamma = if slow > fast { ((i - fast) / (slow - fast)).clamp(0.0, 1.0) } else { f64::from(i > fast) };
    gamma * theta / f64::from(yarn.factor) + (1.0 - gamma) * theta
}
