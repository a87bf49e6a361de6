//! Choosing what goes into a step.

use std::time::{Duration, Instant};

use super::{Scheduler, Sequence};
use crate::speculation::{Guess, MAX_DRAFT};
use crate::state::{Mark, State};

/// Each step sweeps the experts that its tokens use, so smaller pieces would slow a prompt more than they help others.
pub const LEAST_PIECE: usize = 128;
/// The pause in running answers that a piece of someone's prompt should cause, where that buys more than the least.
const PIECE_TIME: Duration = Duration::from_millis(100);
/// While a prompt has more than this left, answers get steps to themselves after each piece, for a quarter of its
/// time. A shorter prompt is better finished at once, so that its answer can share their steps.
const LONG_PROMPT: usize = 1024;
const PAUSE_SHARE: u32 = 4;

/// One sequence's share of a step.
pub struct Part {
    /// Index into the running sequences.
    pub sequence: usize,
    /// Its known tokens, then the drafted ones.
    pub input: Vec<u32>,
    pub drafted: usize,
    /// Whether those came from the MTP head.
    pub from_head: bool,
    /// What prompt lookup expects next, drafted or not.
    pub guess: Guess,
    pub outputs: usize,
    pub snapshots: Vec<(Mark, State)>,
}

impl Part {
    pub fn known(&self) -> usize {
        self.input.len() - self.drafted
    }

    pub fn draft(&self) -> &[u32] {
        &self.input[self.known()..]
    }
}

impl Sequence {
    /// Whether it has only its last token to run, and perhaps the right part of a draft again.
    pub(super) fn is_decoding(&self) -> bool {
        self.task.is_answering() && self.pending() <= MAX_DRAFT + 1
    }
}

impl Scheduler {
    /// The next step's parts, with the pages and the states that they will write.
    pub(super) fn compose(&mut self) -> Vec<Part> {
        let mut parts = self.share_tokens();
        self.draft(&mut parts);
        parts.retain(|part| {
            let Sequence { task, timeline, .. } = &mut self.running[part.sequence];
            let end = timeline.position + part.input.len();
            !task.has_failed() && task.check(self.store.grow(timeline, end)).is_some()
        });
        self.reserve_snapshots(&mut parts);
        parts
    }

    /// Answers go first, then prompts, the shortest first.
    fn share_tokens(&self) -> Vec<Part> {
        let (mut answers, mut prompts): (Vec<_>, Vec<_>) =
            self.running.iter().enumerate().partition(|(_, s)| s.is_decoding());
        prompts.sort_by_key(|(_, sequence)| sequence.pending());
        answers.retain(|(_, sequence)| prompts.is_empty() || !sequence.task.is_forced());
        if !answers.is_empty() && !prompts.is_empty() && Instant::now() < self.long_prompts_resume {
            prompts.retain(|(_, sequence)| sequence.pending() <= LONG_PROMPT);
        }
        let for_prompts = match prompts.first() {
            // With nobody to keep waiting, prompts of like length go together, in as few steps as can be.
            Some((_, shortest)) if answers.is_empty() => self.piece.max(2 * prompts.len() * shortest.pending()),
            _ => self.piece,
        };
        let for_answers: usize = answers.iter().map(|(_, sequence)| sequence.pending()).sum();
        let mut room = self.store.pool.capacity.step_tokens.min(for_answers + for_prompts);
        let part = |(index, sequence): (usize, &Sequence)| {
            let count = sequence.pending().min(room);
            room -= count;
            (count > 0).then(|| Part {
                sequence: index,
                input: sequence.task.tokens[sequence.timeline.position..][..count].to_vec(),
                drafted: 0,
                from_head: false,
                guess: Guess::default(),
                outputs: usize::from(count == sequence.pending() && sequence.task.remaining() > 0),
                snapshots: Vec::new(),
            })
        };
        answers.into_iter().chain(prompts).map_while(part).collect()
    }

    /// Finds states for the marks that this step passes, the worthiest first.
    fn reserve_snapshots(&mut self, parts: &mut [Part]) {
        let mut passed = Vec::new();
        for (index, part) in parts.iter().enumerate() {
            let Sequence { timeline, marks, .. } = &mut self.running[part.sequence];
            let end = timeline.position + part.known();
            passed.extend(marks.extract_if(.., |mark| mark.at <= end).map(|mark| (index, mark)));
        }
        passed.sort_by(|a, b| b.1.worth.total_cmp(&a.1.worth));
        for (pending, (index, mark)) in passed.into_iter().enumerate() {
            let Some(state) = self.store.snapshot_state(mark.worth, self.running_bytes(), pending) else { break };
            parts[index].snapshots.push((mark, state));
        }
        parts.iter_mut().for_each(|part| part.snapshots.sort_by_key(|(mark, _)| mark.at));
    }

    /// Learns from how long a step took.
    pub(super) fn time_step(&mut self, tokens: usize, lone_answer: bool, time: Duration) {
        if lone_answer {
            self.costs.record(tokens, time);
        } else if tokens >= LEAST_PIECE {
            self.long_prompts_resume = Instant::now() + time / PAUSE_SHARE;
            self.piece = LEAST_PIECE.max((tokens as f64 * PIECE_TIME.div_duration_f64(time)).min(1e6) as usize);
        }
    }
}
