//! Finds, downloads and stores models by name.
//!
//! Models live in `$HF_HOME/redlite/OWNER/REPO`, under the names that they have on the Hub. A file has its name only
//! once it is whole and checked. The Hugging Face cache beside it is read, and never changed.

mod client;
mod download;
mod error;
mod name;
mod observer;
mod pull;
mod settings;
mod store;
mod variant;

use std::path::PathBuf;

pub use error::Error;
pub use name::{Name, Remote};
pub use observer::{Observer, Offer, Stage};
pub use settings::Settings;
pub use store::Stored;

/// The result of work with the Hub or the store.
pub type Result<T> = std::result::Result<T, Error>;

/// The Hugging Face Hub, and the models that have come from it.
#[derive(Debug)]
pub struct Hub {
    settings: Settings,
}

impl Hub {
    /// Nothing is read or asked for yet.
    pub fn new(settings: Settings) -> Self {
        Self { settings }
    }

    /// A model's GGUF file. The network is used only if no model on this machine has exactly this name.
    pub fn resolve(&self, remote: &Remote, observer: &dyn Observer) -> Result<PathBuf> {
        self.find(remote).map_or_else(|| self.pull(remote, observer), Ok)
    }
}
