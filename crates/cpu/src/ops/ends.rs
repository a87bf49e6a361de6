//! The two ends of a step: embeddings in, logits out. Also what is added to the residual stream on the way.

use redlite_backend::Result;

use super::{Ops, rows};
use crate::matmul::{Output, Product, decode_row, multiply};
use crate::scratch::Scratch;
use crate::sheet::Sheet;
use crate::simd::with_simd;

impl Ops<'_> {
    /// Sets the residual stream to the embeddings of the step's tokens, and works out their rotations.
    /// A token needs one row of the embedding, so it is read from the file and the memory goes to experts.
    pub fn embed(&mut self, tokens: impl Iterator<Item = u32>) -> Result<()> {
        let (model, isa) = (self.model, self.machine.isa);
        let (matrix, rope) = (&model.embedding, model.shape.attention.rope);
        let frequency = |pair| f64::from(rope.base).powf(-2.0 * pair as f64 / rope.dims as f64);
        let frequencies: Vec<_> = (0..rope.dims / 2).map(frequency).collect();
        let positions = self.step.spans.iter().flat_map(|span| span.position..span.position + span.rows.len());
        let rows = self.scratch.hidden.chunks_mut(matrix.cols).zip(self.scratch.turns.chunks_mut(rope.dims));
        let results = self.machine.pool.map(tokens.zip(positions).zip(rows), |((token, position), (hidden, turns))| {
            let mut stored = vec![0; matrix.row_bytes()];
            model.file.read(matrix.extents[0].slice(token as usize * stored.len(), stored.len()), &mut stored)?;
            with_simd!(isa, S => {
                decode_row::<S>(matrix.kind, &stored, hidden);
                rows::scale::<S>(hidden, model.shape.scales.embedding);
            });
            for (turn, frequency) in turns.as_chunks_mut().0.iter_mut().zip(&frequencies) {
                let (sine, cosine) = (position as f64 * frequency).sin_cos();
                *turn = [cosine as f32, sine as f32];
            }
            Ok(())
        });
        results.into_iter().collect()
    }

    /// Replaces the embeddings by their join with the hidden states before them.
    pub fn join(&mut self, previous: &[f32]) {
        let (mtp, shape, isa) =
            (self.weights.mtp.as_ref().expect("it has an MTP head"), self.model.shape, self.machine.isa);
        let (width, tokens, room) = (shape.hidden, self.step.tokens(), self.chunk_room());
        let Scratch { hidden, inner, counting, .. } = &mut *self.scratch;
        for (hidden, previous) in hidden[..tokens * width].chunks_mut(room * width).zip(previous.chunks(room * width)) {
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

    /// Adds a direction to every token of the residual stream.
    pub fn steer(&mut self, direction: &[f32]) {
        let hidden = self.scratch.hidden.chunks_mut(direction.len()).take(self.step.tokens());
        let isa = self.machine.isa;
        self.machine.pool.for_each(hidden, |row| with_simd!(isa, S => rows::add_scaled::<S>(row, 1.0, direction)));
    }

    /// Computes the logits that the spans asked for.
    pub fn head(&mut self) {
        let rows: Vec<_> =
            self.step.spans.iter().flat_map(|span| span.rows.end - span.outputs..span.rows.end).collect();
        if rows.is_empty() {
            return;
        }
        let (weights, head) = (self.weights, self.weights.head);
        let norm =
            weights.mtp.as_ref().filter(|_| self.step.joined).map_or(&weights.output_norm, |mtp| &mtp.output_norm);
        self.norm(rows.len(), |i| rows[i], norm, [head.kind]);
        let Scratch { normed, logits, counting, .. } = &mut *self.scratch;
        let out = Sheet::new(logits, rows.len(), head.rows);
        let product = Product { weights: weights.arena.get(head), input: normed, tokens: &counting[..rows.len()], out };
        multiply(self.machine, [product], Output::Scaled(self.model.shape.scales.logits));
    }
}
