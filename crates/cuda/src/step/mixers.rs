//! The launches of DeltaNet, and the products around it or around attention.

use redlite_backend::Result;
use redlite_model::{DeltaNetShape, HeadOrder, OutputGate};

use super::products::{Dense, Operand};
use super::{Encoder, Loaded};
use crate::abi::{CHUNKS_BYTES, CHUNKS_COLS, CHUNKS_DIM, Delta, FEW_TOKENS, SCAN_COLS, SCAN_TOKENS};
use crate::driver::{Kernel, LaunchConfig};
use crate::queue::Release;
use crate::stored::columns;
use crate::weights::{BlockWeights, DeltaNetWeights, Projections};

const DELTA_STEP: Kernel<Delta> = Kernel::paired("delta_step");
const DELTA_STEPS: Kernel<Delta> = Kernel::paired("delta_steps");
/// The widths of head that those are compiled for.
const DELTA_STEP_DIMS: [usize; 2] = [64, 128];
const DELTA_PREPARE: Kernel<Delta> = Kernel::new("delta_prepare");
const DELTA_SCAN: Kernel<Delta> = Kernel::new("delta_scan");
const DELTA_CHUNKS: Kernel<Delta> = Kernel::new("delta_chunks");
/// With shorter spans than this on average, the other scan is done sooner.
const LEAST_CHUNKED_TOKENS: usize = 24;
const DELTA_GATE: Kernel<Delta> = Kernel::paired("delta_gate");

/// The launch of a kernel that gives a warp to each head of each token.
pub(super) fn by_head(heads: usize, tokens: usize) -> LaunchConfig {
    const WARPS: usize = 4;
    LaunchConfig::new([heads.div_ceil(WARPS), tokens, 1], 32 * WARPS)
}

impl Encoder<'_> {
    /// Multiplies by a mixer's inputs, and gives where each one's outputs start in a token's row, and last its length.
    pub(super) fn project_in(
        &mut self,
        block: &BlockWeights,
        Projections { inputs, .. }: &Projections,
    ) -> Result<Vec<i32>> {
        let opening = self.opening(block, inputs)?;
        self.dense(Dense { release: Release::Late, alone: true, ..opening })?;
        Ok(columns(inputs).into_iter().map(|column| column as i32).collect())
    }

    pub(super) fn project_out(&mut self, block: &BlockWeights, projections: &Projections) -> Result<()> {
        let (scratch, output) = (&self.loaded.scratch, [projections.output]);
        let product = Dense::new(&output, self.outline.tokens, Operand::Activations(scratch.mixed), scratch.branch);
        self.queue.part = "mixer output";
        self.dense(Dense { scale: block.scale, add: true, alone: true, ..product })
    }

    pub(super) fn delta_net(&mut self, number: usize, block: &BlockWeights, net: &DeltaNetWeights) -> Result<()> {
        let Loaded { model, scratch, chunking, .. } = self.loaded;
        let DeltaNetWeights { shape, conv, decay_bias, decay_rate, norm, .. } = *net;
        self.queue.part = "DeltaNet";
        let at = self.project_in(block, &net.projections)?;
        let delta = Delta {
            batch: self.batch,
            projected: scratch.projected,
            prepared: scratch.inner.cast(),
            output: scratch.mixed,
            conv,
            decay_bias,
            decay_rate,
            norm,
            stride: at[4],
            gate_at: at[1],
            beta_at: at[2],
            alpha_at: at[3],
            key_heads: shape.key_heads as i32,
            value_heads: shape.value_heads as i32,
            tiled: (shape.order == HeadOrder::Tiled).into(),
            sigmoid_gate: (shape.output_gate == OutputGate::Sigmoid).into(),
            dim: shape.dim as i32,
            first_head: chunking.first_head(number) as i32,
            chunk_heads: chunking.chunk_heads as i32,
            head_stride: chunking.head_stride as i32,
            epsilon: model.shape.epsilon,
        };
        self.recur(shape, &delta)?;
        self.project_out(block, &net.projections)
    }

    fn recur(&mut self, shape: DeltaNetShape, delta: &Delta) -> Result<()> {
        let outline = self.outline;
        let (heads, dim) = (shape.value_heads, shape.dim);
        let decodes = outline.tokens == outline.spans && outline.snapshots == 0;
        if (decodes || outline.tokens <= FEW_TOKENS) && DELTA_STEP_DIMS.contains(&dim) {
            return self.queue.launch(
                if decodes { DELTA_STEP } else { DELTA_STEPS },
                LaunchConfig::new([heads, outline.spans, 1], 4 * dim),
                Release::Early,
                delta,
            );
        }
        self.queue.launch(DELTA_PREPARE, by_head(2 * shape.key_heads + heads, outline.tokens), Release::Late, delta)?;
        // Two runs of tokens, each token its query, key, values, decay and β.
        let shared = 2 * SCAN_TOKENS * (2 * dim + SCAN_COLS + 4) * size_of::<f32>();
        let scan = LaunchConfig::new([heads * dim / SCAN_COLS, outline.spans, 1], 8 * SCAN_TOKENS).sharing(shared);
        let chunks = LaunchConfig::new([heads * dim / CHUNKS_COLS, outline.spans, 1], 4 * CHUNKS_COLS);
        let is_long = outline.tokens >= LEAST_CHUNKED_TOKENS * outline.spans;
        let (kernel, config) = match is_long && dim == CHUNKS_DIM && !self.loaded.geometry.exact {
            true => (DELTA_CHUNKS, chunks.sharing(CHUNKS_BYTES)),
            false => (DELTA_SCAN, scan),
        };
        // Started early, two of its long blocks could land on one multiprocessor.
        self.queue.unlink();
        self.queue.launch(kernel, config, Release::Late, delta)?;
        self.queue.launch(DELTA_GATE, by_head(heads, outline.tokens), Release::Late, delta)
    }
}
