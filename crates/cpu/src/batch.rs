//! The step that is under way.

use std::ops::Range;

use redlite_backend::{SpanLayout, StateId, Step, StepLayout};
use redlite_experts::Filler;
use redlite_model::ExpertTable;

/// Steps up to this long are taken for decoding, with its drafts and streams, or for prompts too short to matter.
const MOST_ANSWER_TOKENS: usize = 32;
/// Beyond this many tokens a step reads hardly more experts, and its arithmetic takes far longer than its reads.
const MOST_DISK_BOUND_TOKENS: usize = 1024;

/// How many of a span's last tokens are wanted to the end of the step.
fn kept(span: &SpanLayout) -> usize {
    span.outputs.max(1)
}

/// The tokens that are in the residual stream: at first all the step's, and in the end those that are wanted.
#[derive(Default)]
pub(crate) struct Batch {
    pub layout: StepLayout,
    /// Of each row.
    pub ids: Vec<u32>,
}

/// Consecutive tokens of one span, within a [`Chunk`].
pub(crate) struct Piece<'a> {
    pub span: &'a SpanLayout,
    /// Counted from the start of the span.
    pub tokens: Range<usize>,
    /// The first token's row in the chunk.
    pub row: usize,
}

impl Piece<'_> {
    /// The first token's position in its conversation.
    pub fn position(&self) -> usize {
        self.span.position + self.tokens.start
    }

    /// The snapshots that are due in it: after how many of its tokens, and where to.
    pub fn snapshots(&self) -> impl Iterator<Item = (usize, StateId)> {
        let due = self.span.snapshots.iter().filter(|snapshot| self.tokens.contains(&(snapshot.after - 1)));
        due.map(|snapshot| (snapshot.after - self.tokens.start, snapshot.into))
    }
}

/// Consecutive tokens of the step that go through a mixer together.
pub(crate) struct Chunk<'a> {
    /// Their rows in the residual stream.
    pub rows: Range<usize>,
    pub pieces: Vec<Piece<'a>>,
}

impl Chunk<'_> {
    /// Whether any of its tokens is wanted to the end of the step.
    pub fn is_wanted(&self) -> bool {
        self.pieces.iter().any(|piece| piece.tokens.end + kept(piece.span) > piece.span.rows.len())
    }
}

impl Batch {
    pub fn new(step: &Step) -> Self {
        let mut ids = vec![ExpertTable::STAND_IN; step.layout().tokens()];
        step.words().into_iter().for_each(|(rows, words)| ids[rows].copy_from_slice(words));
        Self { layout: step.layout().clone(), ids }
    }

    pub fn tokens(&self) -> usize {
        self.layout.tokens()
    }

    /// What kind of step this is, as the cache sees it.
    pub fn filler(&self) -> Filler {
        match self.tokens() {
            tokens if tokens <= MOST_ANSWER_TOKENS => Filler::Answer,
            ..=MOST_DISK_BOUND_TOKENS => Filler::Prompt,
            _ => Filler::LongPrompt,
        }
    }

    /// Leaves only the wanted rows, in a residual stream of this width too.
    pub fn drop_unwanted(&mut self, hidden: &mut [f32], width: usize) {
        let (StepLayout { spans, outputs, .. }, mut end) = (&mut self.layout, 0);
        outputs.clear();
        for span in spans {
            let kept = kept(span);
            hidden.copy_within((span.rows.end - kept) * width..span.rows.end * width, end * width);
            self.ids.copy_within(span.rows.end - kept..span.rows.end, end);
            span.position += span.rows.len() - kept;
            span.rows = end..end + kept;
            end += kept;
            outputs.extend((end - span.outputs..end).map(|row| row as u32));
        }
        self.ids.truncate(end);
    }

    /// Cuts the step into chunks that take at most `room`, where each token of a span takes `cost(span)`.
    pub fn chunks(&self, room: usize, cost: impl Fn(&SpanLayout) -> usize) -> Vec<Chunk<'_>> {
        let (mut chunks, mut left) = (Vec::<Chunk>::new(), 0);
        for span in &self.layout.spans {
            let (mut done, cost) = (0, cost(span));
            while done < span.rows.len() {
                if left < cost {
                    let row = span.rows.start + done;
                    chunks.push(Chunk { rows: row..row, pieces: Vec::new() });
                    left = room;
                }
                let (count, last) = ((span.rows.len() - done).min(left / cost), chunks.len() - 1);
                let chunk = &mut chunks[last];
                chunk.pieces.push(Piece { span, tokens: done..done + count, row: chunk.rows.len() });
                chunk.rows.end += count;
                (done, left) = (done + count, left - count * cost);
            }
        }
        chunks
    }
}
