//! The CPU backend. Dense weights are resident; routed experts stream through a bounded cache.
//!
//! Each kernel is written once, over the instruction sets of [`Isa`].

// Kernels index several arrays of registers with one constant-bounded loop, which iterators would obscure.
#![allow(clippy::needless_range_loop)]

mod backend;
mod batch;
mod buffer;
mod executor;
mod flat;
mod formats;
mod grouped;
mod machine;
mod matmul;
mod ops;
mod pages;
mod plan;
mod pool;
mod rows;
mod scratch;
mod sheet;
mod simd;
mod slab;
mod tower;
mod weights;
mod workspace;

use redlite_backend::{Error, Inspect, Options, Plan, Progress, Result};
use redlite_model::Model;

pub use executor::{ExpertExecutor, ExpertJob};
pub use simd::Isa;

#[cfg(target_endian = "big")]
compile_error!("the kernels read little-endian blocks as they are stored");

/// The environment variable that names an instruction set to use in place of the fastest.
pub const ISA_VARIABLE: &str = "REDLITE_ISA";

/// How [`load`] would use memory, from the model's header alone.
pub fn plan(model: &Model, options: &Options) -> Result<Plan> {
    let isa = chosen_isa()?;
    plan::plan(model, options, isa, weights::Resident::planned_bytes(model, plan::worth_packing(model, options, isa)))
}

/// Loads the dense weights. Experts are read as they are needed.
pub fn load(model: &Model, options: &Options, progress: Progress) -> Result<Box<dyn Inspect>> {
    load_with(chosen_isa()?, model, options, progress)
}

/// [`load`], with the kernels of one instruction set.
pub fn load_with(isa: Isa, model: &Model, options: &Options, progress: Progress) -> Result<Box<dyn Inspect>> {
    Ok(Box::new(backend::Cpu::load(model, options, isa, progress)?))
}

/// The fastest instruction set, or the one that [`ISA_VARIABLE`] names.
pub fn chosen_isa() -> Result<Isa> {
    let (available, wanted) = (Isa::available(), std::env::var_os(ISA_VARIABLE).unwrap_or_default());
    available.iter().copied().find(|isa| wanted.is_empty() || wanted.eq_ignore_ascii_case(isa.name())).ok_or_else(
        || {
            let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
            let reason = format!("{ISA_VARIABLE} is {wanted:?}, but this processor has only {}", names.join(", "));
            Error::Unavailable { backend: "cpu", reason }
        },
    )
}
