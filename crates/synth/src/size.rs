//! The dimensions of models.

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
    /// The tokens that attention sees in every other layer.
    pub window: usize,
    pub key_heads: usize,
    pub value_heads: usize,
    pub state_dim: usize,
    pub experts: usize,
    pub top_k: usize,
    pub expert_width: usize,
    pub shared_width: usize,
    /// Of the hyper-connections between several residual streams.
    pub hyper_rank: usize,
    pub index_heads: usize,
    pub index_dim: usize,
    /// The tokens that an indexer chooses: a multiple of 4.
    pub index_budget: usize,
    /// For each length of n-gram.
    pub ngram_heads: usize,
    /// llama.cpp needs all heads together to be `hidden` wide.
    pub ngram_dim: usize,
    /// Each of those heads has a few more than this.
    pub ngram_rows: usize,
    /// Of latent attention's queries.
    pub query_rank: usize,
    /// Of its one key and value.
    pub latent_dim: usize,
    /// DeepSeek V4's heads go to the residual stream in so many groups, each through `output_rank`.
    pub output_groups: usize,
    pub output_rank: usize,
    /// The first so many choose their experts by token id in DeepSeek V4, and are dense in GLM.
    pub leading_layers: usize,
    /// Of the gates and up values in those two.
    pub swiglu_limit: usize,
    /// Of a dense network.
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
        window: 24,
        key_heads: 2,
        value_heads: 4,
        state_dim: 64,
        experts: 8,
        top_k: 2,
        expert_width: 256,
        shared_width: 256,
        hyper_rank: 32,
        index_heads: 4,
        index_dim: 64,
        index_budget: 32,
        ngram_heads: 2,
        ngram_dim: 32,
        ngram_rows: 200,
        query_rank: 64,
        latent_dim: 64,
        output_groups: 2,
        output_rank: 32,
        leading_layers: 1,
        swiglu_limit: 1,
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

    /// Qwen3-Next-80B-A3B.
    pub const QWEN3_NEXT_80B: Self =
        Self { layers: 48, attention_every: 4, experts: 512, vocab: 151_936, context: 262_144, ..Self::WIDE };

    /// Qwen3-30B-A3B.
    pub const QWEN3_30B: Self = Self {
        heads: 32,
        kv_heads: 4,
        head_dim: 128,
        experts: 128,
        top_k: 8,
        expert_width: 768,
        ..Self::QWEN3_NEXT_80B
    };

    /// Qwen3.5-35B-A3B.
    pub const QWEN3_5_35B: Self = Self { layers: 40, experts: 256, top_k: 8, vocab: 248_320, ..Self::QWEN3_NEXT_80B };

    /// Qwen3.8-Flash-Next.
    pub const FLASH_NEXT: Self = Self {
        hidden: 2560,
        heads: 24,
        value_heads: 48,
        expert_width: 640,
        shared_width: 640,
        hyper_rank: 320,
        index_dim: 128,
        index_budget: 2048,
        ngram_heads: 8,
        ngram_dim: 160,
        ngram_rows: 20_000_000,
        vocab: 248_320,
        ..Self::QWEN3_NEXT_80B
    };

    /// Qwen3-8B.
    pub const QWEN3_8B: Self =
        Self { layers: 36, hidden: 4096, kv_heads: 8, ffn_width: 12_288, context: 40_960, ..Self::QWEN3_30B };

    /// Qwen3.5-9B.
    pub const QWEN3_5_9B: Self = Self { layers: 32, hidden: 4096, kv_heads: 4, ffn_width: 12_288, ..Self::QWEN3_5_35B };

    /// gpt-oss-120b. With 24 layers and 32 experts it is gpt-oss-20b.
    pub const GPT_OSS_120B: Self = Self {
        layers: 36,
        hidden: 2880,
        heads: 64,
        kv_heads: 8,
        head_dim: 64,
        window: 128,
        experts: 128,
        top_k: 4,
        expert_width: 2880,
        vocab: 201_088,
        context: 131_072,
        ..Self::WIDE
    };

    /// DeepSeek V4 Flash.
    pub const DEEPSEEK_V4_FLASH: Self = Self {
        layers: 43,
        hidden: 4096,
        heads: 64,
        window: 128,
        experts: 256,
        top_k: 6,
        expert_width: 2048,
        index_heads: 64,
        index_dim: 128,
        index_budget: 2048,
        query_rank: 1024,
        latent_dim: 512,
        output_groups: 8,
        output_rank: 1024,
        leading_layers: 3,
        swiglu_limit: 10,
        vocab: 129_280,
        context: 1 << 20,
        ..Self::QWEN3_NEXT_80B
    };

    /// GLM-5.3-Flash.
    pub const GLM_5_3_FLASH: Self = Self {
        layers: 45,
        experts: 288,
        top_k: 8,
        index_heads: 32,
        query_rank: 1536,
        ffn_width: 12_288,
        vocab: 154_880,
        ..Self::DEEPSEEK_V4_FLASH
    };

    /// Granite 3.1 1B-A400M.
    pub const GRANITE_1B: Self = Self {
        layers: 24,
        hidden: 1024,
        kv_heads: 8,
        head_dim: 64,
        experts: 32,
        top_k: 8,
        vocab: 49_155,
        context: 131_072,
        ..Self::WIDE
    };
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
