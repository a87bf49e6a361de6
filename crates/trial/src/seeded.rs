//! Inputs and past tokens for a backend and the oracle to start from. They are the same on every run.

use std::mem::discriminant;

use redlite_backend::{Grid, KvType, PAGE_TOKENS, Picture, StateLayout, page_parts};
use redlite_model::{Attention, DeltaNetShape, Model, Op};
use redlite_oracle::{BlockState, Cache, Recent, Recurrent, narrow, widen};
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
        if let Op::Attention(attention) = &model.blocks[block].op
            && attention.shape.window.is_none()
        {
            let parts = 0..page_parts(attention).len();
            let parts: Vec<_> = parts.map(|part| page_part(attention, rank(model, block), part, page)).collect();
            numbers[layout.numbers(block)].copy_from_slice(&parts.concat());
        }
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

/// Rounding changes which groups an indexer chooses. If their numbers were independent, each such change would move
/// `√(2 / top_k)` of the result. So there a group is a point on a small sphere, of which its keys and values and the key
/// that is scored are linear functions. The result then follows the chosen region, and hardly one group at its edge.
fn page_part(attention: &Attention, rank: usize, part: usize, page: usize) -> Vec<f32> {
    let ((rows, width), name) = (page_parts(attention)[part], format!("{} {rank}", PARTS[part]));
    let Some(indexer) = attention.indexer.as_ref().filter(|_| PARTS[part] != "raw keys") else {
        return Random::named(page as u64, &name).floats(rows * width, 1.0);
    };
    let groups = PAGE_TOKENS / indexer.shape.group;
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
