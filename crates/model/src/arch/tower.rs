//! The vision tower of Qwen3.5 and its successors, in the file that llama.cpp calls `mmproj`.

use std::sync::Arc;

use redlite_gguf::{Array, Gguf, Value};

use super::sizes::{MAX_HEADS, MAX_WIDTH};
use crate::directory::Directory;
use crate::{Error, LayerNorm, Linear, Model, Picture, Tower, TowerBlock, TowerShape};

const PROJECTOR: &str = "qwen3vl_merger";
const MAX_BLOCKS: usize = 256;
const MAX_TABLE_SIDE: usize = 256;
/// The publisher's bounds on a picture, for files that carry none. Its largest is larger, but takes a CPU too long.
const LEAST_TOKENS: usize = 64;
const MOST_TOKENS: usize = 4096;

pub(crate) fn with_tower(model: Model, file: Gguf) -> Result<Model, Error> {
    let file = Arc::new(file);
    let unfit = |reason| Error::Tower { path: file.path().to_owned(), reason };
    check_kind(&model, &file).map_err(unfit)?;
    let directory = Directory::new(&file, "clip.vision");
    let found = tower(&directory, &file, model.shape.hidden).filter(|_| directory.is_sound());
    let tower = found.ok_or_else(|| unfit(directory.into_problems().swap_remove(0)))?;
    Ok(Model { tower: Some(tower), ..model })
}

fn check_kind(model: &Model, file: &Gguf) -> Result<(), String> {
    let text = |key| file.metadata().str(key).unwrap_or_default();
    if !model.can_see() {
        return Err(format!("a {} model takes no pictures", model.architecture));
    }
    if !Tower::is_file(file) {
        return Err(format!("its architecture is {:?}, not clip", text("general.architecture")));
    }
    match text("clip.projector_type") {
        PROJECTOR => Ok(()),
        other => Err(format!("its projector is {other:?}, not {PROJECTOR}")),
    }
}

fn tower(directory: &Directory, file: &Arc<Gguf>, hidden: usize) -> Option<Tower> {
    const SIDE: usize = TowerShape::PATCH_SIDE;
    let shape @ TowerShape { width, inner, output, .. } = shape(directory)?;
    directory.require(output == hidden, || format!("its embeddings are {output} wide, and the model's {hidden}"))?;
    let norm = |stem: &str| {
        let [weights, bias] = ["weight", "bias"].map(|part| directory.floats(&format!("{stem}.{part}"), &[width]));
        Some(LayerNorm { weights: weights?, bias: bias? })
    };
    let linear = |stem: &str, cols, rows| {
        let matrix = directory.matrix(&format!("{stem}.weight"), cols, rows)?;
        directory.require(matrix.scale.is_none(), || format!("tensor {stem}.scale is not supported"))?;
        Some(Linear { matrix, bias: Some(directory.floats(&format!("{stem}.bias"), &[rows])?) })
    };
    let block = |number: usize| {
        let stem = |role: &str| format!("v.blk.{number}.{role}");
        Some(TowerBlock {
            attention_norm: norm(&stem("ln1"))?,
            qkv: linear(&stem("attn_qkv"), width, 3 * width)?,
            output: linear(&stem("attn_out"), width, width)?,
            ffn_norm: norm(&stem("ln2"))?,
            up: linear(&stem("ffn_up"), width, inner)?,
            down: linear(&stem("ffn_down"), inner, width)?,
        })
    };
    let frame = |suffix: &str| directory.floats(&format!("v.patch_embd.weight{suffix}"), &[SIDE, SIDE, 3, width]);
    let tokens = |key: &str, default: usize| {
        let pixels = Picture::TOKEN_BYTES / 3;
        Some(directory.count(key, Some(default * pixels), 1..=u32::MAX as usize)?.div_ceil(pixels).min(MOST_TOKENS))
    };
    let joined = TowerShape::JOINED * width;
    let tower = Tower {
        file: file.clone(),
        shape,
        frames: [frame("")?, frame(".1")?],
        patch_bias: directory.floats("v.patch_embd.bias", &[width])?,
        table: directory.floats("v.position_embd.weight", &[width, shape.table_side.pow(2)])?,
        blocks: (0..directory.count("block_count", None, 1..=MAX_BLOCKS)?).map(block).collect::<Option<_>>()?,
        output_norm: norm("v.post_ln")?,
        merger: [linear("mm.0", joined, joined)?, linear("mm.2", joined, output)?],
        least_tokens: tokens("image_min_pixels", LEAST_TOKENS)?,
        most_tokens: tokens("image_max_pixels", MOST_TOKENS)?,
    };
    // Qwen3-VL's towers have the same name, and more tensors, which feed later layers of its model.
    match directory.unused().next() {
        Some(tensor) => directory.problem(format!("tensor {:?} is no part of this model's tower", tensor.name)),
        None => Some(tower),
    }
}

fn shape(directory: &Directory) -> Option<TowerShape> {
    const SIDE: usize = TowerShape::PATCH_SIDE;
    let metadata = directory.file.metadata();
    directory.count("patch_size", None, SIDE..=SIDE)?;
    directory.count("spatial_merge_size", Some(2), 2..=2)?;
    directory.require(metadata.bool("clip.use_gelu") == Some(true), || "its activation is not GELU".into())?;
    let width = directory.width("embedding_length", None, MAX_WIDTH / TowerShape::JOINED)?;
    let heads = directory.count("attention.head_count", None, 1..=MAX_HEADS)?;
    directory.require(width.is_multiple_of(8 * heads) && width / heads <= TowerShape::MAX_HEAD_DIM, || {
        format!("{heads} heads of a width of {width} are not supported")
    })?;
    let inner = directory.count("feed_forward_length", None, 1..=MAX_WIDTH)?;
    directory.require(inner.is_multiple_of(16), || format!("a feed-forward width of {inner} is not supported"))?;
    let colours = |key: &str, is_valid: fn(&f32) -> bool| {
        let found = match metadata.get(&directory.key(key)) {
            Some(Value::Array(Array::F32(list))) if list.iter().all(is_valid) => list[..].try_into().ok(),
            _ => None,
        };
        found.or_else(|| directory.problem(format!("{} is not a number for each colour", directory.key(key))))
    };
    Some(TowerShape {
        width,
        heads,
        inner,
        output: directory.width("projection_dim", None, MAX_WIDTH)?,
        table_side: directory.count("image_size", None, 2 * SIDE..=MAX_TABLE_SIDE * SIDE)? / SIDE,
        epsilon: directory.factor("attention.layer_norm_epsilon", None)?,
        mean: colours("image_mean", |mean| mean.is_finite())?,
        deviation: colours("image_std", |deviation| deviation.is_normal())?,
    })
}
