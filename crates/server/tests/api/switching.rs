//! Several models: which one answers, whose turn it is, and when one is unloaded.

use std::net::TcpStream;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redlite_chat::{Chat, Defaults};
use redlite_engine::Scheduling;
use redlite_engine::scripted::Scripted;
use redlite_server::{Model, Models, Offer, Server, Switching};
use serde_json::{Value, json};

use crate::harness::*;

const STAYING: Switching = Switching { idle_unload: None, most_waiting: 4 };

/// The names of the models that were loaded, in order.
type Loads = Arc<Mutex<String>>;

/// A model that says one letter for ever.
fn saying(letter: u8) -> Scripted {
    Scripted::new(VOCAB, move |_| letter.into())
}

/// It takes no step until the sender is dropped.
fn gated(letter: u8) -> (Scripted, Sender<()>) {
    let (gate, permits) = channel();
    let permits = Mutex::new(permits);
    let model = saying(letter).on_step(move |_| {
        permits.lock().unwrap().recv().ok();
        Ok(())
    });
    (model, gate)
}

/// Each model is named by a letter. A capital has memory of its own, and `!` cannot be loaded.
fn serve(models: Vec<(char, Scripted)>, switching: Switching) -> (Running, Loads) {
    let loads = Loads::default();
    let offer = |(letter, model): (char, Scripted)| {
        let loads = loads.clone();
        let load = move || {
            loads.lock().unwrap().push(letter);
            let engine = model.start(&Scheduling { parallel: 4, ..Scheduling::default() })?;
            let model =
                Model { name: letter.into(), chat: Chat::new(engine, language("")), defaults: Defaults::default() };
            if letter == '!' { Err("/private/path: is damaged".into()) } else { Ok(model) }
        };
        let (aliases, takes_turns) = (vec![format!("also-{letter}")], !letter.is_uppercase());
        Offer { name: letter.into(), aliases, context: 77, takes_turns, sees: false, load: Box::new(load) }
    };
    let server = Server::start(settings()).unwrap();
    server.offer(Models::load(models.into_iter().map(offer).collect(), switching).unwrap());
    (Running(server), loads)
}

fn plain(letters: &str, switching: Switching) -> (Running, Loads) {
    serve(letters.chars().map(|letter| (letter, saying(letter as u8))).collect(), switching)
}

fn body(model: impl Into<Value>) -> Value {
    json!({"model": model.into(), "prompt": "hi", "max_tokens": 3})
}

fn text(connection: TcpStream) -> Value {
    Reply::read(connection).json()["choices"][0]["text"].take()
}

fn states(server: &Running) -> Vec<Value> {
    server.get("/v1/models").json()["data"].as_array().unwrap().iter().map(|model| model["state"].clone()).collect()
}

/// Sends a request that must wait, and sees that it does.
fn queue(server: &Running, model: &str) -> TcpStream {
    let before = server.metric("requests_awaiting_model");
    let connection = server.open(COMPLETIONS, &body(model));
    eventually("it waits", || server.metric("requests_awaiting_model") == before + 1);
    connection
}

#[test]
fn a_request_gets_the_model_that_it_names_or_else_the_first() {
    let (server, loads) = plain("abS", STAYING);
    assert_eq!(states(&server), ["loaded", "unloaded", "loaded"]);
    assert_eq!(server.get("/v1/models/b").json()["max_model_len"], 77);
    let names = [json!("S"), json!("b"), json!("ALSO-B"), json!("s"), json!("gpt-4"), json!(null), json!(7)];
    let answers = names.map(|name| text(server.open(COMPLETIONS, &body(name))));
    assert_eq!(answers, ["SSS", "bbb", "bbb", "SSS", "aaa", "aaa", "aaa"]);
    assert_eq!(*loads.lock().unwrap(), "aSba");
    // Counters go on across unloadings.
    assert_eq!(
        ["generated_tokens_total", "model_loads_total", "models_loaded"].map(|name| server.metric(name)),
        [21, 4, 2]
    );
    for path in [CHAT, MESSAGES, RESPONSES] {
        assert_eq!(server.ok(path, &with(asking(path, "hi"), json!({"model": "b", "max_tokens": 1})))["model"], "b");
    }
}

#[test]
fn a_switch_cuts_no_answer_and_starves_nobody() {
    let (a, gate) = gated(b'a');
    let (server, loads) = serve(vec![('a', a), ('b', saying(b'b')), ('c', saying(b'c')), ('S', saying(b'S'))], STAYING);
    let running = server.open(COMPLETIONS, &body("a"));
    eventually("it runs", || {
        server.metric("request_bytes") > 0 && server.metric("requests_waiting") + server.metric("requests_running") == 1
    });
    // The second `a` waits though its model is loaded, and the second `b` goes with the first.
    let queued = ["b", "a", "c", "b"].map(|model| queue(&server, model));
    assert_eq!(server.post(COMPLETIONS, &body("c")).status, 429);
    assert_eq!(text(server.open(COMPLETIONS, &body("S"))), "SSS");
    assert_eq!(*loads.lock().unwrap(), "aS");
    drop(gate);
    assert_eq!(text(running), "aaa");
    assert_eq!(queued.map(text), ["bbb", "aaa", "ccc", "bbb"]);
    assert_eq!(*loads.lock().unwrap(), "aSbac");
    eventually("the shares are back", || server.metric("request_bytes") == 0);
}

#[test]
fn a_client_that_leaves_gives_up_its_turn() {
    let (a, gate) = gated(b'a');
    let (server, loads) = serve(vec![('a', a), ('b', saying(b'b'))], STAYING);
    let running = server.open(COMPLETIONS, &body("a"));
    eventually("it runs", || server.metric("requests_waiting") + server.metric("requests_running") == 1);
    let [leaving, staying] = ["b", "a"].map(|model| queue(&server, model));
    drop(leaving);
    eventually("nobody waits", || server.metric("requests_awaiting_model") == 0);
    drop(gate);
    assert_eq!([running, staying].map(text), ["aaa"; 2]);
    assert_eq!(*loads.lock().unwrap(), "a");
}

#[test]
fn a_model_that_fails_to_load_fails_only_its_own_requests() {
    let (server, loads) = plain("a!", STAYING);
    assert_eq!(Reply::read(server.send("POST /v1/completions", "", r#"{"model": "!", "#)).status, 400);
    assert_eq!(*loads.lock().unwrap(), "a");
    let refused = server.post(COMPLETIONS, &body("!"));
    assert!(refused.status == 503 && !refused.body.contains("private"), "{}", refused.body);
    assert_eq!(server.get("/health").status, 200);
    assert_eq!(text(server.open(COMPLETIONS, &body("a"))), "aaa");
}

#[test]
fn an_idle_model_is_unloaded_however_often_it_is_looked_at_but_never_a_busy_one() {
    let (a, gate) = gated(b'a');
    let switching = Switching { idle_unload: Some(Duration::from_millis(20)), ..STAYING };
    let (server, loads) = serve(vec![('a', a), ('S', saying(b'S'))], switching);
    eventually("it is unloaded", || server.get("/status").json()["state"] == "unloaded");
    assert_eq!(
        [server.get("/health").status, server.get("/status/S").status, server.get("/status/x").status],
        [200, 200, 404]
    );
    assert_eq!(*loads.lock().unwrap(), "aS");

    let running = server.open(COMPLETIONS, &body("a"));
    eventually("it is back", || states(&server)[0] == "loaded");
    // The other, used later, shows that the time has passed.
    assert_eq!(text(server.open(COMPLETIONS, &body("S"))), "SSS");
    eventually("only the busy one is left", || states(&server) == ["loaded", "unloaded"]);
    drop(gate);
    assert_eq!(text(running), "aaa");
    eventually("none is left", || server.metric("models_loaded") == 0);
}
