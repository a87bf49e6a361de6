//! OpenAI Completions: raw text or ids, with no template.

use std::sync::Arc;

use redlite_chat::{Event, Input, Request};
use serde_json::{Map, Value, json};

use super::choices::{Choices, MAX_CHOICES};
use super::read;
use crate::Model;
use crate::app::App;
use crate::cost;
use crate::exchange::{Api, Frames};
use crate::failure::{Failure, Family};
use crate::field::Field;

const OBJECT: &str = "text_completion";
/// The API's own default.
const DEFAULT_MAX_TOKENS: usize = 16;

pub struct Writer {
    choices: Choices,
    /// For each choice, the characters of the tokens whose log-probabilities have been sent.
    offsets: Vec<usize>,
}

/// A string, a list of ids, or a list of either.
fn inputs(prompt: &Field) -> Result<Vec<Input>, Failure> {
    let one = |field: &Field| match field.value {
        Value::Array(_) => field.required().map(Input::Tokens),
        _ => field.required().map(Input::Text),
    };
    match prompt.value.get(0) {
        Some(Value::String(_) | Value::Array(_)) if prompt.value.get(MAX_CHOICES).is_some() => {
            Err(prompt.invalid(format_args!("give at most {MAX_CHOICES} prompts")))
        }
        Some(Value::String(_) | Value::Array(_)) => prompt.items()?.iter().map(one).collect(),
        _ => Ok(vec![one(prompt)?]),
    }
}

impl Writer {
    /// A choice, and the offset of the token that will follow it.
    fn choice(&self, index: usize, text: &str) -> (Value, usize) {
        let (choice, mut offset) = (&self.choices.list[index], self.offsets[index]);
        let spell = |token: u32| self.choices.tokenizer().decode(&[token]);
        let mut columns: [Vec<Value>; 4] = Default::default();
        for (token, logprobs) in
            choice.tokens.iter().filter_map(|drawn| Some((spell(drawn.token), drawn.logprobs.as_ref()?)))
        {
            let best: Map<_, _> =
                logprobs.best.iter().map(|&(token, logprob)| (spell(token), logprob.into())).collect();
            let row = [json!(token), json!(logprobs.drawn), best.into(), offset.into()];
            columns.iter_mut().zip(row).for_each(|(column, cell)| column.push(cell));
            offset += token.chars().count();
        }
        let [tokens, drawn, best, offsets] = columns;
        let logprobs = json!({"tokens": tokens, "token_logprobs": drawn, "top_logprobs": best, "text_offset": offsets});
        let logprobs = self.choices.wants_logprobs.then_some(logprobs);
        (json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason()}), offset)
    }

    fn send(&mut self, index: usize, text: &str, out: &mut Frames) {
        let choice;
        (choice, self.offsets[index]) = self.choice(index, text);
        out.data(|| self.choices.response(OBJECT, vec![choice]));
        self.choices.list[index].tokens.clear();
    }
}

impl Api for Writer {
    const FAMILY: Family = Family::OpenAi;

    fn read(body: &Field, app: &Arc<App>, model: &Model) -> Result<(Vec<Request>, Self), Failure> {
        body.at("suffix").unsupported("put the model's fill-in-the-middle tokens in the prompt")?;
        let logprobs = body.at("logprobs").up_to(read::MAX_LOGPROBS)?;
        if logprobs.is_some() {
            body.at("echo").unsupported("the prompt's tokens get no log-probabilities, so drop echo or logprobs")?;
        }
        let max_tokens = body.at("max_tokens").optional()?.unwrap_or(DEFAULT_MAX_TOKENS);
        let schema = read::schema(&body.at("response_format"))?;
        let blank = Request { logprobs, max_tokens, schema, ..read::request(body, model, Input::Tokens(Vec::new()))? };
        let inputs = inputs(&body.at("prompt"))?;
        let _for_copies = app.bodies.keep(inputs.len() * cost::to_keep(&blank))?;
        let requests: Vec<_> = inputs.into_iter().map(|input| Request { input, ..blank.clone() }).collect();
        let mut choices = Choices::new(body, app, "cmpl-", &requests)?;
        if body.at("echo").or_default()? {
            let mut echoed = 0;
            for (copies, request) in choices.list.chunks_mut(choices.n).zip(&requests) {
                let language = model.chat.language();
                let tokens = language.prompt(request)?.tokens;
                // A longer prompt is about to be refused.
                let text = language.tokenizer().decode(&tokens[..tokens.len().min(model.chat.engine().context())]);
                echoed += text.len() * copies.len();
                app.bodies.keep(echoed).map(drop)?;
                copies.iter_mut().for_each(|choice| choice.message.content = text.clone());
            }
        }
        Ok((requests, Self { offsets: vec![0; choices.list.len()], choices }))
    }

    fn copies(&self) -> usize {
        self.choices.n
    }

    fn kept_bytes(&self) -> usize {
        self.choices.list.iter().map(|choice| choice.message.content.len()).sum()
    }

    fn open(&mut self, _prompt_tokens: usize, out: &mut Frames) {
        for index in 0..self.offsets.len() {
            let echo = self.choices.list[index].message.content.clone();
            if !echo.is_empty() {
                self.send(index, &echo, out);
            }
        }
    }

    fn event(&mut self, index: usize, event: Event, out: &mut Frames) {
        if self.choices.note(index, &event, out) {
            self.send(index, if let Event::Text(text) = &event { text } else { "" }, out);
        }
    }

    fn close(&mut self, out: &mut Frames) {
        self.choices.close(OBJECT, out);
    }

    fn whole(&self) -> Value {
        let choices =
            self.choices.list.iter().enumerate().map(|(index, choice)| self.choice(index, &choice.message.content).0);
        self.choices.with_usage(self.choices.response(OBJECT, choices.collect()))
    }
}
