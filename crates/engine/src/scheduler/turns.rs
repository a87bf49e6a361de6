//! Whose tokens go into the next step, and how long a step may keep others waiting.
//!
//! There are two lanes. Answers and short prompts share steps. A long prompt has steps of its own, as large as can be
//! since each sweeps the experts, and sets them aside between layers. While both lanes have work, each gets half the time.

use std::time::Duration;

use super::sequence::Sequence;

/// Each step sweeps the experts that its tokens use, so smaller pieces would slow a prompt more than they help others.
const LEAST_PIECE: usize = 128;
/// The pause in running answers that someone's prompt should cause, where that buys more than the least.
pub const PAUSE: Duration = Duration::from_millis(100);
/// A shorter prompt is better finished at once, so that its answer can share the others' steps.
const LONG_PROMPT: usize = 1024;
/// The most time that one lane can owe the other, in seconds. A request that finds only long prompts starts with it.
const MOST_OWED: f64 = 1.0;
/// How long a step of short prompts may keep the long ones waiting.
const LONGEST_RUN: Duration = Duration::from_secs(3);
/// A long prompt runs at least this many times as long as it took to set its step aside and take it up again.
const SWITCH_SHARE: u32 = 6;

/// The next step.
pub struct Turn {
    /// Indexes of running sequences, each with a count of tokens.
    pub shares: Vec<(usize, usize)>,
    pub is_long: bool,
    /// Whether it may be set aside between layers.
    pub can_yield: bool,
}

/// The limits of the next step.
#[derive(Clone, Copy)]
pub struct Limits {
    pub tokens: usize,
    /// The same for a step that goes on, which cannot be cut to suit a shortage of memory.
    pub resumed: usize,
    /// Tokens whose residual stream there is memory to set aside.
    pub aside: usize,
}

pub struct Turns {
    layers: usize,
    /// Tokens of prompts that a step may hold while answers are streaming.
    piece: usize,
    /// Seconds that the long lane owes the other. It may be negative.
    owed: f64,
    /// Seconds that steps owe the vision tower, while a picture waits. It may be negative.
    pub owed_to_tower: f64,
    /// What it last took to set a step aside, and to take one up.
    pub switch: [Duration; 2],
}

type Numbered<'a> = (usize, &'a Sequence);

fn lane(running: &[Sequence], is_long: bool) -> impl Iterator<Item = Numbered<'_>> {
    let is_in = move |sequence: &Sequence| is_long == (sequence.is_long && !sequence.is_decoding());
    // Forced answers are a benchmark's, which times them apart from prompts.
    let has_prompts = running.iter().any(|sequence| !sequence.is_decoding());
    let is_held = move |sequence: &Sequence| {
        sequence.task.is_paused()
            || sequence.awaited_picture().is_some()
            || (has_prompts && sequence.is_decoding() && sequence.task.is_forced())
    };
    running.iter().enumerate().filter(move |(_, sequence)| is_in(sequence) && !is_held(sequence))
}

fn has_work(running: &[Sequence], is_long: bool) -> bool {
    lane(running, is_long).next().is_some()
}

impl Turns {
    pub fn new(layers: usize) -> Self {
        Self { layers, piece: LEAST_PIECE, owed: MOST_OWED, owed_to_tower: 0.0, switch: Default::default() }
    }

    /// Whether a prompt with so many tokens to read belongs in the long lane.
    pub fn is_long(&self, pending: usize) -> bool {
        pending > LONG_PROMPT.max(self.piece)
    }

    /// Whether any sequence can run.
    pub fn has_work(&self, running: &[Sequence]) -> bool {
        has_work(running, false) || has_work(running, true)
    }

    /// `None` if no sequence can run.
    pub fn next(&mut self, running: &mut [Sequence], room: Limits) -> Option<Turn> {
        if !has_work(running, false) || !has_work(running, true) {
            self.owed = MOST_OWED;
        }
        let is_long = !has_work(running, false) || self.owed <= 0.0;
        let (answers, mut prompts): (Vec<_>, Vec<_>) = lane(running, is_long).partition(|(_, s)| s.is_decoding());
        self.order(&mut prompts);
        let turn = match prompts.first().and_then(|(_, first)| first.unfinished.as_ref()) {
            Some(step) if answers.is_empty() => {
                Turn { shares: resumed(&prompts, step.layers, room.resumed), is_long, can_yield: true }
            }
            _ => self.fresh(answers, prompts, room, is_long),
        };
        // A step that has been overtaken takes turns from now on, so that it cannot be held up for ever.
        for (index, sequence) in running.iter_mut().enumerate().filter(|_| !is_long) {
            sequence.is_long |= sequence.unfinished.is_some() && turn.shares.iter().all(|share| share.0 != index);
        }
        Some(turn).filter(|turn| !turn.shares.is_empty())
    }

    /// The least work first, but each token that a prompt has waited for counts as one less of its own. Prompts of a few
    /// tokens, up to half a piece of them, cost the others little and go ahead.
    fn order(&self, prompts: &mut [Numbered]) {
        prompts.sort_by_key(|(_, sequence)| {
            let done = sequence.unfinished.as_ref().map_or(0, |step| step.tokens * step.layers / self.layers);
            (sequence.pending() - done) as i64 - sequence.waited as i64
        });
        let (mut room, mut ahead) = (self.piece / 2, 0);
        for index in 0..prompts.len() {
            if let Some(left) = room.checked_sub(prompts[index].1.pending()) {
                prompts[ahead..=index].rotate_right(1);
                (room, ahead) = (left, ahead + 1);
            }
        }
    }

    fn fresh(&self, answers: Vec<Numbered>, mut prompts: Vec<Numbered>, room: Limits, is_long: bool) -> Turn {
        prompts.retain(|(_, sequence)| sequence.unfinished.is_none());
        let can_yield = answers.is_empty() && room.aside >= self.piece.min(room.tokens);
        let for_prompts = match prompts.first() {
            // With nobody to keep waiting, prompts of like length go together, in as few steps as can be.
            Some((_, first)) if can_yield => self.piece.max(2 * prompts.len() * first.pending()).min(room.aside),
            _ => self.piece,
        };
        let for_answers: usize = answers.iter().map(|(_, sequence)| sequence.pending()).sum();
        let mut left = room.tokens.min(for_answers + for_prompts);
        let share = |(index, sequence): Numbered| {
            let count = sequence.pending().min(left);
            left -= count;
            (count > 0).then_some((index, count))
        };
        Turn { shares: answers.into_iter().chain(prompts).map_while(share).collect(), is_long, can_yield }
    }

    /// Whether a step that has run for this long should make way for the other lane, or for the tower.
    pub fn is_over(&self, turn: &Turn, running: &[Sequence], time: Duration) -> bool {
        let least = PAUSE.max((self.switch[0] + self.switch[1]) * SWITCH_SHARE);
        let has_had_its_share = match turn.is_long {
            true => time >= least && time.as_secs_f64() + self.owed > 0.0,
            false => time >= least.max(LONGEST_RUN),
        };
        let owes_tower = time >= least && time.as_secs_f64() + self.owed_to_tower > 0.0;
        (has_had_its_share && has_work(running, !turn.is_long))
            || (owes_tower && running.iter().any(|sequence| sequence.awaited_picture().is_some()))
    }

    /// Learns from a turn that went through so many layers. Call it before the sequences move on.
    pub fn record(&mut self, turn: &Turn, running: &mut [Sequence], layers: usize, time: Duration) {
        let prompts = turn.shares.iter().filter(|&&(index, _)| !running[index].is_decoding());
        let tokens: usize = prompts.map(|(_, count)| count).sum();
        let read = tokens * layers / self.layers;
        for (index, sequence) in running.iter_mut().enumerate() {
            if sequence.is_long == turn.is_long && turn.shares.iter().all(|share| share.0 != index) {
                sequence.waited += read;
            }
        }
        let owed = self.owed + if turn.is_long { time.as_secs_f64() } else { -time.as_secs_f64() };
        self.owed = owed.clamp(-MOST_OWED, MOST_OWED);
        self.owed_to_tower = MOST_OWED.min(self.owed_to_tower + time.as_secs_f64());
        if tokens >= LEAST_PIECE / 2 {
            self.piece = LEAST_PIECE.max((read as f64 * PAUSE.div_duration_f64(time)).min(1e6) as usize);
        }
    }
}

/// The shares that were set aside after so many layers, and so can go on together.
fn resumed(prompts: &[Numbered], layers: usize, mut room: usize) -> Vec<(usize, usize)> {
    let share = |&(index, sequence): &Numbered| {
        let step = sequence.unfinished.as_ref().filter(|step| step.layers == layers)?;
        room = room.checked_sub(step.tokens)?;
        Some((index, step.tokens))
    };
    prompts.iter().filter_map(share).collect()
}
