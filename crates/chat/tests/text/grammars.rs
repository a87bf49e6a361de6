//! A model that draws at random must still give output of the demanded form.

use redlite_chat::scripted::{Pieces, next_of, saying};
use redlite_chat::{Chat, Conversation, Finish, Message, Reply, Request, Role, Tool, ToolChoice};
use redlite_engine::scripted::Scripted;
use redlite_engine::{Sampling, Scheduling};
use redlite_synth::vocabulary::TEMPLATE;
use serde_json::{Value, json};

use crate::{harmony_language, language};

const DIALECTS: [&str; 5] =
    ["", "{# <function= #}", "{# <|tool_call|> #}", "{# <｜DSML｜tool_calls> #}", "{# <arg_key> #}"];

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "flag": {"type": "boolean"},
            "unit": {"$ref": "#/$defs/unit"},
            "count": {"type": "integer", "minimum": 3, "maximum": 9},
            "code": {"type": "string", "pattern": "^[a-c/]{2}\\d$"},
            "note": {"type": "string", "minLength": 1, "maxLength": 4},
            "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        },
        "required": ["unit", "count", "code", "note", "units"],
        "additionalProperties": false,
        "$defs": {"unit": {"enum": ["C", "7"]}},
    })
}

fn assert_fits(value: &Value) {
    let is_unit = |unit: &Value| unit == "C" || unit == "7";
    let (code, note, units) =
        (value["code"].as_str().unwrap(), value["note"].as_str().unwrap(), value["units"].as_array().unwrap());
    assert!(is_unit(&value["unit"]) && units.len() <= 2 && units.iter().all(is_unit), "{value}");
    assert!((3..=9).contains(&value["count"].as_i64().unwrap()), "{value}");
    assert!(code.len() == 3 && code.trim_start_matches(['a', 'b', 'c', '/']).parse::<u8>().is_ok(), "{value}");
    assert!((1..=4).contains(&note.chars().count()), "{value}");
    assert_eq!(value.as_object().unwrap().len(), 5 + usize::from(value["flag"].is_boolean()), "{value}");
}

fn start(template: &str, model: &Scripted) -> Chat {
    Chat::new(model.start(&Scheduling::default()).unwrap(), language(template))
}

fn aimless() -> Scripted {
    Scripted::with_logits(512, |_| vec![0.0; 512])
}

fn request(seed: u64, strict: bool) -> Request {
    let tool = |name: &str, parameters| Tool { name: name.into(), description: None, parameters, strict };
    let tools = vec![tool("measure", schema()), tool("wait", Value::Null)];
    let sampling = Sampling { temperature: 1.0, seed: Some(seed), ..Sampling::GREEDY };
    let conversation = Conversation { tools, ..Conversation::new(vec![Message::new(Role::User, "go")]) };
    Request { sampling, max_tokens: 5000, ..Request::new(conversation) }
}

fn ask(chat: &Chat, request: &Request) -> Reply {
    chat.submit(request).unwrap().wait().unwrap()
}

#[test]
fn an_answer_fits_its_schema() {
    let chat = start(TEMPLATE, &aimless());
    for seed in 0..10 {
        let reply =
            ask(&chat, &Request { schema: Some(schema()), tool_choice: ToolChoice::None, ..request(seed, false) });
        assert_eq!(reply.outcome.finish, Finish::Turn);
        assert_fits(&serde_json::from_str(&reply.message.content).unwrap());
    }
}

#[test]
fn forced_calls_fit_their_tools_in_every_dialect() {
    for language in DIALECTS.map(|sign| language(&format!("{sign}{TEMPLATE}"))).into_iter().chain([harmony_language()])
    {
        let sign = format!("{:?}", language.template().unwrap().dialect());
        let (chat, mut most_calls) = (Chat::new(aimless().start(&Scheduling::default()).unwrap(), language), 0);
        for seed in 0..20 {
            let named = seed % 2 == 0;
            let tool_choice = if named { ToolChoice::Among(vec!["measure".into()]) } else { ToolChoice::Any };
            let Reply { message, outcome, .. } =
                ask(&chat, &Request { tool_choice, parallel_calls: !named, ..request(seed, false) });
            assert_eq!((outcome.finish, message.content.as_str()), (Finish::Calls, ""), "{sign}");
            assert!(!named || message.calls.len() == 1 && message.calls[0].name == "measure");
            most_calls = most_calls.max(message.calls.len());
            for call in message.calls {
                match call.name.as_str() {
                    "wait" => assert!(call.arguments.is_empty()),
                    _ => assert_fits(&call.arguments.into()),
                }
            }
        }
        assert!(most_calls > 1, "{sign}");
    }
}

/// A model that says `text` where it may, and is aimless from where it may not.
fn wilful(text: &str) -> Scripted {
    saying(language(TEMPLATE).tokenizer(), text, Pieces::Tokens)
}

#[test]
fn reasoning_that_the_prompt_opens_comes_before_the_schema() {
    let script = language(TEMPLATE).tokenizer().encode("Hm, <b>.\n</think>");
    let chat = start(&format!("{TEMPLATE}<think>"), &Scripted::new(512, move |history| next_of(&script, history)));
    let reply =
        ask(&chat, &Request { schema: Some(json!({"enum": [1]})), tool_choice: ToolChoice::None, ..request(1, false) });
    assert_eq!((reply.message.reasoning.as_str(), reply.message.content.as_str()), ("Hm, <b>.", "1"));
}

#[test]
fn a_strict_tool_binds_once_the_model_chooses_to_call() {
    let chat = start(TEMPLATE, &wilful("Yes.<tool_call>\n{\"name\": \"measure\", \"arguments\": {}}\n</tool_call>"));
    assert!(ask(&chat, &request(1, false)).message.calls[0].arguments.is_empty());
    let message = ask(&chat, &Request { parallel_calls: false, ..request(1, true) }).message;
    assert_eq!(message.content, "Yes.");
    assert_fits(&message.calls[0].arguments.clone().into());
}

#[test]
fn tool_choice_none_bans_the_call_token() {
    let chat = start(TEMPLATE, &wilful("<tool_call>\n{\"name\": \"wait\"}\n</tool_call>"));
    let message = ask(&chat, &Request { tool_choice: ToolChoice::None, max_tokens: 8, ..request(1, false) }).message;
    assert!(message.calls.is_empty() && !message.content.contains("<tool_call>"), "{message:?}");
}

#[test]
fn what_cannot_be_enforced_is_refused() {
    let chat = start(TEMPLATE, &aimless());
    let refusal = |request: Request| chat.submit(&request).err().unwrap().to_string();
    for (schema, named) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"$ref": "elsewhere.json"}), "elsewhere.json"),
        (json!(3), "object"),
    ] {
        let message = refusal(Request { schema: Some(schema), ..request(1, false) });
        assert!(message.contains(named), "{message}");
    }
    assert!(
        refusal(Request { tool_choice: ToolChoice::Among(vec!["fly".into()]), ..request(1, false) }).contains("fly")
    );
}
