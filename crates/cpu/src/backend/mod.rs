//! The [`Backend`] itself: it owns the memory, and hands each call to an operation.

/// Borrows the fields that operations work with, and leaves the others free.
macro_rules! ops {
    ($cpu:ident) => {
        crate::ops::Ops {
            machine: &$cpu.machine,
            model: &$cpu.model,
            weights: &$cpu.weights,
            batch: &$cpu.batch,
            scratch: &mut $cpu.scratch,
        }
    };
}

mod blocks;
mod inspect;
mod memory;
mod pictures;

use std::ops::Range;
use std::time::Duration;

use redlite_backend::{
    Backend, Error, ExpertStats, GoOn, Held, Options, Plan, Progress, Reading, Result, StateLayout, Step, TableReader,
    Valve,
};
use redlite_experts::Store;
use redlite_model::Model;

use crate::batch::Batch;
use crate::machine::Machine;
use crate::pages::PageLayout;
use crate::plan::{plan, read_mode, worth_packing};
use crate::scratch::{Scratch, Sizes};
use crate::simd::Isa;
use crate::slab::Slab;
use crate::weights::{Loader, Resident};

pub(crate) struct Cpu {
    model: Model,
    machine: Machine,
    plan: Plan,
    /// What the expert cache, the scratch and the conversations share.
    flexible_bytes: u64,
    /// The same while other programs need memory.
    flexible_limit: u64,
    /// Whether dense matrices are packed.
    pack: bool,
    weights: Resident,
    store: Store,
    table: Option<TableReader>,
    layout: StateLayout,
    page_layout: PageLayout,
    states: Slab,
    pages: Slab,
    sizes: Sizes,
    scratch: Scratch,
    batch: Batch,
    /// The number of the trunk's last block that mixes tokens.
    last_mixer: Option<usize>,
    /// `[MoE block][top_k]`.
    last_experts: Vec<Vec<u32>>,
    /// A running mean of the experts that a mixture has had to read.
    recent_misses: f32,
    /// How long the store had waited when the step began.
    waited_before: Duration,
}

impl Cpu {
    pub fn load(model: &Model, options: &Options, isa: Isa, progress: Progress) -> Result<Self> {
        let pack = worth_packing(model, options, isa);
        let mode = read_mode(model, &plan(model, options, isa, Resident::planned_bytes(model, pack))?);
        let machine = Machine::new(isa, options);
        let weights = Resident::load(Loader::new(model, &machine, mode, pack), progress)?;
        let plan = plan(model, options, isa, weights.bytes(model))?;
        let store = Store::new(model, plan.host.experts, mode)
            .map_err(|error| Error::OutOfMemory { bytes: plan.host.experts, reason: error.to_string() })?;
        let (sizes, layout) = (Sizes::new(model, 1, 1), StateLayout::new(model, options.kv_type()));
        Ok(Self {
            model: model.clone(),
            machine,
            flexible_bytes: options.memory - options.reserved - plan.host.dense,
            flexible_limit: u64::MAX,
            pack,
            weights,
            store,
            table: TableReader::new(model)?,
            page_layout: PageLayout::new(model, &layout, isa),
            layout,
            states: Slab::new(plan.capacity.state_bytes),
            pages: Slab::new(plan.capacity.page_bytes),
            sizes,
            scratch: Scratch::new(sizes)?,
            batch: Batch::default(),
            last_mixer: model.trunk().rfind(|&number| model.blocks[number].op.is_mixer()),
            last_experts: model.moes().map(|moe| vec![0; moe.router.top_k]).collect(),
            recent_misses: 0.0,
            waited_before: Duration::ZERO,
            plan,
        })
    }

    /// The residual stream.
    fn hidden(&mut self) -> &mut [f32] {
        &mut self.scratch.residual()[..self.batch.tokens() * self.model.shape.residual_width()]
    }

    /// Gives the expert cache what the rest leaves. New memory is untouched until after this, and so costs nothing.
    fn rebalance(&mut self) {
        let taken = self.sizes.bytes() + self.states.bytes() + self.pages.bytes();
        self.store.resize(self.flexible_bytes.min(self.flexible_limit).saturating_sub(taken));
    }
}

impl Backend for Cpu {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn alike_tokens(&self) -> usize {
        usize::MAX
    }

    fn begin(&mut self, step: &Step) -> Result<()> {
        let needed = Sizes::new(&self.model, step.layout().tokens(), step.layout().outputs.len());
        if !self.sizes.suits(&needed) {
            (self.scratch, self.sizes) = (Scratch::new(needed)?, needed);
        }
        self.batch = Batch::new(step);
        (self.scratch.rope, self.waited_before) = (None, self.store.waited());
        self.rebalance();
        self.table.iter_mut().for_each(|table| table.begin(step));
        ops!(self).embed(step)?;
        if let Some(previous) = step.previous() {
            ops!(self).join(previous);
        }
        Ok(())
    }

    fn run(&mut self, mut blocks: Range<usize>) -> Result<()> {
        blocks.try_for_each(|number| self.run_block(number))
    }

    fn head(&mut self) -> Result<()> {
        ops!(self).head();
        Ok(())
    }

    // Each call does its own work, so none is ever left to start or to wait for.
    fn submit(&mut self) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        // The step may be set aside now, and its prefetches would keep their slots from the next.
        self.store.finish_prefetches();
        Ok(self.hidden().to_vec())
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        Ok(&self.scratch.logits[row * self.weights.head.rows..][..self.model.shape.vocab])
    }

    fn read_picture(&mut self, reading: &mut Reading, go_on: GoOn) -> Result<()> {
        self.see(reading, go_on)
    }

    fn warm(&mut self) -> Result<bool> {
        Ok(self.store.warm()?)
    }

    fn held(&self) -> Held {
        Held {
            dense: self.plan.host.dense,
            experts: self.store.held_bytes(),
            scratch: self.sizes.bytes(),
            states: self.states.bytes() + self.pages.bytes(),
        }
    }

    fn limit_memory(&mut self, bytes: u64) -> Result<()> {
        self.flexible_limit = bytes.saturating_sub(self.plan.host.dense);
        let resting = Sizes::new(&self.model, 1, 1);
        if self.held().total() > bytes && self.sizes != resting {
            (self.scratch, self.sizes, self.batch) = (Scratch::new(resting)?, resting, Batch::default());
        }
        self.rebalance();
        Ok(())
    }

    fn valve(&self) -> Option<Valve> {
        Some(Box::new(self.store.valve()))
    }

    fn forget_experts(&mut self) -> Result<()> {
        self.store.forget();
        Ok(())
    }

    fn expert_stats(&self) -> ExpertStats {
        let redlite_experts::Counters { hits, misses, evictions } = self.store.counters();
        ExpertStats { hits, misses, evictions, bytes_read: self.store.bytes_read(), ..ExpertStats::default() }
    }

    fn cached_experts(&mut self) -> Result<Vec<bool>> {
        Ok(self.store.published())
    }

    fn last_experts(&mut self) -> Result<Vec<u32>> {
        Ok(self.last_experts.concat())
    }
}
