//! Cuts matrix products into blocks and warps, and divides their shared memory.

use crate::abi::{
    CHOICE_BYTES, NARROW_TOKENS, NARROW_WARPS, PRODUCT_DENSE, PRODUCT_DOWN, PRODUCT_UP, Product, SPAN_COLS, STEP_COLS,
    TILE_ROWS, WIDE_INPUT_BYTES, WIDE_TOKENS, WIDE_WARPS, Weights, book_range,
};
use crate::driver::{Info, Shape};
use crate::weights::Stored;

/// The most shared memory that a block may have on every supported GPU.
pub const SHARED_LIMIT: usize = 99 << 10;
/// No two blocks of this size share a multiprocessor of the larger GPUs, and one of [`SHARED_LIMIT`] still fits beside it.
const ALONE_SHARED: usize = 124 << 10;
/// With this much, three wide blocks share a multiprocessor of the larger GPUs.
const WIDE_SHARED: usize = 75 << 10;
/// Most wide blocks that share their columns with others: three on each multiprocessor of the larger GPUs.
pub const MOST_SPLIT_BLOCKS: usize = 400;
/// A warp's sums replace its weights, which takes rows this long.
const LEAST_ROW_STRIDE: usize = NARROW_TOKENS * size_of::<f32>();
/// Between a narrow block's inputs and its weights, for sums over the block.
const SUMS_BYTES: usize = 128;
/// A decoder may read a word past its row.
pub const SLACK: usize = 16;

/// A matrix with at most this fraction of a launch's tiles is a small one.
const MINOR: usize = 8;

/// A launch of a matrix kernel, with the arguments that follow from the shapes alone.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub product: Product,
    pub shape: Shape,
}

/// The fewest columns that can be staged at a time.
fn unit(matrix: &Stored) -> usize {
    matrix.kind.block_len().max(STEP_COLS)
}

/// The distance between rows in shared memory that holds `cols` columns. Copies start at a multiple of 16 bytes,
/// and an odd multiple puts eight rows in different banks.
fn row_stride(matrix: &Stored, cols: usize) -> usize {
    let aligned = [unit(matrix), matrix.cols].iter().all(|&cols| matrix.kind.bytes_for(cols).is_multiple_of(16));
    let bytes = matrix.kind.bytes_for(cols) + if aligned { 0 } else { 15 };
    16 * (bytes.max(LEAST_ROW_STRIDE).div_ceil(16) | 1)
}

pub fn describe(matrix: &Stored) -> Weights {
    let Stored { address, kind, rows, cols } = *matrix;
    let (book_start, book_end) = books(&[*matrix]);
    let [rows, cols, span, book_start, book_end] =
        [rows, cols, kind.bytes_for(SPAN_COLS), book_start, book_end].map(|n| n as i32);
    Weights { address, kind: kind as i32, rows, cols, span, book_start, book_end, ..Weights::default() }
}

/// Bytes of shared memory that the router's choice takes.
pub fn choice_bytes(experts: usize) -> usize {
    (CHOICE_BYTES + 8 * experts).next_multiple_of(128)
}

/// The columns of each of `splits` warps.
fn share(matrix: &Stored, splits: usize) -> usize {
    matrix.cols.div_ceil(splits).next_multiple_of(SPAN_COLS).min(matrix.cols)
}

/// A matrix in the longest even slabs whose rows take at most `longest` bytes, or else in the shortest.
fn in_slabs(matrix: &Stored, splits: usize, longest: usize) -> Weights {
    let mut slabs = (1..).map(|count| share(matrix, splits).div_ceil(count).next_multiple_of(unit(matrix)));
    let slab = slabs
        .find(|&slab| slab == unit(matrix) || row_stride(matrix, slab) <= longest)
        .expect("slabs shrink to a unit");
    let [splits, share, slab, row_stride] =
        [splits, share(matrix, splits), slab, row_stride(matrix, slab)].map(|n| n as i32);
    Weights { splits, share, slab, row_stride, ..describe(matrix) }
}

/// The part of the code books that some matrices read.
pub fn books(matrices: &[Stored]) -> (usize, usize) {
    let ranges = matrices.iter().filter_map(|matrix| book_range(matrix.kind));
    ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0, 0))
}

/// What a block keeps in shared memory.
struct Room<'a> {
    matrices: &'a [Stored],
    input_bytes: usize,
    tiles: usize,
    splits: usize,
    /// Slabs are as long as fit in this many bytes.
    target: usize,
}

impl Room<'_> {
    fn cut(&self, grid: [usize; 3], warps: usize) -> Cut {
        let (book_start, book_end) = books(self.matrices);
        let weights_at = book_end + self.input_bytes;
        let longest = self.target.saturating_sub(weights_at + SLACK) / (self.tiles * TILE_ROWS);
        let mut product = Product {
            matrices: [Weights { first_tile: i32::MAX, first_block: i32::MAX, ..Weights::default() }; 4],
            book_start: book_start as i32,
            book_end: book_end as i32,
            weights_at: weights_at as i32,
            ..Product::default()
        };
        for (matrix, weights) in self.matrices.iter().zip(&mut product.matrices) {
            *weights = in_slabs(matrix, self.splits, longest);
        }
        Cut { product, shape: Shape::new(grid, 32 * warps) }
    }
}

impl Cut {
    /// Puts dense matrices' outputs side by side.
    fn side_by_side(mut self, matrices: &[Stored], tokens: usize) -> Self {
        for (matrix, weights) in matrices.iter().zip(&mut self.product.matrices) {
            weights.first_tile = self.product.tiles;
            self.product.tiles += matrix.tiles() as i32;
        }
        self.product.tokens = tokens as i32;
        self
    }

    /// Whether a narrow block has a thread for every eight columns of its one token, and so can norm it.
    pub fn can_norm(&self) -> bool {
        self.product.tokens == 1 && 8 * self.shape.threads >= self.product.matrices[0].cols as usize
    }

    fn widest_rows(&self) -> usize {
        self.product.matrices.iter().map(|weights| weights.row_stride as usize).max().unwrap_or(0)
    }

    /// Gives each of `tiles` tiles but the last rows of `stride` bytes.
    fn fit_last(mut self, tiles: usize, stride: usize) -> Self {
        self.product.warp_bytes = (TILE_ROWS * stride) as i32;
        self.shape.shared =
            self.product.weights_at as usize + TILE_ROWS * ((tiles - 1) * stride + self.widest_rows()) + SLACK;
        self
    }

    fn fit(self, tiles: usize) -> Self {
        self.fit_last(tiles, self.widest_rows())
    }
}

/// Cuts products for one GPU and one precision.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub multiprocessors: usize,
    pub exact: bool,
    /// Whether a block may have [`ALONE_SHARED`].
    roomy: bool,
    pub block_shared: usize,
}

fn all_tiles(matrices: &[Stored]) -> usize {
    matrices.iter().map(Stored::tiles).sum()
}

impl Geometry {
    pub fn new(info: &Info, exact: bool) -> Self {
        let Info { multiprocessors, block_shared, .. } = *info;
        Self { multiprocessors, exact, roomy: block_shared >= SHARED_LIMIT + ALONE_SHARED, block_shared }
    }

    /// The shared memory for a launch of `blocks`. A kernel that starts beside another is put wherever there is
    /// room, and two of its blocks on one multiprocessor take twice as long, so every other kernel asks to be `alone`.
    fn shared_for(&self, blocks: usize, alone: bool) -> usize {
        if alone && self.roomy && blocks <= self.multiprocessors { ALONE_SHARED } else { SHARED_LIMIT }
    }

    /// Completes a narrow launch that may have `shared` bytes. If it is alone, idle blocks cover the GPU.
    fn settle(&self, mut cut: Cut, shared: usize) -> Option<Cut> {
        let ([across, down, deep], all) = (cut.shape.grid, self.multiprocessors);
        cut.product.one_wave = (across * down * deep <= all).into();
        if shared == ALONE_SHARED && across * down * deep <= all {
            cut.shape.grid[0] = all / (down * deep);
            cut.shape.shared = cut.shape.shared.max(shared);
        }
        if self.roomy && cut.product.one_wave == 1 {
            // The others take the rest of a multiprocessor, so that only one fits beside a block that is alone.
            cut.shape.shared = cut.shape.shared.max(SHARED_LIMIT);
        }
        (cut.shape.shared <= shared).then_some(cut)
    }

    pub fn activation_bytes(&self) -> usize {
        if self.exact { 4 } else { 2 }
    }

    fn input_bytes(&self, cols: usize) -> usize {
        cols.next_multiple_of(STEP_COLS) * self.activation_bytes()
    }

    /// The units of work in a narrow block, each of `width` tiles, and the warps that share a tile, best first.
    /// A small product gets one block on each multiprocessor, and a large one many blocks of a third of the most.
    fn choices(&self, units: usize, width: usize, cols: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let most = NARROW_WARPS / width;
        let even = units.div_ceil(self.multiprocessors);
        let first = if even > most { most / 3 } else { even };
        (1..=first).rev().flat_map(move |count| {
            let splits = (most / count).min(cols.div_ceil(SPAN_COLS)).max(1);
            (0..=splits.ilog2()).rev().map(move |power| (count, 1 << power))
        })
    }

    /// Dense matrices with one input, for the narrow kernel.
    pub fn narrow(&self, matrices: &[Stored], tokens: usize, alone: bool) -> Option<Cut> {
        let (tiles, cols) = (all_tiles(matrices), matrices[0].cols);
        let most_tokens = if self.exact { 1 } else { tokens.min(NARROW_TOKENS) };
        (1..=most_tokens).rev().find_map(|block_tokens| {
            let runs = tokens.div_ceil(block_tokens);
            let mut cut = self.choices(tiles * runs, 1, cols).find_map(|(count, splits)| {
                let (warps, input_bytes) = (count * splits, block_tokens * self.input_bytes(cols) + SUMS_BYTES);
                let target = self.shared_for(tiles.div_ceil(count) * runs, alone);
                let room = Room { matrices, input_bytes, tiles: warps, splits, target };
                let mut cut = room.cut([0, runs, 1], warps);
                // A small matrix of a heavier type is shared among more warps, so that it needs no second slab.
                let longest = target.saturating_sub(cut.product.weights_at as usize + SLACK) / (warps * TILE_ROWS);
                for (matrix, weights) in matrices.iter().zip(&mut cut.product.matrices) {
                    if matrix.tiles() * MINOR <= tiles {
                        let mut finer =
                            (0..=(warps / splits).ilog2()).map(|power| in_slabs(matrix, splits << power, longest));
                        *weights = finer.clone().find(|weights| weights.slab >= weights.share).or(finer.next_back())?;
                    }
                    weights.first_block = cut.shape.grid[0] as i32;
                    cut.shape.grid[0] += matrix.tiles().div_ceil(warps / weights.splits as usize);
                }
                self.settle(cut.fit(warps), target)
            })?;
            cut.product.block_tokens = block_tokens as i32;
            Some(cut.side_by_side(matrices, tokens))
        })
    }

    /// A routed expert's gate and up, for each of `places` of each token.
    pub fn narrow_up(&self, matrices: &[Stored], experts: usize, places: usize, tokens: usize) -> Option<Cut> {
        let (matrices, tiles, cols) = (&matrices[..2], matrices[0].tiles(), matrices[0].cols);
        self.choices(tiles * places * tokens, 2, cols).find_map(|(count, splits)| {
            let (warps, input_bytes) = (2 * count * splits, self.input_bytes(cols) + choice_bytes(experts));
            let target = self.shared_for(tiles.div_ceil(count) * places * tokens, true);
            let room = Room { matrices, input_bytes, tiles: warps, splits, target };
            self.settle(room.cut([tiles.div_ceil(count), places, tokens], warps).fit(warps), target)
        })
    }

    /// Down for each token, over its `places`.
    pub fn narrow_down(&self, matrices: &[Stored], places: usize, tokens: usize) -> Option<Cut> {
        let input_bytes = self.input_bytes(matrices.iter().map(|matrix| matrix.cols).max()?);
        (1..=places.min(NARROW_WARPS)).rev().find_map(|warps| {
            let room =
                Room { matrices, input_bytes: warps * input_bytes, tiles: warps, splits: 1, target: SHARED_LIMIT };
            let cut = room.cut([matrices[0].tiles(), tokens, 1], warps);
            // When the last warp alone takes the shared expert, only it needs room for that, and can stage it whole.
            let mut whole = cut;
            matrices.get(1).inspect(|shared| whole.product.matrices[1] = in_slabs(shared, 1, usize::MAX));
            let routed_stride = cut.product.matrices[0].row_stride as usize;
            let whole = self.settle(whole.fit_last(warps, routed_stride), SHARED_LIMIT).filter(|_| warps == places);
            whole.or(self.settle(cut.fit(warps), SHARED_LIMIT))
        })
    }

    fn wide(&self, mode: usize, matrices: &[Stored], grid: [usize; 3]) -> Option<Cut> {
        let (tiles, splits) = (2 * WIDE_WARPS, grid[2]);
        let room = Room { matrices, input_bytes: WIDE_INPUT_BYTES, tiles, splits, target: WIDE_SHARED };
        let mut cut = room.cut(grid, WIDE_WARPS).fit(tiles);
        cut.shape.grid[2] = matrices[0].cols.div_ceil(share(&matrices[0], splits));
        cut.product.mode = mode as i32;
        (!self.exact && cut.shape.shared <= SHARED_LIMIT).then_some(cut)
    }

    /// Dense matrices for the wide kernel, if that is the faster. It decodes weights once for many tokens, but takes
    /// longer to start and to end. Where its blocks would leave the GPU idle, several share each tile's columns.
    pub fn wide_dense(&self, matrices: &[Stored], tokens: usize) -> Option<Cut> {
        /// Narrow blocks are faster up to this many steps on a multiprocessor.
        const NARROW_STEPS: usize = 64;
        const MOST_SPLITS: usize = 8;
        let (tiles, steps) = (all_tiles(matrices), matrices[0].cols.div_ceil(STEP_COLS));
        let narrow_steps = tiles * steps * tokens.div_ceil(NARROW_TOKENS);
        if tokens <= NARROW_TOKENS || narrow_steps <= NARROW_STEPS * self.multiprocessors {
            return None;
        }
        let (across, runs) = (tiles.div_ceil(2 * WIDE_WARPS), tokens.div_ceil(WIDE_TOKENS));
        let splits = (MOST_SPLIT_BLOCKS.min(3 * self.multiprocessors) / (across * runs)).clamp(1, MOST_SPLITS);
        Some(self.wide(PRODUCT_DENSE, matrices, [across, runs, splits])?.side_by_side(matrices, tokens))
    }

    /// Gate and up, then down, for at most `bundles` bundles.
    pub fn wide_experts(&self, up: &[Stored], down: &[Stored], bundles: usize) -> Option<[Cut; 2]> {
        let grid = |tiles: usize| [tiles.div_ceil(2 * WIDE_WARPS), bundles, 1];
        let up_tiles = 2 * up.iter().map(Stored::tiles).max()?;
        Some([self.wide(PRODUCT_UP, up, grid(up_tiles))?, self.wide(PRODUCT_DOWN, down, grid(down[0].tiles()))?])
    }
}

#[cfg(test)]
mod tests {
    use redlite_gguf::BlockType;

    use super::*;

    /// Every row of weights lies between the inputs and the end of the block's shared memory.
    fn check(cut: Cut, matrices: &[Stored], tiles_per_warp: usize) {
        let Cut { product, shape } = cut;
        assert!(shape.shared <= SHARED_LIMIT && shape.threads <= 32 * NARROW_WARPS, "{shape:?}");
        let last =
            product.weights_at as usize + (shape.threads / 32 * tiles_per_warp - 1) * product.warp_bytes as usize;
        for (matrix, weights) in matrices.iter().zip(product.matrices) {
            let (slab, row_bytes) = (weights.slab as usize, matrix.kind.bytes_for(matrix.cols));
            assert!(slab.is_multiple_of(STEP_COLS) && slab.is_multiple_of(matrix.kind.block_len()));
            let skew = (0..16).map(|row| (row * row_bytes + matrix.kind.bytes_for(slab)) % 16).max().unwrap();
            assert!(skew + matrix.kind.bytes_for(slab) <= weights.row_stride as usize, "{matrix:?}");
            assert!(last + TILE_ROWS * (weights.row_stride as usize) < shape.shared);
        }
    }

    #[test]
    fn every_pair_of_types_fits_every_gpu() {
        for (&first, &second) in BlockType::ALL.iter().flat_map(|a| BlockType::ALL.iter().map(move |b| (a, b))) {
            let pair = |rows, cols| [first, second].map(|kind| Stored { address: 0, kind, rows, cols });
            for (multiprocessors, exact, tokens) in [(20, false, 1), (84, false, 8), (132, false, 512), (170, true, 3)]
            {
                let geometry = Geometry { multiprocessors, exact, roomy: false, block_shared: SHARED_LIMIT };
                let (dense, up, down) = (pair(6144, 4096), pair(512, 2048), pair(2048, 512));
                check(geometry.narrow(&dense, tokens, true).unwrap(), &dense, 1);
                check(geometry.narrow_up(&up, 512, 11, tokens).unwrap(), &up, 1);
                check(geometry.narrow_down(&down, 11, tokens).unwrap(), &down, 1);
                match geometry.wide_experts(&up, &down, 9) {
                    Some([cut, _]) => check(cut, &up, 2),
                    None => assert!(exact || [first, second].contains(&BlockType::F32)),
                }
            }
        }
    }
}
