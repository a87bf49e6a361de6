//! What lies behind the device's slots, and the host memory that it takes.

use redlite_backend::planner::Backing;
use redlite_backend::{Error, Result};
use redlite_experts::{ReadMode, Regions, Store};
use redlite_gguf::Extent;
use redlite_model::{Model, Moe};
use wgpu::BindGroup;

use crate::gpu::{Buffer, Gpu, Payload, gather};
use crate::pools::offsets;
use crate::program::Bindings;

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

/// A buffer on the host for each block. While memory is short the last blocks have none, and use the file.
pub struct Pinned {
    pub moes: Vec<(Buffer, BindGroup)>,
    /// What kernels are given for those.
    pub nothing: BindGroup,
    /// How many have stayed since loading.
    original: usize,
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

/// How many of the first MoE blocks can be pinned in some memory.
fn moes_within(model: &Model, mut room: u64) -> usize {
    model.moes().take_while(|moe| room.checked_sub(pinned_bytes(moe)).map(|left| room = left).is_some()).count()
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
        match backing {
            Backing::File => Ok(Self::File),
            Backing::Cache(bytes) => Store::new(model, bytes, ReadMode::Uncached)
                .map(|store| Self::Host(Box::new(store)))
                .map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() }),
            Backing::Pinned(bytes) => {
                let (original, nothing) = (model.moes().count(), pin(gpu, bindings, 16)?.1);
                match model.moes().map(|moe| pin(gpu, bindings, pinned_bytes(moe))).collect() {
                    Ok(moes) => Ok(Self::Pinned(Pinned { moes, nothing, original })),
                    Err(_) => Self::new(gpu, bindings, model, Backing::Cache(bytes)),
                }
            }
        }
    }

    /// A block's buffer on the host.
    pub fn pinned(&self, moe: usize) -> Option<&(Buffer, BindGroup)> {
        if let Self::Pinned(pinned) = self { pinned.moes.get(moe) } else { None }
    }

    pub fn host_bytes(&self) -> u64 {
        match self {
            Self::Host(store) => store.held_bytes(),
            Self::Pinned(pinned) => pinned.moes.iter().map(|moe| moe.0.raw.size()).sum(),
            Self::Direct(_) | Self::File => 0,
        }
    }

    /// Whether [`Supply::fit`] would change buffers, for which the GPU must be idle.
    pub fn must_repin(&self, model: &Model, room: u64) -> bool {
        matches!(self, Self::Pinned(pinned) if pinned.moes.len() != moes_within(model, room))
    }

    /// Shrinks to `room`, or grows within it. It pins one block at a time, so that no step waits long.
    pub fn fit(&mut self, gpu: &Gpu, bindings: &Bindings, model: &Model, room: u64) -> Result<()> {
        match self {
            Self::Host(store) => store.resize(room),
            Self::Pinned(Pinned { moes, original, .. }) => {
                let (next, wanted) = (moes.len(), moes_within(model, room));
                moes.truncate(wanted);
                *original = wanted.min(*original);
                if let Some(moe) = model.moes().take(wanted).nth(next)
                    && let Ok(mut new) = pin(gpu, bindings, pinned_bytes(moe))
                {
                    read_moe(model, moe, &mut new.0)?;
                    moes.push(new);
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
            Self::Pinned(pinned) => pinned.moes.truncate(pinned.original),
            Self::Direct(_) | Self::File => {}
        }
    }
}
