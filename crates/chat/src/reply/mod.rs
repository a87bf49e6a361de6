//! From a model's tokens to what a reader sees: whole characters, sorted by kind, cut at a stop string.

mod calls;
mod literal;
mod parser;
mod scan;
#[cfg(test)]
mod tests;
mod typing;
mod utf8;
mod xml;

use std::sync::Arc;

use crate::conversation::Begun;
use crate::toolbox::Toolbox;
use crate::{Dialect, Event, Finish, Prompt, Request};
pub(crate) use parser::End;
use parser::{Parser, State};
use scan::Stops;
use utf8::Utf8;

pub(crate) struct Reader {
    utf8: Utf8,
    parser: Parser,
    stops: Stops,
    parallel_calls: bool,
    called: bool,
}

impl Reader {
    pub fn new(request: &Request, prompt: &Prompt, dialect: Option<Dialect>, tools: Arc<Toolbox>) -> Self {
        let state = match request.conversation().map(|conversation| conversation.split_begun_answer().1) {
            Some(Some(Begun::Reasoning(begun))) if !begun.is_empty() => State::Reasoning,
            Some(_) if prompt.in_reasoning => State::NewReasoning,
            Some(None | Some(Begun::Text { text: "", .. })) => State::Start,
            _ => State::Answer,
        };
        let parser = Parser::new(state, dialect.filter(|_| !tools.is_empty()), tools);
        let (stops, parallel_calls) = (Stops::new(&request.stop), request.parallel_calls);
        Self { utf8: Utf8::default(), parser, stops, parallel_calls, called: false }
    }

    pub fn reads_calls(&self) -> bool {
        self.parser.reads_calls()
    }

    pub fn in_reasoning(&self) -> bool {
        self.parser.in_reasoning()
    }

    /// Takes a token's bytes. Gives a reason if the answer ends here.
    pub fn push(&mut self, bytes: &[u8], out: &mut impl Extend<Event>) -> Option<Finish> {
        let mut sorted = Vec::new();
        self.parser.push(&self.utf8.push(bytes), &mut sorted);
        self.pass_on(sorted, out)
    }

    /// Gives out what was held back. Gives a reason for the end if it knows better than the engine.
    pub fn finish(&mut self, end: End, out: &mut impl Extend<Event>) -> Option<Finish> {
        let mut sorted = Vec::new();
        self.parser.finish(end, &mut sorted);
        self.pass_on(sorted, out).or_else(|| {
            out.extend(text_event(self.stops.flush()));
            (self.called && end == End::Turn).then_some(Finish::Calls)
        })
    }

    fn pass_on(&mut self, events: Vec<Event>, out: &mut impl Extend<Event>) -> Option<Finish> {
        events.into_iter().find_map(|event| match event {
            Event::Text(text) => {
                let (shown, stop) = self.stops.push(&text);
                out.extend(text_event(shown));
                stop.map(|stop| if self.called { Finish::Calls } else { Finish::Stop(stop) })
            }
            Event::Call(_) => {
                self.called = true;
                out.extend(text_event(self.stops.flush()).into_iter().chain([event]));
                (!self.parallel_calls).then_some(Finish::Calls)
            }
            _ => {
                out.extend([event]);
                None
            }
        })
    }
}

fn text_event(text: String) -> Option<Event> {
    (!text.is_empty()).then_some(Event::Text(text))
}
