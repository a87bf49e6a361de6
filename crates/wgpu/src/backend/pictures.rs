//! Takes a picture through the vision tower, in a step's scratch and with one buffer of weights for each stage.

use std::ops::Range;

use redlite_backend::{Backend, GoOn, Grid, Picture, Reading, Result, StepLayout, TowerPass};
use redlite_model::{Tower, TowerShape};
use wgpu::BindGroup;

use super::Wgpu;
use crate::gpu::Buffer;
use crate::kernel::Kernel;
use crate::program::{Args, Dispatch, Program};
use crate::record::{Multiplication, Recorder, side_by_side};
use crate::tower::{self, FeedForward, Room};
use crate::weights::{Image, Placed};

/// In a workgroup of `survey`.
const QUERIES: usize = 64;

impl Wgpu {
    pub(super) fn see(&mut self, reading: &mut Reading, go_on: GoOn) -> Result<()> {
        let (tower, grid) = (&reading.check(self.model.tower.as_ref(), &self.plan)?.clone(), reading.picture().grid);
        let room = Room::new(
            tower.shape,
            self.plan.capacity.picture_tokens,
            self.plan.capacity.step_tokens,
            self.scratch.work,
        );
        self.runner.recover()?;
        (self.program, self.step, self.outputs) = (Program::default(), StepLayout::default(), 0);
        let (pairs, turns) = (tower.shape.head_dim() / 4, tower.shape.turns(2 * grid.rows.max(grid.columns)));
        let places = (0..grid.patches()).flat_map(|patch| grid.patch_at(patch));
        let turns = Vec::from_iter(places.map(|place| &turns[place * pairs..][..pairs])).concat();
        self.runner.gpu.write_words(&self.runner.floats, room.turns, &turns)?;
        let (group, buffers) = (self.gathered.1.clone(), [None, None]);
        let outcome = reading.advance(tower, Pass { backend: self, tower, grid, room, group, buffers }, go_on);
        // Only then are the last buffers freed.
        outcome.and(self.let_go())
    }
}

struct Pass<'a> {
    backend: &'a mut Wgpu,
    tower: &'a Tower,
    grid: Grid,
    room: Room,
    /// The present stage's weights, and the buffers of that and of the one before.
    group: BindGroup,
    buffers: [Option<Buffer>; 2],
}

impl Pass<'_> {
    fn load<T>(&mut self, place: impl FnOnce(&Tower, &mut Image) -> T) -> Result<T> {
        let mut image = Image::default();
        let stage = place(self.tower, &mut image);
        self.buffers = [None, self.buffers[0].take()];
        let buffer = self.buffers[0].insert(image.load(&mut self.backend.runner.gpu, &self.tower.file)?);
        self.group = self.backend.bindings.weights(buffer, None);
        Ok(stage)
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (all, chunk) = (self.grid.patches(), self.room.chunk);
        (0..all).step_by(chunk).map(move |first| first..all.min(first + chunk))
    }

    fn write(&mut self, at: usize, numbers: &[f32]) -> Result<()> {
        let runner = &mut self.backend.runner;
        runner.gpu.write_words(&runner.floats, at, numbers)
    }

    /// With a workgroup for each patch, unless the caller changes that.
    fn push(&mut self, entry: &'static str, chunk: &Range<usize>, at: &[usize]) -> &mut Dispatch {
        let pipeline = self.backend.runner.pipelines.number(Kernel::Tower(entry, self.room.bench));
        let place = (self.room.residual + chunk.start * self.tower.shape.width) as u32;
        let args = Args { place, ..Args::new(chunk.len(), &Vec::from_iter(at.iter().map(|&word| word as u32))) };
        let (weights, dispatches) = (self.group.clone(), &mut self.backend.program.dispatches);
        dispatches.push(Dispatch { pipeline, weights, memory: None, args, grid: [chunk.len(), 1, 1], work: 0 });
        dispatches.last_mut().expect("one was just added")
    }

    fn multiply(&mut self, matrix: Placed, rows: usize) {
        let operands = side_by_side(&[matrix], self.room.bench.inputs, self.room.bench.products, matrix.rows);
        let mut recorder =
            Recorder { groups: std::slice::from_ref(&self.group), tokens: rows, ..self.backend.recorder() };
        recorder.multiply(Multiplication::plain(operands));
    }

    /// Norms a chunk, and multiplies its patches by a matrix, singly or joined.
    fn project(&mut self, norm: tower::Norm, matrix: Placed, chunk: &Range<usize>) -> usize {
        let rows = chunk.len() * self.tower.shape.width / matrix.cols;
        self.push("standardize", chunk, &norm.map(|at| at as usize));
        self.multiply(matrix, rows);
        rows
    }

    fn rotate(&mut self, chunk: &Range<usize>, len: usize, to: usize) {
        self.push("rotate", chunk, &[to, self.room.turns + chunk.start * self.tower.shape.head_dim(), len]);
    }

    fn feed_forward(&mut self, &FeedForward { norm, up, down }: &FeedForward, chunk: &Range<usize>, is_erf: bool) {
        let rows = self.project(norm, up, chunk);
        self.push("gelu", &(0..rows), &[up.rows, down.cols, is_erf.into()]);
        self.multiply(down, rows);
    }
}

impl TowerPass for Pass<'_> {
    fn embed(&mut self, picture: &Picture) -> Result<()> {
        let (shape, sides, kernel) = (self.tower.shape, self.grid.sides(), self.tower.read_kernel()?);
        let (kernel, [table, bias]) = self.load(|tower, image| tower::embedding(tower, kernel, image))?;
        for chunk in self.chunks() {
            let (mut pixels, mut places) = (vec![0.0; chunk.len() * TowerShape::PATCH_VALUES], Vec::new());
            for (patch, pixels) in chunk.clone().zip(pixels.chunks_mut(TowerShape::PATCH_VALUES)) {
                let place = self.grid.patch_at(patch);
                let [(row, down), (column, across)] = [0, 1].map(|axis| shape.in_table(place[axis], sides[axis]));
                places.extend([(row * shape.table_side + column) as f32, down, across, 0.0]);
                picture.write_patch(&shape, patch, pixels);
            }
            self.write(self.room.bench.inputs, &pixels)?;
            self.write(self.room.keys, &places)?;
            self.push("locate", &chunk, &[table as usize, bias as usize, shape.table_side, self.room.keys]);
            self.multiply(kernel, chunk.len());
            self.push("accumulate", &chunk, &[]);
            self.backend.flush()?;
        }
        Ok(())
    }

    fn resume(&mut self, residual: Vec<f32>) -> Result<()> {
        self.write(self.room.residual, &residual)
    }

    fn run(&mut self, block: usize) -> Result<()> {
        let weights = self.load(|tower, image| tower::block(tower, block, image))?;
        let (TowerShape { width, heads, .. }, room, patches) = (self.tower.shape, self.room, self.grid.patches());
        for chunk in self.chunks() {
            self.project(weights.attention_norm, weights.keys_and_values, &chunk);
            self.rotate(&chunk, 2 * width, room.keys + chunk.start * 2 * width);
        }
        for chunk in self.chunks() {
            self.project(weights.attention_norm, weights.queries, &chunk);
            self.rotate(&chunk, width, room.bench.inputs);
            let survey = self.push("survey", &chunk, &[room.keys, patches]);
            survey.grid = [chunk.len().div_ceil(QUERIES), heads, 1];
            survey.work = (2 * chunk.len() * patches * width) as u64;
            self.multiply(weights.output, chunk.len());
            self.push("accumulate", &chunk, &[]);
            self.feed_forward(&weights.ffn, &chunk, false);
            self.push("accumulate", &chunk, &[]);
        }
        self.backend.submit()
    }

    fn park(self) -> Result<Vec<f32>> {
        self.backend.read_floats(self.room.residual, self.grid.patches() * self.tower.shape.width)
    }

    fn merge(mut self) -> Result<Vec<f32>> {
        let (merger, output) = (self.load(tower::merger)?, self.tower.shape.output);
        let mut embeddings = Vec::with_capacity(self.grid.tokens() * output);
        for chunk in self.chunks() {
            self.feed_forward(&merger, &chunk, true);
            embeddings
                .extend(self.backend.read_floats(self.room.bench.products, chunk.len() / TowerShape::JOINED * output)?);
        }
        Ok(embeddings)
    }
}
