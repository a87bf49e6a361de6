//! Messages and tools, whichever API they came through.

use foldhash::HashMap;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::Picture;
use crate::markup::{THINK, THINK_END};

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Role {
    System,
    User,
    Assistant,
    /// The result of a call.
    Tool,
}

/// One turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its text.
    pub content: String,
    /// What a user or a tool shows among that text.
    pub pictures: Vec<Inset>,
    /// What an assistant thought first.
    pub reasoning: String,
    /// The tools that an assistant called.
    pub calls: Vec<ToolCall>,
    /// The call whose result this is.
    pub call_id: Option<String>,
}

/// A picture in a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Inset {
    /// The bytes of the message's text that come before it.
    pub at: usize,
    /// What is shown.
    pub picture: Picture,
}

/// A stretch of a message.
pub(crate) enum Piece<'m> {
    Text(&'m str),
    Picture,
}

impl Message {
    /// A message of text alone.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let (pictures, reasoning, calls) = Default::default();
        Self { role, content: content.into(), pictures, reasoning, calls, call_id: None }
    }

    /// Adds pictures before its text.
    pub fn with_pictures(mut self, pictures: impl IntoIterator<Item = Picture>) -> Self {
        self.pictures.extend(pictures.into_iter().map(|picture| Inset { at: 0, picture }));
        self
    }

    /// Adds a picture after the text that it has so far.
    pub fn push_picture(&mut self, picture: Picture) {
        self.pictures.push(Inset { at: self.content.len(), picture });
    }

    pub(crate) fn pictures_in_order(&self) -> Vec<&Inset> {
        let mut ordered: Vec<_> = self.pictures.iter().collect();
        ordered.sort_by_key(|inset| inset.at);
        ordered
    }

    /// Its text and pictures, in order.
    pub(crate) fn pieces(&self) -> Vec<Piece<'_>> {
        let (mut pieces, mut from) = (Vec::new(), 0);
        for inset in self.pictures_in_order() {
            let at = self.content.floor_char_boundary(inset.at);
            pieces.extend([Piece::Text(&self.content[from..at]), Piece::Picture]);
            from = at;
        }
        pieces.push(Piece::Text(&self.content[from..]));
        pieces.retain(|piece| !matches!(piece, Piece::Text("")));
        pieces
    }

    /// The result of a call.
    pub fn tool_result(call_id: Option<String>, content: impl Into<String>) -> Self {
        Self { call_id, ..Self::new(Role::Tool, content) }
    }

    /// Some clients replay reasoning as a block at the start of the text.
    pub(crate) fn reasoning_and_content(&self) -> (&str, &str) {
        let inline = self.content.trim_start().strip_prefix(THINK).and_then(|rest| rest.split_once(THINK_END));
        match inline.filter(|_| self.role == Role::Assistant && self.reasoning.is_empty()) {
            Some((reasoning, content)) => (reasoning.trim(), content.trim_start()),
            None => (&self.reasoning, &self.content),
        }
    }
}

/// A function that the model may call. Templates show it to the model in this form.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Tool {
    /// What the model calls it.
    pub name: String,
    /// What it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// A JSON schema of its arguments.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub parameters: Value,
    /// Its arguments must fit the schema even when the call is not forced.
    #[serde(skip)]
    pub strict: bool,
}

/// One call of a tool.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// Ties the result to the call.
    pub id: String,
    /// The tool.
    pub name: String,
    /// Values by parameter.
    pub arguments: Map<String, Value>,
}

/// What a template turns into a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// The turns so far. If the last is an assistant's and calls nothing, the model carries on from its text.
    pub messages: Vec<Message>,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Turns reasoning on or off where the template has that switch.
    pub thinking: Option<bool>,
    /// Further variables for the template. `reasoning_effort` becomes the nearest level that it takes.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Messages, and no tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// The finished turns, and an answer that the caller has begun.
    pub(crate) fn split_begun_answer(&self) -> (&[Message], Option<Begun<'_>>) {
        let is_begun = |(last, _): &(&Message, _)| last.role == Role::Assistant && last.calls.is_empty();
        let Some((last, earlier)) = self.messages.split_last().filter(is_begun) else { return (&self.messages, None) };
        let (reasoning, text) = last.reasoning_and_content();
        let begun = match text.trim_start().strip_prefix(THINK) {
            Some(unclosed) if reasoning.is_empty() => Begun::Reasoning(unclosed.trim_start()),
            _ if last.content.is_empty() && !reasoning.is_empty() => Begun::Reasoning(reasoning),
            _ => Begun::Text { reasoning, text },
        };
        (earlier, Some(begun))
    }
}

/// How far the caller has written the model's answer.
#[derive(Clone, Copy)]
pub(crate) enum Begun<'c> {
    Reasoning(&'c str),
    Text { reasoning: &'c str, text: &'c str },
}

/// Messages with the results of each turn's calls in the order of those calls, since templates print no ids.
pub(crate) fn with_results_in_order(messages: &[Message]) -> Vec<&Message> {
    let mut ordered: Vec<_> = messages.iter().collect();
    for turn in ordered.chunk_by_mut(|_, next| next.role != Role::Assistant) {
        let calls = turn[0].calls.iter().enumerate().rev();
        let places: HashMap<_, _> = calls.map(|(place, call)| (call.id.as_str(), place)).collect();
        let place = |message: &Message| places.get(message.call_id.as_deref()?).copied();
        let mut results: Vec<_> = turn.iter().copied().filter(|message| place(message).is_some()).collect();
        // Where ids repeat, they tell nothing.
        if places.len() == turn[0].calls.len() {
            results.sort_by_key(|message| place(message));
        }
        turn.iter_mut().filter(|message| place(message).is_some()).zip(results).for_each(|(slot, next)| *slot = next);
    }
    ordered
}
