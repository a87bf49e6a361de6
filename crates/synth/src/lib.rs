//! GGUF models with random weights: small ones for tests and `redlite selftest`, and twins of published models,
//! which the example `twin` writes.
//!
//! ```
//! use redlite_synth::{Mix, Spec};
//!
//! let file = Spec { mix: Mix::Every, seed: 7, ..Spec::qwen3next() }.temp();
//! let model = redlite_model::Model::open(file.path()).unwrap();
//! assert_eq!(model.layers(), 4);
//! ```
//!
//! A tensor's weights depend only on the seed and on its name, type and shape, so one model can be written in
//! every [`TensorLayout`].

pub mod checkpoint;
mod deepseek;
mod draft;
mod extras;
mod flash_next;
pub mod fuzz;
mod keys;
mod layout;
mod maker;
mod mix;
mod plan;
mod random;
mod routing;
mod rows;
mod size;
mod spec;
mod tensors;
mod tower;
pub mod vocabulary;

pub use draft::{Data, Draft, TempModel, Tensor};
pub use layout::{Head, Mtp, TensorLayout};
pub use mix::Mix;
pub use random::{Random, random_blocks};
pub use rows::Rows;
pub use size::{PerLayer, Size};
pub use spec::{Architecture, Spec, Yarn};
pub use tower::{PICTURE_TOKENS, TowerSpec};
