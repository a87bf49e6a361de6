//! The command line, and the model that it describes.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use redlite_gguf::BlockType;
use redlite_synth::{Architecture, Head, Mix, Mtp, Size, Spec, TowerSpec, Yarn, vocabulary};

const EXAMPLES: &str = "Examples:
  twin 80b.gguf                        18 GiB, as Bartowski's IQ2_XXS of Qwen3-Next-80B
  twin q4km.gguf --mix q4km            45 GiB
  twin short.gguf --set layers=8       3 GiB, at full width
  twin oss.gguf --family gpt-oss       59 GiB, as ggml-org's MXFP4 file of gpt-oss-120b
  twin flash.gguf --family qwen4exp    62 GiB, as ISTA's Q2_0 file of Qwen3.8-Flash-Next
  twin ds.gguf --family deepseek4      81 GiB, as antirez's Q2 file of DeepSeek V4 Flash
  twin glm.gguf --family glm5-next     88 GiB, as his Q2 file of GLM-5.3-Flash, less its MTP block
  twin tiny.gguf --family qwen35moe --size tiny --mix every --layout mtp";

/// Write a twin of a published model: its tensors, types and sizes, with random weights
///
/// A twin costs as much to run as the real file, and llama.cpp loads it, so it serves for speed and for parity. It
/// writes nonsense. The same options give the same bytes.
#[derive(Parser)]
#[command(name = "twin", after_help = EXAMPLES, args_override_self = true)]
pub struct Options {
    /// The file to write
    pub out: PathBuf,
    /// qwen3next, qwen3moe, qwen35moe, granitemoe, qwen3, qwen35, gpt-oss, qwen4exp, deepseek4 or glm5-next
    #[arg(long, default_value = "qwen3next", value_parser = family)]
    family: Architecture,
    /// The dimensions to start from
    #[arg(long, default_value = "full")]
    size: Preset,
    /// Change a dimension; heads, kv_heads and ffn_width also take a list, which repeats over the layers
    #[arg(long, value_name = "NAME=N[,N...]", value_parser = pair)]
    set: Vec<(String, String)>,
    /// The matrices' types: target (or iq2xxs), q4km, alternating (the target's two sets of types, by turns),
    /// mxfp4-moe, ista, deepseek-q2, glm-q2, every, or one type, such as Q8_0 [default: that of the family's example,
    /// or else target]
    #[arg(long, value_parser = mix)]
    mix: Option<Mix>,
    /// Give a type to the matrices whose names contain TEXT; the first match counts
    #[arg(long = "type", value_name = "TEXT=TYPE", value_parser = pair)]
    types: Vec<(String, String)>,
    /// Other ways to store the model
    #[arg(long, value_delimiter = ',')]
    pub layout: Vec<Storage>,
    /// Write so many files, each on a thread of its own
    #[arg(long, value_name = "N", default_value_t = 1)]
    shards: u8,
    /// Stretch the context by this factor with YaRN
    #[arg(long, value_name = "FACTOR")]
    yarn: Option<f32>,
    /// Set one of the family's keys, such as rope.freq_base=5e6
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub key: Vec<(String, String)>,
    /// Take the BPE of this GGUF file, such as llama.cpp's models/ggml-vocab-qwen2.gguf [default: a small one]
    #[arg(long, value_name = "FILE")]
    pub vocabulary: Option<PathBuf>,
    /// A chat template in Jinja [default: ChatML with tools]
    #[arg(long, value_name = "FILE")]
    pub template: Option<PathBuf>,
    /// Seed of the weights
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Store the same weights as F32
    #[arg(long)]
    pub dequantize: bool,
    /// What to write
    #[arg(long, default_value = "model")]
    pub part: Part,
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// Qwen3-Next-80B-A3B, Qwen3-30B-A3B, Qwen3.5-35B-A3B, Granite 3.1 1B-A400M, Qwen3-8B, Qwen3.5-9B,
    /// gpt-oss-120b, Qwen3.8-Flash-Next, DeepSeek V4 Flash or GLM-5.3-Flash
    Full,
    /// Eight layers as wide as those of Qwen3.5-397B-A17B
    Wide,
    /// A few MiB, in which every matrix can have every type
    Tiny,
    /// Too narrow for most types
    Micro,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Storage {
    /// In three files
    Split,
    /// The embedding is also the head
    Tied,
    /// The head is a copy of the embedding
    Copied,
    /// One ssm_in tensor, as in early files of qwen3next
    SsmIn,
    /// Without the merged tensors, as in early files of qwen35
    Unmerged,
    /// With the merged tensors, as llama.cpp's converter now writes qwen4exp
    Merged,
    /// The experts' gate and up in one tensor
    GateUp,
    /// Attention's q, k and v in one tensor
    Qkv,
    /// Tensors at multiples of 4096 bytes
    Aligned,
    /// Tensors at multiples of 8 bytes
    Packed,
    /// With a multi-token-prediction block
    Mtp,
    /// With such a block counted, but not stored
    MtpCounted,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    /// The model
    Model,
    /// Its header and norms, in a sparse file of the full size
    Hollow,
    /// Its multi-token-prediction head alone
    Mtp,
    /// A control vector for it
    ControlVector,
    /// A vision tower for it, in F16 unless --mix names one type
    Tower,
    /// A tiny Granite checkpoint in safetensors, into the folder OUT, whatever the other options
    Checkpoint,
}

fn pair(text: &str) -> Result<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).context("it has no =")
}

fn family(name: &str) -> Result<Architecture> {
    Architecture::ALL.into_iter().find(|a| a.name() == name).context("no such family")
}

fn block_type(name: &str) -> Result<BlockType> {
    let names: Vec<_> = BlockType::ALL.iter().map(|kind| kind.name()).collect();
    let index = names.iter().position(|known| known.eq_ignore_ascii_case(name));
    index
        .map(|index| BlockType::ALL[index])
        .with_context(|| format!("{name} is none of the types {}", names.join(", ")))
}

fn mix(name: &str) -> Result<Mix> {
    Ok(match name {
        "target" | "iq2xxs" => Mix::Iq2Xxs,
        "q4km" => Mix::Q4KM,
        "alternating" => Mix::Target,
        "mxfp4-moe" => Mix::Mxfp4,
        "ista" => Mix::Ista,
        "deepseek-q2" => Mix::DeepSeekQ2,
        "glm-q2" => Mix::GlmQ2,
        "every" => Mix::Every,
        _ => Mix::All(block_type(name)?),
    })
}

impl Preset {
    fn size(self, family: Architecture) -> Size {
        match (self, family) {
            (Self::Full, Architecture::Qwen3Next) => Size::QWEN3_NEXT_80B,
            (Self::Full, Architecture::Qwen3Moe) => Size::QWEN3_30B,
            (Self::Full, Architecture::Qwen35Moe) => Size::QWEN3_5_35B,
            (Self::Full, Architecture::GraniteMoe) => Size::GRANITE_1B,
            (Self::Full, Architecture::Qwen3) => Size::QWEN3_8B,
            (Self::Full, Architecture::Qwen35) => Size::QWEN3_5_9B,
            (Self::Full, Architecture::GptOss) => Size::GPT_OSS_120B,
            (Self::Full, Architecture::Qwen4Exp) => Size::FLASH_NEXT,
            (Self::Full, Architecture::DeepSeek4) => Size::DEEPSEEK_V4_FLASH,
            (Self::Full, Architecture::Glm5Next) => Size::GLM_5_3_FLASH,
            (Self::Wide, _) => Size {
                layers: 8,
                hidden: 4096,
                heads: 32,
                value_heads: 64,
                expert_width: 1024,
                shared_width: 1024,
                vocab: 32_768,
                ..Size::QWEN3_NEXT_80B
            },
            (Self::Tiny, _) => Size { experts: 16, top_k: 4, ngram_dim: 64, vocab: 1024, ..Size::TINY },
            (Self::Micro, _) => {
                Size { layers: 4, hidden: 128, heads: 4, kv_heads: 2, key_heads: 2, value_heads: 6, ..Size::MICRO }
            }
        }
    }
}

impl Options {
    pub fn tower(&self, hidden: usize) -> TowerSpec {
        let is_full = matches!(self.size, Preset::Full | Preset::Wide);
        let tower = if is_full { TowerSpec::full(hidden) } else { TowerSpec::tiny(hidden) };
        TowerSpec {
            kind: if let Some(Mix::All(kind)) = self.mix { kind } else { tower.kind },
            seed: self.seed,
            ..tower
        }
    }

    pub fn spec(&self) -> Result<Spec> {
        let (architecture, size) = (self.family, self.size.size(self.family));
        let (mix, yarn) = match architecture {
            Architecture::GptOss => (Mix::Mxfp4, Some(Yarn::GPT_OSS)),
            Architecture::Qwen4Exp => (Mix::Ista, None),
            Architecture::DeepSeek4 => (Mix::DeepSeekQ2, Some(Yarn::DEEPSEEK_V4)),
            Architecture::Glm5Next => (Mix::GlmQ2, None),
            _ => (Mix::Iq2Xxs, None),
        };
        let (mix, seed) = (self.mix.unwrap_or(mix), self.seed);
        let mut spec = Spec { architecture, size, mix, yarn, seed, calibrated: true, ..Spec::qwen3next() };
        spec.layout.fused_ssm_in = architecture == Architecture::Qwen35;
        if matches!((self.size, architecture), (Preset::Full, Architecture::GraniteMoe)) {
            spec.layout.head = Head::Tied;
        }
        for (name, counts) in &self.set {
            set(&mut spec, name, counts).with_context(|| format!("--set {name}={counts}"))?;
        }
        check(&spec)?;
        for (text, kind) in &self.types {
            spec.types.push((text.clone().leak(), block_type(kind)?));
        }
        if let Some(factor) = self.yarn {
            ensure!((1.0..=1024.0).contains(&factor), "--yarn takes a factor from 1 to 1024");
            spec.yarn = Some(Yarn { factor, original_context: spec.size.context });
            spec.size.context = (spec.size.context as f32 * factor) as usize;
        }
        spec.layout.shards = self.shards.into();
        for storage in &self.layout {
            match storage {
                Storage::Split => spec.layout.shards = 3,
                Storage::Tied => spec.layout.head = Head::Tied,
                Storage::Copied => spec.layout.head = Head::Copied,
                Storage::SsmIn | Storage::Merged => spec.layout.fused_ssm_in = true,
                Storage::Unmerged => spec.layout.fused_ssm_in = false,
                Storage::GateUp => spec.layout.fused_gate_up = true,
                Storage::Qkv => ensure!(
                    matches!(spec.mix, Mix::All(_)) && spec.types.is_empty(),
                    "--layout qkv needs one type for all the matrices"
                ),
                Storage::Aligned => spec.layout.alignment = 4096,
                Storage::Packed => spec.layout.alignment = 8,
                Storage::Mtp => spec.layout.mtp = Mtp::Stored,
                Storage::MtpCounted => spec.layout.mtp = Mtp::Counted,
            }
        }
        Ok(spec)
    }
}

fn set(spec: &mut Spec, name: &str, counts: &str) -> Result<()> {
    let counts = counts.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
    let most = match name {
        "ngram_rows" => 1 << 25,
        "vocab" | "context" => 1 << 21,
        _ => 1 << 16,
    };
    ensure!(counts.iter().all(|count| (1..=most).contains(count)), "it must be from 1 to {most}");
    macro_rules! fields {
        ($whole:expr; $($field:ident)*) => { [$((stringify!($field), &mut $whole.$field)),*] };
    }
    let sizes = fields!(spec.size; layers attention_every hidden heads kv_heads head_dim window key_heads value_heads state_dim
        experts top_k expert_width shared_width ffn_width vocab context hyper_rank index_heads index_dim index_budget
        ngram_heads ngram_dim ngram_rows query_rank latent_dim output_groups output_rank leading_layers swiglu_limit);
    let names = sizes.each_ref().map(|(name, _)| *name).join(", ");
    let Some((_, size)) = sizes.into_iter().find(|(known, _)| *known == name) else {
        bail!("the dimensions are {names}");
    };
    *size = counts[0];
    match fields!(spec.per_layer; heads kv_heads ffn_width).into_iter().find(|(known, _)| *known == name) {
        Some((_, list)) => *list = if counts.len() > 1 { counts } else { Vec::new() },
        None => ensure!(counts.len() == 1, "it is the same in every layer"),
    }
    Ok(())
}

fn check(spec: &Spec) -> Result<()> {
    let Size { layers, key_heads, value_heads, experts, top_k, vocab, .. } = spec.size;
    let grouped = |size: Size| size.heads.is_multiple_of(size.kv_heads);
    ensure!((0..=layers).all(|layer| grouped(spec.size_of(layer))), "heads must be a multiple of kv_heads");
    ensure!(value_heads.is_multiple_of(key_heads), "value_heads must be a multiple of key_heads");
    let has_groups =
        spec.architecture != Architecture::DeepSeek4 || spec.size.heads.is_multiple_of(spec.size.output_groups);
    ensure!(has_groups, "heads must be a multiple of output_groups");
    ensure!(top_k <= experts, "top_k must be at most experts");
    ensure!(vocab >= vocabulary::SMALLEST, "vocab must be at least {}", vocabulary::SMALLEST);
    Ok(())
}
