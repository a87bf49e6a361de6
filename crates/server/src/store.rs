//! Recent responses and their items, for `previous_response_id` and `item_reference`. They stay in memory only.
//!
//! Conversations form a tree in which a message is found by its content and all that came before it. So each turn
//! costs only what is new in it, whether the client names the previous response or sends everything again.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use redlite_chat::Message;

use crate::cost;
use crate::failure::Failure;

/// The least recently used go when all together take more than this. It holds a dozen full contexts.
pub const MAX_BYTES: usize = 16 << 20;
/// The tables' part of a message and of an id, with the room that they leave to grow into.
const PER_ENTRY: usize = 256;

/// A hash of a message and of its parent's key. Its seed is secret, so no client can aim at another's.
type Key = u64;

struct Node {
    message: Message,
    parent: Option<Key>,
    /// Its children, and the ids that end at it.
    holders: usize,
}

#[derive(Default)]
struct Tree {
    nodes: HashMap<Key, Node>,
    /// Each id's last message, and when it was last used.
    ids: HashMap<String, (Key, u64)>,
    by_use: BTreeMap<u64, String>,
    clock: u64,
    bytes: usize,
}

impl Tree {
    fn touch(&mut self, id: &str, last: Key) {
        self.clock += 1;
        if let Some((_, used)) = self.ids.insert(id.to_owned(), (last, self.clock)) {
            self.by_use.remove(&used);
        }
        self.by_use.insert(self.clock, id.to_owned());
    }

    fn hold(&mut self, key: Option<Key>) {
        key.and_then(|key| self.nodes.get_mut(&key)).into_iter().for_each(|node| node.holders += 1);
    }

    fn forget_oldest(&mut self) {
        let (_, id) = self.by_use.pop_first().expect("the bytes belong to some id");
        let mut next = self.ids.remove(&id).map(|(last, _)| last);
        self.bytes -= PER_ENTRY;
        while let Some(key) = next.take() {
            let node = self.nodes.get_mut(&key).expect("it is held");
            node.holders -= 1;
            if node.holders == 0 {
                self.bytes -= size(&node.message);
                next = node.parent;
                self.nodes.remove(&key);
            }
        }
    }
}

fn size(message: &Message) -> usize {
    PER_ENTRY + cost::of_message(message) + cost::of_files(message)
}

#[derive(Default)]
pub struct ResponseStore {
    tree: Mutex<Tree>,
    hasher: RandomState,
}

impl ResponseStore {
    fn tree(&self) -> MutexGuard<'_, Tree> {
        self.tree.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn bytes(&self) -> usize {
        self.tree().bytes
    }

    /// The messages of an id. `charge` is told their cost before they are copied, and may refuse it.
    pub fn get(
        &self,
        id: &str,
        charge: impl FnOnce(usize) -> Result<(), Failure>,
    ) -> Result<Option<Vec<Message>>, Failure> {
        let mut tree = self.tree();
        let Some(&(last, _)) = tree.ids.get(id) else { return Ok(None) };
        tree.touch(id, last);
        let nodes = std::iter::successors(tree.nodes.get(&last), |node| tree.nodes.get(&node.parent?));
        let messages: Vec<_> = nodes.map(|node| &node.message).collect();
        charge(messages.iter().copied().map(cost::to_recall).sum())?;
        Ok(Some(messages.into_iter().rev().cloned().collect()))
    }

    /// Keeps messages under a new id, unless they alone would push out most others.
    pub fn put(&self, id: &str, messages: &[Message]) {
        if messages.iter().map(size).sum::<usize>() > MAX_BYTES / 2 {
            return;
        }
        let (mut tree, mut parent) = (self.tree(), None);
        for message in messages {
            let Message { role, content, pictures, reasoning, calls, call_id } = message;
            let calls: Vec<_> = calls.iter().map(|call| (&call.id, &call.name, &call.arguments)).collect();
            let key = self.hasher.hash_one((parent, *role as u8, content, pictures, reasoning, calls, call_id));
            if !tree.nodes.contains_key(&key) {
                tree.hold(parent);
                tree.bytes += size(message);
                tree.nodes.insert(key, Node { message: message.clone(), parent, holders: 0 });
            }
            parent = Some(key);
        }
        let Some(last) = parent else { return };
        tree.hold(parent);
        tree.touch(id, last);
        tree.bytes += PER_ENTRY;
        while tree.bytes > MAX_BYTES {
            tree.forget_oldest();
        }
    }
}

#[cfg(test)]
mod tests {
    use redlite_chat::Role;

    use super::*;

    #[test]
    fn the_least_recently_used_go_first_and_leave_what_others_share() {
        let store = ResponseStore::default();
        let talk = |text: &str| ["shared", text].map(|text| Message::new(Role::User, text.repeat(MAX_BYTES / 24)));
        let get = |id| store.get(id, |_| Ok(())).unwrap();
        for id in ["aaaaa", "bbbbb", "ccccc", "ddddd"] {
            store.put(id, &talk(id));
            get("aaaaa");
        }
        assert!(get("bbbbb").is_none());
        assert!(["aaaaa", "ccccc", "ddddd"].into_iter().all(|id| get(id).unwrap() == talk(id)));
        let mut tree = store.tree();
        (0..3).for_each(|_| tree.forget_oldest());
        assert_eq!((tree.bytes, tree.nodes.len()), (0, 0));
    }
}
