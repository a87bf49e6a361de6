//! Latent attention. All heads of a token read the same rows, which makes its products those of small matrices.

use redlite_model::{LatentShape, Rope};

use super::sparse::{self, Chooser, Row, Token, tokens_of};
use super::tapes::Kept;
use super::{softmax, turn};
use crate::batch::Chunk;
use crate::machine::Machine;
use crate::ops::{Ops, Source, Table};
use crate::rows;
use crate::scratch::{INDEXED_TOGETHER, partial_len};
use crate::simd::with_simd;
use crate::weights::{Block, Latent};

/// Heads in a task. More share the widening of each row, and fewer keep more threads busy. No bit depends on it.
const LEAST_HEADS: usize = 4;
const MOST_HEADS: usize = 32;

impl Ops<'_> {
    /// If it `is_last`, tokens that are not [wanted](Chunk::is_wanted) need only leave what later ones read.
    pub fn latent_attention(&mut self, (block, latent): (&Block, &Latent), mut kept: Kept, is_last: bool) {
        let (columns, machine, epsilon) = (latent.columns, self.machine, self.model.shape.epsilon);
        latent.shape.rope.into_iter().for_each(|rope| self.prepare_turns(rope));
        for chunk in self.batch.chunks(self.chunk_room(), |_| 1) {
            let table = self.enter_table(&chunk.rows, &block.norm, &latent.inputs, columns.stride);
            self.for_each_row(latent, &chunk, |row, turns| {
                let (low_rank, rest) = row.split_at_mut(columns.latent);
                let own = &mut rest[..latent.shape.dim];
                with_simd!(machine.isa, S => {
                    rows::rms_norm::<S>(low_rank, &latent.query_norm, epsilon);
                    rows::rms_norm::<S>(own, &latent.latent_norm, epsilon);
                });
                turn_last(own, turns, latent.shape.rope);
            });
            kept.write_pages(machine, latent, &tokens_of(&chunk, &self.scratch.work.projected, table.stride), epsilon);
            if !is_last || chunk.is_wanted() {
                self.make_queries(latent, &chunk, table);
                let work = &mut self.scratch.work;
                let tokens = tokens_of(&chunk, &work.projected, table.stride);
                let results =
                    work.results.chunks_mut(INDEXED_TOGETHER * latent.shape.heads * partial_len(latent.shape.dim));
                for (tokens, results) in tokens.chunks(INDEXED_TOGETHER).zip(results) {
                    attend(machine, latent, tokens, &seen(machine, latent, &kept, tokens), results);
                }
                self.make_values(latent, &chunk, table);
                self.fill_inner(table, columns.raised, &[latent.output], Source::Inner);
                self.leave_mixer(&chunk.rows, latent.output, block.scale);
            }
            kept.write_states(latent, &chunk, &self.scratch.work.projected);
        }
    }

    /// Gives `work` each token's row, and its turns.
    fn for_each_row(&mut self, latent: &Latent, chunk: &Chunk, work: impl Fn(&mut [f32], &[f32]) + Sync) {
        let (turns, rows) = (&self.scratch.turns, self.scratch.work.projected.chunks_mut(latent.columns.stride));
        self.machine
            .pool
            .for_each(chunk.rows.clone().zip(rows), |(token, row)| work(row, turns_of(latent, turns, *token)));
    }

    fn make_queries(&mut self, latent: &Latent, chunk: &Chunk, table: Table) {
        let (LatentShape { heads, dim, score_scale, rope, .. }, columns) = (latent.shape, latent.columns);
        self.project_again(table, [0, columns.raised], &latent.queries, Source::Inner);
        if !latent.absorb.is_empty() {
            self.project_again(table, [columns.raised, columns.queries], &latent.absorb, Source::Blocks);
        }
        let (isa, epsilon) = (self.machine.isa, self.model.shape.epsilon);
        self.for_each_row(latent, chunk, |row, turns| {
            for head in row[columns.queries..].chunks_exact_mut(dim).take(heads) {
                with_simd!(isa, S => {
                    let norm = if latent.absorb.is_empty() { rows::rms_factor::<S>(head, epsilon) } else { 1.0 };
                    rows::scale::<S>(head, norm * score_scale);
                });
                turn_last(head, turns, rope);
            }
            if let Some(indexer) = latent.indexer {
                let heads = row[columns.index_queries..].chunks_exact_mut(indexer.dim).take(indexer.heads);
                heads.for_each(|head| turn_last(head, turns, rope));
            }
        });
    }

    /// Finishes each head's result, turns it back, and takes it through its block of the values' matrix.
    fn make_values(&mut self, latent: &Latent, chunk: &Chunk, table: Table) {
        let (LatentShape { heads, dim, rope, .. }, isa) = (latent.shape, self.machine.isa);
        let (work, turns, first) = (&mut self.scratch.work, &self.scratch.turns, latent.values[0]);
        work.inner.fill(self.machine, (latent.values.len() * table.count, first.cols), [first.kind], |row, out| {
            let (block, token) = (row / table.count, row % table.count);
            let mut back = turns_of(latent, turns, chunk.rows.start + token).to_vec();
            back.iter_mut().skip(1).step_by(2).for_each(|sine| *sine = -*sine);
            for (head, out) in (block * first.cols / dim..).zip(out.chunks_exact_mut(dim)) {
                let partial = &work.results[(token * heads + head) * partial_len(dim)..];
                out.copy_from_slice(&partial[..dim]);
                let so_far = [partial[dim], partial[dim + 1]];
                with_simd!(isa, S => softmax::normalize::<S>(out, so_far, latent.sinks.get(head)));
                turn_last(out, &back, rope);
            }
        });
        self.project_into(table, latent.columns.raised, &latent.values, Source::Blocks);
    }
}

/// Those of a row of the step; none without RoPE.
fn turns_of<'a>(latent: &Latent, turns: &'a [f32], row: usize) -> &'a [f32] {
    let dims = latent.shape.rope.map_or(0, |rope| rope.dims);
    &turns[row * dims..][..dims]
}

pub(super) fn turn_last(head: &mut [f32], turns: &[f32], rope: Option<Rope>) {
    if let Some(rope) = rope {
        let first = head.len() - rope.dims;
        turn(&mut head[first..], turns, rope);
    }
}

/// The rows that each token sees, or none if a score was not a number.
fn seen<'a>(machine: &Machine, latent: &Latent, kept: &'a Kept, tokens: &'a [Token<'a>]) -> Vec<Vec<Row<'a>>> {
    let (columns, [compressor, keys]) = (latent.columns, &latent.compressors);
    let own = |token: &'a Token<'a>, position| kept.row((latent.tapes.latents, columns.latent), token, position);
    let with_window = |token: &'a Token<'a>, groups: Vec<usize>| {
        let window = (token.position + 1).saturating_sub(latent.shape.window.unwrap_or(0))..=token.position;
        let pooled = compressor.iter().flat_map(|compressor| {
            groups
                .iter()
                .map(|number| kept.paged(compressor.tapes.rows, token, (number + 1) * compressor.shape.group - 1))
        });
        window.map(|position| own(token, position)).chain(pooled).collect()
    };
    let (Some(shape), Some(keys)) = (latent.indexer, keys) else {
        let groups = |token: &Token| compressor.as_ref().map_or(0, |found| (token.position + 1) / found.shape.group);
        return machine.pool.map(tokens, |token| with_window(token, (0..groups(token)).collect()));
    };
    let (keys, queries, weights) = (keys.tapes.rows.start, columns.index_queries, Some(columns.index_weights));
    let chooser = Chooser { shape, part: &kept.part, pages: kept.pages, keys, queries, weights };
    chooser.choose(machine, tokens, |token, groups| match latent.shape.window {
        Some(_) => with_window(token, groups),
        None => chooser.positions(token, groups).map(|position| own(token, position)).collect(),
    })
}

/// Writes `[token][head][partial_len]`.
fn attend(machine: &Machine, latent: &Latent, tokens: &[Token], seen: &[Vec<Row>], results: &mut [f32]) {
    let (LatentShape { heads, dim, .. }, len) = (latent.shape, partial_len(latent.shape.dim));
    let share = (tokens.len() * heads / (2 * machine.pool.threads())).clamp(LEAST_HEADS, MOST_HEADS);
    let share = share / LEAST_HEADS * LEAST_HEADS;
    let tasks = tokens.iter().zip(seen).zip(results.chunks_mut(heads * len)).flat_map(|((token, seen), partials)| {
        let queries = token.projected[latent.columns.queries..][..heads * dim].chunks(share * dim);
        queries.zip(partials.chunks_mut(share * len)).map(move |(queries, partials)| (queries, seen, partials))
    });
    machine.pool.for_each(tasks, |(queries, seen, partials)| match seen.is_empty() {
        true => partials.fill(f32::NAN),
        false => with_simd!(machine.isa, S => sparse::attend::<S>(queries, dim, (seen, 0), partials)),
    });
}
