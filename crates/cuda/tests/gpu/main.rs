//! The CUDA backend against the oracle. Without a GPU each test says so and passes, unless `REDLITE_REQUIRE_GPU`
//! is set.

mod batches;
mod cache;
mod compiler;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod faults;
mod features;
mod models;
mod range;
mod sampling;

use std::io::Write;

use redlite_backend::{Backend, Branches, Options, PAGE_TOKENS, PageId, Result, Snapshot, Span, StateId};
use redlite_cuda::Restrictions;
use redlite_model::Model;

/// With one multiprocessor even tiny models take the launches of large ones.
const SMALL_GPU: Restrictions = Restrictions { multiprocessors: Some(1), older: true, ..WHOLE_GPU };
const WHOLE_GPU: Restrictions = Restrictions { multiprocessors: None, older: false, integrated: false };

fn no_gpu() -> bool {
    let Err(why) = redlite_cuda::device() else { return false };
    assert!(std::env::var_os("REDLITE_REQUIRE_GPU").is_none(), "{why}");
    // The test harness would hide what `eprintln!` writes.
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    true
}

fn options(exact: bool) -> Options {
    Options { exact, ..Options::new(2, 2 << 30) }
}

fn load(restrictions: Restrictions, model: &Model, options: &Options) -> Box<dyn Backend> {
    redlite_cuda::load_with(restrictions, model, options, &|_, _| ()).unwrap()
}

/// ‖found − truth‖ / ‖truth‖.
fn error<T: Copy + Into<f64>>(found: &[f32], truth: &[T]) -> f64 {
    assert_eq!(found.len(), truth.len());
    let pairs = found.iter().zip(truth).map(|(&found, &truth)| (f64::from(found), truth.into()));
    let (wrong, whole) = pairs.fold((0.0, 0.0), |(wrong, whole), (a, b)| (wrong + (a - b) * (a - b), whole + b * b));
    f64::sqrt(wrong / whole)
}

/// Checks rows of logits. Rounding can change a token's experts, and with them the tokens that follow,
/// so only the median is held to the bound.
#[track_caller]
fn assert_near<T: Copy + Into<f64>>(found: &[Vec<f32>], truth: &[Vec<T>], exact: bool, case: &str) {
    assert_eq!(found.len(), truth.len());
    let mut errors: Vec<_> = found.iter().zip(truth).map(|(found, truth)| error(found, truth)).collect();
    assert!(errors.iter().all(|error| error.is_finite()), "{case}: {errors:?}");
    errors.sort_by(f64::total_cmp);
    let (rank, bound) = if exact { (errors.len() - 1, 5e-5) } else { ((errors.len() - 1) / 2, 1e-2) };
    assert!(errors[rank] < bound, "{case}: {errors:?}");
}

struct Conversation {
    position: usize,
    state: StateId,
    pages: Vec<PageId>,
}

impl Conversation {
    fn new(backend: &mut dyn Backend, tokens: usize) -> Self {
        let pages = (0..tokens.div_ceil(PAGE_TOKENS)).map(|_| backend.new_page().unwrap()).collect();
        Self { position: 0, state: backend.new_state().unwrap(), pages }
    }

    /// A span with logits for as many of its last tokens as `outputs`.
    fn span<'a>(&'a self, tokens: &'a [u32], outputs: usize, snapshots: &'a [Snapshot]) -> Span<'a> {
        let pages = &self.pages[..(self.position + tokens.len()).div_ceil(PAGE_TOKENS)];
        Span { tokens, position: self.position, state: self.state, pages, snapshots, outputs }
    }

    /// Every token's logits, `chunk` tokens to a step.
    fn feed(&mut self, backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> Vec<Vec<f32>> {
        let steps = tokens.chunks(chunk).flat_map(|tokens| {
            let logits = run(backend, model, &[self.span(tokens, tokens.len(), &[])]).unwrap();
            self.position += tokens.len();
            logits
        });
        steps.collect()
    }
}

fn run(backend: &mut dyn Backend, model: &Model, spans: &[Span]) -> Result<Vec<Vec<f32>>> {
    backend.begin(spans)?;
    for (number, layer) in model.layers.iter().enumerate() {
        match layer.is_recurrent() {
            true => backend.delta_net(number)?,
            false => backend.attention(number)?,
        }
        backend.route(number).and_then(|()| backend.experts(number, Branches::Both))?;
    }
    backend.head().and_then(|()| backend.finish())?;
    let rows = spans.iter().map(|span| span.outputs).sum();
    (0..rows).map(|row| Ok(backend.logits(row)?.to_vec())).collect()
}

/// Every token's logits from a fresh conversation.
fn logits(backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> Vec<Vec<f32>> {
    Conversation::new(backend, tokens.len()).feed(backend, model, tokens, chunk)
}
