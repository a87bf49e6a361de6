//! Inputs and past tokens for a backend and the oracle to start from. They are the same on every run.

use std::mem::discriminant;

use redlite_backend::{Grid, KvType, PAGE_TOKENS, Picture, StateLayout, Tapes, page_parts};
use redlite_model::{Attention, DeltaNetShape, LatentAttention, Model, Op};
use redlite_oracle::{BlockState, Cache, Latents, Pooled, Recent, Recurrent, narrow, widen};
use redlite_synth::Random;

use crate::transfer;

/// A branch norms its input, so a small one loses nothing. Less of the branch is then rounded away when it is added,
/// and the norm's epsilon shows.
const INPUT_SPREAD: f32 = 1.0 / 16.0;
/// About what unit keys and values build up in a DeltaNet state.
const STATE_SPREAD: f32 = 0.1;
/// The dimensions in which an indexer's groups differ.
const TRAITS: usize = 4;

/// Token ids.
pub fn tokens(model: &Model, count: usize) -> Vec<u32> {
    Random::named(0, "tokens").tokens(count, model.shape.vocab)
}

/// The residual stream before a layer that is checked in isolation.
pub fn input(model: &Model, layer: usize, tokens: usize) -> Vec<f32> {
    Random::named(layer as u64, "input").floats(tokens * model.shape.residual_width(), INPUT_SPREAD)
}

/// The hidden states, already normed, that the MTP head joins to the embeddings.
pub fn previous(model: &Model, tokens: usize) -> Vec<f32> {
    Random::named(0, "previous").floats(tokens * model.shape.residual_width(), 1.0)
}

/// A page as backends transfer it, with zeros for all but some blocks. It is full, so a kernel that reads too far fails.
pub fn page(model: &Model, blocks: &[usize], page: usize) -> Vec<f32> {
    let layout = StateLayout::new(model, KvType::F32);
    let mut numbers = vec![0.0; layout.page_len()];
    for &block in blocks {
        let rank = rank(model, block);
        let parts: Vec<_> = match &model.blocks[block].op {
            Op::Attention(attention) if attention.shape.window.is_none() => {
                (0..page_parts(attention).len()).map(|part| page_part(attention, rank, part, page)).collect()
            }
            Op::Latent(attention) => {
                (0..TAPES).filter_map(|tape| tape_page(attention, rank, tape, page, true)).collect()
            }
            _ => continue,
        };
        numbers[layout.in_page(block)].copy_from_slice(&parts.concat());
    }
    numbers
}

/// The state at a position as backends transfer it, with zeros for all but some blocks.
pub fn state(model: &Model, blocks: &[usize], position: usize) -> Vec<f32> {
    let layout = StateLayout::new(model, KvType::F32);
    let mut numbers = vec![0.0; layout.state_len()];
    for &block in blocks.iter().filter(|&&block| !layout.in_state(block).is_empty()) {
        let parts = transfer::in_state(&model.blocks[block].op, &block_state(model, block, position));
        numbers[layout.in_state(block)].copy_from_slice(&narrow(&parts.concat()));
    }
    numbers
}

/// What that state and those pages hold of a block before a position, as the oracle holds it.
pub fn block_state(model: &Model, block: usize, position: usize) -> BlockState {
    match &model.blocks[block].op {
        Op::DeltaNet(net) => {
            let [history, matrices] = recurrent(rank(model, block), net.shape, position).map(|part| widen(&part));
            BlockState::Recurrent(Recurrent { history, matrices })
        }
        Op::Attention(attention) => {
            let (rank, sizes) = (rank(model, block), page_parts(attention));
            let [keys, values, raw_keys, group_keys] = std::array::from_fn(|part| {
                let Some(&(rows, width)) = sizes.get(part) else { return Vec::new() };
                let all = (0..).flat_map(|page| page_part(attention, rank, part, page));
                all.take(position * rows / PAGE_TOKENS * width).map(f64::from).collect()
            });
            BlockState::Attention(Cache { keys, values, raw_keys, group_keys, pictures: Vec::new() })
        }
        Op::Latent(attention) => BlockState::Latent(latents(attention, rank(model, block), position)),
        Op::NGrams(ngrams) => {
            let history =
                Random::named(0, "history").floats(ngrams.history() * ngrams.key.rows, f32::from(position > 0));
            BlockState::NGrams(Recent { history: widen(&history), ids: Vec::new() })
        }
        op => BlockState::new(op),
    }
}

const PARTS: [&str; 4] = ["keys", "values", "raw keys", "group keys"];

/// How many blocks of its kind come before a block.
fn rank(model: &Model, block: usize) -> usize {
    let kind = discriminant(&model.blocks[block].op);
    model.blocks[..block].iter().filter(|other| discriminant(&other.op) == kind).count()
}

fn page_part(attention: &Attention, rank: usize, part: usize, page: usize) -> Vec<f32> {
    let group = attention.indexer.as_ref().filter(|_| PARTS[part] != "raw keys").map(|indexer| indexer.shape.group);
    rows_of_page((PARTS[part], rank), page_parts(attention)[part], group, page)
}

/// The latents, and then each compressor's inputs and rows.
const TAPES: usize = 5;

/// The rows that the tokens of a page write to a tape, if there is that tape. A ring gives none `if_paged`.
fn tape_page(attention: &LatentAttention, rank: usize, number: usize, page: usize, if_paged: bool) -> Option<Vec<f32>> {
    let (tapes, chosen) = (Tapes::new(attention), attention.indexer.as_ref().map(|indexer| indexer.shape.group));
    let (tape, group, pooled) = match number.checked_sub(1) {
        None => (tapes.latents, chosen.filter(|_| attention.shape.window.is_none()), 1),
        Some(part) if part % 2 == 0 => (tapes.compressors[part / 2]?.inputs, None, 1),
        Some(part) => (tapes.compressors[part / 2]?.rows, chosen, attention.compressors()[part / 2]?.shape.group),
    };
    let size = (PAGE_TOKENS / tape.every, tape.width);
    (tape.is_paged || !if_paged).then(|| match ((page + 1) * PAGE_TOKENS).is_multiple_of(pooled) {
        true => rows_of_page((&format!("tape {number}"), rank), size, group, page),
        false => vec![0.0; tape.width],
    })
}

fn latents(attention: &LatentAttention, rank: usize, position: usize) -> Latents {
    let before = |number: usize, group: usize, width: usize| {
        let pages = (0..).filter(|page| ((page + 1) * PAGE_TOKENS).is_multiple_of(group));
        let all = pages.map_while(|page| tape_page(attention, rank, number, page, false)).flatten();
        all.take(position / group * width).map(f64::from).collect()
    };
    let pooled = std::array::from_fn(|which| {
        let Some(shape) = attention.compressors()[which].map(|found| found.shape) else { return Pooled::default() };
        Pooled {
            inputs: before(1 + 2 * which, 1, 2 * shape.width()),
            rows: before(2 + 2 * which, shape.group, shape.dim),
        }
    });
    Latents { latents: before(0, 1, attention.shape.dim), pooled }
}

/// Rows that an indexer chooses among come with the size of its `group`.
///
/// Rounding changes which groups it chooses. If their numbers were independent, each such change would move
/// `√(2 / top_k)` of the result. So there a group is a point on a small sphere, of which its keys and values and the key
/// that is scored are linear functions. The result then follows the chosen region, and hardly one group at its edge.
fn rows_of_page(
    (part, rank): (&str, usize),
    (rows, width): (usize, usize),
    group: Option<usize>,
    page: usize,
) -> Vec<f32> {
    let name = format!("{part} {rank}");
    let Some(group) = group else { return Random::named(page as u64, &name).floats(rows * width, 1.0) };
    let groups = PAGE_TOKENS / group;
    let (len, mut random) = (rows * width / groups, Random::named(page as u64, &format!("groups {rank}")));
    let axes = Random::named(0, &name).floats(len * TRAITS, 1.0);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let group = |_| {
        let point = random.floats(TRAITS, 1.0);
        let length = dot(&point, &point).sqrt();
        axes.chunks(TRAITS).map(move |axis| dot(axis, &point) / length)
    };
    (0..groups).flat_map(group).collect()
}

/// The convolution's history, and the matrices.
fn recurrent(rank: usize, shape: DeltaNetShape, position: usize) -> [Vec<f32>; 2] {
    let (mut random, size) = (Random::named(rank as u64, "state"), f32::from(position > 0));
    let history = (DeltaNetShape::TAPS - 1) * shape.channels();
    [random.floats(history, size), random.floats(shape.state_len() - history, size * STATE_SPREAD)]
}

/// A picture of noise.
pub fn picture(grid: Grid) -> Picture {
    let mut pixels = vec![0; grid.tokens() * Picture::TOKEN_BYTES];
    Random::named(0, "picture").fill(&mut pixels);
    Picture { grid, pixels: pixels.into() }
}
