//! Why a model could not be found, downloaded or removed.

use std::io;
use std::path::{Path, PathBuf};

use redlite_backend::Bytes;

/// Why a model could not be found, downloaded or removed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("{repo}: no such repository, or a private one; check the name or path, or set HF_TOKEN to a valid token")]
    NoRepository { repo: String },
    #[error(
        "{repo}: access was refused (HTTP {status}); accept the model's terms on its page and set HF_TOKEN to a valid token"
    )]
    Refused { repo: String, status: u16 },
    #[error("{repo}: has neither GGUF files nor a safetensors checkpoint; name a repository that has")]
    NoModel { repo: String },
    #[error("{name}: {problem}; name one as {repo}:QUANT, from: {}", choices.join(", "))]
    Choose { name: String, repo: String, problem: &'static str, choices: Vec<String> },
    #[error("{name}: some of its shards are missing from the repository; choose another quantization")]
    MissingShards { name: String },
    #[error("{url}: {reason}; check the network and try again, and a download will resume")]
    Network { url: String, reason: String },
    #[error("{name}: is not downloaded, and HF_HUB_OFFLINE is set; unset it to download the model")]
    Offline { name: String },
    #[error("{}: does not have the SHA-256 that the Hub lists, so it was discarded; try again", path.display())]
    Corrupt { path: PathBuf },
    #[error("{}: has {} free, but {} is needed; free some space, or set HF_HOME to a folder on a larger disk", folder.display(), Bytes(*free), Bytes(*needed))]
    NoSpace { folder: PathBuf, needed: u64, free: u64 },
    #[error("{name}: the download was declined")]
    Declined { name: String },
    #[error("{name}: is not downloaded; `redlite list` shows what is")]
    NotStored { name: String },
    #[error("{}: {cause}", path.display())]
    Disk { path: PathBuf, cause: io::Error },
    #[error("there is no home folder to keep models in; set HF_HOME")]
    NoHome,
    #[error(transparent)]
    Convert(#[from] redlite_convert::Error),
}

/// For `map_err`: names the file that failed.
pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
    move |cause| Error::Disk { path: path.to_owned(), cause }
}
