//! Pictures through each API.

use std::net::TcpListener;

use redlite_chat::Picture;
use redlite_chat::scripted::noise;
use serde_json::{Value, json};

use crate::harness::*;

const APIS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

fn seeing() -> Running {
    Running::new(&digest().seeing(16, |_| ()))
}

fn encoded(side: u32, seed: u64) -> String {
    Picture::new(noise(side, side, seed)).unwrap().to_base64()
}

fn at_address(path: &str, url: &str) -> Value {
    match path {
        CHAT => json!({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        MESSAGES => json!({"type": "image", "source": {"type": "url", "url": url}}),
        _ => json!({"type": "input_image", "image_url": url}),
    }
}

fn picture(path: &str, data: &str) -> Value {
    match path {
        MESSAGES => json!({"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}),
        _ => at_address(path, &format!("data:image/jpeg;base64,{data}")),
    }
}

fn asked(part: Value) -> Value {
    json!({"role": "user", "content": [{"type": "text", "text": "a"}, part, {"type": "text", "text": "b"}]})
}

fn returned(path: &str, part: Value) -> Value {
    match path {
        CHAT => json!({"role": "tool", "tool_call_id": "a", "content": [part]}),
        MESSAGES => {
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [part]}]})
        }
        _ => json!({"type": "function_call_output", "call_id": "a", "output": [part]}),
    }
}

fn body(path: &str, turns: &[Value]) -> Value {
    json!({if path == RESPONSES { "input" } else { "messages" }: turns})
}

fn text(reply: &Value) -> String {
    let places = ["/choices/0/message/content", "/content/0/text", "/output/0/content/0/text"];
    places.iter().find_map(|place| reply.pointer(place)?.as_str()).unwrap().to_owned()
}

#[test]
fn each_api_shows_the_model_the_same_from_users_and_from_tools() {
    let server = seeing();
    let answers = APIS.map(|path| {
        let parts = [1, 2].map(|seed| picture(path, &encoded(64, seed)));
        let turns = parts.into_iter().flat_map(|part| [asked(part.clone()), returned(path, part)]);
        Vec::from_iter(turns.map(|turn| text(&server.ok(path, &body(path, &[user("?"), turn])))))
    });
    assert!(answers.iter().all(|other| *other == answers[0]), "{answers:?}");
    assert_eq!(std::collections::HashSet::<_>::from_iter(&answers[0]).len(), 4);
    assert_eq!(server.metric("pictures_read_total"), 2);
    let count =
        |side| server.ok("/v1/messages/count_tokens", &body(MESSAGES, &[asked(picture(MESSAGES, &encoded(side, 1)))]));
    assert_eq!(count(96)["input_tokens"].as_u64().unwrap() - count(64)["input_tokens"].as_u64().unwrap(), 9 - 4);
    assert_eq!(server.get("/status").json()["pictures"], true);
}

#[test]
fn a_stored_response_keeps_its_own_picture() {
    let server = seeing();
    let firsts = [1, 2].map(|seed| asked(picture(RESPONSES, &encoded(64, seed))));
    let stored = firsts.each_ref().map(|first| server.ok(RESPONSES, &json!({"input": [first]})));
    for (first, reply) in firsts.iter().zip(&stored) {
        let by_id = server.ok(RESPONSES, &json!({"input": "c", "previous_response_id": reply["id"]}));
        let whole = json!({"input": [first, {"role": "assistant", "content": text(reply)}, user("c")]});
        assert_eq!(text(&by_id), text(&server.ok(RESPONSES, &whole)));
    }
}

#[test]
fn no_address_is_fetched_and_no_file_is_opened() {
    let (server, mock, file) =
        (seeing(), TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, noise(32, 32, 1)).and_then(|()| mock.set_nonblocking(true)).unwrap();
    let name = file.path().display().to_string();
    for path in APIS {
        let names = [format!("http://{}/a.png", mock.local_addr().unwrap()), format!("file://{name}"), name.clone()];
        let uploaded = with(at_address(path, ""), json!({"image_url": null, "source": null, "file_id": "file-1"}));
        for part in names.iter().map(|name| at_address(path, name)).chain([uploaded]) {
            let refusal = server.post(path, &body(path, &[asked(part)]));
            assert!(refusal.status == 400 && refusal.body.contains("fetches no address"), "{}", refusal.body);
        }
    }
    assert!(mock.accept().is_err() && server.metric("prompt_tokens_total") == 0);
}

#[test]
fn a_damaged_picture_is_named_when_it_is_new_and_later_becomes_a_note() {
    let server = seeing();
    for (data, cause) in
        [(&encoded(64, 1)[..4000], "damaged"), ("%%%", "base64"), ("AAAA", "PNG, JPEG"), ("", "PNG, JPEG")]
    {
        for path in APIS {
            let part = picture(path, data);
            for (turn, field) in [(asked(part.clone()), "[0].content[1]: "), (returned(path, part), "[0]: ")] {
                let refusal =
                    server.post(path, &with(body(path, std::slice::from_ref(&turn)), json!({"stream": true})));
                assert!(
                    refusal.status == 400 && [cause, field].iter().all(|word| refusal.body.contains(word)),
                    "{}",
                    refusal.body
                );
                server.ok(path, &body(path, &[turn, user("?")]));
            }
        }
    }
    assert_eq!(server.metric("pictures_read_total"), 0);
}

#[test]
fn pictures_may_exceed_the_limit_on_text_and_text_may_not_pass_for_one() {
    // Decoders pass over what follows a picture's end.
    let (server, large) = (seeing(), Picture::new([noise(32, 32, 1), vec![0; 8 << 20]].concat()).unwrap().to_base64());
    let request = body(CHAT, &[asked(picture(CHAT, &large))]);
    server.ok(CHAT, &request);
    assert_eq!(Running::new(&digest()).post(CHAT, &request).status, 413);
    let document = json!({"type": "document", "source": {"type": "text", "data": large}});
    assert_eq!(server.post(MESSAGES, &body(MESSAGES, &[asked(document)])).status, 413);

    let many = json!({"role": "user", "content": vec![picture(CHAT, &encoded(1, 1)); Picture::MOST_COUNT + 1]});
    assert!(server.post(CHAT, &body(CHAT, &[many])).body.contains("at most 2000 pictures"));
}
