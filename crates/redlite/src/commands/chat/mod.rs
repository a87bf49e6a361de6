//! `redlite chat`.

mod keyboard;
mod saved;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use redlite::{Conversation, Llm, Message, Picture, Reasoning, Request, Role, Scheduling};

use crate::options::{AnswerOptions, DEFAULT_MODEL, MODEL_HELP, ModelOptions, StateOptions};
use crate::{answer, input, load, terminal};
use keyboard::Keyboard;
use settings::Settings;

/// Old turns are left out once an answer would have less room than this, or than a quarter of the context.
const ROOM_TO_ANSWER: usize = 2048;

const HELP: &str = "\
/image FILE       Show a picture with the next message
/retry            Answer the last message again
/reset            Start a new conversation
/system [TEXT]    Show or replace the instructions; /system \"\" removes them
/reasoning HOW    Think first or not: on, off, low, medium or high
/set [NAME X]     Show the settings, or change one: /set temperature 0.3, /set seed default
/save FILE        Write the conversation to a file
/load FILE        Carry on from such a file
/exit             Leave; so does Ctrl-D
Ctrl-C stops an answer. Alt-Enter starts a new line, and pasted lines stay together.
To send a message that looks like a command, put a backslash before it.";

/// Talk to a model in the terminal
#[derive(clap::Args)]
#[command(after_help = format!("In the conversation:\n{HELP}\n
Examples:
  redlite chat granite
  redlite chat --system \"Answer briefly.\" --state-dir ~/.cache/redlite-state"))]
pub struct Args {
    #[arg(help = MODEL_HELP, default_value = DEFAULT_MODEL)]
    model: String,
    /// Show a picture with the first message; repeat it for more
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Keep no record of typed lines for later sessions
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    state: StateOptions,
    #[command(flatten)]
    answer: AnswerOptions,
    #[command(flatten)]
    options: ModelOptions,
}

pub fn run(args: Args) -> Result<()> {
    let template = args.answer.template()?;
    let model = load::model(&args.model, &args.options, args.answer.speculation.chosen())?;
    let model = load::seeing(model, &args.options)?;
    let blindness = load::check_tower(&model, &args.options).err().map(|error| error.to_string());
    let mut defaults = args.answer.defaults(&model);
    let scheduling = Scheduling { warm_when_idle: true, state_dir: args.state.state_dir(), ..Scheduling::default() };
    let llm = terminal::quiet_unless_ok(|| {
        let llm = load::llm(&model, template.as_deref(), &args.options.resources(), &scheduling)?;
        llm.chat().language().template()?;
        anyhow::Ok(llm)
    })?;
    let opening: Vec<_> = defaults.system.take().into_iter().map(|system| Message::new(Role::System, system)).collect();
    let (keyboard, settings) = (Keyboard::new(!args.no_history)?, Settings::new(defaults));
    let mut session = Session {
        llm,
        keyboard,
        settings,
        messages: opening.clone(),
        opening,
        answers: 0,
        forgotten: 0,
        unanswered: None,
        attached: Vec::new(),
        blindness,
    };
    args.image.iter().try_for_each(|path| session.attach(path))?;
    while let Some(line) = session.keyboard.read()? {
        match session.obey(&line) {
            Ok(true) => {}
            Ok(false) => break,
            // Someone at a keyboard can carry on. A script's next line would build on what has failed.
            Err(error) if session.keyboard.is_terminal() && !crate::is_closed_pipe(&error) => {
                tracing::error!("{}", crate::one_line(&error));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

struct Session {
    llm: Llm,
    keyboard: Keyboard,
    /// The instructions are not here but among the messages, with which they are saved.
    settings: Settings,
    /// It is added to a seed. With one throughout, `/retry` would say the same again.
    answers: u64,
    /// What `/reset` goes back to.
    opening: Vec<Message>,
    messages: Vec<Message>,
    /// Messages before this one no longer fit in the context, and only the system's are shown to the model.
    forgotten: usize,
    /// The conversation with a message that was stopped before its answer began, for `/retry`.
    unanswered: Option<Vec<Message>>,
    /// What goes with the next message.
    attached: Vec<Picture>,
    /// Why the model sees no pictures, if it does not.
    blindness: Option<String>,
}

impl Session {
    /// False when it is time to leave.
    fn obey(&mut self, line: &str) -> Result<bool> {
        let (word, argument) = first_word(line);
        match (word.as_str(), argument) {
            ("", _) => {}
            ("/exit" | "/quit" | "/bye", "") => return Ok(false),
            ("/help" | "/?", "") => tracing::info!("{HELP}"),
            ("/reset" | "/clear", "") => {
                (self.messages, self.forgotten, self.unanswered) = (self.opening.clone(), 0, None);
                self.attached.clear();
                tracing::info!("this is a new conversation");
            }
            ("/image", file) => self.attach(&path(file)?)?,
            ("/retry", "") => {
                let messages = self.unanswered.as_ref().unwrap_or(&self.messages);
                let Some(last) = messages.iter().rposition(|message| message.role == Role::User) else {
                    bail!("there is no message to answer again")
                };
                self.answer(messages[..=last].to_vec())?;
            }
            ("/save", file) => {
                saved::write(&path(file)?, &self.messages)?;
                tracing::info!("saved {} messages", self.messages.len());
            }
            ("/load", file) => {
                (self.messages, self.forgotten, self.unanswered) = (saved::read(&path(file)?)?, 0, None);
                tracing::info!("loaded {} messages", self.messages.len());
            }
            ("/set" | "/show", "") => self.show_settings(),
            ("/set", rest) => {
                // Ollama's users write `/set parameter temperature 0`.
                let (name, value) = first_word(rest.strip_prefix("parameter ").unwrap_or(rest));
                self.set(&name, value)?;
            }
            (word, value) if word == "/system" || word.strip_prefix('/').and_then(settings::option).is_some() => {
                self.set(&word[1..], value)?
            }
            (word @ ("/exit" | "/quit" | "/bye" | "/help" | "/?" | "/reset" | "/clear" | "/retry" | "/show"), _) => {
                bail!("{word} takes nothing after it")
            }
            (word, _) if is_command(word) => {
                bail!("there is no command {word}; /help lists them, and \\{word} sends it as a message")
            }
            (word, _) => {
                let is_escaped = word.strip_prefix('\\').is_some_and(is_command);
                let text = if is_escaped { &line.trim()[1..] } else { line.trim_end() };
                let message = Message::new(Role::User, text).with_pictures(std::mem::take(&mut self.attached));
                self.answer([&self.messages[..], &[message]].concat())?;
            }
        }
        Ok(true)
    }

    fn attach(&mut self, path: &Path) -> Result<()> {
        if let Some(reason) = &self.blindness {
            bail!("{reason}");
        }
        let picture = input::picture(path)?;
        self.llm.chat().check_picture(&picture).with_context(|| path.display().to_string())?;
        let [width, height] = picture.size();
        tracing::info!("this picture of {width}×{height} pixels goes with your next message");
        self.attached.push(picture);
        Ok(())
    }

    fn show_settings(&self) {
        let (now, language) = (self.settings.now(), self.llm.chat().language());
        tracing::info!("{}", settings::show(&now, &now.sampling_for(&self.request(&[], 0), language)));
    }

    /// Changes a setting, or with no value shows it.
    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match (name, value) {
            ("system", "") => match self.messages.first().filter(|first| first.role == Role::System) {
                Some(system) => tracing::info!("{}", answer::printable(&system.content)),
                None => tracing::info!("there are no instructions but the template's"),
            },
            ("system", text) => self.instruct(unquoted(text)),
            (_, "") if settings::option(name).is_some() => self.show_settings(),
            _ => {
                self.settings.change(name, value)?;
                let reasons = self.llm.chat().language().reasons(&self.request(&[], 0));
                let wanted = self.settings.now().reasoning.filter(|_| name == "reasoning").map(|wanted| match wanted {
                    Reasoning::Level(level) => level.reasons(),
                    switch => switch == Reasoning::On,
                });
                match wanted {
                    Some(false) if reasons => tracing::warn!("this model's reasoning cannot be turned off"),
                    Some(true) if !reasons => tracing::warn!("this model's template has no reasoning to turn on"),
                    _ => tracing::info!("{name} is now {value}"),
                }
            }
        }
        Ok(())
    }

    /// Replaces the instructions of this conversation and of later ones.
    fn instruct(&mut self, text: &str) {
        self.opening = Vec::from_iter((!text.is_empty()).then(|| Message::new(Role::System, text)));
        let before = self.messages.len();
        for messages in self.unanswered.iter_mut().chain([&mut self.messages]) {
            let old = messages.iter().take_while(|message| message.role == Role::System).count();
            messages.splice(..old, self.opening.clone());
        }
        if self.forgotten > 0 {
            self.forgotten = (self.forgotten + self.messages.len()).saturating_sub(before);
        }
        tracing::info!("the instructions are {}", if text.is_empty() { "removed" } else { "replaced" });
    }

    /// Answers the last of these messages. They become the conversation once the answer has begun: a long message
    /// that was stopped while it was being read would otherwise hold up the next one too.
    fn answer(&mut self, mut messages: Vec<Message>) -> Result<()> {
        let (context, interrupt) = (self.llm.chat().engine().context(), self.keyboard.interrupt());
        let first = self.first_that_fits(&messages, context)?;
        let answer = self.llm.submit(&self.request(&messages, first))?;
        if first > self.forgotten {
            let count = messages[..first].iter().filter(|message| message.role != Role::System).count();
            tracing::warn!(
                "the context of {context} tokens is nearly full, so the model no longer sees the first {count} messages; /save still writes them"
            );
        }
        self.answers += 1;
        let shown = answer::follow(answer, true, interrupt);
        let shown = match shown {
            Ok(shown) if !shown.tokens.is_empty() || shown.outcome.is_some() => shown,
            stopped => {
                self.unanswered = Some(messages);
                stopped?;
                tracing::info!("stopped before the answer began, so the conversation is as it was; /retry asks again");
                return Ok(());
            }
        };
        match &shown.outcome {
            Some(outcome) => answer::report(outcome, context),
            None => tracing::info!("stopped"),
        }
        messages.push(shown.message);
        (self.messages, self.forgotten, self.unanswered) = (messages, first, None);
        Ok(())
    }

    fn request(&self, messages: &[Message], first: usize) -> Request {
        let system = messages[..first].iter().filter(|message| message.role == Role::System);
        let settings = self.settings.now();
        let mut request = settings.request(Conversation::new(system.chain(&messages[first..]).cloned().collect()));
        request.sampling = settings.sampling_for(&request, self.llm.chat().language());
        request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(self.answers));
        request
    }

    /// Leaving a turn out means reading the rest again, so half the context is cleared at a time.
    fn first_that_fits(&self, messages: &[Message], context: usize) -> Result<usize> {
        let tokens =
            |first| self.llm.chat().language().prompt(&self.request(messages, first)).map(|prompt| prompt.tokens.len());
        let turns: Vec<_> = (self.forgotten..messages.len()).filter(|&at| messages[at].role == Role::User).collect();
        if turns.len() < 2 || tokens(self.forgotten)? + ROOM_TO_ANSWER.min(context / 4) <= context {
            return Ok(self.forgotten);
        }
        let too_long = turns.partition_point(|&first| tokens(first).is_ok_and(|count| count > context / 2));
        Ok(turns[too_long.clamp(1, turns.len() - 1)])
    }
}

/// The first word in small letters, and the rest.
fn first_word(line: &str) -> (String, &str) {
    let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
    (word.to_ascii_lowercase(), rest.trim())
}

/// Text without the quotes that enclose all of it.
fn unquoted(text: &str) -> &str {
    let inner = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    inner.filter(|inner| !inner.contains('"')).unwrap_or(text)
}

/// A message may well start with a path or a comment, which are not commands.
fn is_command(word: &str) -> bool {
    let is_path = |name: &str| name.contains('/') || name.trim_end_matches('.').contains('.');
    word.strip_prefix('/').is_some_and(|name| !is_path(name) && !name.starts_with('*'))
}

/// A file's name as people type or drag it in: perhaps in quotes, from `~`, or with escaped spaces.
fn path(typed: &str) -> Result<PathBuf> {
    let name = typed.trim_matches(['"', '\'']);
    ensure!(!name.is_empty(), "give a file's name after the command");
    let [literal, unescaped] = [name, &unescaped(name)].map(redlite_os::folder::expand_home);
    Ok(if !literal.exists() && unescaped.exists() { unescaped } else { literal })
}

fn unescaped(name: &str) -> String {
    let mut letters = name.chars();
    std::iter::from_fn(|| letters.next().and_then(|letter| if letter == '\\' { letters.next() } else { Some(letter) }))
        .collect()
}
