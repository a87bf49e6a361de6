use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::*;
use crate::{Conversation, Message, Role, Tool};

const JSON_CALL: &str =
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"a } \\\" </tool_call> é\"}}\n</tool_call>";

fn xml_call(parameters: &[(&str, &str)]) -> String {
    let parameters = parameters.iter().map(|(key, value)| format!("<parameter={key}>{value}</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", parameters.collect::<String>())
}

/// DSML, with `|` for its token and `'` for a double quote.
fn dsml(text: &str) -> String {
    text.replace('|', "｜DSML｜").replace('\'', "\"")
}

fn dsml_call(name: &str, parameters: &str) -> String {
    dsml(&format!("<|tool_calls>\n<|invoke name='{name}'>\n{parameters}</|invoke>\n</|tool_calls>"))
}

fn glm_call(key: &str, value: &str) -> String {
    format!("<tool_call>f<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>")
}

fn request() -> Request {
    let parameters = json!({
        "properties": {
            "s": {"type": "string"}, "i": {"type": "integer"}, "o": {"type": "object"}, "b": {"type": "boolean"},
            "maybe": {"type": ["string", "null"]}, "x": {"type": "number"}, "level": {"$ref": "#/$defs/level"},
            "either": {"anyOf": [{"type": "array"}, {"type": "null"}]}, "cycle": {"$ref": "#/properties/cycle"},
        },
        "required": ["s"],
        "$defs": {"level": {"enum": ["1", "2"]}},
    });
    let tools = vec![Tool { name: "f".into(), parameters, ..Tool::default() }];
    Request::new(Conversation { tools, ..Conversation::new(vec![Message::new(Role::User, "")]) })
}

/// Reasoning, text, each call's arguments, and the finish.
type Read = (String, String, Vec<Value>, Option<Finish>);

fn read_pieces<'p>(request: &Request, dialect: Dialect, mut pieces: impl Iterator<Item = &'p [u8]>, end: End) -> Read {
    let tools = Arc::new(Toolbox::new(&request.callable()));
    let (mut reader, mut events) = (Reader::new(request, &Prompt::default(), Some(dialect), tools), Vec::new());
    let finish = pieces.find_map(|piece| reader.push(piece, &mut events)).or_else(|| reader.finish(end, &mut events));
    let mut message = Message::new(Role::Assistant, "");
    events.iter().for_each(|event| message.add(event));
    (message.reasoning, message.content, message.calls.into_iter().map(|call| call.arguments.into()).collect(), finish)
}

/// Reads a text whole, a byte at a time, and cut in two at every byte, which must all agree.
fn read_as(request: &Request, dialect: Dialect, text: &[u8], end: End) -> Read {
    let whole = read_pieces(request, dialect, [text].into_iter(), end);
    let shown = String::from_utf8_lossy(text);
    assert_eq!(read_pieces(request, dialect, text.chunks(1), end), whole, "{shown:?} by bytes");
    for at in 0..text.len() {
        assert_eq!(
            read_pieces(request, dialect, [&text[..at], &text[at..]].into_iter(), end),
            whole,
            "{shown:?} at {at}"
        );
    }
    whole
}

fn read(dialect: Dialect, text: &str) -> Read {
    read_as(&request(), dialect, text.as_bytes(), End::Turn)
}

fn calls(reasoning: &str, text: &str, arguments: Value) -> Read {
    (reasoning.into(), text.into(), arguments.as_array().unwrap().clone(), Some(Finish::Calls))
}

fn no_calls(reasoning: &str, text: &str) -> Read {
    (reasoning.into(), text.into(), Vec::new(), None)
}

#[test]
fn text_then_a_call_whose_string_holds_markup() {
    let expected = calls("", "Let me see.", json!([{"s": "a } \" </tool_call> é"}]));
    assert_eq!(read(Dialect::Json, &format!("Let me see.\n\n{JSON_CALL}\n")), expected);
}

#[test]
fn two_xml_calls_keep_every_key() {
    let text = xml_call(&[("i", "\n1\n"), ("s", "\na\n")]) + "\n" + &xml_call(&[("s", "\nb\n")]);
    assert_eq!(read(Dialect::Xml, &text), calls("", "", json!([{"i": 1, "s": "a"}, {"s": "b"}])));
}

#[test]
fn xml_values_keep_their_bytes_and_take_their_schemas_types() {
    let cases = [
        ("s", "\n\t  x = 1\n\n", json!("\t  x = 1\n")),
        ("s", "\na < b && c &amp; <i>\n", json!("a < b && c &amp; <i>")),
        ("s", "\nx</parameter>y</tool_call>\n", json!("x</parameter>y</tool_call>")),
        ("s", "\n", json!("")),
        ("s", "007", json!("007")),
        ("s", "\"quoted\"", json!("\"quoted\"")),
        ("s", "{\"a\": 1}", json!("{\"a\": 1}")),
        ("maybe", "2027-01-02", json!("2027-01-02")),
        ("maybe", "12", json!("12")),
        ("maybe", "null", json!(null)),
        ("i", "\n7\n", json!(7)),
        ("x", "7", json!(7)),
        ("o", "{oops", json!("{oops")),
        ("o", "{\"a\": [1]}", json!({"a": [1]})),
        ("b", "True", json!(true)),
        ("level", "1", json!("1")),
        ("either", "[1]", json!([1])),
        ("cycle", "x", json!("x")),
        ("undeclared", "2", json!(2)),
    ];
    for (key, text, value) in cases {
        assert_eq!(read(Dialect::Xml, &xml_call(&[(key, text)])), calls("", "", json!([{key: value}])));
    }
}

#[test]
fn values_without_lines_of_their_own_keep_every_byte() {
    for value in ["", "\n a\n", "007", "x</arg_value>y</tool_call><tool_call>z", &dsml("x</|parameter>y</|invoke>z")] {
        let expected = calls("", "", json!([{"s": value}]));
        assert_eq!(read(Dialect::Glm, &glm_call("s", value)), expected);
        let parameter = format!("<|parameter name='s' string='true'>{value}</|parameter>\n");
        assert_eq!(read(Dialect::Dsml, &dsml_call("f", &parameter)), expected);
    }
}

#[test]
fn each_call_of_a_dsml_block_counts_once_it_is_whole() {
    let block =
        dsml("<|tool_calls>\n<|invoke name='f'>\n</|invoke>\n<|invoke name='NAME'>\n\n</|invoke>\n</|tool_calls>");
    assert_eq!(read(Dialect::Dsml, &format!("Now.\n\n{block}")), calls("", "Now.", json!([{}, {}])));
    let cut = read_as(&request(), Dialect::Dsml, &block.as_bytes()[..block.find("NAME").unwrap()], End::Cut);
    assert_eq!(cut, (String::new(), String::new(), vec![json!({})], None));
}

#[test]
fn calls_are_read_as_models_really_write_them() {
    let cases = [
        (Dialect::Xml, "<function=f>\n<parameter=i>\n1\n</parameter>\n</function>\n</tool_call>"),
        (Dialect::Xml, "<tool_call><function=f><parameter=i>1</parameter></tool_call>"),
        (Dialect::Xml, r#"<tool_call>{"name": "f", "arguments": {"i": 1}}</tool_call>"#),
        (Dialect::Json, r#"<tool_call>{"arguments": "{\"i\": 1}", "name": "f"}"#),
        (Dialect::List, r#"<|tool_call|>[{"name": "f", "arguments": {"i": 1}}]"#),
        (Dialect::List, r#"<tool_call>[{"name": "f", "parameters": {"i": 1}}]"#),
        (
            Dialect::Dsml,
            &dsml("<|invoke name='f'><|parameter name='i' string='false'>1</|parameter></|invoke></|tool_calls>"),
        ),
        (Dialect::Dsml, &dsml("<|toolcalls>\n<|invoke name='f'>\n<|parameter name='i'>1</|parameter>\n</|tool_calls>")),
        (Dialect::Dsml, &dsml_call("f", "<|parameter name='i' string='true'>1\n")),
        (Dialect::Glm, "<tool_call>f\n<arg_key>i</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        (Dialect::Glm, "<tool_call>f<arg_key>i</arg_key>1</arg_value></tool_call>"),
        (Dialect::Glm, "<tool_call>f<arg_key>i</arg_key><arg_value>1</tool_call>"),
        (Dialect::Glm, r#"<tool_call>{"name": "f", "arguments": {"i": 1}}</tool_call>"#),
    ];
    for (dialect, text) in cases {
        assert_eq!(read(dialect, text), calls("", "", json!([{"i": 1}])), "{text}");
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for text in [
        "Use <tool_call> tags.\n",
        "a\n<tool_call>\n{\"name\": oops}\n</tool_call>",
        "<tool_call>{\"na",
        " 1 <",
        "<thin",
    ] {
        assert_eq!(read(Dialect::Json, text), no_calls("", text));
    }
    let no_tools = Request::new(Conversation::new(vec![Message::new(Role::User, "")]));
    assert_eq!(read_as(&no_tools, Dialect::Json, JSON_CALL.as_bytes(), End::Turn), no_calls("", JSON_CALL));
}

#[test]
fn a_call_in_reasoning_counts_only_if_the_block_never_closes() {
    let call = xml_call(&[("i", "1")]);
    assert_eq!(read(Dialect::Xml, &format!("<think>\nHm.\n{call}")), calls("Hm.", "", json!([{"i": 1}])));
    let quoted = format!("Like\n{call}\nperhaps.");
    assert_eq!(read(Dialect::Xml, &format!("<think>\n{quoted}\n</think>\n\nNo.")), no_calls(&quoted, "No."));
    let cut = read_as(&request(), Dialect::Xml, format!("<think>\n{quoted}").as_bytes(), End::Cut);
    assert_eq!(cut, no_calls(&quoted, ""));
    assert_eq!(read(Dialect::Xml, "\n<think>\n\n</think>\n\nSay <think>."), no_calls("", "Say <think>."));
}

#[test]
fn a_limit_inside_a_call_leaks_nothing() {
    for (dialect, call) in [
        (Dialect::Json, JSON_CALL.to_owned()),
        (Dialect::Xml, xml_call(&[("s", "\né\n")])),
        (Dialect::Dsml, dsml_call("f", "<|parameter name='s' string='true'>é</|parameter>\n")),
        (Dialect::Glm, glm_call("s", "é")),
    ] {
        let text = format!("Sure.\n{call}");
        let whole = read(dialect, &text).2;
        for limit in "Sure.".len()..=text.len() {
            let (_, text, calls, finish) = read_as(&request(), dialect, &text.as_bytes()[..limit], End::Cut);
            assert_eq!((text.trim_end(), finish), ("Sure.", None), "{limit}");
            assert!(calls.is_empty() || calls == whole);
        }
    }
}

#[test]
fn characters_are_whole_or_absent() {
    let text = "é漢🦀";
    for limit in 0..=text.len() {
        let read = read_as(&request(), Dialect::Json, &text.as_bytes()[..limit], End::Cut);
        assert_eq!(read.1, text[..text.floor_char_boundary(limit)]);
    }
    assert_eq!(read_as(&request(), Dialect::Json, b"a\xFF\xE6\xBCb\x80\xC3\xA9", End::Turn).1, "abé");
}

#[test]
fn stop_strings_cut_the_answer_only() {
    let request = Request { stop: vec!["END".into(), "xENDyz".into(), String::new()], ..request() };
    let read = |text: &str| read_as(&request, Dialect::Json, text.as_bytes(), End::Turn);
    assert_eq!(read("xENDyz"), (String::new(), "x".into(), Vec::new(), Some(Finish::Stop("END".into()))));
    assert_eq!(read("xEN"), no_calls("", "xEN"));
    assert_eq!(read("<think>END</think>a"), no_calls("END", "a"));
    assert_eq!(read(&format!("EN{}", xml_call(&[("s", "END")]))), calls("", "EN", json!([{"s": "END"}])));
}

#[test]
fn without_parallel_calls_the_first_ends_the_answer() {
    let request = Request { parallel_calls: false, ..request() };
    let text = xml_call(&[("i", "1")]) + &xml_call(&[("i", "2")]);
    assert_eq!(read_as(&request, Dialect::Xml, text.as_bytes(), End::Turn), calls("", "", json!([{"i": 1}])));
}

#[test]
fn random_markup_reads_the_same_however_it_is_cut() {
    let qwen = "<tool_call>,</tool_call>,<function=f>,</function>,<parameter=s>,</parameter>,<|tool_call|>";
    let deepseek = dsml(
        "<|tool_calls>,</|tool_calls>,<|invoke name='f'>,<|invoke name='g'>,</|invoke>,\
        <|parameter name='s' string='true'>,<|parameter name='i',>,</|parameter>",
    );
    let glm =
        "<tool_call>,<tool_call>f,</tool_call>,<arg_key>s</arg_key>,<arg_key>,</arg_key>,<arg_value>,</arg_value>";
    let others = ["<think>", "</think>", "{\"name\": \"f\"}", "{", "[", "]", "\n", " ", "<", "é", "a", "EN", "D"];
    let (request, mut random) = (Request { stop: vec!["END".into()], ..request() }, StdRng::seed_from_u64(1));
    let dialects = [
        (Dialect::Json, qwen),
        (Dialect::Xml, qwen),
        (Dialect::List, qwen),
        (Dialect::Dsml, &deepseek),
        (Dialect::Glm, glm),
    ];
    for (dialect, tags) in dialects {
        let words: Vec<_> = tags.split(',').chain(others).collect();
        for round in 0..500 {
            let text: String =
                (0..random.random_range(0..9)).map(|_| words[random.random_range(0..words.len())]).collect();
            read_as(&request, dialect, text.as_bytes(), [End::Turn, End::Cut][round % 2]);
        }
    }
}

#[test]
fn a_value_without_its_closing_tag_swallows_nothing() {
    let (first, second) = ("<tool_call>\n<function=f>\n<parameter=s>\na.txt\n", xml_call(&[("i", "\n2\n")]));
    let (one, both) = (json!([{"s": "a.txt"}]), json!([{"s": "a.txt"}, {"i": 2}]));
    for (rest, expected) in [
        ("<parameter=i>\n1\n</parameter>\n</function>\n</tool_call>".into(), json!([{"s": "a.txt", "i": 1}])),
        ("<parameter=i>\n1\n</function>\n</tool_call>".into(), json!([{"s": "a.txt", "i": 1}])),
        (format!("</function>\n</tool_call>\n{second}"), both.clone()),
        (format!("</function>\n{second}"), both.clone()),
        (format!("</tool_call>\n{second}"), both),
        ("</function>".into(), one.clone()),
        ("</parameter>\n".into(), one),
    ] {
        assert_eq!(read(Dialect::Xml, &format!("{first}{rest}")), calls("", "", expected), "{rest}");
    }
    let inline = "<function=f><parameter=s>a<parameter=i>1</function></tool_call> Done.";
    assert_eq!(read(Dialect::Xml, inline), calls("", "Done.", json!([{"s": "a", "i": 1}])));
    for quoted in
        ["a <parameter=i>\n1", "a\n<parameter=other>\n1", "a\n<parameter=s>", "a\n</function>\n</tool_call>\nb"]
    {
        let text = xml_call(&[("s", &format!("\n{quoted}\n"))]);
        assert_eq!(read(Dialect::Xml, &text), calls("", "", json!([{"s": quoted}])));
    }
}

#[test]
fn values_are_mended_alike_in_every_dialect() {
    for (key, text, expected) in [
        ("either", "['x', \"it's\", 'a\\'\"\\d', (1, None),]", json!({"either": ["x", "it's", "a'\"\\d", [1, null]]})),
        ("o", "{'on': True, 'None': -1.5e3}", json!({"o": {"on": true, "None": -1.5e3}})),
        ("i", "5", json!({"i": 5})),
        ("i", "", json!({})),
        ("x", "None", json!({})),
        ("b", "null", json!({})),
        ("either", "None", json!({"either": null})),
        ("s", "None", json!({"s": "None"})),
        ("s", "['x']", json!({"s": "['x']"})),
        ("i", "many", json!({"i": "many"})),
    ] {
        let call = json!({"name": "f", "arguments": {key: text}});
        for (dialect, written) in [
            (Dialect::Xml, xml_call(&[(key, &format!("\n{text}\n"))])),
            (Dialect::Json, format!("<tool_call>{call}</tool_call>")),
            (Dialect::List, format!("<|tool_call|>[{call}]")),
            (
                Dialect::Dsml,
                dsml_call("f", &format!("<|parameter name='{key}' string='true'>@</|parameter>")).replace('@', text),
            ),
            (Dialect::Glm, glm_call(key, text)),
        ] {
            assert_eq!(read(dialect, &written), calls("", "", json!([expected])), "{written}");
        }
    }
    let python = "<tool_call>{'name': 'f', 'arguments': {'s': 'a\n}', 'b': False, 'i': None}}</tool_call>";
    assert_eq!(read(Dialect::Json, python), calls("", "", json!([{"s": "a\n}", "b": false}])));
}

#[test]
fn prose_about_a_tool_that_does_not_exist_is_no_call() {
    for (dialect, call) in [
        (Dialect::Xml, "<tool_call>\n<function=NAME>\n</function>\n</tool_call>"),
        (Dialect::Json, r#"<tool_call>{"name": "NAME", "arguments": {}}</tool_call>"#),
        (Dialect::List, r#"<|tool_call|>[{"name": "NAME"}]"#),
        (Dialect::Dsml, &dsml_call("NAME", "")),
        (Dialect::Glm, "<tool_call>NAME</tool_call>"),
    ] {
        for prose in [format!("Write {call}"), format!("Write:\n```\n{call}\n```"), format!("{call} is the form.")] {
            assert_eq!(read(dialect, &prose), no_calls("", &prose));
        }
        assert_eq!(read(dialect, &format!("Now.\n{call}\n{call}")), calls("", "Now.", json!([{}, {}])));
    }
    assert_eq!(read(Dialect::Glm, "Now.<tool_call>NAME</tool_call>"), calls("", "Now.", json!([{}])));
    for prose in ["Write <function=NAME></function> to call.", "<function=NAME></function>"] {
        assert_eq!(read(Dialect::Xml, prose), no_calls("", prose));
    }
}
