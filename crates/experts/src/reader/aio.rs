//! Uncached reads through Linux's native asynchronous I/O.
//!
//! It needs no thread, which would have to push a compute thread off its core for every read, and unlike
//! `io_uring` it is allowed in containers by default.

use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Batch, Job, Queue, Source};

/// Reads in flight at most.
const DEPTH: usize = 512;
/// Completions taken in one call.
const EVENTS: usize = 64;
/// How long a wait polls before it sleeps. Most of a token's waits are shorter, and waking would lengthen each.
const AWAKE: Duration = Duration::from_micros(400);

/// `struct iocb` of `linux/aio_abi.h`, on a little-endian machine. Opcode 0 is a read.
#[repr(C)]
#[derive(Default)]
struct Request {
    data: u64,
    key_and_flags: u64,
    opcode_and_priority: u32,
    descriptor: u32,
    buffer: u64,
    len: u64,
    offset: u64,
    unused: [u64; 2],
}

/// `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    data: u64,
    request: u64,
    result: i64,
    unused: i64,
}

#[derive(Debug)]
pub(super) struct Aio {
    source: Arc<Source>,
    context: libc::c_ulong,
    flights: Mutex<Flights>,
}

/// The reads that the kernel has, by the number that their completions carry.
#[derive(Debug)]
struct Flights {
    reads: Vec<Option<Job>>,
    free: Vec<usize>,
}

impl Aio {
    pub fn new(source: &Arc<Source>) -> Option<Self> {
        source.uncached.as_ref()?;
        let mut context: libc::c_ulong = 0;
        // SAFETY: the call only writes `context`.
        if unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) } != 0 {
            return None;
        }
        let flights = Flights { reads: vec![None; DEPTH], free: (0..DEPTH).collect() };
        Some(Self { source: source.clone(), context, flights: Mutex::new(flights) })
    }

    fn flights(&self) -> MutexGuard<'_, Flights> {
        self.flights.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn land(&self, flights: &mut Flights, number: usize, brought: usize) {
        let (read, batch) = flights.reads[number].take().expect("a read completes once");
        flights.free.push(number);
        batch.finish_one(self.source.settle(read, brought));
    }

    /// Waits for at least `least` completions, or a signal, and lands all that there are.
    fn reap(&self, flights: &mut Flights, least: usize) {
        let mut events = [Event::default(); EVENTS];
        let forever = ptr::null::<libc::timespec>();
        // SAFETY: the call writes at most EVENTS events.
        let count =
            unsafe { libc::syscall(libc::SYS_io_getevents, self.context, least, EVENTS, events.as_mut_ptr(), forever) };
        for event in &events[..count.max(0) as usize] {
            self.land(flights, event.data as usize, event.result.max(0) as usize);
        }
    }

    fn request(&self, flights: &mut Flights, job @ (read, _): &Job) -> Request {
        let number = flights.free.pop().expect("room was made");
        flights.reads[number] = Some(job.clone());
        let file = &self.source.uncached.as_ref().expect("checked in new")[read.extent.shard];
        let (offset, len) = read.blocks();
        let (descriptor, buffer) = (file.as_raw_fd() as u32, read.region as u64);
        Request { data: number as u64, descriptor, buffer, len: len as u64, offset, ..Request::default() }
    }
}

impl Queue for Aio {
    fn start(&self, jobs: &[Job]) {
        let mut flights = self.flights();
        for jobs in jobs.chunks(EVENTS) {
            while flights.free.len() < jobs.len() {
                self.reap(&mut flights, 1);
            }
            let mut requests: Vec<_> = jobs.iter().map(|job| self.request(&mut flights, job)).collect();
            let pointers: Vec<_> = requests.iter_mut().map(ptr::from_mut).collect();
            // SAFETY: the kernel copies the requests before it returns, and each region belongs to its read.
            let taken = unsafe { libc::syscall(libc::SYS_io_submit, self.context, pointers.len(), pointers.as_ptr()) };
            for refused in &requests[taken.max(0) as usize..] {
                self.land(&mut flights, refused.data as usize, 0);
            }
        }
    }

    fn poll(&self, until: Option<&Batch>) {
        let mut flights = self.flights();
        let Some(batch) = until else { return self.reap(&mut flights, 0) };
        let start = Instant::now();
        while !batch.is_done() {
            self.reap(&mut flights, usize::from(start.elapsed() > AWAKE));
        }
    }
}

impl Drop for Aio {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and every ticket has waited for its reads.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}
