#!/usr/bin/env python3
"""Prints how fast this machine reads its memory, and a file past the page cache. Linux only.

These bound decode and a streamed prefill. Take them just before and after a timing, since they drift.
"""

import argparse
import mmap
import multiprocessing
import os
import random
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

ROOM = 256 << 20  # for each reader: far more than a processor's caches
PIECE = 4 << 20
DISK_READERS = 4

Step = Callable[[mmap.mmap, int], object]
"""Reads a piece of the room, or into it, at an offset."""


def read(step: Step, seconds: float, start: Barrier, rates: "SimpleQueue[float]") -> None:
    room = mmap.mmap(-1, ROOM, flags=mmap.MAP_PRIVATE)
    room.madvise(mmap.MADV_HUGEPAGE)
    room[:: mmap.PAGESIZE] = bytes(ROOM // mmap.PAGESIZE)
    start.wait()
    began, done = time.monotonic(), 0
    try:
        while time.monotonic() - began < seconds:
            step(room, done % ROOM)
            done += PIECE
    finally:
        rates.put(done / (time.monotonic() - began))


def rate(step: Step, readers: int, seconds: float) -> float:
    """GB a second, summed over processes that run together."""
    fork = multiprocessing.get_context("fork")
    start, rates = fork.Barrier(readers), fork.SimpleQueue()
    for _ in range(readers):
        fork.Process(target=read, args=(step, seconds, start, rates)).start()
    return float(sum(rates.get() for _ in range(readers)) / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="that read memory")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each of the two")
    args = parser.parse_args()
    if not args.file.is_file() or args.file.stat().st_size < ROOM:
        parser.error(f"{args.file} is not a file of at least {ROOM >> 20} MiB")
    file, pieces = os.open(args.file, os.O_RDONLY | os.O_DIRECT), args.file.stat().st_size // PIECE

    def from_disk(room: mmap.mmap, at: int) -> int:
        return os.preadv(file, [memoryview(room)[at : at + PIECE]], random.randrange(pieces) * PIECE)

    # A search for a byte that is not there is the C library's fastest loop over memory.
    memory = rate(lambda room, at: room.find(b"x", at, at + PIECE), args.threads, args.seconds)
    print(f"memory {memory:.1f} GB/s; disk {rate(from_disk, DISK_READERS, args.seconds):.2f} GB/s")


if __name__ == "__main__":
    main()
