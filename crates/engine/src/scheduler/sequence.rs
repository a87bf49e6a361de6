//! A request that has state and pages, and its share of a step.

use std::rc::Rc;

use redlite_backend::{MOST_STEP_TOKENS, Snapshot};

use super::seen::Seen;
use super::task::Task;
use crate::mtp::Backlog;
use crate::speculation::{MAX_DRAFT, Proposal};
use crate::state::{Key, Mark, State, StateStore, Timeline};
use crate::vision::Embeddings;
use crate::{Event, PromptPicture};

/// A task that has state and pages.
pub struct Sequence {
    pub task: Task,
    pub timeline: Timeline,
    /// The snapshots still to take, in rising order.
    pub marks: Vec<Mark>,
    /// Empty without an MTP head.
    pub backlog: Backlog,
    pub seen: Seen,
    /// While there is one, the timeline's state is that of no single position.
    pub unfinished: Option<Unfinished>,
    /// Whether its prompt takes turns with the others, and does not join their steps.
    pub is_long: bool,
    /// Tokens of other prompts that have been read ahead of its own.
    pub waited: usize,
}

/// One sequence's share of a step that was set aside between two layers.
pub struct Unfinished {
    pub tokens: usize,
    /// The layers that they have been through.
    pub layers: usize,
    /// Their residual stream.
    pub hidden: Vec<f32>,
    /// Those layers have written their part of these.
    pub snapshots: Vec<(Mark, State)>,
}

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
    pub proposal: Proposal,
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
    /// Tokens that are known but have not been run.
    pub fn pending(&self) -> usize {
        self.task.tokens.len() - self.timeline.position
    }

    /// Whether it has only its last token to run, and perhaps the right part of a draft again.
    pub fn is_decoding(&self) -> bool {
        self.task.is_answering() && self.pending() <= MAX_DRAFT + 1 && self.unfinished.is_none()
    }

    /// The picture that must be read before its next step, with its key. Each step sweeps the experts, so one is never cut
    /// short for a picture.
    pub fn awaited_picture(&self) -> Option<(&PromptPicture, Key)> {
        let (picture, key) = self.task.pictures.get(self.seen.count())?;
        let is_near = picture.start < self.timeline.position + MOST_STEP_TOKENS;
        (is_near && self.unfinished.is_none()).then_some((picture, *key))
    }

    pub fn awaits(&self, key: Key) -> bool {
        self.awaited_picture().is_some_and(|(_, awaited)| awaited == key)
    }

    /// Takes the embeddings of the picture that it awaits.
    pub fn see(&mut self, embeddings: Rc<Embeddings>) {
        self.seen.push(embeddings);
    }

    /// Bytes of state and pages that it holds once it has room for so many tokens.
    pub fn bytes(&self, store: &StateStore, tokens: usize) -> u64 {
        store.bytes_of(&self.timeline, tokens) + self.unfinished.as_ref().map_or(0, |step| step.snapshot_bytes(store))
    }

    /// Its next `count` tokens, as the running sequence with this index.
    pub fn part(&self, index: usize, count: usize) -> Part {
        Part {
            sequence: index,
            input: self.task.tokens[self.timeline.position..][..count].to_vec(),
            drafted: 0,
            from_head: false,
            proposal: Proposal::default(),
            outputs: usize::from(count == self.pending() && self.task.remaining() > 0),
            snapshots: Vec::new(),
        }
    }

    pub fn prepare_draw(&mut self) {
        let prepared = self.task.sampler.prepare(&self.task.tokens);
        self.task.check(prepared);
    }

    pub fn tell_progress(&self, within_step: usize) {
        if !self.task.is_answering() && !self.task.is_unread() {
            let (done, total) = (self.timeline.position + within_step, self.task.summary.prompt_tokens);
            self.task.send(Event::Prefill { done, total });
        }
    }

    pub fn snapshots(&self, part: &Part) -> Vec<Snapshot> {
        let kept = part
            .snapshots
            .iter()
            .map(|(mark, state)| Snapshot { after: mark.at - self.timeline.position, into: state.id });
        let before_draft = self.timeline.spare.iter().filter(|_| part.drafted > 0);
        kept.chain(before_draft.map(|spare| Snapshot { after: part.known(), into: spare.id })).collect()
    }

    /// Keys and values past the position are simply overwritten. Recurrent state that has taken in a wrong token
    /// goes back to before the draft, and the right tokens are run again with the next step.
    pub fn advance(&mut self, part: &Part, accepted: usize) {
        let timeline = &mut self.timeline;
        timeline.position += part.known();
        match &mut timeline.spare {
            Some(before_draft) if accepted < part.drafted => std::mem::swap(&mut timeline.state, before_draft),
            _ => timeline.position += accepted,
        }
        self.task.summary.drafted += part.drafted;
        self.task.summary.accepted += accepted;
    }

    /// Gives up a snapshot of a step that was set aside. False if there is none.
    pub fn drop_snapshot(&mut self) -> bool {
        self.unfinished.as_mut().is_some_and(|step| step.snapshots.pop().is_some())
    }
}

impl Unfinished {
    pub fn snapshot_bytes(&self, store: &StateStore) -> u64 {
        self.snapshots.len() as u64 * store.bytes_for(0)
    }
}
