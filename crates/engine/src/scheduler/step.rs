//! Running one step, and drawing its tokens.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use redlite_backend::{Snapshot, Span};

use super::batch::Part;
use super::task::End;
use super::{Scheduler, Sequence};
use crate::state::Kind;
use crate::{Drawn, Error, Event, Result};

/// How often a long step tells of its progress.
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

impl Scheduler {
    pub(super) fn step(&mut self) {
        let began = Instant::now();
        let mut parts = self.compose();
        if parts.is_empty() {
            return;
        }
        let tokens = parts.iter().map(|part| part.input.len()).sum();
        let lone_answer = matches!(&parts[..], [part] if self.running[part.sequence].is_decoding());
        let start = Instant::now();
        let outcome = self.enqueue(&parts);
        // Masks and penalties are worked out while a device computes.
        parts.iter().filter(|part| part.outputs > 0).for_each(|part| self.running[part.sequence].prepare_draw());
        let outcome = match outcome {
            Err(Error::Backend(_)) => outcome,
            _ => self.store.pool.backend.finish().map_err(Error::from).and(outcome),
        };
        let firsts: Vec<_> = parts.iter().map(|part| self.running[part.sequence].timeline.position).collect();
        let accepted = outcome.map(|()| self.settle(&mut parts)).map_err(|error| self.fail(&parts, &error));
        self.time_step(tokens, lone_answer, start.elapsed());
        if let Ok(accepted) = accepted {
            self.follow(
                parts.iter().zip(firsts).zip(accepted).map(|((part, first), accepted)| (part, first, accepted)),
            );
        }
        self.stats.steps += 1;
        self.stats.busy_time += began.elapsed();
    }

    fn enqueue(&mut self, parts: &[Part]) -> Result<()> {
        let snapshots: Vec<_> = parts.iter().map(|part| self.running[part.sequence].snapshots(part)).collect();
        let spans = parts.iter().zip(&snapshots).map(|(part, snapshots)| {
            let timeline = &self.running[part.sequence].timeline;
            let (position, pages) = (timeline.position, timeline.pages(timeline.position + part.input.len()));
            Span { tokens: &part.input, position, state: timeline.state.id, pages, snapshots, outputs: part.outputs }
        });
        let prompts: Vec<_> = parts.iter().filter(|part| !self.running[part.sequence].task.is_answering()).collect();
        let (layers, mut told) = (self.layout.recurrent.len(), Instant::now());
        self.layout.forward(self.store.pool.backend.as_mut(), &spans.collect::<Vec<_>>(), |done| {
            if !prompts.is_empty() && told.elapsed() > PROGRESS_EVERY {
                told = Instant::now();
                prompts.iter().for_each(|part| self.running[part.sequence].tell_progress(part.known() * done / layers));
            }
            // A step whose callers have left is still finished, so that a retry finds its work kept.
            if self.shared.stopping.load(Ordering::Relaxed) { Err(Error::Stopped) } else { Ok(()) }
        })
    }

    fn fail(&mut self, parts: &[Part], error: &Error) {
        for part in parts {
            let Sequence { task, timeline, .. } = &mut self.running[part.sequence];
            task.end = Some(End::Failed(error.clone()));
            // Entries may end inside the first page that the step wrote. A step that was only cut short spoils nothing.
            if let (Error::Backend(_), Some(&page)) = (error, timeline.pages(timeline.position + 1).last()) {
                self.store.cache.forget(page);
            }
        }
    }

    /// Draws tokens, moves each timeline to where its tokens are known to be right, and keeps the snapshots.
    /// Gives how much of each draft was right.
    fn settle(&mut self, parts: &mut [Part]) -> Vec<usize> {
        let prefilling: Vec<_> = parts.iter().map(|part| !self.running[part.sequence].task.is_answering()).collect();
        let accepted = self.draw(parts);
        let mut kept = false;
        for ((part, &accepted), prefilling) in parts.iter_mut().zip(&accepted).zip(prefilling) {
            let sequence = &mut self.running[part.sequence];
            sequence.advance(part, accepted);
            let snapshots = std::mem::take(&mut part.snapshots);
            self.stats.drafted += part.drafted as u64;
            self.stats.accepted += accepted as u64;
            if !prefilling {
                continue;
            }
            self.stats.prefilled_tokens += part.known() as u64;
            let read = sequence.timeline.position == sequence.task.summary.prompt_tokens;
            if read {
                sequence.task.end_prefill(self.store.pool.backend.expert_stats());
            } else {
                sequence.tell_progress(0);
            }
            let Sequence { task, timeline, .. } = sequence;
            if task.cache && !task.has_failed() {
                kept = true;
                for (mark, state) in snapshots {
                    self.store.keep(timeline, &task.tokens[..mark.at], Some(state), mark.kind);
                }
                if !self.store.is_recurrent() {
                    self.store.keep(timeline, &task.tokens[..timeline.position], None, Kind::Turn);
                }
            }
        }
        if kept {
            self.store.trim(self.running_bytes());
        }
        accepted
    }

    /// Draws from each part's rows in turn, for as long as its draft proves right. Gives how much of each did.
    fn draw(&mut self, parts: &[Part]) -> Vec<usize> {
        let mut accepted = vec![0; parts.len()];
        let first_rows = parts.iter().scan(0, |row, part| Some(std::mem::replace(row, *row + part.outputs)));
        let mut round: Vec<(usize, usize)> =
            first_rows.enumerate().filter(|&(part, _)| parts[part].outputs > 0).collect();
        loop {
            round.retain(|&(part, _)| self.running[parts[part].sequence].task.end.is_none());
            if round.is_empty() {
                return accepted;
            }
            let mut drawn = self.sample(round.iter().map(|&(part, row)| (parts[part].sequence, row))).into_iter();
            round.retain_mut(|(index, row)| {
                let (part, done) = (&parts[*index], &mut accepted[*index]);
                let sequence = &mut self.running[part.sequence];
                let Some(drawn) = drawn.next().and_then(|drawn| sequence.task.check(drawn)) else { return false };
                // Lookup's guess is judged for as long as it has been right, whatever was drafted.
                if let Some(&guessed) = part.guess.tokens.strip_prefix(&part.draft()[..*done]).and_then(<[_]>::first) {
                    sequence.task.lookup.record(part.guess.matched + *done, guessed == drawn.token);
                }
                let right = part.draft().get(*done).map(|&drafted| drafted == drawn.token);
                right.filter(|_| part.from_head).inspect(|&right| self.costs.record_head_guess(*done, right));
                sequence.task.push(drawn);
                self.stats.generated_tokens += 1;
                let goes_on = right == Some(true) && sequence.task.end.is_none();
                if goes_on {
                    (*done, *row) = (*done + 1, *row + 1);
                    sequence.prepare_draw();
                }
                goes_on
            });
        }
    }

    /// One token for each (sequence, row). If that fails they are drawn apart, so that one request's fault is its own.
    fn sample(&mut self, rows: impl Iterator<Item = (usize, usize)>) -> Vec<redlite_backend::Result<Drawn>> {
        let draws: Vec<_> = rows.map(|(sequence, row)| self.running[sequence].task.sampler.draw(row)).collect();
        let backend = &mut self.store.pool.backend;
        match backend.sample(&draws) {
            Ok(drawn) => drawn.into_iter().map(Ok).collect(),
            Err(_) => draws.chunks(1).map(|draw| backend.sample(draw).map(|mut drawn| drawn.remove(0))).collect(),
        }
    }
}

impl Sequence {
    fn prepare_draw(&mut self) {
        let prepared = self.task.sampler.prepare(&self.task.tokens);
        self.task.check(prepared);
    }

    fn tell_progress(&self, within_step: usize) {
        self.task.send(Event::Prefill {
            done: self.timeline.position + within_step,
            total: self.task.summary.prompt_tokens,
        });
    }

    fn snapshots(&self, part: &Part) -> Vec<Snapshot> {
        let kept = part
            .snapshots
            .iter()
            .map(|(mark, state)| Snapshot { after: mark.at - self.timeline.position, into: state.id });
        let before_draft = self.timeline.spare.iter().filter(|_| part.drafted > 0);
        kept.chain(before_draft.map(|spare| Snapshot { after: part.known(), into: spare.id })).collect()
    }

    /// Keys and values past the position are simply overwritten. Recurrent state that has taken in a wrong guess
    /// goes back to before the draft, and the right guesses are run again with the next step.
    fn advance(&mut self, part: &Part, accepted: usize) {
        let timeline = &mut self.timeline;
        timeline.position += part.known();
        match &mut timeline.spare {
            Some(before_draft) if accepted < part.drafted => std::mem::swap(&mut timeline.state, before_draft),
            _ => timeline.position += accepted,
        }
        self.task.summary.drafted += part.drafted;
        self.task.summary.accepted += accepted;
    }
}
