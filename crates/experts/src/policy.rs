//! Which experts are worth keeping.

/// Ranks experts by how often they were used, counting older uses for less.
///
/// Time is measured in tokens, also inside a prompt. So after a prompt the cache holds what it would have held
/// had the prompt been decoded, though each expert was read only once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policy {
    /// Tokens after which a use counts half. Near 0 this is plain LRU.
    pub half_life: f64,
}

impl Default for Policy {
    /// Chosen on Granite's routing over real text: see docs/memory.md.
    fn default() -> Self {
        Self { half_life: 32.0 }
    }
}

/// `log2` of the sum over an expert's uses of `2^(time / half_life)`. All heats decay alike, so their order
/// never changes between uses and nothing needs updating as time passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Heat(u64);

impl Policy {
    /// The heat after one more use, at token `time`.
    pub(crate) fn heat(self, before: Heat, time: u64) -> Heat {
        let (before, now) = (f64::from_bits(before.0), (time + 1) as f64 / self.half_life);
        let (low, high) = (before.min(now), before.max(now));
        let sum = if low == 0.0 { high } else { high + (1.0 + (low - high).exp2()).log2() };
        // The bits of positive floats sort as the floats do.
        Heat(sum.to_bits())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_uses_equal_one_that_is_a_half_life_newer() {
        let policy = Policy { half_life: 8.0 };
        let twice = policy.heat(policy.heat(Heat::default(), 100), 100);
        assert!(twice > policy.heat(Heat::default(), 107));
        assert!(twice < policy.heat(Heat::default(), 109));
    }
}
