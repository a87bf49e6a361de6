//! Runs recorded dispatches, and brings the experts that they want.
//!
//! With resident experts the host waits once. Otherwise a short step runs [`ahead`] of it, while a long step, which would
//! miss in every block, stops before each block's experts for the host to [`serve`] it.
//!
//! Every pass counts itself on the device, and no report is believed unless it has the count of those submitted.

mod ahead;
mod encoder;
mod parts;
mod serve;

use rayon::{ThreadPool, ThreadPoolBuilder};
use redlite_backend::{Error, Result};
use redlite_model::Model;

use self::ahead::Ahead;
use self::encoder::{Encoder, Showing};
use crate::NAME;
use crate::experts::Experts;
use crate::gpu::{Buffer, Gpu};
use crate::program::{Dispatch, Gate, MOST_WORK, Pipelines, Program};
use crate::scratch::{HALT, SHORT_STEP, Scratch, TICKS};
use crate::trace::Trace;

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

#[allow(clippy::large_enum_variant, reason = "there is only one at a time")]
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
    /// Two reports, each a copy of the start of `ints`, then the residual stream and the logits.
    readback: Buffer,
    scratch: Scratch,
    hidden: usize,
    /// Of all of a token's residual streams.
    width: usize,
    vocab: usize,
    /// Words of the residual stream that the host has, as they now are.
    pub shown_hidden: usize,
    flight: Option<Flight>,
    spare: Option<Spare>,
    trace: Option<Trace>,
    /// A card computes a block sooner than one thread can both encode it and see to its experts.
    encoding: Option<ThreadPool>,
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
        buffers: [Buffer; 2],
        model: &Model,
        scratch: Scratch,
    ) -> Result<Self> {
        let ([floats, ints], readback) = (buffers, gpu.on_host(scratch.readback_bytes())?);
        let (vocab, counts) = (model.shape.vocab, Counts::default());
        let trace = Trace::new(&gpu)?;
        let thread = || ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "redlite-encode".into()).build().ok();
        Ok(Self {
            encoding: (experts.card.is_some() && trace.is_none()).then(thread).flatten(),
            trace,
            gpu,
            pipelines,
            experts,
            floats,
            ints,
            readback,
            scratch,
            hidden: model.shape.hidden,
            width: model.shape.residual_width(),
            vocab,
            shown_hidden: 0,
            flight: None,
            spare: None,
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
            self.gpu.write_words(&self.ints, HALT, &[0, self.counts.submissions as u32])?;
            self.experts.drain(&mut self.gpu)?;
            self.experts.supply.cancel();
            self.experts.card.iter_mut().for_each(|card| card.empty_spares());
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
        let hidden = Some(tokens * self.width).filter(|&words| words <= self.scratch.shown_hidden).unwrap_or(0);
        let logits = program.outputs * (self.vocab + self.scratch.columns);
        let showing = Showing { hidden, logits, ..self.routing(tokens) };
        self.shown_hidden = 0;
        let started = match self.experts.is_resident() || program.gates.is_empty() {
            true => self.start_through(program.dispatches, showing, tokens).map(|()| Course::Through(program.gates)),
            false => self.start_ahead(program, showing, tokens).map(Course::Ahead),
        };
        self.flight = Some(Flight { course: started.inspect_err(|_| self.abandon())?, tokens, hidden });
        Ok(())
    }

    /// Sees the submitted program to its end, if there is one.
    pub fn finish(&mut self) -> Result<()> {
        let Some(Flight { course, tokens, hidden }) = self.flight.take() else { return Ok(()) };
        let outcome = match course {
            Course::Through(gates) => self.end_through(&gates, tokens),
            Course::Ahead(ahead) => self.end_ahead(ahead),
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
        Showing::routing(0, self.scratch.chosen + 2 * tokens * self.scratch.top_k)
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
        for gate in gates {
            let chosen = self.reported(0, self.scratch.history_of(gate.moe), tokens.min(SHORT_STEP) * gate.top_k);
            self.experts.note(gate.moe, &chosen, tokens);
        }
        Ok(())
    }

    /// Starts what a long step has recorded, and waits for the part before.
    pub fn run_paced(&mut self, program: &mut Program) -> Result<()> {
        self.pipelines.compile()?;
        let dispatches = std::mem::take(&mut program.dispatches);
        let started = self.dispatch(&dispatches, None)?;
        self.pace.replace(started).map_or(Ok(()), |before| self.gpu.wait_for(Some(before)))
    }

    /// Lets the GPU come to rest.
    fn rest(&mut self) -> Result<()> {
        self.counts.waits += 1;
        self.gpu.wait()
    }

    fn start(&mut self, commands: wgpu::CommandBuffer, showing: Option<Showing>) -> Result<wgpu::SubmissionIndex> {
        self.experts.publish(&mut self.gpu, &self.ints, &self.scratch)?;
        self.counts.submissions += 1;
        showing.inspect(|showing| self.due[showing.report] = self.counts.submissions as u32);
        self.gpu.submit(Some(commands))
    }

    /// Starts dispatches, in as few submissions as a watchdog allows, and gives the last.
    fn dispatch(&mut self, dispatches: &[Dispatch], showing: Option<Showing>) -> Result<wgpu::SubmissionIndex> {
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
    ) -> Result<wgpu::SubmissionIndex> {
        let submission = self.start(self.encode(dispatches, showing), showing)?;
        if let Some(trace) = &mut self.trace {
            self.gpu.wait()?;
            trace.add(dispatches.iter().map(|dispatch| self.pipelines.name(dispatch)));
        }
        Ok(submission)
    }

    fn encode(&self, dispatches: &[Dispatch], showing: Option<Showing>) -> wgpu::CommandBuffer {
        self.encoder().encode(dispatches, showing, self.trace.as_ref())
    }

    fn encoder(&self) -> Encoder {
        let (scratch, shown) = (&self.scratch, 2 * self.scratch.sorted);
        Encoder {
            passes: self.pipelines.passes.clone(),
            floats: self.floats.raw.clone(),
            ints: self.ints.raw.clone(),
            readback: self.readback.raw.clone(),
            hidden: [scratch.residual, shown],
            logits: [scratch.work, shown + scratch.shown_hidden],
            report_words: scratch.sorted,
        }
    }
}
