//! The backend's interface, over its parts.

mod inputs;
mod inspect;
mod link;
mod pictures;
mod pressure;

use std::ops::Range;
use std::sync::Arc;

use redlite_backend::{
    Backend, Draw, Drawn, ExpertStats, GoOn, Held, Memory, Options, PACED_TOKENS, PageId, Plan, Progress, Reading,
    Result, StateId, Step, StepLayout, TableReader,
};
use redlite_model::{Model, Op};
use wgpu::BindGroup;

use crate::books::BOOKS;
use crate::conversations::Conversations;
use crate::experts::Experts;
use crate::gpu::{Buffer, Gpu};
use crate::hardware::{self, Hardware};
use crate::kernel::Variant;
use crate::peaks;
use crate::plan::Design;
use crate::pools::Pools;
use crate::program::{Bindings, Pipelines, Program};
use crate::record::{MOST_GEMM_WORK, Recorder};
use crate::run::Runner;
use crate::scratch::{SHORT_STEP, Scratch};
use crate::shader::Library;
use crate::weights::Weights;

/// A model on a GPU.
pub struct Wgpu {
    model: Model,
    plan: Plan,
    scratch: Scratch,
    weights: Weights,
    /// One for each image of the weights.
    groups: Vec<BindGroup>,
    /// A step's rows of the embedding, and of a table of n-grams.
    gathered: (Buffer, BindGroup),
    table: Option<TableReader>,
    /// Those of the embedding and of that table.
    scales: [f32; 2],
    /// The buffers of those weights, then others that only bind groups name.
    buffers: Vec<Buffer>,
    bindings: Bindings,
    conversations: Conversations,
    runner: Runner,
    /// Radians for each position, by pair of each rotary encoding in the scratch.
    frequencies: Vec<Vec<f64>>,
    /// The slots that the file fills, when memory is not short.
    planned: Pools,
    /// On the host memory that it holds.
    limit: u64,
    /// Whether resident experts have been read again since loading.
    has_reloaded: bool,
    most_gemm_work: u64,

    step: StepLayout,
    /// Rows of logits that the step computes.
    outputs: usize,
    program: Program,
}

impl Wgpu {
    /// Puts a model on the best GPU, which is treated as `adjust` describes it. One machine can so test what smaller
    /// or other GPUs would run.
    pub fn load(
        adjust: impl FnOnce(Hardware) -> Hardware,
        model: &Model,
        options: &Options,
        progress: Progress,
    ) -> Result<Self> {
        let (adapter, found) = hardware::find()?;
        let hardware = adjust(found);
        let variant = Variant::new(&hardware, options.kv_type());
        Self::new((&adapter, hardware), variant, model, options, progress)
    }

    pub(crate) fn new(
        (adapter, hardware): (&wgpu::Adapter, Hardware),
        mut variant: Variant,
        model: &Model,
        options: &Options,
        progress: Progress,
    ) -> Result<Self> {
        let Design { plan, weights, scratch, pools, behind, sizes, staging } = Design::new(model, options, &hardware)?;
        let mut gpu = Gpu::open(adapter, hardware, staging)?;
        let bindings = Bindings::new(&gpu.device);
        let tables = Arc::new(gpu.weights(4 * scratch.tables as u64)?);
        gpu.write_words(&tables, 0, &BOOKS.words)?;
        let mut experts =
            Experts::new(&mut gpu, &bindings, (model, options, &scratch), (pools, behind), tables.clone())?;
        // In unified memory, resident experts may have to make way later.
        variant.streaming = model.routed_experts() > 0 && (gpu.hardware.unified || !experts.is_resident());
        variant.landing = experts.card.is_some();

        let planned = experts.supply.tier.pools().clone();
        let loads_experts = planned.slots() == model.routed_experts();
        let resident_bytes = if loads_experts { model.routed_expert_bytes() } else { 0 };
        let (mut done, total) = (0, weights.images.iter().map(|image| image.bytes).sum::<u64>() + resident_bytes);
        let mut advance = |bytes: u64| {
            done += bytes;
            progress(done, total);
        };
        let (mut held, mut groups) = (Vec::new(), Vec::new());
        for image in &weights.images {
            let buffer = image.load(&mut gpu, &model.file)?;
            groups.push(bindings.weights(&buffer, image.moe.map(|moe| &experts.near().shelf(moe).buffer)));
            held.push(buffer);
            advance(image.bytes);
        }
        for (number, moe) in model.moes().enumerate().filter(|_| loads_experts) {
            experts.supply.tier.load(&mut gpu, number)?;
            advance((moe.routed.expert_bytes() * moe.experts()) as u64);
        }

        let words = |count: usize| gpu.buffer(4 * count as u64);
        let (floats, ints, packed) = (words(scratch.floats)?, words(scratch.ints)?, words(scratch.packed)?);
        let (unused, gathered) = (words(0)?, gpu.buffer(scratch.gathered)?);
        gpu.wait()?;
        let (library, working) = (Library::new(model, &scratch, variant), [&floats, &ints, &packed, &tables]);
        let gathered_group = bindings.weights(&gathered, None);
        let always = [bindings.scratch(working), gathered_group.clone(), bindings.memory(&unused)];
        let pipelines = Pipelines::new(&bindings, library, always);
        held.extend([packed, unused]);
        let table_scale = model.ngrams().map_or(Ok(1.0), |ngrams| ngrams.table.read_scale(&model.file))?;

        Ok(Self {
            model: model.clone(),
            conversations: Conversations::new(sizes, plan.capacity.state_budget, bindings.clone(), ints.raw.clone()),
            runner: Runner::new(gpu, pipelines, experts, [floats, ints], model, scratch.clone())?,
            frequencies: scratch.turns.iter().map(|(turns, _)| turns.rope.frequencies()).collect(),
            plan,
            scratch,
            weights,
            groups,
            gathered: (gathered, gathered_group),
            table: TableReader::new(model)?,
            scales: [model.embedding.read_scale(&model.file)?, table_scale],
            buffers: held,
            planned,
            limit: u64::MAX,
            has_reloaded: false,
            most_gemm_work: MOST_GEMM_WORK,
            bindings,
            step: StepLayout::default(),
            outputs: 0,
            program: Program::default(),
        })
    }

    fn recorder(&mut self) -> Recorder<'_> {
        let Self { model, scratch, weights, groups, gathered: (_, gathered), conversations, step, program, .. } = self;
        let (pipelines, tokens, most_gemm_work) = (&mut self.runner.pipelines, step.tokens(), self.most_gemm_work);
        Recorder {
            model,
            scratch,
            weights,
            groups,
            gathered,
            conversations,
            step,
            pipelines,
            program,
            tokens,
            most_gemm_work,
        }
    }

    /// Whether a block is a mixture of experts that takes the next one's steering along, which saves a dispatch.
    fn steers(&self, block: usize, range: &Range<usize>) -> bool {
        let op = |block: usize| range.contains(&block).then(|| &self.model.blocks[block].op);
        matches!((op(block), op(block + 1)), (Some(Op::Moe(_)), Some(Op::Steer(_))))
    }

    fn record(&mut self, block: usize, range: &Range<usize>) {
        let (steers, is_done) = (self.steers(block, range), block > 0 && self.steers(block - 1, range));
        let is_moe = matches!(self.model.blocks[block].op, Op::Moe(_));
        let landing = is_moe.then(|| self.runner.experts.landing(self.model.moe_index(block))).flatten();
        let prefetches = self.runner.experts.prefetches(self.step.tokens());
        let (table_scale, mut recorder) = (self.scales[1], self.recorder());
        if !is_moe {
            recorder.read_streams(block);
        }
        match &recorder.model.blocks[block].op {
            Op::Attention(attention) => recorder.attention(block, attention),
            Op::DeltaNet(net) => recorder.delta_net(block, &net.shape),
            Op::Latent(_) => unreachable!("{}", redlite_backend::NO_GPU_KERNELS),
            Op::Ffn(ffn) => recorder.ffn(block, ffn),
            Op::Moe(moe) => {
                let next = recorder.route(block, moe, prefetches);
                recorder.experts(block, moe, landing, next);
                recorder.combine(block, steers);
            }
            Op::NGrams(ngrams) => recorder.ngrams(block, ngrams, table_scale),
            Op::Steer(_) if is_done => {}
            Op::Steer(_) => recorder.steer(block),
        }
    }

    /// A long step runs as it is recorded, so that its caller can show progress and cancel it.
    fn keep_pace(&mut self, ends_layer: bool) -> Result<()> {
        match (self.runner.experts.is_resident(), self.step.tokens()) {
            (false, tokens) if tokens > SHORT_STEP => self.runner.run_to_gate(&mut self.program, tokens),
            (true, PACED_TOKENS..) if ends_layer => self.runner.run_paced(&mut self.program),
            _ => Ok(()),
        }
    }

    /// Runs what has been recorded.
    fn flush(&mut self) -> Result<()> {
        self.submit()?;
        self.runner.finish()
    }

    fn read_floats(&mut self, at: usize, len: usize) -> Result<Vec<f32>> {
        self.flush()?;
        self.runner.gpu.read_words(&self.runner.floats, at, len)
    }
}

impl Backend for Wgpu {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn alike_tokens(&self) -> usize {
        SHORT_STEP
    }

    fn begin(&mut self, step: &Step) -> Result<()> {
        self.runner.recover()?;
        self.table.iter_mut().for_each(|table| table.begin(step));
        self.fit()?;
        self.measure_link()?;
        self.runner.experts.begin(&mut self.runner.gpu, step.layout())?;
        self.conversations.settle(&mut self.runner.gpu)?;
        (self.program, self.step, self.outputs) = (Program::default(), step.layout().clone(), 0);
        self.describe()?;
        self.load_inputs(step)
    }

    fn run(&mut self, blocks: Range<usize>) -> Result<()> {
        self.runner.finish()?;
        // A short step starts only once all of it is recorded, so its rows of a table have until then.
        let table = blocks.clone().find(|&block| matches!(self.model.blocks[block].op, Op::NGrams(_)));
        let rows_are_due = if self.step.tokens() <= SHORT_STEP { table.map(|_| blocks.end - 1) } else { table };
        for block in blocks.clone() {
            self.record(block, &blocks);
            if rows_are_due == Some(block) {
                self.load_table_rows()?;
            }
            let layer = |block: usize| self.model.blocks[block].layer;
            self.keep_pace(block + 1 == blocks.end || layer(block + 1) != layer(block))?;
        }
        Ok(())
    }

    fn head(&mut self) -> Result<()> {
        self.outputs = self.step.outputs.len();
        if self.outputs > 0 {
            Recorder { tokens: self.outputs, ..self.recorder() }.head();
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        self.runner.submit(std::mem::take(&mut self.program), self.step.tokens())
    }

    fn wait(&mut self) -> Result<()> {
        self.runner.finish()?;
        self.runner.gpu.wait()
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        self.flush()?;
        match self.step.tokens() * self.model.shape.residual_width() {
            len if len == self.runner.shown_hidden => Ok(self.runner.hidden().to_vec()),
            len => self.read_floats(self.scratch.residual, len),
        }
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        assert!(row < self.outputs, "the step has no output row {row}");
        Ok(self.runner.logits(row))
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<Drawn>> {
        let rows = self.outputs;
        assert!(draws.iter().all(|draw| draw.row < rows), "the step has no such output row");
        draws
            .iter()
            .map(|draw| peaks::draw(self.runner.logits(draw.row), self.runner.peaks(draw.row, rows), draw))
            .collect()
    }

    fn read_picture(&mut self, reading: &mut Reading, go_on: GoOn) -> Result<()> {
        self.see(reading, go_on)
    }

    fn held(&self) -> Held {
        self.host_memory()
    }

    fn limit_memory(&mut self, bytes: u64) -> Result<()> {
        self.limit = bytes;
        self.fit()
    }

    fn forget_experts(&mut self) -> Result<()> {
        self.forget()
    }

    fn expert_stats(&self) -> ExpertStats {
        ExpertStats { host_waits: self.runner.counts.waits, ..self.runner.experts.stats() }
    }

    fn cached_experts(&mut self) -> Result<Vec<bool>> {
        Ok(self.runner.experts.near().published())
    }

    fn last_experts(&mut self) -> Result<Vec<u32>> {
        let (scratch, last) = (&self.scratch, self.step.tokens().clamp(1, SHORT_STEP) - 1);
        let end = scratch.history_of(self.model.moes().count());
        let ints: Vec<u32> = self.runner.gpu.read_words(&self.runner.ints, 0, end)?;
        let top_ks = self.model.moes().map(|moe| moe.router.top_k).enumerate();
        Ok(top_ks.flat_map(|(moe, top_k)| &ints[scratch.history_of(moe) + last * top_k..][..top_k]).copied().collect())
    }

    fn peak_device_bytes(&self) -> u64 {
        self.runner.gpu.peak_bytes()
    }
}

impl Memory for Wgpu {
    fn new_state(&mut self) -> Result<StateId> {
        self.runner.forget();
        self.conversations.new_state(&mut self.runner.gpu)
    }

    fn free_state(&mut self, state: StateId) {
        // A device that has failed says so at the next step.
        let _ = self.let_go();
        self.conversations.free_state(state);
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        self.conversations.copy_state(&mut self.runner.gpu, from, to);
        self.runner.gpu.submit(None).map(drop)
    }

    fn read_state(&mut self, state: StateId) -> Result<Vec<f32>> {
        self.runner.gpu.read_words(&self.conversations.state(state).buffer, 0, self.plan.capacity.state_bytes / 4)
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        self.runner.gpu.write_words(&self.conversations.state(state).buffer, 0, values)
    }

    fn new_page(&mut self) -> Result<PageId> {
        if self.conversations.is_full() {
            self.runner.forget();
        }
        self.conversations.new_page(&mut self.runner.gpu)
    }

    fn free_page(&mut self, page: PageId) {
        self.conversations.free_page(page);
        if self.runner.gpu.hardware.unified && self.conversations.is_sparse() {
            // A move that fails is taken up again before any page is used.
            let _ = self.trim_pages();
        }
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.conversations.copy_page(&mut self.runner.gpu, from, to)
    }

    fn read_page(&mut self, page: PageId) -> Result<Vec<f32>> {
        self.conversations.read_page(&mut self.runner.gpu, page)
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        self.conversations.write_page(&mut self.runner.gpu, page, values)
    }
}
