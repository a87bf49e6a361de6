//! The memory of the routed experts: on the device, and behind its cache.

use redlite_backend::Result;
use redlite_model::Model;

use crate::driver::DeviceMemory;
use crate::host::HostTier;
use crate::image::{Image, Loader};
use crate::plan::CacheSize;
use crate::weights::expert_stride;

#[derive(Debug)]
pub struct RoutedMemory {
    /// Absent only between steps, while it is being replaced.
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
        for layer in &model.layers {
            offsets.push(offsets[offsets.len() - 1] + expert_stride(&layer.moe.routed));
        }
        let host = behind.map(|bytes| HostTier::new(loader, model, bytes)).transpose()?;
        let mut routed = Self { memory: None, offsets, size, is_resident: false, host };
        routed.replace(loader, model, size).map(|()| routed)
    }

    /// Frees the device's slots, and then makes new ones: full if there is one for every expert, and otherwise empty.
    pub fn replace(&mut self, loader: &Loader, model: &Model, size: CacheSize) -> Result<()> {
        (self.memory, self.size, self.is_resident) = (None, size, size.kept == model.shape.experts);
        let memory = DeviceMemory::new(loader.gpu, size.bytes)?;
        if self.is_resident {
            Image::of_experts(&model.layers, model).upload(loader, memory.start())?;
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
