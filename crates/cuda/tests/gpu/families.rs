//! The kernels that only the published shapes of gpt-oss and Flash-Next reach, and their experts on the CPU.

use redlite_backend::{Options, Snapshot, Span, Split};
use redlite_cuda::Restrictions;
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_oracle::Oracle;
use redlite_synth::{Mix, Random, Size, Spec};
use redlite_verify::harness::{Conversation, error, open, step};
use redlite_verify::parity::{Check, Stage};

use crate::{SMALL_GPU, WHOLE_GPU, load, no_gpu, options};

/// Runs a stage of `parity` with steps of some sizes.
fn assert_stage(model: &Model, options: &Options, stage: Stage, position: usize, counts: &[usize]) {
    for gpu in [WHOLE_GPU, SMALL_GPU] {
        let mut backend = load(gpu, model, options);
        for &tokens in counts {
            let check = Check { stage, position, tokens, fast: !options.exact, ..Check::default() };
            let report = check.run(model, &mut *backend).unwrap();
            let failure = report.failure().map(|row| (row.title(), row.difference.norm_rel, &row.note));
            assert_eq!(failure, None, "{tokens} tokens at {position} on {gpu:?} with {options:?}");
        }
    }
}

#[test]
fn every_way_to_the_experts_adds_their_biases() {
    if no_gpu() {
        return;
    }
    // Pair by pair, in the grouped GEMM and in the GEMM. The rows end inside a step, or in a second warp's columns.
    let size = Size { layers: 1, hidden: 192, expert_width: 576, ..Size::MICRO };
    let model = open(&Spec { size, ..Spec::gpt_oss() }.draft()).unwrap();
    for options in [options(false), Options { cache: Some(1 << 19), split: Split::Even, ..options(false) }] {
        assert_stage(&model, &options, Stage::Ffn, 0, &[1, 3, 11, 30, 150]);
    }
}

#[test]
fn a_window_is_seen_from_spans_of_any_length() {
    if no_gpu() {
        return;
    }
    // The longer window is split among blocks.
    for window in [128, 200] {
        let size = Size { window, head_dim: 64, heads: 4, ..Size::MICRO };
        let model = open(&Spec { size, ..Spec::gpt_oss() }.draft()).unwrap();
        assert_stage(&model, &options(false), Stage::Mixer, 319, &[1, 64, 65, 260]);
    }
}

#[test]
fn a_few_tokens_read_several_streams_in_any_type() {
    if no_gpu() {
        return;
    }
    let kinds = [(BlockType::BF16, 320), (BlockType::Q8_0, 320), (BlockType::Q2_0, 64), (BlockType::IQ2_XXS, 256)];
    for (kind, hyper_rank) in kinds {
        let size = Size { hidden: 512, hyper_rank, ..Size::MICRO };
        let spec = Spec { size, mix: Mix::All(BlockType::Q8_0), types: vec![("hc_", kind)], ..Spec::qwen4exp() };
        let model = open(&spec.draft()).unwrap();
        assert_stage(&model, &options(false), Stage::Stack, 0, &[1, 3, 8]);
    }
}

#[test]
fn the_indexer_chooses_among_thousands_of_groups() {
    if no_gpu() {
        return;
    }
    let size = Size { heads: 12, head_dim: 256, index_dim: 128, index_budget: 512, context: 1 << 15, ..Size::MICRO };
    let model = open(&Spec { size, ..Spec::qwen4exp() }.draft()).unwrap();
    for options in [options(false), options(true), Options { kv8: true, ..options(false) }] {
        let options = Options { context: Some(size.context), ..options };
        assert_stage(&model, &options, Stage::Mixer, 16_447, &[1, 9]);
    }
}

#[test]
fn a_long_prompt_meets_every_row_of_tall_and_narrow_matrices() {
    if no_gpu() {
        return;
    }
    // With one multiprocessor, a block of the warpgroups' GEMM takes several runs of tiles.
    let size = Size { layers: 1, hidden: 512, hyper_rank: 320, expert_width: 160, shared_width: 96, ..Size::MICRO };
    let model = open(&Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen4exp() }.draft()).unwrap();
    let mut backend = load(Restrictions { multiprocessors: Some(1), ..WHOLE_GPU }, &model, &options(false));
    for tokens in [90, 230] {
        let check = Check { stage: Stage::Block, tokens, fast: true, ..Check::default() };
        let error = check.run(&model, &mut *backend).unwrap().worst().norm_rel;
        assert!(error < 0.01, "{tokens} tokens: {error}");
    }
}

#[test]
fn long_spans_are_scanned_in_chunks() {
    if no_gpu() {
        return;
    }
    let size = Size { heads: 8, head_dim: 64, state_dim: 128, experts: 2, top_k: 2, ..Size::MICRO };
    let model = open(&Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }.draft()).unwrap();
    let tokens = Random::new(1).tokens(300, size.vocab);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    let backend = &mut *load(Restrictions { multiprocessors: Some(2), ..WHOLE_GPU }, &model, &options(false));
    let (mut conversation, into) = (Conversation::new(backend, tokens.len()).unwrap(), backend.new_state().unwrap());
    // Decoding leaves notes beside the matrix, and the snapshot falls inside a chunk.
    conversation.feed(backend, &model, &tokens[..2], 1).unwrap();
    let snapshots = &[Snapshot { after: 139, into }];
    let first = step(backend, &model, &[Span { snapshots, outputs: 9, ..conversation.span(&tokens[2..]) }]).unwrap();
    conversation.hold(&tokens[..141]);
    conversation.state = into;
    let second = conversation.feed(backend, &model, &tokens[141..171], 29).unwrap();
    for (found, truth) in first.iter().zip(&truth[291..]).chain(second.iter().zip(&truth[141..])) {
        assert!(error(found, truth) < 4e-3, "{}", error(found, truth));
    }
}
