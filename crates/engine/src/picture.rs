//! Pictures in prompts: the size at which a model sees one, and how kept state tells them apart.

use std::fmt;
use std::sync::Arc;

use redlite_model::Grid;

use crate::state::Key;
use crate::{Error, Result};

/// No vocabulary reaches this id.
const BEYOND_VOCABULARY: u32 = 1 << 31;

/// The sizes at which a model sees pictures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sight {
    /// A token covers a square of this many pixels a side.
    pub token_side: usize,
    /// A picture of fewer tokens is enlarged.
    pub least_tokens: usize,
    /// One of more is shrunk.
    pub most_tokens: usize,
}

impl Sight {
    /// The tokens of a picture with so many pixels across and down, by the rule of `transformers`. Where that would
    /// overshoot `most_tokens`, as it can for a very thin picture, the longer side gives way.
    pub fn grid(&self, width: usize, height: usize) -> Grid {
        let (side, sides, area) = (self.token_side as f64, [height as f64, width as f64], (width * height) as f64);
        let (most, least) = (self.most_tokens.max(1), self.least_tokens.clamp(1, self.most_tokens.max(1)));
        let pixels = |tokens: usize| tokens as f64 * side * side;
        let tokens = |[rows, columns]: [usize; 2]| rows * columns;
        let mut counts = sides.map(|length| (length / side).round_ties_even() as usize);
        if tokens(counts) < least {
            counts = sides.map(|length| (length * (pixels(least) / area).sqrt() / side).ceil() as usize);
        }
        if tokens(counts) > most {
            counts = sides.map(|length| ((length / (area / pixels(most)).sqrt() / side) as usize).clamp(1, most));
        }
        Grid { rows: counts[0], columns: counts[1] }
    }

    /// The pixels across and down that a grid covers.
    pub fn size(&self, grid: Grid) -> [usize; 2] {
        [grid.columns, grid.rows].map(|tokens| tokens * self.token_side)
    }
}

/// A picture's pixels. They are asked for on a thread of their own, and only if kept state does not cover the picture.
pub trait Pixels: Send + Sync {
    /// A cryptographic hash of its content, by which kept state knows it.
    fn hash(&self) -> [u8; 32];

    /// The most memory that [`Pixels::resized`] takes.
    fn working_bytes(&self, size: [usize; 2]) -> u64;

    /// RGB bytes, row by row, stretched to so many pixels across and down; or what is wrong with the picture.
    fn resized(&self, size: [usize; 2]) -> std::result::Result<Vec<u8>, String>;
}

/// A picture in a prompt, where the model's placeholder stands once for each of its tokens.
#[derive(Clone)]
pub struct PromptPicture {
    /// The place of the first.
    pub start: usize,
    /// What [`Sight::grid`] gives for it.
    pub grid: Grid,
    /// Its content.
    pub pixels: Arc<dyn Pixels>,
}

impl PromptPicture {
    /// The place after its last token.
    pub fn end(&self) -> usize {
        self.start + self.grid.tokens()
    }

    /// Of its embeddings by the tower that has the key `tower`.
    pub(crate) fn key(&self, tower: Key) -> Key {
        tower.then(&Key(self.pixels.hash()).words()).then(&[self.grid.rows as u32, self.grid.columns as u32])
    }

    /// Puts pieces of `key` in the place of its tokens, so that a prefix which reaches into it matches no other picture
    /// and no text.
    pub(crate) fn sign(&self, key: Key, prompt: &mut [u32]) {
        let words = key.words().into_iter().cycle();
        prompt[self.start..self.end()].iter_mut().zip(words).for_each(|(id, word)| *id = word | BEYOND_VOCABULARY);
    }
}

impl PartialEq for PromptPicture {
    fn eq(&self, other: &Self) -> bool {
        (self.start, self.grid, self.pixels.hash()) == (other.start, other.grid, other.pixels.hash())
    }
}

impl fmt::Debug for PromptPicture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PromptPicture").field("start", &self.start).field("grid", &self.grid).finish_non_exhaustive()
    }
}

/// Refuses pictures that are out of order, overlap, leave a prompt of `len` tokens, or have a size that is not seen.
pub(crate) fn check(pictures: &[PromptPicture], len: usize, sight: &Result<Sight>) -> Result<()> {
    let mut free = 0;
    for &PromptPicture { start, grid, .. } in pictures {
        let (tokens, most) = (grid.rows.saturating_mul(grid.columns), sight.clone()?.most_tokens);
        if !(1..=most).contains(&tokens) {
            return Err(Error::Picture(format!("it has {tokens} tokens, and may have from 1 to {most}")));
        }
        if start < free || start.saturating_add(tokens) > len {
            return Err(Error::Picture("it overlaps the one before it, or the prompt's end".into()));
        }
        free = start + tokens;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grid(least_tokens: usize, most_tokens: usize, width: usize, height: usize) -> [usize; 2] {
        let grid = Sight { token_side: 32, least_tokens, most_tokens }.grid(width, height);
        [grid.columns, grid.rows]
    }

    #[test]
    fn sides_round_to_even_and_areas_keep_to_the_limits() {
        assert_eq!(grid(64, 4096, 1920, 1080), [60, 34]);
        assert_eq!(grid(64, 4096, 336, 368), [10, 12]);
        assert_eq!(grid(64, 4096, 4032, 3024), [73, 55]);
        assert_eq!(grid(64, 4096, 1, 1), [8, 8]);
        assert_eq!(grid(64, 4096, 3000, 15), [114, 1]);
        assert_eq!(grid(64, 64, 3000, 15), [64, 1]);
        assert_eq!(grid(64, 16, 100, 70), [4, 3]);
    }
}
