//! Runs a loaded backend's kernels in steps of every size, and compares them with the oracle.
//!
//! The oracle computes at most [`DISTINCT`] tokens, with which every size of step is compared. A block's later tokens are
//! compared with what shorter steps gave. Where tokens are independent, a step repeats the distinct ones.

use std::collections::BTreeSet;
use std::ops::Range;

use redlite_backend::{
    Draw, Error, Input, Inspect, KvType, PAGE_TOKENS, PageId, Snapshot, Span, StateId, StateLayout, Step, sampling,
};
use redlite_model::{Model, Moe, Op, Preceding};
use redlite_oracle::widen;

use crate::difference::{SCORE_ROUNDING, Vectors, added, choice, indexer_leeway, rms, rows, shortfall};
use crate::judge::{Finding, Judge, Result, Stop, sound};
use crate::needs::{Needs, Sample};
use crate::truth::{DISTINCT, Truth};
use crate::{seeded, tower};

/// Tokens in a step, and how many such steps follow each other. A prompt comes after these. Backends change kernels at
/// 2, 5, 9 and 17 tokens, and may put off writing a state for four steps. Steps of 8 cover the whole prompt.
const STEPS: [(usize, usize); 5] = [(1, 6), (3, 3), (8, usize::MAX), (13, 2), (29, 2)];
/// Several pages lie before it, and the oracle's tokens cross into the next.
const POSITION: usize = 3 * PAGE_TOKENS - 2;
/// A device may replay a step from its second or third coming.
const REPLAYS: usize = 3;

/// Compares a backend that has just been loaded for pages of this type. It takes no more than the backend's budget for
/// conversations, and gives that back. `byte_inputs` is as in [`Kernels`](redlite_backend::Kernels).
pub fn compare(
    model: &Model,
    backend: &mut dyn Inspect,
    kv: KvType,
    byte_inputs: bool,
) -> redlite_backend::Result<Finding> {
    let prompt = Needs::prompt(model, backend.plan());
    let position = POSITION.min(backend.plan().capacity.context - prompt);
    let (judge, truth) = (Judge::new(kv, byte_inputs), Truth::new(model));
    let (samples, states, pages) = (&Needs::of(model).samples, Vec::new(), Vec::new());
    let mut trial = Trial { model, backend, samples, judge, truth, prompt, position, states, pages };
    let outcome = trial.run();
    trial.free_states();
    trial.pages.into_iter().for_each(|page| trial.backend.free_page(page));
    match outcome {
        Ok(()) => Ok(Finding::Agrees { worst: trial.judge.worst }),
        Err(Stop::Found(finding)) => Ok(finding),
        Err(Stop::Failed(error)) => Err(error),
    }
}

/// So many tokens' values, repeating those of the distinct tokens.
fn repeated<T: Copy>(distinct: &[T], first: usize, tokens: usize) -> Vec<T> {
    let width = distinct.len() / DISTINCT;
    distinct.iter().copied().cycle().skip(first % DISTINCT * width).take(tokens * width).collect()
}

struct Trial<'a> {
    model: &'a Model,
    backend: &'a mut dyn Inspect,
    samples: &'a [Sample],
    judge: Judge,
    truth: Truth<'a>,
    prompt: usize,
    position: usize,
    /// The conversation's, and one for snapshots if there is room.
    states: Vec<StateId>,
    pages: Vec<PageId>,
}

impl Trial<'_> {
    fn run(&mut self) -> Result<()> {
        let (embeddings, joins, logits) = (self.truth.embeddings()?, self.truth.joins()?, self.truth.logits()?);
        let branches = self.samples.iter().map(|sample| Ok(self.truth.branch(sample.block, self.position)?));
        let mut branches: Vec<Vectors> = branches.collect::<Result<_>>()?;
        let mut all = branches.iter().flatten().chain(&embeddings).chain(&joins).chain(&logits);
        all.try_for_each(|truth| sound(truth).map(drop))?;

        let prompt = self.prompt;
        for (size, steps) in STEPS.into_iter().filter(|&(size, _)| size < prompt).chain([(prompt, 1)]) {
            let end = size.saturating_mul(steps).min(prompt);
            self.start_over(end)?;
            for first in (0..end).step_by(size) {
                let tokens = first..end.min(first + size);
                let outputs = if first == 0 { size.min(self.backend.plan().capacity.output_rows) } else { 0 };
                // The next step goes on from the snapshot, and so checks it.
                let snapshot = self.states.get(1).filter(|_| size > 1 && first == 0);
                let snapshot = snapshot.map(|&into| Snapshot { after: size, into });
                self.begin(tokens.clone(), snapshot.as_slice(), outputs, None)?;
                if first == 0 {
                    self.residual("the embedding", &embeddings)?;
                }
                for (sample, known) in self.samples.iter().zip(&mut branches) {
                    match &self.model.blocks[sample.block].op {
                        Op::Moe(moe) if first == 0 => self.experts(sample, moe, size)?,
                        Op::Moe(_) => {}
                        op if op.is_mixer() || first < DISTINCT => self.branch(sample, tokens.clone(), known)?,
                        _ => {}
                    }
                }
                if first == 0 { self.head(size, outputs, &logits) } else { self.finish() }?;
                if snapshot.is_some() {
                    self.states.swap(0, 1);
                }
            }
            if self.model.mtp.is_some() {
                self.begin(0..size, &[], 0, Some(&repeated(&seeded::previous(self.model, DISTINCT), 0, size)))?;
                self.residual("the MTP head's input", &joins)?;
                self.finish()?;
            }
        }
        self.replays()?;
        tower::compare(self.model, self.backend, &mut self.judge)?;
        Needs::long_steps(self.backend.plan(), self.position)
            .filter(|&size| size > prompt)
            .try_for_each(|size| self.long_step(size))?;
        let mut shapes = BTreeSet::new();
        self.samples.iter().filter(|sample| shapes.insert(&sample.shape)).try_for_each(|sample| self.selection(sample))
    }

    /// Its first tokens must give what they do as the prompt, which has been judged.
    fn long_step(&mut self, size: usize) -> Result<()> {
        let width = self.model.shape.residual_width();
        for Sample { block, name, .. } in self.samples {
            let input = seeded::input(self.model, self.model.blocks[*block].layer, self.prompt);
            let mut outcomes = Vec::new();
            for tokens in [self.prompt, size] {
                self.start_over(tokens)?;
                self.begin(0..tokens, &[], 0, None)?;
                self.backend.write_hidden(&Vec::from_iter(input.iter().copied().cycle().take(tokens * width)))?;
                self.backend.run(*block..block + 1)?;
                outcomes.push(added(&rows(&self.backend.read_hidden()?[..input.len()], width), &rows(&input, width)));
                self.finish()?;
            }
            let limit = self.judge.attention_limits[0];
            outcomes[1]
                .iter()
                .zip(&outcomes[0])
                .try_for_each(|(found, truth)| self.judge.near(name, found, truth, limit))?;
        }
        Ok(())
    }

    /// Runs a block that has an indexer where that drops half the tokens, or as far on as the context allows.
    fn selection(&mut self, sample: &Sample) -> Result<()> {
        let Some(indexer) = self.model.blocks[sample.block].op.indexer() else { return Ok(()) };
        self.position = (2 * indexer.most_seen()).min(self.backend.plan().capacity.context - self.prompt);
        self.pages.drain(..).for_each(|page| self.backend.free_page(page));
        let mut known = self.truth.branch(sample.block, self.position)?;
        for size in [1, DISTINCT, self.prompt.min(PAGE_TOKENS + 1)] {
            self.start_over(size)?;
            self.begin(0..size, &[], 0, None)?;
            self.branch(sample, 0..size, &mut known)?;
            self.finish()?;
        }
        Ok(())
    }

    fn free_states(&mut self) {
        self.states.drain(..).for_each(|state| self.backend.free_state(state));
    }

    /// Leaves nothing of earlier steps where the first `tokens` will write.
    fn start_over(&mut self, tokens: usize) -> Result<()> {
        let (capacity, all) =
            (self.backend.plan().capacity, (self.position + self.prompt.max(tokens)).div_ceil(PAGE_TOKENS));
        let has_room = (2 * capacity.state_bytes + all * capacity.page_bytes) as u64 <= capacity.state_budget;
        self.free_states();
        for _ in 0..1 + usize::from(has_room) {
            self.states.push(self.backend.new_state()?);
        }
        let blocks: Vec<_> = self.samples.iter().map(|sample| sample.block).collect();
        let layout = StateLayout::new(self.model, KvType::F32);
        let has_ring = |&block: &usize| self.model.blocks[block].op.attends() && !layout.in_state(block).is_empty();
        let rings: Vec<_> = blocks.iter().copied().filter(has_ring).collect();
        if !rings.is_empty() {
            self.backend.write_state(self.states[0], &seeded::state(self.model, &rings, self.position))?;
        }
        for number in self.pages.len().min(self.position / PAGE_TOKENS)..(self.position + tokens).div_ceil(PAGE_TOKENS)
        {
            if number == self.pages.len() {
                self.pages.push(self.backend.new_page()?);
            }
            self.backend.write_page(self.pages[number], &seeded::page(self.model, &blocks, number))?;
        }
        Ok(())
    }

    /// With `previous`, it is a step of the MTP head.
    fn begin(
        &mut self,
        tokens: Range<usize>,
        snapshots: &[Snapshot],
        outputs: usize,
        previous: Option<&[f32]>,
    ) -> Result<()> {
        self.judge.tokens = tokens.len();
        let (position, state) = (self.position + tokens.start, self.states[0]);
        let ids = repeated(&seeded::tokens(self.model, DISTINCT), 0, tokens.end);
        let (input, before) = (Input::Ids(&ids[tokens.start..]), Preceding::of(&ids[..tokens.start]));
        let spans = [Span { input, position, before, pictures: &[], state, pages: &self.pages, snapshots, outputs }];
        let step = match previous {
            Some(previous) => Step::of_mtp(self.backend.plan(), &spans, previous)?,
            None => Step::new(self.backend.plan(), &spans)?.keeping_hidden(true),
        };
        Ok(self.backend.begin(&step)?)
    }

    fn finish(&mut self) -> Result<()> {
        self.backend.submit()?;
        Ok(self.backend.wait()?)
    }

    fn residual(&mut self, what: &str, truth: &Vectors) -> Result<()> {
        let found = rows(&self.backend.read_hidden()?, self.model.shape.residual_width());
        let mut pairs = found.iter().zip(truth.iter().cycle());
        pairs.try_for_each(|(found, truth)| self.judge.near(what, found, truth, self.judge.limit))
    }

    /// What a block adds to each token of an input.
    fn added_by(&mut self, block: usize, input: &[f32]) -> Result<Vectors> {
        self.backend.write_hidden(input)?;
        self.backend.run(block..block + 1)?;
        let hidden = self.model.shape.residual_width();
        Ok(added(&rows(&self.backend.read_hidden()?, hidden), &rows(input, hidden)))
    }

    /// `known` has the branch of the first tokens, and gets that of those which are new.
    fn branch(&mut self, sample: &Sample, tokens: Range<usize>, known: &mut Vectors) -> Result<()> {
        let block = &self.model.blocks[sample.block];
        let (input, period) = match block.op.is_mixer() {
            true => {
                let mut input = seeded::input(self.model, block.layer, tokens.end);
                (input.split_off(tokens.start * self.model.shape.residual_width()), usize::MAX)
            }
            false => {
                (repeated(&seeded::input(self.model, block.layer, DISTINCT), tokens.start, tokens.len()), DISTINCT)
            }
        };
        let limits = if block.op.attends() { self.judge.attention_limits } else { [self.judge.limit; 2] };
        let limits = limits.map(|limit| limit + indexer_leeway(&block.op, self.position + tokens.end));
        for (token, found) in tokens.zip(self.added_by(sample.block, &input)?) {
            match known.get(token % period) {
                Some(truth) => self.judge.near(&sample.name, &found, truth, limits[usize::from(token >= DISTINCT)])?,
                None => known.push(found),
            }
        }
        Ok(())
    }

    fn experts(&mut self, &Sample { block, ref name, .. }: &Sample, moe: &Moe, tokens: usize) -> Result<()> {
        let input = repeated(&seeded::input(self.model, self.model.blocks[block].layer, DISTINCT), 0, tokens);
        self.backend.write_hidden(&input)?;
        let (choices, routes) = (self.backend.route(block)?.experts, self.truth.routes(block)?);
        let mut choices = choices.chunks(moe.router.top_k);
        for (token, found) in self.added_by(block, &input)?.iter().enumerate() {
            let mut route = routes[token % DISTINCT].clone();
            // Of experts whose scores are equal within rounding, any will do.
            let leeway = SCORE_ROUNDING * rms(sound(&route.scores)?).max(1.0);
            let listed = choices.next().unwrap_or_default();
            if !choice(moe, listed).is_some_and(|chosen| shortfall(&route.scores, &chosen) <= leeway) {
                return Err(self.judge.differs(name, "the router chose the wrong ones"));
            }
            route.experts = listed.iter().map(|&expert| expert as usize).collect();
            route.experts.sort_unstable();
            let truth = sound(self.truth.experts(block, token % DISTINCT, &route)?)?;
            self.judge.near(name, found, truth, self.judge.limit)?;
        }
        Ok(())
    }

    /// Ends the step. The head is the largest matrix, so its inputs differ only in sign.
    fn head(&mut self, tokens: usize, outputs: usize, truth: &[Vec<f64>; 2]) -> Result<()> {
        let (x, side) = (seeded::input(self.model, 0, 1), |token: usize| usize::from(token % DISTINCT == 1));
        let signed = (0..tokens).flat_map(|token| x.iter().map(move |x| x * [1.0, -1.0][side(token)]));
        self.backend.write_hidden(&signed.collect::<Vec<_>>())?;
        self.backend.head()?;
        self.finish()?;
        let what = format!("the head {}", self.model.head.kind);
        for (row, token) in (tokens - outputs..tokens).enumerate() {
            self.judge.near(&what, &widen(self.backend.logits(row)?), &truth[side(token)], self.judge.limit)?;
        }
        let greedy = Draw { row: outputs - 1, ..Draw::GREEDY };
        for draw in [greedy, Draw { temperature: 1.0, top_k: 20, uniform: 0.7, ..greedy }] {
            let found = self.backend.sample(&[draw]);
            let truth = sampling::draw(self.backend.logits(draw.row)?, &draw)?;
            match found {
                Ok(drawn) if drawn == [truth] => {}
                Ok(_) | Err(Error::NotANumber) => return Err(self.judge.differs("sampling", "the wrong token")),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// In use, a token's kernels are fused, overlapped and replayed. They must give what they do one at a time.
    fn replays(&mut self) -> Result<()> {
        let layers: BTreeSet<_> = self.samples.iter().map(|sample| self.model.blocks[sample.block].layer).collect();
        let mut truth = Vec::new();
        for round in 0..=REPLAYS {
            self.start_over(1)?;
            self.begin(0..1, &[], 1, None)?;
            for blocks in layers.iter().map(|&layer| self.model.blocks_of(layer)) {
                if round > 0 {
                    self.backend.run(blocks)?;
                    continue;
                }
                for block in blocks {
                    self.backend.read_hidden()?;
                    self.backend.run(block..block + 1)?;
                }
            }
            self.backend.head()?;
            self.finish()?;
            let found = widen(self.backend.logits(0)?);
            match round {
                0 => truth = sound(&found)?.to_vec(),
                _ => self.judge.near("a whole token", &found, &truth, self.judge.attention_limits[0])?,
            }
        }
        Ok(())
    }
}
