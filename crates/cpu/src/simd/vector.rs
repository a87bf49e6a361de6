//! Operators and derived functions on vectors, for every instruction set.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::Pod;
use half::f16;

use super::{MAX_LANES, Simd};

/// Lanes of 32 bits, seen as integers or as four bytes each.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct U<S: Simd>(pub S::Words);

/// Lanes of single-precision floats.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct F<S: Simd>(pub S::Floats);

/// Implements operators between two vectors, and between a vector and a scalar.
macro_rules! operators {
    ($vector:ident, $scalar:ty: $($trait:ident $method:ident $function:ident),*) => {$(
        impl<S: Simd> $trait for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(S::$function(self.0, other.0))
            }
        }

        impl<S: Simd> $trait<$scalar> for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: $scalar) -> Self {
                self.$method(Self::splat(other))
            }
        }
    )*};
}
operators!(U, u32: BitAnd bitand and, BitOr bitor or, BitXor bitxor xor, Add add add_words);
operators!(F, f32: Add add add, Sub sub sub, Mul mul mul, Div div div);

impl<S: Simd> Shl<usize> for U<S> {
    type Output = Self;
    #[inline(always)]
    fn shl(self, bits: usize) -> Self {
        Self(S::shift_left(self.0, bits))
    }
}

impl<S: Simd> Shr<usize> for U<S> {
    type Output = Self;
    #[inline(always)]
    fn shr(self, bits: usize) -> Self {
        Self(S::shift_right(self.0, bits))
    }
}

impl<S: Simd> U<S> {
    #[inline(always)]
    pub fn splat(word: u32) -> Self {
        Self(S::splat_word(word))
    }

    /// The `bits` bits of each lane that start at bit `first`.
    #[inline(always)]
    pub fn field(self, first: usize, bits: usize) -> Self {
        (self >> first) & ((1 << bits) - 1)
    }

    /// The `bits` bits of each byte that start at bit `first`.
    #[inline(always)]
    pub fn byte_fields(self, first: usize, bits: usize) -> Self {
        (self >> first) & (((1 << bits) - 1) * 0x0101_0101)
    }

    /// Gives each of a lane's first four fields of `bits` bits a byte of its own.
    #[inline(always)]
    pub fn spread(self, bits: usize) -> Self {
        Self(S::spread(self.0, bits))
    }

    /// Byte `i` of each lane becomes that lane's byte `from[i]`.
    #[inline(always)]
    pub fn pick(self, from: [u8; 4]) -> Self {
        let lanes = Self(S::repeat([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]));
        Self(S::shuffle(self.0, (lanes + u32::from_le_bytes(from)).0))
    }

    /// The bits of `self` where `mask` is set, and of `other` elsewhere.
    #[inline(always)]
    pub fn blend(self, other: Self, mask: u32) -> Self {
        (self & mask) | (other & !mask)
    }

    /// Replaces each byte, which is below 16, by that entry of the table.
    #[inline(always)]
    pub fn translate(self, table: [u8; 16]) -> Self {
        Self(S::shuffle(S::repeat(table), self.0))
    }

    /// Adds `amount` to each byte for which `flags` has the one bit that `bits` has in that byte.
    #[inline(always)]
    pub fn add_where(self, flags: Self, bits: u32, amount: u8) -> Self {
        Self(S::add_where(self.0, flags.0, S::splat_word(bits), amount))
    }

    /// Multiplies each 16 bits. See [`Simd::FOLDS`].
    #[inline(always)]
    pub fn multiply_shorts(self, other: Self) -> Self {
        Self(S::multiply_shorts(self.0, other.0))
    }

    /// Converts signed integers.
    #[inline(always)]
    pub fn to_float(self) -> F<S> {
        F(S::int_to_float(self.0))
    }

    /// The half-precision float in the low (0) or high (1) half of each lane.
    #[inline(always)]
    pub fn half(self, which: usize) -> F<S> {
        F(S::half_to_float(self.field(16 * which, 16).0))
    }

    /// The same bits, as floats.
    #[inline(always)]
    pub fn cast(self) -> F<S> {
        F(S::from_bits(self.0))
    }
}

impl<S: Simd> F<S> {
    #[inline(always)]
    pub fn splat(x: f32) -> Self {
        Self(S::splat(x))
    }

    /// Reads the first lanes' worth of a slice.
    #[inline(always)]
    pub fn load(from: &[impl Element]) -> Self {
        Element::load(from)
    }

    /// Writes the first lanes' worth of a slice.
    #[inline(always)]
    pub fn store(self, into: &mut [impl Element]) {
        Element::store(self, into);
    }

    /// `self × factor + addend`.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(S::mul_add(self.0, factor.0, addend.0))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(S::max(self.0, other.0))
    }

    /// Keeps what is not a number, so that damaged weights surface in the logits.
    #[inline(always)]
    pub fn clamp(self, low: f32, high: f32) -> Self {
        Self(S::min(S::splat(high), S::max(S::splat(low), self.0)))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        (U::<S>(S::to_bits(self.0)) & 0x7fff_ffff).cast()
    }

    #[inline(always)]
    pub fn round(self) -> U<S> {
        U(S::float_to_int(self.0))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        S::sum_lanes(self.0)
    }

    #[inline(always)]
    pub fn max_lane(self) -> f32 {
        S::max_lane(self.0)
    }

    /// Within 2 units in the last place from -87 to 88; 0 well below that, and about 1.6e38 above.
    #[inline(always)]
    pub fn exp(self) -> Self {
        // ln 2 in two parts, the first so short that its multiples are exact.
        const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
        let x = self.clamp(-88.0, 88.0);
        let power = (x * std::f32::consts::LOG2_E).round();
        let rest = power.to_float().mul_add(Self::splat(-LN_2.0), x);
        let rest = power.to_float().mul_add(Self::splat(-LN_2.1), rest);
        let mut series = Self::splat(1.0 / 5040.0);
        for factorial in [720.0f32, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(factorial.recip()));
        }
        series * ((power + 127) << 23).cast()
    }

    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        Self::splat(1.0) / ((self * -1.0).exp() + 1.0)
    }

    #[inline(always)]
    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }
}

/// A number type in which vectors of floats can be kept.
pub(crate) trait Element: Pod + Send + Sync {
    /// Whether it counts multiples of a scale.
    const IS_INTEGER: bool = false;

    fn load<S: Simd>(from: &[Self]) -> F<S>;
    fn store<S: Simd>(vector: F<S>, into: &mut [Self]);
    fn to_f32(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(from: &[Self]) -> F<S> {
        F(S::load(from))
    }

    #[inline(always)]
    fn store<S: Simd>(vector: F<S>, into: &mut [Self]) {
        S::store(vector.0, into);
    }

    fn to_f32(self) -> f32 {
        self
    }
}

/// Values too large for it are stored as its largest, since an infinity would poison every later token.
impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(from: &[Self]) -> F<S> {
        F(S::load_half(bytemuck::cast_slice(from)))
    }

    #[inline(always)]
    fn store<S: Simd>(vector: F<S>, into: &mut [Self]) {
        S::store_half(vector.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()).0, into);
    }

    fn to_f32(self) -> f32 {
        self.into()
    }
}

macro_rules! integer_elements {
    ($($type:ty),*) => {$(
        impl Element for $type {
            const IS_INTEGER: bool = true;

            #[inline(always)]
            fn load<S: Simd>(from: &[Self]) -> F<S> {
                let mut floats = [0.0; MAX_LANES];
                for (float, &code) in floats.iter_mut().zip(&from[..S::LANES]) {
                    *float = f32::from(code);
                }
                F::load(&floats)
            }

            fn store<S: Simd>(_: F<S>, _: &mut [Self]) {
                unreachable!("integers are stored a run at a time, with their scale");
            }

            fn to_f32(self) -> f32 {
                self.into()
            }
        }
    )*};
}
integer_elements!(i8, i16);
