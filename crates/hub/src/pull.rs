//! Brings a model from the Hub to the store.

use std::fs;
use std::path::{Path, PathBuf};

use redlite_convert::Precision;
use redlite_gguf::Gguf;

use crate::client::{Client, RETRIES};
use crate::download::{download, partial_path};
use crate::error::at;
use crate::headers::read_model;
use crate::store::{CHECKPOINT, LISTING, lock};
use crate::variant::{self, Entry};
use crate::{Check, Error, Hub, Keeper, Nearest, Observer, Offer, Remote, Result, Stage, mmproj};

/// Checkpoints hold 16-bit weights, or wider ones.
const CHECKPOINT_BYTES_PER_WEIGHT: u64 = 2;

impl Hub {
    /// Asks the Hub what a name means, fetches what this machine lacks, and gives the GGUF file or its first shard.
    /// The model's `mmproj` file comes too, if the [`Check`] wants it. A repository without GGUF files has its checkpoint converted.
    pub fn pull(&self, remote: &Remote, observer: &dyn Observer) -> Result<PathBuf> {
        let near = self.find_near(remote);
        let settle = |error| {
            let near = near.clone().ok_or(error)?;
            observer
                .waiting(&format!("the Hub cannot be asked what {remote} means, so it is taken as {}", near.display()));
            Ok(near)
        };
        if self.settings.offline {
            return self.find(remote).map_or_else(|| settle(Error::Offline { name: remote.to_string() }), Ok);
        }
        let client = Client::new(&self.settings, remote, observer);
        // Someone who has no network should not sit through the retries to open a file that they have.
        let is_inexact = near.is_some() && self.find(remote).is_none();
        let files = match self.listing(&client, remote, if is_inexact { 0 } else { RETRIES }) {
            Err(error @ Error::Network { .. }) if is_inexact => return settle(error),
            files => files?,
        };
        let (folder, blobs) = (self.folder(remote), self.cached(remote).join("blobs"));
        let pull = Pull { client, observer, check: self.check.as_ref(), folder, blobs };
        let variants = variant::group(files.clone());
        if !variants.iter().any(|variant| variant.is_model) {
            return pull.checkpoint(remote, files);
        }
        let variant = variant::choose(&variants, remote)?;
        let paths = mmproj::ranked(&variant.files[0].path, files.iter().map(|file| file.path.as_str()));
        let tower = files.iter().find(|file| variant.is_model && paths.first() == Some(&file.path.as_str()));
        // Files of Hugging Face's cache are told by their hashes, as they are fetched.
        match self
            .copy_of(remote, variant)
            .filter(|copy| ![Keeper::RedLite, Keeper::HuggingFace].contains(&copy.keeper))
        {
            Some(copy) => {
                if let Some(tower) = tower.filter(|_| self.mmproj_files(&copy.path).is_empty() && pull.sees(&copy.path))
                {
                    pull.bring(remote.with_quant(&variant.label), std::slice::from_ref(tower), &files)?;
                }
                Ok(copy.path)
            }
            None => pull.gguf(remote, variant, tower, &files),
        }
    }
}

struct Pull<'a> {
    client: Client<'a>,
    observer: &'a dyn Observer,
    check: Option<&'a Check>,
    /// The repository's folder in the store.
    folder: PathBuf,
    /// The repository's files in the Hugging Face cache, by id.
    blobs: PathBuf,
}

impl Pull<'_> {
    fn gguf(
        &self,
        remote: &Remote,
        variant: &variant::Variant,
        tower: Option<&Entry>,
        all: &[Entry],
    ) -> Result<PathBuf> {
        let path = self.folder.join(&variant.files[0].path);
        variant.check_whole(remote)?;
        let is_lacking = variant.files.iter().any(|file| !self.has(file, &self.folder.join(&file.path)));
        let sees = match self.check.filter(|_| variant.is_model && is_lacking) {
            Some(check) => match read_model(&self.client, variant, None).0 {
                Err(Error::Header(fault)) => Err(fault.to_string()),
                header => check(header?),
            }
            .map_err(|reason| Error::Unfit { reason })?,
            None => false,
        };
        let (name, tower) =
            (remote.with_quant(&variant.label), tower.filter(|_| mmproj::mmproj_beside(&path).is_empty()));
        // The tower comes first, since nothing more is asked for once the model is whole.
        let files: Vec<_> = tower.filter(|_| sees).into_iter().chain(&variant.files).cloned().collect();
        self.bring(name.clone(), &files, all)?;
        if let Some(tower) = tower.filter(|_| !is_lacking && self.sees(&path)) {
            self.bring(name, std::slice::from_ref(tower), all)?;
        }
        Ok(path)
    }

    /// Whether the tower of a model on this machine is wanted.
    fn sees(&self, model: &Path) -> bool {
        self.check.is_some_and(|check| Gguf::open(model).is_ok_and(|file| check(file) == Ok(true)))
    }

    /// Fetches some of `all` the repository's files into its folder.
    fn bring(&self, name: Remote, files: &[Entry], all: &[Entry]) -> Result<()> {
        let _lock = lock(&self.folder, self.observer)?;
        // Without it, only a guess that is made offline is less well informed.
        fs::write(self.folder.join(LISTING), all.iter().map(|file| file.path.clone() + "\n").collect::<String>()).ok();
        self.approve(name, files, &self.folder, 0)?;
        self.fetch(files, &self.folder)
    }

    fn checkpoint(&self, remote: &Remote, mut files: Vec<Entry>) -> Result<PathBuf> {
        files.retain(|file| redlite_convert::is_checkpoint_file(&file.path));
        let config = files.iter().find(|file| file.path == "config.json");
        let Some(config) = config.filter(|_| files.iter().any(|file| file.path.ends_with(".safetensors"))) else {
            return Err(Error::NoModel { repo: remote.id() });
        };
        let precision = remote.quant.as_deref().map_or(Some(Precision::default()), Precision::from_name);
        let kind = precision.map(Precision::block_type);
        let (precision, kind) = precision.zip(kind).ok_or_else(|| Error::Choose {
            name: remote.to_string(),
            repo: remote.repository().to_string(),
            nearest: Nearest::default(),
            problem: "its checkpoint cannot be converted to that type",
            choices: Precision::ALL.map(|precision| precision.block_type().to_string()).into(),
        })?;
        let _lock = lock(&self.folder, self.observer)?;
        let (out, sources) = (self.folder.join(format!("model-{kind}.gguf")), self.folder.join(CHECKPOINT));
        if out.is_file() {
            return Ok(out);
        }
        // One small file says whether the large ones are of any use.
        self.fetch(std::slice::from_ref(config), &sources)?;
        if let Err(error) = redlite_convert::check_config(&sources) {
            fs::remove_dir_all(&sources).map_err(at(&sources))?;
            return Err(redlite_convert::Error { path: remote.id().into(), ..error }.into());
        }
        let weights = total(files.iter().map(|file| file.size)) / CHECKPOINT_BYTES_PER_WEIGHT;
        let converted_bytes = (weights / kind.block_len() as u64).saturating_mul(kind.block_bytes() as u64);
        self.approve(remote.with_quant(kind.name()), &files, &sources, converted_bytes)?;
        self.fetch(&files, &sources)?;
        let progress = |done, total| self.observer.progress(Stage::Converting, done, total);
        redlite_convert::convert(&sources, &out, precision, &progress)?;
        fs::remove_dir_all(&sources).map_err(at(&sources))?;
        Ok(out)
    }

    /// Checks that the disk has room for the files and `extra` bytes, and asks whether to download them.
    fn approve(&self, name: Remote, files: &[Entry], folder: &Path, extra: u64) -> Result<()> {
        let bytes = total(files.iter().map(|file| self.lacking(file, &folder.join(&file.path))));
        let free = redlite_os::folder::free_space(&self.folder).map_err(at(&self.folder))?;
        let needed = bytes.saturating_add(extra);
        if needed > free {
            return Err(Error::NoSpace { folder: self.folder.clone(), needed, free });
        }
        let offer = Offer { name, bytes, folder: self.folder.clone() };
        if bytes == 0 || self.observer.approve(&offer) {
            Ok(())
        } else {
            Err(Error::Declined { name: offer.name.to_string() })
        }
    }

    fn has(&self, file: &Entry, path: &Path) -> bool {
        is_whole(path, file) || is_whole(&self.blobs.join(&file.id), file)
    }

    /// The bytes of a file that only the Hub has.
    fn lacking(&self, file: &Entry, path: &Path) -> u64 {
        if self.has(file, path) {
            return 0;
        }
        file.size
            .checked_sub(partial_path(path, file).metadata().map_or(0, |partial| partial.len()))
            .unwrap_or(file.size)
    }

    fn fetch(&self, files: &[Entry], folder: &Path) -> Result<()> {
        let (mut before, all) = (0, total(files.iter().map(|file| file.size)));
        for file in files {
            let (path, blob) = (folder.join(&file.path), self.blobs.join(&file.id));
            if !is_whole(&path, file) {
                fs::create_dir_all(path.parent().unwrap_or(folder)).map_err(at(&path))?;
                if is_whole(&blob, file) {
                    link(&blob, &path).map_err(at(&path))?;
                } else {
                    let progress = |done| self.observer.progress(Stage::Downloading, before + done, all);
                    download(&self.client, file, &path, &progress)?;
                }
            }
            before += file.size;
        }
        Ok(())
    }
}

fn total(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

fn is_whole(path: &Path, file: &Entry) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.len() == file.size)
}

/// Gives a cached file a second name. A hard link outlives the cache's own copy, but cannot cross file systems.
fn link(blob: &Path, path: &Path) -> std::io::Result<()> {
    if path.symlink_metadata().is_ok() {
        fs::remove_file(path)?;
    }
    let blob = blob.canonicalize()?;
    fs::hard_link(&blob, path).or_else(|_| redlite_os::file::symlink(&blob, path))
}
