//! What a backend tells the planner.

use redlite_model::Tower;

use crate::{Error, MOST_STEP_TOKENS, Result};

/// What things cost on one device, for one model and one set of options. All sizes are in bytes.
pub trait Costs {
    /// The backend's own description of an expert cache.
    type Cache;

    /// The costs that no choice of the planner changes.
    fn fixed(&self) -> Fixed;

    /// The working space for steps of a size, or why the device cannot run them. It grows with the size.
    fn scratch(&self, step: StepSize) -> Result<ScratchCost>;

    /// The working space while a picture of so many tokens is read, with the tower's weights and whatever it cannot
    /// borrow of the space for steps. `None` if the device cannot read one.
    fn picture(&self, _tower: &Tower, _tokens: usize, _step: StepSize) -> Option<ScratchCost> {
        None
    }

    /// The largest expert cache within `room`, or else the least that there is. A dense model's is empty and resident.
    fn cache_within(&self, room: u64) -> CacheCost<Self::Cache>;

    /// The cache for [`Options::cache`](crate::Options::cache). It is not asked of a dense model.
    fn cache_of(&self, given: u64) -> Result<CacheCost<Self::Cache>> {
        let cache = self.cache_within(given);
        if cache.bytes > given {
            return Err(Error::Budget { what: "expert cache", option: "--cache-mib", given, least: cache.bytes });
        }
        Ok(cache)
    }

    /// The memory that a [budget](crate::Capacity::state_budget) for states and pages takes, with the device's rounding.
    fn memory_for_states(&self, budget: u64) -> u64 {
        budget
    }

    /// The largest such budget that some memory allows.
    fn states_within(&self, memory: u64) -> u64 {
        memory
    }
}

/// The costs that no choice of the planner changes.
#[derive(Clone, Debug)]
pub struct Fixed {
    /// `cpu`, `cuda` or `wgpu`.
    pub backend: &'static str,
    /// The device and kernels in a few words.
    pub device: String,
    /// Absent if the host computes.
    pub gpu: Option<GpuMemory>,
    /// Weights that always stay.
    pub dense: u64,
    /// One state of the [`StateLayout`](crate::StateLayout), as the device holds it.
    pub state_bytes: usize,
    /// One page, likewise.
    pub page_bytes: usize,
    /// Beyond this a step gains nothing, though more streams than it has rows still get a row each.
    pub largest_step: StepSize,
    /// If the expert cache gives way to conversations and to long steps as they come: the scratch of a step of one
    /// token. Otherwise all three are set aside at the start.
    pub resting_scratch: Option<u64>,
}

/// The memory that a GPU computes in.
#[derive(Clone, Copy, Debug)]
pub struct GpuMemory {
    /// The most that the process can have, the driver's part included.
    pub free: u64,
    /// Left free unless [`Options::vram`](crate::Options::vram) is given, for the display and other programs.
    pub margin: u64,
    /// What the driver takes for itself.
    pub driver: u64,
    /// Absent if this memory is the host's.
    pub link: Option<Link>,
}

/// How a card gets experts from the host.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The host memory that all experts take where the card can fetch them; absent if it cannot be given so much.
    pub pinned: Option<u64>,
    /// Whether misses can come from the file only by way of a cache on the host.
    pub needs_host_cache: bool,
}

/// The most that a step may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepSize {
    /// Over all its spans.
    pub tokens: usize,
    /// Rows of logits.
    pub output_rows: usize,
}

impl StepSize {
    /// The most that any backend gains by.
    pub const LARGEST: Self = Self { tokens: MOST_STEP_TOKENS, output_rows: 64 };
}

/// The working space for steps of some size.
#[derive(Clone, Copy, Debug)]
pub struct ScratchCost {
    /// On the device that computes.
    pub device: u64,
    /// All that a GPU's backend takes on the host but experts, the driver's part included.
    pub host: u64,
}

/// One size that an expert cache can take.
#[derive(Clone, Debug)]
pub struct CacheCost<Cache> {
    /// All that it takes.
    pub bytes: u64,
    /// The part of that which is in no slot.
    pub overhead: u64,
    /// How many experts it holds.
    pub slots: usize,
    /// Whether it never misses, so that nothing need lie behind it.
    pub is_resident: bool,
    /// What the backend needs to make it.
    pub cache: Cache,
}
