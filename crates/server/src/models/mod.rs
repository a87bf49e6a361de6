//! The models of a server: which one a request means, and which are in memory.

mod place;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use axum::http::StatusCode;
use redlite_engine::Loan;

use crate::failure::Failure;
use crate::model::Model;
use crate::totals::Totals;
use place::Place;
pub use place::{Lease, Load, LoadError, Presence};

/// A model that a server can load and unload.
pub struct Offer {
    /// What `/v1/models` calls it.
    pub name: String,
    /// Further names that a request may give.
    pub aliases: Vec<String>,
    /// Its context by the plan, which stands in if it is not loaded at the start.
    pub context: usize,
    /// Of the models that do, only one is loaded at a time. Each of the others has memory of its own.
    pub takes_turns: bool,
    /// Whether it has a vision tower.
    pub sees: bool,
    /// Loads it.
    pub load: Load,
}

/// When models are unloaded, and how many requests may wait for that.
#[derive(Clone, Copy, Debug)]
pub struct Switching {
    /// A model that has had no request for this long is unloaded.
    pub idle_unload: Option<Duration>,
    /// Requests that may wait for their model's turn. One more gets 429.
    pub most_waiting: usize,
}

/// The models of a server. Dropping it unloads them, and waits for their state to be written.
pub struct Models {
    entries: Vec<Entry>,
    keepers: Vec<(Arc<Place>, JoinHandle<()>)>,
}

pub struct Entry {
    pub name: String,
    aliases: Vec<String>,
    pub sees: bool,
    /// As it was when the model was first loaded, or else by the plan.
    context: usize,
    place: Arc<Place>,
    /// Its number among the models of that place.
    number: usize,
    most_waiting: usize,
}

impl Models {
    /// Loads all that can be in memory together, by preference the earlier. The first is for requests that name none.
    pub fn load(offers: Vec<Offer>, Switching { idle_unload, most_waiting }: Switching) -> Result<Self, LoadError> {
        let (mut entries, mut places, mut shared) = (Vec::new(), Vec::<(Arc<Place>, Vec<Load>)>::new(), None);
        for Offer { name, aliases, mut context, takes_turns, sees, mut load } in offers {
            let at = if takes_turns { *shared.get_or_insert(places.len()) } else { places.len() };
            if at == places.len() {
                let first = load()?;
                context = first.chat.engine().context();
                places.push((Place::new(first), Vec::new()));
            }
            let (place, loaders) = &mut places[at];
            let (place, number) = (place.clone(), loaders.len());
            entries.push(Entry { name, aliases, sees, context, place, number, most_waiting });
            loaders.push(load);
        }
        let keep = |(place, loaders): (Arc<Place>, _)| {
            (place.clone(), std::thread::spawn(move || place.keep(loaders, idle_unload)))
        };
        let models = Self { entries, keepers: places.into_iter().map(keep).collect() };
        if models.entries.is_empty() { Err("there is no model to serve".into()) } else { Ok(models) }
    }

    pub(crate) fn all(&self) -> &[Entry] {
        &self.entries
    }

    /// An exact name wins over an alias, and over one in another case.
    pub(crate) fn named(&self, name: &str) -> Result<&Entry, Failure> {
        let is_like =
            |entry: &&Entry| entry.aliases.iter().chain([&entry.name]).any(|own| own.eq_ignore_ascii_case(name));
        let found = self.entries.iter().find(|entry| entry.name == name).or_else(|| self.entries.iter().find(is_like));
        found.ok_or_else(|| {
            let names: Vec<_> = self.entries.iter().map(|entry| format!("{:?}", entry.name)).collect();
            Failure::new(StatusCode::NOT_FOUND, format!("there is no model {name:?}, only {}", names.join(", ")))
        })
    }

    /// Many clients insist on a name of their own, so an unknown one means the first.
    pub(crate) fn meant(&self, name: Option<&str>) -> &Entry {
        name.and_then(|name| self.named(name).ok()).unwrap_or(&self.entries[0])
    }

    /// They are to be held only for a moment.
    pub(crate) fn loaded(&self) -> impl Iterator<Item = Arc<Model>> {
        self.entries.iter().filter_map(|entry| entry.presence().loaded())
    }

    pub(crate) fn any_sees(&self) -> bool {
        self.entries.iter().any(|entry| entry.sees)
    }

    /// Memory from the first loaded model that can spare it. While none is loaded, there is room anyway.
    pub(crate) fn borrow(&self, bytes: usize) -> Result<Option<Loan>, Failure> {
        let mut outcome = Ok(None);
        for model in self.loaded() {
            outcome = model.chat.engine().borrow_ahead(bytes as u64).map(Some);
            if outcome.is_ok() {
                break;
            }
        }
        Ok(outcome.map_err(redlite_chat::Error::from)?)
    }

    /// Requests that wait for their model's turn.
    pub(crate) fn waiting(&self) -> usize {
        self.keepers.iter().map(|(place, _)| place.waiting()).sum()
    }

    pub(crate) fn totals(&self) -> Totals {
        self.keepers.iter().map(|(place, _)| place.totals()).fold(Totals::of_process(), Totals::join)
    }
}

/// One model, which stays loaded.
impl From<Model> for Models {
    fn from(model: Model) -> Self {
        let sees = model.chat.engine().sight().is_ok();
        let (name, context, mut model) = (model.name.clone(), model.chat.engine().context(), Some(model));
        let load: Load = Box::new(move || model.take().ok_or("it can be loaded only once".into()));
        let offer = Offer { name, aliases: Vec::new(), context, takes_turns: false, sees, load };
        Self::load(vec![offer], Switching { idle_unload: None, most_waiting: 0 }).expect("it is loaded already")
    }
}

impl Drop for Models {
    fn drop(&mut self) {
        self.keepers.iter().for_each(|(place, _)| place.close());
        self.keepers.drain(..).for_each(|(_, keeper)| drop(keeper.join()));
    }
}

impl Entry {
    pub fn presence(&self) -> Presence {
        self.place.presence(self.number)
    }

    pub fn context(&self) -> usize {
        self.presence().loaded().map_or(self.context, |model| model.chat.engine().context())
    }

    pub fn try_lease(&self) -> Option<Lease> {
        self.place.try_lease(self.number)
    }

    pub async fn lease(&self) -> Result<Lease, Failure> {
        self.place.lease(self.number, self.most_waiting).await
    }
}
