//! A GBNF grammar allows just the texts that it describes.

use redlite_chat::{Dialect, Finish, Input, Request, ToolChoice};
use serde_json::json;

use crate::calls::{Parrot, offering};

fn request(grammar: &str) -> Request {
    Request { grammar: Some(grammar.into()), ..Request::new(Input::Text("\u{1}".into())) }
}

#[test]
fn a_grammar_allows_its_texts_and_no_others() {
    let sums =
        "# Sums.\nroot ::=\n  sum \"=\" # then\nsum ::= term (\n  [-+] term\n)*\nterm ::= [0-9]+ |\n \"(\" sum \")\"";
    let cases: [(&str, &[&str], &[&str]); 9] = [
        (r#"root ::= "yes" | "no""#, &["yes", "no"], &["ye", "maybe", "no!"]),
        (sums, &["1=", "(12+(3-4))-5="], &["1+=", "(1="]),
        (r#"root ::= [a-c]{2} "-"{1,} [^a-z\]]{0, 2} "z"?"#, &["ab-", "cc--É/z"], &["a-", "ab-123", "ab-]"]),
        (r#"root ::= "\x41\u00e9\U0001F980\n\"\\" . [ぁ-ゟ]"#, &["Aé🦀\n\"\\\nの"], &["Aé🦀\n\"\\\nノ"]),
        // A greedy lexer would take the letters that must follow a run.
        ("root ::= word \"ab\" root? \"!\"\nword ::= [a-z]+", &["xab!", "abababab!!"], &["ab!", "xab!!"]),
        ("root ::= | \"a\" root \"b\"", &["", "aabb"], &["aab"]),
        ("root ::= root \"a\" | \"b\"", &["baa"], &["ab"]),
        ("root ::= <think> !</think>* <[264]> \"k\"", &["<think>a b</think>k"], &["k", "<think></think></think>k"]),
        ("root ::= \"<think>\" Start-1\r\nStart-1 ::= \"x\"\r\n", &["<think>x"], &["x"]),
    ];
    let parrot = Parrot::new(Dialect::Json);
    for (grammar, allowed, others) in cases {
        for text in allowed.iter().chain(others) {
            let reply = parrot.say(text, &request(grammar));
            let said = reply.message.content == *text && reply.outcome.finish == Finish::Turn;
            assert_eq!(said, allowed.contains(text), "{grammar}: {text:?} gave {:?}", reply.message.content);
        }
    }
}

#[test]
fn a_bad_grammar_is_refused_by_its_cause() {
    let chain: String = (0..5000).map(|n| format!("r{n} ::= \"a\" r{}\n", n + 1)).collect();
    let chat = Parrot::new(Dialect::Json).chat;
    let refusal = |request: Request| chat.submit(&request).err().unwrap().to_string();
    for (grammar, named) in [
        ("start ::= \"a\"", "\"root\""),
        ("root ::= other", "\"other\""),
        ("root ::= a\na = \"a\"", "::= on line 2"),
        ("root ::= \"a", "closing quote"),
        ("root ::= \"\\q\"", "escape"),
        ("root ::= \"a\"{3,2}", "smaller bound"),
        ("root ::= [z-a]", "grammar"),
        ("root ::= <nothing>", "one token"),
        ("root ::= <[9999]>", "grammar"),
        (&format!("root ::= {}", "(".repeat(100_000)), "nesting"),
        (&format!("root ::= \"a\"{}", "?".repeat(100_000)), "nesting"),
        (&format!("root ::= r0\n{chain}"), "nested"),
    ] {
        let message = refusal(request(grammar));
        assert!(message.contains(named), "{message}");
    }
    let grammar = Some("root ::= \"a\"".to_owned());
    assert!(refusal(Request { schema: Some(json!({})), ..request("root ::= \"a\"") }).contains("schema"));
    assert!(refusal(Request { grammar, ..offering(&[("f", json!({}))], false, ToolChoice::Auto) }).contains("tools"));
}

#[test]
fn the_deepest_grammar_that_is_taken_compiles() {
    let chain: String = (0..126).map(|n| format!("r{n} ::= \"a\" r{}\n", n + 1)).collect();
    let text = "a".repeat(126) + "b";
    for end in ["\"b\"", "\"b\" | root"] {
        let request = request(&format!("root ::= r0\n{chain}r126 ::= {end}"));
        assert_eq!(Parrot::new(Dialect::Json).say(&text, &request).message.content, text);
    }
}
