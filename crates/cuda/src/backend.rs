//! The backend: it records a step's operations, and runs or replays them.

mod pressure;

use std::collections::HashMap;
use std::f64::consts::TAU;
use std::sync::Arc;

use redlite_backend::{
    Backend, Branches, Draw, Drawn, ExpertStats, Held, Inspect, Memory, Options, PACED_TOKENS, PAGE_TOKENS, PageId,
    Plan, Progress, Result, Routing, Span, StateId, Valve, sampling,
};
use redlite_model::{Matrix, Model};

use crate::abi::{Batch, Counters, Evict, Slot};
use crate::batch::{self, Message, Outline};
use crate::conversations::{Conversations, write_activations};
use crate::driver::{DeviceMemory, Gpu, Graph, Pace, Pinned, Shape};
use crate::experts::RoutedMemory;
use crate::image::{Loader, Meter};
use crate::plan::{Behind, CacheSize, Design, driver_bytes};
use crate::sampler::{MOST_DRAWS, Rows, Sampler};
use crate::scratch::{Bump, Scratch};
use crate::step::{Dense, EVICT, Encoder, Input, Label, Loaded, Operation, Queue, Release};
use crate::unavailable;
use crate::weights::{Placer, columns};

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
    /// Before the kernels and the memory, so that it is dropped first.
    /// Steps of one outline differ in the number of their operations if some are an MTP head's.
    seen: HashMap<(Outline, usize), Seen>,
    queue: Queue,
    loaded: Loaded,
    _memory: [DeviceMemory; 2],
    conversations: Conversations,
    message: Message,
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
    /// Whether the step is one of the MTP head.
    joined: bool,
    last_routed: usize,
    /// For each layer, the last token of the last step that routed it.
    last_tokens: Vec<usize>,
    /// Whether the cache's lent slots may hold experts.
    lending: bool,
    /// Experts that were wanted in steps that no kernel counted.
    counted_on_host: u64,
}

impl Cuda {
    pub fn load(gpu: Arc<Gpu>, model: &Model, options: &Options, progress: Progress) -> Result<Self> {
        let Design { plan, geometry, limits, chunking, chunks, cache, behind, dense_bytes, scratch_bytes } =
            Design::new(model, options, &gpu.info)?;
        let queue = Queue::new(&gpu, options.exact)?;
        let memory = [DeviceMemory::new(&gpu, dense_bytes)?, DeviceMemory::new(&gpu, scratch_bytes)?];
        let mut placer = Placer::new(memory[0].start().0, options.exact);
        let dense = placer.model(model);
        let scratch = Scratch::new(&mut Bump(memory[1].start().0), model, &dense, limits);
        gpu.clear(memory[1].start(), scratch_bytes as usize)?;
        let rope = model.shape.attention.rope;
        let frequency = |pair| f64::from(rope.base).powf(-2.0 * pair as f64 / rope.dims as f64) / TAU;
        gpu.write(scratch.frequencies, &(0..rope.dims / 2).map(frequency).collect::<Vec<_>>())?;

        let is_mirrored = matches!(behind, Behind::Mirror(_));
        let expert_bytes =
            if is_mirrored || cache.kept == model.shape.experts { model.routed_expert_bytes() } else { 0 };
        let meter = Meter::new(placer.image.bytes() as u64 + expert_bytes, progress);
        let loader = Loader { gpu: &gpu, file: &model.file, threads: options.threads, meter };
        placer.image.upload(&loader, memory[0].start())?;
        let behind = if let Behind::Mirror(bytes) | Behind::Cache(bytes) = behind { Some(bytes) } else { None };
        let mut routed = RoutedMemory::load(&loader, model, cache, behind)?;

        let (vocab, stride) = (model.shape.vocab, columns(&[dense.head])[1]);
        let rows = Rows { logits: scratch.logits, scores: scratch.projected, count: limits.output_rows, vocab, stride };
        let (sampler, row) = (Sampler::new(&gpu, rows)?, Pinned::new(&gpu, vocab * size_of::<f32>())?);
        let message = Message::new(&gpu, scratch.message, limits.message_bytes)?;
        // Last, since it may use up what the driver will pin.
        routed.host.iter_mut().filter(|_| is_mirrored).try_for_each(|host| host.mirror_all(&loader, model))?;
        Ok(Self {
            plan,
            seen: HashMap::new(),
            queue,
            loaded: Loaded {
                model: model.clone(),
                geometry,
                chunking,
                dense,
                scratch,
                routed,
                leaders: sampler.leaders(),
            },
            _memory: memory,
            conversations: Conversations::new(&gpu, chunking, chunks),
            message,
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
            joined: false,
            last_routed: 0,
            last_tokens: vec![0; model.layers.len()],
            lending: false,
            counted_on_host: 0,
            gpu,
        })
    }

    fn encoder(&mut self) -> Encoder<'_> {
        Encoder::new(&self.gpu, &self.loaded, &mut self.queue, self.batch, self.outline)
    }

    /// Launches the recorded operations one by one.
    fn flush(&mut self) -> Result<()> {
        let operations = std::mem::take(&mut self.pending);
        self.encoder().encode(&operations).inspect_err(|_| {
            // A read may have failed after the device had given its expert a slot. If this fails too, so will all else.
            let _ = self.empty_slots();
        })
    }

    /// Launches the recorded operations, as a graph if they have come before.
    fn replay(&mut self) -> Result<()> {
        let needs_host = self.loaded.routed.cache().is_some_and(|(_, host)| !host.is_whole(&self.loaded.model));
        if needs_host || self.outline.tokens > MOST_GRAPH_TOKENS || self.pending.first() != Some(&Operation::Embed) {
            return self.flush();
        }
        let key = (self.outline, self.pending.len());
        let Some(seen) = self.seen.get_mut(&key).filter(|seen| seen.operations == self.pending) else {
            if self.seen.len() >= MOST_GRAPHS {
                // Steps of plain decoding are the ones that keep coming.
                self.seen
                    .retain(|(outline, _), _| outline.tokens == outline.spans && outline.tokens <= MOST_GRAPHS / 8);
            }
            self.seen.insert(key, Seen { operations: self.pending.clone(), graph: None });
            return self.flush();
        };
        let (graph, labels) = match &seen.graph {
            Some(recorded) => recorded,
            None => {
                let Self { gpu, loaded, queue, batch, outline, pending, .. } = self;
                let mut encoder = Encoder::new(gpu, loaded, queue, *batch, *outline);
                let graph = Graph::capture(gpu, || encoder.encode(pending))?;
                seen.graph.insert((graph, queue.labels.clone()))
            }
        };
        self.queue.labels.clone_from(labels);
        self.pending.clear();
        graph.launch()
    }

    /// Takes the lent slots back before a step that needs the overflow area.
    fn reclaim_overflow(&mut self) -> Result<()> {
        let Loaded { model, scratch, routed, .. } = &self.loaded;
        let Some((size, _)) = routed.cache().filter(|(size, _)| size.lent > 0) else { return Ok(()) };
        let overflows = self.loaded.overflows(self.outline.tokens);
        if overflows && self.lending {
            let (kept, count) = (size.kept as i32, (size.kept + size.lent) as i32);
            let evict = Evict { slots: scratch.slots, counters: scratch.counters, kept, count };
            self.queue.launch_alone(EVICT, Shape::new([model.layers.len(), 1, 1], 128), &evict)?;
        }
        self.lending = !overflows;
        Ok(())
    }

    fn record(&mut self, operation: Operation) -> Result<()> {
        self.pending.push(operation);
        Ok(())
    }
}

impl Backend for Cuda {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn begin(&mut self, spans: &[Span]) -> Result<()> {
        // The kernels trust these.
        let (capacity, model) = (self.plan.capacity, &self.loaded.model);
        let total = |count: fn(&Span) -> usize| spans.iter().map(count).sum::<usize>();
        assert!((1..=capacity.step_tokens).contains(&total(|span| span.tokens.len())));
        assert!(total(|span| span.outputs).max(spans.len()) <= capacity.output_rows);
        for span in spans {
            assert!(span.pages.len() * PAGE_TOKENS >= span.position + span.tokens.len());
            assert!(span.tokens.iter().all(|&id| (id as usize) < model.shape.vocab));
        }
        // The last step may have been left unfinished, with its message still on the way.
        self.gpu.wait()?;
        self.fit()?;
        let (model, multiprocessors) = (&self.loaded.model, self.loaded.geometry.multiprocessors);
        (self.batch, self.outline) =
            batch::describe(spans, model, &self.conversations, multiprocessors, &mut self.message)?;
        self.queue.labels.clear();
        self.pending.clear();
        self.joined = false;
        self.reclaim_overflow()?;
        self.record(Operation::Embed)
    }

    fn join(&mut self, previous: &[f32]) -> Result<()> {
        assert_eq!(previous.len(), self.outline.tokens * self.loaded.model.shape.hidden);
        self.gpu.write(self.loaded.scratch.projected, previous)?;
        self.joined = true;
        self.record(Operation::Join)
    }

    fn delta_net(&mut self, layer: usize) -> Result<()> {
        self.record(Operation::Mixer(layer))
    }

    fn attention(&mut self, layer: usize) -> Result<()> {
        self.record(Operation::Mixer(layer))
    }

    fn route(&mut self, layer: usize) -> Result<()> {
        (self.last_routed, self.last_tokens[layer]) = (layer, self.outline.tokens - 1);
        self.record(Operation::Route(layer))
    }

    fn experts(&mut self, layer: usize, branches: Branches) -> Result<()> {
        if branches != Branches::Shared && self.loaded.counts_on_host(self.outline.tokens) {
            self.counted_on_host += self.loaded.model.shape.top_k as u64;
        }
        if self.outline.tokens >= PACED_TOKENS {
            // These experts stay recorded, since their last kernel may norm for the next layer.
            self.flush()?;
            self.pace.keep()?;
        }
        self.record(Operation::Experts(layer, branches))
    }

    fn steer(&mut self, layer: usize, _direction: &[f32]) -> Result<()> {
        assert!(self.loaded.model.layers[layer].steering.is_some());
        self.record(Operation::Steer(layer))
    }

    fn head(&mut self) -> Result<()> {
        self.record(Operation::Head { joined: self.joined })
    }

    fn finish(&mut self) -> Result<()> {
        if self.queue.is_tracing() {
            self.record(Operation::Mark)?;
        }
        self.replay()?;
        self.gpu.wait()?;
        self.queue.tally(self.outline.tokens)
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

    fn held(&self) -> Held {
        self.host_memory()
    }

    fn limit_memory(&mut self, bytes: u64) -> Result<()> {
        self.limit = bytes;
        self.fit()
    }

    fn valve(&self) -> Option<Valve> {
        let host = self.loaded.routed.host.as_ref().filter(|_| !self.gpu.info.is_integrated)?;
        Some(Box::new(host.store.valve()))
    }

    fn forget_experts(&mut self) -> Result<()> {
        self.forget()
    }

    fn expert_stats(&self) -> ExpertStats {
        // A device that has failed has no counts to give; its steps report the failure.
        let counters: Counters =
            self.gpu.read(self.loaded.scratch.counters, 1).map_or(Counters::default(), |read| read[0]);
        ExpertStats {
            hits: counters.wanted + self.counted_on_host - counters.misses,
            misses: counters.misses,
            evictions: counters.evictions,
            bytes_read: self.loaded.routed.host.as_ref().map_or(0, |host| host.store.bytes_read()),
            bytes_uploaded: counters.bytes,
            ..ExpertStats::default()
        }
    }

    fn cached_experts(&mut self) -> Result<Vec<bool>> {
        let Loaded { model, scratch, routed, .. } = &self.loaded;
        let (layers, experts) = (model.layers.len(), model.shape.experts);
        let slots = routed.cache().map_or(0, |(size, _)| size.kept + size.lent);
        let mut cached = vec![routed.cache().is_none(); layers * experts];
        for (index, Slot { tenant, .. }) in self.gpu.read(scratch.slots, layers * slots)?.into_iter().enumerate() {
            if tenant > 0 {
                cached[index / slots * experts + tenant as usize - 1] = true;
            }
        }
        Ok(cached)
    }

    fn last_experts(&mut self) -> Result<Vec<u32>> {
        let top_k = self.loaded.model.shape.top_k;
        let mut experts = vec![0; self.last_tokens.len() * top_k];
        for (layer, (token, into)) in self.last_tokens.iter().zip(experts.chunks_mut(top_k)).enumerate() {
            self.gpu.read_into(self.loaded.chosen(layer).at(token * (top_k + 1)).cast(), into)?;
        }
        Ok(experts)
    }

    fn peak_device_bytes(&self) -> u64 {
        driver_bytes(&self.gpu.info) + self.gpu.peak_bytes()
    }
}

impl Inspect for Cuda {
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()> {
        assert_eq!(hidden.len(), self.outline.tokens * self.loaded.model.shape.hidden);
        self.flush()?;
        self.gpu.write(self.loaded.scratch.residual, hidden)
    }

    fn read_hidden(&mut self) -> Result<Vec<f32>> {
        self.flush()?;
        self.gpu.read(self.loaded.scratch.residual, self.outline.tokens * self.loaded.model.shape.hidden)
    }

    fn read_routing(&mut self) -> Result<Routing> {
        self.flush()?;
        let shape = &self.loaded.model.shape;
        let (top_k, pairs) = (shape.top_k, self.outline.tokens * (shape.top_k + 1));
        let experts = self.gpu.read::<u32>(self.loaded.chosen(self.last_routed).cast(), pairs)?;
        let weights = self.gpu.read(self.loaded.scratch.route_weights, pairs)?;
        Ok(Routing {
            experts: experts.chunks(top_k + 1).flat_map(|places| &places[..top_k]).copied().collect(),
            weights: weights.chunks(top_k + 1).flat_map(|places| &places[..top_k]).copied().collect(),
            shared_gates: weights
                .chunks(top_k + 1)
                .map(|places| places[top_k])
                .filter(|_| shape.shared_width > 0)
                .collect(),
        })
    }

    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>> {
        let (gpu, geometry, tokens) = (self.gpu.clone(), self.loaded.geometry, input.len() / matrix.cols);
        let mut placer = Placer::new(0, geometry.exact);
        let mut stored = placer.matrix(matrix);
        geometry
            .narrow(&[stored], tokens, false)
            .ok_or_else(|| unavailable(format!("{} is too wide for its kernels", matrix.name)))?;
        let stride = columns(&[stored])[1];
        let [weights, inputs, outputs] = [placer.image.bytes(), 4 * input.len(), 4 * tokens * stride]
            .map(|bytes| DeviceMemory::new(&gpu, bytes as u64));
        let (weights, inputs, outputs) = (weights?, inputs?, outputs?);
        let loader = Loader { gpu: &gpu, file: &self.loaded.model.file, threads: 1, meter: Meter::new(0, &|_, _| ()) };
        placer.image.upload(&loader, weights.start())?;
        stored.address = weights.start().0;
        write_activations(&gpu, inputs.start(), input, geometry.exact)?;

        let (input, output) = (Input::Activations(inputs.start()), outputs.start().cast());
        self.queue.unlink();
        self.encoder().dense(Dense {
            matrices: &[stored],
            tokens,
            input,
            output,
            scale: 1.0,
            add: false,
            release: Release::Late,
            alone: false,
            keeps_input: false,
        })?;
        Ok(gpu.read(output, tokens * stride)?.chunks(stride).flat_map(|row| &row[..matrix.rows]).copied().collect())
    }
}

impl Memory for Cuda {
    fn new_state(&mut self) -> Result<StateId> {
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
