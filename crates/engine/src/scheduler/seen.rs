//! The embeddings that a sequence holds: those of the pictures which it is about to run.

use std::collections::VecDeque;
use std::rc::Rc;

use redlite_backend::Placed;

use super::task::Task;
use crate::vision::Embeddings;

pub struct Seen {
    /// The task's pictures that it no longer needs.
    passed: usize,
    /// Those that follow.
    held: VecDeque<Rc<Embeddings>>,
}

impl Seen {
    /// For a task whose tokens before `position` need no embeddings.
    pub fn after(task: &Task, position: usize) -> Self {
        Self { passed: task.pictures.partition_point(|(picture, _)| picture.end() <= position), held: VecDeque::new() }
    }

    /// Of the pictures that it has passed or holds.
    pub fn count(&self) -> usize {
        self.passed + self.held.len()
    }

    pub fn push(&mut self, next: Rc<Embeddings>) {
        self.held.push_back(next);
    }

    /// Drops those that end by `position`.
    pub fn pass(&mut self, task: &Task, position: usize) {
        while task.pictures.get(self.passed).is_some_and(|(picture, _)| picture.end() <= position) {
            self.held.pop_front();
            self.passed += 1;
        }
    }

    /// All of the task's pictures, for a span. A backend works out every position from them, so none is ever stored.
    pub fn placed(&self, task: &Task) -> Vec<Placed<'_>> {
        let held = |index: usize| Some(&self.held.get(index.checked_sub(self.passed)?)?.values[..]);
        let pictures = task.pictures.iter().map(|(picture, _)| (picture.start, picture.grid)).enumerate();
        pictures
            .map(|(index, (start, grid))| Placed { start, grid, embeddings: held(index).unwrap_or_default() })
            .collect()
    }
}
