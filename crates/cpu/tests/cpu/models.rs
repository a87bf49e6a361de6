//! Whole models.

use redlite_gguf::BlockType;
use redlite_oracle::Oracle;
use redlite_synth::{Mix, Random, Size, Spec, TempModel};

use crate::*;

fn check(spec: &Spec, tokens: usize) {
    let file = spec.temp();
    let model = Model::open(file.path()).unwrap();
    let tokens = Random::new(1).tokens(tokens, model.shape.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    for isa in Isa::available() {
        for (exact, bound) in [(true, 2e-5), (false, 0.06)] {
            let mut backend = load(isa, &model, &options(exact));
            for chunk in [1, 37] {
                let found = logits(&mut *backend, &model, &tokens, chunk);
                let mut errors: Vec<_> = found.iter().zip(&truth).map(|(found, truth)| error(found, truth)).collect();
                errors.sort_by(f64::total_cmp);
                // Rounding can flip a token's experts, so only exact arithmetic is held to its worst token.
                let judged = errors[if exact { errors.len() - 1 } else { errors.len() / 2 }];
                assert!(judged < bound, "{}, exact {exact}, chunk {chunk}: {judged}", isa.name());
            }
        }
    }
}

#[test]
fn qwen3next_with_every_type() {
    check(&Spec { size: Size::TINY, mix: Mix::Every, ..Spec::qwen3next() }, 12);
}

#[test]
fn qwen3next_over_enough_pages_to_split_attention() {
    let size = Size { layers: 2, attention_every: 2, context: 512, ..Size::MICRO };
    check(&Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }, 270);
}

/// One attention layer, with weights of one type, and enough tokens to fill six pages.
fn one_layer(kind: BlockType) -> (TempModel, Model, Vec<u32>) {
    let size = Size { layers: 1, head_dim: 64, context: 512, ..Size::MICRO };
    let file = Spec { size, mix: Mix::All(kind), ..Spec::granitemoe() }.temp();
    let model = Model::open(file.path()).unwrap();
    let tokens = Random::new(1).tokens(420, model.shape.vocab);
    (file, model, tokens)
}

#[test]
fn a_prompt_attends_to_earlier_pages_nearly_as_decoding_does() {
    let (_file, model, tokens) = one_layer(BlockType::F32);
    for isa in Isa::available() {
        for kv8 in [false, true] {
            let mut backend = load(isa, &model, &Options { kv8, ..options(false) });
            let [decoded, read] = [1, 35].map(|chunk| logits(&mut *backend, &model, &tokens, chunk));
            let errors = read.iter().zip(&decoded).map(|(found, truth)| error(found, &redlite_oracle::widen(truth)));
            let worst = errors.fold(0.0, f64::max);
            assert!(worst < 2e-4, "{}, kv8 {kv8}: {worst}", isa.name());
        }
    }
}

#[test]
fn a_draft_has_the_bits_of_decoding_and_a_prompt_the_same_bits_wherever_it_is_cut() {
    for (kind, chunks) in
        [(BlockType::Q8_0, &[1, 3, 7, 16][..]), (BlockType::BF16, &[1, 16]), (BlockType::Q8_0, &[21, 35])]
    {
        let (_file, model, tokens) = one_layer(kind);
        let mut backend = load(fastest(), &model, &options(false));
        let first = logits(&mut *backend, &model, &tokens, chunks[0]);
        for &chunk in &chunks[1..] {
            assert!(logits(&mut *backend, &model, &tokens, chunk) == first, "{kind}, {chunk} tokens at a time");
        }
    }
}

#[test]
fn many_tokens_among_many_experts_are_routed_as_each_is_alone() {
    for (router, narrows) in [(BlockType::F32, false), (BlockType::F32, true), (BlockType::F16, false)] {
        let size = Size { layers: 1, experts: 200, top_k: 10, ..Size::MICRO };
        let types = vec![("ffn_gate_inp", router)];
        let mut draft = Spec { size, mix: Mix::All(BlockType::Q8_0), types, ..Spec::qwen3next() }.draft();
        if narrows {
            draft.tensor("blk.0.ffn_gate_inp.weight").data.chunks_mut(4).for_each(|weight| weight[..2].fill(0));
        }
        let file = draft.temp();
        let model = Model::open(file.path()).unwrap();
        assert_eq!(model.layers[0].moe.router.kind, router);
        let tokens = Random::new(1).tokens(120, model.shape.vocab);
        for isa in Isa::available() {
            let mut backend = load(isa, &model, &options(false));
            let sequence = Sequence::new(&mut *backend, tokens.len());
            let [alone, together] = [1, tokens.len()].map(|chunk| {
                let routed = tokens.chunks(chunk).map(|tokens| {
                    backend.begin(&[Span { outputs: 0, ..sequence.span(tokens, &[]) }]).unwrap();
                    backend.route(0).unwrap();
                    backend.read_routing().unwrap()
                });
                routed.flat_map(|routing| routing.experts.into_iter().zip(routing.weights)).collect::<Vec<_>>()
            });
            assert!(alone == together, "{router} on {}", isa.name());
        }
    }
}

#[test]
fn half_precision_weights_stay_near_the_oracle_in_a_prompt() {
    for kind in [BlockType::F16, BlockType::BF16] {
        let file = Spec { size: Size::MICRO, mix: Mix::All(kind), ..Spec::qwen3next() }.temp();
        let model = Model::open(file.path()).unwrap();
        let tokens = Random::new(1).tokens(40, model.shape.vocab);
        let truth = Oracle::new(&model).logits(&tokens).unwrap();
        for isa in Isa::available() {
            let found = logits(&mut *load(isa, &model, &options(false)), &model, &tokens, 40);
            let near = found.iter().zip(&truth).filter(|(found, truth)| error(found, truth) < 1e-3).count();
            assert!(near >= 36, "{kind} on {}: {near}", isa.name());
        }
    }
}

#[test]
fn granitemoe() {
    check(&Spec { size: Size::MICRO, mix: Mix::All(BlockType::Q5_1), ..Spec::granitemoe() }, 70);
}

#[test]
fn weights_that_are_not_numbers_are_an_error() {
    let mut draft = Spec { size: Size::MICRO, mix: Mix::All(BlockType::F32), ..Spec::qwen3next() }.draft();
    draft.tensor("blk.0.attn_qkv.weight").data[..4].copy_from_slice(&f32::NAN.to_le_bytes());
    let file = draft.temp();
    let model = Model::open(file.path()).unwrap();
    let mut backend = load(fastest(), &model, &options(false));
    let sequence = Sequence::new(&mut *backend, 1);
    assert!(matches!(
        step(&mut *backend, &model, &[sequence.span(&[5], &[])]),
        Err(redlite_backend::Error::NotANumber)
    ));
}
