//! The models that were downloaded here, and the search among all on this machine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use redlite_convert::Precision;

use crate::error::at;
use crate::folders::{files_in, in_any_case, names_in};
use crate::shelf::{Shelf, Title};
use crate::variant::{self, Entry, Variant};
use crate::{Error, Hub, Keeper, Nearest, Observer, Remote, Result};

/// In a repository's folder: a checkpoint that is not converted yet.
pub(crate) const CHECKPOINT: &str = "checkpoint.part";
/// In a repository's folder: the paths of its files at the last pull, one a line. Another form gets another name.
pub(crate) const LISTING: &str = ".listing-1";

/// A downloaded model, or what an unfinished download has brought.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// The name that finds it.
    pub name: String,
    /// Whose it is.
    pub keeper: Keeper,
    /// Its file or first shard; `None` while it is unfinished.
    pub path: Option<PathBuf>,
    /// On disk.
    pub bytes: u64,
    files: Vec<PathBuf>,
}

/// A whole model on this machine that a name may mean.
pub(crate) struct Candidate {
    pub keeper: Keeper,
    pub variant: Variant,
    pub path: PathBuf,
}

impl Hub {
    /// The model's file, if the name spells it out and it is whole on this machine.
    pub fn find(&self, remote: &Remote) -> Option<PathBuf> {
        self.candidates(remote).into_iter().find(|found| found.variant.is_named(remote)).map(|found| found.path)
    }

    /// A file that is near to the name, unless the repository is known to have one that is nearer.
    pub(crate) fn find_near(&self, remote: &Remote) -> Option<PathBuf> {
        let listing = fs::read_to_string(self.folder(remote).join(LISTING)).unwrap_or_default();
        let listed = listing.lines().map(|path| Entry { path: path.into(), size: 0, id: String::new() });
        let has_exact = variant::group(listed.collect()).iter().any(|variant| variant.is_named(remote));
        self.candidates(remote).into_iter().next().filter(|_| !has_exact).map(|found| found.path)
    }

    /// What the name would mean if the store, and then each other place, were the whole repository.
    pub(crate) fn candidates(&self, remote: &Remote) -> Vec<Candidate> {
        let shelves = [self.own_shelf(remote)].into_iter().chain(self.other_shelves(Some(remote)));
        let shelves: Vec<_> = shelves.map(|shelf| (shelf.variants(), shelf)).collect();
        let mut named = shelves.iter().flat_map(|(variants, _)| variants).filter(|variant| variant.is_named(remote));
        if remote.is_open() && named.next().is_some_and(|first| named.any(|other| other.label != first.label)) {
            return Vec::new();
        }
        let candidate = |(variants, shelf): &(Vec<Variant>, Shelf)| {
            let variant = variant::choose(variants, remote).ok()?;
            Some(Candidate { keeper: shelf.keeper, path: shelf.path(variant), variant: variant.clone() })
        };
        shelves.iter().filter_map(candidate).collect()
    }

    /// What the store has of a repository.
    pub(crate) fn own_shelf(&self, remote: &Remote) -> Shelf {
        Shelf::in_folder(Keeper::RedLite, Title::Repository(remote.repository()), &self.folder(remote))
    }

    /// The first copy on this machine of a model that the Hub lists, by its label and its size.
    pub(crate) fn copy_of(&self, remote: &Remote, listed: &Variant) -> Option<Candidate> {
        let name = remote.with_quant(&listed.label);
        self.candidates(&name)
            .into_iter()
            .find(|copy| copy.variant.is_named(&name) && copy.variant.bytes() == listed.bytes())
    }

    /// Everything in the store, by name, and then the whole models that other programs keep.
    pub fn list(&self) -> Vec<Stored> {
        let repos = |owner: String| {
            names_in(&self.settings.store.join(&owner)).into_iter().map(move |repo| format!("{owner}/{repo}:"))
        };
        let ids = names_in(&self.settings.store).into_iter().flat_map(repos);
        let mut models: Vec<_> = ids.filter_map(|id| Remote::parse(&id)).flat_map(|repo| self.stored(&repo)).collect();
        for shelf in self.other_shelves(None) {
            for variant in shelf.variants().iter().filter(|variant| variant.is_model) {
                let (name, keeper, path) = (shelf.name(variant), shelf.keeper, Some(shelf.path(variant)));
                // Hugging Face's cache has a file again for each commit that it was asked at.
                if !models.iter().any(|listed| listed.name == name && listed.keeper == keeper) {
                    models.push(Stored { name, keeper, path, bytes: variant.bytes(), files: Vec::new() });
                }
            }
        }
        models
    }

    /// Deletes a model from the store, whole or not, and gives what it deleted. A name that is only near deletes nothing.
    pub fn remove(&self, remote: &Remote, observer: &dyn Observer) -> Result<Stored> {
        let (folder, name) = (self.folder(remote), remote.to_string());
        let theirs = self.candidates(remote).into_iter().find(|found| found.variant.is_named(remote));
        let not_stored = || match &theirs {
            Some(Candidate { keeper, path, .. }) => {
                Error::NotOurs { name: name.clone(), keeper: *keeper, path: path.clone() }
            }
            None => {
                let nearest = Nearest::among(&name, self.list().into_iter().map(|model| model.name));
                Error::NotStored { name: name.clone(), nearest }
            }
        };
        if !folder.is_dir() {
            return Err(not_stored());
        }
        let _lock = lock(&folder, observer)?;
        let (variants, mut stored) = (variant::group(finished_names(&folder).0), self.stored(remote));
        let has_checkpoint = stored.iter().any(|entry| entry.name == remote.repository().to_string());
        let quant = match variant::choose(&variants, remote) {
            _ if has_checkpoint && remote.quant.is_none() => None,
            Ok(variant) if variant.is_named(remote) => Some(variant.label.clone()),
            Ok(near) => {
                return Err(variant::unclear(remote, "nothing was removed, since that is not its name", vec![near]));
            }
            Err(_) if has_checkpoint && remote.quant.as_deref().and_then(Precision::from_name).is_some() => None,
            Err(_) if variants.is_empty() || theirs.is_some() => return Err(not_stored()),
            Err(error) => return Err(error),
        };
        let exact = Remote { quant, ..remote.clone() }.to_string();
        let entry = stored.swap_remove(stored.iter().position(|entry| entry.name == exact).ok_or_else(not_stored)?);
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
                name: name.to_string(),
                keeper: Keeper::RedLite,
                path: whole.filter(|v| v.files.iter().all(is_done)).map(|v| folder.join(&v.files[0].path)),
                bytes: files.iter().map(|file| file.size).sum(),
                files: files.iter().map(|file| folder.join(&file.path)).collect(),
            }
        };
        let model = |variant: &Variant| {
            let is_part = |path: &str| variant.files.iter().any(|file| file.path == finished_name(path));
            entry(remote.with_quant(&variant.label), &is_part, variant.is_whole().then_some(variant))
        };
        let checkpoint = entry(remote.repository(), &|path| path.starts_with(CHECKPOINT), None);
        variant::group(finished).iter().map(model).chain([checkpoint]).filter(|entry| !entry.files.is_empty()).collect()
    }

    /// A repository's folder in the store.
    pub(crate) fn folder(&self, remote: &Remote) -> PathBuf {
        let name = remote.repository().to_string();
        name.split('/').fold(self.settings.store.clone(), |folder, part| in_any_case(&folder, part))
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
