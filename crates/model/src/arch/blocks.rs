//! The keys and tensors that architectures name alike.

use crate::directory::Directory;
use crate::{
    Attention, AttentionShape, DeltaNetShape, ExpertTensor, Floats, Matrix, Moe, Rope, RopePairs, RoutedExperts,
    Scales, Shape, SharedExpert,
};

// Each limit is several times what published models use, and keeps every product of sizes far from overflow.
const MAX_WIDTH: usize = 1 << 16;
const MAX_VOCAB: usize = 1 << 21;
const MAX_CONTEXT: usize = 1 << 24;
const MAX_EXPERTS: usize = 1 << 12;
pub(super) const MAX_HEADS: usize = 512;
/// Kernels keep one head in registers or shared memory.
pub(super) const MAX_HEAD_DIM: usize = 256;

/// A layer with any of these is an attention layer.
pub(super) const ATTENTION_SIGNATURE: &[&str] =
    &["attn_q.weight", "attn_k.weight", "attn_v.weight", "attn_output.weight"];

/// The shape of a plain mixture-of-experts transformer, whose experts' width is under `width_key`.
pub(super) fn transformer_shape(directory: &Directory, width_key: &str, pairs: RopePairs) -> Option<Shape> {
    super::keys::refuse_unknown_arithmetic(directory);
    let hidden = directory.width("embedding_length", None, MAX_WIDTH);
    let context = directory.count("context_length", None, 1..=MAX_CONTEXT);
    let epsilon = directory.factor("attention.layer_norm_rms_epsilon", None);
    let experts = directory.count("expert_count", None, 1..=MAX_EXPERTS);
    let top_k =
        directory.count("expert_used_count", None, 1..=experts.unwrap_or(Shape::MAX_TOP_K).min(Shape::MAX_TOP_K));
    let expert_width = directory.width(width_key, None, MAX_WIDTH);
    let vocab = match directory.file.tensor("token_embd.weight").map(|tensor| tensor.shape.get(1)) {
        Some(Some(&rows)) if rows <= MAX_VOCAB => Some(rows),
        Some(_) => directory.problem(format!("tensor token_embd.weight is not a matrix of at most {MAX_VOCAB} rows")),
        None => directory.problem("tensor token_embd.weight is missing".into()),
    };
    Some(Shape {
        attention: attention_shape(directory, hidden?, pairs)?,
        hidden: hidden?,
        vocab: vocab?,
        context: context?,
        epsilon: epsilon?,
        experts: experts?,
        top_k: top_k?,
        expert_width: expert_width?,
        shared_width: 0,
        delta_net: DeltaNetShape::default(),
        scales: Scales { embedding: 1.0, residual: 1.0, logits: 1.0 },
    })
}

pub(super) fn shared_width(directory: &Directory) -> Option<usize> {
    directory.width("expert_shared_feed_forward_length", None, MAX_WIDTH)
}

fn attention_shape(directory: &Directory, hidden: usize, pairs: RopePairs) -> Option<AttentionShape> {
    let heads = directory.count("attention.head_count", None, 1..=MAX_HEADS)?;
    let kv_heads = directory.count("attention.head_count_kv", Some(heads), 1..=heads)?;
    directory.require(heads.is_multiple_of(kv_heads), || format!("{heads} heads cannot share {kv_heads} KV heads"))?;
    let head_dim = directory.width("attention.key_length", Some(hidden / heads), MAX_HEAD_DIM)?;
    directory.count("attention.value_length", Some(head_dim), head_dim..=head_dim)?;

    let dims = directory.count("rope.dimension_count", Some(head_dim), 2..=head_dim)?;
    directory.require(dims.is_multiple_of(2), || format!("{} is odd", directory.key("rope.dimension_count")))?;
    let base = directory.factor("rope.freq_base", Some(10_000.0))?;

    let score_scale = directory.factor("attention.scale", Some((head_dim as f32).sqrt().recip()))?;
    Some(AttentionShape { heads, kv_heads, head_dim, score_scale, rope: Rope { dims, base, pairs } })
}

/// The tensors of one layer.
pub(super) struct Block<'a> {
    pub directory: &'a Directory<'a>,
    pub shape: Shape,
    pub number: usize,
}

impl Block<'_> {
    pub fn name(&self, role: &str) -> String {
        format!("blk.{}.{role}", self.number)
    }

    pub fn problem<T>(&self, text: String) -> Option<T> {
        self.directory.problem(format!("layer {} {text}", self.number))
    }

    pub fn has(&self, role: &str) -> bool {
        self.directory.has(&self.name(role))
    }

    pub fn floats(&self, role: &str, shape: &[usize]) -> Option<Floats> {
        self.directory.floats(&self.name(role), shape)
    }

    /// A matrix that reads the residual stream.
    pub fn input(&self, role: &str, rows: usize) -> Option<Matrix> {
        self.directory.matrix(&self.name(role), self.shape.hidden, rows)
    }

    /// A matrix that writes the residual stream.
    pub fn output(&self, role: &str, cols: usize) -> Option<Matrix> {
        self.directory.matrix(&self.name(role), cols, self.shape.hidden)
    }

    /// Attention with no gate and no norms, whose `attn_q` has `query_rows` rows.
    pub fn attention(&self, query_rows: usize) -> Option<Attention> {
        let shape = self.shape.attention;
        let width = shape.kv_width();
        let [query, key, value] = if self.has("attn_qkv.weight") {
            let fused = self.input("attn_qkv.weight", query_rows + 2 * width);
            let parts = [(0, query_rows), (query_rows, width), (query_rows + width, width)];
            parts.map(|part| Some(fused.as_ref()?.gather(1, &[part])))
        } else {
            let parts = [("attn_q.weight", query_rows), ("attn_k.weight", width), ("attn_v.weight", width)];
            parts.map(|(role, rows)| self.input(role, rows))
        };
        let output = self.output("attn_output.weight", shape.query_width())?;
        Some(Attention {
            query: query?,
            gate: None,
            key: key?,
            value: value?,
            query_norm: None,
            key_norm: None,
            output,
        })
    }

    /// The same, with a norm on each query and key head.
    pub fn normed_attention(&self, query_rows: usize) -> Option<Attention> {
        let dim = self.shape.attention.head_dim;
        let [query_norm, key_norm] = ["attn_q_norm.weight", "attn_k_norm.weight"].map(|role| self.floats(role, &[dim]));
        let plain = self.attention(query_rows)?;
        Some(Attention { query_norm: Some(query_norm?), key_norm: Some(key_norm?), ..plain })
    }

    pub fn moe(&self) -> Option<Moe> {
        let router = self.input("ffn_gate_inp.weight", self.shape.experts);
        let routed = self.routed_experts();
        let shared = if self.shape.shared_width == 0 { None } else { Some(self.shared_expert()?) };
        Some(Moe { router: router?, routed: routed?, shared })
    }

    fn routed_experts(&self) -> Option<RoutedExperts> {
        let Shape { hidden, expert_width: width, experts, .. } = self.shape;
        let tensor = |role, cols, rows| self.directory.experts(&self.name(role), cols, rows, experts);
        let down = tensor("ffn_down_exps.weight", width, hidden);
        let [gate, up] = if self.has("ffn_gate_up_exps.weight") {
            let fused = tensor("ffn_gate_up_exps.weight", hidden, 2 * width)?;
            [0, fused.stride / 2].map(|start| Some(ExpertTensor { rows: width, start, ..fused.clone() }))
        } else {
            ["ffn_gate_exps.weight", "ffn_up_exps.weight"].map(|role| tensor(role, hidden, width))
        };
        Some(RoutedExperts { gate: gate?, up: up?, down: down? })
    }

    fn shared_expert(&self) -> Option<SharedExpert> {
        let width = self.shape.shared_width;
        let scalar_gate = self.floats("ffn_gate_inp_shexp.weight", &[self.shape.hidden]);
        let [gate, up] = ["ffn_gate_shexp.weight", "ffn_up_shexp.weight"].map(|role| self.input(role, width));
        let down = self.output("ffn_down_shexp.weight", width)?;
        Some(SharedExpert { scalar_gate: scalar_gate?, gate: gate?, up: up?, down })
    }
}
