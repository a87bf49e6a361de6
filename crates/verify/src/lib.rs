//! How a user proves a result on their own file and machine, and how a backend proves itself.
//!
//! It depends on no backend and not on the engine: its callers load the backend to be checked.

pub mod audit;
pub mod conformance;
pub mod harness;
pub mod parity;
pub mod perplexity;
pub mod selftest;

/// Why a check could not be made. A check that is made and fails is no error: it is in the report.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    File(#[from] redlite_gguf::Error),
    #[error(transparent)]
    Model(#[from] redlite_model::Error),
    #[error(transparent)]
    Backend(#[from] redlite_backend::Error),
    #[error(transparent)]
    Load(Box<dyn std::error::Error + Send + Sync>),
    /// A backend that nobody asked for has no device here.
    #[error("{0}")]
    Absent(String),
    /// One that was asked for has no device, or no kernels for the model.
    #[error("{0}")]
    Refused(String),
    #[error("{option} {given} is not possible here; give {least} to {most}")]
    OutOfRange { option: &'static str, given: usize, least: usize, most: usize },
    #[error("the model has no matrix {0:?}; `redlite audit --tensors` lists its tensors")]
    NoMatrix(String),
    #[error("this model has no shared expert; choose another stage")]
    NoSharedExpert,
    #[error("this model has no vision tower; give its file with --mmproj, or choose another stage")]
    NoTower,
    #[error("this model is dense, so it has no experts and no router; {0}")]
    NoExperts(&'static str),
    #[error("the text has {tokens} tokens, less than one window of {window}; give more text or a smaller --context")]
    TooShort { tokens: usize, window: usize },
    #[error("a temporary file cannot be written: {0}; set TMPDIR to a folder with some room")]
    Temporary(std::io::Error),
}

/// The result of a check.
pub type Result<T> = std::result::Result<T, Error>;

fn within(option: &'static str, given: usize, range: std::ops::RangeInclusive<usize>) -> Result<usize> {
    let (least, most) = range.clone().into_inner();
    if range.contains(&given) { Ok(given) } else { Err(Error::OutOfRange { option, given, least, most }) }
}
