//! The wgpu backend against the oracle. Any Vulkan or Metal device will do, a software one too.
//!
//! A software GPU takes minutes to compile the kernels of every format, so those tests are ignored by default.

mod bounds;
mod conformance;
mod conversations;
mod families;
mod faults;
mod formats;
mod metal;
mod models;
mod plans;
mod prompts;
mod sampling;
mod streaming;

use std::io::Write;
use std::sync::OnceLock;

use redlite_backend::{Backend, Error, Options, Span};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Mix, Size, Spec};
use redlite_verify::harness::{self, Conversation, error, logits};
use redlite_verify::parity::Check;
use redlite_wgpu::{Hardware, Wgpu};

type Edit = fn(&str, String) -> String;

/// Whether there is no device, which is said past the harness's capture. With `REDLITE_REQUIRE_GPU` it is a failure.
fn skipped() -> bool {
    // NVIDIA's driver can be loaded only so many times in one process, so an instance keeps it loaded.
    static DRIVER: OnceLock<wgpu::Instance> = OnceLock::new();
    DRIVER.get_or_init(wgpu::Instance::default);
    let Err(error) = redlite_wgpu::hardware() else { return false };
    assert!(std::env::var_os("REDLITE_REQUIRE_GPU").is_none(), "{error}");
    let notice = format!("SKIPPED {}: {error}\n", std::thread::current().name().unwrap_or_default());
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
    true
}

/// Whether the GPU has cooperative matrices. With `REDLITE_REQUIRE_MATRICES` it must.
fn has_matrices() -> bool {
    let found = redlite_wgpu::hardware().is_ok_and(|found| found.matrices.is_some());
    assert!(found || std::env::var_os("REDLITE_REQUIRE_MATRICES").is_none(), "the GPU has no cooperative matrices");
    found
}

fn options(exact: bool) -> Options {
    Options { exact, context: Some(512), ..Options::new(2, 2 << 30) }
}

fn open(spec: &Spec) -> Model {
    harness::open(&spec.draft()).unwrap()
}

/// A layer of each kind, with the fewest kernels to compile.
fn micro() -> Spec {
    Spec { size: Size::MICRO, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }
}

fn load(model: &Model, options: &Options) -> Wgpu {
    load_as(|found| found, model, options)
}

fn load_as(adjust: impl FnOnce(Hardware) -> Hardware, model: &Model, options: &Options) -> Wgpu {
    try_load(adjust, model, options).unwrap()
}

fn try_load(adjust: impl FnOnce(Hardware) -> Hardware, model: &Model, options: &Options) -> Result<Wgpu, Error> {
    let mut backend = Wgpu::load(adjust, model, options, &|_, _| ())?;
    if std::env::var_os("REDLITE_CHECK_BOUNDS").is_some() {
        bounds::check(&mut backend);
    }
    Ok(backend)
}

/// A card that can be given every expert in the host's memory.
fn pinning(found: Hardware) -> Hardware {
    Hardware { unified: false, host_memory: 1 << 30, ..found }
}

/// One whose kernels wait for the host. lavapipe ends a kernel's loops after 65,535 rounds in all.
fn polling(found: Hardware) -> Hardware {
    Hardware { polls: if found.polls > 0 { found.polls } else { 180 }, ..pinning(found) }
}

/// A GPU with packed integer dot products, whose prompts take those.
fn without_matrices(found: Hardware) -> Hardware {
    Hardware { integer_dots: true, matrices: None, ..found }
}

#[track_caller]
fn passes(check: Check, model: &Model, backend: &mut Wgpu) {
    let report = check.run(model, backend).unwrap();
    assert!(!report.rows.is_empty() && report.failure().is_none(), "{check:?}: {:?}", report.failure());
}

/// Records the first step of a conversation, with logits for its last token, and does not submit it.
fn record(backend: &mut Wgpu, model: &Model, tokens: &[u32]) {
    let conversation = Conversation::new(backend, tokens.len()).unwrap();
    record_span(backend, model, Span { outputs: 1, ..conversation.span(tokens) });
}

fn record_span(backend: &mut Wgpu, model: &Model, span: Span) {
    harness::begin(backend, &[span]).unwrap();
    backend.run(model.trunk()).unwrap();
    backend.head().unwrap();
}
