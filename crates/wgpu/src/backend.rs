//! The backend's interface, over its parts.

mod pressure;

use redlite_backend::{
    Backend, Branches, Draw, Drawn, ExpertStats, Held, Inspect, Memory, Options, PACED_TOKENS, PageId, Plan, Progress,
    Result, Routing, Span, StateId, Valve,
};
use redlite_model::{Matrix, Model};
use wgpu::BindGroup;

use crate::books::BOOKS;
use crate::conversations::Conversations;
use crate::experts::{Experts, Supply};
use crate::gpu::{Buffer, Gpu, Source};
use crate::hardware::{self, Hardware};
use crate::peaks;
use crate::plan::Design;
use crate::pools::Pools;
use crate::program::{Bindings, Edit, Pipelines};
use crate::run::{Program, Runner};
use crate::scratch::{SHORT_STEP, Scratch};
use crate::shader::{Input, Library, Output, Variant};
use crate::step::{self, Multiplication, Recorder, side_by_side};
use crate::weights::{Image, Weights};

/// The most of a matrix that [`Inspect::multiply`] holds at once.
const INSPECTED_BYTES: usize = 16 << 20;

/// A model on a GPU.
pub struct Wgpu {
    model: Model,
    plan: Plan,
    scratch: Scratch,
    weights: Weights,
    /// The weights of each layer, then of each piece of the head.
    groups: Vec<BindGroup>,
    /// The embedding rows of a step's tokens.
    embedded: (Buffer, BindGroup),
    /// The buffers of those weights, then others that only bind groups name.
    buffers: Vec<Buffer>,
    bindings: Bindings,
    conversations: Conversations,
    runner: Runner,
    /// Radians for each position, by pair of the rotary encoding.
    frequencies: Vec<f64>,
    /// The experts' slots when memory is not short.
    planned: Pools,
    /// On the host memory that it holds.
    limit: u64,
    /// Whether resident experts have been read again since loading.
    has_reloaded: bool,

    spans: Vec<step::Span>,
    tokens: usize,
    /// Rows of logits that the spans ask for, and that have been computed.
    outputs: (usize, usize),
    /// Whether the step is one of the MTP head.
    is_joined: bool,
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
        let Design { plan, weights, scratch, pools, sizes, backing, staging } = Design::new(model, options, &hardware)?;
        let mut gpu = Gpu::open(adapter, hardware, staging)?;
        let bindings = Bindings::new(&gpu.device);
        let mut experts = Experts::new(&gpu, &bindings, model, pools.clone(), backing)?;
        // In unified memory, resident experts may have to make way later.
        (variant.streaming, variant.landing) = (gpu.hardware.unified || !experts.is_resident(), experts.is_pinned());

        let loads_experts = experts.is_resident() || experts.is_pinned();
        let resident_bytes = if loads_experts { model.routed_expert_bytes() } else { 0 };
        let (mut done, total) = (0, weights.images().map(|image| image.bytes).sum::<u64>() + resident_bytes);
        let (mut held, mut groups) = (Vec::new(), Vec::new());
        for (number, image) in weights.images().enumerate() {
            let (buffer, layer) = (image.load(&mut gpu, model)?, model.layers.get(number));
            if let Some(layer) = layer.filter(|_| loads_experts) {
                experts.load_layer(&mut gpu, number)?;
                done += (layer.moe.routed.expert_bytes() * model.shape.experts) as u64;
            }
            groups.push(bindings.weights(&buffer, layer.map(|_| experts.buffer(number))));
            held.push(buffer);
            done += image.bytes;
            progress(done, total);
        }

        let words = |count: usize| gpu.buffer(4 * count as u64);
        let (floats, ints, packed) = (words(scratch.floats)?, words(scratch.ints)?, words(scratch.packed)?);
        let (tables, unused, embedded) = (words(scratch.tables)?, words(0)?, gpu.buffer(scratch.embedded)?);
        gpu.write_words(&tables, 0, &BOOKS.words)?;
        gpu.wait()?;
        let (library, working) = (Library::new(model, &scratch, variant), [&floats, &ints, &packed, &tables]);
        let embedded_group = bindings.weights(&embedded, None);
        let always = [bindings.scratch(working), embedded_group.clone(), bindings.memory(&unused)];
        let pipelines = Pipelines::new(&bindings, library, always);
        held.extend([packed, unused]);

        let rope = model.shape.attention.rope;
        let frequency = |pair: usize| f64::from(rope.base).powf(-2.0 * pair as f64 / rope.dims as f64);
        Ok(Self {
            model: model.clone(),
            conversations: Conversations::new(sizes, plan.capacity.state_budget, bindings.clone()),
            runner: Runner::new(gpu, pipelines, experts, [floats, ints, tables], model, scratch.clone())?,
            plan,
            scratch,
            weights,
            groups,
            embedded: (embedded, embedded_group),
            buffers: held,
            planned: pools,
            limit: u64::MAX,
            has_reloaded: false,
            bindings,
            frequencies: (0..rope.dims / 2).map(frequency).collect(),
            spans: Vec::new(),
            tokens: 0,
            outputs: (0, 0),
            is_joined: false,
            program: Program::default(),
        })
    }

    /// How many submissions steps have made.
    pub fn submissions(&self) -> u64 {
        self.runner.counts.submissions
    }

    /// The WGSL and entry point of every kernel that steps have named so far.
    pub fn shaders(&self) -> Vec<(String, &'static str)> {
        self.runner.pipelines.sources().collect()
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

    /// Records an operation on `tokens` rows with these weights.
    fn record(&mut self, weights: &BindGroup, layer: usize, tokens: usize, operation: impl FnOnce(Recorder, Parts)) {
        let Self { model, scratch, program, .. } = self;
        let pipelines = &mut self.runner.pipelines;
        let recorder = Recorder { model, scratch, pipelines, program, weights, layer, tokens };
        operation(recorder, Parts { weights: &self.weights, spans: &self.spans, conversations: &self.conversations });
    }

    fn record_layer(&mut self, layer: usize, operation: impl FnOnce(Recorder, Parts)) -> Result<()> {
        self.record(&self.groups[layer].clone(), layer, self.tokens, operation);
        Ok(())
    }

    /// Runs what has been recorded.
    fn flush(&mut self) -> Result<()> {
        self.runner.run(std::mem::take(&mut self.program), self.tokens)
    }

    fn read_floats(&mut self, at: usize, len: usize) -> Result<Vec<f32>> {
        self.flush()?;
        self.runner.gpu.read_words(&self.runner.floats, at, len)
    }

    /// Tells the kernels of each token: its position, its pages, and whether it gets logits.
    fn describe(&mut self, spans: &[Span]) -> Result<()> {
        let (scratch, mut lists, mut turns) = (&self.scratch, Vec::new(), Vec::new());
        let (mut outputs, mut tokens) = (Vec::new(), Vec::new());
        let run = self.runner.pipelines.library.variant.flash_tokens(&self.model).unwrap_or(1);
        for (span, kept) in spans.iter().zip(&self.spans) {
            let list = (scratch.tokens + 3 * self.tokens + lists.len()) as u32;
            let used = &span.pages[..(span.position + span.tokens.len()).div_ceil(redlite_backend::PAGE_TOKENS)];
            lists.extend(used.iter().map(|&page| self.conversations.place(page)));
            outputs.extend((kept.rows.end - span.outputs..kept.rows.end).map(|row| row as u32));
            for (position, row) in (span.position..).zip(kept.rows.clone()) {
                let leads = row == kept.rows.start || row % run == 0;
                let led = if leads { (row + 1).next_multiple_of(run).min(kept.rows.end) - row } else { 0 };
                tokens.extend([position as u32, list, led as u32]);
                // A GPU's own sines are too coarse, and F32 angles too, far into a conversation.
                let angles = self.frequencies.iter().map(|frequency| (position as f64 * frequency).sin_cos());
                turns.extend(angles.flat_map(|(sin, cos)| [cos as f32, sin as f32]));
            }
        }
        self.outputs = (outputs.len(), 0);
        let capacity = self.plan.capacity;
        assert!(self.tokens <= capacity.step_tokens && outputs.len() <= capacity.output_rows, "the step is too large");
        outputs.resize(scratch.tokens - scratch.outputs, 0);
        let Runner { gpu, floats, ints, .. } = &mut self.runner;
        gpu.write_words(ints, scratch.outputs, &[outputs, tokens, lists].concat())?;
        gpu.write_words(floats, scratch.turns, &turns)
    }
}

/// What operations are recorded from.
#[derive(Clone, Copy)]
struct Parts<'a> {
    weights: &'a Weights,
    spans: &'a [step::Span],
    conversations: &'a Conversations,
}

impl Backend for Wgpu {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn begin(&mut self, spans: &[Span]) -> Result<()> {
        self.runner.recover()?;
        self.fit()?;
        self.conversations.settle(&mut self.runner.gpu)?;
        (self.program, self.tokens, self.is_joined) = (Program::default(), 0, false);
        let keep = |span: &Span| {
            let rows = self.tokens..self.tokens + span.tokens.len();
            self.tokens = rows.end;
            step::Span { rows, position: span.position, state: span.state, snapshots: span.snapshots.into() }
        };
        self.spans = spans.iter().map(keep).collect();
        self.describe(spans)?;

        let (embedding, len) = (&self.model.embedding, self.model.embedding.row_bytes());
        let row = |(number, &token): (usize, &u32)| {
            (
                (number * len) as u64,
                Source::File(&self.model.file, embedding.extents[0].slice(token as usize * len, len)),
            )
        };
        let rows: Vec<_> = spans.iter().flat_map(|span| span.tokens).enumerate().map(row).collect();
        self.runner.gpu.write(&self.embedded.0, &rows)?;
        self.record(&self.embedded.1.clone(), 0, self.tokens, |mut recorder, _| recorder.embed());
        Ok(())
    }

    fn delta_net(&mut self, layer: usize) -> Result<()> {
        self.record_layer(layer, |mut r, parts| {
            r.delta_net(&parts.weights.layers[layer], parts.spans, parts.conversations)
        })
    }

    fn attention(&mut self, layer: usize) -> Result<()> {
        self.record_layer(layer, |mut r, parts| {
            r.attention(&parts.weights.layers[layer], parts.spans, parts.conversations)
        })
    }

    fn route(&mut self, layer: usize) -> Result<()> {
        self.record_layer(layer, |mut recorder, parts| recorder.route(&parts.weights.layers[layer]))
    }

    fn experts(&mut self, layer: usize, branches: Branches) -> Result<()> {
        let landing = self.runner.experts.landing(layer);
        self.record_layer(layer, |mut r, parts| r.experts(&parts.weights.layers[layer], branches, landing))?;
        // A long step runs as it is recorded, so that its caller can show progress and cancel it.
        match self.runner.experts.is_resident() {
            false if self.tokens > SHORT_STEP => self.runner.run_to_gate(&mut self.program, self.tokens),
            true if self.tokens >= PACED_TOKENS => self.runner.run_paced(&mut self.program),
            _ => Ok(()),
        }
    }

    fn steer(&mut self, layer: usize, _direction: &[f32]) -> Result<()> {
        self.record_layer(layer, |mut recorder, parts| recorder.steer(&parts.weights.layers[layer]))
    }

    fn join(&mut self, previous: &[f32]) -> Result<()> {
        let join = self.weights.join.expect("the model has an MTP head");
        assert_eq!(previous.len(), self.tokens * self.model.shape.hidden);
        self.is_joined = true;
        self.runner.gpu.write_words(&self.runner.floats, self.scratch.previous, previous)?;
        self.record_layer(self.model.depth(), |mut recorder, _| recorder.join(join))
    }

    fn head(&mut self) -> Result<()> {
        let (rows, is_joined) = (self.outputs.0, self.is_joined);
        for piece in (0..self.weights.head.len()).filter(|_| rows > 0) {
            let weights = self.groups[self.model.layers.len() + piece].clone();
            self.record(&weights, 0, rows, |mut recorder, parts| recorder.head(&parts.weights.head[piece], is_joined));
        }
        (self.program.outputs, self.outputs.1) = (rows, rows);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.flush()
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        assert!(row < self.outputs.1, "the step has no output row {row}");
        Ok(self.runner.logits(row))
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<Drawn>> {
        let rows = self.outputs.1;
        assert!(draws.iter().all(|draw| draw.row < rows), "the step has no such output row");
        draws
            .iter()
            .map(|draw| peaks::draw(self.runner.logits(draw.row), self.runner.peaks(draw.row, rows), draw))
            .collect()
    }

    fn warm(&mut self) -> Result<bool> {
        self.runner.experts.warm()
    }

    fn held(&self) -> Held {
        self.host_memory()
    }

    fn limit_memory(&mut self, bytes: u64) -> Result<()> {
        self.limit = bytes;
        self.fit()
    }

    fn valve(&self) -> Option<Valve> {
        if let Supply::Host(store) = &self.runner.experts.supply { Some(Box::new(store.valve())) } else { None }
    }

    fn forget_experts(&mut self) -> Result<()> {
        self.forget()
    }

    fn expert_stats(&self) -> ExpertStats {
        ExpertStats { host_waits: self.runner.counts.waits, ..self.runner.experts.stats() }
    }

    fn cached_experts(&mut self) -> Result<Vec<bool>> {
        Ok(self.runner.experts.published())
    }

    fn last_experts(&mut self) -> Result<Vec<u32>> {
        let (top_k, last) = (self.model.shape.top_k, self.tokens.clamp(1, SHORT_STEP) - 1);
        let len = self.model.layers.len() * SHORT_STEP * top_k;
        let history: Vec<u32> = self.runner.gpu.read_words(&self.runner.ints, self.scratch.history, len)?;
        Ok(history.chunks(top_k).skip(last).step_by(SHORT_STEP).flatten().copied().collect())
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

impl Inspect for Wgpu {
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()> {
        self.flush()?;
        self.runner.shown_hidden = 0;
        self.runner.gpu.write_words(&self.runner.floats, self.scratch.residual, hidden)
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        self.flush()?;
        match self.tokens * self.model.shape.hidden {
            len if len == self.runner.shown_hidden => Ok(self.runner.hidden().to_vec()),
            len => self.read_floats(self.scratch.residual, len),
        }
    }

    fn read_routing(&mut self) -> Result<Routing> {
        let (pairs, gates) = (self.tokens * self.model.shape.top_k, self.tokens * self.model.shape.shared_width.min(1));
        Ok(Routing {
            weights: self.read_floats(self.scratch.route_weights, pairs)?,
            shared_gates: self.read_floats(self.scratch.shared_gates, gates)?,
            experts: self.runner.gpu.read_words(&self.runner.ints, self.scratch.chosen, pairs)?,
        })
    }

    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>> {
        let (cols, source) = (matrix.cols, self.scratch.work);
        let tokens = (input.len() / cols).clamp(1, self.plan.capacity.step_tokens);
        let output = source + tokens * cols;
        let most_bytes = INSPECTED_BYTES.min(self.runner.gpu.hardware.buffer_bytes as usize / 2);
        let at_once =
            ((self.scratch.floats - output) / tokens).min(most_bytes / matrix.row_bytes()).min(Weights::MOST_ROWS);
        let mut products = vec![0.0; input.len() / cols * matrix.rows];
        for first in (0..matrix.rows).step_by(at_once) {
            let mut image = Image::default();
            let placed = image.rows(matrix, first, at_once.min(matrix.rows - first));
            let buffer = image.load(&mut self.runner.gpu, &self.model)?;
            let weights = self.bindings.weights(&buffer, None);
            for (input, products) in input.chunks(tokens * cols).zip(products.chunks_mut(tokens * matrix.rows)) {
                let (count, parts) = (input.len() / cols, side_by_side(&[placed], source, output, placed.rows));
                self.runner.gpu.write_words(&self.runner.floats, source, input)?;
                self.program = Program::default();
                let product = Multiplication { parts, input: Input::Plain, norm: 0, output: Output::Plain };
                self.record(&weights, 0, count, |mut recorder, _| recorder.multiply(product));
                let found = self.read_floats(output, count * placed.rows)?;
                for (row, found) in products.chunks_mut(matrix.rows).zip(found.chunks(placed.rows)) {
                    row[first..][..placed.rows].copy_from_slice(found);
                }
            }
        }
        Ok(products)
    }
}
