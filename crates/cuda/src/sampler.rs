//! Draws tokens without bringing whole rows of logits to the host.
//!
//! A kernel masks and adjusts a row. It then picks from all of it, or lists its best tokens, from which the host
//! draws by the usual rules. A greedy draw from a row as it stands needs no launch: the step has found its leaders.

use std::sync::Arc;

use redlite_backend::{Draw, Drawn, Error, Result, sampling};

use crate::abi::{CANDIDATES, Candidate, Outcome, Penalty, Ptr, SEARCHERS, Sample, Ticket};
use crate::batch::Message;
use crate::driver::{Gpu, Kernel, LaunchConfig, Pinned};
use crate::queue::Queue;

const SAMPLE: Kernel<Sample> = Kernel::new("sample");

/// Draws in one launch.
pub const MOST_DRAWS: usize = 64;
/// A draw with more adjustments is left to the host.
const MOST_PENALTIES: usize = 4096;
/// Asking for this many best tokens lists about 700, which leaves room for chance.
const MOST_BEST: usize = CANDIDATES / 2;

/// The most bytes that a launch's requests take.
pub fn most_bytes(vocab: usize) -> usize {
    MOST_DRAWS * (size_of::<Ticket>() + MOST_PENALTIES * size_of::<Penalty>() + vocab.div_ceil(8) + 24)
}

/// Pinned memory for what the kernels find in so many rows.
pub fn reply_bytes(rows: usize) -> usize {
    MOST_DRAWS * size_of::<Outcome>() + (MOST_DRAWS * CANDIDATES + rows * SEARCHERS) * size_of::<Candidate>()
}

/// Where the kernel finds logits, and room for as many rows of scores as there are draws.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub logits: Ptr<f32>,
    pub scores: Ptr<f32>,
    pub count: usize,
    pub vocab: usize,
    pub stride: usize,
}

#[derive(Debug)]
pub struct Sampler {
    gpu: Arc<Gpu>,
    rows: Rows,
    outcomes: Pinned,
    candidates: Pinned,
    leaders: Pinned,
}

/// Whether a draw takes the best token of its row, whatever that is.
fn is_plain(draw: &Draw) -> bool {
    matches!(draw, Draw { temperature: 0.0, adjustments: [], allowed: None, logprobs: None, .. })
}

/// How many of the best tokens decide a draw; 0 if all do.
fn deciding(draw: &Draw) -> usize {
    match draw {
        Draw { temperature: 0.0, .. } => 1,
        Draw { top_k: 0, top_p: ..1.0, .. } => MOST_BEST,
        Draw { top_k, .. } => *top_k,
    }
}

impl Sampler {
    pub fn new(gpu: &Arc<Gpu>, rows: Rows) -> Result<Self> {
        let outcomes = Pinned::new(gpu, MOST_DRAWS * size_of::<Outcome>())?;
        let candidates = Pinned::new(gpu, MOST_DRAWS * CANDIDATES * size_of::<Candidate>())?;
        let leaders = Pinned::new(gpu, rows.count * SEARCHERS * size_of::<Candidate>())?;
        Ok(Self { gpu: gpu.clone(), rows, outcomes, candidates, leaders })
    }

    /// Where each step must leave its rows' leaders.
    pub fn leaders(&self) -> Ptr<Candidate> {
        self.leaders.start()
    }

    fn draw_leader(&self, draw: &Draw) -> Result<Option<Drawn>> {
        let leaders = &self.leaders.items::<Candidate>()[draw.row * SEARCHERS..][..SEARCHERS];
        let finite = leaders.iter().all(|leader| !leader.score.is_nan()).into();
        // A part with no tokens has a leader of no score.
        let found: Vec<_> = leaders.iter().copied().filter(|leader| leader.score.is_finite()).collect();
        conclude(draw, &Outcome { finite, count: found.len() as i32, total_weight: 0.0 }, &found)
    }

    fn ticket(&self, draw: &Draw, message: &mut Message) -> Ticket {
        let adjustments = draw.adjustments.iter();
        let penalties: Vec<_> =
            adjustments.map(|a| Penalty { token: a.token, repeat: a.repeat_penalty, bias: a.bias }).collect();
        assert!(penalties.iter().all(|penalty| (penalty.token as usize) < self.rows.vocab));
        let allowed = draw.allowed.map(|words| {
            let mut words = words.to_vec();
            words.resize(self.rows.vocab.div_ceil(32), 0);
            message.add(&words)
        });
        Ticket {
            logits: self.rows.logits.at(draw.row * self.rows.stride),
            penalties: message.add(&penalties),
            allowed: allowed.unwrap_or_default(),
            penalty_count: penalties.len() as i32,
            best: deciding(draw) as i32,
            temperature: if draw.top_k == 0 { draw.temperature } else { 0.0 },
            min_p: if deciding(draw) == 0 { draw.min_p.min(1.0) } else { 0.0 },
            uniform: draw.uniform,
            padding: 0,
        }
    }

    /// Makes at most [`MOST_DRAWS`] draws. Those that need a whole row on the host give `None`.
    pub fn draw(&self, draws: &[Draw], message: &mut Message, queue: &mut Queue) -> Result<Vec<Option<Drawn>>> {
        let suits = |draw: &Draw| {
            !is_plain(draw)
                && draw.logprobs.is_none()
                && deciding(draw) <= MOST_BEST
                && draw.adjustments.len() <= MOST_PENALTIES
        };
        let tickets: Vec<_> = draws.iter().filter(|draw| suits(draw)).map(|draw| self.ticket(draw, message)).collect();
        if !tickets.is_empty() {
            let sample = Sample {
                tickets: message.add(&tickets),
                outcomes: self.outcomes.start(),
                candidates: self.candidates.start(),
                scores: self.rows.scores,
                vocab: self.rows.vocab as i32,
                stride: self.rows.stride as i32,
            };
            message.send()?;
            queue.launch_alone(SAMPLE, LaunchConfig::new([tickets.len(), 1, 1], CANDIDATES), &sample)?;
            self.gpu.wait()?;
        }
        let mut replies = self.outcomes.items().iter().zip(self.candidates.items().chunks(CANDIDATES));
        let mut conclude = |draw| replies.next().map_or(Ok(None), |(outcome, listed)| conclude(draw, outcome, listed));
        draws
            .iter()
            .map(|draw| {
                if suits(draw) {
                    conclude(draw)
                } else if is_plain(draw) {
                    self.draw_leader(draw)
                } else {
                    Ok(None)
                }
            })
            .collect()
    }
}

fn conclude(draw: &Draw, outcome: &Outcome, listed: &[Candidate]) -> Result<Option<Drawn>> {
    if outcome.finite == 0 {
        return Err(Error::NotANumber);
    }
    let Some(mut listed) = listed.get(..outcome.count as usize).map(<[_]>::to_vec) else { return Ok(None) };
    listed.sort_unstable_by_key(|candidate| candidate.token);
    let scores: Vec<_> = listed.iter().map(|candidate| candidate.score).collect();
    let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut top_p = draw.top_p;
    if draw.temperature > 0.0 && draw.top_k == 0 && top_p < 1.0 {
        // The same mass, as a share of the listed tokens' alone.
        top_p *=
            outcome.total_weight / scores.iter().map(|score| ((score - top) / draw.temperature).exp()).sum::<f32>();
    }
    // A bias can make a score infinite, and the list may lack some of the mass.
    if !top.is_finite() || (top_p >= 1.0 && draw.top_p < 1.0) {
        return Ok(None);
    }
    let drawn = sampling::draw(&scores, &Draw { top_p, adjustments: &[], allowed: None, ..*draw })?;
    Ok(Some(Drawn { token: listed[drawn.token as usize].token, logprobs: None }))
}
