//! How keys and values lie in a page.
//!
//! For each attention block and KV head a page has the keys as `[token / 32][dimension][32]`, then the values as
//! `[dimension / 32][token][32]`. Both products of attention then read it in address order, with no shuffle.
//! Integers are followed by the scales of the keys, then those of the values, each as `[run of dimensions][token]`.
//!
//! Where 16-bit integers multiply faster than floats, the middle index goes in [`pairs`], and F16 numbers are held as
//! such integers. Those are still F16 numbers, so a page that is read and written back stays the same.

use std::ops::Range;

use half::f16;
use redlite_backend::{KvType, PAGE_TOKENS, Q8Block, StateLayout, ring_pages};
use redlite_gguf::BlockType;
use redlite_model::{AttentionShape, Model, Op};

use crate::flat::{CACHE_LINE, FlatPart};
use crate::matmul::pairs;
use crate::simd::{Element, F, Isa, Simd, prefetch, with_simd};

/// Columns that are stored together, and dimensions that share a scale in 8 bits.
pub(crate) const BLOCK: usize = KvType::BLOCK;

/// A number for each token of a page.
pub(crate) type PageRow = [f32; PAGE_TOKENS];

/// [`with_simd!`], with `$E` naming the elements of a type of page.
macro_rules! with_element {
    ($isa:expr, $kv:expr, $S:ident, $E:ident => $body:expr) => {
        match $kv {
            KvType::F32 => with_simd!($isa, $S => with_element!(@ $E, f32, $body)),
            KvType::F16 => with_simd!($isa, $S => if $S::DOTS_SHORTS {
                with_element!(@ $E, i16, $body)
            } else {
                with_element!(@ $E, half::f16, $body)
            }),
            KvType::Q8 => with_simd!($isa, $S => with_element!(@ $E, i8, $body)),
        }
    };
    (@ $E:ident, $type:ty, $body:expr) => {{
        type $E = $type;
        $body
    }};
}
pub(crate) use with_element;

pub(crate) const fn is_paired<S: Simd, E: Element>() -> bool {
    S::DOTS_SHORTS && E::IS_INTEGER
}

/// How many of a head's dimensions share a scale, or all of them if there is none.
pub(crate) const fn scaled_together<E>(dim: usize) -> usize {
    if size_of::<E>() == 1 { BLOCK } else { dim }
}

/// The keys or the values of one head in a page.
#[derive(Clone, Copy)]
pub(crate) struct Half<'a, E> {
    pub elements: &'a [E],
    /// `[run of dimensions][token]`; empty unless the elements are integers.
    pub scales: &'a [f16],
}

impl<E> Half<'_, E> {
    #[inline(always)]
    pub fn prefetch_scales(&self) {
        for line in self.scales.chunks(32) {
            prefetch(line.as_ptr().cast());
        }
    }

    /// Multiplies weights by the scales of a run of values, which costs far less than scaling the values.
    #[inline(always)]
    pub fn scale_weights<S: Simd>(&self, run: usize, weights: &[PageRow], scaled: &mut [PageRow]) {
        for token in (0..PAGE_TOKENS).step_by(S::LANES) {
            let scales = F::<S>::load(&self.scales[run * PAGE_TOKENS + token..]);
            for (weights, scaled) in weights.iter().zip(&mut *scaled) {
                (F::load(&weights[token..]) * scales).store(&mut scaled[token..]);
            }
        }
    }
}

/// The parts of a page, one for each block of the model that has numbers there.
pub(crate) struct PageLayout {
    parts: Vec<Option<Part>>,
    bytes: usize,
}

impl PageLayout {
    /// A part holds a block's numbers of the shared layout, and the scales that F16 numbers need as integers.
    pub fn new(model: &Model, layout: &StateLayout, isa: Isa) -> Self {
        let (kv, mut bytes) = (layout.kv, 0);
        let has_scales = kv == KvType::F16 && with_simd!(isa, S => S::DOTS_SHORTS);
        let parts = model.blocks.iter().enumerate().map(|(number, block)| {
            if let Op::Latent(_) = block.op {
                let part = FlatPart { isa, kv, start: bytes, len: layout.in_page(number).len() };
                bytes += kv.bytes_for(part.len).next_multiple_of(CACHE_LINE);
                return Some(Part::Flat(part));
            }
            let Op::Attention(attention) = &block.op else { return None };
            if attention.shape.window.is_some() {
                return None;
            }
            let (shape, numbers, start) = (attention.shape, layout.numbers(number).len(), bytes);
            bytes += kv.bytes_for(numbers);
            if attention.indexer.is_some() {
                return Some(Part::Flat(FlatPart { isa, kv, start, len: numbers }));
            }
            bytes += if has_scales { numbers / shape.head_dim * size_of::<f16>() } else { 0 };
            Some(Part::Tiled(PagePart { shape, isa, kv, start }))
        });
        Self { parts: parts.collect(), bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn part(&self, block: usize) -> Part {
        self.parts[block].expect("the block is attention")
    }

    /// In order, each with the number of its block.
    pub fn parts(&self) -> impl Iterator<Item = (usize, Part)> {
        self.parts.iter().enumerate().filter_map(|(block, &part)| Some((block, part?)))
    }
}

/// What one attention block has in every page.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Tiled(PagePart),
    /// With an indexer, or with latents.
    Flat(FlatPart),
}

/// The same, laid out as this module describes.
#[derive(Clone, Copy)]
pub(crate) struct PagePart {
    shape: AttentionShape,
    isa: Isa,
    pub kv: KvType,
    /// In bytes.
    start: usize,
}

impl PagePart {
    /// Elements in one head's keys, and in its values.
    fn len(&self) -> usize {
        PAGE_TOKENS * self.shape.head_dim
    }

    /// The room of one head, in elements.
    fn head_len<E: Element>(&self) -> usize {
        let scales = if E::IS_INTEGER { self.len() / scaled_together::<E>(self.shape.head_dim) } else { 0 };
        2 * (self.len() + scales * size_of::<f16>() / size_of::<E>())
    }

    fn start<E: Element>(&self, head: usize) -> usize {
        self.start / size_of::<E>() + head * self.head_len::<E>()
    }

    /// Where a number lies among the keys (0) or the values (1).
    #[inline(always)]
    fn at<S: Simd, E: Element>(&self, half: usize, token: usize, dimension: usize) -> usize {
        let (row, column) = if half == 0 { (dimension, token) } else { (token, dimension) };
        let block = column / BLOCK * BLOCK * if half == 0 { self.shape.head_dim } else { PAGE_TOKENS };
        match is_paired::<S, E>() {
            true => block + (pairs::place(row) / 2 * BLOCK + column % BLOCK) * 2 + pairs::place(row) % 2,
            false => block + row * BLOCK + column % BLOCK,
        }
    }

    /// The keys and values of one head.
    #[inline(always)]
    pub fn head<'a, E: Element>(&self, page: &'a [f32], head: usize) -> [Half<'a, E>; 2] {
        let part = &bytemuck::cast_slice::<_, E>(page)[self.start::<E>(head)..][..self.head_len::<E>()];
        let (elements, scales) = part.split_at(2 * self.len());
        let scales: &[f16] = bytemuck::cast_slice(scales);
        let (elements, scales) = (elements.split_at(self.len()), scales.split_at(scales.len() / 2));
        [Half { elements: elements.0, scales: scales.0 }, Half { elements: elements.1, scales: scales.1 }]
    }

    /// Stores one token's keys and values, for all heads.
    pub fn store(&self, page: &mut [f32], token: usize, row: [&[f32]; 2]) {
        with_element!(self.isa, self.kv, S, E => self.store_as::<S, E>(page, token, row));
    }

    #[inline(always)]
    fn store_as<S: Simd, E: Element>(&self, page: &mut [f32], token: usize, row: [&[f32]; 2]) {
        let (dim, page) = (self.shape.head_dim, bytemuck::cast_slice_mut::<_, E>(page));
        let (run, mut narrowed) = (scaled_together::<E>(dim), vec![E::zeroed(); dim]);
        for head in 0..self.shape.kv_heads {
            let damaged;
            let mut row = row.map(|half| &half[head * dim..][..dim]);
            // Earlier tokens multiply this one's value by 0, which would not hide what is not a number. They do hide
            // its score, so the key carries the damage to the tokens that see it, and to no others.
            if !row.iter().all(|half| half.iter().fold(true, |finite, number| finite & number.is_finite())) {
                damaged = [vec![f32::NAN; dim], vec![0.0; dim]];
                row = [&damaged[0], &damaged[1]];
            }
            let part = &mut page[self.start::<E>(head)..][..self.head_len::<E>()];
            let (elements, scales) = part.split_at_mut(2 * self.len());
            let scales: &mut [f16] = bytemuck::cast_slice_mut(scales);
            for (half, elements) in elements.chunks_exact_mut(self.len()).enumerate() {
                for (i, (floats, into)) in row[half].chunks(run).zip(narrowed.chunks_mut(run)).enumerate() {
                    if let Some(scale) = narrow::<S, E>(floats, into) {
                        scales[(half * dim / run + i) * PAGE_TOKENS + token] = scale;
                    }
                }
                for (i, block) in narrowed.as_chunks::<BLOCK>().0.iter().enumerate() {
                    let elements = &mut elements[self.at::<S, E>(half, token, i * BLOCK)..];
                    // Each arm has its places as constants.
                    match half {
                        0 => (0..BLOCK).for_each(|j| elements[self.at::<S, E>(0, 0, j)] = block[j]),
                        _ => (0..BLOCK).for_each(|j| elements[self.at::<S, E>(1, 0, j)] = block[j]),
                    }
                }
            }
        }
    }

    /// Appends its numbers, in the order that backends share.
    pub fn read(&self, page: &[f32], numbers: &mut Vec<f32>) {
        with_element!(self.isa, self.kv, S, E => self.read_as::<S, E>(page, numbers));
    }

    #[inline(always)]
    fn read_as<S: Simd, E: Element>(&self, page: &[f32], numbers: &mut Vec<f32>) {
        let run = scaled_together::<E>(self.shape.head_dim);
        for half in 0..2 {
            let places: [_; BLOCK] = std::array::from_fn(|i| self.at::<S, E>(half, 0, i));
            for (token, head) in
                (0..PAGE_TOKENS).flat_map(|token| (0..self.shape.kv_heads).map(move |head| (token, head)))
            {
                let Half { elements, scales } = self.head::<E>(page, head)[half];
                for first in (0..self.shape.head_dim).step_by(BLOCK) {
                    let scale = scales.get(first / run * PAGE_TOKENS + token).map_or(1.0, |&scale| scale.into());
                    let elements = &elements[self.at::<S, E>(half, token, first)..];
                    numbers.extend(places.iter().map(|&place| elements[place].to_f32() * scale));
                }
            }
        }
    }

    /// The reverse of [`PagePart::read`].
    pub fn write(&self, page: &mut [f32], numbers: &[f32]) {
        let (keys, values) = numbers.split_at(numbers.len() / 2);
        let width = self.shape.kv_width();
        for (token, (key, value)) in keys.chunks(width).zip(values.chunks(width)).enumerate() {
            self.store(page, token, [key, value]);
        }
    }
}

/// What an attention block with a window has in every state: a ring of pages in F32.
pub(crate) struct Ring {
    /// How each page is laid out.
    pub part: PagePart,
    /// Its numbers in a state.
    pub numbers: Range<usize>,
    /// Those of one page.
    pub page_len: usize,
}

impl Ring {
    /// `None` without a window.
    pub fn new(shape: AttentionShape, isa: Isa, numbers: Range<usize>) -> Option<Self> {
        let page_len = numbers.len() / ring_pages(shape.window?);
        Some(Self { part: PagePart { shape, isa, kv: KvType::F32, start: 0 }, numbers, page_len })
    }

    /// Where a page of a conversation lies in its state.
    pub fn page(&self, page: usize) -> Range<usize> {
        let start = self.numbers.start + page * self.page_len % self.numbers.len();
        start..start + self.page_len
    }
}

/// Stores a run of floats as elements. Gives their scale, if they have one. What they then stand for is stored the same.
#[inline(always)]
fn narrow<S: Simd, E: Element>(floats: &[f32], into: &mut [E]) -> Option<f16> {
    if !E::IS_INTEGER {
        convert::<S, E>(floats, into);
        return None;
    }
    if size_of::<E>() == 1 {
        let Q8Block { scale, codes } = q8_block(floats);
        into.copy_from_slice(bytemuck::cast_slice(&codes));
        return Some(scale);
    }
    convert::<S, f16>(floats, bytemuck::cast_slice_mut(into));
    // Every F16 number is a multiple of the least.
    let (unit, least) = (pairs::stored_unit::<S>(BlockType::F16, bytemuck::cast_slice(into)), f16::from_bits(1));
    let unit = if unit < least.to_f32_const() { least.to_f32_const() } else { unit };
    for block in into.chunks_exact_mut(BLOCK) {
        let mut paired = [0.0; BLOCK / 2];
        pairs::round_into::<S>(BlockType::F16, bytemuck::cast_slice(block), unit, &mut paired);
        for (i, element) in block.iter_mut().enumerate() {
            *element = bytemuck::cast_slice(&paired)[pairs::place(i)];
        }
    }
    Some(f16::from_f32(unit))
}

#[inline(always)]
pub(crate) fn convert<S: Simd, E: Element>(floats: &[f32], into: &mut [E]) {
    for (floats, into) in floats.chunks_exact(S::LANES).zip(into.chunks_exact_mut(S::LANES)) {
        F::<S>::load(floats).store(into);
    }
}

/// A block that is the same when it is read and written back.
///
/// A scale below the normal range is so coarse that the block's own numbers may be given a smaller one.
#[inline(always)]
pub(crate) fn q8_block(floats: &[f32]) -> Q8Block {
    let mut block = Q8Block::new(floats);
    while block.scale < f16::MIN_POSITIVE {
        let again = Q8Block::new(&block.codes.map(|code| f32::from(code) * block.scale.to_f32()));
        if again.scale == block.scale {
            return again;
        }
        block = again;
    }
    block
}
