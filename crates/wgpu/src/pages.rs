//! One block's part of a page as `pages.wgsl` holds it, and its conversion to and from the layout of transfers.

use half::f16;
use redlite_backend::{KvType, Q8Block, page_parts};
use redlite_model::Attention;

/// Dimensions that lie together.
const UNIT: usize = 8;

#[derive(Clone, Debug)]
pub struct PageFormat {
    parts: Vec<Part>,
    kv: KvType,
}

/// One of [`page_parts`]: a sheet for each head.
#[derive(Clone, Copy, Debug)]
struct Part {
    heads: usize,
    rows: usize,
    dim: usize,
    /// Whether a sheet is `[unit][row]`.
    by_unit: bool,
}

/// Where [`KvType::BLOCK`] dimensions of one token are held.
struct Block {
    /// The first word of each unit.
    units: [usize; KvType::BLOCK / UNIT],
    /// The index of its scale among the page's F16 numbers, if it has one.
    scale: usize,
}

impl PageFormat {
    pub fn new(attention: &Attention, kv: KvType) -> Self {
        let heads = attention.shape.kv_heads;
        let parts = page_parts(attention).into_iter().zip([(heads, true), (heads, false), (1, false), (1, true)]);
        let parts = parts.map(|((rows, width), (heads, by_unit))| Part { heads, rows, dim: width / heads, by_unit });
        Self { parts: parts.collect(), kv }
    }

    pub fn unit_words(&self) -> usize {
        self.kv.bytes_for(UNIT) / 4
    }

    /// Words for the scales of one row of a sheet.
    fn scale_words(&self, part: Part) -> usize {
        if self.kv == KvType::Q8 { part.dim.div_ceil(2 * KvType::BLOCK) } else { 0 }
    }

    fn sheet_words(&self, part: Part) -> usize {
        part.rows * (part.dim / UNIT * self.unit_words() + self.scale_words(part))
    }

    /// The first word of each part, and then the end of the last.
    pub fn starts(&self) -> Vec<usize> {
        let words = |parts: &[Part]| parts.iter().map(|&part| part.heads * self.sheet_words(part)).sum();
        (0..=self.parts.len()).map(|count| words(&self.parts[..count])).collect()
    }

    pub fn words(&self) -> usize {
        self.starts()[self.parts.len()]
    }

    pub fn bytes(&self) -> u64 {
        4 * self.words() as u64
    }

    /// In the order of transfers.
    fn blocks(&self) -> impl Iterator<Item = Block> {
        self.parts.iter().zip(self.starts()).flat_map(move |(&part @ Part { heads, rows, dim, by_unit }, first)| {
            let (blocks, units) = (dim / KvType::BLOCK, dim / UNIT);
            (0..rows * heads * blocks).map(move |index| {
                let (row, head, block) = (index / blocks / heads, index / blocks % heads, index % blocks);
                let start = first + head * self.sheet_words(part);
                let place = |unit| if by_unit { unit * rows + row } else { row * units + unit };
                Block {
                    units: std::array::from_fn(|i| start + place(block * KvType::BLOCK / UNIT + i) * self.unit_words()),
                    scale: 2 * (start + rows * units * self.unit_words() + row * self.scale_words(part)) + block,
                }
            })
        })
    }

    pub fn encode(&self, numbers: &[f32]) -> Vec<u32> {
        let mut words = vec![0; self.words()];
        for (block, numbers) in self.blocks().zip(numbers.chunks(KvType::BLOCK)) {
            let rounded = (self.kv == KvType::Q8).then(|| Q8Block::new(numbers));
            for (at, &number) in numbers.iter().enumerate() {
                let (word, i) = (block.units[at / UNIT], at % UNIT);
                match &rounded {
                    Some(Q8Block { scale, codes }) => {
                        bytemuck::cast_slice_mut(&mut words)[4 * word + i] = codes[at];
                        bytemuck::cast_slice_mut(&mut words)[block.scale] = *scale;
                    }
                    None if self.kv == KvType::F32 => words[word + i] = number.to_bits(),
                    None => bytemuck::cast_slice_mut(&mut words)[2 * word + i] = f16::from_f32(number),
                }
            }
        }
        words
    }

    pub fn decode(&self, words: &[u32]) -> Vec<f32> {
        let (halves, codes): (&[f16], &[i8]) = (bytemuck::cast_slice(words), bytemuck::cast_slice(words));
        let number = |word: usize, i: usize, scale: usize| match self.kv {
            KvType::F32 => f32::from_bits(words[word + i]),
            KvType::F16 => halves[2 * word + i].to_f32(),
            KvType::Q8 => f32::from(codes[4 * word + i]) * halves[scale].to_f32(),
        };
        let numbers = self.blocks().flat_map(|Block { units, scale }| {
            (0..KvType::BLOCK).map(move |i| number(units[i / UNIT], i % UNIT, scale))
        });
        // A place that was used before may hold anything where this page has no token yet.
        numbers.map(|number| if number.is_finite() { number } else { 0.0 }).collect()
    }
}
