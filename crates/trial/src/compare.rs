//! Runs a loaded backend's kernels in steps of every size, and compares them with the oracle.
//!
//! The oracle computes only [`DISTINCT`] tokens. Where tokens are independent, a step repeats those. A mixer's first
//! tokens are compared with the oracle in every size of step, and its later ones with what shorter steps gave.

use std::collections::BTreeSet;
use std::ops::Range;

use redlite_backend::{Backend, Branches, Draw, Error, KvType, PAGE_TOKENS, PageId, Snapshot, Span, StateId, sampling};
use redlite_model::Model;
use redlite_oracle::{Route, widen};

use crate::needs::{Needs, Sample};
use crate::truth::{DISTINCT, Truth, Vectors};
use crate::{Difference, Limit, SCORE_ROUNDING, rms, seeded, shortfall};

/// Tokens in a step, and how many such steps follow each other. A prompt comes after these. Backends change kernels at
/// 2, 5, 9 and 17 tokens, and may put off writing a state for four steps. Steps of 8 cover the whole prompt.
const STEPS: [(usize, usize); 5] = [(1, 6), (3, 3), (8, usize::MAX), (13, 2), (29, 2)];
/// Several pages lie before it, and the oracle's tokens cross into the next.
const POSITION: usize = 3 * PAGE_TOKENS - 2;
/// A device may replay a step from its second or third coming.
const REPLAYS: usize = 3;
/// An error that is this small is lost in the residual stream, however small the branch.
const NEGLIGIBLE: f64 = 1e-5;

/// How a comparison ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// Every kernel is within its limit.
    Agrees {
        /// The largest relative error.
        worst: f64,
    },
    /// The first that is not.
    Differs(String),
    /// The oracle's own results are not numbers.
    DamagedWeights,
}

/// Why a comparison ends early.
enum Stop {
    Found(Finding),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

type Result<T> = std::result::Result<T, Stop>;

/// Compares a backend that has just been loaded for pages of this type. It takes no more than the backend's budget for
/// conversations, and gives that back. `byte_inputs` is as in [`Kernels`](redlite_backend::Kernels).
pub fn compare(
    model: &Model,
    backend: &mut dyn Backend,
    kv: KvType,
    byte_inputs: bool,
) -> redlite_backend::Result<Finding> {
    let prompt = Needs::prompt(model, backend.plan());
    let position = POSITION.min(backend.plan().capacity.context - prompt);
    let (judge, truth) = (Judge::new(kv, byte_inputs), Truth::new(model));
    let mut trial = Trial { model, backend, judge, truth, prompt, position, states: Vec::new(), pages: Vec::new() };
    let outcome = trial.run(&Needs::of(model));
    trial.free_states();
    trial.pages.into_iter().for_each(|page| trial.backend.free_page(page));
    match outcome {
        Ok(()) => Ok(Finding::Agrees { worst: trial.judge.worst }),
        Err(Stop::Found(finding)) => Ok(finding),
        Err(Stop::Failed(error)) => Err(error),
    }
}

/// Limits on relative errors, and the worst so far.
struct Judge {
    limit: f64,
    /// Trained queries and keys can be large, and the softmax then magnifies their rounding. Among many tokens a few
    /// are far worse than the rest, so those after the oracle's have the second limit.
    attention_limits: [f64; 2],
    /// Of the step that is being judged.
    tokens: usize,
    worst: f64,
}

impl Judge {
    fn new(kv: KvType, byte_inputs: bool) -> Self {
        let [loose, loosest] = [false, true].map(|accumulated| Limit::of(accumulated, true).value());
        let rounded = if byte_inputs { loose } else { 0.02 };
        let (limit, attention_limits) = match kv {
            KvType::F32 => (1e-3, [1e-3, 1e-2]),
            KvType::F16 => (rounded, [loose, loosest]),
            KvType::Q8 => (rounded, [loosest, 2.0 * loosest]),
        };
        Self { limit, attention_limits, tokens: 0, worst: 0.0 }
    }

    fn differs(&self, what: &str, how: &str) -> Stop {
        Stop::Found(Finding::Differs(format!("{what}, in a step of {}: {how}", self.tokens)))
    }

    fn near(&mut self, what: &str, found: &[f64], truth: &[f64], limit: f64) -> Result<()> {
        let Difference { max_abs, norm_rel, .. } = Difference::between(found, truth);
        if norm_rel < limit {
            self.worst = self.worst.max(norm_rel);
        } else if max_abs > NEGLIGIBLE {
            return Err(self.differs(what, &format!("relative error {norm_rel:.1e}")));
        }
        Ok(())
    }
}

fn sound(truth: &[f64]) -> Result<&[f64]> {
    if truth.iter().all(|value| value.is_finite()) { Ok(truth) } else { Err(Stop::Found(Finding::DamagedWeights)) }
}

/// So many tokens' values, repeating those of the distinct tokens.
fn repeated<T: Copy>(distinct: &[T], first: usize, tokens: usize) -> Vec<T> {
    let width = distinct.len() / DISTINCT;
    distinct.iter().copied().cycle().skip(first % DISTINCT * width).take(tokens * width).collect()
}

struct Trial<'a> {
    model: &'a Model,
    backend: &'a mut dyn Backend,
    judge: Judge,
    truth: Truth<'a>,
    prompt: usize,
    position: usize,
    /// The conversation's, and one for snapshots if there is room.
    states: Vec<StateId>,
    pages: Vec<PageId>,
}

impl Trial<'_> {
    fn run(&mut self, needs: &Needs) -> Result<()> {
        let (embeddings, joins, logits) = (self.truth.embeddings()?, self.truth.joins()?, self.truth.logits()?);
        let mixers = needs.mixers.iter().map(|sample| Ok(self.truth.mixer(sample.layer, self.position)?));
        let mut mixers: Vec<Vectors> = mixers.collect::<Result<_>>()?;
        let mut all = mixers.iter().flatten().chain(&embeddings).chain(&joins).chain(&logits);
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
                self.begin(tokens.clone(), snapshot.as_slice(), outputs)?;
                if first == 0 {
                    self.residual("the embedding", &embeddings)?;
                }
                for (sample, known) in needs.mixers.iter().zip(&mut mixers) {
                    self.mixer(sample, tokens.clone(), known)?;
                }
                if first == 0 {
                    needs.experts.iter().try_for_each(|sample| self.experts(sample, size))?;
                    self.head(size, outputs, &logits)?;
                } else {
                    self.backend.finish()?;
                }
                if snapshot.is_some() {
                    self.states.swap(0, 1);
                }
            }
            if self.model.mtp.is_some() {
                self.begin(0..size, &[], 0)?;
                self.backend.join(&repeated(&seeded::previous(self.model, DISTINCT), 0, size))?;
                self.residual("the MTP head's input", &joins)?;
                self.backend.finish()?;
            }
        }
        self.replays(needs)
    }

    fn free_states(&mut self) {
        self.states.drain(..).for_each(|state| self.backend.free_state(state));
    }

    /// Leaves nothing of earlier steps where the first `tokens` will write.
    fn start_over(&mut self, tokens: usize) -> Result<()> {
        let (capacity, all) = (self.backend.plan().capacity, (self.position + self.prompt).div_ceil(PAGE_TOKENS));
        let has_room = (2 * capacity.state_bytes + all * capacity.page_bytes) as u64 <= capacity.state_budget;
        self.free_states();
        for _ in 0..1 + usize::from(has_room) {
            self.states.push(self.backend.new_state()?);
        }
        for number in self.pages.len().min(self.position / PAGE_TOKENS)..(self.position + tokens).div_ceil(PAGE_TOKENS)
        {
            if number == self.pages.len() {
                self.pages.push(self.backend.new_page()?);
            }
            self.backend.write_page(self.pages[number], &seeded::page(self.model, number))?;
        }
        Ok(())
    }

    fn begin(&mut self, tokens: Range<usize>, snapshots: &[Snapshot], outputs: usize) -> Result<()> {
        self.judge.tokens = tokens.len();
        let pages = &self.pages[..(self.position + tokens.end).div_ceil(PAGE_TOKENS)];
        let (position, state) = (self.position + tokens.start, self.states[0]);
        let tokens = &repeated(&seeded::tokens(self.model, DISTINCT), tokens.start, tokens.len());
        Ok(self.backend.begin(&[Span { tokens, position, state, pages, snapshots, outputs }])?)
    }

    fn residual(&mut self, what: &str, truth: &Vectors) -> Result<()> {
        let found = widen(&self.backend.read_hidden()?);
        let mut pairs = found.chunks(self.model.shape.hidden).zip(truth.iter().cycle());
        pairs.try_for_each(|(found, truth)| self.judge.near(what, found, truth, self.judge.limit))
    }

    /// What has been added to each token of the residual stream.
    fn added(&mut self, input: &[f32]) -> Result<Vectors> {
        let output = self.backend.read_hidden()?;
        let added: Vec<_> = output.iter().zip(input).map(|(&after, &before)| f64::from(after - before)).collect();
        Ok(added.chunks(self.model.shape.hidden).map(<[_]>::to_vec).collect())
    }

    fn mix(&mut self, layer: usize) -> redlite_backend::Result<()> {
        if self.model.layers[layer].is_recurrent() {
            self.backend.delta_net(layer)
        } else {
            self.backend.attention(layer)
        }
    }

    fn feed_forward(&mut self, layer: usize) -> redlite_backend::Result<()> {
        self.backend.route(layer)?;
        self.backend.experts(layer, Branches::Both)?;
        self.model.layers[layer].steering.iter().try_for_each(|direction| self.backend.steer(layer, direction))
    }

    /// `known` has the branch of the first tokens, and gets that of those which are new.
    fn mixer(&mut self, Sample { layer, types }: &Sample, tokens: Range<usize>, known: &mut Vectors) -> Result<()> {
        let input = &seeded::input(self.model, *layer, tokens.end)[tokens.start * self.model.shape.hidden..];
        self.backend.write_hidden(input)?;
        self.mix(*layer)?;
        let limits =
            if self.model.layers[*layer].is_recurrent() { [self.judge.limit; 2] } else { self.judge.attention_limits };
        for (token, found) in tokens.zip(self.added(input)?) {
            match known.get(token) {
                Some(truth) => self.judge.near(types, &found, truth, limits[usize::from(token >= DISTINCT)])?,
                None => known.push(found),
            }
        }
        Ok(())
    }

    fn experts(&mut self, &Sample { layer, ref types }: &Sample, tokens: usize) -> Result<()> {
        let shape = self.model.shape;
        let input = repeated(&seeded::input(self.model, layer, DISTINCT), 0, tokens);
        self.backend.write_hidden(&input)?;
        self.feed_forward(layer)?;
        let (choices, routes) = (self.backend.read_routing()?.experts, self.truth.routes(layer)?);
        for (token, (found, choice)) in self.added(&input)?.iter().zip(choices.chunks(shape.top_k)).enumerate() {
            let (route, chosen) = (&routes[token % DISTINCT], BTreeSet::from_iter(choice.iter().map(|&e| e as usize)));
            // Of experts whose scores are equal within rounding, any will do.
            let leeway = SCORE_ROUNDING * rms(sound(&route.scores)?).max(1.0);
            let is_valid = chosen.len() == shape.top_k && chosen.last() < Some(&shape.experts);
            if !is_valid || shortfall(&route.scores, &chosen) > leeway {
                return Err(self.judge.differs(types, "the router chose the wrong ones"));
            }
            let route = Route { experts: chosen.into_iter().collect(), ..route.clone() };
            let truth = sound(self.truth.experts(layer, token % DISTINCT, &route)?)?;
            self.judge.near(types, found, truth, self.judge.limit)?;
        }
        Ok(())
    }

    /// Ends the step. The head is the largest matrix, so its inputs differ only in sign.
    fn head(&mut self, tokens: usize, outputs: usize, truth: &[Vec<f64>; 2]) -> Result<()> {
        let (x, side) = (seeded::input(self.model, 0, 1), |token: usize| usize::from(token % DISTINCT == 1));
        let signed = (0..tokens).flat_map(|token| x.iter().map(move |x| x * [1.0, -1.0][side(token)]));
        self.backend.write_hidden(&signed.collect::<Vec<_>>())?;
        self.backend.head()?;
        self.backend.finish()?;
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
    fn replays(&mut self, needs: &Needs) -> Result<()> {
        let layers: BTreeSet<_> = needs.mixers.iter().chain(&needs.experts).map(|sample| sample.layer).collect();
        let mut truth = Vec::new();
        for round in 0..=REPLAYS {
            self.start_over(1)?;
            self.begin(0..1, &[], 1)?;
            for &layer in &layers {
                for operation in [Self::mix, Self::feed_forward] {
                    if round == 0 {
                        self.backend.read_hidden()?;
                    }
                    operation(self, layer)?;
                }
            }
            self.backend.head()?;
            self.backend.finish()?;
            let found = widen(self.backend.logits(0)?);
            match round {
                0 => truth = sound(&found)?.to_vec(),
                _ => self.judge.near("a whole token", &found, &truth, self.judge.attention_limits[0])?,
            }
        }
        Ok(())
    }
}
