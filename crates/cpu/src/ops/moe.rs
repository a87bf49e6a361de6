//! Runs a mixture's experts, each once for all the tokens that chose it.
//!
//! Experts go in waves, in the order of their numbers, and later waves are read while earlier ones are computed. Within
//! a wave those that are already there go first.

use std::collections::VecDeque;
use std::ops::Range;

use redlite_backend::{Result, Routing};
use redlite_experts::{Fetch, Store};

use super::Ops;
use crate::grouped::{Grouped, Job, Runnable, wave_len};
use crate::matmul::Weights;
use crate::scratch::Scratch;
use crate::weights::{Block, Moe};

/// Routed experts in a wave, and waves being read behind the one in use. Together they keep a disk busy without overflowing its queue.
const WAVE_EXPERTS: usize = 16;
const WAVES_AHEAD: usize = 3;

impl Ops<'_> {
    /// Follows [`Ops::route`]. The next mixture's `prefetch` experts are read after this one's, so that the disk works
    /// through both.
    pub fn experts(
        &mut self,
        (block, moe): (&Block, &Moe),
        routing: &Routing,
        store: &Store,
        prefetch: &[u32],
    ) -> Result<()> {
        let mut choices: Vec<_> = (0..routing.experts.len()).collect();
        choices.sort_by_key(|&choice| routing.experts[choice]);
        // A table may list an expert twice for a token.
        let is_same = |a: usize, b: usize| routing.experts[a] == routing.experts[b] && a / moe.top_k == b / moe.top_k;
        let weight = |same: &[usize]| same.iter().map(|&choice| routing.weights[choice]).sum::<f32>();
        let factors: Vec<_> = choices.chunk_by(|&a, &b| is_same(a, b)).map(|same| weight(same) * block.scale).collect();
        choices.dedup_by(|a, b| is_same(*a, *b));
        let tokens: Vec<_> = choices.iter().map(|&choice| (choice / moe.top_k) as u32).collect();
        let shared_factors: Vec<_> = routing.shared_gates.iter().map(|gate| gate * block.scale).collect();
        let every_token: Vec<_> = (0..self.batch.tokens() as u32).collect();

        let shared =
            moe.shared.iter().map(|_| (None, Job { tokens: &every_token, factors: &shared_factors, biases: None }));
        let mut end = 0;
        let routed = choices.chunk_by(|&a, &b| routing.experts[a] == routing.experts[b]).map(|run| {
            let (expert, range) = (routing.experts[run[0]], end..end + run.len());
            end = range.end;
            (
                Some(expert),
                Job { tokens: &tokens[range.clone()], factors: &factors[range], biases: moe.biases_of(expert) },
            )
        });
        let (experts, jobs): (Vec<_>, Vec<_>) = shared.chain(routed).unzip();

        store.record(moe.index, &routing.experts, moe.top_k);
        for index in moe.index..=moe.index + usize::from(!prefetch.is_empty()) {
            store.grow(index, jobs.len() + prefetch.len(), self.batch.filler(), &|pages, provide| {
                self.machine.pool.for_each(0..pages, |page| provide(*page))
            });
        }
        let waves = Waves {
            store,
            index: moe.index,
            experts: &experts,
            jobs: &jobs,
            started: 0,
            prefetch,
            most_rows: self.scratch.tokens,
            fetched: VecDeque::new(),
        };
        self.run_waves(moe, waves)
    }

    fn run_waves(&mut self, moe: &Moe, mut waves: Waves) -> Result<()> {
        let shared = moe.shared.as_ref().map(|shared| shared.matrices.map(|matrix| self.weights.arena.get(matrix)));
        let Scratch { hidden, work, .. } = &mut *self.scratch;
        let sum = &mut hidden[..self.batch.tokens() * self.model.shape.hidden];
        let mut grouped = Grouped::new(self.machine, moe.activation, work, sum);
        grouped.add_biases(waves.jobs);
        let (pool, misses) = (&self.machine.pool, 2 * waves.jobs.len());
        while let Some((wave, fetch)) = waves.next() {
            let (experts, jobs) = (&waves.experts[wave.clone()], &waves.jobs[wave]);
            let shared = shared.filter(|_| experts[0].is_none()).map(|matrices| (0, matrices));
            let arrived = fetch.arrived().map(|found| runnable(experts, moe, found));
            let early: Vec<_> = shared.into_iter().chain(arrived).collect();
            let done: Vec<_> = early.iter().map(|&(index, _)| experts[index]).collect();
            // Handing reads to the system takes a twentieth of the time, which the other threads need not wait for.
            grouped.begin_wave(jobs, early, &mut || waves.read_ahead());
            waves.read_ahead();
            fetch.grow_meanwhile(misses, pool.threads(), &|pages, provide| {
                pool.for_each(0..pages, |page| provide(*page))
            });
            let ready = fetch.wait()?;
            let late = ready.experts().filter(|&(expert, _)| !done.contains(&Some(expert)));
            grouped.end_wave(jobs, late.map(|found| runnable(experts, moe, found)).collect());
        }
        Ok(())
    }
}

/// An expert of a wave, with its stored matrices.
fn runnable<'a>(wave: &[Option<u32>], moe: &Moe, (expert, data): (u32, [&'a [u8]; 3])) -> Runnable<'a> {
    (
        wave.partition_point(|&other| other < Some(expert)),
        Weights::of_expert(&moe.routed, data, moe.scales[expert as usize]),
    )
}

/// Cuts a mixture's jobs into waves, and has their experts read.
struct Waves<'a> {
    store: &'a Store,
    /// The mixture's number in the store.
    index: usize,
    /// Of each job, in rising order; `None` for the shared expert.
    experts: &'a [Option<u32>],
    /// None has more than `most_rows` tokens, which is also the most in a wave.
    jobs: &'a [Job<'a>],
    /// How many of them have been fetched.
    started: usize,
    /// Experts of the next mixture, to be read after all these.
    prefetch: &'a [u32],
    most_rows: usize,
    fetched: VecDeque<(Range<usize>, Fetch<'a>)>,
}

impl<'a> Waves<'a> {
    /// The wave before must have been dropped.
    fn next(&mut self) -> Option<(Range<usize>, Fetch<'a>)> {
        if self.fetched.is_empty() && self.has_more() {
            self.fetch_one().expect("a single wave always has room");
        }
        self.fetched.pop_front()
    }

    fn has_more(&self) -> bool {
        self.started < self.jobs.len()
    }

    fn read_ahead(&mut self) {
        while self.has_more() && self.fetched.len() < WAVES_AHEAD && self.fetch_one().is_some() {}
        if !self.has_more() && !self.prefetch.is_empty() {
            self.store.prefetch(self.index + 1, std::mem::take(&mut self.prefetch).iter().copied());
        }
    }

    /// `None` if the cache has no room yet.
    fn fetch_one(&mut self) -> Option<()> {
        let most_experts = self.store.slots(self.index).div_ceil(2).min(WAVE_EXPERTS);
        let most_jobs = most_experts + usize::from(self.experts[self.started].is_none());
        let wave = self.started..self.started + wave_len(&self.jobs[self.started..], self.most_rows).min(most_jobs);
        let experts: Vec<_> = self.experts[wave.clone()].iter().flatten().copied().collect();
        self.fetched.push_back((wave.clone(), self.store.fetch(self.index, &experts)?));
        self.started = wave.end;
        Some(())
    }
}
