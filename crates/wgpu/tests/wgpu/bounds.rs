//! With `REDLITE_CHECK_BOUNDS` set, every test fails if a kernel indexes a buffer or workgroup memory out of bounds.
//!
//! wgpu's own checks only make such an access harmless. So each index is also wrapped in a function that spoils the
//! count of passes, and the step then ends in an error.

use crate::*;

const WITHIN: &str = "
fn within(index: u32, len: u32) -> u32 {
    if index >= len { ints[TICKS] = 0x80000000u; }
    return index;
}
";

pub fn check(backend: &mut Wgpu) {
    backend.check_bounds();
    backend.edit_kernels(|_, source| guarded(&source));
}

/// The name and length of an array that a line declares for a whole module.
fn array(line: &str) -> Option<(&str, String)> {
    let (space, rest) = line.split_once("var<")?.1.split_once("> ")?;
    let (name, kind) = rest.split_once(": array<")?;
    match space {
        "workgroup" | "private" => Some((name, format!("u32({})", kind.split_once(", ")?.1.strip_suffix(">;")?))),
        _ => Some((name, format!("arrayLength(&{name})"))),
    }
}

fn guarded(source: &str) -> String {
    let (arrays, mut text, mut open) = (Vec::from_iter(source.lines().filter_map(array)), String::new(), Vec::new());
    for character in source.chars() {
        match character {
            '[' => {
                let name = text.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next();
                let len = arrays.iter().find(|array| Some(array.0) == name).map(|array| &array.1);
                text += if len.is_some() { "[within(" } else { "[" };
                open.push(len);
            }
            ']' => text += &open.pop().flatten().map_or("]".into(), |len| format!(", {len})]")),
            _ => text.push(character),
        }
    }
    text + WITHIN
}

#[test]
#[ignore = "compiles many kernels"]
fn an_index_out_of_bounds_is_an_error() {
    if skipped() {
        return;
    }
    let model = open(&Spec { size: Size { layers: 1, ..Size::MICRO }, ..Spec::qwen3() });
    // Neither changes a result.
    let in_a_buffer: Edit =
        |_, source| guarded(&source.replace("var bits = 0u;", "var bits = tables[1u << 24u] & 0u;"));
    let in_a_workgroup: Edit =
        |_, source| guarded(&source.replace("var bits = 0u;", "var bits = u32(addends[id.x + 256u]) & 0u;"));
    let none: Edit = |_, source| guarded(&source);
    for (edit, passes) in [(none, true), (in_a_buffer, false), (in_a_workgroup, false)] {
        let mut backend = load(&model, &options(true));
        backend.check_bounds();
        backend.edit_kernels(edit);
        let outcome = logits(&mut backend, &model, &[1], 1);
        assert!(if passes { outcome.is_ok() } else { matches!(outcome, Err(Error::Device { .. })) }, "{outcome:?}");
    }
}
