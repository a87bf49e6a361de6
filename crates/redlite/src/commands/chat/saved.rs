//! The files of `/save` and `/load`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use redlite::{Inset, Message, Picture, Role};
use redlite_backend::Bytes;
use serde::{Deserialize, Serialize};

use crate::{input, output};

/// Version 2 added pictures. A file without any is written as version 1, which older releases open.
const VERSION: u32 = 2;
/// A hundred photographs, which are more than a context holds.
const MOST_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    messages: Vec<SavedMessage>,
}

#[derive(Serialize, Deserialize)]
struct SavedMessage {
    #[serde(with = "SavedRole")]
    role: Role,
    content: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pictures: Vec<SavedPicture>,
}

#[derive(Serialize, Deserialize)]
struct SavedPicture {
    /// The bytes of `content` before it.
    at: usize,
    /// The file, in base64.
    data: String,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Role", rename_all = "lowercase")]
enum SavedRole {
    System,
    User,
    Assistant,
    Tool,
}

pub fn read(path: &Path) -> Result<Vec<Message>> {
    let read = || {
        let saved: Saved = serde_json::from_str(&input::text_within(File::open(path)?, MOST_BYTES)?)
            .context("is not a saved conversation")?;
        ensure!(saved.version <= VERSION, "was saved by a later release; update Red Lite to open it");
        let inset = |SavedPicture { at, data }| Ok(Inset { at, picture: Picture::from_base64(&data)? });
        let message = |SavedMessage { role, content, reasoning, pictures }| {
            let pictures = pictures.into_iter().map(inset).collect::<Result<_>>()?;
            Ok(Message { reasoning, pictures, ..Message::new(role, content) })
        };
        saved.messages.into_iter().map(message).collect::<Result<_>>()
    };
    read().with_context(|| path.display().to_string())
}

/// It replaces a file only if that holds a conversation, and only once the new one is whole.
pub fn write(path: &Path, messages: &[Message]) -> Result<()> {
    let write = || {
        let path = &output::target(path)?;
        let replaceable = !path.exists() || (path.is_file() && read(path).is_ok());
        ensure!(replaceable, "is not a saved conversation, so it is not replaced; give another name");
        let picture = |Inset { at, picture }| SavedPicture { at, data: picture.to_base64() };
        let message = |Message { role, content, reasoning, pictures, .. }| SavedMessage {
            role,
            content,
            reasoning,
            pictures: pictures.into_iter().map(picture).collect(),
        };
        let version = if messages.iter().all(|message| message.pictures.is_empty()) { 1 } else { VERSION };
        let text = serde_json::to_string_pretty(&Saved {
            version,
            messages: messages.iter().cloned().map(message).collect(),
        })?;
        ensure!((text.len() as u64) < MOST_BYTES, "would be longer than the limit of {}", Bytes(MOST_BYTES));
        let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().context("is a folder")?)?;
        writeln!(file, "{text}")?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| path.display().to_string())
}
