//! Sorts a model's text into reasoning, answer and tool calls as it arrives.
//!
//! The result does not depend on how the text is cut into pieces. A call is given only when it is whole, so that
//! no client runs half of one.

use std::sync::Arc;

use super::literal::Miss;
use super::{calls, scan};
use crate::markup::{Dialect, THINK, THINK_END, Tags};
use crate::toolbox::Toolbox;
use crate::{Event, ToolCall};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// Nothing but white space so far; a block of reasoning may open.
    Start,
    /// The prompt has just opened a block of reasoning.
    NewReasoning,
    Reasoning,
    /// A call has opened inside reasoning. It is a quotation if the block closes, and a call if the turn ends first.
    CallInReasoning,
    Answer,
    /// The held text starts with this opening tag.
    Call(&'static str),
    /// A closing tag may follow.
    AfterCall,
}

/// Why no more text will come.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Turn,
    Cut,
}

pub(super) struct Parser {
    state: State,
    /// Text that cannot be sorted yet.
    held: String,
    /// White space that stood before a tag, and goes back in if the tag turns out to be text.
    gap: String,
    /// White space at the start of `held` follows a tag, and is no part of the text.
    after_tag: bool,
    /// Some of the answer has been given out since its start, or since the last call.
    in_prose: bool,
    /// No closing tag has followed the last call, so the next may share its opening tag.
    unclosed: bool,
    openers: &'static [&'static str],
    tags: &'static Tags,
    tools: Arc<Toolbox>,
}

impl Parser {
    /// Without a dialect, nothing is a call.
    pub fn new(state: State, dialect: Option<Dialect>, tools: Arc<Toolbox>) -> Self {
        let openers = dialect.map_or(&[][..], Dialect::openers);
        Self {
            state,
            held: String::new(),
            gap: String::new(),
            after_tag: state == State::NewReasoning,
            in_prose: false,
            unclosed: false,
            openers,
            tags: dialect.map_or(&Tags::XML, Dialect::tags),
            tools,
        }
    }

    pub fn reads_calls(&self) -> bool {
        !self.openers.is_empty()
    }

    pub fn in_reasoning(&self) -> bool {
        matches!(self.state, State::NewReasoning | State::Reasoning | State::CallInReasoning)
    }

    pub fn push(&mut self, text: &str, events: &mut Vec<Event>) {
        self.held.push_str(text);
        // Reading a long call again for each token would take quadratic time, and only these can finish one.
        let waiting = matches!(self.state, State::Call(_) | State::CallInReasoning) && !text.contains(['>', '}', ']']);
        while !waiting && self.step(None, events) {}
    }

    pub fn finish(&mut self, end: End, events: &mut Vec<Event>) {
        while self.step(Some(end), events) {}
    }

    /// Sorts what it can in the present state. True if the state has changed.
    fn step(&mut self, end: Option<End>, events: &mut Vec<Event>) -> bool {
        if self.after_tag {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
            self.after_tag = self.held.is_empty();
        }
        let next = match self.state {
            State::Start => {
                self.optional_tag(THINK, end).map(|found| if found { State::Reasoning } else { State::Answer })
            }
            State::NewReasoning => Some(State::Reasoning),
            State::AfterCall => self.optional_tag(self.tags.call_end, end).map(|found| {
                self.unclosed = !found;
                State::Answer
            }),
            State::Answer => self.text_until(self.openers, end, Event::Text, events).map(State::Call),
            State::Reasoning => {
                let tags = [&[THINK_END], self.openers].concat();
                self.text_until(&tags, end, Event::Reasoning, events).map(|_| State::CallInReasoning)
            }
            State::CallInReasoning => self.leave_reasoning(end, events),
            State::Call(opener) => self.call(opener, end, events),
        };
        self.state = next.unwrap_or(self.state);
        next.is_some()
    }

    /// Drops `tag` if it comes next, and says whether it did. `None` until that is known.
    fn optional_tag(&mut self, tag: &str, end: Option<End>) -> Option<bool> {
        let text = self.held.trim_start();
        let cut_inside = end == Some(End::Cut) && !text.is_empty() && tag.starts_with(text);
        if let Some(rest) = text.strip_prefix(tag).or(cut_inside.then_some("")) {
            (self.held, self.after_tag) = (rest.to_owned(), true);
            return Some(true);
        }
        (end.is_some() || !tag.starts_with(text)).then_some(false)
    }

    /// Gives out the text before the first of `tags`, and leaves that tag at the start of what is held.
    fn text_until(
        &mut self,
        tags: &[&'static str],
        end: Option<End>,
        event: fn(String) -> Event,
        events: &mut Vec<Event>,
    ) -> Option<&'static str> {
        let found = scan::first(&self.held, tags);
        let tag = found.and_then(|(_, found)| tags.iter().copied().find(|&tag| tag == found));
        let settled = scan::settled(&self.held, tags);
        let cut_inside = end == Some(End::Cut) && settled < self.held.len();
        let all = tags.is_empty() || end.is_some() && found.is_none() && !cut_inside;
        let upto = found.map_or(if all { self.held.len() } else { settled }, |(start, _)| start);
        let shown = if all { upto } else { self.held[..upto].trim_end().len() };
        if shown > 0 || all && !self.gap.is_empty() {
            events.push(event(std::mem::take(&mut self.gap) + &self.held[..shown]));
            self.in_prose = self.state == State::Answer;
        }
        self.gap.push_str(&self.held[shown..upto]);
        self.held.drain(..upto);
        tag
    }

    fn leave_reasoning(&mut self, end: Option<End>, events: &mut Vec<Event>) -> Option<State> {
        let (reasoning, rest) = match self.held.split_once(THINK_END) {
            Some(parts) => parts,
            None if end? == End::Turn && self.holds_call() => ("", self.held.as_str()),
            None => (self.held.as_str(), ""),
        };
        let gap = std::mem::take(&mut self.gap);
        if !reasoning.is_empty() {
            events.push(Event::Reasoning(gap + reasoning.trim_end()));
        }
        (self.held, self.after_tag) = (rest.to_owned(), true);
        Some(State::Answer)
    }

    fn holds_call(&self) -> bool {
        let opener = self.openers.iter().find(|opener| self.held.starts_with(**opener));
        opener.is_some_and(|opener| self.read_calls(opener, Some(End::Turn)).is_ok())
    }

    /// The calls with which the held text starts, and how many bytes they take.
    ///
    /// An agent tells the model when a tool does not exist, and the model tries again. So a call of such a tool counts,
    /// but only in its full form, on lines of its own and with no text after it. Otherwise it is prose about calls.
    /// GLM breaks no line, and writes a call straight after its text.
    fn read_calls(&self, opener: &str, end: Option<End>) -> Result<(Vec<ToolCall>, usize), Miss> {
        let (ended, call_end) = (end == Some(End::Turn), self.tags.call_end);
        // A function's tag with no other before it is both the opener and the start of the body.
        let is_bare = opener == self.tags.function;
        let body = if is_bare { &self.held } else { &self.held[opener.len()..] };
        let (calls, rest) = calls::read(body, self.tags, &self.tools, ended)?;
        if calls.iter().any(|call| self.tools.parameters(&call.name).is_none()) {
            let stands_apart = self.gap.contains('\n') || self.gap == self.tags.gap;
            let is_full = if is_bare { self.unclosed && !self.in_prose } else { !self.in_prose || stands_apart };
            if !is_full {
                return Err(Miss::Never);
            }
            let after = rest.trim_start();
            let after = after.strip_prefix(call_end).unwrap_or(after).trim_start();
            if !(self.openers.iter().any(|next| after.starts_with(next)) || ended && after.is_empty()) {
                return Err(Miss::of(after, &[self.openers, &[call_end]].concat()));
            }
        }
        Ok((calls, self.held.len() - rest.len()))
    }

    fn call(&mut self, opener: &str, end: Option<End>, events: &mut Vec<Event>) -> Option<State> {
        match self.read_calls(opener, end) {
            Ok((calls, length)) => {
                events.extend(calls.into_iter().map(Event::Call));
                self.held.drain(..length);
                self.gap.clear();
                (self.after_tag, self.in_prose) = (true, false);
                Some(State::AfterCall)
            }
            Err(Miss::Unfinished) if end != Some(End::Turn) => None,
            Err(_) => {
                self.in_prose = true;
                events.push(Event::Text(std::mem::take(&mut self.gap) + opener));
                self.held.drain(..opener.len());
                Some(State::Answer)
            }
        }
    }
}
