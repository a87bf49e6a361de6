//! Reading the pictures that sequences have come to. The tower and the steps each get half the time while both have work.

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::sequence::Sequence;
use super::task::End;
use super::turns::PAUSE;
use super::{READER_POLL, Scheduler};
use crate::state::Key;
use crate::vision::{Embeddings, Vision};
use crate::{Error, PromptPicture, Result};

impl Scheduler {
    /// Gives the tower its turn, if that is due. False if no time was spent on a picture.
    pub(super) fn look(&mut self) -> bool {
        let Some(mut vision) = self.vision.take() else { return false };
        let has_looked = match self.next_picture(&mut vision) {
            Some((picture, key)) => self.look_at(&mut vision, &picture, key).unwrap_or_else(|error| {
                self.refuse_picture(key, &error);
                true
            }),
            None => {
                self.turns.owed_to_tower = 0.0;
                false
            }
        };
        self.vision = Some(vision);
        has_looked
    }

    /// Hands out kept embeddings, and gives the picture to work on: that in progress, or else the oldest request's.
    fn next_picture(&mut self, vision: &mut Vision) -> Option<(PromptPicture, Key)> {
        for sequence in self.running.iter_mut().filter(|sequence| sequence.task.cache) {
            while let Some(kept) = sequence.awaited_picture().and_then(|(_, key)| vision.recall(key)) {
                sequence.see(kept);
            }
        }
        let awaited = self.running.iter().filter_map(Sequence::awaited_picture);
        let (picture, key) = awaited.min_by_key(|&(_, key)| !vision.is_working_on(key))?;
        Some((picture.clone(), key))
    }

    fn look_at(&mut self, vision: &mut Vision, picture: &PromptPicture, key: Key) -> Result<bool> {
        let others_wait = self.turns.has_work(&self.running);
        if !vision.is_working_on(key) {
            match vision.start(picture, key) {
                // Those that run will give memory back.
                Err(Error::AllLent) if others_wait => return Ok(false),
                started => started?,
            }
            self.heed_memory();
            self.retire();
            self.running.iter().filter(|sequence| sequence.awaits(key)).for_each(|sequence| sequence.tell_progress(0));
        }
        if !vision.is_decoded(if others_wait { Duration::ZERO } else { READER_POLL })? {
            self.turns.owed_to_tower = 0.0;
            return Ok(!others_wait);
        }
        if others_wait && self.turns.owed_to_tower < 0.0 {
            return Ok(false);
        }
        let (began, has_place) = (Instant::now(), self.has_place());
        let Self { store, running, waiting, deferred, inbox, shared, turns, .. } = self;
        let (backend, is_pressed) = store.backend_and_pressure();
        let go_on = || {
            deferred.extend(inbox.try_iter());
            let is_called = deferred.iter().any(|command| command.interrupts(has_place));
            let mut tasks = running.iter().map(|sequence| &sequence.task).chain(waiting.iter());
            let time = began.elapsed();
            let is_over = others_wait && time.as_secs_f64() >= turns.owed_to_tower;
            let must_stop =
                time >= PAUSE && (is_over || is_called || is_pressed() || tasks.any(|task| task.is_abandoned()));
            !must_stop && !shared.stopping.load(Ordering::Relaxed)
        };
        let embeddings = vision.read(backend, go_on)?;
        drop(is_pressed);
        let time = began.elapsed();
        // A request that has come meanwhile has waited too.
        let owed = if others_wait { self.turns.owed_to_tower - time.as_secs_f64() } else { -PAUSE.as_secs_f64() };
        self.turns.owed_to_tower = owed;
        self.stats.busy_time += time;
        embeddings.into_iter().for_each(|embeddings| self.hand_out(vision, key, embeddings));
        Ok(true)
    }

    fn hand_out(&mut self, vision: &mut Vision, key: Key, embeddings: Embeddings) {
        let (embeddings, mut is_worth_keeping) = (Rc::new(embeddings), false);
        for sequence in &mut self.running {
            while sequence.awaits(key) {
                sequence.see(embeddings.clone());
                is_worth_keeping |= sequence.task.cache;
            }
        }
        if is_worth_keeping {
            vision.keep(embeddings);
        }
        self.stats.pictures_read += 1;
    }

    fn refuse_picture(&mut self, key: Key, error: &Error) {
        let waiting = self.running.iter_mut().filter(|sequence| sequence.awaits(key));
        waiting.for_each(|sequence| sequence.task.end = Some(End::Failed(error.clone())));
        self.retire();
    }
}
