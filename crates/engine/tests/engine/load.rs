//! Many requests at once.

use std::sync::atomic::{AtomicBool, Ordering};

use redlite_engine::{Error, Event, Speculation};

use crate::*;

#[test]
fn a_lone_prompt_takes_whole_steps_and_streams_share_theirs() {
    let (model, steps, _) = gated(model());
    let engine = start(&model, 3);
    ask(&engine, request(&text(0, 1100), 2));
    assert_eq!(std::mem::take(&mut *steps.lock().unwrap()), [[512], [512], [76], [1]]);

    let prompts = [text(1, 100), text(2, 120), text(3, 140)];
    let answers = engine.submit_all(prompts.iter().map(|prompt| request(prompt, 3)).collect()).unwrap();
    prompts.iter().zip(answers).for_each(|(prompt, answer)| assert_eq!(answer.wait().unwrap().0, cold(prompt, 3)));
    assert_eq!(*steps.lock().unwrap(), [[100, 120, 140], [1; 3], [1; 3]]);
}

#[test]
fn a_stream_keeps_moving_beside_a_prompt() {
    let steps = Steps::default();
    let noted = steps.clone();
    // Prompts are as slow as on a CPU, so pieces stay at their smallest.
    let model = model().on_step(move |step| {
        let lengths: Vec<_> = step.layout().spans.iter().map(|span| span.rows.len()).collect();
        std::thread::sleep(Duration::from_millis(lengths.iter().sum::<usize>() as u64));
        noted.lock().unwrap().push(lengths);
        Ok(())
    });
    let engine = start(&model, 2);
    let stream = Request { speculation: Speculation::Off, ..request(&text(1, 10), usize::MAX) };
    let mut answers = engine.submit_all(vec![stream, request(&text(0, 400), 1)]).unwrap();
    answers.remove(1).wait().unwrap();
    assert_eq!(steps.lock().unwrap()[..4], [[10, 118], [1, 128], [1, 128], [1, 26]]);
}

#[test]
fn what_is_not_a_number_fails_its_own_request_and_leaves_nothing_behind() {
    let poisoned = text(0, 1000);
    let logits = |history: &[u32]| {
        let logit = |token| if history.len() == 1000 { f32::NAN } else { f32::from(token == next(history)) };
        (0..VOCAB).map(logit).collect()
    };
    let engine = start(&Scripted::with_logits(VOCAB as usize, logits), 2);
    let mut answers = engine.submit_all(vec![request(&text(1, 990), 5), request(&poisoned, 5)]).unwrap();
    assert!(answers.remove(1).wait().unwrap_err().to_string().contains("not a number"));
    assert_eq!(answers.remove(0).wait().unwrap().0, cold(&text(1, 990), 5));
    assert_eq!(ask(&engine, request(&poisoned[..900], 5)).1.cached_tokens, 0);
}

#[test]
fn the_queue_is_bounded_and_work_stops_when_callers_leave() {
    let (model, steps, permits) = gated(model());
    let engine = model.start(&Scheduling { parallel: 1, queue: 1, ..Scheduling::default() }).unwrap();
    let mut running = engine.submit(request(&text(0, 10), 1000)).unwrap();
    let queued = engine.submit(request(&text(1, 77), 1000)).unwrap();
    assert!(matches!(engine.submit(request(&[1], 1)), Err(Error::Busy { .. })));
    permits.send(()).unwrap();
    assert!(running.any(|event| matches!(event, Ok(Event::Token(_)))));
    wait_until(|| steps.lock().unwrap().len() == 2);
    drop((queued, running, permits));
    let stats = when_idle(&engine);
    assert_eq!((stats.cancelled, stats.refused, stats.finished), (2, 1, 0));
    assert_eq!(*steps.lock().unwrap(), [[10], [1]]);
    assert_eq!(ask(&engine, request(&text(0, 10), 3)).1.cached_tokens, 9);
}

#[test]
fn a_failed_step_ends_its_requests_and_no_others() {
    let failing = Arc::new(AtomicBool::new(false));
    let fails = failing.clone();
    let error = || redlite_backend::Error::Device { backend: "scripted", reason: "unplugged".into() };
    let model = model().on_step(move |_| if fails.load(Ordering::SeqCst) { Err(error()) } else { Ok(()) });
    let (engine, mut chat) = (start(&model, 2), Chat::default());
    chat.say(&engine, &text(0, 200));
    failing.store(true, Ordering::SeqCst);
    let failure = engine.submit(chat.clone().add(&text(1, 30)).request()).unwrap().wait().unwrap_err();
    assert!(failure.to_string().contains("unplugged") && !failure.is_bad_request());
    failing.store(false, Ordering::SeqCst);
    assert_eq!(chat.say(&engine, &text(1, 30)), 34);
    assert_eq!(engine.stats().failed, 1);
}

#[test]
fn dropping_the_engine_ends_its_requests() {
    let engine = start(&model(), 1);
    let answers = engine.submit_all(vec![request(&[1], usize::MAX), request(&[2], usize::MAX)]).unwrap();
    drop(engine);
    assert!(matches!(answers.into_iter().next_back().unwrap().last(), Some(Err(Error::Stopped))));
}

#[test]
fn answers_that_outgrow_the_budget_together_take_turns() {
    for mut model in [model(), stateless()] {
        model.capacity.context = 512;
        model.capacity.state_budget = (3 * model.capacity.state_bytes + 9 * model.capacity.page_bytes) as u64;
        let engine = start(&model, 3);
        let prompts: Vec<_> = (0..3).map(|seed| text(seed, 20)).collect();
        let answers = engine.submit_all(prompts.iter().map(|prompt| request(prompt, 450)).collect()).unwrap();
        for (prompt, answer) in prompts.iter().zip(answers) {
            assert_eq!(answer.wait().unwrap().0, cold(prompt, 450));
        }
    }
}

/// Often repeats itself, so that drafts are made, and are both right and wrong.
fn repetitive(history: &[u32]) -> u32 {
    if next(history).is_multiple_of(8) { next(history) } else { history[history.len().saturating_sub(5)] }
}

#[test]
fn no_mix_of_requests_changes_an_answer() {
    for (seed, state_bytes, states, pages) in [(0, 4096, 1, 10), (1, 4096, 5, 25), (2, 4096, 40, 300), (3, 0, 0, 25)] {
        let mut model = Scripted::new(VOCAB as usize, repetitive);
        let state_budget = (states * state_bytes + pages * model.capacity.page_bytes) as u64;
        let (step_tokens, output_rows, context, spare_state_budget) = (150, 12, 640, state_budget / 2);
        model.capacity = redlite_backend::Capacity {
            step_tokens,
            output_rows,
            context,
            state_budget,
            spare_state_budget,
            state_bytes,
            ..model.capacity
        };
        let folder = tempfile::tempdir().unwrap();
        let state_dir = (seed % 2 == 1).then(|| redlite_engine::StateDir { path: folder.path().into(), limit: 50_000 });
        let engine = model.start(&Scheduling { parallel: 6, state_dir, ..Scheduling::default() }).unwrap();
        std::thread::scope(|scope| {
            for client in 0..10 {
                let engine = &engine;
                scope.spawn(move || mixed_client(engine, seed * 100 + client));
            }
        });
        let stats = when_idle(&engine);
        assert_eq!((stats.finished + stats.cancelled, stats.failed), (500, 0));
        assert!(stats.cached_tokens > 0 && stats.drafted >= stats.accepted, "{stats:?}");
    }
}

fn mixed_client(engine: &Engine, seed: u64) {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut history = Vec::new();
    for _ in 0..50 {
        match random.random_range(0..6) {
            _ if history.len() > 400 => history = text(seed % 2, 300),
            0 => history.truncate(random.random_range(0..=history.len())),
            _ => {}
        }
        let boundaries = vec![history.len(), random.random_range(0..700)];
        history.extend(text(random.random(), random.random_range(1..100)));
        let count = random.random_range(0..100);
        let speculation = [Speculation::Auto, Speculation::Off, Speculation::Lookup][random.random_range(0..3)];
        let answer = engine.submit(Request { boundaries, speculation, ..request(&history, count) }).unwrap();
        if random.random_ratio(1, 10) {
            answer.take(random.random_range(0..5)).for_each(|event| drop(event.unwrap()));
        } else {
            let tokens = answer.wait().unwrap().0;
            assert_eq!(tokens, continued(&history, count, repetitive));
            history.extend(tokens);
        }
    }
}
