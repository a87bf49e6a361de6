"""GGUF files with a tokenizer and a template but no tensors, which is enough for `tokenize` and a scripted model."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import gguf
from tools import REDLITE


def write_vocabulary(
    path: Path, scheme: str, tokens: dict[str, gguf.TokenType], merges: Sequence[str], template: str, **named: str
) -> Path:
    """`named` gives the spellings of tokens such as `eos`."""
    writer = gguf.GGUFWriter(path, "vocabulary")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(scheme)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_merges(merges)
    for name, spelling in named.items():
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", list(tokens).index(spelling))
    writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def our_ids(model: Path, text: str) -> list[int]:
    """The text goes in bytes, so that no line ending is translated."""
    done = subprocess.run([REDLITE, "tokenize", model], input=text.encode(), capture_output=True, check=True)
    return [int(word) for word in done.stdout.split()]
