//! A cache whose slots are in host memory, filled from the model's file.

use std::cell::{Cell, RefCell};
use std::io;
use std::time::{Duration, Instant};

use memmap2::{MmapRaw, UncheckedAdvice};
use redlite_gguf::Error;
use redlite_model::{Model, RoutedExperts};

use crate::layout::region_bytes;
use crate::pace::{Filler, Pace};
use crate::reader::{Read, Reader, Ticket, lead};
use crate::{Cache, Counters, Layout, Lease, Place, Policy, ReadMode, Reservation, buffer};

/// Memory goes back to the system in pieces of this size, a multiple of every system's page.
const RELEASE_STEP: usize = 1 << 16;
const HUGE_PAGE: usize = 2 << 20;
/// Huge pages that are provided before their cost is weighed again.
const GROWTH_PAGES: usize = 32;
/// Bytes read by one call of [`Store::warm`]: enough to fill the disk's queue, and over in a moment.
const WARM_BYTES: usize = 64 << 20;

/// Routed experts in a bounded amount of host memory.
#[derive(Debug)]
pub struct Store {
    /// Guesses under way, one expert each. First, so that their reads end before the arenas are unmapped.
    ahead: RefCell<Vec<Filling>>,
    cache: Cache,
    layout: Layout,
    layers: Vec<RoutedExperts>,
    experts_per_layer: usize,
    reader: Reader,
    /// The slots of each pool. A slot is written only under a reservation, and read only under a pin.
    arenas: Vec<MmapRaw>,
    slots: Vec<usize>,
    /// How many bytes of each arena [`Store::grow`] has had the system provide.
    touched: Vec<Cell<usize>>,
    pace: RefCell<Pace>,
    bytes_read: Cell<u64>,
    waited: Cell<Duration>,
}

/// A transaction and the reads that fill it.
#[derive(Debug)]
struct Filling {
    /// First, so that an abort waits for the reads before it frees their slots.
    ticket: Ticket,
    reservation: Reservation,
    layer: usize,
}

impl Filling {
    fn commit(self) -> Result<Lease, Error> {
        self.ticket.wait()?;
        Ok(self.reservation.commit())
    }

    fn guesses(&self, layer: usize, expert: u32) -> bool {
        self.layer == layer && self.reservation.places()[0].expert == expert
    }
}

impl Store {
    /// An empty store of at most `bytes`, which must be at least [`Layout::least_bytes`].
    pub fn new(model: &Model, bytes: u64, mode: ReadMode) -> io::Result<Self> {
        let layout = Layout::new(model);
        let slots = layout.slots(bytes);
        let arena = |(pool, slots): (usize, &usize)| buffer::map(slots * layout.slot_bytes(pool)).map(MmapRaw::from);
        Ok(Self {
            ahead: RefCell::default(),
            cache: Cache::new(layout.pool_of_layer(), model.shape.experts, &slots, Policy::default()),
            layers: model.layers.iter().map(|layer| layer.moe.routed.clone()).collect(),
            experts_per_layer: model.shape.experts,
            reader: Reader::new(model.file.clone(), mode),
            arenas: slots.iter().enumerate().map(arena).collect::<Result<_, _>>()?,
            pace: RefCell::new(Pace::new(Instant::now())),
            touched: vec![Cell::new(0); slots.len()],
            layout,
            slots,
            bytes_read: Cell::new(0),
            waited: Cell::default(),
        })
    }

    /// How many slots a layer can draw on.
    pub fn slots(&self, layer: usize) -> usize {
        self.slots[self.layout.pool_of_layer()[layer]]
    }

    /// Tells the policy what a step's tokens chose in one layer, as `[token][top_k]`.
    pub fn record(&self, layer: usize, chosen: &[u32], top_k: usize) {
        self.cache.record(layer, chosen, top_k);
    }

    /// Pins those of some distinct experts that are here, and starts to read the rest. Gives `None` if other
    /// fetches hold too many of the [`slots`](Store::slots).
    pub fn fetch(&self, layer: usize, experts: &[u32]) -> Option<Fetch<'_>> {
        let mut ahead = self.ahead.borrow_mut();
        let wanted = |guess: &Filling| experts.iter().any(|&expert| guess.guesses(layer, expert));
        let mut rest = experts.to_vec();
        rest.retain(|&expert| !ahead.iter().any(|guess| guess.guesses(layer, expert)));
        let reservation = self.cache.prepare(layer, &rest).or_else(|| {
            settle(&mut ahead, |guess| !wanted(guess));
            self.cache.prepare(layer, &rest)
        })?;
        let fillings = ahead.extract_if(.., |guess| wanted(guess)).chain(self.fill(layer, vec![reservation])).collect();
        Some(Fetch { store: self, layer, fillings })
    }

    /// Starts to read experts that a layer will probably want, in the order given, as far as there is room.
    pub fn prefetch(&self, layer: usize, experts: impl IntoIterator<Item = u32>) {
        let mut ahead = self.ahead.borrow_mut();
        settle(&mut ahead, |guess| guess.ticket.is_done());
        let mut reservations: Vec<Reservation> = Vec::new();
        for expert in experts {
            if ahead.len() + reservations.len() >= self.slots(layer) / 4 {
                break;
            }
            let coming = ahead.iter().any(|guess| guess.guesses(layer, expert))
                || reservations.iter().any(|reservation| reservation.places()[0].expert == expert);
            if !coming && !self.holds(layer, expert) {
                reservations.extend(self.cache.prepare(layer, &[expert]));
            }
        }
        ahead.extend(self.fill(layer, reservations));
    }

    /// Waits for what [`Store::prefetch`] has started.
    pub fn finish_guesses(&mut self) {
        settle(self.ahead.get_mut(), |_| true);
    }

    /// Has the system provide the memory that a layer's next `misses` misses would be the first to use, unless that is
    /// proving slower than doing without. A read would get it too, but on the one thread that submits it; `spread`
    /// is to call a function with each number below a count, on any threads.
    pub fn grow(&self, layer: usize, misses: usize, filler: Filler, spread: impl Fn(usize, &(dyn Fn(usize) + Sync))) {
        let pool = self.layout.pool_of_layer()[layer];
        let (arena, slot_bytes, touched) = (&self.arenas[pool], self.layout.slot_bytes(pool), &self.touched[pool]);
        // Empty slots are taken from the lowest up.
        let needed = (self.slots[pool] - self.cache.empty_slots(layer) + misses) * slot_bytes;
        let end = needed.next_multiple_of(8 * HUGE_PAGE).min(self.slots[pool] * slot_bytes / HUGE_PAGE * HUGE_PAGE);
        while touched.get() < end && self.pace.borrow_mut().may_grow(Instant::now(), filler) {
            let (start, pages, began) =
                (touched.get(), ((end - touched.get()) / HUGE_PAGE).min(GROWTH_PAGES), Instant::now());
            spread(pages, &|page| buffer::populate(arena, start + page * HUGE_PAGE, HUGE_PAGE));
            touched.set(start + pages * HUGE_PAGE);
            self.pace.borrow_mut().grew_for(began.elapsed());
        }
        self.cache.spare_slots(pool, (touched.get() < end).then_some(touched.get() / slot_bytes));
    }

    /// How long [`Fetch::wait`] has taken in all.
    pub fn waited(&self) -> Duration {
        self.waited.get()
    }

    /// Whether an expert is here.
    pub fn holds(&self, layer: usize, expert: u32) -> bool {
        self.cache.find(layer, expert).is_some()
    }

    /// Reads some absent experts if there is a slot for every expert. False when there is nothing to read.
    pub fn warm(&mut self) -> Result<bool, Error> {
        if self.slots != self.layout.slots(u64::MAX) {
            return Ok(false);
        }
        self.finish_guesses();
        let Some(layer) = self.published().iter().position(|&here| !here).map(|key| key / self.experts_per_layer)
        else {
            return Ok(false);
        };
        self.cache.spare_slots(self.layout.pool_of_layer()[layer], None);
        let absent = (0..self.experts_per_layer as u32).filter(|&expert| !self.holds(layer, expert));
        let some: Vec<_> = absent.take(WARM_BYTES.div_ceil(self.layers[layer].expert_bytes())).collect();
        let reservation = self.cache.prepare(layer, &some).expect("every expert has a slot");
        self.fill(layer, vec![reservation]).remove(0).commit().map(|_| true)
    }

    /// Shrinks the store to `bytes`, giving memory back to the system, or lets it grow up to its first size.
    pub fn resize(&mut self, bytes: u64) {
        let mut slots = self.layout.slots(bytes);
        for (pool, slots) in slots.iter_mut().enumerate() {
            *slots = (self.arenas[pool].len() / self.layout.slot_bytes(pool)).min(*slots);
        }
        if slots == self.slots {
            return;
        }
        self.finish_guesses();
        self.cache.resize(&slots);
        for (pool, arena) in self.arenas.iter().enumerate() {
            let start = (slots[pool] * self.layout.slot_bytes(pool)).next_multiple_of(RELEASE_STEP);
            self.touched[pool].update(|touched| touched.min(start / HUGE_PAGE * HUGE_PAGE));
            if slots[pool] < self.slots[pool] && start < arena.len() {
                let advice = if cfg!(target_os = "linux") { UncheckedAdvice::DontNeed } else { UncheckedAdvice::Free };
                // SAFETY: these slots hold no expert now, and `&mut self` rules out any borrow of them.
                // If the system declines, the memory merely stays ours.
                let _ = unsafe { arena.unchecked_advise_range(advice, start, arena.len() - start) };
            }
        }
        self.slots = slots;
    }

    /// Whether each expert is here, as `[layer][expert]`.
    pub fn published(&self) -> Vec<bool> {
        self.cache.published()
    }

    /// The cache's counters. A guess counts as a miss, since it was read.
    pub fn counters(&self) -> Counters {
        self.cache.counters()
    }

    /// Bytes of experts asked of the file.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.get()
    }

    /// Where an expert's gate, up and down matrices come from and go to.
    fn reads(&self, layer: usize, place: Place) -> [Read; 3] {
        let mut offset = place.slot.index * self.layout.slot_bytes(place.slot.pool);
        self.layers[layer].tensors().map(|tensor| {
            let region = self.arenas[place.slot.pool].as_mut_ptr().wrapping_add(offset);
            offset += region_bytes(tensor);
            Read { extent: tensor.extent(place.expert as usize), region }
        })
    }

    /// Starts to read the misses of some transactions.
    fn fill(&self, layer: usize, reservations: Vec<Reservation>) -> Vec<Filling> {
        let reads = |reservation: &Reservation| -> Vec<_> {
            reservation.places().iter().filter(|place| !place.hit).flat_map(|&place| self.reads(layer, place)).collect()
        };
        let reads: Vec<_> = reservations.iter().map(reads).collect();
        self.bytes_read.update(|total| total + reads.iter().flatten().map(|read| read.extent.len as u64).sum::<u64>());
        // SAFETY: the regions are aligned parts of slots that the reservations hold, and each outlives its ticket.
        let tickets = unsafe { self.reader.start(&reads) };
        let fillings = tickets.into_iter().zip(reservations);
        fillings.map(|(ticket, reservation)| Filling { ticket, reservation, layer }).collect()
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

/// Ends some guesses. One that failed is forgotten: the read is tried again, and reported, if it is ever wanted.
fn settle(ahead: &mut Vec<Filling>, which: impl Fn(&Filling) -> bool) {
    ahead.extract_if(.., |guess| which(guess)).for_each(|guess| drop(guess.commit()));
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

    /// Waits for the reads, and commits.
    pub fn wait(self) -> Result<Ready<'a>, Error> {
        let start = Instant::now();
        let leases = self.fillings.into_iter().map(Filling::commit).collect::<Result<_, _>>()?;
        let waited = start.elapsed();
        self.store.pace.borrow_mut().waited_for(waited);
        self.store.waited.update(|total| total + waited);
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
    /// Every fetched expert, in no set order, with its gate, up and down matrices as stored.
    pub fn experts(&self) -> impl Iterator<Item = (u32, [&[u8]; 3])> {
        // SAFETY: the leases pin these filled slots while `self` is borrowed.
        self.leases.iter().flat_map(Lease::places).map(|&place| unsafe { self.store.matrices(self.layer, place) })
    }
}
