//! Notices that the model's files have been written to, and when they are whole again.
//!
//! Their times show a write at once, but cannot tell a `touch`, or the same file copied back, from another model. For
//! that, checksums of their contents are kept. To read a large model through would take minutes, so it is sampled.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use redlite_experts::{BulkReader, ReadMode};
use redlite_gguf::{Extent, Gguf, Stamp};

use crate::{Error, Result};

/// Bytes that are read from the middle of each tensor while the model loads.
const SAMPLE: usize = 4096;
/// Pieces that are read later, while no request runs. If so many of the larger size cannot cover the model, they are
/// of the smaller, and evenly spread.
const PIECES: u64 = 2048;
const PIECE_SIZES: [u64; 2] = [1 << 20, 64 << 10];
/// A model of up to this size is read through while it loads.
const SMALL: u64 = 64 << 20;
const TICK: Duration = Duration::from_millis(250);

/// Counts the times that the files have been taken back into service.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Version {
    pub recoveries: u32,
    /// Those of them at which not every byte had a checksum.
    pub unproven: u32,
}

pub struct Integrity {
    file: Arc<Gguf>,
    reader: BulkReader,
    /// How the files were when they were last known to be whole. It is never held across a read.
    known: Mutex<(Vec<Stamp>, Version)>,
    checksums: Mutex<Checksums>,
}

struct Checksums {
    taken: Vec<(Extent, u32)>,
    /// The pieces that have none yet, the next one last.
    pending: Vec<Extent>,
    /// Whether the two lists cover every byte.
    is_exhaustive: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Integrity {
    /// Takes the first checksums, of a model that is to run in `budget` bytes.
    pub fn new(file: Arc<Gguf>, budget: u64) -> Result<Self> {
        let bytes: u64 = file.shards().iter().map(|shard| shard.len).sum();
        let stride = bytes.div_ceil(PIECES).max(PIECE_SIZES[0]);
        let size = PIECE_SIZES[usize::from(stride > PIECE_SIZES[0])];
        let pieces = |shard: usize, end: u64, stride: u64, size: u64| {
            (0..end).step_by(stride as usize).map(move |offset| Extent {
                shard,
                offset,
                len: size.min(end - offset) as usize,
            })
        };
        let shards = || file.shards().iter().enumerate();
        let mut pending: Vec<_> = shards().flat_map(|(index, shard)| pieces(index, shard.len, stride, size)).collect();
        pending.reverse();
        let mut first = std::mem::take(&mut pending);
        if bytes > SMALL {
            let headers = shards().flat_map(|(index, shard)| pieces(index, shard.header_len, size, size));
            let middle = |all: Extent| all.slice(all.len / 2, SAMPLE.min(all.len / 2));
            let samples = headers.chain(file.tensors().iter().map(|tensor| middle(tensor.extent)));
            pending = std::mem::replace(&mut first, samples.collect());
        }
        let cached = BulkReader::new(file.clone(), ReadMode::Cached);
        let taken = first.into_iter().map(|extent| Ok((extent, checksum(&cached, extent)?))).collect::<Result<_>>()?;
        Ok(Self {
            reader: BulkReader::new(
                file.clone(),
                if 2 * bytes <= budget { ReadMode::Cached } else { ReadMode::Uncached },
            ),
            known: Mutex::new((file.shards().iter().map(|shard| shard.stamp).collect(), Version::default())),
            checksums: Mutex::new(Checksums { taken, pending, is_exhaustive: size == stride }),
            file,
        })
    }

    /// The version in service, unless a file has been written to since it was. This reads none of them.
    pub fn check(&self) -> Result<Version> {
        let (stamps, version) = &mut *lock(&self.known);
        for (index, (shard, known)) in self.file.shards().iter().zip(stamps).enumerate() {
            let now = shard.stamp_after(known).map_err(redlite_backend::Error::from)?;
            if now.shows_a_write_since(known) {
                return Err(self.changed(index));
            }
            *known = now;
        }
        Ok(*version)
    }

    /// The same, but files that have been written to are compared with the checksums, and taken back if they agree.
    pub fn recover(&self) -> Result<Version> {
        self.check().or_else(|_| {
            let mut checksums = lock(&self.checksums);
            self.check().or_else(|_| self.compare(&mut checksums))
        })
    }

    fn compare(&self, checksums: &mut Checksums) -> Result<Version> {
        let mut stamps = lock(&self.known).0.clone();
        for (index, (shard, stamp)) in self.file.shards().iter().zip(&mut stamps).enumerate() {
            let now = shard.stamp_after(stamp).map_err(redlite_backend::Error::from)?;
            if !now.shows_a_write_since(&std::mem::replace(stamp, now)) {
                continue;
            }
            if now.file_len() != shard.len {
                return Err(self.changed(index));
            }
            let differs = |&(extent, sum): &(Extent, u32)| {
                extent.shard == index && checksum(&self.reader, extent).ok() != Some(sum)
            };
            if let Some(found) = checksums.taken.iter().position(differs) {
                // The next try starts there, and so costs one read while nothing is mended.
                checksums.taken.rotate_left(found);
                return Err(self.changed(index));
            }
        }
        let mut known = lock(&self.known);
        // What is read from now on may not be the model that was loaded, so it cannot stand for that.
        checksums.is_exhaustive &= std::mem::take(&mut checksums.pending).is_empty();
        let Version { recoveries, unproven } = known.1;
        *known =
            (stamps, Version { recoveries: recoveries + 1, unproven: unproven + u32::from(!checksums.is_exhaustive) });
        drop(known);
        // A write during the comparison shows here.
        self.check()
    }

    /// Takes one more checksum. False if there is none to take.
    fn learn(&self) -> bool {
        let mut checksums = lock(&self.checksums);
        let Some(&extent) = checksums.pending.last() else { return false };
        let (Ok(sum), Ok(_)) = (checksum(&self.reader, extent), self.check()) else { return false };
        checksums.taken.push((extent, sum));
        checksums.pending.pop().is_some()
    }

    /// The work of a thread that takes mended files back, and completes the checksums while the engine is idle.
    pub fn tend(self: Arc<Self>, is_idle: impl Fn() -> bool) -> impl FnMut() -> Duration {
        let mut was_idle = false;
        move || {
            let is_idle = is_idle();
            let may_read = std::mem::replace(&mut was_idle, is_idle) && is_idle;
            if self.recover().is_ok() && may_read && self.learn() { Duration::ZERO } else { TICK }
        }
    }

    /// The error for a step during which the files were written to, though they are whole again.
    pub fn was_changed(&self) -> Error {
        let known = lock(&self.known);
        let was_written = |(shard, now): (&redlite_gguf::Shard, &Stamp)| now.shows_a_write_since(&shard.stamp);
        self.changed(self.file.shards().iter().zip(&known.0).position(was_written).unwrap_or(0))
    }

    fn changed(&self, shard: usize) -> Error {
        Error::ModelChanged { path: self.file.shards()[shard].path.clone() }
    }
}

fn checksum(reader: &BulkReader, extent: Extent) -> redlite_backend::Result<u32> {
    let mut bytes = vec![0; extent.len];
    reader.read_extents(&[extent], &mut bytes)?;
    Ok(crc32fast::hash(&bytes))
}
