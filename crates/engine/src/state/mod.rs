//! The memory of conversations: what running sequences hold, what is kept for later prompts, and one budget for both.

mod disk;
mod file;
mod folder;
mod key;
mod marks;
mod pool;
mod prefix;
mod quota;
mod share;
mod watch;

use std::rc::Rc;
use std::sync::Arc;

use redlite_backend::{Backend, PAGE_TOKENS, PageId, Result, StateId};

use crate::integrity::{Integrity, Version};
pub use disk::Disk;
pub use key::{Key, model_key, tower_key};
pub use marks::{Mark, Outline};
pub use pool::State;
use pool::{Owned, Page, StatePool, Unit};
use prefix::{Hit, Point, PrefixCache};
pub use prefix::{Kind, common_prefix};
pub use share::Share;

/// So many entries are kept even where they take room from the experts: reading a conversation again costs far more
/// than a few more misses. They are enough for a chat's last prompt and answer, and one other request. They go
/// only when the experts are left less room than these take, and less than other programs have taken.
const ALWAYS_KEPT: usize = 3;

/// What one running sequence holds.
pub struct Timeline {
    /// Tokens that have been run.
    pub position: usize,
    pub state: State,
    /// Takes the state from before a draft.
    pub spare: Option<State>,
    pages: Vec<Page>,
    page_ids: Vec<PageId>,
}

impl Timeline {
    /// The pages of the first `tokens` tokens.
    pub fn pages(&self, tokens: usize) -> &[PageId] {
        &self.page_ids[..tokens.div_ceil(PAGE_TOKENS)]
    }

    pub fn all_pages(&self) -> &[PageId] {
        &self.page_ids
    }

    fn point(&self, tokens: &[u32]) -> Point {
        Point { tokens: tokens.to_vec(), pages: self.pages[..tokens.len().div_ceil(PAGE_TOKENS)].to_vec(), state: None }
    }
}

/// The caller keeps what running sequences need within the budget; kept state gives way to them.
pub struct StateStore {
    pub pool: StatePool,
    pub cache: PrefixCache,
    disk: Option<Disk>,
    share: Option<Share>,
    /// The model's files, and the version of them that all experts and kept state have come from.
    integrity: Option<Arc<Integrity>>,
    pub version: Version,
}

impl StateStore {
    pub fn new(backend: Box<dyn Backend>, disk: Option<Disk>) -> Self {
        Self {
            pool: StatePool::new(backend),
            cache: PrefixCache::default(),
            disk,
            share: None,
            integrity: None,
            version: Version::default(),
        }
    }

    /// The same, following the host's memory and the model's files.
    pub fn watching(self, share: Share, integrity: Option<Arc<Integrity>>) -> Self {
        Self { share: Some(share), integrity, ..self }
    }

    pub fn is_recurrent(&self) -> bool {
        self.pool.capacity.state_bytes > 0
    }

    /// Bytes of a sequence of this many tokens, as if it shared nothing.
    pub fn bytes_for(&self, tokens: usize) -> u64 {
        (self.pool.capacity.state_bytes + tokens.div_ceil(PAGE_TOKENS) * self.pool.capacity.page_bytes) as u64
    }

    /// The same for a timeline that is to hold at least this many.
    pub fn bytes_of(&self, timeline: &Timeline, tokens: usize) -> u64 {
        let spare = if timeline.spare.is_some() { self.bytes_for(0) } else { 0 };
        spare + self.bytes_for(tokens.max(timeline.pages.len() * PAGE_TOKENS))
    }

    /// A timeline at the longest kept prefix of `tokens`, and the most tokens that they share with anything kept.
    pub fn resume(&mut self, tokens: &[u32]) -> crate::Result<(Timeline, usize)> {
        self.await_file()?;
        let mut hit = if tokens.is_empty() { Hit::default() } else { self.cache.find(tokens) };
        if self.disk.as_ref().is_some_and(|disk| disk.find(tokens, hit.len, self.is_recurrent()).is_some()) {
            hit = self.restore(tokens, hit)?;
        }
        let Hit { len, mut pages, state, common } = hit;
        let state = match state {
            Some(state) => self.own(state)?,
            None => self.allocate()?,
        };
        if let Some(partial) = pages.pop_if(|_| len % PAGE_TOKENS != 0) {
            pages.push(Rc::new(self.own(partial)?));
        }
        let page_ids = pages.iter().map(|page| page.id).collect();
        Ok((Timeline { position: len, state, spare: None, pages, page_ids }, common))
    }

    /// See [`PrefixCache::await_departure`].
    pub fn await_departure(&mut self, prompt: &[u32], departure: Option<usize>) {
        self.cache.await_departure(prompt, departure);
    }

    /// Gives a timeline pages for this many tokens.
    pub fn grow(&mut self, timeline: &mut Timeline, tokens: usize) -> Result<()> {
        while timeline.pages.len() * PAGE_TOKENS < tokens {
            let page = self.allocate()?;
            timeline.page_ids.push(page.id);
            timeline.pages.push(Rc::new(page));
        }
        Ok(())
    }

    /// A state or a page for a running sequence, at the cost of whatever is kept.
    pub fn allocate<U: Unit>(&mut self) -> Result<Owned<U>> {
        while !self.has_room::<U>() && self.cache.evict_below(f32::INFINITY) {}
        self.check_host::<U>()?;
        self.pool.allocate()
    }

    fn has_room<U: Unit>(&self) -> bool {
        self.pool.has_room::<U>() && self.check_host::<U>().is_ok()
    }

    fn check_host<U: Unit>(&self) -> Result<()> {
        let bytes = self.pool.held_bytes() + U::bytes(&self.pool.capacity);
        self.share.as_ref().map_or(Ok(()), |share| share.check_room(bytes))
    }

    /// A copy to write to; or the thing itself, if making room for a copy leaves it no other holder.
    fn own<U: Unit>(&mut self, shared: Rc<Owned<U>>) -> Result<Owned<U>> {
        while Rc::strong_count(&shared) > 1 && !self.has_room::<U>() && self.cache.evict_below(f32::INFINITY) {}
        Rc::try_unwrap(shared).or_else(|shared| {
            let copy = self.allocate()?;
            shared.id.copy(self.pool.backend.as_mut(), copy.id).map(|()| copy)
        })
    }

    /// A state for a snapshot, if it is worth more than what would have to go. `running` is the bytes that running
    /// sequences hold, and `pending` the snapshots that have a state but no entry yet.
    pub fn snapshot_state(&mut self, worth: f32, running: u64, pending: usize) -> Option<State> {
        while !self.has_room::<StateId>() || self.keeps_too_much(running, self.bytes_for(0), pending + 1) {
            self.cache.evict_below(worth).then_some(())?;
        }
        self.pool.allocate().inspect_err(|error| tracing::debug!("no snapshot: {error}")).ok()
    }

    fn keeps_too_much(&self, running: u64, more_bytes: u64, more_entries: usize) -> bool {
        let kept = self.pool.held_bytes().saturating_sub(running) + more_bytes;
        let (shortage, room) = match &self.share {
            Some(share) => (share.shortage(), share.room_beside(self.pool.held_bytes() + more_bytes)),
            None => (0, None),
        };
        let spare = self.pool.capacity.spare_state_budget.saturating_sub(shortage);
        kept > spare
            && (self.cache.entries.len() + more_entries > ALWAYS_KEPT
                || room.is_some_and(|room| room < kept.min(shortage)))
    }

    /// Keeps a point along a running timeline. Without recurrent layers it needs no state.
    pub fn keep(&mut self, timeline: &Timeline, tokens: &[u32], state: Option<State>, kind: Kind) {
        self.cache.insert(Point { state: state.map(Rc::new), ..timeline.point(tokens) }, kind);
    }

    /// Keeps the end of a timeline that has stopped running.
    pub fn retire(&mut self, timeline: Timeline, tokens: &[u32], kind: Kind) {
        if timeline.position > 0 {
            let point = timeline.point(&tokens[..timeline.position]);
            let (state, kind) =
                if self.is_recurrent() { (Some(Rc::new(timeline.state)), kind) } else { (None, Kind::Turn) };
            self.cache.insert(Point { state, ..point }, kind);
        }
    }

    /// Brings what is kept within its share of the budget, and gives the backend what has been dropped.
    pub fn trim(&mut self, running: u64) {
        while self.keeps_too_much(running, 0, 0) && self.cache.evict_below(f32::INFINITY) {}
        self.pool.sweep();
    }

    /// Hands the state folder's writer its next file, if it is free. False when everything has been handed over.
    pub fn save_some(&mut self) -> bool {
        self.disk.is_some()
            && self.is_current()
            && self.disk.as_mut().is_some_and(|disk| disk.save_some(&mut self.cache, self.pool.backend.as_mut()))
    }

    /// Writes out everything that is not yet saved.
    pub fn save_all(&mut self) {
        while self.save_some() {
            self.disk.iter_mut().for_each(Disk::wait);
        }
    }

    /// Reads the longest sound prefix that the folder has beyond `hit`. Without one, it gives what memory has.
    fn restore(&mut self, tokens: &[u32], hit: Hit) -> Result<Hit> {
        let Hit { len: in_memory, mut pages, common, state } = hit;
        // Owned through the allocations below, these could push a long conversation over the budget.
        drop(state);
        pages.truncate(in_memory / PAGE_TOKENS);
        let Some(mut disk) = self.disk.take() else { return Ok(self.cache.find(tokens)) };
        let restored = self.read_from(&mut disk, tokens, in_memory, pages);
        self.disk = Some(disk);
        let hit = restored.map(|()| self.cache.find(tokens))?;
        Ok(Hit { common: common.max(hit.common), ..hit })
    }

    fn read_from(&mut self, disk: &mut Disk, tokens: &[u32], beyond: usize, mut pages: Vec<Page>) -> Result<()> {
        // There is memory for one buffer, which the writer may have.
        disk.wait();
        'search: while let Some(saved) = disk.find(tokens, beyond, self.is_recurrent()) {
            pages.truncate(saved.len / PAGE_TOKENS);
            for name in &saved.pages[pages.len()..] {
                let Some(values) = disk.read(name) else { continue 'search };
                let page = self.allocate()?;
                self.pool.backend.write_page(page.id, &values)?;
                pages.push(Rc::new(page));
            }
            let mut point = Point { tokens: tokens[..saved.len].to_vec(), pages, state: None };
            if self.is_recurrent() {
                let Some(values) = disk.read(&saved.state) else {
                    pages = point.pages;
                    continue;
                };
                let state = self.allocate()?;
                self.pool.backend.write_state(state.id, &values)?;
                point.state = Some(Rc::new(state));
            }
            self.cache.insert(point, Kind::Turn);
            break;
        }
        Ok(())
    }
}
