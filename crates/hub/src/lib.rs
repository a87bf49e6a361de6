//! Finds, downloads and stores models by name.
//!
//! Models live in `$HF_HOME/redlite/OWNER/REPO`, under the names that they have on the Hub. A file has its name only
//! once it is whole and checked. The caches of Hugging Face and of other programs are read, and never changed.

mod client;
mod download;
mod error;
mod folders;
mod headers;
mod lookup;
mod mmproj;
mod name;
mod nearest;
mod observer;
mod others;
mod pull;
mod settings;
mod shelf;
mod store;
mod survey;
mod variant;

use std::fmt;
use std::path::{Path, PathBuf};

use redlite_gguf::Gguf;

pub use error::Error;
pub use mmproj::mmproj_beside;
pub use name::{Name, Remote, short_names};
pub use nearest::Nearest;
pub use observer::{Observer, Offer, Stage};
pub use settings::Settings;
pub use shelf::Keeper;
pub use store::Stored;
pub use survey::{Quantization, Survey};

/// The result of work with the Hub or the store.
pub type Result<T> = std::result::Result<T, Error>;

/// Says from a model's headers why it is not worth downloading, or else whether its `mmproj` file is wanted too.
pub type Check = Box<dyn Fn(Gguf) -> std::result::Result<bool, String> + Send + Sync>;

/// The Hugging Face Hub, and the models that have come from it.
pub struct Hub {
    settings: Settings,
    check: Option<Check>,
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

impl Hub {
    /// Nothing is read or asked for yet.
    pub fn new(settings: Settings) -> Self {
        Self { settings, check: None }
    }

    /// Has the headers of each model read and checked before the rest of it is downloaded.
    pub fn checking(self, check: Check) -> Self {
        Self { check: Some(check), ..self }
    }

    /// The folder that models are downloaded into.
    pub fn store(&self) -> &Path {
        &self.settings.store
    }

    /// A model's GGUF file. The network is used only if no model on this machine has exactly this name.
    pub fn resolve(&self, remote: &Remote, observer: &dyn Observer) -> Result<PathBuf> {
        self.find(remote).map_or_else(|| self.pull(remote, observer), Ok)
    }
}
