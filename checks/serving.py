"""Servers on free ports of loopback, and plain HTTP calls to them."""

import contextlib
import io
import json
import random
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from tools import REDLITE, example

CHAT = "/v1/chat/completions"
PATIENCE = 600
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(what: str, holds: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.02)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def open(self, path: str, body: object = None) -> Any:  # noqa: ANN401
        """The response, unread. A body of bytes is sent as it is."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"content-type": "application/json"})
        return DIRECT.open(request, timeout=PATIENCE)

    def json(self, path: str, body: object = None) -> dict[str, Any]:
        with self.open(path, body) as response:
            return dict(json.load(response))

    def memory(self, field: str) -> int:
        """Bytes of the process, such as `VmRSS`."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) << 10

    def metric(self, name: str) -> float:
        with self.open("/metrics") as response:
            return float(re.findall(rf"^redlite_{name} (\S+)$", response.read().decode(), re.MULTILINE)[0])


def events(response: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


@contextlib.contextmanager
def started(*command: object, url: str = "") -> Iterator[Server]:
    """Runs a server until the block ends. One of ours says where it listens."""
    with tempfile.NamedTemporaryFile() as file:
        process = subprocess.Popen([str(word) for word in command], stdout=file, stderr=file)
        server = Server(url, process, Path(file.name))

        def ready() -> bool:
            assert process.poll() is None, server.log.read_text()
            server.url = url or next(iter(re.findall(r"serving at (\S+)\n", server.log.read_text())), "")
            with contextlib.suppress(OSError):
                return bool(server.url) and server.open("/health").close() is None
            return False

        try:
            wait_for("a server that is ready", ready)
            yield server
        finally:
            process.kill()
            process.wait()


def serve(model: Path, *options: object) -> contextlib.AbstractContextManager[Server]:
    """The real binary."""
    return started(REDLITE, "serve", model, "--port", 0, "--backend", "cpu", *options)


@contextlib.contextmanager
def scripted(model: Path, script: Sequence[tuple[str, str]]) -> Iterator[Server]:
    """The same server, with a model that gives the reply whose cue comes latest in the prompt."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "script.json")
        path.write_text(json.dumps(script))
        with started(example("scripted"), model, path) as server:
            yield server


def png(width: int, height: int) -> bytes:
    """A file of noise."""
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), random.Random(1).randbytes(3 * width * height)).save(
        file, "PNG", compress_level=0
    )
    return file.getvalue()
