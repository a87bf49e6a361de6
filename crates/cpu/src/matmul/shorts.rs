//! Products of F16 or BF16 weights with many tokens, as [`pairs`](super::pairs) of 16-bit integers.

use redlite_gguf::BlockType;

use super::columns::multiply_columns;
use super::input::{Paired, RUN};
use super::pairs::{round, unit_of};
use super::{Task, Totals};
use crate::simd::{F, MAX_LANES, Simd, U};

/// Bytes fetched ahead at a time.
const FETCH: usize = 256;

/// `[row][pair]`, for a run of one panel.
#[repr(align(64))]
struct Rows([[f32; RUN / 2]; MAX_LANES]);

#[inline(always)]
pub(super) fn multiply<S: Simd>(task: &mut Task, input: Paired) {
    let (cols, tokens) = (task.weights.cols, task.tokens);
    let (mut columns, mut units) = ([[U::<S>::splat(0); 2]; RUN / 2], [F::<S>::splat(0.0); 2]);
    let (rows, mut totals, mut ahead) = (&mut Rows([[0.0; _]; _]), Totals::<S>::new(), task.ahead(2 * S::LANES));
    let totals = totals.zeroed(tokens.len());
    for row in (0..task.out.cols()).step_by(2 * S::LANES) {
        for first in (0..cols).step_by(RUN) {
            let len = RUN.min(cols - first);
            for p in 0..2 {
                let panel = task.panel().skip(row + p * S::LANES);
                let from = (&panel.rows[2 * first..], panel.stride);
                // Each arm has its type as a constant, and for a whole run its length.
                units[p] = match (task.weights.kind, len) {
                    (BlockType::BF16, RUN) => round_rows::<S>(BlockType::BF16, from, RUN, rows),
                    (_, RUN) => round_rows::<S>(BlockType::F16, from, RUN, rows),
                    (BlockType::BF16, _) => round_rows::<S>(BlockType::BF16, from, len, rows),
                    _ => round_rows::<S>(BlockType::F16, from, len, rows),
                };
                for (i, eight) in columns[..len / 2].as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    // SAFETY: each row has RUN / 2 words, and these eight are among them.
                    let words = unsafe { S::load_longer_rows(rows.0.as_ptr().cast::<u8>().add(32 * i), 2 * RUN) };
                    for (j, column) in eight.iter_mut().enumerate() {
                        column[p] = U(words[j / 4][j % 4]);
                    }
                }
            }
            // The next panels are fetched a little with each token, behind the arithmetic.
            let (columns, mut unfetched) = (&columns[..len / 2], 2 * S::LANES * 2 * len / FETCH);
            let share = unfetched.div_ceil(tokens.len());
            multiply_columns(
                (tokens.len(), columns.len()),
                #[inline(always)]
                |t| input.run(tokens[t], first, len).0,
                #[inline(always)]
                |k| columns[k],
                #[inline(always)]
                |t, sums| {
                    for _ in 0..share.min(unfetched) {
                        ahead.advance(FETCH);
                        unfetched -= 1;
                    }
                    let unit = F::splat(input.run(tokens[t], first, len).1);
                    for p in 0..2 {
                        let before = if first == 0 { F::splat(0.0) } else { totals[t][p] };
                        totals[t][p] = (sums[p].to_float() * units[p]).mul_add(unit, before);
                    }
                    if first + len == cols {
                        task.write(t, row, &totals[t]);
                    }
                },
            );
            ahead.turn_at_end();
        }
    }
}

/// Rounds `len` weights of each row of a panel, and gives the rows' units.
#[inline(always)]
fn round_rows<S: Simd>(kind: BlockType, (bytes, stride): (&[u8], usize), len: usize, rows: &mut Rows) -> F<S> {
    // A unit takes long to find, so a row's is found some rows before it is needed.
    const LEAD: usize = 3;
    let mut units = [0.0; MAX_LANES];
    for r in 0..S::LANES + LEAD {
        if r < S::LANES {
            units[r] = unit_of::<S>(kind, &bytes[r * stride..][..2 * len]);
        }
        if let Some(r) = r.checked_sub(LEAD) {
            round::<S>(kind, &bytes[r * stride..][..2 * len], units[r], &mut rows.0[r]);
        }
    }
    F::load(&units)
}
