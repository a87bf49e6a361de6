//! Giving a step's tokens the pages and states that they will write.

use super::Scheduler;
use super::sequence::{Part, Sequence};
use super::turns::{Limits, Turn};

impl Scheduler {
    /// Whose turn it is, if anyone can run.
    pub(super) fn next_turn(&mut self) -> Option<Turn> {
        let steps = self.running.iter().filter_map(|sequence| sequence.unfinished.as_ref());
        let aside = self.most_aside - steps.map(|step| step.tokens).sum::<usize>();
        let room = Limits { tokens: self.store.step_tokens(), resumed: self.store.pool.capacity.step_tokens, aside };
        let turn = self.turns.next(&mut self.running, room)?;
        if turn.can_yield {
            let fresh = turn.shares.iter().filter(|&&(index, _)| self.running[index].unfinished.is_none());
            let tokens: usize = fresh.map(|(_, count)| count).sum();
            while self.abandoned.tokens() + tokens > aside && self.abandoned.drop_oldest() {}
        }
        Some(turn)
    }

    /// Readies the parts of a fresh step, and leaves out those that fail.
    pub(super) fn compose(&mut self, parts: &mut Vec<Part>) {
        self.draft(parts);
        parts.retain(|part| {
            let Sequence { task, timeline, .. } = &mut self.running[part.sequence];
            let end = timeline.position + part.input.len();
            !task.has_failed() && task.check(self.store.grow(timeline, end)).is_some()
        });
        self.reserve_snapshots(parts);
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
}
