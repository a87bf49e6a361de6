//! Writes the C++ header that the kernels share with the host: arguments, block types and code books.

use redlite_gguf::BlockType;
use redlite_gguf::codebook::{self, Grid};

use crate::abi;

const PRELUDE: &str = "#pragma once
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i32 = int;
using f32 = float;
using f64 = double;
template <class T> using Ptr = T*;
template <class T, int N> using Array = T[N];
";

pub fn text() -> String {
    let types = BlockType::ALL.iter();
    let types = types.map(|&kind| format!(" X({kind}, {}, {}, {})", kind as u32, kind.block_len(), kind.block_bytes()));
    // Each IQ1 level has 1 added, and two bits. As halves, even weights are in the low half of a word.
    let books = [book(|at| abi::IQ1_FIRST_BIT + at % 2 * 16 + at / 2 * 2), book(|at| at % 4 * 8 + at / 4 * 2)];
    let book: String =
        books.concat().as_chunks().0.iter().map(|&word| format!("{}u,", u32::from_le_bytes(word))).collect();
    [
        PRELUDE.to_owned(),
        abi::declarations(),
        format!("#define BLOCK_TYPES(X){}\n#define BOOK_WORDS {book}\n", types.collect::<String>()),
        levels("IQ2", codebook::IQ2_XXS.levels),
        levels("IQ3_XXS", codebook::IQ3_XXS.levels),
        levels("IQ3_S", codebook::IQ3_S.levels),
        levels("IQ4", &codebook::IQ4_LEVELS),
        levels("MXFP4", &codebook::MXFP4_LEVELS),
    ]
    .concat()
}

/// Up to sixteen levels, one in each byte, with 128 added.
fn levels(name: &str, levels: &[i8]) -> String {
    let byte = |index: usize| levels.get(index).map_or(128, |&level| level as u8 ^ 128);
    let [low, high] = [0, 8].map(|first| u64::from_le_bytes(std::array::from_fn(|index| byte(first + index))));
    format!("constexpr u64 {name}_LOW = {low}ull, {name}_HIGH = {high}ull;\n")
}

/// The grids, most with each level's index in a nibble, which is what the byte-permute instruction takes.
/// `iq1_bit` gives the place of each level of an IQ1 entry.
fn book(iq1_bit: fn(usize) -> usize) -> Vec<u8> {
    assert!([codebook::IQ2_XS, codebook::IQ2_S].iter().all(|grid| grid.levels == codebook::IQ2_XXS.levels));
    let nibbles = |grid: &Grid| -> Vec<u8> {
        let bits = 16 / grid.width;
        let index = move |entry: u16, position: usize| (entry >> (bits * position)) as u8 % (1 << bits);
        let pairs = |&entry| (0..grid.width).step_by(2).map(move |at| index(entry, at) | index(entry, at + 1) << 4);
        grid.entries.iter().flat_map(pairs).collect()
    };
    // Seven stored signs and their parity, each as bit 2 of a nibble.
    let signs = (0..128u32).flat_map(|seven| {
        let eight = seven | (seven.count_ones() % 2) << 7;
        (0..8).map(|bit| (eight >> bit & 1) << (4 * bit + 2)).sum::<u32>().to_le_bytes()
    });
    let ternary = (0..codebook::IQ1.entries.len()).flat_map(|entry| {
        let bits = |at: usize| ((codebook::IQ1.weight(entry, at) + 1) as u32) << iq1_bit(at);
        (0..8).map(bits).sum::<u32>().to_le_bytes()
    });
    let mut book = Vec::new();
    for (offset, bytes) in [
        (abi::BOOK_IQ2_XXS, nibbles(&codebook::IQ2_XXS)),
        (abi::BOOK_SIGNS, signs.collect()),
        (abi::BOOK_IQ2_XS, nibbles(&codebook::IQ2_XS)),
        (abi::BOOK_IQ3_XXS, nibbles(&codebook::IQ3_XXS)),
        (abi::BOOK_IQ3_S, nibbles(&codebook::IQ3_S)),
        (abi::BOOK_IQ1, ternary.collect()),
        (abi::BOOK_IQ2_S, nibbles(&codebook::IQ2_S)),
        (abi::BOOK_BYTES, Vec::new()),
    ] {
        assert_eq!(book.len(), offset);
        book.extend(bytes);
    }
    book
}
