//! The model in plain scalar f64, one token at a time.
//!
//! It shares no arithmetic and no block decoder with any backend, so that a backend can be checked against it.
//! Each branch takes the residual stream `x` and gives what is to be added to it.

mod attention;
mod blocks;
mod delta_net;
mod hyper;
mod latent;
mod math;
mod moe;
mod mtp;
mod ngrams;
mod state;
mod tower;
mod weights;

use std::ops::Range;

use redlite_gguf::Error;
use redlite_model::{Grid, Model, Op};

pub use blocks::{decode, decode_into};
pub use math::{add, narrow, round_to_8_bits, widen};
pub use moe::Route;
pub use state::{BlockState, Cache, Latents, Pooled, Recent, Recurrent, State};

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

    /// The same with pictures, each given as the position of its first token, its grid and its embeddings.
    pub fn logits_with(&self, tokens: &[u32], pictures: &[(usize, Grid, Vec<f64>)]) -> Result<Vec<Vec<f64>>> {
        let (mut state, shape) = (State::new(self.model), self.model.shape);
        pictures.iter().for_each(|&(start, grid, _)| state.place_picture(start, grid));
        let step = |(position, &token): (usize, &u32)| {
            let seen =
                pictures.iter().find_map(|(start, _, all)| all.chunks(shape.hidden).nth(position.checked_sub(*start)?));
            let Some(embedding) = seen else { return self.step(token, &mut state) };
            state.blocks.iter_mut().for_each(|block| block.show(token));
            self.head(&self.run(self.model.trunk(), embedding.repeat(shape.residual_streams), &mut state)?)
        };
        tokens.iter().enumerate().map(step).collect()
    }

    /// Feeds one token, and gives the logits of the next.
    pub fn step(&self, token: u32, state: &mut State) -> Result<Vec<f64>> {
        self.head(&self.residual(token, state)?)
    }

    /// Feeds one token, and gives the residual stream after the last block.
    fn residual(&self, token: u32, state: &mut State) -> Result<Vec<f64>> {
        state.blocks.iter_mut().for_each(|block| block.show(token));
        self.run(self.model.trunk(), self.embed(token)?, state)
    }

    /// The residual stream after some blocks.
    pub fn run(&self, mut blocks: Range<usize>, x: Vec<f64>, state: &mut State) -> Result<Vec<f64>> {
        blocks.try_fold(x, |x, block| Ok(add(&x, &self.branch(block, &x, &mut state.blocks[block])?)))
    }

    /// The residual stream before the first block.
    pub fn embed(&self, token: u32) -> Result<Vec<f64>> {
        let row = self.row(&self.model.embedding, token as usize)?;
        Ok(math::scale(&row, self.model.shape.scales.embedding.into()).repeat(self.model.shape.residual_streams))
    }

    /// The branch of a block. It advances `state`, which must be that block's, and have been [shown](BlockState::show)
    /// the token.
    pub fn branch(&self, number: usize, x: &[f64], state: &mut BlockState) -> Result<Vec<f64>> {
        let block = &self.model.blocks[number];
        let y = self.input(block, x)?;
        let result = match (&block.op, state) {
            (Op::DeltaNet(net), BlockState::Recurrent(state)) => self.delta_net(net, &y, state)?,
            (Op::Attention(attention), BlockState::Attention(cache)) => self.attention(attention, &y, cache)?,
            (Op::Latent(attention), BlockState::Latent(kept)) => self.latent(attention, &y, kept)?,
            (Op::Ffn(ffn), _) => self.ffn(ffn, &y)?,
            (Op::Moe(_), BlockState::Token(id)) => return self.moe(number, x, &self.route(number, x, *id)?),
            (Op::NGrams(ngrams), BlockState::NGrams(recent)) => self.ngrams(ngrams, &y, recent)?,
            (Op::Steer(direction), _) => widen(direction).repeat(self.model.shape.residual_streams),
            _ => panic!("the state is that of another kind of block"),
        };
        self.output(block, x, &result)
    }

    /// The logits that follow from the residual stream after the last block.
    pub fn head(&self, x: &[f64]) -> Result<Vec<f64>> {
        self.logits_of(&self.read_streams(x, &self.model.output_norm, &self.model.output_hyper)?)
    }

    fn logits_of(&self, normed: &[f64]) -> Result<Vec<f64>> {
        let logits = self.multiply(&self.model.head, normed)?;
        Ok(math::scale(&logits, self.model.shape.scales.logits.into()))
    }
}
