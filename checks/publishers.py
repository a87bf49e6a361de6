"""The checkpoints of DeepSeek and of Z.ai as those publish them, which llama.cpp's converter insists on.

transformers saves other names and settings. This runs in the Python that has torch.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]

FP4 = torch.tensor([sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# Patterns in the names of transformers, each with what the publisher has, in the order of their use.
STREAMS = [(r"(attn|ffn)_hc\.", r"hc_\1_")]
DEEPSEEK = [
    *STREAMS,
    (r"^model\.", ""), ("embed_tokens", "embed"), ("lm_head", "head"), (r"hc_head\.hc_", "hc_head_"),
    ("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm"), ("self_attn", "attn"), ("mlp", "ffn"),
    (r"compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj)", r"indexer.\1"),
    (r"compressor\.indexer", "indexer.compressor"), (r"compressor\.kv_norm", "compressor.norm"),
    (r"(experts\.(?:\d+\.)?)gate_proj", r"\1w1"), ("down_proj", "w2"), ("up_proj", "w3"),
    (r"(q_a|q_b|kv|gate|o_a|o_b)_proj", r"w\1"), ("q_a_norm", "q_norm"), ("position_bias", "ape"),
    ("sinks", "attn_sink"), ("e_score_correction_bias", "bias"),
]  # fmt: skip
GLM = [*STREAMS, (r"forget_gate\.", "")]
GLM_MARKS = ["[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"]


def apart(tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Each expert's matrices, and each of KDA's convolutions, has a tensor of its own."""
    for name, tensor in tensors.items():
        stem, _, last = name.rpartition(".")
        if stem.endswith(".experts"):
            parts = last.removesuffix("_proj").split("_")
            for number, expert in enumerate(tensor):
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{stem}.{number}.{part}_proj.weight", matrix
        elif stem.endswith(".conv1d"):
            for part, taps in zip("qkv", tensor.chunk(3), strict=True):
                yield name.replace("conv1d", f"{part}_conv1d"), taps
        elif ".visual." not in name:
            yield name, tensor


def renamed(name: str, patterns: list[tuple[str, str]]) -> str:
    for pattern, theirs in patterns:
        name = re.sub(pattern, theirs, name)
    return name


def as_fp4(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds a matrix in place. Gives its codes, two to a byte, and the biased exponent of every 32."""
    blocks = matrix.view(len(matrix), -1, 32)
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = (blocks[..., None] / exponents.exp2()[..., None] - FP4).abs().argmin(-1)
    blocks.copy_(FP4[codes] * exponents.exp2())
    pairs = codes.view(len(matrix), -1, 2)
    return (pairs[..., 0] + 16 * pairs[..., 1]).byte(), (exponents[..., 0] + 127).byte()


def publish(model: Any, config: dict[str, Any], folder: Path) -> None:  # noqa: ANN401
    """Saves a model, beside a tokenizer. It first fills in the routers' buffers, and rounds DeepSeek's experts."""
    is_deepseek, tensors = model.config.model_type == "deepseek_v4", {}
    for name, tensor in apart(model.state_dict()):
        if name.endswith("tid2eid"):
            tensor.random_(config["n_routed_experts"])
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.2)
        theirs = renamed(name, DEEPSEEK if is_deepseek else GLM)
        if is_deepseek and ".experts." in name:
            tensors[theirs], tensors[theirs.replace(".weight", ".scale")] = as_fp4(tensor)
        else:
            tensors[theirs] = tensor.clone()
    save_file(tensors, folder / "model.safetensors")
    names = {"model_type": model.config.model_type, "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config | names))
    if not is_deepseek:
        # The converter looks for GLM's own marks, which take the places of others.
        for path in [folder / "tokenizer.json", folder / "tokenizer_config.json"]:
            text = path.read_text()
            for mark, spare in zip(
                GLM_MARKS, ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"], strict=True
            ):
                text = text.replace(spare, mark)
            path.write_text(text)
