//! What kernels run on.

use redlite_backend::Options;

use crate::pool::ThreadPool;
use crate::simd::Isa;

/// The threads, their instructions, and the precision that was asked for.
pub(crate) struct Machine {
    pub pool: ThreadPool,
    pub isa: Isa,
    /// Whether inputs, keys and values stay in single precision.
    pub exact: bool,
}

impl Machine {
    pub fn new(isa: Isa, options: &Options) -> Self {
        Self { pool: ThreadPool::new(options.threads), isa, exact: options.exact }
    }
}
