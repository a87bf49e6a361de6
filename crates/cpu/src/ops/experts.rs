//! Runs a layer's experts, each once for all the tokens that chose it.
//!
//! Experts go in waves, and later waves are read while earlier ones are computed. Within a wave those that are
//! already there go first. Results are added in the order of the experts' numbers whatever came first, so the bits
//! of the sum do not depend on the cache.

use std::collections::VecDeque;

use redlite_backend::{Branches, Result, Routing};
use redlite_experts::{Fetch, Filler, Store};
use redlite_model::RoutedExperts;

use super::{Ops, rows};
use crate::matmul::{Output, Product, Term, Weights, add_terms, can_add_terms, multiply, multiply_beside};
use crate::scratch::Scratch;
use crate::sheet::Sheet;
use crate::simd::with_simd;

/// Routed experts in a wave, and waves being read behind the one in use. Together they keep a disk busy without overflowing its queue.
const WAVE_EXPERTS: usize = 16;
const WAVES_AHEAD: usize = 3;
/// Results added to the residual stream in one task.
const SUM_WORK: usize = 1 << 15;

/// One expert and the tokens that chose it.
struct Job<'a> {
    /// `None` for the shared expert.
    expert: Option<u32>,
    tokens: &'a [u32],
    /// What each token's result is multiplied by.
    factors: &'a [f32],
}

/// A job of a wave, by its index, with its gate, up and down matrices.
type Runnable<'a> = (usize, [Weights<'a>; 3]);

fn runnable<'a>(wave: &[Job], routed: &RoutedExperts, (expert, data): (u32, [&'a [u8]; 3])) -> Runnable<'a> {
    let tensors = routed.tensors();
    let matrices =
        [0, 1, 2].map(|i| Weights { kind: tensors[i].kind, cols: tensors[i].cols, data: data[i], packed: false });
    (wave.partition_point(|job| job.expert < Some(expert)), matrices)
}

impl Ops<'_> {
    /// The next layer's `guessed` experts are read after this layer's, so that the disk works through both.
    pub fn experts(
        &mut self,
        number: usize,
        branches: Branches,
        routing: &Routing,
        store: &Store,
        guessed: &[u32],
    ) -> Result<()> {
        let (top_k, residual, weights) = (self.model.shape.top_k, self.model.shape.scales.residual, self.weights);
        let mut choices: Vec<_> = (0..routing.experts.len()).collect();
        choices.sort_by_key(|&choice| routing.experts[choice]);
        let tokens: Vec<_> = choices.iter().map(|&choice| (choice / top_k) as u32).collect();
        let factors: Vec<_> = choices.iter().map(|&choice| routing.weights[choice] * residual).collect();
        let shared_factors: Vec<_> = routing.shared_gates.iter().map(|gate| gate * residual).collect();
        let every_token: Vec<_> = (0..self.step.tokens() as u32).collect();

        let mut jobs = Vec::new();
        let shared = weights.layers[number].shared.as_ref().filter(|_| branches != Branches::Routed);
        jobs.extend(shared.map(|_| Job { expert: None, tokens: &every_token, factors: &shared_factors }));
        if branches != Branches::Shared {
            store.record(number, &routing.experts, top_k);
            let mut end = 0;
            jobs.extend(choices.chunk_by(|&a, &b| routing.experts[a] == routing.experts[b]).map(|run| {
                let range = end..end + run.len();
                end = range.end;
                Job { expert: Some(routing.experts[run[0]]), tokens: &tokens[range.clone()], factors: &factors[range] }
            }));
        }
        let shared = shared.map(|shared| shared.matrices.map(|matrix| weights.arena.get(matrix)));
        for layer in number..=number + usize::from(!guessed.is_empty()) {
            let pool = &self.machine.pool;
            store.grow(layer, jobs.len() + guessed.len(), self.step.filler(), |pages, provide| {
                pool.for_each(0..pages, |page| provide(*page))
            });
        }
        let most_rows = self.scratch.tokens;
        self.run_waves(
            Waves { store, layer: number, jobs: &jobs, guessed, most_rows, fetched: VecDeque::new() },
            shared,
        )
    }

    fn run_waves(&mut self, mut waves: Waves, shared: Option<[Weights; 3]>) -> Result<()> {
        let routed = &self.model.layers[waves.layer].moe.routed;
        while let Some((wave, fetch)) = waves.next() {
            let shared = shared.filter(|_| wave[0].expert.is_none()).map(|matrices| (0, matrices));
            let early: Vec<_> =
                shared.into_iter().chain(fetch.arrived().map(|found| runnable(wave, routed, found))).collect();
            let done: Vec<_> = early.iter().map(|&(index, _)| wave[index].expert).collect();
            // A prompt's results are too many for the processor's caches, so they go straight to the residual stream
            // where that keeps their order.
            let direct = early.len() == wave.len()
                && self.step.filler() != Filler::Answer
                && can_add_terms(self.machine, self.model.shape.hidden);
            // Handing reads to the system takes a twentieth of the time, which the other threads need not wait for.
            self.compute(wave, early, direct, &mut || waves.read_ahead());
            waves.read_ahead();
            let ready = fetch.wait()?;
            let late = ready.experts().filter(|&(expert, _)| !done.contains(&Some(expert)));
            self.compute(wave, late.map(|found| runnable(wave, routed, found)).collect(), false, &mut || ());
            if !direct {
                self.add_results(wave);
            }
        }
        Ok(())
    }

    /// Puts some jobs' results at their rows of `results`, or if `direct` adds them to the residual stream. The calling
    /// thread may run the errand meanwhile.
    fn compute(&mut self, wave: &[Job], mut jobs: Vec<Runnable>, direct: bool, errand: &mut dyn FnMut()) {
        jobs.sort_by_key(|&(index, _)| index);
        let (machine, cols) = (self.machine, self.model.shape.hidden);
        let Scratch { hidden, normed, projected, inner, results, counting, .. } = &mut *self.scratch;
        for jobs in jobs.chunk_by(|a, b| a.1[2].cols == b.1[2].cols) {
            let (width, tokens) = (jobs[0].1[2].cols, |index: usize| wave[index].tokens);
            let count = jobs.iter().map(|&(index, _)| tokens(index).len()).sum();

            let mut sheet = Sheet::new(projected, count, 2 * width);
            let products = jobs.iter().flat_map(|&(index, [gate, up, _])| {
                let mut out = sheet.take_rows(tokens(index).len());
                [gate, up].map(|weights| Product {
                    weights,
                    input: normed,
                    tokens: tokens(index),
                    out: out.take_cols(width),
                })
            });
            multiply_beside(errand, machine, products, Output::Scaled(1.0));

            inner.fill(machine, (count, width), jobs.iter().map(|(_, [.., down])| down.kind), |row, inner| {
                let (gate, up) = projected[row * 2 * width..][..2 * width].split_at(width);
                inner.copy_from_slice(up);
                with_simd!(machine.isa, S => rows::gate_by_silu::<S>(inner, gate));
            });

            let mut rows = &counting[..];
            let terms = jobs.iter().map(|&(index, [.., weights])| Term {
                weights,
                tokens: rows.split_off(..tokens(index).len()).expect("a wave fits the scratch"),
                rows: tokens(index),
                factors: wave[index].factors,
            });
            if direct {
                add_terms(machine, inner, &terms.collect::<Vec<_>>(), Sheet::new(hidden, self.step.tokens(), cols));
                continue;
            }
            let mut sheet = Sheet::new(results, counting.len(), cols);
            let mut outs: Vec<_> = wave.iter().map(|job| Some(sheet.take_rows(job.tokens.len()))).collect();
            let products = terms.zip(jobs).map(|(Term { weights, tokens, .. }, &(index, _))| Product {
                weights,
                input: inner,
                tokens,
                out: outs[index].take().expect("a job runs once"),
            });
            multiply(machine, products, Output::Scaled(1.0));
        }
    }

    fn add_results(&mut self, wave: &[Job]) {
        let (shape, isa) = (self.model.shape, self.machine.isa);
        let count: usize = wave.iter().map(|job| job.tokens.len()).sum();
        let cols = (SUM_WORK / count).max(shape.hidden / self.machine.pool.threads()).next_multiple_of(32);
        let results = &self.scratch.results;
        let hidden = Sheet::new(&mut self.scratch.hidden, self.step.tokens(), shape.hidden);
        self.machine.pool.for_each(hidden.into_columns(cols), |(first, hidden)| {
            let rows = wave.iter().flat_map(|job| job.tokens.iter().zip(job.factors)).zip(results.chunks(shape.hidden));
            for ((&token, &factor), result) in rows {
                with_simd!(isa, S => rows::add_scaled::<S>(hidden.row(token as usize), factor, &result[*first..]));
            }
        });
    }
}

/// Cuts a layer's jobs into waves, and has their experts read.
struct Waves<'a> {
    store: &'a Store,
    layer: usize,
    /// Those not yet fetched. None has more than `most_rows` tokens, which is also the most in a wave.
    jobs: &'a [Job<'a>],
    /// Experts of the next layer, to be read after all these.
    guessed: &'a [u32],
    most_rows: usize,
    fetched: VecDeque<(&'a [Job<'a>], Fetch<'a>)>,
}

impl<'a> Waves<'a> {
    /// The wave before must have been dropped.
    fn next(&mut self) -> Option<(&'a [Job<'a>], Fetch<'a>)> {
        if self.fetched.is_empty() && !self.jobs.is_empty() {
            self.fetch_one().expect("a lone wave always has room");
        }
        self.fetched.pop_front()
    }

    fn read_ahead(&mut self) {
        while !self.jobs.is_empty() && self.fetched.len() < WAVES_AHEAD && self.fetch_one().is_some() {}
        if self.jobs.is_empty() && !self.guessed.is_empty() {
            self.store.prefetch(self.layer + 1, std::mem::take(&mut self.guessed).iter().copied());
        }
    }

    /// `None` if the cache has no room yet.
    fn fetch_one(&mut self) -> Option<()> {
        let most_experts = self.store.slots(self.layer).div_ceil(2).min(WAVE_EXPERTS);
        let (mut experts, mut rows) = (0, 0);
        let fits = |job: &&Job| {
            (experts, rows) = (experts + usize::from(job.expert.is_some()), rows + job.tokens.len());
            experts <= most_experts && rows <= self.most_rows
        };
        let (wave, rest) = self.jobs.split_at(self.jobs.iter().take_while(fits).count());
        let experts: Vec<_> = wave.iter().filter_map(|job| job.expert).collect();
        self.fetched.push_back((wave, self.store.fetch(self.layer, &experts)?));
        self.jobs = rest;
        Some(())
    }
}
