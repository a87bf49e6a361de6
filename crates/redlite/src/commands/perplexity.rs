//! `redlite perplexity`.

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use redlite_chat::Tokenizer;
use redlite_engine::{Feed, Resources, Speculation, for_each_logits};
use redlite_verify::perplexity::{Text, Visit};
use serde_json::json;

use crate::options::{MODEL_HELP, ModelOptions};
use crate::{input, load, terminal};

/// That of `llama-perplexity`.
const DEFAULT_WINDOW: usize = 512;

/// Score a text as llama-perplexity does: the second half of each window of --context tokens (512)
#[derive(clap::Args)]
#[command(after_help = "Example:\n  redlite perplexity granite wiki.test.raw --chunks 8")]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The text
    file: PathBuf,
    /// Score only the first windows [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: ModelOptions,
}

pub fn run(args: Args) -> Result<()> {
    let in_file = || args.file.display().to_string();
    let text = input::text(File::open(&args.file).with_context(in_file)?).with_context(in_file)?.replace("\r\n", "\n");
    let model = load::model(&args.model, &args.options, Speculation::Off)?;
    let tokenizer = Tokenizer::new(model.file.metadata()).with_context(|| model.file.path().display().to_string())?;
    // As in llama.cpp, the last newline is dropped, and a special token's spelling is only text.
    let start = tokenizer.encode_document("");
    let mut tokens = [&start[..], &tokenizer.encode_plain(text.strip_suffix('\n').unwrap_or(&text))].concat();
    let window = args.options.context.map_or(DEFAULT_WINDOW, usize::from);
    tokens.truncate(args.chunks.map_or(usize::MAX, |chunks| window.saturating_mul(chunks.get())));
    let text = Text { tokens: &tokens, window, start_token: start.first().copied() };
    let windows = text.windows().with_context(in_file)?;

    let mut backend = load::backend(&model, &Resources { context: Some(window), ..args.options.resources() })?;
    let bar = terminal::token_bar("Scoring");
    bar.set_length((windows * window) as u64);
    let run = |tokens: &[u32], first_output, visit: Visit<anyhow::Error>| {
        for_each_logits(&model, backend.as_mut(), Feed { tokens, chunk: None, first_output, mtp: false }, visit)
    };
    let score = text.score(run, |score| {
        bar.set_message(format!("Perplexity {:.4}", score.perplexity()));
        bar.inc(window as u64);
    })?;
    drop(bar);
    let (perplexity, uncertainty, tokens) = (score.perplexity(), score.uncertainty(), score.tokens);
    Ok(terminal::print(match args.json {
        true => json!({"perplexity": perplexity, "uncertainty": uncertainty, "windows": windows, "tokens": tokens})
            .to_string(),
        false => format!("perplexity {perplexity:.4} ± {uncertainty:.4} over {tokens} tokens in {windows} windows"),
    })?)
}
