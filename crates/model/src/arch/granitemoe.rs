//! IBM Granite 3 MoE: plain attention and routed experts, with constant factors on most branches.

use super::family::Family;
use super::sizes::{FeedForward, Sizes};
use crate::directory::Directory;
use crate::{Recommended, RopePairs, Scales, Shape};

pub(super) const FAMILY: Family = Family {
    name: "granitemoe",
    // IBM's generation settings leave sampling off.
    recommended: Recommended { temperature: 0.0, ..Recommended::PLAIN },
    without_reasoning: None,
    sizes,
    ffn_norm: &["ffn_norm.weight"],
    before_mixer: |_| Some(Vec::new()),
    mixer: |layer| layer.mixer(|layer, shape| layer.attention(shape, shape.query_width()), None),
    feed_forward: |layer| layer.feed_forward(),
};

fn sizes(directory: &Directory) -> Option<Sizes> {
    let sizes =
        Sizes::transformer(directory, FeedForward::moe(directory, "feed_forward_length", false), RopePairs::Adjacent);
    let [embedding, residual, logit_divisor] =
        ["embedding_scale", "residual_scale", "logit_scale"].map(|key| directory.factor(key, Some(1.0)));
    let (scales, sizes) = (Scales { embedding: embedding?, logits: logit_divisor?.recip() }, sizes?);
    Some(Sizes { shape: Shape { scales, ..sizes.shape }, residual_scale: residual?, ..sizes })
}
