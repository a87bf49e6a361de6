//! Taking a step through the layers, or through some of them while others wait.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use redlite_backend::{Input, Preceding, Span, Step};

use super::Scheduler;
use super::sequence::{Part, Unfinished};
use super::turns::{PAUSE, Turn};
use crate::{Error, Result};

/// How often a long step tells of its progress.
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// Where a step stands between two layers.
pub struct Midway {
    /// Those that are done.
    pub layers: usize,
    /// The residual stream.
    pub hidden: Vec<f32>,
}

/// Where a step starts. One that was not set aside has no layers and no residual streams.
pub struct Start {
    /// Those that are done.
    pub layers: usize,
    /// Each part's residual stream.
    hidden: Vec<Vec<f32>>,
}

impl Scheduler {
    /// Gives parts their snapshots back if their step was set aside.
    pub(super) fn take_up(&mut self, parts: &mut [Part]) -> Start {
        let (mut layers, mut hidden) = (0, Vec::new());
        for part in parts {
            if let Some(step) = self.running[part.sequence].unfinished.take() {
                (layers, part.snapshots) = (step.layers, step.snapshots);
                hidden.push(step.hidden);
            }
        }
        Start { layers, hidden }
    }

    /// Leaves each sequence its share of a step that is to go on later.
    pub(super) fn set_aside(&mut self, parts: Vec<Part>, Midway { layers, mut hidden }: Midway) {
        let width = self.store.pool.backend.plan().shape.residual_width();
        for Part { sequence, input, snapshots, .. } in parts.into_iter().rev() {
            let own = match hidden.len() - input.len() * width {
                0 => std::mem::take(&mut hidden),
                first => hidden.split_off(first),
            };
            hidden.shrink_to_fit();
            self.running[sequence].unfinished =
                Some(Unfinished { tokens: input.len(), layers, hidden: own, snapshots });
        }
    }

    /// Submits the rest of a step. If it has to make way first, this gives where it stands.
    pub(super) fn submit(
        &mut self,
        turn: &Turn,
        parts: &[Part],
        Start { layers: first, hidden }: Start,
    ) -> Result<Option<Midway>> {
        let (began, layers) = (Instant::now(), self.trunk.layers.len());
        self.begin(parts, hidden)?;
        let mut told = began;
        for layer in first..layers {
            self.store.pool.backend.run(self.trunk.layers[layer].clone())?;
            if self.shared.stopping.load(Ordering::Relaxed) {
                return Err(Error::Stopped);
            }
            if told.elapsed() > PROGRESS_EVERY {
                told = Instant::now();
                parts
                    .iter()
                    .for_each(|part| self.running[part.sequence].tell_progress(part.known() * (layer + 1) / layers));
            }
            if turn.can_yield && layer + 1 < layers && self.must_make_way(turn, began.elapsed()) {
                let start = Instant::now();
                let hidden = self.store.pool.backend.read_hidden()?;
                self.turns.switch[0] = start.elapsed();
                return Ok(Some(Midway { layers: layer + 1, hidden }));
            }
        }
        if parts.iter().any(|part| part.outputs > 0) {
            self.store.pool.backend.head()?;
        }
        self.store.pool.backend.submit()?;
        Ok(None)
    }

    fn begin(&mut self, parts: &[Part], hidden: Vec<Vec<f32>>) -> Result<()> {
        let snapshots: Vec<_> = parts.iter().map(|part| self.running[part.sequence].snapshots(part)).collect();
        let sequences = parts.iter().map(|part| &self.running[part.sequence]);
        let pictures: Vec<_> = sequences.map(|sequence| sequence.seen.placed(&sequence.task)).collect();
        let spans = parts.iter().zip(&snapshots).enumerate().map(|(index, (part, snapshots))| {
            let timeline = &self.running[part.sequence].timeline;
            let input = hidden.get(index).map_or(Input::Ids(&part.input), |hidden| Input::Embeddings(hidden));
            let (position, state, pages) = (timeline.position, timeline.state.id, timeline.all_pages());
            let before = Preceding::of(&self.running[part.sequence].task.tokens[..position]);
            Span { input, position, before, pictures: &pictures[index], state, pages, snapshots, outputs: part.outputs }
        });
        let (backend, start) = (self.store.pool.backend.as_mut(), Instant::now());
        let is_seeded = parts.iter().any(|part| self.running[part.sequence].task.is_seeded);
        let step = Step::new(backend.plan(), &spans.collect::<Vec<_>>())?;
        backend.begin(&step.keeping_hidden(self.head.is_some()).allowing_split(!is_seeded))?;
        if !hidden.is_empty() {
            self.turns.switch[1] = start.elapsed();
        }
        Ok(())
    }

    /// Whether something needs the backend between steps, and should not wait for this one to end.
    fn must_make_way(&mut self, turn: &Turn, time: Duration) -> bool {
        if time < PAUSE {
            return false;
        }
        let mut tasks = self.running.iter().map(|sequence| &sequence.task).chain(&self.waiting);
        tasks.any(|task| task.is_abandoned())
            || self.store.is_pressed()
            || self.is_called()
            || self.turns.is_over(turn, &self.running, time)
    }
}
