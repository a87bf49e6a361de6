//! What latent attention keeps of a conversation, and the compressors that pool it.
//!
//! A ring moves on only after a chunk has attended. Until then the chunk's own rows are read from the workspace.

use std::ops::Range;

use redlite_backend::{PAGE_TOKENS, Tape};
use redlite_model::{CompressorShape, Rope};

use super::latent::turn_last;
use super::set_turns;
use super::sparse::{Row, Token};
use crate::batch::Chunk;
use crate::flat::FlatPart;
use crate::machine::Machine;
use crate::rows;
use crate::simd::{F, Simd, with_simd};
use crate::slab::Slab;
use crate::weights::{Compressor, Latent, Norm};

/// Where a block's tapes lie.
pub(crate) struct Kept<'a> {
    pub part: FlatPart,
    pub pages: &'a mut Slab,
    pub states: &'a mut Slab,
    /// The block's numbers of each state.
    pub numbers: Range<usize>,
}

/// The tapes that have a row for each token, with the column that it comes from.
fn of_tokens(latent: &Latent) -> impl Iterator<Item = (Tape, usize)> {
    let inputs = latent.compressors.iter().flatten().map(|compressor| (compressor.tapes.inputs, compressor.column));
    [(latent.tapes.latents, latent.columns.latent)].into_iter().chain(inputs)
}

impl Kept<'_> {
    /// The row of a position that a token sees, on a tape in the pages.
    #[inline(always)]
    pub(super) fn paged(&self, tape: Tape, token: &Token, position: usize) -> Row<'_> {
        Row::Paged(&self.part, token.page(self.pages, position), tape.at(position))
    }

    /// The same on any tape that is made of a column.
    #[inline(always)]
    pub(super) fn row<'r>(&'r self, (tape, column): (Tape, usize), token: &Token<'r>, position: usize) -> Row<'r> {
        let back = (token.position - position + 1) * token.projected.len();
        match token.so_far.len().checked_sub(back) {
            _ if tape.is_paged => self.paged(tape, token, position),
            Some(start) => Row::Floats(&token.so_far[start + column..]),
            None => Row::Floats(&self.states.get(token.span.state.0)[self.numbers.start + tape.at(position)..]),
        }
    }

    fn store(&mut self, tape: Tape, token: &Token, row: &[f32]) {
        let (part, page) = (self.part, self.pages.get_mut(token.span.pages[token.position / PAGE_TOKENS].0));
        with_simd!(part.isa, S => part.store::<S>(page, tape.at(token.position), row));
    }

    /// Writes all that some tokens leave in the pages.
    pub(super) fn write_pages(&mut self, machine: &Machine, latent: &Latent, tokens: &[Token], epsilon: f32) {
        for (tape, column) in of_tokens(latent).filter(|(tape, _)| tape.is_paged) {
            tokens.iter().for_each(|token| self.store(tape, token, &token.projected[column..][..tape.width]));
        }
        for compressor in latent.compressors.iter().flatten() {
            let writers =
                tokens.iter().filter(|token| (token.position + 1).is_multiple_of(compressor.tapes.rows.every));
            let made = machine.pool.map(writers.clone(), |token| {
                let mut row = vec![0.0; compressor.shape.dim];
                if (token.position + 1).is_multiple_of(compressor.shape.group) {
                    with_simd!(machine.isa, S => self.pool::<S>(compressor, token, &mut row, epsilon));
                    turn_to(&mut row, latent.shape.rope, token.position + 1 - compressor.shape.group);
                }
                row
            });
            writers.zip(made).for_each(|(token, row)| self.store(compressor.tapes.rows, token, &row));
        }
    }

    /// Makes `sums`, which are zeros, the row of the group that a token finishes, with a running softmax.
    #[inline(always)]
    fn pool<S: Simd>(&self, compressor: &Compressor, token: &Token, sums: &mut [f32], epsilon: f32) {
        let shape @ CompressorShape { dim, group, .. } = compressor.shape;
        let (end, width) = (token.position + 1, shape.width());
        let [mut values, mut gates, mut tops, mut totals] = [0.0, 0.0, f32::MIN, 0.0].map(|start| vec![start; dim]);
        for member in end.saturating_sub(shape.pooled())..end {
            let half = if member + group < end { 0 } else { width - dim };
            let inputs = self.row((compressor.tapes.inputs, compressor.column), token, member);
            inputs.load::<S>(half, &mut values);
            inputs.load::<S>(width + half, &mut gates);
            rows::add_scaled::<S>(&mut gates, 1.0, &compressor.position_bias[member % group * width + half..]);
            if let Norm::Values { weights, bias, epsilon } = &compressor.norm {
                rows::layer_norm::<S>(&mut values, [weights, bias], *epsilon);
            }
            for at in (0..dim).step_by(S::LANES) {
                let (gate, before) = (F::<S>::load(&gates[at..]), F::<S>::load(&tops[at..]));
                let top = before.max(gate);
                let (shrink, weight) = ((before - top).exp(), (gate - top).exp());
                top.store(&mut tops[at..]);
                F::load(&totals[at..]).mul_add(shrink, weight).store(&mut totals[at..]);
                F::load(&sums[at..]).mul_add(shrink, weight * F::load(&values[at..])).store(&mut sums[at..]);
            }
        }
        rows::update::<S>(
            sums,
            &totals,
            #[inline(always)]
            |sum, total| sum / total,
        );
        if let Norm::Rows(weights) = &compressor.norm {
            rows::rms_norm::<S>(sums, weights, epsilon);
        }
    }

    /// Moves the rings on past a chunk, and takes the snapshots that are due.
    pub(super) fn write_states(&mut self, latent: &Latent, chunk: &Chunk, projected: &[f32]) {
        for piece in chunk.pieces.iter().filter(|_| !self.numbers.is_empty()) {
            let (state, mut done) = (piece.span.state, 0);
            for (after, into) in piece.snapshots().chain([(piece.tokens.len(), state)]) {
                let rings = &mut self.states.get_mut(state.0)[self.numbers.clone()];
                for (tape, column) in of_tokens(latent).filter(|(tape, _)| !tape.is_paged) {
                    for token in after.saturating_sub(tape.rows).max(done)..after {
                        let row = &projected[(piece.row + token) * latent.columns.stride + column..][..tape.width];
                        rings[tape.at(piece.position() + token)..][..tape.width].copy_from_slice(row);
                    }
                }
                self.states.copy_part(state.0, into.0, self.numbers.clone());
                done = after;
            }
        }
    }
}

fn turn_to(row: &mut [f32], rope: Option<Rope>, position: usize) {
    if let Some(rope) = rope {
        let mut turns = vec![0.0; rope.dims];
        set_turns(&mut turns, [position; 3], &rope.frequencies(), rope);
        turn_last(row, &turns, Some(rope));
    }
}
