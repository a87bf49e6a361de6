//! Turns the operations of a step into launches.

mod mixers;
mod moe;
mod queue;

use redlite_backend::{Branches, Result};
use redlite_model::Model;

pub use queue::{Label, Queue, Release};

use crate::abi::{
    BOOK_BYTES, Batch, CANDIDATES, COMBINE_THREADS, Candidate, Choose, Embed, Evict, Join, NARROW_TOKENS, Norm,
    Product, Ptr, SEARCHERS, Search, Steer, Sweep,
};
use crate::batch::Outline;
use crate::conversations::Chunking;
use crate::driver::{Gpu, Kernel, Shape};
use crate::experts::RoutedMemory;
use crate::geometry::Geometry;
use crate::image::ALIGN;
use crate::room::describe;
use crate::scratch::Scratch;
use crate::weights::{DenseWeights, Stored, columns, joined};

const EMBED: Kernel<Embed> = Kernel::new("embed");
const RMS_NORM: Kernel<Norm> = Kernel::paired("rms_norm");
const JOIN: Kernel<Join> = Kernel::paired("join");
const STEER: Kernel<Steer> = Kernel::new("steer");
const LONE: Kernel<Product> = Kernel::paired("lone");
/// For up to 8, 16 and 32 tokens in a block.
const PROJECT: [Kernel<Product>; 3] = [Kernel::new("project_8"), Kernel::new("project_16"), Kernel::new("project_32")];
const SWEEP: Kernel<Sweep> = Kernel::new("sweep");
const SEARCH: Kernel<Search> = Kernel::new("search");
const WIDE: Kernel<Product> = Kernel::new("wide");
pub const EVICT: Kernel<Evict> = Kernel::new("evict");

/// Threads of the kernels that take a row of the residual stream in each block.
const ROW_THREADS: usize = 256;
/// In a longer step an early start saves nothing, and spreads blocks unevenly.
const MOST_OVERLAPPED_TOKENS: usize = 64;
const WIDTHS_CHECKED: &str = "the plan has checked the widths";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Embed,
    /// Starts a step of the MTP head. The hidden states that it takes are in [`Scratch::projected`].
    Join,
    Mixer(usize),
    Route(usize),
    Experts(usize, Branches),
    Steer(usize),
    /// The logits of the model, or of its MTP head.
    Head {
        joined: bool,
    },
    /// A kernel that does nothing, from whose start a trace learns when the step ended.
    Mark,
}

/// What stays the same from step to step.
#[derive(Debug)]
pub struct Loaded {
    pub model: Model,
    pub geometry: Geometry,
    pub chunking: Chunking,
    pub dense: DenseWeights,
    pub scratch: Scratch,
    pub routed: RoutedMemory,
    /// In pinned memory: each output row's best tokens, from which the host can draw greedily with no further launch.
    pub leaders: Ptr<Candidate>,
}

/// The input of a dense product.
#[derive(Clone, Copy)]
pub enum Input {
    Activations(Ptr<u8>),
    /// The residual stream, or the listed rows of it, normed with these weights into [`Scratch::normed`].
    Normed {
        weights: Ptr<f32>,
        rows: Ptr<i32>,
    },
}

/// The half of a layer that a product of the residual stream begins.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opens {
    Mixer,
    Experts,
}

/// Matrices with one input, whose outputs go side by side.
pub struct Dense<'a> {
    pub matrices: &'a [Stored],
    pub tokens: usize,
    pub input: Input,
    pub output: Ptr<f32>,
    pub scale: f32,
    pub add: bool,
    pub release: Release,
    /// Whether to keep its blocks on different multiprocessors.
    pub alone: bool,
    /// Whether later kernels read the normed input too.
    pub keeps_input: bool,
}

pub struct Encoder<'a> {
    gpu: &'a Gpu,
    loaded: &'a Loaded,
    queue: &'a mut Queue,
    batch: Batch,
    outline: Outline,
    /// Whether the last launch has left the next product's input in [`Scratch::normed`].
    normed: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(gpu: &'a Gpu, loaded: &'a Loaded, queue: &'a mut Queue, batch: Batch, outline: Outline) -> Self {
        Self { gpu, loaded, queue, batch, outline, normed: false }
    }

    pub fn encode(&mut self, operations: &[Operation]) -> Result<()> {
        self.queue.unlink();
        self.queue.overlap = self.outline.tokens <= MOST_OVERLAPPED_TOKENS;
        let mut rest = operations;
        while let Some(&operation) = rest.split_off_first() {
            match operation {
                Operation::Embed => self.embed(),
                Operation::Join => self.join(),
                Operation::Mixer(layer) => self.mixer(layer),
                // A lone token's choice is made by the first kernel that needs it, which saves a launch.
                Operation::Route(layer) if self.chooses_late(layer, rest.first()) => {
                    rest.split_off_first();
                    self.score(layer).and_then(|choose| self.experts(layer, Branches::Both, choose, rest.first()))
                }
                Operation::Route(layer) => self.route(layer),
                Operation::Experts(layer, branches) => self.experts(layer, branches, Choose::default(), rest.first()),
                Operation::Steer(layer) => self.steer(layer),
                Operation::Head { joined } => self.head(joined),
                Operation::Mark => self.queue.launch(EVICT, Shape::new([1; 3], 32), Release::Late, &Evict::default()),
            }?;
        }
        Ok(())
    }

    fn embed(&mut self) -> Result<()> {
        let Loaded { model, dense, scratch, .. } = self.loaded;
        let (table, scale) = (dense.embedding, model.shape.scales.embedding);
        let embed = Embed { batch: self.batch, table: describe(&table), output: scratch.residual, scale };
        let shared = BOOK_BYTES + table.kind.bytes_for(table.cols) + 3 * ALIGN;
        self.queue.part = "embedding";
        self.queue.launch(EMBED, self.by_row().sharing(shared), Release::Early, &embed)
    }

    /// The launch of a kernel that takes a token's row in each block.
    fn by_row(&self) -> Shape {
        Shape::new([self.outline.tokens, 1, 1], ROW_THREADS)
    }

    /// The same for both kernels that norm a row, so that a step that is taken up again keeps its bits.
    fn norm_threads(&self) -> usize {
        (self.loaded.model.shape.hidden / 4).next_multiple_of(32).min(COMBINE_THREADS)
    }

    fn norm(&self, weights: Ptr<f32>, rows: Ptr<i32>, output: Ptr<u8>) -> Norm {
        let Loaded { model, scratch, .. } = self.loaded;
        let (width, epsilon) = (model.shape.hidden as i32, model.shape.epsilon);
        Norm { source: scratch.residual, rows, weights, output, width, epsilon }
    }

    fn join(&mut self) -> Result<()> {
        let Loaded { dense, scratch, .. } = self.loaded;
        let mtp = dense.mtp.expect("only a model with an MTP head is joined");
        let join = Join { norm: self.norm(mtp.embedding_norm, Ptr::NULL, scratch.inner), previous: scratch.projected };
        self.queue.part = "MTP input";
        self.queue.launch(JOIN, self.by_row(), Release::Early, &join)?;
        self.dense(Dense {
            matrices: &[mtp.join],
            tokens: self.outline.tokens,
            input: Input::Activations(scratch.inner),
            output: scratch.residual,
            scale: 1.0,
            add: false,
            release: Release::Early,
            alone: false,
            keeps_input: false,
        })
    }

    fn steer(&mut self, layer: usize) -> Result<()> {
        let Loaded { model, dense, scratch, .. } = self.loaded;
        let direction = dense.layers[layer].steering;
        let steer = Steer { direction, residual: scratch.residual, width: model.shape.hidden as i32 };
        self.queue.part = "steering";
        self.queue.launch(STEER, self.by_row(), Release::Early, &steer)
    }

    fn head(&mut self, joined: bool) -> Result<()> {
        let Loaded { model, dense, scratch, .. } = self.loaded;
        if self.outline.outputs == 0 {
            return Ok(());
        }
        self.queue.part = "head";
        let weights = dense.mtp.filter(|_| joined).map_or(dense.output_norm, |mtp| mtp.output_norm);
        self.dense(Dense {
            matrices: &[dense.head],
            tokens: self.outline.outputs,
            input: Input::Normed { weights, rows: self.batch.outputs },
            output: scratch.logits,
            scale: model.shape.scales.logits,
            add: false,
            release: Release::Late,
            alone: false,
            keeps_input: false,
        })?;
        let [vocab, stride] = [model.shape.vocab, columns(&[dense.head])[1]].map(|n| n as i32);
        let search = Search { logits: scratch.logits, leaders: self.loaded.leaders, vocab, stride };
        self.queue.launch(SEARCH, Shape::new([SEARCHERS, self.outline.outputs, 1], CANDIDATES), Release::Late, &search)
    }

    /// Norms the residual stream and multiplies it, into [`Scratch::projected`].
    fn project(&mut self, weights: Ptr<f32>, matrices: &[Stored], opens: Opens) -> Result<()> {
        let Scratch { normed, projected: output, .. } = self.loaded.scratch;
        let input = match std::mem::take(&mut self.normed) {
            true => Input::Activations(normed),
            false => Input::Normed { weights, rows: Ptr::NULL },
        };
        self.dense(Dense {
            matrices,
            tokens: self.outline.tokens,
            input,
            output,
            scale: 1.0,
            add: false,
            release: if opens == Opens::Mixer { Release::Late } else { Release::Early },
            alone: opens == Opens::Mixer,
            keeps_input: opens == Opens::Experts,
        })
    }

    /// The activations that a product reads, normed first if they are not yet.
    fn activations(&mut self, input: Input, tokens: usize) -> Result<Ptr<u8>> {
        match input {
            Input::Activations(input) => Ok(input),
            Input::Normed { weights, rows } => {
                let norm = self.norm(weights, rows, self.loaded.scratch.normed);
                self.queue.launch(RMS_NORM, Shape::new([tokens, 1, 1], self.norm_threads()), Release::Early, &norm)?;
                Ok(norm.output)
            }
        }
    }

    pub fn dense(&mut self, dense: Dense) -> Result<()> {
        let Dense { tokens, scale, release, .. } = dense;
        let matrices = &joined(dense.matrices)[..];
        let Loaded { geometry, scratch, .. } = self.loaded;
        let (input_stride, output_stride) = (matrices[0].cols as i32, columns(matrices)[matrices.len()] as i32);
        let (output, add) = (dense.output.cast(), dense.add.into());
        let packed = geometry.packed(matrices, tokens);
        if let Some(cut) = geometry.sweep_dense(matrices, tokens).filter(|_| packed.is_none()) {
            let (input, output_bytes) = (self.activations(dense.input, tokens)?, 4 * output_stride);
            let sweep = Sweep { input, input_stride, output, output_bytes, scale, add, ..cut.sweep };
            return self.queue.launch(SWEEP, cut.shape, release, &sweep);
        }
        let (kernel, cut) = match geometry.wide_dense(matrices, tokens).filter(|_| packed.is_none()) {
            Some(cut) => (WIDE, cut),
            None => {
                let cut = packed.or_else(|| geometry.narrow(matrices, tokens, dense.alone)).expect(WIDTHS_CHECKED);
                match cut.product.block_tokens as usize {
                    1 => (LONE, cut),
                    tokens => (PROJECT[tokens.div_ceil(NARROW_TOKENS).next_power_of_two().ilog2() as usize], cut),
                }
            }
        };
        let (partial, arrivals) = (scratch.partial, scratch.arrivals);
        let mut product = Product { input_stride, output, output_stride, partial, arrivals, scale, add, ..cut.product };
        match dense.input {
            Input::Normed { weights, rows } if cut.can_norm() => {
                product.norm = self.norm(weights, rows, if dense.keeps_input { scratch.normed } else { Ptr::NULL })
            }
            input => product.input = self.activations(input, tokens)?,
        }
        self.queue.launch(kernel, cut.shape, release, &product)
    }
}
