//! Which type each matrix has.

use redlite_gguf::BlockType::{self, *};

use crate::Random;

/// The types of a model's matrices. Norms and other short lists are F32, and so are most mixes' routers.
///
/// A matrix whose rows are not whole blocks of its type is Q8_0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// One type for all.
    All(BlockType),
    /// Both sets of types of [`Mix::Iq2Xxs`], in as few as two layers: even ones have more bits, and odd ones fewer.
    Target,
    /// A type drawn from the seed and the matrix's name, among those that any llama.cpp since MXFP4 reads.
    Every,
    /// Layer `n` has the `n`th of [`BlockType::ALL`].
    ByLayer,
    /// The types of Bartowski's IQ2_XXS file of Qwen3-Next-80B, layer by layer.
    Iq2Xxs,
    /// Q4_K, with Q6_K for the head and for the down projections of half the layers.
    Q4KM,
    /// MXFP4 experts, and Q8_0 for the rest, as in ggml-org's files of gpt-oss.
    Mxfp4,
    /// The types of ISTA's Q2_0 file of Qwen3.8-Flash-Next. Where they vary by layer, only their mean size is the file's.
    Ista,
    /// The types of antirez's Q2 file of DeepSeek V4 Flash.
    DeepSeekQ2,
    /// Those of his Q2 file of GLM-5.3-Flash.
    GlmQ2,
}

impl Mix {
    /// The type of the routers.
    pub(crate) fn router_kind(self) -> BlockType {
        match self {
            Self::Ista => BF16,
            Self::DeepSeekQ2 => F16,
            _ => F32,
        }
    }

    /// The type of a matrix in one of `layers` layers.
    pub(crate) fn kind(self, name: &str, layer: usize, layers: usize, seed: u64) -> BlockType {
        let role = name.trim_end_matches(".weight").rsplit('.').next().unwrap_or(name);
        // Quantizers spend more bits on the first and the last eighth of the layers, and on every third between.
        let eighth = layers / 8;
        let favoured = layer < eighth || layer >= layers - eighth || (layer - eighth) % 3 == 2;
        match self {
            Self::All(kind) => kind,
            Self::Target => two_bit_kind(role, layer.is_multiple_of(2), layer.is_multiple_of(2)),
            Self::Iq2Xxs => two_bit_kind(role, layer < eighth || layer > layers - eighth, favoured),
            Self::Q4KM if role == "output" || favoured && role.starts_with("ffn_down") => Q6_K,
            Self::Q4KM => Q4_K,
            Self::Mxfp4 if role.ends_with("_exps") => MXFP4,
            Self::Mxfp4 => Q8_0,
            Self::Ista => ista_kind(role, name),
            Self::DeepSeekQ2 | Self::GlmQ2 => match role {
                "ffn_down_exps" => Q2_K,
                "ffn_gate_exps" | "ffn_up_exps" => IQ2_XXS,
                "attn_q" | "attn_k" if !name.contains("indexer") => Q4_K,
                "token_embd" if self == Self::DeepSeekQ2 => F16,
                "eh_proj" if self == Self::GlmQ2 => BF16,
                _ if !["hc_", "indexer", "compressor"].iter().any(|part| name.contains(part)) => Q8_0,
                _ if self == Self::GlmQ2 => BF16,
                _ => F16,
            },
            Self::ByLayer => BlockType::ALL[layer % BlockType::ALL.len()],
            Self::Every => {
                let known = BlockType::ALL.iter().take_while(|&&kind| kind <= MXFP4).count();
                BlockType::ALL[Random::named(!seed, name).below(known)]
            }
        }
    }
}

fn ista_kind(role: &str, name: &str) -> BlockType {
    const VARIED: [BlockType; 15] =
        [Q2_0, Q2_0, Q3_K, Q3_K, Q3_K, Q3_K, IQ4_XS, IQ4_XS, IQ4_XS, IQ4_NL, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K];
    match role {
        "token_embd" => Q3_K,
        "per_layer_token_embd" => IQ4_NL,
        "output" => Q5_K,
        "ssm_beta" | "ssm_alpha" => Q8_0,
        _ if role.contains("hc_") => BF16,
        _ if role.ends_with("_exps") => Q2_0,
        _ => VARIED[Random::named(0, name).below(VARIED.len())],
    }
}

fn two_bit_kind(role: &str, finer_experts: bool, finer_shared_expert: bool) -> BlockType {
    match role {
        "token_embd" => Q2_K,
        "output" => Q5_K,
        "ssm_ba" | "ssm_beta" | "ssm_alpha" => Q8_0,
        "attn_qkv" | "attn_gate" | "attn_q" | "ffn_gate" | "ffn_up" | "ffn_down" => IQ2_XXS,
        _ if role.ends_with("_exps") => [IQ1_M, IQ2_XS][usize::from(finer_experts)],
        _ if role.ends_with("_shexp") => [IQ2_XXS, Q6_K][usize::from(finer_shared_expert)],
        _ => Q4_K,
    }
}
