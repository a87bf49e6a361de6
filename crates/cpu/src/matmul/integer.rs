//! The arithmetic of quantized weights with quantized inputs, and their product for a few tokens.

use super::groups::Group;
use super::input::Quantized;
use super::task::Task;
use super::weights::Form;
use crate::formats::{Class, Format, LONG_BLOCK, STRIP, Scaling, Strip};
use crate::simd::{F, Simd, U};

/// Adds the products of `P` strips with `T` groups to `totals`, which is `[token][panel]`. Unless the scaling is short,
/// those are a block's own, and go on to [`end_block`].
///
/// A product's bits do not depend on how many tokens go with it: it is summed here, or [folded](crate::formats::Folded) where
/// both sums are exact.
#[inline(always)]
pub(super) fn add_products<S: Simd, C: Class, const P: usize, const T: usize>(
    strips: [&Strip<S>; P],
    groups: [&Group; T],
    totals: &mut [[F<S>; P]; T],
) {
    let (short, biased) = (C::SCALING.on::<S>() == Scaling::Short, !C::OFFSETS && !S::signed_codes(C::MAX));
    // With one token, two short chains of dot products hide more of their latency than one long one.
    let two_chains = T == 1 && !C::HALVES && short;
    let (mut dots, mut sums) = ([[S::splat_word(0); P]; T], [[F::<S>::splat(0.0); P]; T]);
    each_half(
        #[inline(always)]
        |half| {
            let (run, first_chain) = (if C::HALVES { half } else { 0 }, dots);
            for t in 0..T {
                if run == half || two_chains {
                    dots[t] = [S::splat_word(if biased && run == half { groups[t].sums[run] } else { 0 }); P];
                }
            }
            add_dots::<S, C, P, T>(strips, groups, half, &mut dots);
            if half == 0 && !C::HALVES {
                return;
            }
            for t in 0..T {
                for p in 0..P {
                    let dot = if two_chains { U::<S>(dots[t][p]) + U(first_chain[t][p]) } else { U(dots[t][p]) };
                    let (sum, scale) = (if short { &mut sums[t][p] } else { &mut totals[t][p] }, strips[p].scales[run]);
                    *sum = if short && run == 0 { dot.to_float() * scale } else { dot.to_float().mul_add(scale, *sum) };
                    if C::OFFSETS {
                        *sum = F::splat(f32::from_bits(groups[t].sums[run])).mul_add(strips[p].offsets[run], *sum);
                    }
                    if short && half == 1 {
                        totals[t][p] = sums[t][p].mul_add(F::splat(groups[t].scale), totals[t][p]);
                    }
                }
            }
        },
    );
}

/// A loop that is always unrolled.
#[inline(always)]
pub(super) fn each_half(mut each: impl FnMut(usize)) {
    each(0);
    each(1);
}

/// Adds the dot products of one half of each strip with that half of each group.
#[inline(always)]
pub(super) fn add_dots<S: Simd, C: Class, const P: usize, const T: usize>(
    strips: [&Strip<S>; P],
    groups: [&Group; T],
    half: usize,
    dots: &mut [[S::Words; P]; T],
) {
    let (mut codes, mut inputs) = ([&strips[0].codes[half]; P], [&groups[0].codes[half]; T]);
    for p in 0..P {
        codes[p] = &strips[p].codes[half];
    }
    for t in 0..T {
        inputs[t] = &groups[t].codes[half];
    }
    C::dots::<S, P, T>(dots, codes, inputs);
}

/// Adds the sum of a long block to a total.
#[inline(always)]
pub(super) fn end_block<S: Simd, C: Class>(sum: F<S>, common: F<S>, block: &[Group], total: F<S>) -> F<S> {
    let sum = if C::SCALING == Scaling::Long { sum } else { sum * common };
    sum.mul_add(F::splat(block[0].scale), total)
}

/// Up to `MOST` tokens, which are so few that each strip is best used as it is decoded.
pub(super) fn gemv<S: Simd, Q: Format, const MOST: usize>(task: &mut Task, input: Quantized) {
    S::enable(
        #[inline(always)]
        || {
            let (cols, panel, short) = (task.weights.cols, task.panel(), Q::Class::SCALING.on::<S>() == Scaling::Short);
            let window = if task.weights.form == Form::Woven { 1 } else { S::LANES };
            let (count, mut ahead) = (task.tokens.len().clamp(1, MOST), task.ahead(window));
            let (run, mut groups) = (if short { Q::STRIPS } else { LONG_BLOCK }, [&[][..]; MOST]);
            for t in 0..count {
                groups[t] = input.groups(task.tokens[t], 0, cols / STRIP);
            }
            for row in (0..task.out.cols()).step_by(S::LANES) {
                let (panel, mut totals) = (panel.skip(row), [[[F::splat(0.0)]]; MOST]);
                let (mut sums, mut common) = (totals, F::splat(1.0));
                for i in 0..cols / STRIP / run {
                    for block in i * (run / Q::STRIPS)..(i + 1) * (run / Q::STRIPS) {
                        panel.decode::<S, Q>(
                            block,
                            &mut ahead,
                            #[inline(always)]
                            |s, strip| {
                                for t in 0..count {
                                    // SAFETY: the strip is one of a row's, and the token has a group for each.
                                    let group = unsafe { groups[t].get_unchecked(block * Q::STRIPS + s) };
                                    let sum = if short { &mut totals[t] } else { &mut sums[t] };
                                    add_products::<S, Q::Class, 1, 1>([&strip], [group], sum);
                                }
                                common = strip.common;
                            },
                        );
                    }
                    for t in 0..if short { 0 } else { count } {
                        let sum = std::mem::replace(&mut sums[t][0][0], F::splat(0.0));
                        totals[t] = [[end_block::<S, Q::Class>(sum, common, &groups[t][i * run..], totals[t][0][0])]];
                    }
                }
                ahead.turn_at_end();
                for t in 0..count {
                    task.write(t, row, &totals[t][0]);
                }
            }
        },
    );
}
