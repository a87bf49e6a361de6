//! OpenAI's gpt-oss: sinks, a window in every other layer, clamped experts, and a bias on every matrix of a layer.

use super::family::Family;
use super::layer::Layer;
use super::sizes::{FeedForward, MAX_WINDOW, Sizes};
use crate::directory::Directory;
use crate::{Activation, Attention, AttentionShape, Linear, Op, Recommended, RopePairs};

pub(super) const FAMILY: Family = Family {
    name: "gpt-oss",
    recommended: Recommended::PLAIN,
    without_reasoning: None,
    sizes,
    ffn_norm: &["post_attention_norm.weight"],
    before_mixer: |_| Some(Vec::new()),
    mixer: |layer| layer.mixer(attention, None),
    feed_forward,
};

fn sizes(directory: &Directory) -> Option<Sizes> {
    let moe = FeedForward::moe(directory, "expert_feed_forward_length", false);
    let window = directory.count("attention.sliding_window", None, 1..=MAX_WINDOW);
    let pattern = directory.count("attention.sliding_window_pattern", Some(2), 2..=2);
    let sizes = Sizes::transformer(directory, moe, RopePairs::Halves)?;
    let (window, _) = (window?, pattern?);
    // The popular files are older than this key.
    let truncate = directory.file.metadata().bool(&directory.key("rope.scaling.yarn_truncate")).unwrap_or(false);
    let attention = sizes.attention.try_map(|_, mut shape| {
        if let Some(shape) = &mut shape {
            shape.window = Some(window);
            shape.rope.yarn.iter_mut().for_each(|yarn| yarn.truncate = truncate);
        }
        Some(shape)
    });
    Some(Sizes { attention: attention?, ..sizes })
}

fn attention(layer: &Layer, shape: AttentionShape) -> Option<Attention> {
    let shape = AttentionShape { window: shape.window.filter(|_| layer.number.is_multiple_of(2)), ..shape };
    let (queries, width) = (shape.query_width(), shape.kv_width());
    let parts = [("attn_q.bias", queries), ("attn_k.bias", width), ("attn_v.bias", width)];
    let [query, key, value] = layer.biases("attn_qkv.bias", parts);
    let output = layer.floats("attn_output.bias", &[layer.sizes.shape.hidden]);
    let sinks = layer.floats("attn_sinks.weight", &[shape.heads]);
    let plain = layer.attention(shape, queries)?;
    Some(Attention {
        query: Linear { bias: Some(query?), ..plain.query },
        key: Linear { bias: Some(key?), ..plain.key },
        value: Linear { bias: Some(value?), ..plain.value },
        output: Linear { bias: Some(output?), ..plain.output },
        sinks: Some(sinks?),
        ..plain
    })
}

fn feed_forward(layer: &Layer) -> Option<Op> {
    let Op::Moe(mut moe) = layer.feed_forward()? else { unreachable!("its sizes are those of a mixture") };
    let (experts, width) = (moe.experts(), moe.expert_width());
    let router = layer.floats("ffn_gate_inp.bias", &[experts]);
    let [gate, up, down] = [("gate", width), ("up", width), ("down", layer.sizes.shape.hidden)]
        .map(|(part, rows)| layer.floats(&format!("ffn_{part}_exps.bias"), &[rows, experts]));
    moe.router.bias = Some(router?);
    moe.biases = Some([gate?, up?, down?]);
    moe.activation = Activation::ClampedSwiGlu;
    Some(Op::Moe(moe))
}
