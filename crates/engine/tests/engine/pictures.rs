//! Pictures: each is read once, known by its content, and keeps nobody waiting.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use redlite_backend::Picture;
use redlite_engine::{Error, Grid, Pixels, PromptPicture, Resources, Speculation, StateDir};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Architecture, Mix, Mtp, Size, Spec, TensorLayout, TowerSpec};

use crate::*;

const PAD: u32 = 0;
/// Longer than the tower may run before it looks up.
const SLOW_STAGE: Duration = Duration::from_millis(110);

/// Noise from a seed. That of seed 0 cannot be decoded.
struct Noise(u8);

impl Pixels for Noise {
    fn hash(&self) -> [u8; 32] {
        [self.0; 32]
    }

    fn working_bytes(&self, _: [usize; 2]) -> u64 {
        0
    }

    fn resized(&self, [width, height]: [usize; 2]) -> Result<Vec<u8>, String> {
        let byte = |at: usize| ((at + 1).wrapping_mul(usize::from(self.0) * 7919) % 251) as u8;
        if self.0 == 0 { Err("it is torn".into()) } else { Ok((0..3 * width * height).map(byte).collect()) }
    }
}

/// A prompt, and the ids that a scripted model sees in it.
#[derive(Clone, Default)]
struct Shown {
    tokens: Vec<u32>,
    pictures: Vec<PromptPicture>,
    seen: Vec<u32>,
}

impl Shown {
    fn text(mut self, ids: &[u32]) -> Self {
        self.tokens.extend(ids);
        self.seen.extend(ids);
        self
    }

    fn picture(mut self, seed: u8, rows: usize, columns: usize) -> Self {
        let (start, grid) = (self.tokens.len(), Grid { rows, columns });
        let pixels = Noise(seed).resized([32 * columns, 32 * rows]).unwrap_or(vec![0; Picture::TOKEN_BYTES]);
        self.pictures.push(PromptPicture { start, grid, pixels: Arc::new(Noise(seed)) });
        self.tokens.resize(start + grid.tokens(), PAD);
        self.seen.extend(model().sees(&pixels));
        self
    }

    fn request(&self) -> Request {
        Request { pictures: self.pictures.clone(), ..request(&self.tokens, 12) }
    }

    /// Checks the answer, and gives it with the tokens that were cached.
    fn ask(&self, engine: &Engine) -> (Vec<u32>, usize) {
        let (answer, summary) = engine.submit(self.request()).unwrap().wait().unwrap();
        assert_eq!(answer, cold(&self.seen, 12));
        (answer, summary.cached_tokens)
    }
}

fn about(seed: u8, question: u64) -> Shown {
    Shown::default().text(&text(0, 10)).picture(seed, 8, 10).text(&text(question, 60))
}

fn seeing(model: Scripted) -> Scripted {
    model.seeing(1024, |_| ())
}

#[test]
fn two_pictures_of_one_size_share_no_state_and_each_is_read_once() {
    for model in [model(), stateless()] {
        let engine = start(&seeing(model), 2);
        let (answer, _) = about(1, 1).ask(&engine);
        assert!(about(2, 1).ask(&engine).1 <= 10);
        let next_turn = about(1, 1).text(&answer).text(&text(2, 9));
        assert!(next_turn.ask(&engine).1 >= 150);
        assert_eq!(about(1, 3).ask(&engine).1, 90, "another question starts after the picture");
        assert_eq!(Shown::default().text(&text(4, 5)).picture(2, 8, 10).ask(&engine).1, 0);
        assert_eq!(engine.stats().pictures_read, 2);
        // Neither do placeholders that stand for no picture.
        assert!(ask(&engine, request(&about(1, 1).tokens, 5)).1.cached_tokens <= 10);
    }
}

#[test]
fn pictures_cross_steps_and_streams_share_one_reading() {
    let engine = start(&seeing(model()), 4);
    let prompt = (1..=7).fold(Shown::default(), |shown, seed| shown.picture(seed, 23, 30).text(&text(1, 3)));
    let uncached = || Request { cache: false, ..prompt.request() };
    for generation in engine.submit_all(vec![prompt.request(), uncached(), prompt.request()]).unwrap() {
        assert_eq!(generation.wait().unwrap().0, cold(&prompt.seen, 12));
    }
    assert!(engine.stats().pictures_read <= 8, "only the last lies beyond the first step");
}

#[test]
fn saved_state_knows_a_picture_and_later_text_keeps_its_places() {
    let (folder, places) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let noted = places.clone();
    let model = seeing(model()).on_step(move |step| {
        let positions = step.layout().spans.iter().flat_map(|span| span.position..span.end());
        noted.lock().unwrap().extend(positions.zip(step.layout().places()));
        Ok(())
    });
    let state_dir = Some(StateDir { path: folder.path().into(), limit: 1 << 20 });
    let open = || model.start(&Scheduling { state_dir: state_dir.clone(), ..Scheduling::default() }).unwrap();
    let (answer, _) = about(1, 1).ask(&open());
    let engine = open();
    assert_eq!((about(1, 1).text(&answer).ask(&engine).1, engine.stats().pictures_read), (149, 0));
    assert_eq!(about(2, 1).ask(&engine).1, 0);
    let places = places.lock().unwrap();
    assert!(
        places.iter().filter(|(position, _)| *position >= 90).all(|&(position, place)| place == [position - 70; 3])
    );
}

#[test]
fn an_answer_streams_on_while_a_picture_is_read_and_no_stage_runs_twice() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let (stages, steps) = (log.clone(), log.clone());
    let slow = model().seeing(1024, move |stage| {
        stages.lock().unwrap().push(Some(stage));
        std::thread::sleep(SLOW_STAGE);
    });
    let slow = slow.on_step(move |_| {
        steps.lock().unwrap().push(None);
        std::thread::sleep(SLOW_STAGE / 10);
        Ok(())
    });
    let engine = start(&slow, 2);
    let _stream = engine.submit(request(&text(9, 5), 10_000)).unwrap();
    about(1, 1).ask(&engine);
    let log = log.lock().unwrap();
    assert_eq!(Vec::from_iter(log.iter().flatten().copied()), Vec::from_iter(0..8));
    assert!(log.split(Option::is_none).filter(|stages| !stages.is_empty()).count() > 1, "{log:?}");
}

#[test]
fn a_client_that_leaves_and_asks_again_loses_none_of_the_reading() {
    let (stages, (permits, gate)) = (Arc::new(AtomicUsize::new(0)), flume::unbounded::<()>());
    let counted = stages.clone();
    let gated = model().seeing(1024, move |stage| {
        counted.fetch_add(1, Relaxed);
        if stage == 2 {
            gate.recv().ok();
            std::thread::sleep(SLOW_STAGE);
        }
    });
    let engine = start(&gated, 1);
    let first = engine.submit(about(1, 1).request()).unwrap();
    wait_until(|| stages.load(Relaxed) == 3);
    drop((first, permits));
    assert_eq!((when_idle(&engine).cancelled, stages.load(Relaxed)), (1, 3));
    about(1, 1).ask(&engine);
    assert_eq!(stages.load(Relaxed), 8);
}

#[test]
fn a_bad_picture_fails_only_its_own_request() {
    let engine = start(&seeing(model()), 2);
    let mut both = engine.submit_all(vec![about(0, 1).request(), about(1, 1).request()]).unwrap();
    assert_eq!(both.pop().unwrap().wait().unwrap().0, cold(&about(1, 1).seen, 12));
    assert!(matches!(both.pop().unwrap().wait(), Err(Error::Picture(reason)) if reason == "it is torn"));

    let (mut cut, mut doubled) = (about(1, 1), about(1, 1));
    cut.tokens.truncate(89);
    doubled.pictures.push(doubled.pictures[0].clone());
    for bad in [cut, doubled, Shown::default().picture(1, 25, 41)] {
        assert!(matches!(engine.submit(bad.request()), Err(Error::Picture(_))));
    }
    assert!(matches!(start(&model(), 1).submit(about(1, 1).request()), Err(Error::NoTower)));
}

/// With an MTP head, and only three tokens that are ever likely, so that it is often right.
fn twin(architecture: Architecture, tower_seed: u64) -> Model {
    let layout = TensorLayout { mtp: Mtp::Stored, ..TensorLayout::default() };
    let spec = Spec { architecture, size: Size::MICRO, mix: Mix::All(BlockType::F32), layout, ..Spec::qwen3next() };
    let mut draft = spec.draft();
    draft.tensor("output.weight").data[3 * Size::MICRO.hidden * 4..].fill(0);
    with_tower(Model::open(draft.temp().path()).unwrap().with_mtp(None).unwrap(), tower_seed)
}

fn with_tower(model: Model, seed: u64) -> Model {
    let tower = TowerSpec { seed, ..TowerSpec::tiny(model.shape.hidden) }.draft().temp();
    model.with_tower(tower.path()).unwrap()
}

fn load(model: &Model, resources: Resources, state_dir: Option<StateDir>) -> Engine {
    let resources = Resources { backend: Some("cpu".into()), threads: Some(1), exact: true, ..resources };
    Engine::load(model, &resources, &Scheduling { state_dir, ..Scheduling::default() }, &|_, _| ()).unwrap()
}

#[test]
fn real_kernels_give_the_same_bits_through_turns_restarts_and_drafts() {
    for architecture in [Architecture::Qwen35Moe, Architecture::Qwen4Exp] {
        let (model, folder) = (twin(architecture, 1), tempfile::tempdir().unwrap());
        let saving = |model: &Model| {
            load(model, Resources::default(), Some(StateDir { path: folder.path().into(), limit: 1 << 26 }))
        };
        let ask = |engine: &Engine, shown: &Shown, speculation, cache| {
            let request = Request { speculation, cache, logprobs: Some(3), ..shown.request() };
            let events: Vec<_> = engine.submit(request).unwrap().map(Result::unwrap).collect();
            let Some(&redlite_engine::Event::Finished(summary)) = events.last() else { panic!("{events:?}") };
            let drawn = events
                .into_iter()
                .filter_map(|event| if let redlite_engine::Event::Token(drawn) = event { Some(drawn) } else { None });
            (Vec::from_iter(drawn), summary)
        };
        let (plain, mut shown, mut rejected) = (load(&model, Resources::default(), None), Shown::default(), 0);
        for turn in 1..=3 {
            shown = shown.text(&text(turn.into(), 9)).picture(turn, 3, 5).text(&text(7, 6));
            let (engine, (truth, _)) = (saving(&model), ask(&plain, &shown, Speculation::Off, false));
            let (drawn, summary) = ask(&engine, &shown, Speculation::Mtp, true);
            assert_eq!((&drawn, engine.stats().pictures_read), (&truth, 1));
            rejected += summary.drafted - summary.accepted;
            shown = shown.text(&Vec::from_iter(drawn.iter().map(|drawn| drawn.token)));
        }
        assert!(rejected > 0);
        let other_tower = saving(&with_tower(model, 2));
        assert_eq!(ask(&other_tower, &shown, Speculation::Off, true).1.cached_tokens, 0);
    }
}

#[test]
fn the_expert_cache_lends_memory_and_takes_it_back() {
    let size = Size { experts: 32, ..Size::TINY };
    let model = Model::open(Spec { size, mix: Mix::All(BlockType::F32), ..Spec::qwen3next() }.temp().path()).unwrap();
    let within = |memory| Resources {
        backend: Some("cpu".into()),
        threads: Some(1),
        exact: true,
        memory: Some(memory),
        ..Resources::default()
    };
    let holds_all = |&memory: &u64| {
        redlite_engine::plan(&model, &within(memory), 1)
            .is_ok_and(|plan| plan.host.expert_slots >= model.routed_experts())
    };
    let engine = load(&model, within((1..1000).map(|mib| mib << 20).find(holds_all).unwrap()), None);
    let cached = || engine.expert_map().cached.iter().filter(|&&is_cached| is_cached).count();
    engine.warm().unwrap();
    wait_until(|| cached() == model.routed_experts());
    let Err(Error::LoanTooLarge { most, .. }) = engine.borrow(u64::MAX) else { panic!("there is a limit") };
    let loan = engine.borrow(most).unwrap();
    assert!(matches!(engine.borrow(1), Err(Error::AllLent)));
    wait_until(|| cached() < model.routed_experts());
    drop(loan);
    wait_until(|| engine.warm().is_ok() && cached() == model.routed_experts());
}
