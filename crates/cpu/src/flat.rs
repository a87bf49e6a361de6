//! How attention with an indexer or latents keeps its part of a page: in the order that backends share, and then any
//! scales.
//!
//! It reads a few tokens here and there, so each key and each value lies in one piece.

use half::f16;
use redlite_backend::KvType;

use crate::pages::{BLOCK, convert, q8_block};
use crate::simd::{Element, F, Isa, Simd, U, prefetch, with_simd};

pub(crate) const CACHE_LINE: usize = 64;

/// What one block has in every page. Its numbers are counted from its own first.
#[derive(Clone, Copy)]
pub(crate) struct FlatPart {
    pub isa: Isa,
    pub kv: KvType,
    /// In bytes.
    pub start: usize,
    pub len: usize,
}

impl FlatPart {
    #[inline(always)]
    fn bytes<'a>(&self, page: &'a [f32]) -> &'a [u8] {
        &bytemuck::cast_slice(page)[self.start..][..self.kv.bytes_for(self.len)]
    }

    /// Stores whole blocks of numbers, from number `at`.
    #[inline(always)]
    pub fn store<S: Simd>(&self, page: &mut [f32], at: usize, numbers: &[f32]) {
        let part: &mut [u8] = &mut bytemuck::cast_slice_mut(page)[self.start..][..self.kv.bytes_for(self.len)];
        match self.kv {
            KvType::F32 => convert::<S, f32>(numbers, &mut bytemuck::cast_slice_mut(part)[at..]),
            KvType::F16 => convert::<S, f16>(numbers, &mut bytemuck::cast_slice_mut(part)[at..]),
            KvType::Q8 => {
                let (codes, scales) = part.split_at_mut(self.len);
                for (number, floats) in (at / BLOCK..).zip(numbers.chunks_exact(BLOCK)) {
                    let block = q8_block(floats);
                    codes[number * BLOCK..][..BLOCK].copy_from_slice(bytemuck::cast_slice(&block.codes));
                    bytemuck::cast_slice_mut(scales)[number] = block.scale;
                }
            }
        }
    }

    /// The reverse of [`FlatPart::store`].
    #[inline(always)]
    pub fn load<S: Simd>(&self, page: &[f32], at: usize, into: &mut [f32]) {
        let part = self.bytes(page);
        match self.kv {
            KvType::F32 => widen::<S, f32>(&bytemuck::cast_slice(part)[at..], None, into),
            KvType::F16 => widen::<S, f16>(&bytemuck::cast_slice(part)[at..], None, into),
            KvType::Q8 => {
                let (codes, scales) = part.split_at(self.len);
                for (number, into) in (at / BLOCK..).zip(into.chunks_exact_mut(BLOCK)) {
                    let scale = U::<S>::splat(bytemuck::cast_slice::<_, u16>(scales)[number].into()).half(0);
                    widen::<S, i8>(bytemuck::cast_slice(&codes[number * BLOCK..]), Some(scale), into);
                }
            }
        }
    }

    /// Starts to fetch `len` numbers from number `at`.
    #[inline(always)]
    pub fn prefetch(&self, page: &[f32], at: usize, len: usize) {
        let size = self.kv.bytes_for(1);
        for line in self.bytes(page)[at * size..][..len * size].chunks(CACHE_LINE) {
            prefetch(line.as_ptr());
        }
    }

    /// Appends all its numbers.
    pub fn read(&self, page: &[f32], numbers: &mut Vec<f32>) {
        let start = numbers.len();
        numbers.resize(start + self.len, 0.0);
        with_simd!(self.isa, S => self.load::<S>(page, 0, &mut numbers[start..]));
    }

    /// Replaces all its numbers.
    pub fn write(&self, page: &mut [f32], numbers: &[f32]) {
        with_simd!(self.isa, S => self.store::<S>(page, 0, numbers));
    }
}

#[inline(always)]
fn widen<S: Simd, E: Element>(elements: &[E], scale: Option<F<S>>, into: &mut [f32]) {
    for (elements, into) in elements[..into.len()].chunks_exact(S::LANES).zip(into.chunks_exact_mut(S::LANES)) {
        match scale {
            Some(scale) => (F::load(elements) * scale).store(into),
            None => F::<S>::load(elements).store(into),
        }
    }
}
