//! Turns a spec into a model whose weights are still to be drawn.

use std::ops::Range;

use crate::{Draft, Head, Mtp, Rows, Size, Spec, TempModel, Tensor, TensorLayout, flash_next, keys, tensors};

impl Spec {
    /// The model without its weights, which are drawn as it is written. A model of any size takes little memory.
    pub fn plan(&self) -> Draft<Rows> {
        let mut plan = self.whole_plan();
        // One file has a place only for the model's own.
        plan.tensors.retain(|tensor| !(self.architecture.is_latent() && tensor.name.contains("nextn.hc_head")));
        plan
    }

    fn whole_plan(&self) -> Draft<Rows> {
        let TensorLayout { shards, head, mtp, .. } = self.layout;
        let mut plan = Draft { metadata: keys::metadata(self), tensors: tensors::trunk(self), shards };
        if head != Head::Own {
            plan.remove("output.weight");
        }
        if head == Head::Copied {
            let copy = Tensor { name: "output.weight".into(), ..plan.tensor("token_embd.weight").clone() };
            plan.tensors.push(copy);
        }
        if mtp == Mtp::Stored {
            plan.tensors.extend(tensors::mtp_block(self));
        }
        (0..=self.size.layers).for_each(|layer| self.fuse_layer(&mut plan, layer));
        plan
    }

    /// The plan of [`Spec::mtp_file`].
    pub fn mtp_plan(&self) -> Draft<Rows> {
        let mut plan =
            Self { layout: TensorLayout { mtp: Mtp::Stored, shards: 1, ..self.layout }, ..self.clone() }.whole_plan();
        let block = format!("blk.{}.", self.size.layers);
        plan.tensors.retain(|tensor| tensor.name.starts_with(&block) || !tensor.name.starts_with("blk."));
        // DeepSeek V4's has the head's last hyper-connection in place of the model's.
        for part in ["fn", "base", "scale"] {
            if let Some(own) = plan.remove(&format!("{block}nextn.hc_head_{part}.weight")) {
                let name = format!("output_hc_{part}.weight");
                *plan.tensor(&name) = Tensor { name: name.clone(), ..own };
            }
        }
        // The converter leaves out a table of n-grams, which no head reads.
        plan.remove("per_layer_token_embd.weight");
        plan.metadata.remove("qwen4exp.ple.layers");
        plan
    }

    /// Makes the model in memory, where a test can alter it.
    pub fn draft(&self) -> Draft {
        self.plan().drawn()
    }

    /// The model's MTP head as a file of its own, as llama.cpp's converter writes one: the model's keys, the tensors
    /// outside its layers, and the block that [`Mtp::Stored`] would add.
    pub fn mtp_file(&self) -> Draft {
        self.mtp_plan().drawn()
    }

    /// Writes the model to a temporary folder. It panics if it cannot.
    pub fn temp(&self) -> TempModel {
        self.plan().temp()
    }

    fn fuse_layer(&self, plan: &mut Draft<Rows>, layer: usize) {
        let Size { key_heads, value_heads, state_dim, experts, expert_width, .. } = self.size;
        if self.is_merged() {
            let rows = 2 * (key_heads + value_heads) * state_dim;
            fuse(plan, layer, ["attn_qkv", "attn_gate", "attn_qkv_gate"], 1, &[rows]);
            fuse(plan, layer, ["ssm_beta", "ssm_alpha", "ssm_beta_alpha"], 1, &[2 * value_heads]);
            let rows = self.size.hyper_rank + flash_next::STREAMS;
            fuse(plan, layer, ["hc_attn_down", "hc_attn_inject", "hc_attn_down_inject"], 1, &[rows]);
            fuse(plan, layer, ["hc_ffn_down", "hc_ffn_inject", "hc_ffn_down_inject"], 1, &[rows]);
        } else if self.layout.fused_ssm_in {
            let values = value_heads / key_heads * state_dim;
            fuse(plan, layer, ["attn_qkv", "attn_gate", "ssm_in"], key_heads, &[state_dim, state_dim, values, values]);
        }
        if self.layout.fused_gate_up {
            fuse(plan, layer, ["ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"], experts, &[expert_width; 2]);
        }
    }
}

/// Replaces the first two of `roles` by the third. Together the two hold a section for each of `part_rows`, with
/// that many rows for each of `groups` groups; the fused tensor holds each group's parts together.
fn fuse(plan: &mut Draft<Rows>, layer: usize, roles: [&str; 3], groups: usize, part_rows: &[usize]) {
    let [first, second, name] = roles.map(|role| format!("blk.{layer}.{role}.weight"));
    let (Some(mut fused), Some(second)) = (plan.remove(&first), plan.remove(&second)) else { return };
    let sections = [std::mem::take(&mut fused.data), second.data].concat();
    for group in 0..groups {
        let mut section = 0;
        for rows in part_rows {
            fused.data.extend(slice(&sections, section + group * rows..section + (group + 1) * rows));
            section += groups * rows;
        }
    }
    fused.shape[1] += second.shape[1];
    plan.tensors.push(Tensor { name, ..fused });
}

/// Some of the rows that `runs` hold together.
fn slice(runs: &[Rows], wanted: Range<usize>) -> impl Iterator<Item = Rows> {
    let mut start = 0;
    runs.iter().filter_map(move |run| {
        let [from, to] = [wanted.start, wanted.end].map(|row| row.saturating_sub(start).min(run.range.len()));
        start += run.range.len();
        (from < to).then(|| Rows { range: run.range.start + from..run.range.start + to, ..run.clone() })
    })
}
