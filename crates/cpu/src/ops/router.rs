//! Chooses each token's experts.

use redlite_backend::Routing;
use redlite_backend::sampling::best;
use redlite_gguf::BlockType;
use redlite_model::Weighting;

use super::Ops;
use crate::matmul::{CHOSEN_ROWS, Input, Weights, multiply_chosen};
use crate::rows;
use crate::simd::{Simd, with_simd};
use crate::weights::{Block, Moe};

/// Where a router's product is in 16 bits, it only makes a short list, which is then scored in floats. The list has
/// this many places beyond the experts to be chosen. Rounding moves a score by some 2e-4 of the scores' spread, and the
/// list loses an expert only if this many more lie as close as that.
const SPARE_PLACES: usize = 4;
/// The list is worth making if it is at most this share of the experts.
const LISTED_SHARE: usize = 8;

/// What one token chose.
struct Choice {
    /// The best first, with their scores.
    experts: Vec<(u32, f32)>,
    shared_gate: Option<f32>,
}

impl Ops<'_> {
    /// Leaves the normed residual stream ready for the experts.
    pub fn route(&mut self, (block, moe): (&Block, &Moe)) -> Routing {
        let (tokens, room, mut routing) = (self.batch.tokens(), self.chunk_room(), Routing::default());
        for first in (0..tokens).step_by(room) {
            for Choice { mut experts, shared_gate } in
                self.choose((block, moe), room.min(tokens - first), |i| first + i)
            {
                // Scores that are not numbers spoil this token's logits alone, and fail whoever draws from them.
                if experts.len() < moe.top_k {
                    experts = (0..moe.top_k as u32).map(|expert| (expert, f32::NAN)).collect();
                }
                routing.experts.extend(experts.iter().map(|&(expert, _)| expert));
                let odds = experts.iter().map(|&(_, score)| odds(moe.weighting, score, experts[0].1));
                let total: f32 = odds.clone().sum();
                routing.weights.extend(odds.map(|odds| odds / total.max(f32::MIN_POSITIVE) * moe.total_weight));
                routing.shared_gates.extend(shared_gate);
            }
        }
        let shared = moe.shared.iter().flat_map(|shared| &shared.matrices[..2]).map(|matrix| matrix.kind);
        self.norm(tokens, |i| i, &block.norm, [moe.routed.gate.kind, moe.routed.up.kind].into_iter().chain(shared));
        routing
    }

    /// Routes `count` rows of the residual stream, at most a chunk.
    fn choose(
        &mut self,
        (block, moe): (&Block, &Moe),
        count: usize,
        row: impl Fn(usize) -> usize + Sync,
    ) -> Vec<Choice> {
        let (isa, router) = (self.machine.isa, moe.router);
        let places = (moe.top_k + SPARE_PLACES).next_multiple_of(CHOSEN_ROWS);
        let is_by_score = moe.choice_bias.is_empty() && moe.table.is_empty();
        let lists = is_by_score && Input::pairs(self.machine, router.kind) && places * LISTED_SHARE <= moe.experts;
        // Exact scores and the shared expert's gate take the floats as they are.
        let rounded_for = (lists || !router.kind.is_float()).then_some(router.kind);
        self.norm(count, &row, &block.norm, rounded_for.into_iter().chain([BlockType::F32]));
        let width = self.project(count, &[router]);
        let ids = &self.batch.ids;
        let (normed, weights) = (&self.scratch.work.normed, (self.weights.arena.get(router), &moe.router_bias[..]));
        self.machine.pool.map(self.scratch.work.projected.chunks_mut(width).take(count).enumerate(), |(i, scores)| {
            rows::add_bias(scores, &moe.router_bias);
            let (scores, input) = (&scores[..moe.experts], normed.floats(i));
            let experts = match lists {
                true => with_simd!(isa, S => best_of::<S>(&short_list(scores, places), weights, input, moe.top_k)),
                false if is_by_score => best(scores, moe.top_k),
                false => listed_or_biased(moe, scores, ids[row(i)]),
            };
            let gate = |gate: &Vec<f32>| rows::sigmoid(with_simd!(isa, S => rows::dot::<S>(input, gate)));
            Choice {
                experts,
                shared_gate: moe.shared.as_ref().map(|shared| shared.scalar_gate.as_ref().map_or(1.0, gate)),
            }
        })
    }

    /// Predicts a mixture's experts before those of the one below have run, by routing the residual stream as it is now,
    /// or what the hyper-connection of the one below has made of several. Gives them the likeliest first.
    pub fn predict_experts(&mut self, (block, moe): (&Block, &Moe)) -> Vec<u32> {
        let tokens = self.batch.tokens();
        // An even sample of a long prompt finds the popular experts, which are all that there is time to read.
        let sample = tokens.min(64);
        let chosen = self.choose((block, moe), sample, |i| i * tokens / sample);
        let mut votes = vec![0.0; moe.experts];
        for (rank, &(expert, _)) in chosen.iter().flat_map(|chosen| chosen.experts.iter().enumerate()) {
            votes[expert as usize] += 1.0 / (1 + rank) as f32;
        }
        let count = votes.iter().filter(|&&votes| votes > 0.0).count();
        best(&votes, count).into_iter().map(|(expert, _)| expert).collect()
    }
}

/// What an expert is weighed in proportion to. `top` is the best score.
fn odds(weighting: Weighting, score: f32, top: f32) -> f32 {
    match weighting {
        Weighting::Softmax => (score - top).exp(),
        Weighting::Sigmoid => rows::sigmoid(score),
        Weighting::SqrtSoftplus => rows::softplus(score).sqrt(),
    }
}

/// The experts of a router that does not choose by score alone, with their scores.
fn listed_or_biased(moe: &Moe, scores: &[f32], id: u32) -> Vec<(u32, f32)> {
    let with_score = |expert: u32| (expert, scores[expert as usize]);
    if let Some(listed) = moe.listed(id) {
        return listed.iter().copied().map(with_score).collect();
    }
    let biased = scores.iter().zip(&moe.choice_bias).map(|(&score, bias)| odds(moe.weighting, score, 0.0) + bias);
    best(&Vec::from_iter(biased), moe.top_k).into_iter().map(|(expert, _)| with_score(expert)).collect()
}

/// The experts with about the highest scores, in the order of their numbers. It has no branches to mispredict.
#[inline(always)]
fn short_list(scores: &[f32], places: usize) -> Vec<u32> {
    // A key orders as its score does, but for its last bits, which make the lower of two equal experts win.
    let last_bits = scores.len().next_power_of_two() as u32 - 1;
    let mut keys = vec![0; scores.len()];
    for (expert, (key, score)) in keys.iter_mut().zip(scores).enumerate() {
        let bits = score.to_bits();
        *key = ((bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)) | last_bits) - expert as u32;
    }
    let (mut list, mut ceiling) = (vec![0; places], u32::MAX);
    for place in &mut list {
        let mut gap = u32::MAX;
        for &key in &keys {
            gap = gap.min(ceiling.wrapping_sub(key));
        }
        let key = ceiling.wrapping_sub(gap);
        (*place, ceiling) = (!key & last_bits, key.wrapping_sub(1));
    }
    list.sort_unstable();
    list
}

/// [`best`] of the exact scores of some experts.
#[inline(always)]
fn best_of<S: Simd>(list: &[u32], (router, bias): (Weights, &[f32]), input: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut scores = Vec::with_capacity(list.len());
    for some in list.as_chunks().0 {
        scores.extend(multiply_chosen::<S>(router, some, input));
    }
    for (score, &expert) in scores.iter_mut().zip(list) {
        *score += bias.get(expert as usize).unwrap_or(&0.0);
    }
    best(&scores, count).into_iter().map(|(place, score)| (list[place as usize], score)).collect()
}

#[cfg(test)]
mod tests {
    use redlite_synth::Random;

    use super::*;

    #[test]
    fn the_short_list_has_the_highest_scores_and_the_lower_of_equals() {
        for experts in [16, 100, 512] {
            // Many are equal, and the others are far apart.
            let scores: Vec<_> = Random::new(1).floats(experts, 40.0).iter().map(|x| x.round() - 30.5).collect();
            let mut truth: Vec<_> = best(&scores, 16).into_iter().map(|(expert, _)| expert).collect();
            truth.sort_unstable();
            assert_eq!(short_list(&scores, 16), truth);
        }
    }
}
