//! What lies behind the device's slots, and the host memory that it takes.

use redlite_backend::planner::Backing;
use redlite_backend::{Error, Result};
use redlite_experts::{HostTier, ReadMode, Regions, Store};
use redlite_gguf::Extent;
use redlite_model::{Model, Moe};
use wgpu::BindGroup;

use crate::gpu::{Buffer, Gpu, Payload, gather};
use crate::pools::offsets;
use crate::program::Bindings;

/// Where misses come from: a block's pinned buffer, a cache on the host, or else the file.
pub struct Supply {
    pub host: HostTier<(Buffer, BindGroup)>,
    /// If kernels fetch for themselves, what they are given for a block that is not pinned while memory is short.
    pub unpinned: Option<BindGroup>,
    /// Reads the file straight into the slots.
    pub direct: Option<Regions>,
}

/// The addresses of an expert's three regions in a slot, and what goes there.
pub fn regions(moe: &Moe, expert: u32, slot: u64, direct: bool) -> [(u64, Extent); 3] {
    let tensors = moe.routed.tensors();
    let (starts, _) = offsets(tensors, direct);
    std::array::from_fn(|matrix| (slot + starts[matrix], tensors[matrix].extent(expert as usize)))
}

fn pinned_bytes(moe: &Moe) -> u64 {
    offsets(moe.routed.tensors(), false).1 * moe.experts() as u64
}

fn pin(gpu: &Gpu, bindings: &Bindings, bytes: u64) -> Result<(Buffer, BindGroup)> {
    let buffer = gpu.on_host(bytes)?;
    let group = bindings.weights(&buffer, None);
    Ok((buffer, group))
}

/// Reads a block's experts into a buffer that no kernel has been given yet.
pub fn read_moe(model: &Model, moe: &Moe, buffer: &mut Buffer) -> Result<()> {
    let each = pinned_bytes(moe) / moe.experts() as u64;
    let all = (0..moe.experts() as u32).flat_map(|e| regions(moe, e, u64::from(e) * each, false));
    let payloads: Vec<_> = all.map(|(at, extent)| (at, Payload::File(&model.file, extent))).collect();
    // SAFETY: the caller has it alone.
    gather(unsafe { buffer.bytes(0, buffer.raw.size() as usize) }, 0, &payloads)
}

impl Supply {
    pub fn new(gpu: &Gpu, bindings: &Bindings, model: &Model, backing: Backing) -> Result<Self> {
        let mut supply = Self { host: HostTier::new(None), unpinned: None, direct: None };
        let (Backing::Cache(bytes) | Backing::Pinned(bytes)) = backing else { return Ok(supply) };
        let layer = |moe| Ok((pin(gpu, bindings, pinned_bytes(moe))?, pinned_bytes(moe)));
        if matches!(backing, Backing::Pinned(_)) {
            let unpinned = pin(gpu, bindings, 16)?.1;
            if let Ok(layers) = model.moes().map(layer).collect::<Result<_>>() {
                supply.host.pin_all(layers);
                return Ok(Self { unpinned: Some(unpinned), ..supply });
            }
        }
        let store = Store::new(model, bytes, ReadMode::Uncached);
        let store = store.map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() })?;
        Ok(Self { host: HostTier::new(Some(store)), ..supply })
    }

    /// A block's buffer on the host.
    pub fn pinned(&self, moe: usize) -> Option<&(Buffer, BindGroup)> {
        self.host.pinned().get(moe)
    }

    /// Whether [`Supply::fit`] would change buffers, for which the GPU must be idle.
    pub fn must_repin(&self, room: u64) -> bool {
        self.host.pinned().len() != self.host.layers_within(room)
    }

    /// Shrinks to `room`, or grows within it.
    pub fn fit(&mut self, gpu: &Gpu, bindings: &Bindings, model: &Model, room: u64) -> Result<()> {
        self.host.fit(room, |number| {
            let moe = model.moes().nth(number).expect("the model has that many MoE blocks");
            let Ok(mut new) = pin(gpu, bindings, pinned_bytes(moe)) else { return Ok(None) };
            read_moe(model, moe, &mut new.0).map(|()| Some(new))
        })
    }
}
