//! Perplexity, with the windows and scoring of `llama-perplexity`.

use redlite_backend::sampling::log_sum_exp;

use crate::{Error, Result, within};

/// The least window that scores a token.
const SHORTEST_WINDOW: usize = 3;

/// A text, cut into windows that each start from fresh state. What is left over at the end is not used.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a> {
    /// The whole text.
    pub tokens: &'a [u32],
    /// Tokens in a window. Its first half is only context.
    pub window: usize,
    /// For a model whose texts start with a special token: it replaces the first of each window.
    pub start_token: Option<u32>,
}

/// Is given each position with the logits after it.
pub type Visit<'a, E> = &'a mut dyn FnMut(usize, &[f32]) -> std::result::Result<(), E>;

/// The sums over the tokens scored so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Score {
    /// Windows done.
    pub windows: usize,
    /// Tokens scored.
    pub tokens: usize,
    loss: f64,
    squared_loss: f64,
}

impl Score {
    /// The exponential of the mean negative log-probability.
    pub fn perplexity(&self) -> f64 {
        (self.loss / self.tokens as f64).exp()
    }

    /// The standard error of [`Score::perplexity`].
    pub fn uncertainty(&self) -> f64 {
        let count = self.tokens as f64;
        let variance = (self.squared_loss / count - (self.loss / count).powi(2)).max(0.0);
        self.perplexity() * (variance / (count - 1.0).max(1.0)).sqrt()
    }
}

impl Text<'_> {
    /// How many windows it has; at least one.
    pub fn windows(&self) -> Result<usize> {
        match self.tokens.len() / within("--context", self.window, SHORTEST_WINDOW..=u32::MAX as usize)? {
            0 => Err(Error::TooShort { tokens: self.tokens.len(), window: self.window }),
            count => Ok(count),
        }
    }

    /// Scores every window, and tells `progress` the score after each. `run` feeds a model some tokens from fresh state,
    /// and visits the positions from the one that it is given.
    pub fn score<E: From<Error>>(
        &self,
        mut run: impl FnMut(&[u32], usize, Visit<E>) -> std::result::Result<(), E>,
        mut progress: impl FnMut(&Score),
    ) -> std::result::Result<Score, E> {
        let (mut score, count) = (Score::default(), self.windows()?);
        for window in self.tokens.chunks(self.window).take(count) {
            let mut tokens = window[..self.window - 1].to_vec();
            tokens[0] = self.start_token.unwrap_or(tokens[0]);
            run(&tokens, self.window / 2, &mut |position, logits| {
                let logit = logits.get(window[position + 1] as usize).copied().unwrap_or(f32::NAN);
                let loss = f64::from(log_sum_exp(logits) - logit);
                (score.loss, score.squared_loss) = (score.loss + loss, score.squared_loss + loss * loss);
                score.tokens += 1;
                if loss.is_finite() { Ok(()) } else { Err(Error::from(redlite_backend::Error::NotANumber).into()) }
            })?;
            score.windows += 1;
            progress(&score);
        }
        Ok(score)
    }
}
