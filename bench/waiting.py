#!/usr/bin/env python3
"""How long a short request waits for its first token while `redlite serve` has other work.

Run it under a memory cap to see a machine that streams its experts.
"""

import argparse
import contextlib
import http.client
import json
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from serve import SAMPLING, serving


class Client:
    def __init__(self, url: str, seed: int) -> None:
        self.address, self.chance = url.removeprefix("http://"), random.Random(seed)

    @contextlib.contextmanager
    def asking(self, prompt: int, tokens: int) -> Iterator[http.client.HTTPConnection]:
        """Sends a fresh prompt of this length, and leaves when the block ends."""
        ids = self.chance.choices(range(1000, 30_000), k=prompt)
        body = json.dumps({"prompt": ids, "max_tokens": tokens, "stream": True} | SAMPLING)
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
            yield connection

    def first_token(self, prompt: int) -> float:
        """Seconds until a prompt of this length has been answered with one token."""
        start = time.perf_counter()
        with self.asking(prompt, 1) as connection:
            assert b"[DONE]" in connection.getresponse().read()
        return time.perf_counter() - start

    def loop(self, prompt: int, done: threading.Event) -> None:
        while not done.is_set():
            self.first_token(prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file with a vocabulary of 30,000 tokens or more")
    parser.add_argument("--redlite", type=Path, default=Path(__file__).parent.parent / "target/release/redlite")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--long", type=int, default=20_000, help="tokens in the long prompt")
    args = parser.parse_args()

    def row(what: str, seconds: float) -> None:
        print(f"| {what} | {seconds:.1f} |", flush=True)

    with serving(args.redlite, "serve", args.model, "--backend", args.backend) as url:
        client = Client(url, 0)
        print("| First token of | Seconds |\n|---|--:|")
        client.first_token(8)
        row("8 tokens, idle", client.first_token(8))
        with client.asking(args.long, 1):
            time.sleep(3)
        row("8 tokens, after a client has left 3 s into a long prompt", client.first_token(8))
        with client.asking(args.long, 1):
            time.sleep(3)
            row("8 tokens, while a long prompt goes on", client.first_token(8))
        row("600 tokens, idle", client.first_token(600))
        done = threading.Event()
        for seed in range(1, 7):
            threading.Thread(target=Client(url, seed).loop, args=(250, done), daemon=True).start()
        time.sleep(3)
        row("600 tokens, while six clients loop prompts of 250", client.first_token(600))
        done.set()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()


if __name__ == "__main__":
    main()
