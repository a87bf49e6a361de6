//! The forward pass.

use std::collections::BTreeMap;

use redlite_backend::{Backend, Branches, PAGE_TOKENS, PageId, Span, StateId};
use redlite_model::Model;

use crate::mtp::{Head, Track};
use crate::request::check_prompt;
use crate::{Error, Result};

/// All that the engine needs to know of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// Token ids are below this.
    pub vocab: usize,
    /// For each layer, whether its mixer is recurrent.
    pub recurrent: Vec<bool>,
    /// The layers that are steered, each with its direction.
    pub steering: BTreeMap<usize, Vec<f32>>,
    /// Whether an MTP head wants the last hidden state of every token.
    pub has_mtp: bool,
}

impl From<&Model> for Layout {
    fn from(model: &Model) -> Self {
        let layers = model.layers[..model.depth()].iter();
        Self {
            vocab: model.shape.vocab,
            has_mtp: model.mtp.is_some(),
            recurrent: layers.clone().map(|layer| layer.is_recurrent()).collect(),
            steering: layers
                .enumerate()
                .filter_map(|(number, layer)| Some((number, layer.steering.clone()?)))
                .collect(),
        }
    }
}

impl Layout {
    /// How many layers the model has, without an MTP head's.
    pub fn layers(&self) -> usize {
        self.recurrent.len()
    }

    /// Enqueues one layer of the step that has begun.
    pub fn run_layer(&self, backend: &mut dyn Backend, layer: usize) -> Result<()> {
        if layer + 1 == self.layers() && !self.has_mtp {
            backend.keep_outputs();
        }
        if self.recurrent[layer] {
            backend.delta_net(layer)?;
        } else {
            backend.attention(layer)?;
        }
        backend.route(layer)?;
        backend.experts(layer, Branches::Both)?;
        if let Some(direction) = self.steering.get(&layer) {
            backend.steer(layer, direction)?;
        }
        Ok(())
    }

    /// Enqueues one step; [`Backend::finish`] waits for it. `after_layer` is told how many layers are done, and
    /// may abandon the step with an error.
    pub fn forward(
        &self,
        backend: &mut dyn Backend,
        spans: &[Span],
        mut after_layer: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        backend.begin(spans)?;
        for layer in 0..self.layers() {
            self.run_layer(backend, layer)?;
            after_layer(layer + 1)?;
        }
        if spans.iter().any(|span| span.outputs > 0) {
            backend.head()?;
        }
        Ok(())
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
    /// Gives the MTP head's logits in place of the model's: at each position, its first guess of the next token.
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
        let (layout, capacity) = (Layout::from(model), backend.plan().capacity);
        let chunk = self.chunk.unwrap_or(usize::MAX).clamp(1, capacity.step_tokens);
        let (mut position, mut following) = (0, head.map(|head| (head, head.start(0))));
        while position < self.tokens.len() {
            let first = position.max(self.first_output);
            let end = self.tokens.len().min(position + chunk).min(first.saturating_add(capacity.output_rows));
            while pages.len() * PAGE_TOKENS < end {
                pages.push(backend.new_page().map_err(Error::from)?);
            }
            let (tokens, outputs) = (&self.tokens[position..end], end.saturating_sub(first));
            layout.forward(backend, &[Span { tokens, position, state, pages, snapshots: &[], outputs }], |_| Ok(()))?;
            backend.finish().map_err(Error::from)?;
            model.file.check_unchanged().map_err(|error| Error::from(redlite_backend::Error::from(error)))?;
            if let Some((head, backlog)) = &mut following {
                head.note(backlog, position, &backend.read_hidden().map_err(Error::from)?);
                let mut track = Track { backend, backlog, tokens: self.tokens, state, pages };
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
