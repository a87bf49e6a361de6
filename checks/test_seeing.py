"""Answers about pictures against transformers, on random checkpoints that go through llama.cpp's converter."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from serving import CHAT, serve
from test_transformers import COMMON, FLASH_NEXT, HYBRID_EXPERTS, made_by

TOKENS = 5
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else "
    "'<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}; {% endfor %}assistant:"
)
# The published heads, and an inner width that is no multiple of 32 either.
TOWER = {"depth": 2, "hidden_size": 288, "num_heads": 4, "intermediate_size": 112, "num_position_embeddings": 36}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
MODELS = {
    "qwen35moe": ("Qwen3_5MoeForConditionalGeneration", HYBRID_EXPERTS),
    "qwen4exp": ("Qwen4ExpForConditionalGeneration", FLASH_NEXT | {"eos_token_id": 0}),
}


def showing(width, height, text):
    """A message with a picture of noise, from the raw stream, which numpy keeps the same across versions."""
    levels, file = np.random.SFC64(width).random_raw(3 * width * height).astype("u1"), io.BytesIO()
    Image.frombytes("RGB", (width, height), levels.tobytes()).save(file, "PNG", compress_level=0)
    picture = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    return {"role": "user", "content": [{"type": "image_url", "image_url": picture}, {"type": "text", "text": text}]}


FIRST = showing(352, 192, "What is this?")
CONVERSATIONS = {
    "one picture": [FIRST],
    "one that is resized": [showing(203, 341, "And this?")],
    "two turns": [FIRST, {"role": "assistant", "content": "Noise."}, showing(90, 150, "Which is larger?")],
}


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_checkpoint_answers_about_pictures_as_in_transformers(backend, name):
    kind, text = MODELS[name]
    text = COMMON | text | {"rope_parameters": ROPE}
    config = {"text_config": text, "vision_config": TOWER | {"out_hidden_size": text["hidden_size"]}}
    case = {"class": kind, "config": config, "template": TEMPLATE, "tokens": TOKENS}
    folder = made_by("convert_seeing.py", f"{name}-seeing", case | {"conversations": [*CONVERSATIONS.values()]})
    truths = json.loads((folder / "answers.json").read_text())
    with serve(folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", "--exact", *backend) as server:
        for (what, messages), truth in zip(CONVERSATIONS.items(), truths, strict=True):
            reply = server.json(CHAT, {"messages": messages, "max_tokens": TOKENS, "temperature": 0, "logprobs": True})
            found = reply["choices"][0]["logprobs"]["content"]
            assert [token["token"] for token in found] == [token for token, _ in truth], what
            error = max(abs(token["logprob"] - logprob) for token, (_, logprob) in zip(found, truth, strict=True))
            print(f"{what}: {error:.1e}")
            assert error < 2e-4, what
