//! What the dispatches of all blocks share, and those of feed-forward blocks.
//!
//! Blocks are given by their number in the model.

use std::ops::Range;

use redlite_backend::StateId;
use redlite_gguf::BlockType;
use redlite_model::{Activation, ExpertTensor, Ffn, Moe, Op};
use wgpu::BindGroup;

use super::{Multiplication, Operand, Recorder, one_row, side_by_side};
use crate::experts::Landing;
use crate::kernel::{Epilogue, Form, Kernel, Product, Prologue, Routed, ShapeId, Tiles};
use crate::pools;
use crate::program::{Args, Dispatch, Early, Gate};
use crate::scratch::SHORT_STEP;
use crate::shader::FETCH_VECTORS;
use crate::weights::Placed;

/// The gate and up matrices of some experts, and their down matrices.
type Branch = [Vec<Operand>; 2];

impl Recorder<'_> {
    /// The buffer that has a block's short lists, and the shape of its kernels.
    pub(super) fn locate(&self, block: usize) -> (usize, ShapeId) {
        (self.weights.blocks[block].image, self.pipelines.library.shape_of(block))
    }

    /// What a product does to a block's input: with one stream, the norm with which the block's buffers start.
    fn input_prologue(&self) -> Prologue {
        if self.model.shape.residual_streams > 1 { Prologue::None } else { Prologue::Norm }
    }

    /// Multiplies a block's input.
    pub(super) fn project_in(&mut self, matrices: &[Placed], output: usize, stride: usize) {
        let operands = side_by_side(matrices, self.scratch.input, output, stride);
        self.multiply(Multiplication { prologue: self.input_prologue(), ..Multiplication::plain(operands) });
    }

    /// Adds the product of a block's last matrix to the residual streams.
    pub(super) fn project_out(&mut self, block: usize, input: usize, prologue: Prologue) {
        let (pieces, epilogue) = (&self.weights.blocks[block].output, Epilogue::add(self.model.blocks[block].scale));
        let operands = side_by_side(pieces, input, self.scratch.residual, self.model.shape.residual_width());
        self.multiply(Multiplication { prologue, epilogue, ..Multiplication::plain(operands) });
    }

    /// For a kernel that takes some tokens through a block's part of a state.
    pub(super) fn state_args(&self, block: usize, rows: Range<usize>) -> Args {
        let place = self.conversations.layout().in_state(block).start as u32;
        Args { first: rows.start as u32, place, ..Args::new(rows.len(), &[]) }
    }

    /// Copies a block's part of a state into another, and gives that one's binding.
    pub(super) fn snapshot(&mut self, block: usize, from: StateId, into: StateId) -> BindGroup {
        let (conversations, len) = (self.conversations, self.conversations.layout().numbers(block).len());
        let (args, into) = (self.state_args(block, 0..len), &conversations.state(into).as_memory);
        let copy = self.push(Kernel::Stream("snapshot"), self.locate(block).0, args, [len.div_ceil(256), 1, 1]);
        (copy.weights, copy.memory) = (conversations.state(from).as_weights.clone(), Some(into.clone()));
        into.clone()
    }

    pub fn ffn(&mut self, block: usize, ffn: &Ffn) {
        let (weights, scratch, width) = (&self.weights.blocks[block], self.scratch, ffn.width());
        let prologue = Prologue::Activate(ffn.activation);
        self.project_in(&weights.inputs, scratch.ffn_inner, 2 * width);
        if self.tokens > SHORT_STEP {
            return self.project_out(block, scratch.ffn_inner, prologue);
        }
        // As the prologue of a GEMV, it would be repeated by each of hundreds of workgroups.
        let parts = one_row(BlockType::F32, width, scratch.ffn_inner, scratch.ffn_activated);
        let kernel = Kernel::Product(Form::Activate, Product { parts, prologue, epilogue: Epilogue::STORE });
        self.push(kernel, weights.image, self.args(&[]), [width.div_ceil(256), self.tokens, 1]);
        self.project_out(block, scratch.ffn_activated, Prologue::None);
    }

    fn moe_args(&self, block: usize, at: &[u32]) -> Args {
        Args { place: self.model.moe_index(block) as u32, ..self.args(at) }
    }

    /// The first part of a MoE block: it reads its input and chooses the experts. If it `prefetches` it runs the next router too.
    pub fn route(&mut self, block: usize, moe: &Moe, prefetches: bool) -> Option<Early> {
        let (scratch, (image, id)) = (self.scratch, self.locate(block));
        let is_moe = |&next: &usize| prefetches && matches!(self.model.blocks[next].op, Op::Moe(_));
        let early = (block + 1..self.model.trunk().end).find(is_moe).map(|next| {
            self.read_streams(next);
            self.project_in(&self.weights.blocks[next].router, scratch.early_scores, moe.experts() + 1);
            let (number, top_k) = (self.model.moe_index(block), moe.router.top_k);
            match self.tokens <= SHORT_STEP {
                true => Early { moe: number + 1, width: scratch.most_ranked, at: scratch.ranked_of(number) },
                false => Early { moe: number + 1, width: top_k, at: scratch.chosen + self.tokens * top_k },
            }
        });
        self.read_streams(block);
        self.project_in(&self.weights.blocks[block].router, scratch.scores, moe.experts() + 1);
        let args = self.moe_args(block, &early.map_or([0; 2], |early| [early.at as u32, early.width as u32]));
        self.push(Kernel::Routing("choose", id), image, args, [self.tokens, 1 + usize::from(early.is_some()), 1]);
        early
    }

    /// For experts of some width, whose inner and outer values lie at these offsets.
    fn branch(&self, [inputs, output]: [&[Placed]; 2], width: usize, inner: usize, outer: usize) -> Branch {
        let hidden = self.model.shape.hidden;
        [side_by_side(inputs, self.scratch.input, inner, 2 * width), side_by_side(output, inner, outer, hidden)]
    }

    fn routed_branch(&self, block: usize, moe: &Moe) -> Branch {
        let (tensors, scratch, weights) = (moe.routed.tensors(), self.scratch, &self.weights.blocks[block]);
        let (offsets, _) = pools::offsets(tensors, false);
        let [gate, up, down] = std::array::from_fn(|matrix| {
            let ExpertTensor { kind, rows, cols, .. } = *tensors[matrix];
            Placed { image: weights.image, at: offsets[matrix] as u32, kind, rows, cols, terms: weights.routed[matrix] }
        });
        let mut branch = self.branch([&[gate, up], &[down]], down.cols, scratch.routed_inner, scratch.routed_outer);
        for (matrix, (part, _)) in branch.iter_mut().flatten().enumerate() {
            part.routed = Some(Routed { matrix, top_k: moe.router.top_k });
        }
        branch
    }

    fn feed_forward(&mut self, branch: Branch, activation: Activation, moe: usize, tiles: Tiles) {
        for (operands, prologue) in branch.into_iter().zip([self.input_prologue(), Prologue::Activate(activation)]) {
            self.multiply(Multiplication { prologue, moe, tiles, ..Multiplication::plain(operands) });
        }
    }

    /// The second part: it runs the chosen experts and the shared one.
    pub fn experts(&mut self, block: usize, moe: &Moe, landing: Option<Landing>, next: Option<Early>) {
        let (weights, scratch, (image, id)) = (&self.weights.blocks[block], self.scratch, self.locate(block));
        let (number, top_k) = (self.model.moe_index(block), moe.router.top_k);
        let mut routed = self.routed_branch(block, moe);
        if let Some(ffn) = moe.shared.as_ref().map(|shared| &shared.ffn) {
            let matrices = [&weights.inputs[..], &weights.output];
            let shared = self.branch(matrices, ffn.width(), scratch.shared_inner, scratch.shared_outer);
            if self.tokens <= SHORT_STEP && ffn.activation == moe.activation {
                routed.iter_mut().zip(shared).for_each(|(routed, shared)| routed.extend(shared));
            } else {
                self.feed_forward(shared, ffn.activation, number, Tiles::Narrow);
            }
        }
        let tiles = self.routed_tiles(&routed.concat());
        if self.groups_by_expert(top_k) {
            let [_, tile] = self.variant().gemm_tile(self.variant().numbers(&routed[0][0].0), tiles);
            self.push(Kernel::Routing("sort", id), image, self.args(&[tile as u32]), [1, 1, 1]);
        }
        let start = self.program.dispatches.len();
        let landing = landing.filter(|_| self.tokens <= SHORT_STEP);
        landing.iter().for_each(|landing| self.claim(block, moe, landing, next));
        let first = self.program.dispatches.len();
        self.feed_forward(routed, moe.activation, number, tiles);
        if let Some(Landing { mailbox, polls, share: Some(_), .. }) = &landing {
            let args = self.moe_args(block, &[*polls]);
            self.push(Kernel::Collect(id), image, args, [1, 1, 1]).memory = Some(mailbox.clone());
        }
        let (products, posts) =
            (first..self.program.dispatches.len(), landing.is_some_and(|landing| landing.polls > 0));
        self.program.gates.push(Gate { moe: number, top_k, start, products, posts, next });
    }

    /// Has a card find and fetch the experts that a short step lacks.
    fn claim(&mut self, block: usize, moe: &Moe, landing: &Landing, next: Option<Early>) {
        let ((image, id), share) = (self.locate(block), landing.share.unwrap_or_default());
        let (ranked, at) = next.map_or((0, 0), |next| (self.tokens * next.width, next.at));
        let [start, end, ranked, at] = [landing.spares.start, landing.spares.end, ranked, at].map(|word| word as u32);
        let words = [start, end, landing.polls, ranked, at, share.slope.to_bits(), share.offset.to_bits()];
        self.push(Kernel::Claim(id), image, self.moe_args(block, &words), [1, 1, 1]).memory =
            Some(landing.mailbox.clone());
        let fetch = self.fetch(moe, landing);
        self.program.dispatches.push(fetch);
    }

    /// The dispatch that copies a block's experts to a card, with a move for each pair of a token and an expert.
    pub fn fetch(&mut self, moe: &Moe, landing: &Landing) -> Dispatch {
        let ([_, up, down], end) = pools::offsets(moe.routed.tensors(), false);
        let args = self.args(&[up, down, end].map(|bytes| (bytes / 16) as u32));
        let vectors = (landing.slowdown * (end / 16) as f64) as usize;
        let grid = [vectors.div_ceil(FETCH_VECTORS).min(u16::MAX.into()), self.tokens * moe.router.top_k, 1];
        let (pipeline, memory) = (self.pipelines.number(Kernel::Fetch), Some(landing.to.clone()));
        Dispatch { pipeline, weights: landing.from.clone(), memory, args, grid, work: 0 }
    }

    /// The last part: it adds their results to the residual stream, with the next block's direction if it `steers`.
    pub fn combine(&mut self, block: usize, steers: bool) {
        let kernel = Kernel::Routing("combine", self.locate(block).1);
        self.for_each_float(kernel, block + usize::from(steers), self.model.shape.hidden, &[steers.into()]);
    }

    pub fn steer(&mut self, block: usize) {
        self.for_each_float(Kernel::Stream("steer"), block, self.model.shape.residual_width(), &[]);
    }

    fn for_each_float(&mut self, kernel: Kernel, block: usize, width: usize, at: &[u32]) {
        let grid = [width.div_ceil(64), self.tokens, 1];
        self.push(kernel, self.weights.blocks[block].image, self.args(at), grid);
    }
}
