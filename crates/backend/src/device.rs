//! A GPU before a model is on it.

use redlite_model::Model;

use crate::{Inspect, Options, Progress, Result};

/// In a step of so many tokens or more, a GPU backend's [`run`](crate::Backend::run) returns only when the device has
/// finished the call two before, so that a caller who looks up between layers does so in the device's time.
pub const PACED_TOKENS: usize = 128;

/// One set of kernels that a GPU could run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernels {
    /// What sets it apart, such as `kernels with cooperative matrices`.
    pub name: &'static str,
    /// Whether some products round their inputs to 8 bits.
    pub byte_inputs: bool,
}

/// A GPU and its driver, neither of which is trusted yet.
pub trait Device {
    /// `cuda` or `wgpu`.
    fn backend(&self) -> &'static str;

    /// The GPU and the version of its driver.
    fn identity(&self) -> String;

    /// The sets of kernels for these options: the fastest first, and each after it plainer.
    fn kernels(&self, options: &Options) -> Vec<Kernels>;

    /// Puts a model on it, with the set that has this place in [`Device::kernels`].
    fn load(
        &mut self,
        kernels: usize,
        model: &Model,
        options: &Options,
        progress: Progress,
    ) -> Result<Box<dyn Inspect>>;
}

/// Why a GPU's backend never meets some arithmetic: its plan has called [`require_gpu_kernels`].
pub const NO_GPU_KERNELS: &str = "the plan refuses a model with this arithmetic";

/// Refuses a model that only the CPU has kernels for. Latent attention, KDA, routers without a softmax and limited
/// experts all come with such residual streams.
pub fn require_gpu_kernels(backend: &'static str, model: &Model) -> Result<()> {
    if model.output_hypers().all(|hyper| hyper.gated().is_some()) {
        return Ok(());
    }
    let reason = format!("it has no kernels for {} models, which run with --backend cpu", model.architecture);
    Err(crate::Error::Unavailable { backend, reason })
}
