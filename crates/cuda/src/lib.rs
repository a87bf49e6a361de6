//! Red Lite's backend for NVIDIA GPUs, from compute capability 8.0 on.
//!
//! The kernels are in `kernels/`, and are compiled into the library by the `cuda` feature. The driver is loaded at
//! run time. A step's blocks are recorded, and launched together when its results are wanted; a short step of a
//! shape that has been seen before is replayed as one graph.

mod abi;
mod backend;
mod batch;
mod chunking;
mod conversations;
mod device;
mod driver;
mod experts;
mod geometry;
mod grouped;
mod host;
mod image;
mod ledger;
mod plan;
mod queue;
mod sampler;
mod scratch;
mod shared_memory;
mod step;
mod stored;
mod tower;
mod weights;

use redlite_backend::{Device, Error, Inspect, Options, Plan, Progress, Result};
use redlite_model::Model;

const NAME: &str = "cuda";

/// Makes the GPU act as a smaller or older one, so that one machine can test what others would run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Restrictions {
    /// Shapes the launches for this many multiprocessors.
    pub multiprocessors: Option<usize>,
    /// As on compute capability 8.6: the least shared memory, and no kernel starts until the one before has ended.
    pub older: bool,
    /// Plans as if its memory were the host's.
    pub integrated: bool,
    /// Refuses to pin more than so many bytes of the program's memory, as WSL does.
    pub most_pinned: Option<u64>,
}

/// The name of the GPU that would be used, or why there is none.
pub fn device() -> Result<String> {
    Ok(driver::Gpu::open(Restrictions::default())?.info.name.clone())
}

/// Where the memory would go. No weights are read.
pub fn plan(model: &Model, options: &Options) -> Result<Plan> {
    let gpu = driver::Gpu::open(Restrictions::default())?;
    Ok(plan::Design::new(model, options, &gpu.info)?.plan)
}

/// The first GPU that the driver lists, for a caller that chooses among its kernels.
pub fn open() -> Result<Box<dyn Device>> {
    Ok(Box::new(device::First::open()?))
}

/// Puts a model on that GPU, with its fastest kernels.
pub fn load(model: &Model, options: &Options, progress: Progress) -> Result<Box<dyn Inspect>> {
    load_with(Restrictions::default(), model, options, progress)
}

/// The same, using less of the GPU than it has.
pub fn load_with(
    restrictions: Restrictions,
    model: &Model,
    options: &Options,
    progress: Progress,
) -> Result<Box<dyn Inspect>> {
    Ok(Box::new(backend::Cuda::load(driver::Gpu::open(restrictions)?, model, options, progress)?))
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: NAME, reason: reason.into() }
}
