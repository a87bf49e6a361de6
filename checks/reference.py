"""Twins, and the logits of llama.cpp and of Red Lite."""

import hashlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pytest
from llama_builds import llama_program
from tools import CACHE, REDLITE, attempt, example, llama_tool, partial, run

Logits = npt.NDArray[np.float32]

CPU_ONLY = ["deepseek4", "glm5-next"]
# Options with which a twin is the same model in llama.cpp. That always rounds the ends of YaRN's ramp, and breaks ties
# between an indexer's scores in another way, which so many heads make rare.
AS_LLAMA = {"gpt-oss": ["--key=rope.scaling.yarn_truncate=true"]}
AS_LLAMA |= {family: ["--set=index_heads=24"] for family in ["qwen4exp", *CPU_ONLY]}
# It crashes if a latent is as wide as an indexer's key.
AS_LLAMA["deepseek4"] += ["--set=latent_dim=128"]


def skip_without_kernels(family: str, backend: Sequence[str]) -> None:
    if family in CPU_ONLY and "cpu" not in backend:
        pytest.skip(f"only the CPU has kernels for {family}")


def make_twin(path: Path, *options: object) -> Path:
    run(example("twin"), path, *options)
    return path


def write_model(path: Path, family: str, *options: object) -> list[Path]:
    """The files of the smallest twin of a family, in F32."""
    paths = run(example("twin"), path, "--family", family, "--size", "micro", "--mix", "F32", *options)
    return [Path(line) for line in paths.splitlines()]


def random_ids(count: int, vocab: int) -> list[int]:
    """From the raw stream, which numpy keeps the same across versions."""
    return [int(bits % vocab) for bits in np.random.SFC64(count).random_raw(count)]


def command_logits(ids: Sequence[int], *command: object) -> Logits:
    """Runs a command in which the words IDS and OUT stand for its files."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"IDS": Path(folder, "ids"), "OUT": Path(folder, "logits")}
        files["IDS"].write_text(" ".join(map(str, ids)))
        run(*(files.get(str(word), word) for word in command))
        return np.fromfile(files["OUT"], "<f4").reshape(len(ids), -1)


def llama_logits(model: Path, ids: Sequence[int], *, newer: bool = False) -> Logits:
    return command_logits(ids, llama_program("llama_ref", newer=newer), "logits", model, "IDS", "OUT")


def llama_perplexity(model: Path, text: Path, *options: object) -> float:
    """The program sometimes exits before its log has been written out, and is then run again."""
    for _ in range(8):
        done = attempt(llama_tool("llama-perplexity"), "-m", model, "-f", text, *options)
        if found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr):
            return float(found[1])
        if done.returncode:
            break
    raise AssertionError(f"exit status {done.returncode}, and no result:\n{done.stderr[-2000:]}")


def oracle_logits(model: Path, ids: Sequence[int]) -> Logits:
    return command_logits(ids, example("oracle_logits"), model, "IDS", "OUT")


def redlite_logits(model: Path, ids: Sequence[int], *options: object) -> Logits:
    return command_logits(ids, REDLITE, "logits", model, "--ids", "IDS", "--out", "OUT", *options)


def token_errors(logits: Logits, truth: Logits) -> Logits:
    """‖logits − truth‖ / ‖truth‖ for each token."""
    assert logits.shape == truth.shape
    errors: Logits = np.linalg.norm(logits - truth, axis=1) / np.linalg.norm(truth, axis=1)
    return errors


def median_error(logits: Logits, truth: Logits) -> float:
    """A token that is not a number makes it one too."""
    return float(np.median(token_errors(logits, truth)))


def worst_error(logits: Logits, truth: Logits) -> float:
    return float(np.max(token_errors(logits, truth)))


class Truth(NamedTuple):
    logits: Logits
    llama_error: float


def twin_truth(twin: Path, options: Sequence[str], ids: Sequence[int], *, newer: bool = False) -> Truth:
    """llama.cpp's logits on a twin's weights as F32, and its own error on the twin as stored.

    They are kept in the cache folder, so a copy of its `truths` serves a machine that has a GPU but no llama.cpp.
    """
    key = hashlib.sha256(twin.read_bytes() + repr(ids).encode()).hexdigest()
    path = CACHE / "truths" / f"{key[:16]}.npz"
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            logits = llama_logits(make_twin(Path(folder, "f32.gguf"), *options, "--dequantize"), ids, newer=newer)
        llama_error = median_error(llama_logits(twin, ids, newer=newer), logits)
        np.savez(partial(path), logits=logits, llama_error=llama_error)
        partial(path).replace(path)
    with np.load(path) as saved:
        return Truth(saved["logits"], float(saved["llama_error"]))
