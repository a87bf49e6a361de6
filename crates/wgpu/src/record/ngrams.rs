//! The dispatches of a table of n-grams.

use redlite_model::NGrams;

use super::{Multiplication, Recorder, Rows, side_by_side};
use crate::kernel::Kernel;
use crate::program::Args;

impl Recorder<'_> {
    /// The host must have written the step's rows of the table before these run.
    pub fn ngrams(&mut self, block: usize, ngrams: &NGrams, scale: f32) {
        let (weights, scratch, (image, id)) = (&self.weights.blocks[block], self.scratch, self.locate(block));
        let (shape, at) = (self.model.shape, self.args(&weights.lists).at);
        let rows = Rows { kind: ngrams.table.kind, cols: ngrams.key.cols, scale, copies: 1, output: scratch.mixed };
        self.decode(rows, scratch.table_rows, 0..self.tokens);
        let stride = shape.residual_width() + shape.hidden;
        self.multiply(Multiplication::plain(side_by_side(&weights.inputs, scratch.mixed, scratch.projected, stride)));
        let grid = [shape.residual_streams, self.tokens, 1];
        self.push(Kernel::NGrams("recall", id), image, self.args(&weights.lists), grid);

        let across = shape.residual_width().div_ceil(64);
        for span in &self.step.spans {
            let own = self.conversations.state(span.state).as_memory.clone();
            let args = Args { at, ..self.state_args(block, span.rows.clone()) };
            self.push(Kernel::NGrams("smear", id), image, args, [across, span.rows.len(), 1]).memory =
                Some(own.clone());
            let copy = |at: &redlite_backend::Snapshot| (at.after, self.snapshot(block, span.state, at.into));
            let copies = Vec::from_iter(span.snapshots.iter().map(copy));
            for (count, memory) in copies.into_iter().chain([(span.rows.len(), own)]) {
                let args = Args { count: count as u32, ..args };
                self.push(Kernel::NGrams("remember", id), image, args, [across, 1, 1]).memory = Some(memory);
            }
        }
    }
}
