//! What a request is charged covers what its answer really holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use redlite_synth::{Size, Spec};
use serde_json::Map;

use super::*;
use crate::{Conversation, Tool, ToolChoice};

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The most that is held between the tokens of an answer.
fn most_held(grammars: &Grammars, request: &Request, dialect: Dialect, text: &str) -> usize {
    let start = HELD.get();
    let tools = Arc::new(Toolbox::new(&request.callable()));
    let mut guide = grammars.constraint(request, &Prompt::default(), Some(dialect), &tools).unwrap().unwrap();
    let mut most = HELD.get();
    for token in grammars.tokenizer.encode(text) {
        guide.accept(token).unwrap();
        most = most.max(HELD.get());
    }
    (most - start) as usize
}

fn object(count: usize, property: impl Fn(usize) -> Value) -> Value {
    let properties: Map<_, _> = (0..count).map(|n| (format!("parameter_{n}"), property(n))).collect();
    json!({"type": "object", "properties": properties, "required": ["parameter_0"]})
}

fn forcing(count: usize, parameters: &Value) -> Request {
    let tool = |n| Tool { name: format!("server__tool_{n}"), parameters: parameters.clone(), ..Tool::default() };
    let conversation = Conversation { tools: (0..count).map(tool).collect(), ..Conversation::default() };
    Request { tool_choice: ToolChoice::Any, ..Request::new(conversation) }
}

#[test]
fn the_charge_covers_what_is_held() {
    let metadata = Spec { size: Size { vocab: 1024, ..Size::MICRO }, ..Spec::qwen3next() }.draft().metadata;
    let grammars = Grammars::new(Arc::new(Tokenizer::new(&metadata).unwrap()));
    let words = "Some words, and some more. ".repeat(20);
    let json_call = format!(r#"<tool_call>{{"name": "server__tool_0", "arguments": {{"parameter_0": "{words}"}}}}"#);
    let xml_call = format!("<tool_call>\n<function=server__tool_0>\n<parameter=parameter_0>\n{words}\n</parameter>\n");
    let dsml_call = format!(
        "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"server__tool_0\">\n<｜DSML｜parameter name=\"parameter_0\" string=\"true\">{words}"
    );
    let glm_call = format!("<tool_call>server__tool_0<arg_key>parameter_0</arg_key><arg_value>{words}</arg_value>");
    let answer = format!(r#"{{"parameter_0": "{words}"}}"#);
    let plain = |n: usize| json!({"type": (["string", "integer", "boolean"][n % 3]), "description": "What it is for."});
    let bounded = |n: usize| json!({"type": "string", "maxLength": 1000 + n});
    let mixed = |n: usize| match n % 4 {
        0 => json!({"type": "string", "pattern": format!("^[\\w ,.]+x{{0,{n}}}$")}),
        1 => json!({"type": "string", "format": "uri"}),
        2 => json!({"type": "number", "minimum": n, "maximum": 100_000.5}),
        _ => json!({"type": "array", "items": object(3, plain), "maxItems": 50}),
    };
    // The vocabulary's tries are shared by all requests.
    most_held(&grammars, &forcing(1, &json!({})), Dialect::Json, "<");

    let mut cases = Vec::new();
    for (tools, schema) in [
        (1, object(8, plain)),
        (200, object(8, plain)),
        (1, object(501, plain)),
        (1, object(8, bounded)),
        (1, object(200, bounded)),
        (1, object(8, mixed)),
        (1, object(200, mixed)),
    ] {
        cases.push((forcing(tools, &schema), Dialect::Json, &json_call));
        cases.push((forcing(tools, &schema), Dialect::Xml, &xml_call));
        cases.push((forcing(tools, &schema), Dialect::Dsml, &dsml_call));
        cases.push((forcing(tools, &schema), Dialect::Glm, &glm_call));
        cases.push((Request { schema: Some(schema), ..Request::new(Conversation::default()) }, Dialect::Json, &answer));
    }
    let choices: String = (0..500).map(|n| format!(" | \"choice {n}\" root")).collect();
    for grammar in ["root ::= .{0,900}".into(), "root ::= [^!]* | \"!\" root".into(), format!("root ::= .*{choices}")] {
        cases.push((
            Request { grammar: Some(grammar), ..Request::new(Conversation::default()) },
            Dialect::Json,
            &words,
        ));
    }
    for (case, (request, dialect, text)) in cases.iter().enumerate() {
        let (held, charged) = (most_held(&grammars, request, *dialect, text), request.held_bytes());
        assert!(held <= charged, "case {case}: {held} held, {charged} charged");
    }
    assert!(forcing(200, &object(8, plain)).held_bytes() < 1 << 20);
}
