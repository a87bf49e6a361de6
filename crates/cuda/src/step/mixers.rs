//! The launches of DeltaNet and of attention.

use redlite_backend::{KvType, Result};
use redlite_model::{AttentionShape, DeltaNetShape, HeadOrder, RopePairs};

use super::products::{Dense, Operand};
use super::{Encoder, Loaded};
use crate::abi::{Attend, Batch, Delta, FLASH_KEYS, SCAN_COLS, SCAN_TOKENS};
use crate::batch::Tiling;
use crate::driver::{Kernel, LaunchConfig};
use crate::queue::Release;
use crate::stored::columns;
use crate::weights::{AttentionWeights, BlockWeights, DeltaNetWeights, Projections};

const DELTA_STEP: Kernel<Delta> = Kernel::paired("delta_step");
/// The widths of head that it is compiled for.
const DELTA_STEP_DIMS: [usize; 2] = [64, 128];
const DELTA_PREPARE: Kernel<Delta> = Kernel::new("delta_prepare");
const DELTA_SCAN: Kernel<Delta> = Kernel::new("delta_scan");
const DELTA_GATE: Kernel<Delta> = Kernel::paired("delta_gate");
/// These are for pages of halves or floats, then for pages of bytes.
const ATTENTION_PREPARE: [Kernel<Attend>; 2] =
    [Kernel::paired("attention_prepare"), Kernel::new("attention_prepare_q8")];
const ATTENTION_PLAIN: [Kernel<Attend>; 2] = [Kernel::paired("attention_plain"), Kernel::new("attention_plain_q8")];
/// By the width of a head.
const FLASH: [(usize, [Kernel<Attend>; 2]); 3] = [
    (64, [Kernel::new("flash_64"), Kernel::new("flash_64_q8")]),
    (128, [Kernel::new("flash_128"), Kernel::new("flash_128_q8")]),
    (256, [Kernel::new("flash_256"), Kernel::new("flash_256_q8")]),
];
const MERGE_FEW: Kernel<Attend> = Kernel::new("merge_few");
const MERGE_MANY: Kernel<Attend> = Kernel::new("merge_many");
/// A thread joins this many splits alone, where the other kernel would need several waves of blocks.
const FEW_SPLITS: usize = 8;
const MOST_TOKENS_IN_A_WAVE: usize = 4;

/// The launch of a kernel that gives a warp to each head of each token.
fn by_head(heads: usize, tokens: usize) -> LaunchConfig {
    const WARPS: usize = 4;
    LaunchConfig::new([heads.div_ceil(WARPS), tokens, 1], 32 * WARPS)
}

impl Encoder<'_> {
    /// Multiplies by a mixer's inputs, and gives where each one's outputs start in a token's row, and last its length.
    fn project_in(&mut self, block: &BlockWeights, Projections { inputs, .. }: &Projections) -> Result<Vec<i32>> {
        let opening = self.opening(block, inputs);
        self.dense(Dense { release: Release::Late, alone: true, ..opening })?;
        Ok(columns(inputs).into_iter().map(|column| column as i32).collect())
    }

    fn project_out(&mut self, block: &BlockWeights, projections: &Projections) -> Result<()> {
        let (scratch, output) = (&self.loaded.scratch, [projections.output]);
        let product = Dense::new(&output, self.outline.tokens, Operand::Activations(scratch.mixed), scratch.residual);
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
            dim: shape.dim as i32,
            first_head: chunking.first_head(number) as i32,
            chunk_heads: chunking.chunk_heads as i32,
            head_stride: chunking.head_stride as i32,
            epsilon: model.shape.epsilon,
        };
        self.recur(shape, &delta)?;
        self.project_out(block, &net.projections)
    }

    pub(super) fn attention(&mut self, number: usize, block: &BlockWeights, weights: &AttentionWeights) -> Result<()> {
        let Loaded { model, scratch, chunking, .. } = self.loaded;
        let AttentionWeights { shape, query_norm, key_norm, frequencies, .. } = *weights;
        let (tiling, inputs) = (self.outline.tiling(&shape), weights.projections.inputs.len());
        self.queue.part = "attention";
        let at = self.project_in(block, &weights.projections)?;
        let attend = Attend {
            batch: Batch { query_tiles: self.batch.query_tiles.at(tiling.first_tile), ..self.batch },
            projected: scratch.projected,
            queries: scratch.inner,
            output: scratch.mixed,
            partial: scratch.partial,
            query_norm,
            key_norm,
            frequencies,
            page_offset: chunking.page_offset(number) as u64,
            stride: at[inputs],
            key_at: at[1],
            value_at: at[2],
            gate_at: if inputs > 3 { at[3] } else { -1 },
            heads: shape.heads as i32,
            kv_heads: shape.kv_heads as i32,
            dim: shape.head_dim as i32,
            rope_dims: shape.rope.dims as i32,
            rope_adjacent: (shape.rope.pairs == RopePairs::Adjacent).into(),
            rope_magnitude: shape.rope.magnitude(),
            splits: tiling.key_splits as i32,
            score_scale: shape.score_scale,
            epsilon: model.shape.epsilon,
        };
        self.attend(shape, tiling, &attend)?;
        self.project_out(block, &weights.projections)
    }

    fn recur(&mut self, shape: DeltaNetShape, delta: &Delta) -> Result<()> {
        let outline = self.outline;
        let (heads, dim) = (shape.value_heads, shape.dim);
        if outline.tokens == outline.spans && outline.snapshots == 0 && DELTA_STEP_DIMS.contains(&dim) {
            return self.queue.launch(
                DELTA_STEP,
                LaunchConfig::new([heads, outline.spans, 1], 4 * dim),
                Release::Early,
                delta,
            );
        }
        self.queue.launch(DELTA_PREPARE, by_head(2 * shape.key_heads + heads, outline.tokens), Release::Late, delta)?;
        // Two runs of tokens, each token its query, key, values, decay and β.
        let shared = 2 * SCAN_TOKENS * (2 * dim + SCAN_COLS + 4) * size_of::<f32>();
        let scan = LaunchConfig::new([heads * dim / SCAN_COLS, outline.spans, 1], 8 * SCAN_TOKENS).sharing(shared);
        // Started early, two of its long blocks could land on one multiprocessor.
        self.queue.unlink();
        self.queue.launch(DELTA_SCAN, scan, Release::Late, delta)?;
        self.queue.launch(DELTA_GATE, by_head(heads, outline.tokens), Release::Late, delta)
    }

    fn attend(&mut self, shape: AttentionShape, tiling: Tiling, attend: &Attend) -> Result<()> {
        let outline = self.outline;
        let (heads, dim, kv) = (shape.heads, shape.head_dim, self.loaded.chunking.layout.kv);
        let mut launch = |kernel, config| self.queue.launch(kernel, config, Release::Early, attend);
        let bytes = usize::from(kv == KvType::Q8);
        launch(ATTENTION_PREPARE[bytes], by_head(heads + 2 * shape.kv_heads, outline.tokens))?;
        let Some(&(_, flash)) = FLASH.iter().find(|(width, _)| *width == dim && kv != KvType::F32) else {
            return launch(ATTENTION_PLAIN[bytes], LaunchConfig::new([heads, outline.tokens, 1], 256));
        };
        // Keys and values as padded rows of halves: two stages of them, or one and two stages as stored.
        let (halves, stored) = (2 * FLASH_KEYS * (2 * dim + 16), kv.bytes_for(2 * FLASH_KEYS * dim));
        let shared = if kv == KvType::Q8 { halves + 2 * stored } else { 2 * halves };
        let blocks = LaunchConfig::new([tiling.tiles, shape.kv_heads, tiling.key_splits], 32 * tiling.warps);
        launch(flash[bytes], blocks.sharing(shared))?;
        match (tiling.key_splits, outline.tokens) {
            (1, _) => Ok(()),
            (splits, tokens) if tokens > MOST_TOKENS_IN_A_WAVE && splits <= FEW_SPLITS => {
                launch(MERGE_FEW, LaunchConfig::new([heads, tokens, 1], (dim / 4).max(32)))
            }
            (_, tokens) => launch(MERGE_MANY, LaunchConfig::new([dim / 32, heads, tokens], 256)),
        }
    }
}
