//! The [`Backend`] itself: it owns the memory, and hands each call to an operation.

use std::time::Duration;

use redlite_backend::{
    Backend, Branches, Error, ExpertStats, Held, Inspect, KvType, Memory, Options, PageId, Plan, Progress, Result,
    Routing, Span, StateId, Valve,
};
use redlite_experts::{Filler, ReadMode, Store};
use redlite_model::{Matrix, Model};

use crate::machine::Machine;
use crate::matmul::{Input, Output, Product, multiply};
use crate::ops::Ops;
use crate::ops::delta_net::Heads;
use crate::ops::pages::PageLayout;
use crate::plan::{plan, read_mode, worth_packing};
use crate::pool::Pool;
use crate::scratch::{Scratch, Sizes};
use crate::sheet::Sheet;
use crate::simd::Isa;
use crate::slab::Slab;
use crate::step::Step;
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
    heads: Heads,
    states: Slab,
    pages: Slab,
    kv: KvType,
    sizes: Sizes,
    scratch: Scratch,
    step: Step,
    routing: Routing,
    /// `[layer][top_k]`.
    last_experts: Vec<u32>,
    /// A running mean of the experts that a layer has had to read.
    recent_misses: f32,
    /// How long the store had waited when the step began.
    waited_before: Duration,
    /// The experts that the layer after the one last routed will probably want.
    guessed: Vec<u32>,
}

/// Below this many misses in a layer, guessing the next layer's experts costs more than it saves.
const MISSES_WORTH_GUESSING: f32 = 0.25;
/// Until a long prompt has waited this long for reads, the disk is taken to keep up. Guesses would only take up slots.
const WAIT_WORTH_GUESSING: Duration = Duration::from_millis(50);

/// Borrows the fields that operations work with, and leaves the others free.
macro_rules! ops {
    ($cpu:ident) => {
        Ops {
            machine: &$cpu.machine,
            model: &$cpu.model,
            weights: &$cpu.weights,
            step: &$cpu.step,
            scratch: &mut $cpu.scratch,
        }
    };
}

impl Cpu {
    pub fn load(model: &Model, options: &Options, isa: Isa, progress: Progress) -> Result<Self> {
        let pack = worth_packing(model, options, isa);
        let mode = read_mode(model, &plan(model, options, isa, Resident::planned_bytes(model, pack))?);
        let machine = Machine { pool: Pool::new(options.threads), isa, exact: options.exact };
        let weights = Resident::load(Loader::new(model, &machine, mode, pack), progress)?;
        let plan = plan(model, options, isa, weights.bytes(model))?;
        let store = Store::new(model, plan.host.experts, mode)
            .map_err(|error| Error::OutOfMemory { bytes: plan.host.experts, reason: error.to_string() })?;
        let sizes = Sizes::new(model, 1, 1);
        Ok(Self {
            model: model.clone(),
            machine,
            flexible_bytes: options.memory - options.reserved - plan.host.dense,
            flexible_limit: u64::MAX,
            pack,
            weights,
            store,
            heads: Heads::new(model.shape.delta_net),
            states: Slab::new(plan.capacity.state_bytes),
            pages: Slab::new(plan.capacity.page_bytes),
            kv: options.kv_type(),
            sizes,
            scratch: Scratch::new(sizes)?,
            step: Step::default(),
            routing: Routing::default(),
            last_experts: vec![0; model.layers.len() * model.shape.top_k],
            recent_misses: 0.0,
            waited_before: Duration::ZERO,
            guessed: Vec::new(),
            plan,
        })
    }

    fn is_worth_guessing(&self, layer: usize) -> bool {
        let filler = self.step.filler();
        // Few of a prompt's tokens reach the last layer's experts.
        let layers = self.model.depth() - usize::from(filler != Filler::Answer && self.model.mtp.is_none());
        let keeps_up = filler == Filler::LongPrompt && self.store.waited() - self.waited_before < WAIT_WORTH_GUESSING;
        layer < layers && self.recent_misses > MISSES_WORTH_GUESSING && !keeps_up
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

    fn begin(&mut self, spans: &[Span]) -> Result<()> {
        (self.step, self.waited_before) = (Step::new(spans), self.store.waited());
        let needed = Sizes::new(&self.model, self.step.tokens(), spans.iter().map(|span| span.outputs).sum());
        if !self.sizes.suits(&needed) {
            (self.scratch, self.sizes) = (Scratch::new(needed)?, needed);
        }
        self.rebalance();
        ops!(self).embed(spans.iter().flat_map(|span| span.tokens).copied())
    }

    fn delta_net(&mut self, layer: usize) -> Result<()> {
        ops!(self).delta_net(layer, &self.heads, &mut self.states);
        Ok(())
    }

    fn attention(&mut self, layer: usize) -> Result<()> {
        ops!(self).attention(layer, self.kv, &mut self.pages);
        Ok(())
    }

    fn keep_outputs(&mut self) {
        self.step.ending = true;
    }

    fn route(&mut self, layer: usize) -> Result<()> {
        if self.step.ending {
            self.step.drop_unwanted(&mut self.scratch.hidden, self.model.shape.hidden);
        }
        let guesses = self.is_worth_guessing(layer + 1);
        self.guessed = if guesses { ops!(self).guess_experts(layer + 1) } else { Vec::new() };
        ops!(self).route(layer, &mut self.routing);
        let (top_k, chosen) = (self.model.shape.top_k, &self.routing.experts);
        self.last_experts[layer * top_k..][..top_k].copy_from_slice(&chosen[chosen.len() - top_k..]);
        Ok(())
    }

    fn experts(&mut self, layer: usize, branches: Branches) -> Result<()> {
        // The shared expert alone reads nothing, not even in the background.
        if branches == Branches::Shared {
            self.guessed.clear();
        }
        let before = self.store.counters().misses;
        ops!(self).experts(layer, branches, &self.routing, &self.store, &std::mem::take(&mut self.guessed))?;
        self.recent_misses += ((self.store.counters().misses - before) as f32 - self.recent_misses) / 16.0;
        Ok(())
    }

    fn steer(&mut self, _: usize, direction: &[f32]) -> Result<()> {
        ops!(self).steer(direction);
        Ok(())
    }

    fn join(&mut self, previous: &[f32]) -> Result<()> {
        assert_eq!(previous.len(), self.step.tokens() * self.model.shape.hidden);
        self.step.joined = true;
        ops!(self).join(previous);
        Ok(())
    }

    fn head(&mut self) -> Result<()> {
        ops!(self).head();
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        Ok(&self.scratch.logits[row * self.weights.head.rows..][..self.model.shape.vocab])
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
            (self.scratch, self.sizes, self.step) = (Scratch::new(resting)?, resting, Step::default());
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
        Ok(self.last_experts.clone())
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
        let state = self.states.get(state.0);
        let (mut values, mut at) = (vec![0.0; state.len()], 0);
        for run in self.heads.shared_layout(state.len()) {
            values[run.clone()].copy_from_slice(&state[at..][..run.len()]);
            at += run.len();
        }
        Ok(values)
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        let (state, mut at) = (self.states.get_mut(state.0), 0);
        assert_eq!(state.len(), values.len());
        for run in self.heads.shared_layout(state.len()) {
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
        let (layout, page) = (PageLayout(self.model.shape.attention), self.pages.get(page.0));
        Ok(layout.read((self.machine.isa, self.kv), page, self.model.attention_layers()))
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        let (layout, page) = (PageLayout(self.model.shape.attention), self.pages.get_mut(page.0));
        layout.write((self.machine.isa, self.kv), page, values);
        Ok(())
    }
}

impl Inspect for Cpu {
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()> {
        self.scratch.hidden[..self.step.tokens() * self.model.shape.hidden].copy_from_slice(hidden);
        Ok(())
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        // An inspection finds the backend at rest.
        self.store.finish_guesses();
        Ok(self.scratch.hidden[..self.step.tokens() * self.model.shape.hidden].to_vec())
    }

    fn read_routing(&mut self) -> Result<Routing> {
        Ok(self.routing.clone())
    }

    fn multiply(&mut self, matrix: &Matrix, values: &[f32]) -> Result<Vec<f32>> {
        let pack = self.pack && !self.model.is_routed(matrix);
        let mut loader = Loader::new(&self.model, &self.machine, ReadMode::Cached, pack);
        let dense = loader.place(matrix);
        let arena = loader.read(&|_, _| ())?;
        let tokens: Vec<_> = (0..(values.len() / matrix.cols) as u32).collect();
        let mut input = Input::new(values.len(), Input::room([matrix.kind]))?;
        input.fill(&self.machine, (tokens.len(), matrix.cols), [matrix.kind], |token, row| {
            row.copy_from_slice(&values[token * matrix.cols..][..matrix.cols]);
        });
        let mut padded = vec![0.0; tokens.len() * dense.rows];
        let out = Sheet::new(&mut padded, tokens.len(), dense.rows);
        multiply(
            &self.machine,
            [Product { weights: arena.get(dense), input: &input, tokens: &tokens, out }],
            Output::Scaled(1.0),
        );
        Ok(padded.chunks(dense.rows).flat_map(|row| &row[..matrix.rows]).copied().collect())
    }
}
