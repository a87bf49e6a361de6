//! Conversations over the engine: tokenizer, templates, pictures, stop strings, reasoning and tool calls.
//!
//! Every front end makes one kind of [`Request`] and reads one stream of [`Event`]s.
//!
//! ```no_run
//! use redlite_chat::{Chat, Conversation, Event, Language, Message, Request, Role};
//! # fn example(engine: redlite_engine::Engine, file: &redlite_gguf::Metadata) -> Result<(), redlite_chat::Error> {
//! let chat = Chat::new(engine, Language::new(file)?);
//! let conversation = Conversation::new(vec![Message::new(Role::User, "Why is the sky blue?")]);
//! for event in chat.submit(&Request::new(conversation))? {
//!     if let Event::Text(text) = event? {
//!         print!("{text}");
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod answer;
mod chat;
mod conversation;
mod defaults;
mod error;
mod event;
mod grammar;
mod harmony;
mod infill;
mod markup;
mod picture;
mod reasoning;
mod reply;
mod request;
mod schema;
#[cfg(feature = "scripted")]
pub mod scripted;
mod template;
mod tokenizer;
mod toolbox;

pub use answer::{Answer, Reply};
pub use chat::{Chat, Language};
pub use conversation::{Conversation, Inset, Message, Role, Tool, ToolCall};
pub use defaults::Defaults;
pub use error::Error;
pub use event::{Event, Finish, Outcome};
pub use infill::{Infill, Snippet};
pub use markup::Dialect;
pub use picture::{Picture, PictureError};
pub use reasoning::{Effort, Reasoning};
pub use request::{Input, Request, ToolChoice};
pub use template::{Prompt, Template};
pub use tokenizer::Tokenizer;

/// A random identifier for a call or a response.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
