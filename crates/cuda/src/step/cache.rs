//! The launches that bring a mixture's experts to the device, or their results from the CPU.

use redlite_backend::Result;

use super::{Encoder, Loaded, one_block};
use crate::abi::{Choose, Merge, Place, Ptr};
use crate::driver::{Kernel, LaunchConfig};
use crate::queue::Release;
use crate::shared_memory::choice_bytes;
use crate::weights::{BlockWeights, MoeWeights};

const PLACE: Kernel<Place> = Kernel::new("place");
const MERGE: Kernel<Merge> = Kernel::new("merge");

const MERGE_THREADS: usize = 1024;

impl Encoder<'_> {
    /// Brings the experts that the step wants to the device, and gives their addresses.
    pub(super) fn gather(&mut self, block: &BlockWeights, moe: &MoeWeights, choose: Choose) -> Result<Ptr<u64>> {
        let Loaded { model, scratch, routed, geometry, .. } = self.loaded;
        let (layer, experts, tokens, routes) = (moe.number, moe.experts(), self.outline.tokens, self.routes(moe));
        let pool = routed.pools[routed.pool_of_layer[layer]];
        let supply = self.supply.as_mut().expect("a cache has one behind it");
        let place = Place {
            routes,
            choose,
            table: scratch.table,
            slots: scratch.slots.at(pool.first_slot),
            offers: scratch.offers,
            log: scratch.log,
            addresses: scratch.addresses,
            transfers: scratch.transfers,
            sources: supply.sources(layer),
            traffic: scratch.traffic,
            mailbox: supply.mailbox(),
            share: if self.outline.is_split { scratch.shares.at(layer) } else { Ptr::NULL },
            inputs: scratch.normed,
            zeros_at: scratch.zeros.0,
            pool_at: routed.pool_at(pool),
            row_bytes: routed.row_bytes,
            stride: routed.stride(layer),
            across: pool.across as u32,
            mixture: layer as i32,
            experts: experts as i32,
            input_bytes: (tokens * model.shape.hidden * geometry.activation_bytes()) as i32,
            waits: self.is_captured.into(),
            scale: block.scale,
        };
        self.queue.part = "cache";
        self.queue.launch(PLACE, one_block(16 * experts + choice_bytes(experts)), Release::Early, &place)?;
        supply.fetch(self.queue, layer, self.is_captured).map(|()| scratch.addresses)
    }

    /// In a step that is split, adds the CPU's part of a mixture, whose other experts have been launched.
    pub(super) fn merge(&mut self, moe: &MoeWeights) -> Result<()> {
        let Loaded { model, scratch, .. } = self.loaded;
        let Some(supply) = self.supply.as_mut().filter(|_| self.outline.is_split) else { return Ok(()) };
        if !self.is_captured && !supply.compute(self.queue, moe.number)? {
            return Ok(());
        }
        let len = self.outline.tokens * model.shape.hidden;
        let (traffic, residual, waits) = (scratch.traffic, scratch.branch, self.is_captured.into());
        let merge = Merge { traffic, mailbox: supply.mailbox(), residual, len: len as i32, waits };
        let blocks = if self.is_captured { 1 } else { len.div_ceil(4 * MERGE_THREADS) };
        self.queue.part = "CPU's experts";
        self.queue.launch(MERGE, LaunchConfig::new([blocks, 1, 1], MERGE_THREADS), Release::Early, &merge)
    }
}
