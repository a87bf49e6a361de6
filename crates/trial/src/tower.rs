//! The vision tower's first two stages, which take all of its kernels.

use redlite_backend::{Backend, Grid, Reading};
use redlite_model::Model;
use redlite_oracle::{Oracle, widen};

use crate::difference::added;
use crate::judge::{Judge, Result, sound};
use crate::seeded;

/// More patches than a tile of keys has.
const GRID: Grid = Grid { rows: 3, columns: 6 };

/// It does nothing if the backend reads no pictures.
pub fn compare(model: &Model, backend: &mut dyn Backend, judge: &mut Judge) -> Result<()> {
    if backend.plan().capacity.picture_tokens < GRID.tokens() {
        return Ok(());
    }
    let (oracle, picture) = (Oracle::new(model), seeded::picture(GRID));
    let mut reading = Reading::new(picture.clone());
    let mut next_stage = || -> Result<_> {
        backend.read_picture(&mut reading, &mut |_| false)?;
        Ok(vec![widen(reading.residual().unwrap_or_default())])
    };
    let (patches, block) = (next_stage()?, next_stage()?);
    judge.tokens = GRID.tokens();
    judge.near("a picture's patches", &patches[0], sound(&oracle.patches(&picture)?)?, judge.limit)?;
    let truth = vec![oracle.tower_block(0, GRID, &patches[0])?];
    let [found, truth] = [block, truth].map(|output| added(&output, &patches).concat());
    judge.near("the vision tower's first block", &found, sound(&truth)?, judge.attention_limits[0])
}
