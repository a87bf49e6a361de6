//! Rows of numbers times two vectors' worth of columns.

use super::panel::{Ahead, CACHE_LINE};
use crate::simd::{Element, F, Simd, U, prefetch};

/// A vector that sums products.
pub(super) trait Sum: Copy {
    const REGISTERS: usize;
    fn zero() -> Self;
    fn add_product(self, left: f32, right: Self) -> Self;
}

impl<S: Simd> Sum for F<S> {
    const REGISTERS: usize = S::REGISTERS;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn add_product(self, left: f32, right: Self) -> Self {
        Self::splat(left).mul_add(right, self)
    }
}

/// The 32 bits of each factor are two 16-bit integers.
impl<S: Simd> Sum for U<S> {
    const REGISTERS: usize = S::REGISTERS;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0)
    }

    #[inline(always)]
    fn add_product(self, left: f32, right: Self) -> Self {
        Self(S::dot_shorts(self.0, S::splat_word(left.to_bits()), right.0))
    }
}

/// [`multiply_columns`] for floats, where `right` has a row every `stride` elements, as many as `left(r)` is long.
#[inline(always)]
pub(crate) fn multiply_floats<'a, S: Simd, E: Element>(
    rows: usize,
    left: impl Fn(usize) -> &'a [f32],
    (right, stride): (&[E], usize),
    emit: impl FnMut(usize, [F<S>; 2]),
) {
    let depth = left(0).len();
    assert!(depth * stride + 2 * S::LANES <= right.len() + stride);
    multiply_columns(
        (rows, depth, 1),
        left,
        #[inline(always)]
        |k| {
            // SAFETY: `k` is below the depth, which the assertion covers. A check here would cost a tenth of the time.
            let right = unsafe { right.get_unchecked(k * stride..k * stride + 2 * S::LANES) };
            prefetch(right.as_ptr().cast::<u8>().wrapping_add(Ahead::MARGIN));
            [F::load(right), F::load(&right[S::LANES..])]
        },
        emit,
    );
}

/// [`multiply_columns`] for [`pairs`](super::pairs), where `right` has a row of them every `stride` integers.
#[inline(always)]
pub(crate) fn multiply_pairs<'a, S: Simd, E: Element>(
    (rows, depth): (usize, usize),
    left: impl Fn(usize) -> &'a [f32],
    (right, stride): (&[E], usize),
    emit: impl FnMut(usize, [U<S>; 2]),
) {
    assert!(depth * stride + 4 * S::LANES <= right.len() + stride);
    multiply_columns(
        (rows, depth, 1),
        left,
        #[inline(always)]
        |k| {
            // SAFETY: as in `multiply_floats`.
            let right = unsafe { right.get_unchecked(k * stride..k * stride + 4 * S::LANES) };
            for line in 0..size_of_val(right).div_ceil(CACHE_LINE) {
                prefetch(right.as_ptr().cast::<u8>().wrapping_add(Ahead::MARGIN + line * CACHE_LINE));
            }
            let (low, high) = bytemuck::cast_slice(right).split_at(size_of_val(right) / 2);
            match size_of::<E>() {
                1 => [U(S::load_bytes_as_shorts(low)), U(S::load_bytes_as_shorts(high))],
                _ => [U(S::load_words(low)), U(S::load_words(high))],
            }
        },
        emit,
    );
}

/// Gives `emit`, for each of the rows, the sum of `left(r)[k × step] × right(k)` over each `k` below the depth.
#[inline(always)]
pub(super) fn multiply_columns<'a, V: Sum>(
    (rows, depth, step): (usize, usize, usize),
    left: impl Fn(usize) -> &'a [f32],
    right: impl Fn(usize) -> [V; 2],
    mut emit: impl FnMut(usize, [V; 2]),
) {
    let mut done = 0;
    while done < rows {
        done += match rows - done {
            8.. if V::REGISTERS >= 32 => some_rows::<V, 8>((done, depth, step), &left, &right, &mut emit),
            4.. => some_rows::<V, 4>((done, depth, step), &left, &right, &mut emit),
            2.. => some_rows::<V, 2>((done, depth, step), &left, &right, &mut emit),
            _ => some_rows::<V, 1>((done, depth, step), &left, &right, &mut emit),
        };
    }
}

#[inline(always)]
fn some_rows<'a, V: Sum, const R: usize>(
    (first, depth, step): (usize, usize, usize),
    left: &impl Fn(usize) -> &'a [f32],
    right: &impl Fn(usize) -> [V; 2],
    emit: &mut impl FnMut(usize, [V; 2]),
) -> usize {
    let mut rows = [&[][..]; R];
    for (r, row) in rows.iter_mut().enumerate() {
        *row = &left(first + r)[..(depth * step).saturating_sub(step - 1)];
    }
    let mut sums = [[V::zero(); 2]; R];
    for k in 0..depth {
        let right = right(k);
        for r in 0..R {
            // SAFETY: each row was cut to hold this number.
            let left = unsafe { *rows[r].get_unchecked(k * step) };
            for v in 0..2 {
                sums[r][v] = sums[r][v].add_product(left, right[v]);
            }
        }
    }
    for (r, sums) in sums.into_iter().enumerate() {
        emit(first + r, sums);
    }
    R
}
