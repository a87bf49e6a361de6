//! What model to make.

use redlite_gguf::BlockType;

use crate::{Head, Mix, PerLayer, Size, TensorLayout};

/// A value of `general.architecture`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Architecture {
    Qwen3Next,
    Qwen3Moe,
    Qwen35Moe,
    GraniteMoe,
    Qwen3,
    Qwen35,
    GptOss,
    Qwen4Exp,
    DeepSeek4,
    Glm5Next,
}

impl Architecture {
    /// Every architecture.
    pub const ALL: [Self; 10] = [
        Self::Qwen3Next,
        Self::Qwen3Moe,
        Self::Qwen35Moe,
        Self::GraniteMoe,
        Self::Qwen3,
        Self::Qwen35,
        Self::GptOss,
        Self::Qwen4Exp,
        Self::DeepSeek4,
        Self::Glm5Next,
    ];

    /// Its name in a file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Qwen3Next => "qwen3next",
            Self::Qwen3Moe => "qwen3moe",
            Self::Qwen35Moe => "qwen35moe",
            Self::GraniteMoe => "granitemoe",
            Self::Qwen3 => "qwen3",
            Self::Qwen35 => "qwen35",
            Self::GptOss => "gpt-oss",
            Self::Qwen4Exp => "qwen4exp",
            Self::DeepSeek4 => "deepseek4",
            Self::Glm5Next => "glm5-next",
        }
    }

    /// Whether it has DeltaNet layers and gated attention, and a shared expert if it has experts.
    pub(crate) fn is_hybrid(self) -> bool {
        matches!(self, Self::Qwen3Next | Self::Qwen35Moe | Self::Qwen35 | Self::Qwen4Exp)
    }

    /// Whether it has latent attention, Sinkhorn streams, and a shared expert without a gate.
    pub fn is_latent(self) -> bool {
        matches!(self, Self::DeepSeek4 | Self::Glm5Next)
    }

    /// Whether its queries and keys have norms.
    pub(crate) fn norms_heads(self) -> bool {
        !matches!(self, Self::GraniteMoe | Self::GptOss)
    }

    /// Whether it has no experts.
    pub fn is_dense(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen35)
    }
}

/// RoPE stretched by YaRN.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Yarn {
    pub factor: f32,
    pub original_context: usize,
}

impl Yarn {
    /// As gpt-oss has it.
    pub const GPT_OSS: Self = Self { factor: 32.0, original_context: 4096 };
    /// As DeepSeek V4 has it.
    pub const DEEPSEEK_V4: Self = Self { factor: 16.0, original_context: 65_536 };
}

/// A model to make.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Spec {
    pub architecture: Architecture,
    pub size: Size,
    pub per_layer: PerLayer,
    pub yarn: Option<Yarn>,
    pub mix: Mix,
    /// Exceptions to `mix`: a tensor whose name contains the text has the type. The first match wins.
    pub types: Vec<(&'static str, BlockType)>,
    pub layout: TensorLayout,
    /// Whether random tokens keep returning to the same experts, as a text does in a trained model. It takes effect
    /// in a model with experts whose `hidden` is at least 1024.
    pub calibrated: bool,
    pub seed: u64,
}

impl Spec {
    /// A tiny Qwen3-Next with the target file's types.
    pub fn qwen3next() -> Self {
        Self {
            architecture: Architecture::Qwen3Next,
            size: Size::TINY,
            per_layer: PerLayer::default(),
            yarn: None,
            mix: Mix::Target,
            types: Vec::new(),
            layout: TensorLayout::default(),
            calibrated: false,
            seed: 1,
        }
    }

    /// A tiny Granite in Q8_0, with a tied head.
    pub fn granitemoe() -> Self {
        Self {
            architecture: Architecture::GraniteMoe,
            size: Size { layers: 2, ..Size::TINY },
            mix: Mix::All(BlockType::Q8_0),
            layout: TensorLayout { head: Head::Tied, ..TensorLayout::default() },
            ..Self::qwen3next()
        }
    }

    /// A tiny dense Qwen3 in Q8_0.
    pub fn qwen3() -> Self {
        Self { architecture: Architecture::Qwen3, layout: TensorLayout::default(), ..Self::granitemoe() }
    }

    /// A tiny dense Qwen3.5 in Q8_0, with the merged tensors that llama.cpp's converter writes.
    pub fn qwen35() -> Self {
        Self {
            architecture: Architecture::Qwen35,
            mix: Mix::All(BlockType::Q8_0),
            layout: TensorLayout { fused_ssm_in: true, ..TensorLayout::default() },
            ..Self::qwen3next()
        }
    }

    /// A tiny gpt-oss with the published types.
    pub fn gpt_oss() -> Self {
        let yarn = Some(Yarn { original_context: 16, ..Yarn::GPT_OSS });
        Self { architecture: Architecture::GptOss, yarn, mix: Mix::Mxfp4, ..Self::qwen3next() }
    }

    /// A tiny Qwen3.8-Flash-Next in Q8_0, with its tensors apart as the published files have them.
    pub fn qwen4exp() -> Self {
        Self { architecture: Architecture::Qwen4Exp, mix: Mix::All(BlockType::Q8_0), ..Self::qwen3next() }
    }

    /// A tiny DeepSeek V4 Flash in Q8_0.
    pub fn deepseek4() -> Self {
        let yarn = Some(Yarn { original_context: 32, ..Yarn::DEEPSEEK_V4 });
        Self { architecture: Architecture::DeepSeek4, yarn, ..Self::qwen4exp() }
    }

    /// A tiny GLM-5.3-Flash in Q8_0.
    pub fn glm5_next() -> Self {
        Self { architecture: Architecture::Glm5Next, ..Self::qwen4exp() }
    }

    /// The dimensions of one layer.
    pub fn size_of(&self, layer: usize) -> Size {
        let pick = |list: &[usize], usual| if list.is_empty() { usual } else { list[layer % list.len()] };
        Size {
            heads: pick(&self.per_layer.heads, self.size.heads),
            kv_heads: pick(&self.per_layer.kv_heads, self.size.kv_heads),
            ffn_width: pick(&self.per_layer.ffn_width, self.size.ffn_width),
            ..self.size
        }
    }

    /// Whether a layer is a DeltaNet. The MTP block is not.
    pub(crate) fn is_recurrent(&self, layer: usize) -> bool {
        (self.architecture.is_hybrid() || self.architecture == Architecture::Glm5Next)
            && layer < self.size.layers
            && !(layer + 1).is_multiple_of(self.size.attention_every)
    }

    /// The exception that `types` makes for a tensor.
    pub(crate) fn exception(&self, name: &str) -> Option<BlockType> {
        self.types.iter().find(|(part, _)| name.contains(part)).map(|&(_, kind)| kind)
    }

    /// The type of a matrix. The second of a fused pair takes that of the first.
    pub(crate) fn matrix_type(&self, name: &str, layer: usize, cols: usize) -> BlockType {
        let fused = self.layout.fused_ssm_in;
        let name = match name {
            _ if self.is_merged() && name.contains(".ssm_alpha.") => name.replace("ssm_alpha", "ssm_beta"),
            _ if self.is_merged() && name.contains("_inject.") => name.replace("_inject", "_down"),
            _ if fused && name.contains(".attn_gate.") => name.replace("attn_gate", "attn_qkv"),
            _ if self.layout.fused_gate_up => name.replace("ffn_up_exps", "ffn_gate_exps"),
            _ => name.to_owned(),
        };
        let kind = self.exception(&name).unwrap_or_else(|| self.mix.kind(&name, layer, self.size.layers, self.seed));
        if cols.is_multiple_of(kind.block_len()) { kind } else { BlockType::Q8_0 }
    }

    /// What multiplies attention's scores.
    pub(crate) fn attention_scale(&self) -> f32 {
        if self.architecture == Architecture::GraniteMoe { 0.1 } else { (self.size.head_dim as f32).sqrt().recip() }
    }

    /// Whether it is a dense Qwen3.5 or a Flash-Next with merged tensors.
    pub(crate) fn is_merged(&self) -> bool {
        matches!(self.architecture, Architecture::Qwen35 | Architecture::Qwen4Exp) && self.layout.fused_ssm_in
    }
}
