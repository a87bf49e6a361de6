//! llguidance, over one vocabulary.

use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Logger, Matcher, ParserFactory};

use super::lark::literal;
use crate::{Error, Tokenizer};

/// Inside a JSON string, the tokens that match this, which is nearly all, are allowed without being tried one by one.
/// The library's default of four such sets is no faster here, and takes tries of their own for each.
const PLAIN_TEXT: &str = r#"[^"\\\x00-\x1F\x7F]{1,30}"#;

/// The lexer makes states as it meets them, and keeps them. A string of bounded length has new ones for every
/// character, so a matcher that has this many starts afresh.
const LEXER_STATES: usize = 1024;
/// How often that limit is doubled for a grammar that needs more for a single mask.
const RAISES: u32 = 5;
/// Starting afresh takes a state for each byte of such a string. This many are allowed for.
const REPLAYED_STATES: usize = 1 << 16;

pub(super) struct Compiler {
    pub tokenizer: Arc<Tokenizer>,
    factory: ParserFactory,
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self, Error> {
        let vocabulary: TokEnv = Arc::new(Vocabulary::new(&tokenizer)?);
        let mut factory = ParserFactory::new(&vocabulary, Default::default(), &[PLAIN_TEXT.into()])
            .map_err(|error| Error::Vocabulary(error.to_string()))?;
        // The default bounds on a row and a step stop at a few hundred optional properties.
        *factory.quiet().limits_mut() = ParserLimits {
            max_items_in_row: 50_000,
            step_max_items: 2_000_000,
            step_lexer_fuel: 2_000_000,
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { tokenizer, factory })
    }

    pub fn compiles(&self, grammar: String) -> bool {
        self.factory.create_parser(TopLevelGrammar::from_lark(grammar)).is_ok()
    }

    /// A tag is text, unless it is a control token.
    pub fn tag(&self, spelling: &str) -> String {
        let control = self.tokenizer.special(spelling).filter(|&token| self.tokenizer.text(token).is_empty());
        control.map_or_else(|| literal(spelling), |token| format!("<[{token}]>"))
    }

    fn bytes(&self, tokens: &[u32]) -> usize {
        tokens.iter().map(|&token| self.tokenizer.spelling(token).len()).sum()
    }

    /// A matcher that has taken `tokens`, and what it allows next.
    fn replay(&self, grammar: &str, tokens: &[u32]) -> Result<(Matcher, SimpleVob), String> {
        let bytes = self.bytes(tokens);
        let attempt = |raises: u32| {
            let max_lexer_states = (LEXER_STATES << raises) + bytes.min(REPLAYED_STATES);
            let limits = ParserLimits { max_lexer_states, ..self.factory.limits().clone() };
            let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(grammar.into()));
            let parser =
                self.factory.create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits);
            let mut matcher = Matcher::new(parser);
            let taken = if tokens.is_empty() { Ok(()) } else { matcher.consume_tokens(tokens) };
            // A matcher that has failed counts as stopped, but gives its error.
            let mask = taken.and_then(|()| matcher.compute_mask_or_eos()).map_err(|error| error.to_string())?;
            Ok((matcher, mask))
        };
        let is_full = |error: &String| error.contains("too many states");
        let outcome = (0..RAISES).map(attempt).find(|outcome| !outcome.as_ref().is_err_and(is_full));
        outcome.unwrap_or_else(|| attempt(RAISES)).map_err(|error| first_line(&error).to_owned())
    }
}

/// The lines after it quote the grammar, which the caller has never seen.
fn first_line(message: &str) -> &str {
    let line = message.lines().next().unwrap_or_default();
    line.strip_prefix("at ").and_then(|place| place.split_once(": ")).map_or(line, |(_, reason)| reason)
}

/// A grammar, and how far the model has come in it.
pub(super) struct Progress {
    grammar: String,
    tokens: Vec<u32>,
    matcher: Matcher,
    mask: SimpleVob,
}

impl Progress {
    /// Some faults of a grammar show only when a mask is made, so the first is made here.
    pub fn new(compiler: &Compiler, grammar: String) -> Result<Self, String> {
        let (matcher, mask) = compiler.replay(&grammar, &[])?;
        Ok(Self { grammar, tokens: Vec::new(), matcher, mask })
    }

    pub fn allowed(&self) -> &[u32] {
        self.mask.as_slice()
    }

    /// How much text it has taken.
    pub fn bytes(&self, compiler: &Compiler) -> usize {
        compiler.bytes(&self.tokens)
    }

    /// Takes a token. True if nothing can follow it.
    pub fn advance(&mut self, compiler: &Compiler, token: u32) -> Result<bool, String> {
        self.tokens.push(token);
        match self.matcher.consume_token(token).and_then(|()| self.matcher.compute_mask_or_eos()) {
            Ok(mask) => self.mask = mask,
            Err(_) => (self.matcher, self.mask) = compiler.replay(&self.grammar, &self.tokens)?,
        }
        Ok(self.matcher.is_stopped())
    }

    /// Goes on under another grammar, which must allow the tokens so far. True if nothing can follow them.
    pub fn switch(&mut self, compiler: &Compiler, grammar: String) -> Result<bool, String> {
        (self.matcher, self.mask) = compiler.replay(&grammar, &self.tokens)?;
        self.grammar = grammar;
        Ok(self.matcher.is_stopped())
    }
}

struct Vocabulary(TokTrie);

impl Vocabulary {
    fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        let (size, ends) = (tokenizer.vocabulary() as u32, tokenizer.end_tokens());
        // Marked tokens match no text.
        let is_text = |token| tokenizer.text(token) == tokenizer.spelling(token) && !ends.contains(&token);
        let mark = |token| if is_text(token) { &[][..] } else { &[TokTrie::SPECIAL_TOKEN_MARKER] };
        let words: Vec<_> = (0..size).map(|token| [mark(token), tokenizer.spelling(token)].concat()).collect();
        let &end = ends.first().ok_or_else(|| Error::Vocabulary("no token ends a turn".into()))?;
        Ok(Self(TokTrie::from(&TokRxInfo::new(size, end), &words).with_eos_tokens(ends)))
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// The model chooses how to spell even the text that it must write, since it knows what will follow.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}
