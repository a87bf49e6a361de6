//! One thread's share of a product: which kernel computes it, and where its results go.

use std::mem::MaybeUninit;

use redlite_gguf::BlockType;

use super::groups::Encoding;
use super::input::{Input, Quantized};
use super::panel::{self, Ahead, Panel, Unpack};
use super::widened::{self, Widener};
use super::{MANY_TOKENS, TOKENS_AT_ONCE, Weights, float, integer, shorts, tiles};
use crate::formats::{Folded, FoldedCodes, Format, IQ1_M, IQ1_S, Packed, with_format, with_packable};
use crate::sheet::Sheet;
use crate::simd::{F, Simd};

/// From this many tokens on, weights are worth [folding](Folded).
const FOLDING_TOKENS: usize = 4;

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(crate) enum Output<'a> {
    /// It is multiplied by this and stored.
    Scaled(f32),
    /// It is multiplied by this and added to what is there.
    Added(f32),
    /// Each token's is multiplied by its factor and added to its row.
    Scattered { rows: &'a [u32], factors: &'a [f32] },
}

impl Output<'_> {
    /// A token's row and factor.
    #[inline(always)]
    pub(super) fn place(self, token: usize) -> (usize, f32) {
        match self {
            Self::Scaled(factor) | Self::Added(factor) => (token, factor),
            Self::Scattered { rows, factors } => (rows[token] as usize, factors[token]),
        }
    }

    #[inline(always)]
    pub(super) fn adds(self) -> bool {
        !matches!(self, Self::Scaled(_))
    }
}

/// What a panel's total makes of its outputs.
#[inline(always)]
pub(super) fn result<S: Simd>(total: F<S>, factor: f32, adds: bool, out: &[f32]) -> F<S> {
    if adds { total.mul_add(F::splat(factor), F::load(out)) } else { total * factor }
}

/// The first `out.cols()` rows of `weights`.
pub(super) struct Task<'a> {
    pub weights: Weights<'a>,
    /// The matrix that comes next.
    pub then: &'a [u8],
    pub input: &'a Input,
    pub tokens: &'a [u32],
    pub out: Sheet<'a>,
    pub output: Output<'a>,
}

/// Decodes one row of a matrix.
#[inline(always)]
pub(crate) fn decode_row<S: Simd>(kind: BlockType, row: &[u8], into: &mut [f32]) {
    match Kernels::<S>::find(kind, false) {
        Some(kernels) => kernels.widener.decode_row(row, into),
        None => float::decode_row::<S>(kind, row, into),
    }
}

/// The parts of a product that are compiled for one quantized format.
struct Kernels<S: Simd> {
    widener: Widener<S>,
    multiply_one: fn(&mut Task, Quantized),
    add_tile: tiles::AddTile<S>,
}

impl<S: Simd> Kernels<S> {
    fn find(kind: BlockType, packed: bool) -> Option<Self> {
        match packed {
            true => with_packable!(kind, Q => Some(Self::of::<Packed<Q>>()), else None),
            false => with_format!(kind, Q => Some(Self::of::<Q>()), else None),
        }
    }

    fn of<Q: Format>() -> Self {
        let widener = Widener { unpack: panel::unpack::<S, Q>, encoding: Encoding::of::<Q>() };
        Self { widener, multiply_one: integer::multiply_one::<S, Q>, add_tile: tiles::add_tile::<S, Q::Class> }
    }
}

impl<'a> Task<'a> {
    #[inline(always)]
    pub fn run<S: Simd>(&mut self) {
        let Some(Kernels { widener, multiply_one, add_tile }) =
            Kernels::<S>::find(self.weights.kind, self.weights.packed)
        else {
            return self.run_floats::<S>();
        };
        match self.input.quantized(widener.encoding) {
            None => S::enable(
                #[inline(always)]
                || widener.multiply(self),
            ),
            Some(input) if self.tokens.len() == 1 => multiply_one(self, input),
            Some(input) => S::enable(
                #[inline(always)]
                || {
                    let (unpack, add_tile) = self.folded::<S>().unwrap_or((widener.unpack, add_tile));
                    tiles::multiply::<S>(self, input, unpack, add_tile);
                },
            ),
        }
    }

    /// The kernels of the [`Folded`] form of the weights, where there is one and it pays.
    #[inline(always)]
    fn folded<S: Simd>(&self) -> Option<(Unpack<S>, tiles::AddTile<S>)> {
        let unpack: Unpack<S> = match self.weights.kind {
            _ if !S::FOLDS || self.weights.packed || self.tokens.len() < FOLDING_TOKENS => return None,
            BlockType::IQ1_S => panel::unpack::<S, Folded<IQ1_S>>,
            BlockType::IQ1_M => panel::unpack::<S, Folded<IQ1_M>>,
            _ => return None,
        };
        Some((unpack, tiles::add_tile::<S, FoldedCodes>))
    }

    #[inline(always)]
    fn run_floats<S: Simd>(&mut self) {
        let many = self.tokens.len() >= MANY_TOKENS && !self.weights.precise && !self.input.is_exact();
        match self.input.paired(self.weights.kind) {
            Some(input) if many && S::DOTS_SHORTS => S::enable(
                #[inline(always)]
                || shorts::multiply::<S>(self, input),
            ),
            _ if many && self.weights.kind == BlockType::F32 => S::enable(
                #[inline(always)]
                || widened::multiply_transposed::<S>(self),
            ),
            _ => S::enable(
                #[inline(always)]
                || float::multiply::<S>(self),
            ),
        }
    }

    #[inline(always)]
    pub fn panel(&self) -> Panel<'a> {
        Panel { rows: self.weights.data, stride: self.weights.row_bytes() }
    }

    /// For a kernel that works on `rows` rows at a time.
    pub fn ahead(&self, rows: usize) -> Ahead {
        Ahead::new(self.weights.data, rows * self.panel().stride, self.then)
    }

    /// Puts out the totals of consecutive panels.
    #[inline(always)]
    pub fn write<S: Simd>(&mut self, token: usize, row: usize, totals: &[F<S>]) {
        let (place, factor) = self.output.place(token);
        for (&total, out) in totals.iter().zip(self.out.row(place)[row..].chunks_exact_mut(S::LANES)) {
            result(total, factor, self.output.adds(), out).store(out);
        }
    }
}

/// Room on the stack for two panels' running totals for each token.
pub(super) struct Totals<S: Simd>(pub [MaybeUninit<[F<S>; 2]>; TOKENS_AT_ONCE]);

impl<S: Simd> Totals<S> {
    #[inline(always)]
    pub fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; _])
    }

    #[inline(always)]
    pub fn zeroed(&mut self, tokens: usize) -> &mut [[F<S>; 2]] {
        for total in &mut self.0[..tokens] {
            total.write([F::splat(0.0); 2]);
        }
        // SAFETY: each was just written.
        unsafe { self.0[..tokens].assume_init_mut() }
    }
}
