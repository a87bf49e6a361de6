//! Runs the oracle against a backend's production kernels.
//!
//! The backend runs first, and what it computed is recorded (`trace`); the oracle then computes the same from the
//! same start (`start`), and judges each result (`judge`).

mod judge;
mod matrices;
mod report;
mod start;
mod trace;

use std::ops::Range;

use redlite_backend::Backend;
use redlite_model::Model;

pub use redlite_trial::{Difference, Limit};
pub use report::{Report, Row, SharedDetail, Verdict};

use crate::{Error, Result, within};

/// What is compared. All but the last two give both sides the same input, and compare what is added to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// One matrix times a vector.
    Matrix,
    /// The choice of experts, and their weights.
    Router,
    /// The branch of the routed experts.
    Routed,
    /// The branch of the shared expert, and its scalar gate.
    Shared,
    /// Both branches.
    Ffn,
    /// DeltaNet or attention, and the state that it leaves.
    Mixer,
    /// A whole layer.
    Block,
    /// From the embedding to the logits, each side with its own residual stream.
    #[default]
    Stack,
    /// The MTP head, from the embedding and a given hidden state to its logits.
    Mtp,
}

impl Stage {
    /// Every stage, the smallest first.
    pub const ALL: [Self; 9] = [
        Self::Matrix,
        Self::Router,
        Self::Routed,
        Self::Shared,
        Self::Ffn,
        Self::Mixer,
        Self::Block,
        Self::Stack,
        Self::Mtp,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        ["matrix", "router", "routed", "shared", "ffn", "mixer", "block", "stack", "mtp"][self as usize]
    }

    /// The stages that a model has the parts for.
    pub fn of(model: &Model) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|&stage| match stage {
            Self::Shared => model.shape.shared_width > 0,
            Self::Mtp => model.mtp.is_some(),
            _ => true,
        })
    }

    fn mixes(self) -> bool {
        matches!(self, Self::Mixer | Self::Block | Self::Stack | Self::Mtp)
    }

    fn steers(self) -> bool {
        matches!(self, Self::Block | Self::Stack)
    }

    /// Whether each side keeps its own residual stream, from the embedding on.
    fn accumulates(self) -> bool {
        matches!(self, Self::Stack | Self::Mtp)
    }

    fn routes(self) -> bool {
        !matches!(self, Self::Matrix | Self::Mixer)
    }
}

/// What to check.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    /// What is compared.
    pub stage: Stage,
    /// The one layer to check, or the last of a stack; by default all.
    pub layer: Option<usize>,
    /// For [`Stage::Matrix`]: a tensor's name, or its suffix; by default one matrix of each role and type.
    pub tensor: Option<String>,
    /// How many tokens seem to have come before.
    pub position: usize,
    /// Tokens in the step. One takes the decode kernels, and more those of a batch or a prompt.
    pub tokens: usize,
    /// The backend was loaded without exact arithmetic, so the looser limits hold.
    pub fast: bool,
}

impl Default for Check {
    fn default() -> Self {
        Self { stage: Stage::Stack, layer: None, tensor: None, position: 7, tokens: 1, fast: false }
    }
}

impl Check {
    /// Refuses what the model rules out, so that no weights are loaded for nothing.
    pub fn validate(&self, model: &Model) -> Result<()> {
        within("--layer", self.layer.unwrap_or(0), 0..=model.layers.len() - 1)?;
        within("--tokens", self.tokens, 1..=model.shape.context)?;
        within("--position", self.position, 0..=model.shape.context - self.tokens)?;
        match self.stage {
            Stage::Shared if model.shape.shared_width == 0 => Err(Error::NoSharedExpert),
            Stage::Mtp if model.mtp.is_none() => {
                Err(redlite_model::Error::NoMtp { path: model.file.path().into() }.into())
            }
            Stage::Matrix => matrices::chosen(model, self).map(drop),
            _ => Ok(()),
        }
    }

    /// Checks a backend that was loaded from `model`.
    pub fn run(&self, model: &Model, backend: &mut dyn Backend) -> Result<Report> {
        self.validate(model)?;
        let capacity = backend.plan().capacity;
        within("--tokens", self.tokens, 1..=capacity.step_tokens.min(capacity.context))?;
        within("--position", self.position, 0..=capacity.context - self.tokens)?;
        if self.stage == Stage::Matrix {
            return matrices::compare(model, backend, self);
        }
        let start = start::Start::new(model, self);
        judge::judge(&start, &trace::record(&start, backend)?)
    }

    /// The limit on the errors of this check.
    pub fn limit(&self) -> Limit {
        Limit::of(self.stage.accumulates(), self.fast)
    }

    fn layers(&self, model: &Model) -> Range<usize> {
        match (self.stage, self.layer) {
            (Stage::Mtp, _) => model.depth()..model.layers.len(),
            (Stage::Stack, last) => 0..last.map_or(usize::MAX, |last| last + 1).min(model.depth()),
            (_, Some(only)) => only..only + 1,
            (_, None) => 0..model.layers.len(),
        }
    }
}

/// The same model with another number of routed experts for each token.
pub fn with_top_k(mut model: Model, top_k: usize) -> Result<Model> {
    model.shape.top_k = within("--top-k", top_k, 1..=model.shape.experts.min(redlite_model::Shape::MAX_TOP_K))?;
    Ok(model)
}
