//! How a GEMV shares out its work, as `gemv.wgsl` describes it.

use redlite_gguf::BlockType;

use super::book_words;
use crate::kernel::{Part, Product, Variant};

/// In a workgroup.
pub const THREADS: usize = 256;
/// Threads that may share a row. Fewer have less work besides multiplying.
const LANES: [usize; 4] = [8, 16, 32, 64];
/// A GEMV takes the fewest lanes, and then the most rows for each, that give it so many workgroups.
const ENOUGH_WORKGROUPS: usize = 256;
/// With more weights than this, reading the inputs for every few rows takes longer than staging them.
const MOST_DIRECT_WEIGHTS: usize = 4 << 20;
/// The least memory that a GPU gives a workgroup.
const WORKGROUP_BYTES: usize = 32 << 10;

/// The constants of the same names.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub lanes: usize,
    pub rows: usize,
    pub tokens: usize,
    pub chunk: usize,
    /// Groups of a lane whose weights are loaded together.
    pub ahead: usize,
    /// Whether a row's lanes are sure to be in one subgroup.
    pub shuffles: bool,
    pub is_direct: bool,
}

impl Tiling {
    /// For a step of one token, or of `several`.
    pub fn new(variant: Variant, product: &Product, several: bool) -> Self {
        Self::direct(product).unwrap_or_else(|| Self::staged(variant, product, several))
    }

    /// For routers and hyper-connections, whose time is mostly that of waiting for each load in turn.
    fn direct(product: &Product) -> Option<Self> {
        let is_plain = |part: &Part| {
            part.routed.is_none() && matches!(part.kind, BlockType::F32 | BlockType::F16 | BlockType::BF16)
        };
        let (all_rows, eights) =
            (product.parts.iter().map(|part| part.rows * part.uses()).sum::<usize>(), 4 * product.groups());
        let lanes = eights.next_power_of_two().clamp(8, THREADS);
        let fills =
            |rows: &usize| product.epilogue.mixes || 2 * all_rows * lanes / (THREADS * rows) >= ENOUGH_WORKGROUPS;
        let (rows, ahead) = ([4, 2].into_iter().find(fills).unwrap_or(1), eights.div_ceil(lanes).min(2));
        (product.parts.iter().all(is_plain) && 8 * eights * all_rows <= MOST_DIRECT_WEIGHTS).then_some(Self {
            lanes,
            rows,
            tokens: 1,
            chunk: 1,
            ahead,
            shuffles: false,
            is_direct: true,
        })
    }

    fn staged(variant: Variant, product: &Product, several: bool) -> Self {
        let (all_rows, groups) =
            (product.parts.iter().map(|part| part.rows * part.uses()).sum::<usize>(), product.groups());
        let most_lanes = groups.next_power_of_two().clamp(8, 64);
        // Inputs that are floats take longer to load, so more rows share them.
        let each = if variant.integer_dots { 2 } else { 4 };
        let mut tilings = LANES.map(|lanes| (lanes.min(most_lanes), each)).into_iter().chain([(most_lanes, 2)]);
        let fills = |&(lanes, each): &(usize, usize)| all_rows * lanes / (THREADS * each) >= ENOUGH_WORKGROUPS;
        let filling = tilings.find(fills).filter(|_| !product.epilogue.mixes);
        let (lanes, rows) = filling.unwrap_or((most_lanes, if product.epilogue.mixes { 4 } else { 1 }));
        let shuffles = variant.matrices.is_some_and(|matrices| lanes <= matrices.least_subgroup);

        let takes_floats = !variant.integer_dots || product.parts.iter().any(|part| part.kind.is_float());
        let taken = 4 * book_words(product).next_multiple_of(THREADS) + if shuffles { 0 } else { 20 * THREADS };
        let room = (WORKGROUP_BYTES - taken) / if takes_floats { 168 } else { 104 };
        // Tokens share the decoding of weights that they all use, where there are workgroups to spare.
        let may_share =
            several && filling.is_some() && product.parts.iter().all(|part| part.uses() == 1 && part.routed.is_none());
        let tokens = [4, 2].into_iter().find(|tokens| may_share && tokens * lanes <= room).unwrap_or(1);
        let most = (room / tokens).min(THREADS / 2);
        let chunk = if groups <= most { groups } else { 1 << most.ilog2() };
        let divides = |ahead: &usize| {
            product.parts.iter().map(|part| part.cols / 32).chain([chunk]).all(|groups| groups % (ahead * lanes) == 0)
        };
        // Longer code takes longer to fetch, which only large matrices that are quick to decode make up for.
        let is_plain = book_words(product) == 1 && product.parts.iter().all(|part| part.routed.is_none());
        let most_ahead = if tokens > 1 || takes_floats || !is_plain { 1 } else { 4 };
        let ahead = [4, 2].into_iter().filter(|&ahead| ahead <= most_ahead).find(divides).unwrap_or(1);
        Self { lanes, rows, tokens, chunk, ahead, shuffles, is_direct: false }
    }

    /// Of a workgroup.
    pub fn block_rows(self) -> usize {
        THREADS / self.lanes * self.rows
    }
}
