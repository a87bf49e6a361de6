//! Byte-level BPE, built straight from a GGUF file's vocabulary.

mod merges;
mod roles;
mod split;

use std::ops::Range;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use redlite_gguf::Metadata;

use crate::Error;
use crate::harmony::Mark;
use crate::markup::SORTING;
use merges::{Merges, Scratch, byte_alphabet};
pub(crate) use roles::Fim;
use roles::Roles;
use split::Splitter;

/// Merging takes 20 bytes for each byte of a word, so a longer run of letters or spaces is merged in pieces.
const LONGEST_WORD: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Made by merges.
    Normal,
    /// Structure, such as `<|im_start|>`, which is no part of the text.
    Control,
    /// Matched whole like a control token, but shown, such as `<think>`.
    Added,
    /// Padding of the vocabulary.
    Unused,
}

/// Turns text into token ids and back.
pub struct Tokenizer {
    /// The bytes of all tokens, end to end.
    spellings: Vec<u8>,
    /// Where each token starts in `spellings`, and then where the last ends.
    starts: Vec<u32>,
    kinds: Vec<Kind>,
    merges: Merges,
    splitter: Splitter,
    /// The tokens that a word is looked up among before it is merged, in the order of their spellings.
    whole_words: Vec<u32>,
    /// Finds the control and added tokens; `special_ids` has their ids by pattern.
    specials: AhoCorasick,
    special_ids: Vec<u32>,
    roles: Roles,
    adds_bos: bool,
}

impl Tokenizer {
    /// Builds the tokenizer that a file's `tokenizer.ggml.*` keys describe.
    pub fn new(metadata: &Metadata) -> Result<Self, Error> {
        let missing = |key: &str| Error::Vocabulary(format!("tokenizer.ggml.{key} is missing"));
        let text = |key| metadata.str(&format!("tokenizer.ggml.{key}")).ok_or_else(|| missing(key));
        let list = |key| metadata.strings(&format!("tokenizer.ggml.{key}")).ok_or_else(|| missing(key));
        let (model, scheme) = (text("model")?, text("pre"));
        if model != "gpt2" {
            return Err(Error::Vocabulary(format!(
                "its kind is {model:?}, and only byte-level BPE (gpt2) is supported"
            )));
        }
        let scheme = scheme?;
        let splitter = Splitter::named(scheme).ok_or_else(|| {
            Error::Vocabulary(format!("the pre-tokenizer {scheme:?} is not one of {}", Splitter::NAMES))
        })?;
        let tokens = list("tokens")?;
        let merges = Merges::new(tokens, list("merges")?)
            .map_err(|merge| Error::Vocabulary(format!("the merge {merge:?} names a token that it lacks")))?;

        let roles = Roles::new(metadata, tokens);
        let types = metadata.i32s("tokenizer.ggml.token_type").unwrap_or_default();
        let kind = |id: usize| match types.get(id) {
            _ if tokens[id].is_empty() => Kind::Unused,
            _ if roles.marks.contains(&(id as u32)) => Kind::Control,
            // Some files call these control tokens, but a reply is sorted by them.
            Some(3) if SORTING.contains(&&*tokens[id]) => Kind::Added,
            Some(2 | 3) => Kind::Control,
            Some(4) => Kind::Added,
            Some(5) => Kind::Unused,
            _ => Kind::Normal,
        };
        let kinds: Vec<_> = (0..tokens.len()).map(kind).collect();
        let (spellings, starts) = spell(tokens, &kinds);
        let special_ids: Vec<u32> = (0..)
            .zip(&kinds)
            .filter(|(_, kind)| matches!(kind, Kind::Control | Kind::Added))
            .map(|(id, _)| id)
            .collect();
        let specials = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(special_ids.iter().map(|&id| &tokens[id as usize]))
            .map_err(|error| Error::Vocabulary(error.to_string()))?;

        let adds_bos = metadata.bool("tokenizer.ggml.add_bos_token").unwrap_or(false);
        let whole_words = Vec::new();
        let tokenizer =
            Self { spellings, starts, kinds, merges, splitter, whole_words, specials, special_ids, roles, adds_bos };
        Ok(if tokenizer.splitter.looks_up_words { tokenizer.with_whole_words() } else { tokenizer })
    }

    fn with_whole_words(self) -> Self {
        let normal = (0..).zip(&self.kinds).filter(|(_, kind)| **kind == Kind::Normal);
        let mut whole_words: Vec<u32> = normal.map(|(id, _)| id).collect();
        whole_words.sort_unstable_by_key(|&id| self.spelling(id));
        Self { whole_words, ..self }
    }

    /// How many tokens there are.
    pub fn vocabulary(&self) -> usize {
        self.kinds.len()
    }

    /// The ids of a text in which special tokens are recognised. Nothing is added.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.encode_with(text, |plain, ids| self.append_plain(plain, ids))
    }

    /// The ids of a text in which the spelling of a special token is text like any other.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        self.append_plain(text, &mut ids);
        ids
    }

    /// Like [`encode`](Self::encode), with the beginning-of-sequence token first if the model wants one.
    pub fn encode_document(&self, text: &str) -> Vec<u32> {
        self.begun(self.encode(text))
    }

    /// A token's bytes, which need not be whole characters. Empty for padding and for ids that do not exist.
    pub fn spelling(&self, token: u32) -> &[u8] {
        match self.starts.get(token as usize..token as usize + 2) {
            Some(&[start, end]) => &self.spellings[start as usize..end as usize],
            _ => &[],
        }
    }

    /// What a token adds to the text that a reader sees: its spelling, or nothing for a control token.
    pub fn text(&self, token: u32) -> &[u8] {
        if self.kinds.get(token as usize) == Some(&Kind::Control) { &[] } else { self.spelling(token) }
    }

    /// The spellings of tokens, joined.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.spelling(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The tokens with which the model ends its turn.
    pub fn end_tokens(&self) -> &[u32] {
        &self.roles.ends
    }

    /// The special token with this spelling.
    pub fn special(&self, spelling: &str) -> Option<u32> {
        self.special_ids.iter().copied().find(|&id| self.spelling(id) == spelling.as_bytes())
    }

    /// Whether it has the tokens of Harmony.
    pub(crate) fn has_marks(&self) -> bool {
        !self.roles.marks.is_empty()
    }

    pub(crate) fn mark(&self, token: u32) -> Option<Mark> {
        self.roles.marks.iter().position(|&mark| mark == token).map(|place| Mark::ALL[place])
    }

    pub(crate) fn fim(&self) -> Option<Fim> {
        self.roles.fim
    }

    pub(crate) fn is_special(&self, token: u32) -> bool {
        self.special_ids.binary_search(&token).is_ok()
    }

    /// The spellings of the beginning- and end-of-sequence tokens, for templates.
    pub(crate) fn bos_and_eos(&self) -> [String; 2] {
        [self.roles.bos, self.roles.eos].map(|token| self.decode(token.as_slice()))
    }

    /// The first special token at or after the byte `from`.
    pub(crate) fn find_special(&self, text: &str, from: usize) -> Option<(Range<usize>, u32)> {
        let found = self.specials.find(Input::new(text).range(from..))?;
        Some((found.range(), self.special_ids[found.pattern()]))
    }

    /// Recognises special tokens, and leaves the text between them to `plain`.
    pub(crate) fn encode_with(&self, text: &str, mut plain: impl FnMut(&str, &mut Vec<u32>)) -> Vec<u32> {
        let (mut ids, mut start) = (Vec::new(), 0);
        while let Some((found, token)) = self.find_special(text, start) {
            plain(&text[start..found.start], &mut ids);
            ids.push(token);
            start = found.end;
        }
        plain(&text[start..], &mut ids);
        ids
    }

    pub(crate) fn append_plain(&self, text: &str, ids: &mut Vec<u32>) {
        let mut scratch = Scratch::default();
        self.splitter.split(text, |word| {
            let word = word.as_bytes();
            match self.whole_words.binary_search_by_key(&word, |&id| self.spelling(id)) {
                Ok(place) => ids.push(self.whole_words[place]),
                Err(_) => word.chunks(LONGEST_WORD).for_each(|piece| self.merges.encode(piece, &mut scratch, ids)),
            }
        });
    }

    /// Ids with the beginning-of-sequence token first, if the model wants one.
    pub fn begun(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.roles.bos.filter(|bos| self.adds_bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }
}

/// The bytes of all tokens, and where each starts.
fn spell(tokens: &[String], kinds: &[Kind]) -> (Vec<u8>, Vec<u32>) {
    let mut byte_of = [None; 0x200];
    (0..=u8::MAX).zip(byte_alphabet()).for_each(|(byte, letter)| byte_of[letter as usize] = Some(byte));
    let (mut bytes, mut starts) = (Vec::new(), Vec::with_capacity(tokens.len() + 1));
    starts.push(0);
    for (token, kind) in tokens.iter().zip(kinds) {
        match kind {
            Kind::Normal => token.chars().for_each(|letter| match byte_of.get(letter as usize) {
                Some(&Some(byte)) => bytes.push(byte),
                _ => bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
            }),
            Kind::Control | Kind::Added => bytes.extend(token.bytes()),
            Kind::Unused => {}
        }
        starts.push(bytes.len() as u32);
    }
    bytes.shrink_to_fit();
    (bytes, starts)
}
