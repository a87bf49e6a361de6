//! The ceilings on the device that computes, and the errors that name them.

use super::costs::{Fixed, GpuMemory, ScratchCost};
use crate::{Bytes, Error, Options, Result};

/// The most memory that the process may take on a GPU.
pub fn gpu_ceiling(options: &Options, gpu: GpuMemory) -> u64 {
    options.vram.map_or(gpu.free.saturating_sub(gpu.margin), |vram| vram.min(gpu.free))
}

/// What the device that computes has left after its driver, the dense weights, a scratch and `others`.
pub fn left(options: &Options, fixed: &Fixed, scratch: ScratchCost, others: u64) -> Result<u64> {
    let needed = fixed.gpu.map_or(0, |gpu| gpu.driver) + fixed.dense + scratch.device + others;
    let on_host = || left_on_host(options, scratch.host + needed);
    let Some(gpu) = fixed.gpu else { return on_host() };
    let on_gpu = gpu_ceiling(options, gpu).checked_sub(needed).ok_or_else(|| match options.vram {
        Some(given) if needed <= gpu.free => {
            Error::Budget { what: "GPU memory", option: "--vram", given, least: needed }
        }
        _ => {
            let [free, least] = [gpu.free, needed + if options.vram.is_some() { 0 } else { gpu.margin }].map(Bytes);
            let reason = format!("{} has {free} free, and this model needs {least} with these options", fixed.device);
            Error::Unavailable { backend: fixed.backend, reason }
        }
    })?;
    Ok(if gpu.link.is_some() { on_gpu } else { on_gpu.min(on_host()?) })
}

/// What the host has left after the caller's part and `needed`.
pub fn left_on_host(options: &Options, needed: u64) -> Result<u64> {
    let (given, least) = (options.memory, options.reserved + needed);
    given.checked_sub(least).ok_or(Error::Budget { what: "memory", option: "--memory", given, least })
}
