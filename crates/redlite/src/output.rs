//! Paths that a command writes to.

use std::io;
use std::path::{Path, PathBuf};

/// Linux's limit on a chain of links.
const MAX_LINKS: usize = 40;

/// Where a path's symbolic links lead, whether or not a file is there yet. A file that is written under another name
/// and then renamed must go there, or it would replace the link.
pub fn target(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let Ok(next) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(next);
    }
    Err(io::Error::other("its symbolic links form a loop"))
}
