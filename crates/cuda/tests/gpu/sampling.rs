//! The device's draws against the host's.

use redlite_backend::sampling::{self, Adjustment};
use redlite_backend::{Draw, Error};
use redlite_model::Model;
use redlite_synth::{Random, Size, Spec};
use redlite_verify::harness::logits;

use crate::{WHOLE_GPU, load, no_gpu, options};

#[test]
fn draws_equal_the_hosts() {
    if no_gpu() {
        return;
    }
    let vocab = 9001;
    let file = Spec { size: Size { vocab, ..Size::MICRO }, ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    let mut backend = load(WHOLE_GPU, &model, &options(false));
    let rows = logits(&mut *backend, &model, &[7, 8, 9], 3).unwrap();

    let mut random = Random::new(4);
    let mask: Vec<_> = (0..200).map(|_| random.bits() as u32).collect();
    let leaders = sampling::best(&rows[0], 5).into_iter();
    let adjustments: Vec<_> =
        leaders.map(|(token, _)| Adjustment { token, repeat_penalty: 1.5, bias: -0.25 }).collect();
    let draws: Vec<_> = (0..300)
        .map(|_| Draw {
            row: random.below(3),
            temperature: [0.0, 0.3, 1.0, 4.0][random.below(4)],
            top_k: [0, 0, 1, 20, 500, 5000][random.below(6)],
            top_p: [1.0, 0.8][random.below(2)],
            min_p: [0.0, 0.05][random.below(2)],
            adjustments: &adjustments[..5 * random.below(2)],
            allowed: [None, None, Some(&mask[..]), Some(&mask[..1])][random.below(4)],
            uniform: random.below(1000) as f32 / 1000.0,
            logprobs: (random.below(10) == 0).then_some(3),
        })
        .collect();
    for (draw, found) in draws.iter().zip(backend.sample(&draws).unwrap()) {
        // The two sum in different orders, so a draw on the edge between two tokens may fall either way.
        let near = |shift: f32| {
            sampling::draw(&rows[draw.row], &Draw { uniform: (draw.uniform + shift).max(0.0), ..*draw }).unwrap()
        };
        assert!([0.0, -2e-6, 2e-6].map(near).contains(&found), "{draw:?} gave {found:?}, not {:?}", near(0.0));
    }
    for temperature in [0.0, 1.0] {
        let nothing = Draw { allowed: Some(&[]), temperature, ..Draw::GREEDY };
        assert!(matches!(backend.sample(&[nothing]), Err(Error::NoTokenAllowed)));
    }
}

#[test]
fn damaged_weights_give_an_error_and_no_token() {
    if no_gpu() {
        return;
    }
    let file = Spec { size: Size { head_dim: 64, ..Size::MICRO }, ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    let mut bytes = std::fs::read(file.path()).unwrap();
    bytes[model.blocks[1].norm.as_ref().unwrap().extent.offset as usize..][..4]
        .copy_from_slice(&f32::NAN.to_le_bytes());
    std::fs::write(file.path(), bytes).unwrap();
    let mut backend = load(WHOLE_GPU, &model, &options(false));
    for count in [1, 20] {
        logits(&mut *backend, &model, &vec![7; count], count).unwrap();
        for temperature in [0.0, 1.0] {
            assert!(matches!(backend.sample(&[Draw { temperature, ..Draw::GREEDY }]), Err(Error::NotANumber)));
        }
    }
}
