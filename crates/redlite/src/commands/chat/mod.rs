//! `redlite chat`.

mod keyboard;
mod saved;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use redlite::{Conversation, Llm, Message, Request, Role, Scheduling};

use crate::options::{AnswerOptions, DEFAULT_MODEL, MODEL_HELP, ModelOptions, StateOptions};
use crate::{answer, load, terminal};
use keyboard::Keyboard;

/// Old turns are left out once an answer would have less room than this, or than a quarter of the context.
const ROOM_TO_ANSWER: usize = 2048;

const HELP: &str = "\
/retry        Answer the last message again
/reset        Start a new conversation
/save FILE    Write the conversation to a file
/load FILE    Carry on from such a file
/exit         Leave; so does Ctrl-D
Ctrl-C stops an answer. Alt-Enter starts a new line, and pasted lines stay together.";

/// Talk to a model in the terminal
#[derive(clap::Args)]
#[command(after_help = format!("In the conversation:\n{HELP}\n
Examples:
  redlite chat granite
  redlite chat --system \"Answer briefly.\" --state-dir ~/.cache/redlite-state"))]
pub struct Args {
    #[arg(help = MODEL_HELP, default_value = DEFAULT_MODEL)]
    model: String,
    /// Instructions that open each conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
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
    let model = load::model(&args.model, &args.options, args.answer.speculation.chosen())?;
    let settings =
        args.answer.apply(Request { sampling: model.recommended.into(), ..Request::new(Conversation::default()) });
    let scheduling = Scheduling { warm_when_idle: true, state_dir: args.state.state_dir(), ..Scheduling::default() };
    let llm = terminal::quiet_unless_ok(|| {
        let llm = load::llm(&model, &args.options.resources(), &scheduling)?;
        llm.chat().language().template()?;
        anyhow::Ok(llm)
    })?;
    let opening: Vec<_> = args.system.iter().map(|system| Message::new(Role::System, system)).collect();
    let keyboard = Keyboard::new(!args.no_history)?;
    let mut session =
        Session { llm, keyboard, settings, messages: opening.clone(), opening, forgotten: 0, unanswered: None };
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
    /// A request with everything but the conversation.
    settings: Request,
    /// What `/reset` goes back to.
    opening: Vec<Message>,
    messages: Vec<Message>,
    /// Messages before this one no longer fit in the context, and only the system's are shown to the model.
    forgotten: usize,
    /// The conversation with a message that was stopped before its answer began, for `/retry`.
    unanswered: Option<Vec<Message>>,
}

impl Session {
    /// False when it is time to leave.
    fn obey(&mut self, line: &str) -> Result<bool> {
        let (word, argument) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        match (word.to_ascii_lowercase().as_str(), argument.trim()) {
            ("", _) => {}
            ("/exit" | "/quit" | "/bye", "") => return Ok(false),
            ("/help" | "/?", "") => tracing::info!("{HELP}"),
            ("/reset" | "/clear", "") => {
                (self.messages, self.forgotten, self.unanswered) = (self.opening.clone(), 0, None);
                tracing::info!("this is a new conversation");
            }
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
            // A message may well start with a path or a comment.
            (word, "") if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                bail!("there is no command {word}; /help lists them")
            }
            _ => self.answer([&self.messages[..], &[Message::new(Role::User, line.trim_end())]].concat())?,
        }
        Ok(true)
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
        // With one seed throughout, /retry would say the same again.
        self.settings.sampling.seed = self.settings.sampling.seed.map(|seed| seed.wrapping_add(1));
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
        Request {
            input: Conversation::new(system.chain(&messages[first..]).cloned().collect()).into(),
            ..self.settings.clone()
        }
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

/// A file's name as people type or drag it in: perhaps in quotes, perhaps from `~`.
fn path(typed: &str) -> Result<PathBuf> {
    let name = typed.trim_matches(['"', '\'']);
    ensure!(!name.is_empty(), "give a file's name after the command");
    Ok(name.strip_prefix("~/").zip(std::env::home_dir()).map_or_else(|| name.into(), |(rest, home)| home.join(rest)))
}
