"""Logits against transformers on small random checkpoints, which llama.cpp's own converter turns into stock GGUFs."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from reference import oracle_logits, random_ids, redlite_logits, worst_error
from sources import llama_source
from tools import CACHE, TORCH, partial, run

COMMON = {
    "vocab_size": 49155, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 128, "max_position_embeddings": 4096,
}  # fmt: skip
IDS = random_ids(70, COMMON["vocab_size"])
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
HYBRID = {
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "head_dim": 256,
}  # fmt: skip
HYBRID_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}
DENSE = {"intermediate_size": 96}
# With many heads, an indexer's scores hardly ever tie at 0, where any choice would be right.
FLASH_NEXT = HYBRID_EXPERTS | {
    "hidden_size": 128, "hc_lowrank": 32, "output_gate_type": "sigmoid", "indexer_n_heads": 24, "indexer_kv_heads": 1,
    "indexer_head_dim": 64, "indexer_budget": 24, "indexer_compress_ratio": 4, "ple_layer_ids": [2],
    "heads_per_ngram": 2, "ngram_vocab_size_base": 500, "split_ngram_parts": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}  # fmt: skip
GPT_OSS = {
    "num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64, "head_dim": 64, "sliding_window": 24,
    "max_position_embeddings": 131072,
}  # fmt: skip


def yarn(**more):
    """Of a head's frequencies, it keeps some, stretches some and blends those between."""
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
    return {"rope_parameters": rope | more, "max_position_embeddings": 1024}


MODELS = {
    "qwen3next": ("Qwen3NextForCausalLM", HYBRID_EXPERTS),
    "qwen3moe": ("Qwen3MoeForCausalLM", EXPERTS | {"norm_topk_prob": True}),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", HYBRID_EXPERTS),
    "qwen3": ("Qwen3ForCausalLM", DENSE),
    "qwen35": ("Qwen3_5ForCausalLM", HYBRID | DENSE),
    "gpt-oss": ("GptOssForCausalLM", GPT_OSS),
    # The id that ends a document comes up in the middle of the text.
    "qwen4exp": ("Qwen4ExpForCausalLM", FLASH_NEXT | {"eos_token_id": IDS[30]}),
    "qwen3-yarn": ("Qwen3ForCausalLM", DENSE | yarn() | {"tie_word_embeddings": True}),
    "qwen35-yarn": ("Qwen3_5ForCausalLM", HYBRID | DENSE | yarn(partial_rotary_factor=0.25)),
    "qwen3-yarn-tuned": (
        "Qwen3ForCausalLM",
        DENSE | yarn(beta_fast=16.0, beta_slow=2.0, attention_factor=1.25, truncate=False),
    ),
}


def made_by(script, name, case):
    """The folder that a script fills. It is kept, so a copy of `converted` serves a machine with a GPU but no torch."""
    case, script = json.dumps(case), Path(__file__).with_name(script)
    sources = b"".join(path.read_bytes() for path in sorted({script, script.with_name("convert_random.py")}))
    folder = CACHE / "converted" / f"{name}-{hashlib.sha256(sources + case.encode()).hexdigest()[:16]}"
    if not folder.exists():
        partial(folder).mkdir(exist_ok=True)
        (partial(folder) / "case.json").write_text(case)
        run(TORCH / "bin" / "python", script, llama_source(), partial(folder), env={"HF_HOME": str(CACHE / "hub")})
        partial(folder).rename(folder)
    return folder


def converted(name):
    """A GGUF and its true logits."""
    kind, config = MODELS[name]
    folder = made_by("convert_random.py", name, {"class": kind, "config": COMMON | config, "ids": IDS})
    return folder / "model.gguf", np.load(folder / "logits.npy")


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_checkpoint_gives_the_logits_of_transformers(backend, name):
    model, truth = converted(name)
    prefill, decode = (redlite_logits(model, IDS, "--exact", "--chunk", chunk, *backend) for chunk in [len(IDS), 1])
    errors = [worst_error(logits, truth) for logits in [oracle_logits(model, IDS), prefill, decode]]
    print("oracle, prefill, decode:", *(f"{error:.1e}" for error in errors))
    assert all(error < 1e-4 for error in errors)
