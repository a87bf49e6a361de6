//! The tokens, inputs and conversation state that both sides start from. They are the same on every run.

use std::ops::Range;

use redlite_model::{DeltaNetShape, Model};
use redlite_oracle::{MixerState, Recurrent, widen};
use redlite_synth::Random;
use redlite_trial::seeded;

use super::Check;

/// About what unit keys and values build up in a DeltaNet state.
const STATE_SPREAD: f32 = 0.1;

pub(super) struct Start<'a> {
    pub model: &'a Model,
    pub check: &'a Check,
    pub tokens: Vec<u32>,
}

impl<'a> Start<'a> {
    pub fn new(model: &'a Model, check: &'a Check) -> Self {
        Self { model, check, tokens: seeded::tokens(model, check.tokens) }
    }

    /// The residual stream before a layer that is checked in isolation.
    pub fn input(&self, layer: usize) -> Vec<f32> {
        seeded::input(self.model, layer, self.tokens.len())
    }

    /// The hidden states, already normed, that the MTP head joins to the embeddings.
    pub fn previous(&self) -> Vec<f32> {
        seeded::previous(self.model, self.tokens.len())
    }

    /// The positions that the step's tokens take.
    pub fn positions(&self) -> Range<usize> {
        self.check.position..self.check.position + self.tokens.len()
    }

    /// The state of all recurrent layers, as backends transfer it.
    pub fn recurrent_state(&self) -> Vec<f32> {
        (0..self.model.recurrent_layers()).map(|index| self.recurrent(index)).collect::<Vec<_>>().concat()
    }

    /// One layer's state, as the oracle holds it.
    pub fn oracle_state(&self, layer: usize) -> MixerState {
        let index = self.model.mixer_index(layer);
        if self.model.layers[layer].is_recurrent() {
            let state = self.recurrent(index);
            let (history, matrices) = state.split_at(self.history_len());
            return MixerState::Recurrent(Recurrent { history: widen(history), matrices: widen(matrices) });
        }
        MixerState::Attention(seeded::cache(self.model, layer, self.check.position))
    }

    fn history_len(&self) -> usize {
        (DeltaNetShape::TAPS - 1) * self.model.shape.delta_net.channels()
    }

    fn recurrent(&self, index: usize) -> Vec<f32> {
        let spread = if self.check.position == 0 { 0.0 } else { STATE_SPREAD };
        let mut state = Random::named(index as u64, "state").floats(self.model.shape.delta_net.state_len(), spread);
        state[..self.history_len()].iter_mut().for_each(|input| *input /= STATE_SPREAD);
        state
    }
}
