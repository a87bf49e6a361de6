//! Lends the vision tower the memory of a step's scratch, and of the expert cache.

use redlite_backend::{GoOn, Reading, Result};

use super::Cpu;
use crate::batch::Batch;
use crate::scratch::{Scratch, Sizes};
use crate::tower::{self, Pass};

impl Cpu {
    pub(super) fn see(&mut self, reading: &mut Reading, go_on: GoOn) -> Result<()> {
        let (tower, grid) = (reading.check(self.model.tower.as_ref(), &self.plan)?.clone(), reading.picture().grid);
        let resting = Sizes::new(&self.model, 1, 1);
        (self.scratch, self.sizes, self.batch) = (Scratch::new(resting)?, resting, Batch::default());
        let sizes = tower::Sizes::new(&tower, grid.tokens(), self.machine.isa, self.machine.exact);
        let limit = self.flexible_limit;
        self.flexible_limit = limit.min(self.flexible_bytes).saturating_sub(sizes.bytes());
        self.rebalance();
        let outcome =
            Pass::new(&self.machine, &tower, grid, sizes).and_then(|pass| reading.advance(&tower, pass, go_on));
        self.flexible_limit = limit;
        self.rebalance();
        outcome
    }
}
