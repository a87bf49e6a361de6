//! DeepSeek V4 Flash, for text: a window and compressed rows in every layer, and experts by token id in the first few.

use super::deepseek;
use super::family::Family;
use super::layer::Layer;
use super::sizes::{self, MAX_HEADS, MAX_WIDTH, MAX_WINDOW, indexer_sizes};
use crate::{
    BlockDiagonal, Choice, Compressor, CompressorNorm, CompressorShape, IndexerShape, LatentAttention, LatentIndexer,
    LatentShape, Moe, Op, Recommended, Rope, RopePairs, Weighting, Yarn,
};

/// Tokens to a row, where an indexer chooses among the rows and where all are seen.
const FINE: usize = 4;
const COARSE: usize = 128;

pub(super) const FAMILY: Family = Family {
    name: "deepseek4",
    recommended: Recommended::PLAIN,
    without_reasoning: None,
    sizes: |directory| deepseek::sizes(directory, false),
    ffn_norm: &["ffn_norm.weight"],
    before_mixer: |_| Some(Vec::new()),
    mixer: |layer| attention(layer).map(Box::new).map(Op::Latent),
    feed_forward: |layer| deepseek::moe(layer, Weighting::SqrtSoftplus, choice),
};

fn attention(layer: &Layer) -> Option<LatentAttention> {
    let directory = layer.directory;
    let heads = directory.count("attention.head_count", None, 1..=MAX_HEADS);
    let dim = directory.width("attention.key_length", None, LatentShape::MAX_DIM);
    let window = directory.count("attention.sliding_window", None, 1..=MAX_WINDOW);
    directory.count("attention.head_count_kv", Some(1), 1..=1);
    let (group, heads, dim, window) = (ratio(layer)?, heads?, dim?, Some(window?));
    let (rope, score_scale) = (rope(layer, dim, group)?, (dim as f32).sqrt().recip());
    let shape = LatentShape { heads, dim, score_scale, rope: Some(rope), window, is_stateless: layer.is_mtp() };

    let sinks = layer.floats("attn_sinks.weight", &[heads]);
    let compressor = (group > 0).then(|| compressor(layer, "attn_compressor", dim, group));
    let indexer = (group == FINE).then(|| indexer(layer, rope));
    let roles = ["attn_kv.weight", "attn_output_b.weight"];
    let mut attention = deepseek::attention(layer, shape, dim, roles, values(layer, shape))?;
    attention.sinks = Some(sinks?);
    if let Some(compressor) = compressor {
        attention.compressor = Some(compressor?);
    }
    if let Some(indexer) = indexer {
        attention.indexer = Some(indexer?);
    }
    Some(attention)
}

/// Tokens to a compressed row, or 0 without any. The list may be longer than the model, or end before its MTP head.
fn ratio(layer: &Layer) -> Option<usize> {
    let (directory, key) = (layer.directory, "attention.compress_ratios");
    match directory.list(key)?.get(layer.number).map(|&ratio| ratio as usize) {
        _ if layer.is_mtp() => Some(0),
        Some(ratio @ (0 | FINE | COARSE)) => Some(ratio),
        Some(ratio) => directory.problem(format!("{} lists {ratio}, not 0, {FINE} or {COARSE}", directory.key(key))),
        None => directory.problem(format!("{} lists fewer numbers than there are layers", directory.key(key))),
    }
}

/// Only layers with compressed rows are stretched, and without YaRN's magnitude.
fn rope(layer: &Layer, dim: usize, ratio: usize) -> Option<Rope> {
    let plain = sizes::rope(layer.directory, dim, RopePairs::Adjacent, None)?;
    if ratio == 0 {
        return Some(plain);
    }
    let yarn = sizes::yarn(layer.directory, layer.sizes.shape.context)?.map(|yarn| Yarn { magnitude: 1.0, ..yarn });
    Some(Rope { base: layer.directory.factor("attention.compress_rope_freq_base", None)?, yarn, ..plain })
}

fn values(layer: &Layer, LatentShape { heads, dim, .. }: LatentShape) -> Option<BlockDiagonal> {
    let directory = layer.directory;
    let rank = directory.width("attention.output_lora_rank", None, MAX_WIDTH);
    let groups = directory.count("attention.output_group_count", None, 1..=heads)?;
    directory.require(heads.is_multiple_of(groups), || format!("{heads} heads do not make {groups} equal groups"))?;
    directory.block_diagonal(&layer.name("attn_output_a.weight"), heads / groups * dim, rank?, groups)
}

fn compressor(layer: &Layer, stem: &str, dim: usize, group: usize) -> Option<Compressor> {
    let shape = CompressorShape { dim, group, overlaps: group == FINE };
    let [value, gate] = ["kv", "gate"].map(|part| layer.input(&format!("{stem}_{part}.weight"), shape.width()));
    let bias = layer.matrix(&format!("{stem}_ape.weight"), shape.width(), group);
    let norm = CompressorNorm::Rows(layer.floats(&format!("{stem}_norm.weight"), &[dim])?);
    Some(Compressor { shape, value: value?, gate: gate?, position_bias: bias?, norm })
}

fn indexer(layer: &Layer, rope: Rope) -> Option<LatentIndexer> {
    let [heads, dim, top_k] = indexer_sizes(layer.directory, rope.dims)?;
    let keys = compressor(layer, "indexer_compressor", dim, FINE);
    deepseek::indexer(layer, IndexerShape { heads, dim, group: FINE, top_k }, keys)
}

fn choice(layer: &Layer, moe: &Moe) -> Option<Choice> {
    let is_by_id = layer.number < layer.directory.count("hash_layer_count", None, 0..=u32::MAX as usize)?;
    // Text has no use for the vision variant's bias, nor a table for any.
    for role in ["exp_probs_b_vl.bias", "exp_probs_b.bias"].into_iter().filter(|role| layer.has(role)) {
        layer.floats(role, &[moe.experts()]);
    }
    if !is_by_id || layer.is_mtp() {
        return deepseek::biased(layer, moe);
    }
    let name = layer.name("ffn_gate_tid2eid.weight");
    layer.directory.expert_table(&name, moe.router.top_k, layer.sizes.shape.vocab).map(Choice::ById)
}
