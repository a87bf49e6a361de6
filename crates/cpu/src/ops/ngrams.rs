//! The table of n-grams.

use std::ops::Range;

use redlite_model::Shape;

use super::Ops;
use crate::batch::{Chunk, Piece};
use crate::matmul::decode_row;
use crate::rows;
use crate::scratch::Scratch;
use crate::simd::{F, Simd, with_simd};
use crate::slab::Slab;
use crate::weights::{Block, NGrams};

impl Ops<'_> {
    /// `stored` has the step's rows of the table. The block has these `numbers` of each state.
    pub fn ngrams(
        &mut self,
        (block, ngrams): (&Block, &NGrams),
        stored: &[u8],
        numbers: Range<usize>,
        states: &mut Slab,
    ) {
        let (shape, isa, [key, value]) = (self.model.shape, self.machine.isa, ngrams.inputs);
        let (width, token_bytes) = (shape.residual_width(), ngrams.kind.bytes_for(key.cols));
        for chunk in self.batch.chunks(self.chunk_room(), |_| 1) {
            let (first, count) = (chunk.rows.start, chunk.rows.len());
            self.scratch.work.normed.fill(self.machine, (count, key.cols), [key.kind, value.kind], |i, joined| {
                with_simd!(isa, S => {
                    decode_row::<S>(ngrams.kind, &stored[(first + i) * token_bytes..][..token_bytes], joined);
                    rows::scale::<S>(joined, ngrams.scale);
                });
            });
            let stride = self.project(count, &ngrams.inputs);
            let Scratch { streams, work, .. } = &mut *self.scratch;
            let streams = &mut streams.as_mut().expect("a table comes with several streams").all[first * width..]
                [..count * width];
            let tokens =
                streams.chunks_mut(width).zip(work.projected.chunks_mut(stride)).zip(work.results.chunks_mut(width));
            self.machine.pool.for_each(tokens, |((streams, projected), inputs)| {
                with_simd!(isa, S => add_values::<S>(shape, (&block.norm, ngrams), projected, streams, inputs));
            });

            let past = Past { inputs: &work.results, width, history: numbers.len() / width };
            let tokens = chunk.pieces.iter().flat_map(|piece| (0..piece.tokens.len()).map(move |token| (piece, token)));
            self.machine.pool.for_each(tokens.zip(streams.chunks_mut(width)), |((piece, token), streams)| {
                let kept = &states.get(piece.span.state.0)[numbers.clone()];
                let taps =
                    (0..ngrams.conv.len() / width).map(|tap| past.row(piece, kept, *token + tap * ngrams.dilation));
                let taps: Vec<_> = taps.zip(ngrams.conv.chunks(width)).collect();
                with_simd!(isa, S => add_convolution::<S>(&taps, streams));
            });
            past.keep(&chunk, &numbers, states);
        }
    }
}

/// The convolution's inputs: those that a state has kept, followed by a piece's.
struct Past<'a> {
    /// `[row of the chunk][width]`.
    inputs: &'a [f32],
    width: usize,
    /// Tokens that a state keeps.
    history: usize,
}

impl<'a> Past<'a> {
    /// Counted from the oldest that is `kept`.
    fn row(&self, piece: &Piece, kept: &'a [f32], index: usize) -> &'a [f32] {
        match index.checked_sub(self.history) {
            Some(token) => &self.inputs[(piece.row + token) * self.width..][..self.width],
            None => &kept[index * self.width..][..self.width],
        }
    }

    /// Writes the snapshots that are due, and moves the states on.
    fn keep(&self, chunk: &Chunk, numbers: &Range<usize>, states: &mut Slab) {
        for piece in &chunk.pieces {
            for (after, into) in piece.snapshots().chain([(piece.tokens.len(), piece.span.state)]) {
                states.copy_part(piece.span.state.0, into.0, numbers.clone());
                let (kept, new) = (&mut states.get_mut(into.0)[numbers.clone()], after.min(self.history) * self.width);
                kept.copy_within(new.., 0);
                let end = (piece.row + after) * self.width;
                kept[numbers.len() - new..].copy_from_slice(&self.inputs[end - new..end]);
            }
        }
    }
}

/// Adds a token's gated value to each of its streams, and writes the convolution's `inputs`.
#[inline(always)]
fn add_values<S: Simd>(
    Shape { hidden, epsilon, .. }: Shape,
    (query_norm, ngrams): (&[f32], &NGrams),
    projected: &mut [f32],
    streams: &mut [f32],
    inputs: &mut [f32],
) {
    let (keys, value) = projected.split_at_mut(streams.len());
    rows::rms_norm_each::<S>(keys, hidden, &ngrams.key_norm, epsilon);
    // The queries need a place only until the inputs are made.
    inputs.copy_from_slice(streams);
    rows::rms_norm_each::<S>(inputs, hidden, query_norm, epsilon);
    for ((stream, key), row) in streams.chunks_mut(hidden).zip(keys.chunks(hidden)).zip(inputs.chunks_mut(hidden)) {
        let d = rows::dot::<S>(key, row) / (hidden as f32).sqrt();
        let root = if d == 0.0 { 0.0 } else { d.signum() * d.abs().max(redlite_model::NGrams::LEAST_MATCH).sqrt() };
        row.copy_from_slice(value);
        rows::scale::<S>(row, rows::sigmoid(root));
        rows::add_scaled::<S>(stream, 1.0, row);
    }
    rows::rms_norm_each::<S>(inputs, hidden, &ngrams.conv_norm, epsilon);
}

/// Each tap has its input and its weights.
#[inline(always)]
fn add_convolution<S: Simd>(taps: &[(&[f32], &[f32])], streams: &mut [f32]) {
    for (i, streams) in streams.chunks_exact_mut(S::LANES).enumerate() {
        let mut sum = F::<S>::splat(0.0);
        for (input, weights) in taps {
            sum = F::load(&input[i * S::LANES..]).mul_add(F::load(&weights[i * S::LANES..]), sum);
        }
        (F::load(streams) + sum.silu()).store(streams);
    }
}
