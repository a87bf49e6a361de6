//! The backends of this build, and the choice among them.

use redlite_backend::{Device, Inspect, MOST_STEP_TOKENS, Options, Plan, Progress, Split};
use redlite_model::Model;

use crate::mtp::Head;
use crate::settings::tokens_aside;
use crate::{Error, Resources, Result, Speed, contest, estimate, host};

type Open = fn() -> redlite_backend::Result<Box<dyn Device>>;

/// A backend crate's entry points.
struct Entry {
    name: &'static str,
    plan: fn(&Model, &Options) -> redlite_backend::Result<Plan>,
    /// Loads the fastest kernels.
    load: fn(&Model, &Options, Progress) -> redlite_backend::Result<Box<dyn Inspect>>,
    /// Opens its GPU, whose kernels must pass a trial before they are used.
    open: Option<Open>,
    /// Refuses if it would only imitate a device.
    real: fn() -> redlite_backend::Result<()>,
    /// Refuses if it would be slower than those after it. False if only a timing can tell.
    worthwhile: fn(&Model, &Options) -> redlite_backend::Result<bool>,
}

const CPU: Entry = Entry {
    name: "cpu",
    plan: redlite_cpu::plan,
    load: redlite_cpu::load,
    open: None,
    real: || Ok(()),
    worthwhile: |_, _| Ok(true),
};

/// The fastest first.
const BACKENDS: &[Entry] = &[
    #[cfg(feature = "cuda")]
    Entry { name: "cuda", plan: redlite_cuda::plan, load: redlite_cuda::load, open: Some(redlite_cuda::open), ..CPU },
    Entry {
        name: "wgpu",
        plan: redlite_wgpu::plan,
        load: redlite_wgpu::load,
        open: Some(redlite_wgpu::open),
        real: || redlite_wgpu::real_hardware().map(drop),
        worthwhile: redlite_wgpu::recommend,
    },
    CPU,
];

/// The program's code, its threads' stacks, the tokens of prompts and of kept conversations, and the allocator's slack.
const RESERVED_BASE: u64 = 40 << 20;
/// The vocabulary as the file's header has it, and as the tokenizer does.
const RESERVED_PER_TOKEN: u64 = 192;

/// The backends of this build, the fastest first.
pub fn backend_names() -> impl Iterator<Item = &'static str> {
    BACKENDS.iter().map(|entry| entry.name)
}

/// Refuses if a backend would run on a software imitation of its device, which it does only when asked for by name.
pub fn check_real_device(backend: &str) -> Result<()> {
    Ok(BACKENDS.iter().filter(|entry| entry.name == backend).try_for_each(|entry| (entry.real)())?)
}

fn names() -> String {
    BACKENDS.iter().fold("auto".to_owned(), |names, entry| names + ", " + entry.name)
}

/// Where the memory would go for `streams` conversations at once. No weights are read, unless an integrated GPU has
/// yet to be timed against the CPU.
pub fn plan(model: &Model, resources: &Resources, streams: usize) -> Result<Plan> {
    let options = options(model, resources, streams)?;
    first_that_runs(model, &options, resources, |entry| (entry.plan)(model, &options))
}

/// Measures for a few seconds. `plan` is what [`plan`] gives for the same model and resources.
pub fn estimate_speed(model: &Model, resources: &Resources, plan: &Plan) -> Result<Speed> {
    estimate::measure(model, resources, plan, load_backend)
}

/// Loads a bare backend with room for `streams` conversations. [`Engine::load`](crate::Engine::load) is the way
/// to generate; this is for checks that drive the kernels themselves.
///
/// A GPU's kernels are first compared with the oracle, unless they have passed before.
pub fn load_backend(
    model: &Model,
    resources: &Resources,
    streams: usize,
    progress: Progress,
) -> Result<Box<dyn Inspect>> {
    let (options, folder) = (options(model, resources, streams)?, redlite_trial::default_folder());
    // The trial's bounds are for the GPU's own arithmetic.
    first_that_runs(model, &options, resources, |entry| match entry.open.filter(|_| options.split != Split::Even) {
        Some(open) => redlite_trial::load(open()?.as_mut(), model, &options, progress, folder.as_deref()),
        None => (entry.load)(model, &options, progress),
    })
}

/// [`load_backend`] with the fastest kernels, whether they work or not, for a caller that checks them itself.
pub fn load_unchecked(
    model: &Model,
    resources: &Resources,
    streams: usize,
    progress: Progress,
) -> Result<Box<dyn Inspect>> {
    let options = options(model, resources, streams)?;
    first_that_runs(model, &options, resources, |entry| (entry.load)(model, &options, progress))
}

/// The host memory that the engine keeps from a backend for itself.
pub(crate) fn own_bytes(model: &Model, streams: usize) -> u64 {
    RESERVED_BASE
        + RESERVED_PER_TOKEN * model.shape.vocab as u64
        + Head::host_bytes(model, streams)
        + (tokens_aside(MOST_STEP_TOKENS, streams) * model.shape.residual_width() * size_of::<f32>()) as u64
}

fn options(model: &Model, resources: &Resources, streams: usize) -> Result<Options> {
    let &Resources { threads, memory, vram, cache, context, exact, kv8, reserved, split, link, .. } = resources;
    Ok(Options {
        threads: threads.unwrap_or_else(host::default_threads),
        memory: host::budget(memory)?,
        reserved: own_bytes(model, streams) + reserved,
        vram,
        cache,
        context,
        streams,
        exact,
        kv8,
        split,
        link,
    })
}

/// Refuses if a backend would be slower than those after it.
fn check_worth(entry: &Entry, model: &Model, options: &Options, resources: &Resources) -> redlite_backend::Result<()> {
    let (false, Some(open)) = ((entry.worthwhile)(model, options)?, entry.open) else { return Ok(()) };
    if !model.file.has_weights() {
        let reason = "it cannot be timed against the CPU until the model is downloaded".into();
        return Err(redlite_backend::Error::Unavailable { backend: entry.name, reason });
    }
    let time = |name: &str| {
        let resources = Resources { backend: Some(name.into()), ..resources.clone() };
        estimate_speed(model, &resources, &plan(model, &resources, 1)?)
    };
    let (identity, folder) = (open()?.identity(), redlite_trial::default_folder());
    let outcome = contest::hold((entry.name, &identity), (model, resources), folder.as_deref(), time);
    outcome.map_err(|reason| redlite_backend::Error::Unavailable { backend: entry.name, reason })
}

/// Tries the backend that was asked for, or each in turn, saying why one is passed over.
fn first_that_runs<T>(
    model: &Model,
    options: &Options,
    resources: &Resources,
    attempt: impl Fn(&Entry) -> redlite_backend::Result<T>,
) -> Result<T> {
    let asked = resources.backend.as_deref();
    let mut entries = BACKENDS.iter().filter(|entry| asked.is_none_or(|name| name == entry.name)).peekable();
    while let Some(entry) = entries.next() {
        let chosen = if asked.is_some() { Ok(()) } else { check_worth(entry, model, options, resources) };
        match chosen.and_then(|()| attempt(entry)) {
            Err(error @ redlite_backend::Error::Device { .. }) if entries.peek().is_some() => {
                tracing::warn!("not using {}: {error}", entry.name);
            }
            // Most machines have no GPU, and their users need not hear so at every start.
            Err(error) if entries.peek().is_some() && (entry.real)().is_err() => {
                tracing::debug!("not using {}: {error}", entry.name);
            }
            Err(error) if entries.peek().is_some() && !matches!(error, redlite_backend::Error::File(_)) => {
                tracing::info!("not using {}: {error}", entry.name);
            }
            outcome => return Ok(outcome?),
        }
    }
    Err(Error::NoSuchBackend { name: asked.unwrap_or("usable").to_owned(), names: names() })
}
