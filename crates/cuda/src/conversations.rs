//! States and pages on the device.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;
use redlite_backend::{Error, KvType, Memory, PageId, Q8Block, Result, StateId};

use crate::abi::{KV_BLOCK, Ptr};
use crate::chunking::Chunking;
use crate::driver::{DeviceMemory, Gpu};

#[derive(Debug)]
struct Slab {
    /// Absent if it is the expert cache's.
    memory: Option<DeviceMemory>,
    /// Chunks in use.
    used: usize,
}

/// The live states and pages. Memory is taken as they grow, from the device or from the expert cache, and then kept for
/// reuse unless it is the host's too.
#[derive(Debug)]
pub struct Conversations {
    gpu: Arc<Gpu>,
    pub chunking: Chunking,
    most_chunks: usize,
    /// If slabs are taken from the expert cache: the end of its memory, below which they lie.
    top: Option<u64>,
    /// One that was given back keeps its place and its chunks' ids.
    slabs: Vec<Option<Slab>>,
    /// Every chunk's address. A page's id is that of its chunk.
    addresses: Vec<u64>,
    /// The lowest are taken first, so that the last slabs empty.
    free_chunks: BTreeSet<u32>,
    states: Vec<Vec<u32>>,
    free_states: Vec<u32>,
}

impl Conversations {
    pub fn new(gpu: &Arc<Gpu>, chunking: Chunking, most_chunks: usize, top: Option<u64>) -> Self {
        let (slabs, addresses, free_chunks, states, free_states) = Default::default();
        Self { gpu: gpu.clone(), chunking, most_chunks, top, slabs, addresses, free_chunks, states, free_states }
    }

    pub fn page_address(&self, page: PageId) -> u64 {
        self.addresses[page.0 as usize]
    }

    pub fn state_addresses(&self, state: StateId) -> impl Iterator<Item = u64> {
        self.states[state.0 as usize].iter().map(|&chunk| self.addresses[chunk as usize])
    }

    /// The memory that it has from the device.
    pub fn bytes(&self) -> u64 {
        self.slabs.iter().flatten().flat_map(|slab| &slab.memory).map(DeviceMemory::bytes).sum()
    }

    /// What it will have from the expert cache once it has taken so many more chunks.
    pub fn cache_bytes_with(&self, chunks: usize) -> u64 {
        let each = self.chunking.slab_chunks();
        let slabs = self.slabs.len() + chunks.saturating_sub(self.free_chunks.len()).div_ceil(each);
        self.top.map_or(0, |_| self.chunking.bytes_for(self.most_chunks.min(slabs * each)))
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
            let (start, memory) = match self.top {
                Some(top) => (top - self.chunking.bytes_for(chunks.end), None),
                None => {
                    let memory = DeviceMemory::new(&self.gpu, (chunks.len() * chunk_bytes) as u64)?;
                    (memory.start().0, Some(memory))
                }
            };
            self.addresses.resize(self.addresses.len().max(chunks.end), 0);
            for (index, chunk) in chunks.enumerate() {
                self.addresses[chunk] = start + (index * chunk_bytes) as u64;
                self.free_chunks.insert(chunk as u32);
            }
            self.slabs.resize_with(self.slabs.len().max(number + 1), || None);
            self.slabs[number] = Some(Slab { memory, used: 0 });
        }
        let taken: Vec<_> = self.free_chunks.iter().copied().take(count).collect();
        for &chunk in &taken {
            self.gpu.clear(Ptr::<u8>::new(self.addresses[chunk as usize]), chunk_bytes)?;
        }
        for chunk in &taken {
            self.free_chunks.remove(chunk);
            self.slabs[*chunk as usize / self.chunking.slab_chunks()].iter_mut().for_each(|slab| slab.used += 1);
        }
        Ok(taken)
    }

    fn give_back(&mut self, chunk: u32) {
        let number = chunk as usize / self.chunking.slab_chunks();
        self.free_chunks.insert(chunk);
        self.slabs[number].iter_mut().for_each(|slab| slab.used -= 1);
        if self.slabs[number].take_if(|slab| slab.used == 0 && self.gpu.info.is_integrated).is_some() {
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
        let chunk_len = self.chunking.chunk_bytes / 4;
        let mut held = vec![0f32; self.chunking.state_chunks * chunk_len];
        for (address, part) in self.state_addresses(state).zip(held.chunks_mut(chunk_len)) {
            self.gpu.read_into(Ptr::new(address), part)?;
        }
        Ok(self.chunking.unpack_state(held))
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        let held = self.chunking.pack_state(values);
        let mut parts = self.state_addresses(state).zip(held.chunks(self.chunking.chunk_bytes / 4));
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
