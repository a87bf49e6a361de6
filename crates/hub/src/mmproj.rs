//! Finds a model's vision tower, the `mmproj` file that is published with it.
//!
//! Towers of sibling models have the same shapes, so only a file's name and place can tell whose it is.

use std::path::{Path, PathBuf};

use crate::folders::names_in;
use crate::shelf::{Shelf, Title};
use crate::variant::{file_name, is_model, quant, stem_and_shards};
use crate::{Hub, Remote};

const MMPROJ: &str = "mmproj";
/// The most wanted first. Sixteen bits lose nothing, at half the size of F32.
const TYPES: [&str; 4] = ["F16", "BF16", "Q8_0", "F32"];

/// The files beside a model's that may be its tower, the likeliest first. If the model has a folder for its quantization,
/// those beside that folder count too.
pub fn mmproj_beside(model: &Path) -> Vec<PathBuf> {
    let model = std::path::absolute(model).unwrap_or_else(|_| model.to_owned());
    let (Some(folder), Some(name)) = (model.parent(), model.file_name().and_then(|name| name.to_str())) else {
        return Vec::new();
    };
    let is_for_it = |own: &&str| quant(own).is_some_and(|own| Some(own) == stem(name).and_then(quant));
    let own = folder.file_name().and_then(|own| own.to_str()).filter(is_for_it).zip(folder.parent());
    let (top, inner) = own.map_or((folder, String::new()), |(own, top)| (top, format!("{own}/")));
    let mut paths: Vec<_> = names_in(folder).iter().map(|name| inner.clone() + name).collect();
    paths.extend(own.map(|_| names_in(top)).unwrap_or_default());
    ranked(&(inner + name), paths.iter().map(String::as_str)).into_iter().map(|path| top.join(path)).collect()
}

impl Hub {
    /// [`mmproj_beside`] or, failing that, those that any program on this machine has of the model's repository.
    pub fn mmproj_files(&self, model: &Path) -> Vec<PathBuf> {
        let beside = mmproj_beside(model);
        if !beside.is_empty() {
            return beside;
        }
        let mut shelves = self.other_shelves(None);
        let in_store = || {
            let mut folders = model.strip_prefix(self.store()).ok()?.iter();
            Remote::parse(&format!("{}/{}:", folders.next()?.to_str()?, folders.next()?.to_str()?))
        };
        shelves.extend(in_store().map(|repository| self.own_shelf(&repository)));
        let holds = |shelf: &Shelf| shelf.files.iter().find(|(_, place)| *place == model).map(|(path, _)| path.clone());
        let Some((at, path)) = shelves.iter().enumerate().find_map(|(at, shelf)| Some((at, holds(shelf)?))) else {
            return Vec::new();
        };
        let mut related = vec![shelves.swap_remove(at)];
        if let Title::Repository(repository) = related[0].title.clone() {
            related.push(self.own_shelf(&repository));
            related.extend(self.other_shelves(Some(&repository)));
        }
        let found = |shelf: &Shelf| {
            let paths = ranked(&path, shelf.files.keys().map(String::as_str));
            paths.into_iter().map(|path| shelf.files[path].clone()).collect::<Vec<_>>()
        };
        related.iter().map(found).find(|files| !files.is_empty()).unwrap_or_default()
    }
}

/// Of a repository's paths, those that may be the tower of the model at `model`. Those named after it come first, then
/// those named after no model. One that has another model's name counts only if that model is not there, and this is
/// the only one: it has then been renamed.
pub(crate) fn ranked<'a>(model: &str, paths: impl Iterator<Item = &'a str> + Clone) -> Vec<&'a str> {
    let own = stem(model).map(title).unwrap_or_else(|| title(model));
    let mut models = paths.clone().filter_map(stem).filter(|stem| is_model(stem));
    let is_alone = models.all(|stem| title(stem) == own);
    let rank = |path: &'a str| {
        let stem = stem(path).filter(|stem| stem.to_ascii_lowercase().contains(MMPROJ))?;
        let (name, folder) = (title(stem), &path[..path.len() - file_name(path).len()]);
        let is_above = model.starts_with(folder) || folder.to_ascii_lowercase().contains(MMPROJ);
        let kinship = match name.is_empty() {
            false if own.contains(&name) || (name.contains(&own) && !own.is_empty()) => 0,
            true => 1,
            false => is_alone.then_some(2)?,
        };
        let kind = TYPES.iter().position(|kind| quant(stem).is_some_and(|quant| quant.eq_ignore_ascii_case(kind)));
        let nearness = std::cmp::Reverse((folder.len(), name.len()));
        is_above.then_some((kinship, nearness, kind.unwrap_or(TYPES.len()), path))
    };
    let mut found: Vec<_> = paths.filter_map(rank).collect();
    found.sort_unstable();
    found.into_iter().map(|(.., path)| path).collect()
}

/// Macs leave `._NAME` beside each file on a foreign disk.
fn stem(path: &str) -> Option<&str> {
    Some(stem_and_shards(path)?.0).filter(|stem| !file_name(stem).starts_with('.'))
}

/// The small letters and digits of a file's name that say which model it belongs to.
fn title(stem: &str) -> String {
    let name = file_name(stem);
    let name = quant(stem).map_or(name.to_owned(), |quant| name.replace(quant, "")).to_ascii_lowercase();
    let words = name.split(|letter: char| !letter.is_alphanumeric());
    words.filter(|word| ![MMPROJ, "model", "i1"].contains(word)).collect()
}

#[cfg(test)]
mod tests {
    use super::ranked;

    fn best(paths: &[&'static str]) -> Option<&'static str> {
        ranked(paths[0], paths.iter().copied()).first().copied()
    }

    #[test]
    fn each_publishers_spelling_is_found() {
        let unsloth = [
            "UD-Q4_K_XL/Qwen3.5-UD-Q4_K_XL-00001-of-00002.gguf",
            "mmproj-F32.gguf",
            "mmproj-BF16.gguf",
            "mmproj-F16.gguf",
        ];
        assert_eq!(best(&unsloth), Some(unsloth[3]));
        for pair in [
            ["Qwen_Qwen3.5-35B-A3B-Q4_K_M.gguf", "mmproj-Qwen_Qwen3.5-35B-A3B-f16.gguf"],
            ["Qwen3.5-35B-A3B.i1-Q4_K_M.gguf", "Qwen3.5-35B-A3B.mmproj-Q8_0.gguf"],
            ["mine.gguf", "MMPROJ-Qwen3.5-35B-A3B-F16.GGUF"],
        ] {
            assert_eq!(best(&pair), Some(pair[1]));
        }
    }

    #[test]
    fn another_models_tower_is_left_alone() {
        let [old, new] = ["Qwen3.5-35B-Q4_K.gguf", "Qwen3.6-35B-Q4_K.gguf"];
        let towers = ["mmproj-Qwen3.5-35B-Q8_0.gguf", "mmproj-Qwen3.6-35B-F16.gguf", "mmproj-F16.gguf"];
        assert_eq!(best(&[old, new, towers[0], towers[1], towers[2]]), Some(towers[0]));
        assert_eq!(best(&[old, new, towers[1]]), None);
        assert_eq!(best(&[old, "other/mmproj-F16.gguf", "._mmproj-F16.gguf", "mmproj-F16.gguf.1a.part"]), None);
    }
}
