//! Queues, slow work, failures and clients that leave. The model takes a step only when a test lets it.

use std::io::Read;
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use redlite_engine::Scheduling;
use redlite_server::Settings;
use serde_json::{Value, json};

use crate::harness::*;

/// Each message lets one step run, and dropping the sender lets them all.
fn gated(queue: usize) -> (Running, Sender<()>) {
    gated_with_pings(queue, Duration::from_millis(10))
}

fn gated_with_pings(queue: usize, keep_alive: Duration) -> (Running, Sender<()>) {
    let (gate, permits) = channel();
    let permits = Mutex::new(permits);
    let model = endless().on_step(move |_| {
        permits.lock().unwrap().recv().ok();
        Ok(())
    });
    let settings = Settings { keep_alive, ..settings() };
    (Running::custom(&model, language(""), &Scheduling { queue, ..Scheduling::default() }, settings), gate)
}

fn body(path: &str, text: &str, stream: bool) -> Value {
    with(asking(path, text), json!({"max_tokens": -1, "stream": stream, "speculate": "off"}))
}

fn read_until(connection: &mut TcpStream, wanted: &str, times: usize) -> Vec<u8> {
    let (mut seen, mut buffer) = (Vec::new(), [0; 4096]);
    while String::from_utf8_lossy(&seen).matches(wanted).count() < times {
        let length = connection.read(&mut buffer).unwrap();
        assert!(length > 0, "no {wanted:?} in {}", String::from_utf8_lossy(&seen));
        seen.extend(&buffer[..length]);
    }
    seen
}

/// Closes our side, and waits until the server has dropped the request.
fn hang_up(server: &Running, mut connection: TcpStream) {
    connection.shutdown(std::net::Shutdown::Write).unwrap();
    connection.read_to_end(&mut Vec::new()).ok();
    // The socket closes a moment before that, on the one thread that must also answer this.
    server.get("/health");
}

#[test]
fn work_stops_when_a_client_leaves_and_a_queued_request_never_starts() {
    for (path, stream) in each_way() {
        let (server, gate) = gated(1);
        let running = server.open(path, &body(path, "a", stream));
        (0..3).for_each(|_| gate.send(()).unwrap());
        eventually("three tokens", || server.metric("generated_tokens_total") == 3);
        let prompt_tokens = server.metric("prompt_tokens_total");
        let queued = server.open(path, &body(path, "b", stream));
        eventually("a queue", || server.metric("requests_waiting") == 1);

        let refused = server.post(MESSAGES, &body(MESSAGES, "c", stream));
        assert!(refused.status == 429 && refused.head.contains("retry-after: "));
        assert_eq!(refused.json()["error"]["type"], "rate_limit_error");

        [queued, running].into_iter().for_each(|connection| hang_up(&server, connection));
        drop(gate);
        eventually("both cancelled", || server.metric("requests_cancelled_total") == 2);
        assert!(server.metric("generated_tokens_total") <= 4);
        assert_eq!(server.metric("prompt_tokens_total"), prompt_tokens);
    }
}

#[test]
fn a_client_that_leaves_before_anything_is_written_is_noticed() {
    for (path, stream) in each_way() {
        let (server, gate) = gated_with_pings(1, Duration::from_secs(600));
        let connection = server.open(path, &body(path, &"#".repeat(3000), stream));
        eventually("a request", || server.metric("request_bytes") > 0);
        hang_up(&server, connection);
        eventually("its share is back", || server.metric("request_bytes") == 0);
        drop(gate);
        eventually("a cancellation", || server.metric("requests_cancelled_total") == 1);
        assert!(server.metric("prefilled_tokens_total") <= 512, "{path} {stream}");
    }
}

#[test]
fn a_slow_prefill_is_kept_alive_and_a_retry_keeps_its_chunks() {
    let pings =
        [(CHAT, true, ": ping"), (MESSAGES, true, "event: ping"), (RESPONSES, true, "event: response.in_progress")];
    for (path, stream, ping) in pings.into_iter().chain([(CHAT, false, "  ")]) {
        let ((server, gate), long) = (gated(1), "#".repeat(3000));
        let mut connection = server.open(path, &body(path, &long, stream));
        assert!(read_until(&mut connection, ping, 3).starts_with(b"HTTP/1.0 200"));
        (0..2).for_each(|_| gate.send(()).unwrap());
        eventually("two chunks", || server.metric("steps_total") == 2);
        let read = server.metric("prefilled_tokens_total");
        hang_up(&server, connection);
        drop(gate);
        eventually("a cancellation", || server.metric("requests_cancelled_total") == 1);
        assert!(server.metric("prefilled_tokens_total") <= read + 512, "{path} {stream} {read}");
        server.ok(path, &with(body(path, &long, false), json!({"max_tokens": 1})));
        assert!(read > 0 && server.metric("prefix_cached_tokens_total") >= read);
    }
}

#[test]
fn a_padded_response_is_still_json() {
    let (server, gate) = gated(1);
    let mut connection = server.open(CHAT, &with(body(CHAT, "a", false), json!({"max_tokens": 2})));
    let start = read_until(&mut connection, "  ", 1);
    drop(gate);
    assert_eq!(Reply::read(start.chain(connection)).json()["choices"][0]["message"]["content"], "xx");
}

#[test]
fn a_failed_step_is_each_apis_own_error() {
    let model = endless().on_step(|_| Err(redlite_backend::Error::NotANumber));
    let settings = Settings { keep_alive: Duration::from_secs(60), ..settings() };
    let server = Running::custom(&model, language(""), &Scheduling::default(), settings);
    let last = |path| server.stream(path, &body(path, "a", true)).pop().unwrap();
    assert_eq!(last(CHAT)["error"]["type"], "server_error");
    assert_eq!(last(MESSAGES)["error"]["type"], "api_error");
    assert_eq!(last(RESPONSES)["response"]["status"], "failed");
    assert_eq!([server.post(CHAT, &body(CHAT, "a", false)).status, server.get("/health").status], [500, 200]);
}
