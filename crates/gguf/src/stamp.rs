//! What the file system tells of an open file, to learn that it has been written to without reading it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// An open file's size, times and attributes at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    len: u64,
    /// A writer can set this back, as `cp -p` does.
    modified: (i64, i64),
    /// None can set this back, but a new name, link, owner or mode changes it too.
    changed: (i64, i64),
    attributes: (u64, u32, u32, u32),
    is_at_its_path: bool,
}

impl Stamp {
    pub(crate) fn new(file: &File, path: &Path) -> io::Result<Self> {
        Self::after(None, file, path)
    }

    /// Looks the path up only if something has changed, since that may cost a journey over a network.
    pub(crate) fn after(earlier: Option<&Self>, file: &File, path: &Path) -> io::Result<Self> {
        let status = file.metadata()?;
        let changed = (status.ctime(), status.ctime_nsec());
        let look_up = || path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (status.dev(), status.ino()));
        Ok(Self {
            len: status.len(),
            modified: (status.mtime(), status.mtime_nsec()),
            changed,
            attributes: (status.nlink(), status.mode(), status.uid(), status.gid()),
            is_at_its_path: earlier
                .filter(|earlier| earlier.changed == changed)
                .map_or_else(look_up, |e| e.is_at_its_path),
        })
    }

    /// The file's size.
    pub fn file_len(&self) -> u64 {
        self.len
    }

    /// Whether the file may have been written to since. A rename, a removal or a change of mode is no such sign.
    pub fn shows_a_write_since(&self, earlier: &Self) -> bool {
        let is_explained = self.attributes != earlier.attributes || !self.is_at_its_path || !earlier.is_at_its_path;
        (self.len, self.modified) != (earlier.len, earlier.modified) || self.changed != earlier.changed && !is_explained
    }
}
