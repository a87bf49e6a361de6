//! The host memory behind a device's cache, and how it gives way when memory is short.

use crate::Store;

/// Steps in one tick of the store's clock. What the device misses is used seldom, so it is judged over a longer time.
const STEPS_IN_TICK: u64 = 4;
/// Misses of a layer that are recorded in any case.
const LEAST_RECORDED: usize = 16;

/// Whole layers that are pinned, so that kernels can fetch from them, and a store for the other layers. A `P`
/// is a layer's pinned memory.
#[derive(Debug)]
pub struct HostTier<P> {
    /// The first layers.
    pinned: Vec<P>,
    /// What each layer takes when pinned. Empty if none is to be.
    pinned_bytes: Vec<u64>,
    /// How many have stayed pinned since loading.
    original: usize,
    store: Store,
}

impl<P> HostTier<P> {
    /// With nothing pinned.
    pub fn new(store: Store) -> Self {
        Self { pinned: Vec::new(), pinned_bytes: Vec::new(), original: 0, store }
    }

    /// Takes every layer's pinned memory, with its size.
    pub fn pin_all(&mut self, layers: Vec<(P, u64)>) {
        (self.pinned, self.pinned_bytes) = layers.into_iter().unzip();
        self.original = self.pinned.len();
    }

    /// The layers that are pinned now, which are the first.
    pub fn pinned(&self) -> &[P] {
        &self.pinned
    }

    /// What serves the other layers.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The memory that it takes from the system now.
    pub fn held_bytes(&self) -> u64 {
        self.bytes_of(self.pinned.len()) + self.store.held_bytes()
    }

    fn bytes_of(&self, layers: usize) -> u64 {
        self.pinned_bytes[..layers].iter().sum()
    }

    /// How many layers are to be pinned in `room`.
    pub fn layers_within(&self, room: u64) -> usize {
        // A store keeps only what is used, so it gets room for half of the layers that are not pinned.
        let all = self.bytes_of(self.pinned_bytes.len());
        let mut left = room.saturating_mul(2).saturating_sub(all);
        self.pinned_bytes.iter().take_while(|&&bytes| left.checked_sub(bytes).map(|rest| left = rest).is_some()).count()
    }

    /// Tells the store of the experts that the device missed in a step, the latest wanted first. Only so many count
    /// as fill half of the layer's share of the slots, or a long prompt would sweep out all that the store has.
    pub fn record(&self, layer: usize, missed: &[u32], step: u64) {
        if layer >= self.pinned.len() && !missed.is_empty() {
            let most = (self.store.share_of_slots(layer) / 2).max(LEAST_RECORDED);
            self.store.record_at(layer, &missed[..missed.len().min(most)], step / STEPS_IN_TICK);
        }
    }

    /// The bytes that [`HostTier::fit`] gives the store.
    fn store_room(&self, room: u64) -> u64 {
        let most = self.pinned_bytes.len();
        let both = if most > 0 { room.min(self.bytes_of(most)) } else { room };
        both.saturating_sub(self.bytes_of(self.layers_within(room).min(self.pinned.len() + 1)))
    }

    /// The slots that [`HostTier::fit`] gives each of the store's pools.
    pub fn store_slots_within(&self, room: u64) -> Vec<usize> {
        self.store.slots_within(self.store_room(room))
    }

    /// Shrinks to `room`, or grows within it by a layer at most, so that no step waits long. `pin` gives a layer's
    /// filled memory, or `None` if the driver refuses; a store then takes over from all layers.
    pub fn fit<E>(&mut self, room: u64, pin: impl FnOnce(usize) -> Result<Option<P>, E>) -> Result<(), E> {
        let (next, wanted, left) = (self.pinned.len(), self.layers_within(room), self.store_room(room));
        self.pinned.truncate(wanted);
        self.original = self.original.min(wanted);
        self.store.resize(left);
        if next < wanted {
            match pin(next)? {
                Some(layer) => self.pinned.push(layer),
                None => self.pin_all(Vec::new()),
            }
        }
        Ok(())
    }

    /// Drops what was read after loading.
    pub fn forget(&mut self) {
        self.pinned.truncate(self.original);
        self.store.forget();
    }
}
