//! Runs one block, and decides what may be left out of it or read ahead for the next.

use std::collections::BTreeSet;
use std::time::Duration;

use redlite_backend::Result;
use redlite_experts::Filler;

use super::Cpu;
use crate::ops::attention::{Kept, Past};
use crate::pages::Part;
use crate::weights::{Block, Op};

/// Below this many misses in a mixture, predicting the next one's experts costs more than it saves.
const MISSES_WORTH_PREFETCH: f32 = 0.25;
/// Until a long prompt has waited this long for reads, the disk is taken to keep up. A prefetch would only take up slots.
const WAIT_WORTH_PREFETCH: Duration = Duration::from_millis(50);

impl Cpu {
    pub(super) fn run_block(&mut self, number: usize) -> Result<()> {
        let (block, is_last) = (&self.weights.blocks[number], self.last_whole_block() == Some(number));
        if number == 0 {
            self.read_listed_experts();
        }
        ops!(self).enter(block);
        match &block.op {
            Op::Attention(attention) => match self.ring(number) {
                Some(ring) => ops!(self).attention((block, attention), Past::Ring(ring, &mut self.states), is_last),
                None => match self.page_layout.part(number) {
                    Part::Tiled(part) => {
                        ops!(self).attention((block, attention), Past::Pages(part, &mut self.pages), is_last)
                    }
                    Part::Flat(part) => {
                        ops!(self).indexed_attention((block, attention), (part, &mut self.pages), is_last)
                    }
                },
            },
            Op::Latent(latent) => {
                let Part::Flat(part) = self.page_layout.part(number) else { unreachable!("latents lie flat") };
                let (pages, states, numbers) = (&mut self.pages, &mut self.states, self.layout.in_state(number));
                ops!(self).latent_attention((block, latent), Kept { part, pages, states, numbers }, is_last);
            }
            Op::NGrams(ngrams) => {
                let rows = self.table.as_mut().expect("the model has a table").wait()?;
                ops!(self).ngrams((block, ngrams), rows, self.layout.numbers(number), &mut self.states);
            }
            Op::DeltaNet(net) => ops!(self).delta_net((block, net), self.layout.numbers(number), &mut self.states),
            Op::Ffn(ffn) => ops!(self).ffn(block, ffn),
            Op::Moe(moe) => {
                let next = self.worth_prefetching(number).and_then(|next| self.weights.blocks[next].with_moe());
                let prefetch = next.map_or(Vec::new(), |next| ops!(self).predict_experts(next));
                let (routing, before) = (ops!(self).route((block, moe)), self.store.counters().misses);
                self.last_experts[moe.index].copy_from_slice(&routing.experts[routing.experts.len() - moe.top_k..]);
                ops!(self).experts((block, moe), &routing, &self.store, &prefetch)?;
                self.recent_misses += ((self.store.counters().misses - before) as f32 - self.recent_misses) / 16.0;
            }
            Op::Steer(direction) => ops!(self).steer(block.scale, direction),
        }
        ops!(self).leave(block);
        if is_last {
            self.batch.drop_unwanted(self.scratch.residual(), self.model.shape.residual_width());
            self.scratch.rope = None;
        }
        Ok(())
    }

    /// Starts to read the experts that the tokens' ids decide, in the order of their use.
    fn read_listed_experts(&self) {
        let blocks = &self.weights.blocks[..self.end_of_reading_ahead()];
        for (_, moe) in blocks.iter().filter_map(Block::with_moe).filter(|(_, moe)| !moe.table.is_empty()) {
            let experts =
                BTreeSet::from_iter(self.batch.ids.iter().filter_map(|&id| moe.listed(id)).flatten().copied());
            self.store.read_ahead(moe.index, experts);
        }
    }

    /// The block after which only the step's wanted tokens go on, unless all of them do.
    fn last_whole_block(&self) -> Option<usize> {
        self.last_mixer.filter(|_| !self.batch.layout.keeps_hidden)
    }

    /// The trunk's next mixture after a block, if reading its experts early is likely to pay.
    fn worth_prefetching(&self, number: usize) -> Option<usize> {
        let filler = self.batch.filler();
        let keeps_up = filler == Filler::LongPrompt && self.store.waited() - self.waited_before < WAIT_WORTH_PREFETCH;
        if self.recent_misses <= MISSES_WORTH_PREFETCH || keeps_up {
            return None;
        }
        let next =
            (number + 1..self.end_of_reading_ahead()).find(|&next| self.weights.blocks[next].with_moe().is_some());
        // Those that ids decide have been asked for already.
        next.filter(|&next| !self.model.blocks[next].op.reads_ids())
    }

    /// Few of a prompt's tokens get beyond the last mixer.
    fn end_of_reading_ahead(&self) -> usize {
        self.last_whole_block().filter(|_| self.batch.filler() != Filler::Answer).unwrap_or(self.model.trunk().end)
    }
}
