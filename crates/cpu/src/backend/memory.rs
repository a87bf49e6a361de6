//! The states and pages of conversations.

use redlite_backend::{Memory, PageId, Result, StateId};

use super::Cpu;
use crate::ops::delta_net::{BLOCK as RUN, Heads};
use crate::pages::{Part, Ring};
use crate::weights::Op;

impl Cpu {
    /// That of a block, if it is attention with a window.
    pub(super) fn ring(&self, block: usize) -> Option<Ring> {
        let Op::Attention(attention) = &self.weights.blocks[block].op else { return None };
        Ring::new(attention.shape, self.machine.isa, self.layout.numbers(block))
    }
}

impl Memory for Cpu {
    fn new_state(&mut self) -> Result<StateId> {
        self.states.allocate().map(StateId).inspect(|_| self.rebalance())
    }

    fn free_state(&mut self, state: StateId) {
        self.states.release(state.0);
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        self.states.copy(from.0, to.0);
        Ok(())
    }

    fn read_state(&mut self, state: StateId) -> Result<Vec<f32>> {
        let (state, mut values) = (self.states.get(state.0), vec![0.0; self.layout.state_len()]);
        for (number, block) in self.weights.blocks.iter().enumerate() {
            let numbers = self.layout.in_state(number);
            let (held, shared) = (&state[numbers.clone()], &mut values[numbers.clone()]);
            if let Op::DeltaNet(net) = &block.op {
                let runs = Heads::new(net.shape).shared_runs().into_iter();
                runs.zip(held.chunks(RUN)).for_each(|(start, run)| shared[start..][..RUN].copy_from_slice(run));
            } else if let Some(ring) = self.ring(number) {
                let mut read = Vec::with_capacity(numbers.len());
                held.chunks(ring.page_len).for_each(|page| ring.part.read(page, &mut read));
                shared.copy_from_slice(&read);
            } else {
                shared.copy_from_slice(held);
            }
        }
        Ok(values)
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.layout.state_len());
        for (number, block) in self.weights.blocks.iter().enumerate() {
            let (numbers, ring) = (self.layout.in_state(number), self.ring(number));
            let (held, shared) = (&mut self.states.get_mut(state.0)[numbers.clone()], &values[numbers]);
            if let Op::DeltaNet(net) = &block.op {
                let runs = Heads::new(net.shape).shared_runs().into_iter();
                runs.zip(held.chunks_mut(RUN)).for_each(|(start, run)| run.copy_from_slice(&shared[start..][..RUN]));
            } else if let Some(ring) = ring {
                let pages = held.chunks_mut(ring.page_len).zip(shared.chunks(ring.page_len));
                pages.for_each(|(page, numbers)| ring.part.write(page, numbers));
            } else {
                held.copy_from_slice(shared);
            }
        }
        Ok(())
    }

    fn new_page(&mut self) -> Result<PageId> {
        self.pages.allocate().map(PageId).inspect(|_| self.rebalance())
    }

    fn free_page(&mut self, page: PageId) {
        self.pages.release(page.0);
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.pages.copy(from.0, to.0);
        Ok(())
    }

    fn read_page(&mut self, page: PageId) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.layout.page_len());
        for (_, part) in self.page_layout.parts() {
            match part {
                Part::Tiled(part) => part.read(self.pages.get(page.0), &mut values),
                Part::Flat(part) => part.read(self.pages.get(page.0), &mut values),
            }
        }
        Ok(values)
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.layout.page_len());
        for (block, part) in self.page_layout.parts() {
            let (page, numbers) = (self.pages.get_mut(page.0), &values[self.layout.in_page(block)]);
            match part {
                Part::Tiled(part) => part.write(page, numbers),
                Part::Flat(part) => part.write(page, numbers),
            }
        }
        Ok(())
    }
}
