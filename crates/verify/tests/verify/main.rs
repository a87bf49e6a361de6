//! Audit, parity, selftest and perplexity, with the CPU backend.

mod faults;
mod nosy;
mod trial;

use redlite_backend::{Backend, KvType};
use redlite_engine::Resources;
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_oracle::Oracle;
use redlite_synth::{Head, Layout, Mix, Mtp, Random, Size, Spec};
use redlite_verify::audit::{self, Audit};
use redlite_verify::conformance::Feature;
use redlite_verify::parity::{self, Check, Stage};
use redlite_verify::perplexity::Text;
use redlite_verify::selftest::{self, Status};

fn resources(exact: bool) -> Resources {
    Resources { backend: Some("cpu".into()), threads: Some(1), exact, ..Resources::default() }
}

fn load(model: &Model, exact: bool) -> Box<dyn Backend> {
    redlite_engine::load_backend(model, &resources(exact), 1, &|_, _| ()).unwrap()
}

fn open(spec: &Spec) -> Model {
    Model::open(spec.temp().path()).unwrap()
}

fn micro() -> Spec {
    Spec { size: Size::MICRO, ..Spec::qwen3next() }
}

#[test]
fn audit_counts_from_the_header_alone() {
    let spec = Spec { layout: Layout { mtp: Mtp::Stored, shards: 2, ..Layout::default() }, ..Spec::qwen3next() };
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
fn every_stage_passes_on_every_layout() {
    let folded =
        Layout { fused_gate_up: true, fused_ssm_in: true, alignment: 1, head: Head::Tied, shards: 3, mtp: Mtp::Stored };
    for spec in [Spec { mix: Mix::Every, layout: folded, ..Spec::qwen3next() }, Spec::granitemoe()] {
        let model = parity::with_top_k(open(&spec), 3).unwrap();
        for fast in [false, true] {
            let mut backend = load(&model, !fast);
            let stages = Stage::of(&model);
            for (stage, (position, tokens)) in stages.flat_map(|stage| [(stage, (0, 1)), (stage, (62, 5))]) {
                let check = Check { stage, position, tokens, fast, ..Check::default() };
                let report = check.run(&model, backend.as_mut()).unwrap();
                assert!(report.rows.len() >= model.layers.len());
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
fn selftest_passes() {
    let outcomes = selftest::run(&resources(false));
    assert!(outcomes.len() == 8 && outcomes.iter().all(|outcome| outcome.status == Status::Pass), "{outcomes:#?}");
}

#[test]
fn the_longest_context_matches_the_oracle_at_its_end() {
    let load = |model: &Model, kv| {
        let resources = Resources { kv8: kv == KvType::Q8, memory: Some(1 << 30), ..resources(kv == KvType::F32) };
        Ok(redlite_engine::load_backend(model, &resources, 1, &|_, _| ())?)
    };
    Feature::FarPosition.check(&load).unwrap().unwrap();
}

#[test]
fn a_step_that_is_set_aside_keeps_its_bits() {
    Feature::SetAside.check(&|model, kv| Ok(load(model, kv == KvType::F32))).unwrap().unwrap();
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
    let score = text.score(&model, load(&model, true).as_mut(), |_| ()).unwrap();
    assert_eq!((score.windows, score.tokens), (2, 8));
    assert!((score.perplexity().ln() - loss / 8.0).abs() < 1e-4, "{score:?}, not {loss}");
    assert!(Text { window: 26, ..text }.windows().is_err() && Text { window: 2, ..text }.windows().is_err());
}
