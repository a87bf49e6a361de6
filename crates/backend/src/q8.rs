//! The rounding of keys and values to 8 bits.

use half::f16;

use crate::KvType;

const MOST_CODE: f32 = 127.0;

/// [`KvType::BLOCK`] dimensions of a key or value, as a page of [`KvType::Q8`] holds them. GPU kernels round alike.
#[derive(Clone, Copy, Debug)]
pub struct Q8Block {
    /// The largest magnitude over 127, up to the largest F16. Not a number unless the whole block was finite, so
    /// that damage surfaces in the logits.
    pub scale: f16,
    /// The nearest multiples of the scale as it is stored, with ties to even.
    pub codes: [i8; KvType::BLOCK],
}

impl Q8Block {
    /// Rounds the first [`KvType::BLOCK`] of `numbers`.
    #[inline(always)]
    pub fn new(numbers: &[f32]) -> Self {
        let numbers = &numbers[..KvType::BLOCK];
        // By its bits, whatever is not finite is the largest.
        let largest = f32::from_bits(numbers.iter().fold(0, |most, number| number.abs().to_bits().max(most)));
        let scale = if largest.is_finite() { f16::from_f32(largest / MOST_CODE).min(f16::MAX) } else { f16::NAN };
        let step = scale.to_f32().max(f32::MIN_POSITIVE);
        let code = |index: usize| (numbers[index] / step).clamp(-MOST_CODE, MOST_CODE).round_ties_even() as i8;
        Self { scale, codes: std::array::from_fn(code) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(first: [f32; 4]) -> (f32, [i8; 4]) {
        let Q8Block { scale, codes } = Q8Block::new(&[&first[..], &[0.0; KvType::BLOCK - 4]].concat());
        assert!(codes[4..].iter().all(|&code| code == 0));
        (scale.to_f32(), codes[..4].try_into().unwrap())
    }

    #[test]
    fn codes_are_the_nearest_multiples_of_the_stored_scale() {
        assert_eq!(rounded([-254.0, 1.0, 3.0, 5.1]), (2.0, [-127, 0, 2, 3]));
        // The scale 1.0004 is stored as 1, of which 100.52 is nearer to 101 times.
        assert_eq!(rounded([127.05, 100.52, 0.0, 0.0]), (1.0, [127, 101, 0, 0]));
        assert_eq!(rounded([0.0; 4]), (0.0, [0; 4]));
    }

    #[test]
    fn numbers_out_of_range_are_clamped_and_damage_is_kept() {
        assert_eq!(rounded([1e9, -1e9, 65504.0, 0.0]), (65504.0, [127, -127, 1, 0]));
        assert!([f32::NAN, f32::NEG_INFINITY].iter().all(|&damage| rounded([1.0, damage, 2.0, 0.0]).0.is_nan()));
    }
}
