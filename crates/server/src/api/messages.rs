//! Anthropic Messages.

use redlite_chat::{Event, Finish, Message, Outcome, Request, Role, new_id};
use serde_json::{Value, json};

use super::options;
use super::read::{self, Parts};
use crate::exchange::{Api, Context};
use crate::failure::{Failure, Family};
use crate::field::Field;
use crate::output::{Frames, Output, merged};

/// Claude Code opens its system prompt with this line. It differs in every request, so no prefix would be reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

fn system(field: &Field, parts: Parts) -> Result<Option<Message>, Failure> {
    let texts = match field.value.as_str() {
        Some(text) if text.starts_with(BILLING_HEADER) => text.splitn(2, '\n').map(str::to_owned).collect(),
        Some(text) => vec![text.to_owned()],
        None => field.items()?.iter().map(|block| parts.text(block, Role::System)).collect::<Result<_, _>>()?,
    };
    let kept: Vec<_> = texts.into_iter().filter(|text| !text.is_empty() && !text.starts_with(BILLING_HEADER)).collect();
    Ok((!kept.is_empty()).then(|| Message::new(Role::System, kept.join("\n\n"))))
}

/// Adds one message of the API, whose tool results are each a message of ours.
fn add_turn(field: &Field, parts: Parts, messages: &mut Vec<Message>) -> Result<(), Failure> {
    let (role, content) = (read::role(field)?, field.at("content"));
    if !content.value.is_array() {
        messages.push(Message::new(role, content.required::<String>()?));
        return Ok(());
    }
    let (before, mut said, mut message) = (messages.len(), Vec::new(), Message::new(role, ""));
    for block in content.items()? {
        match block.kind() {
            "tool_result" => {
                let prefix = if block.at("is_error").or_default()? { "Error: " } else { "" };
                let mut result = parts.content(&block.at("content"), Role::Tool)?;
                result.content.insert_str(0, prefix);
                result.pictures.iter_mut().for_each(|inset| inset.at += prefix.len());
                messages.push(Message { call_id: block.at("tool_use_id").optional()?, ..result });
            }
            "tool_use" => {
                message.calls.push(read::call(&block.at("id"), block.at("name").required()?, &block.at("input"))?)
            }
            "thinking" => message.reasoning += block.at("thinking").required()?,
            // Redacted thinking and hosted tools' traces, from a conversation that another server began.
            kind if role == Role::Assistant && kind != "text" => {}
            _ => said.push(block),
        }
    }
    if !said.is_empty() || messages.len() == before {
        let Message { content, pictures, .. } = parts.joined(&said, role)?;
        messages.push(Message { content, pictures, ..message });
    }
    Ok(())
}

pub struct Writer {
    head: Value,
    prompt_tokens: usize,
    cached_tokens: usize,
    started: bool,
    /// A stream keeps none of their contents.
    blocks: Vec<Value>,
    /// The kind of the last block, while it can still grow.
    open: Option<&'static str>,
    outcome: Option<Outcome>,
}

impl Writer {
    fn usage(&self) -> Value {
        json!({
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.outcome.as_ref().map_or(0, |outcome| outcome.summary.generated_tokens),
        })
    }

    fn stop(&self) -> Value {
        let (reason, sequence) = match self.outcome.as_ref().map(|outcome| &outcome.finish) {
            None => (None, None),
            Some(Finish::Turn) => (Some("end_turn"), None),
            Some(Finish::Calls) => (Some("tool_use"), None),
            Some(Finish::Stop(sequence)) => (Some("stop_sequence"), Some(sequence)),
            Some(Finish::Length | Finish::ContextFull) => (Some("max_tokens"), None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }

    fn message(&self) -> Value {
        merged(merged(self.head.clone(), self.stop()), json!({"content": self.blocks, "usage": self.usage()}))
    }

    /// It waits for the count of cached tokens, unless the request stays in the queue for long.
    fn start(&mut self, out: &mut Frames) {
        if !std::mem::replace(&mut self.started, true) {
            out.event("message_start", || json!({"message": self.message()}));
        }
    }

    fn start_block(&mut self, kind: &'static str, fields: Value, out: &mut Frames) {
        self.stop_block(out);
        let block = merged(json!({"type": kind}), fields);
        out.event("content_block_start", || json!({"index": self.blocks.len(), "content_block": block}));
        self.blocks.push(block);
        self.open = Some(kind);
    }

    fn delta(&self, delta: Value, out: &mut Frames) {
        out.event("content_block_delta", || json!({"index": self.blocks.len() - 1, "delta": delta}));
    }

    fn stop_block(&mut self, out: &mut Frames) {
        if self.open.take().is_some() {
            out.event("content_block_stop", || json!({"index": self.blocks.len() - 1}));
        }
    }

    /// A block's text is in the field that has its kind's name.
    fn append(&mut self, kind: &'static str, text: &str, out: &mut Frames) {
        if self.open != Some(kind) {
            let fields = if kind == "thinking" { json!({kind: "", "signature": ""}) } else { json!({kind: ""}) };
            self.start_block(kind, fields, out);
        }
        if let Some(Value::String(whole)) = self.blocks.last_mut().map(|block| &mut block[kind])
            && !out.is_streaming()
        {
            whole.push_str(text);
        }
        self.delta(json!({"type": format!("{kind}_delta"), kind: text}), out);
    }
}

impl Api for Writer {
    const FAMILY: Family = Family::Anthropic;

    fn read(body: &Field, context: &mut Context) -> Result<(Vec<Request>, Self), Failure> {
        options::refuse_choices(body)?;
        body.at("n_probs").or(body.at("logprobs")).unsupported("use Chat Completions")?;
        let (model, turns) = (context.model, body.at("messages").some_items()?);
        let mut messages = Vec::from_iter(system(&body.at("system"), Parts::earlier(context.pictures))?);
        Parts::of_each(&turns, context.pictures).try_for_each(|(turn, parts)| add_turn(turn, parts, &mut messages))?;
        // Tools of any other type are hosted, or have a schema that only Anthropic's models know.
        let functions = body.at("tools").items()?.into_iter().filter(|tool| matches!(tool.kind(), "custom" | ""));
        let mut tools = functions.map(|tool| read::tool(&tool)).collect::<Result<_, _>>()?;
        let choice = body.at("tool_choice");
        let tool_choice = read::tool_choice(&choice, &mut tools, |tool| tool.at("name").required())?;
        let thinking = match body.at("thinking").kind() {
            "" if model.defaults.choose_reasoning() => None,
            kind => Some(!matches!(kind, "disabled" | "")),
        };
        let request = Request {
            parallel_calls: !choice.at("disable_parallel_tool_use").or_default::<bool>()?,
            ..options::with_tools(body, model, options::conversation(body, messages, tools, thinking)?, tool_choice)?
        };
        let head = json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model.name});
        let writer = Self {
            head,
            prompt_tokens: 0,
            cached_tokens: 0,
            started: false,
            blocks: Vec::new(),
            open: None,
            outcome: None,
        };
        Ok((vec![request], writer))
    }

    fn open(&mut self, prompt_tokens: &[usize], _out: &mut Frames) {
        self.prompt_tokens = prompt_tokens[0];
    }

    fn event(&mut self, _choice: usize, event: Event, out: &mut Frames) {
        match event {
            Event::Started { cached_tokens } => {
                self.cached_tokens = cached_tokens;
                self.start(out);
            }
            Event::Prefill { .. } | Event::Token(_) => {}
            Event::Reasoning(text) => self.append("thinking", &text, out),
            Event::Text(text) => self.append("text", &text, out),
            Event::Call(call) => {
                self.start_block("tool_use", json!({"id": call.id, "name": call.name, "input": {}}), out);
                let (input, last) = (Value::Object(call.arguments), self.blocks.len() - 1);
                self.delta(json!({"type": "input_json_delta", "partial_json": input.to_string()}), out);
                if !out.is_streaming() {
                    self.blocks[last]["input"] = input;
                }
                self.stop_block(out);
            }
            Event::Finished(outcome) => self.outcome = Some(outcome),
        }
    }

    fn ping(&mut self, out: &mut Frames) {
        self.start(out);
        out.event("ping", || json!({}));
    }

    fn close(&mut self, out: &mut Frames) {
        self.stop_block(out);
        out.event("message_delta", || json!({"delta": self.stop(), "usage": self.usage()}));
        out.event("message_stop", || json!({}));
    }

    fn fail(&mut self, failure: &Failure, out: &mut Frames) {
        out.event("error", || failure.body(Self::FAMILY));
    }

    fn whole(&self) -> Output {
        self.message().into()
    }
}
