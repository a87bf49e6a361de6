//! What a caller asks for.

use redlite_model::Recommended;

use crate::{Error, PromptPicture, Result};

/// A prompt, and how to continue it.
pub struct Request {
    /// At least one id, and at most the context's length.
    pub prompt: Vec<u32>,
    /// The pictures among them, in order.
    pub pictures: Vec<PromptPicture>,
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// Tokens that end the answer.
    pub stop_tokens: Vec<u32>,
    /// The most tokens to draw. The context may end the answer sooner. With 0 the prompt is only read and cached.
    pub max_tokens: usize,
    /// Lengths of the prompt's prefixes that later prompts are likely to share: where the system prompt and each
    /// message end, the last being just before the opening of the answer. State is kept at some of them.
    pub boundaries: Vec<usize>,
    /// A place at which a later prompt of this conversation is known to depart from this one. Its state is kept for as
    /// long as the conversation's requests name it.
    pub departure: Option<usize>,
    /// Asks for each token's log-probability, and for those of this many likeliest tokens.
    pub logprobs: Option<usize>,
    /// Limits which tokens may be drawn.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Whether to check drafted tokens several at a time.
    pub speculation: Speculation,
    /// Whether to resume from kept state, and to keep this request's.
    pub cache: bool,
    /// Tokens that take the place of the first drawn ones. Benchmarks use it to feed random ids.
    /// Such a request also waits for prompts in progress, so that streams are timed side by side.
    pub forced: Vec<u32>,
    /// Likewise for what the MTP head drafts, by place in the answer. Without them a forced answer has no drafts.
    pub forced_drafts: Vec<u32>,
}

impl Request {
    /// Greedy, until the context is full.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            pictures: Vec::new(),
            sampling: Sampling::GREEDY,
            stop_tokens: Vec::new(),
            max_tokens: usize::MAX,
            boundaries: Vec::new(),
            departure: None,
            logprobs: None,
            constraint: None,
            speculation: Speculation::Auto,
            cache: true,
            forced: Vec::new(),
            forced_drafts: Vec::new(),
        }
    }

    pub(crate) fn check(&self, vocab: usize, context: usize) -> Result<()> {
        check_prompt(&self.prompt, vocab, context)?;
        let forced = self.forced.iter().chain(&self.forced_drafts).copied();
        check_tokens(forced.chain(self.sampling.bias.iter().map(|&(token, _)| token)), vocab)?;
        self.sampling.check()
    }
}

pub(crate) fn check_prompt(prompt: &[u32], vocab: usize, context: usize) -> Result<()> {
    match prompt.len() {
        0 => Err(Error::EmptyPrompt),
        len if len > context => Err(Error::ContextOverflow { prompt: len, context }),
        _ => check_tokens(prompt.iter().copied(), vocab),
    }
}

fn check_tokens(mut tokens: impl Iterator<Item = u32>, vocab: usize) -> Result<()> {
    tokens.find(|&token| token as usize >= vocab).map_or(Ok(()), |token| Err(Error::UnknownToken { token, vocab }))
}

/// How tokens are drawn. `Sampling::from(model.recommended)` gives a model's defaults.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many likeliest tokens. 0 is no limit.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities reach this sum. 1 is no limit.
    pub top_p: f32,
    /// Keeps tokens at least this many times as likely as the best. 0 is no limit.
    pub min_p: f32,
    /// Scales down the logits of the last `repeat_window` tokens, the prompt's included. 1 is off.
    pub repeat_penalty: f32,
    /// How far back `repeat_penalty` looks.
    pub repeat_window: usize,
    /// Taken from the logit of each token that the answer already has.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time that the answer has it.
    pub frequency_penalty: f32,
    /// Added to these tokens' logits.
    pub bias: Vec<(u32, f32)>,
    /// The same seed draws the same numbers. By default it is random.
    pub seed: Option<u64>,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repeat_penalty: 1.0,
        repeat_window: 64,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        bias: Vec::new(),
        seed: None,
    };

    /// Refuses numbers outside their ranges.
    pub fn check(&self) -> Result<()> {
        let number = |name, found| (name, found, true, "a finite number");
        let fraction = |name, found| (name, found, (0.0..=1.0).contains(&found), "from 0 to 1");
        let rules = [
            ("temperature", self.temperature, self.temperature >= 0.0, "0 or more"),
            fraction("top_p", self.top_p),
            fraction("min_p", self.min_p),
            ("repeat_penalty", self.repeat_penalty, self.repeat_penalty > 0.0, "above 0"),
            number("presence_penalty", self.presence_penalty),
            number("frequency_penalty", self.frequency_penalty),
        ];
        let mut rules = rules.into_iter().chain(self.bias.iter().map(|&(_, bias)| number("logit_bias", bias)));
        match rules.find(|&(_, found, fits, _)| !(fits && found.is_finite())) {
            Some((name, found, _, expected)) => Err(Error::Sampling { name, expected, found }),
            None => Ok(()),
        }
    }
}

impl From<Recommended> for Sampling {
    fn from(Recommended { temperature, top_k, top_p, min_p, repeat_penalty, presence_penalty }: Recommended) -> Self {
        Self { temperature, top_k, top_p, min_p, repeat_penalty, presence_penalty, ..Self::GREEDY }
    }
}

/// Whether to draft tokens and check several in one step. It changes speed, not the distribution of answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speculation {
    /// Prompt lookup or the MTP head, whichever is measured to pay more, and while it does.
    #[default]
    Auto,
    /// One token a step.
    Off,
    /// Assumes that text goes on as it did where its last tokens appeared before.
    Lookup,
    /// Drafts with the multi-token-prediction head, which the model must have been loaded with.
    Mtp,
}

/// Why a [`Constraint`] gave up. It ends that request only.
pub type ConstraintError = Box<dyn std::error::Error + Send + Sync>;

/// Limits which tokens may be drawn. The engine's thread calls `allowed` and `accept` in turn, for every token.
pub trait Constraint: Send {
    /// The tokens that may come next, as bit `id % 32` of word `id / 32`; `None` allows them all.
    fn allowed(&mut self) -> std::result::Result<Option<&[u32]>, ConstraintError>;

    /// Takes the drawn token, unless it is a stop token. True ends the answer with
    /// [`Finish::Complete`](crate::Finish::Complete).
    fn accept(&mut self, token: u32) -> std::result::Result<bool, ConstraintError>;
}
