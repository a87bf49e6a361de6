//! Conversations and steps on a bare backend, for the conformance suite and for tests of what is peculiar to a backend.

use std::collections::BTreeSet;

use redlite_backend::{Backend, Input, PAGE_TOKENS, PageId, Result, Span, StateId, Step};
use redlite_gguf::BlockType;
use redlite_model::{Model, Preceding};
use redlite_oracle::widen;
use redlite_synth::{Draft, Spec, TempModel};
use redlite_trial::Difference;
pub use redlite_trial::seeded::picture as noise;

/// Rows of logits.
pub type Rows = Vec<Vec<f32>>;

/// Writes a model to a temporary folder.
pub fn written(draft: &Draft) -> crate::Result<TempModel> {
    draft.try_temp().map_err(crate::Error::Temporary)
}

/// Writes a model and opens it. It outlives its file's name.
pub fn open(draft: &Draft) -> crate::Result<Model> {
    Ok(Model::open(written(draft)?.path())?)
}

/// The model of a spec with a scale tensor beside every matrix in F32 or Q8_0, and the same model without.
pub fn with_and_without_scales(spec: &Spec) -> crate::Result<[Model; 2]> {
    let mut draft = spec.draft();
    let plain = open(&draft)?;
    let experts = plain.moes().flat_map(|moe| moe.routed.tensors().map(|tensor| (&tensor.name, tensor.kind)));
    let matrices = plain.dense_matrices().chain(plain.ngrams().map(|ngrams| &ngrams.table));
    let names: BTreeSet<_> = matrices.map(|matrix| (&matrix.name, matrix.kind)).chain(experts).collect();
    for (name, _) in names.into_iter().filter(|(_, kind)| matches!(kind, BlockType::F32 | BlockType::Q8_0)) {
        draft.add_scales(name);
    }
    Ok([open(&draft)?, plain])
}

/// ‖found − truth‖ / ‖truth‖. It is infinite if their lengths differ, or if either has what is not a number.
pub fn error<T: Copy + Into<f64>>(found: &[f32], truth: &[T]) -> f64 {
    Difference::between(&widen(found), &Vec::from_iter(truth.iter().map(|&value| value.into()))).norm_rel
}

/// A backend's memory of one sequence.
#[derive(Clone, Debug)]
pub struct Conversation {
    /// How many tokens it holds.
    pub position: usize,
    /// The last of those.
    pub before: Preceding,
    /// The state after those.
    pub state: StateId,
    /// All that it will need.
    pub pages: Vec<PageId>,
}

impl Conversation {
    /// An empty one, with room for so many tokens.
    pub fn new(backend: &mut dyn Backend, room: usize) -> Result<Self> {
        let pages = (0..room.div_ceil(PAGE_TOKENS)).map(|_| backend.new_page()).collect::<Result<_>>()?;
        Ok(Self { position: 0, before: Preceding::NONE, state: backend.new_state()?, pages })
    }

    /// Its next tokens, with logits for each.
    pub fn span<'a>(&'a self, tokens: &'a [u32]) -> Span<'a> {
        let Self { position, before, state, ref pages } = *self;
        Span {
            input: Input::Ids(tokens),
            position,
            before,
            pictures: &[],
            state,
            pages,
            snapshots: &[],
            outputs: tokens.len(),
        }
    }

    /// Notes that these tokens have been run.
    pub fn advance(&mut self, tokens: &[u32]) {
        (self.position, self.before) = (self.position + tokens.len(), self.before.then(tokens));
    }

    /// Notes that its state and pages are those of a conversation of these tokens.
    pub fn hold(&mut self, tokens: &[u32]) {
        (self.position, self.before) = (tokens.len(), Preceding::of(tokens));
    }

    /// Goes on with these tokens, and gives the logits of each. A step has `chunk` tokens, if the backend has that many
    /// rows of logits.
    pub fn feed(&mut self, backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> Result<Rows> {
        let (capacity, mut rows) = (backend.plan().capacity, Rows::new());
        for tokens in tokens.chunks(chunk.min(capacity.output_rows).min(capacity.step_tokens)) {
            rows.extend(step(backend, model, &[self.span(tokens)])?);
            self.advance(tokens);
        }
        Ok(rows)
    }

    /// Moves it to new memory by way of the host, as saving and loading it does.
    pub fn reload(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let (numbers, fresh) = (backend.read_state(self.state)?, backend.new_state()?);
        backend.write_state(fresh, &numbers)?;
        backend.free_state(std::mem::replace(&mut self.state, fresh));
        for page in &mut self.pages {
            let (numbers, fresh) = (backend.read_page(*page)?, backend.new_page()?);
            backend.write_page(fresh, &numbers)?;
            backend.free_page(std::mem::replace(page, fresh));
        }
        Ok(())
    }

    /// Gives its memory back.
    pub fn free(self, backend: &mut dyn Backend) {
        backend.free_state(self.state);
        self.pages.into_iter().for_each(|page| backend.free_page(page));
    }
}

/// Every token's logits from a fresh conversation, as by [`Conversation::feed`].
pub fn logits(backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> Result<Rows> {
    let mut conversation = Conversation::new(backend, tokens.len())?;
    let rows = conversation.feed(backend, model, tokens, chunk);
    conversation.free(backend);
    rows
}

/// Runs a step of the trunk. Its residual stream can be read afterwards if the model has an MTP head.
pub fn step(backend: &mut dyn Backend, model: &Model, spans: &[Span]) -> Result<Rows> {
    let step = Step::new(backend.plan(), spans)?.keeping_hidden(model.mtp.is_some());
    backend.forward(&step, model.trunk())?;
    read_logits(backend, step.layout().outputs.len())
}

/// Runs a step of the MTP head, without the spans' snapshots. `previous` is as in [`Step::of_mtp`].
pub fn mtp_step(backend: &mut dyn Backend, model: &Model, spans: &[Span], previous: &[f32]) -> Result<Rows> {
    let spans: Vec<_> = spans.iter().map(|span| Span { snapshots: &[], ..*span }).collect();
    let step = Step::of_mtp(backend.plan(), &spans, previous)?;
    backend.forward(&step, model.mtp_blocks())?;
    read_logits(backend, step.layout().outputs.len())
}

/// Runs a step of the trunk that stops before each of some blocks, in rising order, where the model allows it.
/// `meanwhile` then has the backend, and a new step goes on from the residual stream.
pub fn set_aside(
    backend: &mut dyn Backend,
    model: &Model,
    spans: &[Span],
    before_blocks: &[usize],
    meanwhile: &mut dyn FnMut(&mut dyn Backend) -> Result<()>,
) -> Result<Rows> {
    let (end, width) = (model.trunk().end, model.shape.residual_width());
    let mixer_follows = |&stop: &usize| model.blocks[stop..end].iter().any(|block| block.op.is_mixer());
    let keeps_hidden = model.mtp.is_some() || !before_blocks.iter().all(mixer_follows);
    let first = Step::new(backend.plan(), spans)?.keeping_hidden(keeps_hidden);
    backend.begin(&first)?;
    let mut next = 0;
    for &stop in before_blocks.iter().filter(|&&stop| stop >= model.first_without_ids()) {
        backend.run(std::mem::replace(&mut next, stop)..stop)?;
        let hidden = backend.read_hidden()?;
        meanwhile(backend)?;
        let resumed = spans.iter().zip(first.inputs()).map(|(span, (rows, _))| Span {
            input: Input::Embeddings(&hidden[rows.start * width..rows.end * width]),
            ..*span
        });
        backend.begin(&Step::new(backend.plan(), &resumed.collect::<Vec<_>>())?.keeping_hidden(keeps_hidden))?;
    }
    backend.run(next..end)?;
    finish(backend, first.layout().outputs.len())
}

/// Starts a step whose blocks the caller runs, and whose residual stream it may read at any time.
pub fn begin(backend: &mut dyn Backend, spans: &[Span]) -> Result<()> {
    backend.begin(&Step::new(backend.plan(), spans)?.keeping_hidden(true))
}

/// Ends a step that has so many rows of logits.
pub fn finish(backend: &mut dyn Backend, rows: usize) -> Result<Rows> {
    if rows > 0 {
        backend.head()?;
    }
    backend.submit()?;
    backend.wait()?;
    read_logits(backend, rows)
}

fn read_logits(backend: &mut dyn Backend, rows: usize) -> Result<Rows> {
    (0..rows).map(|row| Ok(backend.logits(row)?.to_vec())).collect()
}
