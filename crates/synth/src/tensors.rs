//! The tensors of each architecture, in its plainest layout.

use crate::keys::GRANITE_EMBEDDING_SCALE;
use crate::maker::Maker;
use crate::{Architecture, Rows, Size, Spec, Tensor, flash_next, routing};

/// About how much larger those biases make an expert's inner values.
const CLAMPED_INNER_SPREAD: f32 = 16.0;

/// All but the MTP block.
pub(crate) fn trunk(spec: &Spec) -> Vec<Tensor<Rows>> {
    let Size { hidden, vocab, layers, .. } = spec.size;
    let granite = spec.architecture == Architecture::GraniteMoe;
    let mut top = Maker { spec, layer: None, made: Vec::new() };
    top.scaled("token_embd", &[hidden, vocab], if granite { GRANITE_EMBEDDING_SCALE.recip() } else { 1.0 });
    if spec.architecture == Architecture::Qwen4Exp {
        top.table();
    }
    top.entry("output_norm", "output_hc", false);
    top.scaled("output", &[hidden, vocab], 3.0 / (hidden as f32).sqrt());
    routing::calibrate(spec, None, &mut top.made);
    top.made.extend((0..layers).flat_map(|layer| block(spec, layer).made));
    top.made
}

/// A multi-token-prediction block, which follows the last layer.
pub(crate) fn mtp_block(spec: &Spec) -> Vec<Tensor<Rows>> {
    let (mut maker, hidden) = (block(spec, spec.size.layers), spec.size.hidden);
    maker.matrix("nextn.eh_proj", &[2 * hidden, hidden]);
    maker.norm("nextn.enorm", hidden);
    let streams = if spec.architecture == Architecture::Qwen4Exp { flash_next::STREAMS } else { 1 };
    maker.norm("nextn.hnorm", streams * hidden);
    maker.entry("nextn.shared_head_norm", "nextn.hc_head", false);
    maker.made
}

fn block(spec: &Spec, layer: usize) -> Maker<'_> {
    let mut maker = Maker { spec, layer: Some(layer), made: Vec::new() };
    if spec.architecture == Architecture::Qwen4Exp && layer == flash_next::table_layer(spec) {
        maker.ngrams();
    }
    maker.entry("attn_norm", "hc_attn", true);
    if spec.architecture.is_latent() {
        maker.latent_mixer(layer)
    } else if spec.is_recurrent(layer) {
        maker.delta_net()
    } else {
        maker.attention()
    };
    let is_gpt_oss = spec.architecture == Architecture::GptOss;
    let ffn_norm = if spec.architecture.is_hybrid() || is_gpt_oss { "post_attention_norm" } else { "ffn_norm" };
    maker.entry(ffn_norm, "hc_ffn", true);
    if spec.architecture.is_dense() || spec.architecture == Architecture::Glm5Next && layer < spec.leading_layers() {
        maker.ffn("", spec.size_of(layer).ffn_width)
    } else {
        maker.moe()
    };
    if is_gpt_oss {
        maker.biases_and_sinks();
    }
    routing::calibrate(spec, Some(layer), &mut maker.made);
    maker
}

impl Maker<'_> {
    /// What a block or a head reads the residual stream through: a norm, or the hyper-connection with this `stem`.
    fn entry(&mut self, norm: &str, stem: &str, injects: bool) {
        match self.spec.architecture {
            Architecture::Qwen4Exp => self.hyper(stem, injects),
            _ => self.norm(norm, self.spec.size.hidden),
        }
        if self.spec.architecture.is_latent() {
            self.sinkhorn(stem, injects);
        }
    }

    fn attention(&mut self) {
        let Size { hidden, heads, kv_heads, head_dim, .. } = self.spec.size_of(self.layer.unwrap_or(0));
        let gated = self.spec.architecture.is_hybrid();
        self.matrix("attn_q", &[hidden, heads * head_dim * if gated { 2 } else { 1 }]);
        self.matrix("attn_k", &[hidden, kv_heads * head_dim]);
        self.matrix("attn_v", &[hidden, kv_heads * head_dim]);
        self.matrix("attn_output", &[heads * head_dim, hidden]);
        if self.spec.architecture == Architecture::Qwen4Exp {
            self.indexer();
        }
        if self.spec.architecture.norms_heads() {
            self.norm("attn_q_norm", head_dim);
            self.norm("attn_k_norm", head_dim);
        }
    }

    /// What gpt-oss adds to a layer. The sinks rival the keys, and some gates and up values reach their limits.
    fn biases_and_sinks(&mut self) {
        let Size { hidden, heads, kv_heads, head_dim, experts, expert_width, .. } =
            self.spec.size_of(self.layer.unwrap_or(0));
        self.floats("attn_sinks.weight", &[heads], 2.0, 1.5);
        let shapes: [(&str, &[usize], f32); 8] = [
            ("attn_q", &[heads * head_dim], 0.3),
            ("attn_k", &[kv_heads * head_dim], 0.3),
            ("attn_v", &[kv_heads * head_dim], 0.3),
            ("attn_output", &[hidden], 0.3),
            ("ffn_gate_inp", &[experts], 0.3),
            ("ffn_gate_exps", &[expert_width, experts], 4.0),
            ("ffn_up_exps", &[expert_width, experts], 4.0),
            ("ffn_down_exps", &[hidden, experts], 0.3),
        ];
        for (role, shape, spread) in shapes {
            self.floats(&format!("{role}.bias"), shape, 0.0, spread);
        }
        let down = self.made.iter_mut().find(|tensor| tensor.name.ends_with("ffn_down_exps.weight"));
        down.expect("the layer has experts").data[0].spread /= CLAMPED_INNER_SPREAD;
    }

    fn delta_net(&mut self) {
        let Size { hidden, key_heads, value_heads, state_dim, .. } = self.spec.size;
        let values = value_heads * state_dim;
        let channels = 2 * key_heads * state_dim + values;
        self.matrix("attn_qkv", &[hidden, channels]);
        self.matrix("attn_gate", &[hidden, values]);
        if self.spec.architecture == Architecture::Qwen3Next {
            self.matrix("ssm_ba", &[hidden, 2 * value_heads]);
        } else {
            self.matrix("ssm_beta", &[hidden, value_heads]);
            self.matrix("ssm_alpha", &[hidden, value_heads]);
        }
        self.floats("ssm_conv1d.weight", &[4, channels], 0.0, 0.5);
        // Heads then remember from a few tokens to a few hundred.
        self.floats("ssm_dt.bias", &[value_heads], -3.5, 1.5);
        self.floats("ssm_a", &[value_heads], -1.0, 0.5);
        self.norm("ssm_norm", state_dim);
        self.matrix("ssm_out", &[values, hidden]);
    }

    fn moe(&mut self) {
        let Size { hidden, experts, expert_width, shared_width, .. } = self.spec.size;
        let spread = (hidden as f32).sqrt().recip();
        let router = self.name("ffn_gate_inp.weight");
        let kind = self.spec.exception(&router).unwrap_or(self.spec.mix.router_kind());
        self.random(router, kind, &[hidden, experts], 0.0, 1.2 * spread);
        self.matrix("ffn_gate_exps", &[hidden, expert_width, experts]);
        self.matrix("ffn_up_exps", &[hidden, expert_width, experts]);
        self.matrix("ffn_down_exps", &[expert_width, hidden, experts]);
        if self.spec.architecture.is_hybrid() {
            self.floats("ffn_gate_inp_shexp.weight", &[hidden], 0.0, spread);
            self.ffn("_shexp", shared_width);
        }
        if self.spec.architecture.is_latent() {
            self.choice_of_experts();
            self.ffn("_shexp", expert_width);
        }
    }

    fn ffn(&mut self, suffix: &str, width: usize) {
        let hidden = self.spec.size.hidden;
        self.matrix(&format!("ffn_gate{suffix}"), &[hidden, width]);
        self.matrix(&format!("ffn_up{suffix}"), &[hidden, width]);
        self.matrix(&format!("ffn_down{suffix}"), &[width, hidden]);
    }
}
