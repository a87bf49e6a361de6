//! The vision tower. It holds one stage's weights at a time, and but for keys and values works on a chunk of patches.

mod attention;
mod matrices;

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use redlite_backend::{Grid, Picture, Result, TowerPass};
use redlite_experts::Buffer;
use redlite_gguf::BlockType;
use redlite_model::{LayerNorm, Linear, Tower, TowerShape};

use crate::buffer::zeroed;
use crate::machine::Machine;
use crate::matmul::{Form, Input, Output, Product, Weights, multiply};
use crate::rows;
use crate::sheet::Sheet;
use crate::simd::{F, Isa, Simd, with_simd};
use attention::{Heads, PAGE, page_len};
use matrices::{Loaded, load};

/// Patches that go through the products together.
const CHUNK: usize = 8 * PAGE;
/// A feed-forward network is the sum of slices of its inner width, so that a product's inputs stay in the cache.
const SLICE: usize = 1536;
/// A width of slices that no matrix reaches.
const WHOLE: usize = 1 << 20;

/// The working space for a picture.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    /// Bytes of the largest stage.
    weights: usize,
    /// Floats of all keys and values.
    pages: usize,
    /// Floats of a chunk's inputs, and of its products.
    values: usize,
    encodings: usize,
    paired: bool,
    /// Bytes that the first stage reads whole.
    embedding: usize,
}

impl Sizes {
    pub fn new(tower: &Tower, tokens: usize, isa: Isa, exact: bool) -> Self {
        let (shape, patches) = (tower.shape, tokens * TowerShape::JOINED);
        let stage = |linears: &[&Linear]| linears.iter().map(|linear| matrices::bytes(&linear.matrix, SLICE)).sum();
        let blocks = tower.blocks.iter().map(|block| stage(&block.linears()));
        let paired = !exact && with_simd!(isa, S => S::DOTS_SHORTS);
        let widest = [2 * shape.width, SLICE, TowerShape::PATCH_VALUES].into_iter().fold(0, usize::max);
        Self {
            weights: blocks.fold(stage(&tower.merger.each_ref()), usize::max),
            pages: patches.div_ceil(PAGE) * shape.heads * page_len(shape.head_dim(), paired),
            values: patches.min(CHUNK) * widest,
            encodings: tower.matrices().map(|matrix| Input::room([matrix.kind])).fold(1, usize::max),
            paired,
            embedding: 2 * (tower.table.count() + 2 * tower.frames[0].count()) * size_of::<f32>(),
        }
    }

    /// Without the residual stream and the embeddings, which are the [reading's](redlite_backend::Reading::host_bytes).
    pub fn bytes(&self) -> u64 {
        let floats = (self.pages + self.values) * size_of::<f32>();
        (self.weights.max(self.embedding) + floats + 2 * Input::bytes(self.values, self.encodings)) as u64
    }
}

/// One picture's way through the tower.
pub(crate) struct Pass<'a> {
    tower: &'a Tower,
    grid: Grid,
    turns: Vec<[f32; 2]>,
    residual: Vec<f32>,
    room: Buffer<u8>,
    pages: Buffer<f32>,
    paired: bool,
    work: Work<'a>,
}

/// What the products of a chunk work with.
struct Work<'a> {
    machine: &'a Machine,
    normed: Input,
    inner: Input,
    projected: Buffer<f32>,
    counting: Vec<u32>,
}

/// A [`LayerNorm`] that has been read.
struct Norm {
    weights: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl Norm {
    fn read(tower: &Tower, LayerNorm { weights, bias }: &LayerNorm) -> Result<Self> {
        Ok(Self { weights: weights.read(&tower.file)?, bias: bias.read(&tower.file)?, epsilon: tower.shape.epsilon })
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, x: &[f32], out: &mut [f32]) {
        out.copy_from_slice(x);
        rows::layer_norm::<S>(out, [&self.weights, &self.bias], self.epsilon);
    }
}

impl Work<'_> {
    /// Norms patches, and makes each `cols` of their numbers an input of a matrix.
    fn norm(&mut self, norm: &Norm, patches: &[f32], Weights { kind, cols, .. }: Weights) {
        let (width, isa) = (norm.weights.len(), self.machine.isa);
        self.normed.fill(self.machine, (patches.len() / cols, cols), [kind], |row, out| {
            for (x, out) in patches[row * cols..].chunks(width).zip(out.chunks_mut(width)) {
                with_simd!(isa, S => norm.apply::<S>(x, out));
            }
        });
    }

    /// Multiplies `count` normed inputs by `len` of a matrix's rows from `first`.
    fn project(&mut self, weights: Weights, [first, len]: [usize; 2], count: usize) {
        let weights = Weights { data: &weights.data[first * weights.row_bytes()..], ..weights };
        let (tokens, out) = (&self.counting[..count], Sheet::new(&mut self.projected, count, len));
        multiply(self.machine, [Product { weights, input: &self.normed, tokens, out }], Output::Scaled(1.0));
    }

    /// Adds to each of `count` rows of `sum` the product of a matrix with what `activate` makes of a projected row.
    fn add_product(
        &mut self,
        weights: Weights,
        (sum, count): (&mut [f32], usize),
        activate: impl Fn(&mut [f32]) + Sync,
    ) {
        self.inner.fill(self.machine, (count, weights.cols), [weights.kind], |row, out| {
            out.copy_from_slice(&self.projected[row * weights.cols..][..weights.cols]);
            activate(out);
        });
        let cols = sum.len() / count;
        let (tokens, out) = (&self.counting[..count], Sheet::new(sum, count, cols));
        multiply(self.machine, [Product { weights, input: &self.inner, tokens, out }], Output::Added(1.0));
    }

    fn add_bias(&self, sum: &mut [f32], bias: &[f32]) {
        crate::ops::add_to_rows(self.machine, sum, 1.0, bias);
    }

    /// Adds `down(gelu(up(normed inputs)))` to the rows of `sum`, where `gelu` also adds a bias.
    fn feed_forward(&mut self, [up, down]: [&Loaded; 2], sum: &mut [f32], gelu: impl Fn(&mut [f32], &[f32]) + Sync) {
        let count = sum.len() / down.bias.len();
        for (first, &slice) in (0..).step_by(SLICE).zip(&down.slices) {
            self.project(up.slices[0], [first, slice.cols], count);
            self.add_product(slice, (sum, count), |row| gelu(row, &up.bias[first..]));
        }
        self.add_bias(sum, &down.bias);
    }
}

/// The tanh form, of a row plus a bias.
#[inline(always)]
fn gelu<S: Simd>(row: &mut [f32], bias: &[f32]) {
    const SLOPE: f32 = 2.0 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI;
    rows::update::<S>(
        row,
        bias,
        #[inline(always)]
        |x, bias| {
            let x = x + bias;
            x * (x * (x * x).mul_add(F::splat(0.044715 * SLOPE), F::splat(SLOPE))).sigmoid()
        },
    );
}

/// The exact form.
fn exact_gelu(row: &mut [f32], bias: &[f32]) {
    for (x, bias) in row.iter_mut().zip(bias) {
        *x = 0.5 * (*x + bias) * (1.0 + libm::erff((*x + bias) * FRAC_1_SQRT_2));
    }
}

/// Evaluates an expression for an instruction set, with a constant that says whether attention is paired.
macro_rules! with_pairing {
    ($isa:expr, $paired:expr, $S:ident, $PAIRED:ident => $kernel:expr) => {
        if $paired {
            const $PAIRED: bool = true;
            with_simd!($isa, $S => if $S::DOTS_SHORTS { $kernel } else { unreachable!() })
        } else {
            const $PAIRED: bool = false;
            with_simd!($isa, $S => $kernel)
        }
    };
}

impl<'a> Pass<'a> {
    pub fn new(machine: &'a Machine, tower: &'a Tower, grid: Grid, sizes: Sizes) -> Result<Self> {
        let input = || Input::new(sizes.values, sizes.encodings);
        let counting = (0..CHUNK as u32).collect();
        Ok(Self {
            tower,
            grid,
            turns: tower.shape.turns(2 * grid.rows.max(grid.columns)),
            residual: Vec::new(),
            room: zeroed(sizes.weights)?,
            pages: zeroed(sizes.pages)?,
            paired: sizes.paired,
            work: Work { machine, normed: input()?, inner: input()?, projected: zeroed(sizes.values)?, counting },
        })
    }
}

impl TowerPass for Pass<'_> {
    fn embed(&mut self, picture: &Picture) -> Result<()> {
        let (Self { tower, grid, work, .. }, cols) = (&mut *self, TowerShape::PATCH_VALUES);
        let (machine, shape @ TowerShape { width, .. }, sides) = (work.machine, tower.shape, grid.sides());
        let (kernel, table, bias) =
            (tower.read_kernel()?, tower.table.read(&tower.file)?, tower.patch_bias.read(&tower.file)?);
        let mut residual = vec![0.0; grid.patches() * width];
        machine.pool.for_each(residual.chunks_mut(width).enumerate(), |(patch, x)| {
            let place = grid.patch_at(*patch);
            let [(row, down), (column, across)] = [0, 1].map(|axis| shape.in_table(place[axis], sides[axis]));
            x.copy_from_slice(&bias);
            for (row, of_row) in [(row, 1.0 - down), (row + 1, down)] {
                for (column, share) in [(column, 1.0 - across), (column + 1, across)] {
                    let entry = &table[(row * shape.table_side + column) * width..];
                    with_simd!(machine.isa, S => rows::add_scaled::<S>(x, of_row * share, entry));
                }
            }
        });
        let (kind, data) = (BlockType::F32, bytemuck::cast_slice(&kernel));
        let weights = Weights { kind, cols, data, form: Form::Stored, scale: 1.0 };
        for (first, x) in (0..).step_by(CHUNK).zip(residual.chunks_mut(CHUNK * width)) {
            let count = x.len() / width;
            work.normed.fill(machine, (count, cols), [kind], |row, out| picture.write_patch(&shape, first + row, out));
            let (tokens, out) = (&work.counting[..count], Sheet::new(x, count, width));
            multiply(machine, [Product { weights, input: &work.normed, tokens, out }], Output::Added(1.0));
        }
        self.resume(residual)
    }

    fn resume(&mut self, residual: Vec<f32>) -> Result<()> {
        self.residual = residual;
        Ok(())
    }

    fn run(&mut self, block: usize) -> Result<()> {
        let Self { tower, grid, turns, residual, room, pages, paired, work } = self;
        let (block, machine, shape, room) = (&tower.blocks[block], work.machine, tower.shape, &mut &mut room[..]);
        let mut load = |linear, width| load((machine, &tower.file), linear, width, room);
        let (qkv, output) = (load(&block.qkv, WHOLE)?, load(&block.output, WHOLE)?);
        let (up, down) = (load(&block.up, WHOLE)?, load(&block.down, SLICE)?);
        let (attention_norm, ffn_norm) =
            (Norm::read(tower, &block.attention_norm)?, Norm::read(tower, &block.ffn_norm)?);
        let (width, dim, isa) = (shape.width, shape.head_dim(), machine.isa);
        let heads = Heads { shape, grid: *grid, turns, bias: &qkv.bias };

        let mut unwritten = pages.chunks_mut(page_len(dim, *paired));
        for (first, x) in (0..).step_by(CHUNK).zip(residual.chunks(CHUNK * width)) {
            work.norm(&attention_norm, x, qkv.slices[0]);
            work.project(qkv.slices[0], [width, 2 * width], x.len() / width);
            let runs = (first..).step_by(PAGE).zip(work.projected[..2 * x.len()].chunks(PAGE * 2 * width));
            let tasks = runs.flat_map(|(first, run)| (0..shape.heads).map(move |head| ((head, first), run)));
            machine.pool.for_each(tasks.zip(&mut unwritten), |((place, run), page)| {
                with_pairing!(isa, *paired, S, PAIRED => heads.store::<S, PAIRED>(*place, run, page));
            });
        }
        for (first, x) in (0..).step_by(CHUNK).zip(residual.chunks_mut(CHUNK * width)) {
            let count = x.len() / width;
            work.norm(&attention_norm, x, qkv.slices[0]);
            work.project(qkv.slices[0], [0, width], count);
            // A thread's tasks are of few heads, whose pages then stay near it.
            let mut tasks = Vec::new();
            for (column, mut queries) in Sheet::new(&mut work.projected, count, width).into_columns(dim) {
                for (row, rows) in (0..count).step_by(PAGE).map(|row| (row, PAGE.min(count - row))) {
                    tasks.push(((column / dim, first + row, rows), queries.take_rows(rows)));
                }
            }
            machine.pool.for_each(tasks, |(place, sheet)| {
                with_pairing!(isa, *paired, S, PAIRED => heads.attend::<S, PAIRED>(*place, pages, sheet));
            });
            work.add_product(output.slices[0], (x, count), |_| ());
            work.add_bias(x, &output.bias);
            work.norm(&ffn_norm, x, up.slices[0]);
            work.feed_forward([&up, &down], x, |row, bias| with_simd!(isa, S => gelu::<S>(row, bias)));
        }
        Ok(())
    }

    fn park(self) -> Result<Vec<f32>> {
        Ok(self.residual)
    }

    fn merge(mut self) -> Result<Vec<f32>> {
        let (tower, work, room) = (self.tower, &mut self.work, &mut &mut self.room[..]);
        let (TowerShape { width, output, .. }, source) = (tower.shape, (work.machine, &*tower.file));
        let (up, down) = (load(source, &tower.merger[0], WHOLE, room)?, load(source, &tower.merger[1], SLICE, room)?);
        let (norm, mut embeddings) = (Norm::read(tower, &tower.output_norm)?, vec![0.0; self.grid.tokens() * output]);
        for (x, out) in
            self.residual.chunks(CHUNK * width).zip(embeddings.chunks_mut(CHUNK / TowerShape::JOINED * output))
        {
            work.norm(&norm, x, up.slices[0]);
            work.feed_forward([&up, &down], out, exact_gelu);
        }
        Ok(embeddings)
    }
}
