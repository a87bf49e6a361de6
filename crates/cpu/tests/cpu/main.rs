//! The CPU backend against the oracle, with every instruction set that this processor has.

mod batches;
mod damage;
mod memory;
mod models;
mod products;
mod same_bits;

use redlite_backend::{Backend, Branches, Options, PAGE_TOKENS, PageId, Snapshot, Span, StateId};
use redlite_cpu::Isa;
use redlite_model::Model;

fn options(exact: bool) -> Options {
    Options { exact, ..Options::new(2, 1 << 30) }
}

fn load(isa: Isa, model: &Model, options: &Options) -> Box<dyn Backend> {
    redlite_cpu::load_with(isa, model, options, &|_, _| ()).unwrap()
}

fn fastest() -> Isa {
    Isa::available()[0]
}

/// ‖found − truth‖ / ‖truth‖.
fn error(found: &[f32], truth: &[f64]) -> f64 {
    assert_eq!(found.len(), truth.len());
    let wrong: f64 = found.iter().zip(truth).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
    (wrong / truth.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

#[derive(Clone)]
struct Sequence {
    position: usize,
    state: StateId,
    pages: Vec<PageId>,
}

impl Sequence {
    fn new(backend: &mut dyn Backend, room: usize) -> Self {
        let pages = (0..room.div_ceil(PAGE_TOKENS)).map(|_| backend.new_page().unwrap()).collect();
        Self { position: 0, state: backend.new_state().unwrap(), pages }
    }

    fn span<'a>(&'a self, tokens: &'a [u32], snapshots: &'a [Snapshot]) -> Span<'a> {
        let pages = &self.pages[..(self.position + tokens.len()).div_ceil(PAGE_TOKENS)];
        Span { tokens, position: self.position, state: self.state, pages, snapshots, outputs: tokens.len() }
    }

    /// Every token's logits, `chunk` tokens to a step.
    fn feed(&mut self, backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> Vec<Vec<f32>> {
        let mut logits = Vec::new();
        for tokens in tokens.chunks(chunk) {
            logits.extend(step(backend, model, &[self.span(tokens, &[])]).unwrap());
            self.position += tokens.len();
        }
        logits
    }
}

fn layer(backend: &mut dyn Backend, model: &Model, number: usize) -> redlite_backend::Result<()> {
    if model.layers[number].is_recurrent() { backend.delta_net(number) } else { backend.attention(number) }?;
    backend.route(number)?;
    backend.experts(number, Branches::Both)
}

fn step(backend: &mut dyn Backend, model: &Model, spans: &[Span]) -> redlite_backend::Result<Vec<Vec<f32>>> {
    backend.begin(spans)?;
    (0..model.depth()).try_for_each(|number| layer(backend, model, number))?;
    backend.head()?;
    backend.finish()?;
    (0..spans.iter().map(|span| span.outputs).sum()).map(|row| backend.logits(row).map(<[f32]>::to_vec)).collect()
}

/// Every token's logits from a fresh conversation.
fn logits(backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> Vec<Vec<f32>> {
    Sequence::new(backend, tokens.len()).feed(backend, model, tokens, chunk)
}
