//! Lends the vision tower the part of the longest step's scratch that keeps nothing from step to step.

use redlite_backend::{GoOn, Reading, Result};

use super::Cuda;
use crate::abi::Batch;
use crate::batch::Outline;
use crate::image::Lanes;
use crate::scratch::Bump;
use crate::step::Encoder;
use crate::tower::{Pass, Room};

impl Cuda {
    pub(super) fn see(&mut self, reading: &mut Reading, go_on: GoOn) -> Result<()> {
        let (tower, grid) =
            (reading.check(self.loaded.model.tower.as_ref(), &self.plan)?.clone(), reading.picture().grid);
        self.pending.clear();
        self.gpu.wait()?;
        self.fit()?;
        self.make_room_for_step(self.plan.capacity.step_tokens)?;
        let Self { gpu, loaded, queue, lanes, pace, threads, .. } = self;
        let lanes = match lanes {
            Some(lanes) => lanes,
            None => lanes.insert(Lanes::new(gpu, *threads)?),
        };
        let (start, mut end) = (loaded.scratch.residual.cast::<u8>(), Bump(loaded.scratch.residual.0));
        let room = Room::new(&mut end, &tower, grid.tokens(), loaded.geometry.exact);
        loaded.scratch.arranged = room.arranged;

        let mut outline = Outline::default();
        outline.tokens = grid.patches();
        let encoder = Encoder::new(loaded, queue, None, Batch::default(), &outline);
        let pass = Pass::new((gpu, encoder, lanes, pace), &tower, grid, room);
        let outcome = pass.and_then(|pass| reading.advance(&tower, pass, go_on));
        queue.tally(grid.tokens())?;
        // Steps read a little past what they have written, and multiply that by zero.
        gpu.clear(start, (end.0 - start.0) as usize).and(outcome)
    }
}
