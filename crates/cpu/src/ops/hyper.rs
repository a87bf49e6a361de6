//! Hyper-connections. An operation between them reads one stream and adds to another, as it does without them.

use redlite_gguf::BlockType;

use super::{Ops, sinkhorn};
use crate::matmul::{Output, Product, multiply};
use crate::rows;
use crate::scratch::{Scratch, Streams, gains_len};
use crate::sheet::Sheet;
use crate::simd::{F, Simd, with_simd};
use crate::weights::{Block, Gated, Hyper};
use crate::workspace::Workspace;

impl Ops<'_> {
    /// Makes a block's input, if it has a hyper-connection.
    pub fn enter(&mut self, block: &Block) {
        if let Some(hyper) = &block.hyper {
            self.read_streams(self.batch.tokens(), |i| i, &block.norm, hyper);
        }
    }

    /// Adds that block's branch to each stream.
    pub fn leave(&mut self, block: &Block) {
        let (Some(hyper), Scratch { hidden, streams: Some(streams), .. }) = (&block.hyper, &mut *self.scratch) else {
            return;
        };
        let (shape, isa) = (self.model.shape, self.machine.isa);
        let tokens = streams.all.chunks_mut(shape.residual_width()).zip(hidden.chunks(shape.hidden));
        let tokens = tokens.zip(streams.gains.chunks(gains_len(shape.residual_streams))).take(self.batch.tokens());
        self.machine.pool.for_each(tokens, |((streams, branch), gains)| {
            if let Hyper::Sinkhorn(_) = hyper {
                return with_simd!(isa, S => sinkhorn::spread::<S>(streams, branch, gains));
            }
            for (stream, &gain) in streams.chunks_mut(shape.hidden).zip(*gains) {
                with_simd!(isa, S => rows::add_scaled::<S>(stream, gain, branch));
            }
        });
    }

    /// Makes inputs and gains of `count` rows of the streams, and clears as many of the branch.
    pub(super) fn read_streams(
        &mut self,
        count: usize,
        row: impl Fn(usize) -> usize + Sync,
        norm: &[f32],
        hyper: &Hyper,
    ) {
        match hyper {
            Hyper::Gated(gated) => self.read_gated(count, row, norm, gated),
            Hyper::Sinkhorn(sinkhorn) => self.read_sum(count, &row, norm, Some(sinkhorn)),
            Hyper::Mean => self.read_sum(count, &row, norm, None),
        }
    }

    fn read_gated(&mut self, count: usize, row: impl Fn(usize) -> usize + Sync, norm: &[f32], hyper: &Gated) {
        let (shape, isa, room) = (self.model.shape, self.machine.isa, self.chunk_room());
        let (width, share) = (shape.residual_width(), (shape.residual_streams as f32).recip());
        let Scratch { hidden: branch, streams, work, .. } = &mut *self.scratch;
        let Streams { all, input, gains } = streams.as_mut().expect("the model has several streams");
        let Workspace { normed, projected, results, inner, counting } = work;
        let mut outputs = input
            .chunks_mut(shape.hidden)
            .zip(branch.chunks_mut(shape.hidden))
            .zip(gains.chunks_mut(gains_len(shape.residual_streams)));
        for first in (0..count).step_by(room) {
            let tokens = &counting[..room.min(count - first)];
            normed.fill(self.machine, (tokens.len(), width), [hyper.down.kind, BlockType::F32], |i, normed| {
                normed.copy_from_slice(&all[row(first + i) * width..][..width]);
                with_simd!(isa, S => rows::rms_norm_each::<S>(normed, shape.hidden, norm, shape.epsilon));
            });
            let (weights, out) =
                (self.weights.arena.get(hyper.down), Sheet::new(projected, tokens.len(), hyper.down.rows));
            multiply(self.machine, [Product { weights, input: normed, tokens, out }], Output::Scaled(share));
            inner.fill(self.machine, (tokens.len(), hyper.up.cols), [hyper.up.kind], |i, low| {
                low.fill(1.0);
                with_simd!(isa, S => rows::gate_by_silu::<S>(low, &projected[i * hyper.down.rows..]));
            });
            let (weights, out) = (self.weights.arena.get(hyper.up), Sheet::new(results, tokens.len(), width));
            multiply(self.machine, [Product { weights, input: inner, tokens, out }], Output::Scaled(1.0));

            self.machine.pool.for_each((0..tokens.len()).zip(&mut outputs), |(i, ((input, branch), gains))| {
                let normed = normed.floats(*i);
                branch.fill(0.0);
                with_simd!(isa, S => {
                    gated_mean::<S>(normed, &results[*i * width..][..width], input);
                    for (gain, inject) in gains.iter_mut().zip(hyper.inject.chunks(width)) {
                        *gain = 2.0 * rows::sigmoid(rows::dot::<S>(normed, inject) * share);
                    }
                });
            });
        }
    }
}

/// The mean over the streams of `normed × sigmoid(gates)`.
#[inline(always)]
fn gated_mean<S: Simd>(normed: &[f32], gates: &[f32], mean: &mut [f32]) {
    let (hidden, share) = (mean.len(), mean.len() as f32 / normed.len() as f32);
    mean.fill(0.0);
    for (normed, gates) in normed.chunks_exact(hidden).zip(gates.chunks_exact(hidden)) {
        let pairs = normed.chunks_exact(S::LANES).zip(gates.chunks_exact(S::LANES));
        for (mean, (normed, gate)) in mean.chunks_exact_mut(S::LANES).zip(pairs) {
            (F::<S>::load(normed) * share).mul_add(F::load(gate).sigmoid(), F::load(mean)).store(mean);
        }
    }
}
