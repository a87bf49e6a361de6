//! The first-run check and its records, on an imitation GPU whose faults are chosen.
//!
//! A backend that is loaded from an altered file computes what a faulty kernel would from the true one.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use redlite_backend::{Device, Error, Inspect, Kernels, Options, Progress, Result};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Draft, Mix, Mtp, PerLayer, Size, Spec, TempModel, TensorLayout, TowerSpec};
use redlite_trial::Finding;

use crate::nosy::{Fault, Nosy, Trouble};

fn spec() -> Spec {
    let (size, layout) =
        (Size { layers: 4, ..Size::MICRO }, TensorLayout { mtp: Mtp::Stored, ..TensorLayout::default() });
    Spec {
        size,
        layout,
        mix: Mix::All(BlockType::Q8_0),
        types: vec![("2.ffn_up_exps", BlockType::Q4_0)],
        ..Spec::qwen3next()
    }
}

fn open(draft: &Draft) -> (TempModel, Model) {
    let file = draft.temp();
    let model = Model::open(file.path()).unwrap().with_mtp(None).unwrap();
    (file, model)
}

fn options() -> Options {
    crate::options(true)
}

/// Its blocks are moved along by one.
fn spoiled(tensor: &str) -> Model {
    let mut draft = spec().draft();
    let tensor = draft.tensor(tensor);
    tensor.data.rotate_left(tensor.kind.block_bytes());
    open(&draft).1
}

#[derive(Clone, Copy)]
enum Set {
    Sound,
    Wrong,
    Troubled(Trouble),
}

struct Imitation {
    driver: &'static str,
    sets: Vec<Set>,
    loaded: Vec<usize>,
}

impl Device for Imitation {
    fn backend(&self) -> &'static str {
        "wgpu"
    }

    fn identity(&self) -> String {
        format!("Imitation, driver {}", self.driver)
    }

    fn kernels(&self, _: &Options) -> Vec<Kernels> {
        ["fast kernels", "plain kernels"].map(|name| Kernels { name, byte_inputs: false })[..self.sets.len()].into()
    }

    fn load(&mut self, kernels: usize, model: &Model, _: &Options, _: Progress) -> Result<Box<dyn Inspect>> {
        self.loaded.push(kernels);
        Ok(match self.sets[kernels] {
            Set::Sound => crate::load(model, true),
            Set::Wrong => crate::load(&spoiled("output.weight"), true),
            Set::Troubled(trouble) => Box::new(Nosy::new(model, &options(), Fault::Fails(trouble))),
        })
    }
}

/// Which sets a start loads, and whether the last of them ran a step or what the error is.
fn start(
    folder: &Path,
    model: &Model,
    driver: &'static str,
    sets: &[Set],
) -> (Vec<usize>, std::result::Result<bool, String>) {
    let mut device = Imitation { driver, sets: sets.into(), loaded: Vec::new() };
    let backend = redlite_trial::load(&mut device, model, &options(), &|_, _| (), Some(folder));
    (device.loaded, backend.map(|backend| backend.expert_stats().misses > 0).map_err(|error| error.to_string()))
}

fn records(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_fault_in_any_kind_of_kernel_is_found_and_named() {
    let (_file, model) = open(&spec().draft());
    let finding = |loaded: &Model| {
        redlite_trial::compare(&model, crate::load(loaded, true).as_mut(), options().kv_type(), false).unwrap()
    };
    assert!(matches!(finding(&model), Finding::Agrees { worst } if worst < 1e-4));
    for (tensor, named) in [
        ("token_embd.weight", "the embedding"),
        ("blk.0.ssm_conv1d.weight", "DeltaNet Q8_0"),
        ("blk.1.attn_v.weight", "attention Q8_0"),
        ("blk.0.ffn_gate_inp.weight", "the router chose"),
        ("blk.0.ffn_down_shexp.weight", "experts Q8_0 Q8_0"),
        ("blk.2.ffn_up_exps.weight", "experts Q8_0 Q4_0"),
        ("blk.4.nextn.eh_proj.weight", "the MTP head's input"),
        ("output.weight", "the head Q8_0"),
    ] {
        let found = finding(&spoiled(tensor));
        assert!(matches!(&found, Finding::Differs(reason) if reason.contains(named)), "{tensor}: {found:?}");
    }
}

#[test]
fn a_dense_model_is_tried_in_each_of_its_shapes() {
    let per_layer = PerLayer { heads: vec![2, 2, 4], ffn_width: vec![96, 64, 96], ..PerLayer::default() };
    let spec = Spec { size: Size { layers: 4, ..Size::MICRO }, per_layer, ..Spec::qwen3() };
    let model = crate::open(&spec);
    let finding = |tensor: &str| {
        let mut draft = spec.draft();
        let tensor = draft.tensor(tensor);
        tensor.data.rotate_left(tensor.kind.block_bytes());
        let mut backend = crate::load(&Model::open(draft.temp().path()).unwrap(), true);
        redlite_trial::compare(&model, backend.as_mut(), options().kv_type(), false).unwrap()
    };
    for (tensor, named) in
        [("blk.0.ffn_gate.weight", "FFN"), ("blk.1.ffn_down.weight", "FFN"), ("blk.2.attn_q.weight", "attention")]
    {
        let found = finding(tensor);
        assert!(matches!(&found, Finding::Differs(reason) if reason.starts_with(named)), "{tensor}: {found:?}");
    }
    // Layer 0 stands for it.
    assert!(matches!(finding("blk.3.ffn_up.weight"), Finding::Agrees { worst } if worst < 1e-4));
}

#[test]
fn a_pass_is_remembered_for_one_driver_and_kind_of_model() {
    let (folder, (_file, model)) = (tempfile::tempdir().unwrap(), open(&spec().draft()));
    let checks = |model: &Model, driver| start(folder.path(), model, driver, &[Set::Sound]).1.unwrap();
    assert_eq!([checks(&model, "1"), checks(&model, "1"), checks(&model, "2")], [true, false, true]);
    assert!(!checks(&open(&Spec { seed: 2, ..spec() }.draft()).1, "1"));
    assert!(checks(&open(&Spec { types: Vec::new(), ..spec() }.draft()).1, "1"));
}

#[test]
fn wrong_kernels_give_way_to_plainer_ones_and_then_to_one_line() {
    let (folder, (_file, model)) = (tempfile::tempdir().unwrap(), open(&spec().draft()));
    let sets = [Set::Wrong, Set::Sound];
    assert_eq!(start(folder.path(), &model, "1", &sets), (vec![0, 1], Ok(true)));
    assert_eq!(start(folder.path(), &model, "1", &sets), (vec![1], Ok(false)));
    // It may have been that file's weights.
    let (_other, other) = open(&spec().draft());
    assert_eq!(start(folder.path(), &other, "1", &[Set::Sound; 2]), (vec![0], Ok(true)));

    let sets = [Set::Wrong, Set::Troubled(|| panic!("a planted fault"))];
    for loaded in [vec![0, 1], vec![]] {
        let (found, Err(line)) = start(folder.path(), &model, "2", &sets) else { panic!("no set is sound") };
        let parts =
            ["driver 2", "fast kernels failed (the head Q8_0, in a step of 1: relative", "plain kernels failed"];
        assert!(found == loaded && !line.contains('\n') && parts.iter().all(|part| line.contains(part)), "{line}");
    }
}

#[test]
fn a_damaged_or_unusable_cache_costs_only_the_check() {
    let (folder, (file, model)) = (tempfile::tempdir().unwrap(), open(&spec().draft()));
    let checks = |folder: &Path| start(folder, &model, "1", &[Set::Sound]).1.unwrap();
    checks(folder.path());
    let record = records(folder.path()).remove(0);
    let sound = fs::read_to_string(&record).unwrap();
    for damaged in
        [&b"\xff\0"[..], &sound.as_bytes()[..sound.len() - 3], sound.replace("version 1", "version 2").as_bytes()]
    {
        fs::write(&record, damaged).unwrap();
        assert_eq!([checks(folder.path()), checks(folder.path())], [true, false]);
    }
    let below_a_file = file.path().join("cache");
    assert!(checks(&below_a_file) && checks(&below_a_file));
}

#[test]
fn what_may_pass_is_not_held_against_the_kernels() {
    let (folder, (_file, model)) = (tempfile::tempdir().unwrap(), open(&spec().draft()));
    let full = Set::Troubled(|| Error::OutOfMemory { bytes: 1, reason: "planted".into() });
    for _ in 0..3 {
        assert!(matches!(start(folder.path(), &model, "1", &[full, Set::Sound]), (loaded, Err(_)) if loaded == [0]));
    }
    let mut draft = spec().draft();
    draft.tensor("blk.0.attn_qkv.weight").data[..2].fill(0xff);
    assert!(start(folder.path(), &open(&draft).1, "1", &[Set::Sound; 2]).0 == [0]);
    assert_eq!(start(folder.path(), &model, "1", &[Set::Sound; 2]), (vec![0], Ok(true)));

    // A device that is lost every time is given a rest.
    let lost = Set::Troubled(|| Error::Device { backend: "wgpu", reason: "planted".into() });
    let loaded = [(); 3].map(|()| start(folder.path(), &model, "2", &[lost, Set::Sound]).0);
    assert_eq!(loaded, [vec![0, 1], vec![0, 1], vec![1]]);
    for record in records(folder.path()) {
        fs::File::open(record).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    assert_eq!(start(folder.path(), &model, "2", &[Set::Sound; 2]), (vec![0], Ok(true)));
}

#[test]
fn a_crash_is_remembered_and_an_interruption_is_not() {
    const FOLDER: &str = "TRIAL_FOLDER";
    let (_file, model) = open(&spec().draft());
    if let Some(folder) = env::var_os(FOLDER) {
        drop(_file);
        let end: Trouble =
            || if env::var_os("CRASH").is_some() { std::process::abort() } else { std::process::exit(130) };
        start(folder.as_ref(), &model, "1", &[Set::Troubled(end)]).1.unwrap();
        return;
    }
    for (variable, loaded) in [("CRASH", 1), ("INTERRUPT", 0)] {
        let (folder, mut child) = (tempfile::tempdir().unwrap(), Command::new(env::current_exe().unwrap()));
        child.args(["--exact", std::thread::current().name().unwrap()]).env(FOLDER, folder.path()).env(variable, "1");
        assert!(!child.current_dir(folder.path()).output().unwrap().status.success());
        assert_eq!(start(folder.path(), &model, "1", &[Set::Sound; 2]), (vec![loaded], Ok(true)), "{variable}");
    }
}

#[test]
fn a_fault_in_the_vision_tower_is_found_and_named() {
    let model = Model::open(Spec { size: Size::MICRO, ..Spec::qwen35() }.temp().path()).unwrap();
    let seeing = |spoiled: &str| {
        let mut draft = TowerSpec::tiny(model.shape.hidden).draft();
        draft.tensor(spoiled).data.rotate_left(4);
        model.clone().with_tower(draft.temp().path()).unwrap()
    };
    let truth = seeing("mm.2.bias");
    let finding = |tensor| {
        redlite_trial::compare(&truth, &mut *crate::load(&seeing(tensor), true), options().kv_type(), false).unwrap()
    };
    assert!(matches!(finding("mm.2.bias"), Finding::Agrees { .. }));
    for (tensor, part) in [("v.position_embd.weight", "patches"), ("v.blk.0.attn_qkv.bias", "first block")] {
        assert!(matches!(finding(tensor), Finding::Differs(why) if why.contains(part)), "{tensor}");
    }
}
