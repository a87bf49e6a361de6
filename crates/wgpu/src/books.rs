//! The code books, as the kernels read them.

use std::ops::Range;
use std::sync::LazyLock;

use redlite_gguf::BlockType;
use redlite_gguf::codebook::{self, Grid};

/// Every book, one after another, and then enough zeros that each can be read as if it were the longest.
pub struct Books {
    pub words: Vec<u32>,
    places: Vec<(BlockType, Range<usize>)>,
}

pub static BOOKS: LazyLock<Books> = LazyLock::new(|| {
    let mut books = Books { words: Vec::new(), places: Vec::new() };
    for &kind in BlockType::ALL {
        let start = books.words.len();
        books.words.extend(book(kind));
        books.places.push((kind, start..books.words.len()));
    }
    let longest = books.places.iter().map(|place| place.1.len()).fold(0, usize::max);
    books.words.resize(books.words.len() + longest, 0);
    books
});

impl Books {
    /// The words of a format's book; none if it needs none.
    pub fn of(&self, kind: BlockType) -> Range<usize> {
        self.places.iter().find(|place| place.0 == kind).expect("every type has a place").1.clone()
    }
}

fn book(kind: BlockType) -> Vec<u32> {
    match kind {
        BlockType::IQ1_S | BlockType::IQ1_M => nibbles(&codebook::IQ1),
        BlockType::IQ2_XXS => bytes(&codebook::IQ2_XXS),
        BlockType::IQ2_XS => bytes(&codebook::IQ2_XS),
        BlockType::IQ2_S => bytes(&codebook::IQ2_S),
        BlockType::IQ3_XXS => bytes(&codebook::IQ3_XXS),
        BlockType::IQ3_S => bytes(&codebook::IQ3_S),
        BlockType::IQ4_NL | BlockType::IQ4_XS => pairs(&codebook::IQ4_LEVELS),
        _ => Vec::new(),
    }
}

fn word(byte: impl Fn(usize) -> i8) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| byte(i) as u8))
}

/// A byte for each weight.
fn bytes(grid: &Grid) -> Vec<u32> {
    let starts = (0..grid.entries.len() * grid.width).step_by(4);
    starts.map(|start| word(|i| grid.weight(start / grid.width, start % grid.width + i))).collect()
}

/// Each weight plus one, times four: the first four of an entry in the low nibbles, and the last four in the high ones.
fn nibbles(grid: &Grid) -> Vec<u32> {
    (0..grid.entries.len()).map(|e| word(|i| (grid.weight(e, i) + 1) | (grid.weight(e, i + 4) + 1) << 4) << 2).collect()
}

/// For each byte, the levels of its two nibbles, 16 bits apart.
fn pairs(levels: &[i8; 16]) -> Vec<u32> {
    (0..256).map(|byte| word(|i| [levels[byte % 16], 0, levels[byte / 16], 0][i])).collect()
}
