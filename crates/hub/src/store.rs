//! The models on this machine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use redlite_convert::Precision;

use crate::error::at;
use crate::variant::{self, Entry, Variant};
use crate::{Error, Hub, Observer, Remote, Result};

/// In a repository's folder: a checkpoint that is not converted yet.
pub(crate) const CHECKPOINT: &str = "checkpoint.part";
/// In a repository's folder: the paths of its files at the last pull, one a line. Another form gets another name.
pub(crate) const LISTING: &str = ".listing-1";
/// Repositories keep shards one folder down; the limit only ends a loop of links.
const MAX_DEPTH: usize = 8;

/// A downloaded model, or what an unfinished download has brought.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// The name that finds it.
    pub name: Remote,
    /// Its file or first shard; `None` while it is unfinished.
    pub path: Option<PathBuf>,
    /// On disk.
    pub bytes: u64,
    files: Vec<PathBuf>,
}

impl Hub {
    /// The model's file, if the name spells it out and it is whole in the store or in the Hugging Face cache.
    pub fn find(&self, remote: &Remote) -> Option<PathBuf> {
        self.candidates(remote).find(|(variant, _)| variant.is_named(remote)).map(|(_, path)| path)
    }

    /// A file that is near to the name, unless the repository is known to have one that is nearer.
    pub(crate) fn find_near(&self, remote: &Remote) -> Option<PathBuf> {
        let listing = fs::read_to_string(self.folder(remote).join(LISTING)).unwrap_or_default();
        let listed = listing.lines().map(|path| Entry { path: path.into(), size: 0, id: String::new() });
        let has_exact = variant::group(listed.collect()).iter().any(|variant| variant.is_named(remote));
        self.candidates(remote).next().filter(|_| !has_exact).map(|(_, path)| path)
    }

    /// What the name would mean if the store, and then the cache, were the whole repository.
    fn candidates(&self, remote: &Remote) -> impl Iterator<Item = (Variant, PathBuf)> {
        let cached = self.cached(remote);
        let commit = fs::read_to_string(cached.join("refs/main")).ok();
        let snapshot = commit.map(|commit| cached.join("snapshots").join(commit.trim()));
        [self.folder(remote)].into_iter().chain(snapshot).filter_map(|folder| {
            let variants = variant::group(files_in(&folder));
            let variant = variant::choose(&variants, remote).ok().filter(|variant| variant.is_whole())?;
            Some((variant.clone(), folder.join(&variant.files[0].path)))
        })
    }

    /// Everything in the store, by name.
    pub fn list(&self) -> Vec<Stored> {
        let repos = |owner: String| {
            names_in(&self.settings.store.join(&owner)).into_iter().map(move |repo| format!("{owner}/{repo}"))
        };
        let ids = names_in(&self.settings.store).into_iter().flat_map(repos);
        ids.filter_map(|id| Remote::parse(&id)).flat_map(|remote| self.stored(&remote)).collect()
    }

    /// Deletes a model from the store, whole or not, and gives what it deleted. A name that is only near deletes nothing.
    pub fn remove(&self, remote: &Remote, observer: &dyn Observer) -> Result<Stored> {
        let (folder, not_stored) = (self.folder(remote), || Error::NotStored { name: remote.to_string() });
        if !folder.is_dir() {
            return Err(not_stored());
        }
        let _lock = lock(&folder, observer)?;
        let (variants, mut stored) = (variant::group(finished_names(&folder).0), self.stored(remote));
        let has_checkpoint = stored.iter().any(|entry| entry.name.quant.is_none());
        let label = match variant::choose(&variants, remote) {
            _ if has_checkpoint && remote.quant.is_none() => None,
            Ok(variant) if variant.is_named(remote) => Some(variant.label.clone()),
            Ok(near) => {
                return Err(variant::unclear(remote, "nothing was removed, since that is not its name", vec![near]));
            }
            Err(_) if has_checkpoint && remote.quant.as_deref().and_then(Precision::from_name).is_some() => None,
            Err(_) if variants.is_empty() => return Err(not_stored()),
            Err(error) => return Err(error),
        };
        let entry =
            stored.swap_remove(stored.iter().position(|entry| entry.name.quant == label).ok_or_else(not_stored)?);
        for file in &entry.files {
            fs::remove_file(file).map_err(at(file))?;
        }
        Ok(entry)
    }

    /// The models of one repository, then any checkpoint that awaits conversion, which has no quantization.
    fn stored(&self, remote: &Remote) -> Vec<Stored> {
        let folder = self.folder(remote);
        let (finished, on_disk) = finished_names(&folder);
        let entry = |name: Remote, is_part: &dyn Fn(&str) -> bool, whole: Option<&Variant>| {
            let files: Vec<_> = on_disk.iter().filter(|file| is_part(&file.path)).collect();
            let is_done = |file: &Entry| on_disk.iter().any(|found| found.path == file.path);
            Stored {
                name,
                path: whole.filter(|v| v.files.iter().all(is_done)).map(|v| folder.join(&v.files[0].path)),
                bytes: files.iter().map(|file| file.size).sum(),
                files: files.iter().map(|file| folder.join(&file.path)).collect(),
            }
        };
        let model = |variant: &Variant| {
            let is_part = |path: &str| variant.files.iter().any(|file| file.path == finished_name(path));
            entry(remote.with_quant(&variant.label), &is_part, variant.is_whole().then_some(variant))
        };
        let checkpoint = entry(Remote { quant: None, ..remote.clone() }, &|path| path.starts_with(CHECKPOINT), None);
        variant::group(finished).iter().map(model).chain([checkpoint]).filter(|entry| !entry.files.is_empty()).collect()
    }

    /// A repository's folder in the store.
    pub(crate) fn folder(&self, remote: &Remote) -> PathBuf {
        in_any_case(&in_any_case(&self.settings.store, &remote.owner), &remote.repo)
    }

    /// A repository's folder in the Hugging Face cache.
    pub(crate) fn cached(&self, remote: &Remote) -> PathBuf {
        in_any_case(&self.settings.shared_cache, &format!("models--{}--{}", remote.owner, remote.repo))
    }
}

/// Makes a repository's folder, and keeps other processes from changing it until the result is dropped.
pub(crate) fn lock(folder: &Path, observer: &dyn Observer) -> Result<File> {
    let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(".lock"))).map_err(at(folder))?;
    // A file system without locks is no reason to refuse a download.
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        observer.waiting("waiting for another download from this repository");
        file.lock().map_err(at(folder))?;
    }
    Ok(file)
}

/// The Hub ignores letter case in names.
fn in_any_case(folder: &Path, name: &str) -> PathBuf {
    folder.join(names_in(folder).iter().find(|found| found.eq_ignore_ascii_case(name)).map_or(name, String::as_str))
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn files_in(folder: &Path) -> Vec<Entry> {
    let (mut files, mut pending) = (Vec::new(), names_in(folder));
    while let Some(path) = pending.pop() {
        match folder.join(&path).metadata() {
            Ok(found) if found.is_file() => files.push(Entry { path, size: found.len(), id: String::new() }),
            Ok(_) if path.matches('/').count() < MAX_DEPTH => {
                pending.extend(names_in(&folder.join(&path)).iter().map(|name| format!("{path}/{name}")));
            }
            _ => {}
        }
    }
    files
}

/// The name that a GGUF file has, or will have when it is whole.
fn finished_name(path: &str) -> &str {
    let end = path.to_ascii_lowercase().rfind(".gguf.").filter(|_| path.ends_with(".part"));
    end.map_or(path, |end| &path[..end + ".gguf".len()])
}

/// A folder's files as they will be named when they are whole, and as they are named now.
fn finished_names(folder: &Path) -> (Vec<Entry>, Vec<Entry>) {
    let on_disk = files_in(folder);
    let mut finished: Vec<_> =
        on_disk.iter().map(|f| Entry { path: finished_name(&f.path).into(), ..f.clone() }).collect();
    finished.sort_by(|a, b| a.path.cmp(&b.path));
    finished.dedup_by(|a, b| a.path == b.path);
    (finished, on_disk)
}
