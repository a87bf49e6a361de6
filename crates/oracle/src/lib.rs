//! The model in plain scalar f64, one token at a time.
//!
//! It shares no arithmetic and no block decoder with any backend, so that a backend can be checked against it.
//! Each branch takes the residual stream `x` and gives what is to be added to it.

mod attention;
mod blocks;
mod delta_net;
mod math;
mod moe;
mod mtp;
mod state;
mod weights;

use redlite_gguf::Error;
use redlite_model::{Mixer, Model};

pub use blocks::{decode, decode_into};
pub use math::{add, narrow, round_to_8_bits, widen};
pub use moe::Route;
pub use state::{Cache, MixerState, Recurrent, State};

/// The result of work that reads weights.
pub type Result<T> = std::result::Result<T, Error>;

/// Computes a model. It keeps no weights: each is read from the file when it is used.
#[derive(Clone, Copy, Debug)]
pub struct Oracle<'a> {
    model: &'a Model,
}

impl<'a> Oracle<'a> {
    /// An oracle of this model.
    pub fn new(model: &'a Model) -> Self {
        Self { model }
    }

    /// The logits after each token of a conversation, as `[token][vocab]`.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<Vec<f64>>> {
        let mut state = State::new(self.model);
        tokens.iter().map(|&token| self.step(token, &mut state)).collect()
    }

    /// Feeds one token, and gives the logits of the next.
    pub fn step(&self, token: u32, state: &mut State) -> Result<Vec<f64>> {
        self.head(&self.residual(token, state)?)
    }

    /// Feeds one token, and gives the residual stream after the last layer.
    fn residual(&self, token: u32, state: &mut State) -> Result<Vec<f64>> {
        (0..self.model.depth()).try_fold(self.embed(token)?, |x, layer| self.layer(layer, &x, state))
    }

    fn layer(&self, layer: usize, x: &[f64], state: &mut State) -> Result<Vec<f64>> {
        let x = add(x, &self.mixer(layer, x, &mut state.layers[layer])?);
        Ok(self.steer(layer, &add(&x, &self.moe(layer, &x, &self.route(layer, &x)?)?)))
    }

    /// The residual stream with a layer's control vectors added, if it has any.
    pub fn steer(&self, layer: usize, x: &[f64]) -> Vec<f64> {
        self.model.layers[layer].steering.as_ref().map_or_else(|| x.to_vec(), |direction| add(x, &widen(direction)))
    }

    /// The residual stream before the first layer.
    pub fn embed(&self, token: u32) -> Result<Vec<f64>> {
        let row = self.row(&self.model.embedding, token as usize)?;
        Ok(math::scale(&row, self.model.shape.scales.embedding.into()))
    }

    /// The branch of a layer's mixer. It advances `state`, which must be that layer's.
    pub fn mixer(&self, layer: usize, x: &[f64], state: &mut MixerState) -> Result<Vec<f64>> {
        let layer = &self.model.layers[layer];
        let y = self.norm(x, &layer.mixer_norm)?;
        let branch = match (&layer.mixer, state) {
            (Mixer::DeltaNet(weights), MixerState::Recurrent(state)) => self.delta_net(weights, &y, state)?,
            (Mixer::Attention(weights), MixerState::Attention(cache)) => self.attention(weights, &y, cache)?,
            _ => panic!("the state is that of another kind of layer"),
        };
        Ok(math::scale(&branch, self.model.shape.scales.residual.into()))
    }

    /// The logits that follow from the residual stream after the last layer.
    pub fn head(&self, x: &[f64]) -> Result<Vec<f64>> {
        self.logits_of(&self.norm(x, &self.model.output_norm)?)
    }

    fn logits_of(&self, normed: &[f64]) -> Result<Vec<f64>> {
        let logits = self.multiply(&self.model.head, normed)?;
        Ok(math::scale(&logits, self.model.shape.scales.logits.into()))
    }
}
