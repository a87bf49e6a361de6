//! Writes a tiny F32 model in some layout, and prints the paths of its files. `checks/` gives them to llama.cpp.
//!
//! `cargo run --example write_model OUT.gguf ARCHITECTURE [split|tied|copied|ssm-in|gate-up|aligned|mtp|…]…`
//!
//! With `mtp-file` or `control-vector` last, it writes that companion of the model. With `checkpoint`
//! for the architecture, it writes a Granite checkpoint into the folder OUT.

use std::env;
use std::error::Error;

use redlite_gguf::BlockType;
use redlite_synth::checkpoint::Checkpoint;
use redlite_synth::{Architecture, Head, Mix, Mtp, Size, Spec};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [out, architecture, words @ ..] = &arguments[..] else {
        return Err("give OUT.gguf and an architecture".into());
    };
    if architecture == "checkpoint" {
        return Ok(Checkpoint::granitemoe().write(out.as_ref())?);
    }
    let architecture = Architecture::ALL
        .into_iter()
        .chain(Architecture::DENSE)
        .find(|a| a.name() == architecture)
        .ok_or("unknown architecture")?;
    let size =
        Size { layers: 4, attention_every: 2, key_heads: 2, value_heads: 6, heads: 4, kv_heads: 2, ..Size::MICRO };
    let size = Size { hidden: size.heads * size.head_dim, ..size };
    let mut spec = Spec { architecture, size, mix: Mix::All(BlockType::F32), ..Spec::qwen3next() };
    for word in words {
        match word.as_str() {
            "split" => spec.layout.shards = 3,
            "tied" => spec.layout.head = Head::Tied,
            "copied" => spec.layout.head = Head::Copied,
            "ssm-in" => spec.layout.fused_ssm_in = true,
            "gate-up" => spec.layout.fused_gate_up = true,
            "aligned" => spec.layout.alignment = 4096,
            "packed" => spec.layout.alignment = 8,
            "yarn" => spec.yarn = Some(redlite_synth::Yarn { factor: 4.0, original_context: 32 }),
            "mtp" => spec.layout.mtp = Mtp::Stored,
            "mtp-counted" => spec.layout.mtp = Mtp::Counted,
            "coder" | "qkv" | "mtp-file" | "control-vector" => {}
            _ => return Err(format!("unknown word {word:?}").into()),
        }
    }
    let mut draft = match words.last().map(String::as_str) {
        Some("mtp-file") => spec.mtp_file(),
        Some("control-vector") => spec.control_vector(),
        _ => spec.draft(),
    };
    if words.iter().any(|word| word == "coder") {
        // Qwen3-Coder-Next computes as Qwen3-Next does, but for this.
        draft.set("rope.freq_base", 5e6f32);
    }
    if words.iter().any(|word| word == "qkv") {
        draft.fuse_attention();
    }
    draft.write(out.as_ref())?.iter().for_each(|path| println!("{}", path.display()));
    Ok(())
}
