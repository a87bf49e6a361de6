//! Rotary position encoding.

use std::f64::consts::TAU;

/// Pair `i` of a head's dimensions turns by `place[axis(i)] × frequencies()[i]`, and is multiplied by `magnitude()`.
/// A token's place is its time, row and column, which differ only in a picture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's first dimensions turn. Even.
    pub dims: usize,
    /// Without scaling, pair `i` has the frequency `base^(−2i / dims)`.
    pub base: f32,
    /// Which dimensions form a pair.
    pub pairs: RopePairs,
    /// How it is stretched to a longer context.
    pub yarn: Option<Yarn>,
    /// How many pairs turn by the row, and how many by the column. None do in a model that takes no pictures.
    pub sections: [usize; 2],
}

/// Which dimensions of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// `i` and `i + dims / 2`, as in GPT-NeoX.
    Halves,
    /// `2i` and `2i + 1`.
    Adjacent,
}

/// YaRN (Peng, Quesnelle, Fan and Shippole): slow pairs are slowed further, fast ones are not, and a ramp lies between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// Divides the frequencies of slow pairs.
    pub factor: f32,
    /// The context before it was stretched.
    pub original_context: usize,
    /// A pair that turns more often than this in that context is fast.
    pub beta_fast: f32,
    /// One that turns less often than this is slow.
    pub beta_slow: f32,
    /// Whether the ramp's ends are rounded outward to whole pairs.
    pub truncate: bool,
    /// Multiplies the sines and cosines.
    pub magnitude: f32,
}

impl Rope {
    /// Of each pair, in radians a position.
    pub fn frequencies(&self) -> Vec<f64> {
        let (base, dims) = (f64::from(self.base), self.dims as f64);
        let plain = (0..self.dims / 2).map(|pair| base.powf(-2.0 * pair as f64 / dims));
        let Some(yarn) = self.yarn else { return plain.collect() };
        let pair_with = |turns: f32| dims * (yarn.original_context as f64 / (TAU * f64::from(turns))).log(base) / 2.0;
        let (first, last) = (pair_with(yarn.beta_fast), pair_with(yarn.beta_slow));
        let (first, last) = if yarn.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(dims - 1.0));
        let slowed = |(pair, frequency): (usize, f64)| {
            let ramp = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
            frequency * (1.0 - ramp + ramp / f64::from(yarn.factor))
        };
        plain.enumerate().map(slowed).collect()
    }

    /// 0 for a pair that turns by the time, 1 by the row and 2 by the column. They take turns while their sections last.
    pub fn axis(&self, pair: usize) -> usize {
        let axis = pair % 3;
        if axis > 0 && pair / 3 < self.sections[axis - 1] { axis } else { 0 }
    }

    /// The cosine and the sine of each pair at a place, times the magnitude.
    pub fn turns(self, frequencies: &[f64], place: [usize; 3]) -> impl Iterator<Item = [f32; 2]> {
        frequencies.iter().enumerate().map(move |(pair, frequency)| {
            let (sine, cosine) = (place[self.axis(pair)] as f64 * frequency).sin_cos();
            [cosine, sine].map(|part| (part * f64::from(self.magnitude())) as f32)
        })
    }

    /// Multiplies the dimensions that turn, in queries and in keys.
    pub fn magnitude(&self) -> f32 {
        self.yarn.map_or(1.0, |yarn| yarn.magnitude)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ramp_lies_where_gpt_oss_publishes_it() {
        let plain = Rope { dims: 64, base: 150_000.0, pairs: RopePairs::Halves, yarn: None, sections: [0; 2] };
        for (truncate, first, last) in [(false, 8.0928, 17.3980), (true, 8.0, 18.0)] {
            let yarn = Yarn {
                factor: 32.0,
                original_context: 4096,
                beta_fast: 32.0,
                beta_slow: 1.0,
                truncate,
                magnitude: 1.0,
            };
            let [plain, scaled] = [plain, Rope { yarn: Some(yarn), ..plain }].map(|rope| rope.frequencies());
            assert_eq!((scaled[8], scaled[18]), (plain[8], plain[18] / 32.0));
            let ramp = (1.0 - scaled[12] / plain[12]) * 32.0 / 31.0;
            assert!((ramp - (12.0 - first) / (last - first)).abs() < 1e-4, "{ramp}");
        }
    }
}
