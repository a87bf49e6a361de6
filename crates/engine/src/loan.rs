//! Host memory that the expert cache gives up for a while, so that what is seldom needed takes no room for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::pressure::LEAST_MOVE;
use crate::{Error, Result};

/// The account of an engine's loans.
#[derive(Debug)]
pub(crate) struct Lender {
    /// Half of what the plan leaves to experts and conversations.
    most: u64,
    lent: AtomicU64,
}

impl Lender {
    pub fn new(most: u64) -> Arc<Self> {
        Arc::new(Self { most, lent: AtomicU64::new(0) })
    }

    pub fn most(&self) -> u64 {
        self.most
    }

    /// What is lent now, in the steps by which a cache is worth resizing.
    pub fn lent(&self) -> u64 {
        self.lent.load(Relaxed) / LEAST_MOVE * LEAST_MOVE
    }

    pub fn lend(self: &Arc<Self>, bytes: u64) -> Result<Loan> {
        let with_it = |lent: u64| lent.checked_add(bytes).filter(|&sum| sum <= self.most);
        match self.lent.fetch_update(Relaxed, Relaxed, with_it) {
            Ok(_) => Ok(Loan { lender: self.clone(), bytes }),
            Err(_) if bytes > self.most => Err(Error::LoanTooLarge { bytes, most: self.most }),
            Err(_) => Err(Error::AllLent),
        }
    }
}

/// A part of the budget that the engine leaves to its holder. Dropping it gives that back.
#[derive(Debug)]
pub struct Loan {
    lender: Arc<Lender>,
    bytes: u64,
}

impl Loan {
    /// Gives back all but so many bytes.
    pub fn shrink_to(&mut self, bytes: u64) {
        let returned = self.bytes.saturating_sub(bytes);
        self.bytes -= returned;
        self.lender.lent.fetch_sub(returned, Relaxed);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
