//! The oracle's side of a trial. It is slow, so it computes a few tokens, each once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use redlite_model::Model;
use redlite_oracle::{MixerState, Oracle, Result, Route, State, widen};

use crate::seeded;

/// Tokens that the oracle computes. No tile's size is a multiple of this.
pub const DISTINCT: usize = 3;

/// One vector for each token.
pub type Vectors = Vec<Vec<f64>>;

pub struct Truth<'a> {
    model: &'a Model,
    oracle: Oracle<'a>,
    /// By layer, input and choice of experts.
    branches: HashMap<(usize, usize, Vec<usize>), Vec<f64>>,
}

impl<'a> Truth<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self { model, oracle: Oracle::new(model), branches: HashMap::new() }
    }

    fn rows(&self, values: &[f32]) -> Vectors {
        values.chunks(self.model.shape.hidden).map(widen).collect()
    }

    fn inputs(&self, layer: usize) -> Vectors {
        self.rows(&seeded::input(self.model, layer, DISTINCT))
    }

    pub fn embeddings(&self) -> Result<Vectors> {
        seeded::tokens(self.model, DISTINCT).into_iter().map(|token| self.oracle.embed(token)).collect()
    }

    /// Empty without an MTP head.
    pub fn joins(&self) -> Result<Vectors> {
        let previous = self.model.mtp.iter().flat_map(|_| self.rows(&seeded::previous(self.model, DISTINCT)));
        self.embeddings()?
            .iter()
            .zip(previous)
            .map(|(embedding, hidden)| self.oracle.join(embedding, &hidden))
            .collect()
    }

    /// A mixer's branch for the first tokens, after seeded pages or from a state of zeros.
    pub fn mixer(&self, layer: usize, position: usize) -> Result<Vectors> {
        let mut state = match self.model.layers[layer].is_recurrent() {
            true => State::of_layer(self.model, layer),
            false => MixerState::Attention(seeded::cache(self.model, layer, position)),
        };
        self.inputs(layer).iter().map(|x| self.oracle.mixer(layer, x, &mut state)).collect()
    }

    pub fn routes(&self, layer: usize) -> Result<Vec<Route>> {
        self.inputs(layer).iter().map(|x| self.oracle.route(layer, x)).collect()
    }

    /// What a layer's experts and its steering add to one of its inputs.
    pub fn experts(&mut self, layer: usize, input: usize, route: &Route) -> Result<&[f64]> {
        Ok(match self.branches.entry((layer, input, route.experts.clone())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let (x, hidden) = (seeded::input(self.model, layer, DISTINCT), self.model.shape.hidden);
                let branch = self.oracle.moe(layer, &widen(&x[input * hidden..][..hidden]), route)?;
                place.insert(self.oracle.steer(layer, &branch))
            }
        })
    }

    /// The logits of one input, and those of its negative.
    pub fn logits(&self) -> Result<[Vec<f64>; 2]> {
        let logits = self.oracle.head(&self.inputs(0)[0])?;
        let negated = logits.iter().map(|logit| -logit).collect();
        Ok([logits, negated])
    }
}
