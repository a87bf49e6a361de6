//! What a conversation remembers.

use redlite_model::{DeltaNetShape, ExpertTable, Grid, Model, Op};

/// The memory of one conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// One for each block.
    pub blocks: Vec<BlockState>,
}

/// The memory of one block.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum BlockState {
    None,
    Recurrent(Recurrent),
    Attention(Cache),
    Latent(Latents),
    NGrams(Recent),
    /// The id that a router was last shown.
    Token(u32),
}

/// The memory of latent attention.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Latents {
    /// `[token][dimension]`, normed and turned. Its length gives the position of the next token.
    pub latents: Vec<f64>,
    /// That of its own compressor, and of its indexer's.
    pub pooled: [Pooled; 2],
}

/// The memory of a compressor.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pooled {
    /// `[token][values, gates]`, as the matrices give them.
    pub inputs: Vec<f64>,
    /// `[finished group][dimension]`.
    pub rows: Vec<f64>,
}

/// The memory of a table of n-grams.
#[derive(Clone, Debug, PartialEq)]
pub struct Recent {
    /// The convolution's last inputs as `[token][channel]`, oldest first.
    pub history: Vec<f64>,
    /// The tokens that it has been shown.
    pub ids: Vec<u32>,
}

/// The memory of a DeltaNet block.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    /// The convolution's last inputs as `[3][channel]`, oldest first.
    pub history: Vec<f64>,
    /// `[value head][key dimension][value dimension]`.
    pub matrices: Vec<f64>,
}

/// The memory of an attention block. Its length gives the position of the next token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cache {
    /// `[token][KV head][dimension]`, normed and rotated.
    pub keys: Vec<f64>,
    /// `[token][KV head][dimension]`.
    pub values: Vec<f64>,
    /// An indexer's, as `[token][dimension]`.
    pub raw_keys: Vec<f64>,
    /// An indexer's, as `[finished group][dimension]`, normed and rotated.
    pub group_keys: Vec<f64>,
    /// The position of each picture's first token, and its grid, in order.
    pub pictures: Vec<(usize, Grid)>,
}

impl Cache {
    /// The time, row and column of the token at a position.
    pub(crate) fn place(&self, position: usize) -> [usize; 3] {
        let (mut time, mut counted) = (0, 0);
        for &(start, Grid { rows, columns }) in self.pictures.iter().filter(|picture| picture.0 <= position) {
            time += start - counted;
            if position < start + rows * columns {
                return [time, time + (position - start) / columns, time + (position - start) % columns];
            }
            (time, counted) = (time + rows.max(columns), start + rows * columns);
        }
        [time + position - counted; 3]
    }
}

impl State {
    /// The state before the first token.
    pub fn new(model: &Model) -> Self {
        Self { blocks: model.blocks.iter().map(|block| BlockState::new(&block.op)).collect() }
    }

    /// Notes a picture, after any others, and before its first token is fed.
    pub fn place_picture(&mut self, start: usize, grid: Grid) {
        for block in &mut self.blocks {
            if let BlockState::Attention(cache) = block {
                cache.pictures.push((start, grid));
            }
        }
    }
}

impl BlockState {
    /// Tells it the id of the token that it is about to be given.
    pub fn show(&mut self, id: u32) {
        match self {
            Self::NGrams(recent) => recent.ids.push(id),
            Self::Token(last) => *last = id,
            _ => {}
        }
    }

    /// That of an operation before the first token.
    pub fn new(op: &Op) -> Self {
        match op {
            Op::DeltaNet(net) => Self::Recurrent(Recurrent {
                history: vec![0.0; (DeltaNetShape::TAPS - 1) * net.shape.channels()],
                matrices: vec![0.0; net.shape.value_heads * net.shape.dim * net.shape.dim],
            }),
            Op::Attention(_) => Self::Attention(Cache::default()),
            Op::NGrams(ngrams) => {
                Self::NGrams(Recent { history: vec![0.0; ngrams.history() * ngrams.key.rows], ids: Vec::new() })
            }
            Op::Latent(_) => Self::Latent(Latents::default()),
            Op::Moe(_) => Self::Token(ExpertTable::STAND_IN),
            Op::Ffn(_) | Op::Steer(_) => Self::None,
        }
    }
}
