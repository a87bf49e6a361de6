//! Text and pictures from files and pipes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use redlite::Picture;
use redlite_backend::Bytes;

/// Some 60 times the text that the longest context holds.
const MOST_BYTES: u64 = 64 << 20;

/// All of a source, in UTF-8 or whatever its byte-order mark says, without that mark.
pub fn text(source: impl Read) -> Result<String> {
    text_within(source, MOST_BYTES)
}

/// The same with a limit of its own.
pub fn text_within(source: impl Read, most: u64) -> Result<String> {
    let bytes = bytes_within(source, most)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "is not UTF-8 text; save it as UTF-8");
    Ok(text.into_owned())
}

/// A file's picture, of which only the header has been checked.
pub fn picture(path: &Path) -> Result<Picture> {
    let read = || anyhow::Ok(Picture::new(bytes_within(File::open(path)?, Picture::MOST_BYTES as u64)?)?);
    read().with_context(|| path.display().to_string())
}

fn bytes_within(source: impl Read, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(most + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= most, "is longer than the limit of {}", Bytes(most));
    Ok(bytes)
}
