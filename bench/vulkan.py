#!/usr/bin/env python3
"""Time the wgpu backend and llama.cpp's Vulkan backend in turn on one GPU, and check the ratios against the targets.

    bench/vulkan.py target.gguf --llama path/to/llama-bench

The file is Qwen3-Next-80B in IQ2_XXS, or its twin, and the GPU must hold all of it. llama.cpp runs with each of its
promising sets of flags, and its best result counts. Red Lite runs with its defaults. It exits with 1 if a target is
missed.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from compare import REDLITE, Setup

CACHE_MIB = 4096
CPU_LAYERS = 37
"""With the experts of so many layers on the CPU, llama.cpp has 4.13 GiB of the others on the GPU."""


class Row(NamedTuple):
    title: str
    prompt: int
    generate: int
    target: float
    """The least ratio to llama.cpp."""


RESIDENT = (Row("Decode", 0, 128, 1.5), Row("Prefill 512", 512, 0, 1), Row("Prefill 4096", 4096, 0, 1))
CACHED = Row("Decode, 4 GiB of experts", 0, 64, 2)


def time_redlite(program: Path, setup: Setup, row: Row, flags: list[object]) -> float:
    sizes = ["--prompt", row.prompt, "--generate", row.generate, "--repeat", setup.repeat]
    output, _ = setup.run([program, "bench", setup.model, "--backend", "wgpu", *sizes, *flags, "--json"])
    print(f"  {output.strip()}", file=sys.stderr)
    return float(json.loads(output)["decode_tokens_per_second" if row.generate else "prefill_tokens_per_second"])


def time_llama(program: Path, setup: Setup, rows: tuple[Row, ...], flags: list[object]) -> list[float]:
    """The best result for each row, of all that one process gives."""
    sizes = ["-p", ",".join(str(row.prompt) for row in rows), "-n", ",".join(str(row.generate) for row in rows)]
    output, _ = setup.run([program, "-m", setup.model, "-r", setup.repeat, "-o", "json", *sizes, *flags])
    found: dict[tuple[int, int], list[float]] = {}
    for test in json.loads(output):
        if "Vulkan" not in test["backends"] or not test["gpu_info"]:
            sys.exit(f"{program} found no GPU through Vulkan")
        found.setdefault((test["n_prompt"], test["n_gen"]), []).append(statistics.median(test["samples_ts"]))
    print(f"  {found}", file=sys.stderr)
    return [max(found[row.prompt, row.generate]) for row in rows]


def report(row: Row, ours: float, peer: float) -> bool:
    """Prints a row of the table, and says whether it reached its target."""
    reached = ours >= row.target * peer
    target = f"{row.target:g}×{'' if reached else ' missed'}"
    print(f"| {row.title} | {ours:,.0f} | {peer:,.1f} | {ours / peer:.2f}× | {target} |", flush=True)
    return reached


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, required=True, help="llama-bench, built with Vulkan")
    parser.add_argument("--redlite", type=Path, default=REDLITE, help="by default this checkout's release build")
    parser.add_argument("--threads", type=int, default=max(1, (os.cpu_count() or 2) - 1), help="for llama.cpp")
    parser.add_argument("--repeat", type=int, default=3, help="timings to take the median of")
    args = parser.parse_args()
    for path in [args.model, args.redlite, args.llama]:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    redlite, llama = args.redlite.resolve(), args.llama.resolve()
    setup = Setup(args.model, args.threads, args.repeat, cold=False, wrap=[])

    print("| Tokens a second | Red Lite | llama.cpp | Ratio | Target |\n|---|--:|--:|--:|--:|", flush=True)
    try:
        peers = time_llama(llama, setup, RESIDENT, ["-t", setup.threads, "-fa", "0,1", "-b", 4096, "-ub", 4096])
        reached = [
            report(row, time_redlite(redlite, setup, row, []), peer) for row, peer in zip(RESIDENT, peers, strict=True)
        ]
        [peer] = time_llama(llama, setup, (CACHED,), ["-t", setup.threads, "-fa", 1, "-ncmoe", CPU_LAYERS])
        reached.append(report(CACHED, time_redlite(redlite, setup, CACHED, ["--cache-mib", CACHE_MIB]), peer))
    except RuntimeError as error:
        sys.exit(f"a run failed with {error}")
    return 0 if all(reached) else 1


if __name__ == "__main__":
    sys.exit(main())
