//! Options, limits and errors.

use redlite_engine::scripted::Scripted;
use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn a_prompt_may_fill_the_context_and_no_more() {
    let mut model = endless();
    model.capacity.context = 256;
    let server = Running::new(&model);
    let body = |text: &str| json!({"messages": [user(text)], "input": text, "max_tokens": 32_000});
    let empty = server.ok("/v1/messages/count_tokens", &body(""))["input_tokens"].as_u64().unwrap() as usize;
    let of_length = |tokens: usize| body(&"1".repeat(tokens - empty));

    assert_eq!(server.chat(&of_length(255))["finish_reason"], "length");
    assert_eq!(server.ok(MESSAGES, &of_length(255))["stop_reason"], "max_tokens");
    assert_eq!(server.ok(RESPONSES, &of_length(255))["incomplete_details"]["reason"], "max_output_tokens");
    for (path, stream) in [CHAT, RESPONSES, MESSAGES].into_iter().flat_map(|path| [(path, false), (path, true)]) {
        let reply = server.post(path, &with(of_length(257), json!({"stream": stream})));
        let error = &reply.json()["error"];
        assert!(reply.status == 400 && reply.body.contains("257") && reply.body.contains("256"), "{}", reply.body);
        assert_eq!(error["type"], "invalid_request_error");
        match path {
            MESSAGES => assert_eq!(error["message"], "prompt is too long: 257 tokens > 256 maximum"),
            _ => assert_eq!(error["code"], "context_length_exceeded"),
        }
    }
}

#[test]
fn a_bad_field_is_named() {
    let server = Running::new(&digest());
    let picture = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    let cases = [
        (json!({"messages": null}), "messages"),
        (json!({"messages": "hi"}), "messages"),
        (json!({"messages": [3]}), "messages[0].role"),
        (json!({"messages": [{"role": "wizard", "content": ""}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (json!({"messages": picture}), "messages[0].content[0]"),
        (json!({"max_tokens": -5}), "max_tokens"),
        (json!({"temperature": "hot"}), "temperature"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"top_p": 1e99}), "top_p"),
        (json!({"logit_bias": {"9999": 1}}), "9999"),
        (json!({"stop": [1]}), "stop"),
        (json!({"stop": "x".repeat(2000)}), "stop"),
        (json!({"stream": "yes"}), "stream"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"tools": [{}]}), "name"),
    ];
    for ((fields, named), path) in cases.iter().flat_map(|case| [(case, CHAT), (case, MESSAGES)]) {
        let reply = server.post(path, &with(json!({"messages": [user("hi")]}), fields.clone()));
        assert_eq!(reply.status, 400, "{path} {fields}");
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains(named), "{fields}: {}", reply.body);
        assert_eq!(reply.json()["type"] == "error", path == MESSAGES);
    }
    for prompt in [json!(""), json!([]), json!([9999]), json!([-1]), json!(null), json!(vec!["a"; 33])] {
        assert_eq!(server.post(COMPLETIONS, &json!({"prompt": prompt})).status, 400, "{prompt}");
    }
    assert_eq!([server.get(CHAT).status, server.get("/v1/embeddings").status], [405, 404]);
}

#[test]
fn bodies_are_bounded() {
    let server = Running::new(&digest());
    let status = |extra: String| {
        let body = format!(r#"{}{{"prompt": "a", "x": {extra}}}"#, '\u{feff}');
        Reply::read(server.send("POST /v1/completions", "", &body)).status
    };
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!([status(nested(63)), status(nested(64)), status(format!("\"\\\"{}\"", nested(99)))], [200, 400, 200]);
    assert_eq!([7, 9].map(|mib| status(format!("\"{}\"", "a".repeat(mib << 20)))), [200, 413]);
    let list = |item: &str, count| format!("[{}0]", item.repeat(count));
    assert_eq!([status(list("0,", 262_144)), status(list("0,", 500_000)), status("{".into())], [200, 413, 400]);
    let arguments = format!(r#"{{"arguments": " {{\"a\": {}}}"}}"#, list("0,", 200_000));
    assert_eq!([status(arguments), status(list("{},", 100_000))], [413; 2]);

    // What is copied for each choice counts for each.
    let constrained = |choices: Value| {
        let schema = json!({"type": "json_object", "schema": {"enum": (0..3000).collect::<Vec<_>>()}});
        server.post("/v1/completions", &with(json!({"prompt": "a", "response_format": schema}), choices)).status
    };
    assert_eq!([json!({}), json!({"n": 32}), json!({"prompt": vec!["a"; 32]})].map(constrained), [200, 413, 413]);
}

#[test]
fn seeds_repeat_and_choices_differ() {
    let letters = |_: &[u32]| (0..VOCAB).map(|id| if (97..123).contains(&id) { 0.0 } else { -99.0 }).collect();
    let server = Running::new(&Scripted::with_logits(VOCAB, letters));
    let texts = |more: Value| -> Vec<Value> {
        let mut response = server.ok(COMPLETIONS, &with(json!({"prompt": "1", "temperature": 1}), more));
        response["choices"].as_array_mut().unwrap().iter_mut().map(|choice| choice["text"].take()).collect()
    };
    let pair = texts(json!({"seed": 5, "n": 2}));
    assert!(pair[0] != pair[1] && pair[0].as_str().unwrap().len() == 16);
    assert_eq!(texts(json!({"seed": 5})), pair[..1]);
    assert_ne!(texts(json!({"seed": -1})), texts(json!({"seed": -1})));
    assert_eq!(
        texts(json!({"prompt": [[49], [50]], "echo": true, "logit_bias": {"122": 100}, "max_tokens": 2})),
        ["1zz", "2zz"]
    );
}

#[test]
fn log_probabilities_are_the_models() {
    let logits = |_: &[u32]| {
        (0..VOCAB)
            .map(|id| [(97, 3f32.ln()), (98, 0.0)].iter().find(|pair| pair.0 == id).map_or(-99.0, |pair| pair.1))
            .collect()
    };
    let server = Running::new(&Scripted::with_logits(VOCAB, logits));
    let is = |logprob: &Value, probability: f64| (logprob.as_f64().unwrap().exp() - probability).abs() < 1e-6;

    let body = json!({"messages": [user("")], "logprobs": true, "top_logprobs": 2, "max_tokens": 3});
    let content = server.chat(&body)["logprobs"]["content"].take();
    let second = &content[2]["top_logprobs"][1];
    assert!(is(&content[2]["logprob"], 0.75) && is(&second["logprob"], 0.25) && second["bytes"] == json!([98]));
    let streamed = server
        .stream(CHAT, &body)
        .into_iter()
        .flat_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array().unwrap().clone());
    assert_eq!(streamed.collect::<Value>(), content);

    let body =
        json!({"input": "", "include": ["message.output_text.logprobs"], "top_logprobs": 2, "max_output_tokens": 3});
    assert_eq!(server.ok(RESPONSES, &body)["output"][0]["content"][0]["logprobs"], content);
    let old = server.ok(COMPLETIONS, &json!({"prompt": "1", "logprobs": 2, "max_tokens": 2}))["choices"][0]["logprobs"]
        .take();
    assert!(
        is(&old["top_logprobs"][1]["b"], 0.25)
            && old["text_offset"] == json!([0, 1])
            && old["tokens"] == json!(["a", "a"])
    );
}

#[test]
fn ignore_eos_runs_to_the_limit_and_usage_counts_it() {
    let server = Running::emitting("", "ab");
    let body = json!({"prompt": "123", "ignore_eos": true, "max_tokens": 9, "stream_options": {"include_usage": true}});
    let usage = server.stream(COMPLETIONS, &body).pop().unwrap()["usage"].take();
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"], &usage["total_tokens"]], [3, 9, 12]);
}

#[test]
fn models_lists_the_one_model() {
    let server = Running::new(&digest());
    assert_eq!(server.get("/v1/models").json()["data"], json!([server.get("/models/test/model").json()]));
    assert_eq!(server.get("/v1/models/other").status, 404);
}
