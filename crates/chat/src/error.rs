//! Why a conversation could not be started or answered.

/// Why a conversation could not be started or answered.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("the model's tokenizer cannot be used: {0}; use another GGUF file of this model")]
    Vocabulary(String),
    #[error("the model's chat template cannot be used: {0}; give another template or a raw prompt")]
    Template(String),
    #[error("the given chat template cannot be used: {0}")]
    GivenTemplate(String),
    /// The caller asked for something that cannot be done.
    #[error("{0}")]
    Request(String),
    #[error(transparent)]
    Picture(#[from] crate::PictureError),
    #[error(transparent)]
    Engine(#[from] redlite_engine::Error),
}
