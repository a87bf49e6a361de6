//! `redlite parity`.

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use redlite_backend::Split;
use redlite_engine::{Resources, Speculation};
use redlite_verify::parity::{self, Check, Difference, Limit, Report, Stage, Verdict};
use serde_json::json;

use crate::options::{MODEL_HELP, ModelOptions};
use crate::{load, terminal};

/// Compare a backend's kernels with the scalar f64 oracle, on a model's own weights
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redlite parity model.gguf --position 7 --top-k 10 --cache-mib 256
  redlite parity model.gguf --stage shared --layer 6
  redlite parity model.gguf --stage matrix --tensor blk.0.ffn_down_exps --fast")]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// What to compare [default: stack, or matrix with --tensor]
    #[arg(long, value_parser = stage_parser(), ignore_case = true)]
    stage: Option<Stage>,
    /// The one layer to check, or the last of the stack [default: all]
    #[arg(long, value_name = "N")]
    layer: Option<usize>,
    /// The tensor of the matrix stage [default: one of each role and type]
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// Start from a fixed random state of this many tokens
    #[arg(long, value_name = "N", default_value_t = Check::default().position)]
    position: usize,
    /// Tokens in the step; more than one checks the prefill kernels
    #[arg(long, value_name = "N", default_value_t = 1)]
    tokens: usize,
    /// Routed experts for each token [default: the model's]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Check the default kernels, which round activations, in place of the exact ones
    #[arg(long, conflicts_with = "exact")]
    fast: bool,
    /// Have the CPU compute half of the experts that a card lacks
    #[arg(long, requires = "cache_mib")]
    split: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: ModelOptions,
}

fn stage_parser() -> impl TypedValueParser<Value = Stage> {
    let find = |name: String| Stage::ALL.into_iter().find(|stage| stage.name().eq_ignore_ascii_case(&name));
    PossibleValuesParser::new(Stage::ALL.map(Stage::name)).try_map(move |name| find(name).ok_or("no such stage"))
}

pub fn run(args: Args) -> Result<()> {
    let Args { layer, tensor, position, tokens, .. } = args;
    // No 8-bit cache is exact.
    let fast = args.fast || args.options.resources().kv8;
    let stage = args.stage.unwrap_or(if tensor.is_some() { Stage::Matrix } else { Stage::Stack });
    if tensor.is_some() && stage != Stage::Matrix {
        bail!("--tensor belongs to --stage matrix; leave one of them out");
    }
    let check = Check { stage, layer, tensor, position, tokens, fast };
    let speculation = if stage == Stage::Mtp { Speculation::Mtp } else { Speculation::Off };
    let mut model = load::model(&args.model, &args.options, speculation)?;
    if stage == Stage::Tower {
        model = load::seeing(model, &args.options)?;
        load::check_tower(&model, &args.options)?;
    }
    if let Some(top_k) = args.top_k {
        model = parity::with_top_k(model, top_k)?;
    }
    check.validate(&model)?;
    let (report, name) = terminal::quiet_unless_ok(|| {
        let split = if args.split { Split::Even } else { Split::Never };
        let mut backend = load::backend(&model, &Resources { exact: !fast, split, ..args.options.resources() })?;
        let report = check.run(&model, backend.as_mut())?;
        let was_split = backend.expert_stats().offloaded > 0;
        ensure!(
            was_split || !args.split,
            "no layer was split: --split needs a card, a stage with experts, and a cache that lacks some"
        );
        Ok((report, backend.plan().backend))
    })?;

    if args.json {
        let Difference { max_abs, max_rel, norm_rel } = report.worst();
        terminal::print(json!({
            "pass": report.failure().is_none(), "max_abs": max_abs, "max_rel": max_rel, "norm_rel": norm_rel,
            "backend": name, "stage": stage.name(), "limit": check.limit(&model), "rows": report.rows, "shared": report.shared,
        }))?;
    } else {
        terminal::print(table(&report, check.limit(&model)).join("\n"))?;
    }
    if let Some(row) = report.failure() {
        let path = model.file.path().display();
        bail!(
            "{path}: the {name} backend differs from the oracle at {}; narrow it with --stage and --layer",
            row.title()
        );
    }
    Ok(())
}

fn table(report: &Report, limit: Limit) -> Vec<String> {
    let mut lines = Vec::new();
    for detail in &report.shared {
        let pair = |name: String, [backend, oracle]: [f64; 2]| format!("  {name:14} {backend:>14.9} {oracle:>14.9}");
        lines.push(format!("{:16} {:>14} {:>14}", format!("layer {}", detail.layer), "backend", "oracle"));
        lines.push(pair("scalar gate".into(), detail.gate));
        lines.extend(detail.samples.iter().map(|&(row, values)| pair(format!("row {row}"), values)));
        lines.push(format!("  {:14} {:>14}\n", "file reads", detail.file_reads));
    }
    let width = report.rows.iter().map(|row| row.title().len()).max().unwrap_or(0);
    let line = |title: &str, Difference { max_abs, max_rel, norm_rel }: Difference, verdict: &str| {
        format!("{title:width$}  {max_abs:8.1e}  {max_rel:8.1e}  {norm_rel:8.1e}  {verdict}")
    };
    lines.push(format!("{:width$}   max abs   max rel  norm rel  verdict", ""));
    for row in &report.rows {
        let verdict = match row.verdict {
            Verdict::Pass => "pass",
            Verdict::Tie => "tie",
            Verdict::Fail => "FAIL",
        };
        lines.push(
            line(&row.title(), row.difference, verdict) + &row.note.as_ref().map_or("".into(), |n| format!(": {n}")),
        );
    }
    let verdict = if report.failure().is_none() { "PASS" } else { "FAIL" };
    let limit = match limit {
        Limit::MaxRel(limit) => format!("max rel {limit:e}"),
        Limit::NormRel(limit) => format!("norm rel {limit}"),
    };
    lines.push(line("worst", report.worst(), &format!("{verdict} (limit: {limit})")));
    lines
}
