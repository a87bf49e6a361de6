//! The ways in which files store the same weights.

use crate::{Architecture, Draft, Size, Spec, Tensor, tensors};

/// Where the output head comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Head {
    /// Weights of its own.
    #[default]
    Own,
    /// A stored copy of the embedding: the same model as [`Head::Tied`].
    Copied,
    /// The embedding.
    Tied,
}

/// A trailing multi-token-prediction block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mtp {
    /// None.
    #[default]
    Absent,
    /// Counted in `block_count`, but without its tensors.
    Counted,
    /// Counted, with its tensors.
    Stored,
}

/// How a model is stored. In a fused pair the second tensor takes the first one's type, so the weights equal
/// those of the plain layout whenever the two types already agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// How many files.
    pub shards: usize,
    /// Where the output head comes from.
    pub head: Head,
    /// `ssm_in` for `attn_qkv` and `attn_gate`. Dense Qwen3.5 has `attn_qkv_gate` for them instead, and
    /// `ssm_beta_alpha` for `ssm_beta` and `ssm_alpha`.
    pub fused_ssm_in: bool,
    /// `ffn_gate_up_exps` for `ffn_gate_exps` and `ffn_up_exps`.
    pub fused_gate_up: bool,
    /// `general.alignment`.
    pub alignment: u32,
    /// A block after the last layer.
    pub mtp: Mtp,
}

impl Default for Layout {
    fn default() -> Self {
        Self { shards: 1, head: Head::Own, fused_ssm_in: false, fused_gate_up: false, alignment: 32, mtp: Mtp::Absent }
    }
}

impl Layout {
    /// The tensor that this one is fused after, or itself.
    pub(crate) fn first_of_pair(&self, architecture: Architecture, name: &str) -> String {
        let merged = self.fused_ssm_in && architecture == Architecture::Qwen35;
        match name {
            _ if merged && name.contains(".ssm_alpha.") => name.replace("ssm_alpha", "ssm_beta"),
            _ if self.fused_ssm_in && name.contains(".attn_gate.") => name.replace("attn_gate", "attn_qkv"),
            _ if self.fused_gate_up => name.replace("ffn_up_exps", "ffn_gate_exps"),
            _ => name.to_owned(),
        }
    }

    pub(crate) fn apply(&self, spec: &Spec, draft: &mut Draft) {
        draft.shards = self.shards;
        draft.metadata.insert("general.alignment", self.alignment);
        if self.head != Head::Own {
            draft.remove("output.weight");
        }
        if self.head == Head::Copied {
            let copy = Tensor { name: "output.weight".into(), ..draft.tensor("token_embd.weight").clone() };
            draft.tensors.push(copy);
        }
        if self.mtp != Mtp::Absent {
            draft.set("block_count", spec.size.layers as u32 + 1);
            draft.set("nextn_predict_layers", 1u32);
        }
        if self.mtp == Mtp::Stored {
            draft.tensors.extend(tensors::mtp_block(spec));
        }
        let Size { layers, key_heads, value_heads, state_dim, experts, expert_width, .. } = spec.size;
        for layer in 0..=layers {
            if self.fused_ssm_in && spec.architecture == Architecture::Qwen35 {
                let rows = 2 * (key_heads + value_heads) * state_dim;
                fuse(draft, layer, ["attn_qkv", "attn_gate", "attn_qkv_gate"], 1, &[rows]);
                fuse(draft, layer, ["ssm_beta", "ssm_alpha", "ssm_beta_alpha"], 1, &[2 * value_heads]);
            } else if self.fused_ssm_in {
                let values = value_heads / key_heads * state_dim;
                let rows = [state_dim, state_dim, values, values];
                fuse(draft, layer, ["attn_qkv", "attn_gate", "ssm_in"], key_heads, &rows);
            }
            if self.fused_gate_up {
                fuse(draft, layer, ["ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"], experts, &[expert_width; 2]);
            }
        }
    }
}

impl Draft {
    /// Replaces `attn_q`, `attn_k` and `attn_v`, which must have one type, by `attn_qkv` in every layer.
    pub fn fuse_attention(&mut self) {
        while let Some(query) = self.tensors.iter().find(|tensor| tensor.name.ends_with(".attn_q.weight")) {
            let names = ["q", "k", "v", "qkv"].map(|role| query.name.replace("attn_q", &format!("attn_{role}")));
            let parts: Vec<_> = names[..3].iter().filter_map(|name| self.remove(name)).collect();
            let shape = vec![parts[0].shape[0], parts.iter().map(|part| part.shape[1]).sum()];
            let data = parts.iter().flat_map(|part| &part.data).copied().collect();
            self.tensors.push(Tensor { name: names[3].clone(), kind: parts[0].kind, shape, data });
        }
    }
}

/// Replaces the first two of `roles` by the third. Together the two hold a section for each of `part_rows`, with
/// that many rows for each of `groups` groups; the fused tensor holds each group's parts together.
fn fuse(draft: &mut Draft, layer: usize, roles: [&str; 3], groups: usize, part_rows: &[usize]) {
    let [first, second, name] = roles.map(|role| format!("blk.{layer}.{role}.weight"));
    let (Some(mut fused), Some(second)) = (draft.remove(&first), draft.remove(&second)) else { return };
    let row_bytes = fused.kind.bytes_for(fused.shape[0]);
    let sections = [std::mem::take(&mut fused.data), second.data].concat();
    for group in 0..groups {
        let mut section = &sections[..];
        for len in part_rows.iter().map(|rows| rows * row_bytes) {
            fused.data.extend(&section[group * len..][..len]);
            section = &section[groups * len..];
        }
    }
    fused.shape[1] += second.shape[1];
    draft.tensors.push(Tensor { name, ..fused });
}
