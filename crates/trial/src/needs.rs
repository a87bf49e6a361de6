//! Which kernels a model needs, and the fewest blocks and tokens that reach them all.

use std::collections::BTreeSet;

use redlite_backend::{Options, Plan};
use redlite_model::{Block, HyperConnection, Model, Op, Tower};

/// Past the steps that a device replays, and past one tile of tokens.
const LEAST_PROMPT: usize = 70;
/// With more tokens than this for an expert on average, every backend takes its kernels for prompts.
const TOKENS_PER_EXPERT: usize = 3;
/// Beyond so many mixtures of types in one shape, a block is tried only for a type that no other has had. Some files mix
/// them anew in every layer, and the oracle would take minutes.
const MOST_MIXTURES: usize = 2;

/// Enough tokens for wgpu's wide tiles, and too few for it to decode the weights beforehand.
const WIDE_STEP: usize = 400;

/// A block that stands for all with the same operation and shape, and like types.
pub struct Sample {
    pub block: usize,
    /// The operation and its types.
    pub name: String,
    pub shape: String,
}

pub struct Needs {
    pub samples: Vec<Sample>,
}

impl Needs {
    pub fn of(model: &Model) -> Self {
        let (mut samples, mut tried) = (Vec::<Sample>::new(), BTreeSet::new());
        for (block, whole) in model.blocks.iter().enumerate() {
            let (name, shape, before) = (name(whole), shape(&whole.op), tried.len());
            tried.extend(uses(whole));
            let alike = || samples.iter().filter(|sample| sample.shape == shape);
            if alike().all(|sample| sample.name != name) && (alike().count() < MOST_MIXTURES || tried.len() > before) {
                samples.push(Sample { block, name, shape });
            }
        }
        Self { samples }
    }

    /// The same text for all models and options that take the same kernels.
    pub fn describe(&self, model: &Model, options: &Options) -> String {
        let blocks: String =
            self.samples.iter().map(|Sample { name, shape, .. }| format!("{name} {shape}\n")).collect();
        let hypers = model
            .output_hypers()
            .filter_map(HyperConnection::gated)
            .map(|hyper| (hyper.down.kind, hyper.up.kind, hyper.up.cols));
        let ends = (
            model.embedding.kind,
            model.head.kind,
            Vec::from_iter(hypers),
            model.mtp.as_ref().map(|mtp| mtp.join.kind),
        );
        let kinds = |tower: &Tower| BTreeSet::from_iter(tower.matrices().map(|matrix| matrix.kind));
        let tower = model.tower.as_ref().map_or(String::new(), |tower| format!("\n{:?}", (tower.shape, kinds(tower))));
        format!("{} {:?}\n{blocks}{ends:?} {:?}{tower}", model.architecture, model.shape, options.kv_type())
    }

    /// Tokens in the longest step to try.
    pub fn prompt(model: &Model, plan: &Plan) -> usize {
        let grouped = model.moes().map(|moe| TOKENS_PER_EXPERT * moe.experts() / moe.router.top_k + 3);
        grouped.fold(LEAST_PROMPT, usize::max).min(plan.capacity.step_tokens).min(plan.capacity.context)
    }

    /// The lengths of further steps from a position on. Only wgpu's GEMMs with tiles of many tokens need them.
    pub fn long_steps(plan: &Plan, position: usize) -> impl Iterator<Item = usize> + use<> {
        let longest = plan.capacity.step_tokens.min(plan.capacity.context - position);
        let lengths = [WIDE_STEP, longest].into_iter().take(if plan.backend == "wgpu" { 2 } else { 0 });
        lengths.skip(usize::from(longest <= WIDE_STEP))
    }

    /// The part of the needs that depends on how much memory there was.
    pub fn reach(model: &Model, plan: &Plan) -> String {
        let all = model.routed_experts();
        let experts = match (plan.vram.unwrap_or(plan.host).expert_slots >= all, plan.host.expert_slots >= all) {
            (true, _) => "resident",
            (false, true) => "from the host",
            (false, false) => "from the file",
        };
        format!("{} tokens, experts {experts}", Self::prompt(model, plan))
    }
}

fn name(block @ Block { op, .. }: &Block) -> String {
    let types: String = block.dense_matrices().map(|matrix| format!(" {}", matrix.kind)).collect();
    let Op::Moe(moe) = op else { return format!("{}{types}", op.name()) };
    let [gate, up, down] = moe.routed.tensors().map(|tensor| tensor.kind);
    format!("experts {gate} {up} {down} with{types}")
}

/// A block's types. Routed experts have kernels of their own for each matrix, so theirs come with its number.
fn uses(block: &Block) -> impl Iterator<Item = (Option<usize>, u32)> {
    let routed = if let Op::Moe(moe) = &block.op { Some(moe.routed.tensors()) } else { None };
    let routed = routed.into_iter().flatten().enumerate().map(|(part, tensor)| (Some(part), tensor.kind as u32));
    block.dense_matrices().map(|matrix| (None, matrix.kind as u32)).chain(routed)
}

fn shape(op: &Op) -> String {
    match op {
        Op::Attention(attention) => {
            let lists = [&attention.query_norm, &attention.key_norm, &attention.sinks].map(Option::is_some);
            let indexer = attention.indexer.as_ref().map(|indexer| indexer.shape);
            format!("{:?}", (attention.shape, indexer, lists, attention.linears().map(|linear| linear.bias.is_some())))
        }
        Op::Latent(latent) => {
            format!("{:?}", (latent.shape, op.indexer(), latent.compressors().map(|found| Some(found?.shape))))
        }
        Op::DeltaNet(net) => format!("{:?}", net.shape),
        Op::Ffn(ffn) => format!("{:?}", (ffn.width(), ffn.activation)),
        Op::Moe(moe) => {
            let router = (moe.experts(), moe.router.top_k, moe.router.weighting, moe.router.bias.is_some());
            let experts = (router, moe.expert_width(), moe.shared_width(), moe.activation, moe.biases.is_some());
            format!("{experts:?}{}", if op.reads_ids() { " by id" } else { "" })
        }
        Op::NGrams(ngrams) => format!("{:?}", (ngrams.table.kind, ngrams.key.cols, ngrams.taps, ngrams.dilation())),
        Op::Steer(_) => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use redlite_synth::{Mix, Size, Spec};

    use super::*;

    #[test]
    fn types_that_vary_by_layer_are_all_tried_in_few_blocks() {
        let size = Size { layers: 24, experts: 2, top_k: 1, ..Size::TINY };
        let file = Spec { size, mix: Mix::Ista, ..Spec::qwen4exp() }.draft().temp();
        let model = Model::open(file.path()).unwrap();
        let samples = Needs::of(&model).samples;
        let tried: BTreeSet<_> = samples.iter().flat_map(|sample| uses(&model.blocks[sample.block])).collect();
        assert_eq!(tried, model.blocks.iter().flat_map(uses).collect());
        assert!(samples.len() <= 10, "{}", samples.len());
    }
}
