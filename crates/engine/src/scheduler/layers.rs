//! Taking a step through the layers, or through some of them while others wait.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use redlite_backend::Span;

use super::Scheduler;
use super::sequence::{Part, Unfinished};
use super::turns::{PAUSE, Turn};
use crate::{Error, Result};

/// How often a long step tells of its progress.
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// Where a step stands between two layers.
#[derive(Default)]
pub struct Midway {
    /// Those that are done.
    pub layers: usize,
    /// The residual stream.
    pub hidden: Vec<f32>,
}

impl Scheduler {
    /// Gives parts what they had when their step was set aside. A fresh step has nothing.
    pub(super) fn take_up(&mut self, parts: &mut [Part]) -> Midway {
        let mut midway = Midway::default();
        for part in parts {
            if let Some(Unfinished { layers, mut hidden, snapshots, .. }) =
                self.running[part.sequence].unfinished.take()
            {
                if !midway.hidden.is_empty() {
                    midway.hidden.append(&mut hidden);
                    hidden = midway.hidden;
                }
                (midway, part.snapshots) = (Midway { layers, hidden }, snapshots);
            }
        }
        midway
    }

    /// Leaves each sequence its share of a step that is to go on later.
    pub(super) fn set_aside(&mut self, parts: Vec<Part>, Midway { layers, mut hidden }: Midway) {
        let width = hidden.len() / parts.iter().map(|part| part.input.len()).sum::<usize>();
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

    /// Enqueues the rest of a step. If it has to make way first, this gives where it stands.
    pub(super) fn enqueue(&mut self, turn: &Turn, parts: &[Part], from: Midway) -> Result<Option<Midway>> {
        let (began, layers) = (Instant::now(), self.layout.layers());
        let first = from.layers;
        self.begin(parts, from)?;
        let mut told = began;
        for layer in first..layers {
            self.layout.run_layer(self.store.pool.backend.as_mut(), layer)?;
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
        Ok(None)
    }

    fn begin(&mut self, parts: &[Part], from: Midway) -> Result<()> {
        let snapshots: Vec<_> = parts.iter().map(|part| self.running[part.sequence].snapshots(part)).collect();
        let spans = parts.iter().zip(&snapshots).map(|(part, snapshots)| {
            let timeline = &self.running[part.sequence].timeline;
            let (position, pages) = (timeline.position, timeline.pages(timeline.position + part.input.len()));
            Span { tokens: &part.input, position, state: timeline.state.id, pages, snapshots, outputs: part.outputs }
        });
        let (backend, start) = (self.store.pool.backend.as_mut(), Instant::now());
        backend.begin(&spans.collect::<Vec<_>>())?;
        if from.layers > 0 {
            backend.write_hidden(&from.hidden)?;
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
            || self.take_requests()
            || self.turns.is_over(turn, &self.running, time)
    }
}
