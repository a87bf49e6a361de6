//! The engine's thread: it admits requests, runs them together a step at a time, and retires them.

mod batch;
mod draft;
mod step;
mod task;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flume::RecvTimeoutError;

use crate::engine::{Command, Shared};
use crate::mtp::{Backlog, Head};
use crate::speculation::Costs;
use crate::state::{Kind, Mark, Outline, Store, Timeline, common_prefix};
use crate::{ExpertMap, Layout, Result, Scheduling, Stats};
use task::{End, Task};

/// A request waits rather than read this many tokens that a running one is about to read and keep.
const WORTH_WAITING_FOR: usize = 256;
/// How often an idle scheduler looks whether the state folder's writer is free.
const WRITER_POLL: Duration = Duration::from_millis(1);
/// While requests run, saving state gets one part of the time in this many.
const SAVING_SHARE: u32 = 20;
/// A device may have to be asked for its counters, so they are not read at every token.
const COUNTERS_EVERY: Duration = Duration::from_millis(250);

/// A task that has state and pages.
struct Sequence {
    task: Task,
    timeline: Timeline,
    /// The snapshots still to take, in rising order.
    marks: Vec<Mark>,
    /// Empty without an MTP head.
    backlog: Backlog,
}

impl Sequence {
    /// Tokens that are known but have not been run.
    fn pending(&self) -> usize {
        self.task.tokens.len() - self.timeline.position
    }
}

pub struct Scheduler {
    layout: Layout,
    head: Option<Head>,
    store: Store,
    shared: Arc<Shared>,
    parallel: usize,
    warm_when_idle: bool,
    waiting: VecDeque<Task>,
    /// The oldest first.
    running: Vec<Sequence>,
    costs: Costs,
    /// Tokens of prompts that a step may hold while answers are streaming.
    piece: usize,
    long_prompts_resume: Instant,
    /// Totals, which `publish` shows to callers.
    stats: Stats,
    /// Requests that have ended since then.
    left: usize,
    counters_read: Instant,
    next_save: Instant,
}

impl Scheduler {
    pub fn new(layout: Layout, head: Option<Head>, store: Store, scheduling: &Scheduling, shared: Arc<Shared>) -> Self {
        let capacity = store.pool.capacity;
        Self {
            layout,
            head,
            shared,
            parallel: scheduling.parallel.min(capacity.output_rows).min(capacity.step_tokens).max(1),
            warm_when_idle: scheduling.warm_when_idle,
            waiting: VecDeque::new(),
            running: Vec::new(),
            costs: Costs::new(store.is_recurrent()),
            store,
            piece: batch::LEAST_PIECE,
            long_prompts_resume: Instant::now(),
            stats: Stats::default(),
            left: 0,
            counters_read: Instant::now(),
            next_save: Instant::now(),
        }
    }

    pub fn run(mut self, inbox: &flume::Receiver<Command>) {
        let mut may_warm = self.warm_when_idle;
        loop {
            let command = if !self.running.is_empty() || !self.waiting.is_empty() {
                inbox.try_recv().map_err(|_| RecvTimeoutError::Timeout)
            } else if inbox.is_empty() && self.store.save_some() {
                inbox.recv_timeout(WRITER_POLL)
            } else if inbox.is_empty() && may_warm {
                may_warm = self.warm_some().inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false);
                continue;
            } else {
                inbox.recv().map_err(RecvTimeoutError::from)
            };
            for command in command.into_iter().chain(inbox.try_iter()) {
                if !self.obey(command) {
                    return self.stop();
                }
            }
            if !self.running.is_empty() || !self.waiting.is_empty() {
                self.advance();
                may_warm = self.warm_when_idle;
            }
        }
    }

    /// False for the command to stop.
    fn obey(&mut self, command: Command) -> bool {
        match command {
            Command::Submit(jobs) => {
                let context = self.store.pool.capacity.context;
                self.waiting.extend(jobs.into_iter().map(|job| Task::new(job, context)));
            }
            Command::MapExperts(done) => {
                self.map_experts();
                done.send(()).ok();
            }
            Command::Warm(done) => {
                let last = std::iter::repeat_with(|| self.warm_some()).find(|more| !matches!(more, Ok(true)));
                done.send(last.transpose().map(drop)).ok();
            }
            Command::Stop => return false,
        }
        true
    }

    fn advance(&mut self) {
        self.waiting.iter_mut().for_each(Task::check_cancelled);
        self.running.iter_mut().for_each(|sequence| sequence.task.check_cancelled());
        self.retire();
        self.keep_to_budget();
        self.admit();
        if !self.running.is_empty() {
            self.step();
        }
        self.retire();
        self.publish();
        let now = Instant::now();
        if now >= self.next_save && !self.running.is_empty() && self.store.save_some() {
            self.next_save = now + now.elapsed() * SAVING_SHARE;
        }
    }

    /// Bytes that the running sequences will hold once their known tokens have been run.
    fn promised_bytes(&self) -> u64 {
        self.running.iter().map(|sequence| self.store.bytes_of(&sequence.timeline, sequence.task.tokens.len())).sum()
    }

    /// Bytes that they hold now.
    fn running_bytes(&self) -> u64 {
        self.running.iter().map(|sequence| self.store.bytes_of(&sequence.timeline, 0)).sum()
    }

    /// When answers have outgrown the budget together, the youngest goes back to the head of the queue.
    fn keep_to_budget(&mut self) {
        while self.promised_bytes() > self.store.pool.capacity.state_budget {
            if self.running.iter_mut().any(|sequence| sequence.timeline.spare.take().is_some()) {
                continue;
            }
            let Some(youngest) = (self.running.len() > 1).then(|| self.running.pop()).flatten() else { return };
            let task = self.release(youngest);
            self.waiting.push_front(task);
        }
    }

    fn admit(&mut self) {
        let mut next = 0;
        while let Some(task) = self.waiting.get(next).filter(|_| self.running.len() < self.parallel) {
            if self.is_being_read(task) {
                next += 1;
                continue;
            }
            // A page to spare for each, or the newcomer would be sent back at once.
            let growth = ((self.running.len() + 1) * self.store.pool.capacity.page_bytes) as u64;
            let needed = self.promised_bytes() + self.store.bytes_for(task.tokens.len()) + growth;
            if !self.running.is_empty() && needed > self.store.pool.capacity.state_budget {
                return;
            }
            if let Some(task) = self.waiting.remove(next) {
                self.start(task);
            }
        }
    }

    fn is_being_read(&self, task: &Task) -> bool {
        let reads_it = |other: &Sequence| {
            other.task.cache
                && other.pending() >= WORTH_WAITING_FOR
                && common_prefix(&other.task.tokens, &task.tokens) >= other.timeline.position + WORTH_WAITING_FOR
        };
        task.cache && self.running.iter().any(reads_it)
    }

    fn start(&mut self, mut task: Task) {
        let now = Instant::now();
        // The last token is always run, for its logits.
        let resumed = self.store.resume(&task.tokens[..if task.cache { task.tokens.len() - 1 } else { 0 }]);
        let Some((timeline, common)) = task.check(resumed) else { return self.close(vec![task]) };
        let (len, cached) = (task.summary.prompt_tokens, timeline.position);
        let snapshots = task.cache && !task.is_answering() && self.store.is_recurrent();
        let marks =
            if snapshots { Outline { len, boundaries: &task.boundaries, cached, common }.marks() } else { Vec::new() };
        if task.start(now, cached) {
            self.stats.prompt_tokens += len as u64;
            self.stats.cached_tokens += cached as u64;
        }
        let backlog = self.head.as_ref().map(|head| head.start(cached)).unwrap_or_default();
        self.running.push(Sequence { task, timeline, marks, backlog });
        self.publish();
    }

    /// Takes a sequence's memory from it, and keeps what a later prompt could use.
    fn release(&mut self, mut sequence: Sequence) -> Task {
        let keeps = sequence.task.cache && !sequence.task.has_failed() && self.level_head(&mut sequence);
        let Sequence { task, timeline, .. } = sequence;
        if keeps {
            let kind = if timeline.position < task.summary.prompt_tokens { Kind::Turn } else { Kind::Answer };
            self.store.retire(timeline, &task.tokens, kind);
        }
        task
    }

    fn retire(&mut self) {
        let sequences: Vec<_> = self.running.extract_if(.., |sequence| sequence.task.end.is_some()).collect();
        let mut ended: Vec<_> = sequences.into_iter().map(|sequence| self.release(sequence)).collect();
        while let Some(index) = self.waiting.iter().position(|task| task.end.is_some()) {
            ended.extend(self.waiting.remove(index));
        }
        if !ended.is_empty() {
            self.close(ended);
        }
    }

    /// Callers hear of the end last, so that they find their places free and the figures up to date.
    fn close(&mut self, tasks: Vec<Task>) {
        let now = Instant::now();
        self.store.trim(self.running_bytes());
        for task in &tasks {
            *match task.end {
                Some(End::Finished(_)) => &mut self.stats.finished,
                Some(End::Failed(_)) => &mut self.stats.failed,
                Some(End::Cancelled) | None => &mut self.stats.cancelled,
            } += 1;
        }
        self.left += tasks.len();
        self.read_counters();
        self.publish();
        tasks.into_iter().for_each(|task| task.close(now, self.stats.experts));
    }

    fn read_counters(&mut self) {
        let backend = &self.store.pool.backend;
        (self.stats.experts, self.stats.peak_device_bytes) = (backend.expert_stats(), backend.peak_device_bytes());
        self.counters_read = Instant::now();
    }

    fn publish(&mut self) {
        if self.counters_read.elapsed() > COUNTERS_EVERY {
            self.read_counters();
        }
        let mut shown = self.shared.stats();
        // Callers count their requests in, so those still in the inbox are included.
        let present = shown.waiting + shown.running - std::mem::take(&mut self.left);
        *shown = Stats {
            waiting: present - self.running.len(),
            running: self.running.len(),
            refused: shown.refused,
            state_bytes: self.store.pool.held_bytes(),
            prefix_entries: self.store.cache.entries.len(),
            prefix_evictions: self.store.cache.evictions,
            ..self.stats
        };
    }

    fn warm_some(&mut self) -> Result<bool> {
        let more = self.store.pool.backend.warm()?;
        if !more {
            self.read_counters();
        }
        self.publish();
        Ok(more)
    }

    fn map_experts(&mut self) {
        let backend = &mut self.store.pool.backend;
        let last_used = if self.stats.steps > 0 { backend.last_experts() } else { Ok(Vec::new()) };
        if let (Ok(cached), Ok(last_used)) = (backend.cached_experts(), last_used) {
            let layers = self.layout.recurrent.len() + usize::from(self.head.is_some());
            *self.shared.map() = ExpertMap { layers, cached, last_used };
        }
    }

    fn stop(mut self) {
        self.waiting.clear();
        for sequence in std::mem::take(&mut self.running) {
            self.release(sequence);
        }
        self.store.save_all();
    }
}
