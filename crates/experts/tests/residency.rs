//! The books of a device's slots, and the host memory behind them.

use redlite_experts::{Counters, HostTier, ReadMode, Report, Residency, Slot, Store};
use redlite_model::Model;
use redlite_synth::{Size, Spec};

/// Two layers of eight experts, of which a token takes one, in one pool.
fn residency(slots: usize) -> Residency {
    let file = Spec { size: Size { top_k: 1, ..Size::MICRO }, ..Spec::qwen3next() }.temp();
    let mut residency = Residency::new(&Model::open(file.path()).unwrap());
    residency.lay_out(&[0, 0], &[slots]);
    residency
}

fn report<'a>(layer: usize, chosen: &'a [u32], arrivals: &'a [[u32; 2]]) -> Report<'a> {
    Report { layer, tokens: chosen.len(), chosen, hits: 0, misses: arrivals.len() as u32, arrivals }
}

#[test]
fn empty_slots_are_offered_first_and_then_the_least_used() {
    let mut residency = residency(6);
    residency.follow(report(0, &[5, 5, 5, 6], &[[5, 0], [6, 1]]));
    residency.follow(report(1, &[2, 2, 3, 2], &[[2, 2], [3, 3]]));
    let (shared, apart) = (residency.offers(1), residency.offers_by_layer());
    assert_eq!((shared.slots, shared.of_layer), (vec![4, 5, 3, 1], vec![0..4, 0..4]));
    assert_eq!((apart.slots, apart.of_layer), (vec![4, 1, 0, 5, 3, 2], vec![0..3, 3..6]));
}

#[test]
fn reports_count_the_same_before_and_after_they_are_followed() {
    let mut residency = residency(2);
    let reports = [report(0, &[1, 2], &[[1, 0], [2, 1]]), report(1, &[7], &[[7, 1]])];
    let foreseen = residency.counters(reports);
    reports.into_iter().for_each(|report| residency.follow(report));
    assert_eq!((foreseen, foreseen.0), (residency.counters([]), Counters { hits: 0, misses: 3, evictions: 1 }));
    assert_eq!((residency.tenants(0), residency.find(0, 2)), (&[Some(1), Some(15)][..], None));

    residency.resize(&[1]);
    assert_eq!((residency.take_changes(), residency.counters([]).0.evictions), (vec![15], 2));
}

#[test]
fn the_device_learns_of_a_victim_even_if_its_slot_is_never_filled() {
    let mut residency = residency(1);
    assert_eq!(residency.adopt(0, 3), Slot { pool: 0, index: 0 });
    assert_eq!(residency.take_changes(), [3]);
    assert!(residency.reserve(1, &[4]).is_none());
    residency.release();
    drop(residency.reserve(1, &[4]).unwrap());
    assert_eq!((residency.take_changes(), residency.published().contains(&true)), (vec![3], false));
}

#[test]
fn room_is_made_from_the_coldest_experts_that_may_go() {
    let mut residency = residency(4);
    (0..4).for_each(|expert| _ = residency.adopt(0, expert));
    residency.release();
    residency.take_changes();
    // The uses of 0 come too early in a long step to count, and those of 1 are left out.
    residency.record(0, &[[0; 300], [1; 300], [3; 300]].concat()[..700], |expert| expert != 1);
    residency.record(0, &[2], |_| true);
    residency.evict(0, 2, |key| key != 0);
    assert_eq!((residency.take_changes(), residency.present()), (vec![1, 2], 2));
    residency.evict(0, 1, |_| true);
    assert_eq!((residency.take_changes(), residency.filled_slots(0)), (vec![0], 1));
}

#[test]
fn pinned_layers_go_at_once_and_come_back_one_at_a_time() {
    let file = Spec { size: Size::MICRO, ..Spec::qwen3next() }.temp();
    let store = Store::new(&Model::open(file.path()).unwrap(), 1 << 20, ReadMode::Cached).unwrap();
    let mut tier = HostTier::new(store);
    tier.pin_all((0..4).map(|layer| (layer, 10 << 20)).collect());
    let mut fit = |mebibytes: u64, is_refused: bool| {
        tier.fit(mebibytes << 20, |layer| Ok::<_, ()>((!is_refused).then_some(layer))).unwrap();
        tier.pinned().to_vec()
    };
    // The store has room for half of the other three.
    assert_eq!([fit(25, false), fit(99, false), fit(99, false)], [&[0][..], &[0, 1], &[0, 1, 2]]);
    assert!(fit(99, true).is_empty() && fit(99, false).is_empty());

    tier.pin_all((0..4).map(|layer| (layer, 10 << 20)).collect());
    for room in [25 << 20, 99 << 20] {
        tier.fit(room, |layer| Ok::<_, ()>(Some(layer))).unwrap();
    }
    tier.forget();
    assert_eq!(tier.pinned(), [0]);
}
