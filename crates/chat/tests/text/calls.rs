//! A valid call comes back whole, in every dialect, whether or not a grammar holds it.

use std::sync::{Arc, Mutex};

use rand::RngExt;
use redlite_chat::scripted::next_of;
use redlite_chat::{Chat, Conversation, Dialect, Finish, Language, Message, Reply, Request, Role, Tool, ToolChoice};
use redlite_engine::Scheduling;
use redlite_engine::scripted::Scripted;
use redlite_synth::vocabulary::END_OF_TURN;
use serde_json::{Map, Value, json};

use crate::schemas::Generator;
use crate::{deepseek_or_glm, harmony_metadata, language};

const DIALECTS: [Dialect; 6] =
    [Dialect::Json, Dialect::Xml, Dialect::List, Dialect::Harmony, Dialect::Dsml, Dialect::Glm];
/// The headers of a call in Harmony: as the model writes it, as its template does, and as `openai-harmony` does.
const HEADERS: [&str; 3] = [
    "<|channel|>commentary to=functions.NAME <|constrain|>json",
    " to=functions.NAME<|channel|>commentary json",
    " to=functions.NAME<|channel|>commentary <|constrain|>json",
];

/// A model that says what it was last told to, wherever it may.
pub struct Parrot {
    pub chat: Chat,
    script: Arc<Mutex<Vec<u32>>>,
    dialect: Dialect,
}

impl Parrot {
    pub fn new(dialect: Dialect) -> Self {
        let script = Arc::new(Mutex::new(Vec::new()));
        let said = script.clone();
        let mut model = Scripted::new(512, move |history| next_of(&said.lock().unwrap(), history));
        model.capacity.context = 1 << 16;
        let signed = |sign: &str| format!("{{# {sign} #}}<|im_start|>");
        let language = match dialect {
            Dialect::Json => language(&signed("<tool_call>")),
            Dialect::Xml => language(&signed("<function=")),
            Dialect::List => language(&signed("<|tool_call|>")),
            Dialect::Dsml => deepseek_or_glm(&signed("<｜DSML｜tool_calls>")),
            Dialect::Glm => deepseek_or_glm(&signed("<tool_call><arg_key>")),
            Dialect::Harmony => {
                let source = "{# <|channel|> #}<|start|>assistant{% set _ = messages %}";
                Language::with_template(&harmony_metadata(), Some(source)).unwrap()
            }
        };
        Self { chat: Chat::new(model.start(&Scheduling::default()).unwrap(), language), script, dialect }
    }

    pub fn say(&self, text: &str, request: &Request) -> Reply {
        self.draw(self.chat.language().tokenizer().encode(text), request, 50)
    }

    /// The answer may have `spare` tokens more than the script.
    pub fn draw(&self, script: Vec<u32>, request: &Request, spare: isize) -> Reply {
        let request =
            Request { max_tokens: script.len().saturating_add_signed(spare), cache: false, ..request.clone() };
        *self.script.lock().unwrap() = [&script[..], &[END_OF_TURN]].concat();
        let reply = self.chat.submit(&request).and_then(|answer| answer.wait());
        let text = || self.chat.language().tokenizer().decode(&script);
        reply.unwrap_or_else(|error| panic!("{error}\n{}\n{:?}", text(), request.input))
    }

    /// As the dialect's templates write calls.
    fn written(&self, calls: &[(&str, Value)]) -> String {
        let json = |(name, arguments): &(&str, Value)| format!(r#"{{"name": "{name}", "arguments": {arguments}}}"#);
        let parameters = |arguments: &Value, write: fn(&str, String, bool) -> String| -> String {
            let bare = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
            arguments
                .as_object()
                .unwrap()
                .iter()
                .map(|(key, value)| write(key, bare(value), value.is_string()))
                .collect()
        };
        let xml = |(name, arguments): &(&str, Value)| {
            let parameters = parameters(arguments, |key, text, _| format!("<parameter={key}>\n{text}\n</parameter>\n"));
            format!("<function={name}>\n{parameters}</function>")
        };
        let dsml = |(name, arguments): &(&str, Value)| {
            let parameters = parameters(arguments, |key, text, is_string| {
                format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">{text}</｜DSML｜parameter>\n")
            });
            let parameters = if parameters.is_empty() { "\n" } else { &parameters };
            format!("<｜DSML｜invoke name=\"{name}\">\n{parameters}</｜DSML｜invoke>\n")
        };
        let glm = |(name, arguments): &(&str, Value)| {
            let parameters =
                parameters(arguments, |key, text, _| format!("<arg_key>{key}</arg_key><arg_value>{text}</arg_value>"));
            format!("<tool_call>{name}{parameters}</tool_call>")
        };
        let tagged = |body: String| format!("<tool_call>\n{body}\n</tool_call>");
        let harmony = |(name, arguments): &(&str, Value)| {
            let arguments = arguments.to_string();
            format!("{}<|message|>{arguments}", HEADERS[arguments.len() % HEADERS.len()].replace("NAME", name))
        };
        match self.dialect {
            Dialect::Harmony => {
                let thought = "<|channel|>analysis<|message|>Use to=functions.f.".to_owned();
                let messages: Vec<_> = [thought].into_iter().chain(calls.iter().map(harmony)).collect();
                messages.join("<|end|><|start|>assistant") + "<|call|>"
            }
            Dialect::List => format!("<|tool_call|>[{}]", calls.iter().map(json).collect::<Vec<_>>().join(", ")),
            Dialect::Json => calls.iter().map(json).map(tagged).collect::<Vec<_>>().join("\n"),
            Dialect::Xml => calls.iter().map(xml).map(tagged).collect::<Vec<_>>().join("\n"),
            Dialect::Dsml => {
                format!("\n\n<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", calls.iter().map(dsml).collect::<String>())
            }
            Dialect::Glm => calls.iter().map(glm).collect(),
        }
    }

    fn calls(&self, calls: &[(&str, Value)], request: &Request) -> Vec<(String, Value)> {
        let message = self.say(&self.written(calls), request).message;
        message.calls.into_iter().map(|call| (call.name, call.arguments.into())).collect()
    }

    /// Unconstrained, strict and forced.
    fn assert_whole(&self, tools: &[(&str, Value)], calls: &[(&str, Value)]) {
        let expected: Vec<_> = calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect();
        for (strict, choice) in [(false, ToolChoice::Auto), (true, ToolChoice::Auto), (false, ToolChoice::Any)] {
            let case = format!("{:?}, strict: {strict}, {choice:?}, {}", self.dialect, json!(tools));
            let made = self.calls(calls, &offering(tools, strict, choice));
            assert!(made == expected, "{} is not {}: {case:.9000}", json!(made), json!(expected));
        }
    }
}

pub fn offering(tools: &[(&str, Value)], strict: bool, tool_choice: ToolChoice) -> Request {
    let tool = |(name, parameters): &(&str, Value)| Tool {
        name: name.to_string(),
        description: None,
        parameters: parameters.clone(),
        strict,
    };
    let tools = tools.iter().map(tool).collect();
    Request {
        tool_choice,
        ..Request::new(Conversation { tools, ..Conversation::new(vec![Message::new(Role::User, "")]) })
    }
}

fn generated_calls_come_back_whole(dialect: Dialect) {
    let parrot = Parrot::new(dialect);
    for seed in 0..50 {
        let mut generator = Generator::new(seed);
        let examples = ["get", "get.more", "mcp__a-b__é 1"].map(|name| (name, generator.tool()));
        let call = |index: usize| (examples[index].0, examples[index].1.1.clone());
        let calls: Vec<_> = (0..1 + seed % 2).map(|_| call(generator.random.random_range(0..3))).collect();
        let tools = examples.clone().map(|(name, (schema, _))| (name, schema));
        parrot.assert_whole(&tools, &calls);
        // The schema was enforced, and not given up as too hard.
        if tools[0].1["required"].get(0).is_some() {
            let made = parrot.calls(&[("get", json!({}))], &offering(&tools, false, ToolChoice::Any));
            assert!(!made.contains(&("get".into(), json!({}))), "{}", tools[0].1);
        }
    }
}

#[test]
fn generated_json_calls_come_back_whole() {
    generated_calls_come_back_whole(Dialect::Json);
}

#[test]
fn generated_xml_calls_come_back_whole() {
    generated_calls_come_back_whole(Dialect::Xml);
}

#[test]
fn generated_list_calls_come_back_whole() {
    generated_calls_come_back_whole(Dialect::List);
}

#[test]
fn generated_harmony_calls_come_back_whole() {
    generated_calls_come_back_whole(Dialect::Harmony);
}

#[test]
fn generated_dsml_calls_come_back_whole() {
    generated_calls_come_back_whole(Dialect::Dsml);
}

#[test]
fn generated_glm_calls_come_back_whole() {
    generated_calls_come_back_whole(Dialect::Glm);
}

/// Integers named `p0` and on, of which the first `required` are.
fn wide(count: usize, required: usize) -> Value {
    let properties: Map<_, _> = (0..count).map(|n| (format!("p{n}"), json!({"type": "integer"}))).collect();
    let required: Vec<_> = properties.keys().take(required).collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn numbered(numbers: impl IntoIterator<Item = usize>) -> Value {
    numbers.into_iter().map(|n| (format!("p{n}"), n)).collect()
}

#[test]
fn large_schemas_and_many_tools_are_served() {
    let names: Vec<_> = (0..1000).map(|n| format!("tool_{n}")).collect();
    let many: Vec<_> = names.iter().map(|name| (name.as_str(), wide(8, 2))).collect();
    let bounded = json!({"properties": {"text": {"type": "string", "maxLength": 5000}}});
    for parrot in DIALECTS.map(Parrot::new) {
        parrot.assert_whole(&many, &[("tool_999", numbered([7, 1, 0])), ("tool_9", numbered([0, 1]))]);
        parrot.assert_whole(&[("f", wide(3000, 0))], &[("f", numbered([2999, 3, 500, 0]))]);
        parrot.assert_whole(&[("f", wide(64, 64))], &[("f", numbered((0..64).rev()))]);
        parrot.assert_whole(&[("f", wide(110, 100))], &[("f", numbered([105].into_iter().chain(0..100)))]);
        parrot.assert_whole(&[("f", bounded.clone())], &[("f", json!({"text": "é line\n".repeat(500)}))]);
    }
    for count in [501, 2000] {
        let request = Request { schema: Some(wide(count, 0)), ..offering(&[], false, ToolChoice::Auto) };
        let text = r#"{"p0": 1, "p500": 2}"#;
        assert_eq!(Parrot::new(Dialect::Xml).say(text, &request).message.content, text);
    }
}

#[test]
fn schemas_that_are_broken_or_explode_still_give_the_call() {
    let chain: Map<_, _> = (0..1000)
        .map(|n| (format!("d{n}"), json!({"properties": {"p0": {"$ref": format!("#/$defs/d{}", n + 1)}}})))
        .collect();
    let either = json!({"anyOf": [{"minimum": 0}, {"maximum": 9}]});
    for odd in [
        json!({"$ref": "#/$defs/d0"}),
        json!({"allOf": vec![either; 40]}),
        json!({"$ref": "#/properties/p0"}),
        json!({"$ref": "https://a.example/schema.json"}),
        json!({"type": "int", "minimum": "0", "required": true, "items": 3, "enum": []}),
        json!({"type": "integer", "minimum": 0, "maximum": -1}),
        json!({"type": ["array", "integer"], "minItems": u64::MAX, "maxItems": 0}),
        json!("integer"),
        json!({"anyOf": [{"type": "string", "pattern": "^a{9}$", "maxLength": 2}, {"enum": [0]}]}),
    ] {
        let tool = json!({"properties": {"p0": odd}, "required": ["p0"], "$defs": chain});
        for parrot in DIALECTS.map(Parrot::new) {
            parrot.assert_whole(&[("f", tool.clone())], &[("f", numbered([0]))]);
        }
    }
}

#[test]
fn a_string_that_nothing_fits_does_not_end_the_call() {
    let tool = json!({"properties": {"s": {"type": "string", "pattern": "^a{9}$", "maxLength": 2}}, "required": ["s"]});
    for parrot in DIALECTS.map(Parrot::new) {
        parrot.assert_whole(&[("f", tool.clone())], &[("f", json!({"s": "aa"}))]);
    }
}

#[test]
fn a_call_that_breaks_its_schema_is_not_let_through() {
    let text = |rules: Value| json!({"properties": {"s": rules}, "required": ["s"]});
    let union = json!({"oneOf": [text(json!({"const": "a"})), wide(1, 1)]});
    for parrot in DIALECTS.map(Parrot::new) {
        for (schema, arguments) in [
            (wide(3, 2), numbered([2, 0])),
            (wide(3, 2), numbered([0, 1, 3])),
            (wide(100, 100), numbered(0..99)),
            (wide(100, 100), numbered(1..100)),
            (text(json!({"type": "integer", "minimum": 5})), json!({"s": 1})),
            (union.clone(), json!({})),
            (union.clone(), json!({"s": "a", "p0": 0})),
            (text(json!({"type": "string", "maxLength": 3})), json!({"s": "four"})),
            (text(json!({"type": "string", "pattern": "^a$|^b$"})), json!({"s": "ab"})),
            (text(json!({"type": "array", "items": wide(2, 2)})), json!({"s": [{"p1": 1}]})),
            (text(json!({"type": "array", "maxItems": 1})), json!({"s": [1, 2]})),
        ] {
            let calls = [("f", arguments)];
            let let_through = |strict| {
                let made = parrot.calls(&calls, &offering(&[("f", schema.clone())], strict, ToolChoice::Auto));
                made.iter().any(|(_, arguments)| *arguments == calls[0].1)
            };
            assert!(let_through(false) && !let_through(true), "{:?}: {schema} {calls:?}", parrot.dialect);
        }
    }
}

#[test]
fn a_strict_tool_binds_a_function_with_no_tag_before_it() {
    let (parrot, request) = (Parrot::new(Dialect::Xml), offering(&[("f", wide(1, 1))], true, ToolChoice::Auto));
    let reply = parrot.say("<function=f>\n</function>", &request);
    assert!(reply.message.calls.iter().all(|call| !call.arguments.is_empty()));
    let prose = "Write <function=NAME>\n</function>.";
    let reply = parrot.say(prose, &request);
    assert_eq!((reply.message.content.as_str(), reply.outcome.finish), (prose, Finish::Turn));
}

#[test]
fn a_name_that_starts_another_is_held_to_its_own_schema() {
    let text = json!({"properties": {"s": {"type": "string"}}, "required": ["s"]});
    // The vocabulary has a token for `ab`, which reaches past the first name.
    let tools = [("a", wide(1, 1)), ("ab", Value::Null), ("abc", text)];
    let quoting = json!({"s": "<tool_call>a and <tool_call>ab"});
    for parrot in DIALECTS.map(Parrot::new) {
        parrot.assert_whole(&tools, &[("abc", quoting.clone()), ("a", numbered([0])), ("ab", json!({}))]);
        for (name, arguments) in [("a", json!({})), ("ab", numbered([0])), ("abc", numbered([0]))] {
            let calls = [("ab", json!({})), (name, arguments.clone())];
            let let_through = |strict| {
                let made = parrot.calls(&calls, &offering(&tools, strict, ToolChoice::Auto));
                made.get(1) == Some(&(name.into(), arguments.clone()))
            };
            assert!(let_through(false) && !let_through(true), "{:?}: {name}", parrot.dialect);
        }
    }
}

#[test]
fn dsml_tells_a_string_from_what_it_looks_like() {
    let (parrot, either) = (Parrot::new(Dialect::Dsml), json!({"type": ["string", "integer", "null"], "minimum": 5}));
    let tools = [("f", json!({"properties": {"x": either}}))];
    parrot.assert_whole(&tools, &[json!("1"), json!(7), json!("null"), json!(null)].map(|x| ("f", json!({"x": x}))));
    let made = parrot.calls(&[("f", json!({"x": 1}))], &offering(&tools, true, ToolChoice::Auto));
    assert!(!made.contains(&("f".into(), json!({"x": 1}))));
}
