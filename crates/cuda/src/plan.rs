//! Divides the memory of the device and of the host.
//!
//! The dense weights, the scratch and room for conversations come first. If every expert fits beside them, they all
//! stay on the device. Otherwise the rest of the device is a cache, behind which lie all the experts in pinned host
//! memory or, if they do not fit there either, a cache on the host and then the file. An integrated GPU has one
//! budget with the host, and holds no expert twice.

use redlite_backend::{
    Capacity, Error, LEAST_CONTEXT, MOST_STEP_TOKENS, MemoryPlan, Options, PAGE_TOKENS, Plan, Result, SPARE_STATES,
    USUAL_CONTEXT,
};
use redlite_experts::Layout;
use redlite_model::Model;

use crate::conversations::Chunking;
use crate::driver::{GRANULE, Info};
use crate::geometry::Geometry;
use crate::host::RUN;
use crate::image::LOADING_BYTES;
use crate::scratch::{Bump, Limits, Scratch};
use crate::weights::{DenseWeights, Placer, expert_stride, joined};
use crate::{NAME, batch, sampler, unavailable};

const LEAST_STEP_TOKENS: usize = 64;
/// Rows of logits in a step, unless more streams are asked for.
const OUTPUT_ROWS: usize = 64;
/// Left free by default, for the display and other programs.
const MARGIN: u64 = 256 << 20;
/// Host memory that the driver takes for itself.
const DRIVER_HOST_BYTES: u64 = 384 << 20;

/// Device memory that the driver takes for a process: its context, the kernels and graphs, and a stack for every
/// thread that the GPU can hold.
pub fn driver_bytes(info: &Info) -> u64 {
    (160 << 20) + info.multiprocessors as u64 * (13 << 18)
}

/// The device's cache of experts. Every layer has the same number of slots, each the size of its experts.
///
/// A long step wants more of a layer's experts than it has slots, and the rest pass through an overflow area.
/// Short steps use that area for further slots, which it lends until the next long one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheSize {
    pub kept: usize,
    pub lent: usize,
    pub bytes: u64,
}

/// What serves the misses of the device's cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behind {
    /// There are none.
    Nothing,
    /// All experts are in pinned host memory, from which a kernel fetches them; or if the driver refuses that, in a
    /// cache of this many bytes.
    Mirror(u64),
    /// The host, from a cache of this many bytes, and from the file.
    Cache(u64),
}

/// The sizes of a model's experts.
pub struct ExpertSizes {
    count: usize,
    /// Of one expert in every layer.
    slot: u64,
    largest: u64,
}

impl ExpertSizes {
    pub fn new(model: &Model) -> Self {
        let strides = model.layers.iter().map(|layer| expert_stride(&layer.moe.routed));
        Self { count: model.shape.experts, slot: strides.clone().sum(), largest: strides.max().unwrap_or(0) }
    }

    fn all(&self) -> u64 {
        self.count as u64 * self.slot
    }

    /// Device memory for `kept` slots and their overflow area.
    fn bytes(&self, kept: usize) -> u64 {
        (kept as u64 * self.slot + (self.count - kept) as u64 * self.largest).next_multiple_of(GRANULE)
    }

    /// The largest cache in `room`, or else the least.
    pub fn within(&self, room: u64) -> CacheSize {
        self.fill(room.max(self.bytes(0)))
    }

    /// The largest cache in `room`, which is at least `bytes(0)`.
    fn fill(&self, room: u64) -> CacheSize {
        let kept = (0..=self.count).rev().find(|&kept| self.bytes(kept) <= room).unwrap_or(0);
        let bytes = if kept == self.count { self.bytes(kept) } else { room / GRANULE * GRANULE };
        CacheSize { kept, lent: ((bytes / self.slot) as usize).min(self.count) - kept, bytes }
    }
}

/// A plan, and the details that loading needs.
#[derive(Clone, Debug)]
pub struct Design {
    pub plan: Plan,
    pub geometry: Geometry,
    pub limits: Limits,
    pub chunking: Chunking,
    pub chunks: usize,
    pub cache: CacheSize,
    pub behind: Behind,
    pub dense_bytes: u64,
    pub scratch_bytes: u64,
}

impl Design {
    pub fn new(model: &Model, options: &Options, info: &Info) -> Result<Self> {
        let geometry = Geometry::new(info, options.exact);
        let mut placer = Placer::new(0, options.exact);
        let dense = placer.model(model);
        check_widths(&dense, geometry)?;
        let dense_bytes = (placer.image.bytes() as u64).next_multiple_of(GRANULE);
        let (chunking, experts) = (Chunking::new(model, options.kv_type()), ExpertSizes::new(model));
        let longest = options.context.unwrap_or(usize::MAX).min(model.shape.context);
        let output_rows = OUTPUT_ROWS.max(options.streams);
        let available = if info.is_integrated { options.memory } else { info.free + driver_bytes(info) };
        let limits = |tokens: usize, budget: u64| {
            let (span_chunks, chunks) = (chunking.chunks_for(1, longest), chunking.chunks_in(budget));
            let snapshot_chunks = chunks.min(tokens * chunking.state_chunks);
            let step = batch::most_bytes(model, tokens, output_rows, span_chunks, snapshot_chunks);
            let message_bytes = step.max(sampler::most_bytes(model.shape.vocab));
            Limits { tokens, output_rows, activation_bytes: geometry.activation_bytes(), message_bytes }
        };
        let scratch = |tokens: usize| {
            let mut memory = Bump(0);
            Scratch::new(&mut memory, model, &dense, limits(tokens, available));
            memory.0.next_multiple_of(GRANULE)
        };

        let pinned = |tokens| {
            limits(tokens, available).message_bytes + sampler::reply_bytes(output_rows) + 4 * model.shape.vocab
        };
        let host_scratch = |tokens| DRIVER_HOST_BYTES + LOADING_BYTES + pinned(tokens) as u64;
        // An integrated GPU's misses only pass through the host's cache.
        let passing = (2 * RUN as u64 * experts.largest).min(experts.all() / 8).max(Layout::new(model).least_bytes());
        let beside = options.reserved + host_scratch(MOST_STEP_TOKENS.max(output_rows)) + passing;
        let budget = match info.is_integrated {
            true => available.saturating_sub(beside).min(options.vram.unwrap_or(u64::MAX)),
            false => options.vram.map_or(available.saturating_sub(MARGIN), |vram| vram.min(available)),
        };

        // The least of everything.
        let asked_slots = options.cache.map(|bytes| ((bytes / experts.slot) as usize).min(experts.count));
        let least_experts = experts.bytes(asked_slots.unwrap_or(0));
        let least_context = longest.min(options.context.unwrap_or(LEAST_CONTEXT));
        let conversations = |states, tokens| chunking.bytes_for(chunking.chunks_for(states, tokens));
        let least_step = options.streams.next_power_of_two().max(LEAST_STEP_TOKENS);
        let fixed = driver_bytes(info) + dense_bytes;
        let least = fixed + least_experts + conversations(1, least_context) + scratch(least_step);
        if budget < least {
            return Err(match options.vram {
                Some(given) if given < least => Error::Budget { what: "device memory", option: "--vram", given, least },
                _ if info.is_integrated => {
                    Error::Budget { what: "memory", option: "--memory", given: available, least: beside + least }
                }
                _ => too_full(info, available, least + if options.vram.is_some() { 0 } else { MARGIN }),
            });
        }

        // Then a longer step, and room for conversations, each within a share of what is left.
        let steps = std::iter::successors(Some(least_step), |tokens| Some(2 * tokens));
        let affordable = |&tokens: &usize| scratch(tokens) - scratch(least_step) <= (budget - least) / 2;
        let step_tokens =
            steps.take_while(|&tokens| tokens <= MOST_STEP_TOKENS).take_while(affordable).last().unwrap_or(least_step);
        let scratch_bytes = scratch(step_tokens);
        let room = budget - fixed - scratch_bytes;
        let usual_context = longest.min(options.context.unwrap_or(USUAL_CONTEXT));
        let usual = conversations(options.streams + SPARE_STATES, usual_context + options.streams * PAGE_TOKENS);
        let least_conversations = conversations(1, least_context);
        let reserved = usual.min(least_conversations + (room - least_experts - least_conversations) / 2);
        let cache = match asked_slots {
            Some(kept) => CacheSize { kept, lent: 0, bytes: least_experts },
            None => experts.fill(room - reserved),
        };
        let chunks = chunking.chunks_in(room - cache.bytes).min(u32::MAX as usize);
        // A default context leaves the spare states their room.
        let pages = |states| chunks.saturating_sub(chunking.chunks_for(states, 0)) * PAGE_TOKENS;
        let context = pages(1 + SPARE_STATES).max(least_context).min(longest);

        let limits = limits(step_tokens, available);
        let (slots, chunk_bytes) = (cache.kept + cache.lent, chunking.chunk_bytes);
        let cached = slots as u64 * experts.slot;
        let vram = MemoryPlan {
            budget,
            dense: dense_bytes,
            scratch: driver_bytes(info) + scratch_bytes + cache.bytes - cached,
            experts: cached,
            expert_slots: slots * model.layers.len(),
        };
        let host = MemoryPlan { budget: options.memory, scratch: host_scratch(step_tokens), ..MemoryPlan::default() };
        let ((behind, host), vram) = match info.is_integrated {
            true => {
                let scratch = vram.scratch + host.scratch + passing;
                ((Behind::Cache(passing), MemoryPlan { budget: options.memory, scratch, ..vram }), None)
            }
            false => (behind(model, options, &experts, cache, host)?, Some(vram)),
        };
        let state_budget = (chunks * chunk_bytes) as u64;
        let capacity = Capacity {
            step_tokens,
            output_rows,
            context,
            state_budget,
            spare_state_budget: state_budget,
            state_bytes: chunking.state_chunks * chunk_bytes,
            page_bytes: chunk_bytes,
        };
        let plan = Plan { backend: NAME, device: info.name.clone(), host, vram, capacity };
        Ok(Self { plan, geometry, limits, chunking, chunks, cache, behind, dense_bytes, scratch_bytes })
    }
}

fn too_full(info: &Info, available: u64, least: u64) -> Error {
    let [free, least] = [available, least].map(redlite_backend::Bytes);
    unavailable(format!("{} has {free} free, and this model needs {least} with these options", info.name))
}

/// Chooses what lies behind the device's cache, and adds it to the host's plan.
fn behind(
    model: &Model,
    options: &Options,
    experts: &ExpertSizes,
    cache: CacheSize,
    host: MemoryPlan,
) -> Result<(Behind, MemoryPlan)> {
    let (layout, resident) = (Layout::new(model), cache.kept == experts.count);
    let fixed = options.reserved + host.scratch;
    let least = fixed + if resident { 0 } else { layout.least_bytes() };
    if options.memory < least {
        return Err(Error::Budget { what: "memory", option: "--memory", given: options.memory, least });
    }
    let room = options.memory - fixed;
    Ok(if resident {
        (Behind::Nothing, host)
    } else if room >= experts.all() {
        (
            Behind::Mirror(room),
            MemoryPlan { experts: experts.all(), expert_slots: experts.count * model.layers.len(), ..host },
        )
    } else {
        (Behind::Cache(room), MemoryPlan { experts: room, expert_slots: layout.slots(room).iter().sum(), ..host })
    })
}

/// A block keeps a token's whole input in shared memory, which limits the width of a matrix.
fn check_widths(dense: &DenseWeights, geometry: Geometry) -> Result<()> {
    let fits = dense.layers.iter().all(|layer| {
        let dense = [&layer.inputs[..], &[layer.output], &layer.router, &[dense.head]];
        dense.iter().all(|matrices| geometry.narrow(&joined(matrices), 1, false).is_some())
            && geometry.narrow_up(&layer.up, layer.router[0].rows, 1, 1).is_some()
            && geometry.narrow_down(&layer.down, 1, 1).is_some()
    });
    let joins = dense.mtp.is_none_or(|mtp| geometry.narrow(&[mtp.join], 1, false).is_some());
    (fits && joins).then_some(()).ok_or_else(|| unavailable("this model's matrices are too wide for its kernels"))
}

#[cfg(test)]
mod tests {
    use redlite_synth::{Size, Spec};

    use super::*;

    fn model() -> (redlite_synth::TempModel, Model) {
        let file = Spec { size: Size { experts: 64, ..Size::TINY }, ..Spec::qwen3next() }.temp();
        let model = Model::open(file.path()).unwrap();
        (file, model)
    }

    fn gpu(free: u64) -> Info {
        Info {
            name: "a GPU".into(),
            capability: (8, 6),
            driver: String::new(),
            is_integrated: false,
            multiprocessors: 28,
            block_shared: 99 << 10,
            free,
        }
    }

    #[test]
    fn every_ceiling_is_kept_from_the_least_that_is_named() {
        let (_file, model) = model();
        let design =
            |vram| Design::new(&model, &Options { vram: Some(vram), ..Options::new(2, 1 << 30) }, &gpu(8 << 30));
        let Err(Error::Budget { option: "--vram", least, .. }) = design(1 << 20) else {
            panic!("a mebibyte is too little")
        };
        assert!(design(least - 1).is_err());
        let mut cached = 0;
        for vram in (least..least + (200 << 20)).step_by(3 << 20) {
            let Design { plan, chunking, chunks, cache, behind, dense_bytes, scratch_bytes, .. } =
                design(vram).unwrap();
            let experts = cache.bytes;
            cached += usize::from(behind != Behind::Nothing);
            assert!(driver_bytes(&gpu(0)) + dense_bytes + scratch_bytes + experts + chunking.bytes_for(chunks) <= vram);
            assert!(chunking.chunks_for(1, plan.capacity.context) <= chunks && plan.capacity.context >= LEAST_CONTEXT);
        }
        assert!(cached > 0 && cached < 60, "{cached} of the plans had a cache");
    }

    #[test]
    fn host_memory_decides_what_lies_behind_the_cache() {
        let (_file, model) = model();
        let design =
            |memory| Design::new(&model, &Options { cache: Some(1 << 20), ..Options::new(2, memory) }, &gpu(8 << 30));
        let Design { cache, behind, .. } = design(1 << 30).unwrap();
        assert!(matches!((cache, behind), (CacheSize { kept: 5, lent: 0, .. }, Behind::Mirror(_))));
        let Err(Error::Budget { option: "--memory", least, .. }) = design(1 << 20) else {
            panic!("a mebibyte is too little")
        };
        assert!(matches!(design(least).unwrap().behind, Behind::Cache(_)));
    }

    #[test]
    fn an_integrated_gpu_has_the_host_s_budget_whatever_the_page_cache_holds() {
        let (_file, model) = model();
        let soc = Info { is_integrated: true, ..gpu(1 << 20) };
        let design = |memory| Design::new(&model, &Options { reserved: 50 << 20, ..Options::new(2, memory) }, &soc);
        let Err(Error::Budget { option: "--memory", least, .. }) = design(1 << 20) else {
            panic!("a mebibyte is too little")
        };
        let mut slots = Vec::new();
        for memory in (least + (1 << 20)..least + (300 << 20)).step_by(7 << 20) {
            let Design { plan: Plan { host, vram, .. }, chunking, chunks, behind, .. } = design(memory).unwrap();
            assert!((50 << 20) + host.dense + host.scratch + host.experts + chunking.bytes_for(chunks) <= memory);
            assert!(
                vram.is_none() && matches!(behind, Behind::Cache(bytes) if 4 * bytes < model.routed_expert_bytes())
            );
            slots.push(host.expert_slots);
        }
        assert!(slots[0] < 4 * 64 && slots.last() == Some(&(4 * 64)), "{slots:?}");
    }

    #[test]
    fn a_full_gpu_is_named_with_what_it_lacks() {
        let (_file, model) = model();
        let error = Design::new(&model, &Options::new(2, 1 << 30), &gpu(1 << 20)).unwrap_err().to_string();
        assert!(error.contains("a GPU has 252 MiB free, and this model needs"), "{error}");
    }
}
