//! What every front end hears of a request.

use redlite_engine::{Drawn, Summary};

use crate::ToolCall;

/// One step in the life of a request. `Started` is the first, and `Finished` or an error the last.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue.
    Started {
        /// Tokens of the prompt that will not be read again.
        cached_tokens: usize,
    },
    /// Progress through a long prompt, in tokens.
    #[allow(missing_docs)]
    Prefill { done: usize, total: usize },
    /// A token was drawn. Its text follows, once it is certain what that text is.
    Token(Drawn),
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// A whole tool call.
    Call(ToolCall),
    /// The end.
    Finished(Outcome),
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its turn.
    Turn,
    /// It ended its turn after calling tools.
    Calls,
    /// It wrote this stop string.
    Stop(String),
    /// It reached `max_tokens`.
    Length,
    /// The context is full.
    ContextFull,
}

impl Finish {
    /// Whether the model had more to say.
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Length | Self::ContextFull)
    }

    /// `stop`, `tool_calls` or `length`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Turn | Self::Stop(_) => "stop",
            Self::Calls => "tool_calls",
            Self::Length | Self::ContextFull => "length",
        }
    }
}

/// How an answer ended and what it used.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// Why it ended.
    pub finish: Finish,
    /// Counts and times. When a stop string ends the answer, drafted tokens are not counted.
    pub summary: Summary,
    /// How many of the drawn tokens were reasoning.
    pub reasoning_tokens: usize,
}
