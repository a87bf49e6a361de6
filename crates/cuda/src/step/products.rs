//! The launches of dense matrix products.

use redlite_backend::Result;

use super::{Encoder, Loaded, ROW_THREADS};
use crate::abi::{Arrange, FEW_TOKENS, Grouped, MMA_TOKENS, Norm, Product, Ptr, STEP_COLS};
use crate::driver::{Kernel, LaunchConfig};
use crate::geometry::{MOST_WHOLE_COLS, SLICE_COLS};
use crate::queue::Release;
use crate::stored::{Stored, columns, joined};
use crate::weights::BlockWeights;

const RMS_NORM: Kernel<Norm> = Kernel::paired("rms_norm");
const GEMV: Kernel<Product> = Kernel::paired("gemv");
const GEMV_GENERAL: Kernel<Product> = Kernel::new("gemv_general");
/// For up to 2 and 4 tokens in a block, with the bits of one.
const GEMV_FEW: [Kernel<Product>; 2] = [Kernel::new("gemv_2"), Kernel::new("gemv_4")];
/// For up to 8, 16 and 32 tokens in a block.
const GEMV_BATCH: [Kernel<Product>; 3] = [Kernel::new("gemv_8"), Kernel::new("gemv_16"), Kernel::new("gemv_32")];
pub const GROUPED_GEMM: Kernel<Grouped> = Kernel::new("grouped_gemm");
pub const GEMM: Kernel<Product> = Kernel::new("gemm");
pub const WARPGROUP_GEMM: Kernel<Product> = Kernel::new("warpgroup_gemm");
const ARRANGE: Kernel<Arrange> = Kernel::new("arrange");

/// The input of a dense product.
#[derive(Clone, Copy)]
pub enum Operand {
    Activations(Ptr<u8>),
    /// The residual stream, or the listed rows of it, normed with these weights.
    Normed {
        weights: Ptr<f32>,
        rows: Ptr<i32>,
    },
}

/// Matrices with one input, whose outputs go side by side.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    pub matrices: &'a [Stored],
    pub tokens: usize,
    pub input: Operand,
    pub output: Ptr<f32>,
    pub scale: f32,
    pub add: bool,
    pub release: Release,
    /// Whether to keep its blocks on different multiprocessors.
    pub alone: bool,
    /// Whether later kernels read the normed input too.
    pub keeps_input: bool,
}

impl<'a> Dense<'a> {
    /// A plain product, which replaces its output.
    pub fn new(matrices: &'a [Stored], tokens: usize, input: Operand, output: Ptr<f32>) -> Self {
        let release = Release::Early;
        Self { matrices, tokens, input, output, scale: 1.0, add: false, release, alone: false, keeps_input: false }
    }
}

impl Encoder<'_> {
    /// The product with which a block begins: of the residual stream through its norm, into the scratch's `projected`.
    pub(super) fn opening<'m>(&mut self, block: &BlockWeights, matrices: &'m [Stored]) -> Result<Dense<'m>> {
        let (scratch, tokens) = (&self.loaded.scratch, self.outline.tokens);
        let input = match std::mem::take(&mut self.normed) {
            true => Operand::Activations(scratch.normed),
            false => self.read_streams(block.norm, &block.hyper, Ptr::NULL, tokens)?,
        };
        Ok(Dense::new(matrices, tokens, input, scratch.projected))
    }

    /// The activations that a product reads, normed first if they are not yet.
    fn activations(&mut self, input: Operand, tokens: usize) -> Result<Ptr<u8>> {
        match input {
            Operand::Activations(input) => Ok(input),
            Operand::Normed { weights, rows } => {
                let norm = self.norm(weights, rows, self.loaded.scratch.normed);
                self.queue.launch(
                    RMS_NORM,
                    LaunchConfig::new([tokens, 1, 1], self.norm_threads()),
                    Release::Early,
                    &norm,
                )?;
                Ok(norm.output)
            }
        }
    }

    /// The GEMV that serves some matrices. Exact runs have one for all.
    pub(super) fn gemv_for(&self, matrices: &[Stored], has_biases: bool) -> Kernel<Product> {
        let is_plain = !has_biases && matrices.iter().all(|matrix| matrix.scales.0 == 0);
        if is_plain || self.loaded.geometry.exact { GEMV } else { GEMV_GENERAL }
    }

    /// Arranges a matrix's input for the warpgroups' GEMM, and gives it with its stride.
    pub(super) fn arrange(&mut self, input: Ptr<u8>, matrix: &Stored, tokens: usize) -> Result<(Ptr<u8>, i32)> {
        let (output, stride) = (self.loaded.scratch.arranged, matrix.cols.next_multiple_of(STEP_COLS));
        let config = LaunchConfig::new([(stride / 8).div_ceil(ROW_THREADS), tokens, 1], ROW_THREADS);
        let arrange = Arrange { input, output, input_stride: matrix.stride as i32, cols: matrix.cols as i32 };
        self.queue.launch(ARRANGE, config, Release::Early, &arrange).map(|()| (output, stride as i32))
    }

    pub fn dense(&mut self, dense: Dense) -> Result<()> {
        let Dense { tokens, scale, release, .. } = dense;
        let matrices = &joined(dense.matrices)[..];
        let Loaded { geometry, scratch, .. } = self.loaded;
        let (input_stride, output_stride) = (matrices[0].stride as i32, columns(matrices)[matrices.len()] as i32);
        let (output, add) = (dense.output.cast(), dense.add.into());
        if let Some(cut) = geometry.warpgroup_dense(matrices, tokens) {
            let input = self.activations(dense.input, tokens)?;
            let (input, input_stride) = self.arrange(input, &matrices[0], tokens)?;
            let product = Product { input, input_stride, output, output_stride, scale, add, ..cut.product };
            return self.queue.launch(WARPGROUP_GEMM, cut.config, release, &product);
        }
        let packed = geometry.packed(matrices, tokens);
        if let Some(cut) = geometry.grouped_dense(matrices, tokens).filter(|_| packed.is_none()) {
            let (input, output_bytes) = (self.activations(dense.input, tokens)?, 4 * output_stride);
            let grouped = Grouped { input, input_stride, output, output_bytes, scale, add, ..cut.grouped };
            return self.queue.launch(GROUPED_GEMM, cut.config, release, &grouped);
        }
        let (kernel, cut, can_norm) = match geometry.gemm_dense(matrices, tokens).filter(|_| packed.is_none()) {
            Some(cut) => (GEMM, cut, false),
            None if matrices[0].cols > MOST_WHOLE_COLS => return self.in_slices(dense),
            None => {
                let cut = packed.or_else(|| geometry.gemv(matrices, tokens, dense.alone));
                let cut = cut.expect("a token's inputs and a tile of any type fit shared memory");
                let kernel = match cut.product.block_tokens as usize {
                    1 => self.gemv_for(matrices, false),
                    size if tokens <= FEW_TOKENS => GEMV_FEW[size / FEW_TOKENS],
                    size => GEMV_BATCH[size.div_ceil(MMA_TOKENS).next_power_of_two().ilog2() as usize],
                };
                (kernel, cut, cut.can_norm())
            }
        };
        let (partial, arrivals) = (scratch.partial, scratch.arrivals);
        let mut product = Product { input_stride, output, output_stride, partial, arrivals, scale, add, ..cut.product };
        match dense.input {
            Operand::Normed { weights, rows } if can_norm => {
                product.norm = self.norm(weights, rows, if dense.keeps_input { scratch.normed } else { Ptr::NULL })
            }
            input => product.input = self.activations(input, tokens)?,
        }
        self.queue.launch(kernel, cut.config, release, &product)
    }

    /// A launch for each slice of the columns, which adds to those before it.
    fn in_slices(&mut self, whole: Dense) -> Result<()> {
        let input = self.activations(whole.input, whole.tokens)?;
        for (index, first) in (0..whole.matrices[0].cols).step_by(SLICE_COLS).enumerate() {
            let slices: Vec<_> = whole.matrices.iter().map(|matrix| matrix.slice(first, SLICE_COLS)).collect();
            self.dense(Dense {
                matrices: &slices,
                input: Operand::Activations(input.at(first * self.loaded.geometry.activation_bytes())),
                add: whole.add || index > 0,
                // Every other one is alone, so that each finds room to copy its weights beside the one before.
                alone: whole.alone == index.is_multiple_of(2),
                ..whole
            })?;
        }
        Ok(())
    }
}
