//! Whole models, and every stage of `parity`.

use redlite_oracle::Oracle;
use redlite_synth::{Architecture, Random};
use redlite_verify::parity::Stage;
use redlite_wgpu::{Class, Matrices};

use crate::*;

#[test]
fn logits_match_the_oracle_by_decode_and_by_prefill() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&micro());
    let tokens = Random::new(1).tokens(70, model.shape.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap().concat();
    let mut backend = load(&model, &options(true));
    for chunk in [1, 27] {
        let found = error(&logits(&mut backend, &model, &tokens, chunk).unwrap(), &truth);
        assert!(found < 1e-5, "chunk {chunk}: {found}");
    }
    let before = (backend.submissions(), backend.expert_stats().host_waits);
    logits(&mut backend, &model, &tokens[..9], 1).unwrap();
    assert_eq!((backend.submissions(), backend.expert_stats().host_waits), (before.0 + 9, before.1 + 9));
}

fn every_stage(model: &Model, backend: &mut Wgpu, fast: bool) {
    let stages = Stage::of(model);
    for (stage, tokens) in stages.flat_map(|stage| [1, 3, 37].map(|tokens| (stage, tokens))) {
        passes(Check { stage, tokens, position: 50, fast, ..Check::default() }, model, backend);
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn every_stage_passes_resident_and_streamed() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&micro());
    for cache in [None, Some(100 << 10)] {
        every_stage(&model, &mut load(&model, &Options { cache, ..options(true) }), false);
    }
}

/// Whole layers with the 80B's heads, and attention whose scores are so far apart that a row's highest keeps moving.
fn passes_at_real_sizes(head_dim: usize, adjust: impl FnOnce(Hardware) -> Hardware, prompt_bound: f64) {
    let size = Size { heads: 8, head_dim, state_dim: 128, experts: 160, top_k: 10, ..Size::MICRO };
    let mut draft = Spec { size, ..micro() }.draft();
    draft.tensor("blk.1.attn_q_norm.weight").data = bytemuck::cast_slice(&vec![8f32; head_dim]).into();
    let file = draft.temp();
    let model = Model::open(file.path()).unwrap();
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
fn the_other_architectures_pass() {
    if skipped() {
        return;
    }
    let size = Size { key_heads: 2, value_heads: 4, ..Size::MICRO };
    let of = |architecture| Spec { architecture, ..micro() };
    for spec in [Spec::granitemoe(), of(Architecture::Qwen3Moe), of(Architecture::Qwen35Moe)] {
        let (_file, model) = open(&Spec { size, mix: Mix::All(BlockType::F16), ..spec });
        let mut backend = load(&model, &options(true));
        passes(Check { tokens: 3, position: 62, ..Check::default() }, &model, &mut backend);
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn a_head_larger_than_a_buffer_is_split() {
    if skipped() {
        return;
    }
    let size = Size { layers: 1, hidden: 2112, vocab: 9001, experts: 2, ..Size::MICRO };
    let (_file, model) = open(&Spec { size, ..micro() });
    let mut backend = load_as(|found| Hardware { buffer_bytes: 12 << 20, ..found }, &model, &options(true));
    assert!(model.head.bytes() > 12 << 20);
    passes(Check::default(), &model, &mut backend);
}

#[test]
fn a_lost_device_is_a_clear_error() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&micro());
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
    let file = draft.temp();
    let model = Model::open(file.path()).unwrap();
    let mut backend = load_as(|found| Hardware { integer_dots: true, ..found }, &model, &options(false));
    for chunk in [1, 12] {
        logits(&mut backend, &model, &[5; 12], chunk).unwrap();
        let error = backend.sample(&[redlite_backend::Draw::GREEDY]).unwrap_err().to_string();
        assert!(error.contains("not a number"), "{error}");
    }
}
