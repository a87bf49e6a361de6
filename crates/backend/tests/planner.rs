//! The planner, on devices that are made up.

use std::collections::BTreeSet;

use redlite_backend::planner::{
    Backing, CacheCost, Costs, Division, Fixed, GpuMemory, Link, ScratchCost, StepSize, divide,
};
use redlite_backend::{Error, LEAST_CONTEXT, Options, PAGE_TOKENS, Result};
use redlite_experts::SlotLayout;
use redlite_model::{Model, Tower};
use redlite_synth::{Random, Size, Spec, TowerSpec};

const MIB: u64 = 1 << 20;

#[derive(Clone, Debug)]
struct MadeUp {
    fixed: Fixed,
    /// Of the scratch, for each token and each row.
    token_bytes: u64,
    row_bytes: u64,
    /// The longest step that fits in a buffer.
    most_tokens: usize,
    host_bytes: u64,
    experts: usize,
    slot_bytes: u64,
    overhead: u64,
    /// States and pages are allocated in multiples of this.
    granule: u64,
}

impl Costs for MadeUp {
    type Cache = u64;

    fn fixed(&self) -> Fixed {
        self.fixed.clone()
    }

    fn scratch(&self, StepSize { tokens, output_rows }: StepSize) -> Result<ScratchCost> {
        if tokens > self.most_tokens {
            return Err(Error::Unavailable { backend: "made up", reason: "too long a step".into() });
        }
        let rows = output_rows as u64 * self.row_bytes;
        let host = if self.fixed.gpu.is_some() { self.host_bytes + rows } else { 0 };
        Ok(ScratchCost { device: tokens as u64 * self.token_bytes + rows, host })
    }

    fn picture(&self, _: &Tower, tokens: usize, step: StepSize) -> Option<ScratchCost> {
        let host = self.scratch(step).ok()?.host + if self.fixed.gpu.is_some() { self.host_bytes / 4 } else { 0 };
        Some(ScratchCost { device: 3 * tokens as u64 * self.token_bytes, host })
    }

    fn cache_within(&self, room: u64) -> CacheCost<u64> {
        let slots = ((room.saturating_sub(self.overhead) / self.slot_bytes) as usize).max(2).min(self.experts);
        let bytes = self.overhead + slots as u64 * self.slot_bytes;
        CacheCost { bytes, overhead: self.overhead, slots, is_resident: slots == self.experts, cache: bytes }
    }

    fn memory_for_states(&self, budget: u64) -> u64 {
        budget.next_multiple_of(self.granule)
    }

    fn states_within(&self, memory: u64) -> u64 {
        memory / self.granule * self.granule
    }
}

/// A mixture of experts and a dense model, with a long context. No plan reads their files.
fn models() -> [Model; 2] {
    [Spec::qwen3next(), Spec::qwen3()].map(|spec| {
        let mut model = Model::open(Spec { size: Size::TINY, ..spec }.temp().path()).unwrap();
        model.shape.context = 200_000;
        model
    })
}

/// A number below `2^bits`, as often small as large.
fn size(random: &mut Random, bits: usize) -> u64 {
    random.bits() % (2 << random.below(bits))
}

fn maybe(random: &mut Random, bits: usize) -> Option<u64> {
    (random.below(3) == 0).then(|| size(random, bits))
}

fn made_up(random: &mut Random, model: &Model) -> MadeUp {
    let (experts, token_bytes) = (model.routed_experts(), size(random, 18));
    let pinned = (random.below(4) > 0).then_some(model.routed_expert_bytes());
    let link = (random.below(2) == 0).then_some(Link { pinned, needs_host_cache: random.below(2) == 0 });
    let gpu =
        GpuMemory { free: 1 << (28 + random.below(10)), margin: size(random, 28), driver: size(random, 28), link };
    let gpu = (random.below(3) > 0).then_some(gpu);
    let fixed = Fixed {
        backend: "made up",
        device: "a GPU".into(),
        gpu,
        dense: size(random, 31),
        state_bytes: size(random, 27) as usize,
        page_bytes: size(random, 22) as usize,
        largest_step: StepSize { tokens: 512 << random.below(4), output_rows: 16 << random.below(3) },
        resting_scratch: gpu.is_none().then_some(token_bytes),
    };
    MadeUp {
        fixed,
        token_bytes,
        row_bytes: size(random, 20),
        most_tokens: 256 << random.below(6),
        host_bytes: size(random, 29),
        experts,
        slot_bytes: 1 + size(random, 28),
        overhead: if experts > 0 { size(random, 26) } else { 0 },
        granule: 1 + size(random, 22),
    }
}

fn with(options: &Options, option: &str, bytes: u64) -> Options {
    match option {
        "--memory" => Options { memory: bytes, ..options.clone() },
        "--vram" => Options { vram: Some(bytes), ..options.clone() },
        "--cache-mib" => Options { cache: Some(bytes), ..options.clone() },
        _ => panic!("{option} is not an option"),
    }
}

/// Gives each option that an error names the least that it names. `None` if the GPU itself is too small.
fn divide_as_told(model: &Model, options: &mut Options, costs: &MadeUp) -> Option<Division<u64>> {
    let mut raised = Vec::new();
    loop {
        match divide(model, options, costs) {
            Ok(division) => return Some(division),
            Err(Error::Budget { option, given, least, .. }) => {
                assert!(given < least && !raised.contains(&option), "{option}: {options:?} on {costs:?}");
                let nearly = divide(model, &with(options, option, least - 1), costs);
                assert!(matches!(nearly, Err(Error::Budget { least: again, .. }) if again == least), "{nearly:?}");
                *options = with(options, option, least);
                raised.push(option);
            }
            Err(error) => {
                assert!(error.to_string().contains("a GPU has"), "{error}");
                assert!(divide(model, &Options { memory: u64::MAX, ..options.clone() }, costs).is_err());
                return None;
            }
        }
    }
}

fn check(model: &Model, options: &Options, costs: &MadeUp, division: &Division<u64>) {
    let (Division { plan, step, cache, backing }, fixed) = (division, &costs.fixed);
    let (capacity, scratch, case) = (plan.capacity, costs.scratch(*step).unwrap(), format!("{options:?} {division:?}"));
    let tower = model.tower.as_ref().filter(|_| capacity.picture_tokens > 0);
    let picture = tower.map_or(scratch, |tower| costs.picture(tower, capacity.picture_tokens, *step).unwrap());
    let scratch = ScratchCost { device: scratch.device.max(picture.device), host: picture.host };
    assert!(step.tokens >= step.output_rows && step.output_rows >= options.streams, "{case}");

    let conversation = fixed.state_bytes + capacity.context.div_ceil(PAGE_TOKENS) * fixed.page_bytes;
    assert!(conversation as u64 <= capacity.state_budget, "{case}");
    assert!(capacity.spare_state_budget <= capacity.state_budget, "{case}");
    let wanted = options.context.map_or(LEAST_CONTEXT..=model.shape.context, |tokens| {
        tokens.min(model.shape.context)..=tokens.min(model.shape.context)
    });
    assert!(wanted.contains(&capacity.context), "{case}");

    // The most that is held at once, by the costs and not by the plan's own account.
    let states = costs.memory_for_states(capacity.state_budget);
    let varying = match fixed.resting_scratch {
        Some(resting) if options.cache.is_none() => {
            (cache + resting).max(costs.cache_within(0).bytes + scratch.device + states)
        }
        _ => cache + scratch.device + states,
    };
    let on_device = fixed.gpu.map_or(0, |gpu| gpu.driver) + fixed.dense + varying;
    if let Some(gpu) = fixed.gpu {
        assert!(on_device <= gpu.free.min(options.vram.unwrap_or_else(|| gpu.free - gpu.margin)), "{case}");
    }
    let link = fixed.gpu.and_then(|gpu| gpu.link);
    let on_host = match *backing {
        Backing::File if link.is_none() => on_device,
        Backing::File => {
            assert!(!link.unwrap().needs_host_cache || plan.vram.unwrap().expert_slots == costs.experts, "{case}");
            0
        }
        Backing::Cache(bytes) | Backing::Pinned(bytes) if bytes < SlotLayout::new(model).least_bytes() => {
            panic!("{case}")
        }
        Backing::Cache(bytes) => bytes,
        Backing::Pinned(bytes) => bytes.max(link.unwrap().pinned.unwrap()),
    };
    assert!(options.reserved + scratch.host + on_host <= options.memory, "{case}");
    assert_eq!(plan.vram.is_some(), link.is_some());
    assert!([plan.host].iter().chain(&plan.vram).all(|part| part.dense + part.scratch + part.experts <= part.budget));
}

#[test]
fn the_least_that_is_named_is_exact_and_every_plan_keeps_to_its_ceilings() {
    let (models, mut random) = (models(), Random::new(1));
    let (mut at_least, mut cached, mut pinned) = (0, 0, 0);
    let seeing = Model::open(Spec { size: Size::MICRO, ..Spec::qwen35() }.temp().path()).unwrap();
    let tower = seeing.with_tower(TowerSpec::tiny(Size::MICRO.hidden).draft().temp().path()).unwrap().tower;
    let (seeing, mut pictures) = (models.clone().map(|model| Model { tower: tower.clone(), ..model }), BTreeSet::new());
    for case in 0..20_000 {
        let model = &models[usize::from(case % 4 == 0)];
        let costs = made_up(&mut random, model);
        let first = Options {
            reserved: size(&mut random, 27),
            vram: maybe(&mut random, 36),
            cache: maybe(&mut random, 34),
            context: maybe(&mut random, 19).map(|tokens| 1 + tokens as usize),
            streams: 1 + size(&mut random, 7) as usize,
            ..Options::new(1, random.bits() % (1 << (26 + random.below(11))))
        };
        let mut options = first.clone();
        let Some(division) = divide_as_told(model, &mut options, &costs) else { continue };
        check(model, &options, &costs, &division);
        // A tower never keeps a model from running.
        let seeing = &seeing[usize::from(case % 4 == 0)];
        let with_pictures = divide(seeing, &options, &costs).unwrap();
        check(seeing, &options, &costs, &with_pictures);
        pictures.insert(with_pictures.plan.capacity.picture_tokens);
        at_least += usize::from(options != first);
        cached += usize::from(matches!(division.backing, Backing::Cache(_)));
        pinned += usize::from(matches!(division.backing, Backing::Pinned(_)));
    }
    assert_eq!(pictures, [0, 64, 128, 256, 512, 1024, 2048, 4096].into());
    assert!((2000..16_000).contains(&at_least) && cached > 100 && pinned > 100, "{at_least}, {cached}, {pinned}");
}

#[test]
fn a_dense_model_gets_its_context_before_a_long_step_and_ignores_the_cache() {
    let [_, model] = models();
    let mut costs = MadeUp { token_bytes: MIB / 4, row_bytes: 0, granule: 1, ..made_up(&mut Random::new(1), &model) };
    costs.most_tokens = usize::MAX;
    costs.fixed = Fixed {
        gpu: None,
        dense: 0,
        state_bytes: 0,
        page_bytes: 16 << 20,
        largest_step: StepSize { tokens: 4096, output_rows: 64 },
        resting_scratch: None,
        ..costs.fixed
    };
    let planned = |mib| {
        let plan = divide(&model, &Options { cache: Some(0), ..Options::new(1, mib * MIB) }, &costs).unwrap().plan;
        (plan.capacity.step_tokens, plan.capacity.context)
    };
    assert_eq!([4096, 16384].map(planned), [(512, 4 * (4096 - 128)), (4096, 4 * (16384 - 1024))]);
}
