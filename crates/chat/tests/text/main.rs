//! Tokenizer, templates and grammars, on a small vocabulary in which byte `b` is token `b`.

mod calls;
mod gbnf;
mod grammars;
mod harmony;
mod infill;
mod pictures;
mod schemas;
mod templates;
mod tokenizer;

use redlite_chat::Language;
use redlite_gguf::Metadata;
use redlite_synth::{Size, Spec};

fn metadata() -> Metadata {
    Spec { size: Size { vocab: 512, ..Size::MICRO }, ..Spec::qwen3next() }.draft().metadata
}

fn language(template: &str) -> Language {
    let mut metadata = metadata();
    metadata.insert("tokenizer.chat_template", template);
    Language::new(&metadata).unwrap()
}

/// The vocabulary with these control tokens in place of its last merges.
fn with_specials(specials: &[&str]) -> Metadata {
    let mut metadata = metadata();
    redlite_synth::vocabulary::put_specials(&mut metadata, specials);
    metadata
}

fn harmony_metadata() -> Metadata {
    let mut metadata = metadata();
    redlite_synth::vocabulary::harmony(&mut metadata);
    metadata
}

fn harmony_language() -> Language {
    Language::new(&harmony_metadata()).unwrap()
}
