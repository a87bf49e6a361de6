//! What things cost on an NVIDIA GPU. An integrated one has one budget with the host, and holds no expert twice.

use redlite_backend::planner::{
    Backing, CacheCost, Costs, Division, Fixed, GpuMemory, Link, ScratchCost, StepSize, divide,
};
use redlite_backend::{Options, Plan, Result, StateLayout, TableReader};
use redlite_experts::SlotLayout;
use redlite_model::{Model, Tower};

use crate::chunking::Chunking;
use crate::driver::{GRANULE, Info};
use crate::experts::{CacheSize, ExpertSizes};
use crate::geometry::Geometry;
use crate::host::{RUN, Supply};
use crate::image::LOADING_BYTES;
use crate::scratch::{Limits, Scratch, log_words, offer_words};
use crate::tower::Room;
use crate::weights::{DenseWeights, OpWeights, Placer};
use crate::{NAME, batch, sampler, unavailable};

/// Left free by default, for the display and other programs.
const MARGIN: u64 = 256 << 20;
/// Host memory that the driver takes for itself.
const DRIVER_HOST_BYTES: u64 = 384 << 20;

/// The scratch of longer steps is lent to the expert cache between them.
const SHORT_STEP_TOKENS: usize = 256;

/// Device memory that the driver takes for a process: its context, the kernels and graphs, and a stack for every
/// thread that the GPU can hold.
pub fn driver_bytes(info: &Info) -> u64 {
    (160 << 20) + info.multiprocessors as u64 * (13 << 18)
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
    pub backing: Backing,
    pub dense_bytes: u64,
    /// The scratch that has memory of its own, and the most tokens that it serves.
    pub scratch_bytes: u64,
    pub scratch_tokens: usize,
    /// Absent if the cache's size was asked for.
    pub borrowed: Option<Borrowed>,
}

/// Memory that a card's expert cache uses while its owners do not. It follows the cache's own, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Borrowed {
    /// What longer steps need of their own, less what the shorter ones' scratch has taken from the cache's room.
    pub scratch: u64,
    pub conversations: u64,
}

impl Borrowed {
    pub fn bytes(self) -> u64 {
        self.scratch + self.conversations
    }
}

impl Design {
    pub fn new(model: &Model, options: &Options, info: &Info) -> Result<Self> {
        redlite_backend::require_gpu_kernels(crate::NAME, model)?;
        let geometry = Geometry::new(info, options.exact);
        let mut placer = Placer::new(0, options.exact);
        let dense = placer.model(model);
        check_widths(&dense, geometry)?;
        check_groups(&dense)?;
        let dense_bytes = (placer.image.bytes() as u64).next_multiple_of(GRANULE);
        let chunking = Chunking::new(model, StateLayout::new(model, options.kv_type()));
        let experts = ExpertSizes::new(model);
        let costs = CudaCosts { model, options, info, geometry, dense, dense_bytes, chunking, experts };

        let Division { plan, step, cache, backing } = divide(model, options, &costs)?;
        let backing = Some(costs.passing_bytes()).filter(|&bytes| bytes > 0).map_or(backing, Backing::Cache);
        let tower = model.tower.as_ref().filter(|_| plan.capacity.picture_tokens > 0);
        let picture_bytes = tower.map_or(0, |tower| Room::bytes(tower, plan.capacity.picture_tokens, options.exact));
        let limits = Limits { picture_bytes, ..costs.limits(step) };
        let mut scratch_bytes = costs.scratch_bytes(limits);
        let chunks = plan.capacity.state_budget as usize / costs.chunking.chunk_bytes;
        let (mut borrowed, mut scratch_tokens) = (options.cache.is_none().then(Borrowed::default), limits.tokens);
        if let Some(borrowed) = borrowed.as_mut().filter(|_| !info.is_integrated && cache.kept < experts.count) {
            borrowed.conversations = costs.chunking.bytes_for(chunks);
            let [lasting, short] = Scratch::bytes(model, &costs.dense, limits, SHORT_STEP_TOKENS);
            let own = (lasting + short).next_multiple_of(GRANULE);
            // A long step still needs its overflow area.
            if own < scratch_bytes && cache.bytes >= experts.bytes(0) + short + 2 * GRANULE {
                (borrowed.scratch, scratch_bytes, scratch_tokens) = (scratch_bytes - own, own, SHORT_STEP_TOKENS);
            }
        }
        let CudaCosts { chunking, .. } = costs;
        Ok(Self {
            plan,
            geometry,
            limits,
            chunking,
            chunks,
            cache,
            backing,
            dense_bytes,
            scratch_bytes,
            scratch_tokens,
            borrowed,
        })
    }
}

struct CudaCosts<'a> {
    model: &'a Model,
    options: &'a Options,
    info: &'a Info,
    geometry: Geometry,
    dense: DenseWeights,
    dense_bytes: u64,
    chunking: Chunking,
    experts: ExpertSizes,
}

impl CudaCosts<'_> {
    fn memory(&self) -> GpuMemory {
        let driver = driver_bytes(self.info);
        if self.info.is_integrated {
            // What its driver calls free leaves out the page cache.
            return GpuMemory { free: u64::MAX, margin: 0, driver, link: None };
        }
        let link = Link { pinned: Some(self.experts.all()), needs_host_cache: true };
        GpuMemory { free: self.info.free + driver, margin: MARGIN, driver, link: Some(link) }
    }

    /// The host's cache beside an integrated GPU, through which its misses only pass.
    fn passing_bytes(&self) -> u64 {
        let runs = (2 * RUN as u64 * self.experts.largest).min(self.experts.all() / 8);
        if self.info.is_integrated { runs.max(SlotLayout::new(self.model).least_bytes()) } else { 0 }
    }

    fn limits(&self, StepSize { tokens, output_rows }: StepSize) -> Limits {
        let (model, chunking, tokens) = (self.model, &self.chunking, tokens.next_power_of_two());
        let span_chunks = chunking.chunks_for(1, self.options.longest_context(model));
        let snapshot_chunks = chunking.chunks_in(self.memory().free).min(tokens * chunking.state_chunks);
        let step = batch::most_bytes(model, tokens, output_rows, span_chunks, snapshot_chunks);
        let message_bytes = step.max(sampler::most_bytes(model.shape.vocab));
        let context = self.options.longest_context(model);
        Limits {
            tokens,
            output_rows,
            context,
            activation_bytes: self.geometry.activation_bytes(),
            arranges: self.geometry.has_warpgroups,
            message_bytes,
            picture_bytes: 0,
        }
    }

    fn scratch_bytes(&self, limits: Limits) -> u64 {
        Scratch::bytes(self.model, &self.dense, limits, limits.tokens).iter().sum::<u64>().next_multiple_of(GRANULE)
    }

    fn cost_of(&self, cache: CacheSize) -> CacheCost<CacheSize> {
        let slots = cache.kept + cache.lent;
        CacheCost {
            bytes: cache.bytes,
            overhead: cache.bytes - slots as u64 * self.experts.slot,
            slots: slots * self.model.moes().count(),
            is_resident: cache.kept == self.experts.count,
            cache,
        }
    }
}

impl Costs for CudaCosts<'_> {
    type Cache = CacheSize;

    fn fixed(&self) -> Fixed {
        Fixed {
            backend: NAME,
            device: self.info.name.clone(),
            gpu: Some(self.memory()),
            dense: self.dense_bytes,
            state_bytes: self.chunking.state_chunks * self.chunking.chunk_bytes,
            page_bytes: self.chunking.chunk_bytes,
            largest_step: StepSize::LARGEST,
            resting_scratch: None,
        }
    }

    fn scratch(&self, step: StepSize) -> Result<ScratchCost> {
        let limits = self.limits(step);
        let words = self.model.shape.vocab + log_words(self.model) + offer_words(self.model);
        let pinned = limits.message_bytes + sampler::reply_bytes(step.output_rows) + 4 * words;
        // The host's cache is empty while the weights are loaded.
        let staging = LOADING_BYTES.max(Supply::scratch_bytes(self.model, self.options.exact));
        let host = DRIVER_HOST_BYTES
            + staging
            + pinned as u64
            + self.passing_bytes()
            + TableReader::bytes(self.model, step.tokens);
        Ok(ScratchCost { device: self.scratch_bytes(limits), host })
    }

    fn picture(&self, tower: &Tower, tokens: usize, step: StepSize) -> Option<ScratchCost> {
        let limits = Limits { picture_bytes: Room::bytes(tower, tokens, self.options.exact), ..self.limits(step) };
        Some(ScratchCost { device: self.scratch_bytes(limits), host: self.scratch(step).ok()?.host + LOADING_BYTES })
    }

    fn cache_within(&self, room: u64) -> CacheCost<CacheSize> {
        self.cost_of(self.experts.within(room))
    }

    /// Any size will do, since the overflow area comes on top of it.
    fn cache_of(&self, given: u64) -> Result<CacheCost<CacheSize>> {
        let kept = self.experts.slots_in(given);
        Ok(self.cost_of(CacheSize { kept, lent: 0, bytes: self.experts.bytes(kept) }))
    }

    fn memory_for_states(&self, budget: u64) -> u64 {
        self.chunking.bytes_for(budget as usize / self.chunking.chunk_bytes)
    }

    fn states_within(&self, memory: u64) -> u64 {
        (self.chunking.chunks_in(memory).min(u32::MAX as usize) * self.chunking.chunk_bytes) as u64
    }
}

/// A block keeps a token's whole input in shared memory, which limits the width of an expert's matrix.
fn check_widths(dense: &DenseWeights, geometry: Geometry) -> Result<()> {
    let fits = dense.blocks.iter().all(|block| match &block.op {
        OpWeights::Moe(moe) => {
            geometry.gemv_up(&moe.up, moe.experts(), 1, 1).and(geometry.gemv_down(&moe.down, 1, 1)).is_some()
        }
        _ => true,
    });
    fits.then_some(()).ok_or_else(|| unavailable("this model's experts are too wide for its kernels"))
}

/// In a page of bytes, the scales of larger groups' keys could leave what follows them unaligned.
fn check_groups(dense: &DenseWeights) -> Result<()> {
    const MOST: usize = 8;
    let fits = dense.blocks.iter().all(|block| match &block.op {
        OpWeights::Attention(attention) => attention.indexer.is_none_or(|indexer| indexer.shape.group <= MOST),
        _ => true,
    });
    fits.then_some(())
        .ok_or_else(|| unavailable(format!("its kernels take an indexer's groups of up to {MOST} tokens")))
}

#[cfg(test)]
mod tests {
    use redlite_backend::{Error, LEAST_CONTEXT};
    use redlite_synth::{Size, Spec};

    use super::*;

    fn model() -> (redlite_synth::TempModel, Model) {
        let file = Spec { size: Size { experts: 64, ..Size::TINY }, ..Spec::qwen3next() }.temp();
        let model = Model::open(file.path()).unwrap();
        (file, model)
    }

    fn gpu(free: u64) -> Info {
        Info { name: "a GPU".into(), multiprocessors: 28, block_shared: 99 << 10, free, ..Info::default() }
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
            let Design { plan, chunking, chunks, cache, backing, dense_bytes, scratch_bytes, borrowed, .. } =
                design(vram).unwrap();
            let experts = cache.bytes + borrowed.unwrap().scratch;
            cached += usize::from(backing != Backing::File);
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
        let Design { cache, backing, .. } = design(1 << 30).unwrap();
        assert!(matches!((cache, backing), (CacheSize { kept: 5, lent: 0, .. }, Backing::Pinned(_))));
        let Err(Error::Budget { option: "--memory", least, .. }) = design(1 << 20) else {
            panic!("a mebibyte is too little")
        };
        assert!(matches!(design(least).unwrap().backing, Backing::Cache(_)));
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
        for memory in (least..least + (300 << 20)).step_by(7 << 20) {
            let Design { plan: Plan { host, vram, .. }, chunking, chunks, backing, .. } = design(memory).unwrap();
            assert!((50 << 20) + host.dense + host.scratch + host.experts + chunking.bytes_for(chunks) <= memory);
            assert!(
                vram.is_none() && matches!(backing, Backing::Cache(bytes) if 4 * bytes < model.routed_expert_bytes())
            );
            slots.push(host.expert_slots);
        }
        assert!(slots[0] < 4 * 64 && slots.last() == Some(&(4 * 64)), "{slots:?}");
    }

    #[test]
    fn a_dense_model_has_no_cache_whatever_is_asked_for() {
        let model = Model::open(Spec::qwen3().temp().path()).unwrap();
        for (is_integrated, cache) in [(false, None), (false, Some(1 << 30)), (true, None)] {
            let (options, info) =
                (Options { cache, ..Options::new(2, 2 << 30) }, Info { is_integrated, ..gpu(8 << 30) });
            let Design { plan, cache, backing, .. } = Design::new(&model, &options, &info).unwrap();
            assert_eq!((cache, backing), (CacheSize { kept: 0, lent: 0, bytes: 0 }, Backing::File));
            assert_eq!((plan.capacity.state_bytes, plan.capacity.context), (0, model.shape.context));
        }
    }

    #[test]
    fn a_full_gpu_is_named_with_what_it_lacks() {
        let (_file, model) = model();
        let error = Design::new(&model, &Options::new(2, 1 << 30), &gpu(1 << 20)).unwrap_err().to_string();
        assert!(error.contains("a GPU has 252 MiB free, and this model needs"), "{error}");
    }
}
