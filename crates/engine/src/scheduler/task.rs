//! One request, from the queue to its last event.

use std::time::Instant;

use redlite_backend::ExpertStats;

use crate::inbox::Job;
use crate::sampler::Sampler;
use crate::speculation::Lookup;
use crate::state::Key;
use crate::{Drawn, Error, Event, Finish, PromptPicture, Request, Result, Speculation, Summary};

/// How a task ends.
pub enum End {
    Finished(Finish),
    Cancelled,
    Failed(Error),
}

/// All of a request but its state and pages, which it may lose to others and build again.
pub struct Task {
    /// The prompt, then the answer so far.
    pub tokens: Vec<u32>,
    /// Each with the key of its embeddings.
    pub pictures: Vec<(PromptPicture, Key)>,
    /// What [`Task::identity`] gives, where that is not `tokens`.
    signed: Option<Vec<u32>>,
    pub boundaries: Vec<usize>,
    pub departure: Option<usize>,
    pub cache: bool,
    pub speculation: Speculation,
    /// Whether it must give the same answer on every run.
    pub is_seeded: bool,
    pub sampler: Sampler,
    pub lookup: Lookup,
    pub summary: Summary,
    pub end: Option<End>,
    /// The most tokens to draw.
    limit: usize,
    stop_tokens: Vec<u32>,
    forced: Vec<u32>,
    forced_drafts: Vec<u32>,
    events: flume::Sender<Result<Event>>,
    most_unread: usize,
    submitted: Instant,
    started: Option<Instant>,
    first_token: Option<(Instant, ExpertStats)>,
}

impl Task {
    pub fn new(Job { request, events, submitted }: Job, context: usize, most_unread: usize, tower: Key) -> Self {
        let Request {
            prompt,
            pictures,
            sampling,
            stop_tokens,
            max_tokens,
            mut boundaries,
            departure,
            logprobs,
            constraint,
            speculation,
            cache,
            forced,
            forced_drafts,
        } = request;
        boundaries.retain(|&end| end > 0);
        boundaries.sort_unstable();
        let keys: Vec<_> = pictures.iter().map(|picture| picture.key(tower)).collect();
        let (pictures, mut signed): (Vec<_>, _) = (pictures.into_iter().zip(keys).collect(), None);
        pictures.iter().for_each(|(picture, key)| picture.sign(*key, signed.get_or_insert_with(|| prompt.clone())));
        let limit = max_tokens.min(context - prompt.len());
        let summary = Summary {
            finish: if limit < max_tokens { Finish::ContextFull } else { Finish::Length },
            prompt_tokens: prompt.len(),
            cached_tokens: 0,
            generated_tokens: 0,
            drafted: 0,
            accepted: 0,
            queue_time: Default::default(),
            prefill_time: Default::default(),
            decode_time: Default::default(),
            decode_experts: Default::default(),
        };
        Self {
            is_seeded: sampling.seed.is_some(),
            tokens: prompt,
            pictures,
            signed,
            boundaries,
            departure,
            cache,
            speculation: if forced.is_empty() || !forced_drafts.is_empty() { speculation } else { Speculation::Off },
            sampler: Sampler::new(sampling, logprobs, constraint),
            lookup: Lookup::new(),
            summary,
            end: None,
            limit,
            stop_tokens,
            forced,
            forced_drafts,
            events,
            most_unread,
            submitted,
            started: None,
            first_token: None,
        }
    }

    /// Its tokens as kept state knows them, with pictures told apart.
    pub fn identity(&self) -> &[u32] {
        self.signed.as_ref().unwrap_or(&self.tokens)
    }

    /// Tokens that may still be drawn.
    pub fn remaining(&self) -> usize {
        self.limit - self.summary.generated_tokens
    }

    pub fn is_answering(&self) -> bool {
        self.summary.generated_tokens > 0
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.end, Some(End::Failed(_)))
    }

    pub fn is_forced(&self) -> bool {
        !self.forced.is_empty()
    }

    /// Whether its caller has stopped taking events.
    pub fn is_unread(&self) -> bool {
        self.events.len() >= self.most_unread
    }

    /// Whether its answer waits for its caller to read on.
    pub fn is_paused(&self) -> bool {
        self.is_answering() && self.is_unread()
    }

    /// Whether its caller has left.
    pub fn is_abandoned(&self) -> bool {
        self.events.is_disconnected()
    }

    /// Ends the task if its caller has left.
    pub fn check_cancelled(&mut self) {
        if self.end.is_none() && self.is_abandoned() {
            self.end = Some(End::Cancelled);
        }
    }

    /// Ends the task if this went wrong.
    pub fn check<T>(&mut self, outcome: std::result::Result<T, impl Into<Error>>) -> Option<T> {
        outcome.map_err(|error| self.end = Some(End::Failed(error.into()))).ok()
    }

    /// A caller that has left is noticed between layers.
    pub fn send(&self, event: Event) {
        self.events.send(Ok(event)).ok();
    }

    /// Notes that it has left the queue, at `now`. False if it had once before.
    pub fn start(&mut self, now: Instant, cached_tokens: usize) -> bool {
        let first_time = self.started.is_none();
        if first_time {
            self.started = Some(now);
            (self.summary.queue_time, self.summary.cached_tokens) = (now - self.submitted, cached_tokens);
            self.send(Event::Started { cached_tokens });
        }
        first_time
    }

    /// Notes that the prompt has been read.
    pub fn end_prefill(&mut self, experts: ExpertStats) {
        let now = Instant::now();
        self.summary.prefill_time = now - self.started.unwrap_or(now);
        self.first_token = Some((now, experts));
        self.check_limit();
    }

    /// The next token, if one is forced in place of that which was drawn.
    pub fn force(&self, drawn: Drawn) -> Drawn {
        Drawn { token: self.forced.get(self.summary.generated_tokens).copied().unwrap_or(drawn.token), ..drawn }
    }

    /// The same for the head's draft.
    pub fn force_draft(&self, draft: &mut [u32]) {
        let forced = self.forced_drafts.iter().skip(self.summary.generated_tokens);
        draft.iter_mut().zip(forced).for_each(|(drafted, &forced)| *drafted = forced);
    }

    /// Takes a drawn token, which may end the task.
    pub fn push(&mut self, drawn: Drawn) {
        let token = drawn.token;
        self.summary.generated_tokens += 1;
        self.tokens.push(token);
        self.signed.iter_mut().for_each(|signed| signed.push(token));
        if self.stop_tokens.contains(&token) {
            self.end = Some(End::Finished(Finish::Stop(token)));
            return;
        }
        self.send(Event::Token(drawn));
        let complete = self.sampler.accept(token);
        if self.check(complete) == Some(true) {
            self.end = Some(End::Finished(Finish::Complete));
        }
        self.check_limit();
    }

    fn check_limit(&mut self) {
        if self.end.is_none() && self.remaining() == 0 {
            self.end = Some(End::Finished(self.summary.finish));
        }
    }

    /// Sends the last event, as of the time `now` and the expert cache's counters then.
    pub fn close(self, now: Instant, experts: ExpertStats) {
        let (first_token, before) = self.first_token.unwrap_or((now, experts));
        let decode_experts = ExpertStats {
            hits: experts.hits - before.hits,
            misses: experts.misses - before.misses,
            offloaded: experts.offloaded - before.offloaded,
            evictions: experts.evictions - before.evictions,
            bytes_read: experts.bytes_read - before.bytes_read,
            bytes_uploaded: experts.bytes_uploaded - before.bytes_uploaded,
            host_waits: experts.host_waits - before.host_waits,
        };
        let summary = Summary { decode_time: now - first_token, decode_experts, ..self.summary };
        let last = match self.end {
            Some(End::Finished(finish)) => Ok(Event::Finished(Summary { finish, ..summary })),
            Some(End::Failed(error)) => Err(error),
            Some(End::Cancelled) | None => return,
        };
        self.events.send(last).ok();
    }
}
