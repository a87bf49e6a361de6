//! Nobody waits for a long prompt, nor for a reader.

use std::task::Poll;

use redlite_engine::{Event, Generation, Speculation};

use crate::*;

/// Longer than any step may run before it looks up.
const SLOW_LAYER: Duration = Duration::from_millis(110);

/// Each layer that was run, with the lengths of its spans.
type Layers = Arc<Mutex<Vec<(usize, Vec<usize>)>>>;

/// A model with steps of 2,048 tokens. In one of over 300, each layer is slow and waits for a permit.
fn slow(mut model: Scripted) -> (Scripted, Layers, flume::Sender<()>) {
    let (layers, (permits, gate)) = (Layers::default(), flume::unbounded());
    let noted = layers.clone();
    model.capacity.step_tokens = 2048;
    let hook = move |layer, spans: &[usize]| {
        noted.lock().unwrap().push((layer, spans.to_vec()));
        if spans.iter().sum::<usize>() > 300 {
            gate.recv_timeout(Duration::from_secs(30)).ok();
            std::thread::sleep(SLOW_LAYER);
        }
    };
    (model.on_layer(hook), layers, permits)
}

/// Lets the slow step go on until it is inside this layer.
fn enter(layers: &Layers, permits: &flume::Sender<()>, layer: usize) {
    (0..layer).for_each(|_| permits.send(()).unwrap());
    wait_until(|| layers.lock().unwrap().len() == layer + 1);
}

/// The layers that spans of this length went through.
fn layers_of(layers: &Layers, len: usize) -> Vec<usize> {
    layers.lock().unwrap().iter().filter(|(_, spans)| spans.contains(&len)).map(|&(layer, _)| layer).collect()
}

fn plain(prompt: &[u32], max_tokens: usize) -> Request {
    Request { speculation: Speculation::Off, ..request(prompt, max_tokens) }
}

#[test]
fn a_short_request_gets_in_between_layers_and_no_work_is_done_twice() {
    for model in [model(), stateless()] {
        let (model, layers, permits) = slow(model);
        let (engine, prompt) = (start(&model, 2), text(0, 2100));
        let long = engine.submit(plain(&prompt, 2)).unwrap();
        enter(&layers, &permits, 2);
        let short = engine.submit(plain(&text(1, 8), 1)).unwrap();
        drop(permits);
        assert_eq!(short.wait().unwrap().0, cold(&text(1, 8), 1));
        assert_eq!(long.wait().unwrap().0, cold(&prompt, 2));
        assert_eq!(layers.lock().unwrap()[3], (0, vec![8]));
        assert_eq!(layers_of(&layers, 2048), Vec::from_iter(0..8));
        // A snapshot that was half written at the time serves an edit.
        let edited = [&prompt[..600], &text(2, 10)].concat();
        assert!(ask(&engine, plain(&edited, 2)).1.cached_tokens >= 512);
    }
}

#[test]
fn a_lone_prompt_is_never_set_aside() {
    let (model, steps, _) = gated(slow(model()).0);
    ask(&start(&model, 2), plain(&text(0, 2100), 1));
    assert_eq!(*steps.lock().unwrap(), [[2048], [52]]);
}

#[test]
fn a_cancel_takes_effect_within_a_layer_and_a_retry_goes_on_from_there() {
    for (model, parallel) in [(model(), 1), (stateless(), 2)] {
        let (model, layers, permits) = slow(model);
        let (engine, prompt) = (start(&model, parallel), text(0, 2100));
        let impatient = engine.submit(plain(&prompt, 2)).unwrap();
        enter(&layers, &permits, 4);
        drop((impatient, permits));
        assert_eq!((when_idle(&engine).cancelled, layers.lock().unwrap().len()), (1, 5));
        ask(&engine, plain(&[&prompt[..2048], &text(1, 9)].concat(), 2));
        assert_eq!(layers_of(&layers, 2048), Vec::from_iter(0..8));
    }
}

#[test]
fn an_abandoned_step_serves_no_other_prompt_and_gives_its_memory_back() {
    let (model, layers, permits) = slow(model());
    let (engine, prompt) = (start(&model, 2), text(0, 2100));
    let impatient = engine.submit(plain(&prompt, 2)).unwrap();
    enter(&layers, &permits, 1);
    drop((impatient, permits));
    assert!(when_idle(&engine).state_bytes > 0);
    (1..10).for_each(|len| drop(ask(&engine, Request { cache: false, ..plain(&prompt[..len], 2) })));
    assert_eq!(when_idle(&engine).state_bytes, 0);
}

#[test]
fn prompts_that_were_set_aside_together_outlive_each_other() {
    let (model, layers, permits) = slow(model());
    let (engine, prompts) = (start(&model, 3), [text(0, 200), text(1, 210), text(2, 220)]);
    let mut answers = engine.submit_all(prompts.iter().map(|prompt| plain(prompt, 2)).collect()).unwrap();
    enter(&layers, &permits, 5);
    drop((answers.remove(1), permits));
    for (prompt, answer) in [&prompts[0], &prompts[2]].into_iter().zip(answers) {
        assert_eq!(answer.wait().unwrap().0, cold(prompt, 2));
    }
    assert_eq!(layers.lock().unwrap()[6], (6, vec![200, 220]));
}

#[test]
fn a_stream_and_a_long_prompt_take_turns() {
    let (model, layers, _) = slow(model());
    // The answer cannot race to the context's end.
    let model = model.on_step(|_| {
        std::thread::sleep(Duration::from_millis(5));
        Ok(())
    });
    let (engine, prompt) = (start(&model, 2), text(0, 2048));
    let _stream = engine.submit(plain(&text(1, 10), usize::MAX)).unwrap();
    ask(&engine, plain(&prompt, 1));
    assert_eq!(layers_of(&layers, 2048), Vec::from_iter(0..8));
    let layers = layers.lock().unwrap();
    let runs = layers.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1 == [2048]);
    assert!(runs.count() > 1);
}

#[test]
fn waiting_earns_priority() {
    // As slow as on a CPU, so that pieces stay at their smallest.
    let model = model().on_step(|step| {
        std::thread::sleep(Duration::from_millis(step.layout().tokens() as u64));
        Ok(())
    });
    let engine = model.start(&Scheduling { parallel: 5, queue: 100, ..Scheduling::default() }).unwrap();
    let short = |seed| plain(&text(seed, 100), 1);
    let mut requests = vec![plain(&text(0, 10), usize::MAX), short(1), plain(&text(2, 300), 1)];
    requests.extend((3..60).map(short));
    let mut answers = engine.submit_all(requests).unwrap();
    answers.remove(2).wait().unwrap();
    assert!(matches!(answers.last_mut().unwrap().next_within(Duration::ZERO), Poll::Pending));
}

fn tokens(answer: &mut Generation, count: usize) -> Vec<u32> {
    let token = |event| if let Ok(Event::Token(drawn)) = event { Some(drawn.token) } else { None };
    answer.filter_map(token).take(count).collect()
}

#[test]
fn an_unread_answer_pauses_and_gives_up_its_place() {
    let engine = model().start(&Scheduling { most_unread: 20, ..Scheduling::default() }).unwrap();
    let mut unread = engine.submit(plain(&text(0, 10), 500)).unwrap();
    ask(&engine, plain(&text(1, 10), 100));
    assert_eq!(engine.stats().generated_tokens, 19 + 100);
    assert_eq!(tokens(&mut unread, 500), cold(&text(0, 10), 500));
}
