//! Whole models.

use redlite_gguf::BlockType;
use redlite_oracle::Oracle;
use redlite_synth::{Architecture, Mix, Random, Size, Spec, TensorLayout};

use crate::*;

#[test]
fn a_dense_network_is_the_sum_of_its_slices() {
    // The down matrix is a band of rows and a part of one, in two slices and a part of one. Some sets pack the grid type.
    for (hidden, kind) in [(160, BlockType::Q6_K), (256, BlockType::IQ2_XXS)] {
        let size = Size { layers: 1, hidden, ffn_width: 4352, ..Size::MICRO };
        let spec = Spec { size, types: vec![("ffn_", kind)], ..Spec::qwen3() };
        for isa in Isa::available() {
            with_subject(isa, |subject| subject.assert_model(&spec, 40));
        }
    }
}

#[test]
fn qwen3next_over_enough_pages_to_split_attention() {
    let size = Size { context: 512, ..Size::MICRO };
    let spec = Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() };
    for isa in Isa::available() {
        with_subject(isa, |subject| subject.assert_model(&spec, 270));
    }
}

#[test]
fn windows_and_indexers_drop_the_same_tokens_on_every_instruction_set() {
    let size = Size { experts: 2, heads: 7, index_budget: 80, ..Size::MICRO };
    for spec in [Spec::gpt_oss(), Spec::qwen4exp()] {
        for isa in Isa::available() {
            with_subject(isa, |subject| subject.assert_model(&Spec { size, ..spec.clone() }, 130));
        }
    }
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
        assert_eq!(model.moes().next().unwrap().router.matrix.kind, router);
        let tokens = Random::new(1).tokens(120, model.shape.vocab);
        for isa in Isa::available() {
            let mut backend = load(isa, &model, &options(false));
            let conversation = Conversation::new(&mut *backend, tokens.len()).unwrap();
            let [alone, together] = [1, tokens.len()].map(|chunk| {
                let routed = tokens.chunks(chunk).map(|tokens| {
                    harness::begin(&mut *backend, &[Span { outputs: 0, ..conversation.span(tokens) }]).unwrap();
                    backend.route(FIRST_MOE).unwrap()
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
fn a_scale_tensor_multiplies_its_matrix_or_each_expert() {
    for (i, architecture) in Architecture::ALL.into_iter().enumerate() {
        for kind in [BlockType::Q8_0, BlockType::F32] {
            let layout = TensorLayout {
                fused_gate_up: i % 2 == 1 && architecture != Architecture::GptOss,
                ..TensorLayout::default()
            };
            let spec = Spec { architecture, size: Size::MICRO, mix: Mix::All(kind), layout, ..Spec::qwen3next() };
            let models = harness::with_and_without_scales(&spec).unwrap();
            assert_eq!(models.each_ref().map(Model::has_scales), [true, false]);

            let tokens = Random::new(1).tokens(41, spec.size.vocab);
            let [scaled, plain] = models.each_ref().map(|model| Oracle::new(model).logits(&tokens[..3]).unwrap());
            assert!(plain == scaled, "the oracle on {architecture:?} in {kind}");
            for exact in [false, true] {
                let [scaled, plain] = models
                    .each_ref()
                    .map(|model| logits(&mut *load(fastest(), model, &options(exact)), model, &tokens, 40));
                assert!(plain == scaled, "{architecture:?} in {kind}, exact {exact}");
            }
        }
    }
}
