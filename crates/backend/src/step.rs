//! One step, a ragged batch of sequences: checked and laid out here, for every backend.

use std::ops::Range;

use redlite_model::Preceding;

use crate::error::{Error, Result};
use crate::places::{Placed, Places};
use crate::plan::Plan;
use crate::state::{PAGE_TOKENS, PageId, StateId};

/// The longest span that checks drafted tokens, with the certain ones before them.
pub const MOST_CHECKED_TOKENS: usize = 16;
/// Tokens of a picture that are copied to all residual streams at a time.
const COPIED_TOKENS: usize = 64;

/// Consecutive tokens of one sequence. No two spans of a step share a state or write to the same page.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// At least one token.
    pub input: Input<'a>,
    /// How many tokens came before.
    pub position: usize,
    /// The last of those, for a table of n-grams.
    pub before: Preceding,
    /// The sequence's pictures from its start to the span's end, or further, in order.
    pub pictures: &'a [Placed<'a>],
    /// The recurrent state after those, which the step advances.
    pub state: StateId,
    /// The pages from position 0 to the span's end, or further. Those wholly before `position` are only read.
    pub pages: &'a [PageId],
    /// Where to copy the state out on the way, in rising order.
    pub snapshots: &'a [Snapshot],
    /// How many of the span's last tokens get a row of logits.
    pub outputs: usize,
}

/// What a span's rows of the residual stream start as.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    /// The model's embeddings of these tokens, or those of a picture where one lies.
    Ids(&'a [u32]),
    /// These numbers, `[token][stream][hidden]`, as they are.
    Embeddings(&'a [f32]),
}

/// A copy of the recurrent state, taken inside a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// How many of the span's tokens it includes: from 1 to all.
    pub after: usize,
    /// The state to overwrite.
    pub into: StateId,
}

/// Spans that keep to a backend's plan, so its kernels may trust them.
#[derive(Debug)]
pub struct Step<'a> {
    layout: StepLayout,
    inputs: Vec<Input<'a>>,
    /// The rows that pictures give, in order, with their embeddings.
    pictured: Vec<(Range<usize>, &'a [f32])>,
    /// Of a residual stream, and how many a token has.
    widths: [usize; 2],
    previous: Option<&'a [f32]>,
}

/// All of a step but its inputs, for a backend to keep while the step lasts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepLayout {
    /// In the order of their rows.
    pub spans: Vec<SpanLayout>,
    /// The rows of the residual stream that get logits. A row of logits is numbered by its place here.
    pub outputs: Vec<u32>,
    /// Whether it is a step of the MTP head.
    pub is_mtp: bool,
    /// Whether the residual stream will be read after the trunk's last mixer. If not, a backend may from there on leave
    /// out each token that gets no logits and is not the last of its span, once it has left its state, keys and values.
    pub keeps_hidden: bool,
    /// Whether its bits may differ from run to run, as they do if timings decide which experts the CPU computes.
    pub may_split: bool,
}

/// What a [`Span`] says, and where its tokens are.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct SpanLayout {
    /// Its tokens' rows in the residual stream.
    pub rows: Range<usize>,
    pub position: usize,
    pub before: Preceding,
    pub places: Places,
    pub state: StateId,
    /// Exactly those up to its end.
    pub pages: Vec<PageId>,
    pub snapshots: Vec<Snapshot>,
    pub outputs: usize,
}

impl StepLayout {
    /// Over all spans.
    pub fn tokens(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    /// Of each token in its conversation.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.position..span.end())
    }

    /// The [place](Places) of each, by which it is rotated.
    pub fn places(&self) -> impl Iterator<Item = [usize; 3]> {
        self.spans.iter().flat_map(|span| (span.position..span.end()).map(|position| span.places.of(position)))
    }
}

impl SpanLayout {
    /// The position after its last token.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }
}

fn require(holds: bool, fault: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Step(fault)) }
}

fn are_distinct(mut ids: Vec<u32>) -> bool {
    ids.sort_unstable();
    ids.is_sorted_by(|a, b| a < b)
}

impl<'a> Step<'a> {
    /// A step of the model's trunk.
    pub fn new(plan: &Plan, spans: &[Span<'a>]) -> Result<Self> {
        Self::lay_out(plan, spans, false)
    }

    fn lay_out(plan: &Plan, spans: &[Span<'a>], is_mtp: bool) -> Result<Self> {
        let (mut layout, capacity) = (StepLayout { is_mtp, ..StepLayout::default() }, plan.capacity);
        let (mut states, mut written, mut pictured) = (Vec::new(), Vec::new(), Vec::new());
        for &Span { input, position, before, pictures, state, pages, snapshots, outputs } in spans {
            let (first, len) = (layout.tokens(), input.tokens(plan)?);
            let end = position.saturating_add(len);
            require(len > 0 && outputs <= len, "a span is empty, or wants more logits than it has tokens")?;
            require(end <= capacity.context, "a span ends beyond the context")?;
            let pages = pages.get(..end.div_ceil(PAGE_TOKENS)).ok_or(Error::Step("a span lacks pages"))?;
            let rises = snapshots.is_sorted_by(|a, b| a.after < b.after);
            require(rises && snapshots.iter().all(|at| (1..=len).contains(&at.after)), "a snapshot is out of place")?;
            let are_apart = pictures.is_sorted_by(|a, b| a.positions().end <= b.start);
            require(are_apart && !pictures.iter().any(|at| at.positions().is_empty()), "a picture is out of place")?;
            let pictures = &pictures[..pictures.partition_point(|picture| picture.start < end)];
            for picture in pictures.iter().filter(|_| matches!(input, Input::Ids(_))) {
                let (all, hidden) = (picture.positions(), plan.shape.hidden);
                let (from, to) = (all.start.max(position), all.end.min(end));
                if from < to && !(is_mtp && picture.embeddings.is_empty()) {
                    require(picture.embeddings.len() / hidden == all.len(), "a picture lacks its embeddings")?;
                    let embeddings = &picture.embeddings[(from - all.start) * hidden..(to - all.start) * hidden];
                    pictured.push((first + from - position..first + to - position, embeddings));
                }
            }
            states.extend(snapshots.iter().map(|snapshot| snapshot.into.0).chain([state.0]));
            written.extend(pages[position / PAGE_TOKENS..].iter().map(|page| page.0));
            layout.outputs.extend((first + len - outputs..first + len).map(|row| row as u32));
            let (rows, pages, snapshots) = (first..first + len, pages.to_vec(), snapshots.to_vec());
            let places = Places::new(pictures);
            layout.spans.push(SpanLayout { rows, position, before, places, state, pages, snapshots, outputs });
        }
        require((1..=capacity.step_tokens).contains(&layout.tokens()), "it has no tokens, or too many")?;
        require(layout.outputs.len().max(spans.len()) <= capacity.output_rows, "it has too many spans or logits")?;
        require(are_distinct(states) && are_distinct(written), "a state or a page is written twice")?;
        let (inputs, shape) = (spans.iter().map(|span| span.input).collect(), plan.shape);
        Ok(Self { layout, inputs, pictured, widths: [shape.hidden, shape.residual_streams], previous: None })
    }

    /// A step of the model's [`Mtp`](redlite_model::Mtp) head: each token's embedding `e` becomes
    /// `join · [rms(e, embedding_norm), previous]`, and its logits are normed with the head's `output_norm`.
    /// `previous` is `[token][stream][hidden]`, and has been through `hidden_norm`. It leaves its spans' states as they are.
    pub fn of_mtp(plan: &Plan, spans: &[Span<'a>], previous: &'a [f32]) -> Result<Self> {
        let mut step = Self::lay_out(plan, spans, true)?.keeping_hidden(true);
        require(previous.len() == step.layout.tokens() * plan.shape.residual_width(), "it lacks hidden states")?;
        require(spans.iter().all(|span| span.snapshots.is_empty()), "an MTP head has no state to take snapshots of")?;
        step.previous = Some(previous);
        Ok(step)
    }

    /// Sets [`StepLayout::keeps_hidden`].
    pub fn keeping_hidden(mut self, keeps: bool) -> Self {
        self.layout.keeps_hidden = keeps;
        self
    }

    /// Sets [`StepLayout::may_split`].
    pub fn allowing_split(mut self, allows: bool) -> Self {
        self.layout.may_split = allows;
        self
    }

    /// Where its tokens are.
    pub fn layout(&self) -> &StepLayout {
        &self.layout
    }

    /// Each span's rows, and its input. To fill them, use [`Step::words`] and [`Step::write_given`].
    pub fn inputs(&self) -> impl Iterator<Item = (Range<usize>, Input<'a>)> {
        self.layout.spans.iter().map(|span| span.rows.clone()).zip(self.inputs.iter().copied())
    }

    /// The runs of rows that start as the model's embeddings, in order, with their ids.
    pub fn words(&self) -> Vec<(Range<usize>, &'a [u32])> {
        let mut runs = Vec::new();
        for (rows, input) in self.inputs() {
            let Input::Ids(ids) = input else { continue };
            let gaps = self.pictured.iter().map(|(gap, _)| gap.clone()).filter(|gap| rows.contains(&gap.start));
            let mut from = rows.start;
            for gap in gaps.chain(std::iter::once(rows.end..rows.end)) {
                runs.extend(
                    (from < gap.start).then(|| (from..gap.start, &ids[from - rows.start..gap.start - rows.start])),
                );
                from = gap.end;
            }
        }
        runs
    }

    /// Gives `write` all the other rows, a run at a time: its first row, and its numbers as `[token][stream][hidden]`.
    pub fn write_given(&self, mut write: impl FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        let [hidden, streams] = self.widths;
        for (rows, input) in self.inputs() {
            if let Input::Embeddings(values) = input {
                write(rows.start, values)?;
            }
        }
        for (rows, embeddings) in &self.pictured {
            if streams == 1 {
                write(rows.start, embeddings)?;
                continue;
            }
            for (first, piece) in rows.clone().step_by(COPIED_TOKENS).zip(embeddings.chunks(COPIED_TOKENS * hidden)) {
                let copies = piece.chunks(hidden).flat_map(|token| std::iter::repeat_n(token, streams));
                write(first, &Vec::from_iter(copies).concat())?;
            }
        }
        Ok(())
    }

    /// What a step of the MTP head joins to its embeddings.
    pub fn previous(&self) -> Option<&'a [f32]> {
        self.previous
    }
}

impl Input<'_> {
    fn tokens(&self, plan: &Plan) -> Result<usize> {
        match self {
            Self::Ids(ids) => {
                require(ids.iter().all(|&id| (id as usize) < plan.shape.vocab), "an id is outside the vocabulary")?;
                Ok(ids.len())
            }
            Self::Embeddings(values) => {
                require(values.len().is_multiple_of(plan.shape.residual_width()), "embeddings end inside a token")?;
                Ok(values.len() / plan.shape.residual_width())
            }
        }
    }
}
