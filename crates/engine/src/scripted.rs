//! A backend with no weights, for testing what is built on the engine.
//!
//! Its pages hold the tokens themselves and its states a hash of them. Each step rebuilds the history from the
//! pages and panics if the state disagrees, or if its memory would exceed the [`Capacity`]. A token's residual stream is its
//! id and the layers that it has been through, so a step that goes on with the wrong one panics too.
//!
//! With [`Scripted::seeing`] it has a vision tower, which turns each token of a picture into the id that
//! [`Scripted::sees`] gives.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use redlite_backend::{
    Backend, Capacity, ExpertStats, GoOn, Memory, MemoryPlan, PAGE_TOKENS, PageId, Picture, Plan, Reading, Result,
    SpanLayout, StateId, Step,
};
use redlite_model::{Scales, Shape, TowerShape};

use crate::forward::Trunk;
use crate::state::{Disk, Key};
use crate::vision::Optics;
use crate::{Engine, Error, Scheduling, Sight};

/// So far above the other logits that any usual temperature draws the scripted token.
const CERTAIN: f32 = 100.0;
/// Hashes stay below this prime, so that an `f32` holds them exactly.
const HASH_MODULUS: u64 = 16_777_213;
/// The first does all the work.
const LAYERS: usize = 8;

type Script = Arc<dyn Fn(&[u32]) -> Vec<f32> + Send + Sync>;
type Hook = Arc<dyn Fn(&Step) -> Result<()> + Send + Sync>;
type WaitHook = Arc<dyn Fn() + Send + Sync>;
type StageHook = Arc<dyn Fn(usize) + Send + Sync>;
type LayerHook = Arc<dyn Fn(usize, &[usize]) + Send + Sync>;

/// A model whose logits are a function of the conversation so far.
#[derive(Clone)]
pub struct Scripted {
    /// Its limits. With `state_bytes` of 0 it has no recurrent layer.
    pub capacity: Capacity,
    /// As [`Backend::alike_tokens`] claims. Its logits are the same in any step.
    pub alike_tokens: usize,
    vocab: usize,
    script: Script,
    on_step: Hook,
    on_layer: LayerHook,
    on_stage: StageHook,
    on_submit: WaitHook,
    on_wait: WaitHook,
}

impl Scripted {
    /// A model that is all but certain of the token that `next` gives for the prompt and the answer so far.
    /// With speculation on, `next` is also asked about histories that end in wrong drafts.
    pub fn new(vocab: usize, next: impl Fn(&[u32]) -> u32 + Send + Sync + 'static) -> Self {
        Self::with_logits(vocab, move |history| {
            let mut logits = vec![0.0; vocab];
            logits[next(history) as usize] = CERTAIN;
            logits
        })
    }

    /// A model whose logits, `vocab` of them, are given by `script`.
    pub fn with_logits(vocab: usize, script: impl Fn(&[u32]) -> Vec<f32> + Send + Sync + 'static) -> Self {
        let capacity = Capacity {
            step_tokens: 512,
            output_rows: 32,
            context: 16_384,
            state_budget: 64 << 20,
            spare_state_budget: 32 << 20,
            state_bytes: 64 << 10,
            page_bytes: 1 << 10,
            picture_tokens: 0,
        };
        Self {
            capacity,
            alike_tokens: usize::MAX,
            vocab,
            script: Arc::new(script),
            on_step: Arc::new(|_| Ok(())),
            on_layer: Arc::new(|_, _| ()),
            on_stage: Arc::new(|_| ()),
            on_submit: Arc::new(|| ()),
            on_wait: Arc::new(|| ()),
        }
    }

    /// Calls `hook` at the start of each step, to watch it, hold it up or fail it.
    pub fn on_step(self, hook: impl Fn(&Step) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { on_step: Arc::new(hook), ..self }
    }

    /// Calls `hook` in each of the eight layers, with its number and the lengths of the step's spans.
    pub fn on_layer(self, hook: impl Fn(usize, &[usize]) + Send + Sync + 'static) -> Self {
        Self { on_layer: Arc::new(hook), ..self }
    }

    /// Gives it a vision tower for pictures of up to so many tokens. `hook` is called in each of its eight stages.
    pub fn seeing(mut self, most_tokens: usize, hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.capacity.picture_tokens = most_tokens;
        Self { on_stage: Arc::new(hook), ..self }
    }

    /// The ids that stand for a picture of these RGB bytes in the histories that its script is given.
    pub fn sees(&self, pixels: &[u8]) -> Vec<u32> {
        pixels.chunks(Picture::TOKEN_BYTES).map(|bytes| crc32fast::hash(bytes) % self.vocab as u32).collect()
    }

    /// Calls these when a step is submitted, and when it is waited for.
    pub fn on_device(self, submit: impl Fn() + Send + Sync + 'static, wait: impl Fn() + Send + Sync + 'static) -> Self {
        Self { on_submit: Arc::new(submit), on_wait: Arc::new(wait), ..self }
    }

    /// Starts an engine on it.
    pub fn start(&self, scheduling: &Scheduling) -> crate::Result<Engine> {
        let trunk = Trunk { layers: (0..LAYERS).map(|layer| layer..layer + 1).collect(), moes: 2 };
        let (capacity, scales) = (self.capacity, Scales { embedding: 1.0, logits: 1.0 });
        let shape = Shape {
            hidden: 2,
            residual_streams: 1,
            vocab: self.vocab,
            context: capacity.context,
            epsilon: 0.0,
            scales,
        };
        let host = MemoryPlan { budget: capacity.state_budget, ..MemoryPlan::default() };
        let plan = Plan { backend: "scripted", device: "no device".into(), host, vram: None, shape, capacity };
        let (states, pages, spans, hidden, rows) = Default::default();
        let backend = Running { model: self.clone(), plan, states, pages, next_id: 0, spans, hidden, rows };
        let key = Key::default().then(&[self.vocab as u32]);
        let disk = scheduling.state_dir.as_ref().map(|dir| Disk::open(dir, Ok(key))).transpose()?;
        let sight = Sight { token_side: TowerShape::TOKEN_SIDE, least_tokens: 1, most_tokens: capacity.picture_tokens };
        let optics = Optics { sight, key, bytes_per_token: Picture::TOKEN_BYTES as u64, file: None };
        let optics = if sight.most_tokens > 0 { Ok(optics) } else { Err(Error::NoTower) };
        Ok(Engine::start(trunk, None, optics, Box::new(backend), disk, scheduling))
    }
}

struct Running {
    model: Scripted,
    plan: Plan,
    states: HashMap<StateId, u32>,
    pages: HashMap<PageId, [u32; PAGE_TOKENS]>,
    next_id: u32,
    spans: Vec<SpanLayout>,
    hidden: Vec<[f32; 2]>,
    rows: Vec<Vec<f32>>,
}

fn hash(from: u32, tokens: &[u32]) -> u32 {
    tokens.iter().fold(from, |hash, &token| ((u64::from(hash) * 48_271 + u64::from(token) + 1) % HASH_MODULUS) as u32)
}

impl Running {
    fn allocate(&mut self, bytes: usize) -> u32 {
        let Capacity { state_bytes, page_bytes, state_budget, .. } = self.plan.capacity;
        let held = self.states.len() * state_bytes + self.pages.len() * page_bytes;
        assert!((held + bytes) as u64 <= state_budget, "{held} + {bytes} bytes of state exceed {state_budget}");
        self.next_id += 1;
        self.next_id
    }

    fn state(&mut self, state: StateId) -> &mut u32 {
        self.states.get_mut(&state).expect("a live state")
    }

    fn page(&mut self, page: PageId) -> &mut [u32; PAGE_TOKENS] {
        self.pages.get_mut(&page).expect("a live page")
    }

    /// The conversation up to a span's end, as its pages have it.
    fn history(&self, span: &SpanLayout) -> Vec<u32> {
        span.pages.iter().flat_map(|page| self.pages[page]).take(span.end()).collect()
    }

    fn tokens(&self, span: &SpanLayout) -> Vec<u32> {
        self.hidden[span.rows.clone()].iter().map(|&[token, _]| token as u32).collect()
    }

    fn write(&mut self, span: &SpanLayout) {
        let tokens = self.tokens(span);
        for (at, &token) in (span.position..).zip(&tokens) {
            self.page(span.pages[at / PAGE_TOKENS])[at % PAGE_TOKENS] = token;
        }
        let before = *self.state(span.state);
        if self.plan.capacity.state_bytes > 0 {
            let from_pages = hash(0, &self.history(span)[..span.position]);
            assert_eq!(before, from_pages, "the state and the pages tell different histories");
        }
        for snapshot in &span.snapshots {
            *self.state(snapshot.into) = hash(before, &tokens[..snapshot.after]);
        }
        *self.state(span.state) = hash(before, &tokens);
    }
}

impl Backend for Running {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn alike_tokens(&self) -> usize {
        self.model.alike_tokens
    }

    fn begin(&mut self, step: &Step) -> Result<()> {
        let spans = &step.layout().spans;
        self.rows.clear();
        self.spans.clone_from(spans);
        self.hidden = vec![[f32::NAN; 2]; step.layout().tokens()];
        for (rows, ids) in step.words() {
            self.hidden[rows].iter_mut().zip(ids).for_each(|(row, &token)| *row = [token as f32, 0.0]);
        }
        step.write_given(|first, values| {
            self.hidden[first..].as_flattened_mut()[..values.len()].copy_from_slice(values);
            Ok(())
        })?;
        (self.model.on_step)(step).inspect_err(|_| spans.iter().for_each(|span| *self.state(span.state) = u32::MAX))
    }

    fn run(&mut self, blocks: Range<usize>) -> Result<()> {
        let spans = std::mem::take(&mut self.spans);
        for layer in blocks {
            (self.model.on_layer)(layer, &spans.iter().map(|span| span.rows.len()).collect::<Vec<_>>());
            for [_, layers] in &mut self.hidden {
                assert_eq!(*layers, layer as f32, "the residual stream is another layer's");
                *layers += 1.0;
            }
            spans.iter().filter(|_| layer == 0).for_each(|span| self.write(span));
        }
        self.spans = spans;
        Ok(())
    }

    fn head(&mut self) -> Result<()> {
        for span in &self.spans {
            let history = self.history(span);
            assert_eq!(history[span.position..], self.tokens(span), "the residual stream is other tokens'");
            let ends = history.len() + 1 - span.outputs..=history.len();
            self.rows.extend(ends.map(|end| (self.model.script)(&history[..end])));
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        (self.model.on_submit)();
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        (self.model.on_wait)();
        Ok(())
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        Ok(self.hidden.as_flattened().to_vec())
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        Ok(&self.rows[row])
    }

    fn read_picture(&mut self, reading: &mut Reading, go_on: GoOn) -> Result<()> {
        for stage in reading.stages()..LAYERS {
            (self.model.on_stage)(stage);
            if !go_on(stage as f32 / LAYERS as f32) {
                *reading = Reading::resumed(reading.picture().clone(), stage + 1, Vec::new());
                return Ok(());
            }
        }
        reading.finish(self.model.sees(&reading.picture().pixels).iter().flat_map(|&id| [id as f32, 0.0]).collect());
        Ok(())
    }

    fn expert_stats(&self) -> ExpertStats {
        ExpertStats::default()
    }

    fn cached_experts(&mut self) -> Result<Vec<bool>> {
        Ok(vec![true, false, false, true])
    }

    fn last_experts(&mut self) -> Result<Vec<u32>> {
        Ok(vec![0, 1])
    }
}

impl Memory for Running {
    fn new_state(&mut self) -> Result<StateId> {
        let state = StateId(self.allocate(self.plan.capacity.state_bytes));
        self.states.insert(state, 0);
        Ok(state)
    }

    fn free_state(&mut self, state: StateId) {
        self.states.remove(&state).expect("a live state");
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        *self.state(to) = *self.state(from);
        Ok(())
    }

    fn read_state(&mut self, state: StateId) -> Result<Vec<f32>> {
        Ok(vec![*self.state(state) as f32])
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        *self.state(state) = values[0] as u32;
        Ok(())
    }

    fn new_page(&mut self) -> Result<PageId> {
        let page = PageId(self.allocate(self.plan.capacity.page_bytes));
        self.pages.insert(page, [0; PAGE_TOKENS]);
        Ok(page)
    }

    fn free_page(&mut self, page: PageId) {
        self.pages.remove(&page).expect("a live page");
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        *self.page(to) = *self.page(from);
        Ok(())
    }

    fn read_page(&mut self, page: PageId) -> Result<Vec<f32>> {
        Ok(self.page(page).iter().map(|&token| token as f32).collect())
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        *self.page(page) = std::array::from_fn(|at| values[at] as u32);
        Ok(())
    }
}
