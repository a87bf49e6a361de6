"""Logits against transformers on small random checkpoints, which llama.cpp's own converter turns into stock GGUFs."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from reference import oracle_logits, random_ids, redlite_logits, skip_without_kernels, worst_error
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
# Gates and up values reach the limit, and the indexers drop most groups.
LATENT = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_shared_experts": 1,
    "norm_topk_prob": True, "swiglu_limit": 1.5, "q_lora_rank": 96, "index_n_heads": 24, "index_head_dim": 64,
    "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_nextn_predict_layers": 0,
}  # fmt: skip
DEEPSEEK = LATENT | {
    "num_key_value_heads": 1, "qk_rope_head_dim": 32, "sliding_window": 24, "o_groups": 2, "o_lora_rank": 32,
    "index_topk": 6, "compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 2, "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "compress_rope_theta": 1.6e5,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
}  # fmt: skip
GLM = COMMON | LATENT | {
    "num_key_value_heads": 4, "intermediate_size": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 96,
    "qk_rope_head_dim": 0, "mla_use_nope": True, "index_topk": 24, "index_kpool": 4, "routed_scaling_factor": 2.5,
    "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2, "rms_norm_eps": 1e-5, "pad_token_id": None,
    "first_k_dense_replace": 1, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_attn_config": {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
}  # fmt: skip
LEAST_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "projection_intermediate_size": 32,
    "num_heads": 2,
}
# DeepSeek's coarse rows need a longer text.
TEXTS = {"deepseek4": random_ids(300, COMMON["vocab_size"])}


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
    "deepseek4": ("DeepseekV4ForCausalLM", DEEPSEEK),
    "glm5-next": ("Glm5NextForConditionalGeneration", {"text_config": GLM, "vision_config": LEAST_TOWER}),
    "qwen3-yarn": ("Qwen3ForCausalLM", DENSE | yarn() | {"tie_word_embeddings": True}),
    "qwen35-yarn": ("Qwen3_5ForCausalLM", HYBRID | DENSE | yarn(partial_rotary_factor=0.25)),
    "qwen3-yarn-tuned": (
        "Qwen3ForCausalLM",
        DENSE | yarn(beta_fast=16.0, beta_slow=2.0, attention_factor=1.25, truncate=False),
    ),
}
SHARED = ["convert_random.py", "publishers.py"]


def made_by(script, name, case):
    """The folder that a script fills. It is kept, so a copy of `converted` serves a machine with a GPU but no torch."""
    case, script = json.dumps(case), Path(__file__).with_name(script)
    sources = b"".join(path.read_bytes() for path in sorted({script, *map(script.with_name, SHARED)}))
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
    config = config if "text_config" in config else COMMON | config
    case = {"class": kind, "config": config, "ids": TEXTS.get(name, IDS)}
    folder = made_by("convert_random.py", name, case)
    return folder / "model.gguf", np.load(folder / "logits.npy")


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_checkpoint_gives_the_logits_of_transformers(backend, name):
    skip_without_kernels(name, backend)
    (model, truth), ids = converted(name), TEXTS.get(name, IDS)
    prefill, decode = (redlite_logits(model, ids, "--exact", "--chunk", chunk, *backend) for chunk in [len(ids), 1])
    errors = [worst_error(logits, truth) for logits in [oracle_logits(model, ids), prefill, decode]]
    print("oracle, prefill, decode:", *(f"{error:.1e}" for error in errors))
    assert all(error < 1e-4 for error in errors)
