//! Writes a few layers of a published model at full width, with random weights, to time against other runtimes.
//!
//! `cargo run --example write_full_width OUT.gguf qwen3moe|qwen35moe iq2|q4 LAYERS [mtp]`
//!
//! The vocabulary shrinks with the layers, so that the head keeps its share of the work.

use std::env;
use std::error::Error;

use redlite_gguf::BlockType;
use redlite_synth::{Architecture, Mix, Mtp, Size, Spec};

const QWEN3_30B_A3B: Size = Size {
    layers: 48,
    heads: 32,
    kv_heads: 4,
    head_dim: 128,
    experts: 128,
    top_k: 8,
    expert_width: 768,
    vocab: 151_936,
    context: 262_144,
    ..Size::WIDE
};
const QWEN3_5_35B_A3B: Size =
    Size { layers: 40, attention_every: 4, experts: 256, top_k: 8, vocab: 248_320, context: 262_144, ..Size::WIDE };

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [out, architecture, types, layers, rest @ ..] = &arguments[..] else {
        return Err("give OUT.gguf, an architecture, the types and the number of layers".into());
    };
    let (architecture, whole) = match architecture.as_str() {
        "qwen3moe" => (Architecture::Qwen3Moe, QWEN3_30B_A3B),
        "qwen35moe" => (Architecture::Qwen35Moe, QWEN3_5_35B_A3B),
        _ => return Err("the architecture is qwen3moe or qwen35moe".into()),
    };
    let (mix, types) = match types.as_str() {
        "iq2" => (Mix::Target, Vec::new()),
        "q4" => (Mix::All(BlockType::Q4_K), vec![("attn_output", BlockType::Q4_K), ("output", BlockType::Q6_K)]),
        _ => return Err("the types are iq2 or q4".into()),
    };
    let layers: usize = layers.parse()?;
    let size = Size { layers, vocab: (whole.vocab * layers / whole.layers).next_multiple_of(256), ..whole };
    let mut spec = Spec { architecture, size, mix, types, ..Spec::qwen3next() };
    spec.layout.mtp = if rest == ["mtp"] { Mtp::Stored } else { Mtp::Absent };
    Ok(spec.draft().write(out.as_ref()).map(drop)?)
}
