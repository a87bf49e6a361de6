//! Pins the slots of the host's cache as it fills them, so that kernels and copies read them in place.

use std::sync::Arc;

use redlite_backend::{Error, Result};
use redlite_experts::Store;
use redlite_model::Model;

use crate::driver::{Gpu, Registered};
use crate::image::ALIGN;

/// Pinned at a time, which takes a few milliseconds.
const CHUNK_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub struct Pins {
    gpu: Arc<Gpu>,
    /// For each of the store's pools: runs of its first slots, each with the number of the slot after it.
    pools: Vec<Vec<(Registered, usize)>>,
    can_grow: bool,
}

fn slots_of(chunks: &[(Registered, usize)]) -> usize {
    chunks.last().map_or(0, |&(_, end)| end)
}

impl Pins {
    pub fn new(gpu: &Arc<Gpu>, model: &Model, store: &Store) -> Self {
        // A matrix lies in its slot as it does in a block of the disk, and kernels copy aligned pieces.
        let mut tensors = model.moes().flat_map(|moe| moe.routed.tensors());
        let can_grow = tensors.all(|tensor| (tensor.extent(0).offset as usize | tensor.bytes()).is_multiple_of(ALIGN));
        Self { gpu: gpu.clone(), pools: store.pools().map(|_| Vec::new()).collect(), can_grow }
    }

    /// Pins all slots that are in use and a few more, as far as the driver will. If `is_idle` it also pins some of
    /// the others, and says whether it did. `settle` waits for all that reads them.
    ///
    /// # Safety
    /// The store must outlive the pins, have no valve, and give back no slot before [`Pins::keep`] has let it go.
    pub unsafe fn follow(
        &mut self,
        store: &Store,
        is_idle: bool,
        mut settle: impl FnMut() -> Result<()>,
    ) -> Result<bool> {
        let mut has_grown = false;
        for (number, (pool, chunks)) in store.pools().zip(&mut self.pools).enumerate() {
            let step = CHUNK_BYTES.div_ceil(pool.slot_bytes);
            let used = if pool.filled > 0 { pool.filled + step / 2 + 1 } else { 0 };
            let wanted = pool.slots.min(used.max(slots_of(chunks) + usize::from(is_idle)));
            while self.can_grow && slots_of(chunks) < wanted {
                has_grown = true;
                let (first, end) = (slots_of(chunks), pool.slots.min(slots_of(chunks) + step));
                let start = pool.start.wrapping_add(first * pool.slot_bytes);
                // SAFETY: these are slots of the store, which the caller keeps.
                match unsafe { Registered::new(&self.gpu, start, (end - first) * pool.slot_bytes) } {
                    Ok(chunk) => chunks.push((chunk, end)),
                    Err(Error::OutOfMemory { reason, .. }) => {
                        tracing::debug!("{reason}, so further misses are copied twice");
                        // The driver needs a little for itself.
                        settle()?;
                        chunks.pop();
                        self.can_grow = false;
                    }
                    Err(error) => return Err(error),
                }
                store.count_as_held(number, slots_of(chunks));
            }
        }
        Ok(has_grown)
    }

    /// Lets go of all but the first so many slots of each pool.
    pub fn keep(&mut self, slots: impl IntoIterator<Item = usize>) {
        self.pools.iter_mut().zip(slots).for_each(|(chunks, slots)| chunks.retain(|&(_, end)| end <= slots));
    }

    /// The share of the slots in use that are pinned.
    pub fn share(&self, store: &Store) -> f64 {
        let counts =
            store.pools().zip(&self.pools).map(|(pool, chunks)| (slots_of(chunks).min(pool.filled), pool.filled));
        let (pinned, filled) = counts.fold((0, 0), |sum, more| (sum.0 + more.0, sum.1 + more.1));
        if filled == 0 { 1.0 } else { pinned as f64 / filled as f64 }
    }

    /// Whether every slot is pinned.
    pub fn is_whole(&self, store: &Store) -> bool {
        store.pools().zip(&self.pools).all(|(pool, chunks)| slots_of(chunks) == pool.slots)
    }

    /// Where kernels find the matrices of an expert of the store, if its slot is pinned.
    pub fn find(&self, [gate, up, down]: [&[u8]; 3]) -> Option<[u64; 3]> {
        let in_chunk =
            |chunk: &Registered| Some([chunk.address_of(gate)?, chunk.address_of(up)?, chunk.address_of(down)?]);
        self.pools.iter().flatten().find_map(|(chunk, _)| in_chunk(chunk))
    }
}
