//! Follows how much memory other programs leave this one.
//!
//! A layer of a long prompt can take seconds, in which a neighbour may use up any affordable margin. So a thread of its
//! own reads the host. It asks the scheduler to make room, and sheds experts itself when that is too slow.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use redlite_backend::Valve;

use crate::host::Reading;

/// Smaller moves of the ceiling are not worth acting on.
pub const LEAST_MOVE: u64 = 8 << 20;
/// How far over the ceiling the process may go while the scheduler drops idle conversations.
const GRACE: u64 = 16 << 20;
/// The ceiling is the lowest of this period and the one before, so that a neighbour's pauses start no growth.
const CALM: Duration = Duration::from_secs(5);
/// For so long after it has fallen by more than [`NOISE`], it is expected to fall further.
const FALLING: Duration = Duration::from_secs(2);
const NOISE: u64 = 2 << 20;
/// Between readings just after the ceiling has fallen, otherwise within [`NEAR`] of it, and further from it.
const FALLING_TICK: Duration = Duration::from_millis(40);
const NEAR_TICK: Duration = Duration::from_millis(100);
const FAR_TICK: Duration = Duration::from_millis(250);
const NEAR: i64 = 512 << 20;

/// Reads the host, given the least that the process is known to hold.
pub type Probe = Box<dyn Fn(u64) -> io::Result<Reading> + Send>;

/// What the watcher and the scheduler tell each other.
#[derive(Clone, Copy, Default)]
pub struct Levels {
    /// The latest, with its ceiling steadied. `None` if the host has never been read.
    pub reading: Option<Reading>,
    /// What the process holds if a device's buffers are counted, which the system may not do.
    pub with_device: u64,
    /// The backend's expert cache and working space, as of the last step.
    pub experts: u64,
    pub scratch: u64,
}

#[derive(Default)]
pub struct Gauge(Mutex<Levels>);

impl Gauge {
    pub fn levels(&self) -> MutexGuard<'_, Levels> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Watcher {
    probe: Probe,
    valve: Option<Valve>,
    gauge: Arc<Gauge>,
    /// The lowest ceilings of the period before and of this one, and when this one began.
    lows: [u64; 2],
    since: Instant,
    fell: Option<Instant>,
}

impl Watcher {
    pub fn new(probe: Probe, valve: Option<Valve>, gauge: Arc<Gauge>, now: Instant) -> Self {
        Self { probe, valve, gauge, lows: [u64::MAX; 2], since: now, fell: None }
    }

    /// Takes a reading and acts on it. Gives the time until the next.
    pub fn tick(&mut self, now: Instant) -> Duration {
        let Ok(mut reading) = self.read() else { return NEAR_TICK };
        if now >= self.since + CALM {
            (self.lows, self.since) = ([self.lows[1], u64::MAX], now);
        }
        if reading.ceiling + NOISE < self.ceiling() {
            self.fell = Some(now);
        }
        self.lows[1] = self.lows[1].min(reading.ceiling);
        reading.ceiling = self.ceiling();
        let spare = (reading.ceiling + GRACE) as i64 - reading.own as i64;
        self.valve.iter().for_each(|valve| valve(spare));
        self.gauge.levels().reading = Some(reading);
        match spare {
            NEAR.. => FAR_TICK,
            _ if self.fell.is_some_and(|then| now < then + FALLING) => FALLING_TICK,
            _ => NEAR_TICK,
        }
    }

    fn ceiling(&self) -> u64 {
        self.lows[0].min(self.lows[1])
    }

    /// The system's figures are not of one instant, so our own growth can pass for a neighbour's. A fall is read twice.
    fn read(&self) -> io::Result<Reading> {
        let least = self.gauge.levels().with_device;
        let first = (self.probe)(least)?;
        if first.ceiling + LEAST_MOVE > self.ceiling() {
            return Ok(first);
        }
        Ok(std::cmp::max_by_key(first, (self.probe)(least)?, |reading| reading.ceiling))
    }
}
