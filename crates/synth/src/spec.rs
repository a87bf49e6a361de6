//! What model to make.

use redlite_gguf::BlockType;

use crate::{Draft, Head, Layout, Random, TempModel, tensors};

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
}

impl Architecture {
    /// Every architecture with experts.
    pub const ALL: [Self; 4] = [Self::Qwen3Next, Self::Qwen3Moe, Self::Qwen35Moe, Self::GraniteMoe];
    /// Those without.
    pub const DENSE: [Self; 2] = [Self::Qwen3, Self::Qwen35];

    /// Its name in a file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Qwen3Next => "qwen3next",
            Self::Qwen3Moe => "qwen3moe",
            Self::Qwen35Moe => "qwen35moe",
            Self::GraniteMoe => "granitemoe",
            Self::Qwen3 => "qwen3",
            Self::Qwen35 => "qwen35",
        }
    }

    /// Whether it has DeltaNet layers and gated attention, and a shared expert if it has experts.
    pub(crate) fn is_hybrid(self) -> bool {
        matches!(self, Self::Qwen3Next | Self::Qwen35Moe | Self::Qwen35)
    }

    pub(crate) fn is_dense(self) -> bool {
        Self::DENSE.contains(&self)
    }
}

/// The dimensions of a model. An architecture ignores those of parts that it lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Size {
    pub layers: usize,
    /// The last of every so many layers is an attention layer, and the others are recurrent.
    pub attention_every: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub state_dim: usize,
    pub experts: usize,
    pub top_k: usize,
    pub expert_width: usize,
    pub shared_width: usize,
    /// Of a dense model.
    pub ffn_width: usize,
    /// At least [`vocabulary::SMALLEST`](crate::vocabulary::SMALLEST).
    pub vocab: usize,
    pub context: usize,
}

impl Size {
    /// The narrowest model in which every matrix can have every type: about 9 million weights.
    pub const TINY: Self = Self {
        layers: 4,
        attention_every: 4,
        hidden: 256,
        heads: 4,
        kv_heads: 2,
        head_dim: 64,
        key_heads: 2,
        value_heads: 4,
        state_dim: 64,
        experts: 8,
        top_k: 2,
        expert_width: 256,
        shared_width: 256,
        ffn_width: 512,
        vocab: 512,
        context: 8192,
    };

    /// One layer of each kind and a quarter of a million weights, for tests that run many tokens.
    pub const MICRO: Self = Self {
        layers: 2,
        attention_every: 2,
        hidden: 64,
        heads: 2,
        kv_heads: 1,
        head_dim: 32,
        key_heads: 1,
        value_heads: 2,
        state_dim: 32,
        expert_width: 32,
        shared_width: 32,
        ffn_width: 96,
        ..Self::TINY
    };

    /// The widths of Qwen3-Next-80B, with few layers, experts and tokens.
    pub const WIDE: Self = Self {
        layers: 2,
        attention_every: 2,
        hidden: 2048,
        heads: 16,
        kv_heads: 2,
        head_dim: 256,
        key_heads: 16,
        value_heads: 32,
        state_dim: 128,
        experts: 16,
        top_k: 10,
        expert_width: 512,
        shared_width: 512,
        ffn_width: 6144,
        ..Self::TINY
    };
}

/// The types of a model's matrices. Routers, norms and other short lists are F32.
///
/// A matrix whose rows are not whole blocks of its type is Q8_0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// One type for all.
    All(BlockType),
    /// The types of the IQ2_XXS file of Qwen3-Next-80B. Even layers have those of its layer 0, and odd ones of its
    /// layer 6.
    Target,
    /// A type drawn from the seed and the matrix's name.
    Every,
    /// Layer `n` has the `n`th of [`BlockType::ALL`].
    ByLayer,
}

/// Dimensions that differ between layers, which a file then gives as arrays. A list repeats over the layers, and an
/// empty one leaves the dimension to [`Size`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct PerLayer {
    pub heads: Vec<usize>,
    pub kv_heads: Vec<usize>,
    pub ffn_width: Vec<usize>,
}

/// RoPE stretched by YaRN.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Yarn {
    pub factor: f32,
    pub original_context: usize,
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
    pub layout: Layout,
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
            layout: Layout::default(),
            seed: 1,
        }
    }

    /// A tiny Granite in Q8_0, with a tied head.
    pub fn granitemoe() -> Self {
        Self {
            architecture: Architecture::GraniteMoe,
            size: Size { layers: 2, ..Size::TINY },
            mix: Mix::All(BlockType::Q8_0),
            layout: Layout { head: Head::Tied, ..Layout::default() },
            ..Self::qwen3next()
        }
    }

    /// A tiny dense Qwen3 in Q8_0.
    pub fn qwen3() -> Self {
        Self { architecture: Architecture::Qwen3, layout: Layout::default(), ..Self::granitemoe() }
    }

    /// A tiny dense Qwen3.5 in Q8_0, with the merged tensors that llama.cpp's converter writes.
    pub fn qwen35() -> Self {
        Self {
            architecture: Architecture::Qwen35,
            mix: Mix::All(BlockType::Q8_0),
            layout: Layout { fused_ssm_in: true, ..Layout::default() },
            ..Self::qwen3next()
        }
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
        self.architecture.is_hybrid()
            && layer < self.size.layers
            && !(layer + 1).is_multiple_of(self.size.attention_every)
    }

    /// Makes the model in memory, where a test can alter it.
    pub fn draft(&self) -> Draft {
        let mut draft = tensors::plain(self);
        self.layout.apply(self, &mut draft);
        draft
    }

    /// Writes the model to a temporary folder. It panics if it cannot.
    pub fn temp(&self) -> TempModel {
        self.draft().temp()
    }

    /// The exception that `types` makes for a tensor.
    pub(crate) fn exception(&self, name: &str) -> Option<BlockType> {
        self.types.iter().find(|(part, _)| name.contains(part)).map(|&(_, kind)| kind)
    }

    /// The type of a matrix. The second of a fused pair takes that of the first.
    pub(crate) fn matrix_type(&self, name: &str, layer: usize, cols: usize) -> BlockType {
        let name = self.layout.first_of_pair(self.architecture, name);
        let kind = self.exception(&name).unwrap_or_else(|| match self.mix {
            Mix::All(kind) => kind,
            Mix::Target => target_type(&name, layer),
            Mix::ByLayer => BlockType::ALL[layer % BlockType::ALL.len()],
            Mix::Every => BlockType::ALL[Random::named(!self.seed, &name).below(BlockType::ALL.len())],
        });
        if cols.is_multiple_of(kind.block_len()) { kind } else { BlockType::Q8_0 }
    }
}

fn target_type(name: &str, layer: usize) -> BlockType {
    use BlockType::*;
    let role = name.trim_end_matches(".weight").rsplit('.').next().unwrap_or(name);
    match role {
        "token_embd" => Q2_K,
        "output" => Q5_K,
        "ssm_ba" | "ssm_beta" | "ssm_alpha" => Q8_0,
        "attn_qkv" | "attn_gate" | "attn_q" => IQ2_XXS,
        _ if role.ends_with("_exps") => [IQ2_XS, IQ1_M][layer % 2],
        _ if role.ends_with("_shexp") => [Q6_K, IQ2_XXS][layer % 2],
        _ => Q4_K,
    }
}
