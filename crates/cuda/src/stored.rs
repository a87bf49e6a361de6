//! Matrices as they lie on the device.

use redlite_gguf::BlockType;
use redlite_model::{ExpertTensor, RoutedExperts};

use crate::abi::{Ptr, TILE_ROWS};
use crate::image::ALIGN;

/// A matrix in its file's format, or a slice of its columns.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    /// For a routed expert, the offset within the expert.
    pub address: u64,
    pub kind: BlockType,
    pub rows: usize,
    pub cols: usize,
    /// The columns of the whole matrix.
    pub stride: usize,
    /// Its scale tensor, with a number for each routed expert; or null.
    pub scales: Ptr<f32>,
}

impl Stored {
    pub fn new(address: u64, kind: BlockType, rows: usize, cols: usize) -> Self {
        Self { address, kind, rows, cols, stride: cols, scales: Ptr::NULL }
    }

    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// From one row to the next.
    pub fn row_bytes(&self) -> usize {
        self.kind.bytes_for(self.stride)
    }

    /// At most `cols` columns, from `first` on.
    pub fn slice(&self, first: usize, cols: usize) -> Self {
        Self { address: self.address + self.kind.bytes_for(first) as u64, cols: cols.min(self.cols - first), ..*self }
    }
}

/// Where the outputs of each of some matrices with one input start in a token's row, and last that row's length.
pub fn columns(matrices: &[Stored]) -> Vec<usize> {
    (0..=matrices.len()).map(|count| matrices[..count].iter().map(Stored::tiles).sum::<usize>() * TILE_ROWS).collect()
}

/// The same matrices, with neighbours of one type and scale as one wherever that leaves their outputs in place.
pub fn joined(matrices: &[Stored]) -> Vec<Stored> {
    let mut joined: Vec<Stored> = Vec::new();
    for matrix in matrices {
        let continues = |last: &&mut Stored| {
            let end = last.address + (last.rows * last.row_bytes()) as u64;
            (last.kind, last.scales.0, end) == (matrix.kind, matrix.scales.0, matrix.address)
                && last.rows.is_multiple_of(TILE_ROWS)
        };
        match joined.last_mut().filter(continues) {
            Some(last) => last.rows += matrix.rows,
            None => joined.push(*matrix),
        }
    }
    joined
}

/// Bytes from one of a mixture's routed experts to the next. Each is its gate, up and down matrices.
pub fn expert_stride(experts: &RoutedExperts) -> u64 {
    expert_parts(experts)[2].address + padded(&experts.down)
}

fn padded(tensor: &ExpertTensor) -> u64 {
    tensor.bytes().next_multiple_of(ALIGN) as u64
}

pub fn expert_parts(experts: &RoutedExperts) -> [Stored; 3] {
    let mut end = 0;
    experts.tensors().map(|tensor| {
        let address = end;
        end += padded(tensor);
        Stored::new(address, tensor.kind, tensor.rows, tensor.cols)
    })
}
