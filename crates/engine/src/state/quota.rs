//! Keeps a state folder within its limit, without listing it for every file that is written.

use std::collections::BinaryHeap;
use std::path::PathBuf;
use std::time::SystemTime;
use std::{fs, io};

use super::folder::Folder;

/// The oldest files that one listing remembers.
const REMEMBERED: usize = 4096;
/// The folder is listed again after one write for so many files in it, which bounds what listing costs a write.
const FILES_A_WRITE: usize = 16;
/// While others write to it too, it is also listed after this share of its limit has been written.
const SHARED_SLACK: u64 = 16;

pub struct Quota {
    folder: Folder,
    /// The folder's files at the last listing, and the writes and their bytes since.
    files: usize,
    writes: usize,
    written: u64,
    total: u64,
    /// With their times and sizes, the oldest last.
    oldest: Vec<(SystemTime, u64, PathBuf)>,
    /// The folder's own time when we last changed it. Another shows that someone else has.
    left_at: Option<SystemTime>,
    is_shared: bool,
}

impl Quota {
    /// Lists the folder, and brings it within its limit.
    pub fn new(folder: Folder) -> io::Result<Self> {
        let (oldest, left_at) = (Vec::new(), None);
        let mut quota = Self { folder, files: 0, writes: 0, written: 0, total: 0, oldest, left_at, is_shared: false };
        quota.list()?;
        quota.make_room(0, SystemTime::now())?;
        quota.left_at = quota.folder_time();
        Ok(quota)
    }

    /// Calls `write` if files last wanted before `time` can make room for `bytes`.
    pub fn spend(
        &mut self,
        bytes: u64,
        time: SystemTime,
        write: impl FnOnce(&Folder) -> io::Result<()>,
    ) -> io::Result<()> {
        self.is_shared |= self.folder_time() != self.left_at;
        (self.writes, self.written) = (self.writes + 1, self.written + bytes);
        if self.writes * FILES_A_WRITE > self.files || self.is_shared && self.written > self.folder.limit / SHARED_SLACK
        {
            self.list()?;
        }
        let outcome = match bytes <= self.folder.limit && self.make_room(bytes, time)? {
            true => write(&self.folder).inspect(|()| self.total += bytes),
            false => Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than --state-limit")),
        };
        self.left_at = self.folder_time();
        outcome
    }

    fn make_room(&mut self, bytes: u64, time: SystemTime) -> io::Result<bool> {
        let mut total_at_listing = None;
        while self.total + bytes > self.folder.limit {
            match self.oldest.pop_if(|(wanted, ..)| *wanted < time) {
                Some((wanted, len, path)) => {
                    let is_as_listed =
                        path.symlink_metadata().and_then(|now| now.modified()).is_ok_and(|now| now == wanted);
                    if is_as_listed && fs::remove_file(path).is_ok() {
                        self.total -= len;
                    }
                }
                None if total_at_listing == Some(self.total) => return Ok(false),
                None => {
                    self.list()?;
                    total_at_listing = Some(self.total);
                }
            }
        }
        Ok(true)
    }

    fn list(&mut self) -> io::Result<()> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let (status, path) = entry.and_then(|entry| Ok((entry.metadata()?, entry.path()))).ok()?;
            Some((status.modified().ok()?, status.len(), path))
        };
        let (listing, mut oldest) = (fs::read_dir(&self.folder.path)?, BinaryHeap::new());
        (self.files, self.total, self.writes, self.written, self.is_shared) = (0, 0, 0, 0, false);
        for file in listing.filter_map(describe) {
            (self.files, self.total) = (self.files + 1, self.total + file.1);
            oldest.push(file);
            if oldest.len() > REMEMBERED {
                oldest.pop();
            }
        }
        self.oldest = oldest.into_sorted_vec();
        self.oldest.reverse();
        Ok(())
    }

    fn folder_time(&self) -> Option<SystemTime> {
        self.folder.path.metadata().and_then(|status| status.modified()).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Writes a file of 10 bytes that was last wanted `number` seconds into 1970.
    fn put(folder: &Folder, number: u64) -> io::Result<()> {
        let path = folder.path.join(number.to_string());
        fs::write(&path, [0; 10])?;
        fs::File::open(path)?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(number))
    }

    fn full_folder(parent: &tempfile::TempDir) -> Folder {
        let folder = Folder::open(parent.path(), 10_000).unwrap();
        (0..1000).for_each(|number| put(&folder, number).unwrap());
        folder
    }

    #[test]
    fn a_full_folder_loses_its_oldest_files_without_being_listed_at_each_write() {
        let parent = tempfile::tempdir().unwrap();
        let folder = full_folder(&parent);
        let mut quota = Quota::new(folder.clone()).unwrap();
        fs::File::open(folder.path.join("3")).unwrap().set_modified(SystemTime::now()).unwrap();
        (1000..1050).for_each(|number| quota.spend(10, SystemTime::now(), |folder| put(folder, number)).unwrap());
        assert_eq!(quota.writes, 50, "it was listed again");
        let lost = (0..1050).filter(|number| !folder.path.join(number.to_string()).exists());
        assert_eq!(Vec::from_iter(lost), Vec::from_iter((0..=50).filter(|&number| number != 3)));
    }

    #[test]
    fn two_writers_keep_one_folder_near_its_limit() {
        let parent = tempfile::tempdir().unwrap();
        let folder = full_folder(&parent);
        let mut quotas = [0, 1].map(|_| Quota::new(folder.clone()).unwrap());
        for number in 1000..1400 {
            quotas[number as usize % 2].spend(10, SystemTime::now(), |folder| put(folder, number)).unwrap();
        }
        assert!((870..=1130).contains(&fs::read_dir(&folder.path).unwrap().count()));
    }
}
