//! Feed-forward networks, and mixtures of them.

use rayon::prelude::*;
use redlite_model::{Activation, Block, Choice, Ffn, Linear, Moe, Op, Weighting};

use crate::math::{add, add_scaled, best, dot, gated, scale, sigmoid, silu, softmax, softplus};
use crate::{Oracle, Result};

/// What the router makes of one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// Of every expert: what the best are chosen by.
    pub scores: Vec<f64>,
    /// The chosen experts, the best first.
    pub experts: Vec<usize>,
    /// The shared expert's scalar gate after its sigmoid, or 1 if it has none.
    pub shared_gate: Option<f64>,
    /// Of every expert.
    odds: Vec<f64>,
    total_weight: f64,
}

impl Route {
    /// Of the chosen experts.
    pub fn weights(&self) -> Vec<f64> {
        let chosen: Vec<_> = self.experts.iter().map(|&expert| self.odds[expert]).collect();
        scale(&chosen, self.total_weight / chosen.iter().sum::<f64>())
    }
}

/// Each of these that takes a block's number panics if the block is no mixture of experts.
impl Oracle<'_> {
    /// Chooses the experts of a token with this id. Of equal scores, the lower expert wins.
    pub fn route(&self, block: usize, x: &[f64], id: u32) -> Result<Route> {
        let (block, Moe { router, shared, .. }) = self.mixture(block);
        let y = self.input(block, x)?;
        let logits = self.linear(&Linear { matrix: router.matrix.clone(), bias: router.bias.clone() }, &y)?;
        let odds = match router.weighting {
            Weighting::Softmax => softmax(&logits),
            Weighting::Sigmoid => logits.iter().map(|&logit| sigmoid(logit)).collect(),
            Weighting::SqrtSoftplus => logits.iter().map(|&logit| softplus(logit).sqrt()).collect(),
        };
        let by_score = |scores: Vec<f64>| (best(&scores, router.top_k), scores);
        let (experts, scores) = match &router.choice {
            Choice::Best => by_score(logits),
            Choice::Biased(bias) => by_score(add(&odds, &self.floats(bias)?)),
            Choice::ById(table) => {
                let listed = table.read(&self.model.file, router, id as usize..id as usize + 1)?;
                let scores = (0..odds.len() as u32).map(|expert| f64::from(listed.contains(&expert))).collect();
                (listed.iter().map(|&expert| expert as usize).collect(), scores)
            }
        };
        let shared_gate = match shared.as_ref().map(|shared| &shared.scalar_gate) {
            Some(Some(gate)) => Some(sigmoid(dot(&self.floats(gate)?, &y))),
            Some(None) => Some(1.0),
            None => None,
        };
        Ok(Route { scores, experts, shared_gate, odds, total_weight: router.total_weight.into() })
    }

    /// The branch of a block's routed and shared experts together.
    pub fn moe(&self, block: usize, x: &[f64], route: &Route) -> Result<Vec<f64>> {
        let both = add(&self.routed_result(block, x, route)?, &self.shared_result(block, x, route)?);
        self.output(&self.model.blocks[block], x, &both)
    }

    /// The branch of the experts that `route` names.
    pub fn routed(&self, block: usize, x: &[f64], route: &Route) -> Result<Vec<f64>> {
        self.output(&self.model.blocks[block], x, &self.routed_result(block, x, route)?)
    }

    /// The branch of the shared expert; zeros without one.
    pub fn shared(&self, block: usize, x: &[f64], route: &Route) -> Result<Vec<f64>> {
        self.output(&self.model.blocks[block], x, &self.shared_result(block, x, route)?)
    }

    fn routed_result(&self, block: usize, x: &[f64], route: &Route) -> Result<Vec<f64>> {
        let (block, moe) = self.mixture(block);
        let y = self.input(block, x)?;
        let run = |&expert: &usize| {
            let linear = |part: usize| {
                let matrix = moe.routed.tensors()[part].matrix(expert);
                let bias = moe.biases.as_ref().map(|biases| biases[part].slice(expert * matrix.rows, matrix.rows));
                Linear { matrix, bias }
            };
            self.network([0, 1, 2].map(linear), moe.activation, &y)
        };
        let outputs: Vec<_> = route.experts.par_iter().map(run).collect::<Result<_>>()?;
        let mut sum = vec![0.0; y.len()];
        outputs.iter().zip(route.weights()).for_each(|(output, weight)| add_scaled(&mut sum, weight, output));
        Ok(sum)
    }

    fn shared_result(&self, block: usize, x: &[f64], route: &Route) -> Result<Vec<f64>> {
        let (block, moe) = self.mixture(block);
        let (Some(shared), Some(gate)) = (&moe.shared, route.shared_gate) else {
            return Ok(vec![0.0; self.model.shape.hidden]);
        };
        Ok(scale(&self.ffn(&shared.ffn, &self.input(block, x)?)?, gate))
    }

    fn mixture(&self, number: usize) -> (&Block, &Moe) {
        let block = &self.model.blocks[number];
        let Op::Moe(moe) = &block.op else { panic!("block {number} is no mixture of experts") };
        (block, moe)
    }

    pub(crate) fn ffn(&self, ffn: &Ffn, y: &[f64]) -> Result<Vec<f64>> {
        self.network(ffn.matrices().map(|matrix| matrix.clone().into()), ffn.activation, y)
    }

    /// `down(activation(gate(y), up(y)))`.
    fn network(&self, [gate, up, down]: [Linear; 3], activation: Activation, y: &[f64]) -> Result<Vec<f64>> {
        let (gate, up) = (self.linear(&gate, y)?, self.linear(&up, y)?);
        let inner = match activation {
            Activation::SwiGlu => gated(&up, &gate, silu),
            Activation::ClampedSwiGlu => {
                let clamped = gate.iter().zip(up).map(|(g, u)| (g.clamp(f64::MIN, 7.0), u.clamp(-7.0, 7.0)));
                clamped.map(|(g, u)| g * sigmoid(1.702 * g) * (u + 1.0)).collect()
            }
            Activation::LimitedSwiGlu(limit) => {
                let limit = f64::from(limit);
                gate.iter().zip(up).map(|(g, u)| silu(g.clamp(f64::MIN, limit)) * u.clamp(-limit, limit)).collect()
            }
        };
        self.linear(&down, &inner)
    }
}
