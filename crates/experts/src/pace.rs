//! How fast a cache may grow into memory that the process has never touched.
//!
//! On most machines new pages cost little and this limits nothing. In a virtual machine whose host takes free pages
//! back they can cost several times more than reading their contents from the disk, and a large cache would then start
//! slower than a small one. So the cache lets new pages hold it up for as long as it has waited for reads, and a share of
//! the rest. It takes them first during those waits, when the threads are idle.

use std::time::{Duration, Instant};

/// Seconds that may be spent at the start, and the most that can be saved up. It buys gigabytes of cheap pages.
const MOST_CREDIT: f64 = 0.3;
/// The part of that which is kept for growth during waits.
const KEPT: f64 = 0.05;

/// What the cache is being filled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filler {
    /// A prompt that is bound by the disk, so that growth hides partly behind its reads. What it drops for want of
    /// room, its answer must wait for.
    Prompt,
    /// A prompt that is bound by arithmetic, which growth would only hold up.
    LongPrompt,
    /// A few tokens, whose waits show what the cache lacks.
    Answer,
}

impl Filler {
    /// The share of the time that may be spent beside the waits.
    fn share(self) -> f64 {
        match self {
            Self::Prompt => 0.25,
            Self::LongPrompt => 0.01,
            Self::Answer => 0.02,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Pace {
    /// In seconds.
    credit: f64,
    asked: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { credit: MOST_CREDIT, asked: now }
    }

    pub fn may_grow(&mut self, now: Instant, filler: Filler) -> bool {
        let passed = now - std::mem::replace(&mut self.asked, now);
        self.credit = (self.credit + filler.share() * passed.as_secs_f64()).min(MOST_CREDIT);
        self.credit > KEPT
    }

    pub fn may_grow_while_waiting(&self) -> bool {
        self.credit > 0.0
    }

    pub fn grew_for(&mut self, time: Duration) {
        self.credit -= time.as_secs_f64();
    }

    pub fn waited_for(&mut self, time: Duration) {
        self.credit += time.as_secs_f64();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costly_growth_pauses_until_waits_or_time_have_paid_for_it() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let mut pace = Pace::new(start);
        pace.grew_for(millis(200));
        assert!(pace.may_grow(start, Filler::Answer));
        pace.grew_for(millis(200));
        assert!(!pace.may_grow(start + millis(1000), Filler::Answer) && !pace.may_grow_while_waiting());
        pace.waited_for(millis(100));
        assert!(!pace.may_grow(start + millis(1000), Filler::Answer) && pace.may_grow_while_waiting());
        pace.waited_for(millis(40));
        assert!(pace.may_grow(start + millis(1000), Filler::Answer));

        pace.grew_for(millis(200));
        assert!(!pace.may_grow(start + millis(2000), Filler::Answer));
        assert!(!pace.may_grow(start + millis(3000), Filler::LongPrompt));
        assert!(pace.may_grow(start + millis(4000), Filler::Prompt));

        assert!(pace.may_grow(start + millis(1_000_000), Filler::Answer));
        pace.grew_for(millis(300));
        assert!(!pace.may_grow(start + millis(1_000_000), Filler::Prompt));
    }
}
