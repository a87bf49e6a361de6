//! Red Lite's backend for any GPU: WGSL kernels on Metal under macOS, and on Vulkan elsewhere.
//!
//! The kernels are in `shaders/`. A step's blocks are recorded as a list of dispatches, which runs when it is
//! submitted: all at once if the experts are resident, and otherwise until it meets one that is missing.

mod backend;
mod books;
mod conversations;
mod device;
mod experts;
mod gpu;
mod hardware;
mod kernel;
mod pages;
mod peaks;
mod plan;
mod pools;
mod program;
mod record;
mod run;
mod scratch;
mod shader;
mod tower;
mod trace;
mod weights;
mod wgsl;

use redlite_backend::{Device, Error, Inspect, Options, Plan, Progress, Result};
use redlite_model::Model;

pub use backend::Wgpu;
pub use device::Adapter;
pub use hardware::{Class, Hardware, Matrices, quiet_drivers};

const NAME: &str = "wgpu";

/// The GPU that would be used, or why there is none. It is a software one only if there is no other.
pub fn hardware() -> Result<Hardware> {
    Ok(hardware::find()?.1)
}

/// Where the memory would go. No weights are read.
pub fn plan(model: &Model, options: &Options) -> Result<Plan> {
    plan_for(&hardware()?, model, options)
}

/// Where the memory would go on some GPU, which need not be present.
pub fn plan_for(hardware: &Hardware, model: &Model, options: &Options) -> Result<Plan> {
    Ok(plan::Design::new(model, options, hardware)?.plan)
}

/// The best GPU, for a caller that chooses among its kernels.
pub fn open() -> Result<Box<dyn Device>> {
    Ok(Box::new(Adapter::find()?))
}

/// Puts a model on the GPU, with its fastest kernels.
pub fn load(model: &Model, options: &Options, progress: Progress) -> Result<Box<dyn Inspect>> {
    open()?.load(0, model, options, progress)
}

/// The GPU that would be used, unless it is a software one. Without a GPU's device node no driver is even loaded.
pub fn real_hardware() -> Result<Hardware> {
    if !hardware::may_exist() {
        return Err(unavailable("there is no GPU"));
    }
    let found = hardware()?;
    if found.class == Class::Software {
        Err(unavailable(format!("{} is a software GPU", found.name)))
    } else {
        Ok(found)
    }
}

/// Refuses, with the reason, if this backend should be slower than the CPU's on this machine. True if it should be
/// faster, and false if only a timing can tell.
pub fn recommend(model: &Model, options: &Options) -> Result<bool> {
    recommend_for(&real_hardware()?, model, options)
}

/// The same for some GPU, which need not be present.
pub fn recommend_for(hardware: &Hardware, model: &Model, options: &Options) -> Result<bool> {
    plan::Design::new(model, options, hardware)?.beats_the_cpu(model, hardware)
}

fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { backend: NAME, reason: reason.into() }
}
