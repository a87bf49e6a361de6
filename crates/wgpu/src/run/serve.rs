//! Brings a gate's experts while the GPU is at rest: in every block of a long step, and where a short one has halted.

use redlite_backend::Result;
use wgpu::SubmissionIndex;

use super::Runner;
use crate::experts::Handover;
use crate::program::{Dispatch, Gate, Program};
use crate::scratch::ABSENT;

/// A step uses most experts if a block wants one in so many. Its arithmetic is then long enough to hide copies.
const BROAD: usize = 4;

impl Runner {
    /// Runs a long step's program as far as its only gate and brings that gate's experts. The rest stays recorded.
    pub fn run_to_gate(&mut self, program: &mut Program, tokens: usize) -> Result<()> {
        let Some(gate) = program.gates.pop() else { return Ok(()) };
        self.pipelines.compile()?;
        self.reach(&gate, program, tokens).inspect_err(|_| self.has_failed = true)
    }

    fn reach(&mut self, gate: &Gate, program: &mut Program, tokens: usize) -> Result<()> {
        let dispatches = std::mem::take(&mut program.dispatches);
        let submission = self.dispatch(&dispatches[..gate.start], Some(self.routing(tokens)))?;
        self.prefetch_during(&submission)?;
        self.rest()?;
        self.prove(0)?;

        let routing = self.reported(0, self.scratch.chosen, gate.routing_words(tokens));
        let ((chosen, ranked), experts) = (routing.split_at(tokens * gate.top_k), &mut self.experts);
        experts.drain(&mut self.gpu)?;
        let wanted = experts.note(gate.moe, chosen, tokens);
        let is_broad = BROAD * wanted.len() >= experts.count();
        experts.restart(is_broad.then_some(gate.moe));
        let likely = gate.next.map(|next| (next.moe, experts.likely(ranked, next.width)));
        likely.iter().for_each(|(moe, likely)| experts.prefetch(*moe, likely, false));
        let offloaded = experts.cpu_share(gate.moe, &wanted, chosen);
        let served = match offloaded.is_empty() {
            true => self.serve(gate, &dispatches, &wanted).map(|()| gate.products.start),
            false => self.split(gate, &dispatches, (&wanted, &offloaded), chosen).map(|()| gate.products.end),
        };
        program.dispatches = dispatches[served?..].to_vec();
        if let Some(card) = &mut self.experts.card {
            card.tier.hold_used(gate.moe, &wanted);
            likely
                .iter()
                .filter(|_| is_broad && offloaded.is_empty())
                .for_each(|(moe, likely)| card.prefetch(*moe, likely));
        }
        Ok(())
    }

    fn prefetch_during(&mut self, submission: &SubmissionIndex) -> Result<()> {
        while self.experts.is_busy() && !self.gpu.has_ended(submission)? {
            match self.experts.card {
                Some(_) => std::thread::yield_now(),
                None => self.experts.supply.land()?,
            }
            self.experts.pump(&mut self.gpu)?;
        }
        Ok(())
    }

    /// Brings a gate's experts. If they do not fit together it runs the gate for all but the last of them.
    pub(super) fn serve(&mut self, gate: &Gate, dispatches: &[Dispatch], wanted: &[u32]) -> Result<()> {
        self.experts.supply.unseal();
        for (round, some) in wanted.chunks(self.experts.near().slots(gate.moe)).enumerate() {
            if round > 0 {
                self.dispatch(&dispatches[gate.products.clone()], None)?;
                self.rest()?;
            }
            match &mut self.experts.card {
                Some(card) => card.carry(&mut self.gpu, &mut self.experts.supply, gate.moe, some, &[])?,
                None => self.experts.supply.bring(&mut self.gpu, gate.moe, some, wanted)?,
            }
            self.experts.wait_for_ferry(&mut self.gpu)?;
        }
        Ok(())
    }

    /// Has the CPU compute some of a gate's experts while the others cross the link, and runs the gate for those.
    fn split(
        &mut self,
        gate: &Gate,
        dispatches: &[Dispatch],
        (wanted, offloaded): (&[u32], &[u32]),
        chosen: &[u32],
    ) -> Result<()> {
        let len = chosen.len() / gate.top_k * self.hidden;
        let Self { gpu, experts, floats, scratch, .. } = self;
        let mut weights: Vec<f32> = gpu.read_words(floats, scratch.route_weights, chosen.len())?;
        let input = gpu.read_words(floats, scratch.input, len)?;
        let mut branch = if scratch.branch == scratch.input { input.clone() } else { vec![0.0; len] };
        let own = chosen.iter().map(|&expert| if offloaded.contains(&expert) { expert } else { ABSENT });
        let handover = Handover { experts: own.collect(), weights: weights.clone(), input };
        let others = Vec::from_iter(wanted.iter().copied().filter(|expert| !offloaded.contains(expert)));
        let card = experts.card.as_mut().expect("only a card's steps are split");
        card.carry(gpu, &mut experts.supply, gate.moe, &others, offloaded)?;
        experts.compute(gate.moe, &handover, &mut branch)?;
        experts.wait_for_ferry(gpu)?;

        self.dispatch(&dispatches[gate.products.clone()], None)?;
        weights.iter_mut().zip(&handover.experts).filter(|pair| *pair.1 != ABSENT).for_each(|pair| *pair.0 = 0.0);
        self.gpu.write_words(&self.floats, self.scratch.route_weights, &weights)?;
        self.gpu.write_words(&self.floats, self.scratch.branch, &branch)
    }
}
