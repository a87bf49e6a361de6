//! Describes a step's spans to the kernels.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::Pod;
use redlite_backend::{PAGE_TOKENS, Result, SpanLayout, Step, StepLayout};
use redlite_model::{AttentionShape, IndexerShape, Model, Op};

use crate::abi::{Batch, Checkpoint, FEW_TOKENS, FLASH_KEYS, Ptr, QueryTile, Sequence, TILE_ROWS, Token};
use crate::conversations::Conversations;
use crate::driver::{Gpu, Pinned};
use crate::scratch::PARTIAL_ROWS;

/// Warps in a block of flash attention. The larger block reads keys half as often.
pub const FLASH_WARPS: [usize; 2] = [4, 8];

const MOST_SPLIT_TOKENS: usize = 256;
/// A block goes through a window of so many keys sooner than splits of it could be merged.
const MOST_UNSPLIT_WINDOW: usize = 128;

/// Lists on their way to the device, in one copy.
#[derive(Debug)]
pub struct Message {
    host: Pinned,
    device: Ptr<u8>,
    len: usize,
}

impl Message {
    pub fn new(gpu: &Arc<Gpu>, device: Ptr<u8>, bytes: usize) -> Result<Self> {
        Ok(Self { host: Pinned::new(gpu, bytes)?, device, len: 0 })
    }

    /// Adds a list, and gives the address that it will have. The last message must have arrived.
    pub fn add<T: Pod>(&mut self, items: &[T]) -> Ptr<T> {
        let (start, bytes) = (self.len, bytemuck::cast_slice(items));
        self.host.bytes_mut()[start..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len().next_multiple_of(8);
        self.device.at(start).cast()
    }

    pub fn send(&mut self) -> Result<()> {
        let len = std::mem::take(&mut self.len);
        self.host.send(self.device, len)
    }
}

/// What decides how attention's queries are cut into tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Heads {
    all: usize,
    kv: usize,
    dim: usize,
    window: Option<usize>,
    /// The most tokens that an indexer lets one see.
    most_seen: Option<usize>,
}

impl Heads {
    pub fn of(shape: &AttentionShape, indexer: Option<IndexerShape>) -> Self {
        let most_seen = indexer.map(|indexer| indexer.most_seen());
        Self { all: shape.heads, kv: shape.kv_heads, dim: shape.head_dim, window: shape.window, most_seen }
    }

    /// Those of a model's blocks, each once.
    pub fn of_model(model: &Model) -> BTreeSet<Self> {
        let found = model.blocks.iter().filter_map(|block| match &block.op {
            Op::Attention(attention) => {
                Some(Self::of(&attention.shape, attention.indexer.as_ref().map(|indexer| indexer.shape)))
            }
            _ => None,
        });
        found.collect()
    }
}

/// How flash attention with some heads divides a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    heads: Heads,
    /// Its part of [`Batch::query_tiles`].
    pub first_tile: usize,
    pub tiles: usize,
    pub warps: usize,
    /// Blocks that share the keys of one tile of queries.
    pub key_splits: usize,
    /// If an indexer has to choose: a power of two that no span ends beyond. Each token is then a tile.
    pub depth: Option<usize>,
}

impl Tiling {
    /// Adds its tiles to `list`.
    fn new(heads: Heads, step: &StepLayout, multiprocessors: usize, list: &mut Vec<QueryTile>) -> Self {
        let (tokens, first_tile, [small, large]) = (step.tokens(), list.len(), FLASH_WARPS);
        let keys = step.spans.iter().map(SpanLayout::end).max().unwrap_or(0);
        // Keys are split until two small blocks run on every multiprocessor. Many tokens' splits take longer to merge
        // than they save.
        let is_whole = tokens > MOST_SPLIT_TOKENS || heads.window.is_some_and(|window| window <= MOST_UNSPLIT_WINDOW);
        // Few tokens' keys are split as those of one would be.
        let (is_few, group) = (tokens <= FEW_TOKENS, heads.all / heads.kv);
        let filling = |tiles: usize| {
            let (tiles, tokens) = if is_few { (1, FEW_TOKENS) } else { (tiles, tokens) };
            // Narrow heads need more blocks to keep the memory busy.
            let blocks = if heads.dim <= 64 { 4 } else { 2 } * multiprocessors;
            if is_whole { 1 } else { (blocks / (tiles * heads.kv)).min(PARTIAL_ROWS / tokens).max(1) }
        };
        if let Some(seen) = heads.most_seen.filter(|&seen| keys > seen) {
            // Warps without queries only copy. With fewer of them, more blocks fit a multiprocessor.
            let key_splits = filling(tokens).min(seen.div_ceil(FLASH_KEYS));
            let warps = group.div_ceil(TILE_ROWS).max(if key_splits > 1 { small } else { small / 2 });
            return Self { heads, first_tile, tiles: tokens, warps, key_splits, depth: Some(keys.next_power_of_two()) };
        }
        let warps = if tokens * heads.all >= TILE_ROWS * large * multiprocessors { large } else { small };
        for (span, sequence) in step.spans.iter().zip(0..) {
            // A tile's keys are cut at multiples of a share, which must then be the same for all its tokens.
            let share = |keys: usize| keys.div_ceil(filling(1) * FLASH_KEYS);
            let is_even = is_whole || (heads.window.is_none() && share(span.position + 1) == share(span.end()));
            let run = if is_few && !is_even { group } else { span.rows.len() * group };
            let runs = (0..span.rows.len() * group).step_by(run);
            let tiles = runs.flat_map(|start| {
                let ends = move |first: usize| [first, (first + TILE_ROWS * warps).min(start + run)].map(|n| n as i32);
                (start..start + run).step_by(TILE_ROWS * warps).map(ends)
            });
            // The last queries see the most keys, so they start first.
            list.extend(tiles.rev().map(|[first_row, end_row]| QueryTile { sequence, first_row, end_row }));
        }
        // Splits are seldom finer than the keys allow.
        let (tiles, keys) = (list.len() - first_tile, keys.min(heads.window.unwrap_or(keys)));
        let useful =
            std::iter::successors(Some(16), |splits| Some(4 * splits)).find(|splits| splits * FLASH_KEYS >= keys);
        Self {
            heads,
            first_tile,
            tiles,
            warps,
            key_splits: filling(tiles).min(useful.unwrap_or(usize::MAX)),
            depth: None,
        }
    }
}

/// All that a step's launches depend on, so steps with the same outline can share a graph.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Outline {
    pub tokens: usize,
    pub spans: usize,
    pub outputs: usize,
    pub snapshots: usize,
    pub is_mtp: bool,
    /// Whether the CPU computes some of its misses.
    pub is_split: bool,
    tilings: Vec<Tiling>,
}

impl Outline {
    pub fn tiling(&self, heads: Heads) -> Tiling {
        *self.tilings.iter().find(|tiling| tiling.heads == heads).expect("every block's heads are tiled")
    }
}

/// The most bytes that describe a step, when all conversations together have `chunks` chunks.
pub fn most_bytes(model: &Model, tokens: usize, spans: usize, span_chunks: usize, chunks: usize) -> usize {
    let tiles_for = |heads: Heads| spans + FEW_TOKENS + tokens * heads.all / (TILE_ROWS * FLASH_WARPS[0]);
    let query_tiles: usize = Heads::of_model(model).into_iter().map(tiles_for).sum();
    // Every snapshot has a state of its own, of a chunk or more.
    let lists =
        tokens * size_of::<Token>() + query_tiles * size_of::<QueryTile>() + chunks * (size_of::<Checkpoint>() + 8);
    let places = (tokens + spans * PAGE_TOKENS) * size_of::<[i32; 3]>();
    lists + places + spans * (size_of::<Sequence>() + size_of::<i32>() + 8 * span_chunks) + 64
}

/// Starts to send the description of a step. Embeddings are no part of it.
pub fn describe(
    step: &Step,
    heads: &BTreeSet<Heads>,
    conversations: &Conversations,
    multiprocessors: usize,
    message: &mut Message,
) -> Result<(Batch, Outline)> {
    let (layout, mut tokens, mut sequences, mut checkpoints) = (step.layout(), Vec::new(), Vec::new(), Vec::new());
    let (mut chunks, mut places) = (Vec::new(), Vec::new());
    let mut list = |addresses: &mut dyn Iterator<Item = u64>| {
        let first = chunks.len() as i32;
        chunks.extend(addresses);
        first
    };
    for (span, sequence) in layout.spans.iter().zip(0..) {
        let rows = &span.rows;
        let snapshots = if conversations.chunking.state_chunks == 0 { &[] } else { &span.snapshots[..] };
        sequences.push(Sequence {
            first: rows.start as i32,
            tokens: rows.len() as i32,
            position: span.position as i32,
            state: list(&mut conversations.state_addresses(span.state)),
            pages: list(&mut span.pages.iter().map(|&page| conversations.page_address(page))),
            first_snapshot: checkpoints.len() as i32,
            snapshots: snapshots.len() as i32,
        });
        for snapshot in snapshots {
            let state = list(&mut conversations.state_addresses(snapshot.into));
            checkpoints.push(Checkpoint { after: snapshot.after as i32, state });
        }
        tokens.resize(rows.end, Token { id: -1, sequence });
        let positions = (span.position..span.end() + PAGE_TOKENS).map(|later| later.saturating_sub(PAGE_TOKENS));
        places.extend(positions.flat_map(|position| span.places.of(position).map(|along| along as i32)));
    }
    for (row, &id) in step.words().into_iter().flat_map(|(rows, ids)| rows.zip(ids)) {
        tokens[row].id = id as i32;
    }

    let mut tiles = Vec::new();
    let outline = Outline {
        tokens: tokens.len(),
        spans: sequences.len(),
        outputs: layout.outputs.len(),
        snapshots: checkpoints.len(),
        is_mtp: layout.is_mtp,
        is_split: false,
        tilings: heads.iter().map(|&heads| Tiling::new(heads, layout, multiprocessors, &mut tiles)).collect(),
    };
    // The chunks come last, since the outline does not fix their number.
    let batch = Batch {
        tokens: message.add(&tokens),
        sequences: message.add(&sequences),
        places: message.add(&places),
        checkpoints: message.add(&checkpoints),
        query_tiles: message.add(&tiles),
        outputs: message.add(&layout.outputs).cast(),
        chunks: message.add(&chunks),
    };
    message.send().map(|()| (batch, outline))
}
