//! The figures of all engines together, those that have been unloaded included, so that no counter ever falls.

use redlite_backend::Plan;
use redlite_engine::{Engine, Stats};

use Join::{Counter, Largest, Sum};

/// How engines' values become one.
#[derive(Clone, Copy, PartialEq)]
enum Join {
    /// The sum over every engine that has run.
    Counter,
    /// The sum over those that are loaded.
    Sum,
    /// Each of those has its own view of the whole process.
    Largest,
}

type Figure = (&'static str, Join, fn(&Stats, &Plan) -> f64, &'static str);

const HELD: &str = "memory_held_bytes";

#[rustfmt::skip]
const FIGURES: [Figure; 28] = [
    ("models_loaded", Sum, |_, _| 1.0, "Models in memory."),
    ("model_loads_total", Counter, |_, _| 1.0, "Times that a model was loaded."),
    ("requests_running", Sum, |s, _| s.running as f64, "Requests being answered."),
    ("requests_waiting", Sum, |s, _| s.waiting as f64, "Requests in the queue of a loaded model."),
    ("requests_refused_total", Counter, |s, _| s.refused as f64, "Requests refused because the queue was full."),
    ("requests_cancelled_total", Counter, |s, _| s.cancelled as f64, "Requests ended early by their client or a stop string."),
    ("requests_failed_total", Counter, |s, _| s.failed as f64, "Requests that ended in an error."),
    ("prompt_tokens_total", Counter, |s, _| s.prompt_tokens as f64, "Tokens in the prompts of started requests."),
    ("prefix_cached_tokens_total", Counter, |s, _| s.cached_tokens as f64, "Prompt tokens taken from the prefix cache."),
    ("prefilled_tokens_total", Counter, |s, _| s.prefilled_tokens as f64, "Prompt tokens run through the model."),
    ("generated_tokens_total", Counter, |s, _| s.generated_tokens as f64, "Tokens drawn."),
    ("drafted_tokens_total", Counter, |s, _| s.drafted as f64, "Tokens drafted by speculation."),
    ("accepted_tokens_total", Counter, |s, _| s.accepted as f64, "Drafted tokens that were right."),
    ("pictures_read_total", Counter, |s, _| s.pictures_read as f64, "Pictures run through the vision tower."),
    ("steps_total", Counter, |s, _| s.steps as f64, "Passes through the model."),
    ("busy_seconds_total", Counter, |s, _| s.busy_time.as_secs_f64(), "Time spent in passes through the model."),
    ("prefix_entries", Sum, |s, _| s.prefix_entries as f64, "Points in memory that a prompt can resume from."),
    ("prefix_evictions_total", Counter, |s, _| s.prefix_evictions as f64, "Such points dropped to make room."),
    ("state_bytes", Sum, |s, _| s.state_bytes as f64, "Memory of running and cached conversations."),
    ("state_budget_bytes", Sum, |_, plan| plan.capacity.state_budget as f64, "The most that conversations may take."),
    ("memory_budget_bytes", Largest, |_, plan| plan.host.budget as f64, "The ceiling on host memory."),
    ("memory_ceiling_bytes", Largest, |s, _| s.memory.ceiling as f64, "The budget, or less while other programs need memory."),
    (HELD, Largest, |s, _| s.memory.held as f64, "Host memory that the process holds."),
    ("expert_cache_bytes", Sum, |s, _| s.memory.experts as f64, "Host memory that the expert cache holds."),
    ("expert_cache_hits_total", Counter, |s, _| s.experts.hits as f64, "Experts that were in the cache when wanted."),
    ("expert_cache_misses_total", Counter, |s, _| s.experts.misses as f64, "Experts that had to be fetched."),
    ("expert_cache_evictions_total", Counter, |s, _| s.experts.evictions as f64, "Experts dropped to make room."),
    ("expert_read_bytes_total", Counter, |s, _| s.experts.bytes_read as f64, "Bytes of experts read from the file."),
];

#[derive(Clone, Copy, Default)]
pub struct Totals([f64; FIGURES.len()]);

impl Totals {
    pub fn of(engine: &Engine) -> Self {
        let stats = engine.stats();
        Self(FIGURES.map(|(_, _, read, _)| read(&stats, engine.plan())))
    }

    /// What is known with no engine at all.
    pub fn of_process() -> Self {
        Self(FIGURES.map(|(name, ..)| if name == HELD { redlite_os::host::resident() as f64 } else { 0.0 }))
    }

    /// What is left of them once their engines are gone.
    pub fn counters(self) -> Self {
        Self(std::array::from_fn(|at| if FIGURES[at].1 == Counter { self.0[at] } else { 0.0 }))
    }

    pub fn join(self, other: Self) -> Self {
        let join =
            |at: usize| if FIGURES[at].1 == Largest { self.0[at].max(other.0[at]) } else { self.0[at] + other.0[at] };
        Self(std::array::from_fn(join))
    }

    /// Each one's name, value and meaning.
    pub fn each(self) -> impl Iterator<Item = (&'static str, f64, &'static str)> {
        FIGURES.into_iter().zip(self.0).map(|((name, _, _, help), value)| (name, value, help))
    }
}
