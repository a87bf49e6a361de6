//! What a request gives back.

use std::time::Duration;

use redlite_backend::ExpertStats;

use crate::{Drawn, Error, Result};

/// One step in the life of a request. They come in this order, and `Finished` or an error is the last.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue.
    Started {
        /// Tokens of the prompt whose state was kept, and that will not be read again.
        cached_tokens: usize,
    },
    /// Progress through a long prompt.
    Prefill {
        /// Tokens' worth of work done, the cached ones included.
        done: usize,
        /// The prompt's length.
        total: usize,
    },
    /// A token of the answer. A stop token is not sent here, but in [`Finish::Stop`].
    Token(Drawn),
    /// The answer is whole.
    Finished(Summary),
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// This stop token was drawn.
    Stop(u32),
    /// The constraint said that the answer is whole.
    Complete,
    /// It has `max_tokens` tokens.
    Length,
    /// The context is full.
    ContextFull,
}

/// What a request used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    /// Why it ended.
    pub finish: Finish,
    /// The prompt's length, cached tokens included.
    pub prompt_tokens: usize,
    /// Tokens of the prompt that were not read again.
    pub cached_tokens: usize,
    /// Tokens drawn, a stop token included.
    pub generated_tokens: usize,
    /// Tokens drafted by speculation.
    pub drafted: usize,
    /// Drafted tokens that were right.
    pub accepted: usize,
    /// From submission to the start.
    pub queue_time: Duration,
    /// From the start to the first token.
    pub prefill_time: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
    /// What the expert cache did in that time, for all requests together.
    pub decode_experts: ExpertStats,
}

/// The events of one request. Iterate to block for each, or use [`Generation::next_async`].
/// Dropping it cancels the request; what was computed stays cached.
#[derive(Debug)]
pub struct Generation {
    events: flume::Receiver<Result<Event>>,
    ended: bool,
}

impl Generation {
    pub(crate) fn new(events: flume::Receiver<Result<Event>>) -> Self {
        Self { events, ended: false }
    }

    /// The next event, on any async runtime. Dropping the future loses no event.
    pub async fn next_async(&mut self) -> Option<Result<Event>> {
        let received = self.events.recv_async().await;
        self.note(received.ok())
    }

    /// The next event, or `Pending` if none comes in time.
    pub fn next_within(&mut self, timeout: Duration) -> std::task::Poll<Option<Result<Event>>> {
        match self.events.recv_timeout(timeout) {
            Err(flume::RecvTimeoutError::Timeout) if !self.ended => std::task::Poll::Pending,
            received => self.note(received.ok()).into(),
        }
    }

    /// Waits for the whole answer.
    pub fn wait(self) -> Result<(Vec<u32>, Summary)> {
        let mut tokens = Vec::new();
        for event in self {
            match event? {
                Event::Token(drawn) => tokens.push(drawn.token),
                Event::Finished(summary) => return Ok((tokens, summary)),
                Event::Started { .. } | Event::Prefill { .. } => {}
            }
        }
        Err(Error::Stopped)
    }

    /// Turns a channel that closes early into an error.
    fn note(&mut self, received: Option<Result<Event>>) -> Option<Result<Event>> {
        if self.ended {
            return None;
        }
        let event = received.unwrap_or(Err(Error::Stopped));
        self.ended = matches!(event, Err(_) | Ok(Event::Finished(_)));
        Some(event)
    }
}

impl Iterator for Generation {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let received = self.events.recv();
        self.note(received.ok())
    }
}
