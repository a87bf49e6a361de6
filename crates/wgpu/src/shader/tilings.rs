//! How the kernels with cooperative matrices share out their work, as their own files describe it.

use crate::hardware::Matrices;
use crate::kernel::Tiles;
use crate::wgsl::Constants;

/// Columns that are staged together, and keys in a page.
const STEP: usize = 64;

/// The constants of `cooperative.wgsl`, for a workgroup of so many rows and tokens. Gives its subgroups.
pub fn gemm(matrices: Matrices, tiles: Tiles, [rows, tokens]: [usize; 2], constants: &mut Constants) -> usize {
    // A narrow tile is mostly decoding, for which it has a thread for each group. In a wide one, square shares of the
    // sums need the fewest loads from the workgroup's memory.
    let (subgroups, bands) = if tiles == Tiles::Narrow { (2 * rows / matrices.threads(), 1) } else { (4, 2) };
    let (down, across) = (tokens / bands / matrices.side, rows * bands / subgroups / matrices.side);
    let strip = if tiles == Tiles::Narrow { 1 } else { down };
    constants.integers(&[("BANDS", bands), ("DOWN", down), ("ACROSS", across), ("STRIP", strip)]);
    constants.flags(&[("UNPACKED", tiles == Tiles::Unpacked)]);
    subgroups
}

/// The constants of `flash.wgsl`, for a workgroup of so many rows. Gives its subgroups.
pub fn flash(matrices: Matrices, rows: usize, constants: &mut Constants) -> usize {
    let (side, threads) = (matrices.side, matrices.threads());
    let (head_dim, is_brief) = (constants.evaluate("HEAD_DIM"), rows == 2 * side);
    // Registers hold a subgroup's queries and sums.
    let (down, parts) = match is_brief {
        true => (1, 4),
        false if head_dim > 128 => (1, 2),
        false => (2, 2),
    };
    let (bands, chunk) = (rows / side / down, if side == 16 && head_dim.is_multiple_of(128) { 128 } else { STEP });
    let share = (STEP * rows / (bands * parts * threads)).max(8);
    let across = STEP / parts / side;
    constants.integers(&[("BANDS", bands), ("DOWN", down), ("ACROSS", across), ("CHUNK", chunk), ("SHARE", share)]);
    constants.flags(&[("IS_BRIEF", is_brief)]);
    bands * parts
}
