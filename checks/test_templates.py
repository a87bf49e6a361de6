"""Prompts are what `transformers` renders, for the published templates of every family that runs here."""

import base64
import copy
import json
import urllib.error

import gguf
import pytest
from serving import png, scripted, serve, user
from sources import llama_source, trl_templates
from transformers.utils.chat_template_utils import render_jinja_template

ODD = "  a <b> & 'c' \"d\" \\ é漢🦀\t\r\n\x1f\x7f {{ x }} \n"
PROPERTIES = {
    "z": {"type": ["string", "null"], "description": ODD, "default": None, "enum": ["a", "é"]},
    "a": {"type": "number", "minimum": 1e-7, "maximum": 1e16, "multipleOf": 2.0, "deprecated": False},
    "o": {"type": "object", "properties": {}, "required": []},
    "l": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/it's"}}, {"type": "null"}], "default": [1.5, True]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["z"], "$defs": {"it's": {"const": ODD}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": ODD, "parameters": PARAMETERS}}]
PLAIN = {"type": "object", "properties": {"a": {"type": "number", "description": "A."}}, "required": ["a"]}
PLAIN_TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": PLAIN}}]
BARE_TOOL = {"type": "function", "function": {"name": "g"}}
ARGUMENTS = {"z": ODD, "a": 1e-7, "o": {"b": [True, None, 1.5], "a": {}}, "t": True, "n": None, "l": [ODD, 1e16]}
ROOM = b"?" * 32768
SYSTEM = {"role": "system", "content": ODD}
PARTS = {"role": "user", "content": [{"type": "text", "text": text} for text in ("one ", "two")]}


def assistant(text, *arguments, **more):
    calls = [
        {"id": str(place), "type": "function", "function": {"name": "f", "arguments": each}}
        for place, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": text, **more} | ({"tool_calls": calls} if calls else {})


def result(place=0):
    return {"role": "tool", "tool_call_id": str(place), "content": f"{place}{ODD}"}


def given(*messages, tools=None, **variables):
    return {"messages": list(messages), "tools": tools, "chat_template_kwargs": variables}


THOUGHT = assistant(ODD, reasoning_content="hm")
WITHOUT_CALLS = [
    given(user(ODD)),
    given(user("\x1c\u00a0a\u2003\x85\x1f")),
    given(SYSTEM, user("a"), THOUGHT, user("")),
    given(user("a"), THOUGHT, user("b"), enable_thinking=True, preserve_thinking=True, thinking=True),
    given(user("a"), THOUGHT, user("b"), enable_thinking=False, preserve_thinking=False, controls={"length": "short"}),
    given(user("a"), THOUGHT, user("b"), assistant("c"), user("d"), enable_thinking=True, drop_thinking=False),
    given(user("a"), THOUGHT, user("b"), clear_thinking=True),
    given(SYSTEM, user("a"), reasoning_effort="low"),
    given(user("a"), documents=[{"doc_id": 1, "title": "t", "text": ODD}]),
    given(user("a"), tools=TOOLS),
    given(SYSTEM, user("a"), THOUGHT, user("b"), tools=PLAIN_TOOLS),
    given(user("a"), tools=[*TOOLS, BARE_TOOL]),
    given(SYSTEM, user("a"), assistant("b"), result(), tools=TOOLS),
]
WITH_CALLS = [
    given(user("a"), assistant("", {"a": 1}, {"a": 2}), result(0), result(1), tools=PLAIN_TOOLS),
    given(user("a"), assistant("", ARGUMENTS, {}), result(0), result(1), tools=TOOLS),
    given(user("a"), assistant(ODD, ARGUMENTS, reasoning_content="\nhm\n"), result(), tools=TOOLS),
    given(SYSTEM, user("a"), assistant("b", {}), result(), assistant("c"), user("d"), tools=TOOLS),
    given(user("a"), assistant("", {}, reasoning_content="hm"), result(), tools=TOOLS, enable_thinking=True),
    given(user("a"), assistant("", {}), result(), assistant("", {"a": 1}), result(), user("b"), enable_thinking=False),
]


# A begun answer follows the prompt that a new one would. These write an earlier turn's reasoning in another way.
OTHER_BLOCKS = ("Qwen-QwQ", "Qwen3-ASR", "qwen3_instruct_2507_v2", "NVIDIA", "StepFun", "NousResearch")


def published():
    """Those of our families, and of other makers that share Qwen's markup, as fine-tunes of it would."""
    names = [
        "Qwen*",
        "ibm-granite-*",
        "NousResearch-Hermes-*",
        "MiMo-*",
        "*-Nemotron-3-*",
        "StepFun*",
        "*-DeepSeek-V4*",
    ]
    found = [path for name in names for path in sorted((llama_source() / "models" / "templates").glob(f"{name}.jinja"))]
    found += sorted(trl_templates().glob("qwen3*.jinja"))
    found += sorted(path for path in trl_templates().glob("glm5_3_flash*.jinja") if "training" not in path.stem)
    return list({path.read_text(): path for path in found}.values())


def theirs(source, body, **options):
    """None if the template refuses the messages."""
    variables = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "add_generation_prompt": True}
    variables |= body["chat_template_kwargs"] | options
    if variables.get("enable_thinking") is False and "enable_thinking" not in source:
        # Where reasoning has no switch, we ask for the lowest effort.
        variables.setdefault("reasoning_effort", "low")
    try:
        return render_jinja_template([body["messages"]], body["tools"], chat_template=source, **variables)[0][0]
    except Exception:
        return None


def as_sent(body):
    sent = copy.deepcopy(body)
    for call in (call for message in sent["messages"] for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return sent


def ours(server, body):
    try:
        return server.json("/apply-template", as_sent(body))["prompt"]
    except urllib.error.HTTPError as refusal:
        return refusal.read().decode()


def assert_renders_alike(server, source):
    # Granite 3 drops calls, which the server puts back, so `transformers` is no reference for those.
    bodies = WITHOUT_CALLS + (WITH_CALLS if "tool_calls" in source else [])
    bodies = [body for body in bodies if "tool_call" in source or not body["tools"]]
    expected = [(body, text) for body in bodies if (text := theirs(source, body)) is not None]
    assert len(expected) >= 2
    for body, text in expected:
        assert ours(server, body) == text, body

    # A template that takes only strings gets the parts on lines of their own.
    with_parts = theirs(source, given(PARTS)) or ""
    joined = with_parts if "one two" in with_parts else theirs(source, given(user("one \ntwo")))
    assert joined is None or ours(server, given(PARTS)) == joined
    if "xhigh" in source:
        for asked, level in [("high", "xhigh"), ("max", "xhigh"), ("medium", "medium")]:
            body = given(user("a"), THOUGHT, user("b"))
            assert ours(server, body | {"reasoning_effort": asked}) == theirs(source, body, reasoning_effort=level)
    if "Reasoning Effort:" in source:
        for level in ["low", "high", "max"]:
            expected = theirs(source, given(user("a"), enable_thinking=True, reasoning_effort=level))
            assert ours(server, given(user("a")) | {"reasoning_effort": level}) == expected
    # These are served even where `transformers` fails.
    for tools in [None, [BARE_TOOL]] if "tool_call" in source else [None]:
        assert '{"error"' not in ours(server, given(user("a"), tools=tools))


def pytest_generate_tests(metafunc):
    if "template" in metafunc.fixturenames:
        metafunc.parametrize("template", published(), ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def blank(twin, tmp_path_factory):
    """A twin with room for any template, since writing one for each would take most of the time."""
    path = tmp_path_factory.mktemp("template") / "blank.jinja"
    path.write_bytes(ROOM)
    return twin("--template", path).read_bytes()


def with_template(blank, source, folder):
    (folder / "twin.gguf").write_bytes(blank.replace(ROOM, b"{#" + (b"#}" + source.encode()).rjust(len(ROOM) - 2), 1))
    return folder / "twin.gguf"


def test_published_templates(blank, template, tmp_path):
    source = template.read_text()
    with serve(with_template(blank, source, tmp_path), "--context", 512) as server:
        assert_renders_alike(server, source)
        if template.stem.startswith(OTHER_BLOCKS):
            return
        for begun in [assistant("My pick is"), assistant("My pick is", reasoning_content="hm")]:
            body = given(user("a"), begun, enable_thinking=True)
            assert ours(server, body) == theirs(source, body, add_generation_prompt=False, continue_final_message=True)


def test_pictures_stand_where_the_templates_put_them(blank, tmp_path):
    url = f"data:image/png;base64,{base64.b64encode(png(64, 32)).decode()}"
    shown, text = {"type": "image_url", "image_url": {"url": url}}, PARTS["content"][0]
    asked, returned = user([shown, text, text, shown]), result() | {"content": [text, shown]}
    bodies = [given(asked, add_vision_id=True), given(SYSTEM, asked, assistant("", {}), returned, tools=TOOLS)]
    sources = [path.read_text() for path in published() if path.stem.startswith(("Qwen3.", "qwen3_5", "qwen3_6"))]
    assert sources
    for source in sources:
        with scripted(with_template(blank, source, tmp_path), [("", "")]) as server:
            for body in bodies:
                assert ours(server, body) == theirs(source, body).replace("<|image_pad|>", "<|image_pad|>" * 2)


def test_granites_own(granite):
    with serve(granite, "--context", 512) as server:
        assert_renders_alike(server, gguf.GGUFReader(granite).fields["tokenizer.chat_template"].contents())
