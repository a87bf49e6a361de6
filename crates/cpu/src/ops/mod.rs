//! The operations of a step, and the parts that they share.

pub(crate) mod attention;
pub(crate) mod delta_net;
mod ends;
mod ffn;
mod hyper;
mod moe;
mod ngrams;
mod router;
mod sinkhorn;

use std::ops::Range;

use redlite_gguf::BlockType;
use redlite_model::Model;

use crate::batch::Batch;
use crate::machine::Machine;
use crate::matmul::{Output, Product, multiply};
use crate::rows;
use crate::scratch::{CHUNK, Scratch};
use crate::sheet::Sheet;
use crate::simd::with_simd;
use crate::weights::{Dense, Resident};
use crate::workspace::Workspace;

/// What every operation works with.
pub(crate) struct Ops<'a> {
    pub machine: &'a Machine,
    pub model: &'a Model,
    pub weights: &'a Resident,
    pub batch: &'a Batch,
    pub scratch: &'a mut Scratch,
}

/// The rows of `projected`, one for each token.
#[derive(Clone, Copy)]
struct Table {
    count: usize,
    stride: usize,
}

/// What some matrices multiply.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Normed,
    Inner,
    /// Each has its own rows of `inner`, which is `[block][token]`.
    Blocks,
}

/// Adds a multiple of a vector to each row of its width.
pub(crate) fn add_to_rows(machine: &Machine, rows: &mut [f32], scale: f32, vector: &[f32]) {
    let isa = machine.isa;
    machine
        .pool
        .for_each(rows.chunks_mut(vector.len()), |row| with_simd!(isa, S => rows::add_scaled::<S>(row, scale, vector)));
}

impl Ops<'_> {
    /// How many tokens go through a block together.
    fn chunk_room(&self) -> usize {
        self.scratch.tokens.min(CHUNK)
    }

    /// Fills `normed` with `count` rows of the residual stream, ready for matrices of some types. Where there are
    /// several streams, the rows are those that the last hyper-connection made, which need no norm.
    fn norm(
        &mut self,
        count: usize,
        row: impl Fn(usize) -> usize + Sync,
        weights: &[f32],
        kinds: impl IntoIterator<Item = BlockType>,
    ) {
        let (width, epsilon, isa) = (self.model.shape.hidden, self.model.shape.epsilon, self.machine.isa);
        let (hidden, made) = (&self.scratch.hidden, self.scratch.streams.as_ref().map(|streams| &streams.input));
        self.scratch.work.normed.fill(self.machine, (count, width), kinds, |i, normed| {
            normed.copy_from_slice(&made.unwrap_or(hidden)[row(i) * width..][..width]);
            if made.is_none() {
                with_simd!(isa, S => rows::rms_norm::<S>(normed, weights, epsilon));
            }
        });
    }

    /// Multiplies `count` rows of `normed` by matrices, into `projected` side by side. Gives the width of that.
    fn project(&mut self, count: usize, matrices: &[Dense]) -> usize {
        let width = matrices.iter().map(|matrix| matrix.rows).sum();
        self.project_into(Table { count, stride: width }, 0, matrices, Source::Normed);
        width
    }

    /// The same for any source, into the columns of a table from `to` on.
    fn project_into(&mut self, Table { count, stride }: Table, to: usize, matrices: &[Dense], source: Source) {
        let Workspace { normed, inner, projected, counting, .. } = &mut self.scratch.work;
        let mut out = Sheet::new(projected, count, stride);
        out.take_cols(to);
        let products = matrices.iter().enumerate().map(|(block, &matrix)| Product {
            weights: self.weights.arena.get(matrix),
            input: if source == Source::Normed { normed } else { inner },
            tokens: &counting[if source == Source::Blocks { block * count } else { 0 }..][..count],
            out: out.take_cols(matrix.rows),
        });
        multiply(self.machine, products, Output::Scaled(1.0));
    }

    /// Makes the columns of a table from `from` on the source of some matrices.
    fn fill_inner(&mut self, Table { count, stride }: Table, from: usize, matrices: &[Dense], source: Source) {
        let Workspace { inner, projected, .. } = &mut self.scratch.work;
        let (cols, blocks) = (matrices[0].cols, if source == Source::Blocks { matrices.len() } else { 1 });
        inner.fill(self.machine, (blocks * count, cols), matrices.iter().map(|matrix| matrix.kind), |row, inner| {
            inner.copy_from_slice(&projected[row % count * stride + from + row / count * cols..][..cols]);
        });
    }

    /// Multiplies some columns of a table by matrices, into others.
    fn project_again(&mut self, table: Table, [from, to]: [usize; 2], matrices: &[Dense], source: Source) {
        self.fill_inner(table, from, matrices, source);
        self.project_into(table, to, matrices, source);
    }

    /// The first half of any mixer: norms rows of the residual stream and projects them.
    fn enter_mixer(&mut self, rows: &Range<usize>, norm: &[f32], matrices: &[Dense]) -> usize {
        self.enter_table(rows, norm, matrices, matrices.iter().map(|matrix| matrix.rows).sum()).stride
    }

    /// The same, where a token's row may have room for more.
    fn enter_table(&mut self, rows: &Range<usize>, norm: &[f32], matrices: &[Dense], stride: usize) -> Table {
        let table = Table { count: rows.len(), stride };
        self.norm(rows.len(), |i| rows.start + i, norm, matrices.iter().map(|matrix| matrix.kind));
        self.project_into(table, 0, matrices, Source::Normed);
        table
    }

    /// The last step of any mixer: multiplies `inner` by a matrix and adds that to rows of the residual stream.
    fn leave_mixer(&mut self, rows: &Range<usize>, matrix: Dense, scale: f32) {
        let Scratch { hidden, work: Workspace { inner, counting, .. }, .. } = &mut *self.scratch;
        let out = Sheet::new(&mut hidden[rows.start * matrix.rows..], rows.len(), matrix.rows);
        let product =
            Product { weights: self.weights.arena.get(matrix), input: inner, tokens: &counting[..rows.len()], out };
        multiply(self.machine, [product], Output::Added(scale));
    }
}
