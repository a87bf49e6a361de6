//! Weights as columns of floats: quantized ones for `--exact` and for embeddings, and F32 ones for many tokens.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::columns::multiply_columns;
use super::groups::Encoding;
use super::panel::{Ahead, Panel, Unpack};
use super::task::{Task, Totals};
use crate::formats::STRIP;
use crate::simd::{F, MAX_LANES, Simd, U};

/// Columns widened at a time: one block of the largest kind.
pub(super) const COLS: usize = 256;

/// The most tokens that [`multiply_columns`] takes at a time.
const TOKENS: usize = 8;

/// `[column][2 × LANES rows]`.
#[repr(align(64))]
struct Tile([f32; COLS * 2 * MAX_LANES]);

/// How to decode one format.
#[derive(Clone, Copy)]
pub(super) struct Widener<S: Simd> {
    pub unpack: Unpack<S>,
    pub encoding: Encoding,
}

impl<S: Simd> Widener<S> {
    /// Writes some columns of a panel at every second vector of `tile`.
    #[inline(always)]
    fn widen(self, panel: Panel, cols: Range<usize>, ahead: &mut Ahead, tile: &mut [f32]) {
        let room = &mut [const { MaybeUninit::uninit() }; COLS / STRIP];
        for (s, strip) in (self.unpack)(panel, cols, ahead, room).iter().enumerate() {
            for half in 0..2 {
                for place in 0..16 {
                    let code = U::<S>(strip.codes[half][place / 4]).field(place % 4 * 8, 8).to_float();
                    let weight = (code - f32::from(self.encoding.bias))
                        .mul_add(strip.scales[half] * strip.common, strip.offsets[half]);
                    weight.store(
                        &mut tile[(s * STRIP + 16 * half + self.encoding.order.weight_at(place)) * 2 * S::LANES..],
                    );
                }
            }
        }
    }

    #[inline(always)]
    pub fn multiply(self, task: &mut Task) {
        multiply_in_tiles::<S, 1>(
            task,
            #[inline(always)]
            |panel, cols, ahead, tile| self.widen(panel, cols, ahead, tile),
        );
    }

    /// Decodes a single row, as a panel whose rows are all that one.
    #[inline(always)]
    pub fn decode_row(self, row: &[u8], into: &mut [f32]) {
        let (Tile(tile), mut ahead) = (&mut Tile([0.0; _]), Ahead::new(row, 0, row));
        for (first, into) in (0..).step_by(COLS).zip(into.chunks_mut(COLS)) {
            self.widen(Panel::repeating(row), first..first + into.len(), &mut ahead, tile);
            for (into, weight) in into.iter_mut().zip(tile.iter().step_by(2 * S::LANES)) {
                *into = *weight;
            }
        }
    }
}

/// `widen` writes some columns of a panel at every second vector of a tile. Every `N`th goes to the same sum, and
/// each sum's columns lie together in an `N`th of the tile.
#[inline(always)]
pub(super) fn multiply_in_tiles<S: Simd, const N: usize>(
    task: &mut Task,
    widen: impl Fn(Panel, Range<usize>, &mut Ahead, &mut [f32]),
) {
    let (input, tokens, width) = (task.input, task.tokens, 2 * S::LANES);
    let (Tile(tile), mut totals, mut ahead) = (&mut Tile([0.0; _]), Totals::<S>::new(), task.ahead(width));
    for row in (0..task.out.cols()).step_by(width) {
        let totals = totals.zeroed(tokens.len());
        for first in (0..task.weights.cols).step_by(COLS) {
            let cols = first..task.weights.cols.min(first + COLS);
            for panel in [0, S::LANES] {
                widen(task.panel().skip(row + panel), cols.clone(), &mut ahead, &mut tile[panel..]);
            }
            // A few tokens take all their sums in turn, while their inputs are in the first-level cache.
            for (token, sum) in (0..tokens.len()).step_by(TOKENS).flat_map(|token| (0..N).map(move |sum| (token, sum)))
            {
                let (tokens, totals) = (&tokens[token..tokens.len().min(token + TOKENS)], &mut totals[token..]);
                let columns = &tile[sum * (COLS / N) * width..][..cols.len() / N * width];
                multiply_columns(
                    (tokens.len(), cols.len() / N, N),
                    #[inline(always)]
                    |t| &input.floats(tokens[t] as usize)[first + sum..],
                    #[inline(always)]
                    |k| {
                        // SAFETY: `k` is below the number of these columns.
                        let column = unsafe { columns.get_unchecked(k * width..(k + 1) * width) };
                        [F::<S>::load(column), F::load(&column[S::LANES..])]
                    },
                    #[inline(always)]
                    |t, sums| totals[t] = [totals[t][0] + sums[0], totals[t][1] + sums[1]],
                );
            }
        }
        for (t, totals) in totals.iter().enumerate() {
            task.write(t, row, totals);
        }
    }
}
