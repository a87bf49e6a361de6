//! Where the weights of each stage of the tower lie on the device, while it is their turn.

use redlite_model::{Floats, LayerNorm, Linear, Matrix, Tower, TowerShape};

use crate::abi::Ptr;
use crate::image::Image;
use crate::stored::Stored;
use crate::weights::Placer;

#[derive(Clone, Copy)]
pub struct Norm {
    pub weights: Ptr<f32>,
    pub bias: Ptr<f32>,
}

#[derive(Clone, Copy)]
pub struct Affine {
    /// Its columns are padded to a multiple of 32.
    pub matrix: Stored,
    pub bias: Ptr<f32>,
}

/// A norm, and the two matrices that follow it.
#[derive(Clone, Copy)]
pub struct Branch {
    pub norm: Norm,
    pub first: Affine,
    pub second: Affine,
}

pub struct Embedding {
    pub frames: [Stored; 2],
    pub table: Ptr<f32>,
    pub bias: Ptr<f32>,
}

pub fn embedding(placer: &mut Placer, tower: &Tower) -> Embedding {
    let (rows, cols) = (tower.shape.width, TowerShape::PATCH_VALUES);
    let frames = tower.frames.clone().map(|Floats { name, kind, extent }| {
        placer.matrix(&Matrix { name, kind, rows, cols, extents: vec![extent], scale: None })
    });
    Embedding { frames, table: placer.floats(&tower.table), bias: placer.floats(&tower.patch_bias) }
}

fn branch(placer: &mut Placer, norm: &LayerNorm, linears: [&Linear; 2]) -> Branch {
    let [first, second] =
        linears.map(|linear| Affine { matrix: placer.padded(&linear.matrix), bias: placer.optional(&linear.bias) });
    Branch { norm: Norm { weights: placer.floats(&norm.weights), bias: placer.floats(&norm.bias) }, first, second }
}

/// Attention, and the feed-forward network.
pub fn block(placer: &mut Placer, tower: &Tower, number: usize) -> [Branch; 2] {
    let block = &tower.blocks[number];
    let attention = branch(placer, &block.attention_norm, [&block.qkv, &block.output]);
    [attention, branch(placer, &block.ffn_norm, [&block.up, &block.down])]
}

pub fn merger(placer: &mut Placer, tower: &Tower) -> Branch {
    branch(placer, &tower.output_norm, tower.merger.each_ref())
}

/// A stage at an address, and what to put there.
pub fn placed<T>(start: Ptr<u8>, exact: bool, place: impl FnOnce(&mut Placer) -> T) -> (T, Image) {
    let mut placer = Placer::new(start.0, exact);
    (place(&mut placer), placer.image)
}

/// The bytes of each of two slots, which blocks take by turns. The embedding takes one, and the merger both.
pub fn slot_bytes(tower: &Tower, exact: bool) -> usize {
    let blocks =
        (0..tower.blocks.len()).map(|number| placed(Ptr::NULL, exact, |placer| block(placer, tower, number)).1);
    let embedding = placed(Ptr::NULL, exact, |placer| embedding(placer, tower)).1;
    let merger = placed(Ptr::NULL, exact, |placer| merger(placer, tower)).1;
    blocks
        .chain([embedding])
        .map(|image| image.bytes())
        .fold(merger.bytes().div_ceil(2), usize::max)
        .next_multiple_of(256)
}
