//! Figures for monitoring.

use std::time::Duration;

use redlite_backend::ExpertStats;

/// The engine's load now, and totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    /// Requests in the queue now.
    pub waiting: usize,
    /// Requests running now.
    pub running: usize,
    /// Requests that ran to their end.
    pub finished: u64,
    /// Requests whose caller left first, in the queue or after it.
    pub cancelled: u64,
    /// Requests that ended in an error.
    pub failed: u64,
    /// Requests refused because the queue was full.
    pub refused: u64,
    /// Tokens in the prompts of started requests.
    pub prompt_tokens: u64,
    /// Those of them that came from kept state.
    pub cached_tokens: u64,
    /// Those of them that have been run through the model.
    pub prefilled_tokens: u64,
    /// Tokens drawn.
    pub generated_tokens: u64,
    /// Tokens drafted by speculation.
    pub drafted: u64,
    /// Drafted tokens that were right.
    pub accepted: u64,
    /// Pictures that have been through the vision tower.
    pub pictures_read: u64,
    /// Passes through the model.
    pub steps: u64,
    /// Time spent in them.
    pub busy_time: Duration,
    /// Bytes of all states and pages now, running and kept.
    pub state_bytes: u64,
    /// Points that a prompt can resume from now, in memory.
    pub prefix_entries: usize,
    /// Such points dropped to make room.
    pub prefix_evictions: u64,
    /// The expert cache's counters.
    pub experts: ExpertStats,
    /// The most device memory held at once.
    pub peak_device_bytes: u64,
    /// Host memory now.
    pub memory: MemoryUse,
}

/// Host memory now, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryUse {
    /// What the process holds.
    pub held: u64,
    /// What it may hold: the budget, or less while other programs need memory.
    pub ceiling: u64,
    /// The expert cache, as of the last step.
    pub experts: u64,
    /// Working space, likewise.
    pub scratch: u64,
}

/// Which experts are cached, and which the last token used.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExpertMap {
    /// Rows of both tables. With an MTP head, the last is its layer.
    pub layers: usize,
    /// `[layer][expert]`.
    pub cached: Vec<bool>,
    /// `[layer][top_k]`; empty before the first token.
    pub last_used: Vec<u32>,
}
