//! Lays weights out in one run of memory, and fills it from the file with many threads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use redlite_backend::{Error, Progress, Result};
use redlite_experts::Buffer;
use redlite_gguf::{Extent, Gguf};
use redlite_model::{Floats, Moe};

use crate::abi::Ptr;
use crate::driver::{Gpu, Pinned, PinnedBuffer, SideStream};

/// A thread fills this much at a time: enough to reach the link's speed.
const RUN_BYTES: usize = 2 << 20;
/// More readers than this gain nothing from the page cache.
const MOST_THREADS: usize = 16;
/// Host memory that loading takes: each thread's pinned run, and the F32 numbers that it may be narrowing.
pub const LOADING_BYTES: u64 = (3 * RUN_BYTES * MOST_THREADS) as u64;
/// Kernels copy whole pieces of this size, so they may read a little past a matrix.
pub const ALIGN: usize = 16;

#[derive(Debug)]
enum Contents {
    Stored(Extent),
    /// F32 numbers, kept as F16.
    Narrowed(Extent),
    /// Numbers of any type, kept as F32 or as F16.
    Floats(Floats, bool),
    /// Numbers that are not in the file.
    Given(Vec<u8>),
    /// The rows of another piece, so many bytes long, each followed by zeros up to so many.
    Padded(Box<Piece>, [usize; 2]),
}

#[derive(Debug)]
struct Piece {
    offset: usize,
    len: usize,
    contents: Contents,
}

impl Piece {
    fn fill(&self, file: &Gguf, into: &mut [u8]) -> Result<()> {
        let (floats, narrow) = match &self.contents {
            Contents::Stored(extent) => return Ok(file.read(*extent, into)?),
            Contents::Narrowed(extent) => {
                let mut floats = vec![0f32; extent.len / 4];
                file.read(*extent, bytemuck::cast_slice_mut(&mut floats))?;
                (floats, true)
            }
            Contents::Floats(floats, narrow) => (floats.read(file)?, *narrow),
            Contents::Padded(rows, [len, padded]) => {
                rows.fill(file, &mut into[..rows.len])?;
                for row in (0..rows.len / len).rev() {
                    into.copy_within(row * len..(row + 1) * len, row * padded);
                    into[row * padded + len..(row + 1) * padded].fill(0);
                }
                return Ok(());
            }
            Contents::Given(bytes) => {
                into.copy_from_slice(bytes);
                return Ok(());
            }
        };
        match narrow {
            true => bytemuck::cast_slice_mut::<u8, f16>(into).convert_from_f32_slice(&floats),
            false => into.copy_from_slice(bytemuck::cast_slice(&floats)),
        }
        Ok(())
    }
}

/// Counts the bytes loaded, over several images.
pub struct Meter<'a> {
    done: AtomicU64,
    total: u64,
    progress: Progress<'a>,
}

impl<'a> Meter<'a> {
    pub fn new(total: u64, progress: Progress<'a>) -> Self {
        Self { done: AtomicU64::new(0), total, progress }
    }

    fn add(&self, bytes: usize) {
        let done = self.done.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64;
        (self.progress)(done.min(self.total), self.total);
    }
}

/// What it takes to fill images.
pub struct Loader<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub file: &'a Gguf,
    pub threads: usize,
    pub meter: Meter<'a>,
}

/// Parts of the file, in the order in which memory will hold them.
#[derive(Debug, Default)]
pub struct Image {
    pieces: Vec<Piece>,
    end: usize,
}

impl Image {
    /// The routed experts of some mixtures.
    pub fn of_experts<'a>(moes: impl IntoIterator<Item = &'a Moe>) -> Self {
        let mut image = Self::default();
        for moe in moes {
            for expert in 0..moe.experts() {
                for tensor in moe.routed.tensors() {
                    image.add(&[tensor.extent(expert)], false);
                }
            }
        }
        image
    }

    /// Bytes of memory that it takes.
    pub fn bytes(&self) -> usize {
        self.end.next_multiple_of(ALIGN)
    }

    fn push(&mut self, len: usize, contents: Contents) {
        self.pieces.push(Piece { offset: self.end, len, contents });
        self.end += len;
    }

    /// Adds some extents, joined, and gives their offset. With `narrow` they hold F32 numbers, to be kept as F16.
    pub fn add(&mut self, extents: &[Extent], narrow: bool) -> u64 {
        self.end = self.bytes();
        let offset = self.end;
        for extent in extents {
            for start in (0..extent.len).step_by(RUN_BYTES) {
                let part = extent.slice(start, RUN_BYTES.min(extent.len - start));
                match narrow {
                    true => self.push(part.len / 2, Contents::Narrowed(part)),
                    false => self.push(part.len, Contents::Stored(part)),
                }
            }
        }
        offset as u64
    }

    /// Adds rows, given the bytes of one as it is stored, as it is kept (which narrows F32 numbers if it is less), and
    /// with the zeros after it. Gives their offset.
    pub fn add_padded(&mut self, extent: Extent, [stored, kept, padded]: [usize; 3]) -> u64 {
        self.end = self.bytes();
        let (offset, step) = (self.end, RUN_BYTES / padded * stored);
        for part in (0..extent.len).step_by(step).map(|start| extent.slice(start, step.min(extent.len - start))) {
            let contents = if kept < stored { Contents::Narrowed(part) } else { Contents::Stored(part) };
            let rows = Piece { offset: 0, len: part.len / stored * kept, contents };
            self.push(part.len / stored * padded, Contents::Padded(Box::new(rows), [kept, padded]));
        }
        offset as u64
    }

    /// Adds numbers, to be kept as F32 or with `narrow` as F16, and gives their offset.
    pub fn add_floats(&mut self, floats: &Floats, narrow: bool) -> u64 {
        self.end = self.bytes();
        let (offset, run) = (self.end, RUN_BYTES / size_of::<f32>());
        for first in (0..floats.count()).step_by(run) {
            let part = floats.slice(first, run.min(floats.count() - first));
            self.push(part.count() * if narrow { 2 } else { 4 }, Contents::Floats(part, narrow));
        }
        offset as u64
    }

    /// Adds numbers that are not in the file, and gives their offset.
    pub fn add_given<T: Pod>(&mut self, numbers: &[T]) -> u64 {
        self.end = self.bytes();
        let offset = self.end;
        self.push(size_of_val(numbers), Contents::Given(bytemuck::cast_slice(numbers).to_vec()));
        offset as u64
    }

    /// Neighbouring pieces, about [`RUN_BYTES`] at a time.
    fn runs(&self) -> impl Iterator<Item = Run<'_>> {
        let mut rest = &self.pieces[..];
        std::iter::from_fn(move || {
            let start = rest.first()?.offset;
            let count = rest.iter().take_while(|piece| piece.offset + piece.len - start <= RUN_BYTES).count();
            let pieces = rest.split_off(..count.max(1))?;
            let last = pieces.last()?;
            Some(Run { pieces, start, len: last.offset + last.len - start })
        })
    }

    /// Fills memory on the device.
    pub fn upload(&self, loader: &Loader, start: Ptr<u8>) -> Result<()> {
        let longest = self.runs().map(|run| run.len).max().unwrap_or(0);
        let threads = loader.threads.min(self.bytes().div_ceil(RUN_BYTES));
        share(threads, self.runs(), |runs| {
            let mut staging = Pinned::new(loader.gpu, longest)?;
            for run in runs {
                run.fill(loader, staging.bytes_mut())?;
                staging.send(start.at(run.start), run.len)?;
                loader.gpu.wait()?;
            }
            Ok(())
        })
    }

    /// Fills new pinned memory on the host.
    pub fn pin(&self, loader: &Loader) -> Result<PinnedBuffer> {
        let short =
            |error: std::io::Error| Error::OutOfMemory { bytes: self.bytes() as u64, reason: error.to_string() };
        let mut buffer = Buffer::zeroed(self.bytes()).map_err(short)?;
        let (mut rest, mut reached) = (&mut buffer[..], 0);
        let parts = self.runs().map(|run| {
            let part = rest.split_off_mut(..run.start + run.len - reached).expect("the runs lie in the image");
            let part = &mut part[run.start - reached..];
            reached = run.start + run.len;
            (run, part)
        });
        share(loader.threads, parts, |parts| {
            for (run, part) in parts {
                run.fill(loader, part)?;
            }
            Ok(())
        })?;
        PinnedBuffer::new(loader.gpu, buffer)
    }
}

/// Pinned memory and streams, through which images reach the device while its kernels run.
#[derive(Debug)]
pub struct Lanes(Vec<(SideStream, Pinned)>);

impl Lanes {
    pub fn new(gpu: &Arc<Gpu>, threads: usize) -> Result<Self> {
        let lane = |_| Ok((SideStream::new(gpu)?, Pinned::new(gpu, RUN_BYTES)?));
        (0..threads.clamp(1, MOST_THREADS)).map(lane).collect::<Result<_>>().map(Self)
    }

    /// Fills memory on the device that no kernel is using.
    pub fn send(&mut self, image: &Image, file: &Gguf, start: Ptr<u8>) -> Result<()> {
        let runs = Mutex::new(image.runs());
        let next = || runs.lock().expect("no panic while it is held").next();
        self.0.par_iter_mut().with_max_len(1).try_for_each(|(stream, staging)| {
            std::iter::from_fn(next).try_for_each(|run| {
                run.read(file, staging.bytes_mut())?;
                // SAFETY: the bytes stay as they are until the wait, which follows whatever happens.
                unsafe { stream.send(start.at(run.start), &staging.items()[..run.len]) }.and(stream.wait())
            })
        })
    }
}

struct Run<'a> {
    pieces: &'a [Piece],
    start: usize,
    len: usize,
}

impl Run<'_> {
    fn read(&self, file: &Gguf, into: &mut [u8]) -> Result<()> {
        self.pieces.iter().try_for_each(|piece| piece.fill(file, &mut into[piece.offset - self.start..][..piece.len]))
    }

    fn fill(&self, loader: &Loader, into: &mut [u8]) -> Result<()> {
        self.read(loader.file, into)?;
        loader.meter.add(self.len);
        Ok(())
    }
}

/// Runs `work` on several threads, which draw on the same jobs. A failure takes the remaining jobs away.
fn share<J>(
    threads: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(&mut dyn Iterator<Item = J>) -> Result<()> + Sync,
) -> Result<()> {
    let jobs = Mutex::new(Some(jobs));
    let lock = || jobs.lock().expect("no panic while it is held");
    let worker = || work(&mut std::iter::from_fn(|| lock().as_mut()?.next())).inspect_err(|_| *lock() = None);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.clamp(1, MOST_THREADS)).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a loading thread panicked"))
    })
}
