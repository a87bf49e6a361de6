//! Running one step, and drawing its tokens.

use std::time::Instant;

use redlite_backend::PAGE_TOKENS;

use super::Scheduler;
use super::sequence::{Part, Sequence};
use super::task::End;
use super::turns::Turn;
use crate::state::Kind;
use crate::{Drawn, Error};

impl Scheduler {
    pub(super) fn step(&mut self, turn: &Turn) {
        let began = Instant::now();
        let mut parts: Vec<_> =
            turn.shares.iter().map(|&(index, count)| self.running[index].part(index, count)).collect();
        let from = self.take_up(&mut parts);
        if from.layers == 0 {
            self.compose(&mut parts);
        }
        if parts.is_empty() {
            return;
        }
        let (start, first_layer) = (Instant::now(), from.layers);
        let outcome = self.submit(turn, &parts, from);
        // Masks and penalties are worked out while a device computes.
        if let Ok(None) = outcome {
            parts.iter().filter(|part| part.outputs > 0).for_each(|part| self.running[part.sequence].prepare_draw());
        }
        let outcome = match outcome {
            Err(Error::Backend(_)) => outcome,
            _ => self.store.pool.backend.wait().map_err(Error::from).and(outcome),
        };
        if let Err(error) = self.store.check_file() {
            self.running.iter_mut().for_each(|sequence| sequence.task.end = Some(End::Failed(error.clone())));
            self.abandoned = Default::default();
            return;
        }
        match outcome {
            Ok(midway) => {
                let layers = midway.as_ref().map_or(self.trunk.layers.len(), |midway| midway.layers) - first_layer;
                self.turns.record(turn, &mut self.running, layers, start.elapsed());
                match midway {
                    Some(midway) => self.set_aside(parts, midway),
                    None => self.conclude(parts, start),
                }
            }
            Err(error) => self.fail(&parts, &error),
        }
        self.stats.busy_time += began.elapsed();
    }

    /// Takes the results of a step that has been through every layer.
    fn conclude(&mut self, mut parts: Vec<Part>, start: Instant) {
        let lone_answer = matches!(&parts[..], [part] if self.running[part.sequence].is_decoding());
        let firsts: Vec<_> = parts.iter().map(|part| self.running[part.sequence].timeline.position).collect();
        let accepted = self.settle(&mut parts);
        if lone_answer {
            self.costs.record(parts[0].input.len(), start.elapsed());
        }
        self.follow(parts.iter().zip(firsts).zip(accepted).map(|((part, first), accepted)| (part, first, accepted)));
        for part in &parts {
            let Sequence { task, timeline, seen, .. } = &mut self.running[part.sequence];
            seen.pass(task, timeline.position);
        }
        self.stats.steps += 1;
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
                    self.store.keep(timeline, &task.identity()[..mark.at], Some(state), mark.kind);
                }
                if !self.store.is_recurrent() {
                    self.store.keep(timeline, &task.identity()[..timeline.position], None, Kind::Turn);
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
                let drawn = drawn.next();
                // What is not a number may lie in any page that it wrote, even beyond the end of a sound prefix.
                if let Some(Err(redlite_backend::Error::NotANumber)) = drawn {
                    let first_written = sequence.task.summary.cached_tokens / PAGE_TOKENS;
                    self.store.cache.forget(sequence.timeline.all_pages()[first_written]);
                }
                let Some(drawn) = drawn.and_then(|drawn| sequence.task.check(drawn)) else { return false };
                let drawn = sequence.task.force(drawn);
                // Lookup's proposal is judged for as long as it has been right, whatever was drafted.
                if let Some(&proposed) =
                    part.proposal.tokens.strip_prefix(&part.draft()[..*done]).and_then(<[_]>::first)
                {
                    sequence.task.lookup.record(part.proposal.matched + *done, proposed == drawn.token);
                }
                let right = part.draft().get(*done).map(|&drafted| drafted == drawn.token);
                right.filter(|_| part.from_head).inspect(|&right| self.costs.record_head_draft(*done, right));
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
