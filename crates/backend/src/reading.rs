//! A picture on its way through the vision tower.

use redlite_model::{Picture, Tower, TowerShape};

use crate::{Error, Plan, Result};

/// Told what share of a picture has been read, and asked whether to go on.
pub type GoOn<'a> = &'a mut dyn FnMut(f32) -> bool;

/// A picture, and all that has been made of it so far. Its stages are the patches' embedding, each block, and the merger.
#[derive(Clone, Debug)]
pub struct Reading {
    picture: Picture,
    stages: usize,
    is_finished: bool,
    /// The residual stream, and in the end the embeddings.
    numbers: Vec<f32>,
}

/// A backend's work on one picture. It holds the tower's memory for as long as it lives.
pub trait TowerPass {
    /// Sets the residual stream, `[patch][width]`, from the pixels.
    fn embed(&mut self, picture: &Picture) -> Result<()>;
    /// Sets it to what [`TowerPass::park`] gave.
    fn resume(&mut self, residual: Vec<f32>) -> Result<()>;
    /// Runs one of the tower's blocks. A device may lag behind, by no more than a block.
    fn run(&mut self, block: usize) -> Result<()>;
    /// Gives up the residual stream.
    fn park(self) -> Result<Vec<f32>>;
    /// The embeddings, `[token][hidden]`.
    fn merge(self) -> Result<Vec<f32>>;
}

impl Reading {
    /// One that has not begun.
    pub fn new(picture: Picture) -> Self {
        Self::resumed(picture, 0, Vec::new())
    }

    /// One that has been through some stages, which left this residual stream.
    pub fn resumed(picture: Picture, stages: usize, residual: Vec<f32>) -> Self {
        Self { picture, stages, is_finished: false, numbers: residual }
    }

    /// The most that one holds beside its pixels.
    pub fn host_bytes(tower: &Tower) -> u64 {
        (tower.most_tokens * (TowerShape::JOINED * tower.shape.width + tower.shape.output) * size_of::<f32>()) as u64
    }

    /// What is read.
    pub fn picture(&self) -> &Picture {
        &self.picture
    }

    /// How many it has been through.
    pub fn stages(&self) -> usize {
        self.stages
    }

    /// `[patch][width]` after those, until it is finished.
    pub fn residual(&self) -> Option<&[f32]> {
        (!self.is_finished).then_some(&self.numbers)
    }

    /// `[token][hidden]`, once it is finished.
    pub fn embeddings(&self) -> Option<&[f32]> {
        self.is_finished.then_some(&self.numbers)
    }

    /// The same, to keep.
    pub fn into_embeddings(self) -> Option<Vec<f32>> {
        self.is_finished.then_some(self.numbers)
    }

    /// Ends it with these embeddings.
    pub fn finish(&mut self, embeddings: Vec<f32>) {
        (self.is_finished, self.numbers) = (true, embeddings);
    }

    /// Checks it against a backend's plan, so that kernels may trust it, and gives the tower.
    pub fn check<'a>(&self, tower: Option<&'a Tower>, plan: &Plan) -> Result<&'a Tower> {
        let (grid, most) = (self.picture.grid, plan.capacity.picture_tokens);
        let tower = tower.filter(|_| most > 0).ok_or_else(|| cannot_see(plan))?;
        if !(1..=most).contains(&grid.rows.saturating_mul(grid.columns)) {
            return Err(Error::Step("a picture has no tokens, or too many"));
        }
        let residual = if self.stages == 0 { 0 } else { grid.patches() * tower.shape.width };
        let is_whole = self.picture.pixels.len() == grid.tokens() * Picture::TOKEN_BYTES
            && self.stages <= tower.blocks.len() + 1
            && self.residual().is_some_and(|numbers| numbers.len() == residual);
        if is_whole { Ok(tower) } else { Err(Error::Step("a picture does not suit its grid, or has been read")) }
    }

    /// Takes it through one stage, and through the others until `go_on` says no. After a failure it starts anew.
    pub fn advance(&mut self, tower: &Tower, mut pass: impl TowerPass, go_on: GoOn) -> Result<()> {
        let (first, last) = (std::mem::take(&mut self.stages), tower.blocks.len() + 1);
        if first > 0 {
            pass.resume(std::mem::take(&mut self.numbers))?;
        }
        for stage in first..last {
            match stage {
                0 => pass.embed(&self.picture)?,
                _ => pass.run(stage - 1)?,
            }
            if !go_on(stage as f32 / last as f32) {
                (self.numbers, self.stages) = (pass.park()?, stage + 1);
                return Ok(());
            }
        }
        let embeddings = pass.merge()?;
        tower.file.check_unchanged()?;
        self.finish(embeddings);
        Ok(())
    }
}

pub(crate) fn cannot_see(plan: &Plan) -> Error {
    let reason = "it has no vision tower, or no room for one; give the model's with --mmproj, or more memory".into();
    Error::Unavailable { backend: plan.backend, reason }
}
