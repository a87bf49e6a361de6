//! The dispatches of a GEMM, whose inputs have been packed.

use redlite_gguf::BlockType;

use super::{Multiplication, Operand, Recorder, work};
use crate::books::BOOKS;
use crate::kernel::{Form, Numbers, Part, Tiles};
use crate::shader::UNPACKED_TOGETHER;

/// A longer code book leaves a workgroup too little memory for wide tiles.
const MOST_WIDE_BOOK_WORDS: usize = 512;
/// Dense matrices take wide tiles with so many blocks of rows, and so many tiles. Fewer leave a large GPU idle.
const LEAST_WIDE: [usize; 2] = [16, 3];
/// From so many tiles on, decoding the weights once saves more than writing them out costs.
const LEAST_UNPACKED_TILES: usize = 8;

impl Recorder<'_> {
    fn may_be_wide(&self, operands: &[Operand]) -> bool {
        let has_room = |operand: &Operand| BOOKS.of(operand.0.kind).len() <= MOST_WIDE_BOOK_WORDS;
        self.variant().matrices.is_some() && operands.iter().all(has_room)
    }

    /// For all the matrices of a block's routed experts: wide, if the average expert fills three quarters of one.
    pub(super) fn routed_tiles(&self, operands: &[Operand]) -> Tiles {
        let (pairs, [_, tile]) =
            (self.tokens * operands[0].0.uses(), self.variant().gemm_tile(Numbers::Halves, Tiles::Wide));
        let are_full = 4 * pairs >= 3 * tile * self.model.experts_per_moe();
        if are_full && self.may_be_wide(operands) { Tiles::Wide } else { Tiles::Narrow }
    }

    fn dense_tiles(&self, numbers: Numbers, operands: &[Operand]) -> Tiles {
        let [rows, tile] = self.variant().gemm_tile(numbers, Tiles::Wide);
        let (blocks, tiles) = (operands.iter().map(|operand| operand.0.rows).sum::<usize>() / rows, self.tokens / tile);
        if numbers != Numbers::Halves || blocks < LEAST_WIDE[0] || tiles < LEAST_WIDE[1] {
            Tiles::Narrow
        } else if tiles >= LEAST_UNPACKED_TILES {
            Tiles::Unpacked
        } else if self.may_be_wide(operands) {
            Tiles::Wide
        } else {
            Tiles::Narrow
        }
    }

    pub(super) fn gemm(&mut self, numbers: Numbers, all: &Multiplication, operands: &[Operand]) {
        let (tokens, routed) = (self.tokens, operands[0].0.routed);
        let tiles = if routed.is_some() { all.tiles } else { self.dense_tiles(numbers, operands) };
        let (form, [_, tile]) = (Form::Gemm(numbers, tiles), self.variant().gemm_tile(numbers, tiles));
        if let Some(routed) = routed {
            let pairs = tokens * routed.top_k;
            let height = pairs / tile + self.model.experts_per_moe().min(pairs);
            self.product(form, all, operands, |blocks| [blocks, height, 1]);
        } else if tiles == Tiles::Unpacked {
            self.unpack_and_multiply(all, operands);
        } else {
            let dispatches = work(operands, tokens).div_ceil(self.most_gemm_work) as usize;
            let at_once = tokens.div_ceil(dispatches).next_multiple_of(tile);
            for first in (0..tokens).step_by(at_once) {
                let count = at_once.min(tokens - first);
                let dispatch = self.product(form, all, operands, |blocks| [blocks, count.div_ceil(tile), 1]);
                (dispatch.args.first, dispatch.work) = (first as u32, work(operands, count));
            }
        }
    }

    /// As many blocks of rows at a time as fit behind the inputs, which as F16 numbers take half their room at most.
    fn unpack_and_multiply(&mut self, all: &Multiplication, operands: &[Operand]) {
        let ([rows, tile], tokens) = (self.variant().gemm_tile(Numbers::Halves, Tiles::Unpacked), self.tokens);
        let (cols, blocks) = (operands[0].0.cols, operands.iter().map(|operand| operand.0.rows.div_ceil(rows)).sum());
        let fit = (2 * self.scratch.packed - tokens * cols) / (rows * cols.next_multiple_of(64));
        let each_work = (rows * cols * tokens) as u64;
        let most = fit.min((self.most_gemm_work / each_work) as usize).max(1);
        let at_once = usize::div_ceil(blocks, usize::div_ceil(blocks, most));
        // The product is then the same kernel for every format.
        let as_halves = |&(part, placed): &Operand| (Part { kind: BlockType::F16, ..part }, placed);
        let unpacked = Vec::from_iter(operands.iter().map(as_halves));
        for first in (0..blocks).step_by(at_once) {
            let count = at_once.min(blocks - first);
            let grid = [cols.div_ceil(UNPACKED_TOGETHER[1]), rows / UNPACKED_TOGETHER[0], count];
            let unpack = self.product(Form::Unpack, all, operands, |_| grid);
            (unpack.args.at[6], unpack.work) = (first as u32, 0);
            let form = Form::Gemm(Numbers::Halves, Tiles::Unpacked);
            let multiply = self.product(form, all, &unpacked, |_| [tokens.div_ceil(tile), count, 1]);
            (multiply.args.at[6], multiply.work) = (first as u32, each_work * count as u64);
        }
    }
}
