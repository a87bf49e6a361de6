"""The generator of twins: what llama.cpp makes of its files, and what it refuses."""

from collections import defaultdict

import numpy as np
import pytest
from llama_builds import llama_program
from reference import llama_logits, make_twin, random_ids, worst_error, write_model
from tools import attempt, example, run

# The routers and the residual stream are wide enough to be calibrated, and all else is small.
NARROW = {
    "layers": 2, "attention_every": 2, "hidden": 1024, "experts": 256, "top_k": 8, "expert_width": 32,
    "shared_width": 32, "state_dim": 64, "vocab": 4096,
}  # fmt: skip


@pytest.mark.parametrize("family", ["qwen3next", "qwen3moe", "qwen35moe", "granitemoe"])
def test_a_token_keeps_many_of_the_experts_of_the_one_before(tmp_path, family):
    sizes = [f"--set={name}={count}" for name, count in NARROW.items()]
    model = make_twin(tmp_path / "twin.gguf", "--family", family, "--mix", "Q8_0", *sizes)
    (tmp_path / "ids").write_text(" ".join(map(str, random_ids(160, NARROW["vocab"]))))
    run(llama_program("llama_ref"), "routes", model, tmp_path / "ids", tmp_path / "routes")
    layers = defaultdict(list)
    for layer, *experts in np.loadtxt(tmp_path / "routes", int):
        layers[layer].append(set(experts))

    def kept(distance):
        pairs = [pair for tokens in layers.values() for pair in zip(tokens, tokens[distance:], strict=False)]
        return np.mean([len(earlier & later) for earlier, later in pairs]) / NARROW["top_k"]

    print(f"{kept(1):.3f} of the last token's, {kept(64):.3f} of those 64 tokens back")
    # By chance it would be 0.03, and a router that is stuck would keep as many at any distance.
    assert 0.2 < kept(1) < 0.45 and kept(64) < 0.7 * kept(1)


def test_merged_tensors_hold_the_same_model(tmp_path):
    ids = random_ids(40, 512)
    [merged] = write_model(tmp_path / "merged.gguf", "qwen35")
    [unmerged] = write_model(tmp_path / "unmerged.gguf", "qwen35", "--layout", "unmerged")
    assert all(name in merged.read_bytes() for name in [b"blk.0.attn_qkv_gate.", b"blk.0.ssm_beta_alpha."])
    assert worst_error(llama_logits(merged, ids, newer=True), llama_logits(unmerged, ids)) < 1e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--set width=3", "the dimensions are layers,"),
        ("--set layers=0", "from 1 to"),
        ("--set hidden=256,512", "the same in every layer"),
        ("--set heads=4,3", "multiple of kv_heads"),
        ("--set hidden=100", "not whole blocks"),
        ("--mix Q9", "none of the types"),
        ("--layout qkv", "one type"),
        ("--template absent.jinja", "absent.jinja"),
    ],
)
def test_a_bad_option_is_named_and_spares_the_old_file(tmp_path, options, cause):
    (tmp_path / "twin.gguf").write_text("old")
    done = attempt(example("twin"), tmp_path / "twin.gguf", "--size", "tiny", *options.split())
    assert done.returncode in (1, 2) and cause in done.stderr
    assert (tmp_path / "twin.gguf").read_text() == "old"
