//! Clients that idle, stall or do not read.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use redlite_engine::Scheduling;
use redlite_server::Settings;
use serde_json::json;

use crate::harness::*;

/// Longer than any test waits, so that nothing passes by timing out.
const FOR_EVER: Duration = Duration::from_secs(3600);
const CONTEXT: usize = 20_000;
const CHUNKED: &str = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n";
/// What a client has sent when it stops: nothing, part of its headers, a whole request, and part of a body.
const STALLS: [&str; 4] =
    ["", "GET /health HTTP/1.1\r\nhos", "GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n", CHUNKED];

fn server(connections: usize, patience: Duration) -> Running {
    let mut model = endless();
    (model.capacity.context, model.capacity.state_budget) = (CONTEXT, 1 << 30);
    Running::custom(&model, language(""), &Scheduling::default(), Settings { connections, patience, ..settings() })
}

/// What the server sends before it closes the connection.
fn until_closed(mut connection: TcpStream) -> String {
    let mut text = String::new();
    if let Err(error) = connection.read_to_string(&mut text) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    text
}

#[test]
fn a_full_server_closes_the_connection_that_has_waited_longest() {
    for start in STALLS {
        let server = server(4, FOR_EVER);
        let stream = server.open(COMPLETIONS, &json!({"prompt": "a", "stream": true, "max_tokens": 9000}));
        eventually("a start", || server.metric("generated_tokens_total") > 0);
        let mut stalled: Vec<_> = (0..8).map(|_| server.connect(start)).collect();
        assert_eq!(server.get("/health").status, 200);
        until_closed(stalled.remove(0));
        assert!(until_closed(stream).ends_with("data: [DONE]\n\n"));
    }
}

#[test]
fn a_client_that_stops_sending_is_timed_out() {
    let server = server(9, Duration::from_millis(100));
    let [idle, headers, kept_alive, body] = STALLS.map(|start| server.connect(start)).map(until_closed);
    assert!(idle.is_empty() && headers.is_empty() && kept_alive.contains("200 OK") && body.contains("408"));
}

#[test]
fn stalled_uploads_keep_no_other_waiting() {
    let server = server(99, FOR_EVER);
    let large = json!({"prompt": "a", "max_tokens": 1, "unused": "a".repeat(5 << 20)});
    let _barely_begun: Vec<_> = (0..9).map(|_| server.connect(&format!("{CHUNKED}1\r\n{{\r\n"))).collect();
    server.ok(COMPLETIONS, &large);

    let mut nearly_whole = server.connect(&format!("{CHUNKED}700000\r\n"));
    nearly_whole.write_all(&vec![b' '; 7 << 20]).unwrap();
    std::thread::scope(|scope| [(); 3].map(|()| drop(scope.spawn(|| server.ok(COMPLETIONS, &large)))));
    assert!(until_closed(nearly_whole).contains("408"));
}

#[test]
fn a_stream_that_nobody_reads_is_paused_and_then_dropped() {
    for path in [CHAT, COMPLETIONS, MESSAGES, RESPONSES] {
        let server = server(9, Duration::from_millis(500));
        let _unread = server.open(path, &with(asking(path, "a"), json!({"stream": true, "max_tokens": -1})));
        eventually("a cancellation", || server.metric("requests_cancelled_total") == 1);
        assert!(server.metric("generated_tokens_total") < CONTEXT as u64 / 2, "{path}");
        eventually("its share is back", || server.metric("request_bytes") == 0);
    }
}
