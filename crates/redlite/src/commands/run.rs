//! `redlite run`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use redlite::{Conversation, Input, Message, Picture, Request, Role, Scheduling};
use redlite_engine::Finish;
use serde_json::{Value, json};

use crate::answer::{self, Shown};
use crate::options::{AnswerOptions, MODEL_HELP, ModelOptions, StateOptions};
use crate::{input, load, terminal};

/// After this long, say what is being waited for: a script may have left standard input open by accident.
const SILENT_WAIT: Duration = Duration::from_secs(2);

/// Answer one prompt
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redlite run granite \"Why is the sky blue?\"
  git diff | redlite run qwen3-next \"Write a commit message for this change.\"
  redlite run qwen3.8-flash-next --image screenshot.png \"What went wrong here?\"
  redlite run model.gguf \"Once upon a time\" --raw --max-tokens 100 --memory 3GiB")]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// What to answer. Text that is piped in is added after it
    prompt: Option<String>,
    /// Show a PNG, JPEG, WebP or GIF file before the prompt; repeat it for more
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// Continue the text as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "reasoning", "chat_template_file", "chat_template_kwargs"])]
    raw: bool,
    /// Make the answer JSON that fits the schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Print one JSON object at the end, in place of the text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: StateOptions,
    #[command(flatten)]
    answer: AnswerOptions,
    #[command(flatten)]
    options: ModelOptions,
}

pub fn run(args: Args) -> Result<()> {
    let (template, schema) = (args.answer.template()?, args.json_schema.as_deref().map(read_schema).transpose()?);
    let pictures = args.image.iter().map(|path| input::picture(path)).collect::<Result<Vec<_>>>()?;
    let input = read_prompt(&args, &pictures)?;
    let mut model = load::model(&args.model, &args.options, args.answer.speculation.chosen())?;
    if !pictures.is_empty() || args.options.mmproj.is_some() {
        model = load::seeing(model, &args.options)?;
        load::check_tower(&model, &args.options)?;
    }
    let scheduling = Scheduling { state_dir: args.state.state_dir(), ..Scheduling::default() };
    // With nowhere to keep them, snapshots would only take time and room from the experts.
    let (cache, defaults) = (scheduling.state_dir.is_some(), args.answer.defaults(&model));
    let mut request = Request { cache, schema, ..defaults.request(input) };
    let (llm, answer) = terminal::quiet_unless_ok(|| {
        let llm = load::llm(&model, template.as_deref(), &args.options.resources(), &scheduling)?;
        for (picture, path) in pictures.iter().zip(&args.image) {
            llm.chat().check_picture(picture).with_context(|| path.display().to_string())?;
        }
        request.sampling = defaults.sampling_for(&request, llm.chat().language());
        anyhow::Ok(llm.submit(&request).map(|answer| (llm, answer))?)
    })?;
    let Shown { message, mut tokens, outcome } = answer::follow(answer, !args.json, &AtomicBool::new(false))?;
    let outcome = outcome.context("the answer was interrupted")?;
    answer::report(&outcome, llm.chat().engine().context());
    if request.schema.is_some() && outcome.finish == redlite::Finish::Length {
        tracing::warn!("the answer was cut short by --max-tokens, so its JSON is not whole");
    }
    if args.json {
        let summary = outcome.summary;
        if let Finish::Stop(token) = summary.finish {
            tokens.push(token);
        }
        terminal::print(json!({
            "text": message.content,
            "reasoning": message.reasoning,
            "tokens": tokens,
            "finish_reason": outcome.finish.name(),
            "prompt_tokens": summary.prompt_tokens,
            "cached_tokens": summary.cached_tokens,
            "drafted": summary.drafted,
            "accepted": summary.accepted,
            "prefill_seconds": summary.prefill_time.as_secs_f64(),
            "decode_seconds": summary.decode_time.as_secs_f64(),
        }))?;
    }
    Ok(())
}

fn read_prompt(args: &Args, pictures: &[Picture]) -> Result<Input> {
    let mut piped = read_piped().context("standard input")?;
    if !args.raw {
        piped = piped.replace("\r\n", "\n").trim_end().to_owned();
    }
    let parts = [args.prompt.as_deref().unwrap_or_default(), &piped];
    let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n");
    let empty = if args.raw { text.is_empty() } else { text.trim().is_empty() && pictures.is_empty() };
    ensure!(!empty, "the prompt is empty; give it after MODEL or on standard input, or use `redlite chat`");
    if args.raw {
        return Ok(Input::Text(text));
    }
    Ok(Conversation::new(vec![Message::new(Role::User, text).with_pictures(pictures.to_vec())]).into())
}

/// llama.cpp's option of that name takes the schema itself, so this one does too.
fn read_schema(path: &Path) -> Result<Value> {
    let read = || {
        let inline = path.to_str().filter(|text| text.trim_start().starts_with('{') && !path.exists());
        let text = inline.map_or_else(|| input::text(File::open(path)?), |text| Ok(text.to_owned()))?;
        let schema: Value = serde_json::from_str(&text).context("is not valid JSON")?;
        ensure!(schema.is_object(), "is not a JSON schema, which is an object");
        Ok(schema)
    };
    read().with_context(|| path.display().to_string())
}

fn read_piped() -> Result<String> {
    if io::stdin().is_terminal() {
        return Ok(String::new());
    }
    let (_done, waiting) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if waiting.recv_timeout(SILENT_WAIT) == Err(RecvTimeoutError::Timeout) {
            tracing::info!("waiting for the end of standard input; to give none, add </dev/null");
        }
    });
    input::text(io::stdin())
}
