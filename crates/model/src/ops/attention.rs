//! Grouped-query attention.

use super::rope::Rope;
use crate::weights::{Floats, Matrix};

/// A grouped-query attention mixer.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Its sizes and constants.
    pub shape: AttentionShape,
    /// All query heads.
    pub query: Matrix,
    /// By query head. The heads' output is multiplied by its sigmoid.
    pub gate: Option<Matrix>,
    /// All key heads.
    pub key: Matrix,
    /// All value heads.
    pub value: Matrix,
    /// Weights of an RMS norm on each query head, before the rotation.
    pub query_norm: Option<Floats>,
    /// The same for each key head.
    pub key_norm: Option<Floats>,
    /// Back to the residual stream.
    pub output: Matrix,
}

/// Grouped-query attention. Query head `h` uses KV head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of every head: a multiple of 32, at most 256.
    pub head_dim: usize,
    /// Multiplies each query-key product.
    pub score_scale: f32,
    /// The position encoding.
    pub rope: Rope,
}

impl AttentionShape {
    /// Width of all query heads together.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Width of all key heads together, and of all value heads.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }
}
