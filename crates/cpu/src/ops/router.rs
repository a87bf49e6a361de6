//! Chooses each token's experts.

use std::ops::Range;

use redlite_backend::sampling::best;
use redlite_backend::{Error, Result, Routing};

use super::{Ops, rows};
use crate::simd::with_simd;
use crate::weights::Layer;

impl Ops<'_> {
    /// Leaves the normed residual stream ready for the layer's experts.
    pub fn route(&mut self, number: usize, routing: &mut Routing) -> Result<()> {
        let (layer, routed) = (&self.weights.layers[number], &self.model.layers[number].moe.routed);
        let (tokens, top_k) = (self.step.tokens(), self.model.shape.top_k);
        let shared = layer.shared.iter().flat_map(|shared| &shared.matrices[..2]).map(|matrix| matrix.kind);
        self.norm(
            tokens,
            |i| i,
            &layer.moe_norm,
            [routed.gate.kind, routed.up.kind].into_iter().chain(layer.router.input_kind()).chain(shared),
        );

        routing.experts.clear();
        routing.weights.clear();
        for first in (0..tokens).step_by(self.chunk_room()) {
            for chosen in self.choose(layer, first..tokens.min(first + self.chunk_room())) {
                if chosen.len() < top_k {
                    return Err(Error::NotANumber);
                }
                let odds = chosen.iter().map(|&(_, score)| (score - chosen[0].1).exp());
                let total: f32 = odds.clone().sum();
                routing.experts.extend(chosen.iter().map(|&(expert, _)| expert));
                routing.weights.extend(odds.map(|odds| odds / total));
            }
        }
        let (normed, isa) = (&self.scratch.normed, self.machine.isa);
        routing.shared_gates = layer.shared.as_ref().map_or_else(Vec::new, |shared| {
            let score = |token| with_simd!(isa, S => rows::dot::<S>(normed.floats(token), &shared.scalar_gate));
            self.machine.pool.map(0..tokens, |token| rows::sigmoid(score(token)))
        });
        Ok(())
    }

    /// The best experts and their scores for some rows of `normed`, at most a chunk.
    fn choose(&mut self, layer: &Layer, rows: Range<usize>) -> Vec<Vec<(u32, f32)>> {
        let (shape, count) = (self.model.shape, rows.len());
        let width = self.project(rows, &[layer.router]);
        self.machine
            .pool
            .map(self.scratch.projected.chunks(width).take(count), |scores| best(&scores[..shape.experts], shape.top_k))
    }

    /// Guesses a layer's experts before those of the layer below have run, by routing the residual stream as it is now.
    /// Gives them the likeliest first.
    pub fn guess_experts(&mut self, number: usize) -> Vec<u32> {
        let (layer, tokens) = (&self.weights.layers[number], self.step.tokens());
        // An even sample of a long prompt finds the popular experts, which are all that there is time to read.
        let sample = tokens.min(64);
        self.norm(sample, |i| i * tokens / sample, &layer.moe_norm, layer.router.input_kind());
        let chosen = self.choose(layer, 0..sample);
        let mut votes = vec![0.0; self.model.shape.experts];
        for (rank, &(expert, _)) in chosen.iter().flat_map(|chosen| chosen.iter().enumerate()) {
            votes[expert as usize] += 1.0 / (1 + rank) as f32;
        }
        let count = votes.iter().filter(|&&votes| votes > 0.0).count();
        best(&votes, count).into_iter().map(|(expert, _)| expert).collect()
    }
}
