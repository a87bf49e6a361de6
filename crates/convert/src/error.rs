//! Why a checkpoint could not be converted.

use std::io;

use redlite_gguf::{Locate, Located};

/// A fault, and the file or folder that has it.
pub type Error = Located<Fault>;

/// What is wrong, worded to follow a path.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Fault {
    #[error("cannot be read: {0}; give the folder of a whole Hugging Face checkpoint")]
    Read(io::Error),
    #[error("cannot be written: {0}")]
    Write(io::Error),
    #[error("exists and is not a GGUF file; choose another name for the output")]
    Exists,
    #[error("is being written by another conversion; wait for that one")]
    Busy,
    #[error("is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")]
    LfsPointer,
    #[error("is damaged: {0}; download it again")]
    Damaged(String),
    #[error("cannot be converted: {0}; download a GGUF file of the model instead")]
    Unsupported(String),
}

impl Locate for Fault {}

impl From<redlite_model::Error> for Fault {
    fn from(error: redlite_model::Error) -> Self {
        match error {
            redlite_model::Error::Structure { problems, .. } => Self::Unsupported(problems.join(", ")),
            other => Self::Unsupported(other.to_string()),
        }
    }
}
