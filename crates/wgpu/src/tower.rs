//! The vision tower: where a picture lies in the scratch, and where each stage's weights lie in a buffer of their own.

use redlite_gguf::BlockType;
use redlite_model::{LayerNorm, Linear, Matrix, Tower, TowerShape};

use crate::hardware::SLACK;
use crate::kernel::{Terms, Workbench};
use crate::weights::{Image, Placed};
use crate::wgsl::Constants;

/// Patches that go through the products together, if a step may have as many tokens.
const CHUNK: usize = 1024;

impl Workbench {
    pub fn declare(&self, constants: &mut Constants) {
        constants.integers(&[
            ("TOWER_WIDTH", self.width),
            ("TOWER_HEADS", self.heads),
            ("TOWER_INPUTS", self.inputs),
            ("TOWER_PRODUCTS", self.products),
        ]);
        let [epsilon, score_scale] = [self.epsilon_bits, self.score_scale_bits].map(f32::from_bits);
        constants.floats(&[("TOWER_EPSILON", epsilon), ("TOWER_SCORE_SCALE", score_scale)]);
    }
}

/// Where a picture lies in the floats, from the start of a step's work area on.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub bench: Workbench,
    /// In patches, and whole tokens.
    pub chunk: usize,
    /// `[patch][width]`.
    pub residual: usize,
    /// `[patch][keys, values][width]`.
    pub keys: usize,
    /// `[patch][pair][cosine, sine]`.
    pub turns: usize,
    /// The words that the floats need, and the packed inputs.
    pub floats: usize,
    pub packed: usize,
}

impl Room {
    /// For pictures of up to `tokens`, beside steps of up to `step_tokens`.
    pub fn new(shape: TowerShape, tokens: usize, step_tokens: usize, work: usize) -> Self {
        let TowerShape { width, heads, inner, output, epsilon, .. } = shape;
        let (patches, joined) = (tokens * TowerShape::JOINED, TowerShape::JOINED);
        let chunk = patches.min(CHUNK).min(step_tokens / joined * joined);
        let widest = [inner.next_multiple_of(32), 2 * width, output / joined, TowerShape::PATCH_VALUES];
        let (packed, mut end) = (chunk * widest.into_iter().fold(0, usize::max), work);
        let [inputs, products, residual, keys, turns] =
            [packed, packed, patches * width, 2 * patches * width, patches * shape.head_dim()].map(|words| {
                end += words;
                end - words
            });
        let [epsilon_bits, score_scale_bits] = [epsilon, shape.score_scale()].map(f32::to_bits);
        let bench = Workbench { width, heads, epsilon_bits, score_scale_bits, inputs, products };
        Self { bench, chunk, residual, keys, turns, floats: end, packed }
    }
}

/// The addresses of a norm's weights and bias.
pub type Norm = [u32; 2];

pub struct BlockWeights {
    pub attention_norm: Norm,
    pub queries: Placed,
    pub keys_and_values: Placed,
    pub output: Placed,
    pub ffn: FeedForward,
}

pub struct FeedForward {
    pub norm: Norm,
    pub up: Placed,
    pub down: Placed,
}

fn place_norm(image: &mut Image, LayerNorm { weights, bias }: &LayerNorm) -> Norm {
    [weights, bias].map(|floats| image.floats(floats))
}

/// Pads each row to whole groups of 32 with its own first weights, which will meet inputs of zero.
fn place(image: &mut Image, Linear { matrix, bias }: &Linear) -> Placed {
    let (cols, len) = (matrix.cols.next_multiple_of(32), matrix.row_bytes());
    let row = |row| [len, matrix.kind.bytes_for(cols) - len].map(|part| matrix.extents[0].slice(row * len, part));
    let extents = if cols == matrix.cols { matrix.extents.clone() } else { (0..matrix.rows).flat_map(row).collect() };
    image.rows(0, (&Matrix { cols, extents, ..matrix.clone() }, bias.as_ref()), 0, matrix.rows)
}

fn place_ffn(image: &mut Image, norm: &LayerNorm, [up, down]: [&Linear; 2]) -> FeedForward {
    FeedForward { norm: place_norm(image, norm), up: place(image, up), down: place(image, down) }
}

/// The kernel, in an empty image, and the addresses of the table and the bias.
pub fn embedding(tower: &Tower, kernel: Vec<f32>, image: &mut Image) -> (Placed, [u32; 2]) {
    let (rows, cols) = (tower.shape.width, TowerShape::PATCH_VALUES);
    image.values(kernel);
    let placed = Placed { image: 0, at: 0, kind: BlockType::F32, rows, cols, terms: Terms::default() };
    (placed, [&tower.table, &tower.patch_bias].map(|floats| image.floats(floats)))
}

pub fn block(tower: &Tower, number: usize, image: &mut Image) -> BlockWeights {
    let (block, width) = (&tower.blocks[number], tower.shape.width);
    let qkv = (&block.qkv.matrix, block.qkv.bias.as_ref());
    BlockWeights {
        attention_norm: place_norm(image, &block.attention_norm),
        queries: image.rows(0, qkv, 0, width),
        keys_and_values: image.rows(0, qkv, width, 2 * width),
        output: place(image, &block.output),
        ffn: place_ffn(image, &block.ffn_norm, [&block.up, &block.down]),
    }
}

pub fn merger(tower: &Tower, image: &mut Image) -> FeedForward {
    place_ffn(image, &tower.output_norm, tower.merger.each_ref())
}

/// The largest buffer of any stage. Two are held at a time.
pub fn stage_bytes(tower: &Tower) -> u64 {
    let bytes = |place: &dyn Fn(&mut Image)| {
        let mut image = Image::default();
        place(&mut image);
        image.bytes + SLACK
    };
    let blocks = (0..tower.blocks.len()).map(|number| bytes(&|image| _ = block(tower, number, image)));
    let first = bytes(&|image| _ = embedding(tower, vec![0.0; tower.frames[0].count()], image));
    blocks.chain([bytes(&|image| _ = merger(tower, image))]).fold(first, u64::max)
}
