//! Downloads as the terminal shows them: their size, a question before a large one, and progress.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use redlite_backend::Bytes;
use redlite_chat::Tokenizer;
use redlite_engine::Resources;
use redlite_gguf::Gguf;
use redlite_hub::{Check, Hub, Name, Observer, Offer, Remote, Settings, Stage};
use redlite_model::Model;

use crate::terminal;

/// Above Granite, which a new user's first command downloads, and below any large model.
const ASK_ABOVE: u64 = 4 << 30;

/// The Hub, as the environment sets it up.
pub fn hub() -> Result<Hub> {
    Ok(Hub::new(Settings::from_environment()?))
}

/// What a MODEL argument means. A file needs no home folder.
pub fn interpret(name: &str) -> Result<Name> {
    Ok(match hub().map_or_else(|_| Ok(Name::parse(name)), |hub| hub.interpret(name))? {
        Name::File(path) => Name::File(redlite_os::folder::expand_home(path)),
        remote => remote,
    })
}

/// The file of a MODEL argument, which is downloaded if need be, unless its headers show that it would not run within
/// these resources. With `wants_tower`, its `mmproj` file is downloaded with it.
pub fn resolve(name: &str, resources: &Resources, wants_tower: bool) -> Result<PathBuf> {
    match interpret(name)? {
        Name::File(path) => Ok(path),
        Name::Remote(remote) => {
            Ok(hub()?.checking(runs(Some(resources.clone()), wants_tower)).resolve(&remote, &Display::default())?)
        }
    }
}

/// A MODEL argument's open files or, if it is not downloaded, its headers.
pub fn inspect(name: &str) -> Result<Gguf> {
    match interpret(name)? {
        Name::File(path) => Ok(Gguf::open(path)?),
        Name::Remote(remote) => Ok(hub()?.inspect(&remote, &Display::default())?),
    }
}

/// Refuses what this program cannot run at all or, given resources, within them.
pub fn runs(resources: Option<Resources>, wants_tower: bool) -> Check {
    let check = move |file: Gguf| -> Result<bool> {
        let model = Model::describe(Arc::new(file))?;
        if let Err(error) = Tokenizer::new(model.file.metadata()) {
            bail!("{}: {error}", model.file.path().display());
        }
        if let Some(resources) = &resources {
            terminal::quietly(|| redlite_engine::plan(&model, resources, 1))?;
        }
        Ok(wants_tower && model.can_see())
    };
    Box::new(move |file| check(file).map_err(|error| error.to_string()))
}

/// A MODEL argument that must be a model on the Hub.
pub fn remote(name: &str) -> Result<Remote> {
    match Remote::parse(name).map_or_else(|| interpret(name), |remote| Ok(Name::Remote(remote)))? {
        Name::Remote(remote) => Ok(remote),
        Name::File(_) => bail!("{name}: is not a name on the Hub; give owner/repo[:QUANT] or a short name"),
    }
}

/// Shows a pull on standard error.
#[derive(Default)]
pub struct Display {
    approved: bool,
    bar: Mutex<Option<(Stage, ProgressBar)>>,
}

impl Display {
    /// With `approved`, it asks nothing.
    pub fn new(approved: bool) -> Self {
        Self { approved, ..Self::default() }
    }

    fn bar(&self) -> MutexGuard<'_, Option<(Stage, ProgressBar)>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Observer for Display {
    fn approve(&self, offer: &Offer) -> bool {
        self.bar().take();
        tracing::info!("{}: {} to download into {}", offer.name, Bytes(offer.bytes), offer.folder.display());
        // Without a terminal there is nobody to ask.
        self.approved || offer.bytes <= ASK_ABOVE || !io::stderr().is_terminal() || ask().unwrap_or(true)
    }

    fn progress(&self, stage: Stage, done: u64, total: u64) {
        let mut shown = self.bar();
        shown.take_if(|(earlier, _)| *earlier != stage);
        let (_, bar) = shown.get_or_insert_with(|| {
            let label = if stage == Stage::Converting { "Converting" } else { "Downloading" };
            (stage, terminal::byte_bar(label).with_position(done))
        });
        bar.set_length(total);
        bar.set_position(done);
    }

    fn waiting(&self, reason: &str) {
        self.bar().take();
        tracing::warn!("{reason}");
    }
}

/// Asks the terminal itself, since standard input may be the prompt.
fn ask() -> io::Result<bool> {
    let mut answer = String::new();
    let mut keyboard = BufReader::new(redlite_os::console::keyboard()?);
    write!(io::stderr(), "Download it? [y/N] ")?;
    Ok(keyboard.read_line(&mut answer).is_ok() && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
