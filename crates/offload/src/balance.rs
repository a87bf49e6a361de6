//! Divides misses between the link and the CPU so that both finish together, from what each has been seen to take.
//!
//! The way to the CPU and back counts for nothing, since the GPU computes its own experts meanwhile, which it cannot
//! while it waits for the link.
//!
//! Times are in seconds. Experts of one size are a pool, and steps whose tokens round up to one power of two a class.

use bytemuck::{Pod, Zeroable};

/// In a longer step the CPU is bound by its arithmetic, and the link has the time of the GPU's to hide behind.
pub const MOST_SPLIT_TOKENS: usize = 256;
const CLASSES: usize = MOST_SPLIT_TOKENS.ilog2() as usize + 1;

/// What every mixture of a split step costs the GPU, even one without a miss, and the uploads that follow.
const READINESS: f64 = 5e-6;
/// The CPU's times are means over so many calls, and gains over so many mixtures.
const CALLS_IN_MEAN: u32 = 16;
const MIXTURES_IN_MEAN: u32 = 256;
/// The CPU is not judged by fewer calls.
const LEAST_CALLS: u32 = 6;
/// A call counts as at most so many times the mean, since a thread can lose its core for a thousand calls' time.
const MOST_EXCESS: f64 = 4.0;
/// After so many steps without a split the CPU is timed anew, as it may only have been busy.
const STEPS_UNTIL_RETRY: u32 = 256;

/// The CPU computes `⌊slope × (misses + 1) − offset⌋` of a mixture's misses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct Share {
    pub slope: f32,
    pub offset: f32,
}

impl Share {
    /// Half of them, rounded up.
    pub const EVEN: Self = Self { slope: 0.5, offset: 0.0 };

    /// How many of them, when `queued` experts are on the link already.
    pub fn of(self, misses: usize, queued: usize) -> usize {
        ((self.slope * (misses + queued + 1) as f32 - self.offset) as usize).min(misses)
    }
}

/// A mean in which older samples count for less.
#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    value: f64,
    samples: u32,
}

impl Mean {
    fn get(self) -> Option<f64> {
        (self.samples > 0).then_some(self.value)
    }

    fn add(&mut self, sample: f64, span: u32) {
        self.samples = span.min(self.samples + 1);
        self.value += (sample - self.value) / f64::from(self.samples);
    }

    /// The first calls find threads asleep and memory untouched, so a much shorter time starts the mean again.
    fn add_time(&mut self, time: f64) {
        if self.samples < CALLS_IN_MEAN && time * MOST_EXCESS < self.value {
            self.samples = 0;
        }
        self.add(self.get().map_or(time, |mean| time.min(MOST_EXCESS * mean)), CALLS_IN_MEAN);
    }
}

/// What the CPU takes for the first expert of a call, and for each further one.
#[derive(Clone, Copy, Debug, Default)]
struct Times {
    first: Mean,
    further: Mean,
}

#[derive(Clone, Debug)]
struct Class {
    /// By pool.
    times: Vec<Times>,
    /// What splitting saves in a mixture, or would.
    gain: Mean,
    steps_unsplit: u32,
}

#[derive(Debug)]
pub(crate) struct Balance {
    /// Bytes a second.
    pub link: f64,
    /// Of an expert, by pool.
    bytes: Vec<usize>,
    classes: Vec<Class>,
}

fn class_of(tokens: usize) -> usize {
    tokens.next_power_of_two().ilog2() as usize
}

impl Balance {
    pub fn new(bytes: Vec<usize>, link: f64) -> Self {
        let class = Class { times: vec![Times::default(); bytes.len()], gain: Mean::default(), steps_unsplit: 0 };
        Self { link, bytes, classes: vec![class; CLASSES] }
    }

    /// Whether a step is worth splitting.
    pub fn begin(&mut self, tokens: usize) -> bool {
        let class = &mut self.classes[class_of(tokens)];
        if class.steps_unsplit >= STEPS_UNTIL_RETRY {
            class.times.fill(Times::default());
            class.gain = Mean::default();
        }
        let splits = class.gain.get().is_none_or(|gain| gain > 0.0);
        class.steps_unsplit = if splits { 0 } else { class.steps_unsplit + 1 };
        splits
    }

    /// The times of an expert on the link, and of the first and each further one on the CPU. Until the CPU has been
    /// timed it counts as equal to the link.
    fn times(&self, pool: usize, tokens: usize) -> [f64; 3] {
        let (link, Times { first, further }) =
            (self.bytes[pool] as f64 / self.link, self.classes[class_of(tokens)].times[pool]);
        match (first.get(), further.get()) {
            _ if first.samples + further.samples < LEAST_CALLS => [link, 0.0, link],
            (Some(first), further) => [link, first, further.unwrap_or(first)],
            (None, _) => [link, further.value, further.value],
        }
    }

    /// The CPU takes one more expert as long as it ends that sooner than the link would.
    pub fn share(&self, pool: usize, tokens: usize) -> Share {
        let [link, first, further] = self.times(pool, tokens);
        Share { slope: (link / (link + further)) as f32, offset: ((first - further) / (link + further)) as f32 }
    }

    pub fn note(&mut self, pool: usize, tokens: usize, misses: usize) {
        if tokens > MOST_SPLIT_TOKENS {
            return;
        }
        let ([link, first, further], computed) = (self.times(pool, tokens), self.share(pool, tokens).of(misses, 0));
        let on_cpu = if computed > 0 { first + (computed - 1) as f64 * further } else { 0.0 };
        let gain = misses as f64 * link - on_cpu.max((misses - computed) as f64 * link) - READINESS;
        self.classes[class_of(tokens)].gain.add(gain, MIXTURES_IN_MEAN);
    }

    /// Takes the time of a call that computed some experts.
    pub fn timed(&mut self, pool: usize, tokens: usize, experts: usize, time: f64) {
        let Some(class) = self.classes.get_mut(class_of(tokens)) else { return };
        let (Times { first, further }, each) = (&mut class.times[pool], time / experts as f64);
        match experts {
            0 => {}
            1 => first.add_time(time),
            _ => further.add_time(((time - first.get().unwrap_or(each)) / (experts - 1) as f64).max(each / 2.0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 2_000_000;

    /// Decodes with a cycle of misses, and gives the mean time that they cost a mixture in the last steps.
    fn settle(balance: &mut Balance, cpu: impl Fn(usize) -> f64, steps: usize) -> f64 {
        let mut costs = Vec::new();
        for _ in 0..steps {
            let splits = balance.begin(1);
            for misses in [0, 1, 2, 0, 1, 5, 0, 3] {
                let computed = if splits { balance.share(0, 1).of(misses, 0) } else { 0 };
                let on_cpu = if computed > 0 { cpu(computed) } else { 0.0 };
                balance.timed(0, 1, computed, cpu(computed));
                balance.note(0, 1, misses);
                costs.push(on_cpu.max(((misses - computed) * BYTES) as f64 / balance.link));
            }
        }
        costs[costs.len() - 80..].iter().sum::<f64>() / 80.0
    }

    fn cpu_at(rate: f64) -> impl Fn(usize) -> f64 {
        move |experts| 20e-6 + (experts * BYTES) as f64 / rate
    }

    #[test]
    fn the_split_comes_within_a_twentieth_of_the_best() {
        for (link, cpu) in [(12e9, 60e9), (25e9, 60e9), (25e9, 20e9), (52e9, 80e9), (52e9, 5e9), (3e9, 40e9)] {
            let time = |misses: usize, computed: usize| {
                let on_cpu = if computed > 0 { cpu_at(cpu)(computed) } else { 0.0 };
                on_cpu.max(((misses - computed) * BYTES) as f64 / link)
            };
            let least = |misses| (0..=misses).map(|computed| time(misses, computed)).fold(f64::MAX, f64::min);
            let best = [1, 2, 1, 5, 3].map(least).iter().sum::<f64>() / 8.0;
            let found = settle(&mut Balance::new(vec![BYTES], link), cpu_at(cpu), 100);
            assert!(found <= 1.05 * best, "link {link:e}, CPU {cpu:e}: {found:e} against {best:e}");
        }
    }

    #[test]
    fn a_slow_cpu_is_left_out_until_it_is_fast_again() {
        let mut balance = Balance::new(vec![BYTES], 25e9);
        settle(&mut balance, cpu_at(0.5e9), 100);
        assert!(!balance.begin(1));
        settle(&mut balance, cpu_at(80e9), 2 * STEPS_UNTIL_RETRY as usize);
        assert!(balance.begin(1) && balance.share(0, 1).of(1, 0) == 1);
    }

    #[test]
    fn one_stalled_call_does_not_end_the_split() {
        let mut balance = Balance::new(vec![BYTES], 12e9);
        settle(&mut balance, cpu_at(60e9), 20);
        balance.timed(0, 1, 1, 0.1);
        assert_eq!(balance.share(0, 1).of(1, 0), 1);
    }

    #[test]
    fn a_slow_first_call_does_not_end_it_either() {
        let mut balance = Balance::new(vec![BYTES], 12e9);
        balance.timed(0, 1, 1, 0.1);
        settle(&mut balance, cpu_at(60e9), 10);
        assert!(balance.begin(1) && balance.share(0, 1).of(3, 0) == 3);
    }

    #[test]
    fn steps_without_misses_are_not_split() {
        let mut balance = Balance::new(vec![BYTES], 12e9);
        balance.note(0, 1, 0);
        assert!(!balance.begin(1) && balance.begin(32));
        balance.note(0, 1, 1);
        assert!(balance.begin(1));
    }
}
