//! Steps whose callers left between two layers.
//!
//! A client that times out sends the same prompt again. If its step were thrown away, one that is less patient than a
//! step is long would never get an answer.

use std::collections::VecDeque;

use super::sequence::Unfinished;
use crate::mtp::Backlog;
use crate::state::{StateStore, Timeline};

/// A step is dropped once this many other requests have started.
const PATIENCE: usize = 8;

/// All that a sequence needs to go on with a step.
pub struct Work {
    /// From the conversation's start to the step's end.
    pub tokens: Vec<u32>,
    pub timeline: Timeline,
    pub backlog: Backlog,
    pub step: Unfinished,
}

/// The oldest first, each with the requests that have started since it was left.
#[derive(Default)]
pub struct Abandoned(VecDeque<(Work, usize)>);

impl Abandoned {
    pub fn keep(&mut self, work: Work) {
        self.0.push_back((work, 0));
    }

    /// The work that a prompt begins with. It counts as a request that starts.
    pub fn take(&mut self, prompt: &[u32]) -> Option<Work> {
        let found = self.0.iter().rposition(|(work, _)| prompt.starts_with(&work.tokens));
        let work = found.and_then(|index| self.0.remove(index));
        self.0.retain_mut(|(_, passed)| {
            *passed += 1;
            *passed <= PATIENCE
        });
        work.map(|(work, _)| work)
    }

    /// False if there was none.
    pub fn drop_oldest(&mut self) -> bool {
        self.0.pop_front().is_some()
    }

    /// Of states and pages.
    pub fn bytes(&self, store: &StateStore) -> u64 {
        self.0.iter().map(|(work, _)| store.bytes_of(&work.timeline, 0) + work.step.snapshot_bytes(store)).sum()
    }

    /// Tokens whose residual stream is held.
    pub fn tokens(&self) -> usize {
        self.0.iter().map(|(work, _)| work.step.tokens).sum()
    }
}
