//! The two ends of a step: embeddings in, logits out. Also what is added to the residual stream on the way.

use redlite_backend::{Result, Step};

use super::{Ops, add_to_rows};
use crate::matmul::{Output, Product, decode_row, multiply};
use crate::rows;
use crate::scratch::Scratch;
use crate::sheet::Sheet;
use crate::simd::with_simd;
use crate::workspace::Workspace;

impl Ops<'_> {
    /// Sets the residual stream to the step's inputs.
    /// A token needs one row of the embedding, so it is read from the file and the memory goes to experts.
    pub fn embed(&mut self, step: &Step) -> Result<()> {
        let (model, matrix, isa) = (self.model, &self.model.embedding, self.machine.isa);
        let (residual, width) = (self.scratch.residual(), model.shape.residual_width());
        step.write_given(|row, values| {
            residual[row * width..][..values.len()].copy_from_slice(values);
            Ok(())
        })?;
        let (mut all, mut tokens) = (residual.chunks_mut(width).enumerate(), Vec::new());
        for (row, &id) in step.words().into_iter().flat_map(|(rows, ids)| rows.zip(ids)) {
            tokens.push((id, all.find(|found| found.0 == row).expect("the scratch is made for the step").1));
        }
        let scale = model.shape.scales.embedding * matrix.read_scale(&model.file)?;
        let results = self.machine.pool.map(tokens, |(token, streams)| {
            let (hidden, others) = streams.split_at_mut(matrix.cols);
            let mut stored = vec![0; matrix.row_bytes()];
            model.file.read(matrix.extents[0].slice(token as usize * stored.len(), stored.len()), &mut stored)?;
            with_simd!(isa, S => {
                decode_row::<S>(matrix.kind, &stored, hidden);
                rows::scale::<S>(hidden, scale);
            });
            others.chunks_mut(matrix.cols).for_each(|stream| stream.copy_from_slice(hidden));
            Ok(())
        });
        results.into_iter().collect()
    }

    /// Replaces the embeddings by their join with the hidden states before them, stream by stream.
    pub fn join(&mut self, previous: &[f32]) {
        let (mtp, shape, isa) =
            (self.weights.mtp.as_ref().expect("it has an MTP head"), self.model.shape, self.machine.isa);
        let (width, room) = (shape.hidden, self.chunk_room());
        let (hidden, Workspace { inner, counting, .. }) = self.scratch.residual_and_work();
        for (hidden, previous) in hidden[..previous.len()].chunks_mut(room * width).zip(previous.chunks(room * width)) {
            let count = hidden.len() / width;
            inner.fill(self.machine, (count, 2 * width), [mtp.join.kind], |row, pair| {
                pair[..width].copy_from_slice(&hidden[row * width..][..width]);
                pair[width..].copy_from_slice(&previous[row * width..][..width]);
                with_simd!(isa, S => rows::rms_norm::<S>(&mut pair[..width], &mtp.embedding_norm, shape.epsilon));
            });
            let (weights, out) = (self.weights.arena.get(mtp.join), Sheet::new(hidden, count, width));
            let product = Product { weights, input: inner, tokens: &counting[..count], out };
            multiply(self.machine, [product], Output::Scaled(1.0));
        }
    }

    /// Adds a direction to every residual stream of every token.
    pub fn steer(&mut self, scale: f32, direction: &[f32]) {
        let len = self.batch.tokens() * self.model.shape.residual_width();
        add_to_rows(self.machine, &mut self.scratch.residual()[..len], scale, direction);
    }

    /// Computes the logits that the spans asked for.
    pub fn head(&mut self) {
        let layout = &self.batch.layout;
        let rows = &layout.outputs;
        if rows.is_empty() {
            return;
        }
        let (weights, head) = (self.weights, self.weights.head);
        let (norm, hyper) = match &weights.mtp {
            Some(mtp) if layout.is_mtp => (&mtp.output_norm, &mtp.output_hyper),
            _ => (&weights.output_norm, &weights.output_hyper),
        };
        if let Some(hyper) = hyper {
            self.read_streams(rows.len(), |i| rows[i] as usize, norm, hyper);
        }
        self.norm(rows.len(), |i| if hyper.is_some() { i } else { rows[i] as usize }, norm, [head.kind]);
        let Scratch { logits, work: Workspace { normed, counting, .. }, .. } = &mut *self.scratch;
        let out = Sheet::new(logits, rows.len(), head.rows);
        let product = Product { weights: weights.arena.get(head), input: normed, tokens: &counting[..rows.len()], out };
        multiply(self.machine, [product], Output::Scaled(self.model.shape.scales.logits));
    }
}
