//! The tensors of one layer, under the names that architectures share.

use super::family::holds_mtp;
use super::sizes::{FeedForward, Sizes};
use crate::directory::Directory;
use crate::{
    Activation, Attention, AttentionShape, Choice, DeltaNet, ExpertTensor, Ffn, Floats, Linear, Matrix, Moe, Op,
    RoutedExperts, Router, SharedExpert, Weighting,
};

/// A layer with any of these is an attention layer.
const ATTENTION_SIGNATURE: &[&str] = &["attn_q.weight", "attn_k.weight", "attn_v.weight", "attn_output.weight"];

/// Looks up the tensors of one layer.
pub(super) struct Layer<'a> {
    pub directory: &'a Directory<'a>,
    pub sizes: &'a Sizes,
    pub number: usize,
}

impl Layer<'_> {
    pub fn name(&self, role: &str) -> String {
        format!("blk.{}.{role}", self.number)
    }

    pub fn problem<T>(&self, text: String) -> Option<T> {
        self.directory.problem(format!("layer {} {text}", self.number))
    }

    pub fn has(&self, role: &str) -> bool {
        self.directory.has(&self.name(role))
    }

    /// Those of all its tensors.
    pub fn roles(&self) -> impl Iterator<Item = &str> {
        let prefix = self.name("");
        self.directory.file.tensors().iter().filter_map(move |tensor| tensor.name.strip_prefix(&prefix))
    }

    pub fn is_mtp(&self) -> bool {
        holds_mtp(self.directory.file, self.number)
    }

    /// Attention or DeltaNet, as its tensors say.
    pub fn mixer(
        &self,
        attention: fn(&Layer, AttentionShape) -> Option<Attention>,
        delta_net: Option<fn(&Layer) -> Option<DeltaNet>>,
    ) -> Option<Op> {
        let recurrent = self.roles().find(|role| role.starts_with("ssm_"));
        match (recurrent, self.roles().find(|role| ATTENTION_SIGNATURE.contains(role)), delta_net) {
            (None, Some(_), _) => match self.sizes.attention.of(self.number) {
                Some(shape) => attention(self, shape).map(Box::new).map(Op::Attention),
                None => self.problem("has attention tensors, but a head count of 0".into()),
            },
            (Some(_), None, Some(delta_net)) => delta_net(self).map(Box::new).map(Op::DeltaNet),
            (Some(_), None, None) => {
                self.problem(format!("is recurrent, which no {} layer is", self.directory.architecture))
            }
            (Some(a), Some(b), _) => self.problem(format!("mixes recurrent and attention tensors ({a:?}, {b:?})")),
            (None, None, _) => self.problem("is of an unknown kind: it has no recurrent or attention tensors".into()),
        }
    }

    /// The one that it has of several names for a tensor, or else the first.
    pub fn stored_as<'r>(&self, roles: &[&'r str]) -> &'r str {
        roles.iter().find(|role| self.has(role)).unwrap_or(&roles[0])
    }

    pub fn floats(&self, role: &str, shape: &[usize]) -> Option<Floats> {
        self.directory.floats(&self.name(role), shape)
    }

    pub fn matrix(&self, role: &str, cols: usize, rows: usize) -> Option<Matrix> {
        self.directory.matrix(&self.name(role), cols, rows)
    }

    /// A matrix that reads the residual stream.
    pub fn input(&self, role: &str, rows: usize) -> Option<Matrix> {
        self.matrix(role, self.sizes.shape.hidden, rows)
    }

    /// Several, each with its role and rows. A file may hold them one after another in a tensor called `merged`.
    pub fn inputs<const N: usize>(&self, merged: &str, parts: [(&str, usize); N]) -> [Option<Matrix>; N] {
        self.matrices(merged, self.sizes.shape.hidden, parts)
    }

    /// The same for an input of any width.
    pub fn matrices<const N: usize>(
        &self,
        merged: &str,
        cols: usize,
        parts: [(&str, usize); N],
    ) -> [Option<Matrix>; N] {
        let part = |whole: &Matrix, first, rows| whole.gather(1, &[(first, rows)]);
        self.parts(merged, parts, |role, rows| self.matrix(role, cols, rows), part)
    }

    /// The same for their biases.
    pub fn biases<const N: usize>(&self, merged: &str, parts: [(&str, usize); N]) -> [Option<Floats>; N] {
        self.parts(merged, parts, |role, rows| self.floats(role, &[rows]), Floats::slice)
    }

    fn parts<T, const N: usize>(
        &self,
        merged: &str,
        parts: [(&str, usize); N],
        find: impl Fn(&str, usize) -> Option<T>,
        part: fn(&T, usize, usize) -> T,
    ) -> [Option<T>; N] {
        if !self.has(merged) {
            return parts.map(|(role, rows)| find(role, rows));
        }
        let (whole, mut end) = (find(merged, parts.iter().map(|part| part.1).sum()), 0);
        parts.map(|(_, rows)| {
            end += rows;
            Some(part(whole.as_ref()?, end - rows, rows))
        })
    }

    /// A matrix that writes the residual stream.
    pub fn output(&self, role: &str, cols: usize) -> Option<Matrix> {
        self.matrix(role, cols, self.sizes.shape.hidden)
    }

    /// Attention with no gate and no norms, whose `attn_q` has `query_rows` rows.
    pub fn attention(&self, shape: AttentionShape, query_rows: usize) -> Option<Attention> {
        let width = shape.kv_width();
        let parts = [("attn_q.weight", query_rows), ("attn_k.weight", width), ("attn_v.weight", width)];
        let [query, key, value] = self.inputs("attn_qkv.weight", parts);
        let output = self.output("attn_output.weight", shape.query_width())?;
        let [query, key, value, output] = [query?, key?, value?, output].map(Linear::from);
        Some(Attention {
            shape,
            query,
            gate: None,
            key,
            value,
            query_norm: None,
            key_norm: None,
            sinks: None,
            indexer: None,
            output,
        })
    }

    /// The same, with a norm on each query and key head.
    pub fn normed_attention(&self, shape: AttentionShape, query_rows: usize) -> Option<Attention> {
        let [query_norm, key_norm] =
            ["attn_q_norm.weight", "attn_k_norm.weight"].map(|role| self.floats(role, &[shape.head_dim]));
        let plain = self.attention(shape, query_rows)?;
        Some(Attention { query_norm: Some(query_norm?), key_norm: Some(key_norm?), ..plain })
    }

    pub fn feed_forward(&self) -> Option<Op> {
        Some(match self.sizes.feed_forward {
            FeedForward::Dense { ref width } => Op::Ffn(Box::new(self.ffn("", width.of(self.number))?)),
            FeedForward::Moe { experts, top_k, width, shared_width } => {
                let (matrix, routed) =
                    (self.input("ffn_gate_inp.weight", experts), self.routed_experts(experts, width));
                let shared = if let Some(width) = shared_width { Some(self.shared_expert(width)?) } else { None };
                let (weighting, choice) = (Weighting::Softmax, Choice::Best);
                let router = Router { matrix: matrix?, bias: None, top_k, weighting, total_weight: 1.0, choice };
                Op::Moe(Box::new(Moe { router, routed: routed?, biases: None, activation: Activation::SwiGlu, shared }))
            }
        })
    }

    pub fn ffn(&self, suffix: &str, width: usize) -> Option<Ffn> {
        if width == 0 {
            return self.problem("has a feed-forward length of 0".into());
        }
        let [gate, up, down, merged] =
            ["gate", "up", "down", "gate_up"].map(|part| format!("ffn_{part}{suffix}.weight"));
        let [gate, up] = self.inputs(&merged, [(&gate, width), (&up, width)]);
        let down = self.output(&down, width)?;
        Some(Ffn { gate: gate?, up: up?, down, activation: Activation::SwiGlu })
    }

    fn routed_experts(&self, experts: usize, width: usize) -> Option<RoutedExperts> {
        let hidden = self.sizes.shape.hidden;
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

    fn shared_expert(&self, width: usize) -> Option<SharedExpert> {
        let scalar_gate = self.floats("ffn_gate_inp_shexp.weight", &[self.sizes.shape.hidden]);
        let ffn = self.ffn("_shexp", width)?;
        Some(SharedExpert { scalar_gate: Some(scalar_gate?), ffn })
    }
}
