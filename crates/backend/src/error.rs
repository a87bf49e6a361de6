//! Why a backend could not start or finish its work.

use crate::Bytes;

/// The result of a backend's work.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a backend could not start or finish its work.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    /// Weights could not be read.
    #[error(transparent)]
    File(#[from] redlite_gguf::Error),
    /// The machine lacks the device or driver, or the model has a shape that these kernels do not cover.
    #[error("the {backend} backend cannot run: {reason}")]
    Unavailable { backend: &'static str, reason: String },
    /// `option` is the command-line option that sets this budget.
    #[error("{} of {what} is too little for this model; it needs at least {option} {}", Bytes(*given), least_for(option, *least))]
    Budget { what: &'static str, option: &'static str, given: u64, least: u64 },
    #[error("could not allocate {}: {reason}; close other programs or lower the memory budget", Bytes(*bytes))]
    OutOfMemory { bytes: u64, reason: String },
    #[error("the {backend} device failed: {reason}")]
    Device { backend: &'static str, reason: String },
    #[error(
        "the model's output is not a number; its weights are probably damaged, so download the file again; \
         if they are only too large for 16-bit arithmetic, --exact runs them"
    )]
    NotANumber,
    /// A fault of the caller's code.
    #[error("a step was refused: {0}")]
    Step(&'static str),
    #[error("the constraints on the output allow no token here")]
    NoTokenAllowed,
}

/// A size as the option takes it, rounded up so that it is sure to do.
fn least_for(option: &str, bytes: u64) -> String {
    let unit = if option.ends_with("-mib") { "" } else { "MiB" };
    format!("{}{unit}", bytes.div_ceil(1 << 20))
}
