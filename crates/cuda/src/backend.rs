//! The backend: it records a step's operations, and runs or replays them.

mod inspect;
mod lending;
mod pictures;
mod pressure;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use redlite_backend::planner::Backing;
use redlite_backend::{
    Backend, Draw, Drawn, ExpertStats, GoOn, Held, Memory, Options, PACED_TOKENS, PageId, Plan, Progress, Reading,
    Result, StateId, Step, TableReader, sampling,
};
use redlite_experts::Counters;
use redlite_model::Model;

use self::lending::Scratches;
use crate::abi::{Batch, FEW_TOKENS};
use crate::batch::{self, Heads, Message, Outline};
use crate::conversations::Conversations;
use crate::driver::{DeviceMemory, Gpu, Graph, Pace, Pinned, go_on_call};
use crate::experts::{CacheSize, RoutedMemory};
use crate::host::Supply;
use crate::image::{Lanes, Loader, Meter};
use crate::ledger::Ledger;
use crate::plan::{Borrowed, Design, driver_bytes};
use crate::queue::{Label, Queue};
use crate::sampler::{MOST_DRAWS, Rows, Sampler};
use crate::step::{Encoder, Loaded, Operation};
use crate::stored::columns;
use crate::weights::{OpWeights, Placer};

/// A longer step takes the GPU longer than it takes the host to launch its kernels one by one.
const MOST_GRAPH_TOKENS: usize = 64;
const MOST_GRAPHS: usize = 64;

/// A step that has been run before. It becomes a graph when it comes again.
struct Seen {
    operations: Vec<Operation>,
    graph: Option<(Graph, Vec<Label>)>,
}

pub struct Cuda {
    gpu: Arc<Gpu>,
    plan: Plan,
    /// By outline and number of operations. Before the kernels and the memory, so that it is dropped first.
    seen: HashMap<(Outline, usize), Seen>,
    /// Absent if every expert stays on the device, whatever happens. Its uploads end before the memory does.
    supply: Option<Supply>,
    queue: Queue,
    loaded: Loaded,
    _memory: [DeviceMemory; 2],
    /// For the vision tower's weights, from the first picture on.
    lanes: Option<Lanes>,
    conversations: Conversations,
    scratches: Scratches,
    heads: BTreeSet<Heads>,
    message: Message,
    table: Option<TableReader>,
    ledger: Ledger,
    sampler: Sampler,
    /// One row of logits.
    row: Pinned,
    pace: Pace,
    threads: usize,
    /// The device's slots when memory is not short.
    planned: CacheSize,
    /// On the host memory that it holds.
    limit: u64,
    /// Whether the device's slots have been replaced since loading.
    has_reloaded: bool,

    batch: Batch,
    outline: Outline,
    /// Recorded, and not yet launched.
    pending: Vec<Operation>,
    /// For each mixture of experts, the last token of the last step that routed it.
    last_tokens: Vec<usize>,
    /// Experts that were wanted in steps that no kernel counted.
    counted_on_host: u64,
}

impl Cuda {
    pub fn load(gpu: Arc<Gpu>, model: &Model, options: &Options, progress: Progress) -> Result<Self> {
        let design = Design::new(model, options, &gpu.info)?;
        let Design { geometry, limits, chunks, cache, backing, dense_bytes, scratch_bytes, borrowed, .. } = design;
        let mut queue = Queue::new(&gpu, options.exact)?;
        let memory = [DeviceMemory::new(&gpu, dense_bytes)?, DeviceMemory::new(&gpu, scratch_bytes)?];
        let mut placer = Placer::new(memory[0].start().0, options.exact);
        let dense = placer.model(model);
        gpu.clear(memory[1].start(), scratch_bytes as usize)?;

        let is_pinned = matches!(backing, Backing::Pinned(_));
        let expert_bytes =
            if is_pinned || cache.kept == model.experts_per_moe() { model.routed_expert_bytes() } else { 0 };
        let meter = Meter::new(placer.image.bytes() as u64 + expert_bytes, progress);
        let loader = Loader { gpu: &gpu, file: &model.file, threads: options.threads, meter };
        placer.image.upload(&loader, memory[0].start())?;
        let routed = RoutedMemory::load(&loader, model, cache, borrowed.map(Borrowed::bytes))?;
        let scratches = Scratches::new(model, &dense, &design, memory[1].start().0, &routed);
        let (scratch, Design { plan, chunking, .. }) = (scratches.own, design);
        let top = borrowed.filter(|borrowed| borrowed.conversations > 0).map(|_| routed.at(routed.bytes()));
        let behind = if let Backing::Pinned(bytes) | Backing::Cache(bytes) = backing { Some(bytes) } else { None };
        let mut supply = behind.map(|bytes| Supply::new(&gpu, model, scratch, options, bytes)).transpose()?;
        if let Some(supply) = supply.as_mut().filter(|_| !gpu.info.is_integrated) {
            supply.calibrate(&mut queue, model, options, routed.at(0))?;
        }

        let (vocab, stride) = (model.shape.vocab, columns(&[dense.head])[1]);
        let rows = Rows { logits: scratch.logits, scores: scratch.projected, count: limits.output_rows, vocab, stride };
        let (sampler, row) = (Sampler::new(&gpu, rows)?, Pinned::new(&gpu, vocab * size_of::<f32>())?);
        let message = Message::new(&gpu, scratch.message, limits.message_bytes)?;
        let ledger = Ledger::new(&gpu, model)?;
        // Last, since it may use up what the driver will pin.
        supply.iter_mut().filter(|_| is_pinned).try_for_each(|supply| supply.pin_all(&loader, model))?;
        let mut cuda = Self {
            plan,
            seen: HashMap::new(),
            supply,
            queue,
            loaded: Loaded {
                model: model.clone(),
                geometry,
                chunking: chunking.clone(),
                dense,
                scratch,
                routed,
                leaders: sampler.leaders(),
            },
            _memory: memory,
            lanes: None,
            conversations: Conversations::new(&gpu, chunking, chunks, top),
            scratches,
            heads: Heads::of_model(model),
            message,
            table: TableReader::new(model)?,
            ledger,
            sampler,
            row,
            pace: Pace::new(&gpu)?,
            threads: options.threads,
            planned: cache,
            limit: u64::MAX,
            has_reloaded: false,
            batch: Batch::default(),
            outline: Outline::default(),
            pending: Vec::new(),
            last_tokens: vec![0; model.moes().count()],
            counted_on_host: 0,
            gpu,
        };
        cuda.empty_slots().map(|()| cuda)
    }

    fn encoder(&mut self) -> Encoder<'_> {
        Encoder::new(&self.loaded, &mut self.queue, self.supply.as_mut(), self.batch, &self.outline)
    }

    /// Launches the recorded operations one by one.
    fn flush(&mut self) -> Result<()> {
        let operations = std::mem::take(&mut self.pending);
        let outcome = self.encoder().encode(&operations);
        self.after_launches(outcome)
    }

    fn after_launches(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|_| {
            // A read may have failed after the device had given its expert a slot. If this fails too, so will all else.
            let _ = self.empty_slots();
        })
    }

    /// Launches the recorded operations, as a graph if they have come before, and ends the ledger's round.
    fn replay(&mut self) -> Result<()> {
        let wanted = self.loaded.most_wanted(self.outline.tokens);
        let can_replay = self.cache_supply().is_none_or(|supply| supply.can_replay(wanted));
        if !can_replay || self.outline.tokens > MOST_GRAPH_TOKENS || self.pending.first() != Some(&Operation::Embed) {
            return self.flush().and_then(|()| self.ledger.submit(&self.loaded, &mut self.queue, |_| ()));
        }
        let key = (self.outline.clone(), self.pending.len());
        let Some(seen) = self.seen.get_mut(&key).filter(|seen| seen.operations == self.pending) else {
            if self.seen.len() >= MOST_GRAPHS {
                // Steps of plain decoding are the ones that keep coming.
                self.seen
                    .retain(|(outline, _), _| outline.tokens == outline.spans && outline.tokens <= MOST_GRAPHS / 8);
            }
            self.seen.insert(key, Seen { operations: self.pending.clone(), graph: None });
            return self.flush().and_then(|()| self.ledger.submit(&self.loaded, &mut self.queue, |_| ()));
        };
        let (graph, labels) = match &seen.graph {
            Some(recorded) => recorded,
            None => {
                let Self { gpu, loaded, queue, supply, batch, outline, pending, .. } = self;
                let mut encoder = Encoder::new(loaded, queue, supply.as_mut(), *batch, outline);
                encoder.is_captured = true;
                let graph = Graph::capture(gpu, || encoder.encode(pending))?;
                seen.graph.insert((graph, queue.labels.clone()))
            }
        };
        self.queue.labels.clone_from(labels);
        self.pending.clear();
        let Self { supply, loaded, ledger, queue, .. } = self;
        let Some(supply) = supply.as_mut().filter(|supply| !loaded.routed.is_resident && supply.is_on_call()) else {
            return graph.launch().and_then(|()| ledger.submit(loaded, queue, |_| ()));
        };
        let (_on_call, mut served) = (go_on_call(), graph.launch());
        let submitted = ledger.submit(loaded, queue, |queue| {
            if served.is_ok() {
                served = supply.serve_now(queue);
            }
        });
        let outcome = served.and(submitted).and_then(|()| supply.serve(queue));
        self.after_launches(outcome)
    }

    /// What serves the misses, unless there can be none now.
    fn cache_supply(&mut self) -> Option<&mut Supply> {
        self.supply.as_mut().filter(|_| !self.loaded.routed.is_resident)
    }

    /// Notes that the step is about to use a block, for the books of experts.
    fn note(&mut self, block: usize) -> Result<()> {
        let OpWeights::Moe(moe) = &self.loaded.dense.blocks[block].op else { return Ok(()) };
        self.last_tokens[moe.number] = self.outline.tokens - 1;
        if self.loaded.counts_on_host(self.outline.tokens) {
            self.counted_on_host += moe.top_k as u64;
        }
        if !self.loaded.routed.is_resident {
            if self.ledger.is_full(&self.loaded) {
                self.flush()?;
                self.ledger.empty_log(&self.loaded)?;
            }
            self.ledger.expect_entry();
        }
        Ok(())
    }
}

impl Backend for Cuda {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn alike_tokens(&self) -> usize {
        FEW_TOKENS
    }

    fn begin(&mut self, step: &Step) -> Result<()> {
        // The last step may have been left unfinished, with its message still on the way.
        self.pending.clear();
        self.gpu.wait()?;
        self.table.iter_mut().for_each(|table| table.begin(step));
        self.fit()?;
        self.make_room_for_step(step.layout().tokens())?;
        let Loaded { model, geometry, scratch, .. } = &self.loaded;
        (self.batch, self.outline) =
            batch::describe(step, &self.heads, &self.conversations, geometry.multiprocessors, &mut self.message)?;
        let width = model.shape.residual_width();
        step.write_given(|row, values| self.gpu.write(scratch.residual.at(row * width), values))?;
        self.pending.push(Operation::Embed);
        if let Some(previous) = step.previous() {
            self.gpu.write(scratch.projected, previous)?;
            self.pending.push(Operation::Join);
        }
        self.queue.labels.clear();
        let (overflows, missed) = (self.ledger.extent.overflows, std::mem::take(&mut self.ledger.misses));
        if let Some(supply) = self.cache_supply() {
            missed.into_iter().for_each(|missed| supply.note(missed));
            self.outline.is_split = supply.begin(step.layout(), overflows)?;
        }
        self.ledger.begin(&self.loaded, self.outline.tokens)
    }

    fn run(&mut self, blocks: Range<usize>) -> Result<()> {
        for block in blocks {
            let ends_layer = matches!(self.loaded.dense.blocks[block].op, OpWeights::Ffn(_) | OpWeights::Moe(_));
            if ends_layer && self.outline.tokens >= PACED_TOKENS {
                // This block stays recorded, since its last kernel may norm for the next.
                self.flush()?;
                self.pace.keep()?;
            }
            if let (OpWeights::NGrams(_), Some(table)) = (&self.loaded.dense.blocks[block].op, &mut self.table) {
                self.gpu.write(self.loaded.scratch.table_rows, table.wait()?)?;
            }
            self.note(block)?;
            self.pending.push(Operation::Block(block));
        }
        Ok(())
    }

    fn head(&mut self) -> Result<()> {
        self.pending.push(Operation::Head);
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        if self.queue.is_tracing() {
            self.pending.push(Operation::Mark);
        }
        self.replay()
    }

    fn wait(&mut self) -> Result<()> {
        self.gpu.wait()?;
        self.queue.tally(self.outline.tokens)
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        self.flush()?;
        self.gpu.read(self.loaded.scratch.residual, self.outline.tokens * self.loaded.model.shape.residual_width())
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        assert!(row < self.outline.outputs);
        let from = self.loaded.scratch.logits.at(row * columns(&[self.loaded.dense.head])[1]);
        self.gpu.read_into(from.cast(), self.row.bytes_mut())?;
        Ok(self.row.items())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<Drawn>> {
        assert!(draws.iter().all(|draw| draw.row < self.outline.outputs));
        let mut drawn = Vec::with_capacity(draws.len());
        for draws in draws.chunks(MOST_DRAWS.min(self.plan.capacity.output_rows)) {
            for (draw, found) in draws.iter().zip(self.sampler.draw(draws, &mut self.message, &mut self.queue)?) {
                drawn.push(found.map_or_else(|| sampling::draw(self.logits(draw.row)?, draw), Ok)?);
            }
        }
        Ok(drawn)
    }

    fn read_picture(&mut self, reading: &mut Reading, go_on: GoOn) -> Result<()> {
        self.see(reading, go_on)
    }

    fn warm(&mut self) -> Result<bool> {
        self.gpu.wait()?;
        self.cache_supply().map_or(Ok(false), Supply::warm)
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
        // A device that has failed has no counts to give; its steps report the failure.
        let resident = self.gpu.read(self.loaded.scratch.wanted, 1).map_or(0, |read| read[0]) + self.counted_on_host;
        let (Counters { hits, misses, evictions }, missed_bytes) = self.ledger.counters(&self.loaded);
        let totals = self.supply.as_ref().map(Supply::totals).unwrap_or_default();
        ExpertStats {
            hits: hits + resident,
            misses,
            offloaded: totals.computed,
            evictions,
            bytes_read: self.supply.as_ref().map_or(0, Supply::bytes_read),
            bytes_uploaded: missed_bytes.saturating_sub(totals.bytes_spared),
            host_waits: totals.calls,
        }
    }

    fn cached_experts(&mut self) -> Result<Vec<bool>> {
        if self.loaded.routed.is_resident {
            return Ok(vec![true; self.loaded.model.routed_experts()]);
        }
        self.ledger.published(&self.loaded)
    }

    fn last_experts(&mut self) -> Result<Vec<u32>> {
        let mut experts = Vec::new();
        for (moe, token) in self.loaded.dense.moes().zip(&self.last_tokens) {
            experts
                .extend(self.gpu.read::<u32>(self.loaded.chosen(moe).at(token * (moe.top_k + 1)).cast(), moe.top_k)?);
        }
        Ok(experts)
    }

    fn peak_device_bytes(&self) -> u64 {
        driver_bytes(&self.gpu.info) + self.gpu.peak_bytes()
    }
}

impl Memory for Cuda {
    fn new_state(&mut self) -> Result<StateId> {
        self.make_room_for_chunks(self.conversations.chunking.state_chunks)?;
        self.conversations.new_state()
    }

    fn free_state(&mut self, state: StateId) {
        self.conversations.free_state(state)
    }

    fn copy_state(&mut self, from: StateId, to: StateId) -> Result<()> {
        self.conversations.copy_state(from, to)
    }

    fn read_state(&mut self, state: StateId) -> Result<Vec<f32>> {
        self.conversations.read_state(state)
    }

    fn write_state(&mut self, state: StateId, values: &[f32]) -> Result<()> {
        self.conversations.write_state(state, values)
    }

    fn new_page(&mut self) -> Result<PageId> {
        self.make_room_for_chunks(1)?;
        self.conversations.new_page()
    }

    fn free_page(&mut self, page: PageId) {
        self.conversations.free_page(page)
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.conversations.copy_page(from, to)
    }

    fn read_page(&mut self, page: PageId) -> Result<Vec<f32>> {
        self.conversations.read_page(page)
    }

    fn write_page(&mut self, page: PageId, values: &[f32]) -> Result<()> {
        self.conversations.write_page(page, values)
    }
}
