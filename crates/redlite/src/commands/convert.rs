//! `redlite convert`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use redlite_convert::Precision;

use crate::{output, terminal};

/// Convert a Granite MoE checkpoint in safetensors to a GGUF file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  redlite convert granite-3.1-1b-a400m-instruct granite.gguf --type bf16")]
pub struct Args {
    /// The folder with config.json, tokenizer.json and the weights
    dir: PathBuf,
    /// The file to write
    #[arg(value_name = "OUT.gguf")]
    out: PathBuf,
    /// The type of the matrices: q8_0, bf16 or f32
    #[arg(long = "type", value_name = "TYPE", default_value = "q8_0", value_parser = parse_precision)]
    precision: Precision,
}

fn parse_precision(name: &str) -> Result<Precision, &'static str> {
    Precision::from_name(name).ok_or("give q8_0, bf16 or f32")
}

pub fn run(args: Args) -> Result<()> {
    let out = output::target(&args.out).with_context(|| args.out.display().to_string())?;
    let bar = terminal::byte_bar("Converting");
    Ok(redlite_convert::convert(&args.dir, &out, args.precision, &|done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })?)
}
