//! Errors, their limits, and verdicts.

use serde::Serialize;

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
    const INFINITE: Self = Self { max_abs: f64::INFINITY, max_rel: f64::INFINITY, norm_rel: f64::INFINITY };

    pub(crate) fn between(backend: &[f64], oracle: &[f64]) -> Self {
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

pub(super) fn rms(values: &[f64]) -> f64 {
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
    pub(crate) fn of(accumulated: bool, fast: bool) -> Self {
        match (accumulated, fast) {
            (false, false) => Self::MaxRel(1e-5),
            (true, false) => Self::MaxRel(2.4e-4),
            (false, true) => Self::NormRel(0.08),
            (true, true) => Self::NormRel(0.25),
        }
    }

    pub(crate) fn value(self) -> f64 {
        let (Self::MaxRel(limit) | Self::NormRel(limit)) = self;
        limit
    }

    pub(super) fn verdict(self, difference: Difference) -> Verdict {
        let error = if matches!(self, Self::MaxRel(_)) { difference.max_rel } else { difference.norm_rel };
        if error < self.value() { Verdict::Pass } else { Verdict::Fail }
    }
}

/// The outcome of one comparison, the worst last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Within the limit.
    Pass,
    /// Within the limit, but the two sides chose different experts of scores that are equal within rounding.
    Tie,
    /// Beyond the limit, or wrong in a way that the note gives.
    Fail,
}

/// One comparison: the worst over the step's tokens.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Row {
    pub layer: Option<usize>,
    pub what: String,
    #[serde(flatten)]
    pub difference: Difference,
    pub verdict: Verdict,
    pub note: Option<String>,
}

/// One layer's shared expert, for the first token. Each pair is the backend's value, then the oracle's.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct SharedDetail {
    pub layer: usize,
    /// After its sigmoid.
    pub gate: [f64; 2],
    /// Some of the branch's outputs, each with its row.
    pub samples: Vec<(usize, [f64; 2])>,
    /// While the backend computed it.
    pub file_reads: u64,
}

/// The outcome of a check.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    /// In the order of the computation.
    pub rows: Vec<Row>,
    /// Only for the shared stage.
    pub shared: Vec<SharedDetail>,
}

impl Report {
    /// The first row that fails.
    pub fn failure(&self) -> Option<&Row> {
        self.rows.iter().find(|row| row.verdict == Verdict::Fail)
    }

    /// The largest errors of any row.
    pub fn worst(&self) -> Difference {
        self.rows.iter().map(|row| row.difference).fold(Difference::default(), Difference::max)
    }

    /// Adds a row that compares each token's vector, and gives it for a remark.
    pub(super) fn compare(
        &mut self,
        layer: Option<usize>,
        what: &str,
        sides: [&[Vec<f64>]; 2],
        limit: Limit,
    ) -> &mut Row {
        let [backend, oracle] = sides;
        let start = if backend.len() == oracle.len() { Difference::default() } else { Difference::INFINITE };
        let difference =
            backend.iter().zip(oracle).map(|(b, o)| Difference::between(b, o)).fold(start, Difference::max);
        self.rows.push(Row { layer, what: what.into(), difference, verdict: limit.verdict(difference), note: None });
        self.rows.last_mut().expect("a row was just added")
    }
}

impl Row {
    /// Makes the verdict at least this bad, and says why.
    pub(super) fn remark(&mut self, (verdict, note): (Verdict, String)) {
        (self.verdict, self.note) = (self.verdict.max(verdict), Some(note));
    }

    /// Its layer and subject.
    pub fn title(&self) -> String {
        self.layer.map_or_else(|| self.what.clone(), |layer| format!("layer {layer} {}", self.what))
    }
}
