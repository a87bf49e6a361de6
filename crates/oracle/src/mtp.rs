//! The multi-token-prediction head. Each of these panics if the model has none.

use redlite_model::{Floats, Mtp};

use crate::{Oracle, Result, State};

impl Oracle<'_> {
    /// The head's logits at each position of a conversation, as `[token][vocab]`. The head is given the model's hidden
    /// states up to that of position `known − 1`, and from there on its own, as when it drafts.
    pub fn mtp_logits(&self, tokens: &[u32], known: usize) -> Result<Vec<Vec<f64>>> {
        let (mtp, mut state) = (self.mtp(), State::new(self.model));
        let mut hidden = vec![0.0; self.model.shape.residual_width()];
        let step = |(position, &token): (usize, &u32)| {
            let joined = self.join(&self.embed(token)?, &self.norm_streams(&hidden, &mtp.hidden_norm)?)?;
            let x = self.run(self.model.mtp_blocks(), joined, &mut state)?;
            hidden = match position < known {
                true => self.handed_on(&self.residual(token, &mut state)?, &self.model.output_norm)?,
                false => self.handed_on(&x, &mtp.output_norm)?,
            };
            self.mtp_head(&x)
        };
        tokens.iter().enumerate().map(step).collect()
    }

    /// What the head joins to an embedding, for each token of the residual stream after the model's last block.
    pub fn mtp_previous(&self, x: &[f64]) -> Result<Vec<f64>> {
        self.norm_streams(&self.handed_on(x, &self.model.output_norm)?, &self.mtp().hidden_norm)
    }

    /// The residual stream before the head's blocks. `previous` has been through `hidden_norm`.
    pub fn join(&self, embedding: &[f64], previous: &[f64]) -> Result<Vec<f64>> {
        let (hidden, embedding) = (self.model.shape.hidden, self.norm(embedding, &self.mtp().embedding_norm)?);
        let pairs = embedding.chunks(hidden).zip(previous.chunks(hidden));
        let streams =
            pairs.map(|(embedding, previous)| self.multiply(&self.mtp().join, &[embedding, previous].concat()));
        Ok(streams.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The hidden state of each token of the residual stream after the last block.
    fn handed_on(&self, x: &[f64], output_norm: &Floats) -> Result<Vec<f64>> {
        if !self.model.hands_on_normed() {
            return Ok(x.to_vec());
        }
        let (shape, hyper) = (self.model.shape, &self.model.output_hyper);
        let normed = |x| Ok(self.read_streams(x, output_norm, hyper)?.repeat(shape.residual_streams));
        Ok(x.chunks(shape.residual_width()).map(normed).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The logits that follow from the residual stream after the head's blocks.
    pub fn mtp_head(&self, x: &[f64]) -> Result<Vec<f64>> {
        self.logits_of(&self.read_streams(x, &self.mtp().output_norm, &self.mtp().output_hyper)?)
    }

    fn mtp(&self) -> &Mtp {
        self.model.mtp.as_ref().expect("the model has an MTP head")
    }
}
