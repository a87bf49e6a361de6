//! Drawing a token from a row of logits: the request, and the host's implementation.

use crate::{Error, Result};

/// A request for one token.
///
/// In order: `adjustments` change logits, `allowed` masks them, `top_k` keeps the best, `temperature` scales
/// them, `top_p` and `min_p` trim the tail, and `uniform` picks from what is left.
#[derive(Clone, Copy, Debug)]
pub struct Draw<'a> {
    /// The output row.
    pub row: usize,
    /// 0 takes the best token, and the lowest id of equals.
    pub temperature: f32,
    /// 0 is no limit.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities reach this sum. 1 is no limit.
    pub top_p: f32,
    /// Keeps tokens at least this many times as likely as the best. 0 is no limit.
    pub min_p: f32,
    /// Penalties and biases, at most one for each token.
    pub adjustments: &'a [Adjustment],
    /// Bit `id % 32` of word `id / 32` is set for each token that may be drawn.
    pub allowed: Option<&'a [u32]>,
    /// A random number in `[0, 1)`.
    pub uniform: f32,
    /// Asks for the drawn token's log-probability, and for those of this many best tokens.
    pub logprobs: Option<usize>,
}

impl Draw<'_> {
    /// The best token of the first row.
    pub const GREEDY: Self = Self {
        row: 0,
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        adjustments: &[],
        allowed: None,
        uniform: 0.0,
        logprobs: None,
    };
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    /// The token.
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one.
    pub repeat_penalty: f32,
    /// Added after that.
    pub bias: f32,
}

/// A drawn token.
#[derive(Clone, Debug, PartialEq)]
pub struct Drawn {
    /// Its id.
    pub token: u32,
    /// Present when the request asked.
    pub logprobs: Option<Logprobs>,
}

/// Natural logarithms of the model's own probabilities, before any adjustment or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// Of the drawn token.
    pub drawn: f32,
    /// The likeliest tokens, the best first.
    pub best: Vec<(u32, f32)>,
}

/// Draws from one row of logits on the host.
pub fn draw(logits: &[f32], request: &Draw) -> Result<Drawn> {
    if logits.iter().fold(false, |bad, logit| bad | !logit.is_finite()) {
        return Err(Error::NotANumber);
    }
    let mut scores = logits.to_vec();
    for &Adjustment { token, repeat_penalty, bias } in request.adjustments {
        let score = &mut scores[token as usize];
        *score = if *score > 0.0 { *score / repeat_penalty } else { *score * repeat_penalty } + bias;
    }
    if let Some(allowed) = request.allowed {
        let banned = |id: usize| allowed.get(id / 32).is_none_or(|word| word >> (id % 32) & 1 == 0);
        scores.iter_mut().enumerate().filter(|&(id, _)| banned(id)).for_each(|(_, score)| *score = f32::NEG_INFINITY);
    }
    let (leader, top) = *best(&scores, 1).first().ok_or(Error::NoTokenAllowed)?;
    let token =
        if request.temperature == 0.0 { leader } else { pick(&candidates(&scores, top, request), request.uniform) };
    let logprobs = request.logprobs.map(|count| {
        let total = log_sum_exp(logits);
        let best = best(logits, count).into_iter().map(|(id, logit)| (id, logit - total)).collect();
        Logprobs { drawn: logits[token as usize] - total, best }
    });
    Ok(Drawn { token, logprobs })
}

/// The logarithm of the softmax's denominator.
pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    top + logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln() as f32
}

/// The `count` highest scores above minus infinity, with their indexes: the best first, the lower index of equals.
pub fn best(scores: &[f32], count: usize) -> Vec<(u32, f32)> {
    let count = count.min(scores.len());
    let mut kept = Vec::with_capacity(2 * count);
    let mut floor = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (id, &score) in scores.iter().enumerate() {
        if score > floor {
            kept.push((id as u32, score));
            if kept.len() == 2 * count {
                floor = kept.select_nth_unstable_by(count - 1, best_first).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(best_first);
    kept.truncate(count);
    kept
}

fn best_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn total_weight(tokens: &[(u32, f32)]) -> f64 {
    tokens.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The tokens that survive the filters, each with its probability relative to that of the best, `top`.
fn candidates(scores: &[f32], top: f32, request: &Draw) -> Vec<(u32, f32)> {
    let mut tokens = match request.top_k {
        0 => (0..).zip(scores.iter().copied()).collect(),
        count => best(scores, count),
    };
    let weight = |score: f32| if score == top { 1.0 } else { ((score - top) / request.temperature).exp() };
    tokens.iter_mut().for_each(|(_, score)| *score = weight(*score));
    if request.top_p < 1.0 {
        let total = total_weight(&tokens);
        // Tokens this unlikely cannot add up to the mass that is cut, so they need no sorting.
        let negligible = ((1.0 - f64::from(request.top_p)) * total / tokens.len() as f64).min(1.0) as f32;
        tokens.retain(|&(_, weight)| weight >= negligible);
        tokens.sort_unstable_by(best_first);
        let mut lacking = f64::from(request.top_p) * total;
        let last = tokens.iter().position(|&(_, weight)| {
            lacking -= f64::from(weight);
            lacking <= 0.0
        });
        tokens.truncate(last.map_or(usize::MAX, |last| last + 1));
    }
    tokens.retain(|&(_, weight)| weight > 0.0 && weight >= request.min_p.min(1.0));
    tokens
}

fn pick(tokens: &[(u32, f32)], uniform: f32) -> u32 {
    let mut rest = f64::from(uniform) * total_weight(tokens);
    let found = tokens.iter().find(|&&(_, weight)| {
        rest -= f64::from(weight);
        rest < 0.0
    });
    found.unwrap_or(&tokens[tokens.len() - 1]).0
}
