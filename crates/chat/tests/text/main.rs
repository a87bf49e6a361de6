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
mod turns;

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

/// A template with DeepSeek's and GLM's tokens, which all are control tokens, as in some files.
fn deepseek_or_glm(template: &str) -> Language {
    let specials = "｜DSML｜ <｜User｜> <｜Assistant｜> <arg_key> </arg_key> <arg_value> </arg_value> \
        [gMASK] <|system|> <|user|> <|assistant|> <|observation|>";
    let mut metadata = with_specials(&specials.split(' ').collect::<Vec<_>>());
    metadata.insert("tokenizer.chat_template", template);
    Language::new(&metadata).unwrap()
}

fn harmony_metadata() -> Metadata {
    let mut metadata = metadata();
    redlite_synth::vocabulary::harmony(&mut metadata);
    metadata
}

fn harmony_language() -> Language {
    Language::new(&harmony_metadata()).unwrap()
}
