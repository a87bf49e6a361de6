//! The forward pass.

use std::ops::Range;

use redlite_backend::{Backend, Input, PAGE_TOKENS, PageId, Span, StateId, Step};
use redlite_model::{Model, Preceding};

use crate::mtp::{Head, Track};
use crate::request::check_prompt;
use crate::{Error, Result};

/// All that the scheduler needs to know of a model's blocks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Trunk {
    /// The blocks of each layer, where all up to the last that reads token ids count as one. A step is set aside only
    /// between these.
    pub layers: Vec<Range<usize>>,
    /// How many blocks are mixtures of experts, those of an MTP head included.
    pub moes: usize,
}

impl From<&Model> for Trunk {
    fn from(model: &Model) -> Self {
        let mut layers: Vec<_> = (0..model.layers()).map(|layer| model.blocks_of(layer)).collect();
        layers.retain(|blocks| blocks.end >= model.first_without_ids());
        layers[0].start = 0;
        Self { layers, moes: model.moes().count() }
    }
}

/// Tokens to score with [`for_each_logits`].
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    /// A conversation from its start.
    pub tokens: &'a [u32],
    /// The most tokens in a step; by default as many as the backend takes.
    pub chunk: Option<usize>,
    /// The first position whose logits are wanted.
    pub first_output: usize,
    /// Gives the MTP head's logits in place of the model's: at each position, its first draft of the next token.
    pub mtp: bool,
}

/// Runs tokens through a bare backend on fresh state, and gives `visit` each position with the logits after it.
pub fn for_each_logits<E: From<Error>>(
    model: &Model,
    backend: &mut dyn Backend,
    feed: Feed,
    visit: impl FnMut(usize, &[f32]) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    feed.check(model, backend)?;
    let head = if feed.mtp { Head::read(model).map_err(Error::from)? } else { None };
    let state = backend.new_state().map_err(Error::from)?;
    let mut pages = Vec::new();
    let outcome = feed.run((model, head.as_ref()), backend, (state, &mut pages), visit);
    backend.free_state(state);
    pages.into_iter().for_each(|page| backend.free_page(page));
    outcome
}

impl Feed<'_> {
    /// Refuses what [`for_each_logits`] would: no tokens, too many, or an id that the model lacks.
    pub fn check(&self, model: &Model, backend: &dyn Backend) -> Result<()> {
        if self.mtp && model.mtp.is_none() {
            return Err(Error::NoMtp);
        }
        check_prompt(self.tokens, model.shape.vocab, backend.plan().capacity.context)
    }

    fn run<E: From<Error>>(
        self,
        (model, head): (&Model, Option<&Head>),
        backend: &mut dyn Backend,
        (state, pages): (StateId, &mut Vec<PageId>),
        mut visit: impl FnMut(usize, &[f32]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let capacity = backend.plan().capacity;
        let chunk = self.chunk.unwrap_or(usize::MAX).clamp(1, capacity.step_tokens);
        let (mut position, mut following) = (0, head.map(|head| (head, head.start(0))));
        while position < self.tokens.len() {
            let first = position.max(self.first_output);
            let end = self.tokens.len().min(position + chunk).min(first.saturating_add(capacity.output_rows));
            while pages.len() * PAGE_TOKENS < end {
                pages.push(backend.new_page().map_err(Error::from)?);
            }
            let (tokens, outputs) = (&self.tokens[position..end], end.saturating_sub(first));
            let before = Preceding::of(&self.tokens[..position]);
            let span = Span {
                input: Input::Ids(tokens),
                position,
                before,
                pictures: &[],
                state,
                pages,
                snapshots: &[],
                outputs,
            };
            let step = Step::new(backend.plan(), &[span]).map_err(Error::from)?.keeping_hidden(head.is_some());
            backend.forward(&step, model.trunk()).map_err(Error::from)?;
            model.file.check_unchanged().map_err(|error| Error::from(redlite_backend::Error::from(error)))?;
            if let Some((head, backlog)) = &mut following {
                head.note(backlog, position, &backend.read_hidden().map_err(Error::from)?);
                let mut track = Track { backend, backlog, tokens: self.tokens, pictures: &[], state, pages };
                head.advance(&mut track, end, outputs).map_err(Error::from)?;
            }
            for row in 0..outputs {
                visit(first + row, backend.logits(row).map_err(Error::from)?)?;
            }
            position = end;
        }
        Ok(())
    }
}
