//! How the store answers what happens around it: other programs' need of memory, and writes to the model's files.

use redlite_backend::Backend;

use super::{Disk, Share, StateStore};
use crate::Result;
use crate::integrity::Version;
use crate::pressure::LEAST_MOVE;

impl StateStore {
    /// Whether other programs need memory that only [`StateStore::heed_memory`] can give them.
    pub fn is_pressed(&mut self) -> bool {
        self.share.as_ref().is_some_and(Share::is_pressed)
    }

    /// The backend, and a way to ask [`StateStore::is_pressed`] while it works.
    pub fn backend_and_pressure(&mut self) -> (&mut dyn Backend, impl Fn() -> bool) {
        let share = self.share.as_ref();
        (self.pool.backend.as_mut(), move || share.is_some_and(Share::is_pressed))
    }

    /// Gives memory back, or takes it again; `running` is the bytes that running sequences hold. Call it between
    /// steps, whose results it may drop. True if the expert cache has room to be warmed again.
    pub fn heed_memory(&mut self, running: u64) -> bool {
        let version = self.integrity.as_ref().and_then(|integrity| integrity.check().ok());
        let is_renewed = version.is_some_and(|version| self.renew(version).is_ok_and(|renewed| renewed));
        let Some(has_risen) = self.share.as_mut().and_then(|share| share.update(self.pool.backend.as_ref())) else {
            return is_renewed;
        };
        self.trim(running);
        if let Some(share) = &mut self.share {
            let backend = self.pool.backend.as_mut();
            backend.limit_memory(share.limit()).unwrap_or_else(|error| tracing::warn!("{error}"));
            share.note(backend);
        }
        has_risen || is_renewed
    }

    /// Fails if a neighbour is growing, and only the end of a running sequence can keep some process from being killed.
    /// `running` is the bytes that they hold. Call it before [`StateStore::heed_memory`].
    pub fn check_running(&mut self, running: u64) -> Result<()> {
        /// What a neighbour may take before the next layer ends.
        const REACTION: u64 = 128 << 20;
        let Some(share) = self.share.as_mut().filter(|share| share.is_pressed() && running >= LEAST_MOVE) else {
            return Ok(());
        };
        share.note(self.pool.backend.as_ref());
        Ok(share.check_room(running + REACTION)?)
    }

    /// The most tokens for a new step: the plan's, or fewer while there is little room for a step's working space.
    pub fn step_tokens(&self) -> usize {
        /// No backend's working space shrinks much below this.
        const LEAST: usize = 256;
        let (capacity, host) = (self.pool.capacity, self.pool.backend.plan().host);
        let Some(left) = self.share.as_ref().and_then(|share| share.room_beside(self.pool.held_bytes())) else {
            return capacity.step_tokens;
        };
        // What the plan keeps from conversations is mostly the working space of its longest step.
        let working = host.budget.saturating_sub(host.dense + capacity.state_budget).max(1);
        let fitting = (capacity.step_tokens as u64 * left / working).max(LEAST.max(capacity.output_rows) as u64);
        capacity.step_tokens.min(1 << fitting.ilog2())
    }

    /// Fails if the step that has just ended, or been set aside, may have read a file that was being written to.
    pub fn check_file(&mut self) -> Result<()> {
        let Some(integrity) = self.integrity.clone() else { return Ok(()) };
        if self.renew(integrity.check()?)? { Err(integrity.was_changed()) } else { Ok(()) }
    }

    /// Fails while the files are not whole. If they have been written to, it takes up to a few seconds to find out.
    pub(super) fn await_file(&mut self) -> Result<()> {
        let version = self.integrity.as_ref().map(|integrity| integrity.recover()).transpose()?;
        version.map_or(Ok(()), |version| self.renew(version).map(drop))
    }

    /// Whether nothing has been written to the files since all that is kept was computed.
    pub(super) fn is_current(&self) -> bool {
        self.integrity.as_ref().is_none_or(|integrity| integrity.check().is_ok_and(|now| now == self.version))
    }

    /// Drops all that came from another version of the files. False if this is the one that it came from.
    fn renew(&mut self, version: Version) -> Result<bool> {
        if version == self.version {
            return Ok(false);
        }
        self.pool.backend.forget_experts()?;
        while self.cache.evict_below(f32::INFINITY) {}
        self.pool.sweep();
        if std::mem::replace(&mut self.version, version).unproven != version.unproven {
            self.disk.iter_mut().for_each(Disk::disown);
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests;
