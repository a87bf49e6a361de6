//! The routed experts on the device: all of them, or a cache.
//!
//! Kernels find an expert through a table of addresses, from which it is struck before its slot is written.
//!
//! A card that can read every expert from the host's memory fetches a short step's misses itself, into spare slots that
//! the cache does not count. The host then adopts each: it trades the spare for the slot that the cache gives up.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use redlite_backend::{Error, ExpertStats, Result};
use redlite_experts::{Cache, Lease, Place, Policy, ReadMode, Regions, Store};
use redlite_gguf::Extent;
use redlite_model::Model;
use wgpu::BindGroup;

use crate::gpu::{Buffer, Gpu, SLACK, Source, gather};
use crate::pools::{Pool, Pools, offsets};
use crate::program::Bindings;
use crate::scratch::{MOST_SPARES, Scratch};

/// For an expert that is not on the device, and for a spare slot that is empty.
const ABSENT: u32 = u32::MAX;
/// One slot in so many is spare: for the 80B in 4 GiB, three times a token's usual misses.
const SLOTS_PER_SPARE: usize = 32;
/// Bytes of guesses that are read between two looks at the GPU.
const GUESS_BYTES: usize = 8 << 20;

/// What lies behind the device's slots.
#[derive(Clone, Copy, Debug)]
pub enum Backing {
    File,
    /// A cache of so many bytes on the host.
    Cache(u64),
    /// Every expert, in memory of the host that the card reads; or if the driver refuses that, such a cache.
    Pinned(u64),
}

/// Where misses come from.
enum Supply {
    /// The file, straight into the slots.
    Direct(Regions),
    /// A cache on the host.
    Host(Box<Store>),
    /// A buffer on the host for each layer.
    Pinned(Vec<(Buffer, BindGroup)>),
    /// The file, by ordinary reads.
    File,
}

impl Supply {
    fn new(gpu: &Gpu, bindings: &Bindings, model: &Model, backing: Backing, direct: bool) -> Result<Self> {
        match backing {
            Backing::File => Ok(if direct { Self::Direct(Regions::new(model.file.clone())) } else { Self::File }),
            Backing::Cache(bytes) => Store::new(model, bytes, ReadMode::Uncached)
                .map(|store| Self::Host(Box::new(store)))
                .map_err(|error| Error::OutOfMemory { bytes, reason: error.to_string() }),
            Backing::Pinned(bytes) => {
                let pin = |layer: &redlite_model::Layer| {
                    let buffer =
                        gpu.on_host(offsets(layer.moe.routed.tensors(), false).1 * model.shape.experts as u64)?;
                    let group = bindings.weights(&buffer, None);
                    Ok((buffer, group))
                };
                let pinned = model.layers.iter().map(pin).collect::<Result<_>>();
                pinned.map(Self::Pinned).or_else(|_| Self::new(gpu, bindings, model, Backing::Cache(bytes), direct))
            }
        }
    }
}

/// One pool's buffer and its slots.
struct Shelf {
    buffer: Buffer,
    as_memory: BindGroup,
    /// By the cache's number for a slot: its address, and `layer × experts + expert`.
    slots: Vec<(u32, Option<usize>)>,
    /// Its part of the list of spare slots.
    spares: Range<usize>,
}

/// What a kernel needs to fetch a layer's experts.
pub struct Landing {
    pub from: BindGroup,
    pub to: BindGroup,
    pub spares: Range<usize>,
}

/// The experts on the device.
pub struct Experts {
    model: Model,
    pools: Pools,
    shelves: Vec<Shelf>,
    supply: Supply,
    cache: Cache,
    /// What kernels may be reading, and what has been guessed.
    leases: Vec<Lease>,
    /// `[layer][expert][matrix]`, as the kernels will see it once the `stale` layers have been written.
    table: Vec<[u32; 3]>,
    stale: BTreeSet<usize>,
    /// The addresses of the spare slots, and whether the kernels have yet to be told that they are all empty.
    spares: (Vec<u32>, bool),
    /// How often each expert has been chosen.
    uses: Vec<u64>,
    /// How many distinct experts the last layer that was noted chose, if they fitted together.
    last_wanted: usize,
    stats: ExpertStats,
}

impl Experts {
    /// Empty slots.
    pub fn new(gpu: &Gpu, bindings: &Bindings, model: &Model, pools: Pools, backing: Backing) -> Result<Self> {
        let (supply, mut spares) = (Supply::new(gpu, bindings, model, backing, pools.direct)?, Vec::new());
        let allocate = |&Pool { slots, slot_bytes }: &Pool| {
            let buffer = gpu.weights(slots as u64 * slot_bytes + Regions::ALIGN as u64 + SLACK)?;
            let first = buffer.host().filter(|_| pools.direct).map_or(0, |host| host.align_offset(Regions::ALIGN));
            let mut addresses = (0..slots as u64).map(|slot| (first as u64 + slot * slot_bytes) as u32);
            let start = spares.len();
            if let Supply::Pinned(_) = supply {
                let count = slots.saturating_sub(model.shape.top_k).div_ceil(SLOTS_PER_SPARE);
                spares.extend(addresses.by_ref().take(count.min(MOST_SPARES * slots / pools.slots())));
            }
            let slots = addresses.map(|address| (address, None)).collect();
            Ok(Shelf { as_memory: bindings.memory(&buffer), buffer, slots, spares: start..spares.len() })
        };
        let shelves = pools.pools.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let slots: Vec<_> = shelves.iter().map(|shelf| shelf.slots.len()).collect();
        let all = model.layers.len() * model.shape.experts;
        Ok(Self {
            model: model.clone(),
            shelves,
            supply,
            cache: Cache::new(&pools.of_layer, model.shape.experts, &slots, Policy::default()),
            leases: Vec::new(),
            table: vec![[ABSENT; 3]; all],
            stale: (0..model.layers.len()).collect(),
            spares: (spares, true),
            uses: vec![0; all],
            last_wanted: 0,
            stats: ExpertStats::default(),
            pools,
        })
    }

    pub fn is_resident(&self) -> bool {
        self.pools.is_resident
    }

    pub fn is_pinned(&self) -> bool {
        matches!(self.supply, Supply::Pinned(_))
    }

    fn shelf(&self, layer: usize) -> &Shelf {
        &self.shelves[self.pools.of_layer[layer]]
    }

    /// The buffer in which a layer's experts are.
    pub fn buffer(&self, layer: usize) -> &Buffer {
        &self.shelf(layer).buffer
    }

    /// The most experts of a layer that the host can bring at once.
    pub fn slots(&self, layer: usize) -> usize {
        self.shelf(layer).slots.len()
    }

    pub fn landing(&self, layer: usize) -> Option<Landing> {
        let (Supply::Pinned(layers), shelf) = (&self.supply, self.shelf(layer)) else { return None };
        Some(Landing { from: layers[layer].1.clone(), to: shelf.as_memory.clone(), spares: shelf.spares.clone() })
    }

    /// Reads all of a layer's experts to where they stay, on the device or pinned, as part of loading.
    pub fn load_layer(&mut self, gpu: &mut Gpu, layer: usize) -> Result<()> {
        let all = 0..self.model.shape.experts as u32;
        if let Supply::Pinned(layers) = &self.supply {
            let (buffer, bytes) = (&layers[layer].0, self.slot_bytes(layer));
            let regions = all.flat_map(|expert| self.regions(layer, expert, u64::from(expert) * bytes));
            let sources: Vec<_> = regions.map(|(at, extent)| (at, Source::File(&self.model.file, extent))).collect();
            // SAFETY: no kernel has been given the buffer yet.
            return gather(unsafe { buffer.bytes(0, buffer.raw.size() as usize) }, 0, &sources);
        }
        self.bring(gpu, layer, &Vec::from_iter(all))?;
        self.stats = ExpertStats::default();
        Ok(())
    }

    /// Notes what a step's tokens chose in a layer, and gives the distinct experts: first those that are here.
    pub fn note(&mut self, layer: usize, chosen: &[u32]) -> Vec<u32> {
        let (top_k, first) = (self.model.shape.top_k, layer * self.model.shape.experts);
        if !self.is_resident() {
            self.cache.record(layer, chosen, top_k);
            chosen.iter().for_each(|&expert| self.uses[first + expert as usize] += 1);
        }
        if let Supply::Host(store) = &self.supply {
            store.record(layer, chosen, top_k);
        }
        let is_absent = |expert: u32| !self.pools.is_resident && self.table[first + expert as usize][0] == ABSENT;
        let mut distinct = chosen.to_vec();
        distinct.sort_unstable_by_key(|&expert| (is_absent(expert), expert));
        distinct.dedup();
        self.stats.hits += distinct.partition_point(|&expert| !is_absent(expert)) as u64;
        self.last_wanted = if distinct.len() <= self.slots(layer) { distinct.len() } else { 0 };
        distinct
    }

    /// Makes sure that some experts are here, and stay until the next call. The GPU must be idle.
    pub fn bring(&mut self, gpu: &mut Gpu, layer: usize, experts: &[u32]) -> Result<()> {
        self.leases.clear();
        self.lease(gpu, layer, experts).map(|had_room| assert!(had_room, "no other transaction is open"))
    }

    /// Brings experts into slots that have no lease, and leases them. False if there are too few.
    fn lease(&mut self, gpu: &mut Gpu, layer: usize, experts: &[u32]) -> Result<bool> {
        let Some(reservation) = self.cache.prepare(layer, experts) else { return Ok(false) };
        let misses: Vec<_> = reservation.places().iter().filter(|place| !place.hit).copied().collect();
        misses.iter().for_each(|&place| self.strike(place));
        self.fill(gpu, layer, &misses)?;
        self.leases.push(reservation.commit());
        misses.iter().for_each(|&place| self.enter(layer, place));
        Ok(true)
    }

    /// Starts on a layer's experts before its routing is known, if the last layer wanted so many that a guess is
    /// likelier right than wrong. The most used come first, for as long as the GPU is busy with that last layer.
    pub fn read_ahead(&mut self, gpu: &mut Gpu, layer: usize) -> Result<()> {
        let (count, first) = (self.model.shape.experts, layer * self.model.shape.experts);
        if layer == 0 || 2 * self.last_wanted < count || self.is_pinned() {
            return Ok(());
        }
        let mut guesses: Vec<_> = (0..count as u32).filter(|&e| self.table[first + e as usize][0] == ABSENT).collect();
        guesses.sort_by_key(|&expert| Reverse(self.uses[first + expert as usize]));
        guesses.truncate(self.last_wanted.min(self.slots(layer) / 4));
        if let Supply::Host(store) = &self.supply {
            store.prefetch(layer, guesses);
        } else if self.pools.direct {
            for some in guesses.chunks(GUESS_BYTES.div_ceil(self.slot_bytes(layer) as usize)) {
                if !self.lease(gpu, layer, some)? || !gpu.is_running() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Takes in what the kernels have fetched, listed by spare slot. The GPU must be idle.
    pub fn adopt(&mut self, arrivals: &[u32]) {
        let count = self.model.shape.experts;
        for (spare, &key) in arrivals[..self.spares.0.len()].iter().enumerate().filter(|(_, key)| **key != ABSENT) {
            self.leases.clear();
            let (layer, expert) = (key as usize / count, key % count as u32);
            let lease = self.cache.prepare(layer, &[expert]).expect("no other transaction is open").commit();
            let place = lease.places()[0];
            self.strike(place);
            std::mem::swap(&mut self.shelves[place.slot.pool].slots[place.slot.index].0, &mut self.spares.0[spare]);
            self.enter(layer, place);
            self.spares.1 = true;
        }
    }

    /// Strikes a slot's old expert from the table.
    fn strike(&mut self, place: Place) {
        if let Some(key) = self.shelves[place.slot.pool].slots[place.slot.index].1.take() {
            self.table[key] = [ABSENT; 3];
            self.stale.insert(key / self.model.shape.experts);
        }
    }

    /// Enters an expert that has arrived in the table.
    fn enter(&mut self, layer: usize, place: Place) {
        let key = layer * self.model.shape.experts + place.expert as usize;
        self.shelves[place.slot.pool].slots[place.slot.index].1 = Some(key);
        let lead = |extent| if self.pools.direct { Regions::lead(extent) as u64 } else { 0 };
        self.table[key] = self.regions_of(layer, place).map(|(at, extent)| (at + lead(extent)) as u32);
        self.stale.insert(layer);
        self.stats.misses += 1;
        self.stats.bytes_read += self.model.layers[layer].moe.routed.expert_bytes() as u64;
    }

    /// The bytes of a slot that one of a layer's experts takes.
    fn slot_bytes(&self, layer: usize) -> u64 {
        offsets(self.model.layers[layer].moe.routed.tensors(), self.pools.direct).1
    }

    fn address(&self, place: Place) -> u64 {
        self.shelves[place.slot.pool].slots[place.slot.index].0.into()
    }

    /// The addresses of an expert's three regions in a slot, and what goes there.
    fn regions(&self, layer: usize, expert: u32, slot: u64) -> [(u64, Extent); 3] {
        let tensors = self.model.layers[layer].moe.routed.tensors();
        let (starts, _) = offsets(tensors, self.pools.direct);
        std::array::from_fn(|matrix| (slot + starts[matrix], tensors[matrix].extent(expert as usize)))
    }

    fn regions_of(&self, layer: usize, place: Place) -> [(u64, Extent); 3] {
        self.regions(layer, place.expert, self.address(place))
    }

    fn fill(&self, gpu: &mut Gpu, layer: usize, misses: &[Place]) -> Result<()> {
        let (buffer, regions) = (self.buffer(layer), |place: &Place| self.regions_of(layer, *place));
        match &self.supply {
            Supply::Direct(reader) => {
                let host = buffer.host().expect("unified memory is mapped");
                let reads =
                    misses.iter().flat_map(regions).map(|(at, extent)| (extent, host.wrapping_add(at as usize)));
                // SAFETY: the regions are aligned parts of reserved slots, and kernels read only those with a lease.
                unsafe { reader.read(reads) }?;
            }
            Supply::File => {
                for run in misses.chunk_by(|a, b| a.slot.index + 1 == b.slot.index) {
                    let sources = run.iter().flat_map(regions).map(|(at, e)| (at, Source::File(&self.model.file, e)));
                    gpu.write(buffer, &sources.collect::<Vec<_>>())?;
                }
            }
            Supply::Pinned(layers) => {
                let (from, bytes) = (&layers[layer].0.raw, self.slot_bytes(layer));
                for &place in misses {
                    let at = u64::from(place.expert) * bytes;
                    gpu.copies().copy_buffer_to_buffer(from, at, &buffer.raw, self.address(place), bytes);
                }
            }
            Supply::Host(store) => {
                for some in misses.chunks(store.slots(layer)) {
                    let wanted: Vec<_> = some.iter().map(|place| place.expert).collect();
                    let ready = store.fetch(layer, &wanted).expect("no other fetch is open").wait()?;
                    let mut found: Vec<_> = ready.experts().collect();
                    found.sort_unstable_by_key(|found| found.0);
                    let sources = |place: &Place| {
                        let matrices = found[found.partition_point(|found| found.0 < place.expert)].1;
                        regions(place).into_iter().zip(matrices).map(|((at, _), bytes)| (at, Source::Bytes(bytes)))
                    };
                    gpu.write_runs(buffer, &some.iter().map(|place| sources(place).collect()).collect::<Vec<_>>())?;
                }
            }
        }
        Ok(())
    }

    /// Brings the kernels' table and their list of spare slots up to date.
    pub fn publish(&mut self, gpu: &mut Gpu, tables: &Buffer, ints: &Buffer, scratch: &Scratch) -> Result<()> {
        if let (Some(first), Some(last)) = (self.stale.first(), self.stale.last()) {
            let keys = first * self.model.shape.experts..(last + 1) * self.model.shape.experts;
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
        if let Supply::Host(store) = &mut self.supply { Ok(store.warm()?) } else { Ok(false) }
    }

    /// Whether each expert is here, as `[layer][expert]`.
    pub fn published(&self) -> Vec<bool> {
        self.cache.published()
    }

    pub fn stats(&self) -> ExpertStats {
        let moved = self.stats.bytes_read;
        let (bytes_read, bytes_uploaded) = match &self.supply {
            Supply::Host(store) => (store.bytes_read(), moved),
            Supply::Pinned(_) => (0, moved),
            Supply::Direct(_) | Supply::File => (moved, 0),
        };
        ExpertStats { bytes_read, bytes_uploaded, evictions: self.cache.counters().evictions, ..self.stats }
    }
}
