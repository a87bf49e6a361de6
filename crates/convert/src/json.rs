//! Reads a checkpoint's text files.

use std::path::Path;
use std::{fs, io};

use serde::de::DeserializeOwned;

use redlite_gguf::Locate;

use crate::{Error, Fault};

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let text = fs::read_to_string(path).map_err(|error| Fault::Read(error).at(path))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    serde_json::from_str(&read_text(path)?).map_err(|error| Fault::Damaged(error.to_string()).at(path))
}

/// Takes a missing file for `None`.
pub(crate) fn optional<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error { fault: Fault::Read(error), .. }) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
