//! Inputs and past tokens for a backend and the oracle to start from. They are the same on every run.

use redlite_backend::PAGE_TOKENS;
use redlite_model::Model;
use redlite_oracle::Cache;
use redlite_synth::Random;

/// A branch norms its input, so a small one loses nothing. Less of the branch is then rounded away when it is added,
/// and the norm's epsilon shows.
const INPUT_SPREAD: f32 = 1.0 / 16.0;

/// Token ids.
pub fn tokens(model: &Model, count: usize) -> Vec<u32> {
    Random::named(0, "tokens").tokens(count, model.shape.vocab)
}

/// The residual stream before a layer that is checked in isolation.
pub fn input(model: &Model, layer: usize, tokens: usize) -> Vec<f32> {
    Random::named(layer as u64, "input").floats(tokens * model.shape.hidden, INPUT_SPREAD)
}

/// The hidden states, already normed, that the MTP head joins to the embeddings.
pub fn previous(model: &Model, tokens: usize) -> Vec<f32> {
    Random::named(0, "previous").floats(tokens * model.shape.hidden, 1.0)
}

/// A page of all attention layers, as backends transfer it. It is full, so a kernel that reads too far fails.
pub fn page(model: &Model, page: usize) -> Vec<f32> {
    let layers = 0..model.attention_layers();
    layers.flat_map(|index| ["keys", "values"].map(|half| half_page(model, index, half, page))).flatten().collect()
}

/// What those pages hold of an attention layer before a position, as the oracle holds it.
pub fn cache(model: &Model, layer: usize, position: usize) -> Cache {
    let [keys, values] = ["keys", "values"].map(|half| {
        let all = (0..).flat_map(|page| half_page(model, model.mixer_index(layer), half, page)).map(f64::from);
        all.take(position * model.shape.attention.kv_width()).collect()
    });
    Cache { keys, values }
}

fn half_page(model: &Model, index: usize, half: &str, page: usize) -> Vec<f32> {
    let len = PAGE_TOKENS * model.shape.attention.kv_width();
    Random::named(page as u64, &format!("{half} {index}")).floats(len, 1.0)
}
