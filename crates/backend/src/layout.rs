//! What each block of a model keeps of a conversation. Every size of a state or a page comes from here.

use std::ops::Range;

use redlite_model::{Attention, Model, Op};

use crate::state::{KvType, PAGE_TOKENS};
use crate::tapes::Tapes;

/// Where the blocks' numbers lie in a state and in a page, as [`Memory`](crate::Memory) transfers them.
#[derive(Clone, Debug, PartialEq)]
pub struct StateLayout {
    /// How pages hold their numbers. A state's are F32.
    pub kv: KvType,
    /// One for each of the model's blocks.
    pub blocks: Vec<BlockState>,
    state_len: usize,
    page_len: usize,
}

/// What one block keeps.
#[derive(Clone, Debug, PartialEq)]
pub enum BlockState {
    /// Nothing.
    None,
    /// These numbers of a state, which a snapshot copies: the convolution's last inputs as `[3][channels]`, oldest
    /// first, then the matrices as `[value head][key dimension][value dimension]`.
    Recurrent(Range<usize>),
    /// These numbers of each page, to which every token adds: `[keys, values][token][KV head][dimension]`, with keys
    /// already normed and rotated.
    Kv(Range<usize>),
    /// These numbers of a state, for attention with a window: a ring of [`ring_pages`] pages, each laid out as
    /// [`BlockState::Kv`], in which page `p` of a conversation has the place `p % ring_pages`. Each place holds the last
    /// token that came to it, or zeros.
    Window(Range<usize>),
    /// These numbers of each page, for attention with an indexer: those of [`BlockState::Kv`], then the indexer's raw
    /// keys as `[token][dimension]`, then its groups' keys as `[group][dimension]`. A group's key is made of the raw ones
    /// as the page holds them, each time that its last token is run, so a rejected draft needs no undoing.
    Indexed(Range<usize>),
    /// These numbers of a state, for a table of n-grams: its convolution's last inputs as `[token][channel]`, oldest first.
    History(Range<usize>),
    /// The [`Tapes`] of latent attention.
    Latent {
        /// Their numbers of a state.
        state: Range<usize>,
        /// Those of each page.
        page: Range<usize>,
    },
}

/// What an attention block has in a page, in order: the rows and the width of each part.
pub fn page_parts(attention: &Attention) -> Vec<(usize, usize)> {
    let index = attention.indexer.iter().map(|indexer| indexer.shape);
    let index = index.flat_map(|shape| [(PAGE_TOKENS, shape.dim), (PAGE_TOKENS / shape.group, shape.dim)]);
    [(PAGE_TOKENS, attention.shape.kv_width()); 2].into_iter().chain(index).collect()
}

/// The pages in the ring of a window of so many tokens. One is spare, so that up to a page of new tokens can be stored
/// before any of them attends.
pub fn ring_pages(window: usize) -> usize {
    window.div_ceil(PAGE_TOKENS) + 1
}

impl StateLayout {
    /// The layout of a model, with its MTP head if it has one.
    pub fn new(model: &Model, kv: KvType) -> Self {
        let (mut state_len, mut page_len) = (0, 0);
        let take = |end: &mut usize, len: usize| std::mem::replace(end, *end + len)..*end;
        let blocks = model.blocks.iter().map(|block| match &block.op {
            Op::DeltaNet(net) => BlockState::Recurrent(take(&mut state_len, net.shape.state_len())),
            Op::Attention(attention) => {
                let page = page_parts(attention).iter().map(|(rows, width)| rows * width).sum::<usize>();
                match attention.shape.window {
                    Some(window) => BlockState::Window(take(&mut state_len, ring_pages(window) * page)),
                    None if attention.indexer.is_some() => BlockState::Indexed(take(&mut page_len, page)),
                    None => BlockState::Kv(take(&mut page_len, page)),
                }
            }
            Op::Latent(attention) => {
                let tapes = Tapes::new(attention);
                BlockState::Latent {
                    state: take(&mut state_len, tapes.state_len),
                    page: take(&mut page_len, tapes.page_len),
                }
            }
            Op::NGrams(ngrams) => BlockState::History(take(&mut state_len, ngrams.history() * ngrams.key.rows)),
            Op::Ffn(_) | Op::Moe(_) | Op::Steer(_) => BlockState::None,
        });
        Self { kv, blocks: blocks.collect(), state_len, page_len }
    }

    /// A block's numbers in a page, or else those in a state; none if it keeps nothing.
    pub fn numbers(&self, block: usize) -> Range<usize> {
        Some(self.in_page(block)).filter(|numbers| !numbers.is_empty()).unwrap_or_else(|| self.in_state(block))
    }

    /// Those in a state.
    pub fn in_state(&self, block: usize) -> Range<usize> {
        match &self.blocks[block] {
            BlockState::Recurrent(state)
            | BlockState::Window(state)
            | BlockState::History(state)
            | BlockState::Latent { state, .. } => state.clone(),
            BlockState::None | BlockState::Kv(_) | BlockState::Indexed(_) => 0..0,
        }
    }

    /// Those in a page.
    pub fn in_page(&self, block: usize) -> Range<usize> {
        match &self.blocks[block] {
            BlockState::Kv(page) | BlockState::Indexed(page) | BlockState::Latent { page, .. } => page.clone(),
            BlockState::None | BlockState::Recurrent(_) | BlockState::Window(_) | BlockState::History(_) => 0..0,
        }
    }

    /// Numbers in a state; 0 without recurrent blocks or windows.
    pub fn state_len(&self) -> usize {
        self.state_len
    }

    /// Numbers in a page.
    pub fn page_len(&self) -> usize {
        self.page_len
    }

    /// Bytes in a state, without padding.
    pub fn state_bytes(&self) -> usize {
        self.state_len * size_of::<f32>()
    }

    /// Bytes in a page, without padding.
    pub fn page_bytes(&self) -> usize {
        self.kv.bytes_for(self.page_len)
    }
}
