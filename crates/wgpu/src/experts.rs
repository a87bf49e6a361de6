//! The memory of the routed experts on the device: all of them, or a cache. [`Residency`] says which go where.
//!
//! Kernels find an expert through a table of addresses, from which it is struck before its slot is written.
//!
//! A card that can read every expert from the host's memory fetches a short step's misses itself, into spare slots that
//! the cache does not count. The host then adopts each: it trades the spare for the slot that the cache gives up.

mod supply;

use std::collections::BTreeSet;
use std::ops::Range;

use redlite_backend::planner::Backing;
use redlite_backend::{ExpertStats, Result};
use redlite_experts::{Counters, Place, Regions, Reservation, Residency, Slot};
use redlite_gguf::Extent;
use redlite_model::{Model, Moe};
use wgpu::BindGroup;

use self::supply::Supply;
use crate::gpu::{Buffer, Gpu, Payload};
use crate::hardware::SLACK;
use crate::pools::{Pool, Pools, offsets, top_k};
use crate::program::Bindings;
use crate::scratch::{MOST_SPARES, Scratch};

/// For an expert that is not on the device, and for a spare slot that is empty.
const ABSENT: u32 = u32::MAX;
/// One slot in so many is spare: for the 80B in 4 GiB, three times a token's usual misses.
const SLOTS_PER_SPARE: usize = 32;
/// Bytes that are prefetched between two looks at the GPU.
const PREFETCH_BYTES: usize = 8 << 20;

/// One pool's buffer and its slots.
struct Shelf {
    buffer: Buffer,
    as_memory: BindGroup,
    /// The address of each slot, by the cache's number for it.
    slots: Vec<u32>,
    /// Its part of the list of spare slots.
    spares: Range<usize>,
}

/// What a kernel needs to fetch a block's experts.
pub struct Landing {
    pub from: BindGroup,
    pub to: BindGroup,
    pub spares: Range<usize>,
}

/// The experts on the device. A `moe` is a block's number among the MoE blocks.
pub struct Experts {
    model: Model,
    moes: Vec<Moe>,
    /// Experts in each.
    count: usize,
    pools: Pools,
    shelves: Vec<Shelf>,
    pub supply: Supply,
    residency: Residency,
    /// `[moe][expert][matrix]`, as the kernels will see it once the `stale` blocks have been written.
    table: Vec<[u32; 3]>,
    stale: BTreeSet<usize>,
    /// The addresses of the spare slots, and whether the kernels have yet to be told that they are all empty.
    spares: (Vec<u32>, bool),
    /// Of misses that came straight from the file.
    bytes_read: u64,
}

impl Experts {
    /// Empty slots.
    pub fn new(gpu: &Gpu, bindings: &Bindings, model: &Model, pools: Pools, backing: Backing) -> Result<Self> {
        let mut experts = Self {
            model: model.clone(),
            moes: model.moes().cloned().collect(),
            count: model.experts_per_moe(),
            shelves: Vec::new(),
            supply: Supply::new(gpu, bindings, model, backing)?,
            residency: Residency::new(model),
            table: vec![[ABSENT; 3]; model.routed_experts()],
            stale: BTreeSet::new(),
            spares: (Vec::new(), true),
            bytes_read: 0,
            pools: pools.clone(),
        };
        experts.lay_out(gpu, bindings, pools).map(|()| experts)
    }

    /// Replaces the slots by empty ones, or on failure changes nothing. The GPU must be idle.
    pub fn lay_out(&mut self, gpu: &Gpu, bindings: &Bindings, pools: Pools) -> Result<()> {
        let (model, supply, mut spares) = (&self.model, &self.supply, Vec::new());
        let allocate = |&Pool { slots, slot_bytes }: &Pool| {
            let buffer = gpu.weights(slots as u64 * slot_bytes + Regions::ALIGN as u64 + SLACK)?;
            let first = buffer.host().filter(|_| pools.direct).map_or(0, |host| host.align_offset(Regions::ALIGN));
            let mut addresses = (0..slots as u64).map(|slot| (first as u64 + slot * slot_bytes) as u32);
            let start = spares.len();
            if supply.unpinned.is_some() {
                let count = slots.saturating_sub(top_k(model)).div_ceil(SLOTS_PER_SPARE);
                spares.extend(addresses.by_ref().take(count.min(MOST_SPARES * slots / pools.slots())));
            }
            let slots = addresses.collect();
            Ok(Shelf { as_memory: bindings.memory(&buffer), buffer, slots, spares: start..spares.len() })
        };
        self.shelves = pools.pools.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        if pools.direct {
            self.supply.direct.get_or_insert_with(|| Regions::new(self.model.file.clone()));
        }
        (self.pools, self.spares) = (pools, (spares, true));
        self.clear();
        Ok(())
    }

    /// Empties every slot. The GPU must be idle.
    pub fn clear(&mut self) {
        let slots: Vec<_> = self.shelves.iter().map(|shelf| shelf.slots.len()).collect();
        self.residency.lay_out(&self.pools.of_moe, &slots);
        self.table.fill([ABSENT; 3]);
        self.stale.extend(0..self.moes.len());
        self.empty_spares();
    }

    /// Drops what kernels have fetched since the last adoption.
    pub fn empty_spares(&mut self) {
        self.spares.1 = true;
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    /// The bytes of the slots that hold an expert.
    pub fn filled_bytes(&self) -> u64 {
        let filled = |(number, pool): (usize, &Pool)| self.residency.filled_slots(number) as u64 * pool.slot_bytes;
        self.pools.pools.iter().enumerate().map(filled).sum()
    }

    /// Has the cache evict rather than fill more than `bytes`, where it can.
    pub fn fill_at_most(&self, bytes: u64) {
        let share = bytes as f64 / self.pools.bytes() as f64;
        for (number, pool) in self.pools.pools.iter().enumerate() {
            self.residency.fill_up_to(number, (share < 1.0).then_some((share * pool.slots as f64) as usize));
        }
    }

    /// Fills a cache that has a slot for every expert, which then needs no more watching.
    pub fn make_resident(&mut self, gpu: &mut Gpu) -> Result<()> {
        (0..self.moes.len()).try_for_each(|moe| self.load(gpu, moe))?;
        self.pools.is_resident = true;
        Ok(())
    }

    pub fn is_resident(&self) -> bool {
        self.pools.is_resident
    }

    pub fn is_pinned(&self) -> bool {
        self.supply.unpinned.is_some()
    }

    fn shelf(&self, moe: usize) -> &Shelf {
        &self.shelves[self.pools.of_moe[moe]]
    }

    /// The buffer in which a block's experts are.
    pub fn buffer(&self, moe: usize) -> &Buffer {
        &self.shelf(moe).buffer
    }

    /// The most experts of a block that the host can bring at once.
    pub fn slots(&self, moe: usize) -> usize {
        self.residency.slots(moe)
    }

    pub fn landing(&self, moe: usize) -> Option<Landing> {
        let (unpinned, shelf) = (self.supply.unpinned.as_ref()?, self.shelf(moe));
        // With no spare slots, every miss halts the step.
        let (from, spares) = self.supply.pinned(moe).map_or((unpinned, 0..0), |found| (&found.1, shelf.spares.clone()));
        Some(Landing { from: from.clone(), to: shelf.as_memory.clone(), spares })
    }

    /// Reads all of a block's experts to where they stay, on the device or pinned, as part of loading.
    pub fn load(&mut self, gpu: &mut Gpu, moe: usize) -> Result<()> {
        if let Some((buffer, _)) = self.supply.host.pinned_mut().get_mut(moe) {
            return supply::read_moe(&self.model, &self.moes[moe], buffer);
        }
        self.residency.release();
        let reservation = self.fill_slots(gpu, moe, &Vec::from_iter(0..self.count as u32))?;
        self.residency.commit_loaded(moe, reservation.expect("every expert has a slot"));
        Ok(())
    }

    /// Notes what a step's tokens chose in a block, and gives the distinct experts: first those that are here.
    pub fn note(&mut self, moe: usize, chosen: &[u32]) -> Vec<u32> {
        if let Some(store) = self.supply.host.store() {
            store.record(moe, chosen, self.moes[moe].router.top_k);
        }
        self.residency.note(moe, chosen)
    }

    /// Makes sure that some experts are here, and stay until the next call. The GPU must be idle.
    pub fn bring(&mut self, gpu: &mut Gpu, moe: usize, experts: &[u32]) -> Result<()> {
        self.residency.release();
        self.lease(gpu, moe, experts).map(|had_room| assert!(had_room, "no other transaction is open"))
    }

    /// Brings experts into slots that have no lease, and leases them. False if there are too few.
    fn lease(&mut self, gpu: &mut Gpu, moe: usize, experts: &[u32]) -> Result<bool> {
        let Some(reservation) = self.fill_slots(gpu, moe, experts)? else { return Ok(false) };
        if self.supply.pinned(moe).is_none() {
            let misses = reservation.places().iter().filter(|place| !place.hit).count();
            self.bytes_read += (misses * self.moes[moe].routed.expert_bytes()) as u64;
        }
        self.residency.commit(moe, reservation);
        Ok(true)
    }

    fn fill_slots(&mut self, gpu: &mut Gpu, moe: usize, experts: &[u32]) -> Result<Option<Reservation>> {
        let Some(reservation) = self.residency.reserve(moe, experts) else { return Ok(None) };
        let misses: Vec<_> = reservation.places().iter().filter(|place| !place.hit).copied().collect();
        self.fill(gpu, moe, &misses).map(|()| Some(reservation))
    }

    /// Starts on a block's likely experts before its routing is known, for as long as the GPU is busy with the last.
    pub fn prefetch(&mut self, gpu: &mut Gpu, moe: usize) -> Result<()> {
        if let Some(store) = self.supply.host.store() {
            let likely = self.residency.likely(moe);
            if !likely.is_empty() {
                store.prefetch(moe, likely);
            }
        } else if self.pools.direct {
            for some in self.residency.likely(moe).chunks(PREFETCH_BYTES.div_ceil(self.slot_bytes(moe) as usize)) {
                if !self.lease(gpu, moe, some)? || !gpu.is_running() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Takes in what the kernels have fetched, listed by spare slot. The GPU must be idle.
    pub fn adopt(&mut self, arrivals: &[u32]) {
        for (spare, &key) in self.spares.0.iter_mut().zip(arrivals).filter(|(_, key)| **key != ABSENT) {
            let Slot { pool, index } = self.residency.adopt(key as usize / self.count, key % self.count as u32);
            std::mem::swap(&mut self.shelves[pool].slots[index], spare);
            self.spares.1 = true;
        }
    }

    /// Where kernels find an expert's matrices.
    fn entry(&self, moe: usize, expert: u32) -> [u32; 3] {
        let Some(slot) = self.residency.find(moe, expert) else { return [ABSENT; 3] };
        let lead = |extent| if self.pools.direct { Regions::lead(extent) as u64 } else { 0 };
        self.regions_of(moe, Place { expert, slot, hit: true }).map(|(at, extent)| (at + lead(extent)) as u32)
    }

    /// The bytes of a slot that one of a block's experts takes.
    fn slot_bytes(&self, moe: usize) -> u64 {
        offsets(self.moes[moe].routed.tensors(), self.pools.direct).1
    }

    fn address(&self, place: Place) -> u64 {
        self.shelves[place.slot.pool].slots[place.slot.index].into()
    }

    fn regions_of(&self, moe: usize, place: Place) -> [(u64, Extent); 3] {
        supply::regions(&self.moes[moe], place.expert, self.address(place), self.pools.direct)
    }

    fn fill(&self, gpu: &mut Gpu, moe: usize, misses: &[Place]) -> Result<()> {
        let (buffer, regions) = (self.buffer(moe), |place: &Place| self.regions_of(moe, *place));
        match (&self.supply.direct, self.supply.pinned(moe), self.supply.host.store()) {
            (Some(reader), ..) if self.pools.direct => {
                let host = buffer.host().expect("unified memory is mapped");
                let reads =
                    misses.iter().flat_map(regions).map(|(at, extent)| (extent, host.wrapping_add(at as usize)));
                // SAFETY: the regions are aligned parts of reserved slots, and kernels read only those with a lease.
                unsafe { reader.read(reads) }?;
            }
            (_, Some((from, _)), _) => {
                let (from, bytes) = (&from.raw, self.slot_bytes(moe));
                for &place in misses {
                    let at = u64::from(place.expert) * bytes;
                    gpu.copies().copy_buffer_to_buffer(from, at, &buffer.raw, self.address(place), bytes);
                }
            }
            (.., Some(store)) => {
                for some in misses.chunks(store.slots(moe)) {
                    let wanted: Vec<_> = some.iter().map(|place| place.expert).collect();
                    let ready = store.fetch(moe, &wanted).expect("no other fetch is open").wait()?;
                    let mut found: Vec<_> = ready.experts().collect();
                    found.sort_unstable_by_key(|found| found.0);
                    let payloads = |place: &Place| {
                        let matrices = found[found.partition_point(|found| found.0 < place.expert)].1;
                        regions(place).into_iter().zip(matrices).map(|((at, _), bytes)| (at, Payload::Bytes(bytes)))
                    };
                    gpu.write_runs(buffer, &some.iter().map(|place| payloads(place).collect()).collect::<Vec<_>>())?;
                }
            }
            _ => {
                let each = self.pools.pools[self.pools.of_moe[moe]].slot_bytes;
                for run in misses.chunk_by(|&a, &b| self.address(a) + each == self.address(b)) {
                    let payloads = run.iter().flat_map(regions).map(|(at, e)| (at, Payload::File(&self.model.file, e)));
                    gpu.write(buffer, &payloads.collect::<Vec<_>>())?;
                }
            }
        }
        Ok(())
    }

    /// Brings the kernels' table and their list of spare slots up to date.
    pub fn publish(&mut self, gpu: &mut Gpu, tables: &Buffer, ints: &Buffer, scratch: &Scratch) -> Result<()> {
        for key in self.residency.take_changes() {
            self.table[key] = self.entry(key / self.count, (key % self.count) as u32);
            self.stale.insert(key / self.count);
        }
        if let (Some(first), Some(last)) = (self.stale.first(), self.stale.last()) {
            let keys = first * self.count..(last + 1) * self.count;
            gpu.write_words(tables, scratch.slots + 3 * keys.start, &self.table[keys])?;
            self.stale.clear();
        }
        if self.spares.1 {
            gpu.write_words(ints, scratch.arrivals, &[&[ABSENT; MOST_SPARES], &self.spares.0[..]].concat())?;
            self.spares.1 = false;
        }
        Ok(())
    }

    /// Fills a little of the host's cache. False when there is nothing to do.
    pub fn warm(&mut self) -> Result<bool> {
        Ok(self.supply.host.store_mut().map_or(Ok(false), |store| store.warm())?)
    }

    /// Whether each expert is here, as `[moe][expert]`.
    pub fn published(&self) -> Vec<bool> {
        self.residency.published()
    }

    pub fn stats(&self) -> ExpertStats {
        let ((Counters { hits, misses, evictions }, bytes), store) =
            (self.residency.counters([]), self.supply.host.store());
        let bytes_read = store.map_or(self.bytes_read, |store| store.bytes_read());
        let bytes_uploaded = if store.is_some() || self.is_pinned() { bytes } else { 0 };
        ExpertStats { hits, misses, evictions, bytes_read, bytes_uploaded, ..ExpertStats::default() }
    }
}
