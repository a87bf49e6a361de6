//! Takes memory back from a card's expert cache, which borrows whatever conversations and long steps leave idle.
//!
//! From its start, the cache's memory has rows of slots and then perhaps an overflow area. From its end it has
//! conversations, and below the most that they can take, the scratch of a long step.

use redlite_backend::Result;
use redlite_model::Model;

use super::Cuda;
use crate::experts::{Extent, RoutedMemory};
use crate::plan::Design;
use crate::scratch::{Bump, Scratch};
use crate::weights::DenseWeights;

pub struct Scratches {
    pub own: Scratch,
    /// The most tokens that it serves.
    tokens: usize,
    /// That of longer steps, and how far before the end of the cache's memory it starts.
    long: Option<(Scratch, u64)>,
}

impl Scratches {
    /// `start` is that of the scratch's own memory.
    pub fn new(model: &Model, dense: &DenseWeights, design: &Design, start: u64, routed: &RoutedMemory) -> Self {
        let Design { limits, scratch_tokens, borrowed, .. } = *design;
        let [lasting, longest] = Scratch::bytes(model, dense, limits, limits.tokens);
        let at = |passing, tokens| Scratch::new(&mut [Bump(start), Bump(passing)], model, dense, limits, tokens);
        let long = borrowed.filter(|_| scratch_tokens < limits.tokens).map(|borrowed| {
            let taken = longest + borrowed.conversations;
            (at(routed.at(routed.bytes() - taken), limits.tokens), taken)
        });
        Self { own: at(start + lasting, scratch_tokens), tokens: scratch_tokens, long }
    }
}

impl Cuda {
    /// Chooses a step's scratch, and gives the cache what is left.
    pub(super) fn make_room_for_step(&mut self, tokens: usize) -> Result<()> {
        let long = self.scratches.long.filter(|_| tokens > self.scratches.tokens);
        let (scratch, taken) = long.unwrap_or_else(|| (self.scratches.own, self.conversations.cache_bytes_with(0)));
        self.loaded.scratch = scratch;
        if self.loaded.routed.is_resident {
            return Ok(());
        }
        self.set_extent(self.loaded.routed.extent(self.loaded.most_wanted(tokens), taken))
    }

    /// Empties the slots that conversations need for so many more chunks.
    pub(super) fn make_room_for_chunks(&mut self, chunks: usize) -> Result<()> {
        let [before, after] = [0, chunks].map(|chunks| self.conversations.cache_bytes_with(chunks));
        if before == after {
            return Ok(());
        }
        let rows = self.loaded.routed.extent(0, after).rows.min(self.ledger.extent.rows);
        self.set_extent(Extent { rows, ..self.ledger.extent })
    }

    fn set_extent(&mut self, extent: Extent) -> Result<()> {
        if extent == self.ledger.extent {
            return Ok(());
        }
        self.supply.iter_mut().try_for_each(|supply| supply.finish_uploads())?;
        self.ledger.resize(&self.loaded, extent)
    }
}
