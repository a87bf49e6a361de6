//! A cache whose slots are in host memory, filled from the model's file.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use redlite_gguf::Error;
use redlite_model::{Model, RoutedExperts};

use crate::arenas::{Arena, Arenas, HUGE_PAGE};
use crate::layout::region_bytes;
use crate::pace::{Filler, Pace};
use crate::reader::{Priority, Read, Reader, Ticket, lead};
use crate::{Cache, Counters, Lease, Place, Policy, ReadMode, Reservation, SlotLayout};

/// Huge pages that are provided before their cost is weighed again.
const GROWTH_PAGES: usize = 32;
/// Bytes read by one call of [`Store::warm`]: enough to fill the disk's queue, and over in a moment.
const WARM_BYTES: usize = 64 << 20;

/// Calls a function with each number below a count, on any threads.
type Spread<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync));

/// Routed experts in a bounded amount of host memory.
#[derive(Debug)]
pub struct Store {
    /// Prefetches under way, one expert each.
    ahead: RefCell<Vec<Filling>>,
    layout: SlotLayout,
    layers: Vec<RoutedExperts>,
    experts_per_layer: usize,
    reader: Reader,
    arenas: Arc<Arenas>,
    slots: Vec<usize>,
    pace: RefCell<Pace>,
    waited: Cell<Duration>,
}

/// Where the slots of one of a store's pools are. Empty ones are taken from the lowest up.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PoolMemory {
    pub start: *mut u8,
    /// A whole number of pages of 4 KiB.
    pub slot_bytes: usize,
    pub slots: usize,
    /// How many of them are in use.
    pub filled: usize,
}

/// A transaction and the reads that fill it.
#[derive(Debug)]
struct Filling {
    /// First, so that an abort waits for the reads before it frees their slots.
    ticket: Ticket,
    reservation: Reservation,
    layer: usize,
    /// Keeps the slots mapped for as long as the reads may go on, which is for ever if this is leaked.
    _arenas: Arc<Arenas>,
}

impl Filling {
    fn commit(self) -> Result<Lease, Error> {
        self.ticket.wait()?;
        Ok(self.reservation.commit())
    }

    fn brings(&self, layer: usize, expert: u32) -> bool {
        self.layer == layer && self.reservation.places()[0].expert == expert
    }
}

impl Store {
    /// An empty store of at most `bytes`, which must be at least [`SlotLayout::least_bytes`].
    pub fn new(model: &Model, bytes: u64, mode: ReadMode) -> io::Result<Self> {
        let layout = SlotLayout::new(model);
        let slots = layout.slots(bytes);
        let cache = Cache::new(layout.pool_of_layer(), model.experts_per_moe(), &slots, Policy::default());
        Ok(Self {
            ahead: RefCell::default(),
            layers: model.moes().map(|moe| moe.routed.clone()).collect(),
            experts_per_layer: model.experts_per_moe(),
            reader: Reader::new(model.file.clone(), mode),
            arenas: Arc::new(Arenas::new(cache, &layout, &slots)?),
            pace: RefCell::new(Pace::new(Instant::now())),
            layout,
            slots,
            waited: Cell::default(),
        })
    }

    /// How many slots a layer can draw on. If the [valve](Store::valve) lowers it, an earlier answer still works.
    pub fn slots(&self, layer: usize) -> usize {
        self.arenas.cache.usable_slots(self.layout.pool_of_layer()[layer])
    }

    /// Tells the policy what a step's tokens chose in one layer, as `[token][top_k]`.
    pub fn record(&self, layer: usize, chosen: &[u32], top_k: usize) {
        self.arenas.cache.record(layer, chosen, top_k);
    }

    /// The same for experts that were all used at one time on the layer's clock, which never goes back.
    pub(crate) fn record_at(&self, layer: usize, experts: &[u32], time: u64) {
        self.arenas.cache.set_clock(layer, time);
        self.record(layer, experts, experts.len().max(1));
    }

    /// A layer's slots, if the layers of its pool shared them evenly.
    pub(crate) fn share_of_slots(&self, layer: usize) -> usize {
        let pools = self.layout.pool_of_layer();
        self.slots(layer) / pools.iter().filter(|&&pool| pool == pools[layer]).count()
    }

    /// The memory of each pool, for a device that reads slots in place.
    pub fn pools(&self) -> impl Iterator<Item = PoolMemory> {
        self.arenas.pools.iter().zip(&self.slots).enumerate().map(|(pool, (arena, &slots))| PoolMemory {
            start: arena.map.as_mut_ptr(),
            slot_bytes: arena.slot_bytes,
            slots,
            filled: self.arenas.cache.filled_slots(pool),
        })
    }

    /// The experts that fetches and prefetches have evicted since the last call, each as `layer × experts + expert`.
    /// The first call gives none.
    pub fn take_evicted(&self) -> Vec<usize> {
        self.arenas.cache.take_evicted()
    }

    /// Takes note that a pool's first slots have their pages, whether or not they have been filled.
    pub fn count_as_held(&self, pool: usize, slots: usize) {
        let arena = &self.arenas.pools[pool];
        arena.touched.fetch_max(slots * arena.slot_bytes, Ordering::Relaxed);
    }

    /// Pins those of some distinct experts that are here, and starts to read the rest. Gives `None` if other
    /// fetches hold too many of the [`slots`](Store::slots).
    pub fn fetch(&self, layer: usize, experts: &[u32]) -> Option<Fetch<'_>> {
        let mut ahead = self.ahead.borrow_mut();
        let wanted = |prefetch: &Filling| experts.iter().any(|&expert| prefetch.brings(layer, expert));
        let mut rest = experts.to_vec();
        rest.retain(|&expert| !ahead.iter().any(|prefetch| prefetch.brings(layer, expert)));
        let reservation = self.arenas.cache.prepare(layer, &rest).or_else(|| {
            settle(&mut ahead, |prefetch| !wanted(prefetch));
            self.arenas.cache.prepare(layer, &rest)
        })?;
        let mut fillings: Vec<_> = ahead.extract_if(.., |prefetch| wanted(prefetch)).collect();
        fillings.iter().for_each(|prefetch| prefetch.ticket.hurry());
        fillings.extend(self.fill(layer, vec![reservation], Priority::Needed));
        Some(Fetch { store: self, layer, fillings })
    }

    /// Starts to read experts that a layer will probably want, in the order given, as far as there is room.
    /// They give way to what is fetched. Those of other layers that have not begun are given up.
    pub fn prefetch(&self, layer: usize, experts: impl IntoIterator<Item = u32>) {
        self.ahead
            .borrow()
            .iter()
            .filter(|prefetch| prefetch.layer != layer)
            .for_each(|prefetch| prefetch.ticket.withdraw());
        self.read_ahead(layer, experts);
    }

    /// The same, but those of other layers go on.
    pub fn read_ahead(&self, layer: usize, experts: impl IntoIterator<Item = u32>) {
        let mut ahead = self.ahead.borrow_mut();
        settle(&mut ahead, |prefetch| prefetch.ticket.is_done());
        let mut reservations: Vec<Reservation> = Vec::new();
        let most = self.slots(layer) / 4;
        for expert in experts {
            if ahead.len() + reservations.len() >= most {
                break;
            }
            let coming = ahead.iter().any(|prefetch| prefetch.brings(layer, expert))
                || reservations.iter().any(|reservation| reservation.places()[0].expert == expert);
            if !coming && !self.holds(layer, expert) {
                reservations.extend(self.arenas.cache.prepare(layer, &[expert]));
            }
        }
        ahead.extend(self.fill(layer, reservations, Priority::Prefetch));
    }

    /// Waits for what [`Store::prefetch`] has started.
    pub fn finish_prefetches(&mut self) {
        settle(self.ahead.get_mut(), |_| true);
    }

    /// Has the system provide the memory that a layer's next `misses` misses would be the first to use, unless that is
    /// proving slower than doing without. A read would get it too, but on the one thread that submits it.
    pub fn grow(&self, layer: usize, misses: usize, filler: Filler, spread: Spread) {
        let pool = self.layout.pool_of_layer()[layer];
        let spared = loop {
            let (lacking, began) = (self.lacking(layer, misses), Instant::now());
            if lacking.is_empty() || !self.pace.borrow_mut().may_grow(began, filler) {
                break (!lacking.is_empty()).then_some(lacking.start / self.layout.slot_bytes(pool));
            }
            self.provide(layer, lacking, GROWTH_PAGES, spread);
            self.pace.borrow_mut().grew_for(began.elapsed());
        };
        self.arenas.cache.spare_slots(pool, spared);
    }

    /// The bytes of its pool that a layer's next `misses` misses would be the first to use.
    fn lacking(&self, layer: usize, misses: usize) -> Range<usize> {
        let pool = self.layout.pool_of_layer()[layer];
        let Arena { slot_bytes, touched, .. } = &self.arenas.pools[pool];
        // Empty slots are taken from the lowest up.
        let needed = (self.arenas.cache.filled_slots(pool) + misses) * slot_bytes;
        let end = needed.next_multiple_of(8 * HUGE_PAGE).min(self.slots(layer) * slot_bytes / HUGE_PAGE * HUGE_PAGE);
        touched.load(Ordering::Relaxed)..end
    }

    /// Has the system provide up to `most` huge pages of what is lacking.
    fn provide(&self, layer: usize, lacking: Range<usize>, most: usize, spread: Spread) {
        let Arena { map, touched, .. } = &self.arenas.pools[self.layout.pool_of_layer()[layer]];
        let pages = (lacking.len() / HUGE_PAGE).min(most);
        touched.store(lacking.start + pages * HUGE_PAGE, Ordering::Relaxed);
        spread(pages, &|page| map.populate(lacking.start + page * HUGE_PAGE, HUGE_PAGE));
    }

    /// How long fetches have waited for their reads in all.
    pub fn waited(&self) -> Duration {
        self.waited.get()
    }

    fn count_wait(&self, time: Duration) {
        self.pace.borrow_mut().waited_for(time);
        self.waited.update(|total| total + time);
    }

    /// Whether an expert is here.
    pub fn holds(&self, layer: usize, expert: u32) -> bool {
        self.arenas.cache.find(layer, expert).is_some()
    }

    /// Reads some absent experts if there is a slot for every expert. False when there is nothing to read.
    pub fn warm(&mut self) -> Result<bool, Error> {
        if (0..self.slots.len()).map(|pool| self.arenas.cache.usable_slots(pool)).ne(self.layout.slots(u64::MAX)) {
            return Ok(false);
        }
        self.finish_prefetches();
        let Some(layer) = self.published().iter().position(|&here| !here).map(|key| key / self.experts_per_layer)
        else {
            return Ok(false);
        };
        self.arenas.cache.spare_slots(self.layout.pool_of_layer()[layer], None);
        let absent = (0..self.experts_per_layer as u32).filter(|&expert| !self.holds(layer, expert));
        let some: Vec<_> = absent.take(WARM_BYTES.div_ceil(self.layers[layer].expert_bytes())).collect();
        let reservation = self.arenas.cache.prepare(layer, &some).expect("every expert has a slot");
        self.fill(layer, vec![reservation], Priority::Needed).remove(0).commit().map(|_| true)
    }

    /// The slots that [`Store::resize`] gives each pool.
    pub(crate) fn slots_within(&self, bytes: u64) -> Vec<usize> {
        let slots = self.layout.slots(bytes).into_iter().zip(&self.arenas.pools);
        slots.map(|(slots, arena)| arena.capacity().min(slots)).collect()
    }

    /// Shrinks the store to `bytes`, giving memory back to the system, or lets it grow up to its first size.
    pub fn resize(&mut self, bytes: u64) {
        let slots = self.slots_within(bytes);
        if slots == self.slots {
            return;
        }
        self.finish_prefetches();
        self.arenas.cache.resize(&slots);
        for pool in (0..slots.len()).filter(|&pool| slots[pool] < self.slots[pool]) {
            self.arenas.vacate(pool, slots[pool]);
        }
        self.slots = slots;
    }

    /// Drops every expert, and gives its memory back.
    pub fn forget(&mut self) {
        self.finish_prefetches();
        (0..self.slots.len()).for_each(|pool| self.arenas.vacate(pool, 0));
    }

    /// The memory that it takes from the system now.
    pub fn held_bytes(&self) -> u64 {
        self.arenas.held().iter().sum::<usize>() as u64
    }

    /// A function that any thread may call at any time, with the bytes by which the store may grow from its present
    /// size, or if negative those to give back. Experts that are in use stay, and no fetch fails because of it.
    pub fn valve(&self) -> impl Fn(i64) + Send + use<> {
        let arenas = Arc::downgrade(&self.arenas);
        move |spare| arenas.upgrade().into_iter().for_each(|arenas| arenas.allow(spare))
    }

    /// Whether each expert is here, as `[layer][expert]`.
    pub fn published(&self) -> Vec<bool> {
        self.arenas.cache.published()
    }

    /// The cache's counters. A prefetch counts as a miss, since it was read.
    pub fn counters(&self) -> Counters {
        self.arenas.cache.counters()
    }

    /// Bytes of experts asked of the file.
    pub fn bytes_read(&self) -> u64 {
        self.reader.bytes_read()
    }

    /// Where an expert's gate, up and down matrices come from and go to.
    fn reads(&self, layer: usize, place: Place) -> [Read; 3] {
        let mut offset = place.slot.index * self.layout.slot_bytes(place.slot.pool);
        self.layers[layer].tensors().map(|tensor| {
            let region = self.arenas.pools[place.slot.pool].map.as_mut_ptr().wrapping_add(offset);
            offset += region_bytes(tensor);
            Read { extent: tensor.extent(place.expert as usize), region }
        })
    }

    /// Starts to read the misses of some transactions.
    fn fill(&self, layer: usize, reservations: Vec<Reservation>, priority: Priority) -> Vec<Filling> {
        let reads = |reservation: &Reservation| -> Vec<_> {
            reservation.places().iter().filter(|place| !place.hit).flat_map(|&place| self.reads(layer, place)).collect()
        };
        let reads: Vec<_> = reservations.iter().map(reads).collect();
        // SAFETY: the regions are aligned parts of slots that the reservations hold, and each filling keeps its
        // reservation and the memory for longer than its ticket.
        let tickets = unsafe { self.reader.start_as(priority, &reads) };
        let fillings = tickets.into_iter().zip(reservations);
        fillings
            .map(|(ticket, reservation)| Filling { ticket, reservation, layer, _arenas: self.arenas.clone() })
            .collect()
    }

    /// # Safety
    /// The slot must be filled, and stay pinned while the slices live.
    unsafe fn matrices(&self, layer: usize, place: Place) -> (u32, [&[u8]; 3]) {
        // SAFETY: the caller promises that nothing writes the slot.
        let slice =
            |read: Read| unsafe { std::slice::from_raw_parts(read.region.add(lead(read.extent)), read.extent.len) };
        (place.expert, self.reads(layer, place).map(slice))
    }
}

/// Ends some prefetches. One that failed is forgotten: the read is tried again, and reported, if it is ever wanted.
fn settle(ahead: &mut Vec<Filling>, which: impl Fn(&Filling) -> bool) {
    ahead.extract_if(.., |prefetch| which(prefetch)).for_each(|prefetch| drop(prefetch.commit()));
}

/// Experts on their way. Dropping it leaves no half-written slot findable.
#[derive(Debug)]
pub struct Fetch<'a> {
    store: &'a Store,
    layer: usize,
    fillings: Vec<Filling>,
}

impl<'a> Fetch<'a> {
    /// The experts that can be used already, each with its gate, up and down matrices as stored.
    pub fn arrived(&self) -> impl Iterator<Item = (u32, [&[u8]; 3])> {
        self.fillings.iter().flat_map(|filling| {
            let filled = filling.ticket.succeeded();
            let usable = filling.reservation.places().iter().filter(move |place| place.hit || filled);
            // SAFETY: these slots are filled, and the reservation pins them while `self` is borrowed.
            usable.map(|&place| unsafe { self.store.matrices(self.layer, place) })
        })
    }

    /// Until the reads end, [grows](Store::grow) the store for as many more `misses`, a few `pages` at a time. The threads
    /// would be idle, so only the last few, which may outlast the reads, count against the pace.
    pub fn grow_meanwhile(&self, misses: usize, pages: usize, spread: Spread) {
        let (store, start) = (self.store, Instant::now());
        let (mut hidden, mut all) = (Duration::ZERO, Duration::ZERO);
        while let lacking = store.lacking(self.layer, misses)
            && lacking.len() >= HUGE_PAGE
            && store.pace.borrow().may_grow_while_waiting()
            && !self.fillings.iter().all(|filling| filling.ticket.is_done())
        {
            store.provide(self.layer, lacking, pages, spread);
            (hidden, all) = (all, start.elapsed());
        }
        store.pace.borrow_mut().grew_for(all - hidden);
        store.count_wait(hidden);
    }

    /// Waits for the reads, and commits.
    pub fn wait(self) -> Result<Ready<'a>, Error> {
        let start = Instant::now();
        let leases = self.fillings.into_iter().map(Filling::commit).collect::<Result<_, _>>()?;
        self.store.count_wait(start.elapsed());
        Ok(Ready { store: self.store, layer: self.layer, leases })
    }
}

/// Experts that stay in their slots until it is dropped.
#[derive(Debug)]
pub struct Ready<'a> {
    store: &'a Store,
    layer: usize,
    leases: Vec<Lease>,
}

impl Ready<'_> {
    /// What keeps the experts in their slots, for a device that is still reading them. The store cannot be resized
    /// until these are dropped.
    pub fn into_leases(self) -> Vec<Lease> {
        self.leases
    }

    /// Every fetched expert, in no set order, with its gate, up and down matrices as stored.
    pub fn experts(&self) -> impl Iterator<Item = (u32, [&[u8]; 3])> {
        // SAFETY: the leases pin these filled slots while `self` is borrowed.
        self.leases.iter().flat_map(Lease::places).map(|&place| unsafe { self.store.matrices(self.layer, place) })
    }
}
