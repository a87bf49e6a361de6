//! Cuts matrix products into blocks and warps.

use crate::abi::{
    FEW_TOKENS, FIXED_SPAN_BYTES, GEMM_INPUT_BYTES, GEMM_TOKENS, GEMM_WARPS, GEMV_WARPS, MMA_TOKENS, PRODUCT_DENSE,
    PRODUCT_DOWN, PRODUCT_UP, Product, SPAN_COLS, SPREAD_BOOK_BYTES, SQUARES_BYTES, STEP_COLS, TILE_ROWS,
    WARPGROUP_GEMM_WARPS, WARPGROUP_INPUT_BYTES, WARPGROUP_TOKENS, Weights,
};
use crate::driver::{Info, LaunchConfig, SHARED_LIMIT};
use crate::shared_memory::{SLACK, SharedMemory, choice_bytes, in_panels, share};
use crate::stored::Stored;

/// No two blocks of this size share a multiprocessor of the larger GPUs, but one of [`SHARED_LIMIT`] fits beside it.
const ALONE_SHARED: usize = 124 << 10;
/// With this much, three GEMM blocks share a multiprocessor of the larger GPUs.
const GEMM_SHARED: usize = 75 << 10;
/// With this much, two blocks share a multiprocessor of the larger GPUs.
pub const PAIRED_SHARED: usize = 113 << 10;
/// Most GEMM blocks that share their columns with others: three on each multiprocessor of the larger GPUs.
pub const MOST_SPLIT_BLOCKS: usize = 400;

/// With more columns than this a token's inputs leave a GEMV block too little room, so it takes slices of a matrix.
pub const MOST_WHOLE_COLS: usize = 8192;
/// Of a slice. In every format the next one starts at a multiple of 16 bytes.
pub const SLICE_COLS: usize = 4096;

/// A matrix with at most this fraction of a launch's tiles is a small one.
const MINOR: usize = 8;

/// A launch of a matrix kernel, with the arguments that follow from the shapes alone.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub product: Product,
    pub config: LaunchConfig,
}

impl Cut {
    fn new(mode: usize, (matrices, shared): (Vec<Weights>, usize), grid: [usize; 3], warps: usize) -> Self {
        let absent = Weights { first_tile: i32::MAX, first_block: i32::MAX, ..Weights::default() };
        let matrices = std::array::from_fn(|index| matrices.get(index).copied().unwrap_or(absent));
        let product = Product { matrices, mode: mode as i32, ..Product::default() };
        Self { product, config: LaunchConfig::new(grid, 32 * warps).sharing(shared) }
    }

    /// Puts dense matrices' outputs side by side.
    fn side_by_side(mut self, matrices: &[Stored], tokens: usize) -> Self {
        for (matrix, weights) in matrices.iter().zip(&mut self.product.matrices) {
            weights.first_tile = self.product.tiles;
            self.product.tiles += matrix.tiles() as i32;
        }
        self.product.tokens = tokens as i32;
        self
    }

    /// The cut of one token, with blocks of its own for each of some.
    fn for_each(mut self, tokens: usize) -> Self {
        (self.config.grid[1], self.product.one_wave) = (tokens, 0);
        self
    }

    /// The most columns that any GEMV block can norm.
    pub const MOST_NORMED: usize = 8 * 32 * GEMV_WARPS;

    /// Whether a GEMV block has a thread for every eight columns of few tokens, and so can norm them.
    pub fn can_norm(&self) -> bool {
        self.product.tokens as usize <= FEW_TOKENS && 8 * self.config.threads >= self.product.matrices[0].cols as usize
    }
}

/// Cuts products for one GPU and one precision.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub multiprocessors: usize,
    pub exact: bool,
    /// Whether the warpgroups' GEMM may be used.
    pub has_warpgroups: bool,
    /// Whether a block may have [`ALONE_SHARED`].
    roomy: bool,
    pub block_shared: usize,
    cache_bytes: usize,
}

fn all_tiles(matrices: &[Stored]) -> usize {
    matrices.iter().map(Stored::tiles).sum()
}

impl Geometry {
    pub fn new(info: &Info, exact: bool) -> Self {
        let Info { multiprocessors, block_shared, cache_bytes, .. } = *info;
        let (has_warpgroups, roomy) = (info.has_warpgroups && !exact, block_shared >= SHARED_LIMIT + ALONE_SHARED);
        Self { multiprocessors, exact, has_warpgroups, roomy, block_shared, cache_bytes }
    }

    /// The shared memory for a launch of `blocks`. A kernel that starts beside another is put wherever there is
    /// room, and two of its blocks on one multiprocessor take twice as long, so every other kernel asks to be `alone`.
    fn shared_for(&self, blocks: usize, alone: bool) -> usize {
        if alone && self.roomy && blocks <= self.multiprocessors { ALONE_SHARED } else { SHARED_LIMIT }
    }

    /// Completes a GEMV launch that may have `shared` bytes. If it is alone, idle blocks cover the GPU.
    fn settle(&self, mut cut: Cut, input_bytes: usize, shared: usize) -> Option<Cut> {
        cut.product.input_bytes = input_bytes as i32;
        let ([across, down, deep], all) = (cut.config.grid, self.multiprocessors);
        cut.product.one_wave = (across * down * deep <= all).into();
        if shared == ALONE_SHARED && across * down * deep <= all {
            cut.config.grid[0] = all / (down * deep);
            cut.config.shared = cut.config.shared.max(shared);
        }
        if self.roomy && cut.product.one_wave == 1 {
            // The others take the rest of a multiprocessor, so that only one fits beside a block that is alone.
            cut.config.shared = cut.config.shared.max(SHARED_LIMIT);
        }
        (cut.config.shared <= shared).then_some(cut)
    }

    pub fn activation_bytes(&self) -> usize {
        if self.exact { 4 } else { 2 }
    }

    /// Shared memory for each of some tokens' inputs. A single token's are whole spans, and may be whole numbers.
    fn input_bytes(&self, cols: usize, tokens: usize) -> usize {
        let spans = cols.div_ceil(SPAN_COLS);
        match tokens {
            1 => spans * FIXED_SPAN_BYTES.max(SPAN_COLS * self.activation_bytes()),
            _ => cols.next_multiple_of(STEP_COLS) * self.activation_bytes(),
        }
    }

    /// The units of work in a GEMV block, each of `width` tiles, and the warps that share a tile, best first.
    /// A small product gets one block on each multiprocessor, and a large one many blocks of a third of the most.
    fn choices(&self, units: usize, width: usize, cols: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let most = GEMV_WARPS / width;
        let even = units.div_ceil(self.multiprocessors);
        let first = if even > most { most / 3 } else { even };
        (1..=first).rev().flat_map(move |count| {
            let splits = (most / count).min(cols.div_ceil(SPAN_COLS)).max(1);
            (0..=splits.ilog2()).rev().map(move |power| (count, 1 << power))
        })
    }

    /// The weights beyond their first panels that the running blocks of a GEMV launch ask for at once.
    fn requested_bytes(&self, Cut { product, config }: &Cut) -> usize {
        let Weights { share, panel, buffers, span, .. } = product.matrices[0];
        let running = self.multiprocessors * (self.block_shared / config.shared);
        let blocks = config.grid.iter().product::<usize>().min(running);
        blocks * config.threads / 32 * TILE_ROWS * ((share - buffers * panel).max(0) * span) as usize / SPAN_COLS
    }

    /// Dense matrices with one input, `block_tokens` at a time. `shared` gives the memory for a number of blocks.
    fn gemv_by(
        &self,
        matrices: &[Stored],
        tokens: usize,
        block_tokens: usize,
        shared: impl Fn(usize) -> usize,
    ) -> Option<Cut> {
        let (tiles, cols, runs) = (all_tiles(matrices), matrices[0].cols, tokens.div_ceil(block_tokens));
        let input_bytes = self.input_bytes(cols, block_tokens);
        let mut cut = self.choices(tiles * runs, 1, cols).find_map(|(count, splits)| {
            let (warps, target) = (count * splits, shared(tiles.div_ceil(count) * runs));
            let room = SharedMemory {
                spread: false,
                input_bytes: block_tokens * input_bytes + SQUARES_BYTES,
                tiles: warps,
                splits,
                target,
            };
            let [finer, even] = [true, false].map(|finer| {
                let (mut laid, mut bytes, mut blocks) = (Vec::new(), 0, 0);
                for &matrix in matrices {
                    let (weights, needed) = room.lay_out_dense(
                        matrix,
                        finer && matrix.tiles() * MINOR <= tiles,
                        block_tokens == 1 && !self.exact,
                    );
                    // A warp's sums replace its weights.
                    let tile_bytes = weights.tile_bytes.max((block_tokens * TILE_ROWS * size_of::<f32>()) as i32);
                    laid.push(Weights { first_block: blocks as i32, tile_bytes, ..weights });
                    bytes = bytes.max(needed + warps * (tile_bytes - weights.tile_bytes) as usize);
                    blocks += matrix.tiles().div_ceil(warps / weights.splits as usize);
                }
                // Warps that are too few for another tile can still let the block norm its inputs.
                let spans = cols.div_ceil(SPAN_COLS);
                let are_spare = |weights: &Weights| spans / weights.splits as usize == warps / weights.splits as usize;
                let norms = block_tokens == 1 && spans <= GEMV_WARPS && laid.iter().all(are_spare);
                let warps = if norms { warps.max(spans) } else { warps };
                self.settle(Cut::new(PRODUCT_DENSE, (laid, bytes), [blocks, runs, 1], warps), input_bytes, target)
            });
            // The first of those that need no second wave.
            finer.into_iter().chain(even).min_by_key(|cut| cut.product.one_wave == 0)
        })?;
        cut.product.block_tokens = block_tokens as i32;
        // The kernels for few tokens have two buffers instead.
        cut.product.prefetches = (block_tokens > 1 && self.requested_bytes(&cut) <= self.cache_bytes / 4).into();
        Some(cut.side_by_side(matrices, tokens))
    }

    /// Dense matrices for the GEMV.
    pub fn gemv(&self, matrices: &[Stored], tokens: usize, alone: bool) -> Option<Cut> {
        if (2..=FEW_TOKENS).contains(&tokens) {
            let mut one = self.gemv(matrices, 1, alone)?;
            one.product.tokens = tokens as i32;
            return Some(self.gemv_few(one, matrices, alone).unwrap_or(one.for_each(tokens)));
        }
        let mut sizes = (1..=if self.exact { 1 } else { tokens.min(MMA_TOKENS) }).rev();
        sizes.find_map(|size| self.gemv_by(matrices, tokens, size, |blocks| self.shared_for(blocks, alone)))
    }

    /// The cut of one token with room in each block for all of a few, if there is that room.
    fn gemv_few(&self, mut cut: Cut, matrices: &[Stored], alone: bool) -> Option<Cut> {
        let (product, target) = (&mut cut.product, self.shared_for(cut.config.grid[0], alone));
        product.block_tokens = (product.tokens as usize).next_power_of_two() as i32;
        let input_bytes = (product.block_tokens * product.input_bytes) as usize + SQUARES_BYTES;
        for (&matrix, weights) in matrices.iter().zip(&mut product.matrices) {
            let splits = weights.splits as usize;
            let tiles = cut.config.threads / 32 / splits * splits;
            let room = |spread| SharedMemory { spread, input_bytes, tiles, splits, target }.lay_out_gemv(&[matrix]);
            let spread = (weights.book_end as usize == SPREAD_BOOK_BYTES).then(|| room(true));
            let is_whole = |(laid, bytes): &(Vec<Weights>, usize)| laid[0].panel >= laid[0].share && *bytes <= target;
            let (laid, bytes) = spread.filter(is_whole).unwrap_or_else(|| room(false));
            *weights = Weights { first_tile: weights.first_tile, first_block: weights.first_block, ..laid[0] };
            cut.config.shared = cut.config.shared.max(bytes);
        }
        (!self.exact && cut.config.shared <= target).then_some(cut)
    }

    /// The same for more tokens, if one wave of blocks that take all of a multiprocessor's memory can do it. That is
    /// the fastest way, since weights are decoded once for up to 32 tokens and no block waits for another.
    pub fn packed(&self, matrices: &[Stored], tokens: usize) -> Option<Cut> {
        /// With no more tiles than this on a multiprocessor, bringing more tokens' inputs takes longer than it saves.
        const FEW_TILES: usize = 2;
        let is_few = |size: usize| all_tiles(matrices) * tokens.div_ceil(size) <= FEW_TILES * self.multiprocessors;
        let suits = self.roomy && !self.exact && matrices[0].cols <= MOST_WHOLE_COLS;
        if !suits || tokens <= MMA_TOKENS || is_few(MMA_TOKENS) {
            return None;
        }
        let sizes = [32, 16].into_iter().filter(|size| !is_few(size / 2));
        let mut cuts = sizes.filter_map(|size| {
            self.gemv_by(matrices, tokens, tokens.div_ceil(tokens.div_ceil(size)), |_| self.block_shared)
        });
        cuts.find(|cut| cut.product.one_wave == 1)
    }

    /// A routed expert's gate and up, for each of `places` of each token.
    pub fn gemv_up(&self, matrices: &[Stored], experts: usize, places: usize, tokens: usize) -> Option<Cut> {
        let (matrices, tiles, cols) = (&matrices[..2], matrices[0].tiles(), matrices[0].cols);
        let input_bytes = self.input_bytes(cols, 1);
        // Few tokens' sums are added up as those of one are.
        let is_few = (2..=FEW_TOKENS).contains(&tokens);
        let one = is_few.then(|| self.gemv_up(matrices, experts, places, 1)).flatten();
        let same = one.map(|one| (one.config.threads / 64, one.product.matrices[0].splits as usize));
        let same = same.map(|(pairs, splits)| (pairs / splits, splits));
        // Where one token's warps would have many columns each, twice as many blocks of half as many tiles are faster.
        let choices = || self.choices(tiles * places * tokens, 2, cols);
        let long = choices().next().filter(|&(_, splits)| tokens == 1 && cols > 4 * SPAN_COLS * splits);
        let halved = long.and_then(|(most, _)| choices().find(|&(count, _)| count <= most / 2));
        same.into_iter().chain(halved).chain(choices()).find_map(|(count, splits)| {
            let (warps, target) = (2 * count * splits, self.shared_for(tiles.div_ceil(count) * places * tokens, true));
            let room = SharedMemory {
                spread: false,
                input_bytes: 2 * input_bytes + choice_bytes(experts),
                tiles: warps,
                splits,
                target,
            };
            let grid = [tiles.div_ceil(count), tokens, places];
            self.settle(Cut::new(PRODUCT_UP, room.lay_out_gemv(matrices), grid, warps), input_bytes, target)
        })
    }

    /// Down for each token, over its `places`.
    pub fn gemv_down(&self, matrices: &[Stored], places: usize, tokens: usize) -> Option<Cut> {
        let input_bytes = self.input_bytes(matrices.iter().map(|matrix| matrix.cols).max()?, 1);
        (1..=places.min(GEMV_WARPS)).rev().find_map(|warps| {
            let room = SharedMemory {
                spread: false,
                input_bytes: warps * input_bytes,
                tiles: warps,
                splits: 1,
                target: SHARED_LIMIT,
            };
            let cut = Cut::new(PRODUCT_DOWN, room.lay_out(matrices), [matrices[0].tiles(), tokens, 1], warps);
            // When the last warp alone takes the shared expert, only it needs room for that, and can stage it whole.
            let whole = matrices.get(1).filter(|_| warps == places).and_then(|shared| {
                let (mut whole, Weights { panel, row_stride, .. }) = (cut, in_panels(shared, 1, usize::MAX));
                let [routed, shared, ..] = &mut whole.product.matrices;
                routed.tile_bytes = TILE_ROWS as i32 * routed.row_stride;
                *shared = Weights { panel, row_stride, tile_bytes: routed.tile_bytes, ..*shared };
                let last_at = (routed.weights_at + (warps as i32 - 1) * routed.tile_bytes) as usize;
                whole.config.shared = last_at + TILE_ROWS * row_stride.max(routed.row_stride) as usize + SLACK;
                self.settle(whole, input_bytes, SHARED_LIMIT)
            });
            whole.or(self.settle(cut, input_bytes, SHARED_LIMIT))
        })
    }

    /// The same with several warps for each place, if there are few places and no shared expert.
    pub fn gemv_down_split(&self, matrices: &[Stored], places: usize, tokens: usize) -> Option<Cut> {
        let [matrix] = matrices else { return None };
        let splits = Some((GEMV_WARPS / places).min(matrix.cols.div_ceil(SPAN_COLS))).filter(|&splits| splits > 1)?;
        let (input_bytes, tiles) = (self.input_bytes(matrix.cols, 1), places * splits);
        let room =
            SharedMemory { spread: false, input_bytes: places * input_bytes, tiles, splits, target: SHARED_LIMIT };
        let cut = Cut::new(PRODUCT_DOWN, room.lay_out_gemv(matrices), [matrix.tiles(), tokens, 1], tiles);
        self.settle(cut, input_bytes, SHARED_LIMIT)
    }

    fn gemm(&self, mode: usize, matrices: &[Stored], grid: [usize; 3]) -> Option<Cut> {
        let (tiles, splits) = (2 * GEMM_WARPS, grid[2]);
        let room = SharedMemory { spread: false, input_bytes: GEMM_INPUT_BYTES, tiles, splits, target: GEMM_SHARED };
        let mut cut = Cut::new(mode, room.lay_out(matrices), grid, GEMM_WARPS);
        cut.config.grid[2] = matrices[0].cols.div_ceil(share(&matrices[0], splits));
        (!self.exact && cut.config.shared <= SHARED_LIMIT).then_some(cut)
    }

    /// Dense matrices for the GEMM, if that is the faster. It decodes weights once for many tokens, but takes
    /// longer to start and to end. Where its blocks would leave the GPU idle, several share each tile's columns.
    pub fn gemm_dense(&self, matrices: &[Stored], tokens: usize) -> Option<Cut> {
        /// GEMV blocks are faster up to this many steps on a multiprocessor.
        const GEMV_STEPS: usize = 64;
        /// More inputs than this crowd a GEMV block's weights out, which tells in a product of more steps than this.
        const CROWDED: (usize, usize) = (32 << 10, 16 << 10);
        const MOST_SPLITS: usize = 8;
        let (tiles, steps) = (all_tiles(matrices), matrices[0].cols.div_ceil(STEP_COLS));
        let gemv_steps = tiles * steps * tokens.div_ceil(MMA_TOKENS);
        let is_crowded = tokens * matrices[0].cols > CROWDED.0 && gemv_steps > CROWDED.1;
        if tokens <= FEW_TOKENS
            || (tokens <= MMA_TOKENS && !is_crowded)
            || gemv_steps <= GEMV_STEPS * self.multiprocessors
        {
            return None;
        }
        let (across, runs) = (tiles.div_ceil(2 * GEMM_WARPS), tokens.div_ceil(GEMM_TOKENS));
        let splits = (MOST_SPLIT_BLOCKS.min(3 * self.multiprocessors) / (across * runs)).clamp(1, MOST_SPLITS);
        Some(self.gemm(PRODUCT_DENSE, matrices, [across, runs, splits])?.side_by_side(matrices, tokens))
    }

    /// Gate and up, then down, for at most `bundles` bundles.
    pub fn gemm_experts(&self, up: &[Stored], down: &[Stored], bundles: usize) -> Option<[Cut; 2]> {
        let grid = |tiles: usize| [tiles.div_ceil(2 * GEMM_WARPS), bundles, 1];
        let up_tiles = 2 * up.iter().map(Stored::tiles).max()?;
        Some([self.gemm(PRODUCT_UP, up, grid(up_tiles))?, self.gemm(PRODUCT_DOWN, down, grid(down[0].tiles()))?])
    }

    /// The warpgroups' GEMM for `tiles` tiles and `runs` runs of tokens, or bundles.
    fn warpgroup_gemm(&self, mode: usize, matrices: &[Stored], tiles: usize, runs: usize) -> Option<Cut> {
        /// A block takes further tiles until it has this many steps, which makes up for the time that it takes to start.
        const STEPS: usize = 16;
        /// But not if that leaves a multiprocessor fewer blocks than this.
        const BLOCKS: usize = 8;
        let (warps, input_bytes) = (WARPGROUP_GEMM_WARPS, WARPGROUP_INPUT_BYTES);
        let (across, steps) = (tiles.div_ceil(warps), matrices[0].cols.div_ceil(STEP_COLS));
        let is_even = (mode == PRODUCT_DOWN || matrices.len() == 1) && matrices[0].rows == across * warps * TILE_ROWS;
        let most = if is_even { (STEPS / steps).min(across * runs / (BLOCKS * self.multiprocessors)) } else { 1 };
        let rounds = (2..=most).rfind(|&rounds| across.is_multiple_of(rounds)).unwrap_or(1);
        let room = SharedMemory { spread: false, input_bytes, tiles: warps, splits: 1, target: PAIRED_SHARED };
        let mut cut = Cut::new(mode, room.lay_out(matrices), [across / rounds, runs, 1], warps);
        (cut.product.rounds, cut.product.block_tokens) = (rounds as i32, WARPGROUP_TOKENS as i32);
        (self.has_warpgroups && cut.config.shared <= self.block_shared).then_some(cut)
    }

    /// Dense matrices for the warpgroups' GEMM, if they give it enough blocks. If need be, a block takes fewer tokens.
    pub fn warpgroup_dense(&self, matrices: &[Stored], tokens: usize) -> Option<Cut> {
        let tiles = all_tiles(matrices);
        let blocks = |size: usize| tiles.div_ceil(WARPGROUP_GEMM_WARPS) * tokens.div_ceil(size);
        let size = if 2 * blocks(WARPGROUP_TOKENS) > self.multiprocessors { WARPGROUP_TOKENS } else { GEMM_TOKENS };
        if tokens <= GEMM_TOKENS || 2 * blocks(size) < self.multiprocessors {
            return None;
        }
        let mut cut = self.warpgroup_gemm(PRODUCT_DENSE, matrices, tiles, tokens.div_ceil(size))?;
        cut.product.block_tokens = size as i32;
        Some(cut.side_by_side(matrices, tokens))
    }

    /// As [`Geometry::gemm_experts`]. Up writes whole steps of down.
    pub fn warpgroup_experts(&self, up: &[Stored], down: &[Stored], bundles: usize) -> Option<[Cut; 2]> {
        let up_tiles = 2 * up.iter().map(|matrix| matrix.rows).max()?.next_multiple_of(STEP_COLS) / TILE_ROWS;
        let up = self.warpgroup_gemm(PRODUCT_UP, up, up_tiles, bundles)?;
        Some([up, self.warpgroup_gemm(PRODUCT_DOWN, down, down[0].tiles(), bundles)?])
    }
}

#[cfg(test)]
mod tests {
    use redlite_gguf::BlockType;

    use super::*;

    fn geometry(multiprocessors: usize, block_shared: usize, exact: bool) -> Geometry {
        Geometry::new(&Info { multiprocessors, block_shared, cache_bytes: 50 << 20, ..Info::default() }, exact)
    }

    /// Every row of weights lies between the inputs and the end of the block's shared memory.
    fn check(cut: Cut, matrices: &[Stored], tiles_per_warp: usize) {
        let Cut { product, config } = cut;
        assert!(config.shared <= SHARED_LIMIT && config.threads <= 32 * GEMV_WARPS, "{config:?}");
        for (matrix, weights) in matrices.iter().zip(product.matrices) {
            let last =
                weights.weights_at as usize + (config.threads / 32 * tiles_per_warp - 1) * weights.tile_bytes as usize;
            let (panel, row_bytes) = (weights.panel as usize, matrix.row_bytes());
            assert!(panel.is_multiple_of(STEP_COLS) && panel.is_multiple_of(matrix.kind.block_len()));
            let skew = (0..16).map(|row| (row * row_bytes + matrix.kind.bytes_for(panel)) % 16).max().unwrap();
            assert!(skew + matrix.kind.bytes_for(panel) <= weights.row_stride as usize, "{matrix:?}");
            assert!(last + TILE_ROWS * ((weights.buffers * weights.row_stride) as usize) < config.shared);
        }
    }

    #[test]
    fn every_pair_of_types_fits_every_gpu() {
        for (&first, &second) in BlockType::ALL.iter().flat_map(|a| BlockType::ALL.iter().map(move |b| (a, b))) {
            let pair = |rows, cols| [first, second].map(|kind| Stored::new(0, kind, rows, cols));
            for (multiprocessors, exact, tokens) in [(20, false, 1), (84, false, 8), (132, false, 512), (170, true, 3)]
            {
                let geometry = geometry(multiprocessors, SHARED_LIMIT, exact);
                let (dense, up, down) = (pair(6144, 4096), pair(512, 2048), pair(2048, 512));
                check(geometry.gemv(&dense, tokens, true).unwrap(), &dense, 1);
                check(geometry.gemv_up(&up, 512, 11, tokens).unwrap(), &up, 1);
                check(geometry.gemv_down(&down, 11, tokens).unwrap(), &down, 1);
                match geometry.gemm_experts(&up, &down, 9) {
                    Some([cut, _]) => check(cut, &up, 2),
                    None => assert!(exact || [first, second].contains(&BlockType::F32)),
                }
            }
        }
    }

    #[test]
    fn a_dense_matrix_of_any_width_fits_every_gpu() {
        for (&kind, exact) in BlockType::ALL.iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            let down = Stored::new(0, kind, 5120, 25_600);
            let slices: Vec<_> = (0..down.cols).step_by(SLICE_COLS).map(|at| down.slice(at, SLICE_COLS)).collect();
            assert_eq!(slices.iter().map(|slice| slice.cols).sum::<usize>(), down.cols);
            assert!(slices.iter().all(|slice| slice.address.is_multiple_of(16)), "{kind}");
            for matrix in slices.into_iter().chain([Stored::new(0, kind, 51_200, MOST_WHOLE_COLS)]) {
                for (multiprocessors, tokens) in [(20, 1), (84, 8), (132, 2)] {
                    let cut = geometry(multiprocessors, SHARED_LIMIT, exact).gemv(&[matrix], tokens, true);
                    check(cut.unwrap(), &[matrix], 1);
                }
            }
        }
    }

    #[test]
    fn four_wide_experts_keep_all_of_a_block_s_warps_busy() {
        let down = [Stored::new(0, BlockType::MXFP4, 2880, 2880)];
        let cut = geometry(84, SHARED_LIMIT, false).gemv_down_split(&down, 4, 1).unwrap();
        assert_eq!(cut.config.threads, 32 * GEMV_WARPS);
        check(cut, &down, 1);
    }

    #[test]
    fn the_80b_has_one_wave_of_blocks_on_an_h100() {
        let geometry = geometry(132, 227 << 10, false);
        let matrix = |kind, rows, cols| Stored::new(0, kind, rows, cols);
        let inputs = [matrix(BlockType::IQ2_XXS, 12288, 2048), matrix(BlockType::Q8_0, 64, 2048)];
        let Cut { product, config } = geometry.gemv(&inputs, 1, true).unwrap();
        assert_eq!((config.grid, product.matrices[0].book_end as usize), ([132, 1, 1], SPREAD_BOOK_BYTES));
        let packed = |matrices| geometry.packed(matrices, 32).map(|cut| (cut.product.block_tokens, cut.config.grid));
        let (output, router) = ([matrix(BlockType::Q4_K, 2048, 4096)], [matrix(BlockType::F16, 512, 2048)]);
        assert_eq!(
            [&inputs[..], &output, &router].map(packed),
            [Some((32, [132, 1, 1])), Some((16, [64, 2, 1])), None]
        );
    }
}
