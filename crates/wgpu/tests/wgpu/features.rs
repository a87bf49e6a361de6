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
