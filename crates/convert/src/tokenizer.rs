//! From a byte-level BPE `tokenizer.json` and its chat template to GGUF's keys.

use std::collections::HashMap;
use std::path::Path;

use redlite_gguf::{Locate, Metadata};
use serde::Deserialize;
use serde_json::Value;

use crate::{Error, Fault, json};

const TOKENIZER: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const FILES: [&str; 3] = [TOKENIZER, SETTINGS, TEMPLATE];

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

/// What `config.json` says of tokens.
#[derive(Deserialize)]
pub(crate) struct TokenConfig {
    pub vocab_size: u32,
    bos_token_id: Option<u32>,
    eos_token_id: Option<u32>,
    pad_token_id: Option<u32>,
}

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Option<Value>,
    pre_tokenizer: Value,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
    special: bool,
}

/// The keys of the tokenizer in `folder`. `config.vocab_size` must have been checked against the embedding.
pub(crate) fn metadata(folder: &Path, config: &TokenConfig) -> Result<Metadata, Error> {
    let path = folder.join(TOKENIZER);
    let mut metadata = vocabulary(json::read(&path)?, config).map_err(|fault| fault.at(&path))?;
    for (key, id) in [("bos", config.bos_token_id), ("eos", config.eos_token_id), ("padding", config.pad_token_id)] {
        if let Some(id) = id.filter(|&id| id < config.vocab_size) {
            metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }
    let settings: Value = json::optional(json::read(&folder.join(SETTINGS)))?.unwrap_or_default();
    metadata.insert("tokenizer.ggml.add_bos_token", settings["add_bos_token"] == true);
    let template = json::optional(json::read_text(&folder.join(TEMPLATE)))?;
    if let Some(template) = template.as_deref().or(settings["chat_template"].as_str()) {
        metadata.insert("tokenizer.chat_template", template);
    }
    Ok(metadata)
}

fn vocabulary(tokenizer: Tokenizer, config: &TokenConfig) -> Result<Metadata, Fault> {
    let splitting = splitting(&tokenizer).ok_or(Fault::Unsupported("it splits text in an unknown way".into()))?;
    let mut tokens: Vec<_> = (0..config.vocab_size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let learned = tokenizer.model.vocab.into_iter().map(|(text, id)| (id, text, NORMAL));
    let added = tokenizer.added_tokens.into_iter();
    let added = added.map(|token| (token.id, token.content, if token.special { CONTROL } else { USER_DEFINED }));
    for (id, text, kind) in learned.chain(added) {
        let outside = || Fault::Damaged(format!("token {id} is outside a vocabulary of {}", config.vocab_size));
        *tokens.get_mut(id as usize).ok_or_else(outside)? = (text, kind);
    }
    let merges = tokenizer.model.merges.into_iter().map(|merge| match merge {
        Merge::Joined(text) => text,
        Merge::Pair(pair) => pair.join(" "),
    });
    let (texts, types): (Vec<_>, Vec<_>) = tokens.into_iter().unzip();
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", splitting);
    metadata.insert("tokenizer.ggml.tokens", texts);
    metadata.insert("tokenizer.ggml.token_type", types);
    metadata.insert("tokenizer.ggml.merges", merges.collect::<Vec<_>>());
    Ok(metadata)
}

/// GGUF's name for the way that text is split into words.
fn splitting(tokenizer: &Tokenizer) -> Option<&'static str> {
    let is_gpt2 =
        |step: &Value| step["type"] == "ByteLevel" && step["use_regex"] != false && step["add_prefix_space"] == false;
    let splits_digits = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
    let steps = tokenizer.pre_tokenizer["pretokenizers"].as_array();
    match steps.map_or(std::slice::from_ref(&tokenizer.pre_tokenizer), Vec::as_slice) {
        _ if tokenizer.normalizer.is_some() => None,
        [only] if is_gpt2(only) => Some("gpt-2"),
        [first, second] if splits_digits(first) && is_gpt2(second) => Some("refact"),
        _ => None,
    }
}
