//! One trace of routing, replayed: a backend's cache must miss as often as the policy alone does in as many slots.
//!
//! Backends round differently, so the same tokens need not route alike. Here each expert's score is one coordinate of
//! the residual stream, no block adds to that stream, and a token's embedding raises the coordinates of its experts.

use redlite_backend::{Backend, Input, KvType, Span};
use redlite_experts::{Cache, Policy};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Random, Size};

use super::fixtures::{MICRO, hybrid};
use super::suite::Suite;
use crate::Result;
use crate::harness::{self, Conversation, open};

const LAYERS: usize = 4;
const EXPERTS: usize = 64;
const TOP_K: usize = 3;
const HIDDEN: usize = LAYERS * EXPERTS;
/// Tokens after which other experts become the popular ones.
const TOPIC_TOKENS: usize = 150;
/// Counts of steps, and their tokens: prompts, decoding, and steps as of three streams.
const STEPS: [(usize, usize); 5] = [(1, 48), (200, 1), (20, 3), (1, 48), (100, 1)];
const TOLERANCE: f64 = 0.1;

/// Each layer's experts.
type Token = [Vec<u32>; LAYERS];

/// It has no long run of zeros, for which a file is refused as unfinished: blocks lose only their scales.
fn model() -> Result<Model> {
    let size = Size { layers: LAYERS, hidden: HIDDEN, experts: EXPERTS, top_k: TOP_K, ..MICRO };
    let mut draft = hybrid(size).draft();
    for tensor in &mut draft.tensors {
        if ["attn_output", "ssm_out", "ffn_down"].iter().any(|role| tensor.name.contains(role)) {
            tensor.data.chunks_mut(BlockType::Q8_0.bytes_for(32)).for_each(|block| block[..2].fill(0));
        }
    }
    for layer in 0..LAYERS {
        let router = draft.tensor(&format!("blk.{layer}.ffn_gate_inp.weight"));
        let weights =
            (0..EXPERTS * HIDDEN).map(|at| if at % HIDDEN == layer * EXPERTS + at / HIDDEN { 1.0 } else { 1e-3 });
        (router.kind, router.data) = (BlockType::F32, weights.flat_map(f32::to_le_bytes).collect());
    }
    open(&draft)
}

/// Most choices are among the popular experts, of which later layers have more.
fn trace() -> Vec<Token> {
    let (mut random, tokens) = (Random::new(7), STEPS.iter().map(|(steps, tokens)| steps * tokens).sum());
    let mut choose = |token: usize, layer: usize| {
        let mut chosen = Vec::new();
        while chosen.len() < TOP_K {
            let among = if random.below(4) > 0 { 4 + 6 * layer } else { EXPERTS };
            let rank = random.below(among);
            let expert = ((rank + 3 * (token / TOPIC_TOKENS)) * 5 % EXPERTS) as u32;
            if !chosen.contains(&expert) {
                chosen.push(expert);
            }
        }
        chosen
    };
    (0..tokens).map(|token| std::array::from_fn(|layer| choose(token, layer))).collect()
}

fn steps(mut trace: &[Token]) -> impl Iterator<Item = &[Token]> {
    let lengths = STEPS.into_iter().flat_map(|(steps, tokens)| std::iter::repeat_n(tokens, steps));
    lengths.map_while(move |tokens| trace.split_off(..tokens))
}

/// The misses of a bare cache.
fn expected(trace: &[Token], slots: usize, policy: Policy) -> u64 {
    let cache = Cache::new(&[0; LAYERS], EXPERTS, &[slots], policy);
    for (step, layer) in steps(trace).flat_map(|step| (0..LAYERS).map(move |layer| (step, layer))) {
        let mut chosen: Vec<_> = step.iter().flat_map(|token| &token[layer]).copied().collect();
        cache.record(layer, &chosen, TOP_K);
        chosen.sort_by_key(|&expert| (cache.find(layer, expert).is_none(), expert));
        chosen.dedup();
        chosen.chunks(slots).for_each(|some| drop(cache.prepare(layer, some).expect("they fit").commit()));
    }
    cache.counters().misses
}

/// Runs the trace, and says whether it was followed.
fn run(model: &Model, backend: &mut dyn Backend, trace: &[Token]) -> Result<bool> {
    let (mut conversation, mut is_followed) = (Conversation::new(backend, trace.len())?, true);
    for step in steps(trace) {
        let mut embeddings = vec![0.0; step.len() * HIDDEN];
        for (token, row) in step.iter().zip(embeddings.chunks_mut(HIDDEN)) {
            for (chosen, part) in token.iter().zip(row.chunks_mut(EXPERTS)) {
                chosen.iter().for_each(|&expert| part[expert as usize] = 1.0);
            }
        }
        let span = Span { input: Input::Embeddings(&embeddings), outputs: 1, ..conversation.span(&[]) };
        // A backend may skip the last blocks for tokens that need no logits, unless their residual stream is kept.
        harness::begin(backend, &[span])?;
        backend.run(model.trunk())?;
        harness::finish(backend, 1)?;
        conversation.position += step.len();
        let last = backend.last_experts()?;
        let is_wanted = |(found, chosen): (&[u32], &Vec<u32>)| chosen.iter().all(|expert| found.contains(expert));
        is_followed &= last.len() == LAYERS * TOP_K && last.chunks(TOP_K).zip(&step[step.len() - 1]).all(is_wanted);
    }
    Ok(is_followed)
}

pub fn replay(suite: &mut Suite) -> Result<()> {
    let (model, trace) = (model()?, trace());
    suite.each(&model, &[KvType::F32], |suite, backend| {
        let plan = backend.plan();
        let slots = plan.vram.unwrap_or(plan.host).expert_slots;
        suite.require(slots < LAYERS * EXPERTS, || "the replay needs a cache that not all experts fit".into());
        let is_followed = run(&model, backend, &trace)?;
        suite.require(is_followed, || "the routers did not choose the experts of the trace".into());
        let [found, expected] = [backend.expert_stats().misses, expected(&trace, slots, Policy::default())];
        let what = format!("{found} misses in {slots} slots, where the policy has {expected}");
        suite.rows(&what, &[vec![found as f32]], &[vec![expected as f64]], [TOLERANCE; 2]);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evicting_the_least_recently_used_would_fail() {
        let [lru, policy] =
            [Policy { half_life: 0.01 }, Policy::default()].map(|policy| expected(&trace(), 64, policy));
        assert!(lru as f64 > (1.0 + TOLERANCE) * policy as f64, "{lru} against {policy}");
    }
}
