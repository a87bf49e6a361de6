"""The MTP head's logits against llama.cpp, on random F32 weights.

Build 9222 has no head for Qwen3-Next, so this needs a later llama.cpp: REDLITE_LLAMA_SOURCE must name its source, and
REDLITE_LLAMA_LIBRARIES the folder of the shared libraries that were built from it.
"""

import os
from pathlib import Path

import pytest
from reference import command_logits, median_error, random_ids, redlite_logits, write_model
from tools import run

SOURCE, LIBRARIES = (os.environ.get(f"REDLITE_LLAMA_{name}", "") for name in ["SOURCE", "LIBRARIES"])
pytestmark = pytest.mark.skipif(not (SOURCE and LIBRARIES), reason="needs REDLITE_LLAMA_SOURCE and _LIBRARIES")
IDS = random_ids(83, 512)


@pytest.fixture(scope="module")
def mtp_ref(tmp_path_factory):
    program = tmp_path_factory.mktemp("mtp") / "mtp_ref"
    headers = [f"-I{Path(SOURCE, folder)}" for folder in ["include", "ggml/include"]]
    link = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lllama", "-lggml", "-lggml-base"]
    run("c++", Path(__file__).with_name("mtp_ref.cpp"), *headers, *link, "-o", program)
    return program


@pytest.mark.parametrize("apart", [False, True], ids=["inside", "apart"])
@pytest.mark.parametrize("architecture", ["qwen3next", "qwen35moe"])
def test_llama_cpp_agrees(tmp_path, backend, mtp_ref, architecture, apart):
    [model] = write_model(tmp_path / "model.gguf", architecture, "mtp-counted" if apart else "mtp")
    [head] = write_model(tmp_path / "head.gguf", architecture, "mtp-file") if apart else [model]
    truth = command_logits(IDS, mtp_ref, model, head, "IDS", "OUT")
    options = ["--draft", "--exact", *backend, *["--mtp", head] * apart]
    errors = [median_error(redlite_logits(model, IDS, *options, "--chunk", chunk), truth) for chunk in [len(IDS), 1]]
    print("prefill, decode:", *(f"{error:.1e}" for error in errors))
    assert all(error < 1e-4 for error in errors)
