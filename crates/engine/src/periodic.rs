//! A thread that does something every so often.

use std::thread::{self, JoinHandle};
use std::time::Duration;

use flume::RecvTimeoutError;

/// Dropping it ends the thread.
pub struct Periodic {
    stop: flume::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Periodic {
    /// `tick` says how long to wait before it is called again.
    pub fn spawn(mut tick: impl FnMut() -> Duration + Send + 'static) -> Self {
        let (stop, stopped) = flume::unbounded();
        let run = move || while stopped.recv_timeout(tick()) == Err(RecvTimeoutError::Timeout) {};
        Self { stop, thread: Some(thread::spawn(run)) }
    }
}

impl Drop for Periodic {
    fn drop(&mut self) {
        self.stop.send(()).ok();
        self.thread.take().map(JoinHandle::join);
    }
}
