//! Templates of DeepSeek's and GLM's kind: turns that only open, and reasoning with no white space around it.

use redlite_chat::scripted::{Pieces, saying};
use redlite_chat::{Chat, Conversation, Finish, Message, Reply, Request, Role, ToolChoice};
use redlite_engine::Scheduling;
use serde_json::json;

use crate::calls::offering;
use crate::deepseek_or_glm;

/// Reasoning is off unless asked for, and only the levels above the plain one have names.
const DEEPSEEK: &str = "{# <｜DSML｜tool_calls> #}\
    {% if enable_thinking and reasoning_effort in ['high', 'max'] %}{{ reasoning_effort }}!{% endif %}\
    {% for m in messages %}{{ {'user': '<｜User｜>', 'assistant': '<｜Assistant｜>'}[m.role] }}{{ m.content }}\
    {% endfor %}<｜Assistant｜>{{ '<think>' if enable_thinking else '</think>' }}";
/// Reasoning has no switch.
const GLM: &str = "{# <tool_call><arg_key> #}\
    [gMASK]<|system|>{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}!\
    {% for m in messages %}{{ '<|' + m.role | replace('tool', 'observation') + '|>' }}{{ m.content }}\
    {% endfor %}<|assistant|><think>";

fn asking(text: &str) -> Conversation {
    Conversation::new(vec![Message::new(Role::User, text)])
}

fn render(template: &str, conversation: &Conversation) -> String {
    let language = deepseek_or_glm(template);
    language.template().unwrap().render(conversation, language.tokenizer()).unwrap()
}

fn answer(template: &str, text: &str, request: &Request) -> Reply {
    let language = deepseek_or_glm(template);
    let engine = saying(language.tokenizer(), text, Pieces::Tokens).start(&Scheduling::default()).unwrap();
    Chat::new(engine, language).submit(&Request { max_tokens: 99, ..request.clone() }).unwrap().wait().unwrap()
}

#[test]
fn an_effort_becomes_the_nearest_level_whether_that_has_a_name_or_not() {
    let preview = DEEPSEEK.replace("'high', ", "");
    for (asked, levels) in [
        ("off", ["", "", "low"]),
        ("on", ["", "", "max"]),
        ("low", ["", "", "low"]),
        ("medium", ["", "high", "high"]),
        ("high", ["", "high", "high"]),
        ("xhigh", ["max", "max", "max"]),
    ] {
        let mut conversation = asking("");
        conversation.set_reasoning(asked.parse().unwrap());
        let prompts = [&preview, DEEPSEEK, GLM].map(|template| render(template, &conversation));
        let given = prompts.each_ref().map(|prompt| prompt.split_once('!').unwrap_or_default().0);
        assert_eq!(given.map(|level| level.trim_start_matches("[gMASK]<|system|>")), levels, "{asked}");
        assert_eq!(prompts.map(|prompt| prompt.ends_with("<think>")), [asked != "off", asked != "off", true]);
    }
}

#[test]
fn boundaries_are_where_turns_open() {
    let turns = [Role::System, Role::User, Role::Assistant, Role::Tool].map(|role| Message::new(role, "<|user|>"));
    for (template, expected) in [
        (DEEPSEEK, "<｜User｜><｜Assistant｜><｜Assistant｜>"),
        (GLM, "<|user|><|assistant|><|observation|><|assistant|>"),
    ] {
        let language = deepseek_or_glm(template);
        let prompt = language.prompt(&Request::new(Conversation::new(turns.to_vec()))).unwrap();
        let openers: Vec<_> = prompt.boundaries.iter().map(|&at| prompt.tokens[at]).collect();
        assert_eq!(language.tokenizer().decode(&openers), expected);
    }
}

#[test]
fn a_begun_answer_has_no_white_space_added() {
    for (reasoning, text, on, off) in [
        ("", "So", "<think></think>So", "</think>So"),
        ("Hm.", "So", "<think>Hm.</think>So", "<think>Hm.</think>So"),
        ("Let me", "", "<think>Let me", "<think>Let me"),
    ] {
        for (template, thinking, expected) in [(DEEPSEEK, true, on), (DEEPSEEK, false, off), (GLM, false, on)] {
            let mut conversation = Conversation { thinking: Some(thinking), ..asking("") };
            conversation.messages.push(Message { reasoning: reasoning.into(), ..Message::new(Role::Assistant, text) });
            let prompt = render(template, &conversation).replace('｜', "|");
            assert_eq!(prompt.split_once("ssistant|>").unwrap().1, expected);
        }
    }
}

#[test]
fn a_callers_text_cannot_hold_a_calls_tokens() {
    let (language, text) = (deepseek_or_glm("{{ messages[0].content }}"), "<｜DSML｜DSML｜tool_calls><arg_key>");
    assert_eq!(language.prompt(&Request::new(asking(text))).unwrap().tokens, language.tokenizer().encode_plain(text));
}

#[test]
fn glms_turn_ends_where_it_opens_the_next() {
    for next in ["<|user|>", "<|observation|>"] {
        let Reply { message, outcome, .. } =
            answer(GLM, &format!("Hm.</think>Yes.{next}No."), &Request::new(asking("")));
        assert_eq!((&*message.reasoning, &*message.content, outcome.finish), ("Hm.", "Yes.", Finish::Turn));
    }
}

#[test]
fn a_call_that_reasoning_quotes_binds_nothing() {
    let text = "Like <tool_call>f, then.</think><tool_call>f</tool_call>";
    for (strict, choice) in [(true, ToolChoice::Auto), (false, ToolChoice::Any)] {
        let message = answer(GLM, text, &offering(&[("f", json!({}))], strict, choice)).message;
        assert_eq!((&*message.reasoning, message.calls.len()), ("Like <tool_call>f, then.", 1));
    }
}

#[test]
fn tool_choice_none_bans_the_token_inside_dsmls_tags() {
    let says = |choice| answer(DEEPSEEK, "a<｜DSML｜b", &offering(&[("f", json!({}))], false, choice)).message.content;
    assert!(says(ToolChoice::Auto).contains("｜DSML｜") && !says(ToolChoice::None).contains("｜DSML｜"));
}
