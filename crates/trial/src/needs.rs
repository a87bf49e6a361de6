//! Which kernels a model needs, and the fewest layers and tokens that reach them all.

use redlite_backend::{Options, Plan};
use redlite_model::{Layer, Model};

/// Past the steps that a device replays, and past one tile of tokens.
const LEAST_PROMPT: usize = 70;
/// With more tokens than this for an expert on average, every backend takes its kernels for prompts.
const TOKENS_PER_EXPERT: usize = 3;

/// A layer that stands for all whose mixers, or whose experts, have the same types.
pub struct Sample {
    pub layer: usize,
    pub types: String,
}

pub struct Needs {
    pub mixers: Vec<Sample>,
    pub experts: Vec<Sample>,
}

impl Needs {
    pub fn of(model: &Model) -> Self {
        let distinct = |types: fn(&Layer) -> String| {
            let mut samples: Vec<Sample> = Vec::new();
            for (layer, types) in model.layers.iter().map(types).enumerate() {
                if samples.iter().all(|sample| sample.types != types) {
                    samples.push(Sample { layer, types });
                }
            }
            samples
        };
        Self { mixers: distinct(mixer_types), experts: distinct(expert_types) }
    }

    /// The same text for all models and options that take the same kernels.
    pub fn describe(&self, model: &Model, options: &Options) -> String {
        let layers: Vec<_> = self.mixers.iter().chain(&self.experts).map(|sample| &sample.types[..]).collect();
        let ends = (model.embedding.kind, model.head.kind, model.mtp.as_ref().map(|mtp| mtp.join.kind));
        format!("{} {:?}\n{}\n{ends:?} {:?}", model.architecture, model.shape, layers.join(", "), options.kv_type())
    }

    /// Tokens in the longest step to try.
    pub fn prompt(model: &Model, plan: &Plan) -> usize {
        let wide = TOKENS_PER_EXPERT * model.shape.experts / model.shape.top_k + 3;
        wide.max(LEAST_PROMPT).min(plan.capacity.step_tokens).min(plan.capacity.context)
    }

    /// The part of the needs that depends on how much memory there was.
    pub fn reach(model: &Model, plan: &Plan) -> String {
        let all = model.layers.len() * model.shape.experts;
        let experts = match (plan.vram.unwrap_or(plan.host).expert_slots >= all, plan.host.expert_slots >= all) {
            (true, _) => "resident",
            (false, true) => "from the host",
            (false, false) => "from the file",
        };
        format!("{} tokens, experts {experts}", Self::prompt(model, plan))
    }
}

/// The router's matrix divides a layer's dense matrices into the mixer's and the experts'.
fn dense_types(layer: &Layer) -> [String; 2] {
    let matrices = layer.dense_matrices();
    let router = matrices.iter().position(|matrix| std::ptr::eq(*matrix, &layer.moe.router)).unwrap_or(0);
    [&matrices[..router], &matrices[router..]]
        .map(|some| some.iter().map(|matrix| format!(" {}", matrix.kind)).collect())
}

fn mixer_types(layer: &Layer) -> String {
    format!("{}{}", if layer.is_recurrent() { "DeltaNet" } else { "attention" }, dense_types(layer)[0])
}

fn expert_types(layer: &Layer) -> String {
    let [gate, up, down] = layer.moe.routed.tensors().map(|tensor| tensor.kind);
    let steered = if layer.steering.is_some() { " steered" } else { "" };
    format!("experts {gate} {up} {down} with{}{steered}", dense_types(layer)[1])
}
