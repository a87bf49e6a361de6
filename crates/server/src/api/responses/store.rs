//! Recent conversations, for `previous_response_id`. They stay in memory only.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use redlite_chat::Message;

use crate::cost;

/// The oldest go when all together take more than this. It holds a dozen conversations of a full context.
pub const MAX_BYTES: usize = 16 << 20;

struct Entry {
    id: String,
    messages: Vec<Message>,
    bytes: usize,
}

#[derive(Default)]
struct Entries {
    oldest_first: VecDeque<Entry>,
    bytes: usize,
}

#[derive(Default)]
pub struct Store(Mutex<Entries>);

impl Store {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &str) -> Option<Vec<Message>> {
        self.entries().oldest_first.iter().rfind(|entry| entry.id == id).map(|entry| entry.messages.clone())
    }

    pub fn put(&self, id: String, messages: Vec<Message>) {
        let bytes = size_of::<Entry>() + cost::of_messages(&messages);
        let mut entries = self.entries();
        entries.oldest_first.push_back(Entry { id, messages, bytes });
        entries.bytes += bytes;
        while entries.bytes > MAX_BYTES {
            entries.bytes -= entries.oldest_first.pop_front().expect("the bytes are those of entries").bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use redlite_chat::Role;

    use super::*;

    #[test]
    fn the_oldest_go_first() {
        let store = Store::default();
        for id in ["a", "b", "c"] {
            store.put(id.into(), vec![Message::new(Role::User, id.repeat(MAX_BYTES / 3))]);
        }
        assert_eq!(["a", "b", "c"].map(|id| store.get(id).is_some()), [false, true, true]);
    }
}
