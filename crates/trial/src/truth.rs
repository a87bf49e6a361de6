//! The oracle's side of a trial. It is slow, so it computes a few tokens, each once.

use std::collections::HashMap;

use redlite_model::{Model, Op};
use redlite_oracle::{Oracle, Result, Route};

use crate::difference::{Vectors, rows};
use crate::seeded;

/// Tokens that the oracle computes. No tile's size is a multiple of this.
pub const DISTINCT: usize = 3;

pub struct Truth<'a> {
    model: &'a Model,
    oracle: Oracle<'a>,
    /// By block, input and choice of experts.
    branches: HashMap<(usize, usize, Vec<usize>), Vec<f64>>,
}

impl<'a> Truth<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self { model, oracle: Oracle::new(model), branches: HashMap::new() }
    }

    fn inputs(&self, block: usize) -> Vectors {
        rows(&seeded::input(self.model, self.model.blocks[block].layer, DISTINCT), self.model.shape.residual_width())
    }

    pub fn embeddings(&self) -> Result<Vectors> {
        seeded::tokens(self.model, DISTINCT).into_iter().map(|token| self.oracle.embed(token)).collect()
    }

    /// Empty without an MTP head.
    pub fn joins(&self) -> Result<Vectors> {
        let previous = self
            .model
            .mtp
            .iter()
            .flat_map(|_| rows(&seeded::previous(self.model, DISTINCT), self.model.shape.residual_width()));
        self.embeddings()?
            .iter()
            .zip(previous)
            .map(|(embedding, hidden)| self.oracle.join(embedding, &hidden))
            .collect()
    }

    /// A block's branch for the first tokens, after seeded pages or from a state of zeros.
    pub fn branch(&self, block: usize, position: usize) -> Result<Vectors> {
        let (tokens, position) = match self.model.blocks[block].op {
            Op::Attention(_) | Op::Latent(_) => (DISTINCT, position),
            Op::DeltaNet(_) | Op::NGrams(_) => (DISTINCT, 0),
            // A dense FFN has most of a layer's weights, and treats every token alike.
            Op::Ffn(_) | Op::Steer(_) => (1, 0),
            // Its branch follows the backend's choice of experts.
            Op::Moe(_) => (0, 0),
        };
        let mut state = seeded::block_state(self.model, block, position);
        let branch = |(x, id): (Vec<f64>, u32)| {
            state.show(id);
            self.oracle.branch(block, &x, &mut state)
        };
        self.inputs(block).into_iter().zip(seeded::tokens(self.model, tokens)).map(branch).collect()
    }

    pub fn routes(&self, block: usize) -> Result<Vec<Route>> {
        let ids = seeded::tokens(self.model, DISTINCT);
        self.inputs(block).iter().zip(ids).map(|(x, id)| self.oracle.route(block, x, id)).collect()
    }

    /// What a block's experts add to one of its inputs.
    pub fn experts(&mut self, block: usize, input: usize, route: &Route) -> Result<&[f64]> {
        let key = (block, input, route.experts.clone());
        if !self.branches.contains_key(&key) {
            self.branches.insert(key.clone(), self.oracle.moe(block, &self.inputs(block)[input], route)?);
        }
        Ok(&self.branches[&key])
    }

    /// The logits of one input, and those of its negative.
    pub fn logits(&self) -> Result<[Vec<f64>; 2]> {
        let (x, negative) = (&self.inputs(0)[0], |values: &[f64]| Vec::from_iter(values.iter().map(|value| -value)));
        let logits = self.oracle.head(x)?;
        // Behind a plain norm they differ only in sign.
        let negated =
            if self.model.output_hyper.is_some() { self.oracle.head(&negative(x))? } else { negative(&logits) };
        Ok([logits, negated])
    }
}
