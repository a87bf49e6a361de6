//! GLM-5.3-Flash, for text: KDA, latent attention with an indexer, no RoPE, and a few dense layers first.
//!
//! Where a key or a tensor has two names, the first is llama.cpp's and the second that of antirez's ds4.

use super::deepseek;
use super::family::Family;
use super::layer::Layer;
use super::sizes::{MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH, Sizes, check_group, indexer_sizes};
use crate::directory::Directory;
use crate::{
    Compressor, CompressorNorm, CompressorShape, DeltaNet, DeltaNetShape, HeadOrder, IndexerShape, Kda,
    LatentAttention, LatentIndexer, LatentShape, LayerNorm, Op, OutputGate, Recommended, Weighting,
};

pub(super) const FAMILY: Family = Family {
    name: "glm5-next",
    recommended: Recommended { top_p: 0.95, ..Recommended::PLAIN },
    without_reasoning: None,
    sizes,
    ffn_norm: &["ffn_norm.weight"],
    before_mixer: |_| Some(Vec::new()),
    mixer: |layer| match layer.roles().any(|role| role.starts_with("ssm_") || role.starts_with("kda_")) {
        true => kda(layer).map(Box::new).map(Op::DeltaNet),
        false => attention(layer).map(Box::new).map(Op::Latent),
    },
    feed_forward,
};

/// As Unsloth's first files call it.
pub(super) const OLDER: Family = Family { name: "glm5next", ..FAMILY };

fn sizes(directory: &Directory) -> Option<Sizes> {
    directory.count(directory.keyed_as(&["rope.dimension_count", "attention.rope_dimension_count"]), Some(0), 0..=0);
    deepseek::require_flag(directory, "attention.indexer.types", "layers that share an indexer");
    deepseek::require_flag(directory, "attention.indexer.kpool_select_tail", "attention without the latest tokens");
    let taps = DeltaNetShape::TAPS;
    directory.count(directory.keyed_as(&["ssm.conv_kernel", "linear_attention.conv_kernel"]), None, taps..=taps);
    let heads = directory.keyed_as(&["linear_attention.head_count", "attention.head_count"]);
    let heads = directory.count(heads, None, 1..=MAX_HEADS);
    let dim =
        directory.width(directory.keyed_as(&["kda.head_dim", "linear_attention.head_dimension"]), None, MAX_HEAD_DIM);
    let sizes = deepseek::sizes(directory, true)?;
    let (heads, order, output_gate) = (heads?, HeadOrder::Grouped, OutputGate::Sigmoid);
    let delta_net = DeltaNetShape { key_heads: heads, value_heads: heads, dim: dim?, order, output_gate };
    Some(Sizes { delta_net, ..sizes })
}

fn kda(layer: &Layer) -> Option<DeltaNet> {
    let (directory, shape) = (layer.directory, layer.sizes.delta_net);
    let (heads, dim, width) = (shape.value_heads, shape.dim, shape.value_width());
    let is_ds4 = layer.roles().any(|role| role.starts_with("kda_"));
    let role = |usual: &str, ds4: &str| if is_ds4 { format!("kda_{ds4}.weight") } else { usual.to_owned() };
    let low_rank = |part: &str| role(&format!("ssm_{part}.weight"), part);

    let roles = ["q", "k", "v"].map(|part| role(&format!("attn_{part}.weight"), part));
    let qkv = layer.inputs("attn_qkv.weight", roles.each_ref().map(|role| (role.as_str(), width)));
    let conv = ["q", "k", "v"].map(|part| {
        let role = role(&format!("ssm_conv1d_{part}.weight"), &format!("{part}_conv"));
        layer.floats(&role, &[DeltaNetShape::TAPS, 1, width])
    });
    let [gate, alpha] = ["g_a", "f_a"].map(|part| layer.input(&low_rank(part), dim));
    let [gate_up, alpha_up] = ["g_b", "f_b"].map(|part| layer.matrix(&low_rank(part), dim, width));
    let beta = layer.input(&role("ssm_beta.weight", "beta"), heads);
    let [decay_bias, decay_rate, norm] =
        [("ssm_dt.bias", "dt_bias", width), ("ssm_a", "a_log", heads), ("ssm_norm.weight", "o_norm", dim)]
            .map(|(usual, ds4, len)| layer.floats(&role(usual, ds4), &[len]));
    let output = layer.output(&role("attn_output.weight", "output"), width);

    let key = directory.key(directory.keyed_as(&["kda.gate_lower_bound", "linear_attention.gate_lower_bound"]));
    let lower_bound = directory.file.metadata().f32(&key).filter(|bound| bound.is_normal() && *bound < 0.0);
    let lower_bound =
        lower_bound.or_else(|| directory.problem(format!("{key} is missing or is not a negative number")))?;
    Some(DeltaNet {
        shape,
        qkv: qkv.into_iter().collect::<Option<_>>()?,
        gate: gate?,
        beta: beta?,
        alpha: alpha?,
        conv: conv.into_iter().collect::<Option<_>>()?,
        decay_bias: decay_bias?,
        decay_rate: decay_rate?,
        norm: norm?,
        output: output?,
        kda: Some(Kda { gate_up: gate_up?, alpha_up: alpha_up?, lower_bound, has_log_rate: is_ds4 }),
    })
}

fn attention(layer: &Layer) -> Option<LatentAttention> {
    let directory = layer.directory;
    let heads = directory.count("attention.head_count", None, 1..=MAX_HEADS);
    let dim = directory.width("attention.kv_lora_rank", None, LatentShape::MAX_DIM);
    let [key_dim, value_dim] = ["attention.key_length", "attention.value_length"]
        .map(|key| directory.width(directory.keyed_as(&[&format!("{key}_mla"), key]), None, LatentShape::MAX_DIM));
    let (heads, dim, key_dim, value_dim) = (heads?, dim?, key_dim?, value_dim?);
    let score_scale = (key_dim as f32).sqrt().recip();
    let shape = LatentShape { heads, dim, score_scale, rope: None, window: None, is_stateless: layer.is_mtp() };

    let absorb = directory.block_diagonal(&layer.name("attn_k_b.weight"), key_dim, dim, heads);
    let values = directory.block_diagonal(&layer.name("attn_v_b.weight"), dim, value_dim, heads);
    let indexer = indexer(layer);
    let plain = deepseek::attention(layer, shape, key_dim, ["attn_kv_a_mqa.weight", "attn_output.weight"], values)?;
    Some(LatentAttention { absorb: Some(absorb?), indexer: Some(indexer?), ..plain })
}

fn indexer(layer: &Layer) -> Option<LatentIndexer> {
    let directory = layer.directory;
    let key = directory.keyed_as(&["attention.indexer.kpool", "attention.indexer.pool_size"]);
    let (group, [heads, dim, tokens]) = (directory.count(key, None, 1..=MAX_WIDTH)?, indexer_sizes(directory, 0)?);
    check_group(directory, key, group, tokens)?;
    let keys = pooled_keys(layer, CompressorShape { dim, group, overlaps: false });
    deepseek::indexer(layer, IndexerShape { heads, dim, group, top_k: tokens / group }, keys)
}

fn pooled_keys(layer: &Layer, shape @ CompressorShape { dim, group, .. }: CompressorShape) -> Option<Compressor> {
    let value = layer.input("indexer.attn_k.weight", dim);
    let gate = layer.input(layer.stored_as(&["indexer_compressor_gate.weight", "indexer.pool_gate.weight"]), dim);
    let places =
        layer.matrix(layer.stored_as(&["indexer_compressor_ape.weight", "indexer.pool_ape.weight"]), dim, group);
    let [weights, bias] = ["weight", "bias"].map(|part| layer.floats(&format!("indexer.k_norm.{part}"), &[dim]));
    let epsilon = layer.directory.factor("attention.layer_norm_epsilon", Some(1e-6))?;
    let norm = CompressorNorm::Values(LayerNorm { weights: weights?, bias: bias? }, epsilon);
    Some(Compressor { shape, value: value?, gate: gate?, position_bias: places?, norm })
}

fn feed_forward(layer: &Layer) -> Option<Op> {
    if layer.number >= layer.directory.count("leading_dense_block_count", Some(0), 0..=u32::MAX as usize)? {
        return deepseek::moe(layer, Weighting::Sigmoid, deepseek::biased);
    }
    let width = layer.directory.width("feed_forward_length", None, MAX_WIDTH)?;
    deepseek::ffn(layer, "", width).map(Box::new).map(Op::Ffn)
}
