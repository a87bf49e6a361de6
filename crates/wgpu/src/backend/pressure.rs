//! Gives memory back when the host runs short, and takes it again afterwards.
//!
//! A buffer cannot shrink, and there is no room to copy one, so a cache in unified memory is replaced by an empty one.

use redlite_backend::{Held, Result};

use super::Wgpu;
use crate::pools::Pools;

/// A cache is replaced only to change its size by one part in so many, since it loses what it holds.
const LEAST_CHANGE: u64 = 8;

impl Wgpu {
    pub(super) fn host_memory(&self) -> Held {
        let (plan, experts) = (self.plan.host, &self.runner.experts);
        let (experts, scratch, states) = match self.runner.gpu.hardware.unified {
            true => (experts.filled_bytes(), self.scratch.bytes(), self.conversations.bytes()),
            false => (experts.supply.host.held_bytes(), plan.scratch, 0),
        };
        Held { dense: plan.dense, scratch, experts, states }
    }

    /// What the limit leaves for experts.
    fn room(&self) -> u64 {
        self.limit.saturating_sub(Held { experts: 0, ..self.host_memory() }.total())
    }

    /// Shrinks or grows to the limit. It costs next to nothing when there is no need.
    pub(super) fn fit(&mut self) -> Result<()> {
        if !self.runner.gpu.hardware.unified {
            let room = self.room();
            if self.runner.experts.supply.must_repin(room) {
                self.let_go()?;
            }
            return self.runner.experts.supply.fit(&self.runner.gpu, &self.bindings, &self.model, room);
        }
        if self.host_memory().total() > self.limit && self.conversations.has_slack() {
            self.trim_pages()?;
        }
        let (room, experts) = (self.room(), &self.runner.experts);
        let (size, planned) = (experts.pools().bytes(), self.planned.bytes());
        let least = Pools::least_bytes(&self.model, &self.runner.gpu.hardware);
        if room >= planned {
            if *experts.pools() != self.planned {
                self.replace_experts(self.planned.clone())?;
            }
        } else if (experts.filled_bytes() > room && size > least)
            || room - room / (2 * LEAST_CHANGE) > size + size / LEAST_CHANGE
        {
            let margin = room / if room < size { LEAST_CHANGE } else { 2 * LEAST_CHANGE };
            let smaller = self.cache_within(least.max(room - margin));
            if smaller != *experts.pools() {
                self.replace_experts(smaller)?;
            }
        }
        // Most systems provide a buffer's memory only as it is filled.
        self.runner.experts.fill_at_most(room);
        Ok(())
    }

    pub(super) fn trim_pages(&mut self) -> Result<()> {
        self.let_go()?;
        self.conversations.trim(&mut self.runner.gpu)
    }

    pub(super) fn forget(&mut self) -> Result<()> {
        self.let_go()?;
        self.runner.experts.supply.host.forget();
        if !self.runner.experts.is_resident() {
            self.runner.experts.clear();
        } else if self.has_reloaded {
            self.lay_out(self.cache_within(0))?;
        }
        Ok(())
    }

    /// Leaves no command that names a buffer, so that dropping one frees it.
    pub(super) fn let_go(&mut self) -> Result<()> {
        self.runner.finish()?;
        self.runner.forget();
        self.program = Default::default();
        self.runner.gpu.wait()
    }

    fn cache_within(&self, bytes: u64) -> Pools {
        let hardware = &self.runner.gpu.hardware;
        Pools::cache(
            &self.model,
            hardware,
            bytes.max(Pools::least_bytes(&self.model, hardware)),
            hardware.usable_bytes(),
        )
    }

    /// By way of the least cache, which stays until the next step if there is no memory for the new one.
    fn replace_experts(&mut self, pools: Pools) -> Result<()> {
        self.let_go()?;
        self.lay_out(self.cache_within(0))?;
        let (is_resident, bytes) = (pools.is_resident, pools.bytes());
        if self.lay_out(Pools { is_resident: false, ..pools }).is_err() {
            // Or every step would try again.
            self.limit = self.host_memory().total() + bytes / 2;
        } else if is_resident {
            self.has_reloaded = true;
            self.runner.experts.make_resident(&mut self.runner.gpu)?;
        }
        Ok(())
    }

    fn lay_out(&mut self, pools: Pools) -> Result<()> {
        self.runner.experts.lay_out(&self.runner.gpu, &self.bindings, pools)?;
        for ((image, buffer), group) in self.weights.images.iter().zip(&self.buffers).zip(&mut self.groups) {
            *group = self.bindings.weights(buffer, image.moe.map(|moe| self.runner.experts.buffer(moe)));
        }
        Ok(())
    }
}
