//! The families with arithmetic of their own, with far fewer kernels to compile than their cases of the suite.

use redlite_backend::{Memory, Snapshot, Split};
use redlite_oracle::Oracle;
use redlite_synth::Random;

use crate::*;

const TOKENS: usize = 200;

/// A prompt with a snapshot inside it, short steps from that, and more of the prompt; on a card that shares its misses
/// with the CPU.
fn follows_the_oracle(spec: Spec, size: Size, exact: bool) {
    // Every expert is chosen, so that rounding cannot change which.
    let size = Size { layers: 2, head_dim: 64, experts: 4, top_k: if exact { 2 } else { 4 }, ..size };
    let [model, _] = harness::with_and_without_scales(&Spec { size, mix: Mix::All(BlockType::Q8_0), ..spec }).unwrap();
    let tokens = Random::new(1).tokens(TOKENS, size.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    let cache = exact.then_some(model.routed_expert_bytes() * 3 / 4);
    let mut backend = load_as(polling, &model, &Options { cache, split: Split::Even, ..options(exact) });
    let (conversation, into) = (Conversation::new(&mut backend, TOKENS).unwrap(), backend.new_state().unwrap());
    let snapshots = &[Snapshot { after: 141, into }];
    let prompt = Span { snapshots, outputs: 1, ..conversation.span(&tokens[..170]) };
    let later = [141..142, 142..145, 145..TOKENS].map(|some| Span {
        position: some.start,
        before: redlite_model::Preceding::of(&tokens[..some.start]),
        state: into,
        outputs: 1,
        ..conversation.span(&tokens[some])
    });
    for (span, end) in [prompt].into_iter().chain(later).zip([170, 142, 145, TOKENS]) {
        let found = error(&harness::step(&mut backend, &model, &[span]).unwrap()[0], &truth[end - 1]);
        assert!(found < if exact { 2e-5 } else { 1e-2 }, "token {end}, exact {exact}: {found}");
    }
    assert!(!exact || backend.expert_stats().offloaded > 0);
}

#[test]
#[ignore = "compiles many kernels"]
fn gpt_oss_goes_round_its_ring() {
    if !skipped() {
        // A row of the router is more than a workgroup takes at once.
        let types = vec![("up_exps", BlockType::MXFP4), ("ffn_gate_inp", BlockType::F16)];
        follows_the_oracle(Spec { types, ..Spec::gpt_oss() }, Size { hidden: 2080, ..Size::MICRO }, true);
        if has_matrices() {
            follows_the_oracle(Spec::gpt_oss(), Size::MICRO, false);
        }
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn flash_next_sees_what_its_indexer_chooses() {
    if !skipped() {
        let types = vec![("hc_attn_down", BlockType::BF16), ("hc_attn", BlockType::F32), ("up_exps", BlockType::Q2_0)];
        follows_the_oracle(Spec { types, ..Spec::qwen4exp() }, Size::MICRO, true);
    }
}
