//! The CUDA backend against the oracle. Without a GPU each test says so and passes, unless `REDLITE_REQUIRE_GPU`
//! is set.

mod cache;
mod ceiling;
mod compiler;
mod conformance;
mod dense;
mod drafts;
mod families;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod faults;
mod range;
mod sampling;
mod split;

use std::io::Write;

use redlite_backend::{Inspect, Options};
use redlite_cuda::Restrictions;
use redlite_model::Model;

/// With one multiprocessor even tiny models take the launches of large ones.
const SMALL_GPU: Restrictions = Restrictions { multiprocessors: Some(1), older: true, ..WHOLE_GPU };
const WHOLE_GPU: Restrictions =
    Restrictions { multiprocessors: None, older: false, integrated: false, most_pinned: None };
const NO_PINNING: Restrictions = Restrictions { most_pinned: Some(0), ..WHOLE_GPU };

fn no_gpu() -> bool {
    let Err(why) = redlite_cuda::device() else { return false };
    assert!(std::env::var_os("REDLITE_REQUIRE_GPU").is_none(), "{why}");
    // The test harness would hide what `eprintln!` writes.
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    true
}

fn options(exact: bool) -> Options {
    Options { exact, ..Options::new(2, 2 << 30) }
}

fn load(restrictions: Restrictions, model: &Model, options: &Options) -> Box<dyn Inspect> {
    redlite_cuda::load_with(restrictions, model, options, &|_, _| ()).unwrap()
}
