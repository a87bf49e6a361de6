//! Messages, tools and calls, where several APIs spell them alike.

use redlite_chat::{Message, Role, Tool, ToolCall, ToolChoice};
use serde_json::{Map, Value};

use super::pictures::{Pictures, is_picture};
use crate::failure::Failure;
use crate::field::Field;

/// A list of ids with any strings among them. `encode` is told whether a string is the first item.
pub fn mixed_tokens(list: &Field, encode: impl Fn(&str, bool) -> Vec<u32>) -> Result<Vec<u32>, Failure> {
    let mut tokens = Vec::new();
    for (at, piece) in list.value.as_array().into_iter().flatten().enumerate() {
        match (piece.as_str(), piece.as_u64().and_then(|token| u32::try_from(token).ok())) {
            (Some(text), _) => tokens.extend(encode(text, at == 0)),
            (_, Some(token)) => tokens.push(token),
            _ => return Err(list.invalid(format_args!("item {at} is neither a token id nor a string"))),
        }
    }
    Ok(tokens)
}

pub fn role(message: &Field) -> Result<Role, Failure> {
    let role = message.at("role");
    match role.required()? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        other => Err(role.invalid(format_args!("{other:?} is not a role; use system, user, assistant or tool"))),
    }
}

/// How the parts of one message become its text and pictures.
#[derive(Clone, Copy)]
pub struct Parts<'p> {
    /// It stands between texts, and not beside a picture.
    pub separator: &'static str,
    /// Whether this is the message to be answered.
    pub is_last: bool,
    pub pictures: &'p Pictures<'p>,
}

impl<'p> Parts<'p> {
    pub fn earlier(pictures: &'p Pictures<'p>) -> Self {
        Self { separator: "\n", is_last: false, pictures }
    }

    /// For each message or item of a conversation.
    pub fn of_each<'f, 'v>(
        turns: &'f [Field<'v>],
        pictures: &'p Pictures<'p>,
    ) -> impl Iterator<Item = (&'f Field<'v>, Self)> {
        let asks = |turn: &Field| matches!(role(turn), Ok(Role::User | Role::Tool)) || turn.kind().ends_with("_output");
        let (last, earlier) = (turns.iter().rposition(asks), Self::earlier(pictures));
        turns.iter().enumerate().map(move |(at, turn)| (turn, Self { is_last: Some(at) == last, ..earlier }))
    }

    /// The message of a string or of a list of parts. Only assistants and tools may have nothing to say.
    pub fn content(self, content: &Field, role: Role) -> Result<Message, Failure> {
        match content.value {
            Value::Array(_) => self.joined(&content.items()?, role),
            _ if matches!(role, Role::Assistant | Role::Tool) => Ok(Message::new(role, content.or_default::<&str>()?)),
            _ => Ok(Message::new(role, content.required::<&str>()?)),
        }
    }

    /// A client that has just sent what the model cannot read is told so. Anything earlier becomes a note to the model,
    /// since the client sends it again with every later turn and would never recover. So does a tool's picture for a
    /// model that sees none.
    pub fn joined(self, parts: &[Field], role: Role) -> Result<Message, Failure> {
        let (mut message, mut follows_text, sees) = (Message::new(role, ""), false, self.pictures.are_seen());
        for part in parts {
            let picture = is_picture(part).then(|| self.pictures.open(part)).transpose()?;
            let text = match picture {
                None => self.text(part, role)?,
                Some(Ok(picture)) if role != Role::Assistant => {
                    message.push_picture(picture);
                    follows_text = false;
                    continue;
                }
                Some(Err(reason)) if self.is_last && (sees || role == Role::User) => return Err(part.invalid(reason)),
                Some(Err(reason)) if sees => format!("[{} left out: {reason}]", part.kind()),
                Some(_) if sees => format!("[{} left out]", part.kind()),
                Some(_) => format!("[{} left out: you can read only text]", part.kind()),
            };
            message.content.extend([if follows_text { self.separator } else { "" }, &text]);
            follows_text = true;
        }
        Ok(message)
    }

    /// Of a part that is no picture.
    pub fn text(self, part: &Field, role: Role) -> Result<String, Failure> {
        let source = part.at("source");
        let headed = |keys: [&str; 2], text: Field| {
            let heads = keys.into_iter().filter_map(|key| part.value[key].as_str());
            let texts = match text.value {
                Value::Array(_) => text.items()?.iter().map(|part| self.text(part, role)).collect::<Result<_, _>>()?,
                _ => vec![self.content(&text, role)?.content],
            };
            Ok(heads.chain(texts.iter().map(String::as_str)).collect::<Vec<_>>().join("\n"))
        };
        let readable = if self.pictures.are_seen() { "text, and pictures that are parts of a message" } else { "text" };
        match part.at("type").required()? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.at("text").required(),
            "refusal" => part.at("refusal").required(),
            "tool_reference" => part.at("tool_name").or(part.at("name")).required(),
            "search_result" => headed(["title", "source"], part.at("content")),
            "document" if matches!(source.kind(), "text" | "content") => {
                headed(["title", "context"], source.at("data").or(source.at("content")))
            }
            kind if role == Role::User && self.is_last => {
                Err(part.invalid(format_args!("this model reads only {readable}, and this part is of type {kind:?}")))
            }
            kind => Ok(format!("[{kind} left out: you can read only {readable}]")),
        }
    }
}

/// A function's name, description and schema.
pub fn tool(function: &Field) -> Result<Tool, Failure> {
    let parameters: Option<Map<_, _>> = function.at("parameters").or(function.at("input_schema")).optional()?;
    Ok(Tool {
        name: function.at("name").required()?,
        description: function.at("description").optional()?,
        parameters: parameters.map_or(Value::Null, Value::Object),
        strict: function.at("strict").or_default()?,
    })
}

/// A replayed call. Arguments that are no JSON object, as when a server cut the call short, are kept as text.
pub fn call(id: &Field, name: String, arguments: &Field) -> Result<ToolCall, Failure> {
    let arguments = match arguments.value.as_str() {
        Some(text) if text.trim().is_empty() => Map::new(),
        Some(text) => serde_json::from_str(text).unwrap_or_else(|_| Map::from_iter([("unparsed".into(), text.into())])),
        None => arguments.or_default()?,
    };
    Ok(ToolCall { id: id.or_default()?, name, arguments })
}

/// Any API's `tool_choice`, and which of `tools` it leaves. `name_of` reads its reference to one tool.
pub fn tool_choice(
    choice: &Field,
    tools: &mut Vec<Tool>,
    name_of: impl Fn(&Field) -> Result<String, Failure>,
) -> Result<ToolChoice, Failure> {
    match choice.kind() {
        _ if choice.is_absent() => Ok(ToolChoice::Auto),
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" | "any" => Ok(ToolChoice::Any),
        "function" | "custom" | "tool" => Ok(ToolChoice::Among(vec![name_of(choice)?])),
        "allowed_tools" => {
            let field = |key| choice.at("allowed_tools").at(key).or(choice.at(key));
            let names = field("tools").items()?.iter().map(name_of).collect::<Result<Vec<_>, _>>()?;
            if field("mode").kind() == "required" {
                return Ok(ToolChoice::Among(names));
            }
            tools.retain(|tool| names.contains(&tool.name));
            Ok(ToolChoice::Auto)
        }
        _ => Err(choice.invalid("must be auto, none or required, or name a function")),
    }
}
