//! What lies behind the device's slots, and the host memory that it takes.

use redlite_backend::{Error, Result};
use redlite_experts::{ReadMode, Regions, Store};
use redlite_gguf::Extent;
use redlite_model::Model;
use wgpu::BindGroup;

use crate::gpu::{Buffer, Gpu, Source, gather};
use crate::pools::offsets;
use crate::program::Bindings;

/// What the plan puts behind the device's slots.
#[derive(Clone, Copy, Debug)]
pub enum Backing {
    File,
    /// A cache of so many bytes on the host.
    Cache(u64),
    /// Every expert, in memory of the host that the card reads; or if the driver refuses that, such a cache.
    Pinned(u64),
}

/// Where misses come from.
pub enum Supply {
    /// The file, straight into the slots.
    Direct(Regions),
    /// A cache on the host.
    Host(Box<Store>),
    Pinned(Pinned),
    /// The file, by ordinary reads.
    File,
}

/// A buffer on the host for each layer. While memory is short the last layers have none, and use the file.
pub struct Pinned {
    pub layers: Vec<(Buffer, BindGroup)>,
    /// What kernels are given for those.
    pub nothing: BindGroup,
    /// How many have stayed since loading.
    original: usize,
}

/// The addresses of an expert's three regions in a slot, and what goes there.
pub fn regions(model: &Model, layer: usize, expert: u32, slot: u64, direct: bool) -> [(u64, Extent); 3] {
    let tensors = model.layers[layer].moe.routed.tensors();
    let (starts, _) = offsets(tensors, direct);
    std::array::from_fn(|matrix| (slot + starts[matrix], tensors[matrix].extent(expert as usize)))
}

fn pinned_bytes(model: &Model, layer: usize) -> u64 {
    offsets(model.layers[layer].moe.routed.tensors(), false).1 * model.shape.experts as u64
}

/// How many of the first layers can be pinned in some memory.
fn layers_within(model: &Model, mut room: u64) -> usize {
    let fits = |&layer: &usize| room.checked_sub(pinned_bytes(model, layer)).map(|left| room = left).is_some();
    (0..model.layers.len()).take_while(fits).count()
}

fn pin(gpu: &Gpu, bindings: &Bindings, bytes: u64) -> Result<(Buffer, BindGroup)> {
    let buffer = gpu.on_host(bytes)?;
    let group = bindings.weights(&buffer, None);
    Ok((buffer, group))
}

/// Reads a layer's experts into a buffer that no kernel has been given yet.
pub fn read_layer(model: &Model, layer: usize, buffer: &mut Buffer) -> Result<()> {
    let each = pinned_bytes(model, layer) / model.shape.experts as u64;
    let all = (0..model.shape.experts as u32).flat_map(|e| regions(model, layer, e, u64::from(e) * each, false));
    let sources: Vec<_> = all.map(|(at, extent)| (at, Source::File(&model.file, extent))).collect();
    // SAFETY: the caller has it alone.
    gather(unsafe { buffer.bytes(0, buffer.raw.size() as usize) }, 0, &sources)
}

impl Supply {
    pub fn new(gpu: &Gpu, bindings: &Bindings, model: &Model, backing: Backing) -> Result<Self> {
        match backing {
            Backing::File => Ok(Self::File),
            Backing::Cache(bytes) => Store::new(model, bytes, ReadMode::Uncached)
                .map(|store| Self::Host(Box::new(store)))
                .map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() }),
            Backing::Pinned(bytes) => {
                let (original, nothing) = (model.layers.len(), pin(gpu, bindings, 16)?.1);
                match (0..original).map(|layer| pin(gpu, bindings, pinned_bytes(model, layer))).collect() {
                    Ok(layers) => Ok(Self::Pinned(Pinned { layers, nothing, original })),
                    Err(_) => Self::new(gpu, bindings, model, Backing::Cache(bytes)),
                }
            }
        }
    }

    /// A layer's buffer on the host.
    pub fn pinned(&self, layer: usize) -> Option<&(Buffer, BindGroup)> {
        if let Self::Pinned(pinned) = self { pinned.layers.get(layer) } else { None }
    }

    pub fn host_bytes(&self) -> u64 {
        match self {
            Self::Host(store) => store.held_bytes(),
            Self::Pinned(pinned) => pinned.layers.iter().map(|layer| layer.0.raw.size()).sum(),
            Self::Direct(_) | Self::File => 0,
        }
    }

    /// Whether [`Supply::fit`] would change buffers, for which the GPU must be idle.
    pub fn must_repin(&self, model: &Model, room: u64) -> bool {
        matches!(self, Self::Pinned(pinned) if pinned.layers.len() != layers_within(model, room))
    }

    /// Shrinks to `room`, or grows within it. It pins one layer at a time, so that no step waits long.
    pub fn fit(&mut self, gpu: &Gpu, bindings: &Bindings, model: &Model, room: u64) -> Result<()> {
        match self {
            Self::Host(store) => store.resize(room),
            Self::Pinned(Pinned { layers, original, .. }) => {
                let (next, wanted) = (layers.len(), layers_within(model, room));
                layers.truncate(wanted);
                *original = wanted.min(*original);
                if next < wanted
                    && let Ok(mut new) = pin(gpu, bindings, pinned_bytes(model, next))
                {
                    read_layer(model, next, &mut new.0)?;
                    layers.push(new);
                }
            }
            Self::Direct(_) | Self::File => {}
        }
        Ok(())
    }

    /// Drops what was read after loading. The GPU must be idle.
    pub fn forget(&mut self) {
        match self {
            Self::Host(store) => store.forget(),
            Self::Pinned(pinned) => pinned.layers.truncate(pinned.original),
            Self::Direct(_) | Self::File => {}
        }
    }
}
