//! The tokens, inputs and conversation state that both sides start from. They are the same on every run.

use std::ops::Range;

use redlite_backend::PAGE_TOKENS;
use redlite_model::{DeltaNetShape, Model};
use redlite_oracle::{Cache, MixerState, Recurrent, widen};
use redlite_synth::Random;

use super::Check;

/// A branch norms its input, so a small one loses nothing. Less of the branch is then rounded away when it is added,
/// and the norm's epsilon shows.
const INPUT_SPREAD: f32 = 1.0 / 16.0;
/// About what unit keys and values build up in a DeltaNet state.
const STATE_SPREAD: f32 = 0.1;

pub(super) struct Start<'a> {
    pub model: &'a Model,
    pub check: &'a Check,
    pub tokens: Vec<u32>,
}

impl<'a> Start<'a> {
    pub fn new(model: &'a Model, check: &'a Check) -> Self {
        Self { model, check, tokens: Random::named(0, "tokens").tokens(check.tokens, model.shape.vocab) }
    }

    /// The residual stream before a layer that is checked in isolation.
    pub fn input(&self, layer: usize) -> Vec<f32> {
        Random::named(layer as u64, "input").floats(self.tokens.len() * self.model.shape.hidden, INPUT_SPREAD)
    }

    /// The hidden states, already normed, that the MTP head joins to the embeddings.
    pub fn previous(&self) -> Vec<f32> {
        Random::named(0, "previous").floats(self.tokens.len() * self.model.shape.hidden, 1.0)
    }

    /// The positions that the step's tokens take.
    pub fn positions(&self) -> Range<usize> {
        self.check.position..self.check.position + self.tokens.len()
    }

    /// The state of all recurrent layers, as backends transfer it.
    pub fn recurrent_state(&self) -> Vec<f32> {
        (0..self.model.recurrent_layers()).map(|index| self.recurrent(index)).collect::<Vec<_>>().concat()
    }

    /// A page of all attention layers, as backends transfer it. It is full, so a kernel that reads too far fails.
    pub fn page(&self, page: usize) -> Vec<f32> {
        let layers = 0..self.model.attention_layers();
        layers.flat_map(|index| ["keys", "values"].map(|half| self.half_page(index, half, page))).flatten().collect()
    }

    /// One layer's state, as the oracle holds it.
    pub fn oracle_state(&self, layer: usize) -> MixerState {
        let index = self.model.mixer_index(layer);
        if self.model.layers[layer].is_recurrent() {
            let state = self.recurrent(index);
            let (history, matrices) = state.split_at(self.history_len());
            return MixerState::Recurrent(Recurrent { history: widen(history), matrices: widen(matrices) });
        }
        let [keys, values] = ["keys", "values"].map(|half| {
            let all = (0..).flat_map(|page| self.half_page(index, half, page)).map(f64::from);
            all.take(self.check.position * self.model.shape.attention.kv_width()).collect()
        });
        MixerState::Attention(Cache { keys, values })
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

    fn half_page(&self, index: usize, half: &str, page: usize) -> Vec<f32> {
        let len = PAGE_TOKENS * self.model.shape.attention.kv_width();
        Random::named(page as u64, &format!("{half} {index}")).floats(len, 1.0)
    }
}
