//! Every block type and many shapes.

use redlite_cuda::Restrictions;
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_oracle::{Oracle, widen};
use redlite_synth::{Architecture, Mix, Random, Size, Spec};

use crate::{Conversation, SMALL_GPU, WHOLE_GPU, assert_near, error, load, logits, no_gpu, options, run};

#[test]
fn every_type_multiplies_as_the_oracle_does() {
    if no_gpu() {
        return;
    }
    for &kind in BlockType::ALL {
        // An odd number of blocks leaves rows unaligned and, where blocks are short, a part of a step.
        let hidden = if kind.block_len() == 256 { 768 } else { 352 };
        let size = Size { layers: 1, hidden, vocab: 301, experts: 2, ..Size::MICRO };
        let file = Spec { size, mix: Mix::All(kind), ..Spec::granitemoe() }.temp();
        let model = Model::open(file.path()).unwrap();
        assert_eq!(model.head.kind, kind);
        let input = Random::new(1).floats(120 * hidden, 1.0);
        let product = |x| Oracle::new(&model).multiply(&model.head, &widen(x)).unwrap();
        let truth: Vec<_> = input.chunks(hidden).flat_map(product).collect();
        // With eight multiprocessors, blocks take 16 or 32 tokens; on an older GPU they share each tile's columns.
        let middling = |gpu| Restrictions { multiprocessors: Some(8), ..gpu };
        for (gpu, exact, counts) in [
            (WHOLE_GPU, true, &[2][..]),
            (WHOLE_GPU, false, &[1, 11]),
            (SMALL_GPU, false, &[1, 3, 11, 70]),
            (middling(WHOLE_GPU), false, &[1, 11, 40]),
            (middling(SMALL_GPU), false, &[120, 11, 40]),
        ] {
            let mut backend = load(gpu, &model, &options(exact));
            for tokens in counts {
                let found = backend.multiply(&model.head, &input[..tokens * hidden]).unwrap();
                let error = error(&found, &truth[..tokens * size.vocab]);
                assert!(error < if exact { 1e-6 } else { 1e-3 }, "{kind}, {tokens} tokens, exact {exact}: {error}");
            }
        }
    }
}

/// Decoding, a short step and a long one, on a GPU of either size.
fn check(spec: &Spec, count: usize) {
    let file = spec.temp();
    let model = Model::open(file.path()).unwrap();
    let tokens = Random::new(spec.seed).tokens(count, model.shape.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    for (gpu, exact) in [(WHOLE_GPU, true), (WHOLE_GPU, false), (SMALL_GPU, false)] {
        let mut backend = load(gpu, &model, &options(exact));
        for (chunk, count) in [(1, 6), (3, 9), (5, 10), (64, count)] {
            let found = logits(&mut *backend, &model, &tokens[..count], chunk);
            assert_near(&found, &truth[..count], exact, &format!("{spec:?} on {gpu:?} by {chunk}, exact {exact}"));
        }
    }
}

#[test]
fn any_type_serves_in_any_tensor() {
    if no_gpu() {
        return;
    }
    check(&Spec::qwen3next(), 20);
    check(&Spec::granitemoe(), 20);
    check(&Spec { architecture: Architecture::Qwen35Moe, ..Spec::qwen3next() }, 20);
    for seed in 1..=6 {
        check(&Spec { mix: Mix::Every, seed, ..Spec::qwen3next() }, 12);
    }
}

#[test]
fn unusual_shapes_match_the_oracle() {
    if no_gpu() {
        return;
    }
    let micro = Size { vocab: 267, ..Size::MICRO };
    for size in [
        micro,
        Size {
            hidden: 96,
            heads: 6,
            kv_heads: 2,
            head_dim: 128,
            state_dim: 96,
            value_heads: 3,
            shared_width: 160,
            ..micro
        },
        Size {
            heads: 3,
            kv_heads: 3,
            head_dim: 96,
            state_dim: 256,
            expert_width: 96,
            experts: 130,
            top_k: 35,
            ..micro
        },
        Size { heads: 8, head_dim: 256, state_dim: 128, key_heads: 2, value_heads: 2, experts: 5, top_k: 5, ..micro },
    ] {
        check(&Spec { size, ..Spec::qwen3next() }, 40);
        check(&Spec { size, ..Spec::granitemoe() }, 10);
    }
}

#[test]
fn the_widths_of_the_80b_match_the_oracle() {
    if no_gpu() {
        return;
    }
    check(&Spec { size: Size::WIDE, ..Spec::qwen3next() }, 24);
}

#[test]
fn long_prompts_and_deep_decoding_match_the_oracle() {
    if no_gpu() {
        return;
    }
    let file = Spec { size: Size { heads: 4, head_dim: 64, ..Size::MICRO }, ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    let tokens = Random::new(3).tokens(1210, model.shape.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    for gpu in [WHOLE_GPU, SMALL_GPU] {
        let mut backend = load(gpu, &model, &options(false));
        let mut conversation = Conversation::new(&mut *backend, tokens.len());
        for end in [150, 1200] {
            let span = conversation.span(&tokens[conversation.position..end], 40, &[]);
            assert_near(&run(&mut *backend, &model, &[span]).unwrap(), &truth[end - 40..end], false, "a prompt");
            conversation.position = end;
        }
        assert_near(&conversation.feed(&mut *backend, &model, &tokens[1200..], 1), &truth[1200..], false, "decoding");
    }
}
