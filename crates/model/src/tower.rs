//! The vision tower, which turns a picture into embeddings.

use std::sync::Arc;

use redlite_gguf::{Error, Gguf};

use crate::{Floats, Linear, Matrix};

/// A vision transformer, in a file of its own. Each patch of a picture has a residual stream `x`:
///
/// ```text
/// x = kernel · pixels + patch_bias + the table, stretched over the picture
/// x goes through the blocks
/// a token's embedding = merger[1](GELU(merger[0](output_norm(x) of its four patches, joined)))
/// ```
///
/// That GELU is the exact one, and those of the blocks have the tanh form.
#[derive(Clone, Debug)]
pub struct Tower {
    /// The open file.
    pub file: Arc<Gguf>,
    /// Its sizes and constants.
    pub shape: TowerShape,
    /// A kernel for each of two frames of a video. A picture is both frames.
    pub frames: [Floats; 2],
    /// Added to every patch.
    pub patch_bias: Floats,
    /// `[row][column][width]`, a square of learned positions.
    pub table: Floats,
    /// In order.
    pub blocks: Vec<TowerBlock>,
    /// Of each patch, after the blocks.
    pub output_norm: LayerNorm,
    /// Makes a token of its patches.
    pub merger: [Linear; 2],
    /// A smaller picture should be enlarged to so many tokens.
    pub least_tokens: usize,
    /// The largest picture that a backend should plan for.
    pub most_tokens: usize,
}

/// `x += output(attention(qkv(attention_norm(x))))`, and then `x += down(GELU(up(ffn_norm(x))))`. Each patch attends to
/// all. In a head of the queries or keys, number `i` [turns](TowerShape::turns) with number `i + head_dim / 2`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct TowerBlock {
    pub attention_norm: LayerNorm,
    /// Gives all queries, then the keys, then the values.
    pub qkv: Linear,
    pub output: Linear,
    pub ffn_norm: LayerNorm,
    pub up: Linear,
    pub down: Linear,
}

/// `(x − mean) / √(variance + epsilon) × weights + bias`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct LayerNorm {
    pub weights: Floats,
    pub bias: Floats,
}

/// The sizes and constants of a [`Tower`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TowerShape {
    /// Of a patch's residual stream: a multiple of 32.
    pub width: usize,
    /// They share the width, and each has a multiple of 8, up to [`TowerShape::MAX_HEAD_DIM`].
    pub heads: usize,
    /// Of a block's feed-forward network: a multiple of 16.
    pub inner: usize,
    /// Of an embedding.
    pub output: usize,
    /// Rows of the table, and columns.
    pub table_side: usize,
    /// In every norm.
    pub epsilon: f32,
    /// Of each colour, on a scale from 0 to 1.
    pub mean: [f32; 3],
    /// Likewise.
    pub deviation: [f32; 3],
}

impl TowerShape {
    /// In pixels.
    pub const PATCH_SIDE: usize = 16;
    /// Numbers in the pixels of a patch.
    pub const PATCH_VALUES: usize = 3 * Self::PATCH_SIDE * Self::PATCH_SIDE;
    /// Patches in a token, as a square.
    pub const JOINED: usize = 4;
    /// In pixels.
    pub const TOKEN_SIDE: usize = 2 * Self::PATCH_SIDE;
    /// Kernels keep a head in registers.
    pub const MAX_HEAD_DIM: usize = 80;
    /// No key of the file gives it.
    pub const ROPE_BASE: f64 = 10_000.0;

    /// Numbers in a head.
    pub fn head_dim(&self) -> usize {
        self.width / self.heads
    }

    /// Multiplies the product of a query and a key.
    pub fn score_scale(&self) -> f32 {
        (self.head_dim() as f32).sqrt().recip()
    }

    /// What a byte of one colour is multiplied by, and what is then added.
    pub fn standardizing(&self, colour: usize) -> [f32; 2] {
        [(255.0 * self.deviation[colour]).recip(), -self.mean[colour] / self.deviation[colour]]
    }

    /// `[place][head_dim / 4][cosine, sine]` for so many rows or columns. The first half of a head's pairs turns by its
    /// patch's row, and the second by its column.
    pub fn turns(&self, places: usize) -> Vec<[f32; 2]> {
        let pairs = self.head_dim() / 4;
        let angle = |index: usize| (index / pairs) as f64 / Self::ROPE_BASE.powf((index % pairs) as f64 / pairs as f64);
        (0..places * pairs).map(|index| angle(index).sin_cos()).map(|(sin, cos)| [cos as f32, sin as f32]).collect()
    }

    /// For one of so many rows or columns, at least two: the first of the two of the table that it lies between, and
    /// the share of the second. The table's corners lie on the picture's.
    pub fn in_table(&self, place: usize, places: usize) -> (usize, f32) {
        let at = (place * (self.table_side - 1)) as f64 / (places - 1) as f64;
        let first = (at as usize).min(self.table_side - 2);
        (first, (at - first as f64) as f32)
    }
}

impl Tower {
    /// Whether a file says that it holds a tower, of whatever kind.
    pub fn is_file(file: &Gguf) -> bool {
        file.metadata().str("general.architecture") == Some("clip")
    }

    /// The side of the square of pixels that a token covers.
    pub fn token_side(&self) -> usize {
        TowerShape::TOKEN_SIDE
    }

    /// Reads the kernel for a picture, `[width][PATCH_VALUES]`.
    pub fn read_kernel(&self) -> Result<Vec<f32>, Error> {
        let mut kernel = self.frames[0].read(&self.file)?;
        kernel.iter_mut().zip(self.frames[1].read(&self.file)?).for_each(|(sum, second)| *sum += second);
        Ok(kernel)
    }

    /// Those of the blocks and of the merger.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.blocks.iter().flat_map(TowerBlock::linears).chain(&self.merger).map(|linear| &linear.matrix)
    }
}

impl TowerBlock {
    /// In the order of their use.
    pub fn linears(&self) -> [&Linear; 4] {
        [&self.qkv, &self.output, &self.up, &self.down]
    }
}
