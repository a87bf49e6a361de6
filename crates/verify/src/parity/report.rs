//! Verdicts.

use redlite_trial::{Difference, Limit};
use serde::Serialize;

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
    /// While the backend computed it a second time.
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
        let verdict = if limit.admits(difference) { Verdict::Pass } else { Verdict::Fail };
        self.rows.push(Row { layer, what: what.into(), difference, verdict, note: None });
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
