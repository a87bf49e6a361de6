//! What a request costs in memory: while it is prepared, and from then until it has been answered.
//!
//! The factors are measured, on the bodies of `checks/test_serve_memory.py`.

use redlite_chat::{Event, Input, Message, Request, ToolCall};
use serde_json::Value;

use crate::failure::Failure;

/// Templates and grammars recurse over a schema. Real ones nest about 15 deep.
const MAX_DEPTH: usize = 64;
/// Text is copied by the parser, the request and the template, and may give a token for each byte.
const PER_BYTE: usize = 8;
/// A JSON value is copied as often, and takes 72 bytes however short its text.
const PER_VALUE: usize = 640;
/// An item of a list that only the body encloses, such as a token id, is not copied as JSON.
const PER_OUTER_ITEM: usize = 160;
/// A reply's text is in buffers that grow by doubling, and the last events of a Responses stream repeat it four times.
const PER_REPLY_BYTE: usize = 8;
/// A picture is in the body, in the parsed JSON, and then decoded from base64 and once more in a decoder.
pub const PER_PICTURE_BYTE: usize = 3;
/// A shorter string is not worth telling from text.
const LEAST_PICTURE_BYTES: usize = 16 << 10;

/// What preparing a body takes.
pub struct Measure {
    /// At most, with all of it taken for text.
    pub as_text: usize,
    /// The bytes of its strings that stand where a picture would.
    pub picture_bytes: usize,
}

/// It is measured without building the JSON, which may not even be valid.
pub fn to_prepare(json: &[u8]) -> Result<Measure, Failure> {
    let (mut cost, mut picture_bytes, mut depth, mut objects) = (PER_BYTE * json.len(), 0, 0usize, 0usize);
    let (mut rest, mut last_string) = (json, &b""[..]);
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'"' => {
                let string = take_string(&mut rest);
                // A call's arguments are JSON inside a string. A key with an escape in it may spell anything.
                if objects > 1 && (matches!(last_string, b"arguments" | b"input") || last_string.contains(&b'\\')) {
                    cost += PER_VALUE * quoted_values(string);
                }
                if string.len() >= LEAST_PICTURE_BYTES && matches!(last_string, b"url" | b"image_url" | b"data") {
                    picture_bytes += string.len();
                }
                last_string = string;
            }
            b'[' | b'{' => (depth, objects) = (depth + 1, objects + usize::from(byte == b'{')),
            b']' | b'}' => {
                (depth, objects) = (depth.saturating_sub(1), objects.saturating_sub(usize::from(byte == b'}')))
            }
            _ => {}
        }
        if matches!(byte, b',' | b'[' | b'{') {
            cost += if byte == b',' && objects <= 1 && depth > 1 { PER_OUTER_ITEM } else { PER_VALUE };
            last_string = b"";
        }
        if depth > MAX_DEPTH {
            return Err(Failure::invalid(format!("the body is nested more than {MAX_DEPTH} deep")));
        }
    }
    Ok(Measure { as_text: cost, picture_bytes })
}

/// Takes what is left of a string, with its closing quote, and gives it without.
fn take_string<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let mut end = 0;
    while rest.get(end).is_some_and(|&byte| byte != b'"') {
        end += if rest[end] == b'\\' { 2 } else { 1 };
    }
    let string = &rest[..end.min(rest.len())];
    *rest = rest.get(end + 1..).unwrap_or_default();
    string
}

/// At least as many as a string's JSON has, however its commas and brackets are spelt.
fn quoted_values(string: &[u8]) -> usize {
    let escaped = string.windows(5).filter(|bytes| matches!(bytes, [b'\\', b'u', b'0', b'0', b'2' | b'5' | b'7']));
    escaped.count() + string.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count()
}

/// What each answer to a request keeps besides its tokens: the tools, the sampling and the grammar.
pub fn to_keep(request: &Request) -> usize {
    request.held_bytes() + of_options(request)
}

/// The memory of a request that has no input yet.
pub fn to_copy(request: &Request) -> usize {
    request.schema.as_ref().map_or(0, of_json) + request.grammar.as_ref().map_or(0, String::len) + of_options(request)
}

fn of_options(request: &Request) -> usize {
    let stops: usize = request.stop.iter().map(|stop| size_of::<String>() + stop.len()).sum();
    stops + 4 * size_of_val(&request.sampling.bias[..])
}

/// Text of this length that is made while a request is prepared: as much as if it had come in the body.
pub fn to_spell(bytes: usize) -> usize {
    PER_BYTE * bytes
}

/// The placeholders of so many tokens of pictures, as ids and as text.
pub fn to_place(tokens: usize) -> usize {
    32 * tokens
}

/// The files of a message's pictures.
pub fn of_files(message: &Message) -> usize {
    message.pictures.iter().map(|inset| inset.picture.bytes().len()).sum()
}

/// Those of a request.
pub fn of_pictures(request: &Request) -> usize {
    let Input::Conversation(conversation) = &request.input else { return 0 };
    conversation.messages.iter().map(of_files).sum()
}

/// Text that is held, and its spelling in JSON.
pub fn to_send(text: &str) -> usize {
    text.bytes().map(|byte| if byte < b' ' && byte != b'\n' { 7 } else { 2 }).sum()
}

/// The memory of parsed JSON.
fn of_json(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(of_json).sum(),
            Value::Object(fields) => of_fields(fields),
            _ => 0,
        }
}

fn of_fields(fields: &serde_json::Map<String, Value>) -> usize {
    // A key's own allocation, its hash and its place in the index.
    const PER_KEY: usize = 72;
    fields.iter().map(|(key, value)| PER_KEY + key.len() + of_json(value)).sum()
}

fn of_call(call: &ToolCall) -> usize {
    size_of::<ToolCall>() + call.id.len() + call.name.len() + of_fields(&call.arguments)
}

/// The memory of a message, but for its pictures' files, which its copies share.
pub fn of_message(message: &Message) -> usize {
    let texts = message.content.len() + message.reasoning.len() + message.call_id.as_ref().map_or(0, String::len);
    size_of::<Message>() + texts + message.calls.iter().map(of_call).sum::<usize>()
}

/// What a stored message adds to the preparing of a request: as much as if it had come in the body.
pub fn to_recall(message: &Message) -> usize {
    2 * PER_VALUE + PER_BYTE * of_message(message)
}

/// What an event adds to a reply that has not been sent.
pub fn of_event(event: &Event) -> usize {
    match event {
        Event::Token(drawn) => drawn.logprobs.as_ref().map_or(0, |logprobs| of_logprobs(logprobs.best.len())),
        Event::Reasoning(text) | Event::Text(text) => PER_REPLY_BYTE * text.len(),
        Event::Call(call) => PER_REPLY_BYTE * of_call(call),
        _ => 0,
    }
}

/// One token's log-probabilities: an allocation of pairs, and its place in a list that grows by doubling.
pub fn of_logprobs(alternatives: usize) -> usize {
    40 + (1 + alternatives) * size_of::<(u32, f32)>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(json: &str) -> usize {
        (to_prepare(json.as_bytes()).unwrap().as_text - PER_BYTE * json.len()) / PER_VALUE
    }

    #[test]
    fn only_strings_that_will_be_parsed_count_as_json() {
        assert_eq!(values(r#"{"a": {"content": "{1,2,3,4}"}}"#), 2);
        assert_eq!(values(r#"{"input": "{1,2,3,4}"}"#), 1);
        assert_eq!(values(r#"{"a": {"arguments": "\n {1,2,\"3\",4}"}}"#), 6);
        assert_eq!(values(r#"{"a": {"\u0061rguments": "\u007B1\u002c2}"}}"#), 4);
        assert_eq!(values(r#"{"a": "cut short \"#), 1);
    }
}
