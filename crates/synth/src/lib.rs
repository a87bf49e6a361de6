//! Small GGUF models with random weights, for tests and for `redlite selftest`.
//!
//! ```
//! use redlite_synth::{Mix, Spec};
//!
//! let file = Spec { mix: Mix::Every, seed: 7, ..Spec::qwen3next() }.temp();
//! let model = redlite_model::Model::open(file.path()).unwrap();
//! assert_eq!(model.recurrent_layers(), 3);
//! ```
//!
//! A tensor's weights depend only on the seed and on its name, type and shape, so one model can be written in
//! every [`Layout`].

pub mod checkpoint;
mod draft;
mod extras;
pub mod fuzz;
mod layout;
mod random;
mod spec;
mod tensors;
pub mod vocabulary;

pub use draft::{Draft, TempModel, Tensor};
pub use layout::{Head, Layout, Mtp};
pub use random::{Random, random_blocks};
pub use spec::{Architecture, Mix, PerLayer, Size, Spec, Yarn};
