//! Keys that change llama.cpp's arithmetic without adding a tensor, and that are obeyed in part or not at all.

use redlite_gguf::Value;

use crate::directory::Directory;

const SECTIONS: &str = "rope.dimension_sections";

fn has_sections(directory: &Directory) -> bool {
    ["qwen35.", "qwen35moe.", "qwen4exp."].contains(&directory.key("").as_str())
}

/// As in [`Rope::sections`](crate::Rope::sections).
pub(super) fn sections(directory: &Directory) -> [usize; 2] {
    let listed = directory.file.metadata().i32s(&directory.key(SECTIONS)).filter(|_| has_sections(directory));
    [1, 2].map(|axis| listed.and_then(|listed| usize::try_from(*listed.get(axis)?).ok()).unwrap_or(0))
}

/// Records a problem for each such key whose value is not the neutral one.
pub(super) fn refuse_unknown_arithmetic(directory: &Directory) {
    let (metadata, prefix) = (directory.file.metadata(), directory.key(""));
    let own = |key: &str| metadata.get(&directory.key(key));
    // Without a type, a factor scales linearly.
    let scaling = metadata.str(&directory.key("rope.scaling.type")).unwrap_or("linear");
    for (key, value) in metadata.iter() {
        let is_false = *value == Value::Bool(false);
        let (what, is_neutral) = match key.strip_prefix(&prefix) {
            _ if key.starts_with("prism.hadamard.") => ("weights under a Hadamard transform".into(), is_false),
            Some("attention.causal") => ("attention to later tokens".into(), !is_false),
            Some("norm_top_k_prob") => ("experts' weights that do not sum to 1".into(), !is_false),
            Some("rope.freq_base_swa") => ("another RoPE in windows".into(), Some(value) == own("rope.freq_base")),
            Some("expert_group_count") => {
                let used = own("expert_group_used_count").and_then(Value::as_u64).unwrap_or(0);
                ("routing by groups of experts".into(), value.as_u64().is_some_and(|groups| groups <= used.max(1)))
            }
            Some("rope.scale_linear") if own("rope.scaling.factor").is_some() => continue,
            Some("rope.scaling.factor")
                if scaling == "yarn" && value.as_f32().is_some_and(|f| f > 1.0 && f.is_finite()) =>
            {
                continue;
            }
            Some("rope.scaling.factor" | "rope.scale_linear") => {
                (format!("RoPE scaling {scaling:?}"), scaling == "none" || matches!(value.as_f32(), Some(0.0 | 1.0)))
            }
            Some("rope.scaling.attn_factor") => ("a factor on rotated heads".into(), value.as_f32() == Some(1.0)),
            // Granite's files use it as a switch for the rotation as a whole.
            Some("rope.scaling.finetuned") if prefix.starts_with("granite") => {
                ("attention without RoPE".into(), !is_false)
            }
            Some(SECTIONS) if has_sections(directory) => {
                let pairs =
                    own("rope.dimension_count").and_then(Value::as_u64).map_or(i64::MAX, |dims| dims as i64 / 2);
                ("dimensions that do not turn in text".into(), metadata.i32s(key).is_some_and(|s| all_turn(s, pairs)))
            }
            _ => continue,
        };
        directory.require(is_neutral, || {
            format!("the key {key} asks for {what}, which is not supported; use a file without it")
        });
    }
}

/// Pairs go to time, height and width in turn while those sections last. Any other gets position 0 in text.
fn all_turn(sections: &[i32], pairs: i64) -> bool {
    /// More than any head has.
    const MOST_PAIRS: i64 = 256;
    let cycle = sections.iter().map(|&count| i64::from(count)).sum::<i64>();
    let lasts = |pair: i64| sections.get(pair as usize % 3).is_some_and(|&count| pair < 3 * i64::from(count));
    (0..cycle.min(pairs).min(MOST_PAIRS)).all(lasts)
}
