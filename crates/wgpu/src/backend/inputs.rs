//! Gives the device all that it must know of a step.

use std::ops::Range;

use redlite_backend::{Result, Step};

use super::Wgpu;
use crate::gpu::Payload;
use crate::run::Runner;
use crate::scratch::Turns;

impl Wgpu {
    /// Tells the kernels of each token: its position, its pages, and whether it gets logits.
    pub(super) fn describe(&mut self) -> Result<()> {
        let (step, scratch, Runner { gpu, floats, ints, .. }) = (&self.step, &self.scratch, &mut self.runner);
        let (mut words, mut lists) = (step.outputs.clone(), Vec::new());
        words.resize(scratch.tokens - scratch.outputs, 0);
        for span in &step.spans {
            let list = scratch.tokens + 3 * step.tokens() + lists.len();
            lists.extend(span.pages.iter().map(|&page| self.conversations.place(page)));
            for position in span.position..span.end() {
                let extent = 2 * (span.end() - position) + usize::from(position == span.position);
                words.extend([position, list, extent].map(|word| word as u32));
            }
        }
        gpu.write_words(ints, scratch.outputs, &[words, lists].concat())?;

        // A GPU's own sines are too coarse, and F32 angles too, far into a conversation.
        for (&(Turns { rope, group }, at), frequencies) in scratch.turns.iter().zip(&self.frequencies) {
            let mut turns = vec![0.0; step.tokens() * rope.dims];
            let tokens =
                step.spans.iter().flat_map(|span| (span.position + 1..=span.end()).map(move |end| (span, end)));
            for ((span, end), row) in tokens.zip(turns.chunks_mut(rope.dims.max(1))) {
                if end % group == 0 {
                    let own = rope.turns(frequencies, span.places.of(end - group));
                    row.as_chunks_mut().0.iter_mut().zip(own).for_each(|(into, turn)| *into = turn);
                }
            }
            gpu.write_words(floats, at, &turns)?;
        }
        Ok(())
    }

    /// Sets the residual stream.
    pub(super) fn load_inputs(&mut self, step: &Step) -> Result<()> {
        let (model, Runner { gpu, floats, .. }) = (&self.model, &mut self.runner);
        let (stored, len) = (model.embedding.extents[0], model.embedding.row_bytes());
        // Neighbouring spans of ids share a dispatch. Each run has its first byte among the stored rows.
        let (mut payloads, mut runs) = (Vec::new(), Vec::<(usize, Range<usize>)>::new());
        let (residual, width) = (self.scratch.residual, model.shape.residual_width());
        step.write_given(|row, values| gpu.write_words(floats, residual + row * width, values))?;
        for (rows, ids) in step.words() {
            match runs.last_mut() {
                Some((_, run)) if run.end == rows.start => run.end = rows.end,
                _ => runs.push((payloads.len() * len, rows)),
            }
            for &id in ids {
                let row = Payload::File(&model.file, stored.slice(id as usize * len, len));
                payloads.push(((payloads.len() * len) as u64, row));
            }
        }
        gpu.write(&self.gathered.0, &payloads)?;
        let scale = self.scales[0];
        runs.into_iter().for_each(|(at, rows)| self.recorder().embed(at, rows, scale));

        if let Some(previous) = step.previous() {
            self.runner.gpu.write_words(&self.runner.floats, self.scratch.previous, previous)?;
            self.recorder().join();
        }
        Ok(())
    }

    /// Waits for the step's rows of the table of n-grams, and sends them.
    pub(super) fn load_table_rows(&mut self) -> Result<()> {
        let rows = Payload::Bytes(self.table.as_mut().expect("the model has a table").wait()?);
        self.runner.gpu.write(&self.gathered.0, &[(self.scratch.table_rows as u64, rows)])
    }
}
