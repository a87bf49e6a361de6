//! Takes an answer from one grammar to the next.

use std::sync::Arc;

use redlite_engine::{Constraint, ConstraintError};

use super::calls::Calls;
use super::compiler::{Compiler, Progress};
use super::lark::Lark;
use crate::Dialect;
use crate::markup::{FUNCTION, THINK, THINK_END};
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
}

impl Guide {
    /// The grammar of the arguments that come next, if some do.
    fn arguments(&self) -> Option<Result<Progress, String>> {
        let calls = self.calls.as_ref()?;
        Some(calls.arguments(&self.compiler, calls.named_by(&self.tail)?))
    }

    /// The grammar of a call that the model has just opened, if it has.
    fn opened(&self) -> Option<Result<Progress, String>> {
        let calls = self.calls.as_ref()?;
        let mut openers = calls.dialect.openers().iter().filter(|&&opener| opener != FUNCTION);
        if !openers.any(|opener| self.tail.trim_ascii_end().ends_with(opener.as_bytes())) {
            // A function's tag opens a call even with no other tag before it.
            return (calls.dialect == Dialect::Xml).then(|| self.arguments())?;
        }
        let mut lark = Lark::default();
        let start = calls.after_opener(&mut lark);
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
        let next = match &mut self.stage {
            Stage::Free { in_reasoning } => {
                let wrote = |tag: &str| self.tail.trim_ascii_end().ends_with(tag.as_bytes());
                *in_reasoning = wrote(THINK) || *in_reasoning && !wrote(THINK_END);
                if *in_reasoning { None } else { self.opened() }
            }
            Stage::Bound(progress) => {
                // A tool's schema can lead to a dead end, or past the matcher's limits. The call goes on without it.
                let finished = progress.advance(&self.compiler, token).or_else(|error| {
                    let looser = self.calls.as_ref().map(|calls| calls.any_arguments(&self.compiler));
                    looser.and_then(|grammar| progress.switch(&self.compiler, grammar).ok()).ok_or(error)
                })?;
                if !finished {
                    return Ok(false);
                }
                // The finished matcher is freed before the next is made.
                self.stage = Stage::Free { in_reasoning: false };
                let Some(next) = self.arguments() else { return Ok(true) };
                Some(next)
            }
        };
        if let Some(next) = next {
            self.stage = Stage::Bound(Box::new(next?));
        }
        Ok(false)
    }
}
