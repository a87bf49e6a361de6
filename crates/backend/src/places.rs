//! Where pictures lie in a conversation, and the places by which its tokens are rotated.

use std::ops::Range;

use redlite_model::Grid;

/// A picture in a conversation. Its tokens have the id of the model's pad for pictures.
#[derive(Clone, Copy, Debug)]
pub struct Placed<'a> {
    /// The position of its first token.
    pub start: usize,
    /// Its size.
    pub grid: Grid,
    /// `[token][hidden]`, which replace those of the pads. Only a span of the trunk that has some of its tokens as ids
    /// needs them. Without them the MTP head takes the pads' own.
    pub embeddings: &'a [f32],
}

impl Placed<'_> {
    /// Those of its tokens.
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.grid.rows.saturating_mul(self.grid.columns))
    }
}

/// Gives each position of a conversation its time, row and column, as [`Rope::axis`](redlite_model::Rope::axis) numbers them.
///
/// In text all three are the same, and count the tokens. A picture stands still in time, and takes up as much of it as
/// its longer side has tokens, so that later text lags behind its positions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Places {
    /// Each picture's first position, its grid, and its time.
    pictures: Vec<(usize, Grid, usize)>,
}

impl Places {
    /// Of pictures that are in order, and do not overlap.
    pub(crate) fn new(pictures: &[Placed]) -> Self {
        let mut places = Self::default();
        for &Placed { start, grid, .. } in pictures {
            places.pictures.push((start, grid, places.of(start)[0]));
        }
        places
    }

    /// Those of one position.
    pub fn of(&self, position: usize) -> [usize; 3] {
        let begun = &self.pictures[..self.pictures.partition_point(|&(start, ..)| start <= position)];
        let Some(&(start, grid, time)) = begun.last() else { return [position; 3] };
        match position - start {
            token if token < grid.tokens() => [time, time + token / grid.columns, time + token % grid.columns],
            later => [time + grid.rows.max(grid.columns) + later - grid.tokens(); 3],
        }
    }
}
