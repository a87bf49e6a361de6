#!/usr/bin/env python3
"""Time every command that needs no network, on a small and on a large input, and print a table.

commands.py --small granite.gguf --large 80b.gguf --checkpoint granite-3.1-1b-a400m-instruct
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from compare import REDLITE

PROSE = "\n".join(topics.values())


def measure(command: list[object], stdin: str = "") -> str:
    """The time of a command that must succeed. A server is stopped once it is ready."""
    with tempfile.TemporaryFile("w+") as source:
        source.write(stdin)
        source.seek(0)
        start, words, log = time.monotonic(), [str(word) for word in command], ""
        with subprocess.Popen(words, stdin=source, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            for line in process.stderr or []:
                log += line.decode(errors="replace")
                if line.startswith(b"serving at"):
                    process.terminate()
    if process.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{log}")
    return f"{time.monotonic() - start:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", type=Path, required=True, help="a model that fits in memory")
    parser.add_argument("--large", type=Path, required=True, help="one that does not; it is given 3 GiB")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder that `convert` takes")
    parser.add_argument("--redlite", type=Path, default=REDLITE, help="by default this checkout's release build")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        ids, text, out = (Path(folder, name) for name in ["ids", "text", "out"])
        ids.write_text(" ".join(map(str, range(1000, 1256))))
        text.write_text(PROSE)
        short = ["--max-tokens", 16, "--seed", 1]
        rows: list[tuple[str, str, list[object], str]] = [
            ("run", "16 tokens after a line", ["Why is the sky blue?", *short], ""),
            ("run", "16 tokens after 4 kB", short, PROSE[:4000]),
            ("chat", "two turns of 16 tokens", short, "Hello\nAnd then?\n"),
            ("serve", "until it is ready", ["--port", 0], ""),
            ("plan", "", [], ""),
            ("bench", "128 and 16 tokens, once", ["--prompt", 128, "--generate", 16, "--repeat", 1], ""),
            ("parity", "", [], ""),
            ("perplexity", "one window", [text, "--chunks", 1], ""),
            ("logits", "256 ids", ["--ids", ids, "--out", out], ""),
            ("audit", "", ["--tensors"], ""),
            ("tokenize", "a line", [], "Why is the sky blue?"),
            ("tokenize", "16 MB", [], (PROSE * 40)[:16_000_000]),
        ]
        print("| Command | Input | Small model | Large model |\n|---|---|--:|--:|")
        for name, what, words, stdin in rows:
            budget = [] if name in ["audit", "tokenize"] else ["--memory", "3GiB"]
            cells = [measure([args.redlite, name, model, *words, *budget], stdin) for model in [args.small, args.large]]
            print(f"| `{name}` | {what} | {' | '.join(cells)} |", flush=True)
        out.unlink()
        others: list[list[object]] = [
            ["convert", args.checkpoint, out],
            ["selftest"],
            ["list"],
            ["completions", "bash"],
        ]
        for words in others:
            print(f"| `{words[0]}` | | {measure([args.redlite, *words])} | |", flush=True)


if __name__ == "__main__":
    main()
