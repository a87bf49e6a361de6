//! A vision tower, as llama.cpp's converter writes it.

use redlite_gguf::{BlockType, Metadata};

use crate::{Draft, Random, Rows, Tensor};

const PATCH_SIDE: usize = 16;

/// The control tokens before a picture, at each of its tokens, and after it. See
/// [`put_specials`](crate::vocabulary::put_specials).
pub const PICTURE_TOKENS: [&str; 3] = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"];

/// The vision tower of Qwen3.5.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct TowerSpec {
    pub blocks: usize,
    pub width: usize,
    pub heads: usize,
    pub inner: usize,
    pub table_side: usize,
    /// The width of the model that it is for.
    pub hidden: usize,
    /// Of the matrices. One whose rows are not whole blocks of it is F16.
    pub kind: BlockType,
    pub seed: u64,
}

impl TowerSpec {
    /// The published one, in F16.
    pub fn full(hidden: usize) -> Self {
        Self { blocks: 27, width: 1152, heads: 16, inner: 4304, table_side: 48, hidden, kind: BlockType::F16, seed: 1 }
    }

    /// Under a MiB. As in the published one, neither a head nor the inner width is a multiple of 32.
    pub fn tiny(hidden: usize) -> Self {
        Self { blocks: 2, width: 96, heads: 4, inner: 112, table_side: 5, ..Self::full(hidden) }
    }

    /// With its weights in memory.
    pub fn draft(&self) -> Draft {
        self.plan().drawn()
    }

    /// With weights that are drawn as they are written.
    pub fn plan(&self) -> Draft<Rows> {
        let Self { width, inner, .. } = *self;
        let kernel = if self.kind == BlockType::F16 { self.kind } else { BlockType::F32 };
        let frame = |name: &str| self.random(name.into(), kernel, &[PATCH_SIDE, PATCH_SIDE, 3, width], [0.0, 0.04]);
        let mut tensors = vec![
            frame("v.patch_embd.weight"),
            frame("v.patch_embd.weight.1"),
            self.bias("v.patch_embd", width),
            self.random("v.position_embd.weight".into(), BlockType::F32, &[width, self.table_side.pow(2)], [0.0, 0.5]),
        ];
        for number in 0..self.blocks {
            let stem = |role: &str| format!("v.blk.{number}.{role}");
            let parts = [
                self.norm(&stem("ln1")),
                // Larger scores make a patch attend to some patches far more than to others.
                self.linear(&stem("attn_qkv"), [width, 3 * width], 1.5),
                self.linear(&stem("attn_out"), [width, width], 1.0),
                self.norm(&stem("ln2")),
                self.linear(&stem("ffn_up"), [width, inner], 1.0),
                self.linear(&stem("ffn_down"), [inner, width], 1.0),
            ];
            tensors.extend(parts.into_iter().flatten());
        }
        tensors.extend(self.norm("v.post_ln"));
        tensors.extend(self.linear("mm.0", [4 * width, 4 * width], 1.0));
        tensors.extend(self.linear("mm.2", [4 * width, self.hidden], 1.0));
        Draft { metadata: self.keys(), tensors, shards: 1 }
    }

    fn random(&self, name: String, kind: BlockType, shape: &[usize], [mean, spread]: [f32; 2]) -> Tensor<Rows> {
        let rows = Rows { mean, ..Rows::new(kind, shape, spread, Random::named(self.seed, &name)) };
        Tensor { name, kind, shape: shape.to_vec(), data: vec![rows] }
    }

    fn bias(&self, stem: &str, len: usize) -> Tensor<Rows> {
        self.random(format!("{stem}.bias"), BlockType::F32, &[len], [0.05, 0.2])
    }

    fn norm(&self, stem: &str) -> [Tensor<Rows>; 2] {
        [self.random(format!("{stem}.weight"), BlockType::F32, &[self.width], [1.0, 0.1]), self.bias(stem, self.width)]
    }

    fn linear(&self, stem: &str, [cols, rows]: [usize; 2], gain: f32) -> [Tensor<Rows>; 2] {
        let kind = if cols.is_multiple_of(self.kind.block_len()) { self.kind } else { BlockType::F16 };
        let spread = gain / (cols as f32).sqrt();
        [self.random(format!("{stem}.weight"), kind, &[cols, rows], [0.0, spread]), self.bias(stem, rows)]
    }

    fn keys(&self) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", "clip");
        metadata.insert("general.type", "mmproj");
        metadata.insert("clip.projector_type", "qwen3vl_merger");
        metadata.insert("clip.has_vision_encoder", true);
        metadata.insert("clip.use_gelu", true);
        let counts = [
            ("block_count", self.blocks),
            ("embedding_length", self.width),
            ("feed_forward_length", self.inner),
            ("attention.head_count", self.heads),
            ("projection_dim", self.hidden),
            ("patch_size", PATCH_SIDE),
            ("spatial_merge_size", 2),
            ("image_size", self.table_side * PATCH_SIDE),
        ];
        for (key, count) in counts {
            metadata.insert(format!("clip.vision.{key}"), count as u32);
        }
        metadata.insert("clip.vision.attention.layer_norm_epsilon", 1e-6f32);
        metadata.insert("clip.vision.image_mean", vec![0.5f32, 0.45, 0.4]);
        metadata.insert("clip.vision.image_std", vec![0.5f32, 0.4, 0.3]);
        metadata.insert("clip.vision.is_deepstack_layers", vec![false; self.blocks]);
        metadata
    }
}
