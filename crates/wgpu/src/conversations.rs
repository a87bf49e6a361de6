//! States and pages on the device.
//!
//! A state is a buffer of its own. Pages lie in one buffer for each attention block, so that one dispatch reaches them
//! all; those buffers are replaced by larger or smaller ones as pages and states compete for the budget.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use redlite_backend::{KvType, PAGE_TOKENS, PageId, Result, StateId, StateLayout};
use redlite_model::{Model, Op};
use wgpu::BindGroup;

use crate::gpu::{Buffer, Gpu};
use crate::pages::PageFormat;
use crate::program::Bindings;

/// Fewer bytes of unused pages are not worth moving the others for.
const LEAST_SLACK: u64 = 4 << 20;

/// Lists of states whose bindings are kept. A step with the bindings of the last can be encoded in advance.
const MOST_KEPT_BINDINGS: usize = 256;

/// The sizes of states and pages.
#[derive(Clone, Debug)]
pub struct Sizes {
    pub state_bytes: usize,
    /// With the padding of its parts.
    pub page_bytes: usize,
    layout: StateLayout,
    /// A page's parts: each attention block without a window, and how it holds keys and values.
    parts: Vec<(usize, PageFormat)>,
    /// Of the largest part.
    part_bytes: u64,
    /// That one buffer can hold.
    most_pages: u64,
}

impl Sizes {
    pub fn new(model: &Model, kv: KvType, buffer_bytes: u64) -> Self {
        let layout = StateLayout::new(model, kv);
        let parts = model.blocks.iter().enumerate().filter_map(|(number, block)| match &block.op {
            Op::Attention(own) if own.shape.window.is_none() => Some((number, PageFormat::new(own, kv))),
            _ => None,
        });
        let parts: Vec<_> = parts.collect();
        let part_bytes = parts.iter().map(|part| part.1.bytes()).fold(0, u64::max);
        Self {
            state_bytes: layout.state_bytes(),
            page_bytes: parts.iter().map(|part| part.1.bytes() as usize).sum(),
            most_pages: buffer_bytes / part_bytes.max(1),
            layout,
            parts,
            part_bytes,
        }
    }

    /// The largest buffer that a conversation needs.
    pub fn largest(&self, tokens: usize) -> u64 {
        (self.state_bytes as u64).max(tokens.div_ceil(PAGE_TOKENS) as u64 * self.part_bytes)
    }

    /// The memory that a budget needs, given that one block's pages exist twice while they move.
    pub fn with_growth(&self, budget: u64) -> u64 {
        budget + scaled(budget, self.part_bytes, self.page_bytes.max(1) as u64)
    }

    /// The budget that some memory allows.
    pub fn without_growth(&self, room: u64) -> u64 {
        match self.page_bytes as u64 {
            0 => room,
            page => scaled(room, page, page + self.part_bytes).min(self.most_pages * page),
        }
    }
}

fn scaled(bytes: u64, share: u64, whole: u64) -> u64 {
    (u128::from(bytes) * u128::from(share) / u128::from(whole)) as u64
}

/// One conversation's recurrent state.
pub struct State {
    pub buffer: Buffer,
    pub as_memory: BindGroup,
    /// For a snapshot to read from.
    pub as_weights: BindGroup,
}

/// Puts a value in the first free place, and gives its number.
fn insert<T>(places: &mut Vec<Option<T>>, value: T) -> u32 {
    let number = places.iter().position(Option::is_none).unwrap_or_else(|| {
        places.push(None);
        places.len() - 1
    });
    places[number] = Some(value);
    number as u32
}

/// All states and pages.
pub struct Conversations {
    sizes: Sizes,
    budget: u64,
    bindings: Bindings,
    ints: wgpu::Buffer,
    states: Vec<Option<State>>,
    bound: Mutex<HashMap<Vec<u32>, BindGroup>>,
    /// For each page, its place in every buffer.
    places: Vec<Option<u32>>,
    free_places: Vec<u32>,
    capacity: u64,
    /// One for each part of a page.
    buffers: Vec<(Buffer, BindGroup)>,
    /// A move of the pages that has reached only some buffers, for want of memory.
    unfinished: Option<Move>,
    /// The old places of the pages in that move, in order.
    moving: Vec<u32>,
}

/// New buffers for the pages, with no gaps between them.
#[derive(Clone, Copy)]
struct Move {
    capacity: u64,
    done: usize,
}

impl Conversations {
    pub fn new(sizes: Sizes, budget: u64, bindings: Bindings, ints: wgpu::Buffer) -> Self {
        let (states, bound, places, free_places, buffers, moving) = Default::default();
        Self {
            sizes,
            budget,
            bindings,
            ints,
            states,
            bound,
            places,
            free_places,
            capacity: 0,
            buffers,
            unfinished: None,
            moving,
        }
    }

    pub fn state(&self, state: StateId) -> &State {
        self.states[state.0 as usize].as_ref().expect("the state is live")
    }

    pub fn most_states_together(&self) -> usize {
        self.bindings.most_states
    }

    /// DeltaNet's binding of some states, and how many it has: one, or the most, of which the last is repeated.
    pub fn bind(&self, states: &[StateId]) -> (BindGroup, usize) {
        let count = if states.len() == 1 { 1 } else { self.most_states_together() };
        let mut bound = self.bound.lock().unwrap_or_else(PoisonError::into_inner);
        if bound.len() > MOST_KEPT_BINDINGS {
            bound.clear();
        }
        let group = bound.entry(states.iter().map(|state| state.0).collect()).or_insert_with(|| {
            let buffers = Vec::from_iter((0..count).map(|n| &self.state(states[n.min(states.len() - 1)]).buffer));
            self.bindings.states(&self.ints, &buffers)
        });
        (group.clone(), count)
    }

    /// A page's place in the buffers, which changes whenever a state or page is made.
    pub fn place(&self, page: PageId) -> u32 {
        self.places[page.0 as usize].expect("the page is live")
    }

    pub fn layout(&self) -> &StateLayout {
        &self.sizes.layout
    }

    /// The pages of a block, if it has any.
    pub fn pages(&self, block: usize) -> Option<&BindGroup> {
        self.sizes.parts.binary_search_by_key(&block, |part| part.0).ok().map(|part| &self.buffers[part].1)
    }

    /// How many pages the budget allows beside the states, and `more` states.
    fn room_for_pages(&self, more: usize) -> u64 {
        let states = ((self.states.iter().flatten().count() + more) * self.sizes.state_bytes) as u64;
        self.budget.saturating_sub(states).checked_div(self.sizes.page_bytes as u64).unwrap_or(u64::MAX)
    }

    pub fn new_state(&mut self, gpu: &mut Gpu) -> Result<StateId> {
        let (room, live) = (self.room_for_pages(1), self.capacity - self.free_places.len() as u64);
        if self.capacity > room.max(live) {
            // Halfway, so that neither the next state nor the next page moves them again.
            self.move_pages(gpu, live.midpoint(room.max(live)))?;
        }
        let buffer = gpu.buffer(self.sizes.state_bytes as u64)?;
        let (as_memory, as_weights) = (self.bindings.memory(&buffer), self.bindings.weights(&buffer, None));
        Ok(StateId(insert(&mut self.states, State { buffer, as_memory, as_weights })))
    }

    pub fn free_state(&mut self, state: StateId) {
        self.states[state.0 as usize].take().expect("the state is live");
        self.bound = Mutex::default();
    }

    pub fn copy_state(&self, gpu: &mut Gpu, from: StateId, to: StateId) {
        if from != to {
            let [from, to] = [from, to].map(|state| &self.state(state).buffer.raw);
            gpu.copies().copy_buffer_to_buffer(from, 0, to, 0, self.sizes.state_bytes as u64);
        }
    }

    /// Whether another page needs larger buffers.
    pub fn is_full(&self) -> bool {
        self.free_places.is_empty()
    }

    pub fn new_page(&mut self, gpu: &mut Gpu) -> Result<PageId> {
        self.settle(gpu)?;
        if self.is_full() {
            let doubled = (2 * self.capacity).max(16).min(self.room_for_pages(0));
            self.move_pages(gpu, doubled.max(self.capacity + 1))?;
        }
        let place = self.free_places.pop().expect("room was made");
        Ok(PageId(insert(&mut self.places, place)))
    }

    pub fn free_page(&mut self, page: PageId) {
        self.free_places.push(self.places[page.0 as usize].take().expect("the page is live"));
    }

    /// The memory that states and pages take, with the places that are free.
    pub fn bytes(&self) -> u64 {
        (self.states.iter().flatten().count() * self.sizes.state_bytes) as u64
            + self.capacity * self.sizes.page_bytes as u64
    }

    /// Whether [`Conversations::trim`] would free much.
    pub fn has_slack(&self) -> bool {
        let free = self.free_places.len() as u64;
        4 * free > self.capacity && free * self.sizes.page_bytes as u64 >= LEAST_SLACK
    }

    /// Whether so few places are in use that they are worth trimming even with memory to spare.
    pub fn is_sparse(&self) -> bool {
        self.has_slack() && 3 * self.free_places.len() as u64 > 2 * self.capacity
    }

    /// Gives back the memory of most free places.
    pub fn trim(&mut self, gpu: &mut Gpu) -> Result<()> {
        let live = self.places.iter().flatten().count() as u64;
        self.move_pages(gpu, live + live / 8)
    }

    /// The places that are in use, in order.
    fn live_places(&self) -> Vec<u32> {
        let mut live: Vec<_> = self.places.iter().flatten().copied().collect();
        live.sort_unstable();
        live
    }

    fn move_pages(&mut self, gpu: &mut Gpu, capacity: u64) -> Result<()> {
        self.settle(gpu)?;
        self.unfinished = Some(Move { capacity, done: 0 });
        self.moving = self.live_places();
        self.settle(gpu)
    }

    /// Ends a move, one buffer at a time. It must succeed before any page is used.
    pub fn settle(&mut self, gpu: &mut Gpu) -> Result<()> {
        let Some(Move { capacity, done }) = self.unfinished else { return Ok(()) };
        for index in done..self.sizes.parts.len() {
            let each = self.sizes.parts[index].1.bytes();
            let buffer = gpu.buffer(capacity * each)?;
            let mut to = 0;
            for run in self.moving.chunk_by(|a, b| a + 1 == *b) {
                let (old, len) = (&self.buffers[index].0.raw, run.len() as u64 * each);
                gpu.copies().copy_buffer_to_buffer(old, u64::from(run[0]) * each, &buffer.raw, to, len);
                to += len;
            }
            gpu.wait()?;
            let group = self.bindings.memory(&buffer);
            self.buffers.splice(index..self.buffers.len().min(index + 1), [(buffer, group)]);
            self.unfinished = Some(Move { capacity, done: index + 1 });
        }
        for place in self.places.iter_mut().flatten() {
            *place = self.moving.partition_point(|earlier| earlier < place) as u32;
        }
        let live = self.live_places();
        self.free_places = (0..capacity as u32).rev().filter(|place| live.binary_search(place).is_err()).collect();
        (self.capacity, self.unfinished) = (capacity, None);
        Ok(())
    }

    /// Of each part of a page: its block, its format, its buffer, and the byte at which it starts there.
    fn parts(&self, page: PageId) -> impl Iterator<Item = (usize, &PageFormat, &Buffer, u64)> {
        let (place, parts) = (u64::from(self.place(page)), self.sizes.parts.iter().zip(&self.buffers));
        parts.map(move |((block, format), (buffer, _))| (*block, format, buffer, place * format.bytes()))
    }

    pub fn copy_page(&mut self, gpu: &mut Gpu, from: PageId, to: PageId) -> Result<()> {
        self.settle(gpu)?;
        // A buffer cannot be copied to itself.
        let between = gpu.buffer(self.sizes.part_bytes)?;
        for ((_, format, buffer, from), (.., to)) in self.parts(from).zip(self.parts(to)) {
            gpu.copies().copy_buffer_to_buffer(&buffer.raw, from, &between.raw, 0, format.bytes());
            gpu.copies().copy_buffer_to_buffer(&between.raw, 0, &buffer.raw, to, format.bytes());
        }
        Ok(())
    }

    pub fn read_page(&mut self, gpu: &mut Gpu, page: PageId) -> Result<Vec<f32>> {
        self.settle(gpu)?;
        let (gathered, mut end) = (gpu.buffer(self.sizes.page_bytes as u64)?, 0);
        for (_, format, buffer, start) in self.parts(page) {
            gpu.copies().copy_buffer_to_buffer(&buffer.raw, start, &gathered.raw, end, format.bytes());
            end += format.bytes();
        }
        let words: Vec<u32> = gpu.read_words(&gathered, 0, self.sizes.page_bytes / 4)?;
        let (mut values, mut rest) = (vec![0.0; self.layout().page_len()], &words[..]);
        for (block, format) in &self.sizes.parts {
            values[self.layout().numbers(*block)].copy_from_slice(&format.decode(rest));
            rest = &rest[format.words()..];
        }
        Ok(values)
    }

    pub fn write_page(&mut self, gpu: &mut Gpu, page: PageId, values: &[f32]) -> Result<()> {
        self.settle(gpu)?;
        self.parts(page).try_for_each(|(block, format, buffer, start)| {
            gpu.write_words(buffer, start as usize / 4, &format.encode(&values[self.layout().numbers(block)]))
        })
    }
}
