//! Runs recorded dispatches, and brings the experts that they want.
//!
//! With resident experts the host waits once. Otherwise a short step runs ahead: the kernel that meets a missing expert
//! halts all that follow, and the host fetches it and goes on from there. A long step would miss in every block, so it
//! stops before each block's experts. If the card can read them all from the host's memory, a short step halts only when
//! it runs out of spare slots.
//!
//! Every pass counts itself on the device, and no report is believed unless it has the count of those submitted.

mod ahead;

use redlite_backend::{Error, Result};
use redlite_model::Model;

use self::ahead::Ahead;
use crate::NAME;
use crate::experts::Experts;
use crate::gpu::{Buffer, Gpu, show_to_host};
use crate::program::{Dispatch, Gate, MOST_WORK, Pipelines, Program};
use crate::scratch::{SHORT_STEP, Scratch, TICKS};
use crate::trace::Trace;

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

/// A program that has been submitted and not yet waited for.
struct Flight {
    course: Course,
    tokens: usize,
    /// Words of the residual stream that it will show.
    hidden: usize,
}

enum Course {
    /// All of it is on its way, with these gates.
    Through(Vec<Gate>),
    Ahead(Ahead),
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
    hidden: usize,
    vocab: usize,
    /// Words of the residual stream that the host has, as they now are.
    pub shown_hidden: usize,
    flight: Option<Flight>,
    spare: Option<Spare>,
    trace: Option<Trace>,
    /// MoE blocks since the last that missed.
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
        let (vocab, counts) = (model.shape.vocab, Counts::default());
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
            hidden: model.shape.hidden,
            vocab,
            shown_hidden: 0,
            flight: None,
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
        self.finish()?;
        (self.pace, self.shown_hidden) = (None, 0);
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
        assert!(self.flight.is_none(), "the step has not been waited for");
        // SAFETY: only a program in flight has the GPU write them, and there is none.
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

    /// Starts a program for a step of `tokens`.
    pub fn submit(&mut self, program: Program, tokens: usize) -> Result<()> {
        self.finish()?;
        // What a long step has sent already is proved only by a report.
        if self.pace.take().is_none() && program.dispatches.is_empty() {
            return Ok(());
        }
        self.pipelines.compile()?;
        // An MTP head needs the residual stream after every step.
        let hidden = Some(tokens * self.hidden).filter(|&words| words <= self.scratch.shown_hidden).unwrap_or(0);
        let logits = program.outputs * (self.vocab + self.scratch.columns);
        let showing = Showing { hidden, logits, ..self.routing(tokens) };
        self.shown_hidden = 0;
        let started = match self.experts.is_resident() || program.gates.is_empty() {
            true => self.start_through(program.dispatches, showing, tokens).map(|()| Course::Through(program.gates)),
            false => self.start_ahead(program, showing).map(Course::Ahead),
        };
        self.flight = Some(Flight { course: started.inspect_err(|_| self.abandon())?, tokens, hidden });
        Ok(())
    }

    /// Sees the submitted program to its end, if there is one.
    pub fn finish(&mut self) -> Result<()> {
        let Some(Flight { course, tokens, hidden }) = self.flight.take() else { return Ok(()) };
        let outcome = match course {
            Course::Through(gates) => self.end_through(&gates, tokens),
            Course::Ahead(ahead) => self.end_ahead(ahead, tokens),
        };
        outcome.inspect_err(|_| self.abandon())?;
        self.shown_hidden = hidden;
        Ok(())
    }

    fn abandon(&mut self) {
        self.has_failed = true;
        // A device that has failed says so again.
        let _ = self.gpu.wait();
    }

    fn routing(&self, tokens: usize) -> Showing {
        Showing::routing(0, self.scratch.chosen + tokens * self.scratch.top_k)
    }

    fn start_through(&mut self, dispatches: Vec<Dispatch>, showing: Showing, tokens: usize) -> Result<()> {
        let is_short = tokens <= SHORT_STEP && self.trace.is_none();
        match self.spare.take().filter(|spare| spare.showing == showing && spare.dispatches == dispatches) {
            Some(spare) => self.start(spare.commands, Some(showing))?,
            None => self.dispatch(&dispatches, Some(showing))?,
        };
        // The next step is probably the same, and the GPU is busy meanwhile.
        if is_short && showing.logits > 0 && dispatches.iter().map(|dispatch| dispatch.work).sum::<u64>() <= MOST_WORK {
            self.spare = Some(Spare { commands: self.encode(&dispatches, Some(showing)), dispatches, showing });
        }
        Ok(())
    }

    fn end_through(&mut self, gates: &[Gate], tokens: usize) -> Result<()> {
        self.rest()?;
        self.prove(0)?;
        // Of a long step the host sees only the last tokens' experts, which is no loss when none is ever evicted.
        self.note_hits(gates, 0, tokens.min(SHORT_STEP));
        Ok(())
    }

    /// Starts what a long step has recorded, and waits for the part before.
    pub fn run_paced(&mut self, program: &mut Program) -> Result<()> {
        self.pipelines.compile()?;
        let dispatches = std::mem::take(&mut program.dispatches);
        let started = self.dispatch(&dispatches, None)?;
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
        self.dispatch(&dispatches[..gate.dispatches.start], Some(self.routing(tokens)))?;
        self.experts.prefetch(&mut self.gpu, gate.moe).and(self.rest())?;
        self.prove(0)?;
        self.serve(gate, &dispatches, self.reported(0, self.scratch.chosen, tokens * gate.top_k))?;
        program.dispatches = dispatches[gate.dispatches.start..].to_vec();
        Ok(())
    }

    /// Brings a gate's experts. If they do not fit together it runs the gate for all but the last of them.
    fn serve(&mut self, gate: &Gate, dispatches: &[Dispatch], chosen: Vec<u32>) -> Result<()> {
        let wanted = self.experts.note(gate.moe, &chosen);
        for (round, some) in wanted.chunks(self.experts.slots(gate.moe)).enumerate() {
            if round > 0 {
                self.dispatch(&dispatches[gate.dispatches.clone()], None)?;
                self.rest()?;
            }
            self.experts.bring(&mut self.gpu, gate.moe, some)?;
        }
        Ok(())
    }

    fn note_hits(&mut self, gates: &[Gate], report: usize, tokens: usize) {
        for gate in gates {
            let at = self.scratch.history_of(gate.moe);
            self.experts.note(gate.moe, &self.reported(report, at, tokens * gate.top_k));
        }
    }

    /// Lets the GPU come to rest.
    fn rest(&mut self) -> Result<()> {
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
    fn dispatch(&mut self, dispatches: &[Dispatch], showing: Option<Showing>) -> Result<Option<wgpu::SubmissionIndex>> {
        let (mut first, mut work) = (0, 0);
        for (number, dispatch) in dispatches.iter().enumerate() {
            if (work > 0 && work + dispatch.work > MOST_WORK) || number - first == Trace::MOST_DISPATCHES {
                self.dispatch_together(&dispatches[first..number], None)?;
                (first, work) = (number, 0);
            }
            work += dispatch.work;
        }
        self.dispatch_together(&dispatches[first..], showing)
    }

    fn dispatch_together(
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
