//! Inputs and past tokens for a backend and the oracle to start from. They are the same on every run.

use std::mem::discriminant;

use redlite_backend::{KvType, PAGE_TOKENS, StateLayout, page_parts};
use redlite_model::{DeltaNetShape, Model, Op};
use redlite_oracle::{BlockState, Cache, Recent, Recurrent, narrow, widen};
use redlite_synth::Random;

use crate::transfer;

/// A branch norms its input, so a small one loses nothing. Less of the branch is then rounded away when it is added,
/// and the norm's epsilon shows.
const INPUT_SPREAD: f32 = 1.0 / 16.0;
/// About what unit keys and values build up in a DeltaNet state.
const STATE_SPREAD: f32 = 0.1;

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
            let parts = PARTS.into_iter().zip(page_parts(attention));
            let parts: Vec<_> = parts.map(|(name, size)| page_part(rank(model, block), name, size, page)).collect();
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
                let all = (0..).flat_map(|page| page_part(rank, PARTS[part], (rows, width), page));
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

fn page_part(rank: usize, name: &str, (rows, width): (usize, usize), page: usize) -> Vec<f32> {
    Random::named(page as u64, &format!("{name} {rank}")).floats(rows * width, 1.0)
}

/// The convolution's history, and the matrices.
fn recurrent(rank: usize, shape: DeltaNetShape, position: usize) -> [Vec<f32>; 2] {
    let (mut random, size) = (Random::named(rank as u64, "state"), f32::from(position > 0));
    let history = (DeltaNetShape::TAPS - 1) * shape.channels();
    [random.floats(history, size), random.floats(shape.state_len() - history, size * STATE_SPREAD)]
}
