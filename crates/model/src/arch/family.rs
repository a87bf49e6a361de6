//! What all families share: the outline of a model, and how its layers are found and become blocks.

use std::collections::BTreeSet;
use std::sync::Arc;

use redlite_gguf::{Gguf, Metadata};

use super::hyper;
use super::layer::Layer;
use super::sizes::Sizes;
use crate::directory::Directory;
use crate::{Block, Model, Op, Recommended};

const MAX_LAYERS: usize = 1024;
/// The tensor by which a multi-token-prediction layer is known.
pub(super) const MTP_JOIN: &str = "nextn.eh_proj.weight";

/// Ollama's files also hold the vision tower, its projector and, under the checkpoint's names, the MTP head.
const OTHER_PARTS: [&str; 3] = ["v.", "mm.", "mtp."];

/// What differs from one architecture to the next.
pub(super) struct Family {
    /// The value of `general.architecture`.
    pub name: &'static str,
    /// The publisher's advice, for files that carry none.
    pub recommended: Recommended,
    /// Its advice for answers without reasoning, where that differs.
    pub without_reasoning: Option<Recommended>,
    pub sizes: fn(&Directory) -> Option<Sizes>,
    /// Names of the norm before the feed-forward layer, the usual one first.
    pub ffn_norm: &'static [&'static str],
    /// Any blocks that a layer starts with.
    pub before_mixer: fn(&Layer) -> Option<Vec<Block>>,
    pub mixer: fn(&Layer) -> Option<Op>,
    pub feed_forward: fn(&Layer) -> Option<Op>,
}

/// Whether layer `number` of a file is a multi-token-prediction head.
pub(crate) fn holds_mtp(file: &Gguf, number: usize) -> bool {
    file.tensor(&format!("blk.{number}.{MTP_JOIN}")).is_some()
}

/// The number in a name such as `blk.7.attn_q.weight`.
fn layer_number(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

impl Family {
    pub fn model(&self, directory: &Directory, file: &Arc<Gguf>) -> Option<Model> {
        let (layer_count, sizes) = (self.layer_count(directory), (self.sizes)(directory));
        let (layer_count, sizes) = (layer_count?, &sizes?);
        let shape = sizes.shape;
        let is_only_a_head = holds_mtp(file, layer_count)
            && !file.tensors().iter().any(|t| layer_number(&t.name).is_some_and(|number| number < layer_count));
        directory.require(!is_only_a_head, || {
            "holds only an MTP head; give the model's own file, and this one with --mtp".into()
        })?;
        let embedding = directory.matrix("token_embd.weight", shape.hidden, shape.vocab);
        let head = match directory.has("output.weight") {
            true => directory.matrix("output.weight", shape.hidden, shape.vocab),
            false => embedding.clone(),
        };
        let output_norm = hyper::of_head(directory, sizes, "output_norm.weight", "output_hc");
        let layers: Vec<_> = (0..layer_count).map(|number| self.blocks(&Layer { directory, sizes, number })).collect();

        // A tensor that nothing uses (a bias, say) would change the answers if it were honoured.
        // The rest of a layer that is already known to be broken says nothing new.
        for tensor in directory.unused().filter(|t| !OTHER_PARTS.iter().any(|part| t.name.starts_with(part))) {
            let in_whole_layer = |number: usize| layers.get(number).is_some_and(Option::is_some);
            let stray = layer_number(&tensor.name).is_none_or(in_whole_layer);
            directory.require(!stray, || format!("tensor {:?} is no part of a {} model", tensor.name, self.name));
        }
        let (output_norm, output_hyper) = output_norm?;
        Some(Model {
            file: file.clone(),
            architecture: self.name,
            shape,
            embedding: embedding?,
            blocks: layers.into_iter().collect::<Option<Vec<_>>>()?.concat(),
            mtp: None,
            tower: None,
            output_norm,
            output_hyper,
            head: head?,
            recommended: self.recommended_by(file.metadata()),
            recommended_without_reasoning: self.without_reasoning,
        })
    }

    /// The layers before any multi-token-prediction ones, which `block_count` includes.
    fn layer_count(&self, directory: &Directory) -> Option<usize> {
        let blocks = directory.count("block_count", None, 1..=MAX_LAYERS)?;
        let trailing = (0..blocks).rev().take_while(|&number| holds_mtp(directory.file, number)).count();
        let declared = directory.count("nextn_predict_layers", Some(trailing), 0..=blocks - 1)?;
        // Files of DeepSeek V4 may declare a head that they neither hold nor count.
        let ends_in_trunk = trailing == 0 && directory.has(&format!("blk.{}.hc_attn_fn.weight", blocks - 1));
        let layers = if ends_in_trunk { blocks } else { blocks - declared };

        let present: BTreeSet<_> = directory.file.tensors().iter().filter_map(|t| layer_number(&t.name)).collect();
        for number in present.range(blocks..) {
            directory.problem::<()>(format!("layer {number} is beyond the {blocks} that block_count gives"));
        }
        Some(layers)
    }

    /// A layer's mixer and its feed-forward block, with any before them.
    pub fn blocks(&self, layer: &Layer) -> Option<Vec<Block>> {
        let number = layer.number;
        layer.directory.require(layer.roles().next().is_some(), || format!("layer {number} has no tensors"))?;
        let mixer = (self.mixer)(layer);
        let block = |norm: &str, stem: &str, op: Option<Op>| {
            let (norm, hyper) = hyper::of_block(layer, norm, stem)?;
            Some(Block { layer: number, norm: Some(norm), hyper, op: op?, scale: layer.sizes.residual_scale })
        };
        let mixer = block("attn_norm.weight", "hc_attn", mixer);
        let ffn = block(layer.stored_as(self.ffn_norm), "hc_ffn", (self.feed_forward)(layer));
        Some((self.before_mixer)(layer)?.into_iter().chain([mixer?, ffn?]).collect())
    }

    fn recommended_by(&self, metadata: &Metadata) -> Recommended {
        let setting = |key: &str, valid: fn(f32) -> bool, default: f32| {
            metadata.f32(&format!("general.sampling.{key}")).filter(|&x| x.is_finite() && valid(x)).unwrap_or(default)
        };
        let default = self.recommended;
        Recommended {
            temperature: setting("temp", |x| x >= 0.0, default.temperature),
            top_k: setting("top_k", |x| x >= 0.0, default.top_k as f32) as usize,
            top_p: setting("top_p", |x| x > 0.0 && x <= 1.0, default.top_p),
            min_p: setting("min_p", |x| (0.0..=1.0).contains(&x), default.min_p),
            repeat_penalty: setting("penalty_repeat", |x| x > 0.0, default.repeat_penalty),
            ..default
        }
    }
}
