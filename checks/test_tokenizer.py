"""Token ids equal llama.cpp's."""

import json
import random
import struct
import subprocess
from pydoc_data.topics import topics

import pytest
from tools import ROOT, llama_tool
from vocabularies import our_ids

SPACES = [" ", "  ", "\t", "\n", "\r\n", "\r", "\u00a0", "\u3000", "\u2028", "\x0b", "\x85"]
PIECES = [
    *SPACES,
    "a",
    "Z",
    "é",
    "e\u0301",
    "'s",
    "'LL",
    "'",
    "7",
    "٣",
    "Ⅳ",
    "½",
    "漢",
    "の",
    "🦀",
    "\u200d",
    ";",
    "<|",
    "_",
]
TEXTS = {
    "prose": topics["execmodel"] + "I'M sure they'Re 1234567 o'clock; naïve Straße. Привет, мир! مرحبا ١٢٣ नमस्ते สวัสดี",
    "code": (ROOT / "crates/chat/src/grammar/lark.rs").read_text() + (ROOT / "checks/serving.py").read_text(),
    "cjk": "混合专家模型，每个词元只用十个专家。「こんにちは、世界！」ｶﾀｶﾅ　１２３。안녕하세요, 𠮷野家。",
    "emoji": "🦀🦀 👩‍👩‍👧‍👦 👍🏽🇯🇵 ❤️‍🔥 1️⃣ a😀b \ufffd \ufeff",
    "spaces": "".join(f"{space * count}{after}" for space in SPACES for count in (1, 2, 3, 17, 130) for after in "x1."),
    "special": "<|im_start|>a <|im_end|> \n<think><tool_call><|im_<|endoftext|> <|end_of_text|><|tool_call|>[",
    "mixed": "".join(random.Random(1).choices(PIECES, k=20_000)) + "  ",
}


def with_scheme(model, scheme, path):
    """Names another pre-tokenizer. An unused key changes its length the other way, so that no tensor moves."""
    data, unused = model.read_bytes(), "tokenizer.ggml.padding_token_id"
    for old, new in [("qwen2", scheme), (unused, "x" * (len(unused) + len("qwen2") - len(scheme)))]:
        data = data.replace(*(struct.pack("<Q", len(text)) + text.encode() for text in (old, new)), 1)
    path.write_bytes(data)
    return path


def assert_same_ids(model):
    """In bytes, so that no line ending is translated."""
    text = "".join(TEXTS.values())
    command = [
        llama_tool("llama-tokenize"),
        "-m",
        model,
        "--stdin",
        "--ids",
        "--no-bos",
        "--no-escape",
        "--log-disable",
    ]
    theirs = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    assert our_ids(model, text) == theirs
    assert len(theirs) > 20_000


@pytest.mark.parametrize("scheme", ["qwen2", "qwen35", "gpt-2", "refact", "dbrx", "joyai-llm", "glm4"])
def test_qwens_vocabulary(twin, scheme, tmp_path):
    assert_same_ids(with_scheme(twin("--set", "vocab=151936"), scheme, tmp_path / "twin.gguf"))


def test_granites_vocabulary(granite):
    assert_same_ids(granite)
