//! Draws a token from the few logits that can matter, which the GPU's search has narrowed down.

use redlite_backend::sampling::{self, Adjustment};
use redlite_backend::{Draw, Drawn, Error, Result};

/// What [`sampling::draw`] gives. With the logits laid out in as many columns as there are `peaks`, each of those is the
/// highest of its column, and is finite only if they all are.
pub fn draw(logits: &[f32], peaks: &[f32], request: &Draw) -> Result<Drawn> {
    let kept = if request.temperature == 0.0 { 1 } else { request.top_k };
    // Adjustments may push some of the best out.
    let wanted = kept.saturating_add(request.adjustments.len());
    if kept == 0 || wanted > peaks.len() / 4 || request.allowed.is_some() || request.logprobs.is_some() {
        return sampling::draw(logits, request);
    }
    if peaks.iter().fold(false, |bad, peak| bad | !peak.is_finite()) {
        return Err(Error::NotANumber);
    }
    let floor = sampling::best(peaks, wanted)[wanted - 1].1;
    let columns = (0..peaks.len()).filter(|&column| peaks[column] >= floor);
    let high = columns.flat_map(|column| (column..logits.len()).step_by(peaks.len())).filter(|&id| logits[id] >= floor);
    let mut tokens: Vec<_> = high.map(|id| id as u32).chain(request.adjustments.iter().map(|a| a.token)).collect();
    tokens.sort_unstable();
    tokens.dedup();

    let renumbered = |a: &Adjustment| Adjustment { token: tokens.partition_point(|&id| id < a.token) as u32, ..*a };
    let adjustments: Vec<_> = request.adjustments.iter().map(renumbered).collect();
    let few: Vec<_> = tokens.iter().map(|&id| logits[id as usize]).collect();
    let drawn = sampling::draw(&few, &Draw { adjustments: &adjustments, ..*request })?;
    Ok(Drawn { token: tokens[drawn.token as usize], logprobs: None })
}
