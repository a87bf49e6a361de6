//! The engine's thread: it admits requests, runs them together a step at a time, and retires them.

mod abandoned;
mod admission;
mod batch;
mod draft;
mod layers;
mod pictures;
mod seen;
mod sequence;
mod step;
mod task;
mod turns;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::forward::Trunk;
use crate::inbox::{Command, Shared};
use crate::mtp::Head;
use crate::settings::tokens_aside;
use crate::speculation::Costs;
use crate::state::StateStore;
use crate::vision::Vision;
use crate::{ExpertMap, Result, Scheduling, Stats};
use abandoned::Abandoned;
use sequence::Sequence;
use task::{End, Task};
use turns::Turns;

/// How often a scheduler whose answers all wait for their readers looks whether one has read on.
const READER_POLL: Duration = Duration::from_millis(10);
/// How often an idle scheduler looks whether other programs need memory.
const MEMORY_POLL: Duration = Duration::from_millis(100);
/// How often an idle scheduler looks whether the state folder's writer is free.
const WRITER_POLL: Duration = Duration::from_millis(1);
/// While requests run, saving state gets one part of the time in this many.
const SAVING_SHARE: u32 = 20;
/// A device may have to be asked for its counters, so they are not read at every token.
const COUNTERS_EVERY: Duration = Duration::from_millis(250);

pub struct Scheduler {
    trunk: Trunk,
    head: Option<Head>,
    vision: Option<Vision>,
    store: StateStore,
    shared: Arc<Shared>,
    inbox: flume::Receiver<Command>,
    /// Commands that came during a step, and need the backend between steps.
    deferred: Vec<Command>,
    parallel: usize,
    most_unread: usize,
    warm_when_idle: bool,
    waiting: VecDeque<Task>,
    /// The oldest first.
    running: Vec<Sequence>,
    abandoned: Abandoned,
    /// Tokens whose residual stream may be set aside.
    most_aside: usize,
    turns: Turns,
    costs: Costs,
    /// Totals, which `publish` shows to callers.
    stats: Stats,
    /// Requests that have ended since then.
    left: usize,
    counters_read: Instant,
    next_save: Instant,
}

impl Scheduler {
    pub fn new(
        trunk: Trunk,
        head: Option<Head>,
        vision: Option<Vision>,
        store: StateStore,
        scheduling: &Scheduling,
        (shared, inbox): (Arc<Shared>, flume::Receiver<Command>),
    ) -> Self {
        let capacity = store.pool.capacity;
        Self {
            turns: Turns::new(trunk.layers.len()),
            trunk,
            head,
            vision,
            shared,
            inbox,
            deferred: Vec::new(),
            parallel: scheduling.parallel.min(capacity.output_rows).min(capacity.step_tokens).max(1),
            most_unread: scheduling.most_unread.max(1),
            warm_when_idle: scheduling.warm_when_idle,
            waiting: VecDeque::new(),
            running: Vec::new(),
            abandoned: Abandoned::default(),
            most_aside: tokens_aside(capacity.step_tokens, scheduling.parallel),
            costs: Costs::new(store.is_recurrent()),
            store,
            stats: Stats::default(),
            left: 0,
            counters_read: Instant::now(),
            next_save: Instant::now(),
        }
    }

    pub fn run(mut self) {
        let (mut may_warm, mut stepped) = (self.warm_when_idle, false);
        loop {
            may_warm |= self.heed_memory() && self.warm_when_idle;
            let command = if self.has_requests() || !self.deferred.is_empty() {
                self.inbox.recv_timeout(if stepped { Duration::ZERO } else { READER_POLL })
            } else if self.inbox.is_empty() && self.store.save_some() {
                self.inbox.recv_timeout(WRITER_POLL)
            } else if self.inbox.is_empty() && may_warm {
                may_warm = self.warm_some().inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false);
                continue;
            } else {
                self.inbox.recv_timeout(MEMORY_POLL)
            };
            self.deferred.extend(command.into_iter().chain(self.inbox.try_iter()));
            for command in std::mem::take(&mut self.deferred) {
                if !self.obey(command) {
                    return self.stop();
                }
            }
            if self.has_requests() {
                stepped = self.advance();
                may_warm = self.warm_when_idle;
            }
        }
    }

    /// Gives other programs the memory that they need. True if the expert cache has room to be warmed again.
    fn heed_memory(&mut self) -> bool {
        if let Err(error) = self.store.check_running(self.running_bytes())
            && let Some(largest) = self.running.iter_mut().max_by_key(|sequence| sequence.timeline.all_pages().len())
        {
            largest.task.end = Some(End::Failed(error));
        }
        if self.store.is_pressed() {
            self.abandoned = Abandoned::default();
            self.vision.iter_mut().for_each(Vision::forget);
        }
        self.vision.iter_mut().for_each(Vision::give_up_stale);
        let (version, held) = (self.store.version, self.store.pool.held_bytes());
        let may_warm = self.store.heed_memory(self.running_bytes());
        if version != self.store.version {
            self.abandoned = Abandoned::default();
        }
        if held != self.store.pool.held_bytes() {
            self.publish();
        }
        may_warm
    }

    fn has_requests(&self) -> bool {
        !self.running.is_empty() || !self.waiting.is_empty()
    }

    /// Looks at the inbox during a step. True if a command should not wait for its end.
    fn is_called(&mut self) -> bool {
        self.deferred.extend(self.inbox.try_iter());
        self.deferred.iter().any(|command| command.interrupts(self.has_place()))
    }

    /// False for the command to stop.
    fn obey(&mut self, command: Command) -> bool {
        match command {
            Command::Submit(jobs) => {
                let (context, most_unread) = (self.store.pool.capacity.context, self.most_unread);
                let tower = self.vision.as_ref().map(Vision::key).unwrap_or_default();
                self.waiting.extend(jobs.into_iter().map(|job| Task::new(job, context, most_unread, tower)));
            }
            Command::MapExperts(done) => {
                self.map_experts();
                done.send(()).ok();
            }
            Command::Warm(done) => {
                done.send(self.warm_all()).ok();
            }
            Command::MakeRoom(done) => {
                self.heed_memory();
                done.send(()).ok();
            }
            Command::Stop => return false,
        }
        true
    }

    /// False if no request could run.
    fn advance(&mut self) -> bool {
        self.waiting.iter_mut().for_each(Task::check_cancelled);
        self.running.iter_mut().for_each(|sequence| sequence.task.check_cancelled());
        self.retire();
        self.keep_to_budget();
        self.admit();
        let has_looked = self.look();
        let turn = self.next_turn();
        turn.iter().for_each(|turn| self.step(turn));
        self.retire();
        self.publish();
        let now = Instant::now();
        if now >= self.next_save && !self.running.is_empty() && self.store.save_some() {
            self.next_save = now + now.elapsed() * SAVING_SHARE;
        }
        has_looked || turn.is_some()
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

    fn warm_all(&mut self) -> Result<()> {
        while self.warm_some()? {
            self.heed_memory();
        }
        Ok(())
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
            *self.shared.map() = ExpertMap { layers: self.trunk.moes, cached, last_used };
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
