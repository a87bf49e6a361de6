//! Runs recorded dispatches, and brings the experts that they want.
//!
//! With resident experts the host waits once. Otherwise a short step runs ahead: the kernel that meets a missing expert
//! halts all that follow, and the host fetches it and goes on from there. A long step would miss in every layer, so it
//! stops before each layer's experts. If the card can read them all from the host's memory, a short step halts only when
//! it runs out of spare slots.
//!
//! Every pass counts itself on the device, and no report is believed unless it has the count of those submitted.

use std::collections::VecDeque;
use std::ops::Range;

use redlite_backend::{Error, Result};
use redlite_model::Model;

use crate::NAME;
use crate::experts::Experts;
use crate::gpu::{Buffer, Gpu, show_to_host};
use crate::program::{Dispatch, Pipelines};
use crate::scratch::{MOST_SPARES, SHORT_STEP, Scratch, TICKS};
use crate::trace::Trace;

/// Multiply-adds in one submission, unless one dispatch has more. At a fifth of a second on a slow GPU, that is well
/// inside the two seconds after which a desktop resets it.
pub const MOST_WORK: u64 = 1 << 35;
/// A step that runs ahead puts one more layer in each submission for every so many that have not missed.
const PATIENCE: usize = 8;
/// Of the layers in one such submission. The host looks at each one's routing while the next runs.
const MOST_GATES: usize = 12;

/// The dispatches that use one layer's routed experts. They can be repeated, and skip the experts that are absent.
#[derive(Clone, Debug)]
pub struct Gate {
    pub layer: usize,
    pub dispatches: Range<usize>,
}

/// What has been recorded and not yet run.
#[derive(Debug, Default)]
pub struct Program {
    pub dispatches: Vec<Dispatch>,
    pub gates: Vec<Gate>,
    /// Rows of logits that it leaves.
    pub outputs: usize,
}

/// What a submission shows the host.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Showing {
    /// Which of the two reports gets the routing.
    report: usize,
    /// Words of routing.
    words: usize,
    /// Words of the residual stream.
    hidden: usize,
    /// Words of logits and their peaks.
    logits: usize,
}

impl Showing {
    fn routing(report: usize, words: usize) -> Self {
        Self { report, words, hidden: 0, logits: 0 }
    }
}

/// A submission that is ready before it is asked for.
struct Spare {
    dispatches: Vec<Dispatch>,
    showing: Showing,
    commands: wgpu::CommandBuffer,
}

/// Counts since loading.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub submissions: u64,
    pub waits: u64,
}

/// The device, and all that programs run with.
pub struct Runner {
    pub gpu: Gpu,
    pub pipelines: Pipelines,
    pub experts: Experts,
    pub floats: Buffer,
    pub ints: Buffer,
    tables: Buffer,
    /// Two reports, each a copy of the start of `ints`, then the residual stream and the logits.
    readback: Buffer,
    scratch: Scratch,
    top_k: usize,
    hidden: usize,
    vocab: usize,
    /// Words of the residual stream that the host has, as they now are.
    pub shown_hidden: usize,
    spare: Option<Spare>,
    trace: Option<Trace>,
    /// Layers since the last that missed.
    streak: usize,
    /// The count of passes that each report must show.
    due: [u32; 2],
    /// Whether a program has failed, which may have left the count, the halt and the spare slots in any state.
    has_failed: bool,
    /// The last submission of a long step's last layer.
    pace: Option<wgpu::SubmissionIndex>,
    pub counts: Counts,
}

impl Runner {
    pub fn new(
        gpu: Gpu,
        pipelines: Pipelines,
        experts: Experts,
        buffers: [Buffer; 3],
        model: &Model,
        scratch: Scratch,
    ) -> Result<Self> {
        let ([floats, ints, tables], readback) = (buffers, gpu.on_host(scratch.readback_bytes())?);
        let (top_k, vocab, counts) = (model.shape.top_k, model.shape.vocab, Counts::default());
        Ok(Self {
            trace: Trace::new(&gpu)?,
            gpu,
            pipelines,
            experts,
            floats,
            ints,
            tables,
            readback,
            scratch,
            top_k,
            hidden: model.shape.hidden,
            vocab,
            shown_hidden: 0,
            spare: None,
            streak: 0,
            due: [0; 2],
            has_failed: false,
            pace: None,
            counts,
        })
    }

    /// Lets go of the buffers that past dispatches used.
    pub fn forget(&mut self) {
        self.spare = None;
    }

    /// Gets ready for a step, whatever became of the last.
    pub fn recover(&mut self) -> Result<()> {
        self.pace = None;
        if self.has_failed {
            self.gpu.wait()?;
            self.gpu.write_words(&self.ints, 0, &[0, self.counts.submissions as u32])?;
            self.experts.empty_spares();
            self.has_failed = false;
        }
        self.gpu.check()
    }

    /// Fails unless a report, whose submission has ended, is new and comes after every pass.
    fn prove(&self, report: usize) -> Result<()> {
        if self.reported(report, TICKS, 1)[0] == self.due[report] {
            return Ok(());
        }
        let reason = "the GPU dropped part of a step, as Metal does when memory runs short; try again".into();
        Err(Error::Device { backend: NAME, reason })
    }

    /// Floats that the last program left, from the end of the reports on.
    fn shown(&self, at: usize, len: usize) -> &[f32] {
        // SAFETY: only `run` has the GPU write them, and it returns when the GPU is idle.
        bytemuck::cast_slice(unsafe { self.readback.bytes(4 * (2 * self.scratch.sorted + at) as u64, 4 * len) })
    }

    pub fn hidden(&self) -> &[f32] {
        self.shown(0, self.shown_hidden)
    }

    pub fn logits(&self, row: usize) -> &[f32] {
        self.shown(self.scratch.shown_hidden + row * self.vocab, self.vocab)
    }

    /// The peaks of one of so many rows.
    pub fn peaks(&self, row: usize, rows: usize) -> &[f32] {
        self.shown(self.scratch.shown_hidden + rows * self.vocab + row * self.scratch.columns, self.scratch.columns)
    }

    /// Words of a report whose submission has ended.
    fn reported(&self, report: usize, at: usize, len: usize) -> Vec<u32> {
        // SAFETY: submissions take turns with the reports, and the next one to use this has not been made.
        let bytes = unsafe { self.readback.bytes(4 * (report * self.scratch.sorted + at) as u64, 4 * len) };
        bytemuck::pod_collect_to_vec(bytes)
    }

    /// Runs a program for a step of `tokens` to its end.
    pub fn run(&mut self, mut program: Program, tokens: usize) -> Result<()> {
        if program.dispatches.is_empty() {
            return Ok(());
        }
        self.pipelines.compile()?;
        // An MTP head needs the residual stream after every step.
        let hidden = Some(tokens * self.hidden).filter(|&words| words <= self.scratch.shown_hidden).unwrap_or(0);
        let logits = program.outputs * (self.vocab + self.scratch.columns);
        let showing = Showing { hidden, logits, ..Showing::routing(0, self.scratch.chosen + tokens * self.top_k) };
        self.shown_hidden = 0;
        let outcome = match self.experts.is_resident() || program.gates.is_empty() {
            true => self.run_through(program, showing, tokens),
            false => self.run_ahead(&mut program, showing, tokens),
        };
        self.has_failed |= outcome.is_err();
        outcome.and(self.gpu.wait()).inspect(|()| self.shown_hidden = hidden)
    }

    fn run_through(&mut self, program: Program, showing: Showing, tokens: usize) -> Result<()> {
        let Program { dispatches, gates, .. } = program;
        let is_short = tokens <= SHORT_STEP && self.trace.is_none();
        match self.spare.take().filter(|spare| spare.showing == showing && spare.dispatches == dispatches) {
            Some(spare) => self.start(spare.commands, Some(showing))?,
            None => self.submit(&dispatches, Some(showing))?,
        };
        // The next step is probably the same, and the host has nothing else to do.
        if is_short && showing.logits > 0 && dispatches.iter().map(|dispatch| dispatch.work).sum::<u64>() <= MOST_WORK {
            self.spare = Some(Spare { commands: self.encode(&dispatches, Some(showing)), dispatches, showing });
        }
        self.wait()?;
        self.prove(0)?;
        // Of a long step the host sees only the last tokens' experts, which is no loss when none is ever evicted.
        self.note_hits(&gates, 0, tokens.min(SHORT_STEP));
        Ok(())
    }

    fn run_ahead(&mut self, program: &mut Program, showing: Showing, tokens: usize) -> Result<()> {
        let Program { dispatches, gates, .. } = program;
        for (ticket, gate) in (1..).zip(&*gates) {
            dispatches[gate.dispatches.start].args.ticket = ticket;
        }
        // Of the dispatches, how many are on their way; of the gates, how many are, and how many have been passed.
        let (mut sent, mut gates_sent, mut passed) = (0, 0, 0);
        // While the host looks at one submission's report, the next keeps the GPU busy.
        let (mut under_way, mut report, mut stride) = (VecDeque::new(), 0, 0);
        loop {
            while under_way.len() < 2 && sent < dispatches.len() {
                // An idle GPU waits while the first submission is encoded, so that one is short.
                stride = MOST_GATES.min(2 * stride + 2).min(1 + self.streak / PATIENCE);
                gates_sent = gates.len().min(gates_sent + stride);
                let (end, showing) = match gates_sent == gates.len() {
                    true => (dispatches.len(), Showing { report, ..showing }),
                    false => (gates[gates_sent - 1].dispatches.end, Showing::routing(report, showing.words)),
                };
                under_way.push_back((self.submit(&dispatches[sent..end], Some(showing))?, report, gates_sent));
                (sent, report) = (end, 1 - report);
            }
            let Some((submission, shown, gates_run)) = under_way.pop_front() else { return self.rest(1 - report) };
            self.gpu.wait_for(submission)?;
            self.prove(shown)?;
            let halted = (self.reported(shown, 0, 1)[0] as usize).checked_sub(1);
            if halted.is_some() {
                // The halt is an old one if the copy that cleared it was dropped, which only a wait finds out.
                self.gpu.wait()?;
            }
            let reached = halted.unwrap_or(gates_run);
            self.note_hits(&gates[passed..reached], shown, tokens);
            (self.streak, passed) = (self.streak + reached - passed, reached);
            if let Some(gate) = halted.map(|number| &gates[number]) {
                under_way.clear();
                self.rest(shown)?;
                self.gpu.write_words(&self.ints, 0, &[0u32])?;
                dispatches[gate.dispatches.start].args.ticket = 0;
                self.serve(gate, dispatches, self.reported(shown, self.scratch.chosen, tokens * self.top_k))?;
                (sent, gates_sent, passed, stride) = (gate.dispatches.start, reached + 1, reached + 1, 0);
                // With all its spare slots back, a card that fetches for itself will get far.
                self.streak = if self.experts.is_pinned() { self.streak } else { 0 };
            }
        }
    }

    /// Lets the GPU come to rest, and adopts the experts that it has fetched, which this report lists.
    fn rest(&mut self, report: usize) -> Result<()> {
        self.wait()?;
        self.experts.adopt(&self.reported(report, self.scratch.arrivals, MOST_SPARES));
        Ok(())
    }

    /// Starts a long step's program, but for the dispatch that steering may yet join, and waits for the part before.
    pub fn run_paced(&mut self, program: &mut Program) -> Result<()> {
        self.pipelines.compile()?;
        let dispatches: Vec<_> = program.dispatches.drain(..program.dispatches.len() - 1).collect();
        let started = self.submit(&dispatches, None)?;
        std::mem::replace(&mut self.pace, started).map_or(Ok(()), |before| self.gpu.wait_for(Some(before)))
    }

    /// Runs a long step's program as far as its only gate and brings that gate's experts. The rest stays recorded.
    pub fn run_to_gate(&mut self, program: &mut Program, tokens: usize) -> Result<()> {
        let Some(gate) = program.gates.pop() else { return Ok(()) };
        self.pipelines.compile()?;
        self.reach(&gate, program, tokens).inspect_err(|_| self.has_failed = true)
    }

    fn reach(&mut self, gate: &Gate, program: &mut Program, tokens: usize) -> Result<()> {
        let dispatches = std::mem::take(&mut program.dispatches);
        self.submit(
            &dispatches[..gate.dispatches.start],
            Some(Showing::routing(0, self.scratch.chosen + tokens * self.top_k)),
        )?;
        self.experts.read_ahead(&mut self.gpu, gate.layer).and(self.wait())?;
        self.prove(0)?;
        self.serve(gate, &dispatches, self.reported(0, self.scratch.chosen, tokens * self.top_k))?;
        program.dispatches = dispatches[gate.dispatches.start..].to_vec();
        Ok(())
    }

    /// Brings a gate's experts. If they do not fit together it runs the gate for all but the last of them.
    fn serve(&mut self, gate: &Gate, dispatches: &[Dispatch], chosen: Vec<u32>) -> Result<()> {
        let wanted = self.experts.note(gate.layer, &chosen);
        for (round, some) in wanted.chunks(self.experts.slots(gate.layer)).enumerate() {
            if round > 0 {
                self.submit(&dispatches[gate.dispatches.clone()], None)?;
                self.wait()?;
            }
            self.experts.bring(&mut self.gpu, gate.layer, some)?;
        }
        Ok(())
    }

    fn note_hits(&mut self, gates: &[Gate], report: usize, tokens: usize) {
        for gate in gates {
            let at = self.scratch.history + gate.layer * SHORT_STEP * self.top_k;
            self.experts.note(gate.layer, &self.reported(report, at, tokens * self.top_k));
        }
    }

    /// Lets the GPU come to rest.
    fn wait(&mut self) -> Result<()> {
        self.counts.waits += 1;
        self.gpu.wait()
    }

    fn start(
        &mut self,
        commands: wgpu::CommandBuffer,
        showing: Option<Showing>,
    ) -> Result<Option<wgpu::SubmissionIndex>> {
        self.experts.publish(&mut self.gpu, &self.tables, &self.ints, &self.scratch)?;
        self.counts.submissions += 1;
        showing.inspect(|showing| self.due[showing.report] = self.counts.submissions as u32);
        self.gpu.submit(Some(commands))
    }

    /// Starts dispatches, in as few submissions as a watchdog allows, and gives the last.
    fn submit(&mut self, dispatches: &[Dispatch], showing: Option<Showing>) -> Result<Option<wgpu::SubmissionIndex>> {
        let (mut first, mut work) = (0, 0);
        for (number, dispatch) in dispatches.iter().enumerate() {
            if (work > 0 && work + dispatch.work > MOST_WORK) || number - first == Trace::MOST_DISPATCHES {
                self.submit_together(&dispatches[first..number], None)?;
                (first, work) = (number, 0);
            }
            work += dispatch.work;
        }
        self.submit_together(&dispatches[first..], showing)
    }

    fn submit_together(
        &mut self,
        dispatches: &[Dispatch],
        showing: Option<Showing>,
    ) -> Result<Option<wgpu::SubmissionIndex>> {
        let submission = self.start(self.encode(dispatches, showing), showing)?;
        if let Some(trace) = &mut self.trace {
            self.gpu.wait()?;
            trace.add(dispatches.iter().map(|dispatch| self.pipelines.name(dispatch)));
        }
        Ok(submission)
    }

    fn encode(&self, dispatches: &[Dispatch], showing: Option<Showing>) -> wgpu::CommandBuffer {
        let mut encoder = self.pipelines.encode(dispatches, self.trace.as_ref());
        if let Some(Showing { report, words, hidden, logits }) = showing {
            let mut copy = |from: &Buffer, [at, to, len]: [usize; 3]| {
                let [at, to, len] = [at, to, len].map(|words| 4 * words as u64);
                encoder.copy_buffer_to_buffer(&from.raw, at, &self.readback.raw, to, len);
            };
            let shown = 2 * self.scratch.sorted;
            let floats = [
                [self.scratch.residual, shown, hidden],
                [self.scratch.work, shown + self.scratch.shown_hidden, logits],
            ];
            floats.into_iter().filter(|span| span[2] > 0).for_each(|span| copy(&self.floats, span));
            // Last, since it has the count.
            copy(&self.ints, [0, report * self.scratch.sorted, words]);
            show_to_host(&mut encoder, &self.readback.raw);
        }
        encoder.finish()
    }
}
