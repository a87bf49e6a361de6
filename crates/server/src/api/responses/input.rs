//! The API's input items as messages.

use redlite_chat::{Message, Role, ToolCall};
use serde_json::Map;

use super::tools::{INPUT, Tools};
use crate::api::read::{self, Parts};
use crate::exchange::Context;
use crate::failure::Failure;
use crate::field::Field;

pub const RESPONSE_PREFIX: &str = "resp_";

/// Reasoning, text and calls are separate items, but one turn of the model's.
fn turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is one now")
}

/// The messages of a stored response or item, whose ids differ in how they start.
pub fn recall(id: &Field, is_response: bool, context: &mut Context) -> Result<Vec<Message>, Failure> {
    let wanted = Some(id.required::<&str>()?).filter(|wanted| wanted.starts_with(RESPONSE_PREFIX) == is_response);
    let found =
        wanted.map(|wanted| context.app.responses.get(wanted, |bytes| context.share.grow(bytes))).transpose()?;
    found.flatten().ok_or_else(|| id.invalid("nothing is kept under this id; send the whole conversation"))
}

pub fn add(input: &Field, tools: &Tools, context: &mut Context, messages: &mut Vec<Message>) -> Result<(), Failure> {
    if !input.value.is_array() {
        messages.push(Message::new(Role::User, input.required::<String>()?));
        return Ok(());
    }
    for (item, parts) in Parts::of_each(&input.items()?, context.pictures) {
        let is_bare_id = item.kind().is_empty() && item.at("role").is_absent() && !item.at("id").is_absent();
        match if is_bare_id { "item_reference" } else { item.kind() } {
            "message" | "" => {
                let role = read::role(item)?;
                let message = parts.content(&item.at("content"), role)?;
                match role {
                    Role::Assistant => turn(messages).content += &message.content,
                    _ => messages.push(message),
                }
            }
            "reasoning" => {
                let text = parts.content(&item.at("content").or(item.at("summary")), Role::Assistant)?.content;
                turn(messages).reasoning += &text;
            }
            "function_call" => {
                let call = read::call(&item.at("call_id"), tools.name_for_model(item)?, &item.at("arguments"))?;
                turn(messages).calls.push(call);
            }
            "custom_tool_call" => {
                let arguments = Map::from_iter([(INPUT.into(), item.at(INPUT).required()?)]);
                let call =
                    ToolCall { id: item.at("call_id").or_default()?, name: tools.name_for_model(item)?, arguments };
                turn(messages).calls.push(call);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = parts.content(&item.at("output"), Role::Tool)?;
                messages.push(Message { call_id: item.at("call_id").optional()?, ..output });
            }
            "item_reference" => {
                for Message { content, reasoning, calls, .. } in recall(&item.at("id"), false, context)? {
                    let turn = turn(messages);
                    turn.content += &content;
                    turn.reasoning += &reasoning;
                    turn.calls.extend(calls);
                }
            }
            "compaction" => return Err(item.invalid("only the server that compacted this conversation can read it")),
            // Hosted tools' traces, and lists of tools, which are read with the others.
            _ => {}
        }
    }
    Ok(())
}
