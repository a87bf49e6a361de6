//! Turning pictures into embeddings, one at a time, and keeping the latest.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redlite_backend::{Backend, Reading};
use redlite_gguf::Gguf;
use redlite_model::{Grid, Picture};

use crate::loan::Lender;
use crate::state::Key;
use crate::{Error, Loan, PromptPicture, Result, Sight};

/// Embeddings are kept up to this many bytes, and one part in so many of what can be lent. They save the tower's work
/// when a prompt has changed before its pictures, as it does when a template drops earlier reasoning.
const KEPT: (u64, u64) = (128 << 20, 16);
/// A picture that nobody waits for is left half read for this long, since a client that times out sends it again.
const PATIENCE: Duration = Duration::from_secs(60);

/// What the scheduler needs to know of a vision tower.
pub struct Optics {
    pub sight: Sight,
    /// It tells this tower's embeddings from another's.
    pub key: Key,
    /// What a [`Reading`] holds for each token, at most, with its pixels.
    pub bytes_per_token: u64,
    /// It is read for every picture.
    pub file: Option<Arc<Gguf>>,
}

/// A picture that has been read.
pub struct Embeddings {
    key: Key,
    /// `[token][hidden]`.
    pub values: Vec<f32>,
    _loan: Loan,
}

enum Stage {
    Decoding(flume::Receiver<(std::result::Result<Vec<u8>, String>, Loan)>),
    Reading(Reading, Loan),
}

/// The picture in progress.
struct Work {
    key: Key,
    grid: Grid,
    stage: Stage,
    touched: Instant,
}

pub struct Vision {
    optics: Optics,
    lender: Arc<Lender>,
    work: Option<Work>,
    /// The last used last.
    kept: VecDeque<Rc<Embeddings>>,
}

impl Vision {
    pub fn new(optics: Optics, lender: Arc<Lender>) -> Self {
        Self { optics, lender, work: None, kept: VecDeque::new() }
    }

    pub fn key(&self) -> Key {
        self.optics.key
    }

    pub fn is_working_on(&self, key: Key) -> bool {
        self.work.as_ref().is_some_and(|work| work.key == key)
    }

    /// The embeddings with this key, if they have been kept.
    pub fn recall(&mut self, key: Key) -> Option<Rc<Embeddings>> {
        let found = self.kept.remove(self.kept.iter().position(|kept| kept.key == key)?)?;
        self.kept.push_back(found.clone());
        Some(found)
    }

    pub fn keep(&mut self, embeddings: Rc<Embeddings>) {
        self.kept.push_back(embeddings);
        let most = KEPT.0.min(self.lender.most() / KEPT.1) as usize;
        while self.kept.iter().map(|kept| size_of_val(&kept.values[..])).sum::<usize>() > most {
            self.kept.pop_front();
        }
    }

    /// Drops the embeddings that no running request needs.
    pub fn forget(&mut self) {
        self.kept.clear();
    }

    /// Drops the picture in progress if it has long been left.
    pub fn give_up_stale(&mut self) {
        self.work.take_if(|work| work.touched.elapsed() > PATIENCE);
    }

    /// Starts on a picture, in the place of any other. The backend should be told of the loan before it is read.
    pub fn start(&mut self, picture: &PromptPicture, key: Key) -> Result<()> {
        self.work = None;
        let (size, pixels, grid) = (self.optics.sight.size(picture.grid), picture.pixels.clone(), picture.grid);
        let bytes = pixels.working_bytes(size).max(self.reading_bytes(grid));
        let loan = self.lender.lend(bytes).or_else(|_| {
            self.kept.clear();
            self.lender.lend(bytes)
        })?;
        let (decoded, receiver) = flume::bounded(1);
        std::thread::spawn(move || decoded.send((pixels.resized(size), loan)).ok());
        self.work = Some(Work { key, grid, stage: Stage::Decoding(receiver), touched: Instant::now() });
        Ok(())
    }

    fn reading_bytes(&self, grid: Grid) -> u64 {
        self.optics.bytes_per_token * grid.tokens() as u64
    }

    /// Whether the picture in progress has been decoded, which this waits for no longer than `timeout`.
    pub fn is_decoded(&mut self, timeout: Duration) -> Result<bool> {
        let Some(mut work) = self.work.take() else { return Ok(false) };
        if let Stage::Decoding(receiver) = &work.stage {
            match receiver.recv_timeout(timeout) {
                Ok((pixels, mut loan)) => {
                    let pixels = pixels.map_err(Error::Picture)?;
                    if pixels.len() != work.grid.tokens() * Picture::TOKEN_BYTES {
                        return Err(Error::Picture("its pixels do not fill its grid".into()));
                    }
                    loan.shrink_to(self.reading_bytes(work.grid));
                    work.stage = Stage::Reading(Reading::new(Picture { grid: work.grid, pixels: pixels.into() }), loan);
                }
                Err(flume::RecvTimeoutError::Timeout) => {}
                Err(flume::RecvTimeoutError::Disconnected) => return Err(Error::Picture("its decoder failed".into())),
            }
        }
        let work = self.work.insert(Work { touched: Instant::now(), ..work });
        Ok(matches!(work.stage, Stage::Reading(..)))
    }

    /// Takes the decoded picture through the tower for as long as `go_on` says, and gives its embeddings at the end.
    pub fn read(&mut self, backend: &mut dyn Backend, mut go_on: impl FnMut() -> bool) -> Result<Option<Embeddings>> {
        let Some(Work { key, grid, stage: Stage::Reading(mut reading, mut loan), .. }) = self.work.take() else {
            return Ok(None);
        };
        let outcome = backend.read_picture(&mut reading, &mut |_| go_on());
        if let Some(file) = self.optics.file.as_ref().filter(|file| file.check_unchanged().is_err()) {
            return Err(Error::TowerChanged { path: file.path().to_owned() });
        }
        outcome?;
        if reading.embeddings().is_none() {
            self.work = Some(Work { key, grid, stage: Stage::Reading(reading, loan), touched: Instant::now() });
            return Ok(None);
        }
        let values = reading.into_embeddings().unwrap_or_default();
        loan.shrink_to((values.capacity() * size_of::<f32>()) as u64);
        Ok(Some(Embeddings { key, values, _loan: loan }))
    }
}
