//! What replies, tools and stored responses are charged.

use std::time::Duration;

use redlite_engine::Scheduling;
use redlite_server::Settings;
use serde_json::{Value, json};

use crate::harness::*;

fn roomy(mut model: redlite_engine::scripted::Scripted) -> Running {
    (model.capacity.context, model.capacity.state_budget) = (400_000, 4 << 30);
    let settings = Settings { patience: Duration::from_secs(3600), ..settings() };
    Running::custom(&model, language(""), &Scheduling { parallel: 8, ..Scheduling::default() }, settings)
}

#[test]
fn log_probabilities_are_held_as_numbers_until_they_are_read() {
    const TOKENS: u64 = 500;
    for (path, stream) in [(CHAT, false), (RESPONSES, false), (RESPONSES, true)] {
        let server = roomy(endless());
        let options = json!({"n_probs": 20, "max_tokens": TOKENS, "stream": stream});
        let unread = server.open(path, &with(asking(path, "a"), options));
        if !stream {
            eventually("the last token", || server.metric("request_seconds_count") == 1);
            assert!((TOKENS * 168..TOKENS * 256).contains(&server.metric("request_bytes")), "{path}");
        }
        let reply = Reply::read(unread);
        let whole = if stream { reply.events().pop().unwrap()["response"].take() } else { reply.json() };
        let list = whole.pointer("/choices/0/logprobs/content").or(whole.pointer("/output/0/content/0/logprobs"));
        assert_eq!(list.unwrap().as_array().unwrap().len() as u64, TOKENS);
        eventually("its share is back", || server.metric("request_bytes") == 0);
    }
}

#[test]
fn more_log_probabilities_than_could_be_held_are_refused_at_once() {
    let server = roomy(endless());
    let refusal = server.post(CHAT, &with(asking(CHAT, "a"), json!({"n": 32, "n_probs": 20, "max_tokens": 30_000})));
    assert!(refusal.status == 413 && refusal.body.contains("top_logprobs"), "{}", refusal.body);
    assert_eq!(server.metric("prompt_tokens_total"), 0);
}

#[test]
fn eight_agents_with_200_strict_tools_are_served() {
    let server = roomy(endless());
    let tool = |number| {
        let field = |at| (format!("field_{at}"), json!({"type": "string", "description": "What it is."}));
        let parameters = json!({"type": "object", "properties": Value::from_iter((0..8).map(field))});
        json!({"type": "function", "function": {"name": format!("f{number}"), "strict": true, "parameters": parameters}})
    };
    let body = json!({"messages": [user("a")], "tools": Value::from_iter((0..200).map(tool)), "stream": true});
    // Nobody reads them, so all stay in memory together.
    let connections = ["auto", "required"].repeat(4).into_iter().map(|choice| {
        let mut connection = server.open(CHAT, &with(body.clone(), json!({"tool_choice": choice})));
        let mut status = [0; 12];
        std::io::Read::read_exact(&mut connection, &mut status).unwrap();
        assert_eq!(String::from_utf8_lossy(&status), "HTTP/1.0 200");
        connection
    });
    assert_eq!(connections.collect::<Vec<_>>().len(), 8);
}

#[test]
fn a_long_conversation_is_stored_once_however_it_is_sent() {
    const TURNS: u64 = 100;
    for by_id in [true, false] {
        let (server, mut input, mut previous) = (roomy(digest()), Vec::new(), Value::Null);
        for turn in 0..TURNS {
            input.push(user(&format!("{turn}{}", "#".repeat(100))));
            let response = server.ok(RESPONSES, &json!({"input": input, "previous_response_id": previous}));
            match by_id {
                true => (input, previous) = (Vec::new(), response["id"].clone()),
                false => input.push(json!({"type": "item_reference", "id": response["output"][0]["id"]})),
            }
            assert!(response["usage"]["input_tokens"].as_u64().unwrap() > turn * 108);
        }
        assert!((TURNS * 100..TURNS * 2000).contains(&server.metric("stored_response_bytes")));
    }
}

#[test]
fn stored_items_count_while_a_request_is_prepared() {
    let server = Running::emitting("", &"#".repeat(2000));
    let reference = json!({"id": server.ok(RESPONSES, &asking(RESPONSES, "a"))["output"][0]["id"]});
    assert_eq!(server.post(RESPONSES, &json!({"input": vec![reference; 10_000]})).status, 413);
}
