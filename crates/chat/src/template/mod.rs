//! Turns a conversation into a prompt with the chat template of the model's file.

mod habits;
mod harmony;
mod pictures;
mod python;
mod shield;
mod tools;

use std::borrow::Cow;

use minijinja::Environment;
use minijinja::value::Serde;
use redlite_engine::{PromptPicture, Sight};
use serde_json::{Map, Value, json};

use crate::conversation::{Begun, with_results_in_order};
use crate::markup::{self, Dialect, THINK, THINK_END, TURNS};
use crate::reasoning::EFFORT;
use crate::{Conversation, Effort, Error, Message, Role, Tokenizer, Tool};
use habits::Habits;

const NAME: &str = "chat_template";

/// A conversation as tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    /// The ids.
    pub tokens: Vec<u32>,
    /// The pictures among them.
    pub pictures: Vec<PromptPicture>,
    /// Where each turn after the first starts: the places at which a later prompt is likely to differ.
    pub boundaries: Vec<usize>,
    /// The boundary after which the template will write the prompt anew once the model has answered, if it will.
    pub departure: Option<usize>,
    /// The prompt leaves the model inside a block of reasoning.
    pub in_reasoning: bool,
}

/// A compiled chat template, and what its source shows about the model.
pub struct Template {
    environment: Environment<'static>,
    dialect: Option<Dialect>,
    habits: Habits,
}

impl Template {
    /// Compiles a template's source.
    pub fn new(source: &str) -> Result<Self, Error> {
        // Jinja reads any line ending as a line feed.
        let source = &source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut environment = python::environment();
        environment
            .add_template_owned(NAME, python::without_generation_blocks(source))
            .map_err(|error| Error::Template(error.to_string()))?;
        let habits = Habits::new(source, |context| run(&environment, context).ok());
        let dialect = Dialect::of_template(source);
        let habits = if dialect == Some(Dialect::Harmony) { habits.of_harmony() } else { habits };
        Ok(Self { environment, dialect, habits })
    }

    /// Compiles a template that a user has given in place of the file's.
    pub fn given(source: &str) -> Result<Self, Error> {
        let template = Self::new(source).map_err(|error| match error {
            Error::Template(reason) => Error::GivenTemplate(reason),
            other => other,
        })?;
        // Any text compiles, such as a template of Ollama's without its tags, or a tokenizer's settings.
        let compiled = template.environment.get_template(NAME);
        if !compiled.is_ok_and(|compiled| compiled.undeclared_variables(false).contains("messages")) {
            return Err(Error::GivenTemplate("it never reads `messages`; it must be a Jinja template".into()));
        }
        Ok(template)
    }

    /// Whether reasoning can be turned on and off.
    pub fn has_reasoning_switch(&self) -> bool {
        self.habits.has_switch
    }

    /// Whether the model reasons before it answers this conversation.
    pub(crate) fn reasons(&self, conversation: &Conversation) -> bool {
        conversation.thinking.filter(|_| self.habits.has_switch).unwrap_or(self.habits.reasons)
    }

    pub(crate) fn part_separator(&self) -> &'static str {
        self.habits.part_separator
    }

    /// How the model writes tool calls, if the template offers it tools at all.
    pub fn dialect(&self) -> Option<Dialect> {
        self.dialect
    }

    /// The prompt as text.
    pub fn render(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<String, Error> {
        Ok(shield::lift(&self.render_shielded(conversation, tokenizer)?).into_owned())
    }

    /// The prompt as tokens, for a model that sees no pictures. Only the template's own text can yield special tokens.
    pub fn prompt(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Prompt, Error> {
        self.prompt_seen(conversation, tokenizer, &Err(redlite_engine::Error::NoTower))
    }

    /// The same for any model.
    pub(crate) fn prompt_seen(
        &self,
        conversation: &Conversation,
        tokenizer: &Tokenizer,
        sight: &redlite_engine::Result<Sight>,
    ) -> Result<Prompt, Error> {
        let shown = pictures::in_order(&conversation.messages)?;
        let sight = shown.first().map(|_| sight.clone()).transpose()?;
        let text = self.render_shielded(conversation, tokenizer)?;
        let tokens = tokenizer.encode_with(&text, |plain, ids| tokenizer.append_plain(&shield::lift(plain), ids));
        let mut tokens = tokenizer.begun(tokens);
        let pictures = sight.map_or(Ok(Vec::new()), |sight| pictures::spread(&mut tokens, &shown, sight, tokenizer))?;
        let boundaries = self.boundaries(&tokens, tokenizer);
        let in_reasoning = match conversation.split_begun_answer().1 {
            Some(begun) => matches!(begun, Begun::Reasoning(_)),
            None => text.trim_end().ends_with(THINK),
        };
        let departure = self.is_harmony().then(|| harmony::departure(&tokens, &boundaries, tokenizer)).flatten();
        Ok(Prompt { tokens, pictures, boundaries, departure, in_reasoning })
    }

    fn is_harmony(&self) -> bool {
        self.dialect == Some(Dialect::Harmony)
    }

    fn boundaries(&self, tokens: &[u32], tokenizer: &Tokenizer) -> Vec<usize> {
        if self.is_harmony() {
            return harmony::boundaries(tokens, tokenizer);
        }
        let openers = TURNS.map(|opener| tokenizer.special(opener));
        let opened: Vec<_> = (0..tokens.len()).filter(|&at| openers.contains(&Some(tokens[at]))).collect();
        if !opened.is_empty() {
            return opened;
        }
        let specials: Vec<_> = (0..tokens.len()).filter(|&at| tokenizer.is_special(tokens[at])).collect();
        let after_turn = specials.windows(2).filter(|pair| tokenizer.end_tokens().contains(&tokens[pair[0]]));
        after_turn.map(|pair| pair[1]).collect()
    }

    fn render_shielded(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<String, Error> {
        let (history, begun) = conversation.split_begun_answer();
        if history.is_empty() {
            return Err(Error::Request("there are no messages to answer".into()));
        }
        if self.dialect.is_none() && !conversation.tools.is_empty() {
            return Err(Error::Request("this model's chat template has no place for tools; send none".into()));
        }
        let render = |tools: &[Tool]| run(&self.environment, self.context(conversation, history, tools, tokenizer));
        // The APIs let a tool leave out fields that some templates cannot do without.
        let completed = || conversation.tools.iter().map(tools::completed).collect::<Vec<_>>();
        let text = match render(&conversation.tools) {
            Err(_) if !conversation.tools.is_empty() => render(&completed()),
            outcome => outcome,
        };
        let mut text = text.map_err(|error| {
            let reason = error.to_string();
            Error::Request(format!("the model's chat template refuses these messages: {}", shield::lift(&reason)))
        })?;
        match begun {
            Some(begun) if self.is_harmony() => text += &harmony::begun_answer(begun, tokenizer),
            Some(begun) => self.begin_answer(&mut text, begun, tokenizer),
            None => {}
        }
        Ok(text)
    }

    fn context(
        &self,
        conversation: &Conversation,
        history: &[Message],
        tools: &[Tool],
        tokenizer: &Tokenizer,
    ) -> Value {
        let [bos, eos] = tokenizer.bos_and_eos();
        let mut context = shield::json(tokenizer, &conversation.variables.clone().into());
        context["messages"] = self.messages(history, tokenizer).into();
        (context["bos_token"], context["eos_token"]) = (bos.into(), eos.into());
        context["add_generation_prompt"] = true.into();
        if !tools.is_empty() {
            let tools = tools.iter().map(|tool| json!({"type": "function", "function": tool}));
            context["tools"] = shield::json(tokenizer, &tools.collect());
        }
        if let Some(thinking) = conversation.thinking {
            context["enable_thinking"] = thinking.into();
        }
        let wanted = match context.get(EFFORT) {
            Some(level) => level.as_str().and_then(Effort::named),
            // A model that cannot do without reasoning does as little as it can.
            None => (conversation.thinking == Some(false) && !self.habits.has_switch).then_some(Effort::None),
        };
        if let Some(level) = wanted.and_then(|wanted| self.habits.nearest_effort(wanted)) {
            context[EFFORT] = level.name().into();
        }
        context
    }

    /// Adds what the caller has written of the answer. Its text stands after the block of reasoning, not in it.
    fn begin_answer(&self, prompt: &mut String, begun: Begun, tokenizer: &Tokenizer) {
        let closed = prompt.trim_end().strip_suffix(THINK_END);
        let block = closed.unwrap_or(prompt).trim_end().strip_suffix(THINK).or(closed).map(str::len);
        let (reasoning, text) = match begun {
            Begun::Reasoning(reasoning) => (reasoning, None),
            Begun::Text { reasoning, text } => (reasoning.trim(), Some(text)),
        };
        let is_ready = closed.is_some() && reasoning.is_empty() || block.is_none() && !self.habits.empty_thought;
        if text.is_none() || !is_ready {
            let [inside, after] = markup::thought_spacing(self.dialect);
            prompt.truncate(block.unwrap_or(prompt.len()));
            *prompt += &format!("{THINK}{inside}{}", shield::text(tokenizer, reasoning));
            prompt.extend(text.map(|_| format!("{inside}{THINK_END}{after}")));
        }
        *prompt += &shield::text(tokenizer, text.unwrap_or_default());
    }

    /// Templates read one opening system message, so all that open the conversation are joined. A later one
    /// stays where it is, since moving it would change the start of a prompt that has been read already.
    fn messages(&self, messages: &[Message], tokenizer: &Tokenizer) -> Vec<Value> {
        let (opening, rest) = messages.split_at(messages.iter().take_while(|m| m.role == Role::System).count());
        let system = opening.iter().map(|message| message.content.as_str()).collect::<Vec<_>>().join("\n\n");
        let system =
            (!opening.is_empty()).then(|| self.message(&Message::new(Role::System, system), "system", tokenizer));
        let role = |message: &Message| match message.role {
            Role::System if self.habits.late_system => "system",
            Role::System | Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let rest = with_results_in_order(rest);
        let rest = match self.is_harmony() {
            true => harmony::one_call_at_a_time(&rest),
            false => rest.into_iter().map(Cow::Borrowed).collect(),
        };
        system.into_iter().chain(rest.iter().map(|message| self.message(message, role(message), tokenizer))).collect()
    }

    fn message(&self, message: &Message, role: &str, tokenizer: &Tokenizer) -> Value {
        let (reasoning, content) = message.reasoning_and_content();
        let mut content = shield::text(tokenizer, content);
        let mut fields = Map::from_iter([("role".to_owned(), role.into())]);
        if !reasoning.is_empty() {
            fields.insert("reasoning_content".into(), reasoning.into());
        }
        if let Some(id) = &message.call_id {
            fields.insert("tool_call_id".into(), id.as_str().into());
        }
        if !message.calls.is_empty() {
            let functions = message.calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
            if self.dialect == Some(Dialect::List) {
                // Granite's template drops calls, so they go into the text as the model wrote them.
                content += markup::CALL_LIST;
                content += &python::dumps(&shield::json(tokenizer, &functions.collect()));
            } else {
                let wrap = |(function, call): (Value, &crate::ToolCall)| json!({"id": call.id, "type": "function", "function": function});
                fields.insert("tool_calls".into(), functions.zip(&message.calls).map(wrap).collect());
            }
        }
        let content = match message.pictures.is_empty() {
            true => content.into(),
            false => pictures::content(message, self.habits.takes_pictures, tokenizer),
        };
        let mut message = shield::json(tokenizer, &fields.into());
        message["content"] = content;
        if self.is_harmony() {
            harmony::place_reasoning(&mut message);
        }
        message
    }
}

fn run(environment: &Environment, mut context: Value) -> Result<String, minijinja::Error> {
    // `transformers` always defines these.
    for name in ["tools", "documents"] {
        context[name] = context[name].take();
    }
    // The JSON is dropped here, before rendering makes further copies of the text.
    let context = minijinja::Value::from(Serde(context));
    environment.get_template(NAME)?.render(context)
}
