//! Prompt lookup: proposing that text goes on as it did before. Also judges when checking a draft pays, whether it
//! comes from there or from the MTP head.
//!
//! A draft never changes an answer. Each token is drawn from its own row of logits with its own random number,
//! and the next row is used only if the token drawn is the one that was drafted.

use std::time::Duration;

/// The most drafted tokens in a step.
pub const MAX_DRAFT: usize = redlite_backend::MOST_CHECKED_TOKENS - 1;
/// Shorter matches are wrong too often to be worth finding.
const MIN_MATCH: usize = 3;
/// Longer matches are no surer.
const MAX_MATCH: usize = 64;
/// Earlier occurrences to compare, which bounds the time that repetitive text takes.
const CANDIDATES: usize = 32;
const TABLE_BITS: u32 = 15;

/// How often a drafted token is right after a match of 3, 4–7, 8–15, 16–31, 32–63 and 64 tokens, until measured.
const PRIOR_ODDS: [f32; 6] = [0.3, 0.5, 0.8, 0.9, 0.95, 0.97];
/// What one more token in a step costs, in plain steps, until measured.
const PRIOR_COST: f32 = 0.3;
/// The most tokens that the MTP head drafts. It is trained for one, and grows unsure on its own hidden states.
pub const HEAD_DRAFT: usize = 3;
/// How often each of those is right if the ones before it were, until measured.
const PRIOR_HEAD_ODDS: [f32; HEAD_DRAFT] = [0.8, 0.7, 0.6];
/// What drafting one of them costs, in plain steps, until measured.
const PRIOR_HEAD_COST: f32 = 0.1;
/// Costs are relative to a plain step, which is therefore timed again after so many with drafts.
const RETIME_AFTER: usize = 32;
/// A smaller expected gain is within the noise of the timings.
const LEAST_GAIN: f32 = 1.1;

/// How text went on after the longest earlier occurrence of its end.
#[derive(Debug, Default, PartialEq)]
pub struct Proposal {
    /// Tokens that matched.
    pub matched: usize,
    pub tokens: Vec<u32>,
}

/// An index of one sequence's trigrams, and a record of how its proposals fared.
pub struct Lookup {
    /// By hash: where the latest trigram ends, or 0.
    latest: Vec<u32>,
    /// By end: where the previous trigram with that hash ends, or 0.
    previous: Vec<u32>,
    /// How far back the last match lay. A passage that is being copied keeps its distance.
    distance: usize,
    odds: [f32; PRIOR_ODDS.len()],
}

impl Lookup {
    pub fn new() -> Self {
        Self { latest: Vec::new(), previous: vec![0; MIN_MATCH], distance: 0, odds: PRIOR_ODDS }
    }

    /// `tokens` must extend those of the last call.
    pub fn propose(&mut self, tokens: &[u32]) -> Proposal {
        let len = tokens.len();
        self.latest.resize(1 << TABLE_BITS, 0);
        for end in self.previous.len()..=len {
            let mix = |hash: u32, &token: &u32| (hash.rotate_left(5) ^ token).wrapping_mul(0x9E37_79B1);
            let slot = tokens[end - MIN_MATCH..end].iter().fold(0, mix) >> (32 - TABLE_BITS);
            self.previous.push(std::mem::replace(&mut self.latest[slot as usize], end as u32));
        }
        let chain = std::iter::successors(Some(len), |&end| Some(self.previous[end] as usize).filter(|&end| end > 0));
        let ends = [len - self.distance].into_iter().chain(chain.take(CANDIDATES)).filter(|&end| end < len);
        let matched = |end: usize| {
            tokens[..end].iter().rev().zip(tokens.iter().rev()).take(MAX_MATCH).take_while(|(a, b)| a == b).count()
        };
        let (matched, end) = ends.map(|end| (matched(end), end)).fold((0, 0), |a, b| if b.0 > a.0 { b } else { a });
        if matched < MIN_MATCH {
            return Proposal::default();
        }
        self.distance = len - end;
        Proposal { matched, tokens: tokens[end..].iter().copied().cycle().take(MAX_DRAFT).collect() }
    }

    /// Notes whether the token proposed after a match of this length was drawn. A proposal need not have been
    /// checked in a step for this, so the odds stay fresh at no cost while speculation is held back.
    pub fn record(&mut self, matched: usize, right: bool) {
        let class = match_class(matched);
        // Misses are rarer after long matches, so those need a longer memory.
        self.odds[class] += (f32::from(right) - self.odds[class]) / (8 * (class + 1)) as f32;
    }
}

fn match_class(matched: usize) -> usize {
    matched.min(MAX_MATCH).ilog2() as usize - 1
}

/// Measured times of steps that hold one sequence.
pub struct Costs {
    /// Seconds for one token.
    plain: Option<f32>,
    /// What each further token adds, in plain steps, when there are 1, 2–3, 4–7 and 8 or more of them.
    extra: [f32; 4],
    /// Whether the right tokens before a wrong one have to be run again, as recurrent state cannot be rewound.
    reruns: bool,
    /// Steps since the last plain one.
    drafting: usize,
    /// What the MTP head takes for each token that it drafts, in plain steps.
    head: f32,
    head_odds: [f32; HEAD_DRAFT],
}

/// A number of tokens to draft, and the speed that they should give, relative to plain steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub count: usize,
    pub gain: f32,
}

impl Costs {
    pub fn new(reruns: bool) -> Self {
        Self {
            plain: None,
            extra: [PRIOR_COST; 4],
            reruns,
            drafting: 0,
            head: PRIOR_HEAD_COST,
            head_odds: PRIOR_HEAD_ODDS,
        }
    }

    pub fn record(&mut self, tokens: usize, time: Duration) {
        let seconds = time.as_secs_f32();
        self.drafting = if tokens == 1 { 0 } else { self.drafting + 1 };
        match (tokens - 1, &mut self.plain) {
            (0, plain) => {
                // The first steps, which fill caches, are far slower than the rest.
                let mean = plain.map_or(seconds, |mean| mean.min(2.0 * seconds));
                *plain = Some(mean + (seconds.min(2.0 * mean) - mean) / 4.0);
                // What was measured in a bad moment would otherwise never be measured again.
                self.extra.iter_mut().for_each(|cost| *cost -= (*cost - PRIOR_COST).max(0.0) / 1024.0);
                self.head -= (self.head - PRIOR_HEAD_COST).max(0.0) / 512.0;
                for (odds, prior) in self.head_odds.iter_mut().zip(PRIOR_HEAD_ODDS) {
                    *odds += (prior - *odds).max(0.0) / 512.0;
                }
            }
            (extra, Some(plain)) => {
                let cost = &mut self.extra[draft_class(extra)];
                *cost += (((seconds / *plain - 1.0) / extra as f32).clamp(0.0, 2.0) - *cost) / 4.0;
            }
            (_, None) => {}
        }
    }

    /// Notes the time that the MTP head took to draft some tokens.
    pub fn record_head(&mut self, count: usize, time: Duration) {
        if let Some(plain) = self.plain {
            self.head += ((time.as_secs_f32() / plain / count as f32).min(2.0 * self.head) - self.head) / 4.0;
        }
    }

    /// Notes whether the head's token at this place in a draft was drawn.
    pub fn record_head_draft(&mut self, place: usize, right: bool) {
        self.head_odds[place] += (f32::from(right) - self.head_odds[place]) / 16.0;
    }

    /// How many of a proposal's tokens give the most tokens a second; 0 when none is likely to pay.
    pub fn best_lookup(&self, lookup: &Lookup, proposal: &Proposal, most: usize) -> Choice {
        let odds = (0..proposal.tokens.len()).map(|place| lookup.odds[match_class(proposal.matched + place)]);
        self.best(odds.take(most), 0.0)
    }

    /// The same for the MTP head.
    pub fn best_head(&self, most: usize) -> Choice {
        self.best(self.head_odds.into_iter().take(most), self.head)
    }

    fn best(&self, odds: impl Iterator<Item = f32>, cost_to_draft: f32) -> Choice {
        let (mut all_right, mut accepted, mut best) = (1.0, 0.0, Choice { count: 0, gain: LEAST_GAIN });
        for (count, odds) in (1..).zip(odds).filter(|_| self.plain.is_some() && self.drafting < RETIME_AFTER) {
            all_right *= odds;
            accepted += all_right;
            let rerun = if self.reruns { accepted - count as f32 * all_right } else { 0.0 };
            let cost = self.extra[draft_class(count)] * (count as f32 + rerun) + cost_to_draft * count as f32;
            let gain = (1.0 + accepted) / (1.0 + cost);
            if gain > best.gain {
                best = Choice { count, gain };
            }
        }
        best
    }
}

fn draft_class(extra: usize) -> usize {
    extra.min(MAX_DRAFT).ilog2() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_beats_the_latest() {
        let proposal = Lookup::new().propose(&[9, 1, 2, 3, 4, 5, 1, 2, 3, 6, 9, 1, 2, 3]);
        assert_eq!((proposal.matched, &proposal.tokens[..3]), (4, &[4, 5, 1][..]));
        assert_eq!(Lookup::new().propose(&[1, 2, 3, 4, 2, 3]), Proposal::default());
        assert_eq!(Lookup::new().propose(&[1]), Proposal::default());
    }

    #[test]
    fn drafts_stop_when_they_are_wrong_or_dear_and_come_back() {
        let (mut costs, mut lookup) = (Costs::new(true), Lookup::new());
        let (proposal, step) = (Proposal { matched: 20, tokens: vec![0; MAX_DRAFT] }, Duration::from_millis(10));
        costs.record(1, step);
        assert!(costs.best_lookup(&lookup, &proposal, MAX_DRAFT).count >= 3);

        (0..50).for_each(|_| lookup.record(20, false));
        assert_eq!(costs.best_lookup(&lookup, &proposal, MAX_DRAFT).count, 0);

        (0..100).for_each(|_| lookup.record(20, true));
        (0..20).for_each(|_| (2..=16).for_each(|tokens| costs.record(tokens, step * tokens as u32)));
        costs.record(1, step);
        assert_eq!(costs.best_lookup(&lookup, &proposal, MAX_DRAFT).count, 0);

        (0..1000).for_each(|_| costs.record(1, step));
        assert!(costs.best_lookup(&lookup, &proposal, MAX_DRAFT).count > 0);
    }

    /// The speed of 5,000 steps, relative to plain ones, when a further token costs a quarter of a step, drafting it a
    /// tenth, and so many drafts in ten are right.
    fn speed_with_head(right_in_ten: usize) -> f32 {
        let (mut costs, step) = (Costs::new(false), Duration::from_millis(20));
        let (mut tokens, mut time, mut proposals) = (0, Duration::ZERO, 0);
        for _ in 0..5000 {
            let count = costs.best_head(HEAD_DRAFT).count;
            let (drafting, checking) = (step * count as u32 / 10, step + step * count as u32 / 4);
            if count > 0 {
                costs.record_head(count, drafting);
            }
            costs.record(1 + count, checking);
            let is_right = |&place: &usize| {
                proposals += 1;
                let right = proposals * 7 % 10 < right_in_ten;
                costs.record_head_draft(place, right);
                right
            };
            tokens += 1 + (0..count).take_while(is_right).count();
            time += drafting + checking;
        }
        tokens as f32 * step.div_duration_f32(time)
    }

    #[test]
    fn a_good_head_is_used_and_a_bad_one_costs_little() {
        assert!(speed_with_head(9) > 1.55, "{}", speed_with_head(9));
        assert!(speed_with_head(0) > 0.98, "{}", speed_with_head(0));
    }
}
