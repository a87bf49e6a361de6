//! Qwen3, dense and MoE, and Qwen3-Coder: attention with normed heads.

use super::family::Family;
use super::sizes::{FeedForward, Sizes};
use crate::{Recommended, RopePairs};

pub(super) const MOE: Family = Family {
    name: "qwen3moe",
    recommended: Recommended { temperature: 0.7, top_k: 20, top_p: 0.8, ..Recommended::PLAIN },
    without_reasoning: None,
    sizes: |directory| {
        Sizes::transformer(
            directory,
            FeedForward::moe(directory, "expert_feed_forward_length", false),
            RopePairs::Halves,
        )
    },
    ffn_norm: &["ffn_norm.weight"],
    before_mixer: |_| Some(Vec::new()),
    mixer: |layer| layer.mixer(|layer, shape| layer.normed_attention(shape, shape.query_width()), None),
    feed_forward: |layer| layer.feed_forward(),
};

pub(super) const DENSE: Family = Family {
    name: "qwen3",
    sizes: |directory| Sizes::transformer(directory, FeedForward::dense(directory), RopePairs::Halves),
    ..MOE
};
