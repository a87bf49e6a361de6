//! Other servers' names and forms of a field are honoured, or refused by name.

use redlite_engine::scripted::Scripted;
use serde_json::{Value, json};

use crate::harness::*;

const PATHS: [&str; 4] = [CHAT, COMPLETIONS, MESSAGES, RESPONSES];

/// A model that always prefers `a` to `b`, and `b` to `c`.
fn ranked() -> Running {
    let logit = |id| if (97..100).contains(&id) { 103.0 - id as f32 } else { -99.0 };
    let mut model = Scripted::with_logits(VOCAB, move |_| (0..VOCAB).map(logit).collect());
    model.capacity.context = 64;
    Running::new(&model)
}

fn text(server: &Running, path: &str, fields: &Value) -> String {
    let response = server.ok(path, &with(with(asking(path, "1"), json!({"max_tokens": 4})), fields.clone()));
    let places = ["/choices/0/message/content", "/choices/0/text", "/content/0/text", "/output/0/content/0/text"];
    places.iter().find_map(|place| response.pointer(place)?.as_str()).unwrap_or_default().to_owned()
}

#[test]
fn llama_servers_forms_have_their_effect_in_every_api() {
    let server = ranked();
    let cases = [
        (json!({"n_predict": 3}), "aaa"),
        (json!({"max_tokens": 2.0, "top_k": -5, "seed": 4294967295u32}), "aa"),
        (json!({"extra_params": {"n_predict": 1}}), "a"),
        (json!({"logit_bias": [[97, false], ["b", -9]]}), "cccc"),
        (json!({"logit_bias": {"a": false}}), "bbbb"),
        (json!({"repeat_penalty": 9, "repeat_last_n": 1}), "abab"),
        (json!({"repeat_penalty": 9, "repeat_last_n": 0}), "aaaa"),
        (json!({"presence_penalty": 9, "samplers": ["Top-K", "temp"]}), "aaaa"),
        (json!({"presence_penalty": 9, "samplers": "et", "stop": ["", null, "c"]}), "ab"),
        (json!({"grammar": "root ::= \"c\" [b-z]"}), "cb"),
        (json!({"grammar": "", "json_schema": {"const": 7}}), "7"),
        (json!({"json_schema": {"const": 7}, "response_format": {"type": "json_object"}}), "7"),
        (json!({"response_format": {"type": "json_schema", "schema": {"const": 7}}}), "7"),
    ];
    for path in PATHS {
        cases
            .iter()
            .for_each(|(fields, expected)| assert_eq!(text(&server, path, fields), *expected, "{path} {fields}"));
        assert!(text(&server, path, &json!({"max_tokens": -1})).len() > 16, "{path}");
    }
}

#[test]
fn a_sampler_that_we_lack_passes_when_it_is_off_and_is_named_when_it_is_on() {
    let server = ranked();
    let off_and_on = json!({
        "typical_p": [1, 0.9], "top_n_sigma": [-1, 1], "xtc_probability": [0, 0.5], "dry_multiplier": [0, 0.8],
        "dynatemp_range": [0, 0.5], "adaptive_target": [-1, 0.5], "mirostat": [0, 2], "min_keep": [0, 5],
        "tfs_z": [1, 0.9], "n_indent": [0, 4], "t_max_predict_ms": [-1, 500], "reasoning_budget_tokens": [-1, 99],
        "lora": [[{"id": 0, "scale": 0}], [{"id": 0, "scale": 1}]], "guided_regex": [null, "a"],
        "samplers": ["edskypmxt", ["temperature", "infill"]], "n_cmpl": [1, 99], "n_probs": [0, 99],
    });
    for path in PATHS {
        for (name, values) in off_and_on.as_object().unwrap() {
            assert_eq!(text(&server, path, &json!({name: values[0]})), "aaaa");
            let refusal = server.post(path, &with(asking(path, "1"), json!({name: values[1]})));
            assert!(refusal.status == 400 && refusal.body.contains(name), "{path} {name}: {}", refusal.body);
        }
        assert_eq!(text(&server, path, &json!({"xtc_probability": 0.5, "xtc_threshold": 1})), "aaaa");
        assert_eq!(text(&server, path, &json!({"typical_p": 0.5, "samplers": "kt"})), "aaaa");
    }
    let reordered = json!({"temperature": 1, "top_k": 2, "min_p": 0.1, "samplers": "mkt"});
    assert_eq!(server.post(CHAT, &with(asking(CHAT, "1"), reordered)).json()["error"]["param"], "samplers");
}

#[test]
fn prompts_choices_and_progress_take_llama_servers_forms() {
    let server = ranked();
    let echoed = |prompt: Value| text(&server, COMPLETIONS, &json!({"prompt": prompt, "echo": true, "n_predict": 1}));
    assert_eq!([json!(["1", 50, "3"]), json!([{"prompt_string": "123"}])].map(echoed), ["123a"; 2]);
    let response = server.ok(CHAT, &with(asking(CHAT, "1"), json!({"n_cmpl": 2, "n_probs": 2, "n_predict": 1})));
    assert_eq!(response["choices"][1]["logprobs"]["content"][0]["top_logprobs"][1]["token"], "b");
    let begun = json!({"messages": [user("1"), {"role": "assistant", "content": "Z"}], "continue_final_message": true});
    assert_eq!(text(&server, CHAT, &with(begun, json!({"echo": true, "add_generation_prompt": false}))), "Zaaaa");
    assert_eq!(server.post(CHAT, &with(asking(CHAT, "1"), json!({"add_generation_prompt": false}))).status, 400);

    let watched = json!({"prompt": "123", "n_predict": 2, "return_progress": true, "timings_per_token": true});
    let chunks = server.stream(COMPLETIONS, &watched);
    assert_eq!(chunks[0]["prompt_progress"]["total"], 3);
    assert_eq!(chunks[chunks.len() - 3]["timings"]["predicted_n"], 1);
}

#[test]
fn reasoning_can_stay_in_the_text() {
    let emitted = "<think>\nHm.\n</think>\n\nSure.";
    let server = Running::emitting("", emitted);
    for (format, apart) in [("none", json!(null)), ("deepseek-legacy", json!("Hm."))] {
        let message = server.chat(&with(asking(CHAT, "1"), json!({"reasoning_format": format})))["message"].take();
        assert_eq!([&message["content"], &message["reasoning_content"]], [&json!(emitted), &apart]);
    }
}

#[test]
fn only_the_last_turns_image_is_refused() {
    let (server, prompt) = Running::recording("ok");
    for (path, kind) in [(CHAT, "image_url"), (MESSAGES, "image"), (RESPONSES, "input_image")] {
        let (picture, reply) =
            (json!({"role": "user", "content": [{"type": kind}]}), json!({"role": "assistant", "content": "A"}));
        let status = |turns: Value| server.post(path, &json!({"messages": turns, "input": turns})).status;
        assert_eq!([status(json!([user("a"), reply, picture])), status(json!([picture, reply]))], [400; 2]);
        assert_eq!([status(json!([picture, reply, user("a")])), status(json!([picture, user("a")]))], [200; 2]);
        assert!(prompt().contains(&format!("[{kind} left out")));
    }
}

#[test]
fn search_results_and_documents_give_their_text() {
    let (server, prompt) = Running::recording("ok");
    let blocks = json!([{"type": "text", "text": "1"}, {"type": "text", "text": "2"}]);
    let found = json!({"type": "search_result", "source": "S", "title": "T", "content": blocks});
    let document = json!({"type": "document", "title": "D", "source": {"type": "content", "content": blocks}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [found]});
    server.ok(MESSAGES, &json!({"messages": [{"role": "user", "content": [result, found, document]}]}));
    assert!(prompt().matches("T\nS\n1\n2").count() == 2 && prompt().contains("D\n1\n2"), "{}", prompt());
}
