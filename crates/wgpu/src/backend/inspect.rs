//! What checks need, and steps never do.

use redlite_backend::{Backend, Error, Inspect, Result, Routing};
use redlite_model::{Matrix, Moe, Op};

use super::Wgpu;
use crate::program::{Edit, Program};
use crate::record::{Multiplication, Recorder, side_by_side};
use crate::scratch::SHORT_STEP;
use crate::weights::{Image, Weights};

/// The most of a matrix that [`Inspect::multiply`] holds at once.
const INSPECTED_BYTES: usize = 16 << 20;

impl Wgpu {
    /// How many submissions steps have made.
    pub fn submissions(&self) -> u64 {
        self.runner.counts.submissions
    }

    /// The WGSL and entry point of every kernel that steps have named so far.
    pub fn shaders(&self) -> Vec<(String, &'static str)> {
        self.runner.pipelines.sources().collect()
    }

    /// Their names, as a trace has them.
    pub fn kernel_names(&self) -> Vec<String> {
        self.runner.pipelines.names().collect()
    }

    /// Makes the device fail as if its driver had reset.
    pub fn lose_device(&mut self) {
        self.runner.gpu.device.destroy();
    }

    /// Silently drops the command buffer that comes after so many, as Metal may.
    pub fn drop_commands_after(&mut self, count: usize) {
        self.runner.gpu.drops_after = Some(count);
    }

    /// Has `edit` rewrite each kernel that is yet to be compiled, as a faulty compiler would.
    pub fn edit_kernels(&mut self, edit: Edit) {
        self.runner.pipelines.edit = Some(edit);
    }

    /// Has wgpu keep every index in bounds, in each kernel that is yet to be compiled.
    pub fn check_bounds(&mut self) {
        self.runner.pipelines.checks.bounds_checks = true;
    }

    /// Cuts every dense GEMM into single tiles of tokens or blocks of rows, as if it were very large.
    pub fn cut_gemms(&mut self) {
        self.most_gemm_work = 1;
    }

    fn moe(&self, block: usize) -> Result<Moe> {
        match &self.model.blocks[block].op {
            Op::Moe(moe) => Ok(Moe::clone(moe)),
            _ => Err(Error::Step("the block is not a mixture of experts")),
        }
    }
}

impl Inspect for Wgpu {
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()> {
        if hidden.len() != self.step.tokens() * self.model.shape.residual_width() {
            return Err(Error::Step("the residual stream has another length"));
        }
        self.flush()?;
        self.runner.shown_hidden = 0;
        self.runner.gpu.write_words(&self.runner.floats, self.scratch.residual, hidden)
    }

    fn route(&mut self, block: usize) -> Result<Routing> {
        let (moe, tokens) = (self.moe(block)?, self.step.tokens());
        self.recorder().route(block, &moe, false);
        let (pairs, gates) = (tokens * moe.router.top_k, tokens * usize::from(moe.shared.is_some()));
        Ok(Routing {
            weights: self.read_floats(self.scratch.route_weights, pairs)?,
            shared_gates: self.read_floats(self.scratch.shared_gates, gates)?,
            experts: self.runner.gpu.read_words(&self.runner.ints, self.scratch.chosen, pairs)?,
        })
    }

    fn mix(&mut self, block: usize, Routing { experts, weights, shared_gates }: &Routing) -> Result<()> {
        let (moe, tokens) = (self.moe(block)?, self.step.tokens());
        let fits = [experts.len(), weights.len()] == [tokens * moe.router.top_k; 2] && shared_gates.len() <= tokens;
        if !fits || experts.iter().any(|&expert| expert as usize >= moe.experts()) {
            return Err(Error::Step("the routing is not one of this block and step"));
        }
        self.runner.gpu.write_words(&self.runner.ints, self.scratch.chosen, experts)?;
        let (number, last) = (self.model.moe_index(block), tokens.saturating_sub(SHORT_STEP) * moe.router.top_k);
        self.runner.gpu.write_words(&self.runner.ints, self.scratch.history_of(number), &experts[last..])?;
        self.runner.gpu.write_words(&self.runner.floats, self.scratch.route_weights, weights)?;
        self.runner.gpu.write_words(&self.runner.floats, self.scratch.shared_gates, shared_gates)?;
        let landing = self.runner.experts.landing(number);
        self.recorder().read_streams(block);
        self.recorder().experts(block, &moe, landing, None);
        self.recorder().combine(block, false);
        self.keep_pace(true)?;
        self.submit()?;
        self.wait()
    }

    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>> {
        let (cols, work) = (matrix.cols, self.scratch.work);
        let room = self.scratch.floats - work;
        let tokens = (input.len() / cols).min(room / (cols + 1)).clamp(1, self.plan.capacity.step_tokens);
        let output = work + tokens * cols;
        let most_bytes = INSPECTED_BYTES.min(self.runner.gpu.hardware.buffer_bytes as usize / 2);
        let at_once = (room / tokens - cols).min(most_bytes / matrix.row_bytes()).min(Weights::MOST_ROWS);
        let mut products = vec![0.0; input.len() / cols * matrix.rows];
        for first in (0..matrix.rows).step_by(at_once) {
            let mut image = Image::default();
            let placed = image.rows(0, (matrix, None), first, at_once.min(matrix.rows - first));
            let buffer = image.load(&mut self.runner.gpu, &self.model.file)?;
            let groups = &[self.bindings.weights(&buffer, None)];
            for (input, products) in input.chunks(tokens * cols).zip(products.chunks_mut(tokens * matrix.rows)) {
                let (tokens, operands) = (input.len() / cols, side_by_side(&[placed], work, output, placed.rows));
                self.runner.gpu.write_words(&self.runner.floats, work, input)?;
                self.program = Program::default();
                Recorder { groups, tokens, ..self.recorder() }.multiply(Multiplication::plain(operands));
                let found = self.read_floats(output, tokens * placed.rows)?;
                for (row, found) in products.chunks_mut(matrix.rows).zip(found.chunks(placed.rows)) {
                    row[first..][..placed.rows].copy_from_slice(found);
                }
            }
        }
        Ok(products)
    }
}
