//! What DeepSeek V4 and GLM-5.3-Flash share: Sinkhorn streams, the outline of latent attention, and the experts.

use redlite_gguf::{Array, Value};

use super::hyper::Streams;
use super::layer::Layer;
use super::sizes::{FeedForward, MAX_WIDTH, Sizes};
use crate::directory::Directory;
use crate::{
    Activation, BlockDiagonal, Choice, Compressor, Ffn, IndexerShape, LatentAttention, LatentIndexer, LatentShape, Moe,
    Op, SharedExpert, Sinkhorn, Weighting,
};

const MAX_ITERATIONS: usize = 256;
const MAX_SHARED_EXPERTS: usize = 16;

pub(super) fn sizes(directory: &Directory, ends_in_mean: bool) -> Option<Sizes> {
    let count = directory.count("hyper_connection.count", None, Sinkhorn::STREAMS..=Sinkhorn::STREAMS);
    let iterations = directory.count("hyper_connection.sinkhorn_iterations", None, 1..=MAX_ITERATIONS);
    let epsilon = directory.factor("hyper_connection.epsilon", None);
    require_flag(directory, "expert_weights_norm", "experts' weights that are not normalized");
    let experts = FeedForward::moe(directory, "expert_feed_forward_length", false);
    let mut sizes = Sizes::without_attention(directory, experts)?;
    sizes.streams = Streams::Sinkhorn { iterations: iterations?, epsilon: epsilon?, ends_in_mean };
    sizes.shape.residual_streams = count?;
    Some(sizes)
}

/// Records a problem if a flag, or any of a list of them, is false.
pub(super) fn require_flag(directory: &Directory, key: &str, otherwise: &str) {
    let key = directory.key(key);
    let holds = match directory.file.metadata().get(&key) {
        Some(Value::Array(Array::Bool(flags))) => !flags.contains(&false),
        value => value != Some(&Value::Bool(false)),
    };
    directory.require(holds, || format!("the key {key} asks for {otherwise}, which is not supported"));
}

/// Attention with none of the optional parts. `roles` are those of the latent and of the output, and a query head is
/// at first `head_dim` wide.
pub(super) fn attention(
    layer: &Layer,
    shape: LatentShape,
    head_dim: usize,
    [latent, output]: [&str; 2],
    values: Option<BlockDiagonal>,
) -> Option<LatentAttention> {
    let rank = query_rank(layer)?;
    let [query_down, latent] =
        [("attn_q_a.weight", rank), (latent, shape.dim)].map(|(role, rows)| layer.input(role, rows));
    let [query_norm, latent_norm] = [("attn_q_a_norm.weight", rank), ("attn_kv_a_norm.weight", shape.dim)]
        .map(|(role, len)| layer.floats(role, &[len]));
    let (query_up, values) = (layer.matrix("attn_q_b.weight", rank, shape.heads * head_dim), values?);
    Some(LatentAttention {
        output: layer.output(output, values.matrix.rows)?,
        shape,
        query_down: query_down?,
        query_norm: query_norm?,
        query_up: query_up?,
        absorb: None,
        latent: latent?,
        latent_norm: latent_norm?,
        sinks: None,
        compressor: None,
        indexer: None,
        values,
    })
}

fn query_rank(layer: &Layer) -> Option<usize> {
    layer.directory.width("attention.q_lora_rank", None, MAX_WIDTH)
}

pub(super) fn indexer(layer: &Layer, shape: IndexerShape, keys: Option<Compressor>) -> Option<LatentIndexer> {
    let query = layer.matrix("indexer.attn_q_b.weight", query_rank(layer)?, shape.heads * shape.dim);
    let weights = layer.input("indexer.proj.weight", shape.heads)?;
    Some(LatentIndexer { shape, query: query?, weights, keys: keys? })
}

/// That of the layer's routed experts.
fn routed_activation(layer: &Layer) -> Option<Activation> {
    activation(layer, &["swiglu_clamp_exp", "swiglu_limit"])
}

/// The first of the keys that the file has gives the limit, for all layers or for each. None, or 0, is no limit.
fn activation(layer: &Layer, keys: &[&str]) -> Option<Activation> {
    let key = layer.directory.key(layer.directory.keyed_as(keys));
    let limit = match layer.directory.file.metadata().get(&key) {
        None => Some(0.0),
        // The list may end before an MTP head that has a file of its own.
        Some(Value::Array(Array::F32(limits))) => limits.get(layer.number).or(limits.last()).copied(),
        Some(value) => value.as_f32(),
    };
    match limit {
        Some(0.0) => Some(Activation::SwiGlu),
        Some(limit) if limit > 0.0 => Some(Activation::LimitedSwiGlu(limit)),
        _ => layer.directory.problem(format!("{key} is not a positive number, nor a list of them")),
    }
}

/// A dense network or a shared expert.
pub(super) fn ffn(layer: &Layer, suffix: &str, width: usize) -> Option<Ffn> {
    let activation = activation(layer, &["swiglu_clamp_shexp", "swiglu_clamp_exp", "swiglu_limit"]);
    let plain = layer.ffn(suffix, width)?;
    Some(Ffn { activation: activation?, ..plain })
}

/// The choice of most layers.
pub(super) fn biased(layer: &Layer, moe: &Moe) -> Option<Choice> {
    layer.floats("exp_probs_b.bias", &[moe.experts()]).map(Choice::Biased)
}

/// Routed experts, and a shared one without a gate. `usual` is the weighting of a file that names none.
pub(super) fn moe(layer: &Layer, usual: Weighting, choice: fn(&Layer, &Moe) -> Option<Choice>) -> Option<Op> {
    let Op::Moe(mut moe) = layer.feed_forward()? else { unreachable!("its sizes are those of a mixture") };
    let directory = layer.directory;
    let weighting = match directory.count("expert_gating_func", Some(0), 0..=u32::MAX as usize)? {
        0 => Some(usual),
        2 => Some(Weighting::Sigmoid),
        4 => Some(Weighting::SqrtSoftplus),
        other => directory.problem(format!("{} is {other}, not 2 or 4", directory.key("expert_gating_func"))),
    };
    let (choice, total) = (choice(layer, &moe), directory.factor("expert_weights_scale", Some(1.0)));
    let count = directory.count("expert_shared_count", Some(1), 1..=MAX_SHARED_EXPERTS)?;
    let (shared, activation) = (ffn(layer, "_shexp", count * moe.expert_width())?, routed_activation(layer)?);
    if shared.activation != activation {
        return layer.problem("gives its shared expert another limit than its routed ones".into());
    }
    (moe.router.weighting, moe.router.choice, moe.router.total_weight) = (weighting?, choice?, total?);
    (moe.activation, moe.shared) = (activation, Some(SharedExpert { scalar_gate: None, ffn: shared }));
    Some(Op::Moe(moe))
}
