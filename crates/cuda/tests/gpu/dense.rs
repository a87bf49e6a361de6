//! What dense models ask of the kernels: very wide matrices, and inner activations of any size.

use redlite_gguf::BlockType::{self, F16, Q6_K};
use redlite_model::Op;
use redlite_oracle::{Oracle, widen};
use redlite_synth::{Mix, Random, Size, Spec, random_blocks};
use redlite_verify::harness::{self, Conversation, error, logits, open};

use crate::{SMALL_GPU, WHOLE_GPU, load, no_gpu, options};

/// Multiplies by a down matrix of this type and shape.
fn check_down(kind: BlockType, hidden: usize, ffn_width: usize, counts: &[usize]) {
    let size = Size { layers: 1, hidden, ffn_width, ..Size::MICRO };
    let model = open(&Spec { size, mix: Mix::All(kind), ..Spec::qwen3() }.draft()).unwrap();
    let Op::Ffn(ffn) = &model.blocks[1].op else { panic!("the model is dense") };
    assert_eq!(ffn.down.kind, kind);
    let input = Random::new(1).floats(counts[counts.len() - 1] * ffn_width, 1.0);
    let product = |x| Oracle::new(&model).multiply(&ffn.down, &widen(x)).unwrap();
    let truth: Vec<_> = input.chunks(ffn_width).flat_map(product).collect();
    for (gpu, exact) in [(WHOLE_GPU, false), (SMALL_GPU, false), (SMALL_GPU, true)] {
        let mut backend = load(gpu, &model, &options(exact));
        for tokens in counts {
            let found = backend.multiply(&ffn.down, &input[..tokens * ffn_width]).unwrap();
            let error = error(&found, &truth[..tokens * hidden]);
            assert!(error < if exact { 2e-6 } else { 1e-3 }, "{kind}, {tokens} tokens, exact {exact}: {error}");
        }
    }
}

#[test]
fn every_type_multiplies_in_slices() {
    if no_gpu() {
        return;
    }
    for &kind in BlockType::ALL {
        // An odd number of blocks leaves rows unaligned, and the last slice short.
        check_down(kind, 96, 8192 + kind.block_len().max(32), &[1, 3, 11]);
    }
}

#[test]
fn a_few_tokens_meet_a_large_matrix_in_the_gemm() {
    if no_gpu() {
        return;
    }
    check_down(Q6_K, 1536, 25_600, &[1, 2, 5]);
}

/// Only in a model this wide does the FFN's last kernel norm a single token for the next block.
#[test]
fn a_wide_model_keeps_its_bits_when_set_aside() {
    if no_gpu() {
        return;
    }
    let model = open(&Spec { size: Size { hidden: 5120, ..Size::MICRO }, ..Spec::qwen3() }.draft()).unwrap();
    let mut backend = load(WHOLE_GPU, &model, &options(false));
    for tokens in [&[5][..], &[5, 6, 7]] {
        let conversation = Conversation::new(&mut *backend, tokens.len()).unwrap();
        let found = harness::set_aside(&mut *backend, &model, &[conversation.span(tokens)], &[2], &mut |_| Ok(()));
        assert_eq!(found.unwrap(), logits(&mut *backend, &model, tokens, tokens.len()).unwrap());
    }
}

#[test]
fn inner_activations_beyond_the_range_of_halves_stay_right() {
    if no_gpu() {
        return;
    }
    // The spreads of gate, up and down. The first make activations of about a million, and the second of a millionth.
    for spreads in [[60.0, 60.0, 1e-3], [1e-4, 1e-4, 1e4]] {
        let size = Size { layers: 1, ..Size::TINY };
        let mut draft = Spec { size, mix: Mix::All(F16), ..Spec::qwen3() }.draft();
        for (name, spread) in ["gate", "up", "down"].into_iter().zip(spreads) {
            let tensor = draft.tensor(&format!("blk.0.ffn_{name}.weight"));
            tensor.data = random_blocks(F16, tensor.shape.iter().product(), spread, &mut Random::named(1, name));
        }
        let model = open(&draft).unwrap();
        let tokens = Random::new(2).tokens(20, model.shape.vocab);
        let truth = Oracle::new(&model).logits(&tokens).unwrap();
        for (gpu, chunk) in [(WHOLE_GPU, 1), (WHOLE_GPU, 5), (SMALL_GPU, 20)] {
            let found = logits(&mut *load(gpu, &model, &options(false)), &model, &tokens, chunk).unwrap();
            let worst = found.iter().zip(&truth).map(|(found, truth)| error(found, truth)).fold(0.0, f64::max);
            assert!(worst < 3e-3, "{spreads:?} by {chunk}: {worst}");
        }
    }
}
