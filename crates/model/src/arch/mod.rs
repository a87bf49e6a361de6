//! The architectures, a file for each family.

mod deepseek;
mod deepseek4;
mod family;
mod glm5_next;
mod gpt_oss;
mod granitemoe;
mod hybrid;
mod hyper;
mod keys;
mod layer;
mod mtp;
mod qwen3;
mod qwen35;
mod qwen3next;
mod qwen4exp;
mod sizes;
mod tower;

use std::sync::Arc;

use redlite_gguf::Gguf;

use crate::directory::Directory;
use crate::{Error, Model};
use family::Family;
pub(crate) use family::holds_mtp;
pub(crate) use tower::with_tower;

const FAMILIES: &[Family] = &[
    qwen3next::FAMILY,
    qwen3::MOE,
    qwen3::DENSE,
    qwen35::MOE,
    qwen35::DENSE,
    granitemoe::FAMILY,
    gpt_oss::FAMILY,
    qwen4exp::FAMILY,
    deepseek4::FAMILY,
    glm5_next::FAMILY,
    glm5_next::OLDER,
];

pub(crate) fn names() -> String {
    FAMILIES.iter().map(|family| family.name).collect::<Vec<_>>().join(", ")
}

fn family_of(file: &Gguf) -> Result<&'static Family, Error> {
    let found = file.metadata().str("general.architecture").unwrap_or_default();
    let unknown = || Error::Architecture { path: file.path().to_owned(), found: found.to_owned() };
    FAMILIES.iter().find(|family| family.name == found).ok_or_else(unknown)
}

pub(crate) fn describe(file: Arc<Gguf>) -> Result<Model, Error> {
    let family = family_of(&file)?;
    let directory = Directory::new(&file, family.name);
    let model = family.model(&directory, &file);
    let problems = directory.into_problems();
    model.filter(|_| problems.is_empty()).ok_or(Error::Structure { path: file.path().to_owned(), problems })
}

pub(crate) fn with_mtp(model: Model, apart: Option<Gguf>) -> Result<Model, Error> {
    family_of(&model.file)?.with_mtp(model, apart)
}
