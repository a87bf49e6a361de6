//! The buffers between the products of one block.

use redlite_backend::Result;
use redlite_experts::Buffer;

use crate::buffer::zeroed;
use crate::matmul::Input;

/// The least room, which also lets a decoded token's experts and a split of its attention run in one phase.
const LEAST_TOKENS: usize = 64;
/// The most [room](Input::room) for the routed experts and the shared expert: one quantized, and one F16 or BF16.
const INNER_ENCODINGS: usize = 3;

/// Room goes in powers of two, so that similar steps share it.
pub(crate) fn room_for(tokens: usize) -> usize {
    tokens.next_power_of_two().max(LEAST_TOKENS)
}

pub(crate) struct Workspace {
    /// The normed residual stream.
    pub normed: Input,
    /// What the first matrices of a mixer, the router or a wave of experts give.
    pub projected: Buffer<f32>,
    /// The heads' results, or the results of a wave of experts.
    pub results: Buffer<f32>,
    /// The input of a mixer's last matrix, or of experts' down matrices.
    pub inner: Input,
    /// 0, 1, 2 and so on, for products that take consecutive rows.
    pub counting: Vec<u32>,
}

/// Numbers in each buffer of a [`Workspace`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs {
    pub normed: usize,
    /// The [room](Input::room) of `normed`.
    pub encodings: usize,
    pub projected: usize,
    pub results: usize,
    pub inner: usize,
    pub counting: usize,
}

impl Needs {
    /// For so many tokens, and waves of as many rows, through feed-forward networks of an inner `width`.
    pub fn of_waves(tokens: usize, hidden: usize, width: usize) -> Self {
        Self {
            normed: tokens * hidden,
            encodings: 0,
            projected: tokens * 2 * width,
            results: tokens * hidden,
            inner: tokens * width,
            counting: tokens,
        }
    }

    /// What serves both.
    pub fn max(self, other: Self) -> Self {
        Self {
            normed: self.normed.max(other.normed),
            encodings: self.encodings.max(other.encodings),
            projected: self.projected.max(other.projected),
            results: self.results.max(other.results),
            inner: self.inner.max(other.inner),
            counting: self.counting.max(other.counting),
        }
    }

    pub fn bytes(&self) -> usize {
        let inputs = Input::bytes(self.normed, self.encodings) + Input::bytes(self.inner, INNER_ENCODINGS);
        inputs + (self.projected + self.results) * size_of::<f32>()
    }
}

impl Workspace {
    pub fn new(needs: Needs) -> Result<Self> {
        Ok(Self {
            normed: Input::new(needs.normed, needs.encodings)?,
            projected: zeroed(needs.projected)?,
            results: zeroed(needs.results)?,
            inner: Input::new(needs.inner, INNER_ENCODINGS)?,
            counting: (0..needs.counting as u32).collect(),
        })
    }
}
