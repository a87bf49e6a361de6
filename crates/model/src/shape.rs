//! The sizes and constants of a model.

/// Sizes and constants, common to all blocks. `hidden`, and every width of a block, are multiples of 32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// Width of the residual stream.
    pub hidden: usize,
    /// Rows of the embedding and the head.
    pub vocab: usize,
    /// The longest conversation that the model was trained for.
    pub context: usize,
    /// Added to the mean square in every RMS norm, and to the sum of squares in DeltaNet's L2 norm.
    pub epsilon: f32,
    /// Constant factors.
    pub scales: Scales,
}

/// Constant factors, which are 1 in most architectures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    /// Multiplies each token's embedding.
    pub embedding: f32,
    /// Multiplies the logits.
    pub logits: f32,
}
