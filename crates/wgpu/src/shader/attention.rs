//! The constants of the kernels of attention.

use redlite_backend::{PAGE_TOKENS, ring_pages};
use redlite_model::{Attention, RopePairs};

use crate::kernel::{Variant, sliding_rounds};
use crate::pages::PageFormat;
use crate::scratch::{Scratch, Turns};
use crate::wgsl::Constants;

/// For tokens that see all their keys, or if it `chooses` for those that see what the indexer has listed.
pub fn add(attention: &Attention, scratch: &Scratch, variant: Variant, chooses: bool, constants: &mut Constants) {
    let (shape, indexer) = (attention.shape, attention.indexer.as_ref().map(|indexer| indexer.shape));
    let (page, chooses) = (PageFormat::new(attention, variant.kv), chooses && indexer.is_some());
    let (starts, together) = (page.starts(), variant.heads_together(&shape, chooses));
    constants.integers(&[
        ("HEADS", shape.heads),
        ("KV_HEADS", shape.kv_heads),
        ("HEAD_DIM", shape.head_dim),
        ("STRIDE", Scratch::attention_stride(attention)),
        ("TOGETHER", together),
        ("ROPE_DIMS", shape.rope.dims),
        ("TURNS", scratch.turns_of(Turns { rope: shape.rope, group: 1 })),
        ("UNIT_WORDS", page.unit_words()),
        ("HEAD_WORDS", starts[1] / shape.kv_heads),
        ("PAGE_WORDS", page.words()),
        ("WINDOW", shape.window.unwrap_or(0)),
        ("RING", ring_pages(shape.window.unwrap_or(0)) * PAGE_TOKENS),
        ("GROUP", indexer.map_or(1, |indexer| indexer.group)),
        ("TOP_GROUPS", indexer.map_or(0, |indexer| indexer.top_k)),
        ("CHOSEN_GROUPS", scratch.chosen_groups),
    ]);
    constants.floats(&[("SCORE_SCALE", shape.score_scale)]);
    constants.flags(&[
        ("ROPE_ADJACENT", shape.rope.pairs == RopePairs::Adjacent),
        ("IS_GATED", attention.gate.is_some()),
        ("SEES_CHOSEN", chooses),
    ]);
    if let Some(rounds) = sliding_rounds(attention) {
        constants.integers(&[("ROUNDS", rounds)]);
    }
    if let Some(indexer) = indexer {
        constants.integers(&[
            ("INDEX_HEADS", indexer.heads),
            ("INDEX_DIM", indexer.dim),
            ("RAW_KEYS", starts[2]),
            ("GROUP_KEYS", starts[3]),
            ("GROUP_TURNS", scratch.turns_of(Turns { rope: shape.rope, group: indexer.group })),
            ("GROUP_SCORES", scratch.group_scores),
        ]);
    }
}
