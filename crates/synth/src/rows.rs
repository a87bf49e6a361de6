//! Weights that are drawn only when they are written.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use redlite_gguf::BlockType;

use crate::random::{JITTER, draws_per_block, fill_blocks};
use crate::{Data, Draft, Random};

/// The channels of a row that share a gain: whole blocks of every type.
pub(crate) const LANE: usize = 256;

/// A run of a tensor's rows. A row has the same weights in whatever run it is drawn.
#[derive(Clone)]
pub struct Rows {
    pub(crate) kind: BlockType,
    pub(crate) row_len: usize,
    pub(crate) range: Range<usize>,
    /// As it stands before row 0.
    pub(crate) random: Random,
    /// Only floats can have one.
    pub(crate) mean: f32,
    /// For I32, what the distinct numbers of a row lie below.
    pub(crate) spread: f32,
    /// What multiplies the spread, by row and lane.
    pub(crate) gain: Arc<dyn Fn(usize, usize) -> f32 + Send + Sync>,
    /// Whether every row begins with the same lane, which has no gain.
    pub(crate) same_first_lane: bool,
    /// Whether F32 weights have only the bits of BF16, as those converted from a checkpoint do.
    pub(crate) from_bf16: bool,
}

impl Rows {
    /// All the rows of a tensor, with mean 0.
    pub(crate) fn new(kind: BlockType, shape: &[usize], spread: f32, random: Random) -> Self {
        let (row_len, range, gain) = (shape[0], 0..shape[1..].iter().product(), Arc::new(|_, _| 1.0));
        Self { kind, row_len, range, random, mean: 0.0, spread, gain, same_first_lane: false, from_bf16: false }
    }

    /// Calls `take` with the type and the stored bytes of each row.
    pub fn draw(&self, mut take: impl FnMut(BlockType, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let Self { kind, row_len, mean, spread, .. } = *self;
        if kind == BlockType::I32 {
            return self.range.clone().try_for_each(|row| take(kind, &self.distinct_numbers(row)));
        }
        assert!(row_len.is_multiple_of(kind.block_len()), "{row_len} weights are not whole blocks of {kind}");
        let mut random = self.random.skip(self.range.start * (row_len / kind.block_len()) * draws_per_block(kind));
        let (mut bytes, lane_bytes) = (vec![0; kind.bytes_for(row_len)], kind.bytes_for(LANE));
        for row in self.range.clone() {
            for (lane, blocks) in bytes.chunks_mut(lane_bytes).enumerate() {
                fill_blocks(kind, blocks, mean, spread * (self.gain)(row, lane), JITTER, &mut random);
            }
            if self.same_first_lane {
                fill_blocks(kind, &mut bytes[..lane_bytes], mean, spread, 0.0, &mut self.random.clone());
            }
            if self.from_bf16 && kind == BlockType::F32 {
                bytes.chunks_mut(4).for_each(|weight| weight[..2].fill(0));
            }
            take(kind, &bytes)?;
        }
        Ok(())
    }

    fn distinct_numbers(&self, row: usize) -> Vec<u8> {
        let (mut random, mut left) = (Random::new(self.random.skip(row).bits()), Vec::from_iter(0..self.spread as i32));
        (0..self.row_len).flat_map(|_| left.swap_remove(random.below(left.len())).to_le_bytes()).collect()
    }
}

impl Data for Rows {
    fn write(runs: &[Self], out: &mut impl Write) -> io::Result<()> {
        runs.iter().try_for_each(|run| run.draw(|_, bytes| out.write_all(bytes)))
    }
}

impl Draft<Rows> {
    /// The model with its weights in memory.
    pub fn drawn(self) -> Draft {
        self.map(|kind, runs| {
            let mut bytes = Vec::new();
            Rows::write(&runs, &mut bytes).expect("a vector takes every write");
            (kind, bytes)
        })
    }
}
