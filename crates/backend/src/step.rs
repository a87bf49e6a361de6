//! The description of one step: a ragged batch of sequences.

use crate::{PageId, StateId};

/// The longest span that checks drafted tokens, with the certain ones before them.
pub const MOST_CHECKED_TOKENS: usize = 16;

/// Consecutive tokens of one sequence. No two spans of a step share a state or write to the same page.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// At least one id, each below the vocabulary's size.
    pub tokens: &'a [u32],
    /// How many tokens came before.
    pub position: usize,
    /// The recurrent state after those, which the step advances.
    pub state: StateId,
    /// The pages from position 0 to the span's end. Pages that lie wholly before `position` are only read.
    pub pages: &'a [PageId],
    /// Where to copy the state out on the way, in rising order.
    pub snapshots: &'a [Snapshot],
    /// How many of the span's last tokens get a row of logits.
    pub outputs: usize,
}

/// A copy of the recurrent state, taken inside a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// How many of the span's tokens it includes: from 1 to all.
    pub after: usize,
    /// The state to overwrite.
    pub into: StateId,
}

/// Which experts to add to the residual stream. Only checks ask for less than both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Branches {
    Both,
    Routed,
    Shared,
}

/// The router's choice for every token of a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routing {
    /// `[token][top_k]`, the best first.
    pub experts: Vec<u32>,
    /// `[token][top_k]`; a token's weights sum to 1.
    pub weights: Vec<f32>,
    /// `[token]`: the shared expert's scalar gate after its sigmoid. Empty without a shared expert.
    pub shared_gates: Vec<f32>,
}
