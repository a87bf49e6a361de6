//! What things cost on the CPU, where the expert cache gives way to conversations and to the scratch of a long prompt.

use redlite_backend::planner::{CacheCost, Costs, Fixed, ScratchCost, StepSize, divide};
use redlite_backend::{Options, Plan, Result, StateLayout};
use redlite_experts::{ReadMode, SlotLayout};
use redlite_model::{Model, Tower};

use crate::pages::PageLayout;
use crate::scratch::Sizes;
use crate::simd::Isa;
use crate::weights::Resident;

/// The page cache is worth using only if the budget could hold the file beside our copy of it.
pub(crate) fn read_mode(model: &Model, plan: &Plan) -> ReadMode {
    let file_bytes: u64 = model.file.shards().iter().map(|shard| shard.len).sum();
    if plan.host.dense + plan.host.experts + file_bytes <= plan.host.budget {
        ReadMode::Cached
    } else {
        ReadMode::Uncached
    }
}

/// Whether to keep dense grid matrices packed. It trades memory and its bandwidth for arithmetic, which pays only
/// where look-ups are slow, few threads share the bandwidth, and the expert cache hardly feels the loss.
pub(crate) fn worth_packing(model: &Model, options: &Options, isa: Isa) -> bool {
    const MOST_THREADS: usize = 4;
    const MOST_SHARE: u64 = 12;
    let (stored, packed) = (Resident::planned_bytes(model, false), Resident::planned_bytes(model, true));
    let affordable = |plan: Plan| (packed - stored) * MOST_SHARE <= options.memory - plan.host.dense;
    !isa.looks_up_in_registers()
        && options.threads <= MOST_THREADS
        && plan(model, options, isa, packed).is_ok_and(affordable)
}

/// Plans around `dense` bytes of resident weights.
pub(crate) fn plan(model: &Model, options: &Options, isa: Isa, dense: u64) -> Result<Plan> {
    Ok(divide(model, options, &CpuCosts { model, options, isa, dense, experts: SlotLayout::new(model) })?.plan)
}

struct CpuCosts<'a> {
    model: &'a Model,
    options: &'a Options,
    isa: Isa,
    dense: u64,
    experts: SlotLayout,
}

impl Costs for CpuCosts<'_> {
    type Cache = ();

    fn fixed(&self) -> Fixed {
        let states = StateLayout::new(self.model, self.options.kv_type());
        Fixed {
            backend: "cpu",
            device: format!("{} threads, {}", self.options.threads, self.isa.name()),
            gpu: None,
            dense: self.dense,
            state_bytes: states.state_bytes(),
            page_bytes: PageLayout::new(self.model, &states, self.isa).bytes(),
            largest_step: StepSize::LARGEST,
            resting_scratch: Some(Sizes::new(self.model, 1, 1).bytes()),
        }
    }

    fn scratch(&self, step: StepSize) -> Result<ScratchCost> {
        Ok(ScratchCost { device: Sizes::new(self.model, step.tokens, step.output_rows).bytes(), host: 0 })
    }

    fn picture(&self, tower: &Tower, tokens: usize, _: StepSize) -> Option<ScratchCost> {
        let picture = crate::tower::Sizes::new(tower, tokens, self.isa, self.options.exact);
        Some(ScratchCost { device: picture.bytes() + Sizes::new(self.model, 1, 1).bytes(), host: 0 })
    }

    fn cache_within(&self, room: u64) -> CacheCost<()> {
        let bytes = room.min(self.experts.all_bytes()).max(self.experts.least_bytes());
        let slots = self.experts.slots(bytes).iter().sum();
        CacheCost { bytes, overhead: 0, slots, is_resident: slots == self.model.routed_experts(), cache: () }
    }
}
