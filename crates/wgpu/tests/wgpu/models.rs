//! Whole models on each kind of GPU, and at a GPU's limits.

use redlite_oracle::Oracle;
use redlite_synth::Random;
use redlite_verify::parity::Stage;
use redlite_wgpu::{Class, Matrices};

use crate::*;

#[test]
fn logits_match_the_oracle_by_decode_and_by_prefill() {
    if skipped() {
        return;
    }
    let model = open(&micro());
    let tokens = Random::new(1).tokens(70, model.shape.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap().concat();
    let mut backend = load(&model, &options(true));
    for chunk in [1, 27] {
        let found = error(&logits(&mut backend, &model, &tokens, chunk).unwrap().concat(), &truth);
        assert!(found < 1e-5, "chunk {chunk}: {found}");
    }
    let before = (backend.submissions(), backend.expert_stats().host_waits);
    logits(&mut backend, &model, &tokens[..9], 1).unwrap();
    assert_eq!((backend.submissions(), backend.expert_stats().host_waits), (before.0 + 9, before.1 + 9));
}

#[test]
fn submitting_does_not_wait() {
    if skipped() {
        return;
    }
    let model = open(&micro());
    for cache in [None, Some(50 << 10)] {
        let mut backend = load(&model, &Options { cache, ..options(true) });
        record(&mut backend, &model, &[3]);
        backend.submit().unwrap();
        assert!(backend.submissions() > 0 && backend.expert_stats().host_waits == 0);
        backend.wait().unwrap();
        let found = backend.logits(0).unwrap().to_vec();
        assert!([found] == *logits(&mut backend, &model, &[3], 1).unwrap());
    }
}

/// Whole layers with the 80B's heads, and attention whose scores are so far apart that a row's highest keeps moving.
fn passes_at_real_sizes(head_dim: usize, adjust: impl FnOnce(Hardware) -> Hardware, prompt_bound: f64) {
    let size = Size { heads: 8, head_dim, state_dim: 128, experts: 160, top_k: 10, ..Size::MICRO };
    let mut draft = Spec { size, ..micro() }.draft();
    draft.tensor("blk.1.attn_q_norm.weight").data = bytemuck::cast_slice(&vec![8f32; head_dim]).into();
    let model = harness::open(&draft).unwrap();
    let mut backend = load_as(adjust, &model, &options(false));
    for (tokens, position, bound) in [(1, 300, 4e-3), (70, 420, prompt_bound)] {
        let check = Check { tokens, position, fast: true, stage: Stage::Block, ..Check::default() };
        let report = check.run(&model, &mut backend).unwrap();
        let found = report.worst().norm_rel;
        assert!(report.failure().is_none() && found < bound, "{tokens} tokens: {found}");
    }
}

/// With repetitions written out, as on any real GPU.
#[test]
#[ignore = "compiles many kernels"]
fn integer_products_pass_at_real_sizes() {
    if !skipped() {
        passes_at_real_sizes(
            256,
            |found| Hardware { class: Class::Discrete, unified: false, ..without_matrices(found) },
            6e-2,
        );
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn cooperative_matrices_pass_at_real_sizes() {
    if !skipped() && has_matrices() {
        passes_at_real_sizes(256, |found| Hardware { integer_dots: true, ..found }, 4e-3);
        // The work as it is divided among AMD's subgroups of 64.
        let wider = |matrices| Matrices { subgroup: 64, ..matrices };
        passes_at_real_sizes(64, |found| Hardware { matrices: found.matrices.map(wider), ..found }, 4e-3);
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn the_kernels_of_a_mac_pass() {
    if !skipped() {
        let single = |matrices| Matrices { from_vectors: false, ..matrices };
        let mac = |found: Hardware| Hardware { integer_dots: false, matrices: found.matrices.map(single), ..found };
        passes_at_real_sizes(128, mac, 4e-3);
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn blocks_that_are_cut_by_rows_and_by_tokens_give_the_whole_result() {
    if skipped() {
        return;
    }
    const BUFFER_BYTES: usize = 3 << 20;
    // Each of the FFN's matrices is larger than a buffer, and attention's are so together.
    let size = Size { layers: 1, hidden: 512, heads: 8, head_dim: 96, ffn_width: 1600, ..Size::MICRO };
    let model = open(&Spec { size, mix: Mix::All(BlockType::F32), ..Spec::qwen3() });
    assert!(model.dense_matrices().any(|matrix| matrix.bytes() > BUFFER_BYTES));
    let tokens = Random::new(1).tokens(70, size.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    for (exact, bound) in [(true, 1e-5), (false, 4e-3)] {
        let small = |found| Hardware { buffer_bytes: BUFFER_BYTES as u64, ..found };
        let mut backend = load_as(small, &model, &Options { streams: 70, ..options(exact) });
        backend.cut_gemms();
        for len in [3, 70] {
            let found = logits(&mut backend, &model, &tokens[..len], len).unwrap();
            let found = error(&found.concat(), &truth[..len].concat());
            assert!(found < bound, "{len} tokens: {found}");
        }
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn a_head_larger_than_a_buffer_is_split() {
    if skipped() {
        return;
    }
    let size = Size { layers: 1, hidden: 2112, vocab: 9001, experts: 2, ..Size::MICRO };
    let model = open(&Spec { size, ..micro() });
    let mut backend = load_as(|found| Hardware { buffer_bytes: 12 << 20, ..found }, &model, &options(true));
    assert!(model.head.bytes() > 12 << 20);
    passes(Check::default(), &model, &mut backend);
}

#[test]
fn a_lost_device_is_a_clear_error() {
    if skipped() {
        return;
    }
    let model = open(&micro());
    let mut backend = load(&model, &options(true));
    backend.lose_device();
    for _ in 0..2 {
        let error = logits(&mut backend, &model, &[1], 1).unwrap_err().to_string();
        assert!(error.contains("the GPU was lost"), "{error}");
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn weights_that_are_not_numbers_are_an_error() {
    if skipped() {
        return;
    }
    let mut draft = micro().draft();
    draft.tensor("blk.0.attn_qkv.weight").data[..2].copy_from_slice(&half::f16::NAN.to_le_bytes());
    let model = harness::open(&draft).unwrap();
    let mut backend = load_as(|found| Hardware { integer_dots: true, ..found }, &model, &options(false));
    for chunk in [1, 12] {
        logits(&mut backend, &model, &[5; 12], chunk).unwrap();
        let error = backend.sample(&[redlite_backend::Draw::GREEDY]).unwrap_err().to_string();
        assert!(error.contains("not a number"), "{error}");
    }
}
