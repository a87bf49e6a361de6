//! When a kernel is near enough to the oracle.

use redlite_backend::{Error, KvType};

use crate::difference::{Difference, Limit};

/// An error that is this small is lost in the residual stream, however small the branch.
const NEGLIGIBLE: f64 = 1e-5;

/// How a comparison ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// Every kernel is within its limit.
    Agrees {
        /// The largest relative error.
        worst: f64,
    },
    /// The first that is not.
    Differs(String),
    /// The oracle's own results are not numbers.
    DamagedWeights,
}

/// Why a comparison ends early.
pub enum Stop {
    Found(Finding),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub type Result<T> = std::result::Result<T, Stop>;

/// Limits on relative errors, and the worst so far.
pub struct Judge {
    pub limit: f64,
    /// Trained queries and keys can be large, and the softmax then magnifies their rounding. Among many tokens a few
    /// are far worse than the rest, so those after the oracle's have the second limit.
    pub attention_limits: [f64; 2],
    /// Of the step that is being judged.
    pub tokens: usize,
    pub worst: f64,
}

impl Judge {
    pub fn new(kv: KvType, byte_inputs: bool) -> Self {
        let [loose, loosest] = [false, true].map(|accumulated| Limit::of(accumulated, true).value());
        let rounded = if byte_inputs { loose } else { 0.02 };
        let (limit, attention_limits) = match kv {
            KvType::F32 => (1e-3, [1e-3, 1e-2]),
            KvType::F16 => (rounded, [loose, loosest]),
            KvType::Q8 => (rounded, [loosest, 2.0 * loosest]),
        };
        Self { limit, attention_limits, tokens: 0, worst: 0.0 }
    }

    pub fn differs(&self, what: &str, how: &str) -> Stop {
        Stop::Found(Finding::Differs(format!("{what}, in a step of {}: {how}", self.tokens)))
    }

    pub fn near(&mut self, what: &str, found: &[f64], truth: &[f64], limit: f64) -> Result<()> {
        let Difference { max_abs, norm_rel, .. } = Difference::between(found, truth);
        if norm_rel < limit {
            self.worst = self.worst.max(norm_rel);
        } else if max_abs > NEGLIGIBLE {
            return Err(self.differs(what, &format!("relative error {norm_rel:.1e}")));
        }
        Ok(())
    }
}

pub fn sound(truth: &[f64]) -> Result<&[f64]> {
    if truth.iter().all(|value| value.is_finite()) { Ok(truth) } else { Err(Stop::Found(Finding::DamagedWeights)) }
}
