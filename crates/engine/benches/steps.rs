//! What a step costs: `cargo bench -p redlite-engine --bench steps [-- /path/to/MODEL.gguf]`.
//!
//! It prints the scheduler's own time for a token, on a model that computes nothing. Given a model, it also prints
//! the time to check several drafted tokens against the time to decode one.

use std::error::Error;
use std::time::Instant;

use redlite_backend::{Input, Snapshot, Span, Step};
use redlite_engine::scripted::Scripted;
use redlite_engine::{Request, Resources, Scheduling, load_backend};
use redlite_model::Model;

/// The scripted model's own work grows with the conversation, so answers are short and many.
const ANSWER: usize = 200;
const ANSWERS: usize = 200;
const CHECKED: [usize; 5] = [1, 2, 4, 8, 16];
const ROUNDS: usize = 15;

fn main() -> Result<(), Box<dyn Error>> {
    for streams in [1, 8] {
        println!("{streams} streams: {:.1} µs a step", scheduler_seconds(streams)? * 1e6);
    }
    if let Some(path) = std::env::args().skip(1).find(|arg| !arg.starts_with("--")) {
        let seconds = check_seconds(&Model::open(path)?)?;
        for (tokens, time) in CHECKED.iter().zip(&seconds) {
            println!("{tokens} tokens: {:.1} ms, {:.2} times one", time * 1e3, time / seconds[0]);
        }
    }
    Ok(())
}

fn scheduler_seconds(streams: usize) -> Result<f64, Box<dyn Error>> {
    // Its answers never repeat three tokens, so drafts are looked for but not made.
    let model = Scripted::new(ANSWER + 2, |history| history.len() as u32);
    let engine = model.start(&Scheduling { parallel: streams, ..Scheduling::default() })?;
    let start = Instant::now();
    for _ in 0..ANSWERS {
        let requests = (0..streams).map(|_| Request { max_tokens: ANSWER, ..Request::new(vec![0]) });
        engine.submit_all(requests.collect())?.into_iter().try_for_each(|answer| answer.wait().map(drop))?;
    }
    Ok(start.elapsed().as_secs_f64() / engine.stats().steps as f64)
}

/// The median time of a step of each size on random ids, with the logits and the snapshot that a draft needs.
fn check_seconds(model: &Model) -> Result<Vec<f64>, Box<dyn Error>> {
    let mut backend = load_backend(model, &Resources::default(), 1, &|_, _| ())?;
    while backend.warm()? {}
    let (state, spare, page) = (backend.new_state()?, backend.new_state()?, backend.new_page()?);
    let mut times = CHECKED.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (&count, times) in CHECKED.iter().zip(&mut times) {
            let tokens: Vec<_> = (0..count).map(|_| rand::random_range(0..model.shape.vocab as u32)).collect();
            let snapshots = &[Snapshot { after: 1, into: spare }][..usize::from(count > 1)];
            let span = Span {
                input: Input::Ids(&tokens),
                position: 32,
                before: Default::default(),
                pictures: &[],
                state,
                pages: &[page],
                snapshots,
                outputs: count,
            };
            let start = Instant::now();
            backend.forward(&Step::new(backend.plan(), &[span])?, model.trunk())?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    Ok(times.iter_mut().map(|times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1).collect())
}
