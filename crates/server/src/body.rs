//! Reads bodies. Each is charged for the bytes that have come, so one that stalls keeps nobody else waiting.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use redlite_engine::Loan;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use crate::failure::Failure;
use crate::models::Models;
use crate::peer::Peer;

/// Of a body. A full context of 262,144 tokens is about 1 MiB of text.
pub const MAX_BYTES: usize = 8 << 20;
/// Where a model sees pictures. The memory beyond `MAX_BYTES` is borrowed, that much at a time.
const MAX_WITH_PICTURES: usize = 96 << 20;
const POOL_BYTES: usize = 4 << 20;
/// For all that are being read, or wait to be prepared.
pub const READING_BYTES: usize = POOL_BYTES + MAX_BYTES;
/// A body this small is counted with its connection.
const SMALL_BYTES: usize = 16 << 10;
/// A client that takes longer than `STALL` to send this much has stalled, and loses its share if others need it.
const STRIDE_BYTES: usize = 16 << 10;
const STALL: Duration = Duration::from_secs(1);

pub struct Bodies {
    pool: Semaphore,
    /// Bodies that are partly read could fill the pool and wait for each other, so one at a time may go on outside it.
    overflow: Semaphore,
    waiting: AtomicUsize,
}

impl Default for Bodies {
    fn default() -> Self {
        Self { pool: Semaphore::new(POOL_BYTES), overflow: Semaphore::new(1), waiting: AtomicUsize::new(0) }
    }
}

/// What a body holds until it is dropped.
#[derive(Default)]
pub struct Share<'a> {
    permit: Option<SemaphorePermit<'a>>,
    /// The length that the permit is good for.
    bytes: usize,
    /// One for each `MAX_BYTES` after the first.
    pub loans: Vec<Option<Loan>>,
}

impl Share<'_> {
    fn borrow_for(&mut self, length: usize, lender: &Models) -> Result<(), Failure> {
        while length > MAX_BYTES * (1 + self.loans.len()) {
            self.loans.push(lender.borrow(MAX_BYTES)?);
        }
        Ok(())
    }
}

/// Counts a body among those that wait, for as long as it lives.
struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Bodies {
    /// Reads a body that the client takes at most `patience` to send. It may be larger if it is for `models` that see.
    pub async fn read(
        &self,
        body: Body,
        peer: &Peer,
        patience: Duration,
        models: Option<&Models>,
    ) -> Result<(Vec<u8>, Share<'_>), Failure> {
        let lender = models.filter(|models| models.any_sees());
        let (most, mut refusal) = (lender.map_or(MAX_BYTES, |_| MAX_WITH_PICTURES), None);
        let (mut chunks, mut bytes, mut share, mut length) = (body.into_data_stream(), Vec::new(), Share::default(), 0);
        let (mut deadline, mut last_stride) = (Instant::now() + patience, Instant::now());
        let mut is_whole = false;
        while !is_whole && Instant::now() < deadline {
            if share.permit.is_some() && last_stride.elapsed() >= STALL && self.waiting.load(Ordering::Relaxed) > 0 {
                return Err(Failure::new(
                    StatusCode::REQUEST_TIMEOUT,
                    "the body stalled while others waited to be read",
                ));
            }
            peer.await_from(last_stride);
            let chunk = timeout(STALL.min(patience) / 4, chunks.next()).await;
            peer.serve();
            is_whole = matches!(chunk, Ok(None));
            let Ok(Some(chunk)) = chunk else { continue };
            let chunk = chunk.map_err(|error| Failure::invalid(format!("the body could not be read: {error}")))?;
            let (before, came) = (length, Instant::now());
            length += chunk.len();
            if length > most {
                let message = format!("the body is larger than {} MiB", most >> 20);
                refusal = Some(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            if refusal.is_none() {
                self.widen(&mut share, length.min(MAX_BYTES)).await;
                refusal = lender.and_then(|lender| share.borrow_for(length, lender).err());
            }
            if refusal.is_some() {
                // The rest is read and dropped, since most clients see no response until they have sent everything.
                (bytes, share) = Default::default();
            } else {
                bytes.extend_from_slice(&chunk);
            }
            // Time spent waiting for memory is not the client's doing.
            let waited = came.elapsed();
            deadline += waited;
            last_stride = if length / STRIDE_BYTES > before / STRIDE_BYTES { came } else { last_stride } + waited;
        }
        refusal.map_or(Ok(()), Err)?;
        match is_whole {
            true => Ok((bytes, share)),
            false => Err(Failure::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {patience:?} to send"))),
        }
    }

    async fn widen<'a>(&'a self, share: &mut Share<'a>, bytes: usize) {
        if bytes <= share.bytes.max(SMALL_BYTES) {
            return;
        }
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(&self.waiting);
        tokio::select! {
            biased;
            Ok(mut permit) = self.pool.acquire_many((bytes - share.bytes) as u32) => {
                share.permit.take().into_iter().for_each(|held| permit.merge(held));
                (share.permit, share.bytes) = (Some(permit), bytes);
            }
            Ok(permit) = self.overflow.acquire() => (share.permit, share.bytes) = (Some(permit), MAX_BYTES),
        }
    }
}

/// The body's fields, with those of `extra_params`, where llama-server's clients put what an API has no name for.
pub fn parse(bytes: Vec<u8>) -> Result<Value, Failure> {
    match from_json(&bytes) {
        Ok(Value::Object(mut fields)) => {
            if let Some(Value::Object(extra)) = fields.remove("extra_params") {
                fields.extend(extra);
            }
            Ok(fields.into())
        }
        Ok(_) => Err(Failure::invalid("the body must be a JSON object")),
        Err(error) => Err(malformed(error)),
    }
}

/// The body's `model`, if that is a string. Nothing else is built, so it needs no share of memory.
pub fn model_name(bytes: &[u8]) -> Result<Option<String>, Failure> {
    #[derive(Deserialize)]
    struct Named {
        model: Option<String>,
    }
    from_json(bytes)
        .map(|Named { model }| model)
        .or_else(|error| if error.is_data() { Ok(None) } else { Err(malformed(error)) })
}

fn from_json<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
}

fn malformed(error: serde_json::Error) -> Failure {
    Failure::invalid(format!("the body is not valid JSON: {error}"))
}
