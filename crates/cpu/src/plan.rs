//! Divides a memory budget.
//!
//! The dense weights are fixed. The expert cache takes the rest, and gives way to conversations as they grow and to
//! the scratch of a long prompt while it lasts.

use redlite_backend::{
    Capacity, Error, LEAST_CONTEXT, MOST_STEP_TOKENS, MemoryPlan, Options, PAGE_TOKENS, Plan, Result,
};
use redlite_experts::{Layout, ReadMode};
use redlite_model::Model;

use crate::ops::pages::PageLayout;
use crate::scratch::Sizes;
use crate::simd::Isa;
use crate::weights::Resident;

const LEAST_STEP_TOKENS: usize = 64;
/// Rows of logits in a step, unless more streams are asked for.
const OUTPUT_ROWS: usize = 64;
const LEAST_OUTPUT_ROWS: usize = 8;
/// The share of a streaming cache that saved conversations may take. It costs about a tenth more misses.
const SPARE_SHARE: u64 = 6;

/// The page cache is worth using only if the budget could hold the file beside our copy of it.
pub(crate) fn read_mode(model: &Model, plan: &Plan) -> ReadMode {
    let file_bytes: u64 = model.file.shards().iter().map(|shard| shard.len).sum();
    if plan.host.dense + plan.host.experts + file_bytes <= plan.host.budget {
        ReadMode::Cached
    } else {
        ReadMode::Uncached
    }
}

/// Whether to keep dense grid matrices packed. It trades memory and its bandwidth for arithmetic, which pays only
/// where look-ups are slow, few threads share the bandwidth, and the expert cache hardly feels the loss.
pub(crate) fn worth_packing(model: &Model, options: &Options, isa: Isa) -> bool {
    const MOST_THREADS: usize = 4;
    const MOST_SHARE: u64 = 12;
    let (stored, packed) = (Resident::planned_bytes(model, false), Resident::planned_bytes(model, true));
    let affordable = |plan: Plan| (packed - stored) * MOST_SHARE <= options.memory - plan.host.dense;
    !isa.looks_up_in_registers()
        && options.threads <= MOST_THREADS
        && plan(model, options, isa, packed).is_ok_and(affordable)
}

/// Plans around `dense` bytes of resident weights.
pub(crate) fn plan(model: &Model, options: &Options, isa: Isa, dense: u64) -> Result<Plan> {
    let layout = Layout::new(model);
    if let Some(given) = options.cache.filter(|&bytes| bytes < layout.least_bytes()) {
        return Err(Error::Budget { what: "expert cache", option: "--cache-mib", given, least: layout.least_bytes() });
    }
    let least_cache = options.cache.map_or(layout.least_bytes(), |bytes| bytes.min(layout.all_bytes()));
    let state_bytes = model.recurrent_layers() * model.shape.delta_net.state_len() * size_of::<f32>();
    let page_bytes = model.attention_layers() * PageLayout(model.shape.attention).layer_bytes(isa, options.kv_type());
    let conversation = |tokens: usize| (state_bytes + tokens.div_ceil(PAGE_TOKENS) * page_bytes) as u64;
    let least_context = options.context.unwrap_or(LEAST_CONTEXT).min(model.shape.context);

    let output_rows = |tokens: usize| (tokens / 8).clamp(LEAST_OUTPUT_ROWS, OUTPUT_ROWS).max(options.streams);
    let scratch = |tokens: usize| Sizes::new(model, tokens, output_rows(tokens)).bytes();
    let fixed = options.reserved + dense + least_cache + conversation(least_context);
    let least_step = options.streams.next_power_of_two().max(LEAST_STEP_TOKENS);
    let least = fixed + scratch(least_step);
    if options.memory < least {
        return Err(Error::Budget { what: "memory", option: "--memory", given: options.memory, least });
    }
    let steps = std::iter::successors(Some(least_step), |tokens| Some(tokens * 2));
    let affordable = steps.take_while(|&n| n <= MOST_STEP_TOKENS && scratch(n) <= (options.memory - fixed) / 2);
    let step_tokens = affordable.last().unwrap_or(least_step);

    let flexible = options.memory - options.reserved - dense;
    let state_budget = flexible - scratch(step_tokens) - least_cache;
    let pages = (state_budget - state_bytes as u64).checked_div(page_bytes as u64).unwrap_or(u32::MAX.into());
    let context = options.context.unwrap_or(pages as usize * PAGE_TOKENS).min(model.shape.context);

    let resting_scratch = Sizes::new(model, 1, 1).bytes();
    let experts =
        if options.cache.is_some() { least_cache } else { layout.all_bytes().min(flexible - resting_scratch) };
    let beside_experts = flexible - resting_scratch - experts;
    let lent = if options.cache.is_some() { 0 } else { (experts / SPARE_SHARE).saturating_sub(beside_experts) };
    Ok(Plan {
        backend: "cpu",
        device: format!("{} threads, {}", options.threads, isa.name()),
        host: MemoryPlan {
            budget: options.memory,
            dense,
            scratch: resting_scratch,
            experts,
            expert_slots: layout.slots(experts).iter().sum(),
        },
        vram: None,
        capacity: Capacity {
            step_tokens,
            output_rows: output_rows(step_tokens),
            context,
            state_budget,
            spare_state_budget: (beside_experts + lent).min(state_budget),
            state_bytes,
            page_bytes,
        },
    })
}
