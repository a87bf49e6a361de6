//! The ways by which experts cross the link: a kernel that the step waits for, and uploads that it does not.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use redlite_backend::{Options, Result};
use redlite_experts::Lease;
use redlite_model::Model;

use super::mailbox::Mailbox;
use crate::abi::{Fetch, Narrow, Ptr, Traffic, Transfer};
use crate::driver::{Gpu, Kernel, LaunchConfig, Pinned, SideStream};
use crate::experts::ExpertSizes;
use crate::queue::{Queue, Release};
use crate::scratch::Scratch;
use crate::stored::{expert_parts, expert_stride};

const FETCH: Kernel<Fetch> = Kernel::new("fetch");
const NARROW: Kernel<Narrow> = Kernel::new("narrow");

/// Of the staging area, if that holds a token's experts: enough for two runs that each keep the link busy.
const STAGING_BYTES: u64 = 48 << 20;

/// A copy of this size is worth a thread.
const THREAD_BYTES: usize = 3 << 20;

/// Where a mixture's matrices lie in each of its experts, on the device.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    pub at: [u64; 3],
    pub bytes: [usize; 3],
    pub stride: u64,
}

impl Parts {
    /// An expert's matrices, in memory that has the mixture's experts in order.
    pub fn of(self, experts: &[u8], expert: u32) -> [&[u8]; 3] {
        [0, 1, 2].map(|part| &experts[(u64::from(expert) * self.stride + self.at[part]) as usize..][..self.bytes[part]])
    }
}

/// The experts that the staging area holds, and the bytes of each.
pub fn staging(model: &Model) -> (usize, usize) {
    let largest = ExpertSizes::new(model).largest;
    let top_k = model.moes().map(|moe| moe.router.top_k).max().unwrap_or(0);
    let experts = (STAGING_BYTES / largest.max(1)) as usize;
    (experts.min(model.experts_per_moe()).max(top_k).max(2), largest as usize)
}

/// Bytes a second.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub link: f64,
    /// Of a copy into the staging area.
    pub staging: f64,
}

#[derive(Debug)]
pub struct Link {
    gpu: Arc<Gpu>,
    /// Before the leases, so that its copies end first.
    side: SideStream,
    /// Uploads that may be under way, each with its number and what keeps its source.
    uploads: VecDeque<(u32, Vec<Lease>)>,
    pub mailbox: Mailbox,
    /// Pinned memory, through which experts pass if their own is not.
    staging: Pinned,
    pub staged_experts: usize,
    pub parts: Vec<Parts>,
    scratch: Scratch,
    /// Bytes a second of the real link, and of the one that it stands in for.
    narrowed: Option<[f64; 2]>,
    multiprocessors: usize,
    threads: usize,
}

impl Link {
    pub fn new(gpu: &Arc<Gpu>, model: &Model, scratch: Scratch, options: &Options) -> Result<Self> {
        let parts = model.moes().map(|moe| Parts {
            at: expert_parts(&moe.routed).map(|part| part.address),
            bytes: moe.routed.tensors().map(|tensor| tensor.bytes()),
            stride: expert_stride(&moe.routed),
        });
        let (staged_experts, largest) = staging(model);
        Ok(Self {
            gpu: gpu.clone(),
            side: SideStream::new(gpu)?,
            uploads: VecDeque::new(),
            mailbox: Mailbox::new(gpu, model, options.exact)?,
            staging: Pinned::new(gpu, staged_experts * largest)?,
            staged_experts,
            parts: parts.collect(),
            scratch,
            narrowed: None,
            threads: options.threads.max(1),
            multiprocessors: gpu.info.multiprocessors,
        })
    }

    /// Times copies to room for the first mixture's experts, after narrowing the link to so many bytes a second.
    pub fn measure(
        &mut self,
        queue: &mut Queue,
        (room, experts): (u64, usize),
        narrowed: Option<f64>,
    ) -> Result<Rates> {
        let (parts, count) = (self.parts[0], self.staged_experts.min(experts));
        let (zeros, bytes) = (vec![0; parts.stride as usize], (count as u64 * parts.stride) as f64);
        let start = Instant::now();
        let transfers: Vec<_> = (0..count)
            .map(|place| Transfer {
                to: room + place as u64 * parts.stride,
                from: self.stage(0, place, &[parts.of(&zeros, 0)])[0],
            })
            .collect();
        let staging = bytes / start.elapsed().as_secs_f64();
        let mut link = self.time(queue, &transfers).map(|time| bytes / time)?;
        if let Some(narrow) = narrowed {
            self.narrowed = Some([link, narrow]);
            link = bytes / self.time(queue, &transfers)?;
            tracing::info!("the narrowed link measures {:.1} GB/s", link / 1e9);
        }
        // A first call may wait for the device, which it must not do while a kernel waits for the host.
        self.side.set(self.uploads_done(), 0)?;
        self.side.wait().map(|()| Rates { link, staging })
    }

    /// The least of a few times that some transfers take.
    fn time(&mut self, queue: &mut Queue, transfers: &[Transfer]) -> Result<f64> {
        (0..3).try_fold(f64::MAX, |least, _| {
            let start = Instant::now();
            self.send(queue, 0, transfers)?;
            self.gpu.wait().map(|()| least.min(start.elapsed().as_secs_f64()))
        })
    }

    /// Copies experts to places in the staging area that no kernel is reading, and gives their matrices' addresses.
    pub fn stage(&mut self, layer: usize, first: usize, experts: &[[&[u8]; 3]]) -> Vec<[u64; 3]> {
        let (Parts { at, stride, .. }, start) = (self.parts[layer], self.staging.start::<u8>().0);
        let (stride, places) = (stride as usize, first..first + experts.len());
        let copy = |(room, experts): (&mut [u8], &[[&[u8]; 3]])| {
            for (room, matrices) in room.chunks_mut(stride).zip(experts) {
                at.iter()
                    .zip(matrices)
                    .for_each(|(&at, matrix)| room[at as usize..][..matrix.len()].copy_from_slice(matrix));
            }
        };
        let each = THREAD_BYTES.div_ceil(stride).max(experts.len().div_ceil(self.threads));
        let mut shares = self.staging.bytes_mut()[first * stride..].chunks_mut(each * stride).zip(experts.chunks(each));
        thread::scope(|scope| {
            let own = shares.next();
            shares.for_each(|share| drop(scope.spawn(move || copy(share))));
            own.into_iter().for_each(copy);
        });
        places.map(|place| at.map(|at| start + (place * stride) as u64 + at)).collect()
    }

    /// Launches the transfers that the device has for a mixture's linked misses.
    pub fn fetch(&mut self, queue: &mut Queue, layer: usize) -> Result<()> {
        self.launch(queue, layer, 0)
    }

    /// Launches these transfers.
    pub fn send(&mut self, queue: &mut Queue, layer: usize, transfers: &[Transfer]) -> Result<()> {
        self.gpu.write(self.scratch.transfers, transfers)?;
        queue.unlink();
        self.launch(queue, layer, transfers.len() as u32)
    }

    fn launch(&mut self, queue: &mut Queue, layer: usize, count: u32) -> Result<()> {
        let Parts { at, stride, .. } = self.parts[layer];
        let [up_at, down_at, stride] = [at[1], at[2], stride].map(|bytes| bytes as u32);
        let Scratch { traffic, transfers, .. } = self.scratch;
        let fetch = Fetch { traffic, transfers, count, up_at, down_at, stride };
        queue.launch(FETCH, LaunchConfig::new([self.multiprocessors, 1, 1], 256), Release::Early, &fetch)?;
        let Some(narrow) = self.narrow(layer, count) else { return Ok(()) };
        queue.launch(NARROW, LaunchConfig::new([1; 3], 1), Release::Early, &narrow)
    }

    fn narrow(&self, layer: usize, count: u32) -> Option<Narrow> {
        let [took, takes] = self.narrowed?.map(|rate| (1e9 * self.parts[layer].stride as f64 / rate) as u64);
        Some(Narrow { traffic: self.scratch.traffic, took, takes, count })
    }

    /// Starts the upload of this number, to a slot.
    ///
    /// # Safety
    /// The matrices must stay as they are until [`Link::finish_uploads`], or while their leases are [kept](Link::keep).
    pub unsafe fn upload(
        &mut self,
        queue: &mut Queue,
        layer: usize,
        (number, to): (u32, u64),
        matrices: [&[u8]; 3],
    ) -> Result<()> {
        self.uploads.push_back((number, Vec::new()));
        for (at, matrix) in self.parts[layer].at.into_iter().zip(matrices) {
            // SAFETY: the caller keeps it.
            unsafe { self.side.send(Ptr::new(to + at), matrix) }?;
        }
        if let Some(narrow) = self.narrow(layer, 1) {
            queue.launch_beside(&self.side, NARROW, LaunchConfig::new([1; 3], 1), &narrow)?;
        }
        self.side.set(self.uploads_done(), number)
    }

    /// Holds leases until the last upload has ended.
    pub fn keep(&mut self, leases: Vec<Lease>) {
        if let Some((_, kept)) = self.uploads.back_mut() {
            *kept = leases;
        }
    }

    /// Takes note that the uploads up to this number have ended.
    pub fn note_uploads(&mut self, done: u32) {
        self.uploads.retain(|(number, _)| number.wrapping_sub(done).cast_signed() > 0);
    }

    pub fn finish_uploads(&mut self) -> Result<()> {
        let outcome = if self.uploads.is_empty() { Ok(()) } else { self.side.wait() };
        self.uploads.clear();
        outcome
    }

    /// Ends all traffic, however far it has come.
    pub fn reset(&mut self) -> Result<()> {
        self.mailbox.reset().and(self.finish_uploads())?;
        self.gpu.clear(self.scratch.traffic, 1)
    }

    fn uploads_done(&self) -> Ptr<u32> {
        self.scratch.traffic.cast::<u8>().at(offset_of!(Traffic, uploads_done)).cast()
    }
}
