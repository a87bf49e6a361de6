//! Gives the device all that it must know of a step.

use std::ops::Range;

use redlite_backend::{Input, Result, Step};

use super::Wgpu;
use crate::gpu::Payload;
use crate::record::Recorder;
use crate::run::Runner;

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
        for ((rope, at), frequencies) in scratch.turns.iter().zip(&self.frequencies) {
            let magnitude = f64::from(rope.magnitude());
            let angles = step.positions().flat_map(|position| frequencies.iter().map(move |f| position as f64 * f));
            let turns = angles.map(f64::sin_cos).flat_map(|(sin, cos)| [cos, sin].map(|x| (x * magnitude) as f32));
            gpu.write_words(floats, *at, &turns.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Sets the residual stream.
    pub(super) fn load_inputs(&mut self, step: &Step) -> Result<()> {
        let (model, Runner { gpu, floats, .. }) = (&self.model, &mut self.runner);
        let (stored, len) = (model.embedding.extents[0], model.embedding.row_bytes());
        // Neighbouring spans of ids share a dispatch. Each run has its first byte among the stored rows.
        let (mut payloads, mut runs) = (Vec::new(), Vec::<(usize, Range<usize>)>::new());
        for (rows, input) in step.inputs() {
            match input {
                Input::Embeddings(values) => {
                    gpu.write_words(floats, self.scratch.residual + rows.start * model.shape.hidden, values)?;
                }
                Input::Ids(ids) => {
                    match runs.last_mut() {
                        Some((_, run)) if run.end == rows.start => run.end = rows.end,
                        _ => runs.push((payloads.len() * len, rows)),
                    }
                    for &id in ids {
                        let row = Payload::File(&model.file, stored.slice(id as usize * len, len));
                        payloads.push(((payloads.len() * len) as u64, row));
                    }
                }
            }
        }
        gpu.write(&self.embedded.0, &payloads)?;
        let group = self.embedded.1.clone();
        let groups = std::slice::from_ref(&group);
        runs.into_iter().for_each(|(at, rows)| Recorder { groups, ..self.recorder() }.embed(at, rows));

        if let Some(previous) = step.previous() {
            self.runner.gpu.write_words(&self.runner.floats, self.scratch.previous, previous)?;
            self.recorder().join();
        }
        Ok(())
    }
}
