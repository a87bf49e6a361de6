//! Every block format.

use redlite_backend::Inspect;
use redlite_oracle::{Oracle, widen};
use redlite_synth::Random;
use redlite_verify::parity::Stage;

use crate::*;

/// A layer of each type.
pub fn by_layer() -> Spec {
    let size = Size { layers: BlockType::ALL.len(), experts: 3, ..Size::TINY };
    Spec { size, mix: Mix::ByLayer, ..Spec::qwen3next() }
}

#[test]
#[ignore = "compiles many kernels"]
fn every_type_matches_the_oracle_in_every_product() {
    if skipped() {
        return;
    }
    // Three blocks to a row, so that rows start at every alignment.
    let (_file, model) = open(&Spec { size: Size { hidden: 768, ..by_layer().size }, ..by_layer() });
    let [mut exact, mut fast] = [true, false].map(|exact| load_as(without_matrices, &model, &options(exact)));
    let mut best = load(&model, &options(false));
    for (layer, &kind) in model.layers.iter().zip(BlockType::ALL) {
        let matrix = layer.moe.routed.gate.matrix(1);
        assert_eq!(matrix.kind, kind);
        let input = Random::new(kind as u64).floats(11 * matrix.cols, 1.0);
        let multiply = |x| Oracle::new(&model).multiply(&matrix, &widen(x)).unwrap();
        let truth: Vec<_> = input.chunks(matrix.cols).flat_map(multiply).collect();
        let check = |backend: &mut Wgpu, tokens: usize, bound: f64| {
            let found = backend.multiply(&matrix, &input[..tokens * matrix.cols]).unwrap();
            let found = error(&found, &truth[..tokens * matrix.rows]);
            assert!(found < bound, "{kind}, {tokens} tokens: {found}");
        };
        check(&mut exact, 2, 1e-6);
        check(&mut exact, 11, 1e-6);
        check(&mut fast, 2, 4e-5);
        check(&mut fast, 11, 6e-3);
        check(&mut best, 11, if has_matrices() { 1.5e-3 } else { 6e-3 });
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn every_type_streams() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&by_layer());
    let mut backend = load(&model, &Options { cache: Some(2 << 20), ..options(true) });
    passes(Check { stage: Stage::Routed, ..Check::default() }, &model, &mut backend);
}

#[test]
fn a_subnormal_q6_k_scale_keeps_its_value() {
    if skipped() {
        return;
    }
    let size = Size { layers: 1, hidden: 256, ..Size::MICRO };
    let mut draft = Spec { size, types: vec![("output", BlockType::Q6_K)], ..micro() }.draft();
    let weight = draft.tensor("output.weight").fill_with_subnormal_q6_k();
    let file = draft.temp();
    let model = Model::open(file.path()).unwrap();
    let found = load(&model, &options(false)).multiply(&model.head, &[1.0; 256]).unwrap();
    assert!(error(&found, &vec![256.0 * weight; size.vocab]) < 1e-6);
}
