//! Qwen3-Next and Qwen3-Coder-Next, whose files group DeltaNet's rows by key head.

use super::family::Family;
use super::hybrid;
use super::layer::Layer;
use crate::{HeadOrder, Matrix, Recommended};

pub(super) const FAMILY: Family = Family {
    name: "qwen3next",
    recommended: Recommended { temperature: 0.7, top_k: 20, top_p: 0.8, ..Recommended::PLAIN },
    without_reasoning: None,
    sizes: |directory| hybrid::sizes(directory, hybrid::moe(directory), HeadOrder::Grouped),
    ffn_norm: hybrid::FFN_NORM,
    before_mixer: |_| Some(Vec::new()),
    mixer: |layer| {
        layer.mixer(
            hybrid::attention,
            Some(|layer| hybrid::delta_net(layer, qkv_and_gate(layer), beta_and_alpha(layer))),
        )
    },
    feed_forward: |layer| layer.feed_forward(),
};

/// Early files fuse the two, with each key head's q, k, v and z together.
fn qkv_and_gate(layer: &Layer) -> Option<(Matrix, Matrix)> {
    if !layer.has("ssm_in.weight") {
        return hybrid::qkv_and_gate(layer);
    }
    let shape = layer.sizes.delta_net;
    let fused = layer.input("ssm_in.weight", shape.channels() + shape.value_width())?;
    let (dim, values) = (shape.dim, shape.value_width() / shape.key_heads);
    let qkv = fused.gather(shape.key_heads, &[(0, dim), (dim, dim), (2 * dim, values)]);
    Some((qkv, fused.gather(shape.key_heads, &[(2 * dim + values, values)])))
}

/// Each key head has the β rows of its value heads, then their α rows.
fn beta_and_alpha(layer: &Layer) -> Option<(Matrix, Matrix)> {
    let shape = layer.sizes.delta_net;
    let fused = layer.input("ssm_ba.weight", 2 * shape.value_heads)?;
    let group = shape.value_heads / shape.key_heads;
    Some((fused.gather(shape.key_heads, &[(0, group)]), fused.gather(shape.key_heads, &[(group, group)])))
}
