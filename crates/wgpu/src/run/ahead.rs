//! A short step that runs ahead of the expert cache, until a kernel meets an expert that is missing.

use std::collections::VecDeque;

use redlite_backend::Result;

use super::{Runner, Showing};
use crate::program::Program;
use crate::scratch::MOST_SPARES;

/// One more MoE block goes into each submission for every so many that have not missed.
const PATIENCE: usize = 8;
/// Of the MoE blocks in one submission. The host looks at each one's routing while the next runs.
const MOST_GATES: usize = 12;

/// How far such a step has come.
pub struct Ahead {
    program: Program,
    showing: Showing,
    /// How many dispatches are on their way, and how many gates.
    sent: (usize, usize),
    /// Gates that had all their experts.
    passed: usize,
    /// Submissions, each with its report and the gates up to its end. While the host looks at one's report, the next
    /// keeps the GPU busy.
    under_way: VecDeque<(Option<wgpu::SubmissionIndex>, usize, usize)>,
    /// That of the next submission.
    report: usize,
    /// Gates in the last.
    stride: usize,
}

impl Runner {
    pub(super) fn start_ahead(&mut self, mut program: Program, showing: Showing) -> Result<Ahead> {
        for (ticket, gate) in (1..).zip(&program.gates) {
            program.dispatches[gate.dispatches.start].args.ticket = ticket;
        }
        let under_way = VecDeque::new();
        let mut ahead = Ahead { program, showing, sent: (0, 0), passed: 0, under_way, report: 0, stride: 0 };
        self.send(&mut ahead).map(|()| ahead)
    }

    fn send(&mut self, ahead: &mut Ahead) -> Result<()> {
        let (Program { dispatches, gates, .. }, showing) = (&ahead.program, ahead.showing);
        while ahead.under_way.len() < 2 && ahead.sent.0 < dispatches.len() {
            // An idle GPU waits while the first submission is encoded, so that one is short.
            ahead.stride = MOST_GATES.min(2 * ahead.stride + 2).min(1 + self.streak / PATIENCE);
            let (gates_sent, report) = (gates.len().min(ahead.sent.1 + ahead.stride), ahead.report);
            let (end, showing) = match gates_sent == gates.len() {
                true => (dispatches.len(), Showing { report, ..showing }),
                false => (gates[gates_sent - 1].dispatches.end, Showing::routing(report, showing.words)),
            };
            let submission = self.dispatch(&dispatches[ahead.sent.0..end], Some(showing))?;
            ahead.under_way.push_back((submission, report, gates_sent));
            (ahead.sent, ahead.report) = ((end, gates_sent), 1 - report);
        }
        Ok(())
    }

    pub(super) fn end_ahead(&mut self, mut ahead: Ahead, tokens: usize) -> Result<()> {
        while let Some((submission, shown, gates_run)) = ahead.under_way.pop_front() {
            let Program { dispatches, gates, .. } = &mut ahead.program;
            self.gpu.wait_for(submission)?;
            self.prove(shown)?;
            let halted = (self.reported(shown, 0, 1)[0] as usize).checked_sub(1);
            if halted.is_some() {
                // The halt is an old one if the copy that cleared it was dropped, which only a wait finds out.
                self.gpu.wait()?;
            }
            let reached = halted.unwrap_or(gates_run);
            self.note_hits(&gates[ahead.passed..reached], shown, tokens);
            (self.streak, ahead.passed) = (self.streak + reached - ahead.passed, reached);
            if let Some(gate) = halted.map(|number| &gates[number]) {
                ahead.under_way.clear();
                self.adopt(shown)?;
                self.gpu.write_words(&self.ints, 0, &[0u32])?;
                dispatches[gate.dispatches.start].args.ticket = 0;
                self.serve(gate, dispatches, self.reported(shown, self.scratch.chosen, tokens * gate.top_k))?;
                (ahead.sent, ahead.passed, ahead.stride) = ((gate.dispatches.start, reached + 1), reached + 1, 0);
                // With all its spare slots back, a card that fetches for itself will get far.
                self.streak = if self.experts.is_pinned() { self.streak } else { 0 };
            }
            self.send(&mut ahead)?;
        }
        self.adopt(1 - ahead.report)
    }

    /// Lets the GPU come to rest, and adopts the experts that it has fetched, which this report lists.
    fn adopt(&mut self, report: usize) -> Result<()> {
        self.rest()?;
        self.experts.adopt(&self.reported(report, self.scratch.arrivals, MOST_SPARES));
        Ok(())
    }
}
