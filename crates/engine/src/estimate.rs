//! Predicts a plan's speed by running a few of the model's layers, with their share of its expert cache.
//!
//! That measures the real kernels, disk and routing, in a small part of the time and memory.

use std::ops::Range;
use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use redlite_backend::{Backend, Input, Inspect, PAGE_TOKENS, PageId, Plan, Progress, Span, StateId, Step};
use redlite_model::{Block, Model};

use crate::{Error, Resources, Result};

/// Loads a backend for so many streams.
pub(crate) type Load = fn(&Model, &Resources, usize, Progress) -> Result<Box<dyn Inspect>>;

/// Hybrid models repeat their kinds of mixer every four layers.
const SAMPLED_LAYERS: usize = 4;
/// As in `redlite bench`.
pub(crate) const PROMPT: usize = 512;
const ANSWER: usize = 128;
/// A GPU reads a long prompt several times as fast as a short one, and soon enough to be timed.
const LONG_PROMPT: usize = 4096;
/// Its first prompts of a size may compile kernels or pin memory, so the fastest of several counts.
const GPU_PROMPTS: usize = 4;
/// Time for the expert cache to settle, and then for each timing.
const SETTLING: Duration = Duration::from_millis(1200);
const TIMING: Duration = Duration::from_millis(1200);
const STEPS_IN_MEAN: usize = 8;

/// Tokens a second, on random ids in one short conversation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speed {
    /// Of a prompt of 512 tokens.
    pub prefill: f64,
    /// Of one of 4,096 tokens, if a GPU was timed.
    pub long_prefill: Option<f64>,
    /// Of an answer.
    pub decode: f64,
}

pub(crate) fn measure(model: &Model, resources: &Resources, plan: &Plan, load_backend: Load) -> Result<Speed> {
    let sample = sample_of(model, is_on_gpu(plan) && streams(model, plan));
    let mut probe = Probe::new(&sample, load_share(model, &sample, resources, plan, load_backend)?)?;
    while probe.backend.warm()? {}
    let (layers, no_layers) = (sample.trunk(), 0..0);
    let scale = model.layers() as f64 / sample.layers() as f64;

    let most = plan.capacity.step_tokens.min(probe.backend.plan().capacity.step_tokens).min(probe.context);
    let (prompt, long_prompt) = (PROMPT.min(most), is_on_gpu(plan).then_some(LONG_PROMPT.min(most)));
    // The first one fills the caches.
    long_prompt.into_iter().try_for_each(|tokens| probe.step(&layers, tokens, 0).map(drop))?;
    probe.typical_step(&layers, 0, SETTLING)?;
    let runs = if is_on_gpu(plan) { GPU_PROMPTS } else { 1 };
    let mut fastest =
        |tokens| (0..runs).try_fold(f64::MAX, |best, _| probe.step(&layers, tokens, 0).map(|t| best.min(t)));
    let (prefill, long_prefill) = (fastest(prompt)?, long_prompt.map(fastest).transpose()?);
    // One that has taken in thousands of tokens routes more steadily than a short conversation does.
    probe.backend.free_state(probe.state);
    probe.state = probe.backend.new_state()?;
    let whole = probe.typical_step(&layers, 1, TIMING)?;
    let head = probe.typical_step(&no_layers, 1, TIMING / 4)?.min(whole);
    let rate = |tokens: usize, time: f64| tokens as f64 / (head + time * scale);
    Ok(Speed {
        prefill: rate(prompt, prefill),
        long_prefill: long_prompt.zip(long_prefill).map(|(tokens, time)| rate(tokens, time)),
        decode: rate(1, whole - head),
    })
}

fn is_on_gpu(plan: &Plan) -> bool {
    plan.backend != "cpu"
}

fn streams(model: &Model, plan: &Plan) -> bool {
    plan.vram.unwrap_or(plan.host).expert_slots < model.routed_experts()
}

/// Layers from all through the model, whose types may differ; an odd stride meets each place in the pattern of mixers.
///
/// Where `misses` matter more than types it is the first layers, since a layer routes as it should only after those
/// before it. A deep model then gives twice as many, as nothing hides the first one's misses.
fn sample_of(model: &Model, misses: bool) -> Model {
    let layers = model.layers();
    let stride = if layers >= 3 * SAMPLED_LAYERS && !misses { (layers / SAMPLED_LAYERS) | 1 } else { 1 };
    let count = if layers >= 8 * SAMPLED_LAYERS && misses { 2 * SAMPLED_LAYERS } else { SAMPLED_LAYERS };
    let blocks = (0..layers).step_by(stride).zip(0..count).flat_map(|(taken, layer)| {
        model.blocks[model.blocks_of(taken)].iter().map(move |block| Block { layer, ..block.clone() })
    });
    Model { blocks: blocks.collect(), mtp: None, ..model.clone() }
}

fn load_share(
    model: &Model,
    sample: &Model,
    resources: &Resources,
    plan: &Plan,
    load_backend: Load,
) -> Result<Box<dyn Backend>> {
    let memory = plan.vram.unwrap_or(plan.host);
    let state = if resources.cache.is_some() { 0 } else { plan.capacity.state_bytes as u64 };
    let share = sample.routed_expert_bytes() as f64 / model.routed_expert_bytes().max(1) as f64;
    let cache = streams(model, plan).then_some((memory.experts.saturating_sub(state) as f64 * share) as u64);
    // Behind a card the host has its share of a cache too.
    let has_host_cache = plan.vram.is_some() && (1..model.routed_experts()).contains(&plan.host.expert_slots);
    let spared = (plan.host.experts as f64 * (1.0 - share)) as u64;
    let memory = has_host_cache.then(|| plan.host.budget - spared).or(resources.memory);
    let context = Some(plan.capacity.context.min(if is_on_gpu(plan) { LONG_PROMPT } else { PROMPT + ANSWER }));
    let load = |cache| {
        let backend = Some(plan.backend.to_owned());
        let resources = Resources { backend, memory, cache, context, ..resources.clone() };
        load_backend(sample, &resources, 1, &|_, _| ()).map(|backend| backend as Box<dyn Backend>)
    };
    load(cache).or_else(|error| match &error {
        Error::Backend(cause) => match **cause {
            redlite_backend::Error::Budget { option: "--cache-mib", least, .. } => load(Some(least)),
            _ => Err(error),
        },
        _ => Err(error),
    })
}

/// Times steps on random tokens. It writes over the same pages again and again, as their contents do not matter.
pub(crate) struct Probe {
    pub backend: Box<dyn Backend>,
    state: StateId,
    pages: Vec<PageId>,
    context: usize,
    position: usize,
    random: Xoshiro256PlusPlus,
}

impl Probe {
    pub fn new(model: &Model, mut backend: Box<dyn Backend>) -> Result<Self> {
        let (state, context) = (backend.new_state()?, backend.plan().capacity.context.min(model.shape.context));
        let pages =
            (0..context.div_ceil(PAGE_TOKENS)).map(|_| backend.new_page()).collect::<redlite_backend::Result<_>>()?;
        Ok(Self { backend, state, pages, context, position: 0, random: Xoshiro256PlusPlus::seed_from_u64(0) })
    }

    /// Seconds that one step takes.
    pub fn step(&mut self, blocks: &Range<usize>, count: usize, outputs: usize) -> Result<f64> {
        let vocab = self.backend.plan().shape.vocab as u32;
        let tokens: Vec<_> = (0..count).map(|_| self.random.random_range(0..vocab)).collect();
        let position = if self.position + count <= self.context.min(ANSWER) { self.position } else { 0 };
        self.position = position + count;
        let span = Span {
            input: Input::Ids(&tokens),
            position,
            before: redlite_model::Preceding::NONE,
            pictures: &[],
            state: self.state,
            pages: &self.pages,
            snapshots: &[],
            outputs,
        };
        let (step, start) = (Step::new(self.backend.plan(), &[span])?.allowing_split(true), Instant::now());
        self.backend.forward(&step, blocks.clone())?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// The time of a one-token step, measured for this long or for a few answers' worth if that is sooner.
    /// Steps differ in their misses, so it is a mean; but the median of several, as the machine may be busy for a moment.
    fn typical_step(&mut self, blocks: &Range<usize>, outputs: usize, time: Duration) -> Result<f64> {
        let (start, mut means) = (Instant::now(), Vec::new());
        while means.len() < 3 || (start.elapsed() < time && means.len() * STEPS_IN_MEAN < 4 * ANSWER) {
            let total = (0..STEPS_IN_MEAN).map(|_| self.step(blocks, 1, outputs)).sum::<Result<f64>>()?;
            means.push(total / STEPS_IN_MEAN as f64);
        }
        means.sort_by(f64::total_cmp);
        Ok(means[means.len() / 2])
    }
}
