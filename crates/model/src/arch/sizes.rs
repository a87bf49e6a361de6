//! The sizes and constants that a file's keys give, under the names that architectures share.

use super::hyper::Streams;
use super::keys::{refuse_unknown_arithmetic, sections};
use crate::directory::{Directory, PerLayer};
use crate::{AttentionShape, DeltaNetShape, Rope, RopePairs, Router, Scales, Shape, Yarn};

// Each limit is several times what published models use, and keeps every product of sizes far from overflow.
pub(super) const MAX_WIDTH: usize = 1 << 16;
const MAX_VOCAB: usize = 1 << 21;
const MAX_CONTEXT: usize = 1 << 24;
const MAX_EXPERTS: usize = 1 << 12;
pub(super) const MAX_HEADS: usize = 512;
/// Kernels keep one head in registers or shared memory.
pub(super) const MAX_HEAD_DIM: usize = 256;
/// A window lies in every state, and so in every snapshot.
pub(super) const MAX_WINDOW: usize = 4096;
/// An indexer's group lies within one page of a backend.
const MAX_GROUP: usize = 64;
const MAX_CHOSEN: usize = 1 << 16;

/// All that a model's blocks take their shapes from.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Sizes {
    pub shape: Shape,
    /// `None` for a layer that the keys give no heads.
    pub attention: PerLayer<Option<AttentionShape>>,
    /// All 0 in an architecture without recurrent layers.
    pub delta_net: DeltaNetShape,
    pub feed_forward: FeedForward,
    /// Multiplies each branch before it is added to the residual stream.
    pub residual_scale: f32,
    pub streams: Streams,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum FeedForward {
    Dense { width: PerLayer<usize> },
    Moe { experts: usize, top_k: usize, width: usize, shared_width: Option<usize> },
}

impl FeedForward {
    pub fn dense(directory: &Directory) -> Option<Self> {
        let key = "feed_forward_length";
        let widths = directory.counts(key, None, 1..=MAX_WIDTH)?;
        Some(Self::Dense { width: widths.try_map(|_, width| directory.whole_width(key, width))? })
    }

    /// Routed experts whose width is under `width_key`, with or without a shared one.
    pub fn moe(directory: &Directory, width_key: &str, shared: bool) -> Option<Self> {
        let experts = directory.count("expert_count", None, 1..=MAX_EXPERTS);
        let most = experts.unwrap_or(Router::MAX_TOP_K).min(Router::MAX_TOP_K);
        let top_k = directory.count("expert_used_count", None, 1..=most);
        let width = directory.width(width_key, None, MAX_WIDTH);
        let shared_width =
            if shared { Some(directory.width("expert_shared_feed_forward_length", None, MAX_WIDTH)?) } else { None };
        Some(Self::Moe { experts: experts?, top_k: top_k?, width: width?, shared_width })
    }
}

impl Sizes {
    /// Those of a plain transformer.
    pub fn transformer(directory: &Directory, feed_forward: Option<FeedForward>, pairs: RopePairs) -> Option<Self> {
        Self::with_attention(directory, feed_forward, |hidden, yarn| attention(directory, hidden, pairs, yarn))
    }

    /// Those of one whose layers read the keys of their attention themselves.
    pub fn without_attention(directory: &Directory, feed_forward: Option<FeedForward>) -> Option<Self> {
        Self::with_attention(directory, feed_forward, |_, _| Some(PerLayer::all(None)))
    }

    fn with_attention(
        directory: &Directory,
        feed_forward: Option<FeedForward>,
        attention: impl FnOnce(usize, Option<Yarn>) -> Option<PerLayer<Option<AttentionShape>>>,
    ) -> Option<Self> {
        refuse_unknown_arithmetic(directory);
        let hidden = directory.width("embedding_length", None, MAX_WIDTH);
        let context = directory.count("context_length", None, 1..=MAX_CONTEXT);
        let epsilon = directory.factor("attention.layer_norm_rms_epsilon", None);
        let vocab = match directory.file.tensor("token_embd.weight").map(|tensor| tensor.shape.get(1)) {
            Some(Some(&rows)) if rows <= MAX_VOCAB => Some(rows),
            Some(_) => {
                directory.problem(format!("tensor token_embd.weight is not a matrix of at most {MAX_VOCAB} rows"))
            }
            None => directory.problem("tensor token_embd.weight is missing".into()),
        };
        let yarn = yarn(directory, context?)?;
        // A stretched model's file may still give the context that it was trained with.
        let stretched = yarn.map_or(0, |yarn| (yarn.original_context as f32 * yarn.factor) as usize);
        let (context, scales) = (context?.max(stretched).min(MAX_CONTEXT), Scales { embedding: 1.0, logits: 1.0 });
        Some(Self {
            attention: attention(hidden?, yarn)?,
            shape: Shape { hidden: hidden?, residual_streams: 1, vocab: vocab?, context, epsilon: epsilon?, scales },
            delta_net: DeltaNetShape::default(),
            feed_forward: feed_forward?,
            residual_scale: 1.0,
            streams: Streams::One,
        })
    }

    /// Whether a layer that was trained with these sizes fits a model with the others.
    pub fn suit(&self, model: &Self, layer: usize) -> bool {
        let shape = Shape { context: model.shape.context, ..self.shape };
        let mut own = Self { shape, attention: model.attention.clone(), ..self.clone() };
        if let (FeedForward::Moe { top_k, .. }, FeedForward::Moe { top_k: used, .. }) =
            (&mut own.feed_forward, &model.feed_forward)
        {
            *top_k = *used;
        }
        own == *model && self.attention.of(layer) == model.attention.of(layer)
    }
}

fn attention(
    directory: &Directory,
    hidden: usize,
    pairs: RopePairs,
    yarn: Option<Yarn>,
) -> Option<PerLayer<Option<AttentionShape>>> {
    let heads = directory.counts("attention.head_count", None, 1..=MAX_HEADS)?;
    let most = heads.most();
    let kv_heads = directory.counts("attention.head_count_kv", Some(&heads), 1..=most)?;
    let head_dim = directory.width("attention.key_length", Some(hidden / most.max(1)), MAX_HEAD_DIM)?;
    directory.count("attention.value_length", Some(head_dim), head_dim..=head_dim)?;

    let rope = rope(directory, head_dim, pairs, yarn)?;
    let score_scale = directory.factor("attention.scale", Some((head_dim as f32).sqrt().recip()))?;

    heads.longer(&kv_heads).try_map(|layer, _| {
        let (heads, kv_heads) = (heads.of(layer), kv_heads.of(layer));
        let has_heads = heads > 0 && kv_heads > 0;
        let shares_evenly = !has_heads || heads.is_multiple_of(kv_heads);
        directory.require(shares_evenly, || format!("{heads} heads cannot share {kv_heads} KV heads"))?;
        Some(has_heads.then_some(AttentionShape { heads, kv_heads, head_dim, score_scale, rope, window: None }))
    })
}

pub(super) fn rope(directory: &Directory, head_dim: usize, pairs: RopePairs, yarn: Option<Yarn>) -> Option<Rope> {
    let dims = directory.count("rope.dimension_count", Some(head_dim), 2..=head_dim)?;
    directory.require(dims.is_multiple_of(2), || format!("{} is odd", directory.key("rope.dimension_count")))?;
    let base = directory.factor("rope.freq_base", Some(10_000.0))?;
    Some(Rope { dims, base, pairs, yarn, sections: sections(directory) })
}

/// An indexer's heads, their width, of which RoPE turns so much, and how many tokens or rows it chooses.
pub(super) fn indexer_sizes(directory: &Directory, turned: usize) -> Option<[usize; 3]> {
    let heads = directory.count("attention.indexer.head_count", None, 1..=MAX_HEADS);
    let dim = directory.width("attention.indexer.key_length", None, MAX_HEAD_DIM);
    let chosen = directory.count("attention.indexer.top_k", None, 1..=MAX_CHOSEN);
    let sizes @ [_, dim, _] = [heads?, dim?, chosen?];
    directory.require(turned <= dim, || format!("an indexer's heads of {dim} cannot turn {turned} dimensions"))?;
    Some(sizes)
}

/// Checks the size of an indexer's groups, which a key gave, against the tokens that it chooses.
pub(super) fn check_group(directory: &Directory, key: &str, group: usize, tokens: usize) -> Option<()> {
    directory.require(group.is_power_of_two() && group <= MAX_GROUP && tokens.is_multiple_of(group), || {
        format!("{} lists {group}, not a power of two up to {MAX_GROUP} that divides {tokens}", directory.key(key))
    })
}

/// The outer `None` is for a problem.
pub(super) fn yarn(directory: &Directory, context: usize) -> Option<Option<Yarn>> {
    let metadata = directory.file.metadata();
    let factor = metadata.f32(&directory.key("rope.scaling.factor")).filter(|factor| factor.is_finite());
    let is_yarn = metadata.str(&directory.key("rope.scaling.type")) == Some("yarn");
    let Some(factor) = factor.filter(|&factor| is_yarn && factor > 1.0) else { return Some(None) };
    let setting = |key: &str, default| directory.factor(&format!("rope.scaling.{key}"), Some(default));
    Some(Some(Yarn {
        factor,
        original_context: directory.count("rope.scaling.original_context_length", Some(context), 1..=MAX_CONTEXT)?,
        beta_fast: setting("yarn_beta_fast", 32.0)?,
        beta_slow: setting("yarn_beta_slow", 1.0)?,
        truncate: metadata.bool(&directory.key("rope.scaling.yarn_truncate")).unwrap_or(true),
        magnitude: setting("yarn_attn_factor", 1.0 + 0.1 * factor.ln())?,
    }))
}
