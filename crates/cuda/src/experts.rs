//! The memory of the routed experts: on the device, and behind its cache. A layer is a mixture of
//! experts, as [`Model::moes`] numbers them.

use redlite_backend::Result;
use redlite_model::Model;

use crate::driver::{DeviceMemory, GRANULE};
use crate::host::HostTier;
use crate::image::{Image, Loader};
use crate::stored::expert_stride;

/// The device's cache of experts. Every layer has the same number of slots, each the size of its experts.
///
/// A long step wants more of a layer's experts than it has slots, and the rest pass through an overflow area.
/// Short steps use that area for further slots, which it lends until the next long one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheSize {
    pub kept: usize,
    pub lent: usize,
    pub bytes: u64,
}

/// The sizes of a model's experts.
pub struct ExpertSizes {
    pub count: usize,
    /// Of one expert in every layer.
    pub slot: u64,
    pub largest: u64,
}

impl ExpertSizes {
    pub fn new(model: &Model) -> Self {
        let strides = model.moes().map(|moe| expert_stride(&moe.routed));
        Self { count: model.experts_per_moe(), slot: strides.clone().sum(), largest: strides.max().unwrap_or(0) }
    }

    pub fn all(&self) -> u64 {
        self.count as u64 * self.slot
    }

    /// The slots of each layer that some bytes hold.
    pub fn slots_in(&self, bytes: u64) -> usize {
        (bytes.checked_div(self.slot).unwrap_or(0) as usize).min(self.count)
    }

    /// Device memory for `kept` slots and their overflow area.
    pub fn bytes(&self, kept: usize) -> u64 {
        (kept as u64 * self.slot + (self.count - kept) as u64 * self.largest).next_multiple_of(GRANULE)
    }

    /// The largest cache in `room`, or else the least.
    pub fn within(&self, room: u64) -> CacheSize {
        self.fill(room.max(self.bytes(0)))
    }

    /// The largest cache in `room`, which is at least `bytes(0)`.
    fn fill(&self, room: u64) -> CacheSize {
        let kept = (0..=self.count).rev().find(|&kept| self.bytes(kept) <= room).unwrap_or(0);
        let bytes = if kept == self.count { self.bytes(kept) } else { room / GRANULE * GRANULE };
        CacheSize { kept, lent: self.slots_in(bytes) - kept, bytes }
    }
}

#[derive(Debug)]
pub struct RoutedMemory {
    /// Absent in a dense model, and between steps while it is being replaced.
    pub memory: Option<DeviceMemory>,
    /// For each layer, the bytes of one expert in every layer before it; last, in all.
    offsets: Vec<u64>,
    pub size: CacheSize,
    is_resident: bool,
    /// Absent if every expert stays on the device, whatever happens.
    pub host: Option<HostTier>,
}

impl RoutedMemory {
    /// `behind` is the size of the host's cache.
    pub fn load(loader: &Loader, model: &Model, size: CacheSize, behind: Option<u64>) -> Result<Self> {
        let mut offsets = vec![0];
        for moe in model.moes() {
            offsets.push(offsets[offsets.len() - 1] + expert_stride(&moe.routed));
        }
        let host = behind.map(|bytes| HostTier::new(loader, model, bytes)).transpose()?;
        let mut routed = Self { memory: None, offsets, size, is_resident: false, host };
        routed.replace(loader, model, size).map(|()| routed)
    }

    /// Frees the device's slots, and then makes new ones: full if there is one for every expert, and otherwise empty.
    pub fn replace(&mut self, loader: &Loader, model: &Model, size: CacheSize) -> Result<()> {
        (self.memory, self.size, self.is_resident) = (None, size, size.kept == model.experts_per_moe());
        if size.bytes == 0 {
            return Ok(());
        }
        let memory = DeviceMemory::new(loader.gpu, size.bytes)?;
        if self.is_resident {
            Image::of_experts(model.moes()).upload(loader, memory.start())?;
        }
        self.memory = Some(memory);
        Ok(())
    }

    /// The size of the device's cache and what serves its misses, unless every expert is on the device.
    pub fn cache(&self) -> Option<(CacheSize, &HostTier)> {
        self.host.as_ref().filter(|_| !self.is_resident).map(|host| (self.size, host))
    }

    pub fn bytes(&self) -> u64 {
        self.memory.as_ref().map_or(0, DeviceMemory::bytes)
    }

    pub fn stride(&self, layer: usize) -> u64 {
        self.offsets[layer + 1] - self.offsets[layer]
    }

    /// The address of a layer's first slot.
    pub fn kept_at(&self, layer: usize) -> u64 {
        self.memory.as_ref().expect("a step has begun").start().0 + self.size.kept as u64 * self.offsets[layer]
    }

    pub fn overflow_at(&self) -> u64 {
        self.kept_at(self.offsets.len() - 1)
    }

    /// The address of a layer's first slot in the overflow area.
    pub fn lent_at(&self, layer: usize) -> u64 {
        self.overflow_at() + self.size.lent as u64 * self.offsets[layer]
    }
}
