//! Hyper-connections whose input is a weighted sum of the streams, and which mix the streams among themselves.

use super::Ops;
use crate::rows;
use crate::scratch::{Scratch, Streams, gains_len};
use crate::simd::{F, Simd, with_simd};
use crate::weights::Sinkhorn;

const STREAMS: usize = redlite_model::Sinkhorn::STREAMS;
/// Tokens that take a row of the mixing matrix in one task, while it is in the cache. They divide a chunk.
const TOGETHER: usize = 8;

impl Ops<'_> {
    /// [`Ops::read_streams`] with such weights, or without any for the streams' mean.
    pub(super) fn read_sum(
        &mut self,
        count: usize,
        row: &(dyn Fn(usize) -> usize + Sync),
        norm: &[f32],
        sinkhorn: Option<&Sinkhorn>,
    ) {
        let (shape, isa, room, pool) = (self.model.shape, self.machine.isa, self.chunk_room(), &self.machine.pool);
        let Scratch { hidden: branch, streams, work, .. } = &mut *self.scratch;
        let Streams { all, input, gains } = streams.as_mut().expect("the model has several streams");
        let (width, all) = (shape.residual_width(), &all[..]);
        let streams_of = |token: usize| &all[row(token) * width..][..width];
        let inputs = input.chunks_mut(shape.hidden).zip(branch.chunks_mut(shape.hidden));
        let mut outputs = inputs.zip(gains.chunks_mut(gains_len(STREAMS)));
        // The last of a token's products is the norm's factor.
        let each = sinkhorn.map_or(0, |sinkhorn| sinkhorn.base.len() + 1);
        for first in (0..count).step_by(room) {
            let end = count.min(first + room);
            let products = &mut work.projected[..(end - first).div_ceil(TOGETHER) * each * TOGETHER];
            pool.for_each(products.chunks_mut(TOGETHER).enumerate(), |(task, products)| {
                let weights = sinkhorn.and_then(|sinkhorn| sinkhorn.mix.chunks(width).nth(*task % each));
                for (token, product) in (first + *task / each * TOGETHER..end).zip(products.iter_mut()) {
                    *product = with_simd!(isa, S => match weights {
                        Some(weights) => rows::dot::<S>(streams_of(token), weights),
                        None => rows::rms_factor::<S>(streams_of(token), shape.epsilon),
                    });
                }
            });
            pool.for_each((0..end - first).zip(&mut outputs), |(i, ((input, branch), gains))| {
                let product = |mix: usize| products[(*i / TOGETHER * each + mix) * TOGETHER + *i % TOGETHER];
                gains.fill(1.0);
                let shares = sinkhorn.map_or([(STREAMS as f32).recip(); STREAMS], |sinkhorn| {
                    let mix = |mix: usize| product(mix) * product(each - 1) * sinkhorn.scales[mix] + sinkhorn.base[mix];
                    if sinkhorn.base.len() > STREAMS {
                        set_gains(sinkhorn, gains, |gain| mix(STREAMS + gain));
                    }
                    std::array::from_fn(|stream| rows::sigmoid(mix(stream)) + sinkhorn.epsilon)
                });
                branch.fill(0.0);
                input.fill(0.0);
                with_simd!(isa, S => {
                    for (stream, share) in streams_of(first + *i).chunks(shape.hidden).zip(shares) {
                        rows::add_scaled::<S>(input, share, stream);
                    }
                    rows::rms_norm::<S>(input, norm, shape.epsilon);
                });
            });
        }
    }
}

/// Writes the gain of each stream and then `C`, from the mix for each of those numbers.
fn set_gains(&Sinkhorn { iterations, epsilon, .. }: &Sinkhorn, gains: &mut [f32], mix: impl Fn(usize) -> f32) {
    let mut c: [[f32; STREAMS]; STREAMS] = std::array::from_fn(|from| {
        let scores: [f32; STREAMS] = std::array::from_fn(|to| mix((1 + from) * STREAMS + to));
        let top = scores.into_iter().fold(f32::MIN, f32::max);
        let odds = scores.map(|score| (score - top).exp());
        odds.map(|each| each / odds.iter().sum::<f32>() + epsilon)
    });
    for iteration in 0..iterations {
        if iteration > 0 {
            c = c.map(|row| row.map(|cell| cell / (row.iter().sum::<f32>() + epsilon)));
        }
        let sums: [f32; STREAMS] = std::array::from_fn(|to| c.iter().map(|row| row[to]).sum::<f32>() + epsilon);
        c = c.map(|row| std::array::from_fn(|to| row[to] / sums[to]));
    }
    (0..STREAMS).for_each(|stream| gains[stream] = 2.0 * rows::sigmoid(mix(stream)));
    gains[STREAMS..].copy_from_slice(c.as_flattened());
}

/// Mixes a token's streams, and adds the branch to each.
#[inline(always)]
pub(super) fn spread<S: Simd>(streams: &mut [f32], branch: &[f32], gains: &[f32]) {
    let (hidden, gains) = (branch.len(), &gains[..gains_len(STREAMS)]);
    for at in (0..hidden).step_by(S::LANES) {
        let mut before = [F::<S>::splat(0.0); STREAMS];
        for from in 0..STREAMS {
            before[from] = F::load(&streams[from * hidden + at..]);
        }
        for to in 0..STREAMS {
            let mut sum = F::<S>::load(&branch[at..]) * gains[to];
            for from in 0..STREAMS {
                sum = before[from].mul_add(F::splat(gains[(1 + from) * STREAMS + to]), sum);
            }
            sum.store(&mut streams[to * hidden + at..]);
        }
    }
}
