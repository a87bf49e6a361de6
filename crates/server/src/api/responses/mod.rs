//! OpenAI Responses.

mod input;
mod store;
mod tools;

use std::sync::Arc;

use redlite_chat::{Event, Message, Outcome, Request, Role, ToolCall, new_id};
use redlite_engine::Drawn;
use serde_json::{Value, json};

use super::choices::logprobs;
use super::read;
use crate::Model;
use crate::app::{App, now};
use crate::cost;
use crate::exchange::{Api, Frames, merged};
use crate::failure::{Failure, Family};
use crate::field::Field;
pub use store::{MAX_BYTES as STORE_BYTES, Store};
use tools::Tools;

/// The two kinds of item whose text streams. Each is named for its one part.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Reasoning,
    Output,
}

impl Part {
    fn name(self) -> &'static str {
        if self == Self::Reasoning { "reasoning_text" } else { "output_text" }
    }

    fn new_item(self) -> Value {
        let item = match self {
            Self::Reasoning => json!({"type": "reasoning", "id": new_id("rs_"), "summary": []}),
            Self::Output => json!({"type": "message", "id": new_id("msg_"), "role": "assistant"}),
        };
        merged(item, json!({"status": "in_progress", "content": []}))
    }

    fn with(self, text: &str, logprobs: &[Value]) -> Value {
        let part = json!({"type": self.name(), "text": text});
        if self == Self::Output { merged(part, json!({"annotations": [], "logprobs": logprobs})) } else { part }
    }
}

/// An item that can still grow.
struct Open {
    part: Part,
    item: Value,
    text: String,
    logprobs: Vec<Value>,
}

pub struct Writer {
    app: Arc<App>,
    id: String,
    /// The fields that repeat the request.
    head: Value,
    tools: Tools,
    /// The conversation without its instructions, if it is to be stored.
    history: Option<Vec<Message>>,
    reply: Message,
    sequence: usize,
    /// The finished items.
    output: Vec<Value>,
    open: Option<Open>,
    /// Tokens whose log-probabilities go with the next text.
    tokens: Vec<Drawn>,
    outcome: Option<Outcome>,
}

impl Writer {
    fn send(&mut self, name: &str, out: &mut Frames, data: impl FnOnce(&Self) -> Value) {
        out.event(&format!("response.{name}"), || merged(json!({"sequence_number": self.sequence}), data(self)));
        self.sequence += 1;
    }

    fn send_response(&mut self, name: &str, out: &mut Frames) {
        self.send(name, out, |this| json!({"response": this.whole()}));
    }

    /// An event about the item that comes after the finished ones.
    fn send_about(&mut self, item: &Value, name: &str, data: Value, out: &mut Frames) {
        self.send(name, out, |this| merged(json!({"item_id": item["id"], "output_index": this.output.len()}), data));
    }

    fn send_item(&mut self, stage: &str, item: &Value, out: &mut Frames) {
        self.send(
            &format!("output_item.{stage}"),
            out,
            |this| json!({"output_index": this.output.len(), "item": item}),
        );
    }

    fn append(&mut self, part: Part, text: &str, out: &mut Frames) {
        let mut open = self.open.take_if(|open| open.part == part).unwrap_or_else(|| {
            self.close_item("completed", out);
            let item = part.new_item();
            self.send_item("added", &item, out);
            self.send_about(&item, "content_part.added", json!({"content_index": 0, "part": part.with("", &[])}), out);
            Open { part, item, text: String::new(), logprobs: Vec::new() }
        });
        let logprobs = logprobs(self.app.tokenizer(), &std::mem::take(&mut self.tokens));
        let delta = json!({"content_index": 0, "delta": text, "logprobs": logprobs});
        self.send_about(&open.item, &format!("{}.delta", part.name()), delta, out);
        open.text.push_str(text);
        open.logprobs.extend(logprobs);
        self.open = Some(open);
    }

    fn close_item(&mut self, status: &str, out: &mut Frames) {
        let Some(Open { part, item, text, logprobs }) = self.open.take() else { return };
        let done = json!({"content_index": 0, "text": text, "logprobs": logprobs});
        self.send_about(&item, &format!("{}.done", part.name()), done, out);
        let part = part.with(&text, &logprobs);
        self.send_about(&item, "content_part.done", json!({"content_index": 0, "part": part}), out);
        self.finish_item(merged(item, json!({"status": status, "content": [part]})), out);
    }

    fn finish_item(&mut self, item: Value, out: &mut Frames) {
        self.send_item("done", &item, out);
        self.output.push(item);
    }

    fn call(&mut self, call: &ToolCall, out: &mut Frames) {
        self.close_item("completed", out);
        let item = self.tools.item(call);
        let key = if item["type"] == "function_call" { "arguments" } else { tools::INPUT };
        let name = format!("{}_{key}", Field::root(&item).kind());
        self.send_item("added", &merged(item.clone(), json!({key: "", "status": "in_progress"})), out);
        self.send_about(&item, &format!("{name}.delta"), json!({"delta": item[key]}), out);
        self.send_about(&item, &format!("{name}.done"), json!({key: item[key], "name": item["name"]}), out);
        self.finish_item(item, out);
    }

    fn status(&self) -> &'static str {
        match &self.outcome {
            None => "in_progress",
            Some(outcome) if outcome.finish.is_cut() => "incomplete",
            Some(_) => "completed",
        }
    }
}

fn usage(Outcome { summary, reasoning_tokens, .. }: &Outcome) -> Value {
    json!({
        "input_tokens": summary.prompt_tokens,
        "input_tokens_details": {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": summary.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": summary.prompt_tokens + summary.generated_tokens,
    })
}

fn previous(id: &Field, store: &Store) -> Result<Vec<Message>, Failure> {
    let Some(wanted) = id.optional()? else { return Ok(Vec::new()) };
    store.get(wanted).ok_or_else(|| id.invalid("this response is not among those kept; send the whole conversation"))
}

impl Api for Writer {
    const FAMILY: Family = Family::OpenAi;

    fn read(body: &Field, app: &Arc<App>, model: &Model) -> Result<(Vec<Request>, Self), Failure> {
        body.at("conversation").unsupported("use previous_response_id, or send the whole conversation")?;
        body.at("background").unsupported("stream the response instead")?;
        body.at("prompt").unsupported("send instructions and input")?;
        let (mut tools, mut functions, input) = (Tools::default(), Vec::new(), body.at("input"));
        let added = input.items().unwrap_or_default().into_iter().filter(|item| item.kind() == "additional_tools");
        for list in std::iter::once(body.at("tools")).chain(added.map(|item| item.at("tools"))) {
            tools.declare(&list, None, &mut functions)?;
        }
        let tool_choice =
            read::tool_choice(&body.at("tool_choice"), &mut functions, |tool| tools.name_for_model(tool))?;
        let mut history = previous(&body.at("previous_response_id"), &app.responses)?;
        input::add(&input, &tools, &mut history)?;
        let instructions = body.at("instructions").optional::<&str>()?.map(|text| Message::new(Role::System, text));
        let messages = instructions.into_iter().chain(history.iter().cloned()).collect();
        let thinking = read::thinking(&body.at("reasoning").at("effort"))?;
        let include: Vec<&str> = body.at("include").or_default()?;
        let alternatives = body.at("top_logprobs").up_to(read::MAX_LOGPROBS)?.unwrap_or(0);
        let request = Request {
            tool_choice,
            schema: read::schema(&body.at("text").at("format"))?,
            logprobs: include.contains(&"message.output_text.logprobs").then_some(alternatives),
            ..read::request(body, model, read::conversation(body, messages, functions, thinking)?)?
        };

        let (id, stores) = (new_id("resp_"), body.at("store").optional()?.unwrap_or(true));
        let mut head = json!({
            "id": id, "object": "response", "created_at": now(), "model": model.name, "store": stores,
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": request.parallel_calls,
        });
        let repeated =
            "instructions max_output_tokens metadata previous_response_id temperature text tool_choice tools top_p";
        for key in repeated.split(' ').filter(|key| !body.value[key].is_null()) {
            head[key] = body.value[key].clone();
        }
        let (app, history, reply) = (app.clone(), stores.then_some(history), Message::new(Role::Assistant, ""));
        let (sequence, output, open, tokens, outcome) = Default::default();
        Ok((vec![request], Self { app, id, head, tools, history, reply, sequence, output, open, tokens, outcome }))
    }

    fn kept_bytes(&self) -> usize {
        // The head is also in each event about the whole response.
        2 * cost::of_json(&self.head) + self.history.as_deref().map_or(0, cost::of_messages)
    }

    fn open(&mut self, _prompt_tokens: usize, out: &mut Frames) {
        self.send_response("created", out);
        self.send_response("in_progress", out);
    }

    fn event(&mut self, _choice: usize, event: Event, out: &mut Frames) {
        self.reply.add(&event);
        match event {
            Event::Started { .. } | Event::Prefill { .. } => {}
            Event::Token(drawn) => self.tokens.push(drawn),
            Event::Reasoning(text) => self.append(Part::Reasoning, &text, out),
            Event::Text(text) => self.append(Part::Output, &text, out),
            Event::Call(call) => self.call(&call, out),
            Event::Finished(outcome) => self.outcome = Some(outcome),
        }
    }

    /// Codex times out on a stream of comments, so this is a real event.
    fn ping(&mut self, out: &mut Frames) {
        self.send_response("in_progress", out);
    }

    fn close(&mut self, out: &mut Frames) {
        self.close_item(self.status(), out);
        if let Some(mut history) = self.history.take() {
            history.push(self.reply.clone());
            self.app.responses.put(self.id.clone(), history);
        }
        self.send_response(self.status(), out);
    }

    fn fail(&mut self, failure: &Failure, out: &mut Frames) {
        let failed = json!({"status": "failed", "error": {"code": "server_error", "message": failure.message}});
        self.send("failed", out, |this| json!({"response": merged(this.whole(), failed)}));
    }

    fn whole(&self) -> Value {
        let state = json!({
            "status": self.status(),
            "error": null,
            "incomplete_details": (self.status() == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "output": self.output,
            "usage": self.outcome.as_ref().map(usage),
        });
        merged(self.head.clone(), state)
    }
}
