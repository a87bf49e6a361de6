//! What Qwen3-Next and Qwen3.5 share: gated DeltaNet and gated attention.

use super::layer::Layer;
use super::sizes::{FeedForward, MAX_HEAD_DIM, MAX_HEADS, Sizes};
use crate::directory::Directory;
use crate::{Attention, AttentionShape, DeltaNet, DeltaNetShape, HeadOrder, Matrix, OutputGate, RopePairs};

pub(super) const FFN_NORM: &[&str] = &["post_attention_norm.weight", "attn_post_norm.weight"];

/// Routed experts, with a shared one.
pub(super) fn moe(directory: &Directory) -> Option<FeedForward> {
    FeedForward::moe(directory, "expert_feed_forward_length", true)
}

pub(super) fn sizes(directory: &Directory, feed_forward: Option<FeedForward>, order: HeadOrder) -> Option<Sizes> {
    let sizes = Sizes::transformer(directory, feed_forward, RopePairs::Halves);
    Some(Sizes { delta_net: delta_net_shape(directory, order)?, ..sizes? })
}

fn delta_net_shape(directory: &Directory, order: HeadOrder) -> Option<DeltaNetShape> {
    let taps = directory.count("ssm.conv_kernel", None, DeltaNetShape::TAPS..=DeltaNetShape::TAPS);
    let [keys, values] = ["ssm.group_count", "ssm.time_step_rank"].map(|key| directory.count(key, None, 1..=MAX_HEADS));
    let dim = directory.width("ssm.state_size", None, MAX_HEAD_DIM)?;
    let (key_heads, value_heads, _) = (keys?, values?, taps?);
    let shared_evenly = value_heads.is_multiple_of(key_heads);
    directory.require(shared_evenly, || format!("{value_heads} value heads cannot share {key_heads} key heads"))?;
    directory.count("ssm.inner_size", None, value_heads * dim..=value_heads * dim)?;
    // Ollama's files may say which order they have.
    let is_tiled = directory.file.metadata().bool(&directory.key("ssm.v_head_reordered"));
    let order = is_tiled.map_or(order, |is_tiled| if is_tiled { HeadOrder::Tiled } else { HeadOrder::Grouped });
    Some(DeltaNetShape { key_heads, value_heads, dim, order, output_gate: OutputGate::Silu })
}

pub(super) fn attention(layer: &Layer, shape: AttentionShape) -> Option<Attention> {
    let dim = shape.head_dim;
    // Each head has its query rows, then its gate rows.
    let stored = layer.normed_attention(shape, 2 * shape.query_width())?;
    Some(Attention {
        query: stored.query.matrix.gather(shape.heads, &[(0, dim)]).into(),
        gate: Some(stored.query.matrix.gather(shape.heads, &[(dim, dim)])),
        ..stored
    })
}

/// The qkv and gate matrices, with no rows interleaved.
pub(super) fn qkv_and_gate(layer: &Layer) -> Option<(Matrix, Matrix)> {
    let shape = layer.sizes.delta_net;
    let parts = [("attn_qkv.weight", shape.channels()), ("attn_gate.weight", shape.value_width())];
    let [qkv, gate] = layer.inputs("attn_qkv_gate.weight", parts);
    qkv.zip(gate)
}

/// A DeltaNet mixer, given the two pairs of matrices that architectures store differently.
pub(super) fn delta_net(
    layer: &Layer,
    qkv_and_gate: Option<(Matrix, Matrix)>,
    beta_and_alpha: Option<(Matrix, Matrix)>,
) -> Option<DeltaNet> {
    let shape = layer.sizes.delta_net;
    let conv = layer.floats("ssm_conv1d.weight", &[DeltaNetShape::TAPS, shape.channels()]);
    let decay_roles = [layer.stored_as(&["ssm_dt.bias", "ssm_dt"]), "ssm_a"];
    let [decay_bias, decay_rate] = decay_roles.map(|role| layer.floats(role, &[shape.value_heads]));
    let norm = layer.floats("ssm_norm.weight", &[shape.dim]);
    let output = layer.output("ssm_out.weight", shape.value_width())?;
    let ((qkv, gate), (beta, alpha)) = (qkv_and_gate?, beta_and_alpha?);
    let (conv, decay_bias, decay_rate, norm) = (conv?, decay_bias?, decay_rate?, norm?);
    let (qkv, conv) = (vec![qkv], vec![conv]);
    Some(DeltaNet { shape, qkv, gate, beta, alpha, conv, decay_bias, decay_rate, norm, output, kda: None })
}
