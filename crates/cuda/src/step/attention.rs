//! The launches of attention.

use redlite_backend::{KvType, Result};
use redlite_model::{AttentionShape, RopePairs};

use super::mixers::by_head;
use super::{Encoder, Loaded};
use crate::abi::{Attend, BIAS_COLS, Batch, FEW_TOKENS, FLASH_KEYS, Index, PAGE_TOKENS, RING_THREADS, Window};
use crate::batch::{FLASH_WARPS, Heads, Tiling};
use crate::driver::{Kernel, LaunchConfig};
use crate::queue::Release;
use crate::weights::{AttentionWeights, BlockWeights};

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
const FLASH_WINDOW: [(usize, Kernel<Attend>); 1] = [(64, Kernel::new("flash_64_window"))];
const FLASH_CHOSEN: [(usize, [Kernel<Attend>; 2]); 2] = [
    (64, [Kernel::new("flash_64_chosen"), Kernel::new("flash_64_chosen_q8")]),
    (256, [Kernel::new("flash_256_chosen"), Kernel::new("flash_256_chosen_q8")]),
];
/// Enough for a window of 128.
const EARLY_KEYS: usize = 5 * FLASH_KEYS;
const OPEN_RINGS: Kernel<Attend> = Kernel::new("open_rings");
const CLOSE_RINGS: Kernel<Attend> = Kernel::new("close_rings");
const MERGE_FEW: Kernel<Attend> = Kernel::new("merge_few");
const MERGE_MANY: Kernel<Attend> = Kernel::new("merge_many");
/// A thread joins this many splits alone, where the other kernel would need several waves of blocks.
const FEW_SPLITS: usize = 8;

fn of_width<T: Copy>(kernels: &[(usize, T)], dim: usize) -> Option<T> {
    kernels.iter().find(|(width, _)| *width == dim).map(|&(_, kernel)| kernel)
}

impl Encoder<'_> {
    pub(super) fn attention(&mut self, number: usize, block: &BlockWeights, weights: &AttentionWeights) -> Result<()> {
        let Loaded { model, scratch, chunking, .. } = self.loaded;
        let AttentionWeights { shape, query_norm, key_norm, biases, sinks, frequencies, .. } = *weights;
        let (tiling, inputs) = (
            self.outline.tiling(Heads::of(&shape, weights.indexer.map(|indexer| indexer.shape))),
            weights.projections.inputs.len(),
        );
        self.queue.part = "attention";
        let at = self.project_in(block, &weights.projections)?;
        let mut attend = Attend {
            batch: Batch { query_tiles: self.batch.query_tiles.at(tiling.first_tile), ..self.batch },
            projected: scratch.projected,
            queries: scratch.inner,
            output: scratch.mixed,
            partial: scratch.partial,
            query_norm,
            key_norm,
            frequencies,
            biases,
            sinks,
            residual: scratch.branch,
            index: Index::default(),
            window: self.window(number, shape),
            hidden: model.shape.hidden as i32,
            scale: block.scale,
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
            early_keys: if self.queue.overlap { EARLY_KEYS as i32 } else { 0 },
            score_scale: shape.score_scale,
            epsilon: model.shape.epsilon,
        };
        let has_snapshots = self.outline.snapshots > 0;
        self.copy_rings(OPEN_RINGS, has_snapshots, &attend)?;
        self.prepare(shape, &attend)?;
        if let Some(indexer) = &weights.indexer {
            attend.index = self.index(indexer, tiling.depth, attend)?;
        }
        self.attend(shape, tiling, &attend)?;
        self.copy_rings(CLOSE_RINGS, has_snapshots || self.outline.tokens > PAGE_TOKENS, &attend)?;
        self.project_out(block, &weights.projections)
    }

    fn window(&self, number: usize, shape: AttentionShape) -> Window {
        let Loaded { scratch, chunking, geometry, .. } = self.loaded;
        let Some((tokens, ring)) = shape.window.zip(chunking.lodging(number)) else { return Window::default() };
        let spill = scratch.inner.at(self.outline.tokens * shape.query_width() * geometry.activation_bytes());
        let [tokens, pages, page_bytes, first_chunk] =
            [tokens, ring.pieces, ring.piece_bytes, ring.first_chunk].map(|n| n as i32);
        Window { spill, tokens, pages, page_bytes, first_chunk }
    }

    fn copy_rings(&mut self, kernel: Kernel<Attend>, is_due: bool, attend: &Attend) -> Result<()> {
        let blocks = (attend.window.pages * attend.window.page_bytes) as usize / (16 * RING_THREADS);
        if !is_due || blocks == 0 {
            return Ok(());
        }
        self.queue.launch(
            kernel,
            LaunchConfig::new([blocks, self.outline.spans, 1], RING_THREADS),
            Release::Early,
            attend,
        )
    }

    /// How a block holds its keys and values. A ring never has bytes.
    fn kv_type(&self, shape: AttentionShape) -> KvType {
        match self.loaded.chunking.layout.kv {
            KvType::Q8 if shape.window.is_some() => KvType::F16,
            kv => kv,
        }
    }

    fn prepare(&mut self, shape: AttentionShape, attend: &Attend) -> Result<()> {
        let bias_warps = if attend.biases[3].0 == 0 { 0 } else { (attend.hidden as usize).div_ceil(BIAS_COLS) };
        let config = by_head(shape.heads + 2 * shape.kv_heads + bias_warps, self.outline.tokens);
        self.queue.launch(
            ATTENTION_PREPARE[usize::from(self.kv_type(shape) == KvType::Q8)],
            config,
            Release::Early,
            attend,
        )
    }

    fn attend(&mut self, shape: AttentionShape, tiling: Tiling, attend: &Attend) -> Result<()> {
        let outline = self.outline;
        let (heads, dim, kv) = (shape.heads, shape.head_dim, self.kv_type(shape));
        let mut launch = |kernel, config| self.queue.launch(kernel, config, Release::Early, attend);
        let bytes = usize::from(kv == KvType::Q8);
        let flash = match shape.window {
            Some(_) => of_width(&FLASH_WINDOW, dim),
            None if tiling.depth.is_some() => of_width(&FLASH_CHOSEN, dim).map(|both| both[bytes]),
            None => of_width(&FLASH, dim).map(|both| both[bytes]),
        };
        let Some(flash) = flash.filter(|_| kv != KvType::F32 && tiling.warps <= FLASH_WARPS[1]) else {
            return launch(ATTENTION_PLAIN[bytes], LaunchConfig::new([heads, outline.tokens, 1], 256));
        };
        // Keys and values as padded rows of halves: two stages of them, or one and two stages as stored.
        let (halves, stored) = (2 * FLASH_KEYS * (2 * dim + 16), kv.bytes_for(2 * FLASH_KEYS * dim));
        let shared = if kv == KvType::Q8 { halves + 2 * stored } else { 2 * halves };
        let blocks = LaunchConfig::new([tiling.tiles, shape.kv_heads, tiling.key_splits], 32 * tiling.warps);
        launch(flash, blocks.sharing(shared))?;
        match (tiling.key_splits, outline.tokens) {
            (1, _) => Ok(()),
            (splits, tokens) if tokens > FEW_TOKENS && splits <= FEW_SPLITS => {
                launch(MERGE_FEW, LaunchConfig::new([heads, tokens, 1], (dim / 4).max(32)))
            }
            (_, tokens) => launch(MERGE_MANY, LaunchConfig::new([dim / 32, heads, tokens], 256)),
        }
    }
}
