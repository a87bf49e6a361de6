//! The kernels that only long steps take, and the bits of short ones.

use redlite_backend::{Memory, Snapshot};
use redlite_oracle::Oracle;
use redlite_synth::Random;

use crate::*;

/// Rows and columns are no multiples of a tile, and the matrices are unpacked in several pieces.
#[test]
#[ignore = "compiles many kernels"]
fn wide_tiles_and_unpacked_weights_give_the_oracle_s_logits() {
    if skipped() || !has_matrices() {
        return;
    }
    let tile = 8 * redlite_wgpu::hardware().unwrap().matrices.unwrap().side;
    let size = Size { layers: 1, hidden: 96, ffn_width: 8 * tile + 32, context: 2048, ..Size::MICRO };
    let dense = Spec { size, mix: Mix::All(BlockType::Q8_0), types: vec![("ffn_up", BlockType::F32)], ..Spec::qwen3() };
    let routed = Spec { size: Size { experts: 4, top_k: 2, ..size }, ..micro() };
    for (spec, lengths, kernels) in [(dense, &[3, 8][..], &["Wide", "Unpacked"][..]), (routed, &[2], &["Wide"])] {
        let (model, tokens) = (open(&spec), Random::new(1).tokens(lengths[lengths.len() - 1] * tile + 5, size.vocab));
        let truth = Oracle::new(&model).logits(&tokens).unwrap();
        let mut backend = load(&model, &Options { context: Some(2048), ..options(false) });
        backend.cut_gemms();
        for (len, kernel) in lengths.iter().map(|tiles| tiles * tile + 5).zip(kernels) {
            let conversation = Conversation::new(&mut backend, len).unwrap();
            let span = Span { outputs: 8, ..conversation.span(&tokens[..len]) };
            let found = harness::step(&mut backend, &model, &[span]).unwrap();
            let found = error(&found.concat(), &truth[len - 8..len].concat());
            assert!(found < 4e-3, "{len} tokens: {found}");
            assert!(backend.kernel_names().iter().any(|name| name.contains(kernel)), "{len} tokens took no {kernel}");
        }
    }
}

/// The steps cross into a page. Each leaves a snapshot after every token, and the next goes on from one of them.
#[test]
#[ignore = "compiles many kernels"]
fn a_step_that_checks_drafts_has_the_bits_of_decoding() {
    if skipped() {
        return;
    }
    let size = Size { head_dim: 64, ..Size::MICRO };
    // The head is large enough for a workgroup to take several tokens.
    drafts_have_the_bits_of_decoding(&open(&Spec { size: Size { vocab: 16_400, ..size }, ..micro() }));
    drafts_have_the_bits_of_decoding(&open(&Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::gpt_oss() }));
}

fn drafts_have_the_bits_of_decoding(model: &Model) {
    let tokens = Random::new(1).tokens(76, model.shape.vocab);
    let backend = &mut load_as(|found| Hardware { integer_dots: true, ..found }, model, &options(false));
    let [decoded, checked @ ..] = [1, 2, 3, backend.alike_tokens()].map(|chunk| {
        let (mut conversation, mut rows) = (Conversation::new(backend, tokens.len()).unwrap(), Vec::new());
        conversation.feed(backend, model, &tokens[..60], 30).unwrap();
        let states = Vec::from_iter((1..chunk).map(|_| backend.new_state().unwrap()));
        let mut snapshots = Vec::from_iter((1..).zip(states).map(|(after, into)| Snapshot { after, into }));
        while let Some(drafted) = tokens.get(conversation.position..conversation.position + chunk) {
            let span = Span { snapshots: &snapshots, ..conversation.span(drafted) };
            let (found, accepted) = (harness::step(backend, model, &[span]).unwrap(), 1 + rows.len() % chunk);
            if let Some(snapshot) = snapshots.get_mut(accepted - 1) {
                std::mem::swap(&mut conversation.state, &mut snapshot.into);
            }
            rows.extend_from_slice(&found[..accepted]);
            conversation.advance(&drafted[..accepted]);
        }
        rows
    });
    for (number, rows) in checked.iter().enumerate() {
        assert!(rows.len() > 8 && *rows == decoded[..rows.len()], "case {number}");
    }
}
