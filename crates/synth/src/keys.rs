//! The metadata of each architecture.

use redlite_gguf::Metadata;

use crate::{Architecture, Mtp, Spec, Yarn, deepseek, flash_next, vocabulary};

pub(crate) const GRANITE_EMBEDDING_SCALE: f32 = 12.0;

pub(crate) fn metadata(spec: &Spec) -> Metadata {
    let (size, dense) = (spec.size, spec.architecture.is_dense());
    let blocks = size.layers + usize::from(spec.layout.mtp != Mtp::Absent);
    let mut counts = vec![
        ("block_count", blocks),
        ("context_length", size.context),
        ("embedding_length", size.hidden),
        ("feed_forward_length", if dense { size.ffn_width } else { size.expert_width }),
        ("attention.head_count", size.heads),
        ("attention.head_count_kv", size.kv_heads),
        ("attention.key_length", size.head_dim),
        ("attention.value_length", size.head_dim),
    ];
    if blocks > size.layers {
        counts.push(("nextn_predict_layers", 1));
    }
    if !dense {
        counts.extend([("expert_count", size.experts), ("expert_used_count", size.top_k)]);
        if spec.architecture != Architecture::GraniteMoe {
            counts.push(("expert_feed_forward_length", size.expert_width));
        }
        if spec.architecture.is_hybrid() {
            counts.push(("expert_shared_feed_forward_length", size.shared_width));
        }
    }
    let epsilon: f32 =
        if matches!(spec.architecture, Architecture::GptOss | Architecture::Glm5Next) { 1e-5 } else { 1e-6 };
    let mut factors = vec![("attention.layer_norm_rms_epsilon", epsilon)];
    match spec.architecture {
        Architecture::GptOss => {
            counts.push(("attention.sliding_window", size.window));
            factors.push(("rope.freq_base", 1.5e5));
        }
        Architecture::Qwen3Moe | Architecture::Qwen3 => factors.push(("rope.freq_base", 1e6)),
        Architecture::Qwen3Next | Architecture::Qwen35Moe | Architecture::Qwen35 | Architecture::Qwen4Exp => {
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
        Architecture::DeepSeek4 | Architecture::Glm5Next => {}
        Architecture::GraniteMoe => {
            counts.push(("rope.dimension_count", size.head_dim));
            // The branches and scores are scaled up from Granite's own, so that each weighs on the logits.
            factors.extend([
                ("rope.freq_base", 1.5e6),
                ("embedding_scale", GRANITE_EMBEDDING_SCALE),
                ("residual_scale", 0.7),
                ("attention.scale", spec.attention_scale()),
                ("logit_scale", 0.6),
            ]);
        }
    }
    let (mut metadata, architecture) = (vocabulary::metadata(size.vocab), spec.architecture.name());
    if spec.architecture == Architecture::GptOss {
        vocabulary::harmony(&mut metadata);
    }
    metadata.insert("general.architecture", architecture);
    metadata.insert("general.alignment", spec.layout.alignment);
    metadata.insert("general.name", "Random weights");
    if spec.architecture == Architecture::Qwen4Exp {
        flash_next::add_keys(spec, blocks, &mut metadata);
    }
    if matches!(spec.architecture, Architecture::Qwen35Moe | Architecture::Qwen35 | Architecture::Qwen4Exp) {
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
    if spec.architecture.is_latent() {
        deepseek::add_keys(spec, blocks, &mut metadata);
    }
    if spec.is_merged() {
        let recurrent: Vec<_> = (0..blocks).map(|layer| spec.is_recurrent(layer)).collect();
        metadata.insert(format!("{architecture}.attention.recurrent_layers"), recurrent);
    }
    metadata
}
