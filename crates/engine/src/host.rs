//! What this machine, or the container around the process, has to give.

use std::io;
use std::sync::Arc;

use crate::{Error, Result};

#[cfg(any(target_os = "macos", test))]
mod cores;
#[cfg(not(target_os = "macos"))]
#[path = "host/linux.rs"]
mod system;
#[cfg(target_os = "macos")]
#[path = "host/macos.rs"]
mod system;

/// Up to this many hardware threads, siblings on one core are worth using too.
const FEW_THREADS: usize = 4;

/// One limit on the process: the machine's memory, or a cgroup's.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Limit {
    total: u64,
    /// What the process could hold without pushing out anything but page cache. What it holds now is included.
    free: u64,
    /// Whether other programs can be expected to grow into it.
    shared: bool,
    /// What can be pushed out to a disk before any process is killed.
    swap: u64,
}

/// The host's memory at one moment, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reading {
    /// What the process holds.
    pub own: u64,
    /// What it may hold and still leave others room to grow: the default budget, if it were to start now.
    pub ceiling: u64,
    /// What it could hold before some process is killed.
    pub brink: u64,
}

impl Limit {
    /// What the kernel charges on top of the process: page tables, pages of files being read, socket buffers.
    fn overhead(&self) -> u64 {
        (32 << 20) + self.free / 256
    }

    fn default_budget(&self) -> u64 {
        // A container with nothing else in it needs no room for others. In any other, they get room to double.
        let for_others =
            if self.shared { (256 << 20) + self.free / 32 } else { (self.total - self.free).min(128 << 20) };
        self.free.saturating_sub(self.overhead() + for_others.min(self.free / 4))
    }
}

/// The ceiling on the process's memory: what was asked for, as far as it exists, or else what is free less a margin.
pub fn budget(asked: Option<u64>) -> Result<u64> {
    match system::limits(system::resident()) {
        Ok(limits) => Ok(budget_within(&limits, asked)),
        Err(error) => asked.ok_or(Error::UnknownMemory(Arc::new(error))),
    }
}

fn budget_within(limits: &[Limit], asked: Option<u64>) -> u64 {
    let within = |limit: &Limit| match asked {
        Some(asked) => asked.min(limit.total.saturating_sub(limit.overhead())),
        None => limit.default_budget(),
    };
    limits.iter().map(within).min().unwrap_or(0)
}

/// Reads the host. The process is taken to hold at least `least`, since a device's buffers may not count as its own.
pub(crate) fn read(least: u64) -> io::Result<Reading> {
    let own = system::resident().max(least);
    Ok(reading(&system::limits(own)?, own))
}

fn reading(limits: &[Limit], own: u64) -> Reading {
    let brinks = limits.iter().map(|limit| (limit.free + limit.swap).saturating_sub(limit.overhead()));
    Reading { own, ceiling: budget_within(limits, None), brink: brinks.min().unwrap_or(0) }
}

/// One thread for each core that the process may use. Kernels fill a core's vector units, so its second hardware
/// thread adds little but another party to every barrier.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    if allowed <= FEW_THREADS { allowed } else { allowed.min(system::fast_cores().max(FEW_THREADS)) }
}

/// The most memory that the process has had resident.
pub fn peak_memory() -> io::Result<u64> {
    system::peak_memory()
}
