//! Turns the operations of a step into launches.

mod attention;
mod cache;
mod ffn;
mod hyper;
mod indexer;
mod mixers;
mod moe;
mod ngrams;
mod products;

use std::ops::Range;

use redlite_backend::Result;
use redlite_model::Model;

pub use products::{Dense, Operand};

use crate::abi::{
    BOOK_BYTES, Batch, CANDIDATES, COMBINE_THREADS, Candidate, Embed, Exchange, Join, Norm, Ptr, Routes, SEARCHERS,
    Search, Steer,
};
use crate::batch::Outline;
use crate::chunking::Chunking;
use crate::driver::{Kernel, LaunchConfig};
use crate::experts::RoutedMemory;
use crate::geometry::Geometry;
use crate::host::Supply;
use crate::image::ALIGN;
use crate::queue::{Queue, Release};
use crate::scratch::Scratch;
use crate::shared_memory::describe;
use crate::stored::{Stored, columns};
use crate::weights::{BlockWeights, DenseWeights, OpWeights};

const EMBED: Kernel<Embed> = Kernel::new("embed");
const JOIN: Kernel<Join> = Kernel::paired("join");
const STEER: Kernel<Steer> = Kernel::new("steer");
const SEARCH: Kernel<Search> = Kernel::new("search");
pub const EXCHANGE: Kernel<Exchange> = Kernel::new("exchange");

/// Threads of the kernels that take a row of the residual stream in each block.
const ROW_THREADS: usize = 256;
/// In a longer step an early start saves nothing, and spreads blocks unevenly.
const MOST_OVERLAPPED_TOKENS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Embed,
    /// Starts a step of the MTP head. The hidden states that it takes are in [`Scratch::projected`].
    Join,
    /// One of the model's blocks.
    Block(usize),
    /// The logits of the model, or of its MTP head.
    Head,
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

pub struct Encoder<'a> {
    loaded: &'a Loaded,
    queue: &'a mut Queue,
    /// Absent if every expert stays on the device, whatever happens.
    supply: Option<&'a mut Supply>,
    /// Whether the launches only go into a graph.
    pub is_captured: bool,
    batch: Batch,
    outline: &'a Outline,
    /// Whether the last launch has left the next product's input in [`Scratch::normed`].
    normed: bool,
    /// Whether several residual streams have yet to take in [`Scratch::branch`].
    is_owed: bool,
    /// Mixtures whose distinct experts are still to be counted, with the routes of the first.
    uncounted: Option<(Routes, Range<usize>)>,
}

impl<'a> Encoder<'a> {
    /// Its first kernel waits for all that is before it.
    pub fn new(
        loaded: &'a Loaded,
        queue: &'a mut Queue,
        supply: Option<&'a mut Supply>,
        batch: Batch,
        outline: &'a Outline,
    ) -> Self {
        queue.unlink();
        queue.overlap = outline.tokens <= MOST_OVERLAPPED_TOKENS;
        Self {
            loaded,
            queue,
            supply,
            is_captured: false,
            batch,
            outline,
            normed: false,
            is_owed: false,
            uncounted: None,
        }
    }

    /// Launches a kernel that is no part of a model's blocks.
    pub fn launch<A>(&mut self, kernel: Kernel<A>, config: LaunchConfig, arguments: &A) -> Result<()> {
        self.queue.launch(kernel, config, Release::Early, arguments)
    }

    pub fn encode(&mut self, operations: &[Operation]) -> Result<()> {
        for (index, &operation) in operations.iter().enumerate() {
            match operation {
                Operation::Embed => self.embed(),
                Operation::Join => self.join(),
                Operation::Block(number) => self.block(number, operations.get(index + 1)),
                Operation::Head => self.head(),
                Operation::Mark => {
                    self.queue.launch(EXCHANGE, LaunchConfig::new([1; 3], 32), Release::Late, &Exchange::default())
                }
            }?;
        }
        self.count()
    }

    fn block(&mut self, number: usize, next: Option<&Operation>) -> Result<()> {
        let blocks = &self.loaded.dense.blocks;
        let next = if let Some(&Operation::Block(next)) = next { Some(&blocks[next]) } else { None };
        // A block's last kernel may norm a single stream for the one that follows.
        let next_norm =
            next.filter(|_| self.loaded.model.shape.residual_streams == 1).map_or(Ptr::NULL, |next| next.norm);
        let block = &blocks[number];
        match &block.op {
            OpWeights::Attention(attention) => self.attention(number, block, attention),
            OpWeights::DeltaNet(net) => self.delta_net(number, block, net),
            OpWeights::Ffn(ffn) => self.ffn(block, ffn, next_norm),
            OpWeights::Moe(moe) => self.moe(block, moe, next_norm),
            OpWeights::NGrams(ngrams) => self.ngrams(number, block, ngrams),
            OpWeights::Steer(direction) => self.steer(block, *direction),
        }?;
        self.leave(block, next)
    }

    fn embed(&mut self) -> Result<()> {
        let Loaded { model, dense, scratch, .. } = self.loaded;
        let (copies, scale) = (model.shape.residual_streams as i32, model.shape.scales.embedding);
        self.queue.part = "embedding";
        self.decode_rows(
            EMBED,
            &dense.embedding,
            Embed { output: scratch.residual.cast(), copies, scale, ..Embed::default() },
        )
    }

    /// Launches a kernel that decodes a row of a table for each token.
    fn decode_rows(&mut self, kernel: Kernel<Embed>, table: &Stored, embed: Embed) -> Result<()> {
        let shared = BOOK_BYTES + table.row_bytes() + 3 * ALIGN;
        let config = LaunchConfig::new([self.outline.tokens, 1, 1], ROW_THREADS).sharing(shared);
        self.queue.launch(kernel, config, Release::Early, &Embed { batch: self.batch, table: describe(table), ..embed })
    }

    /// The launch of a kernel that takes one of a token's residual streams in each block.
    fn by_row(&self) -> LaunchConfig {
        LaunchConfig::new([self.outline.tokens * self.loaded.model.shape.residual_streams, 1, 1], ROW_THREADS)
    }

    /// The same for all kernels that norm a row, so that a step that is taken up again keeps its bits.
    fn norm_threads(&self) -> usize {
        threads_for(self.loaded.model.shape.hidden)
    }

    fn norm(&self, weights: Ptr<f32>, rows: Ptr<i32>, output: Ptr<u8>) -> Norm {
        let Loaded { model, scratch, .. } = self.loaded;
        let (width, epsilon) = (model.shape.hidden as i32, model.shape.epsilon);
        Norm { source: scratch.residual, rows, weights, output, width, epsilon }
    }

    /// The norm with which a block's last kernel ends, unless `weights` is null. The next block takes its result.
    fn norm_for_next(&mut self, weights: Ptr<f32>) -> Norm {
        self.normed = weights.0 != 0;
        Norm { source: self.loaded.scratch.branch, ..self.norm(weights, Ptr::NULL, self.loaded.scratch.normed) }
    }

    fn join(&mut self) -> Result<()> {
        let Loaded { dense, scratch, .. } = self.loaded;
        let mtp = dense.mtp.as_ref().expect("only a model with an MTP head is joined");
        let join = Join { norm: self.norm(mtp.embedding_norm, Ptr::NULL, scratch.inner), previous: scratch.projected };
        self.queue.part = "MTP input";
        self.queue.launch(JOIN, self.by_row(), Release::Early, &join)?;
        self.dense(Dense::new(
            &[mtp.join],
            self.by_row().grid[0],
            Operand::Activations(scratch.inner),
            scratch.residual,
        ))
    }

    fn steer(&mut self, block: &BlockWeights, direction: Ptr<f32>) -> Result<()> {
        let Loaded { model, scratch, .. } = self.loaded;
        let steer =
            Steer { direction, residual: scratch.residual, width: model.shape.hidden as i32, scale: block.scale };
        self.queue.part = "steering";
        self.queue.launch(STEER, self.by_row(), Release::Early, &steer)
    }

    fn head(&mut self) -> Result<()> {
        let (Loaded { model, dense, scratch, .. }, outputs) = (self.loaded, self.outline.outputs);
        if outputs == 0 {
            return Ok(());
        }
        self.queue.part = "head";
        let mtp = dense.mtp.as_ref().filter(|_| self.outline.is_mtp);
        let (norm, hyper) =
            mtp.map_or((dense.output_norm, &dense.output_hyper), |mtp| (mtp.output_norm, &mtp.output_hyper));
        let (head, input) = ([dense.head], self.read_streams(norm, hyper, self.batch.outputs, outputs)?);
        let product = Dense::new(&head, outputs, input, scratch.logits);
        self.dense(Dense { scale: model.shape.scales.logits, release: Release::Late, ..product })?;
        let [vocab, stride] = [model.shape.vocab, columns(&head)[1]].map(|n| n as i32);
        let search = Search { logits: scratch.logits, leaders: self.loaded.leaders, vocab, stride };
        self.queue.launch(SEARCH, LaunchConfig::new([SEARCHERS, outputs, 1], CANDIDATES), Release::Late, &search)
    }
}

/// The launch of a kernel that sees all of a step's pairs.
fn one_block(shared: usize) -> LaunchConfig {
    LaunchConfig::new([1; 3], 1024).sharing(shared)
}

/// Of a block that takes a row of this width, four columns to a thread.
fn threads_for(width: usize) -> usize {
    (width / 4).next_multiple_of(32).min(COMBINE_THREADS)
}
