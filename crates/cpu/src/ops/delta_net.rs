//! The gated DeltaNet mixer.
//!
//! A task takes one key head, with its value heads, through a span's tokens. Its part of the state is contiguous,
//! and each block of 32 columns of a head's matrix stays in the first-level cache while the tokens pass.

use std::ops::Range;

use redlite_model::{DeltaNetShape, Kda, OutputGate};

use super::{Ops, Source};
use crate::batch::Chunk;
use crate::rows;
use crate::simd::{F, Simd, prefetch, with_simd};
use crate::slab::Slab;
use crate::weights::{Block, DeltaNet};

const HISTORY: usize = DeltaNetShape::TAPS - 1;
/// Columns of a head's matrix that are stored together.
pub(crate) const BLOCK: usize = 32;

/// How heads are grouped into tasks, and how a block's state is laid out for them: for each key head, the
/// convolution's history `[3][slot][dim]`, then the matrices `[value head][dim / 32][key dimension][32]`.
/// The slots are the query, the key and each value head.
pub(crate) struct Heads {
    shape: DeltaNetShape,
    /// The value heads, sorted by their key head.
    values: Vec<usize>,
}

impl Heads {
    pub fn new(shape: DeltaNetShape) -> Self {
        let mut values: Vec<_> = (0..shape.value_heads).collect();
        values.sort_by_key(|&head| shape.key_head(head));
        Self { shape, values }
    }

    fn values_of(&self, key_head: usize) -> &[usize] {
        let group = self.shape.value_heads / self.shape.key_heads;
        &self.values[key_head * group..][..group]
    }

    /// Channels of one key head.
    fn width(&self) -> usize {
        self.shape.channels() / self.shape.key_heads
    }

    /// The first channel of each of a key head's slots.
    fn slots(&self, key_head: usize) -> impl Iterator<Item = usize> {
        let DeltaNetShape { key_heads, dim, .. } = self.shape;
        let values = self.values_of(key_head).iter().map(move |head| 2 * key_heads + head);
        [key_head, key_heads + key_head].into_iter().chain(values).map(move |head| head * dim)
    }

    /// Where each run of [`BLOCK`] floats starts in the layout that backends share.
    pub fn shared_runs(&self) -> Vec<usize> {
        let (dim, channels) = (self.shape.dim, self.shape.channels());
        let mut runs = Vec::new();
        for key_head in 0..self.shape.key_heads {
            for age in 0..HISTORY {
                let slots = self.slots(key_head).map(|slot| age * channels + slot);
                runs.extend(slots.flat_map(|slot| (slot..slot + dim).step_by(BLOCK)));
            }
            for head in self.values_of(key_head) {
                let matrix = HISTORY * channels + head * dim * dim;
                runs.extend((0..dim).step_by(BLOCK).flat_map(|col| (0..dim).map(move |row| matrix + row * dim + col)));
            }
        }
        runs
    }
}

/// One key head over consecutive tokens.
struct Task<'a> {
    key_head: usize,
    /// `[token][qkv, gate, β, α]`, and with KDA the gate and α once more, raised from their low rank.
    projected: &'a [f32],
    /// `[token][slot][dim]`: the convolved inputs, of which each value is replaced by its head's output.
    work: &'a mut [f32],
    state: &'a mut [f32],
    /// After how many of these tokens to copy the state, and where to.
    snapshots: Vec<(usize, &'a mut [f32])>,
}

/// What the tasks of a block share.
struct Kernel<'a> {
    heads: &'a Heads,
    net: &'a DeltaNet,
    /// Of a token in `projected`.
    stride: usize,
    /// Where its gate, β and α start.
    columns: [usize; 3],
    epsilon: f32,
}

impl Ops<'_> {
    /// The block has these `numbers` of each state.
    pub fn delta_net(&mut self, (block, net): (&Block, &DeltaNet), numbers: Range<usize>, states: &mut Slab) {
        let heads = &Heads::new(net.shape);
        let start =
            |from_last: usize| net.inputs[..net.inputs.len() - from_last].iter().map(|matrix| matrix.rows).sum();
        let ([gate, beta, alpha, end], width) = ([3, 2, 1, 0].map(start), net.shape.value_width());
        let (columns, stride) = match net.kda {
            Some(_) => ([end, beta, end + width], end + 2 * width),
            None => ([gate, beta, alpha], end),
        };
        let kernel = Kernel { heads, net, stride, columns, epsilon: self.model.shape.epsilon };
        for chunk in self.batch.chunks(self.chunk_room(), |_| 1) {
            let table = self.enter_table(&chunk.rows, &block.norm, &net.inputs, stride);
            if let Some(kda) = &net.kda {
                self.project_again(table, [gate, columns[0]], &kda.raising[..1], Source::Inner);
                self.project_again(table, [alpha, columns[2]], &kda.raising[1..], Source::Inner);
            }
            self.advance_heads(&kernel, &chunk, &numbers, states);

            let (isa, count) = (self.machine.isa, chunk.rows.len());
            let (projected, work) = (&self.scratch.work.projected, &self.scratch.work.results);
            self.scratch.work.inner.fill(self.machine, (count, net.output.cols), [net.output.kind], |row, out| {
                with_simd!(isa, S => kernel.finish::<S>(&projected[row * stride..], &work[row * heads.width()..], count, out));
            });
            self.leave_mixer(&chunk.rows, net.output, block.scale);
        }
    }

    fn advance_heads(&mut self, kernel: &Kernel, chunk: &Chunk, numbers: &Range<usize>, states: &mut Slab) {
        let (shape, width) = (kernel.heads.shape, kernel.heads.width());
        let mut lend = states.lender();
        let mut by_head = |id| lend(id)[numbers.clone()].chunks_mut(numbers.len() / shape.key_heads);
        let mut work: Vec<_> =
            self.scratch.work.results.chunks_mut(chunk.rows.len() * width).take(shape.key_heads).collect();
        let mut tasks = Vec::new();
        for piece in &chunk.pieces {
            let mut due: Vec<_> = piece.snapshots().map(|(after, into)| (after, by_head(into.0))).collect();
            for (key_head, (state, work)) in by_head(piece.span.state.0).zip(&mut work).enumerate() {
                tasks.push(Task {
                    key_head,
                    projected: &self.scratch.work.projected[piece.row * kernel.stride..],
                    work: work.split_off_mut(..piece.tokens.len() * width).expect("the pieces fill the chunk"),
                    state,
                    snapshots: due.iter_mut().filter_map(|(after, parts)| Some((*after, parts.next()?))).collect(),
                });
            }
        }
        let isa = self.machine.isa;
        self.machine.pool.for_each(tasks, |Task { key_head, projected, work, state, snapshots }| {
            let (mut done, end) = (0, work.len() / width);
            let stops = snapshots.iter_mut().map(|(after, copy)| (*after, Some(copy))).chain([(end, None)]);
            for (stop, copy) in stops {
                let (projected, work) = (&projected[done * kernel.stride..], &mut work[done * width..stop * width]);
                if stop > done {
                    with_simd!(isa, S => kernel.advance::<S>(*key_head, projected, work, state));
                }
                if let Some(copy) = copy {
                    copy.copy_from_slice(state);
                }
                done = stop;
            }
        });
    }
}

/// What one token does to one value head.
#[derive(Clone, Copy)]
struct Gates {
    decay: f32,
    beta: f32,
    key_dot_query: f32,
}

impl Kernel<'_> {
    #[inline(always)]
    fn advance<S: Simd>(&self, key_head: usize, projected: &[f32], work: &mut [f32], state: &mut [f32]) {
        let (dim, width) = (self.heads.shape.dim, self.heads.width());
        let (history, matrices) = state.split_at_mut(HISTORY * width);
        self.convolve::<S>(key_head, projected, work, history);

        let epsilon = if self.net.kda.is_some() { Kda::EPSILON } else { self.epsilon };
        let mut gates = Vec::with_capacity(work.len() / width);
        for token in work.chunks_exact_mut(width) {
            let (query, key) = token[..2 * dim].split_at_mut(dim);
            rows::scale::<S>(query, ((rows::dot::<S>(query, query) + epsilon) * dim as f32).sqrt().recip());
            rows::scale::<S>(key, (rows::dot::<S>(key, key) + epsilon).sqrt().recip());
            gates.push(Gates { decay: 0.0, beta: 0.0, key_dot_query: rows::dot::<S>(key, query) });
        }
        let [_, beta, alpha] = self.columns;
        for (slot, (&head, matrix)) in
            (2..).zip(self.heads.values_of(key_head).iter().zip(matrices.chunks_mut(dim * dim)))
        {
            for (t, gates) in gates.iter_mut().enumerate() {
                let scores = &projected[t * self.stride + head..];
                (gates.decay, gates.beta) = (1.0, rows::sigmoid(scores[beta]));
                if self.net.kda.is_none() {
                    let softplus = rows::softplus(scores[alpha] + self.net.decay_bias[head]);
                    gates.decay = (softplus * self.net.decay_rate[head]).exp();
                }
            }
            let decays = match &self.net.kda {
                Some(kda) => self.decays::<S>(head, kda.lower_bound, projected, gates.len()),
                None => Vec::new(),
            };
            for col in (0..dim).step_by(2 * S::LANES) {
                let block = matrix[col / BLOCK * BLOCK * dim..][..BLOCK * dim].as_chunks_mut().0;
                match decays.is_empty() {
                    true => recur::<S, false>(block, col % BLOCK, (work, width), slot * dim + col, (&gates, &[])),
                    false => recur::<S, true>(block, col % BLOCK, (work, width), slot * dim + col, (&gates, &decays)),
                }
            }
        }
    }

    /// KDA's decays of a head, `[token][key dimension]`.
    #[inline(always)]
    fn decays<S: Simd>(&self, head: usize, lower_bound: f32, projected: &[f32], tokens: usize) -> Vec<f32> {
        let (dim, speed) = (self.heads.shape.dim, -self.net.decay_rate[head]);
        let mut decays = vec![0.0; tokens * dim];
        for (t, decays) in decays.chunks_exact_mut(dim).enumerate() {
            decays.copy_from_slice(&projected[t * self.stride + self.columns[2] + head * dim..][..dim]);
            rows::update::<S>(
                decays,
                &self.net.decay_bias[head * dim..],
                #[inline(always)]
                |alpha, bias| (((alpha + bias) * speed).sigmoid() * lower_bound).exp(),
            );
        }
        decays
    }

    /// Writes the SiLU of each token's convolution, and moves the history on.
    #[inline(always)]
    fn convolve<S: Simd>(&self, key_head: usize, projected: &[f32], work: &mut [f32], history: &mut [f32]) {
        let (dim, width, channels) = (self.heads.shape.dim, self.heads.width(), self.heads.shape.channels());
        let tokens = work.len() / width;
        for (slot, channel) in self.heads.slots(key_head).enumerate() {
            let past = slot * dim;
            for t in 0..tokens {
                let (mut inputs, mut taps) = ([&[][..]; HISTORY + 1], [&[][..]; HISTORY + 1]);
                for tap in 0..=HISTORY {
                    taps[tap] = &self.net.conv[tap * channels + channel..][..dim];
                    inputs[tap] = match (t + tap).checked_sub(HISTORY) {
                        Some(token) => &projected[token * self.stride + channel..][..dim],
                        None => &history[(t + tap) * width + past..][..dim],
                    };
                }
                for (i, out) in work[t * width + past..][..dim].chunks_exact_mut(S::LANES).enumerate() {
                    prefetch(inputs[HISTORY].as_ptr().wrapping_add(4 * self.stride + i * S::LANES).cast());
                    let mut sum = F::<S>::splat(0.0);
                    for tap in 0..=HISTORY {
                        sum = F::load(&inputs[tap][i * S::LANES..]).mul_add(F::load(&taps[tap][i * S::LANES..]), sum);
                    }
                    sum.silu().store(out);
                }
            }
            for age in 0..HISTORY {
                let (to, from) = (age * width + past, (age + tokens) * width + past);
                match (age + tokens).checked_sub(HISTORY) {
                    Some(token) => {
                        history[to..][..dim].copy_from_slice(&projected[token * self.stride + channel..][..dim])
                    }
                    None => history.copy_within(from..from + dim, to),
                }
            }
        }
    }

    /// Gathers one token's outputs from the tasks' work, which holds `tokens` tokens, then norms and gates them.
    #[inline(always)]
    fn finish<S: Simd>(&self, projected: &[f32], work: &[f32], tokens: usize, out: &mut [f32]) {
        let (dim, gate) = (self.heads.shape.dim, &projected[self.columns[0]..]);
        for key_head in 0..self.heads.shape.key_heads {
            for (slot, &head) in (2..).zip(self.heads.values_of(key_head)) {
                let out = &mut out[head * dim..][..dim];
                out.copy_from_slice(&work[key_head * tokens * self.heads.width() + slot * dim..][..dim]);
                rows::rms_norm::<S>(out, &self.net.norm, self.epsilon);
                match self.heads.shape.output_gate {
                    OutputGate::Silu => rows::gate_by_silu::<S>(out, &gate[head * dim..]),
                    OutputGate::Sigmoid => rows::gate_by_sigmoid::<S>(out, &gate[head * dim..]),
                }
            }
        }
    }
}

/// The delta rule on two vectors' worth of a matrix's columns, from column `col` of `block`. Each token's values
/// are at `values` in its row of `work`, and become its outputs:
///
/// ```text
/// change = β (v − decay Sᵀk)      output = decay Sᵀq + (k · q) change      S = decay S + k changeᵀ
/// ```
///
/// One pass over the matrix applies a token's change and takes the next token's two products. With `BY_ROW` the
/// decay of the gates is 1, and that pass also applies the next token's `decays`, one for each row.
#[inline(always)]
fn recur<S: Simd, const BY_ROW: bool>(
    block: &mut [[f32; BLOCK]],
    col: usize,
    (work, width): (&mut [f32], usize),
    values: usize,
    (gates, decays): (&[Gates], &[f32]),
) {
    let dim = block.len();
    let (mut decay, mut change) = (F::<S>::splat(1.0), [F::<S>::splat(0.0); 2]);
    for t in 0..=gates.len() {
        let last_key = &work[t.saturating_sub(1) * width + dim..][..dim];
        let (query, key) = work[t.min(gates.len() - 1) * width..][..2 * dim].split_at(dim);
        let (mut recalled, mut answered) = ([F::<S>::splat(0.0); 2], [F::<S>::splat(0.0); 2]);
        let decays = if BY_ROW { &decays[t.min(gates.len() - 1) * dim..][..dim] } else { key };
        let upcoming = block.as_ptr_range().end;
        for (i, row) in block.iter_mut().enumerate() {
            let (last_key, key, query) = (F::splat(last_key[i]), F::splat(key[i]), F::splat(query[i]));
            for v in 0..2 {
                let cells = &mut row[col + v * S::LANES..];
                let mut cell = F::<S>::load(cells);
                if t > 0 {
                    cell = last_key.mul_add(change[v], if BY_ROW { cell } else { cell * decay });
                }
                if BY_ROW && t < gates.len() {
                    cell = cell * decays[i];
                }
                if BY_ROW || t > 0 {
                    cell.store(cells);
                }
                if t < gates.len() {
                    recalled[v] = cell.mul_add(key, recalled[v]);
                    answered[v] = cell.mul_add(query, answered[v]);
                }
            }
            if t == 0 || t == gates.len() {
                prefetch(upcoming.cast::<u8>().wrapping_add(if t == 0 { 0 } else { 64 * dim } + 64 * i));
            }
        }
        let Some(gates) = gates.get(t) else { break };
        decay = F::splat(gates.decay);
        for v in 0..2 {
            let values = &mut work[t * width + values + v * S::LANES..];
            change[v] = (F::load(values) - recalled[v] * decay) * gates.beta;
            change[v].mul_add(F::splat(gates.key_dot_query), answered[v] * decay).store(values);
        }
    }
}
