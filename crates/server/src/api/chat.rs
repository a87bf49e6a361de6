//! OpenAI Chat Completions.

use redlite_chat::{Event, Message, Request, Role, ToolCall};
use serde_json::{Value, json};

use super::choices::{Choice, Choices};
use super::options::{self, ReasoningFormat};
use super::read::{self, Parts};
use crate::cost;
use crate::exchange::{Api, Context};
use crate::failure::{Failure, Family};
use crate::field::Field;
use crate::output::{Frames, Output, merged};

const CHUNK: &str = "chat.completion.chunk";

pub struct Writer {
    choices: Choices,
    /// The start of the answer that the request gave, if it is to be echoed.
    echo: String,
    reasoning: ReasoningFormat,
    /// For each choice, whether its text has opened a `<think>` block and not closed it.
    in_block: Vec<bool>,
}

fn message(field: &Field, parts: Parts) -> Result<Message, Failure> {
    let role = read::role(field)?;
    let mut message = parts.content(&field.at("content"), role)?;
    message.call_id = field.at("tool_call_id").optional()?;
    if role == Role::Assistant {
        message.reasoning = field.at("reasoning_content").or(field.at("reasoning")).or_default()?;
        for call in field.at("tool_calls").items()? {
            let function = call.at("function");
            message.calls.push(read::call(&call.at("id"), function.at("name").required()?, &function.at("arguments"))?);
        }
    }
    Ok(message)
}

fn call(call: &ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": json!(call.arguments).to_string()});
    json!({"id": call.id, "type": "function", "function": function})
}

impl Writer {
    /// A choice with `content` under `key`, which is `message` or `delta`.
    fn choice(&self, index: usize, key: &str, content: Value) -> Output {
        let choice = &self.choices.list[index];
        let logprobs = match self.choices.wants_logprobs {
            true => {
                Output::from(json!({"refusal": null})).with("content", choice.logprobs.entries(&self.choices.tokenizer))
            }
            false => Value::Null.into(),
        };
        let fields = json!({"index": index, key: content, "finish_reason": choice.finish_reason()});
        Output::from(fields).with("logprobs", logprobs)
    }

    fn send(&mut self, index: usize, delta: Value, out: &mut Frames) {
        self.choices.send(CHUNK, index, self.choice(index, "delta", delta), out);
    }

    fn write(&mut self, index: usize, event: Event, out: &mut Frames) {
        if self.choices.note(index, &event, out) {
            let delta = match &event {
                Event::Reasoning(text) => json!({"reasoning_content": text}),
                Event::Text(text) => json!({"content": text}),
                Event::Call(new) => {
                    json!({"tool_calls": [merged(json!({"index": self.choices.list[index].calls - 1}), call(new))]})
                }
                _ => json!({}),
            };
            self.send(index, delta, out);
        }
    }

    /// What an event adds to the answer's text when reasoning is to be written there.
    fn inline(&mut self, index: usize, event: &Event) -> Option<String> {
        let in_block = &mut self.in_block[index];
        match event {
            _ if self.reasoning == ReasoningFormat::Apart => None,
            Event::Reasoning(text) if std::mem::replace(in_block, true) => Some(text.clone()),
            Event::Reasoning(text) => Some(format!("<think>\n{text}")),
            Event::Finished(outcome) if outcome.finish.is_cut() => None,
            Event::Text(_) | Event::Call(_) | Event::Finished(_) => {
                std::mem::take(in_block).then(|| "\n</think>\n\n".to_owned())
            }
            _ => None,
        }
    }
}

impl Api for Writer {
    const FAMILY: Family = Family::OpenAi;

    fn read(body: &Field, context: &mut Context) -> Result<(Vec<Request>, Self), Failure> {
        body.at("functions").unsupported("send them as tools")?;
        let turns = body.at("messages").some_items()?;
        let separator = context.model.chat.language().part_separator();
        let each = Parts::of_each(&turns, context.pictures);
        let messages = each.map(|(turn, parts)| message(turn, Parts { separator, ..parts }));
        let messages = messages.collect::<Result<Vec<_>, _>>()?;
        let begun = messages.last().filter(|last| last.role == Role::Assistant && last.calls.is_empty());
        let echoes = body.at("echo").or_default()?;
        let echo = begun.filter(|_| echoes).map(|begun| begun.content.clone()).unwrap_or_default();
        let functions = body.at("tools").items()?.into_iter().filter(|tool| matches!(tool.kind(), "function" | ""));
        let mut tools = functions.map(|tool| read::tool(&tool.at("function"))).collect::<Result<_, _>>()?;
        let name_of = |tool: &Field| tool.at("function").at("name").or(tool.at("name")).required();
        let tool_choice = read::tool_choice(&body.at("tool_choice"), &mut tools, name_of)?;
        // DeepSeek's and GLM's own services have this switch.
        let thinking = match body.at("thinking").kind() {
            "enabled" => Some(true),
            "disabled" => Some(false),
            _ => None,
        };
        let conversation = options::conversation(body, messages, tools, thinking)?;
        let requests = vec![options::with_tools(body, context.model, conversation, tool_choice)?];
        let choices = Choices::new(body, context.model, "chatcmpl-", &requests)?;
        Ok((
            requests,
            Self { in_block: vec![false; choices.n], choices, echo, reasoning: ReasoningFormat::read(body)? },
        ))
    }

    fn copies(&self) -> usize {
        self.choices.n
    }

    fn kept_bytes(&self) -> usize {
        self.choices.n * cost::to_send(&self.echo)
    }

    fn open(&mut self, prompt_tokens: &[usize], out: &mut Frames) {
        self.choices.open(prompt_tokens);
        let echo = std::mem::take(&mut self.echo);
        for index in 0..self.choices.n {
            match out.is_streaming() {
                true => self.send(index, json!({"role": "assistant", "content": echo}), out),
                false => self.choices.list[index].message.content = echo.clone(),
            }
        }
    }

    fn event(&mut self, index: usize, event: Event, out: &mut Frames) {
        if let Some(text) = self.inline(index, &event) {
            self.write(index, Event::Text(text), out);
        }
        if self.reasoning != ReasoningFormat::Inline || !matches!(event, Event::Reasoning(_)) {
            self.write(index, event, out);
        }
    }

    fn close(&mut self, out: &mut Frames) {
        self.choices.close(CHUNK, out);
    }

    fn whole(&self) -> Output {
        let choice = |(index, Choice { message, .. }): (usize, &Choice)| {
            let content = Some(&message.content).filter(|text| !text.is_empty() || message.calls.is_empty());
            let mut fields = json!({"role": "assistant", "content": content, "refusal": null});
            if !message.reasoning.is_empty() {
                fields["reasoning_content"] = message.reasoning.as_str().into();
            }
            if !message.calls.is_empty() {
                fields["tool_calls"] = message.calls.iter().map(call).collect();
            }
            self.choice(index, "message", fields)
        };
        let choices = self.choices.list.iter().enumerate().map(choice);
        self.choices.with_usage(self.choices.response("chat.completion", choices))
    }
}
