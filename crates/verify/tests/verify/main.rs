//! Audit, parity, selftest and perplexity, with the CPU backend.

mod conformance;
mod faults;
mod nosy;
mod trial;

use redlite_backend::{Inspect, KvType, Options};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_oracle::Oracle;
use redlite_synth::{Head, Mix, Mtp, PerLayer, Random, Size, Spec, TensorLayout};
use redlite_verify::audit::{self, Audit};
use redlite_verify::parity::{self, Check, Stage};
use redlite_verify::perplexity::{Text, Visit};
use redlite_verify::selftest::{self, Status};
use redlite_verify::{Error, harness};

fn options(exact: bool) -> Options {
    Options { exact, ..Options::new(1, 1 << 30) }
}

fn load_with(model: &Model, options: &Options) -> Box<dyn Inspect> {
    redlite_cpu::load(model, options, &|_, _| ()).unwrap()
}

fn load(model: &Model, exact: bool) -> Box<dyn Inspect> {
    load_with(model, &options(exact))
}

fn open(spec: &Spec) -> Model {
    harness::open(&spec.draft()).unwrap()
}

fn micro() -> Spec {
    Spec { size: Size::MICRO, ..Spec::qwen3next() }
}

#[test]
fn audit_counts_from_the_header_alone() {
    let spec =
        Spec { layout: TensorLayout { mtp: Mtp::Stored, shards: 2, ..TensorLayout::default() }, ..Spec::qwen3next() };
    let model = open(&spec);
    let found = Audit::from(&model);
    assert_eq!((found.layers, found.trailing_blocks, found.shards), (4, 1, 2));
    assert_eq!((&found.recurrent_layers[..], &found.attention_layers[..]), (&[0, 1, 2][..], &[3][..]));
    // Two norms in each layer, eight tensors of DeltaNet, six of attention.
    assert_eq!(found.non_ffn_tensors, 4 * 2 + 3 * 8 + 6);
    // A matrix is 256 blocks.
    let groups: Vec<_> = found.routed_experts.iter().map(|g| (g.types[0], g.bytes_per_expert, &g.layers[..])).collect();
    assert_eq!(groups, [("IQ2_XS", 768 * 74, &[0, 2][..]), ("IQ1_M", 768 * 56, &[1, 3][..])]);
    assert_eq!(found.routed_expert_bytes, 2 * 8 * 768 * (74 + 56));
    assert_eq!(found.shared_expert_bytes, 2 * 768 * (210 + 66) + 4 * 256 * 4);
    assert!(found.expert_slicing_is_safe);
    let last = audit::tensors(&model.file).pop().unwrap();
    assert_eq!((last.layer, last.suffix, last.shard), (Some(4), "nextn.shared_head_norm.weight", 2));
    assert_eq!(last.offset + last.bytes, model.file.shards()[1].len);
    assert_eq!(model.file.reads(), 0);
}

#[test]
fn audit_finds_no_experts_in_a_dense_model() {
    let per_layer = PerLayer { ffn_width: vec![512, 256], ..PerLayer::default() };
    let found = Audit::from(&open(&Spec { per_layer, ..Spec::qwen3() }));
    assert_eq!((found.attention_layers, found.dense_ffn_widths), (vec![0, 1], [256, 512].into()));
    // A row of 256 is 8 blocks.
    assert_eq!(found.dense_ffn_bytes, 3 * (512 + 256) * 8 * 34);
    assert_eq!((found.experts, found.top_k, found.routed_expert_bytes, found.routed_experts.len()), (0, 0, 0, 0));
}

#[test]
fn every_stage_passes_on_every_layout() {
    let folded = TensorLayout {
        fused_gate_up: true,
        fused_ssm_in: true,
        alignment: 1,
        head: Head::Tied,
        shards: 3,
        mtp: Mtp::Stored,
    };
    let with_experts = [Spec { mix: Mix::Every, layout: folded, ..Spec::qwen3next() }, Spec::granitemoe()];
    let with_experts = with_experts.map(|spec| parity::with_top_k(open(&spec), 3).unwrap());
    for model in with_experts.into_iter().chain([Spec::qwen3(), Spec::qwen35()].iter().map(open)) {
        for fast in [false, true] {
            let mut backend = load(&model, !fast);
            let stages = Stage::of(&model);
            for (stage, (position, tokens)) in stages.flat_map(|stage| [(stage, (0, 1)), (stage, (62, 5))]) {
                let check = Check { stage, position, tokens, fast, ..Check::default() };
                let report = check.run(&model, backend.as_mut()).unwrap();
                assert!(report.rows.len() >= model.layers());
                assert_eq!(report.failure(), None, "{check:?}");
            }
        }
    }
}

#[test]
fn an_embedding_and_a_head_may_have_any_type() {
    let size = Size { hidden: 256, layers: 1, ..Size::MICRO };
    for &kind in BlockType::ALL {
        let model = open(&Spec { size, mix: Mix::All(kind), types: vec![("ffn_gate_inp", kind)], ..Spec::qwen3next() });
        let report = Check::default().run(&model, load(&model, true).as_mut()).unwrap();
        assert_eq!((report.rows.len(), report.failure()), (3, None), "{kind}");
    }
}

#[test]
fn what_the_model_rules_out_is_refused() {
    let model = open(&Spec::granitemoe());
    let matrix = |name: &str| Check { stage: Stage::Matrix, tensor: Some(name.into()), ..Check::default() };
    for (check, expected) in [
        (Check { layer: Some(2), ..Check::default() }, "--layer 2 is not possible here; give 0 to 1"),
        (Check { position: usize::MAX, ..Check::default() }, "give 0 to 8191"),
        (Check { tokens: 0, ..Check::default() }, "--tokens 0"),
        (Check { stage: Stage::Shared, ..Check::default() }, "no shared expert"),
        (matrix("output_norm"), "no matrix \"output_norm\""),
    ] {
        let message = check.validate(&model).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    ["attn_q", "blk.1.ffn_up_exps.weight", "token_embd"].iter().for_each(|name| matrix(name).validate(&model).unwrap());
    assert!(parity::with_top_k(model, 9).unwrap_err().to_string().contains("give 1 to 8"));
}

#[test]
fn a_dense_model_refuses_what_is_about_experts() {
    let model = open(&Spec::qwen3());
    assert_eq!(Vec::from_iter(Stage::of(&model).map(Stage::name)), ["matrix", "ffn", "mixer", "block", "stack"]);
    let message = Check { stage: Stage::Router, ..Check::default() }.validate(&model).unwrap_err().to_string();
    assert!(message.contains("dense") && message.contains("--stage ffn"), "{message}");
    assert!(parity::with_top_k(model, 1).unwrap_err().to_string().contains("leave out --top-k"));
}

#[test]
fn selftest_passes_skips_and_fails() {
    let outcomes = selftest::run(&["cpu", "absent", "broken"], KvType::F16, &|backend, model, kv| match backend {
        "cpu" => Ok(load_with(model, &Options { kv8: kv == KvType::Q8, ..options(kv == KvType::F32) })),
        "absent" => Err(Error::Absent("no device".into())),
        _ => Err(Error::Load("no memory".into())),
    });
    let expected = [&[Status::Pass; 12][..], &[Status::Skip], &[Status::Fail; 7], &[Status::Skip; 2]].concat();
    assert!(outcomes.iter().map(|outcome| outcome.status).eq(expected), "{outcomes:#?}");
}

#[test]
fn perplexity_scores_the_second_half_of_each_whole_window() {
    let (model, tokens) = (open(&micro()), Random::new(3).tokens(25, 512));
    let mut loss = 0.0;
    for window in [&tokens[..9], &tokens[9..18]] {
        let logits = Oracle::new(&model).logits(&[&[5], &window[1..]].concat()).unwrap();
        let log_total = |row: &[f64]| row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        loss += (4..8).map(|i| log_total(&logits[i]) - logits[i][window[i + 1] as usize]).sum::<f64>();
    }
    let text = Text { tokens: &tokens, window: 9, start_token: Some(5) };
    let run = |tokens: &[u32], first, visit: Visit<Error>| {
        let rows = harness::logits(load(&model, true).as_mut(), &model, tokens, 8)?;
        rows.iter().enumerate().skip(first).try_for_each(|(position, row)| visit(position, row))
    };
    let score = text.score(run, |_| ()).unwrap();
    assert_eq!((score.windows, score.tokens), (2, 8));
    assert!((score.perplexity().ln() - loss / 8.0).abs() < 1e-4, "{score:?}, not {loss}");
    assert!(Text { window: 26, ..text }.windows().is_err() && Text { window: 2, ..text }.windows().is_err());
}
