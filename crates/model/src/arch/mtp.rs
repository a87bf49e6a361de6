//! The multi-token-prediction head: one more layer after the last, in the model's file or in one of its own.

use std::sync::Arc;

use redlite_gguf::Gguf;

use super::deepseek4;
use super::family::{Family, MTP_JOIN, holds_mtp};
use super::hyper::{self, Streams};
use super::layer::Layer;
use super::sizes::Sizes;
use crate::directory::Directory;
use crate::{Block, Error, Matrix, Model, Mtp};

const OUTPUT_NORM: &str = "nextn.shared_head_norm.weight";
const OUTPUT_HYPER: &str = "nextn.hc_head";
/// The half of the join that takes the hidden state, where [`MTP_JOIN`] is only the other.
const JOIN_OF_HIDDEN: &str = "nextn.h_proj.weight";
/// What the tensors' names start with in the file that antirez's ds4 has for DeepSeek V4's head.
const DS4: &str = "mtp.0.";

/// What a tensor of a head's own file is called beside the model's, if it is taken. DeepSeek V4's has the head's last
/// hyper-connection under the name of the model's.
fn name_in_head(layer: usize, name: &str, is_ds4: bool) -> Option<String> {
    if let Some(role) = name.strip_prefix(DS4).filter(|_| is_ds4) {
        let role = match role {
            "e_proj.weight" => MTP_JOIN,
            "norm.weight" => OUTPUT_NORM,
            role => role,
        };
        let is_bare = ["h_proj", "enorm", "hnorm", "hc_head"].iter().any(|stem| role.starts_with(stem));
        return Some(format!("blk.{layer}.{}{role}", if is_bare { "nextn." } else { "" }));
    }
    match name.strip_prefix("output_hc") {
        Some(part @ ("_fn.weight" | "_base.weight" | "_scale.weight")) => {
            Some(format!("blk.{layer}.{OUTPUT_HYPER}{part}"))
        }
        _ => name.starts_with(&format!("blk.{layer}.")).then(|| name.to_owned()),
    }
}

impl Family {
    pub fn with_mtp(&self, mut model: Model, apart: Option<Gguf>) -> Result<Model, Error> {
        let (number, path) = (model.layers(), apart.as_ref().unwrap_or(&model.file).path().to_owned());
        let unfit = |reason| Error::Mtp { path: path.clone(), reason };
        let sizes = &self.sizes_of(&model.file).map_err(unfit)?;
        match apart {
            Some(apart) => {
                // That file need have none of the model's keys, so only its tensors' shapes tell whether it fits.
                let is_ds4 =
                    self.name == deepseek4::FAMILY.name && apart.tensor(&format!("{DS4}e_proj.weight")).is_some();
                if !is_ds4 {
                    self.check_fit(&apart, sizes, number).map_err(unfit)?;
                }
                model.file = Arc::new(model.file.with_tensors_of(&apart, |name| name_in_head(number, name, is_ds4))?);
            }
            None if !model.stores_mtp() => return Err(Error::NoMtp { path }),
            None => {}
        }
        let directory = Directory::new(&model.file, self.name);
        let found = self.mtp(&Layer { directory: &directory, sizes, number });
        let (blocks, mtp) = found.ok_or_else(|| unfit(directory.into_problems().swap_remove(0)))?;
        model.blocks.truncate(model.trunk().end);
        model.blocks.extend(blocks);
        Ok(Model { mtp: Some(mtp), ..model })
    }

    fn sizes_of(&self, file: &Gguf) -> Result<Sizes, String> {
        let directory = Directory::new(file, self.name);
        (self.sizes)(&directory)
            .filter(|_| directory.is_sound())
            .ok_or_else(|| directory.into_problems().swap_remove(0))
    }

    /// A file of its own repeats the keys of the model that it was trained with.
    fn check_fit(&self, file: &Gguf, model: &Sizes, layers: usize) -> Result<(), String> {
        let found = file.metadata().str("general.architecture").unwrap_or_default();
        if found != self.name {
            return Err(format!("its architecture is {found:?}, not {}", self.name));
        }
        if !holds_mtp(file, layers) {
            return Err(format!("it has no MTP block after {layers} layers"));
        }
        let suits = self.sizes_of(file)?.suit(model, layers);
        if suits { Ok(()) } else { Err("its sizes or constants differ from the model's".into()) }
    }

    fn mtp(&self, layer: &Layer) -> Option<(Vec<Block>, Mtp)> {
        let (blocks, shape, hidden) = (self.blocks(layer)?, layer.sizes.shape, layer.sizes.shape.hidden);
        if !blocks[0].op.attends() {
            return layer.problem("is recurrent".into());
        }
        // What the head lacks of these is the model's.
        let is_gated = matches!(layer.sizes.streams, Streams::Gated { .. });
        let own = |has: bool, role: &str, models: &str| if has { layer.name(role) } else { models.to_owned() };
        let norm = own(layer.has(OUTPUT_NORM), OUTPUT_NORM, "output_norm.weight");
        let stem = own(is_gated || layer.has(&format!("{OUTPUT_HYPER}_fn.weight")), OUTPUT_HYPER, "output_hc");
        let (output_norm, output_hyper) = hyper::of_head(layer.directory, layer.sizes, &norm, &stem)?;
        let mtp = Mtp {
            blocks: blocks.len(),
            embedding_norm: layer.floats("nextn.enorm.weight", &[hidden])?,
            hidden_norm: layer
                .floats("nextn.hnorm.weight", &[if is_gated { shape.residual_width() } else { hidden }])?,
            join: join(layer)?,
            output_norm,
            output_hyper,
        };
        Some((blocks, mtp))
    }
}

fn join(layer: &Layer) -> Option<Matrix> {
    let hidden = layer.sizes.shape.hidden;
    if !layer.has(JOIN_OF_HIDDEN) {
        return layer.output(MTP_JOIN, 2 * hidden);
    }
    let [first, second] = [layer.output(MTP_JOIN, hidden)?, layer.output(JOIN_OF_HIDDEN, hidden)?];
    if first.kind != second.kind || first.scale.is_some() || second.scale.is_some() {
        return layer.problem("has an e_proj and an h_proj that differ in type, or have scales".into());
    }
    Some(first.beside(&second))
}
