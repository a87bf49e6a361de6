//! The CPU backend against the oracle, with every instruction set that this processor has.

mod damage;
mod executor;
mod files;
mod memory;
mod models;
mod products;
mod same_bits;
mod skipping;

use redlite_backend::{Backend, Inspect, Options, PAGE_TOKENS, Snapshot, Span};
use redlite_cpu::Isa;
use redlite_model::Model;
use redlite_verify::conformance::{Bounds, Case, Subject};
use redlite_verify::harness::{self, Conversation, Rows, error};

redlite_verify::conformance_tests!(conforms);

fn conforms(case: Case) {
    if case == Case::Replay {
        let load = |model: &Model, options: &Options| redlite_cpu::load_with(fastest(), model, options, &|_, _| ());
        let subject =
            |kib: u64| Subject::new(&load, Options { cache: Some(kib << 10), ..options(true) }, Bounds::BYTES);
        return [1200, 3000, 6000].into_iter().for_each(|kib| subject(kib).assert(case));
    }
    for isa in Isa::available() {
        // These are long, and the other instruction sets would only repeat them more slowly.
        if isa.name() == fastest().name()
            || !matches!(
                case,
                Case::Wide
                    | Case::LongPrompt
                    | Case::FarPosition
                    | Case::Pressure
                    | Case::GptOss
                    | Case::Qwen4Exp
                    | Case::DeepSeek4
                    | Case::Glm5Next
                    | Case::Scales
            )
        {
            with_subject(isa, |subject| subject.assert(case));
        }
    }
}

fn with_subject(isa: Isa, check: impl FnOnce(&Subject)) {
    println!("on {}", isa.name());
    let load = |model: &Model, options: &Options| redlite_cpu::load_with(isa, model, options, &|_, _| ());
    check(&Subject::new(&load, options(false), Bounds::BYTES));
}

fn options(exact: bool) -> Options {
    Options { exact, ..Options::new(2, 1 << 30) }
}

fn load(isa: Isa, model: &Model, options: &Options) -> Box<dyn Inspect> {
    redlite_cpu::load_with(isa, model, options, &|_, _| ()).unwrap()
}

fn fastest() -> Isa {
    Isa::available()[0]
}

fn logits(backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> Rows {
    harness::logits(backend, model, tokens, chunk).unwrap()
}

/// The number of the block that ends the first layer, which is a mixture of experts if the model has any.
const FIRST_MOE: usize = 1;
