//! `redlite plan`.

mod choice;

use std::sync::Arc;

use anyhow::Result;
use redlite_backend::{Bytes, MemoryPlan, Plan};
use redlite_engine::{Speed, Workload};
use redlite_gguf::Gguf;
use redlite_hub::Name;
use redlite_model::Model;
use serde_json::{Value, json};

use crate::download::{self, Display};
use crate::options::{MODEL_HELP, ModelOptions, SpeculationOption};
use crate::{load, terminal};

/// Show where the memory would go and predict the speed, even before a download
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redlite plan qwen3-next --memory 4GiB --context 32768
  redlite plan owner/repo          compares its quantizations on this machine")]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// Show only the memory, and time nothing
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

impl Args {
    fn plan(&self, file: Gguf) -> Result<(Model, Plan)> {
        let model = load::completed(Model::describe(Arc::new(file))?, &self.options, self.speculation.chosen())?;
        let model = load::seeing(model, &self.options)?;
        let plan = redlite_engine::plan(&model, &self.options.resources(), 1)?;
        Ok((model, plan))
    }

    /// Times the machine for models that it may not have.
    fn forecast(&self, workloads: &[&Workload]) -> Result<Vec<Speed>> {
        let (hub, resources) = (download::hub()?, self.options.resources());
        let _shown = terminal::spinner("Timing this machine");
        Ok(redlite_engine::forecast_speeds(workloads, &resources, hub.store())?)
    }
}

pub fn run(args: Args) -> Result<()> {
    if let Name::Remote(remote) = download::interpret(&args.model)?
        && let Some(survey) = download::hub()?.survey(&remote, &Display::default())?
    {
        return choice::compare(&args, &survey);
    }
    let file = download::inspect(&args.model)?;
    let (model, plan) = terminal::quiet_unless_ok(|| args.plan(file))?;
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
    let (is_downloaded, file_bytes) = (model.file.has_weights(), model.file.parts().iter().map(|part| part.len).sum());
    if !args.json && !is_downloaded {
        terminal::print(format_args!("file    {}, not downloaded", Bytes(file_bytes)))?;
    }
    let speed = match (args.no_measure, is_downloaded) {
        (true, _) => None,
        (false, true) => Some(redlite_engine::estimate_speed(&model, &args.options.resources(), &plan)?),
        (false, false) => args.forecast(&[&Workload::new(&model, &plan)])?.pop(),
    };
    if args.json {
        terminal::print(json!({
            "backend": plan.backend,
            "device": plan.device,
            "memory": describe(plan.host),
            "vram": plan.vram.map(describe),
            "downloaded": is_downloaded,
            "file_bytes": file_bytes,
            "experts": model.routed_experts(),
            "context": capacity.context,
            "state_bytes": capacity.state_bytes,
            "kv_bytes_per_token": token_bytes,
            "prefill_tokens_per_second": speed.map(|speed| speed.prefill),
            "long_prefill_tokens_per_second": speed.and_then(|speed| speed.long_prefill),
            "decode_tokens_per_second": speed.map(|speed| speed.decode),
        }))?;
    } else if let Some(speed) = speed {
        let long = speed.long_prefill.map_or_else(String::new, |rate| format!(", or {rate:.0} for long ones"));
        terminal::print(format_args!(
            "speed   about {:.1} tokens a second for answers, and {:.0} for prompts{long}",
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
