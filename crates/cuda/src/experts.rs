//! The device's memory for the routed experts. A layer is a mixture of experts, as [`Model::moes`] numbers them.

use std::collections::BTreeSet;

use redlite_backend::Result;
use redlite_model::Model;

use crate::driver::{DeviceMemory, GRANULE};
use crate::image::{Image, Loader};
use crate::stored::expert_stride;

/// The device's cache of experts, in slots for each layer.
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
#[derive(Clone, Copy, Debug)]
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

    /// Device memory for `kept` slots and their overflow area, which holds a layer, since a layer may have no slot.
    pub fn bytes(&self, kept: usize) -> u64 {
        let overflow = if kept < self.count { self.count as u64 * self.largest } else { 0 };
        (kept as u64 * self.slot + overflow).next_multiple_of(GRANULE)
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

/// The slots that layers share if their experts have one size.
///
/// Slots lie in rows, each of which has some of every pool. So the cache grows and shrinks at its end, a row at a time.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    /// Its slots in a row.
    pub across: usize,
    /// Where they start in it, in bytes.
    offset: u64,
    /// Where its part of the device's list of slots starts.
    pub first_slot: usize,
}

/// How far the cache reaches in one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    /// Whether the step may want more than a layer's share of the slots, so that an overflow area follows the rows.
    pub overflows: bool,
}

#[derive(Debug)]
pub struct RoutedMemory {
    /// Absent in a dense model, and between steps while it is being replaced.
    pub memory: Option<DeviceMemory>,
    /// For each layer, the bytes of one expert in every layer before it; last, in all.
    offsets: Vec<u64>,
    pub pools: Vec<Pool>,
    pub pool_of_layer: Vec<usize>,
    pub row_bytes: u64,
    /// The rows that make a slot for each layer.
    rows_in_slot: usize,
    sizes: ExpertSizes,
    pub size: CacheSize,
    /// What may be borrowed from others, who have it at the end of the memory; `None` if the size was asked for.
    borrowed: Option<u64>,
    /// Whether every expert is on the device.
    pub is_resident: bool,
}

impl RoutedMemory {
    pub fn load(loader: &Loader, model: &Model, size: CacheSize, borrowed: Option<u64>) -> Result<Self> {
        let strides: Vec<_> = model.moes().map(|moe| expert_stride(&moe.routed)).collect();
        let mut routed = Self::new(&strides, ExpertSizes::new(model), size, borrowed);
        routed.replace(loader, model, size).map(|()| routed)
    }

    /// With no memory yet.
    fn new(strides: &[u64], sizes: ExpertSizes, size: CacheSize, borrowed: Option<u64>) -> Self {
        let offsets = (0..=strides.len()).map(|layer| strides[..layer].iter().sum()).collect();
        let distinct = Vec::from_iter(BTreeSet::from_iter(strides.iter().copied()));
        let layers_with = |size: u64| strides.iter().filter(|&&stride| stride == size).count();
        let divides_all = |rows: &usize| distinct.iter().all(|&size| layers_with(size).is_multiple_of(*rows));
        let rows_in_slot = (1..=strides.len()).rfind(divides_all).unwrap_or(1);
        let pool = |&size: &u64| {
            let before = strides.iter().filter(|&&stride| stride < size);
            let offset = before.clone().sum::<u64>() / rows_in_slot as u64;
            Pool { across: layers_with(size) / rows_in_slot, offset, first_slot: before.count() * sizes.count }
        };
        Self {
            memory: None,
            offsets,
            pools: distinct.iter().map(pool).collect(),
            pool_of_layer: strides.iter().map(|stride| distinct.partition_point(|size| size < stride)).collect(),
            row_bytes: sizes.slot / rows_in_slot as u64,
            rows_in_slot,
            sizes,
            size,
            borrowed,
            is_resident: false,
        }
    }

    /// Frees the device's slots, and then makes new ones: full if there is one for every expert, and otherwise empty.
    pub fn replace(&mut self, loader: &Loader, model: &Model, size: CacheSize) -> Result<()> {
        (self.memory, self.size, self.is_resident) = (None, size, size.kept == model.experts_per_moe());
        if size.bytes == 0 {
            return Ok(());
        }
        let memory = DeviceMemory::new(loader.gpu, size.bytes + self.borrowed.unwrap_or(0))?;
        if self.is_resident {
            Image::of_experts(model.moes()).upload(loader, memory.start())?;
        }
        self.memory = Some(memory);
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.memory.as_ref().map_or(0, DeviceMemory::bytes)
    }

    pub fn stride(&self, layer: usize) -> u64 {
        self.offsets[layer + 1] - self.offsets[layer]
    }

    /// The extent for a step that wants up to so many experts of a layer, while others use the last `taken` bytes.
    pub fn extent(&self, wanted: usize, taken: u64) -> Extent {
        let most = self.rows_in_slot * if self.borrowed.is_some() { self.sizes.count } else { self.size.kept };
        let rows_in = |bytes: u64| (bytes.checked_div(self.row_bytes).unwrap_or(0) as usize).min(most);
        let free = self.size.bytes + self.borrowed.unwrap_or(0) - taken;
        let overflows = wanted * self.rows_in_slot > rows_in(free);
        // Rounded, so that it seldom moves.
        let overflowing = if overflows { wanted.next_power_of_two().min(self.sizes.count) } else { 0 };
        Extent { rows: rows_in(free - overflowing as u64 * self.sizes.largest), overflows }
    }

    /// The slots of each pool in so many rows.
    pub fn slots(&self, rows: usize) -> Vec<usize> {
        self.pools.iter().map(|pool| pool.across * rows).collect()
    }

    /// The address of a byte of the memory.
    pub fn at(&self, offset: u64) -> u64 {
        self.memory.as_ref().expect("a step has begun").start().0 + offset
    }

    /// The address of a layer's first expert, if every expert is on the device.
    pub fn resident_at(&self, layer: usize) -> u64 {
        self.at(self.size.kept as u64 * self.offsets[layer])
    }

    /// The address of a pool's first slot.
    pub fn pool_at(&self, pool: Pool) -> u64 {
        self.at(pool.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_overlap_neither_each_other_nor_what_others_use() {
        const MIB: u64 = 1 << 20;
        let strides = [3, 2, 2, 2, 3, 2].map(|mebibytes| mebibytes * MIB);
        let sizes = ExpertSizes { count: 24, slot: strides.iter().sum(), largest: 3 * MIB };
        let (size, borrowed) = (sizes.within(100 * MIB), 50 * MIB);
        let routed = RoutedMemory::new(&strides, sizes, size, Some(borrowed));
        for (wanted, taken) in (1..=24).flat_map(|wanted| [0, 9 * MIB, borrowed].map(|taken| (wanted, taken))) {
            let Extent { rows, overflows } = routed.extent(wanted, taken);
            let mut places = Vec::new();
            for ((pool, slots), stride) in routed.pools.iter().zip(routed.slots(rows)).zip([2 * MIB, 3 * MIB]) {
                let layers = strides.iter().filter(|&&other| other == stride).count();
                assert!(overflows || slots >= wanted * layers);
                let starts = (0..slots).map(|slot| [slot / pool.across, slot % pool.across].map(|n| n as u64));
                places.extend(starts.map(|[row, i]| (pool.offset + row * routed.row_bytes + i * stride, stride)));
            }
            places.push((rows as u64 * routed.row_bytes, u64::from(overflows) * wanted as u64 * sizes.largest));
            places.push((size.bytes + borrowed - taken, taken));
            places[..routed.slots(rows).iter().sum()].sort_unstable();
            assert!(places.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0), "{wanted}, {taken}: {places:?}");
        }
        assert_eq!([0, borrowed].map(|taken| routed.extent(2, taken).rows), [21, 14]);
        assert_eq!(RoutedMemory::new(&strides, sizes, size, None).extent(2, 0).rows, 2 * size.kept);
    }
}
