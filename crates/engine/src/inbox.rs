//! What passes between callers and the scheduler's thread.

use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::{Event, ExpertMap, Request, Result, Stats};

pub(crate) enum Command {
    Submit(Vec<Job>),
    MapExperts(flume::Sender<()>),
    Warm(flume::Sender<Result<()>>),
    /// More memory has been lent.
    MakeRoom(flume::Sender<()>),
    Stop,
}

impl Command {
    /// Whether long work should be set aside for it. `has_place` says whether a new request could run.
    pub fn interrupts(&self, has_place: bool) -> bool {
        matches!(self, Self::MakeRoom(_)) || (has_place && matches!(self, Self::Submit(_)))
    }
}

/// A checked request on its way to the scheduler.
pub(crate) struct Job {
    pub request: Request,
    pub events: flume::Sender<Result<Event>>,
    pub submitted: Instant,
}

/// What both sides see.
#[derive(Default)]
pub(crate) struct Shared {
    stats: Mutex<Stats>,
    map: Mutex<ExpertMap>,
    pub stopping: AtomicBool,
}

impl Shared {
    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn map(&self) -> MutexGuard<'_, ExpertMap> {
        self.map.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
