//! One block's part of a page as `pages.wgsl` holds it, and its conversion to and from the layout of transfers.

use half::f16;
use redlite_backend::{KvType, PAGE_TOKENS, Q8Block};
use redlite_model::AttentionShape;

/// Dimensions that lie together.
const UNIT: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct PageFormat {
    shape: AttentionShape,
    kv: KvType,
}

/// Where [`KvType::BLOCK`] dimensions of one token are held.
struct Block {
    /// The first word of each unit.
    units: [usize; KvType::BLOCK / UNIT],
    /// The index of its scale among the page's F16 numbers, if it has one.
    scale: usize,
}

impl PageFormat {
    pub fn new(shape: AttentionShape, kv: KvType) -> Self {
        Self { shape, kv }
    }

    pub fn unit_words(&self) -> usize {
        self.kv.bytes_for(UNIT) / 4
    }

    /// Words for the scales of one head of one token.
    pub fn scale_words(&self) -> usize {
        if self.kv == KvType::Q8 { self.shape.head_dim.div_ceil(2 * KvType::BLOCK) } else { 0 }
    }

    pub fn words(&self) -> usize {
        2 * PAGE_TOKENS * self.shape.kv_heads * (self.shape.head_dim / UNIT * self.unit_words() + self.scale_words())
    }

    pub fn bytes(&self) -> u64 {
        4 * self.words() as u64
    }

    /// In the order of transfers.
    fn blocks(self) -> impl Iterator<Item = Block> {
        let (heads, blocks, units) =
            (self.shape.kv_heads, self.shape.head_dim / KvType::BLOCK, self.shape.head_dim / UNIT);
        (0..2 * PAGE_TOKENS * heads * blocks).map(move |index| {
            let (row, head, block) = (index / blocks / heads, index / blocks % heads, index % blocks);
            let (side, token) = (row / PAGE_TOKENS, row % PAGE_TOKENS);
            let start = (side * heads + head) * (self.words() / (2 * heads));
            let place = |unit| if side == 0 { unit * PAGE_TOKENS + token } else { token * units + unit };
            Block {
                units: std::array::from_fn(|i| start + place(block * KvType::BLOCK / UNIT + i) * self.unit_words()),
                scale: 2 * (start + PAGE_TOKENS * units * self.unit_words() + token * self.scale_words()) + block,
            }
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
