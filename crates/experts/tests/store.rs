//! Slots filled from a real file.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use redlite_experts::{Buffer, BulkReader, Counters, ReadMode, SlotLayout, Store};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Mix, Random, Size, Spec, TempModel};

fn model(size: Size, mix: Mix) -> (TempModel, Model) {
    let file = Spec { size, mix, ..Spec::qwen3next() }.temp();
    let model = Model::open(file.path()).unwrap();
    (file, model)
}

/// Fetches experts and compares their bytes with the file's.
fn check(store: &Store, model: &Model, layer: usize, experts: &[u32]) {
    let ready = store.fetch(layer, experts).unwrap().wait().unwrap();
    assert_eq!(ready.experts().count(), experts.len());
    for (expert, matrices) in ready.experts() {
        let stored = model
            .moes()
            .nth(layer)
            .unwrap()
            .routed
            .tensors()
            .map(|t| t.matrix(expert as usize).read(&model.file).unwrap());
        assert!(experts.contains(&expert) && matrices == stored, "layer {layer}, expert {expert}");
    }
}

#[test]
fn two_slots_through_a_failed_read_an_abort_and_a_later_commit() {
    for mode in [ReadMode::Cached, ReadMode::Uncached] {
        let (file, model) = model(Size { layers: 1, experts: 4, top_k: 2, ..Size::TINY }, Mix::All(BlockType::IQ2_XS));
        let store = Store::new(&model, SlotLayout::new(&model).least_bytes(), mode).unwrap();
        assert_eq!(store.slots(0), 2);
        check(&store, &model, 0, &[0, 1]);
        let (before, bytes) = (store.counters(), std::fs::read(file.path()).unwrap());

        let cut = model.moes().next().unwrap().routed.up.extent(3).offset as usize + 100;
        std::fs::write(file.path(), &bytes[..cut]).unwrap();
        let fetch = store.fetch(0, &[0, 3]).unwrap();
        assert_eq!(fetch.arrived().map(|(expert, _)| expert).collect::<Vec<_>>(), [0]);
        assert!(fetch.wait().unwrap_err().to_string().contains("truncated"));
        assert_eq!((store.published(), store.counters()), (vec![true, false, false, false], before));

        std::fs::write(file.path(), &bytes).unwrap();
        drop(store.fetch(0, &[0, 3]));
        assert_eq!((store.published(), store.counters()), (vec![true, false, false, false], before));

        check(&store, &model, 0, &[0, 3]);
        assert_eq!(store.published(), [true, false, false, true]);
        assert_eq!(store.counters(), Counters { hits: 1, misses: 3, evictions: 0 });
    }
}

#[test]
fn a_prefetch_is_read_once_and_a_wrong_one_blocks_nothing() {
    let (_file, model) = model(Size { layers: 1, experts: 16, top_k: 8, ..Size::TINY }, Mix::All(BlockType::IQ1_M));
    let store = Store::new(&model, SlotLayout::new(&model).least_bytes(), ReadMode::Uncached).unwrap();
    store.prefetch(0, [3, 15]);
    check(&store, &model, 0, &[0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(store.bytes_read(), 9 * model.moes().next().unwrap().routed.expert_bytes() as u64);
}

#[test]
fn growth_beside_reads_spoils_none_and_never_holds_up_hits() {
    let (_file, model) = model(Size::TINY, Mix::All(BlockType::F32));
    let (bytes, experts) = (SlotLayout::new(&model).all_bytes(), Vec::from_iter(0..model.experts_per_moe() as u32));
    let store = Store::new(&model, bytes, ReadMode::Uncached).unwrap();
    check(&store, &model, 0, &[0]);
    store.fetch(0, &[0]).unwrap().grow_meanwhile(100, 1, &|_, _| panic!("nothing is being read"));

    let fetch = store.fetch(1, &experts).unwrap();
    fetch.grow_meanwhile(100, 1, &|pages, provide| (0..pages).for_each(provide));
    drop(fetch.wait().unwrap());
    check(&store, &model, 1, &experts);
    assert!(store.counters().misses == 1 + experts.len() as u64 && store.held_bytes() <= bytes);
}

#[test]
fn every_size_keeps_within_its_bytes_and_serves_every_layer() {
    let (_file, model) = model(Size::TINY, Mix::Every);
    let layout = SlotLayout::new(&model);
    let mut store = Store::new(&model, layout.all_bytes(), ReadMode::Uncached).unwrap();
    while store.warm().unwrap() {}
    assert_eq!(store.bytes_read(), model.routed_expert_bytes());
    for bytes in [layout.all_bytes() / 3, layout.least_bytes(), layout.all_bytes()] {
        let slots = layout.slots(bytes);
        assert!(
            slots.iter().enumerate().map(|(pool, slots)| slots * layout.slot_bytes(pool)).sum::<usize>() as u64
                <= bytes
        );
        store.resize(bytes);
        for layer in 0..model.moes().count() {
            (0..model.experts_per_moe() as u32).for_each(|expert| check(&store, &model, layer, &[expert]));
        }
    }
}

#[test]
fn uncached_bulk_reads_give_the_stored_bytes() {
    // The head takes several pieces, and the queries lie in several extents.
    let (_file, model) = model(Size { vocab: 9000, ..Size::TINY }, Mix::All(BlockType::F32));
    let reader = BulkReader::new(model.file.clone(), ReadMode::Uncached);
    for matrix in model.dense_matrices() {
        let mut found = vec![0; matrix.bytes()];
        reader.read(matrix, &mut found).unwrap();
        assert!(found == matrix.read(&model.file).unwrap(), "{}", matrix.name);
    }
}

#[test]
fn the_valve_sheds_all_but_pinned_experts_and_holds_the_store_down_until_it_opens() {
    let (_file, model) = model(Size::TINY, Mix::All(BlockType::F32));
    let (all, experts) = (SlotLayout::new(&model).all_bytes(), model.experts_per_moe() as u32);
    let mut store = Store::new(&model, all, ReadMode::Uncached).unwrap();
    while store.warm().unwrap() {}
    assert_eq!(store.held_bytes(), all);

    let (valve, last) = (store.valve(), model.moes().count() - 1);
    let pinned = store.fetch(last, &[experts - 2]).unwrap().wait().unwrap();
    valve(-(all as i64) / 2);
    assert!((all / 2..all * 3 / 5).contains(&store.held_bytes()));
    assert!(store.holds(last, experts - 2) && !store.holds(last, experts - 1));
    check(&store, &model, last, &[experts - 2]);
    drop(pinned);
    (0..experts).for_each(|expert| check(&store, &model, last, &[expert]));
    assert!(!store.warm().unwrap() && store.held_bytes() < all * 3 / 5);

    valve(i64::MAX);
    while store.warm().unwrap() {}
    assert_eq!(store.held_bytes(), all);
    store.forget();
    assert!(store.held_bytes() == 0 && !store.published().contains(&true));
}

#[test]
fn fetches_give_the_stored_bytes_while_another_thread_works_the_valve() {
    let (_file, model) = model(Size::TINY, Mix::All(BlockType::F32));
    let store = Store::new(&model, u64::MAX, ReadMode::Uncached).unwrap();
    let (valve, (working, done)) = (store.valve(), std::sync::mpsc::channel::<()>());
    let other = std::thread::spawn(move || {
        for spare in [i64::MIN, i64::MAX, -1 << 20].into_iter().cycle() {
            valve(spare);
            if done.recv_timeout(Duration::from_micros(100)) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
    });
    let mut random = Random::new(3);
    for _ in 0..100 {
        let (layer, first) = (random.below(model.moes().count()), random.below(model.experts_per_moe() - 4) as u32);
        store.prefetch(layer, [first + 3, first + 4]);
        check(&store, &model, layer, &[first, first + 1, first + 2, first + 3]);
    }
    drop(working);
    other.join().unwrap();
}

#[test]
fn the_reads_of_a_forgotten_fetch_write_to_no_one_elses_memory() {
    let (_file, model) = model(Size::TINY, Mix::All(BlockType::F32));
    let (bytes, experts) = (SlotLayout::new(&model).all_bytes(), Vec::from_iter(0..model.experts_per_moe() as u32));
    for mode in [ReadMode::Cached, ReadMode::Uncached] {
        let store = Store::new(&model, bytes, mode).unwrap();
        (0..model.moes().count()).for_each(|layer| std::mem::forget(store.fetch(layer, &experts)));
        drop(store);
        // It would be given the addresses that the store had.
        let next = Buffer::<u8>::zeroed(bytes as usize).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        assert!(next.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_dense_model_has_an_empty_store() {
    let file = Spec { size: Size::TINY, ..Spec::qwen3() }.temp();
    let model = Model::open(file.path()).unwrap();
    let layout = SlotLayout::new(&model);
    assert_eq!((layout.least_bytes(), layout.all_bytes(), layout.slots(1 << 30)), (0, 0, vec![]));
    let mut store = Store::new(&model, 0, ReadMode::Uncached).unwrap();
    [-1 << 20, 1 << 20].into_iter().for_each(store.valve());
    store.resize(1 << 30);
    store.forget();
    assert!(!store.warm().unwrap() && store.published().is_empty());
    assert_eq!((store.held_bytes(), store.bytes_read(), store.counters()), (0, 0, Counters::default()));
}
