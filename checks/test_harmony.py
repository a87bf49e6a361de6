"""gpt-oss's tokenizer and format, against `openai-harmony`, with the real vocabulary and the published template."""

import base64
import json

import gguf
import openai_harmony as harmony
import pytest
from serving import CHAT, scripted, user
from sources import llama_template, o200k
from test_templates import TOOLS, WITHOUT_CALLS, assistant, given, ours, result, theirs
from test_tokenizer import TEXTS
from vocabularies import our_ids, write_vocabulary

VOCABULARY = 201_088
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OFFER = [{"type": "function", "function": {"name": "get_weather", "description": "Now.", "parameters": WEATHER}}]
THOUGHT = "<|channel|>analysis<|message|>Ask the tool 🦀.<|end|><|start|>assistant"
ARGUMENTS = '<|message|>{"city":"Tromsø"}<|call|>'
REPLIES = {
    "[channel]": THOUGHT + "<|channel|>commentary to=functions.get_weather <|constrain|>json" + ARGUMENTS,
    "[role]": THOUGHT + " to=functions.get_weather<|channel|>commentary json" + ARGUMENTS,
    "[remark]": THOUGHT
    + "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    + "<|channel|>commentary to=functions.get_weather<|constrain|>json"
    + ARGUMENTS,
    "[answer]": THOUGHT + '<|channel|>final<|message|>{"city": "Tromsø"}<|return|>',
}


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """The library checks the vocabulary against its own hash."""
    folder = tmp_path_factory.mktemp("encodings")
    (folder / "o200k_base.tiktoken").symlink_to(o200k())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


@pytest.fixture(scope="module")
def words():
    return [base64.b64decode(line.split()[0]) for line in o200k().read_text().splitlines()]


@pytest.fixture(scope="module")
def source():
    return llama_template("openai-gpt-oss-120b").read_text()


@pytest.fixture(scope="module")
def model(encoding, words, source, tmp_path_factory):
    """As in a converted tokenizer, any two tokens that spell a third are a merge."""
    letters = gguf.vocab.bytes_to_unicode()
    tokens = [word.decode("latin-1").translate(letters) for word in words]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    merges = []
    for token in tokens:
        pairs = [(token[:at], token[at:]) for at in range(1, len(token)) if token[:at] in ranks and token[at:] in ranks]
        merges += map(" ".join, sorted(pairs, key=lambda pair: (ranks[pair[0]], ranks[pair[1]])))
    specials = [encoding.decode([token]) for token in range(len(words), VOCABULARY)]
    kinds = dict.fromkeys(tokens, gguf.TokenType.NORMAL) | dict.fromkeys(specials, gguf.TokenType.CONTROL)
    assert len(kinds) == VOCABULARY
    path = tmp_path_factory.mktemp("harmony") / "vocabulary.gguf"
    return write_vocabulary(path, "gpt-4o", kinds, merges, source, eos="<|return|>")


@pytest.fixture(scope="module")
def server(model):
    with scripted(model, list(REPLIES.items())) as running:
        yield running


def test_ids(encoding, words, model):
    """Each word of the vocabulary is among the texts, since the reference looks a word up before it merges."""
    cases = "getHTTPÉté ÉCOLE'S ǅemal it'ſ ПриветМир ʰa a/b;\n//c <|start|>a<|end|>"
    text = "".join(TEXTS.values()) + cases + "1".join(word.decode(errors="ignore") for word in words)
    assert our_ids(model, text) == encoding.encode(text, allowed_special="all")


def test_prompts_are_those_of_transformers(server, source):
    thought = assistant("", {"a": 1}, reasoning_content="hm", thinking="hm")
    with_calls = [
        given(user("a"), thought, result(), tools=TOOLS),
        given(user("a"), assistant("b", {}), result(), thought, result(), tools=OFFER, reasoning_effort="high"),
        given(user("a"), thought, result(), assistant("c"), user("d"), tools=OFFER),
    ]
    expected = [(body, text) for body in WITHOUT_CALLS + with_calls if (text := theirs(source, body)) is not None]
    assert len(expected) >= 9
    for body, text in expected:
        assert ours(server, body) == text, body


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "integer", "enum": [1, 2], "default": 1},
        {"oneOf": [{"type": "string", "description": 1}, {"type": "null"}], "default": None},
        {"type": "object", "properties": {"a": True}, "required": True},
    ],
)
def test_a_schema_that_breaks_the_template_is_served(server, source, odd):
    tool = {"name": "f", "description": "F.", "parameters": {"properties": {"odd": odd}}}
    body = given(user("a"), tools=[{"type": "function", "function": tool}])
    assert theirs(source, body) is None
    assert "type f = (_: {\nodd?: " in ours(server, body)


def test_parallel_calls_are_replayed_as_messages_that_the_reference_reads(encoding, server):
    turn = assistant("Wait.", {"a": 1}, {"a": 2}, reasoning_content="Hm.")
    turn["tool_calls"][1]["function"]["name"] = "g"
    prompt = ours(server, given(user("a"), turn, result(1) | {"content": "G"}, result(0) | {"content": "F"}))
    tokens = encoding.encode(prompt.removesuffix("<|start|>assistant"), allowed_special="all")
    messages = encoding.parse_messages_from_completion_tokens(tokens)[2:]
    assert [(one.author.name, one.channel, one.recipient, one.content[0].text) for one in messages] == [
        (None, "analysis", None, "Hm."),
        (None, "commentary", None, "Wait."),
        (None, "commentary", "functions.f", '{"a": 1}'),
        ("functions.f", "commentary", "assistant", '"F"'),
        (None, "commentary", "functions.g", '{"a": 2}'),
        ("functions.g", "commentary", "assistant", '"G"'),
    ]


@pytest.mark.parametrize(
    ("cue", "asked"),
    [
        *[(cue, {}) for cue in REPLIES],
        *[(cue, {"tools": [{"function": OFFER[0]["function"] | {"strict": True}}]}) for cue in REPLIES],
        ("[channel]", {"tool_choice": "required"}),
        ("[role]", {"tool_choice": "required", "parallel_tool_calls": False}),
        ("[answer]", {"tool_choice": "none"}),
        ("[answer]", {"response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER}}}),
    ],
)
def test_replies_are_read_as_the_reference_reads_them(encoding, server, cue, asked):
    tokens = encoding.encode(REPLIES[cue], allowed_special="all")
    assert tokens[-1] in encoding.stop_tokens_for_assistant_actions()
    thought, *said = encoding.parse_messages_from_completion_tokens(tokens, harmony.Role.ASSISTANT)
    message = server.json(CHAT, {"messages": [user(cue)], "tools": OFFER} | asked)["choices"][0]["message"]
    assert message["reasoning_content"] == thought.content[0].text
    assert (message["content"] or "") == "".join(one.content[0].text for one in said if not one.recipient)
    calls = [call["function"] for call in message.get("tool_calls", [])]
    assert [(f"functions.{call['name']}", json.loads(call["arguments"])) for call in calls] == [
        (one.recipient, json.loads(one.content[0].text)) for one in said if one.recipient
    ]
