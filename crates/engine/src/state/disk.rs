//! Saving the prefix cache's entries to a folder, and finding them there again.
//!
//! Each page is a file of its own, so a turn writes only what it added. The scheduler's thread reads one file's
//! numbers out of the backend at a time, and a thread of this module writes them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use redlite_backend::{Backend, KvType, PAGE_TOKENS, StateLayout};
use redlite_model::Model;

use super::Key;
use super::file::{self, Numbers};
use super::folder::{Folder, Name};
use super::prefix::PrefixCache;
use super::quota::Quota;
use crate::{Error, Result, StateDir};

/// Reading a state from disk takes about as long as running this many tokens.
const LEAST_SAVING: usize = 16;

/// The files of one prefix.
pub struct Saved {
    pub len: usize,
    pub pages: Vec<Name>,
    pub state: Name,
}

/// An entry on its way to the folder.
struct Saving {
    entry: u64,
    /// The files still to write, the next one last: the index of the page, if it is one, its name and its time.
    missing: Vec<(usize, Name, SystemTime)>,
}

struct Piece {
    name: Name,
    values: Vec<f32>,
    time: SystemTime,
}

pub struct Disk {
    folder: Folder,
    root: Key,
    pieces: flume::Sender<Piece>,
    outcomes: flume::Receiver<io::Result<()>>,
    writing: bool,
    saving: Option<Saving>,
    /// Damaged files that could not be removed.
    unusable: HashSet<Name>,
    /// So that a full disk is reported once, not at every turn.
    last_failure: Option<io::ErrorKind>,
}

impl Disk {
    pub fn open(dir: &StateDir, root: io::Result<Key>) -> Result<Self> {
        let refuse = |reason| Error::StateDir { path: dir.path.clone(), reason: Arc::new(reason) };
        let (root, folder) = (root.map_err(refuse)?, Folder::open(&dir.path, dir.limit).map_err(refuse)?);
        let ((pieces, inbox), (outbox, outcomes)) = (flume::unbounded(), flume::unbounded());
        let mut quota = Quota::new(folder.clone()).map_err(refuse)?;
        std::thread::spawn(move || inbox.iter().try_for_each(|piece| outbox.send(write(&mut quota, piece))));
        Ok(Self {
            folder,
            root,
            pieces,
            outcomes,
            writing: false,
            saving: None,
            unusable: HashSet::new(),
            last_failure: None,
        })
    }

    /// Host memory for the one file that is on its way in or out.
    pub fn buffer_bytes(model: &Model) -> u64 {
        let layout = StateLayout::new(model, KvType::F32);
        (layout.state_bytes() + 2 * layout.page_bytes()) as u64
    }

    /// From now on, shares no state with any other run: the model may no longer be the one that its key names.
    pub fn disown(&mut self) {
        (self.root, self.saving) = (Key(rand::random()), None);
    }

    /// The key at the start, and after each whole page.
    fn chain(&self, tokens: &[u32]) -> Vec<Key> {
        let mut chain = vec![self.root];
        tokens.chunks_exact(PAGE_TOKENS).for_each(|page| chain.push(chain[chain.len() - 1].then(page)));
        chain
    }

    fn names(chain: &[Key], tokens: &[u32]) -> Saved {
        let (len, last) = (tokens.len(), last_key(chain, tokens));
        let whole = chain[1..len.div_ceil(PAGE_TOKENS)].iter().copied();
        Saved { len, pages: whole.chain([last]).map(Name::Page).collect(), state: Name::State(len, last) }
    }

    /// The longest prefix of `tokens` whose files are all there, if it is usefully longer than `beyond`.
    pub fn find(&self, tokens: &[u32], beyond: usize, recurrent: bool) -> Option<Saved> {
        let least = if beyond == 0 { 1 } else { beyond + LEAST_SAVING };
        if tokens.len() < least {
            return None;
        }
        let exists = |name| !self.unusable.contains(&name) && self.folder.path_of(name).exists();
        let chain = self.chain(tokens);
        let whole = chain[1..].iter().take_while(|&&key| exists(Name::Page(key))).count() * PAGE_TOKENS;
        // Each length that is tried in vain is a token that will be run, which costs far more than the try.
        let mut lengths = if recurrent { least } else { least.max(whole) }..=tokens.len().min(whole + PAGE_TOKENS - 1);
        let complete = |&len: &usize| {
            let key = last_key(&chain, &tokens[..len]);
            exists(Name::State(len, key)) && exists(Name::Page(key))
        };
        let pages_alone = (!recurrent && whole >= least).then_some(whole);
        let len = lengths.rfind(complete).max(pages_alone)?;
        Some(Self::names(&chain, &tokens[..len]))
    }

    /// A file's numbers. One that cannot be read is reported, and is not found again.
    pub fn read(&mut self, name: &Name) -> Option<Vec<f32>> {
        let path = self.folder.path_of(*name);
        let outcome = File::open(&path).and_then(|mut file| file::read(name.key(), &mut file));
        let discard = |error: &io::Error| {
            tracing::warn!("{}: skipping this damaged saved state: {error}", path.display());
            if fs::remove_file(&path).is_err() && path.exists() {
                self.unusable.insert(*name);
            }
        };
        outcome.inspect_err(discard).ok()
    }

    /// Hands the writer its next file, if it is free. False when nothing is left to hand over or to wait for.
    pub fn save_some(&mut self, cache: &mut PrefixCache, backend: &mut dyn Backend) -> bool {
        if self.writing && self.outcomes.is_empty() && !self.outcomes.is_disconnected() {
            return true;
        }
        self.wait();
        let Some(mut saving) = self.saving.take().or_else(|| self.next_entry(cache)) else { return false };
        let entry = cache.entries.iter().find(|entry| entry.id == saving.entry && entry.is_worth_saving());
        let Some((entry, (index, name, time))) = entry.zip(saving.missing.pop()) else { return true };
        let values = match (name, &entry.point.state) {
            (Name::Page(_), _) => backend.read_page(entry.point.pages[index].id),
            (Name::State(..), Some(state)) => backend.read_state(state.id),
            (Name::State(..), None) => Ok(Vec::new()),
        };
        match values {
            Ok(values) => {
                (self.writing, self.saving) = (self.pieces.send(Piece { name, values, time }).is_ok(), Some(saving))
            }
            Err(error) => self.report(&io::Error::other(error)),
        }
        true
    }

    fn next_entry(&self, cache: &mut PrefixCache) -> Option<Saving> {
        let entry = cache.unsaved()?;
        entry.saved = true;
        let Saved { pages, state, .. } = Self::names(&self.chain(&entry.point.tokens), &entry.point.tokens);
        // A file is useless without those before it, so it is made to look older, and goes first.
        let now = SystemTime::now();
        let dated = |(index, name)| (index, name, now - Duration::from_nanos(100 * index as u64));
        let files = pages.into_iter().chain([state]).enumerate().map(dated);
        let mut missing: Vec<_> = files.filter(|&(_, name, time)| !self.folder.touch(name, time)).collect();
        missing.reverse();
        Some(Saving { entry: entry.id, missing })
    }

    /// Waits until the writer is free. If it has failed, the rest of that entry is given up.
    pub fn wait(&mut self) {
        if std::mem::take(&mut self.writing)
            && let Ok(Err(error)) = self.outcomes.recv()
        {
            self.saving = None;
            self.report(&error);
        }
    }

    fn report(&mut self, error: &io::Error) {
        if self.last_failure.replace(error.kind()) != Some(error.kind()) {
            tracing::warn!("{}: a conversation's state was not saved: {error}", self.folder.path.display());
        }
    }
}

/// The key after `tokens`, which `chain` starts with or covers.
fn last_key(chain: &[Key], tokens: &[u32]) -> Key {
    let whole = tokens.len() / PAGE_TOKENS;
    match &tokens[whole * PAGE_TOKENS..] {
        [] => chain[whole],
        rest => chain[whole].then(rest),
    }
}

fn write(quota: &mut Quota, Piece { name, values, time }: Piece) -> io::Result<()> {
    let numbers = Numbers::from(values);
    quota.spend(numbers.file_bytes(), time, |folder| folder.write(name, &numbers, time))
}
