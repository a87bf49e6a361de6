//! Ragged batches, snapshots, and the memory of conversations.

use redlite_backend::{Branches, Memory, PageId, Snapshot, Span};
use redlite_synth::Random;

use crate::*;

/// Records a step, without running it.
pub fn record(backend: &mut Wgpu, model: &Model, spans: &[Span]) {
    backend.begin(spans).unwrap();
    for (number, layer) in model.layers.iter().enumerate() {
        if layer.is_recurrent() { backend.delta_net(number) } else { backend.attention(number) }.unwrap();
        backend.route(number).unwrap();
        backend.experts(number, Branches::Both).unwrap();
    }
    backend.head().unwrap();
}

/// The start of a conversation, with logits for its last token.
pub fn fresh<'a>(backend: &mut Wgpu, tokens: &'a [u32], pages: &'a [PageId]) -> Span<'a> {
    Span { tokens, position: 0, state: backend.new_state().unwrap(), pages, snapshots: &[], outputs: 1 }
}

#[test]
#[ignore = "compiles many kernels"]
fn ragged_batches_and_snapshots_give_what_each_conversation_does_alone() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&micro());
    let vocab = model.shape.vocab;
    let mut backend = load(&model, &Options { cache: Some(100 << 10), ..options(true) });
    for lengths in [[1, 5, 2], [1, 40, 7]] {
        let prompts = lengths.map(|len| Random::new(len as u64).tokens(len, vocab));
        let pages = lengths.map(|_| [backend.new_page().unwrap()]);
        let snapshots = [1, 2, lengths[1]].map(|after| Snapshot { after, into: backend.new_state().unwrap() });
        let mut spans = [0, 1, 2].map(|i| fresh(&mut backend, &prompts[i], &pages[i]));
        spans[1].snapshots = &snapshots;
        record(&mut backend, &model, &spans);
        backend.finish().unwrap();
        let together = [0, 1, 2].map(|row| backend.logits(row).unwrap().to_vec());
        for (prompt, found) in prompts.iter().zip(together) {
            let alone = logits(&mut backend, &model, prompt, 1).unwrap();
            assert!(error(&found, &alone[alone.len() - vocab..]) < 1e-5);
        }
        for Snapshot { after, into } in snapshots {
            let part = fresh(&mut backend, &prompts[1][..after], &pages[1]);
            record(&mut backend, &model, &[part]);
            backend.finish().unwrap();
            assert!(error(&backend.read_state(into).unwrap(), &backend.read_state(part.state).unwrap()) < 1e-5);
        }
    }
}

#[test]
fn pages_survive_as_they_and_states_take_turns_with_the_budget() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&Spec { size: Size { layers: 4, ..Size::MICRO }, ..micro() });
    let vram = 8 << 20;
    let mut backend =
        load_as(|found| Hardware { unified: true, ..found }, &model, &Options { vram: Some(vram), ..options(false) });
    let capacity = backend.plan().capacity;
    // Small whole numbers, which F16 holds exactly.
    let contents = |seed: usize| Vec::from_iter((0..capacity.page_bytes / 2).map(|i| ((i + 7 * seed) % 1021) as f32));
    let mut pages = Vec::new();
    for seed in 0..capacity.state_budget as usize / capacity.page_bytes {
        pages.push((seed, backend.new_page().unwrap()));
        backend.write_page(pages[seed].1, &contents(seed)).unwrap();
    }
    assert!(pages.len() > 40);
    pages.extract_if(.., |page| page.0 % 9 > 1).for_each(|page| backend.free_page(page.1));
    let room = capacity.state_budget as usize - pages.len() * capacity.page_bytes;
    let states: Vec<_> = (0..room / capacity.state_bytes).map(|_| backend.new_state().unwrap()).collect();
    assert!(backend.peak_device_bytes() <= vram, "{}", backend.peak_device_bytes());

    backend.copy_page(pages[3].1, pages[0].1).unwrap();
    pages[0].0 = pages[3].0;
    pages.into_iter().for_each(|(seed, page)| assert_eq!(backend.read_page(page).unwrap(), contents(seed)));
    let values = Random::new(1).floats(capacity.state_bytes / 4, 1.0);
    backend.write_state(states[0], &values).unwrap();
    backend.copy_state(states[0], states[1]).unwrap();
    assert_eq!(backend.read_state(states[1]).unwrap(), values);
    assert!(backend.read_state(states[2]).unwrap().iter().all(|&value| value == 0.0));
}

#[test]
fn unified_memory_gets_freed_pages_and_states_back() {
    if skipped() {
        return;
    }
    let (_file, model) = open(&micro());
    let mut backend = load_as(|found| Hardware { unified: true, ..found }, &model, &options(true));
    let (state, mut pages) = (backend.new_state().unwrap(), [(); 1000].map(|()| backend.new_page().unwrap()).to_vec());
    let (full, kept) = (backend.held().states, pages.pop().unwrap());
    let values = Random::new(1).floats(backend.plan().capacity.page_bytes / 4, 1.0);
    backend.write_page(kept, &values).unwrap();
    backend.free_state(state);
    pages.into_iter().for_each(|page| backend.free_page(page));
    assert!(backend.held().states < full / 3 && backend.read_page(kept).unwrap() == values);
}
