//! Errors and their limits.

use std::collections::BTreeSet;

use redlite_model::{Moe, Op};
use redlite_oracle::widen;
use serde::Serialize;

/// What 8-bit activations can do to the difference of two scores, relative to the scores' size.
pub const SCORE_ROUNDING: f64 = 0.03;

/// One vector for each token.
pub type Vectors = Vec<Vec<f64>>;

/// Cuts a backend's `[token][width]` into tokens.
pub fn rows(values: &[f32], width: usize) -> Vectors {
    values.chunks(width).map(widen).collect()
}

/// What has been added to each token's input.
pub fn added(outputs: &Vectors, inputs: &Vectors) -> Vectors {
    outputs.iter().zip(inputs).map(|(output, input)| output.iter().zip(input).map(|(o, i)| o - i).collect()).collect()
}

/// How far a backend's vector is from the oracle's. A value that is not a number is infinitely far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Difference {
    /// `max |backend − oracle|`.
    pub max_abs: f64,
    /// `max_abs / max(1, rms(oracle))`.
    pub max_rel: f64,
    /// `‖backend − oracle‖ / ‖oracle‖`.
    pub norm_rel: f64,
}

impl Difference {
    /// That of vectors which cannot be compared.
    pub const INFINITE: Self = Self { max_abs: f64::INFINITY, max_rel: f64::INFINITY, norm_rel: f64::INFINITY };

    /// Measures it.
    pub fn between(backend: &[f64], oracle: &[f64]) -> Self {
        let errors: Vec<_> = backend.iter().zip(oracle).map(|(backend, oracle)| (backend - oracle).abs()).collect();
        if backend.len() != oracle.len() || !errors.iter().all(|error| error.is_finite()) {
            return Self::INFINITE;
        }
        let (max_abs, size) = (errors.iter().copied().fold(0.0, f64::max), rms(oracle));
        Self { max_abs, max_rel: max_abs / size.max(1.0), norm_rel: rms(&errors) / size.max(f64::MIN_POSITIVE) }
    }

    /// The larger of each measure.
    pub fn max(self, other: Self) -> Self {
        Self {
            max_abs: self.max_abs.max(other.max_abs),
            max_rel: self.max_rel.max(other.max_rel),
            norm_rel: self.norm_rel.max(other.norm_rel),
        }
    }
}

/// The root of the mean square.
pub fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len().max(1) as f64).sqrt()
}

/// What a [`Difference`] must stay under.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    /// For exact arithmetic.
    MaxRel(f64),
    /// For rounded activations. A limit this loose on `max_rel` would pass any small vector.
    NormRel(f64),
}

impl Limit {
    /// The limits for 8-bit activations are about three times what a trained model shows: 2 to 3% in a layer, and
    /// 9% through the stack.
    pub fn of(accumulated: bool, fast: bool) -> Self {
        match (accumulated, fast) {
            (false, false) => Self::MaxRel(1e-5),
            (true, false) => Self::MaxRel(2.4e-4),
            (false, true) => Self::NormRel(0.08),
            (true, true) => Self::NormRel(0.25),
        }
    }

    /// The number, whichever measure it limits.
    pub fn value(self) -> f64 {
        let (Self::MaxRel(limit) | Self::NormRel(limit)) = self;
        limit
    }

    /// Whether a difference is under it.
    pub fn admits(self, difference: Difference) -> bool {
        let error = if matches!(self, Self::MaxRel(_)) { difference.max_rel } else { difference.norm_rel };
        error < self.value()
    }
}

/// What may be added to the relative error of an operation in a conversation of so many tokens, because rounding changes
/// which groups its indexer chooses. After [seeded](crate::seeded) pages, such a change moves a few times `1 / top_k` of
/// the result.
pub fn indexer_leeway(op: &Op, tokens: usize) -> f64 {
    op.indexer().filter(|indexer| tokens > indexer.most_seen()).map_or(0.0, |indexer| 5.0 / indexer.top_k as f64)
}

/// The experts that a backend lists for a token, unless no router of this mixture could choose them.
pub fn choice(moe: &Moe, listed: &[u32]) -> Option<BTreeSet<usize>> {
    let chosen = BTreeSet::from_iter(listed.iter().map(|&expert| expert as usize));
    let count = if moe.router.table().is_some() { listed.len() } else { chosen.len() };
    (count == moe.router.top_k && chosen.last() < Some(&moe.experts())).then_some(chosen)
}

/// By how much the best expert that was passed over beats the worst that was chosen.
pub fn shortfall(scores: &[f64], chosen: &BTreeSet<usize>) -> f64 {
    let passed_over = (0..scores.len()).filter(|expert| !chosen.contains(expert));
    let best = passed_over.map(|expert| scores[expert]).fold(f64::NEG_INFINITY, f64::max);
    best - chosen.iter().map(|&expert| scores[expert]).fold(f64::INFINITY, f64::min)
}
