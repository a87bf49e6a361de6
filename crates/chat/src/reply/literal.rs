//! Reads a list or an object that is JSON, or nearly: models also write them as Python prints them.

use std::str::CharIndices;

use serde_json::Value;

/// Why a text is not what was looked for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Miss {
    /// More text may yet make it so.
    Unfinished,
    Never,
}

impl Miss {
    /// Of a text that starts with none of these tags.
    pub fn of(text: &str, tags: &[&str]) -> Self {
        if tags.iter().any(|tag| tag.starts_with(text)) { Self::Unfinished } else { Self::Never }
    }
}

/// The value of any type that a whole text stands for.
pub(super) fn whole(text: &str) -> Option<Value> {
    let text = text.trim();
    let python = || read(text).ok().filter(|(_, rest)| rest.is_empty()).map(|(parsed, _)| parsed);
    serde_json::from_str(constant(text)).ok().or_else(python)
}

/// The list or object with which a text starts, and what follows it.
pub(super) fn read(text: &str) -> Result<(Value, &str), Miss> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok((value, &text[values.byte_offset()..])),
        Some(Err(error)) if error.is_eof() => Err(Miss::Unfinished),
        _ => {
            let (json, rest) = translate(text)?;
            Ok((serde_json::from_str(&json).map_err(|_| Miss::Never)?, rest))
        }
    }
}

/// The JSON for a word of Python's.
pub(super) fn constant(word: &str) -> &str {
    match word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
}

fn translate(text: &str) -> Result<(String, &str), Miss> {
    let (mut json, mut word, mut depth, mut letters) = (String::new(), String::new(), 0, text.char_indices());
    while let Some((at, letter)) = letters.next() {
        if letter.is_ascii_alphanumeric() || "+-.".contains(letter) {
            word.push(letter);
            continue;
        }
        json += constant(&std::mem::take(&mut word));
        match letter {
            '"' | '\'' => string(letter, &mut letters, &mut json).ok_or(Miss::Unfinished)?,
            '[' | '(' | '{' => {
                depth += 1;
                json.push(if letter == '{' { '{' } else { '[' });
            }
            ']' | ')' | '}' => {
                depth -= 1;
                json.truncate(json.trim_end().trim_end_matches(',').len());
                json.push(if letter == '}' { '}' } else { ']' });
                if depth <= 0 {
                    return Ok((json, &text[at + 1..]));
                }
            }
            ',' | ':' | ' ' | '\n' | '\r' | '\t' => json.push(letter),
            _ => return Err(Miss::Never),
        }
    }
    Err(Miss::Unfinished)
}

/// Translates what follows a string's opening quote.
fn string(quote: char, letters: &mut CharIndices, json: &mut String) -> Option<()> {
    let push = |letter: char, json: &mut String| match letter {
        '"' | '\\' | '\0'..' ' => *json += &format!("\\u{:04x}", letter as u32),
        _ => json.push(letter),
    };
    json.push('"');
    loop {
        match letters.next()?.1 {
            '\\' => match letters.next()?.1 {
                '\'' => json.push('\''),
                'x' => json.push_str("\\u00"),
                escape if "\"\\/bfnrtu".contains(escape) => json.extend(['\\', escape]),
                other => ['\\', other].into_iter().for_each(|letter| push(letter, json)),
            },
            letter if letter == quote => break,
            letter => push(letter, json),
        }
    }
    json.push('"');
    Some(())
}
