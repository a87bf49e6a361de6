//! How keys and values lie in a page.
//!
//! For each attention layer and KV head a page has the keys as `[token / 32][dimension][32]`, then the values as
//! `[dimension / 32][token][32]`. Both products of attention then read it in address order, with no shuffle.
//! In 8 bits the scales of the keys follow, then those of the values, each as `[dimension / 32][token]`.

use half::f16;
use redlite_backend::{KvType, PAGE_TOKENS, Q8Block};
use redlite_model::AttentionShape;

use crate::simd::{Element, F, MAX_LANES, Simd};

/// Columns that are stored together, and dimensions that share a scale.
pub(super) const BLOCK: usize = KvType::BLOCK;

/// Evaluates an expression with `$E` naming the elements of a type of page.
macro_rules! with_element {
    ($kv:expr, $E:ident => $body:expr) => {
        with_element!(@ $kv, $E, $body, F32 f32, F16 half::f16, Q8 i8)
    };
    (@ $kv:expr, $E:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $kv {$(
            redlite_backend::KvType::$variant => {
                type $E = $type;
                $body
            }
        )*}
    };
}
pub(crate) use with_element;

/// Whether elements are multiples of a scale.
pub(super) const fn is_scaled<E>() -> bool {
    size_of::<E>() == 1
}

impl Element for i8 {
    #[inline(always)]
    fn load<S: Simd>(from: &[Self]) -> F<S> {
        let mut floats = [0.0; MAX_LANES];
        for (float, &code) in floats.iter_mut().zip(&from[..S::LANES]) {
            *float = f32::from(code);
        }
        F::load(&floats)
    }

    fn store<S: Simd>(_: F<S>, _: &mut [Self]) {
        unreachable!("codes are stored a block at a time, with their scale");
    }

    fn to_f32(self) -> f32 {
        self.into()
    }
}

/// The keys or the values of one head in a page.
#[derive(Clone, Copy)]
pub(super) struct Half<'a, E> {
    pub elements: &'a [E],
    /// `[dimension / 32][token]`; empty unless the elements are scaled.
    pub scales: &'a [f16],
}

#[derive(Clone, Copy)]
pub(crate) struct PageLayout(pub AttentionShape);

impl PageLayout {
    /// Elements in one head's keys, and in its values.
    fn len(&self) -> usize {
        PAGE_TOKENS * self.0.head_dim
    }

    /// The room of one head, in elements.
    fn head_len<E>(&self) -> usize {
        if is_scaled::<E>() { KvType::Q8.bytes_for(2 * self.len()) } else { 2 * self.len() }
    }

    fn start<E>(&self, index: usize, head: usize) -> usize {
        (index * self.0.kv_heads + head) * self.head_len::<E>()
    }

    fn key_at(&self, token: usize, dimension: usize) -> usize {
        (token / BLOCK * self.0.head_dim + dimension) * BLOCK + token % BLOCK
    }

    fn value_at(&self, token: usize, dimension: usize) -> usize {
        (dimension / BLOCK * PAGE_TOKENS + token) * BLOCK + dimension % BLOCK
    }

    /// The keys and values of one head of attention layer `index`.
    #[inline(always)]
    pub(super) fn head<'a, E: Element>(&self, page: &'a [f32], index: usize, head: usize) -> [Half<'a, E>; 2] {
        let part = &bytemuck::cast_slice::<_, E>(page)[self.start::<E>(index, head)..][..self.head_len::<E>()];
        let (elements, scales) = part.split_at(2 * self.len());
        let scales: &[f16] = bytemuck::cast_slice(scales);
        let (elements, scales) = (elements.split_at(self.len()), scales.split_at(scales.len() / 2));
        [Half { elements: elements.0, scales: scales.0 }, Half { elements: elements.1, scales: scales.1 }]
    }

    /// Stores one token's keys and values, for all heads.
    #[inline(always)]
    pub(crate) fn store<S: Simd, E: Element>(&self, page: &mut [f32], index: usize, token: usize, row: [&[f32]; 2]) {
        let (dim, page) = (self.0.head_dim, bytemuck::cast_slice_mut::<_, E>(page));
        for head in 0..self.0.kv_heads {
            let part = &mut page[self.start::<E>(index, head)..][..self.head_len::<E>()];
            let (part, scales) = part.split_at_mut(2 * self.len());
            let ((keys, values), scales) = (part.split_at_mut(self.len()), bytemuck::cast_slice_mut(scales));
            for first in (0..dim).step_by(BLOCK) {
                let mut column = [E::zeroed(); BLOCK];
                let key_scale = narrow::<S, E>(&row[0][head * dim + first..], &mut column);
                for (i, key) in column.into_iter().enumerate() {
                    keys[self.key_at(token, first + i)] = key;
                }
                let value_scale =
                    narrow::<S, E>(&row[1][head * dim + first..], &mut values[self.value_at(token, first)..]);
                if is_scaled::<E>() {
                    scales[first / BLOCK * PAGE_TOKENS + token] = key_scale;
                    scales[(dim + first) / BLOCK * PAGE_TOKENS + token] = value_scale;
                }
            }
        }
    }

    /// A page of `layers` attention layers, in the order that backends share.
    pub fn read<E: Element>(&self, page: &[f32], layers: usize) -> Vec<f32> {
        let mut numbers = Vec::with_capacity(layers * 2 * PAGE_TOKENS * self.0.kv_width());
        for (index, half) in (0..layers).flat_map(|index| [(index, 0), (index, 1)]) {
            for (token, head) in (0..PAGE_TOKENS).flat_map(|token| (0..self.0.kv_heads).map(move |head| (token, head)))
            {
                let Half { elements, scales } = self.head::<E>(page, index, head)[half];
                for first in (0..self.0.head_dim).step_by(BLOCK) {
                    let scale = scales.get(first / BLOCK * PAGE_TOKENS + token).map_or(1.0, |&scale| scale.into());
                    let (at, step) =
                        if half == 0 { (self.key_at(token, first), BLOCK) } else { (self.value_at(token, first), 1) };
                    numbers.extend((0..BLOCK).map(|i| elements[at + i * step].to_f32() * scale));
                }
            }
        }
        numbers
    }

    /// The reverse of [`PageLayout::read`].
    #[inline(always)]
    pub fn write<S: Simd, E: Element>(&self, page: &mut [f32], numbers: &[f32]) {
        let width = self.0.kv_width();
        for (index, layer) in numbers.chunks(2 * PAGE_TOKENS * width).enumerate() {
            for token in 0..PAGE_TOKENS {
                let row = [&layer[token * width..], &layer[(PAGE_TOKENS + token) * width..]];
                self.store::<S, E>(page, index, token, row);
            }
        }
    }
}

/// Stores one block of floats as elements. Gives their scale, if they have one.
#[inline(always)]
fn narrow<S: Simd, E: Element>(floats: &[f32], into: &mut [E]) -> f16 {
    if is_scaled::<E>() {
        let Q8Block { scale, codes } = Q8Block::new(floats);
        into[..BLOCK].copy_from_slice(bytemuck::cast_slice(&codes));
        return scale;
    }
    for (floats, into) in floats[..BLOCK].chunks_exact(S::LANES).zip(into.chunks_exact_mut(S::LANES)) {
        F::<S>::load(floats).store(into);
    }
    f16::ONE
}
