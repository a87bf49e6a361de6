//! The vision tower. A residual stream is `[patch][width]`. Each of these panics if the model has no tower.

use std::f64::consts::{PI, SQRT_2};

use rayon::prelude::*;
use redlite_gguf::{BlockType, Extent};
use redlite_model::{Floats, Grid, LayerNorm, Linear, Picture, Tower, TowerShape};

use crate::math::{add, add_scaled, dot, softmax};
use crate::{Oracle, Result, decode};

impl Oracle<'_> {
    /// The embeddings of a picture, `[token][hidden]`.
    pub fn see(&self, picture: &Picture) -> Result<Vec<f64>> {
        let mut blocks = 0..self.tower().blocks.len();
        self.merge(&blocks.try_fold(self.patches(picture)?, |x, block| self.tower_block(block, picture.grid, &x))?)
    }

    /// The residual stream before the first block.
    pub fn patches(&self, Picture { grid, pixels }: &Picture) -> Result<Vec<f64>> {
        const SIDE: usize = TowerShape::PATCH_SIDE;
        let Tower { shape, frames, patch_bias, table, .. } = self.tower();
        let kernel = add(&self.tower_floats(&frames[0])?, &self.tower_floats(&frames[1])?);
        let (bias, table) = (self.tower_floats(patch_bias)?, self.tower_floats(table)?);
        let patch = |(row, column): (usize, usize)| {
            let value = |index: usize| {
                let (colour, y, x) =
                    (index / (SIDE * SIDE), row * SIDE + index / SIDE % SIDE, column * SIDE + index % SIDE);
                let level = f64::from(pixels[(y * 2 * grid.columns * SIDE + x) * 3 + colour]) / 255.0;
                (level - f64::from(shape.mean[colour])) / f64::from(shape.deviation[colour])
            };
            let values: Vec<_> = (0..3 * SIDE * SIDE).map(value).collect();
            let mut x = affine(&kernel, &bias, &values);
            // Bilinear interpolation: an entry counts less with its distance, and nothing from a distance of 1.
            let nearness = |entry: usize, place: usize, tokens: usize| {
                (1.0 - (entry as f64 - (place * (shape.table_side - 1)) as f64 / (2 * tokens - 1) as f64).abs())
                    .max(0.0)
            };
            for (entry, learned) in table.chunks(shape.width).enumerate() {
                let (down, across) = (entry / shape.table_side, entry % shape.table_side);
                let weight = nearness(down, row, grid.rows) * nearness(across, column, grid.columns);
                if weight > 0.0 {
                    add_scaled(&mut x, weight, learned);
                }
            }
            x
        };
        Ok(places(*grid).into_par_iter().flat_map_iter(patch).collect())
    }

    /// The residual stream after a block.
    pub fn tower_block(&self, number: usize, grid: Grid, x: &[f64]) -> Result<Vec<f64>> {
        let (block, shape) = (&self.tower().blocks[number], self.tower().shape);
        let qkv = self.each_row(&block.qkv, &self.layer_norm(&block.attention_norm, x)?)?;
        let x = add(x, &self.each_row(&block.output, &attend(shape, grid, qkv))?);
        let gelu = |x: f64| x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
        let inner = self.each_row(&block.up, &self.layer_norm(&block.ffn_norm, &x)?)?;
        Ok(add(&x, &self.each_row(&block.down, &Vec::from_iter(inner.into_iter().map(gelu)))?))
    }

    /// The embeddings that follow from the residual stream after the last block.
    pub fn merge(&self, x: &[f64]) -> Result<Vec<f64>> {
        let Tower { output_norm, merger: [first, second], .. } = self.tower();
        let gelu = |x: f64| x / 2.0 * (1.0 + libm::erf(x / SQRT_2));
        let inner = self.each_row(first, &self.layer_norm(output_norm, x)?)?;
        self.each_row(second, &Vec::from_iter(inner.into_iter().map(gelu)))
    }

    fn layer_norm(&self, norm: &LayerNorm, x: &[f64]) -> Result<Vec<f64>> {
        let (weights, bias) = (self.tower_floats(&norm.weights)?, self.tower_floats(&norm.bias)?);
        let normed = |x| crate::math::layer_norm(x, &weights, &bias, self.tower().shape.epsilon.into());
        Ok(x.chunks(weights.len()).flat_map(normed).collect())
    }

    /// `matrix · y + bias`, for each `y` that is as long as a row of the matrix.
    fn each_row(&self, Linear { matrix, bias }: &Linear, rows: &[f64]) -> Result<Vec<f64>> {
        let weights = self.tower_numbers(matrix.kind, matrix.extents[0])?;
        let bias = self.tower_floats(bias.as_ref().expect("a tower's matrices have biases"))?;
        Ok(rows.par_chunks(matrix.cols).flat_map_iter(|y| affine(&weights, &bias, y)).collect())
    }

    fn tower_floats(&self, floats: &Floats) -> Result<Vec<f64>> {
        self.tower_numbers(floats.kind, floats.extent)
    }

    fn tower_numbers(&self, kind: BlockType, extent: Extent) -> Result<Vec<f64>> {
        let mut bytes = vec![0; extent.len];
        self.tower().file.read(extent, &mut bytes).map(|()| decode(kind, &bytes))
    }

    fn tower(&self) -> &Tower {
        self.model.tower.as_ref().expect("the model has a vision tower")
    }
}

fn affine(weights: &[f64], bias: &[f64], y: &[f64]) -> Vec<f64> {
    weights.chunks(y.len()).zip(bias).map(|(row, bias)| dot(row, y) + bias).collect()
}

/// The row and the column of each patch.
fn places(grid: Grid) -> Vec<(usize, usize)> {
    let corners = (0..grid.rows).flat_map(|row| (0..grid.columns).map(move |column| (2 * row, 2 * column)));
    corners.flat_map(|(y, x)| [(y, x), (y, x + 1), (y + 1, x), (y + 1, x + 1)]).collect()
}

/// From `[patch][queries, keys, values][head][dimension]` to `[patch][head][dimension]`.
fn attend(TowerShape { width, heads, .. }: TowerShape, grid: Grid, mut qkv: Vec<f64>) -> Vec<f64> {
    let dim = width / heads;
    for (patch, (row, column)) in qkv.chunks_mut(3 * width).zip(places(grid)) {
        for head in patch[..2 * width].chunks_mut(dim) {
            for i in 0..dim / 2 {
                let (place, j) = (if i < dim / 4 { row } else { column }, i + dim / 2);
                let theta = TowerShape::ROPE_BASE.powf(-((i % (dim / 4)) as f64) / (dim / 4) as f64);
                let (sin, cos) = (place as f64 * theta).sin_cos();
                (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
            }
        }
    }
    let attend = |index: usize| -> Vec<f64> {
        let part =
            |part: usize| qkv.chunks(3 * width).map(move |all| &all[part * width + index % heads * dim..][..dim]);
        let q = part(0).nth(index / heads).expect("it is one of the patches");
        let scores: Vec<_> = part(1).map(|k| dot(q, k) / (dim as f64).sqrt()).collect();
        let mut o = vec![0.0; dim];
        softmax(&scores).into_iter().zip(part(2)).for_each(|(weight, v)| add_scaled(&mut o, weight, v));
        o
    };
    (0..qkv.len() / (3 * dim)).into_par_iter().flat_map_iter(attend).collect()
}
