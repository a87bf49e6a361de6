//! Writes a twin of a published model, and prints the paths of its files.
//!
//! `cargo run --release --example twin -- --help`

mod options;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use options::{Options, Part, Storage};
use redlite_gguf::{BlockType, Gguf, Value};
use redlite_oracle::decode;
use redlite_synth::checkpoint::Checkpoint;
use redlite_synth::{Data, Draft, Rows, Spec, Tensor, vocabulary};

fn main() -> Result<()> {
    let options = Options::parse();
    let (spec, out) = (options.spec()?, &options.out);
    let written: io::Result<Vec<PathBuf>> = match options.part {
        Part::Checkpoint => Checkpoint::granitemoe().write(out).map(|()| vec![out.clone()]),
        Part::ControlVector => spec.control_vector().write(out),
        Part::Tower => options.tower(spec.size.hidden).plan().write(out),
        _ if options.dequantize => {
            let decoded = |kind, runs: Vec<_>| {
                (if kind == BlockType::I32 { kind } else { BlockType::F32 }, runs.into_iter().map(Decoded).collect())
            };
            write(&plan(&spec, &options)?.map(decoded), &options)
        }
        _ => write(&plan(&spec, &options)?, &options),
    };
    for path in written.with_context(|| format!("cannot write {}", out.display()))? {
        writeln!(io::stdout(), "{}", path.display())?;
    }
    Ok(())
}

fn write(plan: &Draft<impl Data>, Options { out, part, .. }: &Options) -> io::Result<Vec<PathBuf>> {
    if *part == Part::Hollow { plan.write_hollow(out).map(|()| vec![out.clone()]) } else { plan.write(out) }
}

fn plan(spec: &Spec, options: &Options) -> Result<Draft<Rows>> {
    let mut plan = if options.part == Part::Mtp { spec.mtp_plan() } else { spec.plan() };
    if options.layout.contains(&Storage::Qkv) {
        plan.fuse_attention();
    }
    for Tensor { name, kind, shape, .. } in &plan.tensors {
        ensure!(shape[0].is_multiple_of(kind.block_len()), "the rows of {name} are not whole blocks of {kind}");
    }
    // The order of `llama-quantize`, which decides how far apart an expert's matrices lie.
    let layer = |name: &str| name.split('.').nth(1).and_then(|number| number.parse::<usize>().ok());
    plan.tensors.sort_by_cached_key(|tensor| (layer(&tensor.name), tensor.name.clone()));

    if let Some(path) = &options.vocabulary {
        let keys = vocabulary::borrowed(Gguf::open(path)?.metadata(), spec.size.vocab)
            .map_err(|cause| anyhow!("cannot take a vocabulary from {}: {cause}", path.display()))?;
        keys.iter().for_each(|(key, value)| drop(plan.metadata.insert(key, value.clone())));
    }
    if let Some(path) = &options.template {
        let template = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        plan.metadata.insert("tokenizer.chat_template", template);
    }
    for (key, text) in &options.key {
        let number = text.parse().map(Value::U32).or_else(|_| text.parse().map(Value::F32));
        plan.set(key, number.or_else(|_| text.parse().map(Value::Bool)).unwrap_or_else(|_| text.as_str().into()));
    }
    Ok(plan)
}

/// Rows whose weights are written as F32.
#[derive(Clone)]
struct Decoded(Rows);

impl Data for Decoded {
    fn write(runs: &[Self], out: &mut impl Write) -> io::Result<()> {
        let floats = |weights: Vec<f64>| weights.iter().map(|&w| (w as f32).to_le_bytes()).collect::<Vec<_>>();
        runs.iter().try_for_each(|run| {
            run.0.draw(|kind, row| match kind {
                BlockType::I32 => out.write_all(row),
                _ => out.write_all(floats(decode(kind, row)).as_flattened()),
            })
        })
    }
}
