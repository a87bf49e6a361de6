//! The dispatches of DeltaNet.

use std::ops::Range;

use redlite_backend::{SpanLayout, StateId};
use redlite_model::DeltaNetShape;

use super::Recorder;
use crate::kernel::{Kernel, Prologue, Recurrence};
use crate::program::Args;
use crate::scratch::{SHORT_STEP, Scratch};

impl Recorder<'_> {
    pub fn delta_net(&mut self, block: usize, net: &DeltaNetShape) {
        self.project_in(&self.weights.blocks[block].inputs, self.scratch.projected, Scratch::delta_net_stride(net));
        let (mut spans, most_states) = (&self.step.spans[..], self.conversations.most_states_together());
        while let Some(first) = spans.first() {
            let mut states = 0;
            let fits = |span: &&SpanLayout| {
                states += 1 + span.snapshots.len();
                states <= most_states && span.rows.end - first.rows.start <= SHORT_STEP
            };
            let together = spans.iter().take_while(fits).count();
            match together {
                0 => self.recur_in_pieces(block, net, first),
                _ => self.recur_together(block, net, &spans[..together]),
            }
            spans = &spans[together.max(1)..];
        }
        self.project_out(block, self.scratch.mixed, Prologue::Heads(net.dim));
    }

    /// One dispatch for a few short spans, which also takes their snapshots.
    fn recur_together(&mut self, block: usize, net: &DeltaNetShape, spans: &[SpanLayout]) {
        let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
        let (mut states, mut snapshots) = (Vec::from_iter(spans.iter().map(|span| span.state)), 0);
        for span in spans {
            for snapshot in &span.snapshots {
                snapshots |= states.len() << (4 * (span.rows.start - rows.start + snapshot.after - 1));
                states.push(snapshot.into);
            }
        }
        let lengths = spans.iter().rev().fold(0, |lengths, span| lengths << 4 | span.rows.len());
        self.recur(block, net, rows, (&states, spans.len()), [lengths, snapshots]);
    }

    /// For a span, from each of its snapshots to the next.
    fn recur_in_pieces(&mut self, block: usize, net: &DeltaNetShape, span: &SpanLayout) {
        let mut first = span.rows.start;
        let stops = span.snapshots.iter().map(|snapshot| (span.rows.start + snapshot.after, Some(snapshot.into)));
        for (stop, snapshot) in stops.chain([(span.rows.end, None)]) {
            if first < stop {
                self.recur(block, net, first..stop, (&[span.state], 1), [stop - first, 0]);
            }
            if let Some(into) = snapshot {
                self.snapshot(block, span.state, into);
            }
            first = stop;
        }
    }

    /// For so many runs, whose states come first. `more` is as the kernel `recur` describes it.
    fn recur(
        &mut self,
        block: usize,
        net: &DeltaNetShape,
        rows: Range<usize>,
        (states, runs): (&[StateId], usize),
        more: [usize; 2],
    ) {
        let ((image, id), tokens, (group, bound)) = (self.locate(block), rows.len(), self.conversations.bind(states));
        let mut args = Args { at: self.args(&self.weights.blocks[block].lists).at, ..self.state_args(block, rows) };
        args.at[4..6].copy_from_slice(&more.map(|word| word as u32));
        let recurrence = Recurrence { states: bound, is_brief: tokens <= SHORT_STEP };
        if !recurrence.is_brief {
            let grid = [net.channels().div_ceil(256), tokens, 1];
            self.push(Kernel::DeltaNet("convolve", id, recurrence), image, args, grid).memory = Some(group.clone());
        }
        let work = (2 * tokens * self.conversations.layout().numbers(block).len()) as u64;
        let recur =
            self.push(Kernel::DeltaNet("recur", id, recurrence), image, args, [net.value_width() / 32, runs, 1]);
        (recur.memory, recur.work) = (Some(group), work);
    }
}
