//! One request: its limits, its sampling and its constraint.

use redlite_engine::{Constraint, ConstraintError, Error, Event, Finish, Sampling};

use crate::*;

/// Runs a request on a model whose logits never change.
fn on_logits(logits: &'static [f32], request: Request) -> Vec<u32> {
    start(&Scripted::with_logits(logits.len(), |_| logits.to_vec()), 1).submit(request).unwrap().wait().unwrap().0
}

#[test]
fn answers_end_at_a_stop_token_the_limit_or_the_context() {
    let mut model = Scripted::new(300, |history| history.len() as u32);
    model.capacity.context = 256;
    let engine = start(&model, 1);
    let run = |request| {
        let (tokens, summary) = engine.submit(request).unwrap().wait().unwrap();
        (tokens, summary.finish, summary.generated_tokens)
    };
    assert_eq!(run(Request { stop_tokens: vec![9, 3], ..request(&[0], 10) }), (vec![1, 2], Finish::Stop(3), 3));
    assert_eq!(run(request(&[0], 2)), (vec![1, 2], Finish::Length, 2));
    assert_eq!(run(request(&[0], 0)), (vec![], Finish::Length, 0));
    assert_eq!(run(request(&[0; 255], 32_000)), (vec![255], Finish::ContextFull, 1));
    assert_eq!(run(request(&[0; 256], 32_000)), (vec![], Finish::ContextFull, 0));
    assert_eq!(run(Request { forced: vec![7, 8], ..request(&[0], 3) }), (vec![7, 8, 3], Finish::Length, 3));
    assert!(matches!(engine.submit(request(&[0; 257], 1)), Err(Error::ContextOverflow { prompt: 257, context: 256 })));
}

#[test]
fn bad_requests_are_refused_before_they_queue() {
    let engine = start(&model(), 1);
    let with = |sampling| Request { sampling, ..request(&[1], 1) };
    for (request, complaint) in [
        (request(&[], 1), "empty"),
        (request(&[1, VOCAB], 1), "token id 200"),
        (with(Sampling { bias: vec![(999, 1.0)], ..Sampling::GREEDY }), "token id 999"),
        (with(Sampling { temperature: f32::NAN, ..Sampling::GREEDY }), "temperature"),
        (with(Sampling { top_p: 1.5, ..Sampling::GREEDY }), "top_p"),
        (with(Sampling { repeat_penalty: 0.0, ..Sampling::GREEDY }), "repeat_penalty"),
    ] {
        let error = engine.submit(request).unwrap_err();
        assert!(error.is_bad_request() && error.to_string().contains(complaint), "{error}");
    }
    assert_eq!(engine.stats(), Stats::default());
}

#[test]
fn events_come_in_order_with_log_probabilities() {
    let engine = start(&Scripted::with_logits(2, |_| vec![0.0, 3f32.ln()]), 1);
    let events: Vec<_> =
        engine.submit(Request { logprobs: Some(2), ..request(&[0; 600], 1) }).unwrap().map(Result::unwrap).collect();
    let [Event::Started { cached_tokens: 0 }, .., Event::Token(drawn), Event::Finished(_)] = &events[..] else {
        panic!("{events:?}")
    };
    assert!(events.contains(&Event::Prefill { done: 512, total: 600 }));
    let logprobs = drawn.logprobs.as_ref().unwrap();
    assert!((logprobs.drawn.exp() - 0.75).abs() < 1e-6 && (logprobs.best[1].1.exp() - 0.25).abs() < 1e-6);
    assert_eq!(engine.expert_map().last_used, [0, 1]);
}

#[test]
fn penalties_and_biases_move_logits_by_their_definitions() {
    let run = |sampling| on_logits(&[4.0, 3.0, 1.5], Request { sampling, ..request(&[0], 6) });
    assert_eq!(run(Sampling::GREEDY), [0; 6]);
    // The prompt counts for the repeat penalty, and for no other.
    assert_eq!(run(Sampling { presence_penalty: 3.0, ..Sampling::GREEDY }), [0, 1, 2, 0, 0, 0]);
    assert_eq!(run(Sampling { frequency_penalty: 0.9, ..Sampling::GREEDY }), [0, 0, 1, 0, 1, 2]);
    assert_eq!(run(Sampling { repeat_penalty: 4.0, repeat_window: 2, ..Sampling::GREEDY }), [1, 2, 0, 1, 2, 0]);
    assert_eq!(run(Sampling { bias: vec![(2, 2.0), (2, 1.0)], ..Sampling::GREEDY }), [2; 6]);
    assert_eq!(run(Sampling { bias: vec![(0, 0.5)], repeat_penalty: 2.0, ..Sampling::GREEDY }), [1, 0, 0, 0, 0, 0]);
}

#[test]
fn a_seed_fixes_the_draws_and_filters_shape_them() {
    const LOGITS: [f32; 4] = [2.0, 1.0, 0.0, -1.0];
    let warm = Sampling { temperature: 1.0, seed: Some(1), ..Sampling::GREEDY };
    let run = |sampling| on_logits(&LOGITS, Request { sampling, ..request(&[0], 3000) });
    assert_eq!(run(warm.clone()), run(warm.clone()));
    assert_ne!(run(warm.clone()), run(Sampling { seed: Some(2), ..warm.clone() }));
    assert_ne!(run(Sampling { seed: None, ..warm.clone() }), run(Sampling { seed: None, ..warm.clone() }));
    for (sampling, expected) in [
        (warm.clone(), [0.644, 0.237, 0.087, 0.032]),
        (Sampling { temperature: 2.0, ..warm.clone() }, [0.455, 0.276, 0.167, 0.102]),
        (Sampling { top_k: 2, ..warm.clone() }, [0.731, 0.269, 0.0, 0.0]),
        (Sampling { top_p: 0.9, ..warm.clone() }, [0.665, 0.245, 0.090, 0.0]),
        (Sampling { min_p: 0.2, ..warm.clone() }, [0.731, 0.269, 0.0, 0.0]),
    ] {
        let tokens = run(sampling.clone());
        for (token, expected) in (0..).zip(expected) {
            let share = tokens.iter().filter(|&&drawn| drawn == token).count() as f32 / 3000.0;
            assert!(
                (share - expected).abs() < 0.025 && (share == 0.0) == (expected == 0.0),
                "{sampling:?}: {token} {share}"
            );
        }
    }
}

/// Allows these masks in turn, and is then complete.
struct Masks(Vec<u32>);

impl Constraint for Masks {
    fn allowed(&mut self) -> Result<Option<&[u32]>, ConstraintError> {
        Ok(Some(self.0.get(..1).ok_or("no grammar")?))
    }

    fn accept(&mut self, _: u32) -> Result<bool, ConstraintError> {
        self.0.remove(0);
        Ok(self.0.is_empty())
    }
}

#[test]
fn a_constraint_guides_and_fails_only_its_own_request() {
    let engine = start(&model(), 4);
    let within = |masks: &[u32]| Request { constraint: Some(Box::new(Masks(masks.to_vec()))), ..request(&[5], 10) };
    let requests = vec![within(&[1 << 7, 1 << 9]), within(&[1, 0]), within(&[]), request(&[5], 10)];
    let outcomes: Vec<_> = engine.submit_all(requests).unwrap().into_iter().map(|answer| answer.wait()).collect();
    assert!(matches!(&outcomes[0], Ok((tokens, Summary { finish: Finish::Complete, .. })) if tokens == &[7, 9]));
    assert!(matches!(&outcomes[1], Err(error) if error.to_string().contains("allow no token")));
    assert!(matches!(&outcomes[2], Err(Error::Constraint(reason)) if reason == "no grammar"));
    assert_eq!(outcomes[3].as_ref().unwrap().0, cold(&[5], 10));
}

/// Allows every token, and notes when it is asked.
struct Noting(Arc<Mutex<Vec<&'static str>>>);

impl Constraint for Noting {
    fn allowed(&mut self) -> Result<Option<&[u32]>, ConstraintError> {
        self.0.lock().unwrap().push("mask");
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<bool, ConstraintError> {
        Ok(false)
    }
}

#[test]
fn masks_are_computed_while_the_device_works() {
    let calls = Arc::<Mutex<Vec<_>>>::default();
    let note = |what| {
        let calls = calls.clone();
        move || calls.lock().unwrap().push(what)
    };
    let engine = start(&model().on_device(note("submit"), note("wait")), 1);
    ask(&engine, Request { constraint: Some(Box::new(Noting(calls.clone()))), ..request(&[5], 3) });
    assert_eq!(*calls.lock().unwrap(), ["submit", "mask", "wait"].repeat(3));
}
