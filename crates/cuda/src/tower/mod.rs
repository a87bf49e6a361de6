//! The vision tower. It borrows a step's scratch, and each stage's weights arrive while the stage before it runs.

mod stages;

use std::ops::Range;

use redlite_backend::{Grid, Picture, Result, TowerPass};
use redlite_model::{Tower, TowerShape};

use crate::abi::{PATCH_DIM, PATCH_QUERIES, PATCH_SIDE, Patches, Ptr, STEP_COLS};
use crate::driver::{Gpu, Kernel, LaunchConfig, Pace};
use crate::image::Lanes;
use crate::scratch::Bump;
use crate::step::{Dense, Encoder, Operand};
use crate::stored::Stored;
use crate::weights::Placer;
use stages::{Affine, Branch, Norm};

const EMBED: Kernel<Patches> = Kernel::paired("tower_embed");
const NORM: Kernel<Patches> = Kernel::paired("tower_norm");
const HEADS: Kernel<Patches> = Kernel::paired("tower_heads");
const ATTEND: Kernel<Patches> = Kernel::paired("tower_attend");
const GELU: Kernel<Patches> = Kernel::paired("tower_gelu");

const THREADS: usize = 256;
/// Patches that go through the products together: enough to fill a large GPU.
const CHUNK: usize = 4096;
/// Two tiles of 64 keys and two of values, in padded rows.
const ATTEND_SHARED: usize = 4 * 64 * 2 * (PATCH_DIM + 8);
const _: () = assert!(PATCH_DIM == TowerShape::MAX_HEAD_DIM && PATCH_SIDE == TowerShape::PATCH_SIDE);

/// The memory for a picture.
#[derive(Clone, Copy)]
pub struct Room {
    /// With the addresses that all launches share.
    patches: Patches,
    slots: [Ptr<u8>; 2],
    /// In place of a step's.
    pub arranged: Ptr<u8>,
    exact: bool,
}

impl Room {
    pub fn bytes(tower: &Tower, tokens: usize, exact: bool) -> u64 {
        let mut memory = Bump(0);
        Self::new(&mut memory, tower, tokens, exact);
        memory.0
    }

    pub fn new(memory: &mut Bump, tower: &Tower, tokens: usize, exact: bool) -> Self {
        let (TowerShape { width, heads, inner, output, .. }, bytes) = (tower.shape, if exact { 4 } else { 2 });
        let (all, slot) = (tokens * TowerShape::JOINED, stages::slot_bytes(tower, exact));
        let (chunk, inputs) =
            (all.min(CHUNK), inner.max(width).max(TowerShape::PATCH_VALUES).next_multiple_of(STEP_COLS));
        let patches = Patches {
            places: memory.take(2 * all),
            turns: memory.take(tokens * tower.shape.head_dim()),
            taps: memory.take(4 * (tokens + 1)),
            residual: memory.take(all * width),
            // The pixels are gone by the time that there are heads.
            heads_of_all: memory.take((3 * heads * all * PATCH_DIM * bytes).max(tokens * Picture::TOKEN_BYTES)),
            projected: memory.take(chunk * inner.max(3 * width).max(output / TowerShape::JOINED)),
            output: memory.take(chunk * inputs * bytes),
            ..Patches::default()
        };
        let weights: Ptr<u8> = memory.take(2 * slot);
        Self { patches, slots: [weights, weights.at(slot)], arranged: memory.take(chunk * inputs * 2), exact }
    }
}

/// One picture's way through the tower.
pub struct Pass<'a> {
    gpu: &'a Gpu,
    encoder: Encoder<'a>,
    lanes: &'a mut Lanes,
    pace: &'a mut Pace,
    tower: &'a Tower,
    grid: Grid,
    room: Room,
}

impl<'a> Pass<'a> {
    /// The GPU is idle.
    pub fn new(
        (gpu, encoder, lanes, pace): (&'a Gpu, Encoder<'a>, &'a mut Lanes, &'a mut Pace),
        tower: &'a Tower,
        grid: Grid,
        mut room: Room,
    ) -> Result<Self> {
        let (shape, sides @ [rows, columns]) = (tower.shape, grid.sides());
        room.patches = Patches {
            pixels: room.patches.heads_of_all,
            standardizing: std::array::from_fn(|i| shape.standardizing(i / 2)[i % 2]),
            rows: rows as i32,
            columns: columns as i32,
            width: shape.width as i32,
            heads: shape.heads as i32,
            table_side: shape.table_side as i32,
            score_scale: shape.score_scale(),
            epsilon: shape.epsilon,
            ..room.patches
        };
        let places = (0..grid.patches()).flat_map(|patch| grid.patch_at(patch)).map(|place| place as i32);
        let taps = sides.into_iter().flat_map(|side| (0..side).map(move |place| shape.in_table(place, side)));
        gpu.write(room.patches.places, &Vec::from_iter(places))?;
        gpu.write(room.patches.taps, &Vec::from_iter(taps.flat_map(|(first, share)| [first as f32, share])))?;
        gpu.write(room.patches.turns, shape.turns(rows.max(columns)).as_flattened())?;
        Ok(Self { gpu, encoder, lanes, pace, tower, grid, room })
    }

    /// Fills a slot that no kernel is using.
    fn load<T>(&mut self, slot: usize, place: impl FnOnce(&mut Placer) -> T) -> Result<T> {
        let (stage, image) = stages::placed(self.room.slots[slot], self.room.exact, place);
        self.lanes.send(&image, &self.tower.file, self.room.slots[slot]).map(|()| stage)
    }

    /// What launches take for each chunk.
    fn chunks(&self) -> impl Iterator<Item = Patches> + use<> {
        let (all, patches) = (self.grid.patches(), self.room.patches);
        let chunk = move |rows: Range<usize>| Patches { first: rows.start as i32, count: rows.len() as i32, ..patches };
        (0..all).step_by(CHUNK).map(move |first| chunk(first..all.min(first + CHUNK)))
    }

    fn launch(&mut self, kernel: Kernel<Patches>, blocks: i32, patches: Patches) -> Result<()> {
        self.encoder.launch(kernel, LaunchConfig::new([blocks as usize, 1, 1], THREADS), &patches)
    }

    /// Of `rows` rows of activations, into `projected` or added to the chunk's residual stream.
    fn multiply(&mut self, matrix: Stored, chunk: Patches, rows: i32, add: bool) -> Result<()> {
        let output = if add { chunk.residual.at((chunk.first * chunk.width) as usize) } else { chunk.projected };
        let matrices = [matrix];
        self.encoder
            .dense(Dense { add, ..Dense::new(&matrices, rows as usize, Operand::Activations(chunk.output), output) })
    }

    fn norm(&mut self, Norm { weights, bias }: Norm, chunk: Patches, added: Ptr<f32>) -> Result<()> {
        self.launch(
            NORM,
            (chunk.count as usize).div_ceil(THREADS / 32) as i32,
            Patches { weights, bias, added, ..chunk },
        )
    }

    /// Multiplies `rows` rows of activations, and makes new ones of the products.
    fn widen(&mut self, Affine { matrix, bias }: Affine, chunk: Patches, rows: i32) -> Result<()> {
        self.multiply(matrix, chunk, rows, false)?;
        self.launch(GELU, rows, Patches { bias, inner: matrix.rows as i32, ..chunk })
    }
}

impl TowerPass for Pass<'_> {
    fn embed(&mut self, picture: &Picture) -> Result<()> {
        let tower = self.tower;
        self.gpu.write(self.room.patches.pixels, &picture.pixels)?;
        let stage = self.load(1, |placer| stages::embedding(placer, tower))?;
        for chunk in self.chunks() {
            self.launch(EMBED, chunk.count, Patches { weights: stage.table, bias: stage.bias, ..chunk })?;
            stage.frames.into_iter().try_for_each(|frame| self.multiply(frame, chunk, chunk.count, true))?;
        }
        self.pace.keep()
    }

    fn resume(&mut self, residual: Vec<f32>) -> Result<()> {
        self.gpu.write(self.room.patches.residual, &residual)
    }

    fn run(&mut self, block: usize) -> Result<()> {
        let tower = self.tower;
        let [attention, ffn] = self.load(block % 2, |placer| stages::block(placer, tower, block))?;
        for chunk in self.chunks() {
            self.norm(attention.norm, chunk, attention.second.bias)?;
            self.multiply(attention.first.matrix, chunk, chunk.count, false)?;
            self.launch(HEADS, chunk.count, Patches { bias: attention.first.bias, ..chunk })?;
        }
        for chunk in self.chunks() {
            let grid = [(chunk.count as usize).div_ceil(PATCH_QUERIES), tower.shape.heads, 1];
            self.encoder.launch(ATTEND, LaunchConfig::new(grid, PATCH_QUERIES).sharing(ATTEND_SHARED), &chunk)?;
            self.multiply(attention.second.matrix, chunk, chunk.count, true)?;
            self.norm(ffn.norm, chunk, ffn.second.bias)?;
            self.widen(ffn.first, chunk, chunk.count)?;
            self.multiply(ffn.second.matrix, chunk, chunk.count, true)?;
        }
        // The other slot is then free.
        self.pace.keep()
    }

    fn park(self) -> Result<Vec<f32>> {
        self.gpu.read(self.room.patches.residual, self.grid.patches() * self.tower.shape.width)
    }

    fn merge(mut self) -> Result<Vec<f32>> {
        const JOINED: usize = TowerShape::JOINED;
        let (tower, hidden) = (self.tower, self.tower.shape.output);
        self.gpu.wait()?;
        let Branch { norm, first, second } = self.load(0, |placer| stages::merger(placer, tower))?;
        let mut embeddings = vec![0.0; self.grid.tokens() * hidden];
        for (chunk, out) in self.chunks().zip(embeddings.chunks_mut(CHUNK / JOINED * hidden)) {
            let (tokens, chunk) = (chunk.count / JOINED as i32, Patches { is_erf: 1, ..chunk });
            self.norm(norm, chunk, Ptr::NULL)?;
            self.widen(first, chunk, tokens)?;
            self.multiply(second.matrix, chunk, tokens, false)?;
            self.gpu.read_into(chunk.projected, out)?;
        }
        let bias = self.gpu.read(second.bias, hidden)?;
        embeddings
            .chunks_mut(hidden)
            .for_each(|token| token.iter_mut().zip(&bias).for_each(|(sum, bias)| *sum += bias));
        Ok(embeddings)
    }
}
