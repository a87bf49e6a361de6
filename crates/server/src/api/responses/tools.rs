//! The API's kinds of tool as the plain functions that a model knows, and back.

use redlite_chat::{Tool, ToolCall, new_id};
use serde_json::{Value, json};

use crate::api::read;
use crate::failure::Failure;
use crate::field::Field;
use crate::output::merged;

/// The one parameter of a function that stands for a custom tool, which takes free text.
pub const INPUT: &str = "input";

struct Declared {
    /// What the model calls it.
    flat_name: String,
    name: String,
    namespace: Option<String>,
    custom: bool,
}

#[derive(Default)]
pub struct Tools(Vec<Declared>);

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

fn custom_tool(field: &Field) -> Result<Tool, Failure> {
    let description = match field.at("format").at("definition").optional::<&str>()? {
        Some(grammar) => format!("Text in this grammar:\n{grammar}"),
        None => "Free text".to_owned(),
    };
    let properties = json!({INPUT: {"type": "string", "description": description}});
    Ok(Tool {
        parameters: json!({"type": "object", "properties": properties, "required": [INPUT]}),
        ..read::tool(field)?
    })
}

impl Tools {
    /// Adds the functions of a list to `functions`. Hosted tools, such as web search, are left out.
    pub fn declare(&mut self, list: &Field, namespace: Option<&str>, functions: &mut Vec<Tool>) -> Result<(), Failure> {
        for field in list.items()? {
            let tool = match field.kind() {
                "function" => read::tool(&field)?,
                "custom" => custom_tool(&field)?,
                "namespace" => {
                    self.declare(&field.at("tools"), Some(field.at("name").required()?), functions)?;
                    continue;
                }
                _ => continue,
            };
            let (flat_name, namespace) = (flat_name(namespace, &tool.name), namespace.map(str::to_owned));
            let (name, custom) = (tool.name.clone(), field.kind() == "custom");
            functions.push(Tool { name: flat_name.clone(), ..tool });
            self.0.push(Declared { flat_name, name, namespace, custom });
        }
        Ok(())
    }

    /// Clients and models alike may leave a namespace out.
    fn find(&self, name: &str) -> Option<&Declared> {
        self.0.iter().find(|tool| tool.flat_name == name).or_else(|| self.0.iter().find(|tool| tool.name == name))
    }

    /// What the model calls the tool that a replayed call or a `tool_choice` names.
    pub fn name_for_model(&self, reference: &Field) -> Result<String, Failure> {
        let name = flat_name(reference.at("namespace").optional()?, reference.at("name").required()?);
        Ok(self.find(&name).map_or(name, |tool| tool.flat_name.clone()))
    }

    /// The output item for a call.
    pub fn item(&self, call: &ToolCall) -> Value {
        let tool = self.find(&call.name);
        let mut item = if tool.is_some_and(|tool| tool.custom) {
            let input = call.arguments.get(INPUT).and_then(Value::as_str).unwrap_or_default();
            json!({"type": "custom_tool_call", "id": new_id("ctc_"), INPUT: input})
        } else {
            json!({"type": "function_call", "id": new_id("fc_"), "arguments": json!(call.arguments).to_string()})
        };
        if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        merged(
            item,
            json!({"call_id": call.id, "name": tool.map_or(&call.name, |tool| &tool.name), "status": "completed"}),
        )
    }
}
