//! The step that is under way.

use std::ops::Range;

use redlite_backend::{PageId, Snapshot, StateId};
use redlite_experts::Filler;

/// Steps up to this long are taken for decoding, with its drafts and streams, or for prompts too short to matter.
const MOST_ANSWER_TOKENS: usize = 32;
/// Beyond this many tokens a step reads hardly more experts, and its arithmetic takes far longer than its reads.
const MOST_DISK_BOUND_TOKENS: usize = 1024;

/// What is kept of a [`redlite_backend::Span`].
pub(crate) struct Span {
    /// Its tokens' rows in the residual stream.
    pub rows: Range<usize>,
    pub position: usize,
    pub state: StateId,
    pub pages: Vec<PageId>,
    pub snapshots: Vec<Snapshot>,
    pub outputs: usize,
}

impl Span {
    /// How many of its last tokens are wanted to the end of the step.
    pub fn kept(&self) -> usize {
        self.outputs.max(1)
    }
}

#[derive(Default)]
pub(crate) struct Step {
    pub spans: Vec<Span>,
    /// Whether it is a step of the MTP head.
    pub joined: bool,
    /// Whether only [kept](Span::kept) rows are wanted after the next mixer.
    pub ending: bool,
}

/// Consecutive tokens of one span, within a [`Chunk`].
pub(crate) struct Piece<'a> {
    pub span: &'a Span,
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
}

/// Consecutive tokens of the step that go through a mixer together.
pub(crate) struct Chunk<'a> {
    /// Their rows in the residual stream.
    pub rows: Range<usize>,
    pub pieces: Vec<Piece<'a>>,
}

impl Step {
    pub fn new(spans: &[redlite_backend::Span]) -> Self {
        let mut end = 0;
        let spans =
            spans.iter().map(|&redlite_backend::Span { tokens, position, state, pages, snapshots, outputs }| {
                end += tokens.len();
                Span {
                    rows: end - tokens.len()..end,
                    position,
                    state,
                    pages: pages.into(),
                    snapshots: snapshots.into(),
                    outputs,
                }
            });
        Self { spans: spans.collect(), joined: false, ending: false }
    }

    pub fn tokens(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    /// What kind of step this is, as the cache sees it.
    pub fn filler(&self) -> Filler {
        match self.tokens() {
            tokens if tokens <= MOST_ANSWER_TOKENS => Filler::Answer,
            ..=MOST_DISK_BOUND_TOKENS => Filler::Prompt,
            _ => Filler::LongPrompt,
        }
    }

    /// Whether anything will read what a mixer adds to a chunk's rows.
    pub fn wants(&self, chunk: &Chunk) -> bool {
        !self.ending || chunk.pieces.iter().any(|piece| piece.tokens.end + piece.span.kept() > piece.span.rows.len())
    }

    /// Leaves only the kept rows, in a residual stream of this width too.
    pub fn drop_unwanted(&mut self, hidden: &mut [f32], width: usize) {
        let mut end = 0;
        for span in &mut self.spans {
            let kept = span.kept();
            hidden.copy_within((span.rows.end - kept) * width..span.rows.end * width, end * width);
            span.position += span.rows.len() - kept;
            span.rows = end..end + kept;
            end += kept;
        }
    }

    /// Cuts the step into chunks that take at most `room`, where each token of a span takes `cost(span)`.
    pub fn chunks(&self, room: usize, cost: impl Fn(&Span) -> usize) -> Vec<Chunk<'_>> {
        let (mut chunks, mut left) = (Vec::<Chunk>::new(), 0);
        for span in &self.spans {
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
