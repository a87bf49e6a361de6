//! Options that several commands share.

mod answer;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use redlite_engine::{Resources, Speculation, StateDir};
use redlite_model::ControlVector;

pub use answer::{AnswerOptions, Tuning};

/// The model of commands that need none named.
pub const DEFAULT_MODEL: &str = "qwen3-next";

/// The largest picture that the models were trained with.
const MOST_PICTURE_TOKENS: i64 = 16_384;

/// The help of every MODEL argument.
pub const MODEL_HELP: &str = "A GGUF file, owner/repo[:QUANT] on Hugging Face or a link to it, a name from `redlite list`, or qwen3-next, qwen3-coder-next, qwen3.8-flash-next, gpt-oss-20b, gpt-oss-120b or granite";

/// The options of every command that runs a model.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Model options", about = None, long_about = None)]
pub struct ModelOptions {
    /// Where to compute
    #[arg(long, value_parser = ["auto", "cpu", "cuda", "wgpu"], default_value = "auto", ignore_case = true)]
    pub backend: String,
    /// Compute threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Ceiling on all host memory, such as 6GiB or 6G [default: what is free, less a margin]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// Ceiling on device memory [default: what is free, less a margin]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub vram: Option<u64>,
    /// Size of the expert cache on the device that computes [default: what is left of the budget]
    #[arg(long, value_name = "N")]
    pub cache_mib: Option<u32>,
    /// Tokens in a conversation, such as 32768 or 32k [default: the most that the model and the budget allow]
    #[arg(long, value_name = "N", value_parser = context)]
    pub context: Option<NonZeroUsize>,
    /// F32 activations and KV cache, for checking
    #[arg(long)]
    pub exact: bool,
    /// How the KV cache is held; q8 takes about half the memory [default: f16]
    #[arg(long, value_name = "TYPE", value_enum, ignore_case = true, conflicts_with = "exact")]
    kv: Option<Kv>,
    /// Steer with one of llama.cpp's control vectors, times SCALE; repeat it for more
    #[arg(long, alias = "control-vector-scaled", value_name = "FILE[:SCALE]", value_parser = control_vector)]
    control_vector: Vec<ControlVector>,
    /// Steer only after these layers, counted from 0 [default: all]
    #[arg(long, num_args = 2, value_names = ["FIRST", "LAST"], requires = "control_vector", action = clap::ArgAction::Set)]
    control_vector_layer_range: Vec<usize>,
    /// The model's multi-token-prediction head, if it has a file of its own
    #[arg(long, value_name = "FILE")]
    pub mtp: Option<PathBuf>,
    /// The vision tower's file; of several models, the first one's [default: that beside the model]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Read no pictures, and download no vision tower
    #[arg(long, alias = "no-mmproj-auto", conflicts_with = "mmproj")]
    pub no_mmproj: bool,
    /// Enlarge a picture to at least this many tokens, of 32×32 pixels each [default: 64]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MOST_PICTURE_TOKENS))]
    pub image_min_tokens: Option<u16>,
    /// Shrink a picture to at most this many tokens [default: 4096]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MOST_PICTURE_TOKENS))]
    pub image_max_tokens: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Kv {
    F16,
    #[value(alias = "q8_0")]
    Q8,
}

/// A file whose own name ends like a scale wins over that reading.
fn control_vector(text: &str) -> Result<ControlVector, String> {
    let scaled =
        text.rsplit_once(':').filter(|(_, scale)| !scale.contains('/') && !std::path::Path::new(text).exists());
    match scaled {
        Some((path, scale)) => {
            Ok(ControlVector { scale: number(scale, |_| true, " after the colon")?, ..ControlVector::new(path) })
        }
        None => Ok(ControlVector::new(text)),
    }
}

impl ModelOptions {
    pub fn resources(&self) -> Resources {
        Resources {
            backend: Some(self.backend.to_ascii_lowercase()).filter(|name| name != "auto"),
            threads: self.threads.map(usize::from),
            memory: self.memory,
            vram: self.vram,
            cache: self.cache_mib.map(|mib| u64::from(mib) << 20),
            context: self.context.map(usize::from),
            exact: self.exact,
            kv8: self.kv == Some(Kv::Q8),
            ..Resources::default()
        }
    }

    /// Whether the vision tower is to be looked for.
    pub fn finds_tower(&self) -> bool {
        self.mmproj.is_none() && !self.no_mmproj
    }

    /// The same for a model that is not the first.
    pub fn without_mmproj_file(&self) -> Self {
        Self { mmproj: None, ..self.clone() }
    }

    pub fn control_vectors(&self) -> impl Iterator<Item = ControlVector> {
        self.control_vector.iter().cloned().map(|vector| match self.control_vector_layer_range[..] {
            [first, last] => ControlVector { layers: first..=last, ..vector },
            _ => vector,
        })
    }
}

/// `--speculate`.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct SpeculationOption {
    /// Check several drafted tokens at once, which changes only the speed; auto does while that pays
    #[arg(long, value_name = "HOW", value_enum, default_value_t, ignore_case = true)]
    speculate: Speculate,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Speculate {
    #[default]
    Auto,
    Off,
    Lookup,
    Mtp,
}

impl SpeculationOption {
    pub fn chosen(&self) -> Speculation {
        match self.speculate {
            Speculate::Auto => Speculation::Auto,
            Speculate::Off => Speculation::Off,
            Speculate::Lookup => Speculation::Lookup,
            Speculate::Mtp => Speculation::Mtp,
        }
    }
}

/// The option of a command that has this name or alias.
pub fn find<'a>(command: &'a clap::Command, name: &str) -> Option<&'a clap::Arg> {
    let is_this =
        |arg: &&clap::Arg| arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name));
    command.get_arguments().find(is_this)
}

fn number(text: &str, fits: fn(f32) -> bool, expected: &str) -> Result<f32, String> {
    text.parse().ok().filter(|&x: &f32| x.is_finite() && fits(x)).ok_or_else(|| format!("give a number{expected}"))
}

/// The options of commands that can keep conversations' state on disk.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct StateOptions {
    /// Keep conversations' state in this folder, so that they resume after a restart
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The most that the state folder may hold
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "8GiB", requires = "state_dir")]
    state_limit: u64,
}

impl StateOptions {
    pub fn state_dir(&self) -> Option<StateDir> {
        self.state_dir.clone().map(|path| StateDir { path, limit: self.state_limit })
    }
}

/// A count of tokens, in which `k` is 1,024 as in models' names.
fn parse_tokens(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let scaled =
        [('k', 1 << 10), ('m', 1 << 20)].into_iter().find_map(|(unit, times)| Some((text.strip_suffix(unit)?, times)));
    let (number, times) = scaled.unwrap_or((&text, 1));
    number
        .parse()
        .ok()
        .and_then(|count: usize| count.checked_mul(times))
        .ok_or("give a count, such as 32768 or 32k".into())
}

fn context(text: &str) -> Result<NonZeroUsize, String> {
    NonZeroUsize::new(parse_tokens(text)?).ok_or("give 1 or more, or leave it out for the most that fits".into())
}

/// A number and a unit. Units are binary however they are spelt, as memory is sold and limited.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let shift = match unit {
        "b" => Some(0),
        // A count of bytes is plain to see; a small bare number is more likely a forgotten unit.
        "" if number.is_some_and(|bytes| bytes >= f64::from(1 << 20)) => Some(0),
        "k" | "kb" | "ki" | "kib" => Some(10),
        "m" | "mb" | "mi" | "mib" => Some(20),
        "g" | "gb" | "gi" | "gib" => Some(30),
        "t" | "tb" | "ti" | "tib" => Some(40),
        _ => None,
    };
    let bytes = number.zip(shift).map(|(number, shift)| (number * (1u64 << shift) as f64) as u64);
    bytes.ok_or_else(|| "give a number and a unit, such as 6GiB, 1.5G or 512MiB".to_owned())
}

#[cfg(test)]
mod tests {
    use super::{parse_size, parse_tokens};

    #[test]
    fn a_thousand_tokens_are_1024() {
        assert_eq!(["32k", "32K", "32768", "1m"].map(parse_tokens), [32768, 32768, 32768, 1 << 20].map(Ok));
        assert!(["", "k", "-1", "32kb", "1.5k", "99999999999999999m"].iter().all(|text| parse_tokens(text).is_err()));
    }

    #[test]
    fn sizes_are_binary_in_any_spelling() {
        for text in ["6GiB", "6G", "6 gb", "6Gi", "6144MiB", " 6.0g ", "6442450944"] {
            assert_eq!(parse_size(text), Ok(6 << 30), "{text}");
        }
        for text in ["", "6", "G", "-1G", "6 parsecs", "1,5G", "nan", "inf"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
