//! The attention mixer: a running softmax over pages, so that no row of scores is ever held whole.

mod floats;
mod kernel;
mod shorts;
mod softmax;

use redlite_backend::{KvType, PAGE_TOKENS};
use redlite_model::RopePairs;

pub(crate) use softmax::partial_len;

use super::pages::{PageLayout, with_element};
use super::{Ops, rows};
use crate::simd::{Simd, with_simd};
use crate::slab::Slab;
use crate::step::Chunk;
use crate::weights::{Attention, Mixer};
use kernel::{Kernel, parts};

impl Ops<'_> {
    pub fn attention(&mut self, number: usize, kv: KvType, pages: &mut Slab) {
        let (layer, shape, isa) = (&self.weights.layers[number], self.model.shape.attention, self.machine.isa);
        let Mixer::Attention(weights) = &layer.mixer else { panic!("layer {number} has no attention") };
        for chunk in self.step.chunks(self.chunk_room(), |span| parts(span, span.rows.len())) {
            let (inputs, queries) = match self.step.wants(&chunk) {
                true => (&weights.inputs[..], shape.query_width()),
                false => (&weights.inputs[1..3], 0),
            };
            let stride = self.enter_mixer(&chunk.rows, &layer.mixer_norm, inputs);
            self.rotate(&chunk, weights, stride, queries);
            let projected = &self.scratch.projected;
            for piece in &chunk.pieces {
                for (row, position) in (piece.row..).zip(piece.position()..).take(piece.tokens.len()) {
                    let page = pages.get_mut(piece.span.pages[position / PAGE_TOKENS].0);
                    let keys = &projected[row * stride + queries..];
                    let (token, row) = (position % PAGE_TOKENS, [keys, &keys[shape.kv_width()..]]);
                    PageLayout(shape).store((isa, kv), page, (layer.mixer_index, token), row);
                }
            }

            if queries == 0 {
                continue;
            }

            let kernel = Kernel { shape, index: layer.mixer_index, pages, projected, stride };
            let tasks = kernel.tasks(&chunk, self.machine.pool.threads(), &mut self.scratch.results);
            self.machine.pool.for_each(tasks, |task| with_element!(isa, kv, S, E => kernel.attend::<S, E>(task)));

            let (mut tokens, mut partials) = (Vec::new(), &self.scratch.results[..]);
            for piece in &chunk.pieces {
                let (count, parts) = (piece.tokens.len(), parts(piece.span, piece.tokens.end));
                let own =
                    partials.split_off(..parts * count * shape.heads * partial_len(&shape)).expect("it was written");
                tokens.extend((0..count).map(|token| (own, token, count)));
            }
            let (gated, output) = (weights.inputs.len() > 3, weights.output);
            self.scratch.inner.fill(self.machine, (tokens.len(), output.cols), [output.kind], |row, out| {
                let gate = &projected[row * stride + shape.query_width() + 2 * shape.kv_width()..];
                with_simd!(isa, S => kernel.finish::<S>(tokens[row], gated.then_some(gate), out));
            });
            self.leave_mixer(&chunk.rows, output);
        }
    }

    /// Norms and rotates the queries and keys in place, and scales the queries, of which a token has `queries` floats.
    fn rotate(&mut self, chunk: &Chunk, weights: &Attention, stride: usize, queries: usize) {
        let (shape, epsilon, isa) = (self.model.shape.attention, self.model.shape.epsilon, self.machine.isa);
        let turns = self.scratch.turns.chunks(shape.rope.dims).skip(chunk.rows.start).take(chunk.rows.len());
        self.machine.pool.for_each(turns.zip(self.scratch.projected.chunks_mut(stride)), |(turns, token)| {
            let heads = token[..queries + shape.kv_width()].chunks_exact_mut(shape.head_dim);
            for (number, head) in heads.enumerate() {
                let is_query = number * shape.head_dim < queries;
                if let Some(norm) = if is_query { &weights.query_norm } else { &weights.key_norm } {
                    with_simd!(isa, S => rows::rms_norm::<S>(head, norm, epsilon));
                }
                for (i, [cosine, sine]) in turns.as_chunks().0.iter().enumerate() {
                    let (a, b) = match shape.rope.pairs {
                        RopePairs::Halves => (i, i + shape.rope.dims / 2),
                        RopePairs::Adjacent => (2 * i, 2 * i + 1),
                    };
                    (head[a], head[b]) = (head[a] * cosine - head[b] * sine, head[a] * sine + head[b] * cosine);
                }
                if is_query {
                    with_simd!(isa, S => rows::scale::<S>(head, shape.score_scale));
                }
            }
        });
    }
}
