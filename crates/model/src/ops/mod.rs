//! The operations that blocks are made of. Each owns its shape.

mod attention;
mod delta_net;
mod ffn;
mod rope;

pub use attention::{Attention, AttentionShape};
pub use delta_net::{DeltaNet, DeltaNetShape, HeadOrder};
pub use ffn::{Activation, Ffn, Moe, Router, SharedExpert, Weighting};
pub use rope::{Rope, RopePairs, Yarn};
