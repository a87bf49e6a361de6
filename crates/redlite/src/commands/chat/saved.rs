//! The files of `/save` and `/load`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use redlite::{Message, Role};
use serde::{Deserialize, Serialize};

use crate::{input, output};

const VERSION: u32 = 1;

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
        let saved: Saved =
            serde_json::from_str(&input::text(File::open(path)?)?).context("is not a saved conversation")?;
        ensure!(saved.version <= VERSION, "was saved by a later release; update Red Lite to open it");
        let message = |SavedMessage { role, content, reasoning }| Message { reasoning, ..Message::new(role, content) };
        Ok(saved.messages.into_iter().map(message).collect())
    };
    read().with_context(|| path.display().to_string())
}

/// It replaces a file only if that holds a conversation, and only once the new one is whole.
pub fn write(path: &Path, messages: &[Message]) -> Result<()> {
    let write = || {
        let path = &output::target(path)?;
        let replaceable = !path.exists() || (path.is_file() && read(path).is_ok());
        ensure!(replaceable, "is not a saved conversation, so it is not replaced; give another name");
        let message = |Message { role, content, reasoning, .. }| SavedMessage { role, content, reasoning };
        let saved = Saved { version: VERSION, messages: messages.iter().cloned().map(message).collect() };
        let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().context("is a folder")?)?;
        writeln!(file, "{}", serde_json::to_string_pretty(&saved)?)?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| path.display().to_string())
}
