//! From the MODEL arguments to models that the server can load and unload.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use redlite_backend::Bytes;
use redlite_engine::{Resources, Scheduling};
use redlite_server::{Model, Offer};

use super::budget::{self, Allotment};
use crate::load;
use crate::options::{AnswerOptions, ModelOptions};

/// All that loading a model takes, but for its file and its share of memory.
#[derive(Clone)]
pub struct Recipe {
    pub answer: AnswerOptions,
    pub options: ModelOptions,
    pub scheduling: Scheduling,
    pub template: Option<String>,
}

/// Each model's names, of which responses show the first. The first `--alias` is the first model's, and so on.
pub fn names(models: &[String], aliases: &[String]) -> Result<Vec<Vec<String>>> {
    ensure!(
        aliases.len() <= models.len(),
        "there are more of --alias than models; put commas between one model's names"
    );
    let all: Vec<Vec<String>> = (0..models.len()).map(|at| names_of(&models[at], aliases.get(at))).collect();
    for (at, names) in all.iter().enumerate() {
        let is_taken = all[..at].iter().any(|earlier| earlier[0].eq_ignore_ascii_case(&names[0]));
        ensure!(!is_taken, "two models would be called {:?}; give each its own name with --alias", names[0]);
    }
    Ok(all)
}

/// A file's folder is not in the first, since clients should not learn where files lie.
fn names_of(model: &str, aliases: Option<&String>) -> Vec<String> {
    let given = aliases.into_iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty());
    let path = Path::new(model);
    let of_file = [path.file_stem(), path.file_name()].into_iter().flatten().filter(|_| path.is_file());
    given.chain(of_file.filter_map(|name| name.to_str())).chain([model]).map(str::to_owned).collect()
}

/// Downloads and checks every model, and divides `all` among them.
pub fn offers(arguments: &[String], names: Vec<Vec<String>>, recipe: &Recipe, all: &Resources) -> Result<Vec<Offer>> {
    let others = Recipe { options: recipe.options.without_mmproj_file(), ..recipe.clone() };
    let recipe_of = |at: usize| if at == 0 { recipe } else { &others };
    let open = |(at, name): (usize, &String)| {
        let Recipe { options, answer, .. } = recipe_of(at);
        let model = load::model(name, options, answer.speculation.chosen())?;
        load::seeing(model, options)
    };
    let models = arguments.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
    let allotments = match &models[..] {
        // Its plan is made at each load, from the memory that is free then.
        [_] => vec![Allotment { resources: all.clone(), context: 0, takes_turns: false }],
        _ => budget::divide(&models, all, recipe.scheduling.parallel)
            .map_err(|(at, error)| anyhow!("{}: {error}", arguments[at]))?,
    };
    if models.len() > 1 {
        names.iter().zip(&allotments).for_each(|(names, allotment)| show(&names[0], allotment, &allotments));
    }
    let offer = |(at, ((model, mut names), allotment)): (usize, ((redlite_model::Model, Vec<String>), Allotment))| {
        let Allotment { resources, context, takes_turns } = allotment;
        // A header takes tens of megabytes, so only its path is kept.
        let (name, path, recipe) = (names.remove(0), model.file.path().to_owned(), recipe_of(at).clone());
        let own_name = name.clone();
        let load = move || recipe.load(&own_name, &path, &resources).map_err(|error| crate::one_line(&error).into());
        Offer { name, aliases: names, context, takes_turns, sees: model.tower.is_some(), load: Box::new(load) }
    };
    Ok(models.into_iter().zip(names).zip(allotments).enumerate().map(offer).collect())
}

fn show(name: &str, Allotment { resources, takes_turns, .. }: &Allotment, all: &[Allotment]) {
    let shares = *takes_turns && all.iter().filter(|other| other.takes_turns).count() > 1;
    let memory = Bytes(resources.memory.unwrap_or(0).saturating_sub(resources.reserved));
    let vram = resources.vram.map(|vram| format!(", and {} of the GPU's", Bytes(vram))).unwrap_or_default();
    tracing::info!("{name} {} {memory} of memory{vram}", if shares { "takes turns in" } else { "has its own" });
}

impl Recipe {
    fn load(&self, name: &str, path: &Path, resources: &Resources) -> Result<Model> {
        let model = load::file(path, &self.options, self.answer.speculation.chosen())?;
        let model = load::seeing(model, &self.options)?;
        let chat = load::llm(&model, self.template.as_deref(), resources, &self.scheduling)?.into_chat();
        Ok(Model { name: name.to_owned(), chat, defaults: self.answer.defaults(&model) })
    }
}
