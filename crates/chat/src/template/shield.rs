//! Keeps the spelling of a special token in a caller's text from becoming that token.
//!
//! A mark is put inside each such spelling before the template sees the text. It is taken out again after the
//! rendered prompt has been cut at the special tokens that remain, which are the template's own.

use std::borrow::Cow;

use serde_json::Value;

use crate::Tokenizer;
use crate::markup::DSML;

/// Unicode reserves this character for a program's own use.
const MARK: &str = "\u{FDD0}";
/// Stands for a [`MARK`] that was in the caller's text.
const LITERAL_MARK: &str = "\u{FDD0}\u{FDD1}";

pub(super) fn text(tokenizer: &Tokenizer, text: &str) -> String {
    let text = if text.contains(MARK) { Cow::Owned(text.replace(MARK, LITERAL_MARK)) } else { text.into() };
    let (mut out, mut copied) = (String::with_capacity(text.len()), 0);
    while let Some((found, token)) = tokenizer.find_special(&text, copied) {
        let second = text.ceil_char_boundary(found.start + 1);
        out.push_str(&text[copied..second]);
        // Some vocabularies add plain words, or runs of spaces. Those are text already.
        if tokenizer.text(token).first().is_none_or(|first| b"<[".contains(first)) || text[found] == *DSML {
            out.push_str(MARK);
        }
        copied = second;
    }
    out + &text[copied..]
}

pub(super) fn json(tokenizer: &Tokenizer, value: &Value) -> Value {
    match value {
        Value::String(string) => text(tokenizer, string).into(),
        Value::Array(items) => items.iter().map(|item| json(tokenizer, item)).collect(),
        Value::Object(entries) => {
            // Templates of the XML dialect make tags of keys.
            let key = |key: &str| {
                let tag = text(tokenizer, &format!("<{key}>"));
                tag[1..tag.len() - 1].to_owned()
            };
            entries.iter().map(|(name, item)| (key(name), json(tokenizer, item))).collect()
        }
        other => other.clone(),
    }
}

/// The text as it was before it was shielded.
pub(super) fn lift(text: &str) -> Cow<'_, str> {
    let mut parts = text.split(MARK);
    let start = Cow::Borrowed(parts.next().unwrap_or_default());
    parts.fold(start, |lifted, part| match part.strip_prefix(&LITERAL_MARK[MARK.len()..]) {
        Some(rest) => lifted + MARK + rest,
        None => lifted + part,
    })
}
