"""Every architecture and stored layout against llama.cpp, on F32 files that the project writes."""

import numpy as np
import pytest
from reference import (
    AS_LLAMA,
    llama_logits,
    oracle_logits,
    random_ids,
    redlite_logits,
    skip_without_kernels,
    worst_error,
    write_model,
)
from tools import llama_tool, run

IDS = random_ids(40, 512)
LAYOUTS = {
    "qwen3next": ["", "split", "tied", "ssm-in", "gate-up", "qkv", "aligned", "packed", "mtp", "mtp-counted"],
    "qwen3moe": ["", "tied", "qkv"],
    "qwen35moe": ["", "gate-up", "mtp"],
    "granitemoe": ["", "tied"],
    "qwen3": ["", "tied", "qkv"],
    "qwen35": ["", "unmerged", "tied", "mtp"],
    "gpt-oss": ["", "qkv"],
    "qwen4exp": ["", "merged", "split", "gate-up", "mtp"],
    "deepseek4": [""],
    "glm5-next": ["", "mtp"],
}
# Build 9222 cannot run these files.
NEWER = {("qwen3next", layout) for layout in ["qkv", "mtp", "mtp-counted"]}
NEWER |= {("qwen35", layout) for layout in ["", "tied", "mtp"]}
NEWER |= {
    (family, layout) for family in ["gpt-oss", "qwen4exp", "deepseek4", "glm5-next"] for layout in LAYOUTS[family]
}


def assert_agree(model, truth, backend):
    assert worst_error(oracle_logits(model, IDS), truth) < 1e-4
    assert worst_error(redlite_logits(model, IDS, *backend, "--exact"), truth) < 1e-4


@pytest.mark.parametrize(("family", "layout"), [(family, layout) for family in LAYOUTS for layout in LAYOUTS[family]])
def test_llama_cpp_agrees(tmp_path, backend, family, layout):
    skip_without_kernels(family, backend)
    shards = write_model(
        tmp_path / "model.gguf", family, *["--layout", layout] * bool(layout), *AS_LLAMA.get(family, [])
    )
    # No llama.cpp runs tensors that are aligned to 8 bytes, so it is given the same weights in the plain layout.
    theirs = write_model(tmp_path / "plain.gguf", family) if layout == "packed" else shards
    assert_agree(shards[-1], llama_logits(theirs[0], IDS, newer=(family, layout) in NEWER), backend)


def test_llama_cpp_agrees_on_qwen3_coder_next(tmp_path, backend):
    [model] = write_model(tmp_path / "model.gguf", "qwen3next", "--key", "rope.freq_base=5e6")
    assert_agree(model, llama_logits(model, IDS), backend)


def test_all_layouts_at_once_give_the_same_bits(tmp_path, backend):
    [plain] = write_model(tmp_path / "plain.gguf", "qwen3next", "--layout", "copied")
    shards = write_model(tmp_path / "other.gguf", "qwen3next", "--layout", "tied,split,ssm-in,gate-up,packed,mtp")
    assert np.array_equal(redlite_logits(plain, IDS, *backend), redlite_logits(shards[1], IDS, *backend))


def test_shards_that_llama_cpp_splits_give_the_same_bits(tmp_path, backend, twin):
    model = twin("--mix", "every")
    run(llama_tool("llama-gguf-split"), "--split-max-tensors", 30, "--no-tensor-first-split", model, tmp_path / "part")
    shards = sorted(tmp_path.glob("part-*.gguf"))
    assert len(shards) > 2
    assert np.array_equal(redlite_logits(model, IDS, *backend), redlite_logits(shards[-1], IDS, *backend))
