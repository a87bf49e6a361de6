"""Every architecture and stored layout against llama.cpp, on F32 files that the project writes."""

import numpy as np
import pytest
from reference import llama_logits, median_error, oracle_logits, random_ids, redlite_logits, write_model
from tools import llama_tool, run

IDS = random_ids(40, 512)
LAYOUTS = {
    "qwen3next": ["", "split", "tied", "ssm-in", "gate-up", "qkv", "aligned", "packed", "mtp", "mtp-counted", "coder"],
    "qwen3moe": ["", "tied", "qkv"],
    "qwen35moe": ["", "gate-up", "mtp"],
    "granitemoe": ["", "tied"],
}
# Build 9222 cannot run these files, so it is given the same weights in the plain layout.
BEYOND_LLAMA_CPP = {("qwen3next", layout) for layout in ["qkv", "packed", "mtp", "mtp-counted"]}


@pytest.mark.parametrize(("architecture", "layout"), [(a, layout) for a in LAYOUTS for layout in LAYOUTS[a]])
def test_llama_cpp_agrees(tmp_path, backend, architecture, layout):
    shards = write_model(tmp_path / "model.gguf", architecture, *layout.split())
    theirs = (
        write_model(tmp_path / "plain.gguf", architecture) if (architecture, layout) in BEYOND_LLAMA_CPP else shards
    )
    truth = llama_logits(theirs[0], IDS)
    assert median_error(oracle_logits(shards[-1], IDS), truth) < 1e-4
    assert median_error(redlite_logits(shards[-1], IDS, *backend, "--exact"), truth) < 1e-4


def test_all_layouts_at_once_give_the_same_bits(tmp_path, backend):
    [plain] = write_model(tmp_path / "plain.gguf", "qwen3next", "copied")
    shards = write_model(tmp_path / "other.gguf", "qwen3next", "tied", "split", "ssm-in", "gate-up", "packed", "mtp")
    assert np.array_equal(redlite_logits(plain, IDS, *backend), redlite_logits(shards[1], IDS, *backend))


def test_shards_that_llama_cpp_splits_give_the_same_bits(tmp_path, backend, twin):
    model = twin("--mix", "every")
    run(llama_tool("llama-gguf-split"), "--split-max-tensors", 30, "--no-tensor-first-split", model, tmp_path / "part")
    shards = sorted(tmp_path.glob("part-*.gguf"))
    assert len(shards) > 2
    assert np.array_equal(redlite_logits(model, IDS, *backend), redlite_logits(shards[-1], IDS, *backend))
