//! Attention of every patch to every patch.
//!
//! The lanes are queries. So the softmax needs nothing across lanes, and a head's numbers are rows, of which there may be
//! any number. If it is `PAIRED`, both products are of [16-bit integers](crate::matmul::pairs).

use std::f32::consts::LOG2_E;

use redlite_model::{Grid, TowerShape};

use crate::matmul::pairs::round_inputs;
use crate::matmul::{multiply_floats, multiply_pairs};
use crate::sheet::Sheet;
use crate::simd::{F, MAX_LANES, Simd, U};

/// Patches whose keys and values lie together, as a page for each head. A task has as many queries.
pub(super) const PAGE: usize = 128;
const DIM: usize = TowerShape::MAX_HEAD_DIM;
/// Of a query or a key in integers, before rounding. The product of two is then far from overflow.
const LENGTH: f32 = 32_000.0;
/// A page's largest weight is 2 to this power: just within the 13 bits that [`round_inputs`] leaves its other factor.
const WEIGHT_BITS: f32 = 12.99;
/// Adding this leaves the nearest integer in the low bits.
const SHIFTER: f32 = 12_582_912.0;

#[repr(align(64))]
struct Aligned<const N: usize>([f32; N]);

/// Floats in a page: its keys as `[patch][dimension]`, its values as `[dimension][patch]`, and a unit for each row of both.
pub(super) fn page_len(dim: usize, paired: bool) -> usize {
    (2 * PAGE * dim / (1 + usize::from(paired)) + PAGE + dim).next_multiple_of(MAX_LANES)
}

/// What the tasks of a block share.
pub(super) struct Heads<'a> {
    pub shape: TowerShape,
    pub grid: Grid,
    /// As [`TowerShape::turns`] gives them.
    pub turns: &'a [[f32; 2]],
    /// Of the queries, keys and values.
    pub bias: &'a [f32],
}

/// The running softmax of two vectors of queries.
struct Tile<S: Simd> {
    /// `[dimension or pair][query]`.
    queries: Aligned<{ DIM * 2 * MAX_LANES }>,
    /// What makes their products into scores.
    units: [F<S>; 2],
    top: [F<S>; 2],
    total: [F<S>; 2],
    sums: [[F<S>; 2]; DIM],
}

impl Heads<'_> {
    /// Adds its bias to a head of a patch's queries or keys, which starts at `first` among all three, and rotates it.
    #[inline(always)]
    fn rotated(&self, head: &[f32], first: usize, patch: usize) -> [f32; DIM] {
        let (half, pairs, mut out) = (head.len() / 2, head.len() / 4, [0.0; DIM]);
        for (axis, place) in self.grid.patch_at(patch).into_iter().enumerate() {
            for (i, [cosine, sine]) in (axis * pairs..).zip(&self.turns[place * pairs..][..pairs]) {
                let (a, b) = (head[i] + self.bias[first + i], head[half + i] + self.bias[first + half + i]);
                (out[i], out[half + i]) = (a * cosine - b * sine, a * sine + b * cosine);
            }
        }
        out
    }

    /// Writes a head's page of the patches from `first`, whose keys and then values are the rows of `projected`.
    #[inline(always)]
    pub fn store<S: Simd, const PAIRED: bool>(
        &self,
        (head, first): (usize, usize),
        projected: &[f32],
        page: &mut [f32],
    ) {
        let (width, dim, each) = (self.shape.width, self.shape.head_dim(), 1 + usize::from(PAIRED));
        let (keys, rest) = page.split_at_mut(PAGE * dim / each);
        let (values, units) = rest.split_at_mut(PAGE * dim / each);
        let (mut columns, mut poison) = ([[0.0; PAGE]; DIM], 0.0);
        for (i, patch) in projected.chunks(2 * width).enumerate() {
            let key = self.rotated(&patch[head * dim..][..dim], width + head * dim, first + i);
            units[i] = hold::<PAIRED>(&key[..dim], &mut keys[i * dim / each..][..dim / each]);
            // Integers would lose what is not a number.
            poison += 0.0 * units[i];
            for d in 0..dim {
                columns[d][i] = patch[width + head * dim + d] + self.bias[2 * width + head * dim + d];
            }
        }
        for (d, values) in values.chunks_mut(PAGE / each).enumerate() {
            if PAIRED {
                units[PAGE + d] = round_inputs::<S>(&columns[d], values) + poison;
            } else {
                values.copy_from_slice(&columns[d]);
            }
        }
    }

    /// Replaces a head's queries of the `count` patches from `first` by their results. `pages` are `[page][head]`.
    #[inline(always)]
    pub fn attend<S: Simd, const PAIRED: bool>(
        &self,
        (head, first, count): (usize, usize, usize),
        pages: &[f32],
        sheet: &mut Sheet,
    ) {
        let (dim, lanes, zeros) = (self.shape.head_dim(), 2 * S::LANES, [F::<S>::splat(0.0); 2]);
        let mut tiles = Vec::with_capacity(count.div_ceil(lanes));
        for start in (0..count).step_by(lanes) {
            let (mut queries, mut units) = (Aligned([0.0; _]), [1.0; 2 * MAX_LANES]);
            for lane in 0..lanes.min(count - start) {
                let query = self.rotated(sheet.row(start + lane), head * dim, first + start + lane);
                let held = &mut [0.0; DIM][..dim / (1 + usize::from(PAIRED))];
                units[lane] = hold::<PAIRED>(&query[..dim], held) * self.shape.score_scale();
                for (k, &word) in held.iter().enumerate() {
                    queries.0[k * lanes + lane] = word;
                }
            }
            let (units, top) = ([F::load(&units), F::load(&units[S::LANES..])], [F::splat(f32::MIN); 2]);
            tiles.push(Tile::<S> { queries, units, top, total: zeros, sums: [zeros; DIM] });
        }
        let (mut scores, mut weights) = ([zeros; PAGE], Aligned([0.0; PAGE * 2 * MAX_LANES]));
        for (number, page) in pages.chunks(page_len(dim, PAIRED)).skip(head).step_by(self.shape.heads).enumerate() {
            let scores = &mut scores[..PAGE.min(self.grid.patches() - number * PAGE)];
            for tile in &mut tiles {
                tile.add::<PAIRED>(dim, page, scores, &mut weights.0[..PAGE * lanes]);
            }
        }
        for (number, tile) in tiles.iter().enumerate() {
            let mut results = [[0.0; 2 * MAX_LANES]; DIM];
            for d in 0..dim {
                for v in 0..2 {
                    (tile.sums[d][v] / tile.total[v]).store(&mut results[d][v * S::LANES..]);
                }
            }
            for lane in 0..lanes.min(count - number * lanes) {
                for (out, results) in sheet.row(number * lanes + lane).iter_mut().zip(&results) {
                    *out = results[lane];
                }
            }
        }
    }
}

/// Writes a query or a key as it is multiplied, and gives its unit.
#[inline(always)]
fn hold<const PAIRED: bool>(head: &[f32], into: &mut [f32]) -> f32 {
    if !PAIRED {
        into.copy_from_slice(head);
        return 1.0;
    }
    let mut squares = [0.0; 8];
    for eight in head.as_chunks::<8>().0 {
        for i in 0..8 {
            squares[i] += eight[i] * eight[i];
        }
    }
    let unit = squares.iter().sum::<f32>().sqrt() / LENGTH + 1e-18;
    let ((low, high), factor) = (head.split_at(into.len()), unit.recip());
    for (pair, (low, high)) in into.iter_mut().zip(low.iter().zip(high)) {
        *pair = f32::from_bits((low * factor + SHIFTER).to_bits() & 0xffff | (high * factor + SHIFTER).to_bits() << 16);
    }
    unit
}

/// 2 to a power below 15, rounded to an integer in the low 16 bits.
#[inline(always)]
fn rounded_exp2<S: Simd>(power: F<S>) -> U<S> {
    let power = power.max(F::splat(-2.0));
    let whole = power + SHIFTER;
    let rest = power - (whole - SHIFTER);
    // Within 8e-5 from −½ to ½.
    let mut series = F::<S>::splat(0.055_171_65);
    for term in [0.242_611_13, 0.693_261, 0.999_928_06] {
        series = series.mul_add(rest, F::splat(term));
    }
    let scaled = (U::<S>(S::to_bits(series.0)) + (U::<S>(S::to_bits(whole.0)) << 23)).cast();
    U(S::to_bits((scaled + SHIFTER).0))
}

impl<S: Simd> Tile<S> {
    /// Takes in a page, which has as many patches as there is room for `scores`.
    #[inline(always)]
    fn add<const PAIRED: bool>(&mut self, dim: usize, page: &[f32], scores: &mut [[F<S>; 2]], weights: &mut [f32]) {
        let (lanes, each, used) = (2 * S::LANES, 1 + usize::from(PAIRED), scores.len());
        let (keys, rest) = page.split_at(PAGE * dim / each);
        let (values, units) = rest.split_at(PAGE * dim / each);
        let mut top = [F::<S>::splat(f32::MIN); 2];
        if PAIRED {
            multiply_pairs::<S, i16>(
                (used, dim / 2),
                #[inline(always)]
                |key| &keys[key * (dim / 2)..],
                (bytemuck::cast_slice(&self.queries.0), 2 * lanes),
                #[inline(always)]
                |key, sums| {
                    scores[key] = [sums[0].to_float() * units[key], sums[1].to_float() * units[key]];
                    top = [top[0].max(scores[key][0]), top[1].max(scores[key][1])];
                },
            );
        } else {
            multiply_floats::<S, f32>(
                used,
                #[inline(always)]
                |key| &keys[key * dim..][..dim],
                (&self.queries.0, lanes),
                #[inline(always)]
                |key, sums| {
                    scores[key] = sums;
                    top = [top[0].max(sums[0]), top[1].max(sums[1])];
                },
            );
        }

        // The weights are relative to the page's own largest score.
        let (mut kept, mut added) = (top, top);
        for v in 0..2 {
            let (own, weights) = (top[v] * self.units[v], &mut weights[v * S::LANES..]);
            let total = match PAIRED {
                true => weigh_pairs((scores, v), top[v], self.units[v] * LOG2_E, weights),
                false => weigh_floats((scores, v), top[v], self.units[v], weights),
            };
            let highest = self.top[v].max(own);
            (kept[v], added[v]) = ((self.top[v] - highest).exp(), (own - highest).exp());
            (self.top[v], self.total[v]) = (highest, total.mul_add(added[v], self.total[v] * kept[v]));
        }

        let all = &mut self.sums;
        if PAIRED {
            multiply_pairs::<S, i16>(
                (dim, PAGE / 2),
                #[inline(always)]
                |d| &values[d * (PAGE / 2)..],
                (bytemuck::cast_slice(weights), 2 * lanes),
                #[inline(always)]
                |d, sums| {
                    for v in 0..2 {
                        all[d][v] = (sums[v].to_float() * units[PAGE + d]).mul_add(added[v], all[d][v] * kept[v]);
                    }
                },
            );
        } else {
            multiply_floats::<S, f32>(
                dim,
                #[inline(always)]
                |d| &values[d * PAGE..][..used],
                (weights, lanes),
                #[inline(always)]
                |d, sums| {
                    for v in 0..2 {
                        all[d][v] = sums[v].mul_add(added[v], all[d][v] * kept[v]);
                    }
                },
            );
        }
    }
}

/// Writes the weight of vector `v` of each key's scores, two vectors apart, and gives their sum.
#[inline(always)]
fn weigh_floats<S: Simd>((scores, v): (&[[F<S>; 2]], usize), top: F<S>, unit: F<S>, weights: &mut [f32]) -> F<S> {
    let mut total = F::splat(0.0);
    for (score, into) in scores.iter().zip(weights.chunks_mut(2 * S::LANES)) {
        let weight = ((score[v] - top) * unit).exp();
        weight.store(into);
        total = total + weight;
    }
    total
}

/// The same in integers, for a whole page, and paired as [`round_inputs`] pairs the values.
#[inline(always)]
fn weigh_pairs<S: Simd>((scores, v): (&[[F<S>; 2]], usize), top: F<S>, unit: F<S>, weights: &mut [f32]) -> F<S> {
    let mut total = S::splat_word(0);
    for pair in 0..PAGE / 2 {
        let mut halves = [U::<S>::splat(0); 2];
        for half in 0..2 {
            if let Some(score) = scores.get(pair / 16 * 32 + half * 16 + pair % 16) {
                halves[half] = rounded_exp2((score[v] - top).mul_add(unit, F::splat(WEIGHT_BITS)));
            }
        }
        let both = halves[0].blend(halves[1] << 16, 0xffff);
        both.cast().store(&mut weights[pair * 2 * S::LANES..]);
        total = S::dot_shorts(total, both.0, S::splat_word(0x0001_0001));
    }
    U::<S>(total).to_float()
}
