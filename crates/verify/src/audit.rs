//! What a file holds, from its header alone.

use std::collections::{BTreeSet, HashSet};

use redlite_gguf::{BlockType, Gguf};
use redlite_model::{Model, Moe, Op};
use serde::Serialize;

/// The structure of a sound model. Every layer has both its norms, and a whole shared expert if any layer has one.
/// A dense model has 0 of everything about experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Audit {
    pub architecture: &'static str,
    pub shards: usize,
    pub file_bytes: u64,
    pub tensor_count: usize,
    pub layers: usize,
    pub recurrent_layers: Vec<usize>,
    pub attention_layers: Vec<usize>,
    /// Those of them that see only a window.
    pub window_layers: Vec<usize>,
    /// Those of them that see only what an indexer chooses.
    pub indexed_layers: Vec<usize>,
    pub residual_streams: usize,
    /// A table of n-grams, which is never loaded; 0 without one.
    pub table_bytes: u64,
    /// Blocks after the last layer, for multi-token prediction.
    pub trailing_blocks: usize,
    /// The layers' mixers and norms.
    pub non_ffn_tensors: usize,
    pub non_ffn_bytes: u64,
    /// The distinct widths of dense FFNs.
    pub dense_ffn_widths: BTreeSet<usize>,
    pub dense_ffn_bytes: u64,
    pub experts: usize,
    pub top_k: usize,
    pub expert_width: usize,
    pub routed_experts: Vec<Group>,
    pub routed_expert_bytes: u64,
    /// Whether each expert is whole blocks, inside its tensor and clear of its neighbours.
    pub expert_slicing_is_safe: bool,
    pub shared_width: usize,
    pub shared_experts: Vec<Group>,
    /// With their scalar gates.
    pub shared_expert_bytes: u64,
}

/// The layers whose experts have the same types.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Group {
    /// Of gate, up and down.
    pub types: [&'static str; 3],
    pub bytes_per_expert: u64,
    pub layers: Vec<usize>,
}

/// One entry of the tensor directory.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct TensorRow<'a> {
    pub layer: Option<usize>,
    /// The name, without `blk.N.`.
    pub suffix: &'a str,
    pub r#type: &'static str,
    /// Row length first.
    pub shape: &'a [usize],
    pub bytes: u64,
    /// From 1.
    pub shard: usize,
    /// From the start of the shard.
    pub offset: u64,
}

/// Every tensor of a file, whether or not they make a model.
pub fn tensors(file: &Gguf) -> Vec<TensorRow<'_>> {
    let rows = file.tensors().iter().map(|tensor| {
        let (layer, suffix) = split_name(&tensor.name);
        let (bytes, shard, offset) = (tensor.extent.len as u64, tensor.extent.shard + 1, tensor.extent.offset);
        TensorRow { layer, suffix, r#type: tensor.kind.name(), shape: &tensor.shape, bytes, shard, offset }
    });
    rows.collect()
}

/// The layer and the rest of a name such as `blk.7.attn_q.weight`.
pub(crate) fn split_name(name: &str) -> (Option<usize>, &str) {
    let parts = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    parts.and_then(|(number, suffix)| Some((Some(number.parse().ok()?), suffix))).unwrap_or((None, name))
}

impl From<&Model> for Audit {
    fn from(model: &Model) -> Self {
        let (layers, rows, blocks) = (model.layers(), tensors(&model.file), &model.blocks[model.trunk()]);
        let layers_with = |is: fn(&Op) -> bool| blocks.iter().filter(|b| is(&b.op)).map(|b| b.layer).collect();
        let ffns = blocks.iter().filter_map(|block| if let Op::Ffn(ffn) = &block.op { Some(ffn) } else { None });
        let of_moes = |size: fn(&Moe) -> usize| model.moes().map(size).max().unwrap_or(0);
        let is_non_ffn = |row: &&TensorRow| {
            row.layer.is_some_and(|n| n < layers)
                && (!row.suffix.starts_with("ffn_") || row.suffix == "ffn_norm.weight")
                && !row.suffix.starts_with("exp_probs_b")
        };
        let trailing: HashSet<_> = rows.iter().filter_map(|row| row.layer).filter(|&n| n >= layers).collect();
        let shared_experts = groups(model, |moe| {
            let shared = moe.shared.as_ref()?;
            let matrices = shared.ffn.matrices();
            Some((
                matrices.map(|m| m.kind),
                matrices.iter().map(|m| m.bytes()).sum::<usize>()
                    + shared.scalar_gate.as_ref().map_or(0, |gate| gate.extent.len),
            ))
        });
        Self {
            architecture: model.architecture,
            shards: model.file.parts().len(),
            file_bytes: model.file.parts().iter().map(|part| part.len).sum(),
            tensor_count: rows.len(),
            layers,
            recurrent_layers: layers_with(|op| matches!(op, Op::DeltaNet(_))),
            attention_layers: layers_with(Op::attends),
            window_layers: layers_with(|op| op.window().is_some()),
            indexed_layers: layers_with(|op| op.indexer().is_some()),
            residual_streams: model.shape.residual_streams,
            table_bytes: model.ngrams().map_or(0, |ngrams| ngrams.table.bytes() as u64),
            trailing_blocks: trailing.len(),
            non_ffn_tensors: rows.iter().filter(is_non_ffn).count(),
            non_ffn_bytes: rows.iter().filter(is_non_ffn).map(|row| row.bytes).sum(),
            dense_ffn_widths: ffns.clone().map(|ffn| ffn.width()).collect(),
            dense_ffn_bytes: ffns.flat_map(|ffn| ffn.matrices()).map(|matrix| matrix.bytes() as u64).sum(),
            experts: model.experts_per_moe(),
            top_k: of_moes(|moe| moe.router.top_k),
            expert_width: of_moes(Moe::expert_width),
            routed_experts: groups(model, |moe| {
                Some((moe.routed.tensors().map(|t| t.kind), moe.routed.expert_bytes()))
            }),
            routed_expert_bytes: model.routed_expert_bytes(),
            expert_slicing_is_safe: model.moes().all(slices_safely),
            shared_width: of_moes(Moe::shared_width),
            shared_expert_bytes: shared_experts.iter().map(|g| g.bytes_per_expert * g.layers.len() as u64).sum(),
            shared_experts,
        }
    }
}

fn groups(model: &Model, expert: impl Fn(&Moe) -> Option<([BlockType; 3], usize)>) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    for block in &model.blocks {
        let Op::Moe(moe) = &block.op else { continue };
        let Some((kinds, bytes)) = expert(moe) else { continue };
        let (types, bytes_per_expert) = (kinds.map(BlockType::name), bytes as u64);
        match groups.iter_mut().find(|group| (group.types, group.bytes_per_expert) == (types, bytes_per_expert)) {
            Some(group) => group.layers.push(block.layer),
            None => groups.push(Group { types, bytes_per_expert, layers: vec![block.layer] }),
        }
    }
    groups
}

fn slices_safely(moe: &Moe) -> bool {
    moe.routed.tensors().iter().all(|t| {
        let whole_blocks = t.cols.is_multiple_of(t.kind.block_len()) && t.start.is_multiple_of(t.kind.block_bytes());
        whole_blocks && t.start + t.bytes() <= t.stride && t.stride * moe.experts() == t.tensor.len
    })
}
