//! Runs mixture-of-experts language models on machines they do not fit.
//!
//! ```no_run
//! use redlite::{Event, Llm};
//!
//! let llm = Llm::open("model.gguf")?;
//! for event in llm.ask("Why is the sky blue?")? {
//!     if let Event::Text(text) = event? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), redlite::Error>(())
//! ```
//!
//! [`Llm::request`] and [`Llm::submit`] give control of the conversation and the sampling, and [`Llm::load`] of
//! memory and concurrency. An [`Llm`] can be shared between threads, whose requests then share steps.

use std::path::{Path, PathBuf};

pub use redlite_backend::Progress;
use redlite_chat::Language;
pub use redlite_chat::{
    Answer, Chat, Conversation, Defaults, Effort, Event, Finish, Infill, Input, Inset, Message, Outcome, Picture,
    PictureError, Reasoning, Reply, Request, Role, Snippet, Tool, ToolCall, ToolChoice,
};
use redlite_engine::Engine;
pub use redlite_engine::{Resources, Sampling, Scheduling, Speculation, StateDir, Summary};
use redlite_hub::{Hub, Settings, mmproj_beside};
pub use redlite_model::{ControlVector, Model};

/// Why a model could not be loaded, or a request answered.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] redlite_model::Error),
    #[error(transparent)]
    Engine(#[from] redlite_engine::Error),
    #[error("{}: {source}", path.display())]
    Language { path: PathBuf, source: redlite_chat::Error },
    #[error(transparent)]
    Picture(#[from] PictureError),
    #[error(transparent)]
    Request(#[from] redlite_chat::Error),
}

/// The model with the multi-token-prediction head of its own file, if that has one. Answers do not depend on the head,
/// so one that cannot be used is left out with a warning.
pub fn with_stored_mtp(model: Model) -> Model {
    let with_head = model.stores_mtp().then(|| model.clone().with_mtp(None));
    with_head.and_then(|found| found.inspect_err(|error| tracing::warn!("{error}")).ok()).unwrap_or(model)
}

/// The model with the vision tower whose `mmproj` file lies beside its own, or was downloaded from its repository. One
/// that cannot be used is left out with a warning.
pub fn with_found_tower(model: Model) -> Model {
    let path = model.file.path();
    let files = match Settings::from_environment() {
        _ if !model.can_see() => Vec::new(),
        Ok(settings) => Hub::new(settings).mmproj_files(path),
        Err(_) => mmproj_beside(path),
    };
    let with = |file: &PathBuf| model.clone().with_tower(file).inspect_err(|error| tracing::warn!("{error}")).ok();
    files.iter().find_map(with).unwrap_or(model)
}

/// The sampling that a model's file or publisher recommends, with reasoning and without.
pub fn recommended(model: &Model) -> Defaults {
    let without_reasoning = model.recommended_without_reasoning.map(Sampling::from);
    Defaults { sampling: model.recommended.into(), without_reasoning, ..Defaults::default() }
}

/// A loaded model.
pub struct Llm {
    chat: Chat,
    recommended: Defaults,
}

impl Llm {
    /// Loads a GGUF file on the fastest backend, within the memory that is free.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let model = with_found_tower(with_stored_mtp(Model::open(path)?));
        Self::load(&model, &Resources::default(), &Scheduling::default(), &|_, _| ())
    }

    /// Loads a model within these limits. `progress` is told the bytes loaded so far, and their total.
    pub fn load(
        model: &Model,
        resources: &Resources,
        scheduling: &Scheduling,
        progress: Progress,
    ) -> Result<Self, Error> {
        Self::load_with_template(model, None, resources, scheduling, progress)
    }

    /// The same, with the source of a Jinja chat template in place of the file's own.
    pub fn load_with_template(
        model: &Model,
        template: Option<&str>,
        resources: &Resources,
        scheduling: &Scheduling,
        progress: Progress,
    ) -> Result<Self, Error> {
        let (language, engine) = std::thread::scope(|scope| {
            let language = scope.spawn(|| Language::with_template(model.file.metadata(), template));
            let engine = Engine::load(model, resources, scheduling, progress);
            (language.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), engine)
        });
        let language = language.map_err(|source| Error::Language { path: model.file.path().to_owned(), source })?;
        Ok(Self { chat: Chat::new(engine?, language), recommended: recommended(model) })
    }

    /// Starts to answer one message.
    pub fn ask(&self, message: &str) -> Result<Answer, Error> {
        self.submit(&self.request(Conversation::new(vec![Message::new(Role::User, message)])))
    }

    /// A request with the sampling that the model's file or publisher recommends.
    pub fn request(&self, input: impl Into<Input>) -> Request {
        let request = Request::new(input);
        Request { sampling: self.recommended.sampling_for(&request, self.chat.language()), ..request }
    }

    /// Starts to answer. Iterate over the [`Answer`] to stream it, or drop it to cancel.
    pub fn submit(&self, request: &Request) -> Result<Answer, Error> {
        Ok(self.chat.submit(request)?)
    }

    /// The layer below: the tokenizer, the template and the engine with its figures.
    pub fn chat(&self) -> &Chat {
        &self.chat
    }

    /// The same, to keep.
    pub fn into_chat(self) -> Chat {
        self.chat
    }
}
