//! Sampling with the help of the peaks that the GPU finds.

use redlite_backend::Draw;
use redlite_backend::sampling::{self, Adjustment};
use redlite_synth::Random;

use crate::*;

#[test]
fn sampling_under_the_peaks_draws_what_a_search_of_all_logits_does() {
    if skipped() {
        return;
    }
    let model = open(&micro());
    let mut backend = load(&model, &options(true));
    logits(&mut backend, &model, &[3, 4], 2).unwrap();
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
