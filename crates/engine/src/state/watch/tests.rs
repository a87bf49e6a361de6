//! The CPU backend on a simulated host, whose clock and neighbour the tests move.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use redlite_backend::{Error, Held, Options};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Mix, Size, Spec};

use super::super::{Kind, Share, StateStore};
use crate::host::Reading;
use crate::pressure::{Gauge, Watcher};

const MIB: u64 = 1 << 20;
const TICK: Duration = Duration::from_millis(50);

struct Host {
    store: StateStore,
    watcher: Watcher,
    /// What the process holds, and what its neighbour leaves it.
    figures: Arc<[AtomicU64; 2]>,
    now: Instant,
    budget: u64,
}

impl Host {
    /// All experts are cached, and six idle conversations of 2 MiB or so fill the rest of the budget.
    fn full() -> Self {
        let size = Size { experts: 32, context: 1 << 20, ..Size::TINY };
        let model =
            Model::open(Spec { size, mix: Mix::All(BlockType::F32), ..Spec::qwen3next() }.temp().path()).unwrap();
        let ample = redlite_cpu::plan(&model, &Options::new(1, 1 << 30)).unwrap();
        let tokens = (2 * MIB) as usize / ample.capacity.page_bytes * 64;
        let each = (2 * MIB as usize + ample.capacity.state_bytes) as u64;
        let budget = ample.host.dense + ample.host.scratch + ample.host.experts + 6 * each;
        let backend = redlite_cpu::load(&model, &Options::new(1, budget), &|_, _| ()).unwrap();
        let figures = Arc::new([AtomicU64::new(0), AtomicU64::new(budget)]);
        let (seen, gauge, now) = (figures.clone(), Arc::<Gauge>::default(), Instant::now());
        let probe = move |_| {
            Ok(Reading { own: seen[0].load(Relaxed), ceiling: seen[1].load(Relaxed), brink: seen[1].load(Relaxed) })
        };
        let watcher = Watcher::new(Box::new(probe), backend.valve(), gauge.clone(), now);
        let share = Share::new(gauge, backend.as_ref());
        let mut host =
            Self { store: StateStore::new(backend, None).watching(share, None), watcher, figures, now, budget };
        for token in 0..6 {
            let (mut timeline, _) = host.store.resume(&[]).unwrap();
            host.store.grow(&mut timeline, tokens).unwrap();
            timeline.position = tokens;
            host.store.retire(timeline, &vec![token; tokens], Kind::Turn);
        }
        host.idle(0, 1);
        assert_eq!((host.held().experts, host.store.cache.entries.len()), (ample.host.experts, 6));
        host
    }

    fn held(&self) -> Held {
        self.store.pool.backend.held()
    }

    /// One tick passes, in which the scheduler is busy and the neighbour holds `taken` bytes.
    fn tick(&mut self, taken: u64) {
        self.figures[0].store(self.held().total(), Relaxed);
        self.figures[1].store(self.budget - taken, Relaxed);
        self.now += TICK;
        self.watcher.tick(self.now);
    }

    /// The same with an idle scheduler. Gives how often it went back to warming.
    fn idle(&mut self, taken: u64, ticks: usize) -> usize {
        let warms = |_: &usize| {
            self.tick(taken);
            let may_warm = self.store.heed_memory(0);
            while self.store.pool.backend.warm().unwrap() {}
            may_warm
        };
        (0..ticks).filter(warms).count()
    }
}

#[test]
fn idle_conversations_go_first_then_experts_and_both_come_back_only_after_a_calm() {
    let mut host = Host::full();
    let full = host.held();
    host.tick(8 * MIB);
    assert!(host.store.is_pressed());
    host.idle(8 * MIB, 1);
    assert!(!host.store.is_pressed() && host.store.cache.entries.len() == 3);
    assert!(host.held().experts + 2 * MIB > full.experts);

    let taken = full.experts / 2 + full.states;
    host.idle(taken, 1);
    assert!(host.held().total() <= host.budget - taken && host.store.cache.entries.len() == 3);
    host.idle(full.experts + full.states, 1);
    assert!(host.held().total() <= full.dense + full.scratch + MIB && host.store.cache.entries.is_empty());

    // A compiler that comes and goes.
    let rises = (0..10).map(|_| host.idle(0, 80) + host.idle(full.experts + full.states, 10));
    assert_eq!((rises.sum::<usize>(), host.held().experts < MIB), (0, true));
    assert_eq!((host.idle(0, 210), host.held().experts), (1, full.experts));
}

#[test]
fn experts_give_way_to_100_mib_a_second_while_the_scheduler_is_in_one_long_layer() {
    let mut host = Host::full();
    let full = host.held();
    for taken in (0..full.experts).step_by(5 * MIB as usize) {
        host.tick(taken);
        assert!(host.held().total() + taken <= host.budget + 16 * MIB, "{taken}");
    }
    assert!(host.held().experts < full.experts / 2);
}

#[test]
fn without_room_steps_get_shorter_and_a_growing_conversation_is_refused() {
    let mut host = Host::full();
    let full = host.held();
    assert_eq!(host.store.step_tokens(), host.store.pool.capacity.step_tokens);
    host.idle(full.experts + full.states - 4 * MIB, 1);
    assert!(host.store.step_tokens() < host.store.pool.capacity.step_tokens);
    let (mut timeline, _) = host.store.resume(&[]).unwrap();
    let tokens = |bytes: u64| bytes as usize / host.store.pool.capacity.page_bytes * 64;
    let (fitting, too_many) = (tokens(3 * MIB), tokens(5 * MIB));
    host.store.grow(&mut timeline, fitting).unwrap();
    assert!(matches!(host.store.grow(&mut timeline, too_many), Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_running_sequence_must_end_only_while_a_neighbour_grows_into_the_last_of_the_room() {
    let mut host = Host::full();
    let large = host.held().experts;
    host.store.check_running(large).unwrap();
    host.tick(10 * MIB);
    assert!(host.store.check_running(large).is_err());
    host.store.check_running(MIB).unwrap();
    host.idle(10 * MIB, 1);
    host.store.check_running(large).unwrap();
}
