//! Has the oracle compute what a backend did, and compares the two.

use std::collections::BTreeSet;

use redlite_backend::{PAGE_TOKENS, Routing};
use redlite_oracle::{MixerState, Oracle, Route, add, widen};
use redlite_trial::{SCORE_ROUNDING, rms, shortfall};

use super::start::Start;
use super::trace::{LayerTrace, Trace};
use super::{Limit, Report, SharedDetail, Stage, Verdict};
use crate::Result;

/// Outputs of the shared branch that are shown.
const SAMPLES: usize = 8;

/// One vector for each token.
type Vectors = Vec<Vec<f64>>;

pub(super) fn judge(start: &Start, trace: &Trace) -> Result<Report> {
    let (oracle, limit) = (Oracle::new(start.model), start.check.limit());
    let mut judge = Judge { start, trace, oracle, limit, report: Report::default() };
    let layers = start.check.layers(start.model).zip(&trace.layers);
    if !start.check.stage.accumulates() {
        for (layer, traced) in layers {
            judge.layer(layer, traced, judge.hidden(&start.input(layer)))?;
        }
        return Ok(judge.report);
    }
    let mut x: Vectors =
        start.tokens.iter().map(|&token| oracle.embed(token)).collect::<redlite_oracle::Result<_>>()?;
    let is_mtp = start.check.stage == Stage::Mtp;
    if is_mtp {
        let pairs = x.iter().zip(judge.hidden(&start.previous()));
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
    start: &'a Start<'a>,
    trace: &'a Trace,
    oracle: Oracle<'a>,
    limit: Limit,
    report: Report,
}

impl Judge<'_> {
    fn hidden(&self, values: &[f32]) -> Vectors {
        values.chunks(self.start.model.shape.hidden).map(widen).collect()
    }

    /// Judges one layer, and gives the oracle's residual stream after it.
    fn layer(&mut self, layer: usize, traced: &LayerTrace, input: Vectors) -> Result<Vectors> {
        let stage = self.start.check.stage;
        let (mut x, mut routes, mut remarks) = (input.clone(), Vec::new(), Vec::new());
        let mut state = stage.mixes().then(|| self.start.oracle_state(layer));
        for (token, x) in x.iter_mut().enumerate() {
            if let Some(state) = &mut state {
                *x = add(x, &self.oracle.mixer(layer, x, state)?);
            }
            if stage.routes() {
                let mut route = self.oracle.route(layer, x)?;
                if stage != Stage::Shared {
                    remarks.extend(self.reconcile(layer, traced, token, &mut route)?);
                }
                *x = match stage {
                    Stage::Router => x.clone(),
                    Stage::Routed => add(x, &self.oracle.routed(layer, x, &route)?),
                    Stage::Shared => add(x, &self.oracle.shared(layer, x, &route)?),
                    _ => add(x, &self.oracle.moe(layer, x, &route)?),
                };
                routes.push(route);
            }
            if stage.steers() {
                *x = self.oracle.steer(layer, x);
            }
        }

        let outputs = self.hidden(&traced.output);
        let [backend, oracle] = match stage {
            Stage::Router => self.weights(&traced.routing, &routes),
            Stage::Stack | Stage::Mtp => [outputs, x.clone()],
            _ => [added(&outputs, &input), added(&x, &input)],
        };
        if stage == Stage::Shared {
            self.shared(layer, traced, &routes, [&backend, &oracle]);
            remarks
                .extend((traced.file_reads > 0).then(|| (Verdict::Fail, format!("{} file reads", traced.file_reads))));
        }
        let kind = if self.start.model.layers[layer].is_recurrent() { "DeltaNet" } else { "attention" };
        let what = if stage.mixes() { kind } else { stage.name() };
        let row = self.report.compare(Some(layer), what, [&backend, &oracle], self.limit);
        remarks.into_iter().max_by_key(|remark| remark.0).into_iter().for_each(|remark| row.remark(remark));
        if let Some(state) = state.filter(|_| stage == Stage::Mixer) {
            self.state(layer, state);
        }
        Ok(x)
    }

    /// If the backend chose other experts, says whether that is a tie or a failure. The oracle then takes the
    /// backend's choice, so that the rows that follow are about their own arithmetic.
    fn reconcile(
        &self,
        layer: usize,
        traced: &LayerTrace,
        token: usize,
        route: &mut Route,
    ) -> Result<Option<(Verdict, String)>> {
        let shape = self.start.model.shape;
        let rounding = if self.start.check.fast { SCORE_ROUNDING } else { Limit::of(false, false).value() };
        let listed = traced.routing.experts.chunks(shape.top_k).nth(token).unwrap_or_default();
        let chosen: Vec<_> = listed.iter().map(|&expert| expert as usize).collect();
        let [theirs, ours] = [&chosen, &route.experts].map(|experts| experts.iter().copied().collect::<BTreeSet<_>>());
        if theirs.len() != shape.top_k || theirs.last() >= Some(&shape.experts) {
            return Ok(Some((Verdict::Fail, format!("the backend chose the experts {chosen:?}"))));
        }
        route.experts = chosen;
        if theirs == ours {
            return Ok(None);
        }
        // Drift from earlier layers may move the scores, but the choice must still be right for the backend's own input.
        let rescored = self.oracle.route(layer, &self.hidden(&traced.mixed)[token])?.scores;
        let (gap, own_gap) = (shortfall(&route.scores, &theirs), shortfall(&rescored, &theirs));
        let size = rms(&route.scores).max(1.0);
        let is_tie = gap <= size * self.limit.value() * 2.0 && own_gap <= size * rounding;
        let [taken, left] = [theirs.difference(&ours), ours.difference(&theirs)].map(Vec::from_iter);
        let note = format!("the backend chose experts {taken:?} for {left:?}, whose scores differ by {gap:.1e}");
        Ok(Some((if is_tie { Verdict::Tie } else { Verdict::Fail }, note)))
    }

    fn weights(&self, routing: &Routing, routes: &[Route]) -> [Vectors; 2] {
        let backend = routing.weights.chunks(self.start.model.shape.top_k).map(widen);
        [backend.collect(), routes.iter().map(Route::weights).collect()]
    }

    fn shared(&mut self, layer: usize, traced: &LayerTrace, routes: &[Route], branches: [&Vectors; 2]) {
        let gates =
            [widen(&traced.routing.shared_gates), routes.iter().filter_map(|route| route.shared_gate).collect()];
        let gate = gates.each_ref().map(|gates| gates.first().copied().unwrap_or(f64::NAN));
        let [backend, oracle] = branches.map(|tokens| tokens.iter().flatten());
        let samples = backend.zip(oracle).enumerate().step_by(self.start.model.shape.hidden / SAMPLES).take(SAMPLES);
        let samples = samples.map(|(row, (&backend, &oracle))| (row, [backend, oracle])).collect();
        self.report.shared.push(SharedDetail { layer, gate, samples, file_reads: traced.file_reads });
        self.report.compare(Some(layer), "scalar gate", [&gates[..1], &gates[1..]], self.limit);
    }

    /// Compares what a mixer has left for later tokens.
    fn state(&mut self, layer: usize, state: MixerState) {
        let (shape, index) = (self.start.model.shape, self.start.model.mixer_index(layer));
        let (what, backend, oracle) = match state {
            MixerState::Recurrent(state) => {
                let stored = self.trace.recurrent_state.chunks(shape.delta_net.state_len()).nth(index);
                let parts = stored.and_then(|stored| stored.split_at_checked(state.history.len())).unwrap_or_default();
                ("state", [widen(parts.0), widen(parts.1)], [state.history, state.matrices])
            }
            MixerState::Attention(mut cache) => {
                let (width, positions) = (shape.attention.kv_width(), self.start.positions());
                let stored = |half: usize| {
                    let halves =
                        self.trace.pages.iter().filter_map(|p| p.chunks(PAGE_TOKENS * width).nth(2 * index + half));
                    let new =
                        halves.flatten().skip(positions.start % PAGE_TOKENS * width).take(positions.len() * width);
                    new.map(|&value| value.into()).collect()
                };
                let new = [&mut cache.keys, &mut cache.values].map(|all| all.split_off(positions.start * width));
                ("keys and values", [stored(0), stored(1)], new)
            }
        };
        self.report.compare(Some(layer), what, [&backend, &oracle], self.limit);
    }
}

/// What has been added to each token's input.
fn added(outputs: &Vectors, inputs: &Vectors) -> Vectors {
    outputs.iter().zip(inputs).map(|(output, input)| output.iter().zip(input).map(|(o, i)| o - i).collect()).collect()
}
