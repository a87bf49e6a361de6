//! Times each kernel on the GPU, when `REDLITE_WGPU_TRACE` is set, and prints a table at the end.

use std::collections::BTreeMap;

use redlite_backend::Result;
use wgpu::{CommandEncoder, Features, QuerySet};

use crate::gpu::{Buffer, Gpu, show_to_host};

/// The timestamps of one submission: one at its start, and one after each dispatch.
pub struct Trace {
    pub queries: QuerySet,
    ticks: Buffer,
    nanoseconds_per_tick: f64,
    /// Runs and nanoseconds, by the kernel's name.
    totals: BTreeMap<String, (u64, f64)>,
}

impl Trace {
    /// The most dispatches that a submission may have.
    pub const MOST_DISPATCHES: usize = wgpu::QUERY_SET_MAX_QUERIES as usize - 1;

    pub fn new(gpu: &Gpu) -> Result<Option<Self>> {
        if !gpu.device.features().contains(Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let (ty, count) = (wgpu::QueryType::Timestamp, wgpu::QUERY_SET_MAX_QUERIES);
        Ok(Some(Self {
            queries: gpu.device.create_query_set(&wgpu::QuerySetDescriptor { label: None, ty, count }),
            ticks: gpu.on_host(8 * u64::from(count))?,
            nanoseconds_per_tick: gpu.nanoseconds_per_tick(),
            totals: BTreeMap::new(),
        }))
    }

    /// Shows the host the timestamps of so many dispatches.
    pub fn resolve(&self, encoder: &mut CommandEncoder, dispatches: usize) {
        encoder.resolve_query_set(&self.queries, 0..dispatches as u32 + 1, &self.ticks.raw, 0);
        show_to_host(encoder, &self.ticks.raw);
    }

    /// Adds up the last submission, whose dispatches had these names. The GPU must be idle.
    pub fn add(&mut self, names: impl ExactSizeIterator<Item = String>) {
        // SAFETY: the GPU is idle.
        let ticks: Vec<u64> = bytemuck::pod_collect_to_vec(unsafe { self.ticks.bytes(0, 8 * (names.len() + 1)) });
        for (name, ends) in names.zip(ticks.windows(2)) {
            let (runs, time) = self.totals.entry(name).or_default();
            (*runs, *time) = (*runs + 1, *time + ends[1].saturating_sub(ends[0]) as f64 * self.nanoseconds_per_tick);
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let all: f64 = self.totals.values().map(|total| total.1).sum();
        eprintln!("    runs   mean µs   share  kernel");
        for (name, &(runs, time)) in &self.totals {
            eprintln!("{runs:8} {:9.1} {:6.1}%  {name}", time / runs as f64 / 1e3, 100.0 * time / all);
        }
    }
}
