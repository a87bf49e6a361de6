//! The first GPU, and its sets of kernels from the fastest to the plainest.

use std::sync::Arc;

use redlite_backend::{Device, Inspect, Kernels, Options, Progress, Result};
use redlite_model::Model;

use crate::backend::Cuda;
use crate::driver::{Gpu, Info};
use crate::{NAME, Restrictions};

/// One set of kernels.
#[derive(Clone, Copy, PartialEq)]
struct Variant {
    /// As [`Restrictions::older`].
    older: bool,
    exact: bool,
}

pub struct First {
    info: Info,
    /// Opening takes a while, so the first load uses this. A kernel that crashes spoils it, so no later load does.
    opened: Option<Arc<Gpu>>,
}

impl First {
    pub fn open() -> Result<Self> {
        Gpu::open(Restrictions::default()).map(|gpu| Self { info: gpu.info.clone(), opened: Some(gpu) })
    }

    fn variants(&self, options: &Options) -> Vec<Variant> {
        // Before 9.0 kernels never overlap.
        let fastest = Variant { older: false, exact: options.exact };
        let in_turn = Variant { older: self.info.capability >= (9, 0), ..fastest };
        let mut variants = vec![fastest, in_turn, Variant { exact: true, ..in_turn }];
        variants.dedup();
        variants
    }
}

impl Device for First {
    fn backend(&self) -> &'static str {
        NAME
    }

    fn identity(&self) -> String {
        let Info { name, capability: (major, minor), multiprocessors, driver, .. } = &self.info;
        format!("{name} (sm_{major}{minor}, {multiprocessors} multiprocessors), {driver}")
    }

    fn kernels(&self, options: &Options) -> Vec<Kernels> {
        let name = |Variant { older, exact }| match (exact, older) {
            (false, false) => "tensor-core kernels",
            (false, true) => "tensor-core kernels that do not overlap",
            (true, false) => "F32 kernels",
            (true, true) => "F32 kernels that do not overlap",
        };
        self.variants(options).into_iter().map(|variant| Kernels { name: name(variant), byte_inputs: false }).collect()
    }

    fn load(
        &mut self,
        kernels: usize,
        model: &Model,
        options: &Options,
        progress: Progress,
    ) -> Result<Box<dyn Inspect>> {
        let Variant { older, exact } = self.variants(options)[kernels];
        let opened = self.opened.take().filter(|_| !older);
        let gpu = opened.map_or_else(|| Gpu::open(Restrictions { older, ..Restrictions::default() }), Ok)?;
        Ok(Box::new(Cuda::load(gpu, model, &Options { exact, ..options.clone() }, progress)?))
    }
}
