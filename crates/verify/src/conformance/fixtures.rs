//! The models of the cases. Most are narrow and of one type, so that a software GPU has few kernels to compile.

use redlite_gguf::BlockType;
use redlite_model::{ControlVector, Model};
use redlite_oracle::{Oracle, narrow};
use redlite_synth::{Mix, PerLayer, Size, Spec};

use crate::Result;
use crate::harness::{open, written};

/// One layer of each kind.
pub const MICRO: Size = Size { context: 512, ..Size::MICRO };
/// Two of each, with heads that flash attention takes, and value heads whose order matters.
pub const SMALL: Size = Size { layers: 4, head_dim: 64, key_heads: 2, value_heads: 4, ..MICRO };

/// A Qwen3-Next in Q8_0.
pub fn hybrid(size: Size) -> Spec {
    Spec { size, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }
}

/// A dense Qwen3.5 in Q8_0.
pub fn dense(size: Size) -> Spec {
    Spec { size, ..Spec::qwen35() }
}

/// A size at which every token uses every expert, so that rounding cannot change the choice.
pub fn steady(size: Size) -> Size {
    Size { experts: size.top_k, ..size }
}

/// A model whose blocks have shapes of their own. The largest is neither the first nor the last.
pub fn uneven(spec: Spec) -> Spec {
    let per_layer = PerLayer { heads: vec![2, 6, 4], kv_heads: vec![1, 3, 2], ffn_width: vec![96, 288, 32] };
    Spec { per_layer, ..spec }
}

pub fn steered(spec: &Spec, scale: f32) -> Result<Model> {
    let file = written(&spec.control_vector())?;
    Ok(open(&spec.draft())?.steered(&ControlVector { scale, ..ControlVector::new(file.path()) })?)
}

/// What the residual stream starts as for these tokens.
pub fn embeddings(model: &Model, tokens: &[u32]) -> Result<Vec<f32>> {
    let rows = tokens.iter().map(|&token| Ok(narrow(&Oracle::new(model).embed(token)?)));
    Ok(rows.collect::<Result<Vec<_>>>()?.concat())
}
