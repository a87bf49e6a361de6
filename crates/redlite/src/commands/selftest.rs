//! `redlite selftest`.

use anyhow::{Result, bail};
use redlite_verify::selftest::{self, Outcome, Status};
use serde_json::json;

use crate::options::ModelOptions;
use crate::terminal;

/// Check this binary on this machine, offline: the parser, the expert cache and every backend's kernels
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  redlite selftest\n  redlite selftest --backend cuda")]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: ModelOptions,
}

pub fn run(args: Args) -> Result<()> {
    let outcomes = selftest::run(&args.options.resources());
    let failure = outcomes.iter().find(|outcome| outcome.status == Status::Fail);
    if args.json {
        terminal::print(json!({ "pass": failure.is_none(), "checks": outcomes }))?;
    } else {
        outcomes.iter().try_for_each(|outcome| terminal::print(line(outcome)))?;
    }
    match failure {
        Some(Outcome { name, detail, .. }) => bail!("{name}: {detail}"),
        None => Ok(()),
    }
}

fn line(Outcome { name, status, detail }: &Outcome) -> String {
    let status = match status {
        Status::Pass => "pass",
        Status::Skip => "skip",
        Status::Fail => "FAIL",
    };
    format!("{status}  {name:22} {detail}")
}
