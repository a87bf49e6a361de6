//! Ragged batches, snapshots, and transfers of state.

use redlite_gguf::BlockType;
use redlite_oracle::{MixerState, Oracle, State};
use redlite_synth::{Mix, Random, Size, Spec, TempModel};

use crate::*;

fn small() -> (TempModel, Model, Box<dyn Backend>) {
    let size = Size { layers: 4, attention_every: 2, state_dim: 64, head_dim: 64, context: 1024, ..Size::MICRO };
    let file = Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    let backend = load(fastest(), &model, &options(true));
    (file, model, backend)
}

#[test]
fn spans_of_one_step_give_the_bits_that_they_give_alone() {
    let (_file, model, mut backend) = small();
    let prompts = [1, 300, 7, 1].map(|len| Random::new(len as u64).tokens(len, model.shape.vocab));
    let alone: Vec<_> = prompts.iter().flat_map(|tokens| logits(&mut *backend, &model, tokens, 50).pop()).collect();
    let sequences = prompts.each_ref().map(|tokens| Sequence::new(&mut *backend, tokens.len()));
    let spans: Vec<_> =
        sequences.iter().zip(&prompts).map(|(s, tokens)| Span { outputs: 1, ..s.span(tokens, &[]) }).collect();
    assert_eq!(step(&mut *backend, &model, &spans).unwrap(), alone);
}

#[test]
fn tokens_without_logits_leave_their_keys_and_values_and_skip_the_rest_of_the_last_layer() {
    let (_file, model, mut backend) = small();
    // The long prompts have chunks with no output, and the outputs of the second start in a chunk before its last.
    let prompts = [9, 600, 1, 700].map(|len| Random::new(len as u64).tokens(len, model.shape.vocab));
    let [whole, kept] = [false, true].map(|keeps| {
        let sequences = prompts.each_ref().map(|tokens| Sequence::new(&mut *backend, tokens.len()));
        let spans = [(0, 0), (1, 98), (2, 1), (3, 0)]
            .map(|(i, outputs)| Span { outputs, ..sequences[i].span(&prompts[i], &[]) });
        backend.begin(&spans).unwrap();
        if keeps {
            backend.keep_outputs();
        }
        backend.attention(1).unwrap();
        backend.route(1).unwrap();
        let routed = backend.read_routing().unwrap().experts.len() / model.shape.top_k;
        backend.experts(1, Branches::Both).unwrap();
        backend.head().unwrap();
        let logits: Vec<_> = (0..99).map(|row| backend.logits(row).unwrap().to_vec()).collect();
        let pages: Vec<_> =
            sequences.iter().flat_map(|s| &s.pages).map(|&page| backend.read_page(page).unwrap()).collect();
        (routed, (logits, pages, backend.last_experts().unwrap()))
    });
    assert_eq!((whole.0, kept.0), (1310, 101));
    assert!(whole.1 == kept.1);
}

#[test]
fn a_snapshot_inside_a_span_is_the_state_at_that_token() {
    let (_file, model, mut backend) = small();
    let tokens = Random::new(2).tokens(300, model.shape.vocab);
    let snapshots = [1, 2, 256, 257, 300].map(|after| Snapshot { after, into: backend.new_state().unwrap() });
    let whole = Sequence::new(&mut *backend, 300);
    step(&mut *backend, &model, &[Span { outputs: 0, ..whole.span(&tokens, &snapshots) }]).unwrap();
    for Snapshot { after, into } in snapshots {
        let part = Sequence::new(&mut *backend, after);
        step(&mut *backend, &model, &[Span { outputs: 0, ..part.span(&tokens[..after], &[]) }]).unwrap();
        assert_eq!(backend.read_state(into).unwrap(), backend.read_state(part.state).unwrap(), "after {after}");
    }
}

#[test]
fn states_and_pages_travel_in_the_shared_layout() {
    let (_file, model, mut backend) = small();
    let tokens = Random::new(3).tokens(PAGE_TOKENS + 3, model.shape.vocab);
    let (history, next) = tokens.split_at(PAGE_TOKENS);
    let mut sequence = Sequence::new(&mut *backend, tokens.len());
    sequence.feed(&mut *backend, &model, history, 32);

    let (oracle, mut truth) = (Oracle::new(&model), State::new(&model));
    history.iter().for_each(|&token| drop(oracle.step(token, &mut truth).unwrap()));
    let (mut true_state, mut true_page) = (Vec::new(), Vec::new());
    for layer in truth.layers {
        match layer {
            MixerState::Recurrent(state) => true_state.extend([state.history, state.matrices].concat()),
            MixerState::Attention(cache) => true_page.extend([cache.keys, cache.values].concat()),
        }
    }
    let (state, page) = (backend.read_state(sequence.state).unwrap(), backend.read_page(sequence.pages[0]).unwrap());
    assert!(error(&state, &true_state) < 1e-5);
    assert!(error(&page, &true_page) < 1e-5);

    let [mut written, mut copied] =
        [0; 2].map(|_| Sequence { position: PAGE_TOKENS, ..Sequence::new(&mut *backend, 128) });
    backend.write_state(written.state, &state).unwrap();
    backend.write_page(written.pages[0], &page).unwrap();
    backend.copy_state(sequence.state, copied.state).unwrap();
    backend.copy_page(sequence.pages[0], copied.pages[0]).unwrap();
    let expected = sequence.feed(&mut *backend, &model, next, 1);
    assert_eq!(written.feed(&mut *backend, &model, next, 1), expected);
    assert_eq!(copied.feed(&mut *backend, &model, next, 1), expected);
}
