//! Divides memory, for every backend, from its [`Costs`].
//!
//! First comes the least of everything: the dense weights, the shortest step, one conversation and the smallest expert
//! cache. A share of what is left buys a longer step, and then room for pictures. If the cache can give way, it and the conversations then both get
//! the rest. If not, conversations get a share, the cache what it can use, and conversations whatever remains.

mod backing;
mod budget;
mod costs;

use redlite_model::Model;

pub use self::backing::Backing;
pub use self::costs::{CacheCost, Costs, Fixed, GpuMemory, Link, ScratchCost, StepSize};
use crate::{Capacity, LEAST_CONTEXT, MemoryPlan, Options, PAGE_TOKENS, Plan, Result};

const LEAST_STEP_TOKENS: usize = 64;
/// A dense model has no reads for a longer step to save, so that it gains little beyond this.
const DENSE_STEP_TOKENS: usize = 512;
/// A step has a row of logits for every so many tokens.
const TOKENS_PER_ROW: usize = 8;
/// The longest context that may displace experts for good, when none is asked for.
const USUAL_CONTEXT: usize = 32768;
/// States to find room for beside those of running streams, so that a conversation can resume.
const SPARE_STATES: usize = 2;
/// The step, and then conversations, may take one part in so many of what is left.
const SHARE: u64 = 2;
/// The same where experts that they displace for good must come from the disk, and for room that is seldom needed.
const SMALL_SHARE: u64 = 5;
/// The same for pictures, where their room is lost to the experts for good.
const PICTURE_SHARE: u64 = 12;
/// The share of a cache that gives way to idle conversations. It costs about a tenth more misses.
const IDLE_SHARE: u64 = 6;

/// A plan, and what a backend needs to carry it out.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Division<Cache> {
    pub plan: Plan,
    pub step: StepSize,
    pub cache: Cache,
    pub backing: Backing,
}

/// Divides the memory that the options allow, or names the least that would do.
pub fn divide<C: Costs>(model: &Model, options: &Options, costs: &C) -> Result<Division<C::Cache>> {
    let planner = Planner { model, options, costs, fixed: costs.fixed() };
    let asked = options.cache.filter(|_| !planner.is_dense()).map(|bytes| costs.cache_of(bytes)).transpose()?;
    let least_cache = asked.as_ref().map_or_else(|| costs.cache_within(0).bytes, |cache| cache.bytes);
    let least_states = planner.states_budget(1, options.least_context(model));
    let least_memory = costs.memory_for_states(least_states);
    let (step, scratch, free) = planner.choose_step(least_cache + least_memory)?;
    let (picture_tokens, scratch, free) = planner.choose_picture(least_cache + least_memory, (step, scratch, free));

    // What the cache and the conversations have between them.
    let both = least_cache + least_memory + free;
    let states_within = |memory| costs.states_within(memory).max(least_states);
    let (cache, working, state_budget, spare_state_budget) = if let Some(resting) = planner.fixed.resting_scratch {
        let room = both + scratch.device - resting;
        let (gives_way, cache) = (asked.is_none(), asked.unwrap_or_else(|| costs.cache_within(room)));
        let idle = (room - cache.bytes).max(if gives_way { cache.bytes / IDLE_SHARE } else { 0 });
        let budget = states_within(least_memory + free);
        (cache, resting, budget, idle.min(budget))
    } else {
        let cache = asked.unwrap_or_else(|| costs.cache_within(least_cache + free - planner.set_aside(free)));
        let budget = states_within(both - cache.bytes);
        (cache, scratch.device, budget, budget)
    };

    let context = planner.context_in(state_budget);
    let Fixed { backend, device, gpu, dense, state_bytes, page_bytes, .. } = planner.fixed;
    let computing = MemoryPlan {
        budget: options.memory,
        dense,
        scratch: gpu.map_or(0, |gpu| gpu.driver) + working + cache.overhead,
        experts: cache.bytes - cache.overhead,
        expert_slots: cache.slots,
    };
    let ((backing, host), vram) = match gpu {
        Some(gpu @ GpuMemory { link: Some(link), .. }) => (
            backing::behind_card(model, options, link, scratch.host, cache.is_resident)?,
            Some(MemoryPlan { budget: budget::gpu_ceiling(options, gpu), ..computing }),
        ),
        _ => ((Backing::File, MemoryPlan { scratch: computing.scratch + scratch.host, ..computing }), None),
    };
    let StepSize { tokens: step_tokens, output_rows } = step;
    let capacity = Capacity {
        step_tokens,
        output_rows,
        context,
        state_budget,
        spare_state_budget,
        state_bytes,
        page_bytes,
        picture_tokens,
    };
    let plan = Plan { backend, device, host, vram, shape: model.shape, capacity };
    Ok(Division { plan, step, cache: cache.cache, backing })
}

struct Planner<'a, C> {
    model: &'a Model,
    options: &'a Options,
    costs: &'a C,
    fixed: Fixed,
}

impl<C: Costs> Planner<'_, C> {
    fn is_dense(&self) -> bool {
        self.model.routed_experts() == 0
    }

    fn share(&self) -> u64 {
        let is_card = self.fixed.gpu.is_some_and(|gpu| gpu.link.is_some());
        if is_card || self.is_dense() || self.fixed.resting_scratch.is_some() { SHARE } else { SMALL_SHARE }
    }

    /// The budget for some states, and the pages of one conversation.
    fn states_budget(&self, states: usize, tokens: usize) -> u64 {
        let pages = tokens.min(self.model.shape.context).div_ceil(PAGE_TOKENS);
        (states * self.fixed.state_bytes + pages * self.fixed.page_bytes) as u64
    }

    /// The longest conversation that a budget holds.
    fn context_in(&self, budget: u64) -> usize {
        let longest = self.options.longest_context(self.model);
        let pages = (budget - self.fixed.state_bytes as u64).checked_div(self.fixed.page_bytes as u64);
        pages.map_or(longest, |pages| longest.min((pages as usize).saturating_mul(PAGE_TOKENS)))
    }

    /// The memory beyond the least for some states, their streams' last pages, and the asked context or else `tokens`.
    fn beyond_least(&self, states: usize, tokens: usize) -> u64 {
        let begun = (states.min(self.options.streams) * self.fixed.page_bytes) as u64;
        let wanted = self.states_budget(states, self.options.context.unwrap_or(tokens)) + begun;
        let least = self.states_budget(1, self.options.least_context(self.model));
        self.costs.memory_for_states(wanted) - self.costs.memory_for_states(least)
    }

    /// The same for all that conversations usually take.
    fn usual(&self) -> u64 {
        self.beyond_least(self.options.streams + SPARE_STATES, USUAL_CONTEXT)
    }

    /// The part of `free` that conversations get before a cache that cannot give way. What matters most is that one
    /// long conversation can resume from a snapshot, and that all streams can run at once.
    fn set_aside(&self, free: u64) -> u64 {
        let needed = self.beyond_least(2, USUAL_CONTEXT).max(self.beyond_least(self.options.streams, LEAST_CONTEXT));
        needed.min(free / self.share()).max(self.usual().min(free / SMALL_SHARE))
    }

    fn step_of(&self, tokens: usize) -> StepSize {
        let output_rows = (tokens / TOKENS_PER_ROW).min(self.fixed.largest_step.output_rows).max(self.options.streams);
        StepSize { tokens, output_rows }
    }

    /// The longest step that is worth its scratch, that scratch, and what is left after it and `others`.
    fn choose_step(&self, others: u64) -> Result<(StepSize, ScratchCost, u64)> {
        let with_step = |tokens| -> Result<_> {
            let step = self.step_of(tokens);
            let scratch = self.costs.scratch(step)?;
            Ok((step, scratch, budget::left(self.options, &self.fixed, scratch, others)?))
        };
        let least @ (shortest, least_scratch, free) = with_step(LEAST_STEP_TOKENS.max(self.options.streams))?;
        let is_worth = |&(step, _, left): &(StepSize, ScratchCost, u64)| {
            let first = if self.is_dense() && step.tokens > DENSE_STEP_TOKENS { self.usual() } else { 0 };
            least_scratch.device + free - left <= free.saturating_sub(first) / self.share()
        };
        let longer = std::iter::successors(Some((shortest.tokens + 1).next_power_of_two()), |tokens| Some(2 * tokens));
        let possible =
            longer.take_while(|&tokens| tokens <= self.fixed.largest_step.tokens).map_while(|n| with_step(n).ok());
        Ok(possible.take_while(is_worth).last().unwrap_or(least))
    }

    /// The largest picture that is worth what it needs beyond a step's scratch, the scratch for both, and what is then free.
    fn choose_picture(
        &self,
        others: u64,
        (size, step, free): (StepSize, ScratchCost, u64),
    ) -> (usize, ScratchCost, u64) {
        let share = if self.is_dense() || self.fixed.resting_scratch.is_some() { SHARE } else { PICTURE_SHARE };
        let chosen = self.model.tower.as_ref().and_then(|tower| {
            let halved = |&tokens: &usize| (tokens / 2 >= tower.least_tokens.max(1)).then_some(tokens / 2);
            std::iter::successors(Some(tower.most_tokens), halved).find_map(|tokens| {
                let picture = self.costs.picture(tower, tokens, size)?;
                let both = ScratchCost { device: step.device.max(picture.device), host: step.host.max(picture.host) };
                let left = budget::left(self.options, &self.fixed, both, others).ok()?;
                if let Some(link) = self.fixed.gpu.and_then(|gpu| gpu.link).filter(|_| both.host > step.host) {
                    backing::behind_card(self.model, self.options, link, both.host, self.is_dense()).ok()?;
                }
                (free - left <= free / share).then_some((tokens, both, left))
            })
        });
        chosen.unwrap_or((0, step, free))
    }
}
