//! The engine's share of a host on which other programs need memory too.

use std::sync::Arc;

use redlite_backend::{Backend, Bytes, Error, Held, MemoryPlan, Result};

use crate::host::Reading;
use crate::loan::Lender;
use crate::pressure::{Gauge, LEAST_MOVE};

pub struct Share {
    gauge: Arc<Gauge>,
    budget: u64,
    /// The expert cache at its largest.
    experts: u64,
    has_device: bool,
    /// Whether conversations are in a card's own memory.
    has_card: bool,
    /// What the process held beside the backend at the start.
    program: u64,
    /// The ceiling that the backend was last told of.
    ceiling: u64,
    held: Held,
    /// Who lends out of the backend's part of the budget, and that part.
    lender: Option<(Arc<Lender>, u64)>,
    /// The loans that the backend was last told of.
    lent: u64,
}

impl Share {
    /// The gauge should have had its first reading.
    pub fn new(gauge: Arc<Gauge>, backend: &dyn Backend) -> Self {
        let (plan, held) = (backend.plan(), backend.held());
        let (has_device, has_card) = (plan.backend != "cpu", plan.vram.is_some());
        // The CPU's working space has not been touched yet.
        let weights = if has_device { held.total() } else { held.dense };
        let program = gauge.levels().reading.map_or(0, |reading| reading.own.saturating_sub(weights));
        let MemoryPlan { budget, experts, .. } = plan.host;
        Self { gauge, budget, experts, has_device, has_card, program, ceiling: u64::MAX, held, lender: None, lent: 0 }
    }

    /// The same, where loans come out of the `planned` bytes that the backend may hold.
    pub fn lending(self, lender: Arc<Lender>, planned: u64) -> Self {
        Self { lender: Some((lender, planned)), ..self }
    }

    fn reading(&self) -> Option<Reading> {
        self.gauge.levels().reading
    }

    /// Whether the process is over a ceiling that the backend has not been told of.
    pub fn is_pressed(&self) -> bool {
        self.reading().is_some_and(|now| now.own > now.ceiling && now.ceiling + LEAST_MOVE <= self.ceiling)
    }

    /// Takes note of what the backend holds, of the ceiling and of loans. If its limit has moved, it says whether that
    /// has risen.
    pub fn update(&mut self, backend: &dyn Backend) -> Option<bool> {
        self.note(backend);
        let (before, lent) = (self.limit(), self.lender.as_ref().map_or(0, |(lender, _)| lender.lent()));
        let ceiling = self.reading().map(|now| now.ceiling).filter(|now| now.abs_diff(self.ceiling) >= LEAST_MOVE);
        let has_moved = ceiling.is_some() || lent != self.lent;
        (self.ceiling, self.lent) = (ceiling.unwrap_or(self.ceiling), lent);
        has_moved.then(|| self.limit() > before)
    }

    pub fn note(&mut self, backend: &dyn Backend) {
        self.held = backend.held();
        let mut levels = self.gauge.levels();
        (levels.experts, levels.scratch) = (self.held.experts, self.held.scratch);
        levels.with_device = if self.has_device { self.program + self.held.total() } else { 0 };
    }

    /// What the backend may hold.
    pub fn limit(&self) -> u64 {
        let planned = self.lender.as_ref().filter(|_| self.lent > 0).map_or(u64::MAX, |&(_, planned)| planned);
        self.ceiling.saturating_sub(self.program).min(planned).saturating_sub(self.lent)
    }

    /// How much of the budget others have taken, or is lent beyond the expert cache, as far as conversations can make up
    /// for it.
    pub fn shortage(&self) -> u64 {
        if self.has_card {
            0
        } else {
            self.budget.saturating_sub(self.ceiling) + self.lent.saturating_sub(self.experts)
        }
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
