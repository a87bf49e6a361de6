//! From a MODEL argument to something that runs, with progress and the plan on standard error.

use std::path::Path;

use anyhow::{Result, ensure};
use redlite::Llm;
use redlite_backend::{Bytes, Inspect, MemoryPlan, Plan, Progress};
use redlite_engine::{Engine, Resources, Scheduling, Speculation};
use redlite_model::Model;

use crate::options::ModelOptions;
use crate::{download, terminal};

/// Finds or downloads a MODEL argument's file, and reads its header. It gets the options' control vectors, and its MTP
/// head if that is named or `speculation` would use it.
pub fn model(name: &str, options: &ModelOptions, speculation: Speculation) -> Result<Model> {
    file(&download::resolve(name, &options.resources(), options.finds_tower())?, options, speculation)
}

/// The same for a file that is there.
pub fn file(path: &Path, options: &ModelOptions, speculation: Speculation) -> Result<Model> {
    completed(Model::open(path)?, options, speculation)
}

/// The same for a model that is already described.
pub fn completed(model: Model, options: &ModelOptions, speculation: Speculation) -> Result<Model> {
    let model = options.control_vectors().try_fold(model, |model, vector| model.steered(&vector))?;
    Ok(match (speculation, options.mtp.as_deref()) {
        (Speculation::Mtp, file) | (_, file @ Some(_)) => model.with_mtp(file)?,
        (Speculation::Auto, None) => redlite::with_stored_mtp(model),
        (Speculation::Off | Speculation::Lookup, None) => model,
    })
}

/// The model with the vision tower that the options name, or else with one that is found.
pub fn seeing(model: Model, options: &ModelOptions) -> Result<Model> {
    let mut model = match &options.mmproj {
        Some(file) => model.with_tower(file)?,
        None if options.no_mmproj => model,
        None => redlite::with_found_tower(model),
    };
    if let Some(tower) = &mut model.tower {
        let [least, most] = [options.image_min_tokens, options.image_max_tokens].map(|tokens| tokens.map(usize::from));
        tower.most_tokens = most.unwrap_or(tower.most_tokens.max(least.unwrap_or(0)));
        tower.least_tokens = least.unwrap_or(tower.least_tokens.min(tower.most_tokens));
        ensure!(tower.least_tokens <= tower.most_tokens, "--image-min-tokens is above --image-max-tokens");
    }
    Ok(model)
}

/// Refuses a model that has no vision tower, and says what would give it one.
pub fn check_tower(model: &Model, options: &ModelOptions) -> Result<()> {
    let path = model.file.path().display();
    ensure!(model.can_see(), "{path}: a {} model reads only text", model.architecture);
    ensure!(!options.no_mmproj, "pictures cannot be read with --no-mmproj");
    let advice = "name it with --mmproj, or have `redlite pull` fetch it";
    ensure!(model.tower.is_some(), "{path}: pictures need its mmproj file, and none lies beside it; {advice}");
    Ok(())
}

/// Loads a bare backend for one conversation.
pub fn backend(model: &Model, resources: &Resources) -> Result<Box<dyn Inspect>> {
    let backend = with_bar(|progress| redlite_engine::load_backend(model, resources, 1, progress))?;
    show_plan(model, backend.plan());
    Ok(backend)
}

/// Loads an engine.
pub fn engine(model: &Model, resources: &Resources, scheduling: &Scheduling) -> Result<Engine> {
    let engine = with_bar(|progress| Engine::load(model, resources, scheduling, progress))?;
    show_plan(model, engine.plan());
    Ok(engine)
}

/// Loads an engine, and meanwhile the tokenizer and the template.
pub fn llm(model: &Model, template: Option<&str>, resources: &Resources, scheduling: &Scheduling) -> Result<Llm> {
    let llm = with_bar(|progress| Llm::load_with_template(model, template, resources, scheduling, progress))?;
    let mut plan = llm.chat().engine().plan().clone();
    plan.capacity.picture_tokens = llm.chat().engine().sight().map_or(0, |sight| sight.most_tokens);
    show_plan(model, &plan);
    Ok(llm)
}

fn with_bar<T>(load: impl FnOnce(Progress) -> T) -> T {
    let bar = terminal::byte_bar("Loading");
    load(&|done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })
}

fn show_plan(model: &Model, plan: &Plan) {
    describe_plan(model, plan).iter().for_each(|line| tracing::info!("{line}"));
}

/// The plan in a few lines.
pub fn describe_plan(model: &Model, plan: &Plan) -> Vec<String> {
    let all_experts = model.routed_experts();
    let memory = |name: &str, &MemoryPlan { budget, dense, scratch, experts, expert_slots }: &MemoryPlan| {
        let held = if expert_slots >= all_experts { "all".to_owned() } else { format!("{expert_slots} of") };
        let [budget, dense, scratch, experts] = [budget, dense, scratch, experts].map(Bytes);
        format!(
            "{name:8}{budget} at most: dense weights {dense}, scratch {scratch}, {experts} for {held} {all_experts} experts"
        )
    };
    let head = if model.mtp.is_some() { ", with the MTP head" } else { "" };
    let mut lines = vec![format!("backend {}: {}{head}", plan.backend, plan.device), memory("memory", &plan.host)];
    lines.extend(plan.vram.iter().map(|vram| memory("vram", vram)));
    let capacity = plan.capacity;
    lines.push(format!(
        "context {} tokens; conversations grow to {} at most",
        capacity.context,
        Bytes(capacity.state_budget)
    ));
    lines.extend(model.tower.iter().map(|tower| match capacity.picture_tokens {
        0 => "images  there is no room to read any".to_owned(),
        most => format!("images  up to {most} tokens each, by {}", tower.file.path().display()),
    }));
    lines
}
