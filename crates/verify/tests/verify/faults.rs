//! Plants faults, and sees parity fail at the right stages and nowhere else.
//!
//! A backend that is loaded from an altered file computes what a faulty kernel would from the true one.

use redlite_backend::Inspect;
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Draft, Mix, Size, Spec};
use redlite_verify::parity::{Check, Report, Stage, Verdict};

use crate::nosy::{Fault, Nosy};
use crate::{load, options};

fn sound() -> Draft {
    Spec { size: Size { layers: 3, attention_every: 3, ..Size::TINY }, ..Spec::qwen3next() }.draft()
}

fn open(draft: &Draft) -> Model {
    Model::open(draft.temp().path()).unwrap()
}

fn run(model: &Model, backend: &mut dyn Inspect, stage: Stage, fast: bool) -> Report {
    Check { stage, tokens: 4, fast, ..Check::default() }.run(model, backend).unwrap()
}

/// The stages that fail, each with its first failing row. The matrix stage takes only the first matrix of each role
/// and type.
fn failures(model: &Model, backend: &mut dyn Inspect, fast: bool) -> Vec<String> {
    let failure =
        |stage: Stage| Some(format!("{}: {}", stage.name(), run(model, backend, stage, fast).failure()?.title()));
    Stage::of(model).filter_map(failure).collect()
}

fn planted(fast: bool, fault: impl Fn(&mut Draft)) -> Vec<String> {
    let mut faulty = sound();
    fault(&mut faulty);
    failures(&open(&sound()), load(&open(&faulty), !fast).as_mut(), fast)
}

/// Swaps two of the `parts` equal parts of a tensor.
fn swap(draft: &mut Draft, name: &str, parts: usize, [first, second]: [usize; 2]) {
    let data = &mut draft.tensor(name).data;
    let len = data.len() / parts;
    let (head, tail) = data.split_at_mut(second * len);
    head[first * len..][..len].swap_with_slice(&mut tail[..len]);
}

#[test]
fn a_halved_subnormal_scale_fails_the_shared_branch() {
    for fast in [false, true] {
        let found = planted(fast, |draft| {
            for block in draft.tensor("blk.2.ffn_down_shexp.weight").data.chunks_mut(210) {
                let bits = u16::from_le_bytes([block[208], block[209]]);
                if bits & 0x7c00 == 0 {
                    block[208..].copy_from_slice(&(bits & 0x8000 | (bits & 0x3ff) >> 1).to_le_bytes());
                }
            }
        });
        assert_eq!(found[..3], ["shared: layer 2 shared", "ffn: layer 2 ffn", "block: layer 2 attention"]);
        assert!(fast || found[3..] == ["stack: layer 2 attention"], "{found:?}");
    }
}

#[test]
fn wrong_head_pairing_fails_the_mixer() {
    // The channels are two query heads, two key heads and four value heads.
    let found = planted(false, |draft| {
        for name in ["blk.1.attn_qkv.weight", "blk.1.ssm_conv1d.weight"] {
            swap(draft, name, 8, [0, 1]);
            swap(draft, name, 8, [2, 3]);
        }
    });
    assert_eq!(found, ["mixer: layer 1 DeltaNet", "block: layer 1 DeltaNet", "stack: layer 1 DeltaNet"]);
    let found = planted(false, |draft| swap(draft, "blk.2.attn_v.weight", 2, [0, 1]));
    assert_eq!(found[0], "matrix: layer 2 attn_v.weight Q4_K");
    assert_eq!(found[1..], ["mixer: layer 2 attention", "block: layer 2 attention", "stack: layer 2 attention"]);
}

#[test]
fn a_swapped_expert_fails_the_routed_branch_and_not_the_router() {
    let found = planted(false, |draft| (0..4).for_each(|e| swap(draft, "blk.0.ffn_up_exps.weight", 8, [e, e + 4])));
    assert_eq!(found[0], "matrix: layer 0 ffn_up_exps.weight IQ2_XS");
    assert_eq!(
        found[1..],
        ["routed: layer 0 routed", "ffn: layer 0 ffn", "block: layer 0 DeltaNet", "stack: layer 0 DeltaNet"]
    );
}

#[test]
fn a_stray_read_fails_the_shared_stage() {
    let model = open(&sound());
    let mut backend = Nosy::new(&model, &options(true), Fault::ReadsTheFile);
    assert_eq!(failures(&model, &mut backend, false), ["shared: layer 0 shared"]);
    let report = run(&model, &mut backend, Stage::Shared, false);
    assert_eq!((report.shared[0].file_reads, report.shared[0].samples.len()), (1, 8));
}

#[test]
fn one_product_that_is_not_a_number_fails_the_matrix_stage() {
    let model = open(&sound());
    let mut backend = Nosy::new(&model, &options(true), Fault::SpoilsProducts);
    assert!(run(&model, &mut backend, Stage::Matrix, true).rows.iter().all(|row| row.verdict == Verdict::Fail));
}

#[test]
fn other_experts_are_a_tie_only_when_the_oracle_s_scores_tie() {
    // Every expert has the first one's router row, times a factor that grows with its number.
    let with_slope = |slope: f32| {
        let mut draft = sound();
        let router = &mut draft.tensor("blk.0.ffn_gate_inp.weight").data;
        let row: Vec<_> = router.as_chunks().0[..256].iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let rows = (0..8).flat_map(|expert| row.iter().map(move |weight| weight * (1.0 + slope * expert as f32)));
        *router = rows.flat_map(f32::to_le_bytes).collect();
        open(&draft)
    };
    for stage in [Stage::Router, Stage::Stack] {
        let verdict = |slope: f32| {
            let report = run(&with_slope(slope), load(&with_slope(-slope), true).as_mut(), stage, false);
            let row = report.rows.iter().find(|row| row.layer == Some(0)).unwrap();
            assert!(row.note.as_ref().is_some_and(|note| note.contains("the backend chose experts")), "{row:?}");
            row.verdict
        };
        assert_eq!([verdict(3e-7), verdict(1e-5)], [Verdict::Tie, Verdict::Fail], "{stage:?}");
    }
}

#[test]
fn a_dense_ffn_with_swapped_rows_fails_its_stage() {
    let mut faulty = Spec::qwen3().draft();
    swap(&mut faulty, "blk.1.ffn_up.weight", 2, [0, 1]);
    let found = failures(&open(&Spec::qwen3().draft()), load(&open(&faulty), true).as_mut(), false);
    assert_eq!(found, ["ffn: layer 1 ffn", "block: layer 1 attention", "stack: layer 1 attention"]);
}

#[test]
fn rounded_arithmetic_does_not_hide_an_indexer_that_chooses_too_many() {
    let spec = |index_budget| {
        let size = Size { heads: 8, index_dim: 128, index_budget, context: 8192, ..Size::MICRO };
        Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen4exp() }
    };
    let model = open(&spec(2048).draft());
    for (budget, is_right) in [(2048, true), (2560, false)] {
        let mut backend = load(&open(&spec(budget).draft()), false);
        let check = Check { stage: Stage::Mixer, position: 4100, tokens: 9, fast: true, ..Check::default() };
        let report = check.run(&model, backend.as_mut()).unwrap();
        assert_eq!(report.failure().is_none(), is_right, "{}", report.worst().norm_rel);
    }
}
