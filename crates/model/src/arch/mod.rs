//! What all architectures share: the outline of a model, and how layers are found and classified.

mod blocks;
mod granitemoe;
mod hybrid;
mod keys;
mod mtp;
mod qwen35moe;
mod qwen3moe;
mod qwen3next;

use std::collections::BTreeSet;
use std::sync::Arc;

use redlite_gguf::{Gguf, Metadata};

use crate::directory::Directory;
use crate::{Error, Layer, Mixer, Model, Recommended, Shape};
use blocks::Block;
pub(crate) use mtp::{holds_mtp, with_mtp};

const MAX_LAYERS: usize = 1024;

/// What differs from one architecture to the next.
struct Architecture {
    name: &'static str,
    /// The publisher's advice, for files that carry none.
    recommended: Recommended,
    shape: fn(&Directory) -> Option<Shape>,
    /// Names of the norm before the experts, the usual one first.
    moe_norm: &'static [&'static str],
    attention: fn(&Block) -> Option<Mixer>,
    delta_net: Option<fn(&Block) -> Option<Mixer>>,
}

const ARCHITECTURES: &[Architecture] =
    &[qwen3next::ARCHITECTURE, qwen3moe::ARCHITECTURE, qwen35moe::ARCHITECTURE, granitemoe::ARCHITECTURE];

pub(crate) fn names() -> String {
    ARCHITECTURES.iter().map(|architecture| architecture.name).collect::<Vec<_>>().join(", ")
}

pub(crate) fn describe(file: Arc<Gguf>) -> Result<Model, Error> {
    let path = file.path().to_owned();
    let found = file.metadata().str("general.architecture").unwrap_or_default();
    let Some(architecture) = ARCHITECTURES.iter().find(|architecture| architecture.name == found) else {
        return Err(Error::Architecture { path, found: found.to_owned() });
    };
    let directory = Directory::new(&file, architecture.name);
    let model = architecture.model(&directory, &file);
    let problems = directory.into_problems();
    model.filter(|_| problems.is_empty()).ok_or(Error::Structure { path, problems })
}

/// The number in a name such as `blk.7.attn_q.weight`.
fn block_number(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

impl Architecture {
    fn model(&self, directory: &Directory, file: &Arc<Gguf>) -> Option<Model> {
        let (shape, layers) = ((self.shape)(directory), self.layer_count(directory));
        let (shape, layer_count) = (shape?, layers?);
        let is_only_a_head = holds_mtp(file, layer_count)
            && !file.tensors().iter().any(|t| block_number(&t.name).is_some_and(|number| number < layer_count));
        directory.require(!is_only_a_head, || {
            "holds only an MTP head; give the model's own file, and this one with --mtp".into()
        })?;
        let embedding = directory.matrix("token_embd.weight", shape.hidden, shape.vocab);
        let head = match directory.has("output.weight") {
            true => directory.matrix("output.weight", shape.hidden, shape.vocab),
            false => embedding.clone(),
        };
        let output_norm = directory.floats("output_norm.weight", &[shape.hidden]);
        let layers: Vec<_> = (0..layer_count).map(|number| self.layer(&Block { directory, shape, number })).collect();

        // A tensor that nothing uses (a bias, say) would change the answers if it were honoured.
        // The rest of a layer that is already known to be broken says nothing new.
        for tensor in directory.unused() {
            let in_whole_layer = |number: usize| layers.get(number).is_some_and(Option::is_some);
            let stray = block_number(&tensor.name).is_none_or(in_whole_layer);
            directory.require(!stray, || format!("tensor {:?} is no part of a {} model", tensor.name, self.name));
        }
        Some(Model {
            file: file.clone(),
            architecture: self.name,
            shape,
            embedding: embedding?,
            layers: layers.into_iter().collect::<Option<_>>()?,
            mtp: None,
            output_norm: output_norm?,
            head: head?,
            recommended: self.recommended_by(file.metadata()),
        })
    }

    /// The layers before any multi-token-prediction blocks, which `block_count` includes.
    fn layer_count(&self, directory: &Directory) -> Option<usize> {
        let blocks = directory.count("block_count", None, 1..=MAX_LAYERS)?;
        let trailing = (0..blocks).rev().take_while(|&number| holds_mtp(directory.file, number)).count();
        let layers = blocks - directory.count("nextn_predict_layers", Some(trailing), 0..=blocks - 1)?;

        let present: BTreeSet<_> = directory.file.tensors().iter().filter_map(|t| block_number(&t.name)).collect();
        for number in present.range(blocks..) {
            directory.problem::<()>(format!("layer {number} is beyond the {blocks} that block_count gives"));
        }
        Some(layers)
    }

    fn layer(&self, block: &Block) -> Option<Layer> {
        let prefix = block.name("");
        let roles: Vec<_> =
            block.directory.file.tensors().iter().filter_map(|t| t.name.strip_prefix(&prefix)).collect();
        let number = block.number;
        block.directory.require(!roles.is_empty(), || format!("layer {number} has no tensors"))?;

        let recurrent = roles.iter().find(|role| role.starts_with("ssm_"));
        let attention = roles.iter().find(|role| blocks::ATTENTION_SIGNATURE.contains(role));
        let mixer = match (recurrent, attention, self.delta_net) {
            (None, Some(_), _) => (self.attention)(block),
            (Some(_), None, Some(delta_net)) => delta_net(block),
            (Some(_), None, None) => block.problem(format!("is recurrent, which no {} layer is", self.name)),
            (Some(a), Some(b), _) => block.problem(format!("mixes recurrent and attention tensors ({a:?}, {b:?})")),
            (None, None, _) => block.problem("is of an unknown kind: it has no recurrent or attention tensors".into()),
        };
        let moe_norm = self.moe_norm.iter().find(|role| block.has(role)).unwrap_or(&self.moe_norm[0]);
        let norms = ["attn_norm.weight", moe_norm].map(|role| block.floats(role, &[block.shape.hidden]));
        let (moe, [mixer_norm, moe_norm]) = (block.moe(), norms);
        Some(Layer { mixer_norm: mixer_norm?, mixer: mixer?, moe_norm: moe_norm?, moe: moe?, steering: None })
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
        }
    }
}
