//! Which kernel computes a product.
//!
//! The arithmetic follows from the type of the weights and the form of the inputs. The number of tokens only picks
//! among kernels that give the same bits.

use redlite_gguf::BlockType;

use super::groups::Encoding;
use super::input::Quantized;
use super::panel::{self, Unpack};
use super::task::Task;
use super::weights::Form;
use super::widened::Widener;
use super::{float, integer, shorts, singles, tiles};
use crate::formats::{
    Folded, FoldedCodes, Format, IQ1_M, IQ1_S, Packed, Woven, with_format, with_packable, with_weavable,
};
use crate::simd::Simd;

/// Up to this many tokens, writing decoded weights to memory costs more than a tile of them saves.
const FEW_TOKENS: usize = 4;
/// From this many tokens on, weights are worth [folding](Folded).
const FOLDING_TOKENS: usize = 4;

/// Decodes one row of a matrix.
#[inline(always)]
pub(crate) fn decode_row<S: Simd>(kind: BlockType, row: &[u8], into: &mut [f32]) {
    match Kernels::<S>::find(kind, Form::Stored) {
        Some(kernels) => kernels.widener.decode_row(row, into),
        None => float::decode_row::<S>(kind, row, into),
    }
}

type Gemv = fn(&mut Task, Quantized);

/// The parts of a product that are compiled for one quantized format.
struct Kernels<S: Simd> {
    widener: Widener<S>,
    gemv: Gemv,
    /// For [a few](FEW_TOKENS) tokens, where a strip can stay in registers while they pass.
    few: Option<Gemv>,
    add_tile: tiles::AddTile<S>,
}

impl<S: Simd> Kernels<S> {
    fn find(kind: BlockType, form: Form) -> Option<Self> {
        match form {
            Form::Stored => with_format!(kind, Q => Some(Self::of::<Q>()), else None),
            Form::Packed => with_packable!(kind, Q => Some(Self::of::<Packed<Q>>()), else None),
            Form::Woven => with_weavable!(kind, Q => Some(Self::of::<Woven<Q>>()), else None),
            Form::Paired => None,
        }
    }

    fn of<Q: Format>() -> Self {
        let widener = Widener { unpack: panel::unpack::<S, Q>, encoding: Encoding::of::<Q>() };
        let few = if const { S::REGISTERS >= 32 } { Some(integer::gemv::<S, Q, FEW_TOKENS> as Gemv) } else { None };
        Self { widener, gemv: integer::gemv::<S, Q, 1>, few, add_tile: tiles::add_tile::<S, Q::Class> }
    }
}

impl Task<'_> {
    #[inline(always)]
    pub fn run<S: Simd>(&mut self) {
        let Some(Kernels { widener, gemv, few, add_tile }) = Kernels::<S>::find(self.weights.kind, self.weights.form)
        else {
            return self.run_floats::<S>();
        };
        let direct = if self.tokens.len() == 1 { Some(gemv) } else { few.filter(|_| self.tokens.len() <= FEW_TOKENS) };
        match (self.input.quantized(widener.encoding), direct) {
            (None, _) => S::enable(
                #[inline(always)]
                || widener.multiply(self),
            ),
            (Some(input), Some(multiply)) => multiply(self, input),
            (Some(input), None) => S::enable(
                #[inline(always)]
                || {
                    let (unpack, add_tile) = self.folded::<S>().unwrap_or((widener.unpack, add_tile));
                    tiles::gemm::<S>(self, input, unpack, add_tile);
                },
            ),
        }
    }

    /// The kernels of the [`Folded`] form of the weights, where there is one and it pays.
    #[inline(always)]
    fn folded<S: Simd>(&self) -> Option<(Unpack<S>, tiles::AddTile<S>)> {
        let unpack: Unpack<S> = match self.weights.kind {
            _ if !S::FOLDS || self.weights.form == Form::Packed || self.tokens.len() < FOLDING_TOKENS => return None,
            BlockType::IQ1_S => panel::unpack::<S, Folded<IQ1_S>>,
            BlockType::IQ1_M => panel::unpack::<S, Folded<IQ1_M>>,
            _ => return None,
        };
        Some((unpack, tiles::add_tile::<S, FoldedCodes>))
    }

    #[inline(always)]
    fn run_floats<S: Simd>(&mut self) {
        match self.input.paired(self.weights.kind) {
            Some(input) if S::DOTS_SHORTS => S::enable(
                #[inline(always)]
                || shorts::multiply::<S>(self, input),
            ),
            _ if self.weights.kind == BlockType::F32 && !self.input.is_exact() => S::enable(
                #[inline(always)]
                || singles::multiply::<S>(self),
            ),
            _ => S::enable(
                #[inline(always)]
                || float::multiply::<S>(self),
            ),
        }
    }
}
