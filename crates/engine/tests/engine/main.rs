//! The engine on a scripted backend, which itself checks every step's state, pages and limits.

mod conversations;
mod families;
mod file;
mod load;
mod mtp;
mod pictures;
mod requests;
mod speculation;
mod state_dir;
mod waiting;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use redlite_backend::Step;
use redlite_engine::scripted::Scripted;
use redlite_engine::{Engine, Request, Scheduling, Stats, Summary};

const VOCAB: u32 = 200;
/// Tokens with which the tests' template opens an answer.
const OPENING: [u32; 3] = [1, 2, 3];

/// Depends on every token so far, so that any mistake in kept state shows in the answer.
fn next(history: &[u32]) -> u32 {
    (history.iter().fold(0u32, |hash, &token| (hash ^ token).wrapping_mul(0x0100_0193).rotate_left(7)) >> 8) % VOCAB
}

fn model() -> Scripted {
    Scripted::new(VOCAB as usize, next)
}

/// The same model without recurrent layers.
fn stateless() -> Scripted {
    let mut model = model();
    model.capacity.state_bytes = 0;
    model
}

/// What a fresh engine must answer.
fn cold(prompt: &[u32], count: usize) -> Vec<u32> {
    continued(prompt, count, next)
}

fn continued(prompt: &[u32], count: usize, next: fn(&[u32]) -> u32) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(next(&tokens)));
    tokens.split_off(prompt.len())
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(4..VOCAB)).collect()
}

fn start(model: &Scripted, parallel: usize) -> Engine {
    model.start(&Scheduling { parallel, ..Scheduling::default() }).unwrap()
}

fn request(prompt: &[u32], max_tokens: usize) -> Request {
    Request { max_tokens, ..Request::new(prompt.to_vec()) }
}

/// Runs a request, and checks that it gives what a fresh engine would.
fn ask(engine: &Engine, request: Request) -> (Vec<u32>, Summary) {
    let expected = cold(&request.prompt, request.max_tokens);
    let (tokens, summary) = engine.submit(request).unwrap().wait().unwrap();
    assert_eq!(tokens, expected);
    (tokens, summary)
}

/// A client that keeps its conversation as tokens.
#[derive(Clone, Default)]
struct Chat {
    tokens: Vec<u32>,
    boundaries: Vec<usize>,
}

impl Chat {
    fn add(&mut self, message: &[u32]) -> &mut Self {
        self.tokens.extend(message);
        self.boundaries.push(self.tokens.len());
        self
    }

    fn request(&self) -> Request {
        Request { boundaries: self.boundaries.clone(), ..request(&[&self.tokens[..], &OPENING].concat(), 20) }
    }

    /// Sends a message and echoes the answer. Gives the tokens that had to be read.
    fn say(&mut self, engine: &Engine, message: &[u32]) -> usize {
        let (answer, summary) = ask(engine, self.add(message).request());
        self.add(&[&OPENING, &answer[..]].concat());
        summary.prompt_tokens - summary.cached_tokens
    }
}

/// The lengths of each step's spans.
type Steps = Arc<Mutex<Vec<Vec<usize>>>>;

/// A model that notes each step, and then waits for a permit. Dropping the sender lets every step through.
fn gated(model: Scripted) -> (Scripted, Steps, flume::Sender<()>) {
    let (steps, (permits, gate)) = (Steps::default(), flume::unbounded());
    let noted = steps.clone();
    let hook = move |step: &Step| {
        noted.lock().unwrap().push(step.layout().spans.iter().map(|span| span.rows.len()).collect());
        gate.recv_timeout(Duration::from_secs(30)).ok();
        Ok(())
    };
    (model.on_step(hook), steps, permits)
}

fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "waited in vain");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn when_idle(engine: &Engine) -> Stats {
    wait_until(|| matches!(engine.stats(), Stats { running: 0, waiting: 0, .. }));
    engine.stats()
}
