#!/usr/bin/env python3
"""What `redlite serve` holds while this script takes memory beside it, and afterwards. Run it under a memory cap.

Options that it does not know go to the server.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serve import serving
from waiting import Client

MIB = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file with a vocabulary of 30,000 tokens or more")
    parser.add_argument("--redlite", type=Path, default=Path(__file__).parent.parent / "target/release/redlite")
    parser.add_argument("--take", type=int, default=300, help="MiB")
    parser.add_argument("--rate", type=int, default=100, help="MiB a second")
    args, options = parser.parse_known_args()

    with serving(args.redlite, "serve", args.model, *options) as url, ThreadPoolExecutor() as pool:
        client, children = Client(url, 0), Path("/proc/thread-self/children").read_text()

        def held() -> int:
            status = Path(f"/proc/{int(children)}/status").read_text()
            return int(status.split("RssAnon:")[1].split()[0]) >> 10

        def work(prompt: int, tokens: int) -> None:
            with client.asking(prompt, tokens) as connection:
                assert b'"finish_reason":"length"' in connection.getresponse().read()

        print("| The server is | MiB before | Beside the neighbour |\n|---|--:|--:|")
        for name, prompt, tokens in [("Idle", 1, 1), ("Decoding", 8, 500), ("Reading a prompt", 4000, 1)]:
            for _ in range(4):
                work(200, 8)
            before, request, start, taken = held(), pool.submit(work, prompt, tokens), time.monotonic(), []
            for count in range(args.take):
                taken.append(b"x" * MIB)
                time.sleep(max(0, start + count / args.rate - time.monotonic()))
            request.result()
            print(f"| {name} | {before} | {held()} |", flush=True)
            taken.clear()
            time.sleep(11)


if __name__ == "__main__":
    main()
