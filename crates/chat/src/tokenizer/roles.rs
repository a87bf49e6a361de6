//! Finds the tokens that have a job: by the file's keys, and by their spellings where it has no key, as llama.cpp does.

use redlite_gguf::Metadata;

use crate::harmony::Mark;

/// The tokens that a file may name as ending a turn, a document, or a file in code completion.
const END_NAMES: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
/// Spellings that do so whatever the file calls them, beside those of [`REPOSITORY`] and [`FILE`].
#[rustfmt::skip]
const END_SPELLINGS: [&str; 20] = [
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "</s>", "<eos>",
    "<end_of_turn>", "<end_of_utterance>", "<EOT>", "[EOT]", "[EOS]", "<｜end▁of▁sentence｜>",
    "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]",
];
/// GLM's turns have no end of their own: the model opens the next. A vocabulary is GLM's if it has [`GLM`].
const GLM_ENDS: &[&str] = &["<|user|>", "<|observation|>"];
const GLM: &[&str] = &["[gMASK]"];
const PREFIX: &[&str] = &["<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<|code_prefix|>"];
const SUFFIX: &[&str] = &["<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "<|code_suffix|>"];
const MIDDLE: &[&str] = &["<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "<|code_middle|>"];
const REPOSITORY: &[&str] = &["<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<REPO>"];
const FILE: &[&str] = &["<|file_sep|>"];

/// The tokens that open each part of a fill-in-the-middle prompt.
#[derive(Clone, Copy)]
pub(crate) struct Fim {
    pub prefix: u32,
    pub suffix: u32,
    pub middle: u32,
    pub repository: Option<u32>,
    pub file: Option<u32>,
}

pub(super) struct Roles {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// In rising order.
    pub ends: Vec<u32>,
    pub fim: Option<Fim>,
    /// The token of each of [`Mark::ALL`], in a vocabulary that has them all.
    pub marks: Vec<u32>,
}

impl Roles {
    pub fn new(metadata: &Metadata, tokens: &[String]) -> Self {
        let named = |name: &str| {
            let id = metadata.u64(&format!("tokenizer.ggml.{name}_token_id"))?;
            (id < tokens.len() as u64).then_some(id as u32)
        };
        let tags: Vec<_> = (0u32..).zip(tokens).filter(|(_, token)| token.starts_with(['<', '['])).collect();
        let spelled = |spellings: &'static [&str]| {
            tags.iter().filter(|(_, token)| spellings.contains(&token.as_str())).map(|&(id, _)| id)
        };
        let find =
            |names: &[&str], spellings| names.iter().find_map(|name| named(name)).or_else(|| spelled(spellings).next());
        let fim = || {
            Some(Fim {
                prefix: find(&["fim_pre", "prefix"], PREFIX)?,
                suffix: find(&["fim_suf", "suffix"], SUFFIX)?,
                middle: find(&["fim_mid", "middle"], MIDDLE)?,
                repository: find(&["fim_rep"], REPOSITORY),
                file: find(&["fim_sep"], FILE),
            })
        };
        let next_turns = if spelled(GLM).next().is_some() { GLM_ENDS } else { &[] };
        let spelled_as_end = [&END_SPELLINGS, REPOSITORY, FILE, next_turns].into_iter().flat_map(spelled);
        let mut ends: Vec<_> = END_NAMES.into_iter().filter_map(named).chain(spelled_as_end).collect();
        let mark = |mark: Mark| tags.iter().find(|(_, token)| *token == mark.spelling()).map(|&(id, _)| id);
        let marks: Vec<_> = Mark::ALL.into_iter().map(mark).collect::<Option<_>>().unwrap_or_default();
        if !marks.is_empty() {
            ends.retain(|end| !marks.contains(end));
            ends.extend([Mark::Call, Mark::Return].map(|mark| marks[mark as usize]));
        }
        ends.sort_unstable();
        ends.dedup();
        Self { bos: named("bos"), eos: named("eos"), ends, fim: fim(), marks }
    }
}
