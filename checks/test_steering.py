"""Control vectors against llama.cpp, which reads the same files itself, by the perplexity of a random F32 model."""

import math

import pytest
from reference import llama_perplexity, random_ids, write_model
from tools import redlite_json

WINDOW = 64


@pytest.mark.parametrize("layers", [[], ["--control-vector-layer-range", 2, 2]], ids=["all", "one"])
@pytest.mark.parametrize("architecture", ["qwen3next", "qwen3moe", "qwen35moe", "granitemoe"])
def test_llama_cpp_agrees(tmp_path, backend, architecture, layers):
    [model] = write_model(tmp_path / "model.gguf", architecture)
    [vector] = write_model(tmp_path / "vector.gguf", architecture, "--part", "control-vector")
    text = tmp_path / "text.txt"
    text.write_text("".join("abcdefgh"[letter] for letter in random_ids(4 * WINDOW, 8)))
    steering = ["--control-vector-scaled", f"{vector}:-1.5", *layers]

    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1]
    theirs = llama_perplexity(model, text, "-c", WINDOW, *exact, *steering)

    def loss_error(*options):
        ours = redlite_json("perplexity", model, text, "--context", WINDOW, "--exact", *backend, *options)
        return abs(math.log(ours["perplexity"] / theirs))

    steered, unsteered = loss_error(*steering), loss_error()
    print(f"steered {steered:.1e}, unsteered {unsteered:.1e}")
    assert steered < 2e-5 and unsteered > 2e-3
