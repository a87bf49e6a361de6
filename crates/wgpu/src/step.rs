//! Turns the operations of a step into dispatches.

use std::ops::Range;

use redlite_backend::{Branches, PAGE_TOKENS, Snapshot, StateId};
use redlite_model::{ExpertTensor, Model};
use wgpu::BindGroup;

use crate::conversations::Conversations;
use crate::experts::Landing;
use crate::pools;
use crate::program::{Args, Dispatch, Pipelines};
use crate::run::{Gate, MOST_WORK, Program};
use crate::scratch::{ATTENTION_PIECES, MOST_SPLITS, SHORT_STEP, Scratch};
use crate::shader::{FETCH_VECTORS, Form, Input, Kernel, Numbers, Output, Part, Product, Variant, heads_together};
use crate::weights::{HeadPiece, Join, LayerWeights, Placed};

/// A routed product takes the wide kernel once an expert has this many tokens on average.
const WIDE_TOKENS_PER_EXPERT: usize = 2;
/// Without cooperative matrices, attention's multiply-adds take several times as long as a product's.
const ATTENTION_COST: u64 = 4;

/// What is kept of a [`redlite_backend::Span`].
pub struct Span {
    /// Its tokens' rows in the residual stream.
    pub rows: Range<usize>,
    pub position: usize,
    pub state: StateId,
    pub snapshots: Vec<Snapshot>,
}

/// Matrices with their addresses, and what they are applied to.
pub struct Multiplication {
    pub parts: Vec<(Part, u32)>,
    pub input: Input,
    /// The address of the norm's weights, if the input is normed.
    pub norm: u32,
    pub output: Output,
}

/// Matrices that take one input, and whose outputs lie side by side.
pub fn side_by_side(matrices: &[Placed], source: usize, mut output: usize, output_stride: usize) -> Vec<(Part, u32)> {
    let part = |&Placed { at, kind, rows, cols }: &Placed| {
        output += rows;
        (Part { kind, rows, cols, routed: None, source, output: output - rows, output_stride }, at)
    };
    matrices.iter().map(part).collect()
}

/// Records the dispatches of one operation.
pub struct Recorder<'a> {
    pub model: &'a Model,
    pub scratch: &'a Scratch,
    pub pipelines: &'a mut Pipelines,
    pub program: &'a mut Program,
    /// The weights that the operation uses.
    pub weights: &'a BindGroup,
    pub layer: usize,
    pub tokens: usize,
}

impl Recorder<'_> {
    fn push(&mut self, kernel: Kernel, args: Args, grid: [usize; 3]) -> &mut Dispatch {
        let (pipeline, weights) = (self.pipelines.number(kernel), self.weights.clone());
        self.program.dispatches.push(Dispatch { pipeline, weights, memory: None, args, grid, work: 0 });
        self.program.dispatches.last_mut().expect("one was just added")
    }

    fn args(&self, at: &[u32]) -> Args {
        Args::new(self.layer, self.tokens, at)
    }

    fn variant(&self) -> Variant {
        self.pipelines.library.variant
    }

    fn routes_widely(&self) -> bool {
        let shape = self.model.shape;
        self.tokens > SHORT_STEP && self.tokens * shape.top_k >= WIDE_TOKENS_PER_EXPERT * shape.experts
    }

    /// One dispatch in a short step. In a long one the parts are all dense or all routed.
    pub fn multiply(&mut self, all: Multiplication) {
        let is_routed = all.parts.iter().any(|part| part.0.routed.is_some());
        if self.tokens <= SHORT_STEP || (is_routed && !self.routes_widely()) {
            return self.product(Form::Narrow, &all, &all.parts, self.tokens);
        }
        for numbers in [Numbers::Halves, Numbers::Bytes, Numbers::Floats] {
            let parts: Vec<_> =
                all.parts.iter().filter(|part| self.variant().numbers(&part.0) == numbers).copied().collect();
            let Some(&(first, _)) = parts.first() else { continue };
            let (shape, tile) = (self.model.shape, numbers.tile_tokens());
            let pairs = self.tokens * shape.top_k;
            let tiles = if is_routed { pairs / tile + shape.experts.min(pairs) } else { self.tokens.div_ceil(tile) };
            self.pack(&all, first, numbers);
            self.product(Form::Wide(numbers), &all, &parts, tiles);
        }
    }

    fn pack(&mut self, all: &Multiplication, Part { cols, source, routed, .. }: Part, numbers: Numbers) {
        // It knows only the input, so that products of every format share it.
        let kind = redlite_gguf::BlockType::F32;
        let part = Part { kind, rows: 1, cols, routed: None, source, output: 0, output_stride: 0 };
        let product = Product { parts: vec![part], input: all.input, output: Output::Plain };
        let (mut args, rows_per_token) = (self.args(&[]), if routed == Some(2) { self.model.shape.top_k } else { 1 });
        args.at[7] = all.norm;
        self.push(Kernel::Product(Form::Pack(numbers), product), args, [rows_per_token, self.tokens, 1]);
    }

    fn product(&mut self, form: Form, all: &Multiplication, parts: &[(Part, u32)], height: usize) {
        let (top_k, mut args) = (self.model.shape.top_k, self.args(&[]));
        args.at.iter_mut().zip(parts).for_each(|(at, part)| *at = part.1);
        args.at[7] = all.norm;
        let product =
            Product { parts: parts.iter().map(|part| part.0).collect(), input: all.input, output: all.output };
        let weights: usize =
            product.parts.iter().map(|part| part.rows * part.cols * part.routed.map_or(1, |_| top_k)).sum();
        let (width, work) = (self.pipelines.library.workgroups(form, &product).sum(), (weights * self.tokens) as u64);
        self.push(Kernel::Product(form, product), args, [width, height, 1]).work = work;
    }

    /// Decodes the rows that are bound as the weights into the residual stream.
    pub fn embed(&mut self) {
        let (kind, cols, output) = (self.model.embedding.kind, self.model.shape.hidden, self.scratch.residual);
        let part = Part { kind, rows: 1, cols, routed: None, source: 0, output, output_stride: cols };
        let product = Product { parts: vec![part], input: Input::Plain, output: Output::Embedding };
        self.push(Kernel::Product(Form::Embed, product), self.args(&[]), [self.tokens, 1, 1]);
    }

    /// Replaces the embeddings by their join with the hidden states that the host has written.
    pub fn join(&mut self, Join { embedding_norm, matrix }: Join) {
        self.push(Kernel::Ends("pair"), self.args(&[embedding_norm]), [self.tokens, 1, 1]);
        let parts = side_by_side(&[matrix], self.scratch.paired, self.scratch.residual, matrix.rows);
        self.multiply(Multiplication { parts, input: Input::Plain, norm: 0, output: Output::Plain });
    }

    fn project_in(&mut self, weights: &LayerWeights, stride: usize) {
        let parts = side_by_side(&weights.projections, self.scratch.residual, self.scratch.projected, stride);
        self.multiply(Multiplication { parts, input: Input::Normed, norm: weights.mixer_norm, output: Output::Plain });
    }

    fn project_out(&mut self, weights: &LayerWeights) {
        let parts = side_by_side(&[weights.output], self.scratch.mixed, self.scratch.residual, weights.output.rows);
        self.multiply(Multiplication { parts, input: Input::Plain, norm: 0, output: Output::Branch });
    }

    pub fn delta_net(&mut self, weights: &LayerWeights, spans: &[Span], conversations: &Conversations) {
        let net = self.model.shape.delta_net;
        let args = Args::new(self.model.mixer_index(self.layer), self.tokens, &weights.lists);
        self.project_in(weights, Scratch::delta_net_stride(self.model));
        for span in spans {
            let (state, mut done) = (conversations.state(span.state), 0);
            let stops = span.snapshots.iter().map(|snapshot| (snapshot.after, Some(snapshot.into)));
            for (stop, snapshot) in stops.chain([(span.rows.len(), None)]) {
                let count = stop - done;
                let args = Args { first: (span.rows.start + done) as u32, count: count as u32, ..args };
                if count > 0 {
                    let grids = [[net.channels() / net.dim, count, 1], [net.dim / 32, net.value_heads, 1]];
                    for (entry, grid) in ["convolve", "recur"].into_iter().zip(grids) {
                        let dispatch = self.push(Kernel::DeltaNet(entry), args, grid);
                        dispatch.memory = Some(state.as_memory.clone());
                        dispatch.work = (2 * count * net.state_len()) as u64;
                    }
                }
                if let Some(into) = snapshot {
                    let copy = self.push(Kernel::DeltaNet("snapshot"), args, [net.state_len().div_ceil(256), 1, 1]);
                    copy.weights = state.as_weights.clone();
                    copy.memory = Some(conversations.state(into).as_memory.clone());
                }
                done = stop;
            }
        }
        self.push(Kernel::DeltaNet("gate"), args, [net.value_heads, self.tokens, 1]);
        self.project_out(weights);
    }

    pub fn attention(&mut self, weights: &LayerWeights, spans: &[Span], conversations: &Conversations) {
        let shape = self.model.shape.attention;
        let pages = conversations.pages(self.model.mixer_index(self.layer));
        self.project_in(weights, Scratch::attention_stride(self.model));
        let grid = [shape.heads + 2 * shape.kv_heads, self.tokens, 1];
        self.push(Kernel::Attention("prepare"), self.args(&weights.lists), grid).memory = Some(pages.clone());

        // Rounded, so that one token's dispatches are nearly always those of the last.
        let longest =
            spans.iter().map(|span| span.position + span.rows.len()).fold(1024, usize::max).next_power_of_two();
        let (kernel, run, cost) = match self.variant().flash_tokens(self.model) {
            Some(run) => (Kernel::Flash, run, 1),
            None => (Kernel::Attention("attend"), 1, ATTENTION_COST),
        };
        let work = cost * (2 * shape.query_width() * longest) as u64;
        let at_once = ((MOST_WORK / work) as usize / run).max(1) * run;
        for first in (0..self.tokens).step_by(at_once) {
            let count = at_once.min(self.tokens - first);
            let splits = (ATTENTION_PIECES / count).clamp(1, MOST_SPLITS.min(longest / PAGE_TOKENS));
            let is_gated = weights.projections.len() > 3;
            let args = Args { first: first as u32, ..self.args(&[splits as u32, is_gated.into()]) };
            let grid = [shape.heads / heads_together(self.model), count, splits];
            let attend = self.push(kernel.clone(), args, grid);
            (attend.memory, attend.work) = (Some(pages.clone()), work * count as u64);
            self.push(Kernel::Attention("join"), args, [shape.heads, count, 1]);
        }
        self.project_out(weights);
    }

    pub fn route(&mut self, weights: &LayerWeights) {
        let stride = self.model.shape.experts + 1;
        let parts = side_by_side(&weights.routers, self.scratch.residual, self.scratch.scores, stride);
        self.multiply(Multiplication { parts, input: Input::Normed, norm: weights.moe_norm, output: Output::Plain });
        self.push(Kernel::Routing("choose"), self.args(&[]), [self.tokens, 1, 1]);
    }

    /// The gate, up and down parts of experts whose inner and outer values lie at these offsets.
    fn expert_parts(&self, matrices: [Placed; 3], inner: usize, outer: usize) -> Vec<(Part, u32)> {
        let mut parts = side_by_side(&matrices[..2], self.scratch.residual, inner, 2 * matrices[0].rows);
        parts.extend(side_by_side(&matrices[2..], inner, outer, matrices[2].rows));
        parts
    }

    /// Runs the experts of one or both branches together.
    fn feed_forward(&mut self, branches: &[&Vec<(Part, u32)>], norm: u32) {
        let parts = branches.iter().flat_map(|parts| &parts[..2]).copied().collect();
        self.multiply(Multiplication { parts, input: Input::Normed, norm, output: Output::Plain });
        let parts = branches.iter().map(|parts| parts[2]).collect();
        self.multiply(Multiplication { parts, input: Input::Gated, norm: 0, output: Output::Plain });
    }

    pub fn experts(&mut self, weights: &LayerWeights, branches: Branches, landing: Option<Landing>) {
        let scratch = self.scratch;
        let shared = weights.shared.filter(|_| branches != Branches::Routed);
        let shared = shared.map(|matrices| self.expert_parts(matrices, scratch.shared_inner, scratch.shared_outer));
        let is_routed = branches != Branches::Shared;
        let fused = shared.as_ref().filter(|_| is_routed && self.tokens <= SHORT_STEP);
        if let Some(shared) = shared.as_ref().filter(|_| fused.is_none()) {
            self.feed_forward(&[shared], weights.moe_norm);
        }
        if is_routed {
            let tensors = self.model.layers[self.layer].moe.routed.tensors();
            let (offsets, bytes) = pools::offsets(tensors, false);
            let matrices = std::array::from_fn(|matrix| {
                let ExpertTensor { kind, rows, cols, .. } = *tensors[matrix];
                Placed { at: offsets[matrix] as u32, kind, rows, cols }
            });
            let mut routed = self.expert_parts(matrices, scratch.routed_inner, scratch.routed_outer);
            routed.iter_mut().enumerate().for_each(|(matrix, part)| part.0.routed = Some(matrix));
            if self.routes_widely() {
                let tile = self.variant().numbers(&routed[0].0).tile_tokens();
                self.push(Kernel::Routing("sort"), self.args(&[tile as u32]), [1, 1, 1]);
            }
            let start = self.program.dispatches.len();
            if let Some(Landing { from, to, spares }) = landing.filter(|_| self.tokens <= SHORT_STEP) {
                let vectors = bytes as usize / 16;
                let args = self.args(&[spares.start, spares.end, vectors].map(|word| word as u32));
                let grid = [vectors.div_ceil(FETCH_VECTORS), self.tokens * self.model.shape.top_k, 1];
                let fetch = self.push(Kernel::Fetch, args, grid);
                (fetch.weights, fetch.memory) = (from, Some(to));
            }
            self.feed_forward(&Vec::from_iter([&routed].into_iter().chain(fused)), weights.moe_norm);
            self.program.gates.push(Gate { layer: self.layer, dispatches: start..self.program.dispatches.len() });
        }
        self.combine([is_routed.into(), shared.is_some().into(), 0]);
    }

    fn combine(&mut self, addends: [u32; 3]) {
        let grid = [self.model.shape.hidden.div_ceil(64), self.tokens, 1];
        self.push(Kernel::Routing("combine"), self.args(&addends), grid);
    }

    /// Adds the layer's direction, along with its experts if those have not run yet.
    pub fn steer(&mut self, weights: &LayerWeights) {
        let combine = self.pipelines.number(Kernel::Routing("combine"));
        match self.program.dispatches.last_mut() {
            Some(last) if (last.pipeline, last.args.layer as usize, last.args.at[2]) == (combine, self.layer, 0) => {
                last.args.at[2] = weights.steering;
            }
            _ => self.combine([0, 0, weights.steering]),
        }
    }

    /// One piece of the logits, where `tokens` counts the output rows, and after the last their peaks.
    pub fn head(&mut self, piece: &HeadPiece, is_joined: bool) {
        let (vocab, norm) = (self.model.shape.vocab, piece.norms[usize::from(is_joined)]);
        let parts = side_by_side(&[piece.rows], self.scratch.residual, self.scratch.work + piece.first, vocab);
        self.multiply(Multiplication { parts, input: Input::Picked, norm, output: Output::Logits });
        if piece.first + piece.rows.rows == vocab {
            self.push(Kernel::Ends("peaks"), self.args(&[]), [self.scratch.columns.div_ceil(64), self.tokens, 1]);
        }
    }
}
