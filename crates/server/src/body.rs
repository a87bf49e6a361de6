//! Shares out the server's memory, so that requests cannot take what the plan gave to the model.
//!
//! A request takes a share to read its body, a larger one to prepare it, and a third until it has been answered.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use redlite_backend::Bytes;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::cost;
use crate::failure::Failure;

/// Of a body, and of all that are being read. A full context of 262,144 tokens is about 1 MiB of text.
pub const MAX_BYTES: usize = 8 << 20;
/// For the bodies that are being prepared. One of the largest fits, and so does a full context as token ids.
pub const PREPARING_BYTES: usize = 72 << 20;
/// For requests that are waiting or running: 40 prompts of 100,000 tokens.
pub const KEPT_BYTES: usize = 16 << 20;
/// A body this small costs no more than its connection's buffer, so it is read without waiting.
const SMALL_BYTES: usize = 256 << 10;
/// After preparing a body that costs this much, the allocator is told to give the memory back.
const WORTH_TRIMMING: usize = 4 << 20;
/// A client that stalls gives its share back after this long.
const READ_TIME: Duration = Duration::from_secs(30);

pub struct Bodies {
    reading: Arc<Semaphore>,
    preparing: Arc<Semaphore>,
    kept: Arc<Semaphore>,
}

impl Default for Bodies {
    fn default() -> Self {
        let [reading, preparing, kept] = [MAX_BYTES, PREPARING_BYTES, KEPT_BYTES].map(Semaphore::new).map(Arc::new);
        Self { reading, preparing, kept }
    }
}

/// A body, which holds its shares of memory until it is dropped.
pub struct Received {
    bytes: Vec<u8>,
    cost: usize,
    _shares: [Option<OwnedSemaphorePermit>; 2],
}

impl Bodies {
    /// Reads a body, and waits until there is memory to prepare it.
    pub async fn read(&self, body: Body) -> Result<Received, Failure> {
        let size = body.size_hint().upper().map_or(MAX_BYTES, |size| size.min(MAX_BYTES as u64) as usize);
        let share =
            if size > SMALL_BYTES { self.reading.clone().acquire_many_owned(size as u32).await.ok() } else { None };
        let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
        // The excess is read and dropped, since most clients see no response until they have sent everything.
        let read = tokio::time::timeout(READ_TIME, async {
            while let Some(chunk) = chunks.next().await {
                let chunk = chunk.map_err(|error| Failure::invalid(format!("the body could not be read: {error}")))?;
                length += chunk.len();
                bytes.extend_from_slice(if length <= MAX_BYTES { &chunk } else { &[] });
            }
            Ok::<_, Failure>(())
        });
        let read = read.await;
        if length > MAX_BYTES {
            return Err(too_large(format!("the body is larger than {} MiB", MAX_BYTES >> 20)));
        }
        read.map_err(|_| {
            Failure::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {READ_TIME:?} to send"))
        })??;
        // The bytes of a large body take milliseconds to go through, which would hold up every stream's tokens.
        let measure = move || cost::to_prepare(&bytes).map(|cost| (cost, bytes));
        let (cost, bytes) = if length > SMALL_BYTES { tokio::task::spawn_blocking(measure).await? } else { measure() }?;
        fits("read", cost, PREPARING_BYTES, "send less text or fewer JSON values")?;
        let preparing = self.preparing.clone().acquire_many_owned(cost as u32).await.ok();
        Ok(Received { bytes, cost, _shares: [share, preparing] })
    }

    /// A share that lasts until a request has been answered. That can take minutes, so nobody waits for one.
    pub fn keep(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
        fits("answer", bytes, KEPT_BYTES, "ask for fewer choices, or send a smaller schema or fewer tools")?;
        self.kept.clone().try_acquire_many_owned(bytes as u32).map_err(|_| {
            Failure::new(StatusCode::TOO_MANY_REQUESTS, "other large requests fill the queue; try again shortly")
        })
    }
}

fn fits(verb: &str, bytes: usize, most: usize, advice: &str) -> Result<(), Failure> {
    if bytes <= most {
        return Ok(());
    }
    let [bytes, most] = [bytes, most].map(|bytes| Bytes(bytes as u64));
    Err(too_large(format!("this request would take {bytes} to {verb}, above the limit of {most}; {advice}")))
}

fn too_large(message: String) -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

impl Received {
    /// Gives up the bytes, but keeps the shares for what is made of them.
    pub fn parse(&mut self) -> Result<Value, Failure> {
        let bytes = std::mem::take(&mut self.bytes);
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
            Ok(object @ Value::Object(_)) => Ok(object),
            Ok(_) => Err(Failure::invalid("the body must be a JSON object")),
            Err(error) => Err(Failure::invalid(format!("the body is not valid JSON: {error}"))),
        }
    }
}

impl Drop for Received {
    /// glibc keeps small freed blocks for the thread that had them, so each thread would come to hold a whole share.
    fn drop(&mut self) {
        if self.cost >= WORTH_TRIMMING {
            #[cfg(all(target_os = "linux", target_env = "gnu"))]
            // SAFETY: it takes only an integer, and releases free pages under the allocator's own locks.
            unsafe {
                libc::malloc_trim(0);
            }
        }
    }
}
