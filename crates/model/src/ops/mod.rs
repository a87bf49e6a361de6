//! The operations that blocks are made of. Each owns its shape.

mod attention;
mod delta_net;
mod ffn;
mod hyper;
mod indexer;
mod latent;
mod ngrams;
mod rope;

pub use attention::{Attention, AttentionShape};
pub use delta_net::{DeltaNet, DeltaNetShape, HeadOrder, Kda, OutputGate};
pub use ffn::{Activation, Choice, ExpertTable, Ffn, Moe, Router, SharedExpert, Weighting};
pub use hyper::{GatedStreams, HyperConnection, Sinkhorn};
pub use indexer::{Indexer, IndexerShape};
pub use latent::{Compressor, CompressorNorm, CompressorShape, LatentAttention, LatentIndexer, LatentShape};
pub use ngrams::{NGramHash, NGrams, Preceding};
pub use rope::{Rope, RopePairs, Yarn};
