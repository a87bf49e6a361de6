//! Whether a connection waits for its client or for us.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::time::Instant;

/// Since when the next move has been the client's. A full server closes the connection that has waited longest.
#[derive(Clone, Default)]
pub struct Peer(Arc<Mutex<Option<Instant>>>);

impl Peer {
    fn since(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn awaited_since(&self) -> Option<Instant> {
        *self.since()
    }

    /// It is the client's turn to send.
    pub fn await_from(&self, time: Instant) {
        *self.since() = Some(time);
    }

    /// It is our turn.
    pub fn serve(&self) {
        *self.since() = None;
    }

    /// A client that is still taking the end of a response is not idle.
    pub fn took_bytes(&self) {
        self.since().iter_mut().for_each(|since| *since = Instant::now());
    }
}
