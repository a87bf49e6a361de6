//! DeepSeek V4 Flash and GLM-5.3-Flash, as llama.cpp's converter writes them.

use redlite_gguf::{BlockType, Metadata, Value};

use crate::flash_next::STREAMS;
use crate::maker::Maker;
use crate::{Architecture, Size, Spec};

/// Tokens in an indexer's group, and in a row of the layers without one.
const FINE: usize = 4;
const COARSE: usize = 128;
/// Of the logarithm of KDA's decay.
pub(crate) const LOWER_BOUND: f32 = -5.0;

impl Spec {
    /// GLM keeps a layer with experts.
    pub(crate) fn leading_layers(&self) -> usize {
        self.size.leading_layers.min(self.size.layers - usize::from(self.architecture == Architecture::Glm5Next))
    }

    /// Of a layer of DeepSeek V4. The first two have only a window, unless the model would then lack another kind.
    fn compress_ratio(&self, layer: usize) -> usize {
        match layer.checked_sub(self.size.layers.saturating_sub(2).min(2)) {
            Some(rest) if layer < self.size.layers => [FINE, COARSE][rest % 2],
            _ => 0,
        }
    }
}

/// Adds the keys of a file of so many blocks, in place of any usual ones.
pub(crate) fn add_keys(spec: &Spec, blocks: usize, metadata: &mut Metadata) {
    let (size, count) = (spec.size, |count: usize| Value::U32(count as u32));
    let listed = |len: usize, each: &dyn Fn(usize) -> usize| {
        Value::from(Vec::from_iter((0..len).map(|layer| each(layer) as i32)))
    };
    let limits = Value::from(vec![size.swiglu_limit as f32; blocks]);
    let shared = [
        ("attention.key_length", count(size.latent_dim)),
        ("attention.value_length", count(size.latent_dim)),
        ("attention.q_lora_rank", count(size.query_rank)),
        ("attention.indexer.head_count", count(size.index_heads)),
        ("attention.indexer.key_length", count(size.index_dim)),
        ("hyper_connection.count", count(STREAMS)),
        ("hyper_connection.sinkhorn_iterations", count(20)),
        ("hyper_connection.epsilon", 1e-6f32.into()),
        ("expert_shared_count", count(1)),
        ("expert_weights_norm", true.into()),
        ("swiglu_clamp_exp", limits.clone()),
        ("swiglu_clamp_shexp", limits),
    ];
    let own = match spec.architecture {
        Architecture::DeepSeek4 => vec![
            ("attention.head_count_kv", count(1)),
            ("attention.sliding_window", count(size.window)),
            ("attention.indexer.top_k", count(size.index_budget / FINE)),
            ("attention.output_group_count", count(size.output_groups)),
            ("attention.output_lora_rank", count(size.output_rank)),
            ("attention.compress_ratios", listed(size.layers + 1, &|layer| spec.compress_ratio(layer))),
            ("attention.compress_rope_freq_base", 1.6e5f32.into()),
            ("rope.freq_base", 1e4f32.into()),
            ("rope.dimension_count", count(size.latent_dim.min(size.index_dim) / 2)),
            ("embedding_length_out", count(STREAMS * size.hidden)),
            ("hash_layer_count", count(spec.leading_layers())),
            ("expert_gating_func", count(4)),
            ("expert_weights_scale", 1.5f32.into()),
        ],
        _ => vec![
            ("attention.head_count_kv", listed(blocks, &|layer| usize::from(!spec.is_recurrent(layer)))),
            ("attention.kv_lora_rank", count(size.latent_dim)),
            ("attention.key_length_mla", count(size.head_dim)),
            ("attention.value_length_mla", count(size.head_dim)),
            ("attention.layer_norm_epsilon", 1e-6f32.into()),
            ("attention.indexer.top_k", count(size.index_budget)),
            ("attention.indexer.kpool", count(FINE)),
            ("attention.indexer.kpool_select_tail", true.into()),
            ("rope.dimension_count", count(0)),
            ("ssm.conv_kernel", count(4)),
            ("kda.head_dim", count(size.state_dim)),
            ("kda.gate_lower_bound", LOWER_BOUND.into()),
            ("feed_forward_length", count(size.ffn_width)),
            ("leading_dense_block_count", count(spec.leading_layers())),
            ("expert_gating_func", count(2)),
            ("expert_weights_scale", 2.5f32.into()),
        ],
    };
    for (key, value) in shared.into_iter().chain(own) {
        metadata.insert(format!("{}.{key}", spec.architecture.name()), value);
    }
}

impl Maker<'_> {
    /// The hyper-connection of a block or of a head. GLM has them only in the blocks of its trunk.
    pub fn sinkhorn(&mut self, stem: &str, is_of_block: bool) {
        let is_in_trunk = self.layer.is_some_and(|layer| layer < self.spec.size.layers);
        if self.spec.architecture == Architecture::Glm5Next && !is_in_trunk {
            return;
        }
        let (rows, parts) = if is_of_block { ((2 + STREAMS) * STREAMS, 3) } else { (STREAMS, 1) };
        self.matrix(&format!("{stem}_fn"), &[STREAMS * self.spec.size.hidden, rows]);
        self.floats(&format!("{stem}_base.weight"), &[rows], 0.0, 1.0);
        self.floats(&format!("{stem}_scale.weight"), &[parts], 0.7, 0.2);
    }

    pub fn choice_of_experts(&mut self) {
        let Size { experts, top_k, vocab, .. } = self.spec.size;
        if self.layer.is_some_and(|layer| layer < self.spec.leading_layers()) {
            self.random(self.name("ffn_gate_tid2eid.weight"), BlockType::I32, &[top_k, vocab], 0.0, experts as f32);
        } else {
            self.floats("exp_probs_b.bias", &[experts], 0.0, 0.2);
        }
    }

    pub fn latent_mixer(&mut self, layer: usize) {
        match self.spec.architecture {
            Architecture::DeepSeek4 => self.compressed_attention(self.spec.compress_ratio(layer)),
            _ if self.spec.is_recurrent(layer) => self.kda(),
            _ => self.absorbed_attention(),
        }
    }

    fn queries_and_latent(&mut self, head_dim: usize, latent: &str) {
        let Size { hidden, heads, query_rank, latent_dim, .. } = self.spec.size;
        self.matrix("attn_q_a", &[hidden, query_rank]);
        self.norm("attn_q_a_norm", query_rank);
        self.matrix("attn_q_b", &[query_rank, heads * head_dim]);
        self.matrix(latent, &[hidden, latent_dim]);
        self.norm("attn_kv_a_norm", latent_dim);
    }

    fn indexer_queries(&mut self) {
        let Size { hidden, query_rank, index_heads, index_dim, .. } = self.spec.size;
        self.matrix("indexer.attn_q_b", &[query_rank, index_heads * index_dim]);
        self.matrix("indexer.proj", &[hidden, index_heads]);
    }

    fn gates_of_compressor(&mut self, stem: &str, width: usize, ratio: usize) {
        self.matrix(&format!("{stem}_gate"), &[self.spec.size.hidden, width]);
        self.scaled(&format!("{stem}_ape"), &[width, ratio], 1.0);
    }

    fn compressed_attention(&mut self, ratio: usize) {
        let Size { hidden, heads, latent_dim, index_dim, output_groups, output_rank, .. } = self.spec.size;
        self.queries_and_latent(latent_dim, "attn_kv");
        self.floats("attn_sinks.weight", &[heads], 2.0, 1.5);
        self.matrix("attn_output_a", &[heads / output_groups * latent_dim, output_groups * output_rank]);
        self.matrix("attn_output_b", &[output_groups * output_rank, hidden]);
        let compressors =
            [("attn_compressor", latent_dim, ratio > 0), ("indexer_compressor", index_dim, ratio == FINE)];
        for (stem, dim, _) in compressors.into_iter().filter(|&(.., is_there)| is_there) {
            let width = if ratio == FINE { 2 * dim } else { dim };
            self.matrix(&format!("{stem}_kv"), &[hidden, width]);
            self.gates_of_compressor(stem, width, ratio);
            self.norm(&format!("{stem}_norm"), dim);
        }
        if ratio == FINE {
            self.indexer_queries();
        }
    }

    fn absorbed_attention(&mut self) {
        let Size { hidden, heads, head_dim, latent_dim, index_dim, .. } = self.spec.size;
        self.queries_and_latent(head_dim, "attn_kv_a_mqa");
        self.scaled("attn_k_b", &[head_dim, latent_dim, heads], (latent_dim as f32).sqrt().recip());
        self.matrix("attn_v_b", &[latent_dim, head_dim, heads]);
        self.matrix("attn_output", &[heads * head_dim, hidden]);
        self.indexer_queries();
        self.matrix("indexer.attn_k", &[hidden, index_dim]);
        self.norm("indexer.k_norm", index_dim);
        self.floats("indexer.k_norm.bias", &[index_dim], 0.0, 0.3);
        self.gates_of_compressor("indexer_compressor", index_dim, FINE);
    }

    fn kda(&mut self) {
        let Size { hidden, heads, state_dim, .. } = self.spec.size;
        let width = heads * state_dim;
        for part in ["q", "k", "v"] {
            self.matrix(&format!("attn_{part}"), &[hidden, width]);
            self.floats(&format!("ssm_conv1d_{part}.weight"), &[4, 1, width], 0.0, 0.5);
        }
        for part in ["f", "g"] {
            self.matrix(&format!("ssm_{part}_a"), &[hidden, state_dim]);
            self.matrix(&format!("ssm_{part}_b"), &[state_dim, width]);
        }
        self.matrix("ssm_beta", &[hidden, heads]);
        // Channels then remember from one token to a few hundred.
        self.floats("ssm_dt.bias", &[width], -4.5, 1.5);
        self.floats("ssm_a", &[heads], -1.0, 0.2);
        self.norm("ssm_norm", state_dim);
        self.matrix("attn_output", &[width, hidden]);
    }
}
