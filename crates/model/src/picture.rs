//! Pictures, as a vision tower takes them.

use std::sync::Arc;

use crate::TowerShape;

/// The size of a picture in tokens, which follow one another row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    /// How many it has.
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }

    /// How many patches those have.
    pub fn patches(self) -> usize {
        self.tokens() * TowerShape::JOINED
    }

    /// Its rows and columns of patches.
    pub fn sides(self) -> [usize; 2] {
        [2 * self.rows, 2 * self.columns]
    }

    /// The row and the column of a patch. Patches are numbered token by token, and row by row within each.
    pub fn patch_at(self, patch: usize) -> [usize; 2] {
        let token = patch / TowerShape::JOINED;
        [2 * (token / self.columns) + patch / 2 % 2, 2 * (token % self.columns) + patch % 2]
    }
}

/// A picture that has been resized to whole tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Picture {
    /// Each token covers a square of [`TowerShape::TOKEN_SIDE`] pixels.
    pub grid: Grid,
    /// `[row][column][red, green, blue]`.
    pub pixels: Arc<[u8]>,
}

impl Picture {
    /// Bytes in the pixels of one token.
    pub const TOKEN_BYTES: usize = TowerShape::JOINED * TowerShape::PATCH_VALUES;

    /// Writes a patch as the tower takes it: `[colour][row][column]`, standardized.
    pub fn write_patch(&self, shape: &TowerShape, patch: usize, into: &mut [f32]) {
        const SIDE: usize = TowerShape::PATCH_SIDE;
        let ([row, column], across) = (self.grid.patch_at(patch), self.grid.sides()[1]);
        for (number, line) in into[..TowerShape::PATCH_VALUES].chunks_mut(SIDE).enumerate() {
            let (colour, first) = (number / SIDE, ((row * SIDE + number % SIDE) * across + column) * SIDE);
            let [factor, offset] = shape.standardizing(colour);
            for (value, pixel) in line.iter_mut().zip(&self.pixels.as_chunks::<3>().0[first..]) {
                *value = f32::from(pixel[colour]) * factor + offset;
            }
        }
    }
}
