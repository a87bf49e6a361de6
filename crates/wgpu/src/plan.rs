//! Divides the memory: one budget if the GPU shares the host's, and otherwise two.
//!
//! The dense weights, the scratch and room for conversations come first. If every expert fits beside them, they are
//! all resident. Otherwise the rest is a cache, which a discrete GPU backs with another on the host.

use redlite_backend::{Capacity, Error, MemoryPlan, Options, PAGE_TOKENS, Plan, Result};
use redlite_backend::{LEAST_CONTEXT, SPARE_STATES, USUAL_CONTEXT};
use redlite_experts::Layout;
use redlite_model::Model;

use crate::conversations::Sizes;
use crate::experts::Backing;
use crate::hardware::{BUFFER_MARGIN, Class, Hardware, SLACK};
use crate::pools::Pools;
use crate::scratch::{Limits, Scratch};
use crate::weights::Weights;
use crate::{NAME, unavailable};

/// A step reads each expert once, so a longer one saves reads, but its scratch comes out of the cache.
const STEP_TOKENS: [usize; 6] = [2048, 1024, 512, 256, 128, 64];
/// Rows of logits in a step, unless more streams are asked for.
const OUTPUT_ROWS: usize = 32;
/// The share of the free memory that the scratch may take, and that conversations may take from a cache.
const SHARE: u64 = 5;
/// Left free by default, for the display and other programs.
const MARGIN: u64 = 384 << 20;
/// An allowance for the driver's own memory, in unified memory or on a discrete GPU.
const DRIVER_BYTES: u64 = 192 << 20;
/// On the host beside a discrete GPU, where NVIDIA's driver takes up to 350 MiB once it has compiled the kernels.
const CARD_DRIVER_BYTES: u64 = 384 << 20;
const STAGING_BYTES: u64 = 32 << 20;
/// The router's kernel keeps two words for each expert in a workgroup's memory.
const MOST_EXPERTS: usize = 2048;
/// With less of the experts than this in its cache, a GPU spends longer waiting for them than a CPU computing them.
const LEAST_USEFUL_SHARE: usize = 16;
/// Cards with less memory than this are the slowest of their generation.
const LEAST_USEFUL_CARD: u64 = 3 << 30;

/// A plan, and the details that loading needs.
#[derive(Clone, Debug)]
pub struct Design {
    pub plan: Plan,
    pub weights: Weights,
    pub scratch: Scratch,
    pub pools: Pools,
    pub sizes: Sizes,
    pub backing: Backing,
    pub staging: u64,
}

/// The memory that the GPU's buffers may take, and the option that limits it.
struct Budget {
    bytes: u64,
    what: &'static str,
    option: &'static str,
    /// The part of that option's value which goes to other things.
    other: u64,
}

impl Budget {
    fn new(options: &Options, hardware: &Hardware, host_fixed: u64) -> Self {
        let ceiling = options.vram.map_or(hardware.memory.saturating_sub(MARGIN), |vram| vram.min(hardware.memory));
        let other = if hardware.unified { 0 } else { DRIVER_BYTES };
        let device = Self { bytes: ceiling, what: "GPU memory", option: "--vram", other };
        let host = Self { bytes: options.memory, what: "memory", option: "--memory", other: host_fixed };
        if hardware.unified && host.room() < device.room() { host } else { device }
    }

    fn room(&self) -> u64 {
        self.bytes.saturating_sub(self.other)
    }

    /// What is left after `needed`.
    fn spend(&self, needed: u64) -> Result<u64> {
        let Self { bytes, what, option, other } = *self;
        self.room().checked_sub(needed).ok_or(Error::Budget { what, option, given: bytes, least: other + needed })
    }
}

impl Design {
    pub fn new(model: &Model, options: &Options, hardware: &Hardware) -> Result<Self> {
        let buffer_bytes = hardware.usable_bytes();
        let weights = Weights::new(model, buffer_bytes);
        let dense: u64 = weights.images().map(|image| image.bytes + SLACK).sum();
        let sizes = Sizes::new(model, options.kv_type(), hardware.buffer_bytes);
        let longest = options.context.unwrap_or(usize::MAX).min(model.shape.context);
        let least_context = options.context.unwrap_or(LEAST_CONTEXT).min(longest);
        let output_rows = OUTPUT_ROWS.max(options.streams);
        let scratch_for = |tokens| Scratch::new(model, Limits { tokens, output_rows, context: longest });
        let least_step = STEP_TOKENS[STEP_TOKENS.len() - 1].max(output_rows);
        let least_scratch = scratch_for(least_step);
        let least_cache = Pools::least_bytes(model, hardware);

        let buffers = [least_scratch.largest(), least_cache];
        let largest = weights.images().map(|image| image.bytes).chain(buffers).fold(0, u64::max);
        check_limits(model, hardware, sizes.largest(least_context).max(largest + BUFFER_MARGIN))?;
        if let Some(given) = options.cache.filter(|&bytes| bytes < least_cache) {
            return Err(Error::Budget { what: "expert cache", option: "--cache-mib", given, least: least_cache });
        }

        let resident = Pools::resident(model, buffer_bytes);
        let resident = resident.filter(|all| options.cache.is_none_or(|bytes| bytes >= all.bytes()));
        let cache_within = |bytes: u64| Pools::cache(model, hardware, bytes, buffer_bytes);
        let asked = options.cache.map(|bytes| resident.clone().unwrap_or_else(|| cache_within(bytes)));
        let least_experts = asked.as_ref().map_or(least_cache, Pools::bytes);

        let staging = STAGING_BYTES.min(model.routed_expert_bytes().next_multiple_of(1 << 20));
        let driver = if hardware.unified { DRIVER_BYTES } else { CARD_DRIVER_BYTES };
        let host_fixed = options.reserved + driver + staging + scratch_for(STEP_TOKENS[0]).readback_bytes();
        let budget = Budget::new(options, hardware, host_fixed);
        let least_state = sizes.with_growth(sizes.conversation(least_context));
        let free = budget.spend(dense + least_scratch.bytes() + least_state + least_experts)?;

        // Being resident is worth more than a long step or a long context.
        let resident = resident.filter(|all| all.bytes().saturating_sub(least_experts) <= free);
        let free = resident.as_ref().map_or(free, |all| free + least_experts - all.bytes());
        let affordable = |&tokens: &usize| {
            let scratch = scratch_for(tokens);
            tokens > least_step && scratch.bytes() <= free / SHARE && scratch.largest() <= buffer_bytes
        };
        let step_tokens = STEP_TOKENS.into_iter().find(affordable).unwrap_or(least_step);
        let scratch = scratch_for(step_tokens);
        let free = free + least_scratch.bytes() - scratch.bytes();

        let (pools, state_room) = match resident.or(asked) {
            Some(pools) => (pools, least_state + free),
            None => {
                let states = (options.streams - 1 + SPARE_STATES) as u64 * sizes.state_bytes as u64;
                let usual = sizes.with_growth(states + sizes.conversation(options.context.unwrap_or(USUAL_CONTEXT)));
                let pools = cache_within(least_cache + free - usual.saturating_sub(least_state).min(free / SHARE));
                let left = least_state + least_cache + free - pools.bytes();
                (pools, left)
            }
        };
        let state_budget = sizes.without_growth(state_room).max(sizes.conversation(least_context));
        let pages = (state_budget - sizes.state_bytes as u64).checked_div(sizes.page_bytes as u64);
        let context = pages.map_or(longest, |pages| longest.min(pages as usize * PAGE_TOKENS));

        let (experts, expert_slots) = (pools.bytes(), pools.slots());
        let device = MemoryPlan { budget: budget.bytes, dense, scratch: scratch.bytes(), experts, expert_slots };
        let (host, vram) = match hardware.unified {
            true => (MemoryPlan { budget: options.memory, ..device }, None),
            false => (beside_a_card(model, options, host_fixed, pools.is_resident)?, Some(device)),
        };
        let capacity = Capacity {
            step_tokens,
            output_rows,
            context,
            state_budget,
            spare_state_budget: state_budget,
            state_bytes: sizes.state_bytes,
            page_bytes: sizes.page_bytes,
        };
        let all = Pools::resident(model, buffer_bytes).map_or(u64::MAX, |all| all.bytes());
        let backing = match host.experts {
            _ if hardware.unified || pools.is_resident => Backing::File,
            // A quarter of what the card can be given is left to other programs.
            bytes if all <= bytes.min(hardware.host_memory / 4 * 3) => Backing::Pinned(bytes),
            bytes => Backing::Cache(bytes),
        };
        let plan = Plan { backend: NAME, device: hardware.name.clone(), host, vram, capacity };
        Ok(Self { plan, weights, scratch, pools, sizes, backing, staging })
    }

    /// Refuses, with the reason, if the CPU would probably be faster.
    pub fn beats_the_cpu(&self, model: &Model, hardware: &Hardware) -> Result<()> {
        let is_strong = match hardware.class {
            Class::Software | Class::Modest => false,
            Class::AppleSilicon => true,
            Class::Discrete => hardware.memory >= LEAST_USEFUL_CARD,
        };
        let (held, all) = (self.pools.slots(), model.layers.len() * model.shape.experts);
        if !is_strong {
            Err(unavailable(format!("{} is unlikely to be faster than the CPU", hardware.name)))
        } else if !hardware.unified && held * LEAST_USEFUL_SHARE < all {
            Err(unavailable(format!("the GPU would hold only {held} of {all} experts, so the CPU is likely faster")))
        } else {
            Ok(())
        }
    }
}

fn check_limits(model: &Model, hardware: &Hardware, largest: u64) -> Result<()> {
    if model.shape.experts > MOST_EXPERTS {
        return Err(unavailable(format!("the model has more than {MOST_EXPERTS} experts in a layer")));
    }
    if largest > hardware.buffer_bytes {
        let [needed, allowed] = [largest, hardware.buffer_bytes].map(redlite_backend::Bytes);
        return Err(unavailable(format!("a buffer of {needed} is needed, and {} allows {allowed}", hardware.name)));
    }
    Ok(())
}

/// The host's memory when the GPU has its own.
fn beside_a_card(model: &Model, options: &Options, fixed: u64, resident: bool) -> Result<MemoryPlan> {
    let layout = Layout::new(model);
    let budget = Budget { bytes: options.memory, what: "memory", option: "--memory", other: fixed };
    budget.spend(if resident { 0 } else { layout.least_bytes() })?;
    let experts = if resident { 0 } else { layout.all_bytes().min(budget.room()) };
    let expert_slots = if resident { 0 } else { layout.slots(experts).iter().sum() };
    Ok(MemoryPlan { budget: options.memory, dense: 0, scratch: fixed - options.reserved, experts, expert_slots })
}
