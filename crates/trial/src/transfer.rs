//! What the oracle keeps of a block, in the layout in which backends transfer it.

use std::borrow::Cow;

use redlite_backend::{PAGE_TOKENS, Tape, Tapes, page_parts, ring_pages};
use redlite_model::{LatentAttention, Op};
use redlite_oracle::{BlockState, Latents};

/// Its numbers in a state, in the parts that are judged apart. None if it has nothing there.
pub fn in_state(op: &Op, kept: &BlockState) -> Vec<Vec<f64>> {
    match (op, kept) {
        (_, BlockState::Recurrent(state)) => vec![state.history.clone(), state.matrices.clone()],
        (_, BlockState::NGrams(recent)) => vec![recent.history.clone()],
        (Op::Attention(attention), BlockState::Attention(cache)) => {
            let Some(window) = attention.shape.window else { return Vec::new() };
            let half = PAGE_TOKENS * attention.shape.kv_width();
            let mut ring = vec![vec![0.0; half]; 2 * ring_pages(window)];
            for (side, all) in [&cache.keys, &cache.values].into_iter().enumerate() {
                for (page, numbers) in all.chunks(half).enumerate() {
                    ring[2 * (page % ring_pages(window)) + side][..numbers.len()].copy_from_slice(numbers);
                }
            }
            vec![ring.concat()]
        }
        (Op::Latent(attention), BlockState::Latent(kept)) => {
            let ring = |(tape, all): (Tape, Cow<[f64]>)| {
                let mut ring = vec![0.0; tape.rows * tape.width];
                for (position, row) in all.chunks(tape.width).enumerate().rev().take(tape.rows) {
                    ring[tape.at(position) - tape.start..][..tape.width].copy_from_slice(row);
                }
                ring
            };
            on_tapes(attention, kept).into_iter().filter(|(tape, _)| !tape.is_paged).map(ring).collect()
        }
        _ => Vec::new(),
    }
}

/// Its rows in a page and their width, and the numbers of all the tokens so far.
pub type PagedPart<'a> = ((usize, usize), Cow<'a, [f64]>);

/// Its numbers in the pages, in parts.
pub fn in_pages<'a>(op: &Op, kept: &'a BlockState) -> Vec<PagedPart<'a>> {
    match (op, kept) {
        (Op::Attention(attention), BlockState::Attention(cache)) if attention.shape.window.is_none() => {
            page_parts(attention)
                .into_iter()
                .zip([&cache.keys[..], &cache.values, &cache.raw_keys, &cache.group_keys].map(Cow::from))
                .collect()
        }
        (Op::Latent(attention), BlockState::Latent(kept)) => {
            let paged = on_tapes(attention, kept).into_iter().filter(|(tape, _)| tape.is_paged);
            paged.map(|(tape, all)| ((tape.rows, tape.width), all)).collect()
        }
        _ => Vec::new(),
    }
}

/// Each tape, in order, with all the rows that have been written to it.
fn on_tapes<'a>(attention: &LatentAttention, kept: &'a Latents) -> Vec<(Tape, Cow<'a, [f64]>)> {
    let (tapes, tokens) = (Tapes::new(attention), kept.latents.len() / attention.shape.dim);
    let mut all = vec![(tapes.latents, Cow::from(&kept.latents))];
    for ((compressor, tapes), pooled) in attention.compressors().into_iter().zip(tapes.compressors).zip(&kept.pooled) {
        let (Some(compressor), Some(tapes)) = (compressor, tapes) else { continue };
        let Tape { width, every, .. } = tapes.rows;
        let (mut rows, apart) = (vec![0.0; tokens / every * width], compressor.shape.group / every);
        for (into, row) in rows.chunks_mut(width).skip(apart - 1).step_by(apart).zip(pooled.rows.chunks(width)) {
            into.copy_from_slice(row);
        }
        all.extend([(tapes.inputs, Cow::from(&pooled.inputs)), (tapes.rows, rows.into())]);
    }
    all
}
