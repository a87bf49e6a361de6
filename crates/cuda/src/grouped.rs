//! Cuts products into the stages of the grouped GEMM.

use redlite_gguf::BlockType;

use crate::abi::{
    FEW_TOKENS, FIXED_SPAN_BYTES, GROUPED_AHEAD, GROUPED_COLS, GROUPED_GATES_BYTES, GROUPED_SUMS_BYTES, GROUPED_WARPS,
    Grouped, GroupedPart, MMA_TOKENS, PRODUCT_DENSE, PRODUCT_DOWN, PRODUCT_UP, Ptr, SPAN_COLS, TILE_ROWS,
};
use crate::driver::{LaunchConfig, SHARED_LIMIT};
use crate::geometry::{Geometry, PAIRED_SHARED};
use crate::image::ALIGN;
use crate::shared_memory::{SLACK, books};
use crate::stored::{Stored, columns};

/// Rows of a run in a tile.
const RUN_ROWS: usize = TILE_ROWS / 2;

/// A launch of the grouped GEMM, with the arguments that follow from the shapes alone.
#[derive(Clone, Copy, Debug)]
pub struct GroupedCut {
    pub grouped: Grouped,
    pub config: LaunchConfig,
}

/// Whether the grouped GEMM multiplies a format in whole numbers.
fn is_ternary(kind: BlockType) -> bool {
    matches!(kind, BlockType::IQ1_S | BlockType::IQ1_M)
}

/// One matrix, or a gate with its up, in stages that fit a ring of `ring` bytes.
fn part(matrices: &[Stored], bundles: usize, ring: usize) -> Option<GroupedPart> {
    let Stored { address, kind, rows, cols, stride, scales } = matrices[0];
    let (splits, row_bytes) = (cols.div_ceil(GROUPED_COLS), kind.bytes_for(cols));
    let (tiles, bytes) = (GROUPED_WARPS / splits, rows * row_bytes);
    // Rows whose length is an even multiple of 16 bytes come round to the same banks, and so are set apart there.
    let run_bytes = RUN_ROWS * tiles * row_bytes;
    let piece_bytes = match row_bytes.trailing_zeros() {
        ..5 => run_bytes,
        twos => row_bytes << 7u32.saturating_sub(twos),
    };
    let suits = kind.block_len() > 1 && run_bytes.is_multiple_of(ALIGN) && tiles > 0 && bytes < 1 << 30;
    // A slice's rows do not lie together.
    if !suits || cols < stride || matrices.iter().any(|matrix| matrix.kind != kind) {
        return None;
    }
    let run_room = run_bytes + 16 * (run_bytes / piece_bytes);
    let ahead = [GROUPED_AHEAD, 1, 0].into_iter().find(|ahead| (ahead + 1) * 2 * run_room <= ring)?;
    let (second, second_bytes, stage_step) = match matrices.get(1) {
        Some(up) => (up.address, bytes, run_bytes),
        None => (address + run_bytes as u64, bytes.saturating_sub(run_bytes), 2 * run_bytes),
    };
    let stages = bytes.div_ceil(stage_step);
    // Decoding takes about as long for any type but IQ1. The heavier wait for memory, and more so with no stage ahead.
    let cost = if is_ternary(kind) { 3 } else { 4 } + kind.bytes_for(SPAN_COLS) / 64 + if ahead == 0 { 3 } else { 0 };
    Some(GroupedPart {
        addresses: [address, second],
        scales: [scales, matrices.get(1).map_or(Ptr::NULL, |up| up.scales)],
        bytes: [bytes as i32, second_bytes as i32],
        kind: kind as i32,
        rows: rows as i32,
        cols: cols as i32,
        first_output: 0,
        bundles: bundles as i32,
        stages: stages as i32,
        units: stages as i32,
        unit_stages: 1,
        cost: cost as i32,
        tiles: tiles as i32,
        splits: splits as i32,
        stage_step: stage_step as i32,
        run_bytes: run_bytes as i32,
        piece_bytes: piece_bytes as i32,
        row_bytes: row_bytes as i32,
        split_bytes: kind.bytes_for(GROUPED_COLS) as i32,
        pieces_in_bytes: (1u64 << 32).div_ceil(piece_bytes as u64) as u32,
        run_room: run_room as i32,
        ahead: ahead as i32,
    })
}

impl GroupedCut {
    /// Shares the cost among `blocks`.
    fn among(mut self, blocks: usize) -> Self {
        self.config.grid[0] = blocks.max(2);
        self.grouped.share = (1u64 << 32).div_ceil(self.config.grid[0] as u64) as u32;
        self.grouped.fixed_cost = self.grouped.parts.iter().map(|part| part.bundles * part.units * part.cost).sum();
        self
    }

    /// Gives each block one unit, so that none has to start twice: the least with which `blocks` will do.
    fn in_whole_units(mut self, blocks: usize) -> Self {
        let parts = &mut self.grouped.parts[..self.grouped.part_count as usize];
        let unit = |part: &GroupedPart, budget: i32| (budget / part.cost).max(1);
        let units = |part: &GroupedPart, budget| (part.stages - 1) / unit(part, budget) + 1;
        let needed = |budget| parts.iter().map(|part| part.bundles * units(part, budget)).sum::<i32>() as usize;
        let costs = parts.iter().map(|part| part.stages * part.cost);
        let most = costs.max().unwrap_or(1);
        let budget = (1..most).find(|&budget| needed(budget) <= blocks).unwrap_or(most);
        let blocks = needed(budget);
        for part in parts {
            (part.unit_stages, part.units, part.cost) = (unit(part, budget), units(part, budget), 1);
        }
        self.among(blocks)
    }
}

impl Geometry {
    /// Whether two blocks of the grouped GEMM fit a multiprocessor.
    fn is_paired(&self) -> bool {
        self.block_shared >= 2 * PAIRED_SHARED
    }

    fn grouped_blocks(&self) -> usize {
        self.multiprocessors << usize::from(self.is_paired())
    }

    /// Each part is its matrices and its bundles. The grid is still to be chosen.
    fn grouped(&self, mode: usize, parts: &[(&[Stored], usize)]) -> Option<GroupedCut> {
        let all: Vec<_> = parts.iter().flat_map(|part| part.0).copied().collect();
        let (book_start, book_end) = books(&all);
        let ternary = all.iter().any(|matrix| is_ternary(matrix.kind));
        let rounding = if ternary { GROUPED_COLS / SPAN_COLS * FIXED_SPAN_BYTES } else { 0 };
        let ring_at = book_end + GROUPED_WARPS * (2 * GROUPED_SUMS_BYTES + rounding) + GROUPED_GATES_BYTES;
        let shared = if self.is_paired() { PAIRED_SHARED } else { SHARED_LIMIT };
        let mut grouped = Grouped {
            part_count: parts.len() as i32,
            scale: 1.0,
            mode: mode as i32,
            book_start: book_start as i32,
            book_end: book_end as i32,
            ring_at: ring_at as i32,
            ..Grouped::default()
        };
        for (&(matrices, bundles), place) in parts.iter().zip(&mut grouped.parts) {
            *place = part(matrices, bundles, shared - ring_at - SLACK)?;
        }
        (!self.exact)
            .then_some(GroupedCut { grouped, config: LaunchConfig::new([1; 3], 32 * GROUPED_WARPS).sharing(shared) })
    }

    /// Dense matrices for the grouped GEMM, if that is the fastest. The GEMV starts sooner, and the GEMM does
    /// not decode the weights again for each bundle.
    pub fn grouped_dense(&self, matrices: &[Stored], tokens: usize) -> Option<GroupedCut> {
        let bundles = tokens.div_ceil(MMA_TOKENS);
        let parts: Vec<_> = matrices.iter().map(|matrix| (std::slice::from_ref(matrix), bundles)).collect();
        let mut cut = self.grouped(PRODUCT_DENSE, &parts)?;
        cut.grouped.tokens = tokens as i32;
        for (part, first_output) in cut.grouped.parts.iter_mut().zip(columns(matrices)) {
            part.first_output = first_output as i32;
        }
        let stages = cut.grouped.parts.iter().map(|part| part.stages as usize).sum::<usize>() * bundles;
        // Stages on each multiprocessor, as measured on an H100.
        let fastest = match tokens {
            ..=FEW_TOKENS => 18..usize::MAX,
            _ if tokens <= MMA_TOKENS => 4..usize::MAX,
            _ => 1..18,
        };
        fastest.contains(&(stages / self.multiprocessors)).then(|| cut.in_whole_units(self.grouped_blocks()))
    }

    /// Gate and up, then down. Each list has the routed expert's, then the shared one's if there is one.
    pub fn grouped_experts(&self, up: &[Stored], down: &[Stored], shared_tokens: usize) -> Option<[GroupedCut; 2]> {
        let cut = |mode, matrices: &[Stored], each: usize| {
            // With no shared expert, its part has no bundles.
            let shared = (&matrices[matrices.len() - each..], shared_tokens.div_ceil(MMA_TOKENS));
            Some(self.grouped(mode, &[shared, (&matrices[..each], 0)])?.among(self.grouped_blocks()))
        };
        Some([cut(PRODUCT_UP, up, 2)?, cut(PRODUCT_DOWN, down, 1)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::Info;
    use crate::stored::joined;

    fn geometry(multiprocessors: usize, block_shared: usize) -> Geometry {
        Geometry::new(&Info { multiprocessors, block_shared, ..Info::default() }, false)
    }

    #[test]
    fn experts_of_every_block_type_fit_every_gpu() {
        for &kind in BlockType::ALL {
            let [up, down] = [(512, 2048), (2048, 512)].map(|(rows, cols)| Stored::new(0, kind, rows, cols));
            for block_shared in [SHARED_LIMIT, 227 << 10] {
                let cuts = geometry(84, block_shared).grouped_experts(&[up; 4], &[down; 2], 9);
                assert_eq!(cuts.is_some(), kind.block_len() > 1, "{kind}");
                for GroupedCut { grouped, config } in cuts.into_iter().flatten() {
                    let ring = (grouped.parts[1].ahead + 1) * 2 * grouped.parts[1].run_room;
                    assert!(
                        (grouped.ring_at + ring) as usize + SLACK <= config.shared && config.shared <= block_shared
                    );
                }
            }
        }
    }

    #[test]
    fn experts_need_not_be_whole_spans_wide() {
        for (kind, hidden, width) in [(BlockType::MXFP4, 2880, 2880), (BlockType::Q2_0, 2560, 640)] {
            let [up, down] = [(width, hidden), (hidden, width)].map(|(rows, cols)| Stored::new(0, kind, rows, cols));
            assert!(geometry(84, SHARED_LIMIT).grouped_experts(&[up; 2], &[down], 0).is_some(), "{kind}");
        }
    }

    #[test]
    fn dense_matrices_are_joined_and_cut_into_one_wave_of_whole_units() {
        let mut address = 0;
        let matrices =
            [(BlockType::IQ2_XXS, 8192), (BlockType::IQ2_XXS, 4096), (BlockType::Q8_0, 64)].map(|(kind, rows)| {
                let matrix = Stored::new(address, kind, rows, 2048);
                address += (rows * kind.bytes_for(2048)) as u64;
                matrix
            });
        let GroupedCut { grouped, config } = geometry(132, 227 << 10).grouped_dense(&joined(&matrices), 32).unwrap();
        let parts = grouped.parts.map(|part| (part.first_output, part.stages, part.units, part.unit_stages));
        assert_eq!((&parts[..2], config.grid[0]), (&[(0, 384, 64, 6), (12288, 2, 1, 2)][..], 260));
    }
}
