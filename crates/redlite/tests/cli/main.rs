//! The binary, as users run it, on tiny models with random weights.

mod answers;
mod chat;
mod errors;
mod extras;
mod llama;
mod pictures;
mod serve;
mod tools;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use redlite_synth::{Size, Spec, TempModel};
use serde_json::Value;

/// Too small to be quantized, so it is quick even unoptimised.
fn micro() -> Spec {
    Spec { size: Size::MICRO, ..Spec::qwen3next() }
}

fn both_architectures() -> [TempModel; 2] {
    [micro().temp(), Spec { size: Size::MICRO, ..Spec::granitemoe() }.temp()]
}

fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_redlite"));
    // With no CUDA device in sight, a build with that backend refuses it as one without does.
    command.env("CUDA_VISIBLE_DEVICES", "");
    command.args(args).env_remove("REDLITE_LOG").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A finished command.
struct Ran {
    status: Option<i32>,
    out: String,
    log: String,
}

fn redlite(args: &[&str], input: impl AsRef<[u8]>) -> Ran {
    let mut child = command(args).spawn().unwrap();
    // It may leave without reading.
    child.stdin.take().unwrap().write_all(input.as_ref()).ok();
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    Ran { status: status.code(), out: String::from_utf8(stdout).unwrap(), log: String::from_utf8(stderr).unwrap() }
}

/// Runs a command on a model. Tests run side by side, so each has one thread.
fn on(model: &Path, name: &str, args: &[&str], input: impl AsRef<[u8]>) -> Ran {
    redlite(&[&[name, utf8(model), "--threads", "1"], args].concat(), input)
}

fn utf8(path: &Path) -> &str {
    path.to_str().unwrap()
}

impl Ran {
    #[track_caller]
    fn ok(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.log);
        self
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.ok().out).unwrap()
    }

    /// It failed with one line, which has all of these in it.
    #[track_caller]
    fn refused(self, words: &[&str]) -> String {
        assert_eq!((self.status, self.out.as_str(), self.log.lines().count()), (Some(1), "", 1), "{}", self.log);
        assert!(self.log.starts_with("error: ") && words.iter().all(|word| self.log.contains(word)), "{}", self.log);
        self.log
    }
}

/// The JSON of a greedy answer of up to 24 tokens.
#[track_caller]
fn greedy(model: &Path, args: &[&str], input: impl AsRef<[u8]>) -> Value {
    on(model, "run", &[&["--json", "--exact", "--temperature", "0", "--max-tokens", "24"], args].concat(), input).json()
}
