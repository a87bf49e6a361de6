//! The launches of DeltaNet and of attention.

use redlite_backend::{KvType, Result};
use redlite_model::{HeadOrder, RopePairs};

use super::{Dense, Encoder, Input, Loaded, Opens, Release};
use crate::abi::{Attend, Delta, FLASH_KEYS, SCAN_COLS, SCAN_TOKENS};
use crate::driver::{Kernel, Shape};
use crate::weights::{MixerWeights, columns};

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
fn by_head(heads: usize, tokens: usize) -> Shape {
    const WARPS: usize = 4;
    Shape::new([heads.div_ceil(WARPS), tokens, 1], 32 * WARPS)
}

impl Encoder<'_> {
    pub(super) fn mixer(&mut self, layer: usize) -> Result<()> {
        let Loaded { model, dense, scratch, .. } = self.loaded;
        let weights = &dense.layers[layer];
        self.queue.part = if model.layers[layer].is_recurrent() { "DeltaNet" } else { "attention" };
        self.project(weights.mixer_norm, &weights.inputs, Opens::Mixer)?;
        let at: Vec<_> = columns(&weights.inputs).into_iter().map(|column| column as i32).collect();
        match weights.mixer {
            MixerWeights::DeltaNet { conv, decay_bias, decay_rate, norm } => {
                let shape = model.shape.delta_net;
                self.delta_net(&Delta {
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
                    first_head: (weights.mixer_index * shape.value_heads) as i32,
                    chunk_heads: self.loaded.chunking.chunk_heads as i32,
                    epsilon: model.shape.epsilon,
                })
            }
            MixerWeights::Attention { query_norm, key_norm } => {
                let shape = model.shape.attention;
                self.attention(&Attend {
                    batch: self.batch,
                    projected: scratch.projected,
                    queries: scratch.inner,
                    output: scratch.mixed,
                    partial: scratch.partial,
                    query_norm,
                    key_norm,
                    frequencies: scratch.frequencies,
                    stride: at[weights.inputs.len()],
                    key_at: at[1],
                    value_at: at[2],
                    gate_at: if weights.inputs.len() > 3 { at[3] } else { -1 },
                    heads: shape.heads as i32,
                    kv_heads: shape.kv_heads as i32,
                    dim: shape.head_dim as i32,
                    rope_dims: shape.rope.dims as i32,
                    rope_adjacent: (shape.rope.pairs == RopePairs::Adjacent).into(),
                    layer: weights.mixer_index as i32,
                    splits: self.outline.key_splits as i32,
                    score_scale: shape.score_scale,
                    epsilon: model.shape.epsilon,
                })
            }
        }?;
        self.queue.part = "mixer output";
        self.dense(Dense {
            matrices: &[weights.output],
            tokens: self.outline.tokens,
            input: Input::Activations(scratch.mixed),
            output: scratch.residual,
            scale: model.shape.scales.residual,
            add: true,
            release: Release::Early,
            alone: true,
            keeps_input: false,
        })
    }

    fn delta_net(&mut self, delta: &Delta) -> Result<()> {
        let (shape, outline) = (self.loaded.model.shape.delta_net, self.outline);
        let (heads, dim) = (shape.value_heads, shape.dim);
        if outline.tokens == outline.spans && outline.snapshots == 0 && DELTA_STEP_DIMS.contains(&dim) {
            return self.queue.launch(
                DELTA_STEP,
                Shape::new([heads, outline.spans, 1], 4 * dim),
                Release::Early,
                delta,
            );
        }
        self.queue.launch(DELTA_PREPARE, by_head(2 * shape.key_heads + heads, outline.tokens), Release::Late, delta)?;
        // Two runs of tokens, each token its query, key, values, decay and β.
        let shared = 2 * SCAN_TOKENS * (2 * dim + SCAN_COLS + 4) * size_of::<f32>();
        let scan = Shape::new([heads * dim / SCAN_COLS, outline.spans, 1], 8 * SCAN_TOKENS).sharing(shared);
        // Started early, two of its long blocks could land on one multiprocessor.
        self.queue.unlink();
        self.queue.launch(DELTA_SCAN, scan, Release::Late, delta)?;
        self.queue.launch(DELTA_GATE, by_head(heads, outline.tokens), Release::Late, delta)
    }

    fn attention(&mut self, attend: &Attend) -> Result<()> {
        let (shape, outline) = (self.loaded.model.shape.attention, self.outline);
        let (heads, dim, kv) = (shape.heads, shape.head_dim, self.loaded.chunking.kv);
        let mut launch = |kernel, shape| self.queue.launch(kernel, shape, Release::Early, attend);
        let bytes = usize::from(kv == KvType::Q8);
        launch(ATTENTION_PREPARE[bytes], by_head(heads + 2 * shape.kv_heads, outline.tokens))?;
        let Some(&(_, flash)) = FLASH.iter().find(|(width, _)| *width == dim && kv != KvType::F32) else {
            return launch(ATTENTION_PLAIN[bytes], Shape::new([heads, outline.tokens, 1], 256));
        };
        // Keys and values as padded rows of halves: two stages of them, or one and two stages as stored.
        let (halves, stored) = (2 * FLASH_KEYS * (2 * dim + 16), kv.bytes_for(2 * FLASH_KEYS * dim));
        let shared = if kv == KvType::Q8 { halves + 2 * stored } else { 2 * halves };
        let blocks = Shape::new([outline.query_tiles, shape.kv_heads, outline.key_splits], 32 * outline.flash_warps);
        launch(flash[bytes], blocks.sharing(shared))?;
        match (outline.key_splits, outline.tokens) {
            (1, _) => Ok(()),
            (splits, tokens) if tokens > MOST_TOKENS_IN_A_WAVE && splits <= FEW_SPLITS => {
                launch(MERGE_FEW, Shape::new([heads, tokens, 1], (dim / 4).max(32)))
            }
            (_, tokens) => launch(MERGE_MANY, Shape::new([dim / 32, heads, tokens], 256)),
        }
    }
}
