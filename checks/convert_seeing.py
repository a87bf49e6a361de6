"""Makes a random checkpoint that sees, and writes its answers in transformers and its GGUFs from llama.cpp's converter.

    convert_seeing.py LLAMA_SOURCE FOLDER

FOLDER holds case.json, with the model's `class`, its `config`, a chat `template`, `conversations` whose pictures are
data URLs, and how many `tokens` to answer. It gets model.gguf, mmproj.gguf and answers.json, which has each greedy
token's text and log-probability. This runs in a Python of its own, which has torch.
"""

import base64
import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from convert_random import convert, random_model
from granite import REPOSITORY
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

MARKS = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
# The published settings, but for colours that differ.
PROCESSOR = Qwen2VLImageProcessorPil(
    size={"shortest_edge": 65536, "longest_edge": 16777216},
    patch_size=16,
    image_mean=[0.5, 0.45, 0.4],
    image_std=[0.5, 0.4, 0.3],
)


def answer(model: Any, tokenizer: Any, messages: list[dict[str, Any]], tokens: int) -> list[tuple[str, float]]:  # noqa: ANN401
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts if "image_url" in part]
    pictures = PROCESSOR([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")
    first, *rest = tokenizer.apply_chat_template(messages, tokenize=False).split(MARKS["image"])
    pads = (MARKS["image"] * (int(grid.prod()) // 4) for grid in pictures["image_grid_thw"])
    ids = tokenizer.encode(first + "".join(map(str.__add__, pads, rest)), add_special_tokens=False)
    found = []
    for _ in range(tokens):
        given = torch.tensor([ids])
        kinds = (given == model.config.image_token_id).int()
        best = model(given, mm_token_type_ids=kinds, logits_to_keep=1, **pictures).logits[0, -1].log_softmax(0).max(0)
        ids.append(int(best.indices))
        found.append((tokenizer.decode(ids[-1:]), float(best.values)))
    return found


def main() -> None:
    source, folder = map(Path, sys.argv[1:])
    case = json.loads((folder / "case.json").read_text())
    # The converter needs a tokenizer that it knows.
    tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_file=hf_hub_download(REPOSITORY, "tokenizer.json"),
        chat_template=case["template"],
        eos_token="<|end_of_text|>",
    )
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    marks = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()}
    case["config"]["text_config"]["vocab_size"] = len(tokenizer)
    model = random_model(case["class"], case["config"] | marks)
    with torch.no_grad():
        answers = [answer(model, tokenizer, messages, case["tokens"]) for messages in case["conversations"]]
    (folder / "answers.json").write_text(json.dumps(answers))
    with tempfile.TemporaryDirectory() as checkpoint:
        for part in [model, tokenizer, PROCESSOR]:
            part.save_pretrained(checkpoint)
        convert(source, checkpoint, folder / "model.gguf", "--no-mtp")
        convert(source, checkpoint, folder / "mmproj.gguf", "--mmproj")


if __name__ == "__main__":
    main()
