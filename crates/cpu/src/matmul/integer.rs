//! Products of quantized weights with quantized inputs.

use std::mem::MaybeUninit;

use super::input::{Group, Quantized};
use super::panel::Unpack;
use super::{Task, Totals};
use crate::formats::{Class, Format, STRIP, Strip};
use crate::simd::{F, Simd, U, prefetch};

/// Strips unpacked at a time: two panels of them stay in the first-level cache while every token passes.
const STRIPS: usize = 16;

/// Adds the products of `P` strips with `T` groups to `totals`, which is `[token][panel]`.
/// Every product is summed here, so its bits do not depend on how many tokens go with it.
#[inline(always)]
fn add_products<S: Simd, C: Class, const P: usize, const T: usize>(
    strips: [&Strip<S>; P],
    groups: [&Group; T],
    totals: &mut [[F<S>; P]; T],
) {
    let biased = !C::OFFSETS && !S::signed_codes(C::MAX);
    // With one token, two short chains of dot products hide more of their latency than one long one.
    let two_chains = T == 1 && !C::HALVES;
    let (mut dots, mut sums) = ([[S::splat_word(0); P]; T], [[F::<S>::splat(0.0); P]; T]);
    for half in 0..2 {
        let (run, first_chain) = (if C::HALVES { half } else { 0 }, dots);
        let (mut codes, mut inputs) = ([&strips[0].codes[half]; P], [&groups[0].codes[half]; T]);
        for p in 0..P {
            codes[p] = &strips[p].codes[half];
        }
        for t in 0..T {
            inputs[t] = &groups[t].codes[half];
            if run == half || two_chains {
                dots[t] = [S::splat_word(if biased && run == half { groups[t].sums[run] } else { 0 }); P];
            }
        }
        C::dots::<S, P, T>(&mut dots, codes, inputs);
        if half == 0 && !C::HALVES {
            continue;
        }
        for t in 0..T {
            for p in 0..P {
                let dot = if two_chains { U::<S>(dots[t][p]) + U(first_chain[t][p]) } else { U(dots[t][p]) };
                let (sum, scale) = (&mut sums[t][p], strips[p].scales[run]);
                *sum = if run == 0 { dot.to_float() * scale } else { dot.to_float().mul_add(scale, *sum) };
                if C::OFFSETS {
                    *sum = F::splat(f32::from_bits(groups[t].sums[run])).mul_add(strips[p].offsets[run], *sum);
                }
                if half == 1 {
                    totals[t][p] = sum.mul_add(F::splat(groups[t].scale), totals[t][p]);
                }
            }
        }
    }
}

/// One token: each strip is used as it is decoded.
pub(super) fn multiply_one<S: Simd, Q: Format>(task: &mut Task, input: Quantized) {
    S::enable(
        #[inline(always)]
        || {
            let (cols, panel) = (task.weights.cols, task.panel());
            let (groups, mut ahead) = (input.groups(task.tokens[0], 0, cols / STRIP), task.ahead(S::LANES));
            for row in (0..task.out.cols()).step_by(S::LANES) {
                let mut total = [[F::splat(0.0)]];
                let panel = panel.skip(row);
                for (block, groups) in groups.chunks_exact(Q::STRIPS).enumerate() {
                    panel.decode::<S, Q>(
                        block,
                        &mut ahead,
                        #[inline(always)]
                        |s, strip| {
                            add_products::<S, Q::Class, 1, 1>([&strip], [&groups[s]], &mut total);
                        },
                    );
                }
                ahead.turn_at_end();
                task.write(0, row, &total[0]);
            }
        },
    );
}

/// Some columns of two panels, unpacked, and the inputs to multiply them by.
pub(super) struct Tile<'a, S: Simd> {
    strips: [&'a [Strip<S>]; 2],
    /// The number of the first strip, and of the first row.
    first: usize,
    row: usize,
    input: Quantized<'a>,
}

impl<S: Simd> Tile<'_, S> {
    /// Adds the products with `T` tokens from `done` on to their totals, and after a row's last tile puts those out.
    /// Tokens' rows of output lie far apart, so writing a few at a time lets the misses pass behind the arithmetic.
    #[inline(always)]
    fn add_tokens<C: Class, const T: usize>(&self, task: &mut Task, done: usize, totals: &mut [[F<S>; 2]]) -> usize {
        let (count, tokens) = (self.strips[0].len(), task.tokens);
        let is_last = (self.first + count) * STRIP == task.weights.cols;
        let (mut rows, mut next) = ([&[][..]; T], [std::ptr::null::<Group>(); T]);
        for t in 0..T {
            rows[t] = self.input.groups(tokens[done + t], self.first, count);
            next[t] = self.input.address(tokens[(done + T + t).min(tokens.len() - 1)], self.first);
            if is_last {
                task.expect_write::<S>(done + t, self.row);
            }
        }
        let totals = totals[done..].first_chunk_mut::<T>().expect("there is a total for each token");
        let mut sums = if self.first == 0 { [[F::splat(0.0); 2]; T] } else { *totals };
        for (s, (upper, lower)) in self.strips[0].iter().zip(&self.strips[1][..count]).enumerate() {
            let mut groups = [&rows[0][s]; T];
            for t in 0..T {
                groups[t] = &rows[t][s];
                prefetch(next[t].wrapping_add(s).cast());
            }
            add_products::<S, C, 2, T>([upper, lower], groups, &mut sums);
        }
        if is_last {
            for (t, sums) in sums.iter().enumerate() {
                task.write(done + t, self.row, sums);
            }
        } else {
            *totals = sums;
        }
        T
    }
}

/// [`add_tile`] for one class.
pub(super) type AddTile<S> = fn(&Tile<S>, &mut Task, &mut [[F<S>; 2]]);

/// Multiplies a tile by every token of a task.
pub(super) fn add_tile<S: Simd, C: Class>(tile: &Tile<S>, task: &mut Task, totals: &mut [[F<S>; 2]]) {
    S::enable(
        #[inline(always)]
        || {
            let mut done = 0;
            while done < totals.len() {
                done += match totals.len() - done {
                    6.. if S::REGISTERS >= 32 && !C::HALVES => tile.add_tokens::<C, 6>(task, done, totals),
                    4.. if S::REGISTERS >= 32 => tile.add_tokens::<C, 4>(task, done, totals),
                    2.. => tile.add_tokens::<C, 2>(task, done, totals),
                    _ => tile.add_tokens::<C, 1>(task, done, totals),
                };
            }
        },
    );
}

/// Several tokens: each strip is decoded once for all of them.
#[inline(always)]
pub(super) fn multiply_many<S: Simd>(task: &mut Task, input: Quantized, unpack: Unpack<S>, add_tile: AddTile<S>) {
    let [upper, lower] = &mut [[const { MaybeUninit::uninit() }; STRIPS]; 2];
    let (cols, mut totals, mut ahead) = (task.weights.cols, Totals::<S>::new(), task.ahead(2 * S::LANES));
    let totals = totals.zeroed(task.tokens.len());
    for row in (0..task.out.cols()).step_by(2 * S::LANES) {
        let panel = task.panel().skip(row);
        for first in (0..cols).step_by(STRIPS * STRIP) {
            let (some, ahead) = (first..cols.min(first + STRIPS * STRIP), &mut ahead);
            let strips = [unpack(panel, some.clone(), ahead, upper), unpack(panel.skip(S::LANES), some, ahead, lower)];
            add_tile(&Tile { strips, first: first / STRIP, row, input }, task, totals);
        }
    }
}
