//! Runs the oracle against a backend's production kernels.
//!
//! The backend runs first, and what it computed is recorded (`trace`); the oracle then computes the same from the
//! same seeded start, and judges each result (`judge`).

mod judge;
mod matrices;
mod report;
mod stage;
mod tower;
mod trace;

use std::ops::Range;

use redlite_backend::Inspect;
use redlite_model::{Model, Op, Router, Tower};
use redlite_trial::indexer_leeway;

pub use redlite_trial::{Difference, Limit};
pub use report::{Report, Row, SharedDetail, Verdict};
pub use stage::Stage;

use crate::{Error, Result, within};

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
    /// Tokens in the step. One takes the decode kernels, and more those of a batch or a prompt. For
    /// [`Stage::Tower`]: tokens in the picture.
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
        let last = self.tower(model).map_or(last_layer(model), |tower| tower.blocks.len() - 1);
        within("--layer", self.layer.unwrap_or(0), 0..=last)?;
        within("--tokens", self.tokens, 1..=model.shape.context)?;
        within("--position", self.position, 0..=model.shape.context - self.tokens)?;
        self.stage.require(model)?;
        if self.stage == Stage::Matrix { matrices::chosen(model, self).map(drop) } else { Ok(()) }
    }

    /// Checks a backend that was loaded from `model`.
    pub fn run(&self, model: &Model, backend: &mut dyn Inspect) -> Result<Report> {
        self.validate(model)?;
        if let Some(tower) = self.tower(model) {
            return tower::compare(model, tower, backend, self);
        }
        let capacity = backend.plan().capacity;
        within("--tokens", self.tokens, 1..=capacity.step_tokens.min(capacity.context))?;
        within("--position", self.position, 0..=capacity.context - self.tokens)?;
        if self.stage == Stage::Matrix {
            return matrices::compare(model, backend, self);
        }
        judge::judge(model, self, &trace::record(model, self, backend)?)
    }

    /// The limit on the errors of this check.
    pub fn limit(&self, model: &Model) -> Limit {
        let blocks = self.layers(model).flat_map(|layer| self.blocks(model, layer));
        let leeways = blocks.map(|block| indexer_leeway(&model.blocks[block].op, self.position + self.tokens));
        match Limit::of(self.stage.accumulates(), self.fast) {
            Limit::NormRel(limit) => Limit::NormRel(limit + leeways.fold(0.0, f64::max)),
            exact => exact,
        }
    }

    /// The model's, if that is what it checks.
    fn tower<'a>(&self, model: &'a Model) -> Option<&'a Tower> {
        model.tower.as_ref().filter(|_| self.stage == Stage::Tower)
    }

    fn layers(&self, model: &Model) -> Range<usize> {
        match (self.stage, self.layer) {
            (Stage::Mtp, _) => model.layers()..last_layer(model) + 1,
            (Stage::Stack, last) => 0..last.map_or(usize::MAX, |last| last + 1).min(model.layers()),
            (_, Some(only)) => only..only + 1,
            (_, None) => 0..last_layer(model) + 1,
        }
    }

    /// The blocks of a layer that it runs.
    fn blocks(&self, model: &Model, layer: usize) -> Vec<usize> {
        model.blocks_of(layer).filter(|&block| self.stage.covers(&model.blocks[block].op)).collect()
    }
}

/// That of the MTP head, if there is one.
fn last_layer(model: &Model) -> usize {
    model.blocks.last().map_or(0, |block| block.layer)
}

/// The same model with another number of routed experts for each token, where no table lists them.
pub fn with_top_k(mut model: Model, top_k: usize) -> Result<Model> {
    match model.experts_per_moe() {
        0 => return Err(Error::NoExperts("leave out --top-k")),
        experts => within("--top-k", top_k, 1..=experts.min(Router::MAX_TOP_K))?,
    };
    for block in &mut model.blocks {
        if let Op::Moe(moe) = &mut block.op
            && moe.router.table().is_none()
        {
            moe.router.top_k = top_k;
        }
    }
    Ok(model)
}
