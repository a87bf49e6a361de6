//! The attention mixer: a running softmax over pages, so that no row of scores is ever held whole.

mod floats;
mod kernel;
mod shorts;
mod softmax;

use redlite_backend::{KvType, PAGE_TOKENS};
use redlite_model::{Rope, RopePairs};

use super::Ops;
use crate::batch::Chunk;
use crate::pages::{PagePart, with_element};
use crate::rows;
use crate::scratch::partial_len;
use crate::simd::{Simd, with_simd};
use crate::slab::Slab;
use crate::weights::{Attention, Block};
use kernel::{Kernel, parts};

impl Ops<'_> {
    /// If it `is_last`, tokens that are not [wanted](Chunk::is_wanted) need only leave their keys and values.
    pub fn attention(
        &mut self,
        (block, weights): (&Block, &Attention),
        part: PagePart,
        pages: &mut Slab,
        is_last: bool,
    ) {
        let (shape, isa) = (weights.shape, self.machine.isa);
        self.prepare_turns(shape.rope);
        for chunk in self.batch.chunks(self.chunk_room(), |span| parts(span, span.rows.len())) {
            let (inputs, queries) = match !is_last || chunk.is_wanted() {
                true => (&weights.inputs[..], shape.query_width()),
                false => (&weights.inputs[1..3], 0),
            };
            let stride = self.enter_mixer(&chunk.rows, &block.norm, inputs);
            self.rotate(&chunk, weights, stride, queries);
            let projected = &self.scratch.work.projected;
            for piece in &chunk.pieces {
                for (row, position) in (piece.row..).zip(piece.position()..).take(piece.tokens.len()) {
                    let page = pages.get_mut(piece.span.pages[position / PAGE_TOKENS].0);
                    let keys = &projected[row * stride + queries..];
                    part.store(page, position % PAGE_TOKENS, [keys, &keys[shape.kv_width()..]]);
                }
            }

            if queries == 0 {
                continue;
            }

            let kernel = Kernel { shape, part, pages, projected, stride };
            let tasks = kernel.tasks(&chunk, self.machine.pool.threads(), &mut self.scratch.work.results);
            self.machine.pool.for_each(tasks, |task| with_element!(isa, part.kv, S, E => kernel.attend::<S, E>(task)));

            let (mut tokens, mut partials) = (Vec::new(), &self.scratch.work.results[..]);
            for piece in &chunk.pieces {
                let (count, parts) = (piece.tokens.len(), parts(piece.span, piece.tokens.end));
                let own =
                    partials.split_off(..parts * count * shape.heads * partial_len(&shape)).expect("it was written");
                tokens.extend((0..count).map(|token| (own, token, count)));
            }
            let (gated, output) = (weights.inputs.len() > 3, weights.output);
            self.scratch.work.inner.fill(self.machine, (tokens.len(), output.cols), [output.kind], |row, out| {
                let gate = &projected[row * stride + shape.query_width() + 2 * shape.kv_width()..];
                with_simd!(isa, S => kernel.finish::<S>(tokens[row], gated.then_some(gate), out));
            });
            self.leave_mixer(&chunk.rows, output, block.scale);
        }
    }

    /// Works out each token's rotations, unless the attention before had the same.
    fn prepare_turns(&mut self, rope: Rope) {
        if self.scratch.rope.replace(rope) == Some(rope) {
            return;
        }
        let (frequencies, magnitude) = (rope.frequencies(), f64::from(rope.magnitude()));
        let tokens = self.batch.layout.positions().zip(self.scratch.turns.chunks_mut(rope.dims));
        self.machine.pool.for_each(tokens, |(position, turns)| {
            for (turn, frequency) in turns.as_chunks_mut().0.iter_mut().zip(&frequencies) {
                let (sine, cosine) = (*position as f64 * frequency).sin_cos();
                *turn = [cosine, sine].map(|part| (part * magnitude) as f32);
            }
        });
    }

    /// Norms and rotates the queries and keys in place, and scales the queries, of which a token has `queries` floats.
    fn rotate(&mut self, chunk: &Chunk, weights: &Attention, stride: usize, queries: usize) {
        let (shape, epsilon, isa) = (weights.shape, self.model.shape.epsilon, self.machine.isa);
        let turns = self.scratch.turns.chunks(shape.rope.dims).skip(chunk.rows.start).take(chunk.rows.len());
        self.machine.pool.for_each(turns.zip(self.scratch.work.projected.chunks_mut(stride)), |(turns, token)| {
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
