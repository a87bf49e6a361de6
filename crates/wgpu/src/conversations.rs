//! States and pages on the device.
//!
//! A state is a buffer of its own. Pages lie in one buffer for each attention layer, so that one dispatch reaches them
//! all; those buffers are replaced by larger or smaller ones as pages and states compete for the budget.

use redlite_backend::{KvType, PAGE_TOKENS, PageId, Result, StateId};
use redlite_model::Model;
use wgpu::BindGroup;

use crate::gpu::{Buffer, Gpu};
use crate::pages::Layout;
use crate::program::Bindings;

/// Fewer bytes of unused pages are not worth moving the others for.
const LEAST_SLACK: u64 = 4 << 20;

/// The sizes of states and pages.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub state_bytes: usize,
    pub page_bytes: usize,
    layers: usize,
    /// Of one page in one layer.
    layer_bytes: u64,
    /// That one buffer can hold.
    most_pages: u64,
    layout: Layout,
}

impl Sizes {
    pub fn new(model: &Model, kv: KvType, buffer_bytes: u64) -> Self {
        let (layout, layers) = (Layout::new(model, kv), model.attention_layers());
        let layer_bytes = 4 * layout.words();
        Self {
            state_bytes: model.recurrent_layers() * model.shape.delta_net.state_len() * size_of::<f32>(),
            page_bytes: layers * layer_bytes,
            layers,
            layer_bytes: layer_bytes as u64,
            most_pages: buffer_bytes / layer_bytes as u64,
            layout,
        }
    }

    /// Bytes of a conversation.
    pub fn conversation(&self, tokens: usize) -> u64 {
        (self.state_bytes + tokens.div_ceil(PAGE_TOKENS) * self.page_bytes) as u64
    }

    /// The largest buffer that a conversation needs.
    pub fn largest(&self, tokens: usize) -> u64 {
        (self.state_bytes as u64).max(tokens.div_ceil(PAGE_TOKENS) as u64 * self.layer_bytes)
    }

    /// The memory that a budget needs, given that one layer's pages exist twice while they move.
    pub fn with_growth(&self, budget: u64) -> u64 {
        budget + budget.checked_div(self.layers as u64).unwrap_or(0)
    }

    /// The budget that some memory allows.
    pub fn without_growth(&self, room: u64) -> u64 {
        match self.layers as u64 {
            0 => room,
            layers => (room / (layers + 1) * layers).min(self.most_pages * self.page_bytes as u64),
        }
    }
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
    states: Vec<Option<State>>,
    /// For each page, its place in every layer's buffer.
    places: Vec<Option<u32>>,
    free_places: Vec<u32>,
    capacity: u64,
    layers: Vec<(Buffer, BindGroup)>,
    /// A move of the pages that has reached only some layers, for want of memory.
    unfinished: Option<Move>,
    /// The old places of the pages in that move, in order.
    moving: Vec<u32>,
}

/// New buffers for the pages, with no gaps between them.
#[derive(Clone, Copy)]
struct Move {
    capacity: u64,
    layers_done: usize,
}

impl Conversations {
    pub fn new(sizes: Sizes, budget: u64, bindings: Bindings) -> Self {
        let (states, places, free_places, layers, moving) = Default::default();
        Self { sizes, budget, bindings, states, places, free_places, capacity: 0, layers, unfinished: None, moving }
    }

    pub fn state(&self, state: StateId) -> &State {
        self.states[state.0 as usize].as_ref().expect("the state is live")
    }

    /// A page's place in the buffers, which changes whenever a state or page is made.
    pub fn place(&self, page: PageId) -> u32 {
        self.places[page.0 as usize].expect("the page is live")
    }

    /// The pages of an attention layer.
    pub fn pages(&self, index: usize) -> &BindGroup {
        &self.layers[index].1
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
        self.unfinished = Some(Move { capacity, layers_done: 0 });
        self.moving = self.live_places();
        self.settle(gpu)
    }

    /// Ends a move, one layer at a time. It must succeed before any page is used.
    pub fn settle(&mut self, gpu: &mut Gpu) -> Result<()> {
        let Some(Move { capacity, layers_done }) = self.unfinished else { return Ok(()) };
        let each = self.sizes.layer_bytes;
        for index in layers_done..self.sizes.layers {
            let buffer = gpu.buffer(capacity * each)?;
            let mut to = 0;
            for run in self.moving.chunk_by(|a, b| a + 1 == *b) {
                let (old, len) = (&self.layers[index].0.raw, run.len() as u64 * each);
                gpu.copies().copy_buffer_to_buffer(old, u64::from(run[0]) * each, &buffer.raw, to, len);
                to += len;
            }
            gpu.wait()?;
            let group = self.bindings.memory(&buffer);
            self.layers.splice(index..self.layers.len().min(index + 1), [(buffer, group)]);
            self.unfinished = Some(Move { capacity, layers_done: index + 1 });
        }
        for place in self.places.iter_mut().flatten() {
            *place = self.moving.partition_point(|earlier| earlier < place) as u32;
        }
        let live = self.live_places();
        self.free_places = (0..capacity as u32).rev().filter(|place| live.binary_search(place).is_err()).collect();
        (self.capacity, self.unfinished) = (capacity, None);
        Ok(())
    }

    /// The byte at which a page starts in every layer's buffer.
    fn start(&self, page: PageId) -> u64 {
        u64::from(self.place(page)) * self.sizes.layer_bytes
    }

    pub fn copy_page(&mut self, gpu: &mut Gpu, from: PageId, to: PageId) -> Result<()> {
        self.settle(gpu)?;
        // A buffer cannot be copied to itself.
        let (len, between) = (self.sizes.layer_bytes, gpu.buffer(self.sizes.layer_bytes)?);
        for (buffer, _) in &self.layers {
            gpu.copies().copy_buffer_to_buffer(&buffer.raw, self.start(from), &between.raw, 0, len);
            gpu.copies().copy_buffer_to_buffer(&between.raw, 0, &buffer.raw, self.start(to), len);
        }
        Ok(())
    }

    pub fn read_page(&mut self, gpu: &mut Gpu, page: PageId) -> Result<Vec<f32>> {
        self.settle(gpu)?;
        let (len, gathered) = (self.sizes.layer_bytes, gpu.buffer(self.sizes.page_bytes as u64)?);
        for (index, (buffer, _)) in (0..).zip(&self.layers) {
            gpu.copies().copy_buffer_to_buffer(&buffer.raw, self.start(page), &gathered.raw, index * len, len);
        }
        let words: Vec<u32> = gpu.read_words(&gathered, 0, self.sizes.page_bytes / 4)?;
        Ok(words.chunks(len as usize / 4).flat_map(|layer| self.sizes.layout.decode(layer)).collect())
    }

    pub fn write_page(&mut self, gpu: &mut Gpu, page: PageId, values: &[f32]) -> Result<()> {
        self.settle(gpu)?;
        let (layout, at) = (self.sizes.layout, self.start(page) as usize / 4);
        let mut layers = self.layers.iter().zip(values.chunks(layout.numbers()));
        layers.try_for_each(|((buffer, _), values)| gpu.write_words(buffer, at, &layout.encode(values)))
    }
}
