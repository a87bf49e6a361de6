//! The engine's share of a host on which other programs need memory too.

use std::sync::Arc;

use redlite_backend::{Backend, Bytes, Error, Held, Result};

use crate::host::Reading;
use crate::pressure::{Gauge, LEAST_MOVE};

pub struct Share {
    gauge: Arc<Gauge>,
    budget: u64,
    has_device: bool,
    /// Whether conversations are in a card's own memory.
    has_card: bool,
    /// What the process held beside the backend at the start.
    program: u64,
    /// The ceiling that the backend was last told of.
    ceiling: u64,
    held: Held,
}

impl Share {
    /// The gauge should have had its first reading.
    pub fn new(gauge: Arc<Gauge>, backend: &dyn Backend) -> Self {
        let (plan, held) = (backend.plan(), backend.held());
        let (has_device, has_card) = (plan.backend != "cpu", plan.vram.is_some());
        // The CPU's working space has not been touched yet.
        let weights = if has_device { held.total() } else { held.dense };
        let program = gauge.levels().reading.map_or(0, |reading| reading.own.saturating_sub(weights));
        Self { gauge, budget: plan.host.budget, has_device, has_card, program, ceiling: u64::MAX, held }
    }

    fn reading(&self) -> Option<Reading> {
        self.gauge.levels().reading
    }

    /// Whether the process is over a ceiling that the backend has not been told of.
    pub fn is_pressed(&self) -> bool {
        self.reading().is_some_and(|now| now.own > now.ceiling && now.ceiling + LEAST_MOVE <= self.ceiling)
    }

    /// Takes note of what the backend holds, and of the ceiling. If that has moved, it says whether it has risen.
    pub fn update(&mut self, backend: &dyn Backend) -> Option<bool> {
        self.note(backend);
        let ceiling = self.reading()?.ceiling;
        (ceiling.abs_diff(self.ceiling) >= LEAST_MOVE).then(|| std::mem::replace(&mut self.ceiling, ceiling) < ceiling)
    }

    pub fn note(&mut self, backend: &dyn Backend) {
        self.held = backend.held();
        let mut levels = self.gauge.levels();
        (levels.experts, levels.scratch) = (self.held.experts, self.held.scratch);
        levels.with_device = if self.has_device { self.program + self.held.total() } else { 0 };
    }

    /// What the backend may hold.
    pub fn limit(&self) -> u64 {
        self.ceiling.saturating_sub(self.program)
    }

    /// How much of the budget others have taken, as far as conversations can make up for it.
    pub fn shortage(&self) -> u64 {
        if self.has_card { 0 } else { self.budget.saturating_sub(self.ceiling) }
    }

    /// What is left for experts and working space beside so many bytes of conversations, if there is a shortage.
    pub fn room_beside(&self, states: u64) -> Option<u64> {
        (self.shortage() > 0).then(|| self.limit().saturating_sub(self.held.dense + states))
    }

    /// Refuses so many bytes of conversations if even an empty expert cache would not save some process from being killed.
    pub fn check_room(&self, states: u64) -> Result<()> {
        let needed = self.program + self.held.dense + self.held.scratch + states;
        match self.reading().filter(|now| !self.has_card && now.ceiling < self.budget && needed > now.brink) {
            Some(now) => {
                let reason = format!("other programs have left this one only {}", Bytes(now.brink));
                Err(Error::OutOfMemory { bytes: needed, reason })
            }
            None => Ok(()),
        }
    }
}
