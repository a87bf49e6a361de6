//! Why a request was refused or failed.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use redlite_backend::Bytes;

/// The result of the engine's work.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a request was refused or failed. It can be cloned, since one failed step ends every request in it.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("the prompt is empty; give some text to answer")]
    EmptyPrompt,
    #[error(
        "the prompt has {prompt} tokens, but the context holds {context}; shorten it, or raise --context or --memory"
    )]
    ContextOverflow { prompt: usize, context: usize },
    #[error("token id {token} is outside this model's vocabulary, which ends at {}", vocab - 1)]
    UnknownToken { token: u32, vocab: usize },
    #[error("{name} must be {expected}, not {found}")]
    Sampling { name: &'static str, expected: &'static str, found: f32 },
    #[error("the model was loaded without an MTP head; speculate in another way, or load one with --mtp")]
    NoMtp,
    #[error("this model reads only text; pictures need a model that was trained with them, and its mmproj file")]
    NoTower,
    #[error("there is too little memory to read pictures on this backend; raise --memory or --vram")]
    NoRoomForTower,
    #[error("a picture cannot be read: {0}")]
    Picture(String),
    #[error(
        "reading the pictures would take {}, and the budget can spare {}; send smaller ones, or raise --memory",
        Bytes(*bytes), Bytes(*most)
    )]
    LoanTooLarge { bytes: u64, most: u64 },
    /// Trying again later may work.
    #[error("other pictures fill the memory that the budget can spare; try again shortly, or raise --memory")]
    AllLent,
    /// The queue is full. Trying again later may work.
    #[error("{waiting} requests are already waiting; try again shortly")]
    Busy { waiting: usize },
    #[error("the output could not be kept to its format: {0}")]
    Constraint(String),
    #[error("this build has no {name} backend; use one of these: {names}")]
    NoSuchBackend { name: String, names: String },
    #[error("could not find out how much memory is free ({0}); give --memory")]
    UnknownMemory(Arc<io::Error>),
    #[error("{}: cannot hold conversation state: {reason}; choose another --state-dir", path.display())]
    StateDir { path: PathBuf, reason: Arc<io::Error> },
    #[error("{}: the machine could not be timed with a file here: {reason}; --no-measure needs none", path.display())]
    Timing { path: PathBuf, reason: String },
    /// It lasts until the file has its old contents again.
    #[error("{}: was overwritten or truncated while in use; put the same model back, or start again", path.display())]
    ModelChanged { path: PathBuf },
    #[error("{}: was written to while in use; start again to read pictures", path.display())]
    TowerChanged { path: PathBuf },
    #[error(transparent)]
    Backend(Arc<redlite_backend::Error>),
    #[error("the engine has stopped")]
    Stopped,
}

impl Error {
    /// Whether the request itself is at fault, so that sending it again cannot help.
    pub fn is_bad_request(&self) -> bool {
        matches!(
            self,
            Self::EmptyPrompt
                | Self::NoMtp
                | Self::NoTower
                | Self::NoRoomForTower
                | Self::Picture(_)
                | Self::LoanTooLarge { .. }
                | Self::ContextOverflow { .. }
                | Self::UnknownToken { .. }
                | Self::Sampling { .. }
        )
    }
}

impl From<redlite_backend::Error> for Error {
    fn from(error: redlite_backend::Error) -> Self {
        Self::Backend(Arc::new(error))
    }
}
