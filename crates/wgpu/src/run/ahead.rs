//! A short step, which runs ahead of the host in parts of a few blocks, two parts at a time.
//!
//! The host learns each block's routing from the report of the part before, or sooner from a card's mailbox, and with
//! it what the next block will probably want. It reads both while the GPU goes on. A kernel that lacks an expert all
//! the same halts those that follow, and the host brings it and goes on from there.

use std::collections::VecDeque;

use redlite_backend::Result;
use wgpu::SubmissionIndex;

use super::parts::{Part, Parts};
use super::{Runner, Showing};
use crate::program::{Gate, Program};
use crate::scratch::{HALT, MOST_SPARES, WAITS};

/// Of the MoE blocks in one part.
const MOST_GATES: usize = 12;
/// The same if kernels post, when halts are rare but not unknown.
const MOST_POSTING_GATES: usize = 8;
/// A part is so short that only about this share of them halts, since the rest of such a part and the next run in vain.
const HALTING_PARTS: f64 = 0.25;
/// Slots that are emptied beforehand for each token and block, if kernels post: without prefetches and with them.
const READS_PER_BLOCK: [usize; 2] = [2, 6];

/// What a gate's tokens want.
#[derive(Default)]
struct Routing {
    /// `[token][top_k]`.
    chosen: Vec<u32>,
    distinct: Vec<u32>,
    /// Those that the supply must have.
    needed: Vec<u32>,
}

/// How far such a step has come.
pub struct Ahead {
    program: Program,
    tokens: usize,
    unsent: Parts,
    under_way: VecDeque<(Part, SubmissionIndex)>,
    /// Gates that are on their way or done.
    sent: usize,
    /// Gates whose routing the host has seen, and that of the last.
    seen: usize,
    routing: Routing,
    /// Whether that one will probably halt.
    is_lacking: bool,
    /// Gates after which the ferry has had its turn.
    ferried: usize,
}

impl Ahead {
    fn posts(&self) -> bool {
        self.program.gates[0].posts
    }

    fn prefetches(&self) -> bool {
        self.program.gates[0].next.is_some()
    }
}

impl Runner {
    pub(super) fn start_ahead(&mut self, mut program: Program, showing: Showing, tokens: usize) -> Result<Ahead> {
        for number in program.gates.iter().flat_map(|gate| gate.start..gate.products.end) {
            program.dispatches[number].args.ticket = number as u32 + 1;
        }
        let stride = match &program.gates[0] {
            Gate { posts: true, .. } => MOST_POSTING_GATES,
            Gate { next: Some(_), .. } => 1,
            _ => ((HALTING_PARTS / self.experts.reading_share()) as usize).clamp(1, MOST_GATES),
        };
        let (unsent, (under_way, sent, seen, routing, is_lacking)) =
            (Parts::new(&program, stride, showing), Default::default());
        let mut ahead = Ahead { program, tokens, unsent, under_way, sent, seen, routing, is_lacking, ferried: 0 };
        self.experts.restart(None);
        self.experts.supply.pump(&mut self.gpu)?;
        if let Some(card) = self.experts.card.as_mut().filter(|_| ahead.posts()) {
            card.mailbox.expect(ahead.program.gates.iter().map(|gate| (gate.moe, gate.routing_words(tokens))));
        }
        self.resume(&mut ahead)?;
        if let Some(thread) = &self.encoding {
            ahead.unsent.encode_on(thread, &self.encoder(), &ahead.program);
        }
        Ok(ahead)
    }

    /// Sets an idle GPU going.
    fn resume(&mut self, ahead: &mut Ahead) -> Result<()> {
        if ahead.posts() {
            let each = ahead.tokens * READS_PER_BLOCK[usize::from(ahead.prefetches())];
            self.experts.supply.make_room_everywhere(each, ahead.tokens * self.scratch.top_k);
        }
        ahead.is_lacking = false;
        self.send(ahead)
    }

    fn send(&mut self, ahead: &mut Ahead) -> Result<()> {
        while let Some(mut part) =
            ahead.unsent.0.pop_front_if(|_| ahead.under_way.len() < 2 - usize::from(ahead.is_lacking))
        {
            if part.gates > ahead.seen {
                self.experts.supply.seal();
            }
            let submission = match part.take_commands() {
                Some(commands) => self.start(commands, Some(part.showing))?,
                None => self.dispatch(&ahead.program.dispatches[part.dispatches.clone()], Some(part.showing))?,
            };
            ahead.sent = part.gates;
            ahead.under_way.push_back((part, submission));
        }
        Ok(())
    }

    pub(super) fn end_ahead(&mut self, mut ahead: Ahead) -> Result<()> {
        let mut report = 0;
        while let Some((part, submission)) = ahead.under_way.pop_front() {
            report = part.showing.report;
            self.tend(&mut ahead, &submission)?;
            self.prove(report)?;
            let ticket = self.reported(report, HALT, 1)[0] as usize;
            if ticket != 0 {
                // The halt is an old one if the copy that cleared it was dropped, which only a wait finds out.
                self.gpu.wait()?;
            }
            let gates = &ahead.program.gates;
            let halted = (ticket != 0).then(|| gates.partition_point(|gate| gate.products.end < ticket));
            let (reached, count) = (halted.unwrap_or(part.gates), gates.len());
            ahead.is_lacking = false;
            while ahead.seen < count.min(reached + 1) {
                let routing = self.reported_routing(&ahead.program.gates[ahead.seen], report, ahead.tokens);
                self.see(&mut ahead, &routing);
            }
            let passed = ahead.program.gates.get(reached).map_or(usize::MAX, |gate| gate.moe);
            self.experts.supply.tier.release(..passed);
            self.experts.supply.pump(&mut self.gpu)?;
            match halted {
                Some(number) => self.go_on_from(&mut ahead, number, part)?,
                None => self.send(&mut ahead)?,
            }
        }
        self.adopt(report)
    }

    /// Reads what kernels want until a part has ended.
    fn tend(&mut self, ahead: &mut Ahead, submission: &SubmissionIndex) -> Result<()> {
        loop {
            while let Some(routing) = self.posted_routing(ahead) {
                self.see(ahead, &routing);
            }
            self.experts.pump_host(&mut self.gpu)?;
            let posting = ahead.program.gates[..ahead.seen].last().filter(|gate| gate.posts);
            let Routing { chosen, needed, .. } = &ahead.routing;
            let answer = |gate: &Gate| self.experts.answer(gate.moe, chosen, needed, ahead.tokens * self.hidden);
            // Starting a copy takes long, so it is done once a block, when no kernel is about to wait for the host.
            if posting.map_or(Ok(true), answer)? && std::mem::replace(&mut ahead.ferried, ahead.seen) < ahead.seen {
                self.experts.pump_link(&mut self.gpu)?;
            }
            if !ahead.posts() && !self.experts.supply.is_busy() {
                return self.gpu.wait_for(Some(submission.clone()));
            }
            if self.gpu.has_ended(submission)? {
                return Ok(());
            }
            std::thread::yield_now();
        }
    }

    fn posted_routing(&self, ahead: &Ahead) -> Option<Vec<u32>> {
        let gate = ahead.program.gates.get(ahead.seen).filter(|gate| gate.posts)?;
        self.experts.card.as_ref()?.mailbox.posted(gate.moe, gate.routing_words(ahead.tokens))
    }

    fn reported_routing(&self, gate: &Gate, report: usize, tokens: usize) -> Vec<u32> {
        let chosen = self.reported(report, self.scratch.history_of(gate.moe), tokens * gate.top_k);
        let ranked = gate.routing_words(tokens) - chosen.len();
        [chosen, self.reported(report, self.scratch.ranked_of(gate.moe), ranked)].concat()
    }

    /// Takes in the next gate's routing: what its tokens chose, and what the router after it ranked.
    fn see(&mut self, ahead: &mut Ahead, routing: &[u32]) {
        let (gate, experts) = (&ahead.program.gates[ahead.seen], &mut self.experts);
        let (chosen, ranked) = routing.split_at(ahead.tokens * gate.top_k);
        let distinct = experts.note(gate.moe, chosen, ahead.tokens);
        let needed = experts.asked_of_supply(gate.moe, &distinct);
        ahead.seen += 1;
        let (will_come, is_last) = (experts.supply.want(gate.moe, &needed), ahead.seen >= ahead.sent);
        if is_last {
            experts.supply.unseal();
        }
        if let Some(next) = gate.next {
            experts.prefetch(next.moe, &experts.likely(ranked, next.width), true);
        }
        match experts.card.as_mut().filter(|_| gate.posts) {
            Some(card) if !will_come => card.mailbox.refuse(gate.moe),
            Some(_) => {}
            None => ahead.is_lacking = !needed.iter().all(|&expert| experts.supply.tier.has(gate.moe, expert)),
        }
        ahead.routing = Routing { chosen: chosen.to_vec(), distinct, needed };
    }

    /// Brings the experts of the gate that has halted.
    fn go_on_from(&mut self, ahead: &mut Ahead, number: usize, part: Part) -> Result<()> {
        let Program { dispatches, gates, .. } = &mut ahead.program;
        let gate = &gates[number];
        let (report, next) = (part.showing.report, ahead.under_way.pop_front().map(|(next, _)| next));
        self.adopt(report)?;
        self.experts.drain(&mut self.gpu)?;
        self.experts.card.iter_mut().filter(|_| gate.posts).for_each(|card| card.mailbox.refuse(gate.moe));
        self.gpu.write_words(&self.ints, HALT, &[0u32])?;
        dispatches[gate.products.clone()].iter_mut().for_each(|dispatch| dispatch.args.ticket = 0);
        self.serve(gate, dispatches, &ahead.routing.distinct)?;
        ahead.sent = number + 1;
        ahead.unsent.take_back(&ahead.program, number, part, next);
        self.resume(ahead)
    }

    /// Lets the GPU come to rest, and adopts the experts that it has fetched, which this report lists.
    fn adopt(&mut self, report: usize) -> Result<()> {
        self.rest()?;
        let (arrivals, waits) =
            (self.reported(report, self.scratch.arrivals, MOST_SPARES), self.reported(report, WAITS, 2));
        if let Some(card) = &mut self.experts.card {
            card.adopt(&arrivals);
            self.counts.waits += u64::from(card.mailbox.note_waits([waits[0], waits[1]]));
        }
        Ok(())
    }
}
