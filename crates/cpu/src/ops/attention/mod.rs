//! The attention mixer: a running softmax over pages, so that no row of scores is ever held whole.

mod floats;
mod indexed;
mod kernel;
mod latent;
mod past;
mod scattered;
mod shorts;
mod softmax;
mod sparse;
mod tapes;

use std::ops::Range;

use redlite_backend::KvType;
use redlite_model::{Rope, RopePairs};

use super::{Ops, add_to_rows};
use crate::batch::{Chunk, Piece};
use crate::pages::with_element;
use crate::rows;
use crate::scratch::partial_len;
use crate::simd::{Simd, with_simd};
use crate::weights::{Attention, Block, Indexer};
use kernel::{Kernel, finish, parts};
pub(crate) use past::Past;
pub(crate) use tapes::Kept;

/// Where a token's partial results lie.
struct Partials {
    /// Those of its piece, which has `count` tokens.
    piece: Range<usize>,
    token: usize,
    count: usize,
}

impl Ops<'_> {
    /// If it `is_last`, tokens that are not [wanted](Chunk::is_wanted) need only leave their keys and values.
    pub fn attention(&mut self, (block, weights): (&Block, &Attention), mut past: Past, is_last: bool) {
        let shape = weights.shape;
        self.prepare_turns(shape.rope);
        for chunk in self.batch.chunks(self.chunk_room(), |span| parts(&shape, span, span.rows.len())) {
            let (inputs, queries) = match !is_last || chunk.is_wanted() {
                true => (&weights.inputs[..], shape.query_width()),
                false => (&weights.inputs[1..3], 0),
            };
            let stride = self.enter_mixer(&chunk.rows, &block.norm, inputs);
            self.rotate(&chunk, weights, stride, queries);
            let partials = self.attend(weights, past.cut(chunk.pieces), &mut past, (stride, queries));
            if queries > 0 {
                self.leave_attention((block, weights), &chunk.rows, &partials, stride);
            }
        }
    }

    /// Stores the pieces' keys and values, and attends if a token has any `queries`. Gives each token's place among
    /// the results.
    fn attend(
        &mut self,
        weights: &Attention,
        pieces: Vec<Piece>,
        past: &mut Past,
        (stride, queries): (usize, usize),
    ) -> Vec<Partials> {
        let (shape, isa, pool) = (weights.shape, self.machine.isa, &self.machine.pool);
        let (projected, mut tokens, mut end) = (&self.scratch.work.projected, Vec::new(), 0);
        // A span's next piece may overwrite what the one before it sees.
        for round in pieces.chunk_by(|a, b| a.span.state != b.span.state) {
            for piece in round {
                for (row, token) in (piece.row..).zip(piece.tokens.clone()) {
                    let keys = &projected[row * stride + queries..];
                    past.store(piece.span, token, [keys, &keys[shape.kv_width()..]]);
                }
            }
            if queries == 0 {
                continue;
            }
            let kernel = Kernel { shape, past, projected, stride };
            let tasks = kernel.tasks(round, pool.threads(), &mut self.scratch.work.results[end..]);
            pool.for_each(tasks, |task| with_element!(isa, past.part().kv, S, E => kernel.attend::<S, E>(task)));
            for piece in round {
                let (count, first) = (piece.tokens.len(), end);
                end += parts(&shape, piece.span, piece.tokens.end) * count * shape.heads * partial_len(shape.head_dim);
                tokens.extend((0..count).map(|token| Partials { piece: first..end, token, count }));
            }
        }
        tokens
    }

    /// Merges each token's results, and adds what the output matrix makes of them to the residual stream.
    fn leave_attention(
        &mut self,
        (block, weights): (&Block, &Attention),
        rows: &Range<usize>,
        tokens: &[Partials],
        stride: usize,
    ) {
        let (shape, output, isa, work) = (weights.shape, weights.output, self.machine.isa, &mut self.scratch.work);
        work.inner.fill(self.machine, (tokens.len(), output.cols), [output.kind], |row, out| {
            let Partials { ref piece, token, count } = tokens[row];
            let gate = &work.projected[row * stride + shape.query_width() + 2 * shape.kv_width()..];
            let gate = weights.is_gated.then_some(gate);
            with_simd!(isa, S => finish::<S>(weights, (&work.results[piece.clone()], token, count), gate, out));
        });
        self.leave_mixer(rows, output, block.scale);
        if !weights.biases[3].is_empty() {
            let branch = &mut self.scratch.hidden[rows.start * output.rows..rows.end * output.rows];
            add_to_rows(self.machine, branch, block.scale, &weights.biases[3]);
        }
    }

    /// Works out each token's rotations, unless the attention before had the same.
    fn prepare_turns(&mut self, rope: Rope) {
        if self.scratch.rope.replace(rope) == Some(rope) {
            return;
        }
        let frequencies = rope.frequencies();
        let tokens = self.batch.layout.places().zip(self.scratch.turns.chunks_mut(rope.dims));
        self.machine.pool.for_each(tokens, |(place, turns)| set_turns(turns, *place, &frequencies, rope));
    }

    /// Adds the biases, norms and rotates the queries and keys, and scales the queries, of which a token has `queries` floats.
    fn rotate(&mut self, chunk: &Chunk, weights: &Attention, stride: usize, queries: usize) {
        let (shape, epsilon, isa) = (weights.shape, self.model.shape.epsilon, self.machine.isa);
        let turns = self.scratch.turns.chunks(shape.rope.dims).skip(chunk.rows.start).take(chunk.rows.len());
        self.machine.pool.for_each(turns.zip(self.scratch.work.projected.chunks_mut(stride)), |(turns, token)| {
            let [query_bias, key_bias, value_bias, _] = &weights.biases;
            rows::add_bias(&mut token[..queries], query_bias);
            rows::add_bias(&mut token[queries..], key_bias);
            rows::add_bias(&mut token[queries + shape.kv_width()..], value_bias);
            if let Some(Indexer { shape: index, query_norm, .. }) = &weights.indexer {
                for head in token.rchunks_exact_mut(index.dim).skip(1).take(index.heads) {
                    with_simd!(isa, S => rows::rms_norm::<S>(head, query_norm, epsilon));
                    turn(head, turns, shape.rope);
                }
            }
            let heads = token[..queries + shape.kv_width()].chunks_exact_mut(shape.head_dim);
            for (number, head) in heads.enumerate() {
                let is_query = number * shape.head_dim < queries;
                if let Some(norm) = if is_query { &weights.query_norm } else { &weights.key_norm } {
                    with_simd!(isa, S => rows::rms_norm::<S>(head, norm, epsilon));
                }
                turn(head, turns, shape.rope);
                if is_query {
                    with_simd!(isa, S => rows::scale::<S>(head, shape.score_scale));
                }
            }
        });
    }
}

/// Writes the cosine and the sine of each pair at a place.
fn set_turns(turns: &mut [f32], place: [usize; 3], frequencies: &[f64], rope: Rope) {
    turns.as_chunks_mut().0.iter_mut().zip(rope.turns(frequencies, place)).for_each(|(into, turn)| *into = turn);
}

#[inline(always)]
fn turn(head: &mut [f32], turns: &[f32], rope: Rope) {
    for (i, [cosine, sine]) in turns.as_chunks().0.iter().enumerate() {
        let (a, b) = match rope.pairs {
            RopePairs::Halves => (i, i + rope.dims / 2),
            RopePairs::Adjacent => (2 * i, 2 * i + 1),
        };
        (head[a], head[b]) = (head[a] * cosine - head[b] * sine, head[a] * sine + head[b] * cosine);
    }
}
