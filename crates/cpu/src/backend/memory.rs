//! The states and pages of conversations.

use std::ops::Range;

use redlite_backend::{Memory, PageId, Result, StateId};

use super::Cpu;
use crate::ops::delta_net::Heads;
use crate::weights::Op;

impl Cpu {
    /// Where each run of a state, as it is held, lies in the layout that backends share.
    fn shared_runs(&self) -> Vec<Range<usize>> {
        let blocks = self.weights.blocks.iter().enumerate().filter_map(|(number, block)| match &block.op {
            Op::DeltaNet(net) => Some(Heads::new(net.shape).shared_runs(self.layout.numbers(number).start)),
            _ => None,
        });
        blocks.flatten().collect()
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
        let (state, mut values, mut at) = (self.states.get(state.0), vec![0.0; self.layout.state_len()], 0);
        for run in self.shared_runs() {
            values[run.clone()].copy_from_slice(&state[at..][..run.len()]);
            at += run.len();
        }
        Ok(values)
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.layout.state_len());
        let (runs, state, mut at) = (self.shared_runs(), self.states.get_mut(state.0), 0);
        for run in runs {
            state[at..][..run.len()].copy_from_slice(&values[run.clone()]);
            at += run.len();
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
        self.page_layout.parts().for_each(|(_, part)| part.read(self.pages.get(page.0), &mut values));
        Ok(values)
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.layout.page_len());
        for (block, part) in self.page_layout.parts() {
            part.write(self.pages.get_mut(page.0), &values[self.layout.numbers(block)]);
        }
        Ok(())
    }
}
