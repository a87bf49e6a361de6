"""DeepSeek V4's and GLM's token ids are those of `tokenizers`, and a turn that their templates write is read back.

No package ships GLM's vocabulary, so DeepSeek's words stand in for it, with GLM's own tokens and way of splitting.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import gguf
import pytest
from serving import CHAT, scripted, user
from sources import deepseek_tokenizer, llama_template, trl_templates
from test_templates import ODD, as_sent, assistant, given, ours, result, theirs
from test_tokenizer import TEXTS
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from vocabularies import our_ids, write_vocabulary

GLM_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GLM_CONTROLS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
GLM_TAGS = ["think", "tool_call", "tool_response", "arg_key", "arg_value"]
TYPES = {"text": "string", "count": "integer", "exact": "boolean", "more": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
CALLS = [{"count": 3, "text": ODD + "</b>.", "more": {"a": [1.5, None, 'é"\n']}, "exact": True}, {"text": "12"}, {}]
TURNS = {
    "[calls]": assistant("", *CALLS, reasoning_content="Ask the tool 🦀."),
    "[remark]": assistant("One moment.", CALLS[0], reasoning_content="Hm."),
    "[answer]": assistant('{"text": "Tromsø"}', reasoning_content="Hm."),
}


@dataclass
class Family:
    reference: Tokenizer
    source: str
    bos: str
    model: Path

    def rendered(self, body, **options):
        return theirs(self.source, body, bos_token=self.bos, **options)


def as_glm(words):
    """With a tenth of the merges gone, many words are found only by looking them up."""
    merges = [tuple(merge.split(" ")) for place, merge in enumerate(words["merges"]) if place % 10 != 9]
    reference = Tokenizer(models.BPE(words["vocab"], merges, ignore_merges=True))
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    reference.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(GLM_WORDS), "isolated"), bytewise])
    reference.add_special_tokens(GLM_CONTROLS)
    reference.add_tokens([f"<{slash}{tag}>" for tag in GLM_TAGS for slash in ("", "/")])
    return reference


@pytest.fixture(scope="module", params=["joyai-llm", "glm4"])
def family(request, tmp_path_factory):
    described = deepseek_tokenizer().read_text()
    if request.param == "glm4":
        reference, source = as_glm(json.loads(described)["model"]), trl_templates() / "glm5_3_flash.jinja"
        named = {"bos": "[gMASK]", "eos": "<|endoftext|>", "eot": "<|user|>", "eom": "<|observation|>"}
    else:
        reference, source = Tokenizer.from_str(described), llama_template("deepseek-ai-DeepSeek-V4-Flash-0731")
        named = {"bos": "<｜begin▁of▁sentence｜>", "eos": "<｜end▁of▁sentence｜>"}

    # The types that llama.cpp's converter gives.
    kinds = dict.fromkeys(map(reference.id_to_token, range(reference.get_vocab_size())), gguf.TokenType.NORMAL)
    for added in reference.get_added_tokens_decoder().values():
        is_control = added.special or added.content.startswith(("<|", "<｜"))
        kinds[added.content] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    merges = [" ".join(merge) for merge in json.loads(reference.to_str())["model"]["merges"]]
    path = tmp_path_factory.mktemp("family") / "vocabulary.gguf"
    write_vocabulary(path, request.param, kinds, merges, source.read_text(), **named)
    return Family(reference, source.read_text(), named["bos"], path)


@pytest.fixture(scope="module")
def server(family):
    """The model writes each turn as the template does, up to the token that opens or ends one."""

    def reply(cue, turn):
        prompt = family.rendered(given(user(cue), enable_thinking=True))
        following = result() if "tool_calls" in turn else user("")
        whole = family.rendered(given(user(cue), turn, following, enable_thinking=True, drop_thinking=False))
        assert whole.startswith(prompt)
        return cue, whole.removeprefix(prompt)

    with scripted(family.model, [reply(*each) for each in TURNS.items()]) as running:
        yield running


def offering(**more):
    return [{"type": "function", "function": {"name": name, "parameters": PARAMETERS, **more}} for name in ("f", "fn")]


def test_ids(family):
    cases = "a.b ,Ab ・の゛ー龥龦〇1234５６ \x00\x01\x02a\u200b\u200b \x7f1 <｜DSML｜invoke<｜User｜>[gMASK]<arg_key>"
    text = "".join(TEXTS.values()) + cases
    assert our_ids(family.model, text) == family.reference.encode(text, add_special_tokens=False).ids


def test_a_prompt_has_the_ids_of_its_text(family, server):
    body = given(user(ODD), TURNS["[calls]"], *map(result, range(3)), tools=offering(), enable_thinking=True)
    prompt = family.rendered(body)
    assert ours(server, body) == prompt
    count = len(family.reference.encode(prompt, add_special_tokens=False).ids)
    assert server.json(f"{CHAT}/input_tokens", as_sent(body))["input_tokens"] == count


@pytest.mark.parametrize(
    ("cue", "asked"),
    [
        *[(cue, {}) for cue in TURNS],
        *[(cue, {"tools": offering(strict=True)}) for cue in TURNS],
        ("[calls]", {"tool_choice": "required"}),
        ("[answer]", {"tool_choice": "none"}),
        ("[answer]", {"response_format": {"type": "json_schema", "json_schema": {"schema": PARAMETERS}}}),
    ],
)
def test_a_turn_is_read_back(server, cue, asked):
    body = {"messages": [user(cue)], "tools": offering(), "reasoning_effort": "high", "max_tokens": 999} | asked
    message, turn = server.json(CHAT, body)["choices"][0]["message"], TURNS[cue]
    assert (message["reasoning_content"], message["content"] or "") == (turn["reasoning_content"], turn["content"])
    calls = [call["function"] for call in message.get("tool_calls", [])]
    assert [call | {"arguments": json.loads(call["arguments"])} for call in calls] == [
        call["function"] for call in turn.get("tool_calls", [])
    ]
