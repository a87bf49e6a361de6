//! Control vectors, MTP heads, 8-bit pages, far positions and sampling.

use redlite_backend::sampling::{self, Adjustment};
use redlite_backend::{Draw, Memory, Span};
use redlite_synth::Random;
use redlite_verify::conformance::{self, Feature};

use crate::conversations::{fresh, record};
use crate::*;

#[track_caller]
fn conforms(feature: Feature, adjust: fn(Hardware) -> Hardware, cache: Option<u64>) {
    let load = |model: &Model, kv| {
        let options = conformance::options(model, kv, Options { cache, ..options(true) });
        Ok(Box::new(load_as(adjust, model, &options)) as Box<dyn Backend>)
    };
    println!("{}", feature.check(&load).unwrap().unwrap());
}

#[test]
#[ignore = "compiles many kernels"]
fn control_vectors_steer() {
    if !skipped() {
        conforms(Feature::Steering, |found| found, None);
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn an_mtp_head_passes_resident_and_streamed() {
    if !skipped() {
        conforms(Feature::Mtp, |found| found, None);
        conforms(Feature::Mtp, |found| Hardware { unified: false, host_memory: 1 << 30, ..found }, Some(300 << 10));
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn pages_in_8_bits_pass_with_and_without_matrices() {
    if !skipped() {
        conforms(Feature::Kv8, |found| found, None);
        conforms(Feature::Kv8, without_matrices, None);
    }
}

#[test]
#[ignore = "reads 262,144 keys"]
fn attention_passes_at_a_far_position() {
    if !skipped() {
        conforms(Feature::FarPosition, |found| found, None);
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn a_step_that_is_set_aside_keeps_its_bits() {
    if !skipped() {
        conforms(Feature::SetAside, |found| found, None);
        conforms(Feature::SetAside, |found| found, Some(100 << 10));
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn one_conversation_s_nan_stays_its_own() {
    if !skipped() {
        conforms(Feature::Isolation, |found| found, None);
        conforms(Feature::Isolation, without_matrices, Some(150 << 10));
    }
}

#[test]
#[ignore = "compiles many kernels"]
fn experts_in_host_memory_give_way_and_come_back() {
    if !skipped() {
        for cache in [None, Some(20 << 20)] {
            conforms(Feature::Pressure, |found| Hardware { unified: true, ..found }, cache);
        }
        conforms(Feature::Pressure, |found| Hardware { unified: false, host_memory: 1 << 30, ..found }, Some(4 << 20));
        conforms(Feature::Pressure, |found| Hardware { unified: false, host_memory: 0, ..found }, Some(4 << 20));
    }
}

#[test]
fn sampling_under_the_peaks_draws_what_a_search_of_all_logits_does() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&micro());
    let mut backend = load(&model, &options(true));
    let pages = [backend.new_page().unwrap()];
    let span = Span { outputs: 2, ..fresh(&mut backend, &[3, 4], &pages) };
    record(&mut backend, &model, &[span]);
    backend.finish().unwrap();
    let mut random = Random::new(1);
    for case in 0..400 {
        let logits = backend.logits(case % 2).unwrap().to_vec();
        // The best are pushed down, and one of the worst up.
        let ranked = sampling::best(&logits, logits.len());
        let changes = [(0, -9.0), (1, -9.0), (logits.len() - 1, 9.0)].map(|(rank, bias)| Adjustment {
            token: ranked[rank].0,
            repeat_penalty: 1.3,
            bias,
        });
        let draw = Draw {
            row: case % 2,
            temperature: [0.0, 0.7, 50.0][random.below(3)],
            top_k: random.below(7),
            top_p: [1.0, 0.8][random.below(2)],
            min_p: 0.0,
            adjustments: &changes[..random.below(4)],
            allowed: None,
            uniform: random.below(1000) as f32 / 1000.0,
            logprobs: None,
        };
        assert_eq!(backend.sample(&[draw]).unwrap(), [sampling::draw(&logits, &draw).unwrap()], "{draw:?}");
    }
}
