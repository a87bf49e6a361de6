//! Keeps an unknown GPU from giving wrong text.
//!
//! The first time that a binary meets a device, a driver and a kind of model, [`load`] has the loaded backend run the
//! kernels that the model needs, and compares them with the oracle. If they fail it tries plainer ones. Each result is
//! remembered.

mod compare;
mod difference;
mod judge;
mod needs;
mod record;
pub mod seeded;
mod tower;
pub mod transfer;
mod truth;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Instant;

use redlite_backend::{Device, Error, Inspect, Kernels, Options, Progress, Result};
use redlite_model::Model;

pub use compare::compare;
pub use difference::{Difference, Limit, SCORE_ROUNDING, Vectors, added, choice, indexer_leeway, rms, rows, shortfall};
pub use judge::Finding;
pub use record::default_folder;

use crate::needs::Needs;
use crate::record::{Event, Record};

/// Loads a model with the fastest of a device's kernels that agree with the oracle. Results are kept in `folder`.
///
/// If some were passed over, it says why in one line: a warning, or an [`Error::Device`] when none is left.
pub fn load(
    device: &mut dyn Device,
    model: &Model,
    options: &Options,
    progress: Progress,
    folder: Option<&Path>,
) -> Result<Box<dyn Inspect>> {
    let (identity, needs) = (device.identity(), Needs::of(model).describe(model, options));
    let mut failures: Vec<(&str, String)> = Vec::new();
    for (number, kernels) in device.kernels(options).into_iter().enumerate() {
        let key = format!("{} on {identity}\n{}\n{needs}", device.backend(), kernels.name);
        let mut record = Record::open(folder, &key, model.file.path());
        let outcome = match record.failure() {
            Some(reason) => Ok(Err(reason)),
            None => attempt(|| device.load(number, model, options, progress), model, options, &kernels, &mut record),
        };
        match outcome {
            Ok(Ok(backend)) if failures.is_empty() => return Ok(backend),
            Ok(Ok(backend)) => {
                let (name, line) = (device.backend(), report(&identity, model, &failures, folder));
                tracing::warn!("{name} uses {}, which may be slower: {line}", kernels.name);
                return Ok(backend);
            }
            Ok(Err(reason)) => failures.push((kernels.name, reason)),
            Err(error) if failures.is_empty() || matches!(error, Error::File(_)) => return Err(error),
            Err(error) => failures.push((kernels.name, error.to_string())),
        }
    }
    Err(Error::Device { backend: device.backend(), reason: report(&identity, model, &failures, folder) })
}

/// What `time` gives for a model's file, or gave before under the same key. It is kept as the results of [`load`] are.
pub fn remembered<E>(
    folder: Option<&Path>,
    key: &str,
    model: &Model,
    time: impl FnOnce() -> std::result::Result<f64, E>,
) -> std::result::Result<f64, E> {
    let mut record = Record::open(folder, key, model.file.path());
    record.timing().map_or_else(|| time().inspect(|&timing| record.add(Event::Timed(timing))), Ok)
}

/// A backend that can be trusted, or what is wrong with its kernels. An error says nothing about them.
fn attempt(
    load: impl FnOnce() -> Result<Box<dyn Inspect>>,
    model: &Model,
    options: &Options,
    kernels: &Kernels,
    record: &mut Record,
) -> Result<std::result::Result<Box<dyn Inspect>, String>> {
    // A driver may compile kernels while they are loaded.
    let watch = record.is_untried().then(|| record.watch_for_crashes());
    let mut backend = load()?;
    drop(watch);
    let reach = Needs::reach(model, backend.plan());
    if record.has_passed(&reach) {
        return Ok(Ok(backend));
    }

    record.add(Event::Started);
    let (watch, start) = (record.watch_for_crashes(), Instant::now());
    let finding =
        catch_unwind(AssertUnwindSafe(|| compare(model, backend.as_mut(), options.kv_type(), kernels.byte_inputs)));
    drop(watch);
    let reason = match finding {
        Ok(Ok(Finding::Agrees { worst })) => {
            let seconds = start.elapsed().as_secs_f64();
            tracing::info!("checked the GPU's kernels in {seconds:.1} s: relative error up to {worst:.1e}");
            record.add(Event::Passed(&reach));
            return Ok(Ok(backend));
        }
        // The engine reports such weights when it meets them.
        Ok(Ok(Finding::DamagedWeights)) => {
            record.add(Event::Undecided);
            return Ok(Ok(backend));
        }
        Ok(Ok(Finding::Differs(reason)) | Err(Error::Unavailable { reason, .. })) => reason,
        // The cause may lie elsewhere, so it counts only as a check that did not end.
        Ok(Err(Error::Device { reason, .. })) => return Ok(Err(reason)),
        Ok(Err(error)) => {
            record.add(Event::Undecided);
            return Err(error);
        }
        Err(_) => "the check panicked".into(),
    };
    record.add(Event::Failed(&reason));
    Ok(Err(reason))
}

/// All that a bug report needs, in one line.
fn report(identity: &str, model: &Model, failures: &[(&str, String)], folder: Option<&Path>) -> String {
    use std::env::consts::{ARCH, OS};
    let failures: Vec<_> = failures.iter().map(|(kernels, reason)| format!("{kernels} failed ({reason})")).collect();
    let again = folder.map(|folder| format!("; to check again, delete {}", folder.display())).unwrap_or_default();
    let (version, architecture, failures) = (env!("CARGO_PKG_VERSION"), model.architecture, failures.join("; "));
    let line = format!("Red Lite {version} on {OS} {ARCH}, {identity}, {architecture}: {failures}; please report this");
    record::one_line(&line) + &again
}
