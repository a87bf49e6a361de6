"""Twins, and the logits of llama.cpp and of Red Lite."""

import functools
import hashlib
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from tools import CACHE, LLAMA, REDLITE, SHARED, attempt, example, llama_tool, partial, run

Logits = npt.NDArray[np.float32]
MAKE_TWIN = SHARED / "tools" / "make_twin.py"


def make_twin(path: Path, *options: object) -> Path:
    run(sys.executable, MAKE_TWIN, path, *options)
    return path


def write_model(path: Path, architecture: str, *words: str) -> list[Path]:
    """The files of a tiny F32 model that the project writes itself."""
    return [Path(line) for line in run(example("write_model"), path, architecture, *words).splitlines()]


def random_ids(count: int, vocab: int) -> list[int]:
    """From the raw stream, which numpy keeps the same across versions."""
    return [int(bits % vocab) for bits in np.random.SFC64(count).random_raw(count)]


@functools.cache
def llama_ref() -> Path:
    """Builds the program that prints llama.cpp's logits."""
    program, libraries = CACHE / "llama_ref", LLAMA / "lib"
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"]
    run("c++", "-O1", SHARED / "tools" / "llama_ref.cpp", f"-I{LLAMA / 'include'}", *link, "-o", partial(program))
    return partial(program).replace(program)


def command_logits(ids: Sequence[int], *command: object) -> Logits:
    """Runs a command in which the words IDS and OUT stand for its files."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"IDS": Path(folder, "ids"), "OUT": Path(folder, "logits")}
        files["IDS"].write_text(" ".join(map(str, ids)))
        run(*(files.get(str(word), word) for word in command))
        return np.fromfile(files["OUT"], "<f4").reshape(len(ids), -1)


def llama_logits(model: Path, ids: Sequence[int]) -> Logits:
    return command_logits(ids, llama_ref(), "logits", model, "IDS", "OUT")


def llama_perplexity(model: Path, text: Path, *options: object) -> float:
    """The program sometimes exits before its log has been written out, and is then run again."""
    for _ in range(3):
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


def median_error(logits: Logits, truth: Logits) -> float:
    """The median over tokens of ‖logits − truth‖ / ‖truth‖. A token that is not a number makes it one too."""
    assert logits.shape == truth.shape
    return float(np.median(np.linalg.norm(logits - truth, axis=1) / np.linalg.norm(truth, axis=1)))


class Truth(NamedTuple):
    logits: Logits
    llama_error: float


def twin_truth(twin: Path, options: Sequence[str], ids: Sequence[int]) -> Truth:
    """llama.cpp's logits on a twin's weights as F32, and its own error on the twin as stored.

    They are kept in the cache folder, so a copy of its `truths` serves a machine that has a GPU but no llama.cpp.
    """
    key = hashlib.sha256(MAKE_TWIN.read_bytes() + repr((options, ids)).encode()).hexdigest()
    path = CACHE / "truths" / f"{key[:16]}.npz"
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            logits = llama_logits(make_twin(Path(folder, "f32.gguf"), *options, "--dequantize"), ids)
        np.savez(partial(path), logits=logits, llama_error=median_error(llama_logits(twin, ids), logits))
        partial(path).replace(path)
    with np.load(path) as saved:
        return Truth(saved["logits"], float(saved["llama_error"]))
