//! `redlite pull`.

use anyhow::{Result, bail};
use redlite_hub::Error;

use crate::download::{self, Display};
use crate::terminal;

/// Download a model, and print the path of its file
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redlite pull granite
  redlite pull qwen3-next:Q4_K_M
  redlite pull owner/repo          lists the quantizations, if there are several")]
pub struct Args {
    /// owner/repo[:QUANT] on Hugging Face, a link to it, or a short name such as qwen3-next
    model: String,
    /// Start a large download without asking
    #[arg(long, short)]
    yes: bool,
    /// Download it even if its header shows that it cannot be run
    #[arg(long)]
    force: bool,
    /// Leave out the file that it needs to see pictures
    #[arg(long)]
    no_mmproj: bool,
}

pub fn run(args: Args) -> Result<()> {
    let check = download::runs(None, !args.no_mmproj);
    let hub = if args.force { download::hub()? } else { download::hub()?.checking(check) };
    match hub.pull(&download::remote(&args.model)?, &Display::new(args.yes)) {
        Err(error @ Error::Unfit { .. }) => bail!("{error}; --force downloads it anyway"),
        path => Ok(terminal::print(path?.display())?),
    }
}
