//! Groups a repository's files into models, and picks the one that a name means.

use std::collections::BTreeMap;

use redlite_backend::Bytes;

use crate::{Error, Nearest, Remote, Result};

/// A file of a repository.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    /// Inside the repository.
    pub path: String,
    pub size: u64,
    /// The file's name in the Hugging Face cache: its SHA-256 if it is large, and its Git id if not. Empty for a
    /// file on this machine.
    pub id: String,
}

/// One GGUF model, or a companion to one: a file, or its shards in order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Variant {
    /// Its quantization or, where that is unclear or shared, its path without a shard's number and the extension.
    pub label: String,
    stem: String,
    shards: usize,
    /// A companion is never a choice: only its file's name means it.
    pub is_model: bool,
    pub files: Vec<Entry>,
}

impl Variant {
    pub fn is_whole(&self) -> bool {
        self.files.len() == self.shards
    }

    pub fn check_whole(&self, remote: &Remote) -> Result<()> {
        let missing = || Error::MissingShards { name: remote.with_quant(&self.label).to_string() };
        self.is_whole().then_some(()).ok_or_else(missing)
    }

    /// Whether a name spells this one out: by its label, its file, its folder, or its whole quantization.
    pub fn is_named(&self, remote: &Remote) -> bool {
        if let Some(folder) = wanted(remote).filter(|_| remote.is_open()) {
            return self.is_model && self.stem.get(..folder.len()).is_some_and(|s| s.eq_ignore_ascii_case(folder));
        }
        let quant = quant(&self.stem).filter(|_| self.is_model);
        let mut names = [&self.label, &self.stem, file_name(&self.stem)].into_iter().chain(quant);
        wanted(remote).map_or(self.is_model, |wanted| names.any(|name| wanted.eq_ignore_ascii_case(name)))
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.size))
    }
}

/// The GGUF models among some files, the smallest first.
pub(crate) fn group(mut files: Vec<Entry>) -> Vec<Variant> {
    files.sort_by(|a, b| a.path.cmp(&b.path));
    let mut by_stem = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        if let Some((stem, shards)) = stem_and_shards(&file.path) {
            by_stem.entry((stem.to_owned(), shards)).or_default().push(file);
        }
    }
    let quants: Vec<_> =
        by_stem.keys().map(|(stem, _)| quant(stem).filter(|_| is_model(stem)).map(str::to_owned)).collect();
    let is_unique = |quant: &String| quants.iter().flatten().filter(|other| *other == quant).count() == 1;
    let variants = by_stem.into_iter().zip(&quants).map(|(((stem, shards), files), quant)| Variant {
        label: quant.clone().filter(is_unique).unwrap_or_else(|| stem.clone()),
        is_model: is_model(&stem),
        stem,
        shards,
        files,
    });
    let mut variants: Vec<_> = variants.collect();
    variants.sort_by_key(Variant::bytes);
    variants
}

/// The one variant that a name means. Failing an exact match, `Q4_K_XL` also means `UD-Q4_K_XL`.
pub(crate) fn choose<'a>(variants: &'a [Variant], remote: &Remote) -> Result<&'a Variant> {
    let models = || variants.iter().filter(|variant| variant.is_model);
    let is_near = |variant: &&Variant| {
        let plain = quant(&variant.stem).and_then(|quant| Some(quant.split_once('-')?.1));
        plain.zip(wanted(remote)).is_some_and(|(plain, wanted)| plain.eq_ignore_ascii_case(wanted))
    };
    let is_file = |variant: &&Variant| wanted(remote).is_some_and(|wanted| variant.stem.eq_ignore_ascii_case(wanted));
    let nearest_first: [Vec<_>; 3] = [
        variants.iter().filter(is_file).collect(),
        variants.iter().filter(|variant| variant.is_named(remote)).collect(),
        models().filter(is_near).collect(),
    ];
    let found = nearest_first.into_iter().find(|found| !found.is_empty()).unwrap_or_default();
    let (problem, choices) = match found[..] {
        [only] => return Ok(only),
        [] => ("there is no such quantization", models().collect()),
        _ => ("there are several quantizations", found),
    };
    Err(unclear(remote, problem, choices))
}

/// The error that lists what a name might have meant.
pub(crate) fn unclear(remote: &Remote, problem: &'static str, choices: Vec<&Variant>) -> Error {
    let labels = choices.iter().map(|variant| variant.label.clone());
    let typed = wanted(remote).filter(|_| choices.len() > 1 && !choices.iter().any(|variant| variant.is_named(remote)));
    let nearest = typed.map(|typed| Nearest::among(typed, labels)).unwrap_or_default();
    let choices = choices.iter().map(|variant| format!("{} ({})", variant.label, Bytes(variant.bytes()))).collect();
    Error::Choose { name: remote.to_string(), repo: remote.repository().to_string(), problem, choices, nearest }
}

fn wanted(remote: &Remote) -> Option<&str> {
    remote.quant.as_deref().map(|name| stem_and_shards(name).map_or(name, |(stem, _)| stem))
}

/// Vision projectors, importance matrices and draft models are GGUF files too. `MTP` or `imatrix` in the middle of a
/// name describes a whole model.
pub(crate) fn is_model(stem: &str) -> bool {
    let (path, name) = (stem.to_ascii_lowercase(), file_name(stem).to_ascii_lowercase());
    let is_companion = |word| ["dflash", "dspark", "eagle3", "draft", "projector"].contains(&word);
    !(path.split(['/', '-', '_', '.']).any(is_companion)
        || path.contains("mmproj")
        || ["mtp-", "mtp_", "mtp.", "imatrix"].iter().any(|start| name.starts_with(start))
        || path.starts_with("mtp/")
        || name.ends_with("imatrix"))
}

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// For a GGUF file, its path without `-00001-of-00003.gguf`, and how many shards it has.
pub(crate) fn stem_and_shards(path: &str) -> Option<(&str, usize)> {
    let (stem, _) = path.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))?;
    let split = || {
        let (numbered, count) = stem.rsplit_once("-of-")?;
        let (stem, number) = numbered.rsplit_once('-')?;
        number.parse::<usize>().and(count.parse()).ok().map(|count| (stem, count))
    };
    split().or(Some((stem, 1)))
}

/// The last word of a file's name that is a quantization, with a `UD-` before it.
pub(crate) fn quant(stem: &str) -> Option<&str> {
    let name = file_name(stem);
    let is_quant = |word: &str| {
        let (letters, rest) = word.split_at(word.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
        !rest.is_empty()
            && ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"].iter().any(|q| q.eq_ignore_ascii_case(letters))
    };
    let word = name.rsplit(['-', '.']).find(|word| is_quant(word))?;
    let start = name.rfind(word)?;
    let first = name[..start].to_ascii_uppercase().strip_suffix("UD-").map_or(start, str::len);
    Some(&name[first..start + word.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(name: &str) -> std::result::Result<Vec<String>, String> {
        let paths = [
            "README.md",
            "Qwen3-A3B-Q4_K_M.gguf",
            "Qwen3-A3B-Q4_K.gguf",
            "Qwen3-A3B-UD-Q2_K_XL.gguf",
            "Qwen3-A3B.i1-IQ2_XXS.gguf",
            "Qwen3-A3B-MXFP4_MOE.gguf",
            "Qwen3-A3B-imatrix.gguf",
            "mmproj-BF16.gguf",
            "BF16/Qwen3-A3B-BF16-00002-of-00002.gguf",
            "BF16/Qwen3-A3B-BF16-00001-of-00002.gguf",
            "dflash-Qwen3-A3B-Q4_K.gguf",
            "Qwen3-A3B-Eagle3-Q4_K.gguf",
            "MTP/Qwen3-A3B-Q4_K.gguf",
            "Qwen3-A3B-MTP-Q5_K.gguf",
            "a-Q8_0.gguf",
            "b-Q8_0.gguf",
        ];
        let variants = group(paths.map(|path| Entry { path: path.into(), size: 1, id: String::new() }).into());
        let variant = choose(&variants, &Remote::parse(name).unwrap()).map_err(|error| error.to_string())?;
        Ok(variant.files.iter().map(|file| file.path.clone()).collect())
    }

    #[test]
    fn a_quantization_means_one_model() {
        assert_eq!(chosen("o/r:q4_k").unwrap(), ["Qwen3-A3B-Q4_K.gguf"]);
        assert_eq!(chosen("o/r:Q2_K_XL").unwrap(), ["Qwen3-A3B-UD-Q2_K_XL.gguf"]);
        assert_eq!(chosen("o/r:UD-Q2_K_XL").unwrap(), ["Qwen3-A3B-UD-Q2_K_XL.gguf"]);
        assert_eq!(chosen("o/r:IQ2_XXS").unwrap(), ["Qwen3-A3B.i1-IQ2_XXS.gguf"]);
        assert_eq!(chosen("o/r:b-Q8_0.gguf").unwrap(), ["b-Q8_0.gguf"]);
        assert_eq!(chosen("o/r:Q5_K").unwrap(), ["Qwen3-A3B-MTP-Q5_K.gguf"]);
        assert_eq!(chosen("o/r:dflash-Qwen3-A3B-Q4_K").unwrap(), ["dflash-Qwen3-A3B-Q4_K.gguf"]);
        let shards = ["BF16/Qwen3-A3B-BF16-00001-of-00002.gguf", "BF16/Qwen3-A3B-BF16-00002-of-00002.gguf"];
        assert_eq!(chosen("o/r:bf16").unwrap(), shards);
        assert_eq!(chosen("hf.co/o/r/tree/main/BF16").unwrap(), shards);
        assert_eq!(chosen(&format!("hf.co/o/r/blob/main/{}", shards[1])).unwrap(), shards);
    }

    #[test]
    fn an_unclear_name_lists_the_choices() {
        assert!(chosen("o/r:Q8_0").unwrap_err().ends_with("from: a-Q8_0 (1 B), b-Q8_0 (1 B)"));
        assert!(chosen("o/r:q4km").unwrap_err().ends_with("; did you mean Q4_K_M?"));
        for name in ["o/r", "o/r:Q4"] {
            let message = chosen(name).unwrap_err();
            assert!(message.contains("MXFP4_MOE (1 B)") && message.contains("BF16 (2 B)"), "{message}");
            assert!(["imatrix", "mmproj", "dflash"].iter().all(|word| !message.contains(word)), "{message}");
        }
    }
}
