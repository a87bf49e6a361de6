"""The MTP head's logits against llama.cpp, on random F32 weights. Build 9222 has no head for Qwen3-Next."""

import pytest
from llama_builds import llama_program
from reference import (
    AS_LLAMA,
    command_logits,
    random_ids,
    redlite_logits,
    skip_without_kernels,
    worst_error,
    write_model,
)

IDS = random_ids(83, 512)


@pytest.mark.parametrize("apart", [False, True], ids=["inside", "apart"])
@pytest.mark.parametrize("architecture", ["qwen3next", "qwen35moe", "qwen35", "qwen4exp", "deepseek4", "glm5-next"])
def test_llama_cpp_agrees(tmp_path, backend, architecture, apart):
    skip_without_kernels(architecture, backend)
    twin = [architecture, *AS_LLAMA.get(architecture, [])]
    # DeepSeek's own file does not count a head that it lacks.
    layout = [] if apart and architecture == "deepseek4" else ["--layout", "mtp-counted" if apart else "mtp"]
    [model] = write_model(tmp_path / "model.gguf", *twin, *layout)
    [head] = write_model(tmp_path / "head.gguf", *twin, "--part", "mtp") if apart else [model]
    truth = command_logits(IDS, llama_program("mtp_ref", newer=True), model, head, "IDS", "OUT")
    options = ["--draft", "--exact", *backend, *["--mtp", head] * apart]
    errors = [worst_error(redlite_logits(model, IDS, *options, "--chunk", chunk), truth) for chunk in [len(IDS), 1]]
    print("prefill, decode:", *(f"{error:.1e}" for error in errors))
    assert all(error < 1e-4 for error in errors)
