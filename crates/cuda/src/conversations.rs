//! States and pages on the device.
//!
//! Both are made of chunks of one size, a page being one chunk, so memory that either gives back serves the other.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use redlite_backend::{BlockState, Error, KvType, Memory, PAGE_TOKENS, PageId, Q8Block, Result, StateId, StateLayout};
use redlite_model::{DeltaNetShape, Model, Op};

use crate::abi::{self, HISTORY, KV_BLOCK, MOST_PENDING, PENDING_LEN, Pending, Ptr};
use crate::driver::{DeviceMemory, GRANULE, Gpu};

const _: () = assert!(abi::PAGE_TOKENS == PAGE_TOKENS && HISTORY + 1 == DeltaNetShape::TAPS);
const _: () = assert!(KV_BLOCK == KvType::BLOCK);

/// Chunks are allocated about this many bytes at a time, so that little is lost to the driver's rounding.
const SLAB_BYTES: usize = 24 << 20;

/// A DeltaNet's part of a state.
#[derive(Clone, Copy, Debug)]
struct Recurrent {
    block: usize,
    shape: DeltaNetShape,
}

/// How states and pages map to chunks.
#[derive(Clone, Debug)]
pub struct Chunking {
    pub layout: StateLayout,
    pub chunk_bytes: usize,
    /// Value heads in a chunk of a state, and the floats from one to the next.
    pub chunk_heads: usize,
    pub head_stride: usize,
    pub state_chunks: usize,
    recurrent: Vec<Recurrent>,
}

fn head_len(shape: &DeltaNetShape) -> usize {
    (3 * HISTORY + shape.dim + 2 * MOST_PENDING) * shape.dim + PENDING_LEN
}

/// Brings a head's matrix up to date with the tokens that are noted beside it.
fn apply_pending(head: &mut [f32], dim: usize) {
    let (matrix, notes) = head[3 * HISTORY * dim..].split_at_mut(dim * dim);
    let (pending, tokens) = notes.split_at(PENDING_LEN);
    let pending: &Pending = bytemuck::from_bytes(bytemuck::cast_slice(pending));
    for (token, decay) in tokens.chunks(2 * dim).zip(pending.decays).take(pending.counts[0] as usize) {
        let (key, change) = token.split_at(dim);
        for (row, key) in matrix.chunks_mut(dim).zip(key) {
            row.iter_mut().zip(change).for_each(|(cell, change)| *cell = *cell * decay + key * change);
        }
    }
}

impl Chunking {
    pub fn new(model: &Model, layout: StateLayout) -> Self {
        let recurrent = model.blocks.iter().enumerate().filter_map(|(block, found)| match &found.op {
            Op::DeltaNet(net) => Some(Recurrent { block, shape: net.shape }),
            _ => None,
        });
        let recurrent: Vec<_> = recurrent.collect();
        let head_stride = recurrent.iter().map(|net| head_len(&net.shape)).max().unwrap_or(1);
        let chunk_bytes = layout.page_bytes().max(4 * head_stride);
        let chunk_heads = chunk_bytes / (4 * head_stride);
        let state_chunks = recurrent.iter().map(|net| net.shape.value_heads).sum::<usize>().div_ceil(chunk_heads);
        Self { layout, chunk_bytes, chunk_heads, head_stride, state_chunks, recurrent }
    }

    /// The value heads of a state that come before a block's.
    pub fn first_head(&self, block: usize) -> usize {
        self.recurrent.iter().take_while(|net| net.block < block).map(|net| net.shape.value_heads).sum()
    }

    /// Where a block's keys start in a page, in bytes.
    pub fn page_offset(&self, block: usize) -> usize {
        self.layout.kv.bytes_for(self.layout.numbers(block).start)
    }

    /// Chunks for some states and the pages of `tokens` tokens.
    pub fn chunks_for(&self, states: usize, tokens: usize) -> usize {
        states * self.state_chunks + tokens.div_ceil(PAGE_TOKENS)
    }

    fn slab_chunks(&self) -> usize {
        (SLAB_BYTES / self.chunk_bytes).max(1)
    }

    /// Device memory that some chunks take.
    pub fn bytes_for(&self, chunks: usize) -> u64 {
        let slab = |chunks: usize| ((chunks * self.chunk_bytes) as u64).next_multiple_of(GRANULE);
        (chunks / self.slab_chunks()) as u64 * slab(self.slab_chunks()) + slab(chunks % self.slab_chunks())
    }

    /// The most chunks that some device memory holds.
    pub fn chunks_in(&self, bytes: u64) -> usize {
        let slab = self.bytes_for(self.slab_chunks());
        (bytes / slab) as usize * self.slab_chunks() + (bytes % slab / GRANULE * GRANULE) as usize / self.chunk_bytes
    }

    /// Where a page of bytes has each [`Q8Block`] of the layout, and its scale. Attention's keys, like its values, are
    /// their bytes in the same order and then their scales as `[scale of a token][token]`.
    fn q8_places(&self) -> impl Iterator<Item = (usize, usize)> {
        let parts = self.layout.blocks.iter().filter_map(|block| match block {
            BlockState::Kv(both) => Some([0, both.len() / 2].map(|at| (both.start + at, both.len() / 2))),
            _ => None,
        });
        parts.flatten().flat_map(|(first, numbers)| {
            let (start, across) = (KvType::Q8.bytes_for(first), numbers / PAGE_TOKENS / KV_BLOCK);
            let scale_at = move |index| start + numbers + 2 * (index % across * PAGE_TOKENS + index / across);
            (0..PAGE_TOKENS * across).map(move |index| (start + index * KV_BLOCK, scale_at(index)))
        })
    }

    /// Each value head of a state: its DeltaNet, its number there, and its first float in the chunks.
    fn heads(&self) -> impl Iterator<Item = (Recurrent, usize, usize)> {
        let heads = self.recurrent.iter().flat_map(|&net| (0..net.shape.value_heads).map(move |head| (net, head)));
        heads.enumerate().map(|(number, (net, head))| {
            (net, head, number / self.chunk_heads * self.chunk_bytes / 4 + number % self.chunk_heads * self.head_stride)
        })
    }

    /// Calls `visit(index in the layout, index in the chunks, count)` for each run of a state's numbers.
    /// The history of a query or key is visited once for each value head that keeps it.
    fn for_runs(&self, mut visit: impl FnMut(usize, usize, usize)) {
        for (Recurrent { block, shape }, head, start) in self.heads() {
            let (first, dim) = (self.layout.numbers(block).start, shape.dim);
            for (age, part) in (0..HISTORY).flat_map(|age| (0..3).map(move |part| (age, part))) {
                let channel = part * shape.key_width() + dim * if part == 2 { head } else { shape.key_head(head) };
                visit(first + age * shape.channels() + channel, start + (3 * age + part) * dim, dim);
            }
            visit(first + HISTORY * shape.channels() + head * dim * dim, start + 3 * HISTORY * dim, dim * dim);
        }
    }
}

/// The live states and pages. Memory is taken from the device as they grow, and then kept for reuse unless it is
/// the host's too.
#[derive(Debug)]
pub struct Conversations {
    gpu: Arc<Gpu>,
    pub chunking: Chunking,
    most_chunks: usize,
    /// Each with how many of its chunks are in use. One that was given back keeps its place and its chunks' ids.
    slabs: Vec<Option<(DeviceMemory, usize)>>,
    /// Every chunk's address. A page's id is that of its chunk.
    addresses: Vec<u64>,
    /// The lowest are taken first, so that the last slabs empty.
    free_chunks: BTreeSet<u32>,
    states: Vec<Vec<u32>>,
    free_states: Vec<u32>,
}

impl Conversations {
    pub fn new(gpu: &Arc<Gpu>, chunking: Chunking, most_chunks: usize) -> Self {
        let (slabs, addresses, free_chunks, states, free_states) = Default::default();
        Self { gpu: gpu.clone(), chunking, most_chunks, slabs, addresses, free_chunks, states, free_states }
    }

    pub fn page_address(&self, page: PageId) -> u64 {
        self.addresses[page.0 as usize]
    }

    pub fn state_addresses(&self, state: StateId) -> impl Iterator<Item = u64> {
        self.states[state.0 as usize].iter().map(|&chunk| self.addresses[chunk as usize])
    }

    /// The device memory that it holds.
    pub fn bytes(&self) -> u64 {
        self.slabs.iter().flatten().map(|slab| slab.0.bytes()).sum()
    }

    /// The ids of a slab's chunks.
    fn chunks_of(&self, slab: usize) -> Range<usize> {
        let each = self.chunking.slab_chunks();
        slab * each..self.most_chunks.min((slab + 1) * each)
    }

    /// Chunks of zeros. On failure none is taken.
    fn take(&mut self, count: usize) -> Result<Vec<u32>> {
        let chunk_bytes = self.chunking.chunk_bytes;
        while self.free_chunks.len() < count {
            let number = self.slabs.iter().position(Option::is_none).unwrap_or(self.slabs.len());
            let chunks = self.chunks_of(number);
            if chunks.is_empty() {
                let reason = "conversations fill their part of the GPU's memory".into();
                return Err(Error::OutOfMemory { bytes: (count * chunk_bytes) as u64, reason });
            }
            let slab = DeviceMemory::new(&self.gpu, (chunks.len() * chunk_bytes) as u64)?;
            self.addresses.resize(self.addresses.len().max(chunks.end), 0);
            for (index, chunk) in chunks.enumerate() {
                self.addresses[chunk] = slab.start().at(index * chunk_bytes).0;
                self.free_chunks.insert(chunk as u32);
            }
            self.slabs.resize_with(self.slabs.len().max(number + 1), || None);
            self.slabs[number] = Some((slab, 0));
        }
        let taken: Vec<_> = self.free_chunks.iter().copied().take(count).collect();
        for &chunk in &taken {
            self.gpu.clear(Ptr::<u8>::new(self.addresses[chunk as usize]), chunk_bytes)?;
        }
        for chunk in &taken {
            self.free_chunks.remove(chunk);
            self.slabs[*chunk as usize / self.chunking.slab_chunks()].iter_mut().for_each(|slab| slab.1 += 1);
        }
        Ok(taken)
    }

    fn give_back(&mut self, chunk: u32) {
        let number = chunk as usize / self.chunking.slab_chunks();
        self.free_chunks.insert(chunk);
        self.slabs[number].iter_mut().for_each(|slab| slab.1 -= 1);
        if self.slabs[number].take_if(|slab| slab.1 == 0 && self.gpu.info.is_integrated).is_some() {
            self.chunks_of(number).for_each(|chunk| _ = self.free_chunks.remove(&(chunk as u32)));
        }
    }

    fn copy_chunk(&self, from: u64, to: u64) -> Result<()> {
        self.gpu.copy(Ptr::<u8>::new(from), Ptr::new(to), self.chunking.chunk_bytes)
    }
}

impl Memory for Conversations {
    fn new_state(&mut self) -> Result<StateId> {
        let chunks = self.take(self.chunking.state_chunks)?;
        let id = self.free_states.pop().unwrap_or_else(|| {
            self.states.push(Vec::new());
            self.states.len() as u32 - 1
        });
        self.states[id as usize] = chunks;
        Ok(StateId(id))
    }

    fn free_state(&mut self, state: StateId) {
        std::mem::take(&mut self.states[state.0 as usize]).into_iter().for_each(|chunk| self.give_back(chunk));
        self.free_states.push(state.0);
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        self.state_addresses(from).zip(self.state_addresses(to)).try_for_each(|(from, to)| self.copy_chunk(from, to))
    }

    fn read_state(&mut self, state: StateId) -> Result<Vec<f32>> {
        let Chunking { chunk_bytes, state_chunks, .. } = self.chunking;
        let mut held = vec![0f32; state_chunks * chunk_bytes / 4];
        for (address, part) in self.state_addresses(state).zip(held.chunks_mut(chunk_bytes / 4)) {
            self.gpu.read_into(Ptr::new(address), part)?;
        }
        for (Recurrent { shape, .. }, _, start) in self.chunking.heads() {
            apply_pending(&mut held[start..][..head_len(&shape)], shape.dim);
        }
        let mut values = vec![0.0; self.chunking.layout.state_len()];
        self.chunking.for_runs(|outer, inner, count| values[outer..][..count].copy_from_slice(&held[inner..][..count]));
        Ok(values)
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        let chunk_len = self.chunking.chunk_bytes / 4;
        let mut held = vec![0f32; self.chunking.state_chunks * chunk_len];
        self.chunking.for_runs(|outer, inner, count| held[inner..][..count].copy_from_slice(&values[outer..][..count]));
        let mut parts = self.state_addresses(state).zip(held.chunks(chunk_len));
        parts.try_for_each(|(address, part)| self.gpu.write(Ptr::new(address), part))
    }

    fn new_page(&mut self) -> Result<PageId> {
        Ok(PageId(self.take(1)?[0]))
    }

    fn free_page(&mut self, page: PageId) {
        self.give_back(page.0);
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.copy_chunk(self.page_address(from), self.page_address(to))
    }

    fn read_page(&mut self, page: PageId) -> Result<Vec<f32>> {
        let (address, len) = (self.page_address(page), self.chunking.layout.page_len());
        match self.chunking.layout.kv {
            KvType::F32 => self.gpu.read(Ptr::new(address), len),
            KvType::F16 => Ok(self.gpu.read::<f16>(Ptr::new(address), len)?.to_f32_vec()),
            KvType::Q8 => {
                let held = self.gpu.read::<u8>(Ptr::new(address), KvType::Q8.bytes_for(len))?;
                let blocks = self.chunking.q8_places().flat_map(|(at, scale_at)| {
                    let scale = f16::from_le_bytes([held[scale_at], held[scale_at + 1]]).to_f32();
                    held[at..][..KV_BLOCK].iter().map(move |&byte| scale * f32::from(byte.cast_signed()))
                });
                Ok(blocks.collect())
            }
        }
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), self.chunking.layout.page_len());
        let (to, kv) = (Ptr::new(self.page_address(page)), self.chunking.layout.kv);
        if kv != KvType::Q8 {
            return write_activations(&self.gpu, to, values, kv == KvType::F32);
        }
        let mut held = vec![0; kv.bytes_for(values.len())];
        for ((at, scale_at), block) in self.chunking.q8_places().zip(values.chunks(KV_BLOCK)) {
            let Q8Block { scale, codes } = Q8Block::new(block);
            held[scale_at..][..2].copy_from_slice(&scale.to_le_bytes());
            held[at..][..KV_BLOCK].copy_from_slice(bytemuck::cast_slice(&codes));
        }
        self.gpu.write(to, &held)
    }
}

/// Writes numbers as F32 if the run is exact, or else as F16.
pub fn write_activations(gpu: &Gpu, to: Ptr<u8>, values: &[f32], exact: bool) -> Result<()> {
    if exact {
        return gpu.write(to.cast(), values);
    }
    let mut halves = vec![f16::ZERO; values.len()];
    halves.convert_from_f32_slice(values);
    gpu.write(to.cast(), &halves)
}
