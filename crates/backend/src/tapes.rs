//! What latent attention keeps: a few tapes of rows, each of which lies in the state or in the pages.

use redlite_model::LatentAttention;

use crate::state::PAGE_TOKENS;

/// Rows that follow a conversation. In a state they go round a ring, whose places hold the last row that came to them,
/// or zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tape {
    /// Whether it lies in the pages.
    pub is_paged: bool,
    /// Its first number among those of its block, in a page or in a state.
    pub start: usize,
    /// Rows in a page, or in the ring.
    pub rows: usize,
    /// Numbers in a row.
    pub width: usize,
    /// The last of every so many tokens writes a row.
    pub every: usize,
}

impl Tape {
    /// Where the row of a position starts, in that position's page or in the state.
    #[inline]
    pub fn at(&self, position: usize) -> usize {
        self.start + position / self.every % self.rows * self.width
    }
}

/// What a [`Compressor`](redlite_model::Compressor) keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompressorTapes {
    /// Each token's values and then its gates, as the matrices give them.
    pub inputs: Tape,
    /// Each group's row, in the page of its last token. It is made each time that this is run, so a rejected draft
    /// needs no undoing. A page that ends inside a group has a row of zeros.
    pub rows: Tape,
}

/// Those of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tapes {
    /// Each token's, normed and turned.
    pub latents: Tape,
    /// As in [`LatentAttention::compressors`].
    pub compressors: [Option<CompressorTapes>; 2],
    /// The block's numbers in a state.
    pub state_len: usize,
    /// Those in a page.
    pub page_len: usize,
}

impl Tapes {
    /// Rows of which only the last few are read lie in the state, unless the block may have none.
    pub fn new(attention: &LatentAttention) -> Self {
        let (shape, mut lens) = (attention.shape, [0; 2]);
        let mut tape = |width: usize, every: usize, recent: Option<usize>| {
            let ring = recent.filter(|_| !shape.is_stateless);
            let (rows, end) = (ring.unwrap_or(PAGE_TOKENS / every), &mut lens[usize::from(ring.is_none())]);
            Tape { is_paged: ring.is_none(), start: std::mem::replace(end, *end + rows * width), rows, width, every }
        };
        let latents = tape(shape.dim, 1, shape.window);
        let compressors = attention.compressors().map(|compressor| {
            let shape = compressor?.shape;
            let inputs = tape(2 * shape.width(), 1, Some(shape.pooled()));
            Some(CompressorTapes { inputs, rows: tape(shape.dim, shape.group.min(PAGE_TOKENS), None) })
        });
        Self { latents, compressors, state_len: lens[0], page_len: lens[1] }
    }
}
