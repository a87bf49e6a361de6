//! The APIs, each a translation of its own JSON to and from the one request and event stream.

pub mod chat;
mod choices;
pub mod completions;
pub mod infill;
mod logprobs;
pub mod messages;
pub mod models;
mod options;
pub mod pictures;
mod read;
pub mod responses;
mod sampling;
pub mod tokens;
