//! Steering, the MTP head, and keys and values in 8 bits.

use redlite_backend::{KvType, Options};
use redlite_cuda::Restrictions;
use redlite_model::Model;
use redlite_oracle::Oracle;
use redlite_synth::{Random, Size, Spec};
use redlite_trial::Finding;
use redlite_verify::conformance::{self, Feature};

use crate::{SMALL_GPU, WHOLE_GPU, assert_near, load, logits, no_gpu, options};

fn check(feature: Feature, base: &Options) {
    if no_gpu() {
        return;
    }
    for gpu in [WHOLE_GPU, SMALL_GPU] {
        let load = |model: &Model, kv: KvType| Ok(load(gpu, model, &conformance::options(model, kv, base.clone())));
        feature.check(&load).unwrap().unwrap();
    }
}

#[test]
fn steering_matches_the_oracle() {
    check(Feature::Steering, &options(false));
}

#[test]
fn the_mtp_head_matches_the_oracle_with_and_without_a_cache() {
    check(Feature::Mtp, &options(false));
    check(Feature::Mtp, &Options { cache: Some(1 << 16), ..options(false) });
}

#[test]
fn keys_and_values_in_8_bits_match_the_oracle() {
    check(Feature::Kv8, &options(false));
}

#[test]
fn a_step_that_is_set_aside_keeps_its_bits() {
    check(Feature::SetAside, &options(false));
    check(Feature::SetAside, &Options { cache: Some(1 << 16), ..options(false) });
}

#[test]
fn one_conversation_s_nan_stays_its_own() {
    check(Feature::Isolation, &options(false));
}

#[test]
fn experts_in_host_memory_give_way_and_come_back() {
    if no_gpu() {
        return;
    }
    check(Feature::Pressure, &Options { cache: Some(4 << 20), ..options(false) });
    let (gpu, base) = (Restrictions { integrated: true, ..WHOLE_GPU }, options(false));
    let load = |model: &Model, kv| Ok(load(gpu, model, &conformance::options(model, kv, base.clone())));
    Feature::Pressure.check(&load).unwrap().unwrap();
}

#[test]
fn every_set_of_kernels_passes_the_first_run_check() {
    if no_gpu() {
        return;
    }
    let model =
        Model::open(Spec { size: Size { experts: 64, ..Size::TINY }, ..Spec::qwen3next() }.temp().path()).unwrap();
    let mut device = redlite_cuda::open().unwrap();
    for options in [options(false), Options { cache: Some(1 << 20), kv8: true, ..options(false) }] {
        for kernels in 0..device.kernels(&options).len() {
            let mut backend = device.load(kernels, &model, &options, &|_, _| ()).unwrap();
            let finding = redlite_trial::compare(&model, backend.as_mut(), options.kv_type(), false).unwrap();
            assert!(matches!(finding, Finding::Agrees { .. }), "{kernels}: {finding:?}");
        }
    }
}

#[test]
fn the_last_of_262_144_positions_matches_the_oracle() {
    check(Feature::FarPosition, &options(false));
}

#[test]
fn a_conversation_in_8_bits_stays_near_the_truth_at_any_width_of_head() {
    if no_gpu() {
        return;
    }
    for head_dim in [64, 96] {
        let file = Spec { size: Size { heads: 4, kv_heads: 2, head_dim, ..Size::MICRO }, ..Spec::qwen3next() }.temp();
        let model = Model::open(file.path()).unwrap();
        let tokens = Random::new(6).tokens(70, model.shape.vocab);
        let truth = Oracle::new(&model).logits(&tokens).unwrap();
        let mut backend = load(WHOLE_GPU, &model, &Options { kv8: true, ..options(false) });
        for chunk in [7, 64] {
            let found = logits(&mut *backend, &model, &tokens, chunk);
            assert_near(&found, &truth, false, &format!("heads of {head_dim}, by {chunk}"));
        }
    }
}
