//! Reads the body of a tool call, in any dialect.

use serde_json::{Map, Value};

use super::literal::{self, Miss};
use super::typing::{self, Written};
use super::xml;
use crate::markup::Tags;
use crate::toolbox::Toolbox;
use crate::{ToolCall, new_id};

/// A call, with its arguments of the types that its tool asks for.
pub(super) fn typed(name: &str, arguments: &Map<String, Value>, written: Written, tools: &Toolbox) -> ToolCall {
    let arguments = typing::typed(arguments, written, tools.parameters(name).unwrap_or(&Value::Null));
    ToolCall { id: new_id("call_"), name: name.to_owned(), arguments }
}

/// The calls in the text after an opening tag, and what follows them. `ended` says that the turn has.
pub(super) fn read<'t>(
    text: &'t str,
    tags: &Tags,
    tools: &Toolbox,
    ended: bool,
) -> Result<(Vec<ToolCall>, &'t str), Miss> {
    let call = |name: &str, arguments: &Map<String, Value>, written| typed(name, arguments, written, tools);
    let body = text.trim_start();
    if !body.starts_with(['{', '[']) {
        let function = body.strip_prefix(tags.function).ok_or_else(|| Miss::of(body, &[tags.function]))?;
        let (name, arguments, rest) = xml::read(function, tags, tools, ended)?;
        let written = if tags.is_typed() { Written::Json } else { Written::Bare };
        return Ok((vec![call(name, &arguments, written)], rest));
    }
    // One object with `name` and `arguments`, or a list of them.
    let (objects, rest) = match literal::read(body)? {
        (Value::Array(objects), rest) if !objects.is_empty() => (objects, rest),
        (object, rest) => (vec![object], rest),
    };
    let read = |object: &Value| {
        let arguments = match object.get("arguments").or(object.get("parameters")) {
            None | Some(Value::Null) => Map::new(),
            Some(Value::String(json)) if json.trim().is_empty() => Map::new(),
            Some(Value::String(json)) => serde_json::from_str(json).ok()?,
            Some(arguments) => arguments.as_object()?.clone(),
        };
        Some(call(object["name"].as_str()?, &arguments, Written::Json))
    };
    Ok((objects.iter().map(read).collect::<Option<_>>().ok_or(Miss::Never)?, rest))
}
