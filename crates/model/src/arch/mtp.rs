//! The multi-token-prediction block: one more layer after the last, in the model's file or in one of its own.

use std::sync::Arc;

use redlite_gguf::Gguf;

use super::blocks::Block;
use super::{ARCHITECTURES, Architecture};
use crate::directory::Directory;
use crate::{Error, Floats, Layer, Model, Mtp, Shape};

const JOIN: &str = "nextn.eh_proj.weight";
const OUTPUT_NORM: &str = "nextn.shared_head_norm.weight";

/// Whether block `number` of a file is a multi-token-prediction block.
pub(crate) fn holds_mtp(file: &Gguf, number: usize) -> bool {
    file.tensor(&format!("blk.{number}.{JOIN}")).is_some()
}

pub(crate) fn with_mtp(mut model: Model, apart: Option<Gguf>) -> Result<Model, Error> {
    let (number, path) = (model.depth(), apart.as_ref().unwrap_or(&model.file).path().to_owned());
    let architecture = ARCHITECTURES.iter().find(|architecture| architecture.name == model.architecture);
    let architecture = architecture.expect("the model was described by one of them");
    let unfit = |reason| Error::Mtp { path: path.clone(), reason };
    match apart {
        Some(apart) => {
            architecture.check_fit(&apart, &model).map_err(unfit)?;
            model.file = Arc::new(model.file.with_tensors_of(&apart, &format!("blk.{number}."))?);
        }
        None if !model.stores_mtp() => return Err(Error::NoMtp { path }),
        None => {}
    }
    let directory = Directory::new(&model.file, architecture.name);
    let found = architecture.mtp(&Block { directory: &directory, shape: model.shape, number }, &model.output_norm);
    let (layer, mtp) = found.ok_or_else(|| unfit(directory.into_problems().swap_remove(0)))?;
    model.layers.truncate(number);
    model.layers.push(layer);
    Ok(Model { mtp: Some(mtp), ..model })
}

impl Architecture {
    /// A file of its own repeats the keys of the model that it was trained with.
    fn check_fit(&self, file: &Gguf, model: &Model) -> Result<(), String> {
        let found = file.metadata().str("general.architecture").unwrap_or_default();
        if found != self.name {
            return Err(format!("its architecture is {found:?}, not {}", self.name));
        }
        if !holds_mtp(file, model.depth()) {
            return Err(format!("it has no MTP block after {} layers", model.depth()));
        }
        let directory = Directory::new(file, self.name);
        let shape = (self.shape)(&directory);
        let Some(shape) = shape.filter(|_| directory.is_sound()) else {
            return Err(directory.into_problems().swap_remove(0));
        };
        let same = Shape { context: model.shape.context, top_k: model.shape.top_k, ..shape } == model.shape;
        if same { Ok(()) } else { Err("its sizes or constants differ from the model's".into()) }
    }

    fn mtp(&self, block: &Block, model_norm: &Floats) -> Option<(Layer, Mtp)> {
        let (layer, hidden) = (self.layer(block)?, block.shape.hidden);
        if layer.is_recurrent() {
            return block.problem("is recurrent".into());
        }
        let mtp = Mtp {
            embedding_norm: block.floats("nextn.enorm.weight", &[hidden])?,
            hidden_norm: block.floats("nextn.hnorm.weight", &[hidden])?,
            join: block.output(JOIN, 2 * hidden)?,
            output_norm: if block.has(OUTPUT_NORM) {
                block.floats(OUTPUT_NORM, &[hidden])?
            } else {
                model_norm.clone()
            },
        };
        Some((layer, mtp))
    }
}
