//! `redlite bench`: the work of `llama-bench`, through the scheduler that answers real requests.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use redlite_backend::{Bytes, ExpertStats, Split};
use redlite_engine::{Engine, Request, Resources, Scheduling, Speculation, Summary, host};
use serde_json::json;

use crate::options::{MODEL_HELP, ModelOptions};
use crate::{load, terminal};

/// Tokens decoded to warm up: enough for a device to record its step.
const WARM_UP_TOKENS: usize = 4;

/// Time prefill and decode on random token ids, as llama-bench does
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redlite bench qwen3-next --memory 6GiB
  redlite bench granite --prompt 0 --parallel 8 --json")]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Tokens in the prompt that is timed; 0 leaves prefill out
    #[arg(long, value_name = "N", default_value_t = 512)]
    prompt: u32,
    /// Decode steps that are timed; 0 leaves decode out
    #[arg(long, value_name = "N", default_value_t = 128)]
    generate: u32,
    /// Tokens that each stream has read before either timing starts
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Streams at once; speeds are summed over them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Timings to take the median of, each with new ids
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeat: u16,
    /// Seed of the ids [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Start timing with an empty expert cache
    #[arg(long)]
    no_warmup: bool,
    /// Slow the experts' way to a card until it carries so many GB a second, as a desktop's would
    #[arg(long, value_name = "GB", value_parser = clap::value_parser!(u16).range(1..))]
    link: Option<u16>,
    /// Send every miss over that link, and let the CPU compute none
    #[arg(long)]
    link_only: bool,
    /// Draft with the MTP head, at its real cost, and force so many drafts in a hundred to be right
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(..=100))]
    right_drafts: Option<u32>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: ModelOptions,
}

pub fn run(args: Args) -> Result<()> {
    let [prompt, generate, depth] = [args.prompt, args.generate, args.depth].map(|count| count as usize);
    let speculation = if args.right_drafts.is_some() { Speculation::Mtp } else { Speculation::Off };
    let (model, streams) = (load::model(&args.model, &args.options, speculation)?, usize::from(args.parallel));
    let start = Instant::now();
    let engine = terminal::quiet_unless_ok(|| {
        let split = if args.link_only { Split::Never } else { Split::Measured };
        let engine = load::engine(
            &model,
            &Resources { split, link: args.link.map(|gb| f64::from(gb) * 1e9), ..args.options.resources() },
            &Scheduling { parallel: streams, ..Scheduling::default() },
        )?;
        let (needed, context) = (depth + (prompt + 1).max(generate + 2), engine.context());
        ensure!(
            needed <= context,
            "this benchmark needs a context of {needed} tokens, but there is room for {context}; lower --depth, --prompt or --generate"
        );
        Ok(engine)
    })?;
    let load_seconds = start.elapsed().as_secs_f64();

    let random = Xoshiro256PlusPlus::seed_from_u64(args.seed.unwrap_or_else(rand::random));
    let (vocab, right_drafts) = (model.shape.vocab as u32, args.right_drafts);
    let mut bench = Bench { engine: &engine, random, vocab, streams, right_drafts };
    if !args.no_warmup {
        engine.warm()?;
        let none = bench.contexts(0);
        bench.prefill(&none, prompt)?;
        bench.decode(&none, generate.min(WARM_UP_TOKENS), false)?;
    }
    let (mut prefills, mut decodes, mut counters) = (Vec::new(), Vec::new(), Vec::new());
    let (mut prefill_reads, warm) = (Vec::new(), engine.stats());
    for _ in 0..args.repeat {
        let (before, contexts) = (engine.stats().experts.bytes_read, bench.contexts(depth));
        prefills.extend(bench.prefill(&contexts, prompt)?);
        prefill_reads.extend((prompt > 0).then(|| engine.stats().experts.bytes_read - before));
        let (rate, experts) = bench.decode(&contexts, generate, prompt > 0 && depth > 0)?.unzip();
        decodes.extend(rate);
        counters.extend(experts);
    }

    let decoded = (counters.len() * streams * generate).max(1) as f64;
    let per_token = |count: fn(&ExpertStats) -> u64| counters.iter().map(count).sum::<u64>() as f64 / decoded;
    let (hits, misses, evictions) = (per_token(|c| c.hits), per_token(|c| c.misses), per_token(|c| c.evictions));
    let (read, uploaded) = (per_token(|c| c.bytes_read), per_token(|c| c.bytes_uploaded));
    let (waits, offloaded) = (per_token(|c| c.host_waits), per_token(|c| c.offloaded));
    let [drafted, accepted] =
        [engine.stats().drafted - warm.drafted, engine.stats().accepted - warm.accepted].map(|n| n as f64 / decoded);
    let (peak_memory, peak_vram) = (host::peak_memory()?, engine.stats().peak_device_bytes);
    if args.json {
        return Ok(terminal::print(json!({
            "backend": engine.plan().backend,
            "load_seconds": load_seconds,
            "prefill_tokens_per_second": median(&prefills),
            "decode_tokens_per_second": median(&decodes),
            "peak_memory_bytes": peak_memory,
            "peak_vram_bytes": peak_vram,
            "expert_hits_per_token": hits,
            "expert_misses_per_token": misses,
            "experts_offloaded_per_token": offloaded,
            "expert_evictions_per_token": evictions,
            "bytes_read_per_token": read,
            "bytes_uploaded_per_token": uploaded,
            "host_waits_per_token": waits,
            "drafted_per_token": drafted,
            "accepted_per_token": accepted,
            "prefill_runs": prefills,
            "prefill_bytes_read": prefill_reads,
            "decode_runs": decodes,
        }))?);
    }
    terminal::print(format_args!("load     {load_seconds:.2} s"))?;
    for (name, rates) in [("prefill", &prefills), ("decode", &decodes)] {
        if let Some(median) = median(rates) {
            terminal::print(format_args!("{name:9}{median:.1} tokens a second, the median of {rates:.1?}"))?;
        }
    }
    if !decodes.is_empty() {
        let read = Bytes(read as u64);
        terminal::print(format_args!(
            "experts  {hits:.1} hits, {misses:.1} misses, {evictions:.1} evictions and {read} read for each decoded token"
        ))?;
    }
    if args.right_drafts.is_some() {
        terminal::print(format_args!("drafts   {drafted:.2} checked and {accepted:.2} right for each decoded token"))?;
    }
    if offloaded > 0.0 {
        terminal::print(format_args!("CPU      {offloaded:.1} of those misses computed in place"))?;
    }
    if waits > 0.0 {
        terminal::print(format_args!("waits    {waits:.1} of the GPU for the host, for each decoded token"))?;
    }
    let device = if peak_vram > 0 { format!(", and {} on the device", Bytes(peak_vram)) } else { String::new() };
    Ok(terminal::print(format_args!("peak     {} of memory{device}", Bytes(peak_memory)))?)
}

struct Bench<'a> {
    engine: &'a Engine,
    random: Xoshiro256PlusPlus,
    vocab: u32,
    streams: usize,
    /// In a hundred.
    right_drafts: Option<u32>,
}

impl Bench<'_> {
    fn ids(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.random.random_range(0..self.vocab)).collect()
    }

    /// What each stream has read before a timing.
    fn contexts(&mut self, depth: usize) -> Vec<Vec<u32>> {
        (0..self.streams).map(|_| self.ids(depth)).collect()
    }

    /// What the head is to draft for these tokens, if it is used.
    fn drafts(&mut self, tokens: &[u32]) -> Vec<u32> {
        let Some(right) = self.right_drafts else { return Vec::new() };
        let draft = |&token: &u32| if self.random.random_ratio(right, 100) { token } else { (token + 1) % self.vocab };
        tokens.iter().map(draft).collect()
    }

    fn request(prompt: &[u32], max_tokens: usize, cache: bool) -> Request {
        Request { max_tokens, cache, speculation: Speculation::Off, ..Request::new(prompt.to_vec()) }
    }

    fn run(&self, requests: impl Iterator<Item = Request>) -> Result<Vec<Summary>> {
        self.engine.submit_all(requests.collect())?.into_iter().map(|answer| Ok(answer.wait()?.1)).collect()
    }

    /// Tokens a second, until every stream has its first token. The depth is resumed from, as an earlier turn is.
    fn prefill(&mut self, contexts: &[Vec<u32>], tokens: usize) -> Result<Option<f64>> {
        if tokens == 0 {
            return Ok(None);
        }
        let prompts: Vec<_> = contexts.iter().map(|context| [&context[..], &self.ids(tokens)].concat()).collect();
        let depth = contexts[0].len();
        if depth > 0 {
            self.run(contexts.iter().map(|context| Self::request(context, 0, true)))?;
        }
        let summaries = self.run(prompts.iter().map(|prompt| Self::request(prompt, 1, depth > 0)))?;
        let resumed = summaries.iter().all(|summary| summary.cached_tokens + 1 >= depth);
        ensure!(resumed, "there is no room to keep every stream at that depth; lower --parallel, or give --prompt 0");
        let time = summaries.iter().map(first_token).max().unwrap_or_default();
        Ok(Some((self.streams * tokens) as f64 / time.as_secs_f64()))
    }

    /// Tokens a second from when the last stream has read its depth, and what the expert cache did meanwhile.
    /// It `resumes` from the contexts if a prefill has read them.
    fn decode(&mut self, contexts: &[Vec<u32>], steps: usize, resumes: bool) -> Result<Option<(f64, ExpertStats)>> {
        if steps == 0 {
            return Ok(None);
        }
        let feed = |context: &Vec<u32>| {
            let (forced, prompt) = (self.ids(steps), [&context[..], &self.ids(1)].concat());
            let (forced_drafts, speculation) = (self.drafts(&forced), Speculation::Auto);
            Request { forced, forced_drafts, speculation, ..Self::request(&prompt, steps + 1, resumes) }
        };
        let requests: Vec<_> = contexts.iter().map(feed).collect();
        let mut summaries = self.run(requests.into_iter())?;
        summaries.sort_by_key(first_token);
        let last = summaries[self.streams - 1];
        let times = summaries
            .iter()
            .map(|summary| (first_token(summary) + summary.decode_time).checked_sub(first_token(&last)));
        let (shortest, longest) = (times.clone().min().flatten(), times.max().flatten().unwrap_or_default());
        ensure!(shortest.is_some(), "the streams do not fit in memory together; lower --parallel or --depth");
        Ok(Some(((self.streams * steps) as f64 / longest.as_secs_f64(), last.decode_experts)))
    }
}

/// The time from submission to the first token.
fn first_token(summary: &Summary) -> Duration {
    summary.queue_time + summary.prefill_time
}

fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(sorted.len() / 2)? + sorted[(sorted.len() - 1) / 2]) / 2.0)
}
