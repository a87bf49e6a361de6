//! The vision tower, stage by stage. The oracle starts each from what the backend made of the one before.

use redlite_backend::{Backend, Grid, Picture, Reading};
use redlite_model::{Model, Tower};
use redlite_oracle::{Oracle, widen};
use redlite_trial::{Vectors, added, rows};

use super::{Check, Report};
use crate::harness::noise;
use crate::{Result, within};

pub(super) fn compare(model: &Model, tower: &Tower, backend: &mut dyn Backend, check: &Check) -> Result<Report> {
    // A backend that reads no pictures says so itself.
    if let most @ 1.. = backend.plan().capacity.picture_tokens {
        within("--tokens", check.tokens, 1..=most)?;
    }
    let (oracle, limit, width) = (Oracle::new(model), check.limit(model), tower.shape.width);
    let (picture, mut report) = (picture(check.tokens), Report::default());
    let mut reading = Reading::new(picture.clone());
    let mut next_stage = || -> Result<Vec<f32>> {
        backend.read_picture(&mut reading, &mut |_| false)?;
        Ok(reading.residual().or(reading.embeddings()).unwrap_or_default().to_vec())
    };
    let cut = |values: Vec<f64>, width: usize| -> Vectors { values.chunks(width).map(<[_]>::to_vec).collect() };

    let mut x = next_stage()?;
    report.compare(None, "patches", [&rows(&x, width), &cut(oracle.patches(&picture)?, width)], limit);
    for block in 0..tower.blocks.len() {
        let input = std::mem::replace(&mut x, next_stage()?);
        if check.layer.is_none_or(|only| only == block) {
            let sides = [rows(&x, width), cut(oracle.tower_block(block, picture.grid, &widen(&input))?, width)];
            let [found, truth] = sides.map(|output| added(&output, &rows(&input, width)));
            report.compare(None, &format!("block {block}"), [&found, &truth], limit);
        }
    }
    let truth = cut(oracle.merge(&widen(&x))?, tower.shape.output);
    report.compare(None, "merger", [&rows(&next_stage()?, tower.shape.output), &truth], limit);
    Ok(report)
}

/// As near to a square as so many tokens allow.
fn picture(tokens: usize) -> Picture {
    let rows = (1..=tokens.isqrt()).rfind(|&rows| tokens.is_multiple_of(rows)).unwrap_or(1);
    noise(Grid { rows, columns: tokens / rows })
}
