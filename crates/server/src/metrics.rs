//! Figures for Prometheus, and the log line of each answer. Neither holds any of a conversation's text.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use redlite_chat::Outcome;
use redlite_engine::Engine;

/// Upper bounds in seconds: from a token on a GPU to a long prompt read from disk.
const BUCKETS: [f64; 16] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0, 600.0];

#[derive(Default)]
struct Histogram {
    at_most: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.at_most.iter_mut().zip(BUCKETS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        self.count += 1;
        self.sum += seconds;
    }
}

#[derive(Default)]
struct Figures {
    responses: BTreeMap<u16, u64>,
    finishes: BTreeMap<&'static str, u64>,
    queue: Histogram,
    first_token: Histogram,
    per_token: Histogram,
    whole: Histogram,
}

#[derive(Default)]
pub struct Metrics(Mutex<Figures>);

impl Metrics {
    fn figures(&self) -> MutexGuard<'_, Figures> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Everything, in Prometheus's text format.
    pub fn expose(&self, engine: &Engine, held: Held) -> String {
        Exposition(&self.figures(), engine, held).to_string()
    }

    pub fn count_response(&self, status: StatusCode) {
        *self.figures().responses.entry(status.as_u16()).or_default() += 1;
    }

    pub fn record(&self, Outcome { finish, summary, .. }: &Outcome) {
        let first_token = summary.queue_time + summary.prefill_time;
        tracing::info!(
            "{} prompt tokens ({} cached) in {first_token:.2?}, {} generated in {:.2?}: {}",
            summary.prompt_tokens,
            summary.cached_tokens,
            summary.generated_tokens,
            summary.decode_time,
            finish.name(),
        );
        let mut figures = self.figures();
        *figures.finishes.entry(finish.name()).or_default() += 1;
        figures.queue.observe(summary.queue_time);
        figures.first_token.observe(first_token);
        figures.whole.observe(first_token + summary.decode_time);
        if summary.generated_tokens > 1 {
            figures.per_token.observe(summary.decode_time.div_f64(summary.generated_tokens as f64 - 1.0));
        }
    }
}

/// Bytes that the server holds for its clients.
pub struct Held {
    pub requests: usize,
    pub stored: usize,
}

struct Exposition<'a>(&'a Figures, &'a Engine, Held);

/// By the format's convention, the name of a counter ends in `_total`.
fn describe(f: &mut Formatter, name: &str, kind: Option<&str>, help: &str) -> fmt::Result {
    let kind = kind.unwrap_or(if name.ends_with("_total") { "counter" } else { "gauge" });
    writeln!(f, "# HELP redlite_{name} {help}\n# TYPE redlite_{name} {kind}")
}

fn labelled(f: &mut Formatter, [name, label, help]: [&str; 3], counts: &BTreeMap<impl Display, u64>) -> fmt::Result {
    describe(f, name, None, help)?;
    counts.iter().try_for_each(|(value, count)| writeln!(f, "redlite_{name}{{{label}=\"{value}\"}} {count}"))
}

impl Display for Exposition<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (figures, stats, plan) = (self.0, self.1.stats(), self.1.plan());
        let plain = [
            ("requests_running", stats.running as u64, "Requests being answered."),
            ("requests_waiting", stats.waiting as u64, "Requests in the queue."),
            ("requests_refused_total", stats.refused, "Requests refused because the queue was full."),
            ("requests_cancelled_total", stats.cancelled, "Requests ended early by their client or a stop string."),
            ("requests_failed_total", stats.failed, "Requests that ended in an error."),
            ("request_bytes", self.2.requests as u64, "Memory charged to requests and their replies."),
            ("stored_response_bytes", self.2.stored as u64, "Memory of stored responses."),
            ("prompt_tokens_total", stats.prompt_tokens, "Tokens in the prompts of started requests."),
            ("prefix_cached_tokens_total", stats.cached_tokens, "Prompt tokens taken from the prefix cache."),
            ("prefilled_tokens_total", stats.prefilled_tokens, "Prompt tokens run through the model."),
            ("generated_tokens_total", stats.generated_tokens, "Tokens drawn."),
            ("drafted_tokens_total", stats.drafted, "Tokens drafted by speculation."),
            ("accepted_tokens_total", stats.accepted, "Drafted tokens that were right."),
            ("steps_total", stats.steps, "Passes through the model."),
            ("prefix_entries", stats.prefix_entries as u64, "Points in memory that a prompt can resume from."),
            ("prefix_evictions_total", stats.prefix_evictions, "Such points dropped to make room."),
            ("state_bytes", stats.state_bytes, "Memory of running and cached conversations."),
            ("state_budget_bytes", plan.capacity.state_budget, "The most that conversations may take."),
            ("memory_budget_bytes", plan.host.budget, "The ceiling on host memory."),
            ("memory_ceiling_bytes", stats.memory.ceiling, "The budget, or less while other programs need memory."),
            ("memory_held_bytes", stats.memory.held, "Host memory that the process holds."),
            ("expert_cache_bytes", stats.memory.experts, "Host memory that the expert cache holds."),
            ("expert_cache_hits_total", stats.experts.hits, "Experts that were in the cache when wanted."),
            ("expert_cache_misses_total", stats.experts.misses, "Experts that had to be fetched."),
            ("expert_cache_evictions_total", stats.experts.evictions, "Experts dropped to make room."),
            ("expert_read_bytes_total", stats.experts.bytes_read, "Bytes of experts read from the file."),
        ];
        for (name, value, help) in plain {
            describe(f, name, None, help)?;
            writeln!(f, "redlite_{name} {value}")?;
        }
        describe(f, "busy_seconds_total", None, "Time spent in passes through the model.")?;
        writeln!(f, "redlite_busy_seconds_total {}", stats.busy_time.as_secs_f64())?;
        labelled(f, ["http_responses_total", "status", "HTTP responses."], &figures.responses)?;
        labelled(f, ["answers_total", "finish", "Finished answers."], &figures.finishes)?;
        let histograms = [
            ("queue_seconds", &figures.queue, "Time in the queue."),
            ("time_to_first_token_seconds", &figures.first_token, "Time to the first token, the queue included."),
            ("time_per_output_token_seconds", &figures.per_token, "Each answer's mean time between tokens."),
            ("request_seconds", &figures.whole, "Time to the last token."),
        ];
        for (name, Histogram { at_most, count, sum }, help) in histograms {
            describe(f, name, Some("histogram"), help)?;
            for (bound, count) in BUCKETS.iter().zip(at_most) {
                writeln!(f, "redlite_{name}_bucket{{le=\"{bound}\"}} {count}")?;
            }
            writeln!(f, "redlite_{name}_bucket{{le=\"+Inf\"}} {count}")?;
            writeln!(f, "redlite_{name}_sum {sum}\nredlite_{name}_count {count}")?;
        }
        Ok(())
    }
}
