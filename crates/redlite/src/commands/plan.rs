//! `redlite plan`.

use anyhow::Result;
use redlite_backend::{Bytes, MemoryPlan};
use serde_json::{Value, json};

use crate::options::{MODEL_HELP, ModelOptions, SpeculationOption};
use crate::{load, terminal};

/// Show where the memory would go, and predict the speed from a few seconds' run of four layers
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  redlite plan qwen3-next\n  redlite plan qwen3-next --memory 4GiB --context 32768")]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Show only the memory, and read no weights at all
    #[arg(long)]
    no_measure: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    speculation: SpeculationOption,
    #[command(flatten)]
    options: ModelOptions,
}

pub fn run(args: Args) -> Result<()> {
    let (model, resources) =
        (load::model(&args.model, &args.options, args.speculation.chosen())?, args.options.resources());
    let plan = terminal::quiet_unless_ok(|| redlite_engine::plan(&model, &resources, 1))?;
    let capacity = plan.capacity;
    let token_bytes = capacity.page_bytes / redlite_backend::PAGE_TOKENS;
    if !args.json {
        load::describe_plan(&model, &plan).iter().try_for_each(terminal::print)?;
        let [state, token, spare] =
            [capacity.state_bytes as u64, token_bytes as u64, capacity.spare_state_budget].map(Bytes);
        terminal::print(format_args!(
            "state   {state} a conversation and {token} a token; {spare} for idle conversations"
        ))?;
    }
    let speed = (!args.no_measure).then(|| redlite_engine::estimate_speed(&model, &resources, &plan)).transpose()?;
    if args.json {
        terminal::print(json!({
            "backend": plan.backend,
            "device": plan.device,
            "memory": describe(plan.host),
            "vram": plan.vram.map(describe),
            "experts": model.routed_experts(),
            "context": capacity.context,
            "state_bytes": capacity.state_bytes,
            "kv_bytes_per_token": token_bytes,
            "prefill_tokens_per_second": speed.map(|speed| speed.prefill),
            "decode_tokens_per_second": speed.map(|speed| speed.decode),
        }))?;
    } else if let Some(speed) = speed {
        terminal::print(format_args!(
            "speed   about {:.1} tokens a second for answers, and {:.0} for prompts",
            speed.decode, speed.prefill
        ))?;
    }
    Ok(())
}

fn describe(MemoryPlan { budget, dense, scratch, experts, expert_slots }: MemoryPlan) -> Value {
    json!({
        "budget_bytes": budget,
        "dense_bytes": dense,
        "scratch_bytes": scratch,
        "expert_cache_bytes": experts,
        "expert_slots": expert_slots,
    })
}
