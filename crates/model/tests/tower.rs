//! Describes vision towers, and refuses those that are not the model's.

use redlite_gguf::{BlockType, Value};
use redlite_model::{Error, Model};
use redlite_synth::{Draft, Size, Spec, Tensor, TowerSpec};

const HIDDEN: usize = Size::MICRO.hidden;

fn with(spec: Spec, tower: &Draft) -> Result<Model, Error> {
    Model::open(Spec { size: Size::MICRO, ..spec }.temp().path())?.with_tower(tower.temp().path())
}

#[test]
fn a_file_may_bound_its_pictures() {
    let mut draft = TowerSpec::tiny(HIDDEN).draft();
    let tokens = |draft: &Draft| with(Spec::qwen35(), draft).unwrap().tower.map(|it| [it.least_tokens, it.most_tokens]);
    assert_eq!(tokens(&draft), Some([64, 4096]));
    draft.set("vision.image_min_pixels", 8192u32);
    draft.set("vision.image_max_pixels", 1u32 << 20);
    assert_eq!(tokens(&draft), Some([8, 1024]));
}

#[test]
fn a_tower_that_does_not_suit_is_refused_with_the_cause() {
    let tiny = || TowerSpec::tiny(HIDDEN).draft();
    let changed = |change: &dyn Fn(&mut Draft)| {
        let mut draft = tiny();
        change(&mut draft);
        draft
    };
    let set = |key: &str, value: Value| changed(&|draft| draft.set(key, value.clone()));
    let deeper =
        Tensor { name: "v.deepstack.1.norm.bias".into(), kind: BlockType::F32, shape: vec![1], data: vec![1; 4] };
    for (spec, tower, cause) in [
        (Spec::qwen3next(), tiny(), "a qwen3next model takes no pictures"),
        (Spec::qwen35(), Spec::qwen3().draft(), "its architecture is \"qwen3\""),
        (Spec::qwen35(), TowerSpec::tiny(HIDDEN + 32).draft(), "wide, and the model's"),
        (Spec::qwen35(), set("projector_type", "gemma3".into()), "its projector is \"gemma3\""),
        (Spec::qwen35(), set("use_gelu", false.into()), "not GELU"),
        (Spec::qwen35(), set("vision.patch_size", 14u32.into()), "patch_size is 14"),
        (Spec::qwen35(), set("vision.attention.head_count", 1u32.into()), "1 heads"),
        (Spec::qwen35(), set("vision.image_std", vec![0.5f32, 0.0, 0.5].into()), "image_std"),
        (Spec::qwen35(), set("vision.block_count", 1u32.into()), "v.blk.1."),
        (Spec::qwen35(), changed(&|draft| drop(draft.remove("mm.2.bias"))), "mm.2.bias is missing"),
        (Spec::qwen35(), changed(&|draft| draft.tensors.push(deeper.clone())), "deepstack"),
    ] {
        let error = with(spec, &tower).unwrap_err();
        assert!(matches!(error, Error::Tower { .. }) && error.to_string().contains(cause), "{cause}: {error}");
    }
}
