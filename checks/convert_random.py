"""Makes a random checkpoint, and writes its logits in transformers and its GGUF from llama.cpp's converter.

    convert_random.py LLAMA_SOURCE FOLDER

FOLDER holds case.json, with the model's `class`, its `config` and the token `ids`. It gets logits.npy and model.gguf.
This runs in a Python of its own, which has torch.
"""

import copy
import importlib
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from granite import REPOSITORY
from huggingface_hub import hf_hub_download
from publishers import publish

# Sinks then rival the keys, and some of gpt-oss's gates and up values reach their limits.
SPREADS = {"sinks": 2.0, "gate_up_proj_bias": 4.0, "down_proj": 0.01}
# The converter cannot read what transformers saves of these.
AS_PUBLISHED = ["deepseek_v4", "glm5_next"]


def keep_indexers() -> None:
    """transformers renames the layers that have one, and the converter would then silently leave their indexers off."""
    base = importlib.import_module("conversion.base").ModelBase
    load = base.load_hparams

    def with_published_names(*arguments: object, **options: object) -> object:
        settings = load(*arguments, **options)
        if (text := settings.get("text_config", settings)).get("indexer_budget"):
            kinds = text["layer_types"]
            text["layer_types"] = [kind if kind == "linear_attention" else "full_attention" for kind in kinds]
        return settings

    base.load_hparams = staticmethod(with_published_names)


def random_model(name: str, config: dict[str, Any]) -> Any:  # noqa: ANN401
    torch.manual_seed(1)
    torch.set_num_threads(1)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**copy.deepcopy(config))).eval()
    with torch.no_grad():
        # Every branch then weighs on the logits, and no norm is the identity.
        for part, weights in model.named_parameters():
            spread = 0.1 if weights.dim() == 1 else weights.shape[-1] ** -0.5
            weights += torch.randn_like(weights) * SPREADS.get(part.rpartition(".")[2], spread)
    return model


def convert(source: Path, checkpoint: str, out: Path, *options: str) -> None:
    sys.argv[1:] = [checkpoint, "--outtype", "f32", "--outfile", str(out), *options]
    sys.path.insert(0, str(source))
    keep_indexers()
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def main() -> None:
    source, folder = map(Path, sys.argv[1:])
    case = json.loads((folder / "case.json").read_text())
    model = random_model(case["class"], case["config"])
    with tempfile.TemporaryDirectory() as checkpoint, torch.no_grad():
        # The converter needs a tokenizer that it knows, so each model has Granite's.
        for name in ["tokenizer.json", "tokenizer_config.json"]:
            shutil.copy(hf_hub_download(REPOSITORY, name), checkpoint)
        if model.config.model_type in AS_PUBLISHED:
            publish(model, case["config"], Path(checkpoint))
        else:
            model.save_pretrained(checkpoint)
        np.save(folder / "logits.npy", model(torch.tensor([case["ids"]])).logits[0].numpy())
        no_mtp = ["--no-mtp"] * ("linear_num_key_heads" in case["config"])
        convert(source, checkpoint, folder / "model.gguf", *no_mtp)


if __name__ == "__main__":
    main()
