//! The suite that every backend passes, and the check of a first run.

use redlite_backend::Options;
use redlite_cuda::Restrictions;
use redlite_model::Model;
use redlite_synth::{Mix, Size, Spec};
use redlite_trial::Finding;
use redlite_verify::conformance::{Bounds, Case, Subject};
use redlite_verify::harness::open;

use crate::{SMALL_GPU, WHOLE_GPU, no_gpu, options};

/// The GPUs on which a case runs, each with a size of the expert cache.
fn configurations(case: Case) -> Vec<(Restrictions, Option<u64>)> {
    let both = |cache| vec![(WHOLE_GPU, cache), (SMALL_GPU, cache)];
    // With eight multiprocessors, blocks take 16 or 32 tokens; on an older GPU they share each tile's columns.
    let middling = [WHOLE_GPU, SMALL_GPU].map(|gpu| (Restrictions { multiprocessors: Some(8), ..gpu }, None));
    match case {
        Case::Pressure => [both(Some(4 << 20)), vec![(Restrictions { integrated: true, ..WHOLE_GPU }, None)]].concat(),
        Case::Dense | Case::Mtp | Case::SetAside | Case::Stages => [both(None), both(Some(1 << 16))].concat(),
        Case::Replay => [700 << 10, 1700 << 10, 3400 << 10].map(|cache| (WHOLE_GPU, Some(cache))).into(),
        Case::Products => [both(None), middling.into()].concat(),
        _ => both(None),
    }
}

fn with_subject((gpu, cache): (Restrictions, Option<u64>), check: impl FnOnce(Subject)) {
    let load = |model: &Model, options: &Options| redlite_cuda::load_with(gpu, model, options, &|_, _| ());
    println!("{gpu:?}, cache {cache:?}");
    check(Subject::new(&load, Options { cache, ..options(false) }, Bounds::HALVES));
}

fn conforms(case: Case) {
    if no_gpu() {
        return;
    }
    if !case.runs_on_gpus() {
        return with_subject((WHOLE_GPU, None), |subject| subject.assert_refused(case));
    }
    for configuration in configurations(case) {
        with_subject(configuration, |subject| subject.assert(case));
    }
}

redlite_verify::conformance_tests!(conforms);

/// A launch may have matrices of several types, so more mixtures of them are tried than the suite has.
#[test]
fn any_type_serves_in_any_tensor() {
    if no_gpu() {
        return;
    }
    for (seed, gpu) in (3..=6).flat_map(|seed| [(seed, WHOLE_GPU), (seed, SMALL_GPU)]) {
        let spec = Spec { mix: Mix::Every, seed, ..Spec::qwen3next() };
        with_subject((gpu, None), |subject| subject.assert_model(&spec, 12));
    }
}

#[test]
fn every_set_of_kernels_passes_the_first_run_check() {
    if no_gpu() {
        return;
    }
    let mut device = redlite_cuda::open().unwrap();
    for spec in [Spec { size: Size { experts: 64, ..Size::TINY }, ..Spec::qwen3next() }, Spec::qwen35()] {
        let model = open(&spec.draft()).unwrap();
        for options in [options(false), Options { cache: Some(1 << 20), kv8: true, ..options(false) }] {
            for kernels in 0..device.kernels(&options).len() {
                let mut backend = device.load(kernels, &model, &options, &|_, _| ()).unwrap();
                let finding = redlite_trial::compare(&model, backend.as_mut(), options.kv_type(), false).unwrap();
                assert!(matches!(finding, Finding::Agrees { .. }), "{kernels}: {finding:?}");
            }
        }
    }
}
