//! Reasoning, text and calls, through each API.

use serde_json::{Value, json};

use crate::harness::*;

const JSON_CALL: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"} \\\"\"}}\n</tool_call>";
const XML_CALL: &str = "<tool_call>\n<function=f>\n<parameter=s>\n} \"\n</parameter>\n</function>\n</tool_call>";
const ARGUMENTS: &str = r#"{"s":"} \""}"#;

fn schema() -> Value {
    json!({"type": "object", "properties": {"s": {"type": "string"}}})
}

fn chat_body() -> Value {
    json!({"messages": [user("go")], "tools": [{"type": "function", "function": {"name": "f", "parameters": schema()}}]})
}

fn everything() -> String {
    format!("<think>\nHm.\n</think>\n\nSure.\n{JSON_CALL}\n{JSON_CALL}")
}

/// The events' types, each run of one type once.
fn types(events: &[Value]) -> String {
    let mut types: Vec<_> =
        events.iter().map(|event| event["type"].as_str().unwrap().replace("response.", "")).collect();
    types.dedup();
    types.join(" ")
}

#[test]
fn chat_gives_arguments_as_a_string_in_both_dialects() {
    for (sign, call) in [("", JSON_CALL), (XML, XML_CALL)] {
        let choice = Running::emitting(sign, &format!("<think>Hm.</think>Sure.\n{call}\n{call}")).chat(&chat_body());
        let (message, calls) = (&choice["message"], &choice["message"]["tool_calls"]);
        assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm.", "Sure."]);
        assert_eq!([&calls[0]["function"], &calls[1]["function"]], [&json!({"name": "f", "arguments": ARGUMENTS}); 2]);
        assert_ne!(calls[0]["id"], calls[1]["id"]);
        assert_eq!(choice["finish_reason"], "tool_calls");
    }
}

#[test]
fn a_limit_anywhere_in_a_call_is_a_length_finish_that_can_be_replayed() {
    for (sign, call) in [("", JSON_CALL), (XML, XML_CALL)] {
        let server = Running::emitting(sign, call);
        for limit in 1..=call.len() {
            let choice = server.chat(&with(chat_body(), json!({"max_tokens": limit})));
            assert_eq!(choice["finish_reason"], "length");
            assert_eq!(choice["message"]["content"].as_str().unwrap_or_default(), "", "{limit}");
            let replay = json!({"messages": [user("go"), choice["message"], user("again")], "max_tokens": 1});
            server.ok(CHAT, &with(chat_body(), replay));
        }
        let broken =
            json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"s\": \""}}]});
        server.ok(CHAT, &with(chat_body(), json!({"messages": [user("go"), broken, user("again")]})));
    }
}

#[test]
fn split_characters_and_stop_strings_stream_as_they_return() {
    let (text, hello) = ("é漢🦀", json!({"messages": [user("go")]}));
    let server = Running::emitting("", text);
    for limit in 0..=text.len() {
        let choice = server.chat(&with(hello.clone(), json!({"max_tokens": limit})));
        assert_eq!(choice["message"]["content"], text[..text.floor_char_boundary(limit)]);
    }
    for (emitted, shown, reason) in [("xENDy", "x", "stop_sequence"), ("xEN", "xEN", "end_turn")] {
        let server = Running::emitting("", emitted);
        let choice = server.chat(&with(hello.clone(), json!({"stop": "END"})));
        assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], [shown, "stop"]);
        let message = server.ok(MESSAGES, &with(hello.clone(), json!({"stop_sequences": ["END"]})));
        assert_eq!([&message["content"][0]["text"], &message["stop_reason"]], [shown, reason]);
        assert_eq!(message["stop_sequence"] == "END", shown == "x");
    }
}

#[test]
fn messages_has_a_block_for_each_part_and_replays_them() {
    let (server, prompt) = Running::recording(&everything());
    let tools = json!([{"name": "f", "input_schema": schema()}, {"type": "web_search_20250305", "name": "web_search"}]);
    let body = json!({"messages": [user("go")], "tools": tools, "max_tokens": 500, "cache_prompt": false, "new": 1});
    let message = server.ok("/v1/messages?beta=true", &body);
    let blocks = &message["content"];
    assert_eq!([&blocks[0]["thinking"], &blocks[1]["text"], &message["stop_reason"]], ["Hm.", "Sure.", "tool_use"]);
    assert_eq!([&blocks[2]["input"], &blocks[3]["input"]], [&json!({"s": "} \""}); 2]);
    assert_eq!(server.ok("/v1/messages/count_tokens", &body)["input_tokens"], message["usage"]["input_tokens"]);

    let events = server.stream(MESSAGES, &body);
    let block = "content_block_start content_block_delta content_block_stop ";
    assert_eq!(
        types(&events).replace("ping ", ""),
        format!("message_start {}message_delta message_stop", block.repeat(4))
    );
    assert_eq!(events.iter().find_map(|event| event["delta"]["partial_json"].as_str()), Some(ARGUMENTS));

    let picture = json!([{"type": "image", "source": {}}]);
    let results =
        [json!("4"), picture].map(|content| json!({"type": "tool_result", "tool_use_id": "a", "content": content}));
    let turns = json!([user("go"), {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]);
    server.ok(MESSAGES, &with(body, json!({"messages": turns, "max_tokens": 1})));
    let prompt = prompt();
    assert!(prompt.contains(&format!("Sure.\n{JSON_CALL}\n{JSON_CALL}<|im_end|>")), "{prompt}");
    assert!(
        prompt.contains("<tool_response>\n4\n") && prompt.contains("[image left out") && !prompt.contains("web_search")
    );
}

#[test]
fn responses_streams_items_and_continues_from_a_stored_one() {
    let (server, prompt) = Running::recording(&everything());
    let tools = json!([{"type": "function", "name": "f", "parameters": schema()}]);
    let body = json!({"input": "go", "instructions": "Be brief.", "tools": tools, "cache_prompt": false});
    let events = server.stream(RESPONSES, &body);
    let text = |kind| {
        format!("output_item.added content_part.added {kind}.delta {kind}.done content_part.done output_item.done")
    };
    let call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done";
    let expected = format!("created {} {} {call} {call} completed", text("reasoning_text"), text("output_text"));
    assert_eq!(types(&events).replace("in_progress ", ""), expected);
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let response = &events.last().unwrap()["response"];
    let output = response["output"].as_array().unwrap();
    assert_eq!(
        [&output[0]["content"][0]["text"], &output[1]["content"][0]["text"], &output[2]["arguments"]],
        ["Hm.", "Sure.", ARGUMENTS]
    );

    let result = json!({"type": "function_call_output", "call_id": output[2]["call_id"], "output": "4"});
    let next = |more: Value| {
        assert_eq!(
            server.ok(RESPONSES, &with(with(body.clone(), more), json!({"max_output_tokens": 1})))["status"],
            "incomplete"
        );
        prompt()
    };
    let stored = next(json!({"previous_response_id": response["id"], "input": [result]}));
    assert_eq!(stored, next(json!({"input": ([&[user("go")], &output[..], std::slice::from_ref(&result)].concat())})));
    let references = output.iter().map(|item| json!({"type": "item_reference", "id": item["id"]}));
    assert_eq!(
        stored,
        next(json!({"input": Value::from_iter([user("go")].into_iter().chain(references).chain([result]))}))
    );
    assert!(stored.contains("Be brief.") && stored.contains(JSON_CALL) && stored.contains("<tool_response>\n4\n"));

    let unstored = server.ok(RESPONSES, &with(body.clone(), json!({"store": false})));
    assert_eq!(server.post(RESPONSES, &with(body, json!({"previous_response_id": unstored["id"]}))).status, 400);
}

#[test]
fn responses_calls_functions_nested_and_custom_tools_and_passes_over_hosted_ones() {
    let call = |name| format!("<tool_call>{{\"name\": \"{name}\", \"arguments\": {{\"input\": \"a\"}}}}</tool_call>");
    let server = Running::emitting("", &["f", "crm__f", "patch"].map(call).concat());
    let function = json!({"type": "function", "name": "f", "parameters": {"type": "object", "properties": {}}});
    let tools = json!([function, {"type": "namespace", "name": "crm", "tools": [function]}, {"type": "custom", "name": "patch"}, {"type": "web_search"}]);
    let body = json!({"input": [user("go")], "tools": tools});
    let shape = |item: &Value| json!([item["type"], item["namespace"], item["name"], item["input"]]);
    let shapes =
        |body: &Value| server.ok(RESPONSES, body)["output"].as_array().unwrap().iter().map(shape).collect::<Value>();
    let nested = json!(["function_call", "crm", "f", null]);
    assert_eq!(
        shapes(&body),
        json!([["function_call", null, "f", null], nested, ["custom_tool_call", null, "patch", "a"]])
    );
    let forced =
        json!({"tool_choice": {"type": "function", "namespace": "crm", "name": "f"}, "parallel_tool_calls": false});
    assert_eq!(shapes(&with(body, forced)), json!([nested]));
}
