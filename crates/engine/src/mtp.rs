//! Drafting with a model's multi-token-prediction head.
//!
//! The head attends to every earlier position, and at each it takes the model's hidden state of the position before.
//! So it follows the model through a conversation, a little behind, and catches up before it drafts.

use std::ops::Range;

use redlite_backend::{Backend, Draw, Input, MOST_STEP_TOKENS, PageId, Placed, Result, Span, StateId, Step};
use redlite_model::{Model, Preceding};

/// The head may fall this far behind, so that following costs a plain answer one short step in so many.
const MOST_BEHIND: usize = 32;
/// Tokens of a prompt that it takes at a time, which bounds the copy of their hidden states.
const PIECE: usize = 512;

/// What the host does for the head.
pub struct Head {
    blocks: Range<usize>,
    epsilon: f32,
    /// Of one residual stream.
    hidden: usize,
    /// Before the model's logits, and before the head's. `None` where the streams are handed on as they are.
    output_norms: Option<[Vec<f32>; 2]>,
    hidden_norm: Vec<f32>,
}

/// What one conversation has for the head that the head has not yet taken.
#[derive(Default)]
pub struct Backlog {
    /// The positions whose keys and values the head has stored.
    pub position: usize,
    /// For each position from there on, the normed hidden state of the one before.
    rows: Vec<f32>,
}

/// One conversation, on its backend.
pub struct Track<'a> {
    pub backend: &'a mut dyn Backend,
    pub backlog: &'a mut Backlog,
    /// From the conversation's start.
    pub tokens: &'a [u32],
    pub pictures: &'a [Placed<'a>],
    pub state: StateId,
    pub pages: &'a [PageId],
}

impl Head {
    /// `None` if the model has none.
    pub fn read(model: &Model) -> Result<Option<Self>> {
        let Some(mtp) = &model.mtp else { return Ok(None) };
        Ok(Some(Self {
            blocks: model.mtp_blocks(),
            epsilon: model.shape.epsilon,
            hidden: model.shape.hidden,
            output_norms: match model.hands_on_normed() {
                true => Some([model.output_norm.read(&model.file)?, mtp.output_norm.read(&model.file)?]),
                false => None,
            },
            hidden_norm: mtp
                .hidden_norm
                .read(&model.file)?
                .repeat(model.shape.residual_width() / mtp.hidden_norm.count()),
        }))
    }

    /// Host memory for the hidden states of a step, and for the backlogs of so many conversations.
    pub fn host_bytes(model: &Model, streams: usize) -> u64 {
        let rows = if model.mtp.is_some() { MOST_STEP_TOKENS + 2 * PIECE + 2 * MOST_BEHIND * streams } else { 0 };
        (rows * model.shape.residual_width() * size_of::<f32>()) as u64
    }

    /// Of a hidden state.
    pub fn width(&self) -> usize {
        self.hidden_norm.len()
    }

    /// For a conversation that starts or resumes here. Kept state has no hidden state, so this one position is given
    /// zeros, as the very first is. That can only make a draft less apt.
    pub fn start(&self, position: usize) -> Backlog {
        Backlog { position, rows: vec![0.0; self.width()] }
    }

    /// The position after the last that a backlog has a row for.
    fn end(&self, backlog: &Backlog) -> usize {
        backlog.position + backlog.rows.len() / self.width()
    }

    /// Adds the model's residual stream of consecutive tokens from position `first`. Tokens that are run a second
    /// time, after a rejected draft, are passed over.
    pub fn note(&self, backlog: &mut Backlog, first: usize, hidden: &[f32]) {
        for row in hidden.chunks_exact(self.width()).skip(self.end(backlog) - (first + 1)) {
            self.append(&mut backlog.rows, row, false);
        }
    }

    /// `is_own` if the residual stream is the head's, and not the model's.
    fn append(&self, rows: &mut Vec<f32>, residual: &[f32], is_own: bool) {
        let start = rows.len();
        rows.extend_from_slice(residual);
        if let Some(norms) = &self.output_norms {
            let (mean, others) = rows[start..].split_at_mut(self.hidden);
            let share = self.hidden as f32 / residual.len() as f32;
            others.chunks(self.hidden).for_each(|stream| mean.iter_mut().zip(stream).for_each(|(sum, x)| *sum += x));
            mean.iter_mut().for_each(|sum| *sum *= share);
            rms_norm(mean, &norms[usize::from(is_own)], self.epsilon);
            others.chunks_mut(self.hidden).for_each(|stream| stream.copy_from_slice(mean));
        }
        for (stream, weights) in rows[start..].chunks_mut(self.hidden).zip(self.hidden_norm.chunks(self.hidden)) {
            rms_norm(stream, weights, self.epsilon);
        }
    }

    /// [`Head::note`], and catches up whenever it has fallen far behind.
    pub fn follow(&self, track: &mut Track, first: usize, hidden: &[f32]) -> Result<()> {
        for (first, piece) in (first..).step_by(PIECE).zip(hidden.chunks(PIECE * self.width())) {
            self.note(track.backlog, first, piece);
            let end = first + piece.len() / self.width();
            if end >= track.backlog.position + MOST_BEHIND {
                self.catch_up(track, end)?;
            }
        }
        track.backlog.rows.shrink_to(2 * MOST_BEHIND * self.width());
        Ok(())
    }

    /// Stores the head's keys and values of the positions before `end`.
    pub fn catch_up(&self, track: &mut Track, end: usize) -> Result<()> {
        while track.backlog.position < end {
            let most = track.backlog.position + track.backend.plan().capacity.step_tokens;
            self.advance(track, end.min(most), 0)?;
        }
        Ok(())
    }

    /// Takes the backlog up to `end` in one step, whose last `outputs` tokens get logits.
    pub fn advance(&self, track: &mut Track, end: usize, outputs: usize) -> Result<()> {
        let (position, used) = (track.backlog.position, (end - track.backlog.position) * self.width());
        let span = track.span(&track.tokens[position..end], position, outputs);
        let Track { backend, backlog, .. } = track;
        self.step(*backend, span, &backlog.rows[..used])?;
        backlog.position = end;
        backlog.rows.drain(..used);
        Ok(())
    }

    /// Whether the head has what it needs to draft what follows so many tokens.
    pub fn can_draft(&self, backlog: &Backlog, tokens: usize) -> bool {
        backlog.position < tokens && self.end(backlog) == tokens
    }

    /// Drafts the `count` tokens that follow the track's, which has pages for them.
    pub fn draft(&self, track: &mut Track, count: usize) -> Result<Vec<u32>> {
        let known = track.tokens.len();
        self.catch_up(track, known.saturating_sub(track.backend.plan().capacity.step_tokens))?;
        self.advance(track, known, 1)?;
        let mut draft = vec![likeliest(track.backend)?];
        for position in known..known + count - 1 {
            let (hidden, mut previous) = (track.backend.read_hidden()?, Vec::new());
            self.append(&mut previous, &hidden[hidden.len() - self.width()..], true);
            let span = track.span(&draft[draft.len() - 1..], position, 1);
            self.step(track.backend, span, &previous)?;
            draft.push(likeliest(track.backend)?);
        }
        Ok(draft)
    }

    fn step(&self, backend: &mut dyn Backend, span: Span, previous: &[f32]) -> Result<()> {
        // A step that only has to leave keys and values ends after the head's attention.
        let end = if span.outputs > 0 { self.blocks.end } else { self.blocks.start + 1 };
        backend.forward(&Step::of_mtp(backend.plan(), &[span], previous)?, self.blocks.start..end)
    }
}

impl<'a> Track<'a> {
    /// The head has no table of n-grams, and so needs no ids but its own.
    fn span<'s>(&self, ids: &'s [u32], position: usize, outputs: usize) -> Span<'s>
    where
        'a: 's,
    {
        let (input, &Self { pictures, state, pages, .. }) = (Input::Ids(ids), self);
        Span { input, position, before: Preceding::NONE, pictures, state, pages, snapshots: &[], outputs }
    }
}

fn likeliest(backend: &mut dyn Backend) -> Result<u32> {
    Ok(backend.sample(&[Draw::GREEDY])?[0].token)
}

/// A row is a multiple of 32 long. Several sums let the compiler use vectors.
fn rms_norm(row: &mut [f32], weights: &[f32], epsilon: f32) {
    let mut sums = [0.0; 32];
    for values in row.as_chunks::<32>().0 {
        sums = std::array::from_fn(|i| sums[i] + values[i] * values[i]);
    }
    let factor = (sums.iter().sum::<f32>() / row.len() as f32 + epsilon).sqrt().recip();
    row.iter_mut().zip(weights).for_each(|(value, weight)| *value *= factor * weight);
}
