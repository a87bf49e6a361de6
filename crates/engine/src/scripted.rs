//! A backend with no weights, for testing what is built on the engine.
//!
//! Its pages hold the tokens themselves and its states a hash of them. Each step rebuilds the history from the
//! pages and panics if the state disagrees, or if a limit of [`Capacity`] is broken. A token's residual stream is its
//! id and the layers that it has been through, so a step that goes on with the wrong one panics too.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use redlite_backend::{
    Backend, Branches, Capacity, Error, ExpertStats, Inspect, Memory, MemoryPlan, PAGE_TOKENS, PageId, Plan, Result,
    Routing, Snapshot, Span, StateId,
};
use redlite_model::Matrix;

use crate::state::{Disk, Key};
use crate::{Engine, Layout, Scheduling};

/// So far above the other logits that any usual temperature draws the scripted token.
const CERTAIN: f32 = 100.0;
/// Hashes stay below this prime, so that an `f32` holds them exactly.
const HASH_MODULUS: u64 = 16_777_213;
/// The first does all the work.
const LAYERS: usize = 8;

type Script = Arc<dyn Fn(&[u32]) -> Vec<f32> + Send + Sync>;
type Hook = Arc<dyn Fn(&[Span]) -> Result<()> + Send + Sync>;
type LayerHook = Arc<dyn Fn(usize, &[usize]) + Send + Sync>;

/// A model whose logits are a function of the conversation so far.
#[derive(Clone)]
pub struct Scripted {
    /// Its limits. With `state_bytes` of 0 it has no recurrent layer.
    pub capacity: Capacity,
    vocab: usize,
    script: Script,
    on_step: Hook,
    on_layer: LayerHook,
}

impl Scripted {
    /// A model that is all but certain of the token that `next` gives for the prompt and the answer so far.
    /// With speculation on, `next` is also asked about histories that end in wrong guesses.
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
        };
        Self { capacity, vocab, script: Arc::new(script), on_step: Arc::new(|_| Ok(())), on_layer: Arc::new(|_, _| ()) }
    }

    /// Calls `hook` at the start of each step, to watch it, hold it up or fail it.
    pub fn on_step(self, hook: impl Fn(&[Span]) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { on_step: Arc::new(hook), ..self }
    }

    /// Calls `hook` in each of the eight layers, with its number and the lengths of the step's spans.
    pub fn on_layer(self, hook: impl Fn(usize, &[usize]) + Send + Sync + 'static) -> Self {
        Self { on_layer: Arc::new(hook), ..self }
    }

    /// Starts an engine on it.
    pub fn start(&self, scheduling: &Scheduling) -> crate::Result<Engine> {
        let layout = Layout {
            vocab: self.vocab,
            recurrent: (0..LAYERS).map(|layer| layer == 0 && self.capacity.state_bytes > 0).collect(),
            steering: [].into(),
            has_mtp: false,
        };
        let host = MemoryPlan { budget: self.capacity.state_budget, ..MemoryPlan::default() };
        let plan = Plan { backend: "scripted", device: "no device".into(), host, vram: None, capacity: self.capacity };
        let (states, pages, spans, hidden, rows) = Default::default();
        let backend = Running { model: self.clone(), plan, states, pages, next_id: 0, spans, hidden, rows };
        let key = Key::default().then(&[self.vocab as u32]);
        let disk = scheduling.state_dir.as_ref().map(|dir| Disk::open(dir, Ok(key))).transpose()?;
        Ok(Engine::start(layout, None, Box::new(backend), disk, scheduling))
    }
}

struct Running {
    model: Scripted,
    plan: Plan,
    states: HashMap<StateId, u32>,
    pages: HashMap<PageId, [u32; PAGE_TOKENS]>,
    next_id: u32,
    spans: Vec<OwnedSpan>,
    hidden: Vec<[f32; 2]>,
    rows: Vec<Vec<f32>>,
}

struct OwnedSpan {
    tokens: Vec<u32>,
    position: usize,
    state: StateId,
    pages: Vec<PageId>,
    snapshots: Vec<Snapshot>,
    outputs: usize,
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

    fn check_limits(&self, spans: &[Span]) {
        let capacity = self.plan.capacity;
        assert!(spans.iter().map(|span| span.tokens.len()).sum::<usize>() <= capacity.step_tokens);
        assert!(spans.iter().map(|span| span.outputs).sum::<usize>().max(spans.len()) <= capacity.output_rows);
        let (mut states, mut written) = (HashSet::new(), HashSet::new());
        for span in spans {
            let end = span.position + span.tokens.len();
            assert!(span.position < end && end <= capacity.context && span.outputs <= span.tokens.len());
            assert_eq!(span.pages.len(), end.div_ceil(PAGE_TOKENS));
            assert!(span.snapshots.is_sorted_by(|a, b| a.after < b.after));
            assert!(span.snapshots.iter().all(|snapshot| snapshot.after > 0 && states.insert(snapshot.into)));
            assert!(states.insert(span.state));
            assert!(span.pages[span.position / PAGE_TOKENS..].iter().all(|&page| written.insert(page)));
        }
    }

    /// The conversation up to a span's end, as its pages have it.
    fn history(&self, span: &OwnedSpan) -> Vec<u32> {
        span.pages.iter().flat_map(|page| self.pages[page]).take(span.position + span.tokens.len()).collect()
    }

    fn write(&mut self, span: &OwnedSpan) {
        for (at, &token) in (span.position..).zip(&span.tokens) {
            self.page(span.pages[at / PAGE_TOKENS])[at % PAGE_TOKENS] = token;
        }
        let before = *self.state(span.state);
        if self.plan.capacity.state_bytes > 0 {
            let from_pages = hash(0, &self.history(span)[..span.position]);
            assert_eq!(before, from_pages, "the state and the pages tell different histories");
        }
        for snapshot in &span.snapshots {
            *self.state(snapshot.into) = hash(before, &span.tokens[..snapshot.after]);
        }
        *self.state(span.state) = hash(before, &span.tokens);
    }

    fn mix(&mut self, layer: usize) -> Result<()> {
        let spans = std::mem::take(&mut self.spans);
        (self.model.on_layer)(layer, &spans.iter().map(|span| span.tokens.len()).collect::<Vec<_>>());
        for (hidden, &token) in self.hidden.iter_mut().zip(spans.iter().flat_map(|span| &span.tokens)) {
            assert_eq!(*hidden, [token as f32, layer as f32], "the residual stream is another token's or layer's");
            hidden[1] += 1.0;
        }
        spans.iter().filter(|_| layer == 0).for_each(|span| self.write(span));
        self.spans = spans;
        Ok(())
    }
}

impl Backend for Running {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn begin(&mut self, spans: &[Span]) -> Result<()> {
        self.check_limits(spans);
        self.rows.clear();
        self.hidden = spans.iter().flat_map(|span| span.tokens).map(|&token| [token as f32, 0.0]).collect();
        let owned = |&Span { tokens, position, state, pages, snapshots, outputs }: &Span| OwnedSpan {
            tokens: tokens.into(),
            position,
            state,
            pages: pages.into(),
            snapshots: snapshots.into(),
            outputs,
        };
        self.spans = spans.iter().map(owned).collect();
        (self.model.on_step)(spans).inspect_err(|_| spans.iter().for_each(|span| *self.state(span.state) = u32::MAX))
    }

    fn delta_net(&mut self, layer: usize) -> Result<()> {
        self.mix(layer)
    }

    fn attention(&mut self, layer: usize) -> Result<()> {
        self.mix(layer)
    }

    fn route(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn experts(&mut self, _: usize, _: Branches) -> Result<()> {
        Ok(())
    }

    fn steer(&mut self, _: usize, _: &[f32]) -> Result<()> {
        Ok(())
    }

    fn join(&mut self, _: &[f32]) -> Result<()> {
        unreachable!("a scripted model has no MTP head")
    }

    fn head(&mut self) -> Result<()> {
        for span in &self.spans {
            let history = self.history(span);
            let ends = history.len() + 1 - span.outputs..=history.len();
            self.rows.extend(ends.map(|end| (self.model.script)(&history[..end])));
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        Ok(&self.rows[row])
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

fn no_weights<T>() -> Result<T> {
    Err(Error::Unavailable { backend: "scripted", reason: "it has no weights to inspect".into() })
}

impl Inspect for Running {
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()> {
        self.hidden.as_flattened_mut().copy_from_slice(hidden);
        Ok(())
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        Ok(self.hidden.as_flattened().to_vec())
    }

    fn read_routing(&mut self) -> Result<Routing> {
        no_weights()
    }

    fn multiply(&mut self, _: &Matrix, _: &[f32]) -> Result<Vec<f32>> {
        no_weights()
    }
}
