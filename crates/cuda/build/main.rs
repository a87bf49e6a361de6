//! With the `cuda` feature, compiles each file of kernels to a fatbin.
//!
//! `NVCC` names the compiler. `REDLITE_CUDA_ARCHS`, such as `86` or `80,90`, narrows the GPUs to compile for.

#[allow(dead_code)]
#[path = "../src/abi.rs"]
mod abi;
mod header;
mod targets;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

/// The slowest to compile first.
const UNITS: [&str; 16] = [
    "gemv_batch",
    "gemv",
    "grouped_gemm",
    "gemm",
    "hyper",
    "attention",
    "indexer",
    "tower",
    "window",
    "delta",
    "delta_chunks",
    "rows",
    "cache",
    "ngrams",
    "routing",
    "sample",
];
/// These are compiled for compute capability 9.0 alone.
const HOPPER_UNITS: [&str; 1] = ["warpgroup_gemm"];

fn main() -> Result<(), String> {
    println!("cargo::rerun-if-changed=build");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut units = Vec::new();
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        println!("cargo::rerun-if-changed=kernels");
        units = compile_all(&out)?;
    }
    [("images.rs", false), ("hopper_images.rs", true)].into_iter().try_for_each(|(name, hopper)| {
        let listed = units.iter().filter(|unit| HOPPER_UNITS.contains(unit) == hopper);
        let images: String = listed.map(|unit| format!("&Aligned(*include_bytes!(\"{unit}.fatbin\")),")).collect();
        fs::write(out.join(name), format!("&[{images}]")).map_err(|error| error.to_string())
    })
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| {
        let program = command.get_program().display();
        format!("the cuda feature needs nvcc 12.1 or newer, on the PATH or named by NVCC; {program}: {error}")
    })?;
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    // On Windows, errors come on standard output.
    if output.status.success() { Ok(text) } else { Err(format!("{command:?} failed. {text}")) }
}

/// Gives the units that the build has.
fn compile_all(out: &Path) -> Result<Vec<&'static str>, String> {
    let installed = Some("/usr/local/cuda/bin/nvcc".to_owned()).filter(|path| Path::new(path).exists());
    let nvcc = setting("NVCC").or(installed).unwrap_or_else(|| "nvcc".into());
    let version = run(Command::new(&nvcc).arg("--version"))?;
    // A compiler that cannot list its targets is refused for its age.
    let known = run(Command::new(&nvcc).arg("--list-gpu-code")).unwrap_or_default();
    let targets = targets::options(&version, &known, setting("REDLITE_CUDA_ARCHS").as_deref())?;
    fs::write(out.join("abi.h"), header::text()).map_err(|error| error.to_string())?;

    // On Windows nvcc runs Microsoft's compiler, which is on the PATH only in a developer's prompt.
    let msvc = find_msvc_tools::find_tool(env::consts::ARCH, "cl.exe");
    let hopper = targets::for_hopper(&targets);
    let units: Vec<_> = HOPPER_UNITS.into_iter().filter(|_| !hopper.is_empty()).chain(UNITS).collect();
    let compile = |unit: &str| {
        let targets = if HOPPER_UNITS.contains(&unit) { &hopper } else { &targets };
        let mut hasher = DefaultHasher::new();
        (&version, targets).hash(&mut hasher);
        hash_source(&format!("{unit}.cu"), out, &mut hasher)?;
        let (image, stamp) = (out.join(format!("{unit}.fatbin")), out.join(format!("{unit}.hash")));
        let hash = hasher.finish().to_string();
        if fs::read_to_string(&stamp).is_ok_and(|old| old == hash) {
            return Ok(());
        }
        let mut command = Command::new(&nvcc);
        if let Some(msvc) = &msvc {
            // Its traditional preprocessor passes a macro's variable arguments on as one.
            command.envs(msvc.env().into_iter().cloned()).arg("-Xcompiler=/Zc:preprocessor,/utf-8");
        }
        command.args(["--fatbin", "-std=c++17", "-Xfatbin=-compress-all"]).args(targets).arg("-I").arg(out);
        run(command.arg("-o").arg(image).arg(format!("kernels/{unit}.cu")))?;
        fs::write(stamp, hash).map_err(|error| error.to_string())
    };
    let queue = Mutex::new(units.iter().copied());
    let next = || queue.lock().expect("no panic while it is held").next();
    let jobs = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    thread::scope(|scope| {
        let workers: Vec<_> =
            (0..jobs).map(|_| scope.spawn(|| std::iter::from_fn(next).try_for_each(compile))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a compiling thread panicked"))
    })?;
    Ok(units)
}

/// Hashes a file and all that it includes, so that a file of kernels is compiled again only when it has changed.
fn hash_source(name: &str, out: &Path, hasher: &mut DefaultHasher) -> Result<(), String> {
    let path = if name == "abi.h" { out } else { Path::new("kernels") }.join(name);
    let text = fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    text.hash(hasher);
    let mut included = text.lines().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"'));
    included.try_for_each(|name| hash_source(name, out, hasher))
}
