#!/usr/bin/env python3
"""Time Red Lite, llama.cpp and ik_llama.cpp in turn on one GGUF file, on the CPU, and print the ratios.

    compare.py model.gguf --llama llama.cpp/build/bin/llama-bench --ik ik_llama.cpp/build/bin/llama-bench
    compare.py model.gguf --llama ... --work decode:128@16384 prefill:4096
    compare.py model.gguf --llama ... --cold --wrap 'bench/capped 6144 model.gguf'

A kind of work is `decode:TOKENS`, `prefill:TOKENS` or `launch:TOKENS`, with `@DEPTH` for tokens already read.
`prefill:512+decode:128` does both in one process, the second on a cleared state, as `llama-bench` does by default.
`launch` is the whole life of a process that reads a prompt and gives one token, and is shown in seconds.
Each peer runs with each of its promising sets of flags, and its best result counts. Red Lite runs with its defaults.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

REDLITE = Path(__file__).resolve().parent.parent / "target" / "release" / "redlite"
COMMON_WORDS = "the of and to in is that for it as with on be by at this from or an are"  # a token each
LONG_PROMPT = 512  # above this, peers gain from large batches, and one timing is long enough to be steady


@dataclass(frozen=True)
class Work:
    """What one process does."""

    tokens: dict[str, int]
    """By kind. Each kind gives one result."""
    depth: int

    @staticmethod
    def parse(text: str) -> "Work":
        match = re.fullmatch(
            r"((?:decode|prefill|launch|prefill:N\+decode):N)(?:@(\d+))?".replace("N", r"[1-9]\d*"), text
        )
        if not match or (match[2] and "+" in text):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not like decode:128, prefill:30@1000, prefill:512+decode:128 or launch:20"
            )
        return Work({kind: int(count) for kind, count in re.findall(r"(\w+):(\d+)", match[1])}, int(match[2] or 0))

    def name(self, kind: str) -> str:
        return f"{kind}:{self.tokens[kind]}" + (f"@{self.depth}" if self.depth else "")

    @property
    def launches(self) -> bool:
        return "launch" in self.tokens

    @property
    def prompt(self) -> int:
        return self.tokens.get("prefill", self.tokens.get("launch", 0))

    @property
    def generate(self) -> int:
        return self.tokens.get("decode", 0)


@dataclass(frozen=True)
class Setup:
    model: Path
    threads: int
    repeat: int
    cold: bool
    wrap: list[str]

    def repeats(self, work: Work) -> int:
        return 1 if work.launches or work.prompt + work.depth > LONG_PROMPT * 2 else self.repeat

    def warms_up(self, work: Work) -> bool:
        return not self.cold and not work.launches

    def run(self, command: list[object]) -> tuple[str, float]:
        """The command's output, and the seconds that it took."""
        if self.cold:
            with self.model.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        words = [*self.wrap, *map(str, command)]
        print(shlex.join(words), file=sys.stderr)
        start = time.monotonic()
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        seconds = time.monotonic() - start
        last_line = "".join(done.stderr.strip().splitlines()[-1:])
        if done.returncode:
            raise RuntimeError(f"exit status {done.returncode}: {last_line}")
        print(f"  {seconds:.0f} s; {last_line}", file=sys.stderr)
        return done.stdout, seconds


def time_redlite(program: Path, setup: Setup, work: Work) -> list[float]:
    common = [setup.model, "--backend", "cpu", "--threads", setup.threads]
    if work.launches:
        prompt = " ".join(itertools.islice(itertools.cycle(COMMON_WORDS.split()), work.prompt))
        return [setup.run([program, "run", *common, "--raw", "--max-tokens", 1, prompt])[1]]
    sizes = ["--prompt", work.prompt, "--generate", work.generate, "--depth", work.depth]
    warm_up = [] if setup.warms_up(work) else ["--no-warmup"]
    output, _ = setup.run([program, "bench", *common, *sizes, "--repeat", setup.repeats(work), *warm_up, "--json"])
    print(f"  {output.strip()}", file=sys.stderr)
    return [json.loads(output)[f"{kind}_tokens_per_second"] for kind in work.tokens]


def time_peer(program: Path, flags: list[object], setup: Setup, work: Work) -> list[float]:
    batches = ["-ub", 4096, "-b", 4096] if work.prompt + work.depth > LONG_PROMPT else []
    common = ["-m", setup.model, "-t", setup.threads, "-ngl", 0, "-r", setup.repeats(work), "-o", "json"]
    if not setup.cold:
        # A peer maps the file, and its warm-up touches few experts, so the rest would be read while it is timed.
        with setup.model.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass
    output, seconds = setup.run([program, *common, *batches, *flags])
    if work.launches:
        return [seconds]
    return [statistics.median(test["samples_ts"]) for test in json.loads(output)[-len(work.tokens) :]]


def llama_flags(setup: Setup, work: Work) -> list[list[object]]:
    flags: list[object] = ["-p", work.prompt, "-n", work.generate, "-d", work.depth]
    # Its warm-up reads the whole prompt once more, which a long one does not need.
    if not setup.warms_up(work) or work.prompt > LONG_PROMPT:
        flags.append("--no-warmup")
    if setup.cold:
        flags += ["--lazy-mode", "on"]  # or a twin's cut table of n-grams would be loaded, unlike the real one
    # Repacking copies weights out of the file's pages, which a model larger than memory cannot afford.
    return [[*flags, "--repack", int(not setup.cold)]]


def ik_flags(setup: Setup, work: Work) -> list[list[object]]:
    # It can decode at a depth but not prefill at one, so it prefills from the start, which is less work.
    at_depth = work.depth and work.generate
    sizes = (
        ["-p", 0, "-n", 0, "-gp", f"{work.depth},{work.generate}"]
        if at_depth
        else ["-p", work.prompt, "-n", work.generate]
    )
    flags: list[object] = [*sizes, "-w", int(setup.warms_up(work))]
    if setup.cold:
        return [[*flags, "--defer-experts"]]
    # Repacking always helps it decode, but only sometimes helps it prefill.
    return [[*flags, "-rtr", repack] for repack in ([1] if at_depth else [0, 1])]


def best(work: Work, results: list[float]) -> float | None:
    return (min if work.launches else max)(results, default=None)


def time_best(program: Path, choices: list[list[object]], setup: Setup, work: Work) -> list[float | None]:
    runs = []
    for flags in choices:
        try:
            runs.append(time_peer(program, flags, setup, work))
            print(f"  {runs[-1]}", file=sys.stderr)
        except RuntimeError as error:
            print(f"  failed with {error}", file=sys.stderr)
    return [best(work, [run[i] for run in runs]) for i in range(len(work.tokens))]


def median(results: list[float | None]) -> float | None:
    finished = [result for result in results if result is not None]
    return statistics.median(finished) if finished else None


def table_row(work: Work, kind: str, ours: float, peers: list[float | None]) -> str:
    rival = best(work, [result for result in peers if result is not None])
    ratio = "" if rival is None else f"{rival / ours if work.launches else ours / rival:.2f}×"
    unit = " s" if work.launches else ""
    cells = ["failed" if result is None else f"{result:.{2 if result < 10 else 1}f}{unit}" for result in [ours, *peers]]
    return f"| {work.name(kind)} | {' | '.join(cells)} | {ratio} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--redlite", type=Path, default=REDLITE, help="by default this checkout's release build")
    parser.add_argument("--work", type=Work.parse, nargs="+", default=[Work.parse("prefill:512+decode:128")])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeat", type=int, default=3, help="timings to take the median of; long work is timed once")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each program takes, for a median of them")
    parser.add_argument("--cold", action="store_true", help="for a model that does not fit: no page cache or warm-up")
    parser.add_argument(
        "--wrap", type=shlex.split, default=[], help="a command to run each under, such as a memory cap"
    )
    args = parser.parse_args()
    known = [("llama.cpp", args.llama, llama_flags), ("ik_llama.cpp", args.ik, ik_flags)]
    peers = [peer for peer in known if peer[1]]
    if not peers:
        parser.error("give --llama, --ik or both")
    for path in [args.model, args.redlite, *(program for _, program, _ in peers)]:
        if not path.is_file():
            parser.error(f"{path} is not a file")

    setup = Setup(args.model, args.threads, args.repeat, args.cold, args.wrap)
    names = " | ".join(name for name, _, _ in peers)
    print(f"| Tokens a second | Red Lite | {names} | Ratio |\n|---|{'--:|' * (len(peers) + 2)}", flush=True)
    for work in args.work:
        ours, theirs = [], []
        for _ in range(args.rounds):
            theirs.append(
                [time_best(program.resolve(), flags(setup, work), setup, work) for _, program, flags in peers]
            )
            try:
                ours.append(time_redlite(args.redlite.resolve(), setup, work))
            except RuntimeError as error:
                sys.exit(f"Red Lite failed with {error}")
        for i, kind in enumerate(work.tokens):
            medians = [median([run[i] for run in runs]) for runs in zip(*theirs, strict=True)]
            print(table_row(work, kind, statistics.median(run[i] for run in ours), medians), flush=True)


if __name__ == "__main__":
    main()
