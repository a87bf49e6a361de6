//! Drives a backend through one step, and records what it computes.

use redlite_backend::{Backend, Branches, PAGE_TOKENS, PageId, Result, Routing, Span, StateId};
use redlite_trial::seeded;

use super::Stage;
use super::start::Start;

/// What a backend computed. Parts that the stage does not reach are empty.
#[derive(Default)]
pub(super) struct Trace {
    pub embedded: Vec<f32>,
    pub layers: Vec<LayerTrace>,
    /// Of the last token.
    pub logits: Vec<f32>,
    /// After the step.
    pub recurrent_state: Vec<f32>,
    /// After the step, from the first that it wrote.
    pub pages: Vec<Vec<f32>>,
}

#[derive(Default)]
pub(super) struct LayerTrace {
    /// The residual stream that the router saw.
    pub mixed: Vec<f32>,
    pub routing: Routing,
    pub output: Vec<f32>,
    /// During the experts.
    pub file_reads: u64,
}

pub(super) fn record(start: &Start, backend: &mut dyn Backend) -> Result<Trace> {
    let (state, mut pages) = (backend.new_state()?, Vec::new());
    let trace = restore(start, backend, state, &mut pages).and_then(|()| step(start, backend, state, &pages));
    backend.free_state(state);
    pages.into_iter().for_each(|page| backend.free_page(page));
    trace
}

fn restore(start: &Start, backend: &mut dyn Backend, state: StateId, pages: &mut Vec<PageId>) -> Result<()> {
    let mixes = start.check.stage.mixes();
    for number in 0..start.positions().end.div_ceil(PAGE_TOKENS) {
        pages.push(backend.new_page()?);
        if mixes {
            backend.write_page(pages[number], &seeded::page(start.model, number))?;
        }
    }
    if mixes { backend.write_state(state, &start.recurrent_state()) } else { Ok(()) }
}

fn step(start: &Start, backend: &mut dyn Backend, state: StateId, pages: &[PageId]) -> Result<Trace> {
    let (check, position) = (start.check, start.check.position);
    let layers = check.layers(start.model);
    let has_head = check.stage.accumulates() && layers.end >= start.model.depth();
    backend.begin(&[Span {
        tokens: &start.tokens,
        position,
        state,
        pages,
        snapshots: &[],
        outputs: has_head.into(),
    }])?;
    if check.stage == Stage::Mtp {
        backend.join(&start.previous())?;
    }
    let mut trace = Trace { embedded: backend.read_hidden()?, ..Trace::default() };
    trace.layers = layers.map(|number| layer(start, backend, number)).collect::<Result<_>>()?;
    if has_head {
        backend.head()?;
    }
    backend.finish()?;
    if has_head {
        trace.logits = backend.logits(0)?.to_vec();
    }
    if check.stage == Stage::Mixer {
        trace.recurrent_state = backend.read_state(state)?;
        trace.pages =
            pages[position / PAGE_TOKENS..].iter().map(|&page| backend.read_page(page)).collect::<Result<_>>()?;
    }
    Ok(trace)
}

fn layer(start: &Start, backend: &mut dyn Backend, layer: usize) -> Result<LayerTrace> {
    let (stage, file) = (start.check.stage, &start.model.file);
    let mut trace = LayerTrace::default();
    if !stage.accumulates() {
        backend.write_hidden(&start.input(layer))?;
    }
    match start.model.layers[layer].is_recurrent() {
        _ if !stage.mixes() => {}
        true => backend.delta_net(layer)?,
        false => backend.attention(layer)?,
    }
    trace.mixed = backend.read_hidden()?;
    let reads_before = file.reads();
    if stage.routes() {
        backend.route(layer)?;
        match stage {
            Stage::Router => {}
            Stage::Routed => backend.experts(layer, Branches::Routed)?,
            Stage::Shared => backend.experts(layer, Branches::Shared)?,
            _ => backend.experts(layer, Branches::Both)?,
        }
        trace.routing = backend.read_routing()?;
    }
    if let Some(direction) = start.model.layers[layer].steering.as_ref().filter(|_| stage.steers()) {
        backend.steer(layer, direction)?;
    }
    trace.output = backend.read_hidden()?;
    trace.file_reads = file.reads() - reads_before;
    Ok(trace)
}
