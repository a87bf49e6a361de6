//! Divides the shared memory of a block of the GEMV or the GEMM.

use redlite_gguf::BlockType;

use crate::abi::{CHOICE_BYTES, SPAN_COLS, SPREAD_BOOK_BYTES, STEP_COLS, TILE_ROWS, Weights, book_range};
use crate::stored::Stored;

/// A decoder may read a word past its row.
pub const SLACK: usize = 16;

/// The fewest columns that can be staged at a time.
fn unit(matrix: &Stored) -> usize {
    if matrix.kind.block_len() > 1 { SPAN_COLS } else { STEP_COLS }
}

/// The distance between rows in shared memory that holds `cols` columns. Copies start at a multiple of 16 bytes,
/// and an odd multiple puts eight rows in different banks.
fn row_stride(matrix: &Stored, cols: usize) -> usize {
    let aligned = [unit(matrix), matrix.stride].iter().all(|&cols| matrix.kind.bytes_for(cols).is_multiple_of(16));
    let bytes = matrix.kind.bytes_for(cols) + if aligned { 0 } else { 15 };
    16 * (bytes.div_ceil(16) | 1)
}

pub fn describe(matrix: &Stored) -> Weights {
    let Stored { address, scales, kind, rows, cols, .. } = *matrix;
    let (book_start, book_end) = books(&[*matrix]);
    let [rows, cols, span, row_bytes, book_start, book_end] =
        [rows, cols, kind.bytes_for(SPAN_COLS), matrix.row_bytes(), book_start, book_end].map(|n| n as i32);
    Weights {
        address,
        scales,
        kind: kind as i32,
        rows,
        cols,
        span,
        row_bytes,
        buffers: 1,
        book_start,
        book_end,
        ..Weights::default()
    }
}

/// Bytes of shared memory that the router's choice takes.
pub fn choice_bytes(experts: usize) -> usize {
    (CHOICE_BYTES + 8 * experts).next_multiple_of(128)
}

/// The columns of each of `splits` warps.
pub fn share(matrix: &Stored, splits: usize) -> usize {
    matrix.cols.div_ceil(splits).next_multiple_of(SPAN_COLS).min(matrix.cols)
}

/// A matrix in the longest even panels whose rows take at most `longest` bytes, or else in the shortest.
pub fn in_panels(matrix: &Stored, splits: usize, longest: usize) -> Weights {
    let mut panels = (1..).map(|count| share(matrix, splits).div_ceil(count).next_multiple_of(unit(matrix)));
    let panel = panels
        .find(|&panel| panel == unit(matrix) || row_stride(matrix, panel) <= longest)
        .expect("panels shrink to a unit");
    let [splits, share, panel, row_stride] =
        [splits, share(matrix, splits), panel, row_stride(matrix, panel)].map(|n| n as i32);
    Weights { splits, share, panel, row_stride, ..describe(matrix) }
}

/// The part of the code books that some matrices read.
pub fn books(matrices: &[Stored]) -> (usize, usize) {
    let ranges = matrices.iter().filter_map(|matrix| book_range(matrix.kind));
    ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0, 0))
}

/// What a block keeps in shared memory.
#[derive(Clone, Copy)]
pub struct SharedMemory {
    /// Whether the books of IQ2_XXS are spread over the banks.
    pub spread: bool,
    /// Between the books and the weights.
    pub input_bytes: usize,
    pub tiles: usize,
    pub splits: usize,
    /// Panels are as long as fit in this many bytes.
    pub target: usize,
}

impl SharedMemory {
    /// A dense matrix in one panel if that can be, and the bytes that its blocks take. With `finer` it may be shared
    /// among more warps for that. With `is_single` the products are those of one token, in whole numbers.
    pub fn lay_out_dense(self, matrix: Stored, finer: bool, is_single: bool) -> (Weights, usize) {
        let lay_out = |room: SharedMemory| {
            let (weights, bytes) = room.lay_out_gemv(&[matrix]);
            (weights[0], bytes)
        };
        let is_whole = |&(weights, bytes): &(Weights, usize)| weights.panel >= weights.share && bytes <= self.target;
        // Spreading the books takes about as long as it saves in two tiles.
        let spreads = is_single && matrix.kind == BlockType::IQ2_XXS && self.tiles > 2 * self.splits;
        let most = if finer { (self.tiles / self.splits).ilog2() } else { 0 };
        let split = |power: u32| lay_out(SharedMemory { splits: self.splits << power, ..self });
        let spread = spreads.then(|| lay_out(SharedMemory { spread: true, ..self }));
        spread.into_iter().chain((0..most).map(split)).find(is_whole).unwrap_or(split(most))
    }

    /// As [`SharedMemory::lay_out`], for the GEMV. A matrix that takes several panels gets two buffers if they fit.
    pub fn lay_out_gemv(&self, matrices: &[Stored]) -> (Vec<Weights>, usize) {
        self.lay_out_by(matrices, |matrix, longest| {
            let [whole, half] = [longest, longest / 2].map(|longest| in_panels(matrix, self.splits, longest));
            let doubles = whole.panel < whole.share && 2 * half.row_stride as usize <= longest;
            if doubles { Weights { buffers: 2, ..half } } else { whole }
        })
    }

    /// Matrices that one block reads, and the bytes that it takes.
    pub fn lay_out(&self, matrices: &[Stored]) -> (Vec<Weights>, usize) {
        self.lay_out_by(matrices, |matrix, longest| in_panels(matrix, self.splits, longest))
    }

    /// `cut` is given the bytes that a row may take.
    fn lay_out_by(&self, matrices: &[Stored], cut: impl Fn(&Stored, usize) -> Weights) -> (Vec<Weights>, usize) {
        let (book_start, book_end) = if self.spread { (0, SPREAD_BOOK_BYTES) } else { books(matrices) };
        let weights_at = book_end + self.input_bytes;
        let longest = self.target.saturating_sub(weights_at + SLACK) / (self.tiles * TILE_ROWS);
        let panelled = matrices.iter().map(|matrix| cut(matrix, longest));
        let tile_bytes = TILE_ROWS
            * panelled.clone().map(|weights| (weights.buffers * weights.row_stride) as usize).max().unwrap_or(0);
        let bytes = weights_at + self.tiles * tile_bytes + SLACK;
        let [book_start, book_end, weights_at, tile_bytes] =
            [book_start, book_end, weights_at, tile_bytes].map(|n| n as i32);
        (panelled.map(|weights| Weights { book_start, book_end, weights_at, tile_bytes, ..weights }).collect(), bytes)
    }
}
