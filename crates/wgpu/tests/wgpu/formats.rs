//! Block formats at their extremes.

use redlite_backend::Inspect;

use crate::*;

#[test]
fn a_subnormal_q6_k_scale_keeps_its_value() {
    if skipped() {
        return;
    }
    let size = Size { layers: 1, hidden: 256, ..Size::MICRO };
    let mut draft = Spec { size, types: vec![("output", BlockType::Q6_K)], ..micro() }.draft();
    let weight = draft.tensor("output.weight").fill_with_subnormal_q6_k();
    let model = harness::open(&draft).unwrap();
    let found = load(&model, &options(false)).multiply(&model.head, &[1.0; 256]).unwrap();
    assert!(error(&found, &vec![256.0 * weight; size.vocab]) < 1e-6);
}
