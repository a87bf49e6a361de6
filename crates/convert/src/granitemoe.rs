//! IBM Granite 3 MoE: from the names and settings of `transformers` to those of GGUF.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use redlite_gguf::{BlockType, Locate, Metadata};
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::tokenizer::TokenConfig;
use crate::weights::Planned;
use crate::{Error, Fault, json};

const ARCHITECTURE: &str = "granitemoe";

#[derive(Deserialize)]
pub(crate) struct Config {
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    num_attention_heads: std::num::NonZeroU32,
    num_key_value_heads: u32,
    num_local_experts: u32,
    num_experts_per_tok: u32,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    rope_theta: f32,
    attention_multiplier: f32,
    embedding_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(flatten)]
    pub tokens: TokenConfig,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join("config.json");
        let mut config: Value = json::read(&path)?;
        let unsupported = |why: String| Err(Fault::Unsupported(why).at(&path));
        if config["model_type"] != ARCHITECTURE {
            return unsupported(format!("its model_type is {}, and only {ARCHITECTURE} can be", config["model_type"]));
        }
        if config.get("hidden_act").is_some_and(|activation| activation != "silu") {
            return unsupported(format!("its activation is {}", config["hidden_act"]));
        }
        // Version 5 of `transformers` moved the settings of RoPE into `rope_parameters`.
        let rope = config["rope_parameters"].clone();
        if !config["rope_scaling"].is_null() || rope.get("rope_type").is_some_and(|kind| kind != "default") {
            return unsupported("it scales RoPE".into());
        }
        if let Some(base) = rope.get("rope_theta") {
            config["rope_theta"] = base.clone();
        }
        let config: Self = serde_json::from_value(config).map_err(|e| Fault::Damaged(e.to_string()).at(&path))?;
        if !config.hidden_size.is_multiple_of(config.num_attention_heads.get()) || !config.head_dim().is_multiple_of(2)
        {
            return unsupported("its heads do not divide its hidden size into pairs".into());
        }
        Ok(config)
    }

    fn head_dim(&self) -> u32 {
        self.hidden_size / self.num_attention_heads
    }

    pub fn describe(&self, metadata: &mut Metadata) {
        metadata.insert("general.architecture", ARCHITECTURE);
        for (key, count) in [
            ("block_count", self.num_hidden_layers),
            ("context_length", self.max_position_embeddings),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads.get()),
            ("attention.head_count_kv", self.num_key_value_heads),
            ("expert_count", self.num_local_experts),
            ("expert_used_count", self.num_experts_per_tok),
            ("rope.dimension_count", self.head_dim()),
            ("vocab_size", self.tokens.vocab_size),
        ] {
            metadata.insert(format!("{ARCHITECTURE}.{key}"), count);
        }
        for (key, factor) in [
            ("attention.layer_norm_rms_epsilon", self.rms_norm_eps),
            ("rope.freq_base", self.rope_theta),
            ("attention.scale", self.attention_multiplier),
            ("embedding_scale", self.embedding_multiplier),
            ("residual_scale", self.residual_multiplier),
            ("logit_scale", self.logits_scaling),
        ] {
            metadata.insert(format!("{ARCHITECTURE}.{key}"), factor);
        }
    }

    /// The tensors to write, with matrices of type `kind`.
    pub fn tensors<'a>(&self, checkpoint: &'a Checkpoint, kind: BlockType) -> Result<Vec<Planned<'a>>, Error> {
        let [hidden, vocab] = [self.hidden_size, self.tokens.vocab_size].map(|n| n as usize);
        let whole = |name: &str, kind, from: &str, shape: &[usize]| whole(checkpoint, name.into(), kind, from, shape);
        let mut tensors = vec![
            whole("token_embd", kind, "model.embed_tokens", &[vocab, hidden])?,
            whole("output_norm", BlockType::F32, "model.norm", &[hidden])?,
        ];
        if !self.tie_word_embeddings {
            tensors.push(whole("output", kind, "lm_head", &[vocab, hidden])?);
        }
        for layer in 0..self.num_hidden_layers {
            tensors.extend(self.layer(checkpoint, layer, kind)?);
        }
        // Leaving out a tensor, such as a bias, would change the answers. A tied head may be stored, and is unused.
        let used: HashSet<_> = tensors.iter().map(|t| t.source.name.as_str()).chain(["lm_head.weight"]).collect();
        match checkpoint.tensors.keys().find(|name| !used.contains(name.as_str())) {
            Some(name) => Err(Fault::Unsupported(format!("tensor {name:?} is unknown")).at(&checkpoint.folder)),
            None => Ok(tensors),
        }
    }

    fn layer<'a>(&self, checkpoint: &'a Checkpoint, layer: u32, kind: BlockType) -> Result<[Planned<'a>; 10], Error> {
        let [hidden, width, experts, dim, kv_heads] = [
            self.hidden_size,
            self.intermediate_size,
            self.num_local_experts,
            self.head_dim(),
            self.num_key_value_heads,
        ]
        .map(|n| n as usize);
        let whole = |role: &str, kind, from: &str, shape: &[usize]| {
            whole(checkpoint, format!("blk.{layer}.{role}"), kind, &format!("model.layers.{layer}.{from}"), shape)
        };
        // `transformers` rotates dimension `i` with `i + dim / 2`, and GGUF's Granite `2i` with `2i + 1`.
        let rotated = |role: &str, from: &str, rows: usize| -> Result<Planned<'a>, Error> {
            let stored = whole(role, kind, from, &[rows, hidden])?;
            let source_row = |row: usize| row - row % dim + row % 2 * (dim / 2) + row % dim / 2;
            Ok(Planned { rows: (0..rows).map(source_row).map(|row| row..row + 1).collect(), ..stored })
        };
        // Each expert has its gate rows, then its up rows.
        let half = |role: &str, half: usize| -> Result<Planned<'a>, Error> {
            let fused = whole(role, kind, "block_sparse_moe.input_linear", &[experts, 2 * width, hidden])?;
            let rows = (0..experts).map(|expert| (2 * expert + half) * width).map(|row| row..row + width).collect();
            Ok(Planned { shape: vec![hidden, width, experts], rows, ..fused })
        };
        Ok([
            whole("attn_norm", BlockType::F32, "input_layernorm", &[hidden])?,
            rotated("attn_k", "self_attn.k_proj", kv_heads * dim)?,
            rotated("attn_q", "self_attn.q_proj", hidden)?,
            whole("attn_v", kind, "self_attn.v_proj", &[kv_heads * dim, hidden])?,
            whole("attn_output", kind, "self_attn.o_proj", &[hidden, hidden])?,
            whole("ffn_norm", BlockType::F32, "post_attention_layernorm", &[hidden])?,
            whole("ffn_gate_inp", BlockType::F32, "block_sparse_moe.router.layer", &[experts, hidden])?,
            half("ffn_gate_exps", 0)?,
            half("ffn_up_exps", 1)?,
            whole("ffn_down_exps", kind, "block_sparse_moe.output_linear", &[experts, hidden, width])?,
        ])
    }
}

/// The tensor `from`, of this shape, with all its rows in their order.
fn whole<'a>(
    checkpoint: &'a Checkpoint,
    name: String,
    kind: BlockType,
    from: &str,
    shape: &[usize],
) -> Result<Planned<'a>, Error> {
    let source = checkpoint.source(&format!("{from}.weight"), shape)?;
    let shape: Vec<_> = shape.iter().rev().copied().collect();
    if !shape[0].is_multiple_of(kind.block_len()) {
        return Err(Fault::Unsupported(format!("the rows of {from} are not whole blocks")).at(&checkpoint.folder));
    }
    let all_rows = Range { start: 0, end: shape[1..].iter().product() };
    Ok(Planned { name: name + ".weight", kind, shape, source, rows: vec![all_rows] })
}
