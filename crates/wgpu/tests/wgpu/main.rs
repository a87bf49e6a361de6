//! The wgpu backend against the oracle. Any Vulkan or Metal device will do, a software one too.
//!
//! A software GPU takes minutes to compile the kernels of every format, so those tests are ignored by default.

mod conversations;
mod faults;
mod features;
mod formats;
mod metal;
mod models;
mod plans;
mod streaming;

use std::io::Write;

use redlite_backend::{Backend, Options};
use redlite_engine::{Feed, for_each_logits};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_synth::{Mix, Size, Spec, TempModel};
use redlite_verify::parity::Check;
use redlite_wgpu::{Hardware, Wgpu};

/// Whether there is no device, which is said past the harness's capture. With `REDLITE_REQUIRE_GPU` it is a failure.
fn skipped() -> bool {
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

fn open(spec: &Spec) -> (TempModel, Model) {
    let file = spec.temp();
    let model = Model::open(file.path()).unwrap();
    (file, model)
}

/// A layer of each kind, with the fewest kernels to compile.
fn micro() -> Spec {
    Spec { size: Size::MICRO, mix: Mix::All(BlockType::Q8_0), ..Spec::qwen3next() }
}

fn load(model: &Model, options: &Options) -> Wgpu {
    load_as(|found| found, model, options)
}

fn load_as(adjust: impl FnOnce(Hardware) -> Hardware, model: &Model, options: &Options) -> Wgpu {
    Wgpu::load(adjust, model, options, &|_, _| ()).unwrap()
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

/// Every token's logits from a fresh conversation, `chunk` tokens to a step.
fn logits(backend: &mut dyn Backend, model: &Model, tokens: &[u32], chunk: usize) -> redlite_engine::Result<Vec<f32>> {
    let (feed, mut all) = (Feed { tokens, chunk: Some(chunk), first_output: 0, mtp: false }, Vec::new());
    let keep = |_, row: &[f32]| {
        all.extend(row);
        Ok(())
    };
    for_each_logits(model, backend, feed, keep).map(|()| all)
}

/// ‖found − truth‖ / ‖truth‖.
fn error<T: Copy + Into<f64>>(found: &[f32], truth: &[T]) -> f64 {
    assert_eq!(found.len(), truth.len());
    let wrong: f64 = found.iter().zip(truth).map(|(&a, &b)| (f64::from(a) - b.into()).powi(2)).sum();
    (wrong / truth.iter().map(|&b| b.into().powi(2)).sum::<f64>()).sqrt()
}
