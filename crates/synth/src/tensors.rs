//! The keys and tensors of each architecture, in its plainest layout.

use redlite_gguf::{BlockType, Metadata};

use crate::{Architecture, Draft, Mtp, Random, Size, Spec, Tensor, Yarn, random_blocks, vocabulary};

const GRANITE_EMBEDDING_SCALE: f32 = 12.0;

pub(crate) fn plain(spec: &Spec) -> Draft {
    let Size { hidden, vocab, layers, .. } = spec.size;
    let granite = spec.architecture == Architecture::GraniteMoe;
    let mut top = Maker { spec, layer: None, made: Vec::new() };
    top.scaled("token_embd", &[hidden, vocab], if granite { GRANITE_EMBEDDING_SCALE.recip() } else { 1.0 });
    top.norm("output_norm", hidden);
    top.scaled("output", &[hidden, vocab], 3.0 / (hidden as f32).sqrt());

    top.made.extend((0..layers).flat_map(|layer| block(spec, layer).made));
    Draft { metadata: metadata(spec), tensors: top.made, shards: 1 }
}

/// A multi-token-prediction block, which follows the last layer.
pub(crate) fn mtp_block(spec: &Spec) -> Vec<Tensor> {
    let (mut maker, hidden) = (block(spec, spec.size.layers), spec.size.hidden);
    maker.matrix("nextn.eh_proj", &[2 * hidden, hidden]);
    for role in ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"] {
        maker.norm(role, hidden);
    }
    maker.made
}

fn block(spec: &Spec, layer: usize) -> Maker<'_> {
    let mut maker = Maker { spec, layer: Some(layer), made: Vec::new() };
    maker.norm("attn_norm", spec.size.hidden);
    if spec.is_recurrent(layer) {
        maker.delta_net()
    } else {
        maker.attention()
    };
    maker.norm(if spec.architecture.is_hybrid() { "post_attention_norm" } else { "ffn_norm" }, spec.size.hidden);
    if spec.architecture.is_dense() {
        maker.ffn("", spec.size_of(layer).ffn_width)
    } else {
        maker.moe()
    };
    maker
}

struct Maker<'a> {
    spec: &'a Spec,
    layer: Option<usize>,
    made: Vec<Tensor>,
}

impl Maker<'_> {
    fn name(&self, role: &str) -> String {
        self.layer.map_or(role.to_owned(), |layer| format!("blk.{layer}.{role}"))
    }

    fn random(&mut self, name: String, kind: BlockType, shape: &[usize], spread: f32) {
        let data = random_blocks(kind, shape.iter().product(), spread, &mut Random::named(self.spec.seed, &name));
        self.made.push(Tensor { name, kind, shape: shape.to_vec(), data });
    }

    fn scaled(&mut self, role: &str, shape: &[usize], spread: f32) {
        let name = self.name(&format!("{role}.weight"));
        let kind = self.spec.matrix_type(&name, self.layer.unwrap_or(0), shape[0]);
        self.random(name, kind, shape, spread);
    }

    /// A matrix whose outputs are as large as its inputs.
    fn matrix(&mut self, role: &str, shape: &[usize]) {
        self.scaled(role, shape, (shape[0] as f32).sqrt().recip());
    }

    fn floats(&mut self, role: &str, shape: &[usize], mean: f32, spread: f32) {
        let name = self.name(role);
        let values = Random::named(self.spec.seed, &name).floats(shape.iter().product(), spread);
        let data = values.iter().flat_map(|value| (mean + value).to_le_bytes()).collect();
        self.made.push(Tensor { name, kind: BlockType::F32, shape: shape.to_vec(), data });
    }

    fn norm(&mut self, role: &str, width: usize) {
        self.floats(&format!("{role}.weight"), &[width], 1.0, 0.1);
    }

    fn attention(&mut self) {
        let Size { hidden, heads, kv_heads, head_dim, .. } = self.spec.size_of(self.layer.unwrap_or(0));
        let gated = self.spec.architecture.is_hybrid();
        self.matrix("attn_q", &[hidden, heads * head_dim * if gated { 2 } else { 1 }]);
        self.matrix("attn_k", &[hidden, kv_heads * head_dim]);
        self.matrix("attn_v", &[hidden, kv_heads * head_dim]);
        self.matrix("attn_output", &[heads * head_dim, hidden]);
        if self.spec.architecture != Architecture::GraniteMoe {
            self.norm("attn_q_norm", head_dim);
            self.norm("attn_k_norm", head_dim);
        }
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
        let kind = self.spec.exception(&router).unwrap_or(BlockType::F32);
        self.random(router, kind, &[hidden, experts], 1.2 * spread);
        self.matrix("ffn_gate_exps", &[hidden, expert_width, experts]);
        self.matrix("ffn_up_exps", &[hidden, expert_width, experts]);
        self.matrix("ffn_down_exps", &[expert_width, hidden, experts]);
        if self.spec.architecture.is_hybrid() {
            self.floats("ffn_gate_inp_shexp.weight", &[hidden], 0.0, spread);
            self.ffn("_shexp", shared_width);
        }
    }

    fn ffn(&mut self, suffix: &str, width: usize) {
        let hidden = self.spec.size.hidden;
        self.matrix(&format!("ffn_gate{suffix}"), &[hidden, width]);
        self.matrix(&format!("ffn_up{suffix}"), &[hidden, width]);
        self.matrix(&format!("ffn_down{suffix}"), &[width, hidden]);
    }
}

fn metadata(spec: &Spec) -> Metadata {
    let (size, dense) = (spec.size, spec.architecture.is_dense());
    let mut counts = vec![
        ("block_count", size.layers),
        ("context_length", size.context),
        ("embedding_length", size.hidden),
        ("feed_forward_length", if dense { size.ffn_width } else { size.expert_width }),
        ("attention.head_count", size.heads),
        ("attention.head_count_kv", size.kv_heads),
        ("attention.key_length", size.head_dim),
        ("attention.value_length", size.head_dim),
    ];
    if !dense {
        counts.extend([("expert_count", size.experts), ("expert_used_count", size.top_k)]);
        if spec.architecture != Architecture::GraniteMoe {
            counts.push(("expert_feed_forward_length", size.expert_width));
        }
        if spec.architecture.is_hybrid() {
            counts.push(("expert_shared_feed_forward_length", size.shared_width));
        }
    }
    let mut factors = vec![("attention.layer_norm_rms_epsilon", 1e-6f32)];
    match spec.architecture {
        Architecture::Qwen3Moe | Architecture::Qwen3 => factors.push(("rope.freq_base", 1e6)),
        Architecture::Qwen3Next | Architecture::Qwen35Moe | Architecture::Qwen35 => {
            counts.extend([
                ("rope.dimension_count", size.head_dim / 4),
                ("full_attention_interval", size.attention_every),
                ("ssm.conv_kernel", 4),
                ("ssm.state_size", size.state_dim),
                ("ssm.group_count", size.key_heads),
                ("ssm.time_step_rank", size.value_heads),
                ("ssm.inner_size", size.value_heads * size.state_dim),
            ]);
            factors.push(("rope.freq_base", 1e7));
        }
        Architecture::GraniteMoe => {
            counts.push(("rope.dimension_count", size.head_dim));
            // The branches and scores are scaled up from Granite's own, so that each weighs on the logits.
            factors.extend([
                ("rope.freq_base", 1.5e6),
                ("embedding_scale", GRANITE_EMBEDDING_SCALE),
                ("residual_scale", 0.7),
                ("attention.scale", 0.1),
                ("logit_scale", 0.6),
            ]);
        }
    }
    let (mut metadata, architecture) = (vocabulary::metadata(size.vocab), spec.architecture.name());
    metadata.insert("general.architecture", architecture);
    metadata.insert("general.name", "Random weights");
    if matches!(spec.architecture, Architecture::Qwen35Moe | Architecture::Qwen35) {
        // The pairs that turn with time, height and width, which are all the same position in text.
        let (pairs, third) = (size.head_dim as i32 / 8, (size.head_dim as i32 / 8 + 1) / 3);
        let time = (pairs + 2) / 3;
        metadata.insert(format!("{architecture}.rope.dimension_sections"), vec![time, third, pairs - time - third, 0]);
    }
    if let Some(Yarn { factor, original_context }) = spec.yarn {
        metadata.insert(format!("{architecture}.rope.scaling.type"), "yarn");
        factors.push(("rope.scaling.factor", factor));
        counts.push(("rope.scaling.original_context_length", original_context));
    }
    for (key, count) in counts {
        metadata.insert(format!("{architecture}.{key}"), count as u32);
    }
    for (key, factor) in factors {
        metadata.insert(format!("{architecture}.{key}"), factor);
    }
    let blocks = size.layers + usize::from(spec.layout.mtp != Mtp::Absent);
    for (key, list) in [
        ("attention.head_count", &spec.per_layer.heads),
        ("attention.head_count_kv", &spec.per_layer.kv_heads),
        ("feed_forward_length", &spec.per_layer.ffn_width),
    ] {
        if !list.is_empty() {
            // The converter's lists of whole numbers are signed.
            let values: Vec<_> = list.iter().cycle().take(blocks).map(|&count| count as i32).collect();
            metadata.insert(format!("{architecture}.{key}"), values);
        }
    }
    if spec.architecture == Architecture::Qwen35 && spec.layout.fused_ssm_in {
        let recurrent: Vec<_> = (0..blocks).map(|layer| spec.is_recurrent(layer)).collect();
        metadata.insert("qwen35.attention.recurrent_layers", recurrent);
    }
    metadata
}
