//! Adding drafted tokens to a step, and keeping the MTP head abreast of each conversation.

use std::time::Instant;

use redlite_backend::{MOST_CHECKED_TOKENS, PAGE_TOKENS, Result};

use super::Scheduler;
use super::sequence::{Part, Sequence};
use crate::Speculation;
use crate::mtp::Track;
use crate::speculation::HEAD_DRAFT;
use crate::state::StateStore;

/// What `Speculation::Lookup` drafts, which weighs no costs.
const FIXED_DRAFT: usize = 7;

impl Scheduler {
    /// Adds drafted tokens, where there is room for them and for undoing them.
    pub(super) fn draft(&mut self, parts: &mut [Part]) {
        let capacity = self.store.pool.capacity;
        let tokens: usize = parts.iter().map(|part| part.input.len()).sum();
        let mut room = (capacity.step_tokens - tokens).min(capacity.output_rows - parts.len());
        let mut free_bytes = capacity.state_budget.saturating_sub(self.promised_bytes());
        for part in parts.iter_mut().filter(|part| part.outputs == 1) {
            let count = self.choose_draft(part, room);
            let sequence = &mut self.running[part.sequence];
            let needs_spare = self.store.is_recurrent() && sequence.timeline.spare.is_none();
            let bytes = (capacity.page_bytes + if needs_spare { capacity.state_bytes } else { 0 }) as u64;
            if count == 0 || bytes > free_bytes {
                continue;
            }
            if needs_spare {
                let Ok(spare) = self.store.allocate() else { continue };
                sequence.timeline.spare = Some(spare);
            }
            (room, free_bytes) = (room - count, free_bytes - bytes);
            match self.head.as_ref().filter(|_| part.from_head) {
                None => part.input.extend(&part.proposal.tokens[..count]),
                Some(head) => {
                    let grown = self.store.grow(&mut sequence.timeline, sequence.task.tokens.len() + count);
                    let start = Instant::now();
                    let draft =
                        grown.and_then(|()| sequence.on_track(&mut self.store, |track| head.draft(track, count)));
                    let Some(mut draft) = sequence.task.check(draft) else { continue };
                    sequence.task.force_draft(&mut draft);
                    self.costs.record_head(count, start.elapsed());
                    part.input.extend(draft);
                }
            }
            (part.drafted, part.outputs) = (count, count + 1);
        }
    }

    /// How many tokens to draft, up to `room`. It notes in the part where they are to come from.
    fn choose_draft(&mut self, part: &mut Part, room: usize) -> usize {
        // Streams that run together already share the weights that a draft would share.
        let alone = self.running.len() == 1;
        let sequence = &mut self.running[part.sequence];
        let (decoding, task) = (sequence.is_decoding(), &mut sequence.task);
        // Drafts come and go with the timings, which must not show in an answer that has a seed.
        let alike = if task.is_seeded { self.store.pool.backend.alike_tokens() } else { usize::MAX };
        let most = room.min(task.remaining() - 1).min(MOST_CHECKED_TOKENS.min(alike).saturating_sub(part.input.len()));
        // A conversation that has just resumed has not yet given the head its last hidden state.
        let head_is_ready = self.head.as_ref().is_some_and(|head| head.can_draft(&sequence.backlog, task.tokens.len()));
        let most_from_head = if head_is_ready { most.min(HEAD_DRAFT) } else { 0 };
        match task.speculation {
            Speculation::Mtp if decoding => {
                part.from_head = true;
                most_from_head
            }
            Speculation::Lookup if decoding => {
                part.proposal = task.lookup.propose(&task.tokens);
                most.min(part.proposal.tokens.len()).min(FIXED_DRAFT)
            }
            Speculation::Auto if decoding && alone => {
                part.proposal = task.lookup.propose(&task.tokens);
                let lookup = self.costs.best_lookup(&task.lookup, &part.proposal, most);
                let head = self.costs.best_head(most_from_head);
                part.from_head = head.gain > lookup.gain;
                if part.from_head { head.count } else { lookup.count }
            }
            _ => 0,
        }
    }

    /// Gives the MTP head, if there is one, the hidden states of a step's tokens that proved right. Each part comes
    /// with the position of its first token, and its accepted drafts.
    pub(super) fn follow<'a>(&mut self, parts: impl Iterator<Item = (&'a Part, usize, usize)>) {
        let Some(head) = &self.head else { return };
        let (hidden, mut row) = (self.store.pool.backend.read_hidden().map_err(crate::Error::from), 0);
        for (part, first, accepted) in parts {
            let rows = row * head.width()..(row + part.known() + accepted) * head.width();
            row += part.input.len();
            let sequence = &mut self.running[part.sequence];
            let Some(hidden) = sequence.task.check(hidden.as_ref().map_err(Clone::clone)) else { continue };
            // The pages of a prompt are shared and saved from now on, so the head's part of them must be whole.
            let is_prompt = first < sequence.task.summary.prompt_tokens;
            let followed = sequence.on_track(&mut self.store, |track| {
                head.follow(track, first, &hidden[rows])?;
                head.catch_up(track, if is_prompt { first + part.known() } else { 0 })
            });
            sequence.task.check(followed);
        }
    }

    /// Completes the MTP head's part of a sequence's pages, so that they can be kept. False if that failed.
    pub(super) fn level_head(&mut self, sequence: &mut Sequence) -> bool {
        let end = sequence.timeline.position;
        self.head
            .as_ref()
            .is_none_or(|head| sequence.on_track(&mut self.store, |track| head.catch_up(track, end)).is_ok())
    }
}

impl Sequence {
    /// Has the MTP head work on it. After a failure, nothing is kept that shares the pages which it was writing.
    fn on_track<T>(&mut self, store: &mut StateStore, work: impl FnOnce(&mut Track) -> Result<T>) -> Result<T> {
        let Self { task, timeline, backlog, seen, .. } = self;
        let (backend, pages) = (store.pool.backend.as_mut(), timeline.all_pages());
        let (tokens, pictures) = (&task.tokens, &seen.placed(task));
        let outcome = work(&mut Track { backend, backlog, tokens, pictures, state: timeline.state.id, pages });
        if let (Err(_), Some(&page)) = (&outcome, pages.get(backlog.position / PAGE_TOKENS)) {
            store.cache.forget(page);
        }
        outcome
    }
}
