//! Whole models.

use redlite_gguf::BlockType;
use redlite_oracle::Oracle;
use redlite_synth::{Mix, Random, Size, Spec};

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

#[test]
fn attention_in_integers_is_nearly_as_close_to_exact_arithmetic_as_f16_pages_allow() {
    for head_dim in [64, 256] {
        let size = Size { layers: 1, head_dim, context: 512, ..Size::MICRO };
        let file = Spec { size, mix: Mix::All(BlockType::F32), ..Spec::granitemoe() }.temp();
        let model = Model::open(file.path()).unwrap();
        let tokens = Random::new(1).tokens(420, model.shape.vocab);
        let truth = logits(&mut *load(fastest(), &model, &options(true)), &model, &tokens, 35);
        let mean_error = |isa| {
            let found = logits(&mut *load(isa, &model, &options(false)), &model, &tokens, 35);
            let errors = found.iter().zip(&truth).map(|(found, truth)| error(found, &redlite_oracle::widen(truth)));
            errors.sum::<f64>() / tokens.len() as f64
        };
        // The portable kernels, which come last, multiply the F16 numbers as floats.
        let errors: Vec<_> = Isa::available().into_iter().map(mean_error).collect();
        assert!(errors.iter().all(|&error| error < 2e-4 && error < 2.0 * errors[errors.len() - 1]), "{errors:?}");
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
