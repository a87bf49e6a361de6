//! What is not a number fails the tokens that see it, and no others.

use redlite_backend::{Draw, Error};
use redlite_gguf::BlockType;
use redlite_synth::{Mix, Random, Size, Spec, TempModel};

use crate::*;

/// The token whose embedding is not a number.
const BAD: u32 = 0;

/// The first layer of Granite and of the dense Qwen3 is attention, and Qwen3-Next's is recurrent.
fn damaged_models() -> impl Iterator<Item = (TempModel, Model)> {
    let cases = [
        (Spec::granitemoe(), BlockType::Q8_0),
        (Spec::qwen3(), BlockType::Q8_0),
        (Spec::qwen3next(), BlockType::BF16),
        (Spec::qwen3next(), BlockType::F32),
    ];
    cases.into_iter().map(|(spec, kind)| {
        let (size, layout) = (Size { experts: 70, ..Size::MICRO }, Spec::qwen3next().layout);
        let types = vec![("token_embd", BlockType::F32), ("ffn_gate_inp.", BlockType::BF16)];
        let mut draft = Spec { size, mix: Mix::All(kind), types, layout, ..spec }.draft();
        draft.tensor("token_embd.weight").data[..4].copy_from_slice(&f32::NAN.to_le_bytes());
        let file = draft.temp();
        let model = Model::open(file.path()).unwrap();
        (file, model)
    })
}

#[test]
fn a_token_that_is_not_a_number_spares_earlier_tokens_other_spans_and_later_users_of_its_page() {
    for (_file, model) in damaged_models() {
        let good: Vec<_> = Random::new(1).tokens(40, 200).into_iter().map(|token| token + 1).collect();
        let bad = [&good[..10], &[BAD], &good[11..30]].concat();
        for isa in Isa::available() {
            for (exact, kv8) in [(false, false), (false, true), (true, false)] {
                let backend = &mut *load(isa, &model, &Options { kv8, ..options(exact) });
                let what = format!("{}, exact {exact}, kv8 {kv8}", isa.name());
                let truth = logits(backend, &model, &good, 40);

                let [before, mut failed, after] = [0; 3].map(|_| Conversation::new(backend, 40).unwrap());
                let snapshot = [Snapshot { after: 7, into: backend.new_state().unwrap() }];
                let damaged = Span { snapshots: &snapshot, ..failed.span(&bad) };
                let spans = [before.span(&good[..1]), damaged, after.span(&good[..20])];
                let found = harness::step(backend, &model, &spans).unwrap();
                assert!(
                    found[..1] == truth[..1] && found[1..11] == truth[..10] && found[31..] == truth[..20],
                    "{what}"
                );
                for row in 0..found.len() {
                    let drawn = backend.sample(&[Draw { row, ..Draw::GREEDY }]);
                    assert_eq!(matches!(drawn, Err(Error::NotANumber)), (11..31).contains(&row), "{what}, row {row}");
                }

                // The page still holds the damaged tokens, beyond this conversation's end.
                (failed.state, failed.position) = (snapshot[0].into, 7);
                assert!(failed.feed(backend, &model, &good[7..], 2).unwrap() == truth[7..], "{what}");
            }
        }
    }
}

#[test]
fn a_weight_that_is_not_finite_is_not_rounded_away() {
    let numbers: [(_, &[u8]); 4] = [
        (BlockType::F32, &f32::NAN.to_le_bytes()),
        (BlockType::F16, &half::f16::NEG_INFINITY.to_le_bytes()),
        (BlockType::F16, &half::f16::NAN.to_le_bytes()),
        (BlockType::BF16, &half::bf16::NAN.to_le_bytes()),
    ];
    for (kind, bytes) in numbers {
        let mut draft = Spec { size: Size::MICRO, mix: Mix::All(kind), ..Spec::qwen3next() }.draft();
        draft.tensor("blk.0.attn_qkv.weight").data[..bytes.len()].copy_from_slice(bytes);
        let file = draft.temp();
        let model = Model::open(file.path()).unwrap();
        for (isa, chunk) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 9)]) {
            let backend = &mut *load(isa, &model, &options(false));
            Conversation::new(backend, 9).unwrap().feed(backend, &model, &[5; 9], chunk).unwrap();
            assert!(matches!(backend.sample(&[Draw::GREEDY]), Err(Error::NotANumber)), "{kind} on {}", isa.name());
        }
    }
}
