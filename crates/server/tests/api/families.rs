//! The formats of gpt-oss, DeepSeek V4 and GLM, through each API.

use redlite_chat::Language;
use redlite_chat::scripted::{Pieces, saying};
use redlite_engine::Scheduling;
use redlite_synth::{Size, Spec, vocabulary};
use serde_json::{Value, json};

use crate::harness::*;

/// How a family's model writes the reasoning `Hm.`, the remark `Wait.`, a call, and the start of an answer.
struct Family {
    /// Enough of one to open an answer. Without it, Harmony's.
    template: Option<&'static str>,
    thought: &'static str,
    remark: &'static str,
    call: &'static str,
    answer: &'static str,
}

const HARMONY: Family = Family {
    template: None,
    thought: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    remark: "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant",
    call: r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}<|call|>"#,
    answer: "<|channel|>final<|message|>",
};
const DEEPSEEK: Family = Family {
    template: Some("{# <｜DSML｜tool_calls> #}{{ '<think>' if enable_thinking else '</think>' }}"),
    thought: "Hm.</think>",
    remark: "Wait.",
    call: "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n\
        <｜DSML｜parameter name=\"n\" string=\"false\">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    answer: "",
};
const GLM: Family = Family {
    template: Some("{# <tool_call><arg_key> #}<think>"),
    call: "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>",
    ..DEEPSEEK
};

impl Family {
    /// A model that reasons, and then says this.
    fn serving(&self, said: &[&str]) -> Running {
        let mut metadata = Spec { size: Size { vocab: VOCAB, ..Size::MICRO }, ..Spec::qwen3next() }.draft().metadata;
        match self.template {
            Some(template) => drop(metadata.insert("tokenizer.chat_template", template)),
            None => vocabulary::harmony(&mut metadata),
        }
        let language = Language::new(&metadata).unwrap();
        let model = saying(language.tokenizer(), &(self.thought.to_owned() + &said.concat()), Pieces::Tokens);
        Running::custom(&model, language, &Scheduling::default(), settings())
    }
}

/// The reasoning, text and arguments in an API's answer, after checking that its stream has the same.
fn parts(server: &Running, path: &str, body: &Value) -> [String; 3] {
    let text = |value: &Value| match value {
        Value::Null => String::new(),
        other => other.as_str().map_or(other.to_string(), str::to_owned),
    };
    if path == CHAT {
        let message = &server.chat(body)["message"];
        let arguments = &message["tool_calls"][0]["function"]["arguments"];
        return [&message["reasoning_content"], &message["content"], arguments].map(text);
    }
    // The list of items; and for each part its item's type and field, and its delta's.
    let (list, places) = match path {
        MESSAGES => (
            "content",
            [
                ("thinking", "/thinking", "content_block_delta", "/delta/thinking"),
                ("text", "/text", "content_block_delta", "/delta/text"),
                ("tool_use", "/input", "content_block_delta", "/delta/partial_json"),
            ],
        ),
        _ => (
            "output",
            [
                ("reasoning", "/content/0/text", "response.reasoning_text.delta", "/delta"),
                ("message", "/content/0/text", "response.output_text.delta", "/delta"),
                ("function_call", "/arguments", "response.function_call_arguments.delta", "/delta"),
            ],
        ),
    };
    let joined = |items: &[Value], kind: &str, field: &str| -> String {
        items.iter().filter(|item| item["type"] == kind).filter_map(|item| item.pointer(field)).map(text).collect()
    };
    let (whole, events) = (server.ok(path, body), server.stream(path, body));
    places.map(|(item, field, event, delta)| {
        let part = joined(whole[list].as_array().unwrap(), item, field);
        assert_eq!(joined(&events, event, delta), part, "{path}");
        part
    })
}

fn thinking(path: &str) -> Value {
    let switch = if path == RESPONSES {
        json!({"reasoning": {"effort": "high"}})
    } else {
        json!({"thinking": {"type": "enabled"}})
    };
    with(asking(path, "go"), switch)
}

#[test]
fn reasoning_a_remark_and_a_call_come_apart() {
    for family in [HARMONY, DEEPSEEK, GLM] {
        let (free, forced) = (family.serving(&[family.remark, family.call]), family.serving(&[family.call]));
        let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
        for strict in [false, true] {
            let function = json!({"name": "f", "parameters": schema, "strict": strict});
            for (path, tool, choice) in [
                (CHAT, json!({"type": "function", "function": function}), json!("required")),
                (
                    MESSAGES,
                    json!({"name": "f", "input_schema": schema, "strict": strict}),
                    json!({"type": "tool", "name": "f"}),
                ),
                (RESPONSES, with(function, json!({"type": "function"})), json!("required")),
            ] {
                let body = with(thinking(path), json!({"tools": [tool]}));
                assert_eq!(parts(&free, path, &body), ["Hm.", "Wait.", r#"{"n":1}"#]);
                assert_eq!(
                    parts(&forced, path, &with(body, json!({"tool_choice": choice}))),
                    ["Hm.", "", r#"{"n":1}"#]
                );
            }
        }
    }
}

#[test]
fn a_schema_holds_the_answer_after_reasoning() {
    for family in [HARMONY, DEEPSEEK, GLM] {
        let server = family.serving(&[family.answer, "No."]);
        let format = json!({"type": "json_schema", "schema": {"const": [7]}});
        for (path, asked) in [
            (CHAT, json!({"response_format": format})),
            (MESSAGES, json!({"output_config": {"format": format}})),
            (RESPONSES, json!({"text": {"format": format}})),
        ] {
            assert_eq!(parts(&server, path, &thinking(path)), ["Hm.", "No.", ""]);
            assert_eq!(parts(&server, path, &with(thinking(path), asked)), ["Hm.", "[7]", ""]);
        }
    }
}

#[test]
fn each_apis_effort_reaches_the_prompt() {
    let server = HARMONY.serving(&[]);
    for (asked, level) in [
        (json!({}), "medium"),
        (json!({"reasoning_effort": "none"}), "low"),
        (json!({"reasoning": {"effort": "xhigh"}}), "high"),
        (json!({"output_config": {"effort": "max"}}), "high"),
        (json!({"thinking": {"type": "disabled"}}), "low"),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), "low"),
    ] {
        let prompt = server.ok("/apply-template", &with(asking(CHAT, "go"), asked))["prompt"].to_string();
        assert!(prompt.contains(&format!("Reasoning: {level}<")), "{prompt}");
    }
}
