//! Takes an answer from one grammar to the next.

use std::sync::Arc;

use redlite_engine::{Constraint, ConstraintError};

use super::calls::Calls;
use super::compiler::{Compiler, Progress};
use super::lark::Lark;
use crate::Dialect;
use crate::harmony::{Header, Mark};
use crate::markup::{THINK, THINK_END};
use crate::request::MAX_NAME_BYTES;

/// Enough of the latest text to hold a tool's name and the markup around it.
const TAIL_BYTES: usize = MAX_NAME_BYTES + 64;

pub(super) enum Stage {
    /// With strict tools that need not be called, nothing is demanded until the model opens a call outside reasoning.
    Free {
        in_reasoning: bool,
    },
    Bound(Box<Progress>),
}

pub(super) struct Guide {
    pub compiler: Arc<Compiler>,
    pub calls: Option<Calls>,
    pub stage: Stage,
    pub tail: Vec<u8>,
    /// In Harmony this, and not `tail`, tells where the model is.
    pub header: Option<Header>,
}

impl Guide {
    /// The grammar of the arguments that come after a token, if some do.
    fn arguments(&self, token: u32) -> Option<Result<Progress, String>> {
        let calls = self.calls.as_ref()?;
        match &self.header {
            Some(_) if self.compiler.tokenizer.mark(token) != Some(Mark::Message) => None,
            Some(header) => calls.arguments(&self.compiler, &header.tool(calls.tools.names())?),
            None => calls.arguments(&self.compiler, calls.named_by(&self.tail)?),
        }
    }

    /// The grammar of a call that the model has opened with this token, if it has.
    fn opened(&self, token: u32) -> Option<Result<Progress, String>> {
        let calls = self.calls.as_ref()?;
        let mut openers = calls.dialect.openers().iter().filter(|&&opener| opener != calls.dialect.tags().function);
        let is_open = self.header.as_ref().is_some_and(Header::awaits_recipient)
            || openers.any(|opener| self.tail.trim_ascii_end().ends_with(opener.as_bytes()));
        if !is_open {
            // A function's tag opens a call even with no other tag before it, and a token may reach past an opener.
            return (!matches!(calls.dialect, Dialect::Json | Dialect::List)).then(|| self.arguments(token))?;
        }
        let mut lark = Lark::default();
        let start = calls.after_opener(&mut lark, &self.compiler);
        Some(Progress::new(&self.compiler, lark.finish(&start)))
    }
}

impl Constraint for Guide {
    fn allowed(&mut self) -> Result<Option<&[u32]>, ConstraintError> {
        Ok(if let Stage::Bound(progress) = &self.stage { Some(progress.allowed()) } else { None })
    }

    fn accept(&mut self, token: u32) -> Result<bool, ConstraintError> {
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        self.tail.extend(self.compiler.tokenizer.spelling(token));
        if let Some(header) = &mut self.header {
            match self.compiler.tokenizer.mark(token) {
                Some(mark) => header.push_mark(mark),
                None => drop(header.push_text(self.compiler.tokenizer.text(token))),
            }
        }
        let next = match &mut self.stage {
            Stage::Free { .. } if self.header.is_some() => self.opened(token),
            Stage::Free { in_reasoning } => {
                let wrote = |tag: &str| self.tail.trim_ascii_end().ends_with(tag.as_bytes());
                *in_reasoning = wrote(THINK) || *in_reasoning && !wrote(THINK_END);
                if *in_reasoning { None } else { self.opened(token) }
            }
            Stage::Bound(progress) => {
                // A tool's schema can lead to a dead end, or past the matcher's limits. The call goes on without it.
                let finished = progress.advance(&self.compiler, token).or_else(|error| {
                    let looser = self.calls.as_ref().map(|calls| calls.any_arguments(&self.compiler));
                    looser.and_then(|grammar| progress.switch(&self.compiler, grammar).ok()).ok_or(error)
                })?;
                // A name whose opener came under this same grammar is only quoted, in reasoning or in a value.
                let unmarked = self.calls.as_ref().filter(|calls| calls.dialect == Dialect::Glm);
                let name = unmarked.and_then(|calls| calls.named_by(&self.tail));
                if !finished && name.is_none_or(|name| progress.bytes(&self.compiler) > name.len()) {
                    return Ok(false);
                }
                // The finished matcher is freed before the next is made.
                self.stage = Stage::Free { in_reasoning: false };
                let Some(next) = self.arguments(token).or_else(|| self.opened(token)) else { return Ok(true) };
                Some(next)
            }
        };
        if let Some(next) = next {
            self.stage = Stage::Bound(Box::new(next?));
        }
        Ok(false)
    }
}
