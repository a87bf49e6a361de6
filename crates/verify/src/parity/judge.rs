//! Has the oracle compute what a backend did, and compares the two.

use std::collections::BTreeSet;

use redlite_backend::{KvType, PAGE_TOKENS, StateLayout};
use redlite_model::{Block, Model, Moe, Op};
use redlite_oracle::{BlockState, Oracle, Route, add, widen};
use redlite_trial::{SCORE_ROUNDING, Vectors, added, choice, rms, rows, seeded, shortfall, transfer};

use super::trace::{LayerTrace, Trace};
use super::{Check, Limit, Report, SharedDetail, Stage, Verdict};
use crate::Result;

/// Outputs of the shared branch that are shown.
const SAMPLES: usize = 8;

pub(super) fn judge(model: &Model, check: &Check, trace: &Trace) -> Result<Report> {
    let (oracle, limit) = (Oracle::new(model), check.limit(model));
    let mut judge = Judge { model, check, trace, oracle, limit, report: Report::default() };
    let layers = check.layers(model).zip(&trace.layers);
    if !check.stage.accumulates() {
        for (layer, traced) in layers {
            judge.layer(layer, traced, judge.hidden(&seeded::input(model, layer, check.tokens)))?;
        }
        return Ok(judge.report);
    }
    let embeddings = seeded::tokens(model, check.tokens).into_iter().map(|token| oracle.embed(token));
    let mut x: Vectors = embeddings.collect::<redlite_oracle::Result<_>>()?;
    let is_mtp = check.stage == Stage::Mtp;
    if is_mtp {
        let pairs = x.iter().zip(judge.hidden(&seeded::previous(model, check.tokens)));
        x = pairs
            .map(|(embedding, previous)| oracle.join(embedding, &previous))
            .collect::<redlite_oracle::Result<_>>()?;
    }
    judge.report.compare(None, if is_mtp { "join" } else { "embedding" }, [&judge.hidden(&trace.embedded), &x], limit);
    for (layer, traced) in layers {
        x = judge.layer(layer, traced, x)?;
    }
    if let Some(last) = x.last().filter(|_| !trace.logits.is_empty()) {
        let logits = if is_mtp { oracle.mtp_head(last)? } else { oracle.head(last)? };
        judge.report.compare(None, "logits", [&[widen(&trace.logits)], &[logits]], limit);
    }
    Ok(judge.report)
}

struct Judge<'a> {
    model: &'a Model,
    check: &'a Check,
    trace: &'a Trace,
    oracle: Oracle<'a>,
    limit: Limit,
    report: Report,
}

impl Judge<'_> {
    fn hidden(&self, values: &[f32]) -> Vectors {
        rows(values, self.model.shape.residual_width())
    }

    /// Judges one layer, and gives the oracle's residual stream after it.
    fn layer(&mut self, layer: usize, traced: &LayerTrace, input: Vectors) -> Result<Vectors> {
        let (stage, blocks) = (self.check.stage, self.check.blocks(self.model, layer));
        let (mut x, mut routes, mut remarks, mut mixers) = (input.clone(), Vec::new(), Vec::new(), Vec::new());
        let ids = seeded::tokens(self.model, self.check.tokens);
        for block in blocks {
            let (op, mut state) =
                (&self.model.blocks[block].op, seeded::block_state(self.model, block, self.check.position));
            for (token, x) in x.iter_mut().enumerate() {
                let Op::Moe(moe) = op else {
                    state.show(ids[token]);
                    *x = add(x, &self.oracle.branch(block, x, &mut state)?);
                    continue;
                };
                let mut route = self.oracle.route(block, x, ids[token])?;
                if stage != Stage::Shared {
                    remarks.extend(self.reconcile((block, moe), traced, (token, ids[token]), &mut route)?);
                }
                *x = match stage {
                    Stage::Router => x.clone(),
                    Stage::Routed => add(x, &self.oracle.routed(block, x, &route)?),
                    Stage::Shared => add(x, &self.oracle.shared(block, x, &route)?),
                    _ => add(x, &self.oracle.moe(block, x, &route)?),
                };
                routes.push(route);
            }
            mixers.extend(op.is_mixer().then_some((block, state)));
        }

        let outputs = self.hidden(&traced.output);
        let [backend, oracle] = match stage {
            Stage::Router => {
                let top_k = routes.first().map_or(1, |route| route.experts.len());
                [rows(&traced.routing.weights, top_k), routes.iter().map(Route::weights).collect()]
            }
            Stage::Stack | Stage::Mtp => [outputs, x.clone()],
            _ => [added(&outputs, &input), added(&x, &input)],
        };
        if stage == Stage::Shared {
            self.shared(layer, traced, &routes, [&backend, &oracle]);
            let strays = traced.file_reads > 0 && !traced.fetched_experts;
            remarks.extend(strays.then(|| (Verdict::Fail, format!("{} file reads", traced.file_reads))));
        }
        let what = mixers.last().map_or(stage.name(), |&(block, _)| self.model.blocks[block].op.name());
        let row = self.report.compare(Some(layer), what, [&backend, &oracle], self.limit);
        remarks.into_iter().max_by_key(|remark| remark.0).into_iter().for_each(|remark| row.remark(remark));
        for (block, state) in mixers.into_iter().filter(|_| stage == Stage::Mixer) {
            self.state(block, state);
        }
        Ok(x)
    }

    /// If the backend chose other experts, says whether that is a tie or a failure. The oracle then takes the
    /// backend's choice, so that the rows that follow are about their own arithmetic.
    fn reconcile(
        &self,
        (block, moe): (usize, &Moe),
        traced: &LayerTrace,
        (token, id): (usize, u32),
        route: &mut Route,
    ) -> Result<Option<(Verdict, String)>> {
        let rounding = if self.check.fast { SCORE_ROUNDING } else { Limit::of(false, false).value() };
        let listed = traced.routing.experts.chunks(moe.router.top_k).nth(token).unwrap_or_default();
        let Some(theirs) = choice(moe, listed) else {
            return Ok(Some((Verdict::Fail, format!("the backend chose the experts {listed:?}"))));
        };
        let ours = BTreeSet::from_iter(route.experts.iter().copied());
        route.experts = listed.iter().map(|&expert| expert as usize).collect();
        if theirs == ours {
            return Ok(None);
        }
        // Drift from earlier layers may move the scores, but the choice must still be right for the backend's own input.
        let rescored = self.oracle.route(block, &self.hidden(&traced.router_input)[token], id)?.scores;
        let (gap, own_gap) = (shortfall(&route.scores, &theirs), shortfall(&rescored, &theirs));
        let size = rms(&route.scores).max(1.0);
        let is_tie = gap <= size * self.limit.value() * 2.0 && own_gap <= size * rounding;
        let [taken, left] = [theirs.difference(&ours), ours.difference(&theirs)].map(Vec::from_iter);
        let note = format!("the backend chose experts {taken:?} for {left:?}, whose scores differ by {gap:.1e}");
        Ok(Some((if is_tie { Verdict::Tie } else { Verdict::Fail }, note)))
    }

    fn shared(&mut self, layer: usize, traced: &LayerTrace, routes: &[Route], branches: [&Vectors; 2]) {
        let gates =
            [widen(&traced.routing.shared_gates), routes.iter().filter_map(|route| route.shared_gate).collect()];
        let gate = gates.each_ref().map(|gates| gates.first().copied().unwrap_or(f64::NAN));
        let [backend, oracle] = branches.map(|tokens| tokens.iter().flatten());
        let samples =
            backend.zip(oracle).enumerate().step_by(self.model.shape.residual_width() / SAMPLES).take(SAMPLES);
        let samples = samples.map(|(row, (&backend, &oracle))| (row, [backend, oracle])).collect();
        self.report.shared.push(SharedDetail { layer, gate, samples, file_reads: traced.file_reads });
        self.report.compare(Some(layer), "scalar gate", [&gates[..1], &gates[1..]], self.limit);
    }

    /// Compares what a mixer has left for later tokens.
    fn state(&mut self, block: usize, state: BlockState) {
        let layout = StateLayout::new(self.model, KvType::F32);
        let (Block { op, layer, .. }, position) = (&self.model.blocks[block], self.check.position);
        let (mut what, mut backend, mut oracle) = ("state", Vec::new(), transfer::in_state(op, &state));
        let mut stored = self.trace.state.get(layout.in_state(block)).unwrap_or_default();
        backend.extend(oracle.iter().map(|part| widen(stored.split_off(..part.len()).unwrap_or_default())));
        let mut start = layout.in_page(block).start;
        for ((rows, width), all) in transfer::in_pages(op, &state) {
            let len = rows * width;
            let stored = self.trace.pages.iter().filter_map(|page| page.get(start..start + len)).flatten();
            let first = position * rows / PAGE_TOKENS * width;
            let stored = stored.skip(first - position / PAGE_TOKENS * len).take(all.len() - first);
            backend.push(stored.map(|&value| value.into()).collect());
            oracle.push(all[first..].to_vec());
            (what, start) = ("keys and values", start + len);
        }
        self.report.compare(Some(*layer), what, [&backend, &oracle], self.limit);
    }
}
