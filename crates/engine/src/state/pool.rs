//! A backend's states and pages, counted, and given back when their last holder drops them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use redlite_backend::{Backend, Capacity, PageId, Result, StateId};

pub type State = Owned<StateId>;
/// Sequences and cache entries share the pages of a common prefix.
pub type Page = Rc<Owned<PageId>>;

/// A state or a page.
pub trait Unit: Copy {
    fn bytes(capacity: &Capacity) -> u64;
    fn allocate(backend: &mut dyn Backend) -> Result<Self>;
    fn copy(self, backend: &mut dyn Backend, to: Self) -> Result<()>;
    fn dropped(self, ledger: &Ledger);
}

impl Unit for StateId {
    fn bytes(capacity: &Capacity) -> u64 {
        capacity.state_bytes as u64
    }

    fn allocate(backend: &mut dyn Backend) -> Result<Self> {
        backend.new_state()
    }

    fn copy(self, backend: &mut dyn Backend, to: Self) -> Result<()> {
        backend.copy_state(self, to)
    }

    fn dropped(self, ledger: &Ledger) {
        ledger.dropped_states.borrow_mut().push(self);
    }
}

impl Unit for PageId {
    fn bytes(capacity: &Capacity) -> u64 {
        capacity.page_bytes as u64
    }

    fn allocate(backend: &mut dyn Backend) -> Result<Self> {
        backend.new_page()
    }

    fn copy(self, backend: &mut dyn Backend, to: Self) -> Result<()> {
        backend.copy_page(self, to)
    }

    fn dropped(self, ledger: &Ledger) {
        ledger.dropped_pages.borrow_mut().push(self);
    }
}

/// A backend frees memory only between steps, so what is dropped waits here.
#[derive(Default)]
pub struct Ledger {
    held_bytes: Cell<u64>,
    dropped_states: RefCell<Vec<StateId>>,
    dropped_pages: RefCell<Vec<PageId>>,
}

pub struct Owned<U: Unit> {
    pub id: U,
    bytes: u64,
    ledger: Rc<Ledger>,
}

impl<U: Unit> Drop for Owned<U> {
    fn drop(&mut self) {
        self.ledger.held_bytes.update(|held| held - self.bytes);
        self.id.dropped(&self.ledger);
    }
}

pub struct StatePool {
    pub backend: Box<dyn Backend>,
    pub capacity: Capacity,
    ledger: Rc<Ledger>,
}

impl StatePool {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { capacity: backend.plan().capacity, backend, ledger: Rc::default() }
    }

    pub fn held_bytes(&self) -> u64 {
        self.ledger.held_bytes.get()
    }

    pub fn has_room<U: Unit>(&self) -> bool {
        self.held_bytes() + U::bytes(&self.capacity) <= self.capacity.state_budget
    }

    pub fn allocate<U: Unit>(&mut self) -> Result<Owned<U>> {
        self.sweep();
        let (id, bytes) = (U::allocate(self.backend.as_mut())?, U::bytes(&self.capacity));
        self.ledger.held_bytes.update(|held| held + bytes);
        Ok(Owned { id, bytes, ledger: self.ledger.clone() })
    }

    /// Gives the backend what has been dropped.
    pub fn sweep(&mut self) {
        self.ledger.dropped_states.take().into_iter().for_each(|state| self.backend.free_state(state));
        self.ledger.dropped_pages.take().into_iter().for_each(|page| self.backend.free_page(page));
    }
}
