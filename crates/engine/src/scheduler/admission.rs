//! Which requests have state and pages: they get them while there is room, and lose them when others need it more.

use std::time::Instant;

use super::Scheduler;
use super::abandoned::Work;
use super::seen::Seen;
use super::sequence::Sequence;
use super::task::Task;
use crate::state::{Kind, Outline, common_prefix};

/// A request waits rather than read this many tokens that a running one is about to read and keep.
const WORTH_WAITING_FOR: usize = 256;

impl Scheduler {
    /// Bytes beyond the prefix cache once the running sequences' known tokens have been run.
    pub(super) fn promised_bytes(&self) -> u64 {
        let running = self.running.iter().map(|sequence| sequence.bytes(&self.store, sequence.task.tokens.len()));
        running.sum::<u64>() + self.abandoned.bytes(&self.store)
    }

    /// Bytes that the running sequences hold now.
    pub(super) fn running_bytes(&self) -> u64 {
        self.running.iter().map(|sequence| sequence.bytes(&self.store, 0)).sum()
    }

    /// Drops something that is held only in case it saves work. False if there is nothing.
    fn shed(&mut self) -> bool {
        let shed_one = |sequence: &mut Sequence| sequence.timeline.spare.take().is_some() || sequence.drop_snapshot();
        self.abandoned.drop_oldest() || self.running.iter_mut().any(shed_one)
    }

    /// When answers have outgrown the budget together, the youngest goes back to the head of the queue.
    pub(super) fn keep_to_budget(&mut self) {
        while self.promised_bytes() > self.store.pool.capacity.state_budget {
            if !self.shed() && !self.dismiss_unread() {
                let Some(youngest) = (self.running.len() > 1).then(|| self.running.pop()).flatten() else { return };
                let task = self.release(youngest);
                self.waiting.push_front(task);
            }
        }
    }

    /// Sends an answer that nobody reads to the back of the queue. False if there is none.
    fn dismiss_unread(&mut self) -> bool {
        let Some(index) = self.running.iter().position(|sequence| sequence.task.is_paused()) else { return false };
        let sequence = self.running.remove(index);
        let task = self.release(sequence);
        self.waiting.push_back(task);
        true
    }

    /// Whether another request could run, if need be in the place of an answer that nobody reads.
    pub(super) fn has_place(&self) -> bool {
        self.running.len() < self.parallel || self.running.iter().any(|sequence| sequence.task.is_paused())
    }

    pub(super) fn admit(&mut self) {
        let mut next = 0;
        while let Some(task) = self.waiting.get(next) {
            if !self.has_place() {
                return;
            }
            if task.is_paused() || self.is_being_read(task) {
                next += 1;
            } else if !self.make_room(task.tokens.len()) {
                return;
            } else if let Some(task) = self.waiting.remove(next) {
                self.start(task);
            }
        }
    }

    /// Finds a place and memory for a request with so many tokens. False if it has to wait.
    fn make_room(&mut self, tokens: usize) -> bool {
        if self.running.len() == self.parallel && !self.dismiss_unread() {
            return false;
        }
        let capacity = self.store.pool.capacity;
        loop {
            // A page to spare for each, or the newcomer would be sent back at once.
            let growth = ((self.running.len() + 1) * capacity.page_bytes) as u64;
            let running = self.promised_bytes() - self.abandoned.bytes(&self.store);
            if self.running.is_empty() || running + self.store.bytes_for(tokens) + growth <= capacity.state_budget {
                return true;
            }
            if !self.running.iter_mut().any(Sequence::drop_snapshot) && !self.dismiss_unread() {
                return false;
            }
        }
    }

    fn is_being_read(&self, task: &Task) -> bool {
        let reads_it = |other: &Sequence| {
            other.task.cache
                && other.pending() >= WORTH_WAITING_FOR
                && common_prefix(other.task.identity(), task.identity()) >= other.timeline.position + WORTH_WAITING_FOR
        };
        task.cache && self.running.iter().any(reads_it)
    }

    fn start(&mut self, mut task: Task) {
        let now = Instant::now();
        let work = self.abandoned.take(if task.cache { task.identity() } else { &[] });
        let needed = self.store.bytes_for(task.tokens.len());
        while self.promised_bytes() + needed > self.store.pool.capacity.state_budget && self.abandoned.drop_oldest() {}
        let (timeline, common, backlog, unfinished) = match work {
            Some(Work { timeline, backlog, step, .. }) => (timeline, 0, backlog, Some(step)),
            None => {
                // The last token is always run, for its logits.
                let resumed = self.store.resume(&task.identity()[..if task.cache { task.tokens.len() - 1 } else { 0 }]);
                let Some((timeline, common)) = task.check(resumed) else { return self.close(vec![task]) };
                let backlog = self.head.as_ref().map(|head| head.start(timeline.position)).unwrap_or_default();
                (timeline, common, backlog, None)
            }
        };
        let (len, cached) = (task.summary.prompt_tokens, timeline.position);
        let snapshots = task.cache && !task.is_answering() && self.store.is_recurrent();
        let mut marks = Vec::new();
        if snapshots {
            self.store.await_departure(task.identity(), task.departure);
            let (boundaries, after_pictures) = (&task.boundaries, task.pictures.last().map(|(last, _)| last.end()));
            marks = Outline { len, boundaries, departure: task.departure, after_pictures, cached, common }.marks();
        }
        marks.retain(|mark| mark.at > cached + unfinished.as_ref().map_or(0, |step| step.tokens));
        if task.start(now, cached) {
            self.stats.prompt_tokens += len as u64;
            self.stats.cached_tokens += cached as u64;
        }
        let is_long = self.turns.is_long(task.tokens.len() - cached);
        let seen = Seen::after(&task, cached + unfinished.as_ref().map_or(0, |step| step.tokens));
        self.running.push(Sequence { task, timeline, marks, backlog, seen, unfinished, is_long, waited: 0 });
        self.publish();
    }

    /// Takes a sequence's memory from it, and keeps what a later prompt could use.
    pub(super) fn release(&mut self, mut sequence: Sequence) -> Task {
        let keeps = sequence.task.cache && !sequence.task.has_failed() && self.level_head(&mut sequence);
        let Sequence { task, timeline, backlog, unfinished, .. } = sequence;
        match unfinished {
            _ if !keeps => {}
            Some(step) => {
                let tokens = task.identity()[..timeline.position + step.tokens].to_vec();
                self.abandoned.keep(Work { tokens, timeline, backlog, step });
            }
            None => {
                let kind = if timeline.position < task.summary.prompt_tokens { Kind::Turn } else { Kind::Answer };
                self.store.retire(timeline, task.identity(), kind);
            }
        }
        task
    }
}
