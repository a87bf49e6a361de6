//! The parts of a request that several APIs spell alike.

use std::collections::BTreeMap;

use redlite_chat::{Conversation, Input, Message, Request, Role, Tool, ToolCall, ToolChoice};
use redlite_engine::Speculation;
use serde_json::{Map, Value, json};

use crate::Model;
use crate::failure::Failure;
use crate::field::Field;

/// OpenAI's limit on alternatives for each token.
pub const MAX_LOGPROBS: usize = 20;

/// A request with the sampling and stopping fields of any of the APIs, and those that other local servers add.
pub fn request(body: &Field, model: &Model, input: impl Into<Input>) -> Result<Request, Failure> {
    let mut request = Request { sampling: model.sampling.clone(), ..Request::new(input) };
    let sampling = &mut request.sampling;
    body.at("temperature").set(&mut sampling.temperature)?;
    body.at("top_p").set(&mut sampling.top_p)?;
    body.at("min_p").set(&mut sampling.min_p)?;
    body.at("presence_penalty").set(&mut sampling.presence_penalty)?;
    body.at("frequency_penalty").set(&mut sampling.frequency_penalty)?;
    body.at("repeat_penalty").or(body.at("repetition_penalty")).set(&mut sampling.repeat_penalty)?;
    // For both of these, -1 is how other servers' clients say "none".
    let (top_k, seed) = (body.at("top_k"), body.at("seed"));
    sampling.top_k = if *top_k.value == -1 { 0 } else { top_k.optional()?.unwrap_or(sampling.top_k) };
    sampling.seed = seed.optional::<i128>()?.filter(|&seed| seed != -1).map(|seed| seed as u64);
    let bias = body.at("logit_bias");
    for (token, amount) in bias.or_default::<BTreeMap<&str, f32>>()? {
        sampling.bias.push((token.parse().map_err(|_| bias.invalid("its keys must be token ids"))?, amount));
    }

    let limit = body.at("max_completion_tokens").or(body.at("max_output_tokens")).or(body.at("max_tokens"));
    limit.set(&mut request.max_tokens)?;
    let stop = body.at("stop").or(body.at("stop_sequences"));
    request.stop = stop.value.as_str().map_or_else(|| stop.or_default(), |one| Ok(vec![one.to_owned()]))?;
    body.at("ignore_eos").set(&mut request.ignore_eos)?;
    body.at("cache_prompt").set(&mut request.cache)?;
    body.at("parallel_tool_calls").set(&mut request.parallel_calls)?;
    let speculate = body.at("speculate");
    request.speculation = match speculate.optional()? {
        None => model.speculation,
        Some("auto") => Speculation::Auto,
        Some("off") => Speculation::Off,
        Some("lookup") => Speculation::Lookup,
        Some("mtp") => Speculation::Mtp,
        Some(_) => return Err(speculate.invalid("must be auto, off, lookup or mtp")),
    };
    Ok(request)
}

/// `thinking` is what the API's own field says. `chat_template_kwargs` goes to the template, and overrides it.
pub fn conversation(
    body: &Field,
    messages: Vec<Message>,
    tools: Vec<Tool>,
    thinking: Option<bool>,
) -> Result<Conversation, Failure> {
    let variables = body.at("chat_template_kwargs");
    let thinking = variables.at("enable_thinking").or(body.at("enable_thinking")).optional()?.or(thinking);
    Ok(Conversation { messages, tools, thinking, variables: variables.or_default()? })
}

/// Models here have one switch where OpenAI's have levels.
pub fn thinking(effort: &Field) -> Result<Option<bool>, Failure> {
    Ok(effort.optional::<&str>()?.map(|effort| !matches!(effort, "none" | "minimal")))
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

/// The text of a string or of a list of parts. Only assistants and tools may have nothing to say.
pub fn content(content: &Field, role: Role) -> Result<String, Failure> {
    match content.value {
        Value::Array(_) => {
            let parts = content.items()?.iter().map(|field| part(field, role)).collect::<Result<Vec<_>, _>>()?;
            Ok(parts.join("\n"))
        }
        _ if matches!(role, Role::Assistant | Role::Tool) => content.or_default(),
        _ => content.required(),
    }
}

/// A user is told that the model cannot see a picture. A tool's picture becomes a note to the model, since an agent
/// would send it again with every later turn and never recover.
pub fn part(part: &Field, role: Role) -> Result<String, Failure> {
    match part.at("type").required()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.at("text").required(),
        "refusal" => part.at("refusal").required(),
        "document" if part.at("source").kind() == "text" => part.at("source").at("data").required(),
        kind if role == Role::Tool => Ok(format!("[{kind} left out: you can read only text]")),
        kind => Err(part.invalid(format_args!("this model reads only text, and this part is of type {kind:?}"))),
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

/// The schema of any API's output format.
pub fn schema(format: &Field) -> Result<Option<Value>, Failure> {
    let schema = format.at("json_schema").at("schema").or(format.at("schema"));
    match format.kind() {
        _ if format.is_absent() => Ok(None),
        "text" => Ok(None),
        "json_object" => Ok(Some(schema.optional()?.unwrap_or_else(|| json!({"type": "object"})))),
        "json_schema" => schema.required().map(Some),
        _ => Err(format.at("type").invalid("must be text, json_object or json_schema")),
    }
}
