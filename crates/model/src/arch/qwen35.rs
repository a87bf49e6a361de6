//! Qwen3.5, dense and MoE, and their successors. In text their rotation is the plain one of Qwen3-Next.

use super::family::Family;
use super::hybrid;
use super::layer::Layer;
use super::sizes::FeedForward;
use crate::{DeltaNet, HeadOrder, Recommended};

pub(super) const MOE: Family = Family {
    name: "qwen35moe",
    recommended: Recommended { temperature: 1.0, top_k: 20, top_p: 0.95, ..Recommended::PLAIN },
    without_reasoning: None,
    sizes: |directory| hybrid::sizes(directory, hybrid::moe(directory), HeadOrder::Tiled),
    ffn_norm: hybrid::FFN_NORM,
    before_mixer: |_| Some(Vec::new()),
    mixer: |layer| layer.mixer(hybrid::attention, Some(delta_net)),
    feed_forward: |layer| layer.feed_forward(),
};

pub(super) const DENSE: Family = Family {
    name: "qwen35",
    sizes: |directory| hybrid::sizes(directory, FeedForward::dense(directory), HeadOrder::Tiled),
    ..MOE
};

pub(super) fn delta_net(layer: &Layer) -> Option<DeltaNet> {
    let heads = layer.sizes.delta_net.value_heads;
    let [beta, alpha] =
        layer.inputs("ssm_beta_alpha.weight", [("ssm_beta.weight", heads), ("ssm_alpha.weight", heads)]);
    hybrid::delta_net(layer, hybrid::qkv_and_gate(layer), beta.zip(alpha))
}
