//! The memory of conversations.

use redlite_backend::Memory;
use redlite_synth::Random;

use crate::*;

#[test]
fn pages_survive_as_they_and_states_take_turns_with_the_budget() {
    if skipped() {
        return;
    }
    let model = open(&Spec { size: Size { layers: 4, ..Size::MICRO }, ..micro() });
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
    let model = open(&micro());
    let mut backend = load_as(|found| Hardware { unified: true, ..found }, &model, &options(true));
    let (state, mut pages) = (backend.new_state().unwrap(), [(); 1000].map(|()| backend.new_page().unwrap()).to_vec());
    let (full, kept) = (backend.held().states, pages.pop().unwrap());
    let values = Random::new(1).floats(backend.plan().capacity.page_bytes / 4, 1.0);
    backend.write_page(kept, &values).unwrap();
    backend.free_state(state);
    pages.into_iter().for_each(|page| backend.free_page(page));
    assert!(backend.held().states < full / 3 && backend.read_page(kept).unwrap() == values);
}
