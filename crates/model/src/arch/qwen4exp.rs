//! Qwen3.8-Flash-Next, for text: Qwen3.5's layers on several residual streams, with indexers and a table of n-grams.

use super::family::Family;
use super::hyper::Streams;
use super::layer::Layer;
use super::sizes::{MAX_HEADS, MAX_WIDTH, Sizes, check_group, indexer_sizes};
use super::{hybrid, qwen35};
use crate::directory::Directory;
use crate::{
    Attention, AttentionShape, Block, HeadOrder, Indexer, IndexerShape, NGramHash, NGrams, Op, OutputGate, Preceding,
    Recommended,
};

const MAX_STREAMS: usize = 16;
const MAX_TAPS: usize = 16;
const MAX_ROW_LEN: usize = 1024;
const TABLE: &str = "per_layer_token_embd.weight";

pub(super) const FAMILY: Family = Family {
    name: "qwen4exp",
    without_reasoning: Some(Recommended {
        temperature: 0.7,
        top_p: 0.8,
        presence_penalty: 1.5,
        ..qwen35::MOE.recommended
    }),
    sizes,
    mixer: |layer| layer.mixer(attention, Some(qwen35::delta_net)),
    before_mixer: ngrams,
    ..qwen35::MOE
};

fn sizes(directory: &Directory) -> Option<Sizes> {
    let streams = directory.count("hyper_connection.count", None, 2..=MAX_STREAMS);
    let rank = directory.width("hyper_connection.low_rank", None, MAX_WIDTH);
    let mut sizes = hybrid::sizes(directory, hybrid::moe(directory), HeadOrder::Tiled)?;
    (sizes.shape.residual_streams, sizes.streams) = (streams?, Streams::Gated { rank: rank? });
    // No key says so.
    sizes.delta_net.output_gate = OutputGate::Sigmoid;
    Some(sizes)
}

fn attention(layer: &Layer, shape: AttentionShape) -> Option<Attention> {
    let (indexer, attention) = (indexer(layer, shape), hybrid::attention(layer, shape));
    Some(Attention { indexer: indexer?, ..attention? })
}

/// The outer `None` is for a problem. A layer whose groups have 0 tokens sees everything, but still has the tensors.
fn indexer(layer: &Layer, attention: AttentionShape) -> Option<Option<Indexer>> {
    let directory = layer.directory;
    let (key, [heads, dim, seen]) = ("attention.compress_ratios", indexer_sizes(directory, attention.rope.dims)?);
    let groups = if directory.has_key(key) { directory.list(key)? } else { Vec::new() };
    // The list may end before an MTP head that has a file of its own.
    let group = groups.get(layer.number).or(groups.iter().max()).map_or(0, |&group| group as usize);
    if group > 0 {
        check_group(directory, key, group, seen)?;
    }

    let [query, key] = [("indexer.q_proj.weight", heads * dim), ("indexer.k_proj.weight", dim)]
        .map(|(role, rows)| layer.input(role, rows));
    let [query_norm, key_norm] =
        ["indexer.q_norm.weight", "indexer.k_norm.weight"].map(|role| layer.floats(role, &[dim]));
    let (query, key, query_norm, key_norm) = (query?, key?, query_norm?, key_norm?);
    let shape = seen.checked_div(group).map(|top_k| IndexerShape { heads, dim, group, top_k });
    Some(shape.map(|shape| Indexer { shape, query, key, query_norm, key_norm }))
}

/// The block of the table, if this is its layer.
fn ngrams(layer: &Layer) -> Option<Vec<Block>> {
    let (directory, shape) = (layer.directory, layer.sizes.shape);
    let layers = if directory.has_key("ple.layers") { directory.list("ple.layers")? } else { Vec::new() };
    directory.require(layers.len() <= 1, || format!("{} lists more than one layer", directory.key("ple.layers")))?;
    if layers != [layer.number as u64] {
        return Some(Vec::new());
    }
    let row_len = directory.width("embedding_length_per_layer_input", None, MAX_ROW_LEN);
    let taps = directory.count("ple.conv_kernel", None, 1..=MAX_TAPS);
    let (hash, row_len, taps) = (hash(directory, shape.vocab)?, row_len?, taps?);
    // The converter pads the table.
    let rows = directory.file.tensor(TABLE).and_then(|table| table.shape.get(1).copied()).unwrap_or(1);
    let table = directory.matrix(TABLE, row_len, rows)?;
    let fits = hash.heads.iter().all(|head| head.end <= rows as u64);
    directory.require(fits, || format!("tensor {TABLE} has {rows} rows, too few for its heads"))?;

    let (cols, width) = (hash.heads.len() * row_len, shape.residual_width());
    let key = directory.matrix(&layer.name("ple_key.weight"), cols, width);
    let value = layer.output("ple_value.weight", cols);
    let [key_norm, norm, conv_norm] =
        ["key", "query", "conv"].map(|part| layer.floats(&format!("ple_norm_{part}.weight"), &[width]));
    let conv = layer.floats("ple_conv1d.weight", &[taps, width])?;
    let ngrams =
        NGrams { table, hash, key: key?, value: value?, key_norm: key_norm?, conv_norm: conv_norm?, conv, taps };
    Some(vec![Block {
        layer: layer.number,
        norm: Some(norm?),
        hyper: None,
        op: Op::NGrams(Box::new(ngrams)),
        scale: 1.0,
    }])
}

fn hash(directory: &Directory, vocab: usize) -> Option<NGramHash> {
    let length = directory.count("ple.ngram_size", None, 2..=Preceding::MOST + 1)?;
    let heads = (length - 1) * directory.count("ple.heads_per_ngram", None, 1..=MAX_HEADS / length)?;
    let separator = directory.count("ple.eos_token_id", None, 0..=vocab.saturating_sub(1))?;
    let stand_in = directory.count("ple.image_token_id", Some(separator), 0..=u32::MAX as usize)?;
    let list = |key: &str, len: usize| {
        let list = directory.list(key)?;
        directory
            .require(list.len() == len, || format!("{} lists {} numbers, not {len}", directory.key(key), list.len()))?;
        Some(list)
    };
    let multipliers = list("ple.layer_multipliers", length);
    let [starts, sizes] = ["ple.head_offsets", "ple.head_vocab_sizes"].map(|key| list(key, heads));
    let heads: Vec<_> =
        starts?.into_iter().zip(sizes?).map(|(start, size)| start..start.saturating_add(size)).collect();
    let has_rows = heads.iter().all(|rows| !rows.is_empty());
    directory.require(has_rows, || format!("{} gives a head no rows", directory.key("ple.head_vocab_sizes")))?;
    Some(NGramHash { multipliers: multipliers?, heads, separator: separator as u32, stand_in: stand_in as u32 })
}
