"""The real binary in a pseudo-terminal."""

import contextlib
import os
import re
import select
import subprocess
import termios
from collections.abc import Iterator
from dataclasses import dataclass

from tools import REDLITE

PATIENCE = 120


@dataclass
class Terminal:
    process: subprocess.Popen[bytes]
    keyboard: int
    shown: bytes = b""
    seen: int = 0

    def type(self, keys: str) -> None:
        os.write(self.keyboard, keys.encode())

    def read(self) -> bool:
        """False once the program has closed the terminal."""
        assert select.select([self.keyboard], [], [], PATIENCE)[0], f"it waits after {self.shown[-500:]!r}"
        with contextlib.suppress(OSError):
            more = os.read(self.keyboard, 1 << 16)
            self.shown += more
            return bool(more)
        return False

    def expect(self, pattern: str) -> str:
        """Waits for a match, and gives all that was shown from the last one to its end."""
        while not (found := re.search(pattern.encode(), self.shown[self.seen :])):
            assert self.read(), f"no {pattern!r} in {self.shown[self.seen :][-2000:]!r}"
        text, self.seen = self.shown[self.seen :][: found.end()], self.seen + found.end()
        return text.decode(errors="replace")

    def status(self) -> int:
        while self.read():
            pass
        return self.process.wait(PATIENCE)


@contextlib.contextmanager
def in_terminal(*arguments: object, env: dict[str, str] | None = None) -> Iterator[Terminal]:
    keyboard, screen = os.openpty()
    termios.tcsetwinsize(screen, (24, 100))
    variables = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    words, variables = [str(word) for word in [REDLITE, *arguments]], variables | {"TERM": "xterm"} | (env or {})
    with subprocess.Popen(words, env=variables, preexec_fn=lambda: os.login_tty(screen), pass_fds=[screen]) as process:
        os.close(screen)
        try:
            yield Terminal(process, keyboard)
        finally:
            process.kill()
            os.close(keyboard)
