//! Products of weight matrices with tokens' inputs, spread over the threads.

mod columns;
mod float;
mod input;
mod integer;
mod pack;
pub(crate) mod pairs;
mod panel;
mod shorts;
mod widened;

use std::mem::MaybeUninit;

use redlite_gguf::BlockType;

pub(crate) use columns::{multiply_columns, multiply_floats};
pub(crate) use input::Input;
pub(crate) use pack::{pack, packed_row_bytes};

use crate::formats::{Format, Packed, with_format, with_packable};
use crate::machine::Machine;
use crate::sheet::Sheet;
use crate::simd::{F, MAX_LANES, Simd, prefetch, with_simd};
use input::{Encoding, Quantized};
use panel::{Ahead, Panel};
use widened::Widener;

/// Kernels take rows in multiples of this, so matrices are padded to it.
pub(crate) const ROW_STEP: usize = 2 * MAX_LANES;
/// Tokens that share one decoding of the weights. Their inputs stay in the second-level cache.
pub(crate) const TOKENS_AT_ONCE: usize = 256;
/// From this many tokens on, weights of a float type are worth rearranging. A draft is shorter, and so has the bits of
/// decoding.
const MANY_TOKENS: usize = redlite_backend::MOST_CHECKED_TOKENS + 1;
/// Multiply-adds in a task: some microseconds, which dwarfs the cost of claiming it and still evens out the threads.
const TASK_WORK: usize = 1 << 18;
/// A small phase has smaller tasks, so that threads finish within about this fraction of one another.
const TASKS_PER_THREAD: usize = 16;

/// A matrix with a multiple of [`ROW_STEP`] rows.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub kind: BlockType,
    pub cols: usize,
    pub data: &'a [u8],
    /// Whether the data is [`Packed`] rather than as stored.
    pub packed: bool,
    /// Whether weights of a float type must give the same bits however many tokens there are, as the others do.
    pub precise: bool,
}

impl Weights<'_> {
    pub fn row_bytes(&self) -> usize {
        let packed = if self.packed { packed_row_bytes(self.kind, self.cols) } else { None };
        packed.unwrap_or(self.kind.bytes_for(self.cols))
    }
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    /// It is multiplied by this and stored.
    Scaled(f32),
    /// It is multiplied by this and added to what is there.
    Added(f32),
}

/// A matrix times some rows of an input.
pub(crate) struct Product<'a> {
    pub weights: Weights<'a>,
    pub input: &'a Input,
    /// Which rows of the input.
    pub tokens: &'a [u32],
    /// `[token][row of the matrix]`.
    pub out: Sheet<'a>,
}

/// One thread's share of a product: the first `out.cols()` rows of `weights`.
struct Task<'a> {
    weights: Weights<'a>,
    /// The matrix that comes next.
    then: &'a [u8],
    input: &'a Input,
    tokens: &'a [u32],
    out: Sheet<'a>,
    output: Output,
}

/// Computes products, all in one parallel phase.
pub(crate) fn multiply<'a>(machine: &Machine, products: impl IntoIterator<Item = Product<'a>>, output: Output) {
    multiply_beside(&mut || (), machine, products, output);
}

/// [`multiply`], where the calling thread runs an errand while the others begin.
pub(crate) fn multiply_beside<'a>(
    errand: &mut dyn FnMut(),
    machine: &Machine,
    products: impl IntoIterator<Item = Product<'a>>,
    output: Output,
) {
    let products: Vec<_> = products.into_iter().collect();
    let row_work = |product: &Product| product.weights.cols * product.tokens.len().min(TOKENS_AT_ONCE).div_ceil(4);
    let total: usize = products.iter().map(|product| row_work(product) * product.out.cols()).sum();
    let task_work = (total / (TASKS_PER_THREAD * machine.pool.threads())).min(TASK_WORK);
    let (mut products, mut tasks) = (products.into_iter().peekable(), Vec::new());
    while let Some(Product { weights, input, tokens, mut out }) = products.next() {
        assert_eq!(weights.cols, input.cols());
        let then = products.peek().map_or(weights.data, |next| next.weights.data);
        let row_bytes = weights.row_bytes();
        for tokens in tokens.chunks(tokens.len().div_ceil(tokens.len().div_ceil(TOKENS_AT_ONCE))) {
            let rows = (task_work / (weights.cols * tokens.len().div_ceil(4))).max(1).next_multiple_of(ROW_STEP);
            tasks.extend(out.take_rows(tokens.len()).into_columns(rows).map(|(row, out)| {
                let weights = Weights { data: &weights.data[row * row_bytes..], ..weights };
                Task { weights, then, input, tokens, out, output }
            }));
        }
    }
    machine.pool.for_each_beside(errand, tasks, |task| with_simd!(machine.isa, S => task.run::<S>()));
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
    add_tile: integer::AddTile<S>,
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
        Self { widener, multiply_one: integer::multiply_one::<S, Q>, add_tile: integer::add_tile::<S, Q::Class> }
    }
}

impl<'a> Task<'a> {
    #[inline(always)]
    fn run<S: Simd>(&mut self) {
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
                || integer::multiply_many::<S>(self, input, widener.unpack, add_tile),
            ),
        }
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
    fn panel(&self) -> Panel<'a> {
        Panel { rows: self.weights.data, stride: self.weights.row_bytes() }
    }

    /// For a kernel that works on `rows` rows at a time.
    fn ahead(&self, rows: usize) -> Ahead {
        Ahead::new(self.weights.data, rows * self.panel().stride, self.then)
    }

    /// Asks for the memory that [`Task::write`] will need for two panels.
    #[inline(always)]
    fn expect_write<S: Simd>(&mut self, token: usize, row: usize) {
        let out = self.out.row(token).as_ptr().wrapping_add(row);
        prefetch(out.cast());
        prefetch(out.wrapping_add(S::LANES).cast());
    }

    /// Puts out the totals of consecutive panels.
    #[inline(always)]
    fn write<S: Simd>(&mut self, token: usize, row: usize, totals: &[F<S>]) {
        for (&total, out) in totals.iter().zip(self.out.row(token)[row..].chunks_exact_mut(S::LANES)) {
            match self.output {
                Output::Scaled(factor) => (total * factor).store(out),
                Output::Added(factor) => total.mul_add(F::splat(factor), F::load(out)).store(out),
            }
        }
    }
}

/// Room on the stack for two panels' running totals for each token.
struct Totals<S: Simd>([MaybeUninit<[F<S>; 2]>; TOKENS_AT_ONCE]);

impl<S: Simd> Totals<S> {
    #[inline(always)]
    fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; _])
    }

    #[inline(always)]
    fn zeroed(&mut self, tokens: usize) -> &mut [[F<S>; 2]] {
        for total in &mut self.0[..tokens] {
            total.write([F::splat(0.0); 2]);
        }
        // SAFETY: each was just written.
        unsafe { self.0[..tokens].assume_init_mut() }
    }
}
