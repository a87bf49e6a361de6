//! The working memory of a step, sized once.

use redlite_model::Model;

use crate::abi::{Bundles, Counters, Miss, NARROW_TOKENS, Ptr, Slot, TILE_ROWS, WIDE_TOKENS, WIDE_WARPS};
use crate::geometry::MOST_SPLIT_BLOCKS;
use crate::weights::{DenseWeights, columns};

/// Tokens times splits that flash attention may leave to be merged: a few blocks for every multiprocessor.
pub const PARTIAL_ROWS: usize = 1024;

/// Hands out consecutive parts of some memory.
#[derive(Debug)]
pub struct Bump(pub u64);

impl Bump {
    pub fn take<T>(&mut self, count: usize) -> Ptr<T> {
        let start = self.0;
        self.0 += (count * size_of::<T>()).next_multiple_of(256) as u64;
        Ptr::new(start)
    }
}

/// What the scratch must have room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub tokens: usize,
    pub output_rows: usize,
    pub activation_bytes: usize,
    /// Bytes of a step's description, or of requests to the sampler.
    pub message_bytes: usize,
}

/// The most bundles of `size` that a step's pairs can make.
pub fn most_bundles(model: &Model, tokens: usize, size: usize) -> usize {
    let routed = tokens * model.shape.top_k;
    routed.min(model.shape.experts + routed / size) + tokens.div_ceil(size)
}

#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    /// `[token][hidden]`.
    pub residual: Ptr<f32>,
    /// `[token][hidden]` activations.
    pub normed: Ptr<u8>,
    /// In turn: the hidden states that an MTP head takes; a mixer's projections; the router's scores; each pair's output; the sampler's scores.
    pub projected: Ptr<f32>,
    /// In turn: an MTP head's joined inputs; a mixer's prepared inputs; each pair's inner activations.
    pub inner: Ptr<u8>,
    /// Activations: what a mixer's output matrix reads.
    pub mixed: Ptr<u8>,
    /// Sums over some keys, or over some columns, that are still to be added up.
    pub partial: Ptr<f32>,
    /// Zeros, between launches of the wide kernel.
    pub arrivals: Ptr<u32>,
    /// `[layer][pair]`.
    pub chosen: Ptr<i32>,
    pub most_pairs: usize,
    /// `[pair]`.
    pub route_weights: Ptr<f32>,
    pub bundles: Bundles,
    /// `[row][vocab]`, in whole tiles.
    pub logits: Ptr<f32>,
    pub message: Ptr<u8>,
    pub frequencies: Ptr<f64>,
    pub counters: Ptr<Counters>,
    /// `[expert]`.
    pub addresses: Ptr<u64>,
    pub misses: Ptr<Miss>,
    /// `[layer][slot]`.
    pub slots: Ptr<Slot>,
    /// `[layer]`.
    pub clocks: Ptr<u32>,
}

impl Scratch {
    pub fn new(memory: &mut Bump, model: &Model, dense: &DenseWeights, limits: Limits) -> Self {
        let Limits { tokens, output_rows, activation_bytes, message_bytes } = limits;
        let (shape, layers) = (&model.shape, model.layers.len());
        let (attention, delta_net) = (shape.attention, shape.delta_net);
        let (places, logit_stride) = (shape.top_k + 1, columns(&[dense.head])[1]);
        let projections = dense.layers.iter().flat_map(|layer| [&layer.inputs, &layer.router]);
        let projected =
            projections.map(|matrices| columns(matrices)[matrices.len()]).fold(places * shape.hidden / 2, usize::max);
        let joined = dense.mtp.map_or(0, |mtp| mtp.join.cols);
        let inner_activations =
            joined.max(attention.query_width()).max(places * shape.expert_width.max(shape.shared_width));
        let inner = (4 * (delta_net.channels() + 4 * delta_net.value_heads)).max(inner_activations * activation_bytes);
        let split_sums = MOST_SPLIT_BLOCKS * 2 * WIDE_WARPS * TILE_ROWS * WIDE_TOKENS;
        Self {
            residual: memory.take(tokens * shape.hidden),
            normed: memory.take(tokens * shape.hidden * activation_bytes),
            projected: memory.take((tokens * projected).max(output_rows * logit_stride)),
            inner: memory.take(tokens * inner),
            mixed: memory.take(tokens * attention.query_width().max(delta_net.value_width()) * activation_bytes),
            partial: memory.take(split_sums.max(PARTIAL_ROWS * attention.heads * (attention.head_dim + 4))),
            arrivals: memory.take(MOST_SPLIT_BLOCKS * WIDE_WARPS),
            chosen: memory.take(layers * tokens * places),
            most_pairs: tokens * places,
            route_weights: memory.take(tokens * places),
            bundles: Bundles {
                count: memory.take(1),
                list: memory.take(most_bundles(model, tokens, NARROW_TOKENS)),
                pairs: memory.take(tokens * places),
            },
            logits: memory.take(output_rows * logit_stride),
            message: memory.take(message_bytes),
            frequencies: memory.take(attention.rope.dims / 2),
            counters: memory.take(1),
            addresses: memory.take(shape.experts),
            misses: memory.take(shape.experts + 1),
            slots: memory.take(layers * shape.experts),
            clocks: memory.take(layers),
        }
    }
}
