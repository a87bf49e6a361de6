"""The programs and files that the checks use. `.ci/run` installs them; each variable names another place."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("REDLITE_CHECK_CACHE", Path.home() / ".cache" / "redlite-checks"))
LLAMA = Path(os.environ.get("REDLITE_LLAMA", CACHE / "llama"))
TORCH = Path(os.environ.get("REDLITE_TORCH", CACHE / "torch"))
REDLITE = Path(os.environ.get("REDLITE_BIN", ROOT / "target" / "debug" / "redlite"))


def attempt(*command: object, stdin: str = "", env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command, whatever its exit status."""
    words, variables = [str(word) for word in command], os.environ | (env or {})
    return subprocess.run(words, input=stdin, env=variables, capture_output=True, text=True, errors="replace")


def run(*command: object, stdin: str = "", env: dict[str, str] | None = None) -> str:
    """The standard output of a command that must succeed."""
    done = attempt(*command, stdin=stdin, env=env)
    assert done.returncode == 0, (
        f"{done.args} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
    )
    return done.stdout


def redlite_json(*arguments: object) -> dict[str, Any]:
    """The result of a command of ours."""
    result: dict[str, Any] = json.loads(run(REDLITE, *arguments, "--json"))
    return result


def example(name: str) -> Path:
    """A program that `cargo build --examples` has built."""
    return REDLITE.parent / "examples" / name


def llama_tool(name: str) -> Path:
    """A program of llama.cpp, such as `llama-tokenize`."""
    return LLAMA / "bin" / name


def partial(path: Path) -> Path:
    """Where to make a cached file before it is renamed, so that an interrupted check leaves none that looks whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"partial-{path.name}")
