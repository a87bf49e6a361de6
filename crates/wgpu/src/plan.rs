//! What things cost on a GPU, and whether it is worth using.

use redlite_backend::planner::{CacheCost, Costs, Division, Fixed, GpuMemory, Link, ScratchCost, StepSize, divide};
use redlite_backend::{Options, Plan, Result, Split, TableReader};
use redlite_model::{Model, Tower};
use redlite_offload::Offload;

use crate::conversations::Sizes;
use crate::hardware::{BUFFER_MARGIN, Class, Hardware, SLACK};
use crate::pools::Pools;
use crate::scratch::{Limits, Scratch};
use crate::tower::{Room, stage_bytes};
use crate::weights::Weights;
use crate::{NAME, unavailable};

/// With resident experts, a longer step is no faster.
const RESIDENT_STEP: StepSize = StepSize { tokens: 2048, output_rows: 32 };
/// Otherwise a step moves each expert once, so a longer one saves that, but its scratch comes out of the cache.
const STREAMED_STEP: StepSize = StepSize { tokens: 4096, ..RESIDENT_STEP };
/// Left free by default, for the display and other programs.
const MARGIN: u64 = 384 << 20;
/// An allowance for the driver's own memory, in unified memory or on a discrete GPU.
const DRIVER_BYTES: u64 = 192 << 20;
/// On the host beside a discrete GPU, where NVIDIA's driver takes about 500 MiB while it compiles the kernels.
const CARD_DRIVER_BYTES: u64 = 576 << 20;
const STAGING_BYTES: u64 = 32 << 20;
/// The router's kernel keeps two words for each expert in a workgroup's memory.
const MOST_EXPERTS: usize = 2048;
/// Along one axis of a grid, on every GPU.
const MOST_WORKGROUPS: usize = 65_535;
/// With less of the experts than this in its cache, a GPU spends longer waiting for them than a CPU computing them.
const LEAST_USEFUL_SHARE: usize = 32;
/// Cards with less memory than this are the slowest of their generation.
const LEAST_USEFUL_CARD: u64 = 3 << 30;

/// A plan, and the details that loading needs.
#[derive(Clone, Debug)]
pub struct Design {
    pub plan: Plan,
    pub weights: Weights,
    pub scratch: Scratch,
    pub pools: Pools,
    /// Those on the host, if the others are a card's cache.
    pub behind: Option<Pools>,
    pub sizes: Sizes,
    pub staging: u64,
}

impl Design {
    pub fn new(model: &Model, options: &Options, hardware: &Hardware) -> Result<Self> {
        redlite_backend::require_gpu_kernels(crate::NAME, model)?;
        if model.experts_per_moe() > MOST_EXPERTS {
            return Err(unavailable(format!("the model has more than {MOST_EXPERTS} experts in a layer")));
        }
        let weights = Weights::new(model, hardware.usable_bytes());
        let sizes = Sizes::new(model, options.kv_type(), hardware.buffer_bytes);
        let images = weights.images.iter().map(|image| image.bytes);
        let largest = images.clone().fold(Pools::least_bytes(model, true), u64::max) + BUFFER_MARGIN;
        check_buffer(hardware, largest.max(sizes.largest(options.least_context(model))))?;

        let dense: u64 = images.map(|bytes| bytes + SLACK).sum();
        let staging = STAGING_BYTES.min(model.routed_expert_bytes().max(dense).next_multiple_of(1 << 20));
        let resident = Pools::resident(model, hardware.usable_bytes());
        let largest_step = RESIDENT_STEP;
        let mut costs = WgpuCosts { model, options, hardware, sizes: &sizes, dense, staging, resident, largest_step };
        let mut division = divide(model, options, &costs);
        if !division.as_ref().is_ok_and(|division| division.cache.is_resident) && model.routed_experts() > 0 {
            costs.largest_step = STREAMED_STEP;
            division = divide(model, options, &costs);
        }
        let Division { mut plan, step, cache: pools, .. } = division?;
        let behind = (!hardware.unified && !pools.is_resident).then(|| behind_card(model, hardware, plan.host.experts));
        if let Some(behind) = &behind {
            (plan.host.experts, plan.host.expert_slots) = (behind.bytes(), behind.slots());
        }
        let scratch = match (&model.tower, plan.capacity.picture_tokens) {
            (Some(tower), tokens @ 1..) => costs.with_picture(tower, tokens, step),
            _ => costs.scratch_for(step),
        };
        Ok(Self { plan, weights, scratch, pools, behind, sizes, staging })
    }

    /// Refuses, with the reason, if the CPU would probably be faster. False if either may be.
    pub fn beats_the_cpu(&self, model: &Model, hardware: &Hardware) -> Result<bool> {
        let may_win = match hardware.class {
            Class::Software => false,
            Class::Modest | Class::AppleSilicon => true,
            Class::Discrete => hardware.memory >= LEAST_USEFUL_CARD,
        };
        let (held, all) = (self.pools.slots(), model.routed_experts());
        if !may_win {
            Err(unavailable(format!("{} is unlikely to be faster than the CPU", hardware.name)))
        } else if !hardware.unified && held * LEAST_USEFUL_SHARE < all {
            Err(unavailable(format!("the GPU would hold only {held} of {all} experts, so the CPU is likely faster")))
        } else {
            Ok(hardware.class != Class::Modest)
        }
    }
}

/// The host's cache within `bytes`. A quarter of what a card can be given is left to other programs.
fn behind_card(model: &Model, hardware: &Hardware, bytes: u64) -> Pools {
    let pinned = bytes.min(hardware.host_memory / 4 * 3).max(Pools::least_bytes(model, true));
    Pools { is_squeezed: pinned < bytes, ..Pools::cache(model, true, pinned, hardware.usable_host_bytes()) }
}

struct WgpuCosts<'a> {
    model: &'a Model,
    options: &'a Options,
    hardware: &'a Hardware,
    sizes: &'a Sizes,
    dense: u64,
    staging: u64,
    resident: Option<Pools>,
    largest_step: StepSize,
}

impl WgpuCosts<'_> {
    /// A step's scratch, enlarged as far as a picture needs.
    fn with_picture(&self, tower: &Tower, tokens: usize, step: StepSize) -> Scratch {
        let mut scratch = self.scratch_for(step);
        let Room { floats, packed, .. } = Room::new(tower.shape, tokens, step.tokens, scratch.work);
        (scratch.floats, scratch.packed) = (floats.max(scratch.floats), packed.max(scratch.packed));
        scratch
    }

    fn scratch_for(&self, StepSize { tokens, output_rows }: StepSize) -> Scratch {
        Scratch::new(self.model, Limits { tokens, output_rows, context: self.options.longest_context(self.model) })
    }
}

impl Costs for WgpuCosts<'_> {
    type Cache = Pools;

    fn fixed(&self) -> Fixed {
        let hardware = self.hardware;
        let link = (!hardware.unified).then_some(Link { pinned: None, needs_host_cache: true });
        let driver = if hardware.unified { 0 } else { DRIVER_BYTES };
        Fixed {
            backend: NAME,
            device: hardware.name.clone(),
            gpu: Some(GpuMemory { free: hardware.memory, margin: MARGIN, driver, link }),
            dense: self.dense,
            state_bytes: self.sizes.state_bytes,
            page_bytes: self.sizes.page_bytes,
            largest_step: self.largest_step,
            resting_scratch: None,
        }
    }

    fn scratch(&self, step: StepSize) -> Result<ScratchCost> {
        if step.tokens * self.model.shape.residual_streams > MOST_WORKGROUPS {
            return Err(unavailable(format!("a step of {} tokens has too many residual streams", step.tokens)));
        }
        let scratch = self.scratch_for(step);
        check_buffer(self.hardware, scratch.largest() + BUFFER_MARGIN)?;
        let driver = if self.hardware.unified { DRIVER_BYTES } else { CARD_DRIVER_BYTES };
        let splits = !self.hardware.unified && self.largest_step == STREAMED_STEP && self.options.split != Split::Never;
        let offload = if splits { Offload::host_bytes(self.model) } else { 0 };
        let beside = driver + offload + TableReader::bytes(self.model, step.tokens);
        let host = beside + self.staging + scratch.readback_bytes() + 4 * scratch.mail.words as u64;
        Ok(ScratchCost { device: scratch.bytes(), host })
    }

    fn picture(&self, tower: &Tower, tokens: usize, step: StepSize) -> Option<ScratchCost> {
        let (scratch, stage) = (self.with_picture(tower, tokens, step), stage_bytes(tower));
        check_buffer(self.hardware, scratch.largest().max(stage) + BUFFER_MARGIN).ok()?;
        // The host reads the first stage's numbers whole.
        Some(ScratchCost { device: scratch.bytes() + 2 * stage, host: self.scratch(step).ok()?.host + stage })
    }

    fn cache_within(&self, room: u64) -> CacheCost<Pools> {
        let (model, hardware) = (self.model, self.hardware);
        let room = room.max(Pools::least_bytes(model, hardware.unified));
        let resident = self.resident.clone().filter(|all| all.bytes() <= room);
        let cache = resident.unwrap_or_else(|| Pools::cache(model, hardware.unified, room, hardware.usable_bytes()));
        CacheCost { bytes: cache.bytes(), overhead: 0, slots: cache.slots(), is_resident: cache.is_resident, cache }
    }

    fn memory_for_states(&self, budget: u64) -> u64 {
        self.sizes.with_growth(budget)
    }

    fn states_within(&self, memory: u64) -> u64 {
        self.sizes.without_growth(memory)
    }
}

fn check_buffer(hardware: &Hardware, bytes: u64) -> Result<()> {
    if bytes > hardware.buffer_bytes {
        let [needed, allowed] = [bytes, hardware.buffer_bytes].map(redlite_backend::Bytes);
        return Err(unavailable(format!("a buffer of {needed} is needed, and {} allows {allowed}", hardware.name)));
    }
    Ok(())
}
