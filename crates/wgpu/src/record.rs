//! Turns a step into dispatches: here its products and its two ends, and in its modules what lies between.

mod attention;
mod blocks;
mod delta_net;
mod gemm;
mod hyper;
mod ngrams;

use std::ops::Range;

use redlite_backend::StepLayout;
use redlite_gguf::BlockType;
use redlite_model::Model;
use wgpu::BindGroup;

use crate::conversations::Conversations;
use crate::kernel::{Epilogue, Form, Kernel, Numbers, Part, Product, Prologue, Terms, Tiles, Variant};
use crate::program::{Args, Dispatch, MOST_WORK, Pipelines, Program};
use crate::scratch::{SHORT_STEP, Scratch};
use crate::weights::{Placed, Weights};

/// Routed experts take a grouped GEMM once each has this many tokens on average.
const GEMM_TOKENS_PER_EXPERT: usize = 2;
/// Multiply-adds in one dispatch of a dense GEMM: still inside a watchdog's time, yet enough to fill a large GPU.
pub const MOST_GEMM_WORK: u64 = 4 * MOST_WORK;

/// A part of a product, and where its weights are.
pub type Operand = (Part, Placed);

/// Matrices, and what they are applied to.
pub struct Multiplication {
    pub operands: Vec<Operand>,
    pub prologue: Prologue,
    /// The address of the norm's weights in each operand's buffer, if the prologue has one.
    pub norm: u32,
    pub epilogue: Epilogue,
    /// The number of the MoE block that routed operands belong to.
    pub moe: usize,
    /// Those into which the tokens have been sorted for them.
    pub tiles: Tiles,
}

impl Multiplication {
    /// Of inputs as they are.
    pub fn plain(operands: Vec<Operand>) -> Self {
        Self { operands, prologue: Prologue::None, norm: 0, epilogue: Epilogue::STORE, moe: 0, tiles: Tiles::Narrow }
    }

    /// Of some of its operands.
    fn product(&self, operands: &[Operand]) -> Product {
        Product {
            parts: operands.iter().map(|operand| operand.0).collect(),
            prologue: self.prologue,
            epilogue: self.epilogue,
        }
    }
}

/// Matrices that take one input, and whose outputs lie side by side.
pub fn side_by_side(matrices: &[Placed], input: usize, mut output: usize, output_stride: usize) -> Vec<Operand> {
    let operand = |&placed: &Placed| {
        let Placed { kind, rows, cols, terms, .. } = placed;
        output += rows;
        (Part { kind, rows, cols, slices: 1, terms, routed: None, input, output: output - rows, output_stride }, placed)
    };
    matrices.iter().map(operand).collect()
}

/// For a kernel that has no matrix, or only one row of it at a time.
fn one_row(kind: BlockType, cols: usize, input: usize, output: usize) -> Vec<Part> {
    let terms = Terms::default();
    vec![Part { kind, rows: 1, cols, slices: 1, terms, routed: None, input, output, output_stride: cols }]
}

/// Rows of a table, one for each token, and where in the floats their copies go.
#[derive(Clone, Copy)]
struct Rows {
    kind: BlockType,
    cols: usize,
    scale: f32,
    copies: usize,
    output: usize,
}

/// Records dispatches for the first `tokens` rows.
pub struct Recorder<'a> {
    pub model: &'a Model,
    pub scratch: &'a Scratch,
    pub weights: &'a Weights,
    /// By [`Placed::image`].
    pub groups: &'a [BindGroup],
    /// The rows of tables that the host has gathered.
    pub gathered: &'a BindGroup,
    pub conversations: &'a Conversations,
    pub step: &'a StepLayout,
    pub pipelines: &'a mut Pipelines,
    pub program: &'a mut Program,
    pub tokens: usize,
    pub most_gemm_work: u64,
}

impl Recorder<'_> {
    fn push(&mut self, kernel: Kernel, image: usize, args: Args, grid: [usize; 3]) -> &mut Dispatch {
        let (pipeline, weights) = (self.pipelines.number(kernel), self.groups[image].clone());
        self.program.dispatches.push(Dispatch { pipeline, weights, memory: None, args, grid, work: 0 });
        self.program.dispatches.last_mut().expect("one was just added")
    }

    fn args(&self, at: &[u32]) -> Args {
        Args::new(self.tokens, at)
    }

    fn variant(&self) -> Variant {
        self.pipelines.library.variant
    }

    fn groups_by_expert(&self, top_k: usize) -> bool {
        self.tokens > SHORT_STEP && self.tokens * top_k >= GEMM_TOKENS_PER_EXPERT * self.model.experts_per_moe()
    }

    /// In a short step, one dispatch for each buffer of weights. A long one's operands are all dense or all routed.
    pub fn multiply(&mut self, all: Multiplication) {
        let share_a_buffer = |a: &Operand, b: &Operand| a.1.image == b.1.image;
        let routed = all.operands.iter().find_map(|operand| operand.0.routed);
        if self.tokens <= SHORT_STEP || routed.is_some_and(|routed| !self.groups_by_expert(routed.top_k)) {
            for some in all.operands.chunk_by(share_a_buffer) {
                let together = if self.tokens > 1 { self.pipelines.library.gemv_tokens(&all.product(some)) } else { 1 };
                let batches = self.tokens.div_ceil(together);
                self.product(Form::Gemv { several: together > 1 }, &all, some, |blocks| [blocks, batches, 1]);
            }
            return;
        }
        for numbers in [Numbers::Halves, Numbers::Bytes, Numbers::Floats] {
            let takes = |operand: &&Operand| self.variant().numbers(&operand.0) == numbers;
            let operands: Vec<_> = all.operands.iter().filter(takes).copied().collect();
            let Some(&first) = operands.first() else { continue };
            self.pack(&all, first, numbers);
            operands.chunk_by(share_a_buffer).for_each(|some| self.gemm(numbers, &all, some));
        }
    }

    fn pack(&mut self, all: &Multiplication, (part, placed): Operand, numbers: Numbers) {
        // It knows only the input, so that products of every format share it.
        let parts = one_row(BlockType::F32, part.cols, part.input, 0);
        let product = Product { parts, prologue: all.prologue, epilogue: Epilogue::STORE };
        let rows_per_token = part.routed.filter(|routed| routed.matrix == 2).map_or(1, |routed| routed.top_k);
        let mut args = self.args(&[]);
        args.at[7] = all.norm;
        self.push(Kernel::Product(Form::Pack(numbers), product), placed.image, args, [rows_per_token, self.tokens, 1]);
    }

    /// `grid` is given the workgroups that all the operands' rows take.
    fn product(
        &mut self,
        form: Form,
        all: &Multiplication,
        operands: &[Operand],
        grid: impl Fn(usize) -> [usize; 3],
    ) -> &mut Dispatch {
        let mut args = Args { place: all.moe as u32, ..self.args(&[]) };
        args.at.iter_mut().zip(operands).for_each(|(at, operand)| *at = operand.1.at);
        args.at[7] = all.norm;
        let product = all.product(operands);
        let (grid, work) = (grid(self.pipelines.library.workgroups(form, &product).sum()), work(operands, self.tokens));
        let dispatch = self.push(Kernel::Product(form, product), operands[0].1.image, args, grid);
        dispatch.work = work;
        dispatch
    }

    /// Decodes the gathered rows of some tokens, from byte `at` on.
    fn decode(&mut self, Rows { kind, cols, scale, copies, output }: Rows, at: usize, tokens: Range<usize>) {
        let parts = vec![Part { rows: copies, output_stride: copies * cols, ..one_row(kind, cols, 0, output)[0] }];
        let product = Product { parts, prologue: Prologue::None, epilogue: Epilogue::store(scale) };
        let args = Args { first: tokens.start as u32, ..self.args(&[at as u32]) };
        self.push(Kernel::Product(Form::Embed, product), 0, args, [tokens.len(), 1, 1]).weights = self.gathered.clone();
    }

    /// Sets some tokens' residual streams to their embeddings, which are gathered from byte `at` on and have a `scale`.
    pub fn embed(&mut self, at: usize, tokens: Range<usize>, scale: f32) {
        let (shape, kind, output) = (self.model.shape, self.model.embedding.kind, self.scratch.residual);
        let (scale, copies) = (scale * shape.scales.embedding, shape.residual_streams);
        self.decode(Rows { kind, cols: shape.hidden, scale, copies, output }, at, tokens);
    }

    /// Replaces the embeddings by their join with the hidden states that the host has written, stream by stream.
    pub fn join(mut self) {
        let (pieces, scratch) = (&self.weights.join, self.scratch);
        self.tokens *= self.model.shape.residual_streams;
        self.push(Kernel::Stream("pair"), pieces[0].image, self.args(&[0]), [self.tokens, 1, 1]);
        let operands = side_by_side(pieces, scratch.paired, scratch.residual, self.model.shape.hidden);
        self.multiply(Multiplication::plain(operands));
    }

    /// The logits and their peaks, where `tokens` counts the output rows.
    pub fn head(&mut self) {
        let (shape, weights, scratch) = (self.model.shape, self.weights, self.scratch);
        let (pieces, which) = (&weights.head, usize::from(self.step.is_mtp));
        let (norm, mut prologue) = (weights.head_norms[which], Prologue::PickAndNorm);
        if let Some(hyper) = weights.head_hypers.get(which) {
            let grid = [shape.residual_width().div_ceil(256), self.tokens, 1];
            self.push(Kernel::Hyper("pick"), pieces[0].image, self.args(&[]), grid);
            self.mix_streams(hyper, scratch.picked, norm);
            prologue = Prologue::None;
        }
        let (operands, epilogue) =
            (side_by_side(pieces, scratch.input, scratch.work, shape.vocab), Epilogue::store(shape.scales.logits));
        self.multiply(Multiplication { prologue, norm, epilogue, ..Multiplication::plain(operands) });
        let grid = [self.scratch.columns.div_ceil(64), self.tokens, 1];
        self.push(Kernel::Stream("peaks"), pieces[0].image, self.args(&[]), grid);
        self.program.outputs = self.tokens;
    }
}

/// In multiply-adds.
fn work(operands: &[Operand], tokens: usize) -> u64 {
    operands.iter().map(|(part, _)| (part.rows * part.cols * part.uses() * tokens) as u64).sum()
}
